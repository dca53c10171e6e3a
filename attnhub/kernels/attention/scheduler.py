"""Builds a step's work list on the device, from lengths that the host need not know.

A sequence's queries are packed as rows `token * group + head`, so the query heads of one KV head share a Q tile. A Q
tile that sees many keys is divided into KV splits, which `combine` merges. A work item is one split of one Q tile, and
serves every KV head. There are two ways to share the work out:

- Even shares, for decode. All Q tiles' keys are laid end to end and divided into equal shares, one per CTA, so every
  CTA reads the same number of bytes however skewed the batch is.
- Longest first, for prefill. Work items are sorted by log2 of their cost, which keeps a sequence's tiles together, so
  that CTAs running side by side find their keys in L2. Tiles are split only if that is estimated to end sooner.
  Memory-bound sequences, which have few rows, can go in a second queue after the compute-bound ones.

One CTA does all this, once per step. It clamps every length and offset, so no value can lead outside a buffer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.core.mask import Mask
from attnhub.core.spec import MAX_KV_LEN
from attnhub.kernels.attention.mask import KeyRange, seen_by_any

_BLOCK = tl.constexpr(256)  # Sequences or Q tiles handled at once.
_MAX_KV_LEN = tl.constexpr(MAX_KV_LEN)
MAX_WAVES = tl.constexpr(4)  # Longest first makes at most this many splits per CTA.

# The words of the header.
COMPUTE_BOUND = tl.constexpr(0)  # Work items in the first queue, which holds all of them if there is one queue.
MEMORY_BOUND = tl.constexpr(1)  # Work items in the second.
TOKENS = tl.constexpr(2)
SPLIT_TILES = tl.constexpr(3)  # Q tiles that were split.
MAX_SPLITS = tl.constexpr(4)  # Of any one of them.
COMPUTE_BOUND_CTAS = tl.constexpr(5)  # Persistent CTAs that start on the first queue.
QUEUE_COUNTERS = tl.constexpr(6)  # Two words, one per queue.
FINISHED_CTAS = tl.constexpr(8)
ARRIVALS = tl.constexpr(16)  # From here on, a counter for each slot and head slice, which is 0 between launches.

# The int64 words of scratch for each Q tile: its sequence, its index there, its key tiles, where they begin when all
# tiles' keys are laid end to end, and its queue.
_SEQ, _INDEX, _KEY_TILES, _BEGIN, _QUEUE, SCRATCH_WORDS = map(tl.constexpr, range(6))


class Sequences(NamedTuple):
    """The batch. `q_len`, if positive, replaces `cu_seqlens_q`. A negative `row_stride` means that `bases` is read."""

    cu_seqlens_q: Any
    kv_lens: Any
    bases: Any  # Where a sequence begins: in the page map, or among the cache's rows.
    size: Any
    q_len: Any
    max_tokens: Any
    row_stride: Any
    extent: Any  # As in `PageMap`.
    page_size: Any  # 0 without pages.
    prefix: Any  # Keys that another pass has covered, for each sequence whose queries all see them.


class Tiling(NamedTuple):
    """What the scheduler needs to know of the attention kernel."""

    group: Any
    head_slices: Any
    tile_rows: Any
    tile_keys: Any
    key_align: Any  # Key tiles start at multiples of this.
    min_split_tiles: Any  # A split has about this many key tiles or more.
    item_overhead: Any  # What starting and ending a work item costs, in key tiles.
    memory_bound_rows: Any  # A sequence with at most this many rows goes in the second queue.
    num_ctas: Any  # Positive for longest first.


class Policy(NamedTuple):
    """How to schedule this step. It takes the sequences with more than `min_rows` rows and at most `max_rows`."""

    min_rows: Any
    max_rows: Any
    num_shares: Any  # Positive for even shares. If `num_ctas` is 0 too, Q tiles stay whole and in order.
    max_splits: Any
    max_q_tiles: Any


class WorkList(NamedTuple):
    header: Any
    items: Any
    shares: Any  # For each even share, the end and the number of its work items.
    split_tiles: Any  # The first work item of each Q tile that was split.


class WorkItem(NamedTuple):
    """In the work list, each field is one int32 word."""

    q_start: Any  # The sequence's first token in q.
    row: Any
    row_end: Any
    q_position: Any  # Of the sequence's first query: kv_len - q_len.
    seq: Any
    base: Any
    key_start: Any
    key_end: Any
    num_splits: Any
    slot: Any  # In the workspace, if num_splits > 1.
    first_slot: Any  # A Q tile's slots are consecutive.
    has_prefix: Any  # Whether the output over the shared prefix is to be merged in.
    kv_end: Any  # Of the whole sequence.


ITEM_WORDS = tl.constexpr(len(WorkItem._fields))


@triton.jit
def read_item(work: WorkList, index: tl.tensor) -> WorkItem:
    at = work.items + index.to(tl.int64) * ITEM_WORDS
    words = ()
    for word in tl.static_range(ITEM_WORDS):
        words = words + (tl.load(at + word),)  # type: ignore[assignment]  # noqa: RUF005
    return WorkItem(*words)  # type: ignore[call-arg]


@triton.jit
def item_and_slice(number: tl.tensor, items: tl.tensor, HEAD_SLICES: tl.constexpr, L2_GROUP: tl.constexpr) -> tuple:
    """Order the (work item, head slice) pairs so that `L2_GROUP` neighbouring items of one slice run together."""
    first = number // (L2_GROUP * HEAD_SLICES) * L2_GROUP
    width = tl.maximum(tl.minimum(items - first, L2_GROUP), 1)
    rest = number - first * HEAD_SLICES
    return first + rest % width, rest // width


@triton.jit
def _clamp(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), high)


@triton.jit
def _q_start(seqs: Sequences, seq: tl.tensor, live: tl.tensor) -> tl.tensor:
    given = tl.load(seqs.cu_seqlens_q + seq, mask=live & (seqs.q_len <= 0), other=0)
    return _clamp(tl.where(seqs.q_len > 0, seq * seqs.q_len, given), seqs.max_tokens)


@triton.jit
def _queries(seqs: Sequences, tiling: Tiling, policy: Policy, seq: tl.tensor, live: tl.tensor) -> tuple:
    """A sequence's first token, its number of tokens, and its Q tiles in this pass."""
    start = _q_start(seqs, seq, live)
    length = tl.maximum(_q_start(seqs, seq + 1, live) - start, 0)
    rows = length * tiling.group
    taken = live & (rows > policy.min_rows) & (rows <= policy.max_rows)
    return start, length, tl.where(taken, tl.cdiv(rows, tiling.tile_rows), 0)


@triton.jit
def _unsplit_item(
    seqs: Sequences, mask: Mask, tiling: Tiling, policy: Policy, seq: tl.tensor, index: tl.tensor, live: tl.tensor
) -> tuple:
    """The work item for a whole Q tile, and its number of key tiles. A sequence's tiles count from its last rows."""
    q_start, q_len, q_tiles = _queries(seqs, tiling, policy, seq, live)
    row = (q_tiles - 1 - index) * tiling.tile_rows
    row_end = tl.minimum(row + tiling.tile_rows, q_len * tiling.group)
    kv_len = _clamp(tl.load(seqs.kv_lens + seq, mask=live, other=0), _MAX_KV_LEN)
    given = tl.load(seqs.bases + seq, mask=live & (seqs.row_stride < 0), other=0)
    base = tl.where(seqs.row_stride < 0, _clamp(given, seqs.extent), seq * seqs.row_stride)
    pages = tl.where(seqs.row_stride < 0, seqs.extent - base, seqs.extent).to(tl.int64)
    kv_end = tl.where(seqs.page_size > 0, tl.minimum(pages * seqs.page_size, kv_len), kv_len).to(tl.int32)
    q_position = kv_len - q_len
    has_prefix = (seqs.prefix > 0) & (q_position >= seqs.prefix)
    own_keys = KeyRange(start=tl.where(has_prefix, seqs.prefix, 0), end=kv_end)
    keys = seen_by_any(mask, q_position + row // tiling.group, q_position + (row_end - 1) // tiling.group, own_keys)
    empty = keys.end <= keys.start
    item = WorkItem(
        q_start=q_start,
        row=row,
        row_end=row_end,
        q_position=q_position,
        seq=seq,
        base=base,
        key_start=tl.where(empty, 0, keys.start),
        key_end=tl.where(empty, 0, keys.end),
        num_splits=1,
        slot=0,
        first_slot=0,
        has_prefix=has_prefix.to(tl.int32),
        kv_end=tl.where(empty, 0, kv_end),
    )
    key_tiles = tl.cdiv(item.key_end - item.key_start + item.key_start % tiling.key_align, tiling.tile_keys)
    return item, tl.where(live, key_tiles, 0)


@triton.jit
def _count_q_tiles(seqs: Sequences, tiling: Tiling, policy: Policy, first_tiles: tl.tensor) -> tl.tensor:
    """Write each sequence's first Q tile, and return the number of tiles."""
    count = tl.zeros([], tl.int64)
    for start in range(0, seqs.size, _BLOCK):
        seq = start + tl.arange(0, _BLOCK)
        _, _, q_tiles = _queries(seqs, tiling, policy, seq, seq < seqs.size)
        tl.store(first_tiles + seq, count + tl.cumsum(q_tiles.to(tl.int64), 0) - q_tiles, mask=seq < seqs.size)
        count += tl.sum(q_tiles.to(tl.int64), 0)
    tl.debug_barrier()
    return tl.minimum(count, policy.max_q_tiles).to(tl.int32)


@triton.jit
def _measure(
    seqs: Sequences,
    mask: Mask,
    tiling: Tiling,
    policy: Policy,
    first_tiles: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
) -> tuple:
    """Fill each Q tile's scratch. Returns the total cost, its memory-bound part, and the most key tiles of one tile."""
    total_cost, memory_bound_cost, longest = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, count, _BLOCK):
        tile = start + tl.arange(0, _BLOCK)
        live = tile < count
        seq, span = tl.zeros([_BLOCK], tl.int32), seqs.size
        while span > 1:  # Binary search for the last sequence whose first tile is not after this one.
            half = span // 2
            seq = tl.where(tl.load(first_tiles + seq + half) <= tile, seq + half, seq)
            span -= half
        index = (tile - tl.load(first_tiles + seq)).to(tl.int32)
        item, key_tiles = _unsplit_item(seqs, mask, tiling, policy, seq, index, live)
        memory_bound = (index == 0) & (item.row_end <= tiling.memory_bound_rows)
        cost = tl.where(live, key_tiles + tiling.item_overhead, 0).to(tl.int64)
        at = scratch + tile.to(tl.int64) * SCRATCH_WORDS
        tl.store(at + _SEQ, seq, mask=live)
        tl.store(at + _INDEX, index, mask=live)
        tl.store(at + _KEY_TILES, key_tiles, mask=live)
        tl.store(at + _BEGIN, total_cost + tl.cumsum(cost, 0) - key_tiles, mask=live)
        tl.store(at + _QUEUE, memory_bound.to(tl.int64), mask=live)
        total_cost += tl.sum(cost, 0)
        memory_bound_cost += tl.sum(tl.where(memory_bound, cost, 0), 0)
        longest = tl.maximum(longest, tl.max(key_tiles, 0))
    tl.debug_barrier()
    return total_cost, memory_bound_cost, longest


@triton.jit
def _splits_for_waves(
    tiling: Tiling, policy: Policy, key_tiles: tl.tensor, total_cost: tl.tensor, waves: tl.tensor
) -> tl.tensor:
    """A Q tile's number of splits, such that the splits of all tiles fill at most `waves` waves of CTAs."""
    fair = (key_tiles + tiling.item_overhead) * waves * tiling.num_ctas // (total_cost * tiling.head_slices)
    return tl.maximum(tl.minimum(tl.minimum(fair, key_tiles // tiling.min_split_tiles), policy.max_splits), 1)


@triton.jit
def _best_waves(
    tiling: Tiling, policy: Policy, scratch: tl.tensor, count: tl.tensor, total_cost: tl.tensor, longest: tl.tensor
) -> tl.tensor:
    """The `waves` with the earliest estimated end. Large work items run in waves, and small ones fill the gaps."""
    best, soonest = tl.zeros([], tl.int32), tl.full([], float("inf"), tl.float32)
    for waves in range(MAX_WAVES + 1):
        largest = longest // _splits_for_waves(tiling, policy, longest, total_cost, waves)
        all_cost, large_cost, large_items = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
        for start in range(0, count, _BLOCK):
            tile = start + tl.arange(0, _BLOCK)
            key_tiles = tl.load(scratch + tile.to(tl.int64) * SCRATCH_WORDS + _KEY_TILES, mask=tile < count, other=0)
            splits = _splits_for_waves(tiling, policy, key_tiles, total_cost, waves)
            # A split also stores its float32 result and has it read back, which triples its overhead.
            cost = tl.where(tile < count, key_tiles + splits * tiling.item_overhead * tl.where(splits > 1, 3, 1), 0)
            is_large = (tile < count) & (2 * key_tiles >= largest * splits)
            all_cost += tl.sum(cost, 0)
            large_cost += tl.sum(tl.where(is_large, cost, 0), 0)
            large_items += tl.sum(tl.where(is_large, splits, 0), 0)
        large_waves = tl.cdiv(large_items * tiling.head_slices, tiling.num_ctas).to(tl.float32)
        balanced = all_cost.to(tl.float32) * tiling.head_slices / tiling.num_ctas
        end = tl.maximum(large_waves * large_cost / tl.maximum(large_items, 1), balanced)
        end = tl.maximum(end, largest.to(tl.float32))
        better = end < 0.95 * soonest  # The estimate is rough, so more splits must gain 5%.
        best, soonest = tl.where(better, waves, best), tl.where(better, end, soonest)
    return best


@triton.jit
def _write_items(
    seqs: Sequences,
    mask: Mask,
    tiling: Tiling,
    policy: Policy,
    work: WorkList,
    at: tl.tensor,
    splits: tl.tensor,
    first_item: tl.tensor,
    first_slot: tl.tensor,
    share_cost: tl.tensor,
) -> None:
    """Write the work items of the Q tiles whose scratch is `at`. A tile with no splits is skipped."""
    taken = splits > 0
    seq, index = tl.load(at + _SEQ, taken, other=0).to(tl.int32), tl.load(at + _INDEX, taken, other=0).to(tl.int32)
    begin = tl.load(at + _BEGIN, taken, other=0)
    whole, key_tiles = _unsplit_item(seqs, mask, tiling, policy, seq, index, taken)
    origin, first_share = whole.key_start - whole.key_start % tiling.key_align, begin // share_cost
    by_share = (policy.num_shares > 0) & ((begin + key_tiles - 1) // share_cost - first_share < policy.max_splits)
    length = tl.cdiv(key_tiles, tl.maximum(splits, 1)).to(tl.int64)
    longer = key_tiles - (length - 1) * splits  # This many splits have `length` key tiles, and the rest one fewer.
    key_start = whole.key_start
    for i in range(tl.max(splits, 0)):
        live = i < splits
        share_end, even_end = (
            (first_share + i + 1) * share_cost - begin,
            (i + 1) * length - tl.maximum(i + 1 - longer, 0),
        )
        key_end = origin + tl.where(by_share, share_end, even_end) * tiling.tile_keys
        key_end = tl.where(i + 1 < splits, key_end, whole.key_end).to(tl.int32)
        item = WorkItem(
            q_start=whole.q_start,
            row=whole.row,
            row_end=whole.row_end,
            q_position=whole.q_position,
            seq=seq,
            base=whole.base,
            key_start=key_start,
            key_end=key_end,
            num_splits=splits,
            slot=first_slot + i,
            first_slot=first_slot,
            has_prefix=whole.has_prefix,
            kv_end=whole.kv_end,
        )
        for word in tl.static_range(ITEM_WORDS):
            tl.store(work.items + (first_item + i).to(tl.int64) * ITEM_WORDS + word, item[word], mask=live)
        if policy.num_shares > 0:
            share = work.shares + 2 * tl.minimum(first_share + i, policy.num_shares - 1)
            tl.atomic_max(share, first_item + i + 1, mask=live, sem="relaxed")
            tl.atomic_add(share + 1, 1, mask=live, sem="relaxed")
        key_start = key_end


@triton.jit
def schedule(seqs: Sequences, mask: Mask, tiling: Tiling, policy: Policy, work: WorkList, memory: tl.tensor) -> None:
    """`memory` holds `seqs.size + SCRATCH_WORDS * policy.max_q_tiles` int64 words."""
    for start in range(0, 2 * policy.num_shares, _BLOCK):
        word = start + tl.arange(0, _BLOCK)
        tl.store(work.shares + word, 0, mask=word < 2 * policy.num_shares)
    first_tiles, scratch = memory, memory + seqs.size
    count = _count_q_tiles(seqs, tiling, policy, first_tiles)
    total_cost, memory_bound_cost, longest = _measure(seqs, mask, tiling, policy, first_tiles, scratch, count)
    total_cost = tl.maximum(total_cost, 1)
    share_cost = tl.maximum(tl.cdiv(total_cost, tl.maximum(policy.num_shares, 1)), tiling.min_split_tiles)
    waves = tl.zeros([], tl.int32)
    if (tiling.num_ctas > 0) & (policy.max_splits > 1) & (longest >= 2 * tiling.min_split_tiles):
        waves = _best_waves(tiling, policy, scratch, count, total_cost, longest)

    # A bucket sort, with one sweep over the Q tiles for each bucket in use. Each queue has 32, by falling log2(cost).
    zero = tl.zeros([], tl.int32)
    bucket, items, compute_bound, slots, split_tiles, max_splits = zero, zero, zero, zero, zero, zero
    while bucket < 64:
        next_bucket = zero + 64
        for start in range(0, count, _BLOCK):
            tile = start + tl.arange(0, _BLOCK)
            at, live = scratch + tile.to(tl.int64) * SCRATCH_WORDS, tile < count
            key_tiles, begin = tl.load(at + _KEY_TILES, live, other=0), tl.load(at + _BEGIN, live, other=0)
            shares = (begin + tl.maximum(key_tiles, 1) - 1) // share_cost - begin // share_cost + 1
            by_waves = _splits_for_waves(tiling, policy, key_tiles, total_cost, waves)
            splits = tl.where(policy.num_shares > 0, tl.minimum(shares, policy.max_splits), by_waves).to(tl.int32)
            log2_cost = ((key_tiles.to(tl.float32) / splits + 1).to(tl.int32, bitcast=True) >> 23) - 127
            buckets = 32 * tl.load(at + _QUEUE, live, other=0).to(tl.int32) + 31 - log2_cost
            buckets = tl.where(live, tl.where(tiling.num_ctas > 0, buckets, 0), 64)
            next_bucket = tl.minimum(next_bucket, tl.min(tl.where(buckets > bucket, buckets, 64), 0))
            splits = tl.where(buckets == bucket, splits, 0)
            if tl.max(splits, 0) > 0:
                is_split = (splits > 1).to(tl.int32)
                first_item = items + tl.cumsum(splits, 0) - splits
                first_slot = slots + tl.cumsum(splits * is_split, 0) - splits
                _write_items(seqs, mask, tiling, policy, work, at, splits, first_item, first_slot, share_cost)
                tl.store(work.split_tiles + split_tiles + tl.cumsum(is_split, 0) - 1, first_item, mask=splits > 1)
                items += tl.sum(splits, 0)
                slots += tl.sum(splits * is_split, 0)
                split_tiles += tl.sum(is_split, 0)
                max_splits = tl.maximum(max_splits, tl.max(splits, 0))
        compute_bound = tl.where(bucket < 32, items, compute_bound)
        bucket = next_bucket

    compute_bound_ctas = ((total_cost - memory_bound_cost) * tiling.num_ctas + total_cost // 2) // total_cost
    tl.store(work.header + COMPUTE_BOUND, compute_bound)
    tl.store(work.header + MEMORY_BOUND, items - compute_bound)
    tl.store(work.header + TOKENS, _q_start(seqs, zero + seqs.size, zero + seqs.size > 0))
    tl.store(work.header + SPLIT_TILES, split_tiles)
    tl.store(work.header + MAX_SPLITS, max_splits)
    tl.store(work.header + COMPUTE_BOUND_CTAS, compute_bound_ctas.to(tl.int32))
    tl.store(work.header + QUEUE_COUNTERS + tl.arange(0, 2), 0)
    # Under PDL the attention kernel reads the list before its `gdc_wait`, so the writes are released here.
    tl.debug_barrier()
    tl.atomic_xchg(work.header + FINISHED_CTAS, 0, sem="release")
