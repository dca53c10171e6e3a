"""A consumer warpgroup for heads up to 256, which takes 64 rows of each work item."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.attention.segments import starts_segment
from attnhub.kernels.attention.sm90.epilogue import fill_padding_rows, store
from attnhub.kernels.attention.sm90.pipeline import (
    Pipeline,
    Pipelines,
    key_tiles,
    receive_work,
    release,
    stage_of,
    wait_full,
)
from attnhub.kernels.attention.sm90.queues import read_work
from attnhub.kernels.attention.sm90.softmax import (
    ConsumerTile,
    add_lane_sums,
    lane_sums,
    make_tile,
    mma_layout,
    pack,
    rescale,
    scheduling_barrier,
    softmax_step,
)
from attnhub.kernels.attention.sm90.totals import Totals, end_segment, with_totals
from attnhub.kernels.attention.softmax import INF, final_max, prepare_q, score_factor
from attnhub.kernels.attention.work_list import WorkList
from attnhub.kernels.compat import gdc_wait


class Span(NamedTuple):
    """The key tiles of a work item."""

    q_tile: Any
    origin: Any
    tiles: Any
    count: Any  # Of the key tiles before these.
    items_done: Any
    totals: Any  # This consumer's accumulator for `Totals`.


@gluon.jit
def _prepare_q(q: Pipeline, q_tile: gl.tensor, factor: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Apply `prepare_q` in shared memory, and return its factor."""
    if C.any_scale or C.mma_dtype != C.dtype:
        layout: gl.constexpr = mma_layout(C.tile_keys)
        first = q.tiles.index(q_tile).load(layout).to(C.dtype, bitcast=True)
        rest = q.rest.index(q_tile).load(layout).to(C.dtype, bitcast=True) if C.head_rest else first
        first, rest, factor = prepare_q(first, rest, factor, C)
        q.tiles.index(q_tile).store(first)
        if C.head_rest:
            q.rest.index(q_tile).store(rest)
        fence_async_shared()
        tl.debug_barrier()
    return factor


@gluon.jit
def _issue_qk(pipelines: Pipelines, q_tile: gl.tensor, count: gl.tensor, C: gl.constexpr) -> gl.base_value:
    """Start q.k for one key tile."""
    stage = stage_of(pipelines.k, count)
    zero = gl.zeros([64, C.tile_keys], gl.float32, mma_layout(C.tile_keys))
    q, k = pipelines.q.tiles.index(q_tile), pipelines.k.tiles.index(stage)
    wait_full(pipelines.k, count)
    qk = warpgroup_mma(q, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    if C.head_rest:
        q_rest, k_rest = pipelines.q.rest.index(q_tile), pipelines.k.rest.index(stage)
        qk = warpgroup_mma(q_rest, k_rest.permute((1, 0)), qk, is_async=True)
    return qk


@gluon.jit
def _issue_pv(
    packed: gl.tensor, acc: gl.tensor, pipelines: Pipelines, count: gl.tensor, C: gl.constexpr
) -> gl.base_value:
    """Start adding P times V to `acc`."""
    halves = gl.join(packed.to(gl.int16), (packed >> 16).to(gl.int16))
    p = halves.to(C.mma_dtype, bitcast=True).reshape([64, C.tile_keys])
    p = gl.convert_layout(p, gl.DotOperandLayout(0, mma_layout(C.value_tile), 2), assert_trivial=True)
    return warpgroup_mma(p, pipelines.v.tiles.index(stage_of(pipelines.v, count)), acc, is_async=True)


@gluon.jit
def _state(acc: gl.tensor, maxima: gl.tuple, row_sum: gl.tensor, tile: ConsumerTile, C: gl.constexpr) -> tuple:
    """The accumulator, `row_max` and `row_sum`, from a loop's variables."""
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(C.value_tile))
    row_max = final_max(maxima[0], maxima[1], tile.scales)
    return acc, gl.convert_layout(row_max, by_row), gl.convert_layout(gl.sum(row_sum, 1), by_row)


@gluon.jit
def _maxima_for(start: gl.tensor, maxima: gl.tuple, C: gl.constexpr) -> tuple:
    """A segment starts with none, and its first `row_scale` of 0 then clears the accumulator and the sums."""
    if C.segment_keys:
        fresh = starts_segment(start, C.segment_keys)
        maxima = gl.where(fresh, -INF, maxima[0]), gl.where(fresh, -INF, maxima[1])
    return maxima


@gluon.jit
def _overlapped_loop(tile: ConsumerTile, span: Span, pipelines: Pipelines, tensors: Tensors, C: gl.constexpr) -> tuple:
    """One tile's softmax runs while the tensor cores multiply the previous tile's P by V."""
    count = span.count
    qk = warpgroup_mma_wait(0, deps=[_issue_qk(pipelines, span.q_tile, count, C)])
    release(pipelines.k, count)
    no_max = gl.full([64], -INF, gl.float32, gl.SliceLayout(1, mma_layout(C.tile_keys)))
    p, score_max, row_max, _ = softmax_step(qk, no_max, no_max, span.origin, tile, tensors, C)
    row_sum = lane_sums(p, C)
    packed = pack(p, C)
    acc = gl.zeros([64, C.value_tile], gl.float32, mma_layout(C.value_tile))
    totals = (gl.zeros([64], gl.float32, gl.SliceLayout(1, mma_layout(C.value_tile))),) * 2
    wait_full(pipelines.v, count)
    for i in range(1, span.tiles):
        pending_qk = _issue_qk(pipelines, span.q_tile, count + 1, C)
        pending_acc = _issue_pv(packed, acc, pipelines, count, C)
        next_qk = warpgroup_mma_wait(1, deps=[pending_qk])
        if C.tile_keys < 128:
            release(pipelines.k, count + 1)
        start, last_maxima, last_sum = span.origin + i * C.tile_keys, (score_max, row_max), row_sum
        score_max, row_max = _maxima_for(start, last_maxima, C)
        next_p, score_max, row_max, row_scale = softmax_step(next_qk, score_max, row_max, start, tile, tensors, C)
        row_sum = scheduling_barrier(add_lane_sums(row_sum, row_scale, next_p, C))
        acc, packed = warpgroup_mma_wait(0, deps=[pending_acc, packed])
        if C.tile_keys == 128:  # Such tiles leave the producer time, and the warps then meet once for both releases.
            release(pipelines.k, count + 1)
        release(pipelines.v, count)
        packed = pack(next_p, C)
        if C.segment_keys and starts_segment(start, C.segment_keys):
            ended = _state(acc, last_maxima, last_sum, tile, C)
            totals = end_segment(ended, Totals(span.totals, totals[0], totals[1]), span.origin, start, C)
        acc = rescale(acc, row_scale)
        count += 1
        wait_full(pipelines.v, count)
    release(pipelines.q, span.items_done)
    last_acc = _issue_pv(packed, acc, pipelines, count, C)
    acc, packed = warpgroup_mma_wait(0, deps=[last_acc, packed])
    release(pipelines.v, count)
    return _state(acc, (score_max, row_max), row_sum, tile, C), totals


@gluon.jit
def _serial_loop(tile: ConsumerTile, span: Span, pipelines: Pipelines, tensors: Tensors, C: gl.constexpr) -> tuple:
    """For three consumers, which overlap each other and have no registers for a tile's scores beside the last P."""
    score_max = gl.full([64], -INF, gl.float32, gl.SliceLayout(1, mma_layout(C.tile_keys)))
    row_max, row_sum = score_max, lane_sums(gl.zeros([64, C.tile_keys], gl.float32, mma_layout(C.tile_keys)), C)
    acc = gl.zeros([64, C.value_tile], gl.float32, mma_layout(C.value_tile))
    totals = (gl.zeros([64], gl.float32, gl.SliceLayout(1, mma_layout(C.value_tile))),) * 2
    for i in range(span.tiles):
        start = span.origin + i * C.tile_keys
        if C.segment_keys and starts_segment(start, C.segment_keys) and i > 0:
            ended = _state(acc, (score_max, row_max), row_sum, tile, C)
            totals = end_segment(ended, Totals(span.totals, totals[0], totals[1]), span.origin, start, C)
        score_max, row_max = _maxima_for(start, (score_max, row_max), C)
        qk = warpgroup_mma_wait(0, deps=[_issue_qk(pipelines, span.q_tile, span.count + i, C)])
        release(pipelines.k, span.count + i)
        p, score_max, row_max, row_scale = softmax_step(qk, score_max, row_max, start, tile, tensors, C)
        row_sum = add_lane_sums(row_sum, row_scale, p, C)
        acc = rescale(acc, row_scale)
        wait_full(pipelines.v, span.count + i)
        packed = pack(p, C)  # Before the wait, the ptxas of Triton 3.9 packs into other registers and then copies them.
        acc, packed = warpgroup_mma_wait(0, deps=[_issue_pv(packed, acc, pipelines, span.count + i, C), packed])
        release(pipelines.v, span.count + i)
    release(pipelines.q, span.items_done)
    return _state(acc, (score_max, row_max), row_sum, tile, C), totals


@gluon.jit
def _attend_span(tile: ConsumerTile, span: Span, pipelines: Pipelines, tensors: Tensors, C: gl.constexpr) -> tuple:
    """The accumulator, `row_max` and `row_sum`."""
    if C.mma_rows == 128:
        state, totals = _overlapped_loop(tile, span, pipelines, tensors, C)
    else:
        state, totals = _serial_loop(tile, span, pipelines, tensors, C)
    if C.segment_keys:
        last_tile = span.origin + (span.tiles - 1) * C.tile_keys
        state = with_totals(state, Totals(span.totals, totals[0], totals[1]), span.origin, last_tile, C)
    return state


@gluon.jit
def consume(
    pipelines: Pipelines,
    totals: gl.shared_memory_descriptor,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    INDEX: gl.constexpr,
    C: gl.constexpr,
) -> None:
    gdc_wait(C.pdl)
    if INDEX == 0:
        fill_padding_rows(tensors, params, work, C)
    items_done, count = gl.to_tensor(0), gl.to_tensor(0)
    work_id = receive_work(pipelines.work, items_done)
    while work_id >= 0:
        item, head = read_work(work, work_id, C)
        _, origin, tiles = key_tiles(item, params, C)
        wait_full(pipelines.q, items_done)
        if item.row + 64 * INDEX < item.row_end:
            q_tile = stage_of(pipelines.q, items_done) * (C.mma_rows // 64) + INDEX
            factor = _prepare_q(pipelines.q, q_tile, score_factor(tensors, params, head), C)
            tile = make_tile(item, head, factor, tensors, params, work, 64 * INDEX, C)
            span = Span(q_tile, origin, tiles, count, items_done, totals.index(INDEX))
            store(_attend_span(tile, span, pipelines, tensors, C), item, head, tensors, params, 64 * INDEX, C)
        else:  # This consumer has no row, so it only releases the tiles.
            release(pipelines.q, items_done)
            for i in range(tiles):
                wait_full(pipelines.k, count + i)
                release(pipelines.k, count + i)
                wait_full(pipelines.v, count + i)
                release(pipelines.v, count + i)
        count += tiles
        items_done += 1
        work_id = receive_work(pipelines.work, items_done)
