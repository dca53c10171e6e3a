"""The cache operations as backends get them: checked, with their outputs allocated and their indices on the device."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from attnhub.core import hardware
from attnhub.core.tensors import Scale

CACHE_OPS = ("write_kv", "rope_write", "rope_padded", "merge")


class WriteKv(NamedTuple):
    """`k` and `v` are `[T, Hkv, D]`. Scales are None, floats, or tensors on the device.

    Such a tensor has one element, or for a backend with "head_scales" may be `[Hkv]` with any stride.
    """

    k: torch.Tensor
    v: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    slots: torch.Tensor
    layout: str
    k_scale: Scale
    v_scale: Scale


class RopeWrite(NamedTuple):
    """Rotate `q` into `out`, and do `write` with its `k` rotated."""

    write: WriteKv
    q: torch.Tensor
    out: torch.Tensor
    positions: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    interleaved: bool


class Rope(NamedTuple):
    """The keywords of `rope_padded` that are not tensors, under xformers' names."""

    theta: float = 10000.0
    linear_scale: float = 1.0
    use_dynamic_scaling: bool = False
    dynamic_old_context_len: float = 8192.0
    dynamic_scale_factor: float = 16.0
    dynamic_low_freq_factor: float = 1.0
    dynamic_high_freq_factor: float = 32.0
    adjacents: bool = True
    internal_dtype: str = ""


class PaddedLengths(NamedTuple):
    """Lengths on the device, int32 or int64. With no `cu_seqlens_q`, every sequence has as many tokens."""

    cu_seqlens_q: torch.Tensor | None
    kv_lens: torch.Tensor
    kv_starts: torch.Tensor | None


class RopePadded(NamedTuple):
    """Tensors are `[1, T, H, D]` or `[1, T, G, H, D]`; a cache is `[1, B * padding, ...]` or `[B, padding, ...]`.

    `attn_bias` is what the caller passed, and `sequences` what it says.
    """

    xq: torch.Tensor
    xk: torch.Tensor
    xv: torch.Tensor
    cache_k: torch.Tensor
    cache_v: torch.Tensor
    out_q: torch.Tensor
    sequences: PaddedLengths
    first_seqpos: torch.Tensor | None
    seqpos: torch.Tensor | None
    rope: Rope
    attn_bias: Any

    @property
    def padding(self) -> int:
        return self.cache_k.shape[:2].numel() // max(len(self.sequences.kv_lens), 1)

    def by_sequence(self, cache: torch.Tensor) -> torch.Tensor:
        """A cache as `[B, padding, ...]`, with one head if its heads are one in memory."""
        cache = cache if cache.stride(-2) else cache[..., :1, :]
        return cache.view(len(self.sequences.kv_lens), self.padding, *cache.shape[2:])


class Merge(NamedTuple):
    """Outputs are `[rows, H, D]` and LSEs `[rows, H]`. `out` and `lse` are contiguous."""

    out_a: torch.Tensor
    lse_a: torch.Tensor
    out_b: torch.Tensor
    lse_b: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor


CacheCall = WriteKv | RopeWrite | RopePadded | Merge

_captured: set["Constant"] = set()  # Never freed: a CUDA graph reads them, and we cannot tell when it is destroyed.


class Constant:
    """Integers on the host, copied to a device once for each stream, with no wait."""

    def __init__(self, values: np.ndarray) -> None:
        self._host = torch.from_numpy(values)
        self._copies: dict[tuple[torch.device, int], torch.Tensor] = {}

    def on(self, device: torch.device) -> torch.Tensor:
        stream = hardware.current_stream(device)
        if stream and hardware.capturing(device):
            _captured.add(self)
            earlier = [copy for (where, _), copy in self._copies.items() if where == device]
            return earlier[0] if earlier else self._upload(device)  # A captured copy is made only at replay.
        copy = self._copies.get((device, stream))
        if copy is None:
            copy = self._copies[device, stream] = self._upload(device)
        return copy

    def _upload(self, device: torch.device) -> torch.Tensor:
        if device.type != "cuda":
            return self._host.to(device)
        self._host = self._host.pin_memory()
        return self._host.to(device, non_blocking=True)


@functools.lru_cache(maxsize=64)
def turns(rope: Rope, dim: int) -> Constant:
    """The RoPE frequency of each pair of columns, in units of 2^-64 of a full turn per position.

    An int64 product with a position then wraps at whole turns, so an angle is as accurate at position 10^9 as at 1.
    A float32 product is already off by 0.004 at 65,535.
    """
    circles = rope.theta ** (np.arange(0, dim, 2) / -dim) / (2 * math.pi)
    if rope.use_dynamic_scaling:
        low, high = rope.dynamic_low_freq_factor, rope.dynamic_high_freq_factor
        in_context = circles * rope.dynamic_old_context_len
        kept = ((in_context - low) / (high - low)).clip(0, 1) if high > low else in_context >= low
        circles *= kept + (1 - kept) / rope.dynamic_scale_factor
    units = [round(math.ldexp(math.fmod(x, 1), 64)) % 2**64 for x in circles / rope.linear_scale]
    return Constant(np.array(units, np.uint64).view(np.int64))
