"""Puts the emulated NVIDIA libraries on a simulated machine."""

import importlib.machinery
import sys
import threading
import types

import torch

from attnhub.backends import cudnn as cudnn_backend
from attnhub.backends.flashinfer import backend, wrappers
from tests.backends.emulators import cudnn, flash_attn, flashinfer


def with_flash_attn(machine, disabled=(), arch="sm80"):
    library = flash_attn.FlashAttn2(disabled)
    return machine.become(arch).install("flash_attn", flash_attn.VERSION, "flash_attn.flash_attn_interface", library)


def with_flash_attn_3(machine, disabled=(), arch="sm90", distribution="flash_attn_3"):
    config = types.ModuleType("fa3_fwd_config" if distribution == "fa3_fwd" else "flash_attn_config")
    config.__spec__ = importlib.machinery.ModuleSpec(config.__name__, None)
    flags = {"FLASHATTENTION_DISABLE_BACKWARD": False, "FLASHATTENTION_ENABLE_VCOLMAJOR": True}
    config.CONFIG = {"build_flags": flags | {f"FLASHATTENTION_DISABLE_{flag}": True for flag in disabled}}
    machine.patch.setitem(sys.modules, config.__name__, config)
    machine.patch.setitem(vars(torch.ops), distribution, flash_attn.flash_attn_3(disabled))
    machine.become(arch).install(distribution, "3.0.0", f"{distribution}._C", object())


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
