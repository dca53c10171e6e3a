"""The adapters and the emulators against the vendors' own files, so that the two cannot share a wrong keyword."""

import ast
import inspect

import pytest
import torch

from attnhub.conformance.run import checks
from attnhub.testing import Case, check
from tests.backends.emulators import cudnn, flash_attn_3, flash_mla, flashinfer, nvidia
from tests.backends.nvidia import vendor_files
from tests.backends.nvidia.quirks import DECODE, MLA, RAGGED

FLASHINFER = "flashinfer_python-0.7.2.post1"
CUDNN = "nvidia_cudnn_frontend-1.32.0"


def assert_same_defaults(emulated, real):
    for name, parameter in inspect.signature(emulated).parameters.items():
        if parameter.default is not parameter.empty:
            ours, theirs = (str(x.default).removeprefix("torch.") for x in (parameter, real.parameters[name]))
            assert ours == theirs, name


@pytest.fixture
def bind(machine):
    """Put a real signature in front of an emulated function, which then gets every argument by its real name."""
    unused = set()

    def bind(owner, name, *source):
        emulated, real = getattr(owner, name), vendor_files.signature(*source)
        assert_same_defaults(emulated, real)
        unused.add(source)

        def bound(*args, **keywords):
            unused.discard(source)
            own = isinstance(owner, type)
            return emulated(*args[:own], **real.bind(*args[own:], **keywords).arguments)

        machine.patch.setattr(owner, name, bound)

    bind.unused = unused
    return bind


def test_flashinfer(machine, bind):
    library = nvidia.with_flashinfer(machine)
    wrappers = {
        "BatchDecodeWithPagedKVCacheWrapper": ("flashinfer/decode.py", flashinfer._Decode, "_plan_impl"),
        "BatchPrefillWithPagedKVCacheWrapper": ("flashinfer/prefill.py", flashinfer._Paged, "plan"),
        "BatchPrefillWithRaggedKVCacheWrapper": ("flashinfer/prefill.py", flashinfer._Ragged, "plan"),
    }
    for name, (file, emulated, plan) in wrappers.items():
        bind(library, name, FLASHINFER, file, f"{name}.__init__")
        for ours, theirs in {"plan": plan, "run": "run", "reset_workspace_buffer": "reset_workspace_buffer"}.items():
            bind(emulated, ours, FLASHINFER, file, f"{name}.{theirs}")
        # The one private attribute that the adapter touches.
        for method in (plan, "reset_workspace_buffer"):
            source = ast.unparse(vendor_files.definition(FLASHINFER, file, f"{name}.{method}"))
            assert "self._pin_memory_int_workspace_buffer" in source
        if plan == "plan":
            assert_same_defaults(flashinfer._options, vendor_files.signature(FLASHINFER, file, f"{name}.plan"))
    folder = "flashinfer/mla/_batch_mla"
    for method in ("__init__", "plan", "run"):
        bind(flashinfer._Mla, method, FLASHINFER, f"{folder}/_wrapper.py", f"BatchMLAPagedAttentionWrapper.{method}")
    bind(library.mla.MLAPlanMetadata, "csr", FLASHINFER, f"{folder}/_contracts.py", "MLAPlanMetadata.csr")

    machine.patch.setattr(checks, "captured", lambda call, device: call)
    scaled = DECODE.but(kv_dtype=torch.float8_e4m3fn, scales="float", return_lse=True)
    for case in (RAGGED, Case(), scaled, MLA, DECODE.but(check="graph"), MLA.but(check="graph")):
        check("flashinfer", case)
    assert not bind.unused


def test_flash_attn(machine, bind):
    library = nvidia.with_flash_attn(machine)
    for name in ("flash_attn_varlen_func", "flash_attn_with_kvcache"):
        bind(library, name, "flash_attn-2.8.3", "*/flash_attn/flash_attn_interface.py", name)
    for case in (Case(page_size=256, alibi=True), DECODE.but(kv="padded", starts=True)):
        check("flash_attn", case)
    assert not bind.unused


def test_flash_attn_4(machine, bind):
    source = ("flash_attn_4-4.0.0b43", "flash_attn/cute/interface.py", "_flash_attn_fwd")
    bind(nvidia.with_flash_attn_4(machine), "_flash_attn_fwd", *source)
    check("flash_attn_4", Case(sinks=True, return_lse=True))
    assert not bind.unused


def test_cudnn(machine, bind):
    library = nvidia.with_cudnn(machine)
    for name in ("create_handle", "set_stream"):
        bind(library, name, CUDNN, "cudnn/__init__.py", name)
    bind(library, "pygraph", CUDNN, "cudnn/_pygraph.py", "pygraph.__init__")
    for name in ("tensor", "build", "get_workspace_size", "execute"):
        bind(cudnn._Graph, name, CUDNN, "cudnn/_pygraph.py", f"pygraph.{name}")
    check("cudnn", RAGGED.but(return_lse=True))
    assert not bind.unused
    # `sdpa` hands its keywords to the compiled module, which holds their names.
    binary = vendor_files.read(CUDNN, "cudnn/_compiled_module*.so")
    keywords = list(inspect.signature(cudnn._Graph.sdpa).parameters)[4:]
    assert [name for name in keywords if f"{name}\0".encode() not in binary] == []


@pytest.mark.parametrize(
    ("package", "binary", "schemas"),
    [
        ("fa3_fwd-0.0.3", "fa3_fwd/_C*.so", flash_attn_3.SCHEMAS["original"]),
        ("sgl_flash_mla-1.0.0", "flash_mla/_C_legacy*.so", flash_mla.SCHEMAS["sgl-flash-mla"]),
    ],
    ids=["flash_attn_3", "flash_mla"],
)
def test_operator_schemas(package, binary, schemas):
    assert vendor_files.missing_schemas(vendor_files.read(package, binary), schemas) == []
