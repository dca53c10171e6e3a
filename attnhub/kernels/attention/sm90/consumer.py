"""A consumer warpgroup: 64 rows of each work item, with the softmax overlapping the matrix products."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnhub.kernels.attention import kv
from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.attention.sm90.epilogue import fill_padding_rows, store_acc, store_stats
from attnhub.kernels.attention.sm90.pipeline import (
    Pipeline,
    Pipelines,
    key_tiles,
    receive_work,
    release,
    stage_of,
    take_turn,
    pass_turn,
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
    masked_scores,
    RESCALE_THRESHOLD,
)
from attnhub.kernels.attention.softmax import INF, final_max, fold, online_softmax, prepare_q, score_factor
from attnhub.kernels.attention.work_list import WorkItem, WorkList
from attnhub.kernels.compat import gdc_wait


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
def _mainloop(
    tile: ConsumerTile,
    origin: gl.tensor,
    tiles: gl.tensor,
    ends_item: gl.tensor,
    items_done: gl.tensor,
    count: gl.tensor,
    pipelines: Pipelines,
    tensors: Tensors,
    INDEX: gl.constexpr,
    C: gl.constexpr,
) -> tuple:
    """The accumulator, `row_max` and `row_sum` over some key tiles."""
    q_tile = stage_of(pipelines.q, items_done) * (C.mma_rows // 64) + INDEX
    if C.turns == 3:
        take_turn(pipelines.turns, count, INDEX)
    first_qk = _issue_qk(pipelines, q_tile, count, C)
    if C.turns == 3:
        pass_turn(pipelines.turns, INDEX)
    qk = warpgroup_mma_wait(0, deps=[first_qk])
    release(pipelines.k, count)
    no_max = gl.full([64], -INF, gl.float32, gl.SliceLayout(1, mma_layout(C.tile_keys)))
    scores, tile_max = masked_scores(qk, origin, tile, tensors, C)
    if C.turns == 2:
        take_turn(pipelines.turns, count, INDEX)
    p, score_max, row_max, _ = online_softmax(scores, tile_max, no_max, no_max, tile.scales, RESCALE_THRESHOLD)
    row_sum = lane_sums(p, C)
    if C.turns == 2:
        row_sum = scheduling_barrier(row_sum)
        pass_turn(pipelines.turns, INDEX)
    packed = pack(p, C)
    acc = gl.zeros([64, C.value_tile], gl.float32, mma_layout(C.value_tile))
    wait_full(pipelines.v, count)
    for i in range(1, tiles):
        if C.turns == 3:
            take_turn(pipelines.turns, count + 1, INDEX)
        pending_qk = _issue_qk(pipelines, q_tile, count + 1, C)
        pending_acc = _issue_pv(packed, acc, pipelines, count, C)
        if C.turns == 3:
            pass_turn(pipelines.turns, INDEX)
        next_qk = warpgroup_mma_wait(1, deps=[pending_qk])
        release(pipelines.k, count + 1)
        next_scores, next_max = masked_scores(next_qk, origin + i * C.tile_keys, tile, tensors, C)
        if C.turns == 2:
            take_turn(pipelines.turns, count + 1, INDEX)
        next_p, score_max, row_max, row_scale = online_softmax(
            next_scores, next_max, score_max, row_max, tile.scales, RESCALE_THRESHOLD
        )
        row_sum = scheduling_barrier(add_lane_sums(row_sum, row_scale, next_p, C))
        if C.turns == 2:
            pass_turn(pipelines.turns, INDEX)
        acc, packed = warpgroup_mma_wait(0, deps=[pending_acc, packed])
        release(pipelines.v, count)
        packed = pack(next_p, C)
        acc = rescale(acc, row_scale)
        count += 1
        wait_full(pipelines.v, count)
    if ends_item:
        release(pipelines.q, items_done)
    last_acc = _issue_pv(packed, acc, pipelines, count, C)
    acc, packed = warpgroup_mma_wait(0, deps=[last_acc, packed])
    release(pipelines.v, count)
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
    tensors: Tensors,
    params: Params,
    INDEX: gl.constexpr,
    C: gl.constexpr,
) -> None:
    _, origin, tiles = key_tiles(item, params, C)
    factor = _prepare_q(pipelines.q, stage_of(pipelines.q, items_done) * (C.mma_rows // 64) + INDEX, tensors, C)
    tile = make_tile(item, head, factor, tensors, params, 64 * INDEX, C)
    if C.segment_keys:
        no_sum = gl.zeros([64], gl.float32, gl.SliceLayout(1, mma_layout(C.value_tile)))
        total = (gl.zeros([64, C.value_tile], gl.float32, mma_layout(C.value_tile)), no_sum - INF, no_sum)
        while tiles > 0:
            now = gl.minimum(tiles, (kv.segment_end(origin, C) - origin) // C.tile_keys)
            segment = _mainloop(tile, origin, now, now == tiles, items_done, count, pipelines, tensors, INDEX, C)
            total = fold(total, segment)
            origin, tiles, count = origin + now * C.tile_keys, tiles - now, count + now
    else:
        total = _mainloop(tile, origin, tiles, True, items_done, count, pipelines, tensors, INDEX, C)
    acc, row_max, row_sum = total
    factor = store_stats(row_max, row_sum, item, head, tensors, params, 64 * INDEX, C)
    store_acc(acc, factor, item, head, tensors, params, 64 * INDEX, 0, C)


@gluon.jit
def consume(
    pipelines: Pipelines, tensors: Tensors, params: Params, work: WorkList, INDEX: gl.constexpr, C: gl.constexpr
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
            _attend(item, head, items_done, count, pipelines, tensors, params, INDEX, C)
        else:  # This consumer has no row, so it only releases the tiles.
            release(pipelines.q, items_done)
            for i in range(tiles):
                wait_full(pipelines.k, count + i)
                release(pipelines.k, count + i)
                if C.turns:
                    take_turn(pipelines.turns, count + i, INDEX)
                    pass_turn(pipelines.turns, INDEX)
                wait_full(pipelines.v, count + i)
                release(pipelines.v, count + i)
        count += tiles
        items_done += 1
        work_id = receive_work(pipelines.work, items_done)
