"""Which backend a call gets on simulated hardware, with libraries present and absent. No kernel of a GPU runs."""

import sys
from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub import Spec, Unsupported
from attnhub.conformance.cases.inputs import build
from attnhub.core import hardware
from attnhub.core.support import Usage
from attnhub.dispatch import registry, select
from attnhub.testing import Case
from tests.backends.emulators import aiter
from tests.backends.emulators.flash_attn_npu import FlashAttnNpu3
from tests.machine import forget

NVIDIA = {"cudnn", "flash_attn", "flash_attn_3", "flash_attn_4", "flashinfer", "xformers"}
VENDORS = NVIDIA | {"flash_mla", "aiter", "npu", "flash_attn_npu"}
# For each target: what runs with nothing but torch installed, and the libraries that have a kernel for it.
TARGETS = {
    "sm75": ("torch", {"flashinfer"}),
    "sm80": ("triton", NVIDIA),
    "sm90": ("triton", NVIDIA | {"flash_mla"}),
    "sm100": ("triton", NVIDIA - {"flash_attn_3"}),
    "sm120": ("triton", NVIDIA - {"flash_attn_3"}),
    "gfx90a": ("triton", {"aiter"}),
    "gfx942": ("triton", {"aiter"}),
    "gfx950": ("triton", {"aiter"}),
    "gfx1201": ("triton", set()),
    "ascend910b": ("torch", {"npu", "flash_attn_npu"}),
    "ascend950": ("torch", {"npu"}),
    "ascend310p": ("torch", set()),
    "cpu": ("torch", set()),
}
PACKED = Spec(q_heads=32, kv_heads=8, head_dim=128, dtype=torch.float16, kv="ragged")
PAGED = replace(PACKED, kv="paged", page_size=16)
DECODE = replace(PAGED, max_q_len=1)
MLA = replace(DECODE, q_heads=128, kv_heads=1, head_dim=576, value_dim=512, page_size=64)
EXOTIC = replace(DECODE, dtype=torch.float32, kv_dtype=None, layout="blocked", softcap=5.0, softcap_fn="softsign")
everywhere = pytest.mark.parametrize("arch", TARGETS)


@pytest.fixture
def simulate(machine):
    """Become `arch` with only these backends' libraries loadable. Returns the set of those that were loaded."""

    def simulate(arch, libraries):
        loaded = set()

        def probe(cls):
            loaded.add(cls.name)
            if cls.name not in libraries:
                raise Unsupported(f"{cls.name}'s library is not installed")
            return {}

        machine.patch.setenv("ATTNHUB_FIRST_USE", "0")
        for name in (*VENDORS, "triton"):
            cls = registry.backends()[name]
            machine.patch.setattr(cls, "probe", classmethod(probe))
            machine.patch.setattr(cls, "rows_here", classmethod(lambda cls: cls.rows))
        machine.become(arch)
        return loaded

    return simulate


def chosen(spec, **usage):
    device = torch.device("cpu")
    return select.choose(select.Request(spec, hardware.detect(device), device, Usage(**usage))).backend.name


def reasons(spec):
    return {candidate.name: candidate for candidate in attnhub.explain(spec).candidates}


@everywhere
def test_with_no_vendor_library(simulate, arch):
    simulate(arch, {"triton"})
    default, vendors = TARGETS[arch]
    assert {attnhub.explain(spec).backend for spec in (PACKED, PAGED, DECODE, EXOTIC)} == {default}
    assert not VENDORS & set(attnhub.available_backends())
    standing = reasons(PACKED)
    for name in VENDORS:
        assert ("is not installed" if name in vendors else f"not on {arch}") in standing[name].reason
        assert standing[name].remedy


@everywhere
def test_with_every_library_only_those_for_the_hardware_are_offered_or_even_loaded(simulate, arch):
    loaded = simulate(arch, {*VENDORS, "triton"})
    default, vendors = TARGETS[arch]
    assert VENDORS & set(attnhub.available_backends()) == vendors
    assert {attnhub.explain(spec).backend for spec in (PACKED, PAGED, DECODE)} <= {default, *vendors}
    assert attnhub.explain(EXOTIC).backend == default
    for name in VENDORS - vendors:
        with pytest.raises(Unsupported, match=f"not on {arch}"):
            attnhub.Plan(replace(PACKED, backend=name))
    assert loaded - {"triton"} == vendors


@pytest.mark.parametrize(("arch", "vendor"), [(arch, name) for arch in TARGETS for name in sorted(TARGETS[arch][1])])
def test_without_triton_any_one_library_is_preferred_to_torch(simulate, arch, vendor):
    simulate(arch, {vendor})
    assert chosen(MLA if vendor == "flash_mla" else replace(PACKED, finite_cache=True)) == vendor
    assert chosen(EXOTIC) == "torch"


@everywhere
def test_a_described_target_gets_the_same_answer_with_nothing_loaded(simulate, arch):
    loaded, absent = simulate(arch, {*VENDORS, "triton"}), hardware.target(arch)
    described = [select.choose(select.Request(spec, absent, None, Usage())).backend.name for spec in (PACKED, DECODE)]
    assert not loaded
    assert described == [chosen(PACKED), chosen(DECODE)]


def test_sm75_has_no_bfloat16_kernel(simulate):
    simulate("sm75", {*VENDORS, "triton"})
    assert chosen(PACKED) == "flashinfer"
    assert chosen(replace(PACKED, dtype=torch.bfloat16, kv_dtype=None)) == "torch"


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
def test_on_rocm_triton_covers_what_aiter_refuses(simulate, arch):
    simulate(arch, {*VENDORS, "triton"})
    for spec in (PACKED, replace(DECODE, page_size=1), replace(DECODE, finite_cache=True)):
        assert chosen(spec) == chosen(spec, cuda_graph=True, host_lens=False, uniform_q=False) == "aiter"
    assert chosen(replace(PAGED, finite_cache=True)) == ("triton" if arch == "gfx90a" else "aiter")
    assert "finite_cache=True" in reasons(DECODE)["aiter"].remedy
    for spec in (
        DECODE,
        replace(PAGED, finite_cache=True, page_size=64),
        replace(DECODE, finite_cache=True, kv_dtype=torch.float8_e4m3fnuz),
        replace(DECODE, finite_cache=True, head_dim=576, value_dim=512),
        replace(PAGED, page_size=1),
        # Decodes that only aiter's prefill kernels would take:
        replace(DECODE, finite_cache=True, sinks=True),
        replace(DECODE, finite_cache=True, softcap=30.0, sliding_window=4096),
        replace(DECODE, finite_cache=True, max_q_len=4),
        replace(PACKED, max_q_len=1),
        replace(PACKED, alibi=True),
        replace(PACKED, kv="padded"),
        replace(PACKED, batch_invariant=True),
    ):
        assert chosen(spec) == "triton"
    assert chosen(PACKED, aligned=False) == "triton"


def test_on_ascend_each_backend_covers_what_the_one_before_refuses(simulate):
    simulate("ascend910b", {*VENDORS, "triton"})
    assert chosen(DECODE) == chosen(DECODE, host_lens=False) == chosen(replace(PACKED, sinks=True)) == "npu"
    assert chosen(replace(DECODE, page_size=128, softcap=30.0)) == "flash_attn_npu"
    assert chosen(replace(DECODE, softcap=30.0)) == chosen(replace(DECODE, alibi=True)) == "torch"


@pytest.mark.parametrize("arch", ["sm80", "sm90", "gfx942"])
def test_lengths_on_the_device_are_not_read_back_while_triton_can_run(simulate, arch):
    simulate(arch, {*VENDORS, "triton"})
    for spec in (PACKED, PAGED, DECODE):
        on = hardware.detect(torch.device("cpu"))
        assert "host_lens" not in select.choose(select.Request(spec, on, None, Usage(host_lens=False))).row.needs


@pytest.mark.parametrize(
    ("backend", "library", "function", "argument"),
    [
        ("aiter", "aiter", "flash_attn_varlen_func", "softmax_scale"),
        ("npu", "torch_npu", "npu_fused_infer_attention_score", "scale"),
    ],
)
@pytest.mark.parametrize("wrong", [False, True])
def test_the_first_use_check_stands_between_a_library_and_the_caller(
    machine, recwarn, backend, library, function, argument, wrong
):
    machine.with_aiter() if backend == "aiter" else machine.with_torch_npu()
    registry.unregister("triton")
    module, inputs = sys.modules[library], build(Case(kv="ragged"), torch.device("cpu"))
    real = getattr(module, function)
    setattr(module, function, lambda *args, **kw: real(*args, **kw | {argument: kw[argument] * (1 + 0.1 * wrong)}))
    assert torch.equal(inputs.attend(None), inputs.attend("torch" if wrong else backend))
    assert [backend in str(warning.message) for warning in recwarn] == [True] * wrong


BROKEN = "raise RuntimeError('rocminfo not found')"
CKLESS = aiter.Aiter()
CKLESS.core.ENABLE_CK = False
FAULTS = [
    ("aiter", None, "amd-aiter is not installed"),
    ("aiter", ("aiter", "0.13.20191203", "aiter", "raise SystemExit"), "belongs to another package"),
    ("aiter", ("amd-aiter", "0.1.7.post2.dev18", "aiter", BROKEN), "0.1.7.post2.dev18 is installed, but >=0.1.20"),
    ("aiter", ("amd-aiter", "0.1.17", "aiter", aiter.Aiter()), "0.1.17 is installed, but >=0.1.20"),
    ("aiter", ("amd-aiter", "0.1.20", "aiter", BROKEN), "RuntimeError: rocminfo not found"),
    ("aiter", ("amd-aiter", "0.1.20", "aiter", "raise SystemExit('no GPU')"), "SystemExit: no GPU"),
    ("aiter", ("amd-aiter", "0.1.20", "aiter", ""), "lacks flash_attn_varlen_func, .*AITER_TRITON_ONLY"),
    ("aiter", ("amd-aiter", "0.1.20", "aiter", CKLESS), "ENABLE_CK=0"),
    ("npu", None, "torch-npu is not installed"),
    ("npu", ("torch-npu", "2.1.0", "torch_npu", ""), "2.1.0 is installed, but >=2.7.1"),
    ("npu", ("torch-npu", "2.13.0", "torch_npu", "raise ImportError('libhccl.so')"), "ImportError: libhccl.so"),
    ("flash_attn_npu", None, "flash-attn-npu is not installed"),
    ("flash_attn_npu", ("flash-attn-npu", "0.1.0", "flash_attn_npu_v3", ""), "0.1.0 is installed, but >=0.1.1"),
    ("flash_attn_npu", ("flash-attn-npu", "0.4.2", "flash_attn_npu", ""), "No module named 'flash_attn_npu_3'"),
    ("flash_attn_npu", ("flash-attn-npu", "0.4.2", "flash_attn_npu_3", "raise OSError('bad chip')"), "bad chip"),
]


@pytest.mark.parametrize(("backend", "package", "reason"), FAULTS, ids=[reason for *_, reason in FAULTS])
def test_a_missing_or_broken_library_gives_the_real_reason_and_disturbs_nothing(machine, backend, package, reason):
    machine.become("gfx942" if backend == "aiter" else "ascend910b")
    registry.unregister("triton")
    if package:
        machine.install(*package)
    assert attnhub.available_backends() == ["torch", "reference"]
    assert attnhub.Plan(PACKED).backend == "torch"
    with pytest.raises(Unsupported, match=f"{reason}.*remedy: .+"):
        attnhub.Plan(replace(PACKED, backend=backend))


def test_a_verdict_on_ascend_does_not_outlive_the_cann_version(machine):
    machine.with_flash_attn_npu(FlashAttnNpu3)
    classes = [registry.backends()[name] for name in ("npu", "flash_attn_npu")]
    before = [registry.versions(cls) for cls in classes]
    sys.modules["torch_npu"].npu.utils.get_cann_version = lambda: "9.1.0"
    forget()
    assert all(registry.versions(cls) != old for cls, old in zip(classes, before, strict=True))
