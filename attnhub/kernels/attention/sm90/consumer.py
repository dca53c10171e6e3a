"""A consumer warpgroup: 64 rows of each work item, with the softmax overlapping the matrix products."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnhub.kernels.attention import kv
from attnhub.kernels.attention import rows as q_tile
from attnhub.kernels.attention.mask import seen_by_row, specialised
from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.attention.sm90.pipeline import (
    Pipelines,
    key_tiles,
    receive_work,
    release,
    row_layout,
    stage_of,
    wait_full,
)
from attnhub.kernels.attention.sm90.softmax import (
    ConsumerTile,
    lane_sums,
    mma_layout,
    pack,
    rescale,
    scheduling_barrier,
    softmax_step,
)
from attnhub.kernels.attention.softmax import INF, final_max, make_scales, score_factor
from attnhub.kernels.attention.work_list import TOKENS, WorkItem, WorkList, read_item
from attnhub.kernels.compat import gdc_wait


@gluon.constexpr_function
def _sector_layout(width: int) -> Any:
    """`mma_layout` after one shuffle between neighbouring lanes, so that four lanes store a 32-byte sector."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 16 << i] for i in range(width.bit_length() - 5)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _issue_qk(
    pipelines: Pipelines, items_done: gl.tensor, count: gl.tensor, HALF: gl.constexpr, C: gl.constexpr
) -> gl.base_value:
    """Start q.k for one key tile."""
    q_stage, k_stage = stage_of(pipelines.q, items_done), stage_of(pipelines.k, count)
    zero = gl.zeros([64, C.tile_keys], gl.float32, mma_layout(C.tile_keys))
    q, k = pipelines.q.tiles.index(q_stage).slice(64 * HALF, 64), pipelines.k.tiles.index(k_stage)
    wait_full(pipelines.k, count)
    qk = warpgroup_mma(q, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    if C.head_rest:
        q_rest, k_rest = pipelines.q.rest.index(q_stage).slice(64 * HALF, 64), pipelines.k.rest.index(k_stage)
        qk = warpgroup_mma(q_rest, k_rest.permute((1, 0)), qk, is_async=True)
    return qk


@gluon.jit
def _issue_pv(
    packed: gl.tensor, acc: gl.tensor, pipelines: Pipelines, count: gl.tensor, C: gl.constexpr
) -> gl.base_value:
    """Start adding P times V to `acc`."""
    p = gl.join(packed.to(gl.int16), (packed >> 16).to(gl.int16)).to(C.dtype, bitcast=True).reshape([64, C.tile_keys])
    p = gl.convert_layout(p, gl.DotOperandLayout(0, mma_layout(C.value_tile), 2), assert_trivial=True)
    return warpgroup_mma(p, pipelines.v.tiles.index(stage_of(pipelines.v, count)), acc, is_async=True)


@gluon.jit
def _mainloop(
    item: WorkItem,
    head: gl.tensor,
    items_done: gl.tensor,
    count: gl.tensor,
    pipelines: Pipelines,
    tensors: Tensors,
    params: Params,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> tuple:
    """Returns a work item's accumulator, `row_max`, and `row_sum` in four parts."""
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(C.tile_keys))
    first_qk = _issue_qk(pipelines, items_done, count, HALF, C)
    keys, origin, tiles = key_tiles(item, params, C)
    rows = q_tile.locate(item, head, 64 * HALF + gl.arange(0, 64, by_row), params, C)
    tile = ConsumerTile(
        rows=rows,
        row_keys=seen_by_row(specialised(params.mask, C), rows.position, keys),
        unmasked=kv.unmasked_keys(item, keys, params, C),
        scales=make_scales(score_factor(tensors), tensors, params, C),
    )
    qk = warpgroup_mma_wait(0, deps=[first_qk])
    release(pipelines.k, count)
    no_max = gl.full([64], -INF, gl.float32, by_row)
    p, score_max, row_max, _ = softmax_step(qk, no_max, no_max, origin, tile, tensors, C)
    row_sum = lane_sums(p, C)
    packed = pack(p, C)
    acc = gl.zeros([64, C.value_tile], gl.float32, mma_layout(C.value_tile))
    wait_full(pipelines.v, count)
    for i in range(1, tiles):
        pending_qk = _issue_qk(pipelines, items_done, count + 1, HALF, C)
        pending_acc = _issue_pv(packed, acc, pipelines, count, C)
        next_qk = warpgroup_mma_wait(1, deps=[pending_qk])
        release(pipelines.k, count + 1)
        start = origin + i * C.tile_keys
        next_p, score_max, row_max, row_scale = softmax_step(next_qk, score_max, row_max, start, tile, tensors, C)
        lane_scale = gl.convert_layout(row_scale, gl.SliceLayout(1, row_sum.type.layout))[:, None]
        row_sum = scheduling_barrier(row_sum * lane_scale + lane_sums(next_p, C))
        acc, packed = warpgroup_mma_wait(0, deps=[pending_acc, packed])
        release(pipelines.v, count)
        packed = pack(next_p, C)
        acc = rescale(acc, row_scale, C)
        count += 1
        wait_full(pipelines.v, count)
    release(pipelines.q, items_done)
    last_acc = _issue_pv(packed, acc, pipelines, count, C)
    acc, packed = warpgroup_mma_wait(0, deps=[last_acc, packed])
    release(pipelines.v, count)
    return acc, final_max(score_max, row_max, tile.scales), row_sum


@gluon.jit
def _epilogue(
    state: gl.tuple,
    item: WorkItem,
    head: gl.tensor,
    tensors: Tensors,
    params: Params,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(C.value_tile))
    acc, row_max, row_sum = state
    row_max, row_sum = gl.convert_layout(row_max, by_row), gl.convert_layout(gl.sum(row_sum, 1), by_row)
    offsets = 64 * HALF + gl.arange(0, 64, by_row)
    rows = q_tile.locate(item, head, offsets, params, C)
    if item.slot >= 0:
        at = q_tile.split_rows(item.slot + offsets, head, C)
        columns = gl.arange(0, C.value_tile, gl.SliceLayout(0, mma_layout(C.value_tile)))
        q_tile.store_split(acc, row_max, row_sum, at, rows.live, columns, tensors, C)
    else:
        sectors: gl.constexpr = _sector_layout(C.value_tile)
        out = (acc * q_tile.finalize(row_max, row_sum, rows, tensors, params, C)[:, None]).to(C.dtype)
        stored = q_tile.locate(item, head, 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, sectors)), params, C)
        across = gl.arange(0, C.value_tile, gl.SliceLayout(0, sectors))
        # Not `store_output`: a stride of 1 reaches the second consumer as a variable, and its stores would be scalar.
        where = q_tile.row_starts(tensors.out, params.out, stored)[:, None] + across[None, :]
        inside = q_tile.within(stored.live, across, C.value_dim, C.value_dim < C.value_tile)
        gl.store(where, gl.convert_layout(out, sectors), mask=inside)


@gluon.jit
def consume(
    pipelines: Pipelines, tensors: Tensors, params: Params, work: WorkList, HALF: gl.constexpr, C: gl.constexpr
) -> None:
    gdc_wait(C.pdl)
    if HALF == 0:
        lines: gl.constexpr = row_layout(4)
        offsets, columns = gl.arange(0, 16, gl.SliceLayout(1, lines)), gl.arange(0, 64, gl.SliceLayout(0, lines))
        q_tile.fill_padding_rows(gl.load(work.header + TOKENS), offsets, columns, tensors, params, C)
    items_done, count = gl.to_tensor(0), gl.to_tensor(0)
    work_id = receive_work(pipelines.work, items_done)
    while work_id >= 0:
        item, head = read_item(work, work_id // C.head_slices), work_id % C.head_slices
        _, _, tiles = key_tiles(item, params, C)
        wait_full(pipelines.q, items_done)
        if item.row + 64 * HALF < item.row_end:
            state = _mainloop(item, head, items_done, count, pipelines, tensors, params, HALF, C)
            _epilogue(state, item, head, tensors, params, HALF, C)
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
