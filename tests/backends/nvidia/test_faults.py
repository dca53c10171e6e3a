"""A missing, broken or unsupported library makes its backend unavailable, with the real reason, and harms no other."""

import subprocess
import sys
import types

import pytest
import torch

import attnhub
from attnhub.backends.flashinfer import backend as flashinfer_backend
from attnhub.dispatch import registry
from attnhub.testing import Case, check
from tests.backends.emulators import flash_attn_3, nvidia
from tests.backends.emulators.common import operators

# Each backend's distribution, a version that it takes, one that it does not, and the package that it imports.
LIBRARIES = {
    "cudnn": ("nvidia-cudnn-frontend", "1.32.0", "1.14.0", "cudnn"),
    "flash_attn": ("flash-attn", "2.8.3", "2.5.9", "flash_attn"),
    "flash_attn_3": ("flash-attn-3", "3.0.0", None, "flash_attn_3"),
    "flash_attn_4": ("flash-attn-4", "4.0.0b43", "4.0.0b4", "flash_attn"),
    "flash_mla": ("flash-mla", "1.0.0", None, "flash_mla"),
    "flashinfer": ("flashinfer-python", "0.7.2.post1", "0.2.5", "flashinfer"),
    "xformers": ("xformers", "0.0.35", "0.0.28", "xformers"),
}
BREAKAGES = {
    "raise ImportError('libcudart.so.12: cannot open shared object file')": "libcudart.so.12",
    "raise OSError('undefined symbol: _ZN3c104cuda9SetDeviceEi')": "undefined symbol",
    "raise RuntimeError('built for CUDA 11.8')": "RuntimeError: built for CUDA 11.8",
    "raise SystemExit('no driver')": "no driver",
    "def (": "SyntaxError",
}

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="real libraries may be installed")


def refusal(name):
    """Why `name` is unavailable, having checked that a call naming it says so and that one naming nothing runs."""
    assert name not in attnhub.available_backends()
    found = registry.probe(registry.backends()[name]).refusal
    with pytest.raises(attnhub.Unsupported) as raised:
        check(name, Case(kv="ragged"))
    assert found.reason in str(raised.value) and found.remedy
    check("torch", Case(kv="ragged"))
    return found.reason


@pytest.mark.parametrize("name", LIBRARIES)
def test_missing(machine, name):
    machine.become("sm90")
    assert refusal(name).replace("_", "-").partition(", nor")[0] == f"{LIBRARIES[name][0]} is not installed"


@pytest.mark.parametrize("source", BREAKAGES)
@pytest.mark.parametrize("name", LIBRARIES)
def test_broken(machine, name, source):
    distribution, version, _, package = LIBRARIES[name]
    other = "flashinfer" if name == "cudnn" else "cudnn"
    getattr(nvidia, f"with_{other}")(machine)
    machine.install(distribution, version, package, source)
    assert BREAKAGES[source] in refusal(name)
    assert other in attnhub.available_backends()


@pytest.mark.parametrize("name", [name for name in LIBRARIES if LIBRARIES[name][2]])
def test_an_unsupported_version_is_not_even_imported(machine, name):
    distribution, _, version, package = LIBRARIES[name]
    machine.become("sm90").install(distribution, version, package, "raise AssertionError('imported')")
    assert f"{distribution} {version} is installed, but" in refusal(name)


@pytest.mark.parametrize("present", ["flash_attn", "flash_attn_3", "flash_attn_4"])
def test_the_flash_attentions_are_told_apart(machine, present):
    getattr(nvidia, f"with_{present}")(machine, arch="sm90")
    assert [name for name in attnhub.available_backends() if name.startswith("flash_attn")] == [present]


def test_flash_attn_4_overwritten_by_flash_attn_2(machine):
    del nvidia.with_flash_attn_4(machine).TensorwiseScales
    assert "overwrites" in refusal("flash_attn_4")


def test_flash_attn_3_without_its_operator(machine):
    nvidia.with_flash_attn_3(machine)
    machine.patch.setitem(vars(torch.ops), "flash_attn_3", types.SimpleNamespace())
    assert "no operator flash_attn_3::fwd" in refusal("flash_attn_3")


def test_flash_attn_3_without_variable_lengths(machine):
    nvidia.with_flash_attn_3(machine, disabled=("VARLEN",))
    assert "DISABLE_VARLEN" in refusal("flash_attn_3")


@pytest.mark.parametrize(("name", "file"), [("flash_attn_3", "_vllm_fa3_C"), ("flash_mla", "_flashmla_C")])
def test_an_engine_built_without_the_library(machine, name, file):
    nvidia.with_binary(machine.become("sm90"), "vllm", "0.26.0+cpu", "vllm/_C", "_C", None)
    assert refusal(name).startswith("vllm 0.26.0+cpu: it was built without") and file in refusal(name)


def test_a_broken_build_of_flash_attn_3_gives_way_to_the_next(machine):
    machine.install("flash-attn-3", "3.0.0", "flash_attn_3", "raise OSError('undefined symbol')")
    nvidia.with_engine_flash_attn_3(machine, "sglang")
    assert registry.probe(registry.backends()["flash_attn_3"]).versions == {"sglang-kernel": "0.4.5"}


def test_an_engines_flash_attn_3_with_an_argument_that_is_not_known(machine):
    schema = flash_attn_3.SCHEMAS["vllm"][0].replace("int cp_rank", "int stride")
    place = ("vllm/vllm_flash_attn/_vllm_fa3_C", "_vllm_fa3_C", operators("later", {schema: None}))
    nvidia.with_binary(machine.become("sm90"), "vllm", "9.0", *place)
    assert "needs an unknown argument, stride" in refusal("flash_attn_3")


def test_flash_mla_without_its_kernels_for_hopper(machine):
    del nvidia.with_flash_mla(machine, "flash_mla").dense_decode_fwd
    assert "has no dense_decode_fwd" in refusal("flash_mla")


def test_flash_attn_without_a_kernel_for_this_gpu(machine):
    def fail(*args, **keywords):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    nvidia.with_flash_attn(machine).flash_attn_varlen_func = fail
    assert "no kernel image" in refusal("flash_attn")


def test_an_old_cudnn_under_a_new_frontend(machine):
    nvidia.with_cudnn(machine, version=91002)
    assert "cuDNN 9.10.2 is loaded" in refusal("cudnn")


def test_flashinfer_with_no_compiler(machine):
    can_get_kernels = flashinfer_backend._can_get_kernels
    nvidia.with_flashinfer(machine)
    machine.patch.setattr(flashinfer_backend, "_can_get_kernels", can_get_kernels)
    machine.patch.setattr(flashinfer_backend.shutil, "which", lambda name: None)
    assert "nvcc was not found" in refusal("flashinfer")
    machine.install("flashinfer-jit-cache", "0.7.2", "flashinfer_jit_cache", "")
    assert "flashinfer" in attnhub.available_backends()


def test_xformers_0_0_36_without_mslk(machine):
    machine.become("sm90").install("xformers", "0.0.36", "xformers.ops", object())
    assert "without `mslk`" in refusal("xformers")
    assert "0.0.35" in registry.backends()["xformers"].install


def test_xformers_beside_flash_attn_4(machine):
    four = machine.become("sm90").install("flash-attn-4", "4.0.0b43", "flash_attn", object())
    machine.install("xformers", "0.0.35", "xformers", object()).__path__ = [str(machine.site)]
    source = "import importlib.util\nif importlib.util.find_spec('flash_attn'): import flash_attn.flash_attn_interface"
    (machine.site / "ops.py").write_text(source)
    try:
        assert "without `mslk`" in refusal("xformers")  # So its import got to the end.
    finally:
        sys.modules.pop("xformers.ops", None)
    assert sys.modules["flash_attn"] is four


def test_xformers_whose_extension_did_not_load(machine):
    ops = types.SimpleNamespace(memory_efficient_attention_forward=None)
    machine.become("sm90").install("xformers", "0.0.35", "xformers.ops", ops)
    extension = machine.install("unrelated", "1", "xformers._cpp_lib", object())
    extension._cpp_library_load_exception = OSError("xFormers was built for:\n    PyTorch 2.10.0+cu128")
    assert "built for: PyTorch 2.10.0+cu128" in refusal("xformers")


def test_importing_attnhub_and_listing_its_backends_loads_no_library(tmp_path):
    for *_, package in LIBRARIES.values():
        (tmp_path / f"{package}.py").write_text("import os; os._exit(3)")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import attnhub; print(attnhub.available_backends())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "'torch'" in done.stdout
