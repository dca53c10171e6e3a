"""Merges the partial results of the units that the schedule cut.

Where units have few pieces, the decode program that ends a unit's last piece merges them, which spares a launch.
Otherwise `combine` runs next. Its programs stride over tasks of some rows by some columns of one unit and head: many
rows and few pieces at a time, or, if any unit has many pieces, one row, so that a long request uses many programs.
"""

import triton
import triton.language as tl

from attnhub.kernels import pieces as shared
from attnhub.kernels.launch import admit_next, await_inputs
from attnhub.kernels.pieces import INF, Buffers, Sizes, Tensors
from attnhub.kernels.schedule import ARRIVALS, MOST_PIECES, SPLITS, Piece, WorkList, read_piece

FEW_PIECES, FEW_ROWS, MOST_COLUMNS = tl.constexpr(8), tl.constexpr(4), tl.constexpr(128)


@triton.jit
def _merge(
    piece: Piece,
    head: tl.tensor,
    task: tl.tensor,
    tensors: Tensors,
    sizes: Sizes,
    buffers: Buffers,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    across: tl.constexpr = C.value_tile // COLUMNS
    first_row = task // across * ROWS
    offsets, own_columns = first_row + tl.arange(0, ROWS), task % across * COLUMNS + tl.arange(0, COLUMNS)
    if piece.row + first_row < piece.row_end:
        rows = shared.locate(piece, head // C.value_tiles, offsets, sizes, C)
        await_inputs(C.overlap)
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        peak, total = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
        for first in tl.range(0, piece.pieces, PIECES, num_stages=1):
            which = first + tl.arange(0, PIECES)
            at = shared.partial_rows((piece.first_slot + which)[:, None], head, offsets[None, :], C)
            live = (which < piece.pieces)[:, None] & rows.live[None, :]
            lse = tl.load(buffers.partial_lse + at, mask=live, other=-INF, cache_modifier=".cg")
            where = buffers.partial + at[:, :, None] * C.value_tile + own_columns[None, None, :]
            parts = tl.load(where, mask=live[:, :, None], other=0.0, cache_modifier=".cg")
            new_peak = tl.maximum(peak, tl.max(lse, 0))
            shift = shared.finite_or_zero(new_peak)
            weights, decay = tl.exp2(lse - shift[None, :]), tl.exp2(peak - shift)
            acc = acc * decay[:, None] + tl.sum(parts * weights[:, :, None], 0)
            peak, total = new_peak, total * decay + tl.sum(weights, 0)
        columns = head % C.value_tiles * C.value_tile + own_columns
        if piece.seeded != 0:
            acc, peak, total = shared.add_seed(acc, peak, total, rows, columns, buffers, C)
        out = acc * shared.finish_rows(peak, total, rows, tensors, sizes, C)[:, None]
        shared.store_output(shared.narrow(out, C), rows, columns, tensors, sizes, C)


@triton.jit
def merge_if_last(
    piece: Piece, head: tl.tensor, tensors: Tensors, sizes: Sizes, work: WorkList, buffers: Buffers, C: tl.constexpr
) -> None:
    """Count a piece whose partial result has been stored. The order of merging is fixed, whoever comes last."""
    arrivals = work.header + ARRIVALS + piece.first_slot * C.heads + head
    tl.debug_barrier()  # One thread releases the stores of all.
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == piece.pieces - 1:
        tl.store(arrivals, 0)
        rows: tl.constexpr = min(C.tile_rows, FEW_ROWS.value)
        columns: tl.constexpr = min(C.value_tile, MOST_COLUMNS.value)
        for task in tl.range(C.tile_rows // rows * (C.value_tile // columns), num_stages=1):
            _merge(piece, head, task, tensors, sizes, buffers, FEW_PIECES, rows, columns, C)


@triton.jit
def _merge_all(
    tensors: Tensors,
    sizes: Sizes,
    work: WorkList,
    buffers: Buffers,
    splits: tl.tensor,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    tasks: tl.constexpr = C.tile_rows // ROWS * (C.value_tile // COLUMNS)
    for i in range(tl.program_id(0), splits * (C.heads * tasks), tl.num_programs(0)):
        piece = read_piece(work, tl.load(work.splits + i // (C.heads * tasks)))
        _merge(piece, i // tasks % C.heads, i % tasks, tensors, sizes, buffers, PIECES, ROWS, COLUMNS, C)


@triton.jit
def combine(tensors: Tensors, sizes: Sizes, work: WorkList, buffers: Buffers, C: tl.constexpr) -> None:
    admit_next(C.overlap)
    sizes = shared.regroup(sizes.q, sizes.k, sizes.v, sizes.out, sizes[4:])
    splits = tl.load(work.header + SPLITS)
    columns: tl.constexpr = min(C.value_tile, MOST_COLUMNS.value)
    if tl.load(work.header + MOST_PIECES) <= FEW_PIECES:
        rows: tl.constexpr = min(C.tile_rows, FEW_ROWS.value * (2 if C.wide else 1))
        _merge_all(tensors, sizes, work, buffers, splits, FEW_PIECES, rows, columns, C)
    else:
        _merge_all(tensors, sizes, work, buffers, splits, 64, 1, min(columns, 64), C)
    await_inputs(C.overlap)  # The next kernel takes this one's end to mean that the one before has ended too.
