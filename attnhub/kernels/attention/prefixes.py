"""Finds the sequences whose page lists begin alike, and seats their queries in shared tiles.

`find_prefixes` has one CTA per sequence. It estimates how far the sequence runs with each of the others, by a binary
search that takes page lists to differ for good once they differ, as in an engine's prefix cache. That gives its path
through the tree of prefixes. It cuts the path into a few segments, each ending where most reading is saved, and names
each segment's *leader*, the first sequence that has it. Then it compares the segment with the leader's, page by page.
So the estimate decides only the speed: a sequence never reads a page that its own list does not hold in that place.

`seat_sequences`, in the scheduler's one CTA, packs the sequences that chose the same segment into shared tiles.
Segments are whole key tiles, and end before a sequence's first query, so that no mask applies in them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.attention import q_tiles
from attnhub.kernels.attention.q_tiles import BLOCK, Scratch, Sequences, Tiling, load_word, tile_address
from attnhub.kernels.attention.work_list import PREFIX_LEVELS, WorkList, prefix_address

_NEIGHBOURS = tl.constexpr(512)  # A sequence is compared only with those in the same run of this many.
_PAGES = tl.constexpr(2048)  # Compared at once.
# Starting a shared tile, or storing and merging one sequence's partial result, takes as long as reading this many keys.
_OVERHEAD_KEYS = tl.constexpr(256)
# A segment is one word: its leader among the neighbours, its first key tile, and its end. 0 is no segment.
_FIELD_BITS = tl.constexpr(27)
_FIELD = tl.constexpr(2**27 - 1)
_FAR = tl.constexpr(2**31 - 1)


class PrefixPolicy(NamedTuple):
    tile_rows: Any  # Of a shared tile. 0 turns sharing off.
    max_rows: Any  # A sequence with more rows shares nothing.
    slots: Any  # For the rows of shared tiles, and for the own tiles of the sequences in them, before any split.
    min_saved_keys: Any  # Unless the whole step saves reading this many, nothing is shared.


@triton.jit
def _page_of(seqs: Sequences, base: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(seqs.page_map + base + key // seqs.page_size, mask=live, other=0)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The one of `values` that is `chosen`. None is negative."""
    return tl.max(tl.where(chosen, values, 0), 0)


@triton.jit
def _common_tiles(seqs: Sequences, tiling: Tiling, base: tl.tensor, bases: tl.tensor, most: tl.tensor) -> tl.tensor:
    """For each of `bases`, an estimate of the key tiles that it has in common with `base`, up to `most`."""
    low, high = most * 0, most
    while tl.max(high - low, 0) > 0:
        middle, live = (low + high + 1) // 2, low < high
        key = middle * tiling.tile_keys - 1
        same = _page_of(seqs, base, key, live) == _page_of(seqs, bases, key, live)
        low, high = tl.where(live & same, middle, low), tl.where(live & ~same, middle - 1, high)
    return low


@triton.jit
def _best_end(tiling: Tiling, policy: PrefixPolicy, common: tl.tensor, rows: tl.tensor, start: tl.tensor) -> tl.tensor:
    """The fork after key tile `start` up to which sharing saves most, or `start` if it pays at none."""
    best, most_saved = start, tl.zeros([], tl.int64)
    end = tl.min(tl.where(common > start, common, _FAR), 0)
    while end < _FAR:
        members = tl.sum((common >= end).to(tl.int32), 0)
        tiles = tl.cdiv(tl.sum(tl.where(common >= end, rows, 0), 0), policy.tile_rows)
        saved = ((end - start) * tiling.tile_keys).to(tl.int64) * (members - tiles) - _OVERHEAD_KEYS * (members + tiles)
        best, most_saved = tl.where(saved > most_saved, end, best), tl.maximum(saved, most_saved)
        end = tl.min(tl.where(common > end, common, _FAR), 0)
    return best


@triton.jit
def _confirmed_end(
    seqs: Sequences, tiling: Tiling, base: tl.tensor, leader_base: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """`end`, or else the first key tile from `start` on in which the two sequences' pages differ."""
    page_end = tl.cdiv(end * tiling.tile_keys, seqs.page_size)
    differs = tl.zeros([_PAGES], tl.int32) + page_end
    for first in range(start * tiling.tile_keys // seqs.page_size, page_end, _PAGES):
        entry = first + tl.arange(0, _PAGES)
        own = tl.load(seqs.page_map + base + entry, mask=entry < page_end, other=0)
        theirs = tl.load(seqs.page_map + leader_base + entry, mask=entry < page_end, other=0)
        differs = tl.minimum(differs, tl.where(own == theirs, page_end, entry))
    return tl.maximum(tl.minimum(tl.min(differs, 0) * seqs.page_size // tiling.tile_keys, end), start)


@triton.jit
def find_prefixes(seqs: Sequences, tiling: Tiling, policy: PrefixPolicy, scratch: Scratch) -> None:
    """Write one sequence's segments."""
    seq, neighbour = tl.program_id(0), tl.arange(0, _NEIGHBOURS)
    others = seq - seq % _NEIGHBOURS + neighbour
    other, own = q_tiles.read_sequence(seqs, others, others < seqs.size), others == seq
    rows = other.q_len * tiling.group
    cached = tl.maximum(tl.minimum(other.kv_len - other.q_len, other.kv_end), 0)
    listed = other.q_start + other.q_len <= seqs.mask_rows
    most = tl.where((rows > 0) & (rows <= policy.max_rows) & listed, cached // tiling.tile_keys, 0)
    most, base = tl.minimum(most, _pick(most, own)), _pick(other.base, own)
    first_pages = tl.load(seqs.page_map + other.base, mask=most > 0, other=0)
    most = tl.where(first_pages == tl.sum(tl.where(own, first_pages, 0), 0), most, 0)

    level = tl.arange(0, 4)
    tl.static_assert(PREFIX_LEVELS <= 4)
    segments = tl.zeros([4], tl.int64)
    if tl.sum((most > 0).to(tl.int32), 0) > 1:
        common, start = _common_tiles(seqs, tiling, base, other.base, most), tl.zeros([], tl.int32)
        for each in range(PREFIX_LEVELS):
            end = _best_end(tiling, policy, common, rows, start)
            if end > start:
                leader = tl.min(tl.where(common >= end, neighbour, _NEIGHBOURS), 0)
                end = _confirmed_end(seqs, tiling, base, _pick(other.base, neighbour == leader), start, end)
                segment = (leader.to(tl.int64) << _FIELD_BITS | start) << _FIELD_BITS | end
                segments = tl.where((level == each) & (end > start), segment, segments)
                start = end
    tl.store(scratch.segments + seq * PREFIX_LEVELS + level, segments, mask=level < PREFIX_LEVELS)


@triton.jit
def seat_sequences(
    seqs: Sequences, tiling: Tiling, policy: PrefixPolicy, work: WorkList, scratch: Scratch
) -> tl.tensor:
    """List the shared tiles, and return their number. A sequence with no seat reads the rest of its keys alone."""
    zero = tl.zeros([], tl.int32)
    tiles, tokens, slots, saved = zero, zero, zero, zero.to(tl.int64)
    for first in range(0, seqs.size, _NEIGHBOURS):
        seq = first + tl.arange(0, _NEIGHBOURS)
        q_start, q_len = q_tiles.read_queries(seqs, seq, seq < seqs.size)
        covered = tl.zeros([_NEIGHBOURS], tl.int32)
        for level in range(PREFIX_LEVELS):
            waiting = tl.load(scratch.segments + seq * PREFIX_LEVELS + level, mask=seq < seqs.size, other=0)
            waiting = tl.where((waiting >> _FIELD_BITS & _FIELD) == covered, waiting, 0)
            seats = tl.full([_NEIGHBOURS], -1, tl.int64)
            segment, previous = tl.max(waiting, 0), zero.to(tl.int64)
            while segment > 0:  # Each turn fills one tile. The tiles of one segment are about equally full.
                alike = waiting == segment
                count, longest = tl.sum(alike.to(tl.int32), 0), _pick(q_len, alike)
                members = tl.cdiv(count, tl.cdiv(count, policy.tile_rows // (longest * tiling.group)))
                seated = alike & (tl.cumsum(alike.to(tl.int32), 0) <= members)
                lengths = tl.where(seated, q_len, 0)
                offsets, total = tl.cumsum(lengths, 0) - lengths, tl.sum(lengths, 0)
                needed = total * tiling.group * tl.where(level == 0, 2, 1)
                if (members > 1) & (slots + needed <= policy.slots):
                    start, end = (segment >> _FIELD_BITS & _FIELD).to(tl.int32), (segment & _FIELD).to(tl.int32)
                    siblings = (count > members) | (segment == previous)
                    at = tile_address(scratch, tiles)
                    tl.store(at + q_tiles.SEQ, first + (segment >> 2 * _FIELD_BITS))
                    tl.store(at + q_tiles.INDEX, tokens)
                    tl.store(at + q_tiles.ROWS, total * tiling.group)
                    tl.store(at + q_tiles.KEY_START, start * tiling.tile_keys)
                    tl.store(at + q_tiles.KEY_END, end * tiling.tile_keys)
                    tl.store(at + q_tiles.KEY_TILES, end - start)
                    tl.store(at + q_tiles.KIND, tl.where(siblings, q_tiles.SIBLING, q_tiles.SHARED))
                    for i in range(longest):
                        tl.store(work.tokens + tokens + offsets + i, q_start + i, mask=i < lengths)
                    seats = tl.where(seated, tiles.to(tl.int64) * policy.tile_rows + offsets * tiling.group, seats)
                    covered = tl.where(seated, end, covered)
                    saved += ((end - start) * tiling.tile_keys).to(tl.int64) * (members - 1)
                    tiles, tokens, slots = tiles + 1, tokens + total, slots + needed
                waiting = tl.where(seated, 0, waiting)
                segment, previous = tl.max(waiting, 0), segment
            tl.store(scratch.seats + seq * PREFIX_LEVELS + level, seats, mask=seq < seqs.size)
        tl.store(scratch.first_keys + seq, covered * tiling.tile_keys, mask=seq < seqs.size)
    return tl.where(saved >= policy.min_saved_keys, tiles, 0)


@triton.jit
def locate_partials(seqs: Sequences, policy: PrefixPolicy, work: WorkList, scratch: Scratch) -> tl.tensor:
    """Once the shared tiles have slots, write where each sequence's partial results are. Returns the most of one."""
    most = tl.zeros([], tl.int32)
    for first in range(0, seqs.size, BLOCK):
        seq = first + tl.arange(0, BLOCK)
        live, partials = seq < seqs.size, tl.zeros([BLOCK], tl.int32)
        for level in tl.static_range(PREFIX_LEVELS):
            seat = tl.load(scratch.seats + seq * PREFIX_LEVELS + level, mask=live, other=-1)
            tile, to = tile_address(scratch, seat // policy.tile_rows), prefix_address(work, seq, level)
            first_slot = load_word(tile + q_tiles.FIRST_SLOT, seat >= 0) + (seat % policy.tile_rows).to(tl.int32)
            splits = load_word(tile + q_tiles.SPLITS, seat >= 0)
            tl.store(to, first_slot, mask=live)
            tl.store(to + 1, load_word(tile + q_tiles.ROWS, seat >= 0), mask=live)
            tl.store(to + 2, splits, mask=live)
            partials += splits
        most = tl.maximum(most, tl.max(partials, 0))
    return most
