"""Puts the emulated NVIDIA libraries on a simulated machine."""

import importlib.machinery
import sys
import threading
import types

import torch

from attnhub.backends import cudnn as cudnn_backend
from attnhub.backends.flashinfer import backend, wrappers
from tests.backends.emulators import cudnn, flash_attn, flash_attn_3, flash_mla, flashinfer


def with_flash_attn(machine, disabled=(), arch="sm80"):
    library = flash_attn.FlashAttn2(disabled)
    return machine.become(arch).install("flash_attn", flash_attn.VERSION, "flash_attn.flash_attn_interface", library)


def with_flash_attn_3(machine, disabled=(), arch="sm90", distribution="flash_attn_3"):
    config = types.ModuleType("fa3_fwd_config" if distribution == "fa3_fwd" else "flash_attn_config")
    config.__spec__ = importlib.machinery.ModuleSpec(config.__name__, None)
    flags = {"FLASHATTENTION_DISABLE_BACKWARD": False, "FLASHATTENTION_ENABLE_VCOLMAJOR": True}
    config.CONFIG = {"build_flags": flags | {f"FLASHATTENTION_DISABLE_{flag}": True for flag in disabled}}
    machine.patch.setitem(sys.modules, config.__name__, config)
    machine.patch.setitem(vars(torch.ops), distribution, flash_attn_3.build(disabled=disabled))
    machine.become(arch).install(distribution, "3.0.0", f"{distribution}._C", object())


def with_binary(machine, distribution, version, file, namespace, operators):
    """A shared library that registers `operators` when it is loaded, in a package that must not be imported."""
    package, path = machine.site / file.partition("/")[0], machine.site / f"{file}.abi3.so"
    if not package.exists():
        machine.install(distribution, version, f"{package.name}_metadata", "")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    (package / "__init__.py").write_text("raise AssertionError('imported')")
    load_another = torch.ops.load_library

    def load_library(name):
        if name != str(path):
            return load_another(name)
        machine.patch.setitem(vars(torch.ops), namespace, operators)

    machine.patch.setitem(vars(torch.ops), "load_library", load_library)
    importlib.invalidate_caches()


def with_engine_flash_attn_3(machine, engine, arch="sm90"):
    place = {
        "vllm": ("vllm", "0.26.0", "vllm/vllm_flash_attn/_vllm_fa3_C", "_vllm_fa3_C"),
        "sglang": ("sglang-kernel", "0.4.5", "sgl_kernel/flash_ops", "sgl_kernel"),
    }[engine]
    with_binary(machine.become(arch), *place, flash_attn_3.build(engine))


def with_flash_mla(machine, distribution="vllm"):
    machine.become("sm90")
    if distribution not in flash_mla.SCHEMAS:
        return machine.install(distribution, "1.0.0", "flash_mla.cuda", flash_mla.Extension())
    place = {
        "vllm": ("0.26.0", "vllm/_flashmla_C", "_flashmla_C"),
        "sglang-kernel": ("0.4.5", "sgl_kernel/flashmla_ops", "sgl_kernel"),
        "sgl-flash-mla": ("1.0.0", "flash_mla/_C_legacy", "flash_mla_legacy"),
    }[distribution]
    return with_binary(machine, distribution, *place, flash_mla.build(distribution))


def with_flashinfer(machine, arch="sm90"):
    machine.patch.setattr(wrappers, "num_sms", lambda device: flashinfer.NUM_SMS)
    machine.patch.setattr(backend, "_can_get_kernels", lambda: True)
    return machine.become(arch).install("flashinfer-python", flashinfer.VERSION, "flashinfer", flashinfer.FlashInfer())


def with_flash_attn_4(machine, arch="sm90"):
    machine.become(arch).install("nvidia-cutlass-dsl", "4.6.3", "cutlass", object())
    interface = machine.install("flash-attn-4", "4.0.0b43", "flash_attn.cute.interface", object())
    interface._flash_attn_fwd, interface.TensorwiseScales = flash_attn.flash_attn_4_forward, tuple
    return interface


def with_cudnn(machine, arch="sm90", version=91900):
    machine.patch.setattr(cudnn_backend, "_threads", threading.local())
    return machine.become(arch).install("nvidia-cudnn-frontend", cudnn.VERSION, "cudnn", cudnn.Cudnn(version))
