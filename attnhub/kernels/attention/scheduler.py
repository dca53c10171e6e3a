"""Builds a step's work list on the device, from lengths that the host need not know. One CTA does it, once per step.

There are two ways to share the work out:

- Even shares, for decode. All Q tiles' keys are laid end to end and divided into equal shares, one per CTA, so every
  CTA reads the same number of bytes however skewed the batch is. Tiles that fill the GPU evenly as they are stay
  whole. Long shared tiles over the same keys get whole shares, so that their CTAs read in step and meet in L2.
- Longest first, for prefill. Work items are sorted by log2 of their cost, which keeps a sequence's tiles together, so
  that CTAs running side by side find their keys in L2. Tiles are split only if that is estimated to end sooner.
  Memory-bound tiles, which have few rows, can go in a second queue after the compute-bound ones.
  With `batch_invariant`, a split tile keeps as many of its first segments together as one CTA has time for, and each
  later one is a work item of its own. Folding them in order gives the same bits wherever that ends.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.core.mask import Mask
from attnhub.kernels.attention import items, prefixes, q_tiles, work_list
from attnhub.kernels.attention.prefixes import PrefixPolicy
from attnhub.kernels.attention.q_tiles import BLOCK, Policy, Scratch, Sequences, Tiling, load_word, tile_address
from attnhub.kernels.attention.segments import segment_of
from attnhub.kernels.attention.work_list import MERGE_ROWS, WorkList

MAX_WAVES = tl.constexpr(4)  # Without segments, longest first makes at most this many splits per CTA.
_BUCKETS = tl.constexpr(64)


class Tiles(NamedTuple):
    """A block of listed Q tiles."""

    number: Any
    at: Any
    live: Any
    kind: Any
    rows: Any
    key_tiles: Any
    segments: Any
    cost: Any  # In key tiles, as int64.
    memory_bound: Any


class Shares(NamedTuple):
    """How Q tiles are laid on even shares. Costs are in key tiles."""

    cost: Any  # Of one share.
    least_tile_cost: Any  # Tiles are padded to this, so that none crosses a share's end.
    sibling_cost: Any  # Of one of the whole shares that a shared tile with siblings gets.
    sibling_rounding: Any  # Added to such a tile's cost before it is divided.
    sibling_shares: Any  # The first this many shares are of that kind.


@triton.jit
def _read_tiles(tiling: Tiling, scratch: Scratch, start: tl.tensor, count: tl.tensor) -> Tiles:
    tile = start + tl.arange(0, BLOCK)
    at, live = tile_address(scratch, tile), tile < count
    kind, rows = load_word(at + q_tiles.KIND, live), load_word(at + q_tiles.ROWS, live)
    key_tiles = tl.load(at + q_tiles.KEY_TILES, mask=live, other=0)
    return Tiles(
        number=tile,
        at=at,
        live=live,
        kind=kind,
        rows=rows,
        key_tiles=key_tiles,
        segments=load_word(at + q_tiles.SEGMENTS, live),
        cost=tl.where(live, key_tiles + tiling.item_overhead, 0),
        memory_bound=(kind != q_tiles.PART) & (rows <= tiling.memory_bound_rows),
    )


@triton.jit
def _measure(tiling: Tiling, scratch: Scratch, count: tl.tensor) -> tuple:
    """The total cost, its memory-bound part, and the most key tiles of one Q tile."""
    total_cost, memory_bound_cost, longest = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, count, BLOCK):
        tiles = _read_tiles(tiling, scratch, start, count)
        total_cost += tl.sum(tiles.cost, 0)
        memory_bound_cost += tl.sum(tl.where(tiles.memory_bound, tiles.cost, 0), 0)
        longest = tl.maximum(longest, tl.max(tiles.key_tiles, 0))
    return tl.maximum(total_cost, 1), memory_bound_cost, longest


@triton.jit
def _whole_shares(tiles: Tiles, cost: tl.tensor, rounding: tl.tensor) -> tl.tensor:
    """The shares that each tile has to itself: two or more, or else none."""
    shares = tl.minimum((tiles.cost + rounding) // cost, tiles.key_tiles)
    return tl.where((tiles.kind == q_tiles.SIBLING) & (shares > 1), shares, 0)


@triton.jit
def _count_whole_shares(
    tiling: Tiling, scratch: Scratch, shared_tiles: tl.tensor, cost: tl.tensor, rounding: tl.tensor
) -> tuple:
    """How many shares go whole to shared tiles, and those tiles' cost."""
    shares, covered = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, shared_tiles, BLOCK):
        tiles = _read_tiles(tiling, scratch, start, shared_tiles)
        whole = _whole_shares(tiles, cost, rounding)
        shares += tl.sum(whole, 0)
        covered += tl.sum(tl.where(whole > 0, tiles.cost, 0), 0)
    return shares, covered


@triton.jit
def _size_shares(
    tiling: Tiling,
    policy: Policy,
    scratch: Scratch,
    count: tl.tensor,
    shared_tiles: tl.tensor,
    total_cost: tl.tensor,
    memory_bound_cost: tl.tensor,
    longest: tl.tensor,
) -> Shares:
    num_shares = tl.maximum(policy.num_shares, 1)
    fair = tl.maximum(tl.cdiv(total_cost, num_shares), tiling.min_split_tiles)
    cost, rounding, whole = fair, fair // 2, tl.zeros([], tl.int64)
    if (policy.num_shares > 0) & (shared_tiles > 0):
        whole, covered = _count_whole_shares(tiling, scratch, shared_tiles, fair, rounding)
        if 4 * (num_shares - whole) * fair < 3 * (total_cost - covered):  # Rounding up leaves the others too few.
            rounding *= 0
            whole, covered = _count_whole_shares(tiling, scratch, shared_tiles, fair, rounding)
        cost = tl.maximum(tl.cdiv(total_cost - covered, tl.maximum(num_shares - whole, 1)), tiling.min_split_tiles)
    # Alike tiles get whole shares, or share one, if that leaves the CTAs nearly full. It makes the fewest work items.
    per_share, per_tile = tl.cdiv(count, num_shares), tl.maximum(num_shares // tl.maximum(count, 1), 1)
    part_cost = tl.maximum(tl.cdiv(longest + tiling.item_overhead, per_tile), tiling.min_split_tiles)
    even = 16 * total_cost >= 15 * num_shares * per_share * part_cost
    if (memory_bound_cost == total_cost) & (per_tile == 1):  # Three quarters of the CTAs keep the memory busy.
        even |= (8 * total_cost >= 7 * count * part_cost) & (4 * count >= 3 * per_share * num_shares)
    even &= (shared_tiles == 0) & (count > 0)
    return Shares(
        cost=tl.where(even, per_share * part_cost, cost),
        least_tile_cost=tl.where(even, per_tile * part_cost, 0),
        sibling_cost=fair,
        sibling_rounding=rounding,
        sibling_shares=whole,
    )


@triton.jit
def _splits_for_waves(
    tiling: Tiling, policy: Policy, key_tiles: tl.tensor, segments: tl.tensor, total_cost: tl.tensor, waves: tl.tensor
) -> tl.tensor:
    """A Q tile's number of splits, such that the splits of all tiles fill at most `waves` waves of CTAs.

    With segments, only the first split has such a length, rounded down, so there may be many more.
    """
    fair = (key_tiles + tiling.item_overhead) * waves * tiling.num_ctas // (total_cost * tiling.head_slices)
    splits = tl.minimum(fair, key_tiles // tiling.min_split_tiles)
    if tiling.segment_keys > 0:
        tiles = total_cost * tiling.head_slices // tl.maximum(waves * tiling.num_ctas, 1)
        kept = tl.maximum(segment_of(tiles * tiling.tile_keys, tiling.segment_keys), 1)
        splits = tl.where(waves > 0, segments - kept + 1, 1)
    return tl.maximum(tl.minimum(splits, policy.max_splits), 1).to(tl.int32)


@triton.jit
def _first_split(tiling: Tiling, key_tiles: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """About how many key tiles it has. With segments the others are short, and otherwise they are as long."""
    segment = tiling.segment_keys // tiling.tile_keys
    even = key_tiles.to(tl.int32) // splits
    return tl.where(segment > 0, tl.maximum(key_tiles.to(tl.int32) - (splits - 1) * segment, even), even)


@triton.jit
def _best_waves(
    tiling: Tiling, policy: Policy, scratch: Scratch, count: tl.tensor, total_cost: tl.tensor, longest: tl.tensor
) -> tl.tensor:
    """The `waves` with the earliest estimated end. Large work items run in waves, and small ones fill the gaps."""
    best, soonest = tl.zeros([], tl.int32), tl.full([], float("inf"), tl.float32)
    most_segments = segment_of(longest * tiling.tile_keys - 1, tl.maximum(tiling.segment_keys, 1)).to(tl.int32) + 1
    for waves in range(MAX_WAVES + 1):
        most_splits = _splits_for_waves(tiling, policy, longest, most_segments, total_cost, waves)
        largest = _first_split(tiling, longest, most_splits)
        all_cost, large_cost, large_items = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
        all_splits, slots = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
        for start in range(0, count, BLOCK):
            tiles = _read_tiles(tiling, scratch, start, count)
            splits = _splits_for_waves(tiling, policy, tiles.key_tiles, tiles.segments, total_cost, waves)
            first = _first_split(tiling, tiles.key_tiles, splits)
            # A split also stores its float32 result and has it read back, which triples its overhead.
            overhead, splits = tiling.item_overhead * tl.where(splits > 1, 3, 1), splits.to(tl.int64)
            large = tl.where(tiles.live & (2 * first >= largest), tl.where(tiling.segment_keys > 0, 1, splits), 0)
            large_tiles = tl.where(tiling.segment_keys > 0, first, tiles.key_tiles)
            all_cost += tl.sum(tl.where(tiles.live, tiles.key_tiles + splits * overhead, 0), 0)
            large_cost += tl.sum(tl.where(large > 0, large_tiles + large * overhead, 0), 0)
            large_items += tl.sum(large, 0)
            if tiling.segment_keys > 0:
                all_splits += tl.sum(tl.where(splits > 1, splits, 0), 0)
                slots += tl.sum(tl.where(splits > 1, splits * tiles.rows, 0), 0)
        large_waves = tl.cdiv(large_items * tiling.head_slices, tiling.num_ctas).to(tl.float32)
        balanced = all_cost.to(tl.float32) * tiling.head_slices / tiling.num_ctas
        end = tl.maximum(large_waves * large_cost / tl.maximum(large_items, 1), balanced)
        end = tl.maximum(end, largest.to(tl.float32))
        better = end < 0.95 * soonest  # The estimate is rough, so more splits must gain 5%.
        better &= (all_splits <= policy.max_segments) & (slots <= policy.max_slots)
        best, soonest = tl.where(better, waves, best), tl.where(better, end, soonest)
    return best


@triton.jit
def _bucket(tiles: Tiles, key_tiles: tl.tensor) -> tl.tensor:
    """For work items with so many key tiles. Each queue has 32, by falling log2(cost)."""
    log2_cost = ((key_tiles + 1).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return tl.where(tiles.live, 32 * tiles.memory_bound.to(tl.int32) + 31 - log2_cost, _BUCKETS)


@triton.jit
def _list_merges(work: WorkList, listed: tl.tensor, first_item: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """List so many `rows` of each Q tile after the `listed` entries, and return their new number."""
    entries = tl.cdiv(rows, MERGE_ROWS)
    at = work.merges + 2 * (listed + tl.cumsum(entries, 0) - entries)
    for i in range(tl.max(entries, 0)):
        tl.store(at + 2 * i, first_item, mask=i < entries)
        tl.store(at + 2 * i + 1, i * MERGE_ROWS, mask=i < entries)
    return listed + tl.sum(entries, 0)


@triton.jit
def _lay_on_shares(
    tiles: Tiles, taken: tl.tensor, whole: tl.tensor, laid: tl.tensor, tiling: Tiling, policy: Policy, shares: Shares
) -> tuple:
    """Lay the `taken` tiles after those `laid` so far. Returns their splits, and the new sum."""
    span = tl.where(taken, tl.where(whole > 0, whole * shares.cost, tl.maximum(tiles.cost, shares.least_tile_cost)), 0)
    begin = laid + tl.cumsum(span, 0) - span + tl.where(whole > 0, 0, tiling.item_overhead)
    begin -= (tiles.key_tiles == 0).to(tl.int64)  # A tile with no key stays in the share that bears its overhead.
    crossed = (begin + tl.maximum(tiles.key_tiles, 1) - 1) // shares.cost - begin // shares.cost + 1
    splits = tl.where(whole > 0, whole, tl.minimum(crossed, policy.max_splits)).to(tl.int32)
    by_share, first_share = (whole == 0) & (crossed <= policy.max_splits), begin // shares.cost
    tl.store(tiles.at + q_tiles.FIRST_SHARE, first_share, mask=taken)
    tl.store(tiles.at + q_tiles.SHARE_OFFSET, tl.where(by_share, begin - first_share * shares.cost, -1), mask=taken)
    return splits, laid + tl.sum(span, 0)


@triton.jit
def _compute_bound_ctas(tiling: Tiling, count: tl.tensor, cost: tl.tensor, total_cost: tl.tensor) -> tl.tensor:
    """The first queue's share of the CTAs, or a few more if that spares its `count` items a last, nearly empty wave."""
    fair = ((cost * tiling.num_ctas + total_cost // 2) // total_cost).to(tl.int32)
    tasks = count * tiling.head_slices
    enough = tl.cdiv(tasks, tl.maximum(tasks // tl.maximum(fair, 1), 1))
    return tl.where((enough > fair) & (4 * (enough - fair) <= tl.minimum(fair, tiling.num_ctas - fair)), enough, fair)


@triton.jit
def schedule(
    seqs: Sequences, mask: Mask, tiling: Tiling, policy: Policy, sharing: PrefixPolicy, work: WorkList, scratch: Scratch
) -> None:
    """With `sharing.tile_rows`, `prefixes.find_prefixes` has run."""
    for start in range(0, 2 * policy.num_shares, BLOCK):
        word = start + tl.arange(0, BLOCK)
        tl.store(work.shares + word, 0, mask=word < 2 * policy.num_shares)
    zero = tl.zeros([], tl.int32)
    shared_tiles = zero
    if sharing.tile_rows > 0:
        shared_tiles = prefixes.seat_sequences(seqs, tiling, sharing, work, scratch)
    count = q_tiles.list_own_tiles(seqs, mask, tiling, policy, scratch, shared_tiles)
    total_cost, memory_bound_cost, longest = _measure(tiling, scratch, count)
    shares = _size_shares(tiling, policy, scratch, count, shared_tiles, total_cost, memory_bound_cost, longest)
    waves = zero
    if (tiling.num_ctas > 0) & (policy.max_splits > 1) & (longest >= 2 * tiling.min_split_tiles):
        waves = _best_waves(tiling, policy, scratch, count, total_cost, longest)

    # A bucket sort, with one sweep over the Q tiles for each bucket in use. Even shares have two: -1 for the tiles
    # that get whole shares, and 0.
    bucket, laid = -(shares.sibling_shares > 0).to(tl.int32), zero.to(tl.int64)
    placed, shared_items, compute_bound, slots, merges, max_partials = zero, zero, zero, zero, zero, zero
    while bucket < _BUCKETS:
        next_bucket = zero + _BUCKETS
        for start in range(0, count, BLOCK):
            tiles = _read_tiles(tiling, scratch, start, count)
            whole = _whole_shares(tiles, shares.sibling_cost, shares.sibling_rounding)
            splits, buckets = tl.full([BLOCK], 1, tl.int32), tl.where(tiles.live, -(whole > 0).to(tl.int32), _BUCKETS)
            if tiling.num_ctas > 0:
                splits = _splits_for_waves(tiling, policy, tiles.key_tiles, tiles.segments, total_cost, waves)
                buckets = _bucket(tiles, _first_split(tiling, tiles.key_tiles, splits))
            later = tl.where(buckets > bucket, buckets, _BUCKETS)
            if tiling.segment_keys > 0:  # A tile's single segments are sorted apart from its first split.
                singles = tl.where(splits > 1, _bucket(tiles, tiling.segment_keys // tiling.tile_keys), _BUCKETS)
                later = tl.minimum(later, tl.where(singles > bucket, singles, _BUCKETS))
                claimed = tl.where(singles == bucket, splits - 1, 0)
                items.claim(work, placed + tl.cumsum(claimed, 0) - claimed, tiles.number, 1, claimed)
                placed += tl.sum(claimed, 0)
            next_bucket, taken = tl.minimum(next_bucket, tl.min(later, 0)), buckets == bucket
            if tl.max(taken.to(tl.int32), 0) > 0:
                if policy.num_shares > 0:
                    splits, laid = _lay_on_shares(tiles, taken, whole, laid, tiling, policy, shares)
                else:
                    tl.store(tiles.at + q_tiles.SHARE_OFFSET, -1, mask=taken)
                claimed = tl.where(taken, tl.where(tiling.segment_keys > 0, 1, splits), 0)
                first_item = placed + tl.cumsum(claimed, 0) - claimed
                items.claim(work, first_item, tiles.number, 0, claimed)
                shared = taken & (tiles.kind >= q_tiles.SHARED)
                merged = taken & ~shared & ((splits > 1) | (load_word(tiles.at + q_tiles.HAS_PREFIX, taken) != 0))
                needed = tl.where(shared | merged, splits * tiles.rows, 0)
                first_slot = tl.where(shared | merged, slots + tl.cumsum(needed, 0) - needed, -1)
                tl.store(tiles.at + q_tiles.FIRST_SLOT, first_slot, mask=taken)
                tl.store(tiles.at + q_tiles.SPLITS, splits, mask=taken)
                merges = _list_merges(work, merges, first_item, tl.where(merged, tiles.rows, 0))
                placed += tl.sum(claimed, 0)
                shared_items += tl.sum(tl.where(shared, splits, 0), 0)
                slots += tl.sum(needed, 0)
                max_partials = tl.maximum(max_partials, tl.max(tl.where(merged, splits, 0), 0))
        compute_bound = tl.where(bucket < 32, placed, compute_bound)
        bucket = next_bucket
    tl.debug_barrier()
    items.write_claimed(seqs, tiling, policy, work, scratch, placed, shares.cost)
    if shared_tiles > 0:
        max_partials += prefixes.locate_partials(seqs, sharing, work, scratch)

    header = work.header
    compute_bound_ctas = _compute_bound_ctas(tiling, compute_bound, total_cost - memory_bound_cost, total_cost)
    tl.store(header + work_list.COMPUTE_BOUND, compute_bound)
    tl.store(header + work_list.MEMORY_BOUND, placed - compute_bound)
    tl.store(header + work_list.TOKENS, q_tiles.first_token(seqs, zero + seqs.size, zero + seqs.size > 0))
    tl.store(header + work_list.SHARED_ITEMS, shared_items)
    tl.store(header + work_list.LONGEST, longest.to(tl.int32))
    tl.store(header + work_list.MERGES, merges)
    tl.store(header + work_list.MAX_PARTIALS, max_partials)
    tl.store(header + work_list.COMPUTE_BOUND_CTAS, compute_bound_ctas)
    tl.store(header + work_list.QUEUE_COUNTERS + tl.arange(0, 2), 0)
    tl.store(header + work_list.MASK_ROWS, seqs.mask_rows)
    work_list.write_address(work, work_list.PAGE_MAP, seqs.page_map)
    work_list.write_address(work, work_list.KEY_RANGES, seqs.key_ranges)
    work_list.write_address(work, work_list.TREE_MASK, seqs.tree_mask)
    # Under PDL the attention kernel reads the list before its `gdc_wait`, so the writes are released here.
    tl.debug_barrier()
    tl.atomic_xchg(header + work_list.FINISHED_CTAS, 0, sem="release")
