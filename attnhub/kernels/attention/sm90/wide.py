"""The consumers for heads above 256, where 64 rows of the output fill half of a multiprocessor's registers.

One warpgroup, the scorer, multiplies Q by K and does the softmax. It passes each tile's P through shared memory to two
accumulators, which each own half of the output's columns.

Where V is K's first columns, a row is loaded once: the pipeline of V holds the first half of those columns, and the
pipeline of K the second half and the rest. The scorer reads both, and each accumulator one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.attention.sm90.copies import reinterpret
from attnhub.kernels.attention.sm90.epilogue import fill_padding_rows, store_acc, store_stats
from attnhub.kernels.attention.sm90.pipeline import (
    TILE_LAYOUT,
    VECTOR_LAYOUT,
    Pipeline,
    Pipelines,
    key_tiles,
    make_kv_pipeline,
    make_q_pipeline,
    make_work_pipeline,
    publish,
    receive_work,
    release,
    stage_of,
    wait_empty,
    wait_full,
    with_barriers,
)
from attnhub.kernels.attention.sm90.queues import read_work
from attnhub.kernels.attention.sm90.softmax import (
    add_lane_sums,
    lane_sums,
    make_tile,
    mma_layout,
    rescale,
    softmax_step,
)
from attnhub.kernels.attention.softmax import INF, final_max, score_factor, sign_of
from attnhub.kernels.attention.work_list import WorkList
from attnhub.kernels.compat import gdc_wait


@gluon.jit
def make_pipelines(C: gl.constexpr) -> Pipelines:
    return Pipelines(
        q=make_q_pipeline(C),
        k=make_kv_pipeline(C.num_stages, C.k_columns.tile, C.k_columns.rest, 1, C),
        v=make_kv_pipeline(C.num_stages, C.v_columns.tile, 0, 1 if C.value_in_key else 2, C),
        work=make_work_pipeline(4),
    )


@gluon.jit
def make_weights_pipeline(C: gl.constexpr) -> Pipeline:
    """Its stage holds a key tile's P and `row_scale`. After a work item's last, it holds the output's factor."""
    p = gl.allocate_shared_memory(C.mma_dtype, [1, 64, C.tile_keys], TILE_LAYOUT)
    return with_barriers(p, gl.allocate_shared_memory(gl.float32, [1, 64], VECTOR_LAYOUT), 1, 2)


@gluon.jit
def _half(tile: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    return reinterpret(tile, tile.dtype, [2, tile.shape[0], tile.shape[1] // 2], TILE_LAYOUT).index(HALF)


@gluon.jit
def issue_qk(pipelines: Pipelines, items_done: gl.tensor, count: gl.tensor, C: gl.constexpr) -> gl.base_value:
    q_stage, stage = stage_of(pipelines.q, items_done), stage_of(pipelines.k, count)
    if C.num_stages == 1:  # Zero, but not to ptxas, which would make all 64 descriptors before the loop and spill them.
        q_stage, stage = count >> 31, count >> 31
    q, k = pipelines.q.tiles.index(q_stage), pipelines.k.tiles.index(stage).permute((1, 0))
    qk = gl.zeros([64, C.tile_keys], gl.float32, mma_layout(C.tile_keys))
    if C.value_in_key:
        wait_full(pipelines.v, count)
        qk = warpgroup_mma(
            _half(q, 0), pipelines.v.tiles.index(stage).permute((1, 0)), qk, use_acc=False, is_async=True
        )
        wait_full(pipelines.k, count)
        qk = warpgroup_mma(_half(q, 1), k, qk, is_async=True)
    else:
        wait_full(pipelines.k, count)
        qk = warpgroup_mma(q, k, qk, use_acc=False, is_async=True)
    if C.head_rest:
        k_rest = pipelines.k.rest.index(stage).permute((1, 0))
        qk = warpgroup_mma(pipelines.q.rest.index(q_stage), k_rest, qk, is_async=True)
    return qk


@gluon.jit
def wait_qk(pending: gl.base_value, factor: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """q.k with the sign of its `factor`. Q is too large to go through the registers for `prepare_q`."""
    qk = warpgroup_mma_wait(0, deps=[pending])
    return qk * sign_of(factor) if C.any_scale else qk


@gluon.jit
def pass_weights(weights: Pipeline, count: gl.tensor, p: gl.tensor, row_scale: gl.tensor, C: gl.constexpr) -> None:
    wait_empty(weights, count)
    weights.tiles.index(0).store(p.to(C.mma_dtype))
    weights.rest.index(0).store(row_scale)
    publish(weights, count)


@gluon.jit
def pass_factor(weights: Pipeline, count: gl.tensor, factor: gl.tensor) -> None:
    wait_empty(weights, count)
    weights.rest.index(0).store(factor)
    publish(weights, count)


@gluon.jit
def take_factor(weights: Pipeline, count: gl.tensor, C: gl.constexpr) -> gl.tensor:
    wait_full(weights, count)
    factor = weights.rest.index(0).load(gl.SliceLayout(1, mma_layout(C.value_tile // 4)))
    release(weights, count)
    return factor


@gluon.jit
def accumulate_tiles(
    pipelines: Pipelines,
    weights: Pipeline,
    tiles: gl.tensor,
    count: gl.tensor,
    items_done: gl.tensor,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> tuple:
    """Its columns, in two tiles since ptxas refuses a wider instruction in a kernel of 512 threads, and the `count`."""
    width: gl.constexpr = C.value_tile // 4
    values = pipelines.k if C.value_in_key and HALF == 1 else pipelines.v
    left = gl.zeros([64, width], gl.float32, mma_layout(width))
    right = left
    for _i in range(tiles):
        v = values.tiles.index(stage_of(values, count))
        if not C.value_in_key:
            v = _half(v, HALF)
        wait_full(values, count)
        wait_full(weights, count + items_done)
        p, row_scale = weights.tiles.index(0), weights.rest.index(0).load(gl.SliceLayout(1, mma_layout(width)))
        left, right = rescale(left, row_scale), rescale(right, row_scale)
        pending_left = warpgroup_mma(p, _half(v, 0), left, is_async=True)
        pending_right = warpgroup_mma(p, _half(v, 1), right, is_async=True)
        left, right = warpgroup_mma_wait(0, deps=[pending_left, pending_right])
        release(values, count)
        release(weights, count + items_done)
        count += 1
    return left, right, count


@gluon.jit
def score(
    pipelines: Pipelines, weights: Pipeline, tensors: Tensors, params: Params, work: WorkList, C: gl.constexpr
) -> None:
    gdc_wait(C.pdl)
    fill_padding_rows(tensors, params, work, C)
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(C.tile_keys))
    items_done, count = gl.to_tensor(0), gl.to_tensor(0)
    work_id = receive_work(pipelines.work, items_done)
    while work_id >= 0:
        item, head = read_work(work, work_id, C)
        _, origin, tiles = key_tiles(item, params, C)
        factor = score_factor(tensors, params, head)
        tile = make_tile(item, head, gl.abs(factor) if C.any_scale else factor, tensors, params, work, 0, C)
        score_max = gl.full([64], -INF, gl.float32, by_row)
        row_max, row_sum = score_max, lane_sums(gl.zeros([64, C.tile_keys], gl.float32, mma_layout(C.tile_keys)), C)
        wait_full(pipelines.q, items_done)
        for i in range(tiles):
            qk = wait_qk(issue_qk(pipelines, items_done, count, C), factor, C)
            if not C.value_in_key:  # Otherwise an accumulator releases it, later.
                release(pipelines.k, count)
            if i == tiles - 1:
                release(pipelines.q, items_done)
            start = origin + i * C.tile_keys
            p, score_max, row_max, row_scale = softmax_step(qk, score_max, row_max, start, tile, tensors, C)
            pass_weights(weights, count + items_done, p, row_scale, C)
            row_sum = add_lane_sums(row_sum, row_scale, p, C)
            count += 1
        row_max, total = final_max(score_max, row_max, tile.scales), gl.convert_layout(gl.sum(row_sum, 1), by_row)
        pass_factor(weights, count + items_done, store_stats(row_max, total, item, head, tensors, params, 0, C))
        items_done += 1
        work_id = receive_work(pipelines.work, items_done)


@gluon.jit
def accumulate(
    pipelines: Pipelines,
    weights: Pipeline,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    gdc_wait(C.pdl)
    width: gl.constexpr = C.value_tile // 4
    items_done, count = gl.to_tensor(0), gl.to_tensor(0)
    work_id = receive_work(pipelines.work, items_done)
    while work_id >= 0:
        _, _, tiles = key_tiles(read_work(work, work_id, C)[0], params, C)
        left, right, count = accumulate_tiles(pipelines, weights, tiles, count, items_done, HALF, C)
        item, head = read_work(work, work_id, C)  # Again, since the loop has no registers to keep it in.
        factor = take_factor(weights, count + items_done, C)
        store_acc(left, factor, item, head, tensors, params, 0, 2 * HALF * width, C)
        store_acc(right, factor, item, head, tensors, params, 0, (2 * HALF + 1) * width, C)
        items_done += 1
        work_id = receive_work(pipelines.work, items_done)
