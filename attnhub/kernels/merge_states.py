"""`merge`: a program takes a few heads, counted over all tokens, and one block of their columns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.fp8 import narrow, widen
from attnhub.kernels.launch import admit_next, await_inputs


class Side(NamedTuple):
    """The strides of one output and its LSE."""

    row: Any
    head: Any
    column: Any
    lse_row: Any
    lse_head: Any


@dataclass(frozen=True)
class Config:
    dim: int
    tile_heads: int
    tile_columns: int
    overlap: bool


@triton.jit
def _read(
    out: tl.tensor, lse: tl.tensor, s: Side, row: tl.tensor, head: tl.tensor, columns: tl.tensor, inside: tl.tuple
) -> tuple:
    values = tl.load(out + row * s.row + head * s.head + columns * s.column, inside[1])
    return widen(values), tl.load(lse + row * s.lse_row + head * s.lse_head, inside[0])


@triton.jit
def merge(
    out_a: tl.tensor,
    lse_a: tl.tensor,
    out_b: tl.tensor,
    lse_b: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    a: Side,
    b: Side,
    heads: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
) -> None:
    await_inputs(C.overlap)
    admit_next(C.overlap)
    at = (tl.program_id(0) * C.tile_heads + tl.arange(0, C.tile_heads))[:, None]
    columns = (tl.program_id(1) * C.tile_columns + tl.arange(0, C.tile_columns)).to(tl.int64)[None, :]
    inside = (at < count, (at < count) & (columns < C.dim))
    row, head = (at // heads).to(tl.int64), (at % heads).to(tl.int64)
    x_a, own_a = _read(out_a, lse_a, a, row, head, columns, inside)
    x_b, own_b = _read(out_b, lse_b, b, row, head, columns, inside)
    none_a, none_b = own_a == float("-inf"), own_b == float("-inf")
    peak = tl.where(none_a & none_b, 0.0, tl.maximum(own_a, own_b))
    weight_a, weight_b = tl.exp(own_a - peak), tl.exp(own_b - peak)
    total = weight_a + weight_b
    merged = tl.where(none_a, 0.0, x_a * (weight_a / total)) + tl.where(none_b, 0.0, x_b * (weight_b / total))
    tl.store(out + at.to(tl.int64) * C.dim + columns, narrow(merged, out.dtype.element_ty), inside[1])
    tl.store(lse + at, peak + tl.log(total), inside[0] & (tl.program_id(1) == 0))
