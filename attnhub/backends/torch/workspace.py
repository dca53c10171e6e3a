"""The CPU buffers that are reused from call to call, since faulting in new pages costs more than filling them.

They belong to the thread, and all plans share them. Nothing else keeps a buffer or a view of one after a call returns,
so idle plans hold none, and a plan may move between threads. Other devices rely on torch's caching allocator.
"""

import math
import threading
from typing import NamedTuple

import torch

from attnhub.core.bounded import Bounded

_MAX_SCRATCH = 1 << 20  # Elements: 4 MB of float32. A larger tensor is allocated each time, to bound idle memory.
_MAX_VIEWS = 1024  # Enough for the KV splits of a few hundred sequences, at about 2 KB each.


def _allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):  # A later call may write to it outside inference mode.
        return torch.empty(count, dtype=dtype, device="cpu")


class Scratch:
    """Room for one tensor at a time."""

    def __init__(self) -> None:
        self._buffers: dict[torch.dtype, tuple[int, torch.Tensor]] = {}  # Each with its capacity.

    def like(self, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """A contiguous tensor of `x`'s dtype and device, valid until the next call."""
        count = math.prod(shape)
        if count > _MAX_SCRATCH or not x.is_cpu:
            return x.new_empty(shape)
        capacity, buffer = self._buffers.get(x.dtype, (0, None))
        if buffer is None or count > capacity:
            capacity = min(2 * count, _MAX_SCRATCH)
            buffer = _allocate(capacity, x.dtype)
            self._buffers[x.dtype] = capacity, buffer
        return buffer.resize_(shape)

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        return self.like(x, x.shape).copy_(x)


class SplitShape(NamedTuple):
    """One KV split of a decode."""

    dtype: torch.dtype
    rows: tuple[int, int, int, int]  # `(n, keys, Hkv, D)`
    k_width: int  # `Runs.width` of each cache.
    v_width: int


class SplitViews(NamedTuple):
    """The memory that a split's K and V are gathered into: as runs to write, and as `[n, Hkv, keys, D]` to read."""

    k_runs: torch.Tensor
    v_runs: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


class _ThreadBuffers(threading.local):
    def __init__(self) -> None:
        self.q, self.k, self.v = Scratch(), Scratch(), Scratch()
        self.dense_k, self.dense_v = Scratch(), Scratch()
        self._decode: dict[torch.dtype, torch.Tensor] = {}
        self._views: Bounded[SplitShape, SplitViews] = Bounded(_MAX_VIEWS)

    def split_views(self, shape: SplitShape) -> SplitViews:
        """Views are cached, because making them takes as long as attending to a short sequence."""
        return self._views.get(shape) or self._views.put(shape, self._new_views(shape))

    def _new_views(self, shape: SplitShape) -> SplitViews:
        count, buffer = math.prod(shape.rows), self._decode.get(shape.dtype)
        v_start = count + -count % 64  # On a cache line.
        if buffer is None or len(buffer) < v_start + count:
            self._views.clear()  # They would keep the outgrown buffer alive.
            buffer = self._decode[shape.dtype] = _allocate(3 * v_start, shape.dtype)  # K, V and room to grow.
        with torch.inference_mode(False):
            k, v = buffer[:count], buffer[v_start : v_start + count]
            return SplitViews(
                k_runs=k.view(-1, shape.k_width),
                v_runs=v.view(-1, shape.v_width),
                k=k.view(shape.rows).transpose(1, 2),
                v=v.view(shape.rows).transpose(1, 2),
            )


BUFFERS = _ThreadBuffers()
