"""Combines the KV splits of the Q tiles that the scheduler split.

With few splits, the decode CTA that ends a Q tile's last split combines them, which saves a launch. Otherwise `combine`
runs next. Its CTAs stride over tasks, each some rows by some columns of one Q tile and head slice. A task has many
rows if every tile has few splits. Otherwise it has one row, so that a single long request uses many CTAs.
"""

import triton
import triton.language as tl

from attnhub.kernels.attention import rows as q_tile
from attnhub.kernels.attention.params import Params, StepParams, Tensors, rebuilt
from attnhub.kernels.attention.scheduler import ARRIVALS, MAX_SPLITS, SPLIT_TILES, WorkItem, WorkList, read_item
from attnhub.kernels.attention.softmax import INF, finite_or_zero
from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.convert import round_to

# A task's size: 32 float32 values per thread, all loaded at once.
TASK_SPLITS, TASK_ROWS, TASK_COLUMNS = tl.constexpr(8), tl.constexpr(4), tl.constexpr(128)


@triton.jit
def _combine_task(
    item: WorkItem,
    head_slice: tl.tensor,
    task: tl.tensor,
    tensors: Tensors,
    params: Params,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    across: tl.constexpr = C.value_tile // COLUMNS
    first_row = task // across * ROWS
    offsets, own_columns = first_row + tl.arange(0, ROWS), task % across * COLUMNS + tl.arange(0, COLUMNS)
    if item.row + first_row < item.row_end:
        rows = q_tile.locate(item, head_slice // C.value_tiles, offsets, params, C)
        gdc_wait(C.pdl)
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        row_max, row_sum = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
        for first in tl.range(0, item.num_splits, SPLITS, num_stages=1):
            split = first + tl.arange(0, SPLITS)
            at = q_tile.split_rows((item.first_slot + split)[:, None], head_slice, offsets[None, :], C)
            live = (split < item.num_splits)[:, None] & rows.live[None, :]
            split_max, split_sum = q_tile.load_stats(tensors.split_stats, at, live)
            where = tensors.split_acc + at[:, :, None] * C.value_tile + own_columns[None, None, :]
            split_acc = tl.load(where, mask=live[:, :, None], other=0.0, cache_modifier=".cg")
            new_max = tl.maximum(row_max, tl.max(split_max, 0))
            subtracted = finite_or_zero(new_max)
            weights, row_scale = tl.exp2(split_max - subtracted[None, :]), tl.exp2(row_max - subtracted)
            acc = acc * row_scale[:, None] + tl.sum(split_acc * weights[:, :, None], 0)
            row_max, row_sum = new_max, row_sum * row_scale + tl.sum(split_sum * weights, 0)
        columns = head_slice % C.value_tiles * C.value_tile + own_columns
        if item.has_prefix != 0:
            acc, row_max, row_sum = q_tile.add_prefix(acc, row_max, row_sum, rows, columns, tensors, C)
        out = acc * q_tile.finalize(row_max, row_sum, rows, tensors, params, C)[:, None]
        q_tile.store_output(round_to(out, C.dtype), rows, columns, tensors, params, C)


@triton.jit
def combine_if_last(
    item: WorkItem, head_slice: tl.tensor, tensors: Tensors, params: Params, work: WorkList, C: tl.constexpr
) -> None:
    """Count a split whose result has been stored. The splits are combined in a fixed order, whichever ends last."""
    arrivals = work.header + ARRIVALS + item.first_slot * C.head_slices + head_slice
    tl.debug_barrier()  # So that one thread's release covers every thread's stores.
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == item.num_splits - 1:
        tl.store(arrivals, 0)
        rows: tl.constexpr = min(C.tile_rows, TASK_ROWS.value)
        columns: tl.constexpr = min(C.value_tile, TASK_COLUMNS.value)
        for task in tl.range(C.tile_rows // rows * (C.value_tile // columns), num_stages=1):
            _combine_task(item, head_slice, task, tensors, params, TASK_SPLITS, rows, columns, C)


@triton.jit
def _combine_all(
    tensors: Tensors,
    params: Params,
    work: WorkList,
    split_tiles: tl.tensor,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    tasks: tl.constexpr = C.tile_rows // ROWS * (C.value_tile // COLUMNS)
    for i in range(tl.program_id(0), split_tiles * (C.head_slices * tasks), tl.num_programs(0)):
        item = read_item(work, tl.load(work.split_tiles + i // (C.head_slices * tasks)))
        _combine_task(item, i // tasks % C.head_slices, i % tasks, tensors, params, SPLITS, ROWS, COLUMNS, C)


@triton.jit
def combine(tensors: Tensors, params: Params, work: WorkList, step: StepParams, C: tl.constexpr) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    split_tiles = tl.load(work.header + SPLIT_TILES)
    columns: tl.constexpr = min(C.value_tile, TASK_COLUMNS.value)
    if tl.load(work.header + MAX_SPLITS) <= TASK_SPLITS:
        rows: tl.constexpr = min(C.tile_rows, C.combine_rows)
        _combine_all(tensors, params, work, split_tiles, TASK_SPLITS, rows, columns, C)
    else:
        _combine_all(tensors, params, work, split_tiles, 64, 1, min(columns, 64), C)
    gdc_wait(C.pdl)  # The next kernel waits only for this one, so this one must not end before the one ahead of it.
