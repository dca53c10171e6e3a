"""Inputs and expectations for the tests of RoPE and the cache writes."""

import itertools
from types import SimpleNamespace

import pytest
import torch

GPU = torch.cuda.is_available()
TRITON = ("triton", "cuda" if GPU else "cpu")
PLACES = [("torch", "cpu"), pytest.param("torch", "cuda", marks=pytest.mark.gpu), TRITON]
everywhere = pytest.mark.parametrize(("backend", "device"), PLACES)


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.element_size()])


def same_bits(a, b):
    return torch.equal(bits(a), bits(b))


def assert_rounded(got, want):
    """`got` is the rounding of a float32 computation whose float64 result, rounded, is `want`."""
    assert got.dtype == want.dtype
    eps = max(torch.finfo(got.dtype).eps, 0.25 if got.dtype == torch.float8_e5m2fnuz else 0)
    least = torch.finfo(got.dtype).tiny * eps
    torch.testing.assert_close(got.float(), want.float(), rtol=eps, atol=max(2e-6, least), equal_nan=True)
    if got.element_size() < 4:
        assert (got.float().nan_to_num() != want.float().nan_to_num()).sum() <= 2 + got.numel() / 200


def paged_cache(layout, pages, page, heads, dims, dtype, device, gaps=False):
    """`(k_cache, v_cache, memory)`: views into the middle of random memory. `gaps` gives every axis a wider stride."""
    shapes = {
        "NHD": [(pages, page, heads, dim) for dim in dims],
        "HND": [(pages, heads, page, dim) for dim in dims],
        "blocked": [(pages, heads, dims[0] // 4, page, 4), (pages, heads, dims[1], page)],
    }[layout]
    wide = [torch.Size([size * (1 + gaps) for size in shape]) for shape in shapes]
    sizes = [4096, wide[0].numel(), 4096, wide[1].numel(), 4096]
    memory = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(7)).to(device, dtype)
    caches = (part.view(shape) for part, shape in zip(memory.split(sizes)[1::2], wide, strict=True))
    return *(cache[(slice(None, None, 1 + gaps),) * cache.ndim] for cache in caches), memory


def padded_mask(q_lens, kv_lens, padding, device):
    """The fields of xformers' padded-keys mask."""
    starts = [0, *itertools.accumulate(q_lens)]
    seqstart, seqlen = (torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, kv_lens))
    return SimpleNamespace(
        q_seqinfo=SimpleNamespace(seqstart=seqstart, seqstart_py=starts),
        k_seqinfo=SimpleNamespace(seqlen=seqlen, seqlen_py=list(kv_lens), padding=padding),
    )


@pytest.fixture
def as_device_values(monkeypatch):
    """Treat CPU tensors as a device's, whose values are not checked."""
    monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)
