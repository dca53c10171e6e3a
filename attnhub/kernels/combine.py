"""Merges the partial results of the units that the schedule cut.

The programs stride over tasks of some rows by some columns of one unit and head. If no unit has many pieces, a task
takes many rows and few pieces at a time; otherwise one row and many pieces, so that a long request uses many programs.
"""

import triton
import triton.language as tl

from attnhub.kernels import pieces as shared
from attnhub.kernels.launch import admit_next, await_inputs
from attnhub.kernels.pieces import INF, Buffers, Sizes, Tensors
from attnhub.kernels.schedule import MOST_PIECES, SPLITS, WorkList, read_piece


@triton.jit
def _combine(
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
    across: tl.constexpr = C.value_tile // COLUMNS
    down: tl.constexpr = C.tile_rows // ROWS
    for task in range(tl.program_id(0), splits * (C.heads * down * across), tl.num_programs(0)):
        piece = read_piece(work, tl.load(work.splits + task // (C.heads * down * across)))
        head, first_row = task // (down * across) % C.heads, task // across % down * ROWS
        offsets, own_columns = first_row + tl.arange(0, ROWS), task % across * COLUMNS + tl.arange(0, COLUMNS)
        if piece.row + first_row < piece.row_end:
            rows = shared.locate(piece, head // C.value_tiles, offsets, sizes, C)
            await_inputs(C.overlap)
            acc = tl.zeros([ROWS, COLUMNS], tl.float32)
            peak, total = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
            for first in range(0, piece.pieces, PIECES):
                which = first + tl.arange(0, PIECES)
                at = shared.partial_rows((piece.slot + which)[:, None], head, offsets[None, :], C)
                live = (which < piece.pieces)[:, None] & rows.live[None, :]
                lse = tl.load(buffers.partial_lse + at, mask=live, other=-INF)
                where = buffers.partial + at[:, :, None] * C.value_tile + own_columns[None, None, :]
                parts = tl.load(where, mask=live[:, :, None], other=0.0)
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
def combine(tensors: Tensors, sizes: Sizes, work: WorkList, buffers: Buffers, C: tl.constexpr) -> None:
    admit_next(C.overlap)
    sizes = shared.regroup(sizes.q, sizes.k, sizes.v, sizes.out, sizes[4:])
    splits = tl.load(work.header + SPLITS)
    columns: tl.constexpr = min(C.value_tile, 128)
    if tl.load(work.header + MOST_PIECES) <= 16:
        rows: tl.constexpr = min(C.tile_rows, 8 if C.wide else 4)
        _combine(tensors, sizes, work, buffers, splits, 8, rows, columns, C)
    else:
        _combine(tensors, sizes, work, buffers, splits, 64, 1, min(columns, 64), C)
    await_inputs(C.overlap)  # The next kernel takes this one's end to mean that the one before has ended too.
