"""Stores what a warpgroup has in its accumulator: 64 rows of the output or of a partial result."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.kernels.attention import rows as q_tile
from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.attention.rows import Rows
from attnhub.kernels.attention.sm90.pipeline import row_layout
from attnhub.kernels.attention.work_list import TOKENS, WorkItem, WorkList


@gluon.constexpr_function
def _sector_layout(width: int) -> Any:
    """`mma_layout` after one shuffle between neighbouring lanes, so that four lanes store a 32-byte sector."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 16 << i] for i in range(width.bit_length() - 5)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def fill_padding_rows(tensors: Tensors, params: Params, work: WorkList, C: gl.constexpr) -> None:
    lines: gl.constexpr = row_layout(4)
    offsets, columns = gl.arange(0, 16, gl.SliceLayout(1, lines)), gl.arange(0, 64, gl.SliceLayout(0, lines))
    q_tile.fill_padding_rows(gl.load(work.header + TOKENS), offsets, columns, tensors, params, C)


@gluon.jit
def store_stats(
    row_max: gl.tensor,
    row_sum: gl.tensor,
    item: WorkItem,
    head: gl.tensor,
    tensors: Tensors,
    params: Params,
    FIRST_ROW: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """Store the LSE or the partial result's statistics, and return the `factor` for `store_acc`."""
    offsets = FIRST_ROW + gl.arange(0, 64, row_max.type.layout)
    rows, factor = q_tile.locate(item, head, offsets, params, C), row_sum
    if item.slot >= 0:
        q_tile.store_split_stats(row_max, row_sum, q_tile.split_rows(item.slot + offsets, head, C), rows.live, tensors)
    else:
        factor = q_tile.finalize(row_max, row_sum, rows, tensors, params, C)
    return factor


@gluon.jit
def stored_rows(acc: gl.tensor) -> gl.tensor:
    """0 to 63, laid out for `store_sectors`."""
    return gl.arange(0, 64, gl.SliceLayout(1, _sector_layout(acc.shape[1])))


@gluon.jit
def store_sectors(
    acc: gl.tensor,
    factor: gl.tensor,
    rows: Rows,
    tensors: Tensors,
    params: Params,
    FIRST_COLUMN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Not `store_output`: a stride of 1 reaches later warpgroups as a variable, and their stores would be scalar."""
    sectors: gl.constexpr = _sector_layout(acc.shape[1])
    out = (acc * factor[:, None]).to(C.dtype)
    across = FIRST_COLUMN + gl.arange(0, acc.shape[1], gl.SliceLayout(0, sectors))
    where = q_tile.row_starts(tensors.out, params.out, rows)[:, None] + across[None, :]
    inside = q_tile.within(rows.live, across, C.value_dim, C.value_dim < C.value_tile)
    gl.store(where, gl.convert_layout(out, sectors), mask=inside)


@gluon.jit
def store_acc(
    acc: gl.tensor,
    factor: gl.tensor,
    item: WorkItem,
    head: gl.tensor,
    tensors: Tensors,
    params: Params,
    FIRST_ROW: gl.constexpr,
    FIRST_COLUMN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if item.slot >= 0:
        offsets = FIRST_ROW + gl.arange(0, 64, factor.type.layout)
        at, live = q_tile.split_rows(item.slot + offsets, head, C), q_tile.locate(item, head, offsets, params, C).live
        columns = FIRST_COLUMN + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
        q_tile.store_split_acc(acc, at, live, columns, tensors, C)
    else:
        stored = q_tile.locate(item, head, FIRST_ROW + stored_rows(acc), params, C)
        store_sectors(acc, factor, stored, tensors, params, FIRST_COLUMN, C)


@gluon.jit
def store(
    state: gl.tuple,
    item: WorkItem,
    head: gl.tensor,
    tensors: Tensors,
    params: Params,
    FIRST_ROW: gl.constexpr,
    C: gl.constexpr,
) -> None:
    acc, row_max, row_sum = state
    factor = store_stats(row_max, row_sum, item, head, tensors, params, FIRST_ROW, C)
    store_acc(acc, factor, item, head, tensors, params, FIRST_ROW, 0, C)
