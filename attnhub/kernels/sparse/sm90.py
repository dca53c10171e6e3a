"""The sparse kernel for Hopper, which computes the transposes: K times Q, and V times P.

A matrix instruction has 64 rows but any multiple of 8 columns. So keys, and then V's columns, take the rows, and the
query heads the columns: 8 heads cost an eighth of the arithmetic of 64, and gathering the keys is what takes the time.

A CTA runs one task, and every warp gathers. It has one tile of keys, and the other CTAs on its multiprocessor compute
while it waits for the next. A 16-bit tile comes by `cp.async`. An FP8 one is loaded a tile ahead into registers, and
widened on its way to shared memory.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnhub.kernels import compat
from attnhub.kernels.attention import softmax
from attnhub.kernels.attention.params import Params, Tensors, rebuilt
from attnhub.kernels.attention.q_tiles import Sequences
from attnhub.kernels.attention.rows import finalize, row_pointers, store_output, within
from attnhub.kernels.attention.sm90.copies import reinterpret
from attnhub.kernels.attention.sm90.pipeline import TILE_LAYOUT, row_layout
from attnhub.kernels.attention.sm90.softmax import RESCALE_THRESHOLD
from attnhub.kernels.attention.softmax import INF, Scales
from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.sparse import lists as chosen
from attnhub.kernels.sparse.lists import Lists, Task

_cp_async = compat.gluon_call("cp_async")
_WORDS_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32, rank=2))


class Tiles(NamedTuple):
    """In shared memory. All but P have one stage to index."""

    q: Any
    q_rest: Any
    k: Any
    k_rest: Any
    v: Any
    p: Any


@gluon.constexpr_function
def _scores_layout(heads: int, warps: int) -> Any:
    """Keys by heads. A second warpgroup takes half of the heads."""
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, heads * 4 // warps, 16])


@gluon.constexpr_function
def _acc_layout(heads: int, warps: int) -> Any:
    """V's columns by heads."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, heads, 16])


@gluon.constexpr_function
def _gather_layout(fp8: bool, warps: int) -> Any:
    """For rows of 16-bit elements, or of FP8 as 32-bit words, of which four lanes cover the narrowest."""
    return gl.BlockedLayout([1, 4], [8, 4], [warps, 1], [1, 0]) if fp8 else row_layout(warps)


@gluon.constexpr_function
def vector_layout(warps: int) -> Any:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def _allocate(C: gl.constexpr) -> Tiles:
    q = gl.allocate_shared_memory(C.mma_dtype, [1, C.mma_rows, C.head_tile], TILE_LAYOUT)
    k = gl.allocate_shared_memory(C.mma_dtype, [1, 64, C.head_tile], TILE_LAYOUT)
    return Tiles(
        q=q,
        q_rest=gl.allocate_shared_memory(C.mma_dtype, [1, C.mma_rows, C.head_rest], TILE_LAYOUT) if C.head_rest else q,
        k=k,
        k_rest=gl.allocate_shared_memory(C.mma_dtype, [1, 64, C.head_rest], TILE_LAYOUT) if C.head_rest else k,
        v=k if C.value_in_key else gl.allocate_shared_memory(C.mma_dtype, [1, 64, C.value_tile], TILE_LAYOUT),
        p=gl.allocate_shared_memory(C.mma_dtype, [C.mma_rows, 64], TILE_LAYOUT),
    )


@gluon.jit
def _load_q_columns(
    task: Task, tensors: Tensors, params: Params, FIRST: gl.constexpr, WIDTH: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    layout: gl.constexpr = row_layout(C.num_warps)
    rows = chosen.locate(task, gl.arange(0, C.mma_rows, gl.SliceLayout(1, layout)), C)
    columns = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    inside = within(rows.live, columns, C.head_dim, C.head_dim < FIRST + WIDTH)
    return gl.load(row_pointers(tensors.q, params.q, rows, columns), mask=inside, other=0)


@gluon.jit
def _store_q(q: gl.tensor, q_rest: gl.tensor, tiles: Tiles, factor: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Apply `prepare_q` on the way to shared memory, and return its factor."""
    q, q_rest, factor = softmax.prepare_q(q, q_rest, factor, C)
    tiles.q.index(0).store(q)
    if C.head_rest:
        tiles.q_rest.index(0).store(q_rest)
    fence_async_shared()
    return factor


@gluon.jit
def _find_rows(task: Task, start: gl.tensor, end: gl.tensor, seqs: Sequences, params: Params, C: gl.constexpr) -> tuple:
    """A tile's keys and their pages."""
    places = start + gl.arange(0, 64, gl.SliceLayout(1, _gather_layout(C.fp8 != "", C.num_warps)))
    keys = chosen.read_keys(task, places, end, params, C)
    return keys, chosen.find_pages(task, keys, seqs, params, C)


@gluon.jit
def _gather_columns(
    tile: gl.shared_memory_descriptor,
    starts: gl.tensor,
    live: gl.tensor,
    FIRST: gl.constexpr,
    END: gl.constexpr,
    C: gl.constexpr,
) -> tuple:
    """Start copying a 16-bit tile, or return an FP8 one. Zeros stand for what is not there."""
    across: gl.constexpr = gl.SliceLayout(0, _gather_layout(C.fp8 != "", C.num_warps))
    if C.fp8 != "":
        words = FIRST // 4 + gl.arange(0, tile.shape[1] // 4, across)
        inside = within(live, words, END // 4, FIRST + tile.shape[1] > END)
        where = starts.to(gl.pointer_type(gl.int32))[:, None] + words[None, :]
        loaded = (gl.load(where, mask=inside, other=0, cache_modifier=".cg"),)
    else:
        columns = FIRST + gl.arange(0, tile.shape[1], across)
        inside = within(live, columns, END, FIRST + tile.shape[1] > END)
        _cp_async(tile, starts[:, None] + columns[None, :], inside, ".cg")
        loaded = ()  # type: ignore[assignment]
    return loaded


@gluon.jit
def _gather(task: Task, found: gl.tuple, tiles: Tiles, tensors: Tensors, params: Params, C: gl.constexpr) -> tuple:
    """Start fetching the rows that were `found`. Returns what `_land` needs."""
    keys, pages = found
    starts = chosen.key_rows(task, pages, keys, tensors.k, params.k, C)
    loaded = _gather_columns(tiles.k.index(0), starts, keys >= 0, 0, C.head_dim, C)
    if C.head_rest:
        loaded = loaded + _gather_columns(tiles.k_rest.index(0), starts, keys >= 0, C.head_tile, C.head_dim, C)
    if not C.value_in_key:
        starts = chosen.key_rows(task, pages, keys, tensors.v, params.v, C)
        loaded = loaded + _gather_columns(tiles.v.index(0), starts, keys >= 0, 0, C.value_dim, C)
    async_copy.commit_group()
    return loaded


@gluon.jit
def _widen(words: gl.tensor, tile: gl.shared_memory_descriptor, C: gl.constexpr) -> None:
    convert: gl.constexpr = "cvt.rn.f16x2.e4m3x2 $0, " if C.fp8 == "e4m3fn" else "cvt.rn.f16x2.e5m2x2 $0, "
    code: gl.constexpr = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; " + convert
    low = gl.inline_asm_elementwise(code + "low; }", "=r,r", [words], gl.int32, True, 1)
    high = gl.inline_asm_elementwise(code + "high; }", "=r,r", [words], gl.int32, True, 1)
    shape: gl.constexpr = [64, tile.shape[1] // 2]
    reinterpret(tile, gl.int32, shape, _WORDS_LAYOUT).store(gl.join(low, high).reshape([64, tile.shape[1] // 2]))


@gluon.jit
def _land(loaded: gl.tuple, tiles: Tiles, C: gl.constexpr) -> None:
    """Wait until the tile that was gathered last is in shared memory, for the tensor cores."""
    if C.fp8 != "":
        tl.debug_barrier()  # Every warp has read the stage.
        _widen(loaded[0], tiles.k.index(0), C)
        if C.head_rest:
            _widen(loaded[1], tiles.k_rest.index(0), C)
        if not C.value_in_key:
            _widen(loaded[len(loaded) - 1], tiles.v.index(0), C)
        fence_async_shared()
    else:  # With no proxy fence, as in `copies.commit_rows`.
        async_copy.wait_group(0)
    tl.debug_barrier()


@gluon.jit
def _issue_qk(tiles: Tiles, stage: gl.tensor, C: gl.constexpr) -> gl.base_value:
    zero = gl.zeros([64, C.mma_rows], gl.float32, _scores_layout(C.mma_rows, C.num_warps))
    qk = warpgroup_mma(tiles.k.index(stage), tiles.q.index(stage).permute((1, 0)), zero, use_acc=False, is_async=True)
    if C.head_rest:
        qk = warpgroup_mma(tiles.k_rest.index(stage), tiles.q_rest.index(stage).permute((1, 0)), qk, is_async=True)
    return qk


@gluon.jit
def _attend_tile(
    state: gl.tuple, scores: gl.tensor, scales: Scales, tiles: Tiles, stage: gl.tensor, C: gl.constexpr
) -> tuple:
    """`scores` and `row_sum` are heads by keys. A head's keys are spread over the warps, so its maximum is dear."""
    acc, score_max, row_max, row_sum = state
    above = scores > softmax.rescale_limit(score_max, scales, RESCALE_THRESHOLD)[:, None]
    moves, tile_max = gl.max(above.to(gl.int32).reshape([C.mma_rows * 64]), 0) > 0, score_max
    if moves:
        tile_max = gl.max(scores, 1)
    p, score_max, row_max, row_scale = softmax.online_softmax(scores, tile_max, score_max, row_max, scales, 0)
    if moves:
        acc *= gl.convert_layout(row_scale, gl.SliceLayout(0, acc.type.layout))[None, :]
    tiles.p.store(p.to(C.mma_dtype))
    fence_async_shared()
    tl.debug_barrier()
    pending = warpgroup_mma(tiles.v.index(stage).permute((1, 0)), tiles.p.permute((1, 0)), acc, is_async=True)
    row_sum = row_sum * row_scale[:, None] + p
    return warpgroup_mma_wait(0, deps=[pending]), score_max, row_max, row_sum


@gluon.jit
def _store(state: gl.tuple, task: Task, tensors: Tensors, params: Params, lists: Lists, C: gl.constexpr) -> None:
    acc, row_max, row_sum = state
    rows = chosen.locate(task, gl.arange(0, C.mma_rows, row_max.type.layout), C)
    by_head: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    if lists.splits > 1:
        chosen.store_partial_stats(row_max, row_sum, rows, task, tensors, lists, C)
        stored = chosen.locate(task, gl.arange(0, C.mma_rows, by_head), C)
        columns = gl.arange(0, C.value_tile, gl.SliceLayout(0, acc.type.layout))
        chosen.store_partial_acc(acc, stored, columns, task, tensors, lists, C)
    else:
        factor = gl.convert_layout(finalize(row_max, row_sum, rows, tensors, params, C), by_head)
        lines: gl.constexpr = row_layout(C.num_warps)
        out = gl.convert_layout((acc * factor[:, None]).to(C.dtype), lines)
        written = chosen.locate(task, gl.arange(0, C.mma_rows, gl.SliceLayout(1, lines)), C)
        store_output(out, written, gl.arange(0, C.value_tile, gl.SliceLayout(0, lines)), tensors, params, C)


@gluon.jit
def attend_sparse_sm90(tensors: Tensors, params: Params, lists: Lists, seqs: Sequences, C: gl.constexpr) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    tiles = _allocate(C)
    gdc_wait(C.pdl)
    task = chosen.find_task(gl.program_id(0), lists, C)
    q = _load_q_columns(task, tensors, params, 0, C.head_tile, C)
    q_rest = _load_q_columns(task, tensors, params, C.head_tile, C.head_rest, C) if C.head_rest else q
    task = chosen.with_sequence(task, seqs, gl.arange(0, 256, vector_layout(C.num_warps)), C)
    end = chosen.list_end(task, lists, params, gl.arange(0, 2048, vector_layout(C.num_warps)), C)
    first, end = chosen.split_places(task, end, lists, C)
    loaded = _gather(task, _find_rows(task, first, end, seqs, params, C), tiles, tensors, params, C)
    found = _find_rows(task, first + 64, end, seqs, params, C)
    factor = _store_q(q, q_rest, tiles, softmax.score_factor(tensors, params, task.kv_head), C)

    row_sum = gl.zeros([64, C.mma_rows], gl.float32, _scores_layout(C.mma_rows, C.num_warps)).permute((1, 0))
    by_head: gl.constexpr = gl.SliceLayout(1, row_sum.type.layout)
    places = gl.arange(0, 64, gl.SliceLayout(0, row_sum.type.layout))
    scales = softmax.make_scales(
        gl.convert_layout(factor, by_head) if C.mma_dtype != C.dtype else factor, tensors, params, C
    )
    no_max = gl.full([C.mma_rows], -INF, gl.float32, by_head)
    state = (
        gl.zeros([C.value_tile, C.mma_rows], gl.float32, _acc_layout(C.mma_rows, C.num_warps)),
        no_max,
        no_max,
        row_sum,
    )
    for start in range(first, end, 64):
        stage = start >> 30  # Were it a constant, a hundred descriptors would be hoisted out of the loop, and spill.
        keys = chosen.read_keys(task, start + places, end, params, C)
        _land(loaded, tiles, C)
        pending = _issue_qk(tiles, stage, C)
        if C.fp8 != "":
            loaded = _gather(task, found, tiles, tensors, params, C)
            found = _find_rows(task, start + 128, end, seqs, params, C)
        qk = warpgroup_mma_wait(0, deps=[pending]).permute((1, 0))
        scores = gl.where(keys[None, :] >= 0, softmax.to_scores(qk, scales, 0, 0, places, tensors, C), -INF)
        state = _attend_tile(state, scores, scales, tiles, stage, C)
        if C.fp8 == "" and start + 64 < end:
            tl.debug_barrier()  # Every warp has read the stage.
            _gather(task, found, tiles, tensors, params, C)
            found = _find_rows(task, start + 128, end, seqs, params, C)
    async_copy.wait_group(0)
    tl.debug_barrier()
    acc, score_max, row_max, row_sum = state
    _store(
        (acc.permute((1, 0)), softmax.final_max(score_max, row_max, scales), gl.sum(row_sum, 1)),
        task,
        tensors,
        params,
        lists,
        C,
    )
