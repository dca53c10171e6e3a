"""The sparse kernel for absorbed MLA with many heads on Hopper. Its consumers are those of `attention.sm90.wide`.

It is persistent, and its CTAs take the tasks round-robin. Each of two producers gathers half of every row by
`cp.async`. The one with K's half also loads Q, tells the others where each list ends, and notes for the scorer which
of a tile's places have a key.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.kernels.attention import softmax
from attnhub.kernels.attention.params import Params, Tensors, rebuilt
from attnhub.kernels.attention.q_tiles import Sequences
from attnhub.kernels.attention.rows import finalize, row_starts
from attnhub.kernels.attention.sm90 import wide
from attnhub.kernels.attention.sm90.copies import commit_rows, copy_rows
from attnhub.kernels.attention.sm90.epilogue import store_sectors, stored_rows
from attnhub.kernels.attention.sm90.pipeline import (
    VECTOR_LAYOUT,
    Pipeline,
    Pipelines,
    receive_work,
    release,
    send_work,
    stage_of,
    wait_empty,
    wait_full,
)
from attnhub.kernels.attention.sm90.producer import BY_ROW
from attnhub.kernels.attention.sm90.softmax import RESCALE_THRESHOLD, add_lane_sums, lane_sums, max_above, mma_layout
from attnhub.kernels.attention.softmax import INF
from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.sparse import lists as chosen
from attnhub.kernels.sparse.lists import Lists, Task
from attnhub.kernels.sparse.sm90 import vector_layout


@gluon.jit
def _key_tiles(task: Task, list_end: gl.tensor, lists: Lists, C: gl.constexpr) -> tuple:
    """The task's first place, its end and its number of key tiles. With no key it still has one."""
    first, end = chosen.split_places(task, list_end, lists, C)
    return first, end, gl.maximum(gl.cdiv(end - first, 64), 1)


@gluon.jit
def _produce(
    pipelines: Pipelines,
    present: gl.shared_memory_descriptor,
    tensors: Tensors,
    params: Params,
    lists: Lists,
    seqs: Sequences,
    LEADS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    gdc_wait(C.pdl)
    pipeline, places = pipelines.k if LEADS else pipelines.v, gl.arange(0, 64, BY_ROW)
    done, count = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), lists.tasks, gl.num_programs(0)):
        task = chosen.with_sequence(chosen.find_task(number, lists, C), seqs, gl.arange(0, 256, vector_layout(2)), C)
        if LEADS:
            list_end = chosen.list_end(task, lists, params, gl.arange(0, 1024, vector_layout(2)), C)
            send_work(pipelines.work, done, list_end)
        else:
            list_end = receive_work(pipelines.work, done)
        first, end, tiles = _key_tiles(task, list_end, lists, C)
        for i in range(tiles):
            keys = chosen.read_keys(task, first + i * 64 + places, end, params, C)
            rows = chosen.key_rows(task, chosen.find_pages(task, keys, seqs, params, C), keys, tensors.k, params.k, C)
            wait_empty(pipeline, count)
            copy_rows(pipeline, stage_of(pipeline, count), 0, rows, keys >= 0, C.k_columns if LEADS else C.v_columns)
            if LEADS:
                present.index(stage_of(pipeline, count)).store((keys >= 0).to(gl.int32))
            commit_rows(pipeline, count)
            if LEADS and i == 0:  # Q's one stage is released later than K's.
                heads = chosen.locate(task, places, C)
                wait_empty(pipelines.q, done)
                copy_rows(pipelines.q, 0, 0, row_starts(tensors.q, params.q, heads), heads.live, C.q_columns)
                commit_rows(pipelines.q, done)
            count += 1
        done += 1


@gluon.jit
def _score(
    pipelines: Pipelines,
    weights: Pipeline,
    present: gl.shared_memory_descriptor,
    tensors: Tensors,
    params: Params,
    lists: Lists,
    C: gl.constexpr,
) -> None:
    gdc_wait(C.pdl)
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(64))
    done, count = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), lists.tasks, gl.num_programs(0)):
        task = chosen.find_task(number, lists, C)
        score_factor = softmax.score_factor(tensors, params, task.kv_head)
        scales = softmax.make_scales(gl.abs(score_factor), tensors, params, C)
        score_max = gl.full([64], -INF, gl.float32, by_row)
        row_max, row_sum = score_max, lane_sums(gl.zeros([64, 64], gl.float32, mma_layout(64)), C)
        _, _, tiles = _key_tiles(task, receive_work(pipelines.work, done), lists, C)
        wait_full(pipelines.q, done)
        for i in range(tiles):
            pending = wide.issue_qk(pipelines, done, count, C)
            there = present.index(stage_of(pipelines.k, count)).load(gl.SliceLayout(0, mma_layout(64)))
            qk = wide.wait_qk(pending, score_factor, C)
            if i == tiles - 1:
                release(pipelines.q, done)
            scores = gl.where(there[None, :] != 0, softmax.to_scores(qk, scales, 0, 0, 0, tensors, C), -INF)
            tile_max = max_above(scores, softmax.rescale_limit(score_max, scales, RESCALE_THRESHOLD), C)
            p, score_max, row_max, row_scale = softmax.online_softmax(
                scores, tile_max, score_max, row_max, scales, RESCALE_THRESHOLD
            )
            wide.pass_weights(weights, count + done, p, row_scale, C)
            row_sum = add_lane_sums(row_sum, row_scale, p, C)
            count += 1
        row_max, factor = softmax.final_max(score_max, row_max, scales), gl.convert_layout(gl.sum(row_sum, 1), by_row)
        rows = chosen.locate(task, gl.arange(0, 64, by_row), C)
        if lists.splits > 1:
            chosen.store_partial_stats(row_max, factor, rows, task, tensors, lists, C)
        else:
            factor = finalize(row_max, factor, rows, tensors, params, C)
        wide.pass_factor(weights, count + done, factor)
        done += 1


@gluon.jit
def _store(
    acc: gl.tensor,
    factor: gl.tensor,
    task: Task,
    tensors: Tensors,
    params: Params,
    lists: Lists,
    QUARTER: gl.constexpr,
    C: gl.constexpr,
) -> None:
    first: gl.constexpr = QUARTER * acc.shape[1]
    if lists.splits > 1:
        rows = chosen.locate(task, gl.arange(0, 64, factor.type.layout), C)
        columns = first + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
        chosen.store_partial_acc(acc, rows, columns, task, tensors, lists, C)
    else:
        store_sectors(acc, factor, chosen.locate(task, stored_rows(acc), C), tensors, params, first, C)


@gluon.jit
def _accumulate(
    pipelines: Pipelines,
    weights: Pipeline,
    tensors: Tensors,
    params: Params,
    lists: Lists,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    gdc_wait(C.pdl)
    done, count = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), lists.tasks, gl.num_programs(0)):
        task = chosen.find_task(number, lists, C)
        _, _, tiles = _key_tiles(task, receive_work(pipelines.work, done), lists, C)
        left, right, count = wide.accumulate_tiles(pipelines, weights, tiles, count, done, HALF, C)
        factor = wide.take_factor(weights, count + done, C)
        _store(left, factor, task, tensors, params, lists, 2 * HALF, C)
        _store(right, factor, task, tensors, params, lists, 2 * HALF + 1, C)
        done += 1


@gluon.jit
def attend_sparse_wide_sm90(tensors: Tensors, params: Params, lists: Lists, seqs: Sequences, C: gl.constexpr) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    pipelines, weights = wide.make_pipelines(C), wide.make_weights_pipeline(C)
    present = gl.allocate_shared_memory(gl.int32, [C.num_stages, 64], VECTOR_LAYOUT)
    gl.warp_specialize(
        [
            (_score, (pipelines, weights, present, tensors, params, lists, C)),
            (_accumulate, (pipelines, weights, tensors, params, lists, gl.constexpr(0), C)),
            (_accumulate, (pipelines, weights, tensors, params, lists, gl.constexpr(1), C)),
            (_produce, (pipelines, present, tensors, params, lists, seqs, gl.constexpr(True), C)),
            (_produce, (pipelines, present, tensors, params, lists, seqs, gl.constexpr(False), C)),
        ],
        [4, 4, 2, 2],
        [C.consumer_registers, C.consumer_registers, C.producer_registers, C.producer_registers],
    )
