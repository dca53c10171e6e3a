"""Merges partial results: a Q tile's KV splits, and its rows' results in shared tiles.

With few splits, the decode CTA that ends a Q tile's last split combines them, which saves a launch. Otherwise `combine`
runs next, and its CTAs stride over tasks. In a task each thread merges a few columns of one row, on its own. If rows
have many partial results, a task is one row, whose results are dealt out to the threads and merged across them at the
end, so that a single long request uses many CTAs.
"""

from typing import Any  # noqa: F401

import triton
import triton.language as tl

from attnhub.kernels.attention import rows as q_tile
from attnhub.kernels.attention.params import Params, StepParams, Tensors, rebuilt
from attnhub.kernels.attention.softmax import INF, finite_or_zero, fold
from attnhub.kernels.attention.work_list import (
    ARRIVALS,
    MAX_PARTIALS,
    MERGE_ROWS,
    MERGES,
    PREFIX_LEVELS,
    WorkItem,
    WorkList,
    read_item,
    read_prefix,
)
from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.convert import round_to

# A task's size. Each thread loads four columns of this many partial results at once.
TASK_SPLITS, TASK_COLUMNS = tl.constexpr(12), tl.constexpr(128)
SPLITS_IN_KERNEL = tl.constexpr(8)  # The decode kernel has fewer registers to spare.
_LANES, _LANE_COLUMNS = tl.constexpr(64), tl.constexpr(64)  # A task of one row loads this many partial results.
# Segments are folded in order, so there a thread of such a task has one column. These many are loaded at once.
_TASK_SEGMENTS, _ROW_SEGMENTS = tl.constexpr(4), tl.constexpr(24)
# The grid is one wave. With 64 registers twice as many CTAs fit, but their spills cost microseconds.
MAX_REGISTERS, CTAS_PER_SM = 128, 4


@triton.jit
def _slot(partial: tl.tensor, item: WorkItem, prefixes: tl.tuple) -> tl.tensor:
    """The slot of the first row's partial result, counting its own splits first and then each shared tile's."""
    slot, rest = item.first_slot + partial * (item.row_end - item.row), partial - item.num_splits
    for level in tl.static_range(len(prefixes)):
        first_slot, stride, splits = prefixes[level]
        slot, rest = tl.where(rest >= 0, first_slot + rest * stride, slot), rest - splits
    return slot


@triton.jit
def _merge(
    item: WorkItem,
    head_slice: tl.tensor,
    offsets: tl.tensor,
    live: tl.tensor,
    lane: tl.tensor,
    columns: tl.tensor,
    tensors: Tensors,
    work: WorkList,
    SPLITS: tl.constexpr,
    LANES: tl.constexpr,
    LEVELS: tl.constexpr,
    C: tl.constexpr,
) -> tuple:
    """For each of the rows at `offsets`, merge its partial result number `lane` and every `LANES`th after it."""
    prefixes, partials = (), item.num_splits  # type: Any, Any
    for level in tl.static_range(LEVELS):
        prefixes = prefixes + (read_prefix(work, item, level),)  # noqa: RUF005
        partials += prefixes[level][2]
    gdc_wait(C.pdl)
    acc = tl.zeros([offsets.shape[0], columns.shape[0]], tl.float32)
    row_max, row_sum = tl.full(offsets.shape, -INF, tl.float32), tl.zeros(offsets.shape, tl.float32)
    for first in tl.range(0, partials, SPLITS * LANES, num_stages=1):
        loaded, new_max = (), row_max  # type: Any, Any
        for i in tl.static_range(SPLITS):
            partial = first + i * LANES + lane
            at, there = q_tile.split_rows(_slot(partial, item, prefixes) + offsets, head_slice, C), partial < partials
            loaded = loaded + q_tile.load_split(at, live & there, columns, tensors, C)
            new_max = tl.maximum(new_max, loaded[3 * i + 1])
        subtracted = finite_or_zero(new_max)
        row_scale = tl.exp2(row_max - subtracted)
        acc, row_max, row_sum = acc * row_scale[:, None], new_max, row_sum * row_scale
        for i in tl.static_range(SPLITS):
            split_acc, split_max, split_sum = loaded[3 * i], loaded[3 * i + 1], loaded[3 * i + 2]
            weight = tl.exp2(split_max - subtracted)
            acc, row_sum = acc + split_acc * weight[:, None], row_sum + split_sum * weight
    return acc, row_max, row_sum


@triton.jit
def _fold_some(
    total: tl.tuple,
    first: tl.tensor,
    item: WorkItem,
    head_slice: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    tensors: Tensors,
    SPLITS: tl.constexpr,
    C: tl.constexpr,
) -> tuple:
    """The loads are clamped rather than masked. With a predicate and a running address each, they would spill."""
    rows, loaded = item.row_end - item.row, ()  # type: Any, Any
    slots, live = item.first_slot + tl.minimum(offsets, rows - 1), tl.full(offsets.shape, True, tl.int1)
    for i in tl.static_range(SPLITS):
        at = q_tile.split_rows(slots + tl.minimum(first + i, item.num_splits - 1) * rows, head_slice, C)
        loaded = loaded + q_tile.load_split(at, live, columns, tensors, C)
    for i in tl.static_range(SPLITS):
        there = first + i < item.num_splits
        segment = (tl.where(there, loaded[3 * i], 0.0), tl.where(there, loaded[3 * i + 1], -INF), loaded[3 * i + 2])
        total = fold(total, segment)
    return total


@triton.jit
def _fold_segments(
    item: WorkItem,
    head_slice: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    tensors: Tensors,
    SPLITS: tl.constexpr,
    C: tl.constexpr,
) -> tuple:
    """Fold a row's segments one by one, as a CTA does that has them all."""
    gdc_wait(C.pdl)
    no_sum, first = tl.zeros(offsets.shape, tl.float32), tl.zeros([], tl.int32)
    total = (tl.zeros([offsets.shape[0], columns.shape[0]], tl.float32), no_sum - INF, no_sum)
    if SPLITS > _TASK_SEGMENTS:  # A long round takes as much time as three short ones, however few segments are left.
        while item.num_splits - first > 2 * _TASK_SEGMENTS:
            total = _fold_some(total, first, item, head_slice, offsets, columns, tensors, SPLITS, C)
            first += SPLITS
    while first < item.num_splits:
        total = _fold_some(total, first, item, head_slice, offsets, columns, tensors, _TASK_SEGMENTS, C)
        first += _TASK_SEGMENTS
    return total


@triton.jit
def _combine_task(
    item: WorkItem,
    head_slice: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    LANES: tl.constexpr,
    LEVELS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """One of `ROWS` and `LANES` is 1."""
    if item.row + first_row < item.row_end:
        offsets, columns = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
        rows = q_tile.locate(item, head_slice // C.value_tiles, offsets, params, C)
        if C.segment_keys:
            acc, row_max, row_sum = _fold_segments(item, head_slice, offsets, columns, tensors, SPLITS, C)
        elif LANES == 1:
            acc, row_max, row_sum = _merge(
                item, head_slice, offsets, rows.live, 0, columns, tensors, work, SPLITS, 1, LEVELS, C
            )
        else:
            lane = tl.arange(0, LANES)
            same_row = first_row + lane * 0
            live = q_tile.locate(item, 0, same_row, params, C).live
            parts, maxima, sums = _merge(
                item, head_slice, same_row, live, lane, columns, tensors, work, SPLITS, LANES, LEVELS, C
            )
            row_max = tl.max(maxima, 0, keep_dims=True)
            weights = tl.exp2(maxima - finite_or_zero(row_max))
            acc, row_sum = (
                tl.sum(parts * weights[:, None], 0, keep_dims=True),
                tl.sum(sums * weights, 0, keep_dims=True),
            )
        out = round_to(acc * q_tile.finalize(row_max, row_sum, rows, tensors, params, C)[:, None], C.dtype)
        q_tile.store_output(out, rows, head_slice % C.value_tiles * C.value_tile + columns, tensors, params, C)


@triton.jit
def combine_if_last(
    item: WorkItem, head_slice: tl.tensor, tensors: Tensors, params: Params, work: WorkList, C: tl.constexpr
) -> None:
    """Count a split whose result has been stored. The splits are combined in a fixed order, whichever ends last."""
    arrivals = work.header + ARRIVALS + item.counter * C.head_slices + head_slice
    tl.debug_barrier()  # So that one thread's release covers every thread's stores.
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == item.num_splits - 1:
        tl.store(arrivals, 0)
        rows: tl.constexpr = min(C.tile_rows, MERGE_ROWS.value)
        columns: tl.constexpr = min(C.value_tile, TASK_COLUMNS.value)
        across: tl.constexpr = C.value_tile // columns
        for task in tl.range(C.tile_rows // rows * across, num_stages=1):
            row, column = task // across * rows, task % across * columns
            _combine_task(
                item, head_slice, row, column, tensors, params, work, rows, columns, SPLITS_IN_KERNEL, 1, 0, C
            )


@triton.jit
def _combine_all(
    tensors: Tensors,
    params: Params,
    work: WorkList,
    merges: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    LANES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    levels: tl.constexpr = PREFIX_LEVELS if C.shared_rows else 0
    across: tl.constexpr = C.value_tile // COLUMNS
    tasks: tl.constexpr = min(C.tile_rows, MERGE_ROWS.value) // ROWS * across
    for i in range(tl.program_id(0), merges * (C.head_slices * tasks), tl.num_programs(0)):
        merge, head_slice, task = work.merges + i // (C.head_slices * tasks) * 2, i // tasks % C.head_slices, i % tasks
        item, row = read_item(work, tl.load(merge)), tl.load(merge + 1) + task // across * ROWS
        column = task % across * COLUMNS
        _combine_task(item, head_slice, row, column, tensors, params, work, ROWS, COLUMNS, SPLITS, LANES, levels, C)


@triton.jit
def combine(tensors: Tensors, params: Params, work: WorkList, step: StepParams, C: tl.constexpr) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    merges, partials = tl.load(work.header + MERGES), tl.load(work.header + MAX_PARTIALS)
    rows: tl.constexpr = min(C.tile_rows, MERGE_ROWS.value)
    columns: tl.constexpr = (
        C.value_tile
    )  # A wider task takes fewer splits at once, as most rows have only two or three.
    splits: tl.constexpr = _TASK_SEGMENTS if C.segment_keys else TASK_SPLITS // max(columns // TASK_COLUMNS.value, 1)
    row_columns: tl.constexpr = min(columns, (TASK_COLUMNS if C.segment_keys else _LANE_COLUMNS).value)
    row_splits: tl.constexpr = _ROW_SEGMENTS if C.segment_keys else _LANES
    # Take the tasks with which a CTA waits for memory the fewest times. Each also waits once for its work item.
    waves = tl.cdiv(merges * C.head_slices, tl.num_programs(0))
    row_waves = tl.cdiv(merges * (C.head_slices * rows * C.value_tile // row_columns), tl.num_programs(0))
    if waves * (1 + tl.cdiv(partials, splits)) <= row_waves * (1 + tl.cdiv(partials, row_splits)):
        _combine_all(tensors, params, work, merges, rows, columns, splits, 1, C)
    elif C.segment_keys:
        _combine_all(tensors, params, work, merges, 1, row_columns, row_splits, 1, C)
    else:
        _combine_all(tensors, params, work, merges, 1, row_columns, 1, _LANES, C)
    gdc_wait(C.pdl)  # The next kernel waits only for this one, so this one must not end before the one ahead of it.
