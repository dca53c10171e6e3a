"""`merge`: a CTA takes a few heads, counted over all tokens, and one block of their columns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.convert import round_to, to_float32


class Side(NamedTuple):
    """The strides of one output and its LSE."""

    row: Any
    head: Any
    column: Any
    lse_row: Any
    lse_head: Any


@dataclass(frozen=True)
class MergeConfig:
    dim: int
    tile_heads: int
    tile_columns: int
    pdl: bool


@triton.jit
def _read(
    out: tl.tensor, lse: tl.tensor, s: Side, row: tl.tensor, head: tl.tensor, columns: tl.tensor, inside: tl.tuple
) -> tuple:
    values = tl.load(out + row * s.row + head * s.head + columns * s.column, inside[1])
    return to_float32(values), tl.load(lse + row * s.lse_row + head * s.lse_head, inside[0])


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
    gdc_wait(C.pdl)
    gdc_launch_dependents(C.pdl)
    at = (tl.program_id(0) * C.tile_heads + tl.arange(0, C.tile_heads))[:, None]
    columns = (tl.program_id(1) * C.tile_columns + tl.arange(0, C.tile_columns)).to(tl.int64)[None, :]
    inside = (at < count, (at < count) & (columns < C.dim))
    row, head = (at // heads).to(tl.int64), (at % heads).to(tl.int64)
    x_a, own_a = _read(out_a, lse_a, a, row, head, columns, inside)
    x_b, own_b = _read(out_b, lse_b, b, row, head, columns, inside)
    none_a, none_b = own_a == float("-inf"), own_b == float("-inf")
    row_max = tl.where(none_a & none_b, 0.0, tl.maximum(own_a, own_b))
    weight_a, weight_b = tl.exp(own_a - row_max), tl.exp(own_b - row_max)
    row_sum = weight_a + weight_b
    merged = tl.where(none_a, 0.0, x_a * (weight_a / row_sum)) + tl.where(none_b, 0.0, x_b * (weight_b / row_sum))
    tl.store(out + at.to(tl.int64) * C.dim + columns, round_to(merged, out.dtype.element_ty), inside[1])
    tl.store(lse + at, row_max + tl.log(row_sum), inside[0] & (tl.program_id(1) == 0))
