"""No default dtype, default device or autocast changes what the `torch`, `reference` and vendor backends give."""

import contextlib
import sys

import pytest
import torch

import attnhub
from attnhub.backends import npu
from attnhub.conformance.cases.inputs import build
from attnhub.testing import Case
from tests.backends.emulators import nvidia
from tests.backends.emulators.flash_attn_npu import FlashAttnNpu3
from tests.backends.torch.test_attention import DEVICES, random_step
from tests.machine import forget


@contextlib.contextmanager
def defaults(dtype, device, autocast):
    """`autocast` is the type of device that has it on, in bfloat16, or None."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device), torch.autocast(autocast or "cpu", torch.bfloat16, enabled=autocast is not None):
            yield
    finally:
        torch.set_default_dtype(before)


def assert_unchanged(call, device="cpu"):
    """The unusual state comes first, so that it meets whatever is made once and kept."""
    forget()
    with defaults(torch.bfloat16, "meta", device):
        got = call()
    forget()
    torch.testing.assert_close(got, call(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_attention(backend, device):
    for seed in range(600, 620):
        tensors, options = random_step(seed, device)
        assert_unchanged(lambda: attnhub.prefill(*tensors, backend=backend, return_lse=True, **options), device)  # noqa: B023


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_cache_operations(backend, device):
    q, k, v = torch.randn(3, 1, 2, 2, 16, dtype=torch.float16, device=device)
    cache, lse = torch.zeros(2, 1, 16, 2, 16, dtype=q.dtype, device=device), torch.randn(2, 2, 2, device=device)
    slots, (cos, sin) = torch.tensor([3, 9], device=device), torch.randn(2, 10, 8, device=device)

    def call():
        rotated, written, padded = cache.clone(), cache.clone(), cache.clone()
        attnhub.write_kv(k[0], v[0], *written, slots, backend=backend)
        first = attnhub.rope_write(q[0], k[0], v[0], *rotated, slots, slots, cos, sin, backend=backend)
        second = attnhub.rope_padded(q, k, v, *padded, attnhub.Batch.padded(kv_lens=[3, 5]), backend=backend)
        return rotated, written, padded, first, second, attnhub.merge(k[0], lse[0], v[0], lse[1], backend=backend)

    assert_unchanged(call, device)


LIBRARIES = {
    "aiter": lambda machine: machine.with_aiter(),
    "npu": lambda machine: machine.with_torch_npu(),
    "flash_attn_npu": lambda machine: machine.with_flash_attn_npu(FlashAttnNpu3),
    **{
        name: getattr(nvidia, f"with_{name}")
        for name in ("cudnn", "flash_attn", "flash_attn_3", "flash_attn_4", "flashinfer")
    },
}


class OrdinaryInEmulators(torch.overrides.TorchFunctionMode):
    """An emulator stands for a compiled kernel, which the defaults do not reach."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        frame = sys._getframe()
        while frame and not frame.f_globals["__name__"].startswith("tests.backends.emulators"):
            frame = frame.f_back
        emulated = frame or isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
        with defaults(torch.float32, "cpu", None) if emulated else contextlib.nullcontext():
            kwargs = dict(kwargs or {})
            if frame and func in (torch.arange, torch.empty, torch.full, torch.ones, torch.tensor, torch.zeros):
                kwargs.setdefault("device", "cpu")
            return func(*args, **kwargs)


@pytest.mark.parametrize("name", LIBRARIES)
def test_vendor_adapters(machine, name):
    LIBRARIES[name](machine)
    npu._fixed_mask.cache_clear()
    base, ran = Case(dtype=torch.float16, head_dim=128, page_size=256, poison="none"), 0
    for case in (
        base.but(kv="ragged", return_lse=True, sinks=True, q_lens=(5, 2), kv_lens=(9, 0)),
        base.but(kv="ragged", sliding_window=4),
        base.but(call="decode", return_lse=True),
    ):
        inputs = build(case, torch.device("cpu"))
        with contextlib.suppress(attnhub.Unsupported):
            forget()
            with defaults(torch.bfloat16, "meta", "cpu"), OrdinaryInEmulators():
                got = inputs.attend(name)
            forget()
            torch.testing.assert_close(got, inputs.attend(name), atol=0, rtol=0)
            ran += 1
    assert ran
