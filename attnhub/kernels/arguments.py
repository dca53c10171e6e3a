"""Describes a call's tensors to the attention kernels."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from attnhub import tensors
from attnhub.kernels.launch import Typed, pointer
from attnhub.kernels.pieces import CacheStrides, RowStrides, Sizes, Tensors
from attnhub.spec import MAX_INDEX, Spec
from attnhub.tensors import Extras

NO_BOUND = 1 << 29  # A window's side that reaches past every key, yet overflows nothing when added to a position.


class Operands(NamedTuple):
    """Examples of a call's tensors."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    extras: Extras


class Layout(NamedTuple):
    """One tensor's strides in the kernels' order, and whether it can be read 16 bytes at a time."""

    strides: tuple[int, ...]
    dense: int | None  # Which of the strides is 1 and runs along such vectors.
    unit: int  # Elements in 16 bytes.

    @property
    def huge(self) -> bool:
        return max(self.strides) > MAX_INDEX

    def typed(self) -> list[Any]:
        """Strides are 32-bit where all fit, since a 32 by 32-bit product with a 64-bit result is one instruction."""
        kind, multiple = "i64" if self.huge else "i32", 1 if self.dense is None else self.unit
        return [tl.constexpr(1) if i == self.dense else Typed(s, kind, multiple) for i, s in enumerate(self.strides)]


def _layout(x: torch.Tensor, strides: tuple[int, ...], *candidates: int) -> Layout:
    unit = 16 // x.element_size()
    for axis in candidates:
        others = math.gcd(*strides[:axis], *strides[axis + 1 :])
        if strides[axis] == 1 and not others % unit and not x.data_ptr() % 16:
            return Layout(strides, axis, unit)
    return Layout(strides, None, unit)


def _cache_layout(spec: Spec, x: torch.Tensor) -> Layout:
    s = x.stride()
    if spec.kv == "ragged":
        return _layout(x, (0, s[0], s[1], 0, s[2]), 4)
    if spec.layout == "NHD":
        return _layout(x, (s[0], s[1], s[2], 0, s[3]), 4)
    if spec.layout == "HND":
        return _layout(x, (s[0], s[2], s[1], 0, s[3]), 4)
    if x.ndim == 5:
        return _layout(x, (s[0], s[3], s[1], s[2], s[4]), 4)
    return _layout(x, (s[0], s[3], s[1], 0, s[2]), 1, 4)


class Memory(NamedTuple):
    """How a call's tensors lie in memory."""

    q: Layout
    k: Layout
    v: Layout
    out: Layout
    x: int
    v_in_k: bool
    ragged: bool
    rows: int
    cache: tensors.CacheShape

    @classmethod
    def of(cls, spec: Spec, call: Operands) -> "Memory":
        q, k, v, out, _ = call
        return cls(
            _layout(q, q.stride(), 2),
            _cache_layout(spec, k),
            _cache_layout(spec, v),
            _layout(out, out.stride(), 2),
            k.shape[-1] if spec.layout == "blocked" else 0,
            spec.layout != "blocked" and tensors.value_in_key(k, v),
            spec.kv == "ragged",
            q.shape[0],
            tensors.cache_shape(k, v, spec.kv, spec.layout),
        )

    @property
    def v_along_keys(self) -> bool:
        return self.v.dense == 1

    @property
    def distinct(self) -> bool:
        """Whether no axis of K or V has stride 0, which TMA does not take."""
        first = int(self.ragged)
        return all(self.k.strides[first:3]) and all(self.v.strides[first:3])

    @property
    def vectorised(self) -> bool:
        """Whether every tensor's rows are dense and aligned."""
        return not self.x and (self.q.dense, self.k.dense, self.v.dense, self.out.dense) == (2, 4, 4, 2)


def variant(memory: Memory, extras: Extras) -> tuple:
    """What, beside the spec, decides which compiled kernels a call needs."""
    kinds = tuple(x.dtype if isinstance(x, torch.Tensor) else x is None for x in extras)
    layouts = tuple((layout.dense, layout.huge) for layout in (memory.q, memory.k, memory.v, memory.out))
    return layouts, memory.x, memory.v_in_k, memory.distinct, kinds


def typed_tensors(call: Operands, memory: Memory, lse: torch.Tensor) -> Tensors:
    main = (pointer(x, layout.dense is not None) for x, layout in zip(call[:4], memory[:4], strict=True))
    extras = (pointer(x) if isinstance(x, torch.Tensor) else None for x in call.extras)
    return Tensors._make([*main, pointer(lse), *extras, 1.0, 1.0])


def sizes(spec: Spec, memory: Memory, typed: bool = False) -> Sizes:
    """The `Sizes` of a call: with types for compiling, or as plain values for launching."""
    q, k, v, out = (
        layout.typed() if typed else layout.strides for layout in (memory.q, memory.k, memory.v, memory.out)
    )
    left, right = (NO_BOUND if side < 0 else side for side in spec.window)
    return Sizes(
        RowStrides(*q),
        CacheStrides(*k),
        CacheStrides(*v),
        RowStrides(*out),
        memory.rows,
        memory.cache.pages,
        memory.cache.page_size,
        left,
        right,
        spec.softcap or 1.0,
        int(spec.return_lse),
    )
