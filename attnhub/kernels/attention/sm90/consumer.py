"""A consumer warpgroup for heads up to 256, which takes 64 rows of each work item."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnhub.kernels.attention import kv
from attnhub.kernels.attention.params import Params, Tensors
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
from attnhub.kernels.attention.softmax import INF, final_max, fold, prepare_q, score_factor
from attnhub.kernels.attention.work_list import WorkItem, WorkList
from attnhub.kernels.compat import gdc_wait


class Span(NamedTuple):
    """The key tiles of a work item, or of one of its segments."""

    q_tile: Any
    origin: Any
    tiles: Any
    count: Any  # Of the key tiles before these.
    items_done: Any
    is_last: Any  # Of its work item.


@gluon.jit
def make_totals(C: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each consumer's accumulator over the segments that it has ended."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    return gl.allocate_shared_memory(gl.float32, [C.mma_rows // 64, 64, C.value_tile], layout)


@gluon.jit
def _prepare_q(q: Pipeline, q_tile: gl.tensor, tensors: Tensors, C: gl.constexpr) -> gl.tensor:
    """Apply `prepare_q` in shared memory, and return its factor."""
    if C.any_scale or C.mma_dtype != C.dtype:
        layout: gl.constexpr = mma_layout(C.tile_keys)
        first = q.tiles.index(q_tile).load(layout).to(C.dtype, bitcast=True)
        rest = q.rest.index(q_tile).load(layout).to(C.dtype, bitcast=True) if C.head_rest else first
        first, rest, factor = prepare_q(first, rest, tensors, C)
        q.tiles.index(q_tile).store(first)
        if C.head_rest:
            q.rest.index(q_tile).store(rest)
        fence_async_shared()
        tl.debug_barrier()
    else:
        factor = score_factor(tensors)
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
    wait_full(pipelines.v, count)
    for i in range(1, span.tiles):
        pending_qk = _issue_qk(pipelines, span.q_tile, count + 1, C)
        pending_acc = _issue_pv(packed, acc, pipelines, count, C)
        next_qk = warpgroup_mma_wait(1, deps=[pending_qk])
        if C.tile_keys < 128:
            release(pipelines.k, count + 1)
        start = span.origin + i * C.tile_keys
        next_p, score_max, row_max, row_scale = softmax_step(next_qk, score_max, row_max, start, tile, tensors, C)
        row_sum = scheduling_barrier(add_lane_sums(row_sum, row_scale, next_p, C))
        acc, packed = warpgroup_mma_wait(0, deps=[pending_acc, packed])
        if C.tile_keys == 128:  # Such tiles leave the producer time, and the warps then meet once for both releases.
            release(pipelines.k, count + 1)
        release(pipelines.v, count)
        packed = pack(next_p, C)
        acc = rescale(acc, row_scale)
        count += 1
        wait_full(pipelines.v, count)
    if span.is_last:
        release(pipelines.q, span.items_done)
    last_acc = _issue_pv(packed, acc, pipelines, count, C)
    acc, packed = warpgroup_mma_wait(0, deps=[last_acc, packed])
    release(pipelines.v, count)
    return acc, score_max, row_max, row_sum


@gluon.jit
def _serial_loop(tile: ConsumerTile, span: Span, pipelines: Pipelines, tensors: Tensors, C: gl.constexpr) -> tuple:
    """For three consumers, which overlap each other and have no registers for a tile's scores beside the last P."""
    score_max = gl.full([64], -INF, gl.float32, gl.SliceLayout(1, mma_layout(C.tile_keys)))
    row_max, row_sum = score_max, lane_sums(gl.zeros([64, C.tile_keys], gl.float32, mma_layout(C.tile_keys)), C)
    acc = gl.zeros([64, C.value_tile], gl.float32, mma_layout(C.value_tile))
    for i in range(span.tiles):
        qk = warpgroup_mma_wait(0, deps=[_issue_qk(pipelines, span.q_tile, span.count + i, C)])
        release(pipelines.k, span.count + i)
        start = span.origin + i * C.tile_keys
        p, score_max, row_max, row_scale = softmax_step(qk, score_max, row_max, start, tile, tensors, C)
        row_sum, packed = add_lane_sums(row_sum, row_scale, p, C), pack(p, C)
        acc = rescale(acc, row_scale)
        wait_full(pipelines.v, span.count + i)
        acc, packed = warpgroup_mma_wait(0, deps=[_issue_pv(packed, acc, pipelines, span.count + i, C), packed])
        release(pipelines.v, span.count + i)
    if span.is_last:
        release(pipelines.q, span.items_done)
    return acc, score_max, row_max, row_sum


@gluon.jit
def _attend_span(tile: ConsumerTile, span: Span, pipelines: Pipelines, tensors: Tensors, C: gl.constexpr) -> tuple:
    """The accumulator, `row_max` and `row_sum`."""
    if C.mma_rows == 128:
        acc, score_max, row_max, row_sum = _overlapped_loop(tile, span, pipelines, tensors, C)
    else:
        acc, score_max, row_max, row_sum = _serial_loop(tile, span, pipelines, tensors, C)
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(C.value_tile))
    row_max = final_max(score_max, row_max, tile.scales)
    return acc, gl.convert_layout(row_max, by_row), gl.convert_layout(gl.sum(row_sum, 1), by_row)


@gluon.jit
def _attend(
    item: WorkItem,
    head: gl.tensor,
    items_done: gl.tensor,
    count: gl.tensor,
    pipelines: Pipelines,
    totals: gl.shared_memory_descriptor,
    tensors: Tensors,
    params: Params,
    INDEX: gl.constexpr,
    C: gl.constexpr,
) -> None:
    _, origin, tiles = key_tiles(item, params, C)
    q_tile = stage_of(pipelines.q, items_done) * (C.mma_rows // 64) + INDEX
    tile = make_tile(item, head, _prepare_q(pipelines.q, q_tile, tensors, C), tensors, params, 64 * INDEX, C)
    if C.segment_keys:
        total_sum = gl.zeros([64], gl.float32, gl.SliceLayout(1, mma_layout(C.value_tile)))
        total_max, total, done = total_sum, totals.index(INDEX), gl.to_tensor(0)
        while done < tiles:
            start = origin + done * C.tile_keys
            now = gl.minimum(tiles - done, (kv.segment_end(start, C) - start) // C.tile_keys)
            segment = Span(q_tile, start, now, count + done, items_done, done + now == tiles)
            state = _attend_span(tile, segment, pipelines, tensors, C)
            if done > 0:
                state = fold((total.load(mma_layout(C.value_tile)), total_max, total_sum), state)
            if segment.is_last:
                store(state, item, head, tensors, params, 64 * INDEX, C)
            else:
                total.store(state[0])
            total_max, total_sum, done = state[1], state[2], done + now
    else:
        whole = Span(q_tile, origin, tiles, count, items_done, True)
        store(_attend_span(tile, whole, pipelines, tensors, C), item, head, tensors, params, 64 * INDEX, C)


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
        _, _, tiles = key_tiles(item, params, C)
        wait_full(pipelines.q, items_done)
        if item.row + 64 * INDEX < item.row_end:
            _attend(item, head, items_done, count, pipelines, totals, tensors, params, INDEX, C)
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
