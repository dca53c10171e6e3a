"""The prefill and decode kernels in plain Triton, for every GPU, option and layout.

A CTA takes one head slice: a KV head, and for V wider than one tile, one tile of its columns.

- In `decode` it runs the work items of one even share of the batch's keys. Every key tile is masked, which costs
  nothing beside the memory traffic. Shared tiles have more rows, so the loop is compiled a second time for them.
- In `prefill` it runs one work item, and masks only the key tiles on the mask's edges.

A head size that is no power of two is split in two that are, as 576 = 512 + 64. Every load is predicated or clamped,
so unused memory is never read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.attention import kv, softmax
from attnhub.kernels.attention import rows as q_tile
from attnhub.kernels.attention.combine import combine_if_last
from attnhub.kernels.attention.mask import KeyRange, tree_allows
from attnhub.kernels.attention.params import Params, StepParams, Tensors, rebuilt
from attnhub.kernels.attention.program import EntryPoint
from attnhub.kernels.attention.rows import Rows
from attnhub.kernels.attention.segments import segment_of, segment_start
from attnhub.kernels.attention.softmax import INF, Scales
from attnhub.kernels.attention.tile_mask import TileMask, make_tile_mask
from attnhub.kernels.attention.work_list import (
    COMPUTE_BOUND,
    SHARED_ITEMS,
    TOKENS,
    WorkItem,
    WorkList,
    item_and_slice,
    read_item,
    read_page_map,
)
from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.convert import round_to


class QTile(NamedTuple):
    """What one work item's loop over the keys keeps fixed."""

    item: WorkItem
    rows: Rows
    kv_head: Any
    keys: KeyRange
    mask: TileMask
    q: Any
    q_rest: Any
    scales: Scales
    columns: Any


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.interpreted and C.invariant:  # NumPy's order of summation depends on the row.
        acc += tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    elif C.interpreted:  # It has no bfloat16 arithmetic.
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def _load_q_columns(rows: Rows, columns: tl.tensor, tensors: Tensors, params: Params, C: tl.constexpr) -> tl.tensor:
    inside = q_tile.within(rows.live, columns, C.head_dim, C.head_dim < C.head_tile + C.head_rest)
    return tl.load(q_tile.row_pointers(tensors.q, params.q, rows, columns), mask=inside, other=0)


@triton.jit
def load_q(rows: Rows, kv_head: tl.tensor, tensors: Tensors, params: Params, C: tl.constexpr) -> tuple:
    """Q in the two parts that `kv.load_k` gives K in, and the factor for its products, which is not negative."""
    q = _load_q_columns(rows, tl.arange(0, C.head_tile), tensors, params, C)
    q_rest = _load_q_columns(rows, C.head_tile + tl.arange(0, C.head_rest), tensors, params, C) if C.head_rest else q
    q, q_rest, factor = softmax.prepare_q(q, q_rest, softmax.score_factor(tensors, params, kv_head), C)
    if C.fp8_pairs:
        q, q_rest = tl.split(q.reshape(C.mma_rows, C.head_tile // 2, 2))
    return q, q_rest, factor


@triton.jit
def _tile_pages(
    item: WorkItem, start: tl.tensor, end: tl.tensor, params: Params, page_map: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    keys = kv.aligned(start, C) + tl.arange(0, C.tile_keys)
    return kv.find_pages(item, keys, kv.aligned(keys, C) < end, params, page_map, C)


@triton.jit
def _attend_key_tile(
    state: tl.tuple,
    tile: QTile,
    start: tl.tensor,
    pages: tl.tensor,
    tensors: Tensors,
    params: Params,
    MASKED: tl.constexpr,
    C: tl.constexpr,
) -> tuple:
    """Take one key tile into the online softmax. With `C.fp8_pairs`, `acc` has V's even columns and `odd` the rest."""
    acc, odd, score_max, row_max, row_sum = state
    keys = kv.aligned(start, C) + tl.arange(0, C.tile_keys)
    if MASKED:
        wanted = keys < tile.keys.end
        if C.tile_align > 1:
            wanted &= keys >= tile.keys.start
    else:
        wanted = tl.full([C.tile_keys], True, tl.int1)
    k_rows = tensors.k + kv.key_offsets(tile.item, tile.kv_head, pages, keys, params.k, C)
    k, k_rest = kv.load_k(k_rows, wanted, params, C)
    qk = dot(tile.q, tl.trans(k), tl.zeros([C.mma_rows, C.tile_keys], tl.float32), C)
    if C.head_rest or C.fp8_pairs:
        qk = dot(tile.q_rest, tl.trans(k_rest), qk, C)
    v_rows = tensors.v + kv.key_offsets(tile.item, tile.kv_head, pages, keys, params.v, C)
    padded: tl.constexpr = C.value_dim % C.value_tile != 0
    if C.fp8_pairs:
        v, v_odd = kv.load_fp8_pairs(v_rows, wanted, C.value_dim)
    elif C.value_in_key:
        v = k
    elif C.key_align > 1 and MASKED:  # V runs along the keys: load whole vectors, which stay inside the page.
        v = kv.load_tile(v_rows, params.v, kv.aligned(keys, C) < tile.keys.end, tile.columns, C.value_dim, padded, 0, C)
        v = tl.where(wanted[:, None], v, tl.zeros_like(v))
    else:
        v = kv.load_tile(v_rows, params.v, wanted, tile.columns, C.value_dim, padded, 0, C)

    slopes = q_tile.slope_indices(tile.rows, tile.item, params, C)
    scores = softmax.to_scores(qk, tile.scales, slopes, tile.rows.position, keys, tensors, C)
    if MASKED:
        seen = keys[None, :] < tile.mask.row_keys.end[:, None]
        if C.hides_past or C.tile_align > 1:
            seen &= keys[None, :] >= tile.mask.row_keys.start[:, None]
        if C.tree_mask:
            seen &= tree_allows(tile.mask.tree[:, None], (keys - tile.mask.first_new_key)[None, :])
        scores = tl.where(seen, scores, -INF)
    tile_max = tl.max(scores, 1)
    p, score_max, row_max, row_scale = softmax.online_softmax(scores, tile_max, score_max, row_max, tile.scales, 0)
    rounded = round_to(p, C.mma_dtype)
    if C.fp8_pairs:
        odd = dot(rounded, v_odd, odd * row_scale[:, None], C)
    acc = dot(rounded, v, acc * row_scale[:, None], C)
    # After the product: ahead of it, the sum's barrier lands among the next tile's loads.
    row_sum = row_sum * row_scale[:, None] + p if C.late_sum else row_sum * row_scale + tl.sum(p, 1)
    return acc, odd, score_max, row_max, row_sum


@triton.jit
def _attend_keys(
    tile: QTile,
    origin: tl.tensor,
    end: tl.tensor,
    pages: tl.tensor,
    tensors: Tensors,
    params: Params,
    page_map: tl.tensor,
    ONE_LOOP: tl.constexpr,
    SHARED: tl.constexpr,
    C: tl.constexpr,
) -> tuple:
    """`acc`, `row_max` and `row_sum` over the keys from `origin`, whose `pages` are given, to `end`."""
    item, keys = tile.item, tile.keys
    acc = tl.zeros([C.mma_rows, C.value_tile // 2 if C.fp8_pairs else C.value_tile], tl.float32)
    no_max = tl.full([C.mma_rows], -INF, tl.float32)
    no_sum = tl.zeros([C.mma_rows, C.tile_keys] if C.late_sum else [C.mma_rows], tl.float32)
    state = (acc, acc, no_max, no_max, no_sum)

    if ONE_LOOP:
        for start in range(origin, end, C.tile_keys):
            state = _attend_key_tile(state, tile, start, pages, tensors, params, not SHARED, C)
            # Loaded one iteration ahead, the page numbers take no stage of the pipeline from K and V.
            pages = _tile_pages(item, start + C.tile_keys, keys.end, params, page_map, C)
    else:
        key_tiles = tl.cdiv(tl.maximum(end - origin, 0), C.tile_keys)
        unmasked = tile.mask.unmasked
        unmasked_end = tl.minimum(unmasked.end, tile.mask.first_new_key) if C.tree_mask else unmasked.end
        before = tl.minimum(tl.cdiv(unmasked.start - origin, C.tile_keys), key_tiles)
        inside = tl.maximum(tl.maximum(unmasked_end - origin, 0) // C.tile_keys - before, 0)
        for i in range(before, before + inside):
            start = origin + i * C.tile_keys
            own_pages = _tile_pages(item, start, keys.end, params, page_map, C)
            state = _attend_key_tile(state, tile, start, own_pages, tensors, params, False, C)
        for i in tl.range(key_tiles - inside, num_stages=1):
            start = origin + tl.where(i < before, i, i + inside) * C.tile_keys
            own_pages = _tile_pages(item, start, keys.end, params, page_map, C)
            state = _attend_key_tile(state, tile, start, own_pages, tensors, params, True, C)

    acc, odd, score_max, row_max, row_sum = state
    row_max = softmax.final_max(score_max, row_max, tile.scales)
    if C.late_sum:
        row_sum = tl.sum(row_sum, 1)
    if C.fp8_pairs:
        acc = tl.join(acc, odd).reshape(C.mma_rows, C.value_tile)
    return acc, row_max, row_sum


@triton.jit
def _attend_item(
    item: WorkItem,
    head_slice: tl.tensor,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    step: StepParams,
    page_map: tl.tensor,
    DECODE: tl.constexpr,
    SHARED: tl.constexpr,
    C: tl.constexpr,
) -> None:
    kv_head = head_slice // C.value_tiles
    columns = head_slice % C.value_tiles * C.value_tile + tl.arange(0, C.value_tile)
    rows = q_tile.locate(item, kv_head, tl.arange(0, C.mma_rows), params, C)
    keys = kv.item_keys(item, params, C)
    origin = kv.tile_origin(keys.start, C)
    pages = _tile_pages(item, origin, keys.end, params, page_map, C)
    in_q = q_tile.gathered(rows, item, work, params) if SHARED else rows
    gdc_wait(C.pdl)

    q, q_rest, factor = load_q(in_q, kv_head, tensors, params, C)
    tile = QTile(
        item=item,
        rows=rows,
        kv_head=kv_head,
        keys=keys,
        mask=make_tile_mask(item, rows, keys, params, work, C),
        q=q,
        q_rest=q_rest,
        scales=softmax.make_scales(factor, tensors, params, C),
        columns=columns,
    )
    if C.segment_keys:
        no_sum = tl.zeros([C.mma_rows], tl.float32)
        total = (tl.zeros([C.mma_rows, C.value_tile], tl.float32), no_sum - INF, no_sum)
        while origin < keys.end:
            end = tl.minimum(segment_start(segment_of(origin, C.segment_keys) + 1, C.segment_keys), keys.end)
            segment = _attend_keys(tile, origin, end, pages, tensors, params, page_map, True, False, C)
            total, origin = softmax.fold(total, segment), end
            pages = _tile_pages(item, origin, keys.end, params, page_map, C)
    else:
        one_loop: tl.constexpr = DECODE or C.invariant
        total = _attend_keys(tile, origin, keys.end, pages, tensors, params, page_map, one_loop, SHARED, C)
    acc, row_max, row_sum = total
    if SHARED or item.slot >= 0:
        at = q_tile.split_rows(item.slot + tl.arange(0, C.mma_rows), head_slice, C)
        q_tile.store_split_stats(row_max, row_sum, at, rows.live, tensors)
        q_tile.store_split_acc(acc, at, rows.live, tl.arange(0, C.value_tile), tensors, C)
        if DECODE and not SHARED and step.combines != 0:
            combine_if_last(item, head_slice, tensors, params, work, C)
    else:
        out = acc * q_tile.finalize(row_max, row_sum, rows, tensors, params, C)[:, None]
        q_tile.store_output(round_to(out, C.dtype), rows, columns, tensors, params, C)


@triton.jit
def prefill(tensors: Tensors, params: Params, work: WorkList, step: StepParams, C: tl.constexpr) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    items, tokens = tl.load(work.header + COMPUTE_BOUND), tl.load(work.header + TOKENS)
    page_map = read_page_map(work)
    index, head_slice = item_and_slice(tl.program_id(0), items, C.head_slices, C.l2_group)
    if tl.program_id(0) < items * C.head_slices:
        _attend_item(read_item(work, index), head_slice, tensors, params, work, step, page_map, False, False, C)
    gdc_wait(C.pdl)
    q_tile.fill_padding_rows(tokens, tl.arange(0, 16), tl.arange(0, 64), tensors, params, C)


@triton.jit
def decode(tensors: Tensors, params: Params, work: WorkList, step: StepParams, C: tl.constexpr) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    items, tokens = tl.load(work.header + COMPUTE_BOUND), tl.load(work.header + TOKENS)
    page_map, shared_items = read_page_map(work), tl.load(work.header + SHARED_ITEMS)
    share, head_slice = tl.program_id(0) // C.head_slices, tl.program_id(0) % C.head_slices
    end, count = share + 1, (share < items).to(tl.int32)  # With no splits, a share is one work item.
    if step.num_shares > 0:
        end, count = tl.load(work.shares + 2 * share), tl.load(work.shares + 2 * share + 1)
    first = end - count
    own = tl.maximum(tl.minimum(shared_items, end), first) if C.shared_rows > 0 else first
    for i in range(own, end):
        _attend_item(read_item(work, i), head_slice, tensors, params, work, step, page_map, True, False, C)
    if C.shared_rows > 0:  # A loop of their own, and the last. Otherwise it makes the loop above spill.
        for i in range(first, own):
            _attend_item(read_item(work, i), head_slice, tensors, params, work, step, page_map, True, True, C.shared)
    gdc_wait(C.pdl)
    q_tile.fill_padding_rows(tokens, tl.arange(0, 16), tl.arange(0, 64), tensors, params, C)


PREFILL_ENTRY, DECODE_ENTRY = EntryPoint(prefill), EntryPoint(decode)
