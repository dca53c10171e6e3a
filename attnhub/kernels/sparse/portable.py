"""The sparse kernel in plain Triton, for every GPU, dtype and layout. A tile's rows are one token's query heads."""

import triton
import triton.language as tl

from attnhub.kernels.attention import kv, softmax
from attnhub.kernels.attention.params import Params, Tensors, rebuilt
from attnhub.kernels.attention.portable import dot, load_q
from attnhub.kernels.attention.q_tiles import Sequences
from attnhub.kernels.attention.rows import finalize, store_output
from attnhub.kernels.attention.softmax import INF
from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.convert import round_to
from attnhub.kernels.sparse import lists as chosen
from attnhub.kernels.sparse.lists import Lists


@triton.jit
def attend_sparse(tensors: Tensors, params: Params, lists: Lists, seqs: Sequences, C: tl.constexpr) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    gdc_wait(C.pdl)
    task = chosen.with_sequence(chosen.find_task(tl.program_id(0), lists, C), seqs, tl.arange(0, 256), C)
    first, end = chosen.split_places(task, chosen.list_end(task, lists, params, tl.arange(0, 1024), C), lists, C)
    rows, places = chosen.locate(task, tl.arange(0, C.mma_rows), C), tl.arange(0, C.tile_keys)
    columns = task.head_slice % C.value_tiles * C.value_tile + tl.arange(0, C.value_tile)
    q, q_rest, factor = load_q(rows, task.kv_head, tensors, params, C)
    scales = softmax.make_scales(factor, tensors, params, C)

    acc, row_sum = tl.zeros([C.mma_rows, C.value_tile], tl.float32), tl.zeros([C.mma_rows], tl.float32)
    score_max, row_max = row_sum - INF, row_sum - INF
    keys = chosen.read_keys(task, first + places, end, params, C)
    pages = chosen.find_pages(task, keys, seqs, params, C)
    for start in range(first, end, C.tile_keys):
        k, k_rest = kv.load_k(chosen.key_rows(task, pages, keys, tensors.k, params.k, C), keys >= 0, params, C)
        qk = dot(q, tl.trans(k), tl.zeros([C.mma_rows, C.tile_keys], tl.float32), C)
        if C.head_rest:
            qk = dot(q_rest, tl.trans(k_rest), qk, C)
        if C.value_in_key:
            v = k
        else:
            v_rows = chosen.key_rows(task, pages, keys, tensors.v, params.v, C)
            v = kv.load_tile(v_rows, params.v, keys >= 0, columns, C.value_dim, C.value_dim % C.value_tile != 0, 0, C)
        scores = softmax.to_scores(qk, scales, rows.head, rows.position, places, tensors, C)
        scores = tl.where(keys[None, :] >= 0, scores, -INF)
        tile_max = tl.max(scores, 1)
        p, score_max, row_max, row_scale = softmax.online_softmax(scores, tile_max, score_max, row_max, scales, 0)
        acc = dot(round_to(p, C.mma_dtype), v, acc * row_scale[:, None], C)
        row_sum = row_sum * row_scale + tl.sum(p, 1)
        # Loaded one iteration ahead, these take no stage of the pipeline from K and V.
        keys = chosen.read_keys(task, start + C.tile_keys + places, end, params, C)
        pages = chosen.find_pages(task, keys, seqs, params, C)

    row_max = softmax.final_max(score_max, row_max, scales)
    if lists.splits > 1:
        chosen.store_partial_stats(row_max, row_sum, rows, task, tensors, lists, C)
        chosen.store_partial_acc(acc, rows, tl.arange(0, C.value_tile), task, tensors, lists, C)
    else:
        out = acc * finalize(row_max, row_sum, rows, tensors, params, C)[:, None]
        store_output(round_to(out, C.dtype), rows, columns, tensors, params, C)
