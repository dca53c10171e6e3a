"""The rows of a Q tile: where they are in q and the output, and the epilogue that stores them.

Nothing here makes a tensor from scratch, so Gluon kernels, whose tensors carry layouts, can call it too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.attention.params import Params, RowStrides, Tensors
from attnhub.kernels.attention.softmax import INF, LN2, load_logits, merge_stats
from attnhub.kernels.attention.work_list import WorkItem, WorkList


class Rows(NamedTuple):
    """Each field has one entry per row."""

    token: Any
    head: Any
    position: Any
    live: Any


@triton.jit
def locate(item: WorkItem, kv_head: tl.tensor, offsets: tl.tensor, params: Params, C: tl.constexpr) -> Rows:
    row = item.row + offsets
    query = (row.to(tl.uint32) // C.group).to(tl.int32)
    token = item.q_start + query
    return Rows(
        token=token.to(tl.int64),
        head=kv_head * C.group + row - query * C.group,
        position=item.q_position + query,
        live=(row < item.row_end) & (token < params.q_rows),
    )


@triton.jit
def gathered(rows: Rows, item: WorkItem, work: WorkList, params: Params) -> Rows:
    """Where a shared tile's rows are in q. `locate` gives their places in the tile's list of tokens."""
    token = tl.load(work.tokens + item.tokens + rows.token, mask=rows.live, other=0)
    live = rows.live & (token < params.q_rows)
    return Rows(token=token.to(tl.int64), head=rows.head, position=rows.position, live=live)


@triton.jit
def slope_indices(rows: Rows, item: WorkItem, params: Params, C: tl.constexpr) -> tl.tensor:
    return tl.minimum(item.seq, params.last_slopes) * C.q_heads + rows.head


@triton.jit
def within(live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """The predicate of a load or store of rows by columns. It tests the columns only if the tile is `PADDED`."""
    return live[:, None] & (columns < WIDTH)[None, :] if PADDED else live[:, None]


@triton.jit
def row_starts(base: tl.tensor, strides: RowStrides, rows: Rows) -> tl.tensor:
    return base + rows.token * strides.token + rows.head.to(tl.int64) * strides.head


@triton.jit
def row_pointers(base: tl.tensor, strides: RowStrides, rows: Rows, columns: tl.tensor) -> tl.tensor:
    return row_starts(base, strides, rows)[:, None] + columns.to(tl.int64)[None, :] * strides.dim


@triton.jit
def finalize(
    row_max: tl.tensor, row_sum: tl.tensor, rows: Rows, tensors: Tensors, params: Params, C: tl.constexpr
) -> tl.tensor:
    """Add the sink, store the LSE, and return the factor that turns the accumulator into the output."""
    factor = tensors.value_factor
    if tensors.v_scale is not None:
        factor *= tl.load(tensors.v_scale + rows.head // C.group * params.v_scale_stride).to(tl.float32)
    if tensors.sinks is not None:
        row_max, row_sum, row_scale, _ = merge_stats(row_max, row_sum, load_logits(tensors.sinks + rows.head), 1.0)
        factor *= row_scale
    divisor = tl.where(row_sum == 0, 1.0, row_sum)  # A fully masked row gives 0 and an LSE of -inf. NaN stays NaN.
    if params.stores_lse != 0:
        tl.store(tensors.lse + rows.token * C.q_heads + rows.head, (row_max + tl.log2(divisor)) * LN2, mask=rows.live)
    return factor / divisor


@triton.jit
def store_output(
    out: tl.tensor, rows: Rows, columns: tl.tensor, tensors: Tensors, params: Params, C: tl.constexpr
) -> None:
    inside = within(rows.live, columns, C.value_dim, C.value_dim % C.value_tile != 0)
    tl.store(row_pointers(tensors.out, params.out, rows, columns), out, mask=inside)


@triton.jit
def split_rows(slots: tl.tensor, head_slice: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Row numbers in `split_acc` and `split_stats`."""
    return slots * C.head_slices + head_slice


@triton.jit
def store_split_stats(row_max: tl.tensor, row_sum: tl.tensor, at: tl.tensor, live: tl.tensor, tensors: Tensors) -> None:
    tl.store(tensors.split_stats + 2 * at, row_max, mask=live)
    tl.store(tensors.split_stats + 2 * at + 1, row_sum, mask=live)


@triton.jit
def store_split_acc(
    acc: tl.tensor, at: tl.tensor, live: tl.tensor, columns: tl.tensor, tensors: Tensors, C: tl.constexpr
) -> None:
    tl.store(tensors.split_acc + at[:, None] * C.value_tile + columns[None, :], acc, mask=live[:, None])


@triton.jit
def load_split(at: tl.tensor, live: tl.tensor, columns: tl.tensor, tensors: Tensors, C: tl.constexpr) -> tuple:
    """`acc`, `row_max` and `row_sum`. They bypass L1, since another CTA of this launch may have written them."""
    where = tensors.split_acc + at[:, None] * C.value_tile + columns[None, :]
    acc = tl.load(where, mask=live[:, None], other=0.0, cache_modifier=".cg")
    row_max = tl.load(tensors.split_stats + 2 * at, mask=live, other=-INF, cache_modifier=".cg")
    return acc, row_max, tl.load(tensors.split_stats + 2 * at + 1, mask=live, other=0.0, cache_modifier=".cg")


@triton.jit
def fill_padding_rows(
    tokens: tl.tensor, offsets: tl.tensor, columns: tl.tensor, tensors: Tensors, params: Params, C: tl.constexpr
) -> None:
    """Give the rows of q past the batch's `tokens` the result of a fully masked row. All CTAs share this work."""
    tile_rows: tl.constexpr = offsets.shape[0]
    count = (params.q_rows - tokens) * C.q_heads
    for tile in range(tl.program_id(0), tl.cdiv(count, tile_rows), tl.num_programs(0)):
        at = tile * tile_rows + offsets
        rows = Rows(token=(tokens + at // C.q_heads).to(tl.int64), head=at % C.q_heads, position=at, live=at < count)
        zero = (at * 0).to(tl.float32)
        finalize(zero - INF, zero, rows, tensors, params, C)
        for first in range(0, C.value_dim, columns.shape[0]):
            inside = within(rows.live, first + columns, C.value_dim, True)
            zeros = (zero[:, None] + (columns * 0)[None, :]).to(C.dtype)
            tl.store(row_pointers(tensors.out, params.out, rows, first + columns), zeros, mask=inside)
