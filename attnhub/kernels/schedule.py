"""Builds a step's work list on the device, from lengths that the host need not know.

A sequence's queries are packed as rows `token * group + head`, so the query heads of one KV head share a tile. A *unit*
is one tile of rows with the keys that it sees. A long unit is cut into *pieces*, whose results `combine` merges.
One record describes a piece, and serves every KV head. There are two ways to share the work out:

- Even shares, for decode. All units' keys are laid end to end and cut into one equal share a worker, so every program
  reads the same number of bytes however skewed the batch is.
- Longest first, for prefill. Records are sorted by the octave of their cost, keeping a sequence's tiles together so
  that programs running side by side find their keys in L2. Units are cut only if that is estimated to end sooner.
  Sequences of few rows, which memory bounds, come in a second queue after those that the tensor cores bound.

One program does all this, once a step. It clamps every length and offset, so no value can lead outside a buffer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.spec import MAX_KV_LEN

BLOCK = tl.constexpr(256)
MOST_WAVES = tl.constexpr(4)  # Longest-first cuts make at most this many pieces a program.
RECORD = tl.constexpr(13)  # int32 words, as `Piece` lists them
SCRATCH = tl.constexpr(5)  # int64 words a unit
_MAX_KV_LEN = tl.constexpr(MAX_KV_LEN)

# The words of the header.
HEAVY, LIGHT, TOKENS, SPLITS, MOST_PIECES, HEAVY_PROGRAMS, NEXT_HEAVY, NEXT_LIGHT, FINISHED = map(
    tl.constexpr, range(9)
)
ARRIVALS = tl.constexpr(16)  # From here on, a counter for each slot and head, which is 0 between launches.


class Sequences(NamedTuple):
    """The batch. `queries`, if positive, replaces `cu_seqlens_q`. A negative `row_stride` means `bases` is read."""

    cu_seqlens_q: Any
    kv_lens: Any
    bases: Any  # Where a sequence begins: in the page map, or among the cache's rows.
    size: Any
    queries: Any
    max_tokens: Any
    row_stride: Any
    extent: Any  # As in `PageMap`.
    page_size: Any  # 0 without pages.
    prefix: Any  # Keys that another pass has covered, for each sequence whose queries all see them.


class Policy(NamedTuple):
    """How to tile, and which sequences to take: those with more than `min_rows` rows and at most `max_rows`."""

    group: Any
    left: Any
    right: Any
    tile_rows: Any
    tile_keys: Any
    align: Any  # Key tiles start at multiples of this.
    min_rows: Any
    max_rows: Any
    light_rows: Any
    heads: Any
    workers: Any  # Positive for even shares.
    programs: Any  # Positive for longest first. With neither, units stay whole and in order.
    max_pieces: Any
    min_tiles: Any  # A cut leaves about this many key tiles or more.
    overhead: Any  # What starting and ending a piece costs, in key tiles.
    max_units: Any


class WorkList(NamedTuple):
    header: Any
    records: Any
    spans: Any  # For each worker, the end and the number of its records.
    splits: Any  # The first record of each unit that was cut.


class Piece(NamedTuple):
    q_start: Any  # The sequence's first token in q.
    row: Any
    row_end: Any
    shift: Any  # kv_len - q_len
    seq: Any
    base: Any
    lo: Any  # Keys lo to hi - 1.
    hi: Any
    pieces: Any
    slot: Any  # For its partial result, if pieces > 1.
    first_slot: Any  # A unit's slots are consecutive.
    seeded: Any  # Whether the result over the shared prefix is to be merged in.
    end: Any  # Of the sequence's keys.


@triton.jit
def read_piece(work: WorkList, index: tl.tensor) -> Piece:
    at = work.records + index.to(tl.int64) * RECORD
    return Piece(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
        tl.load(at + 7),
        tl.load(at + 8),
        tl.load(at + 9),
        tl.load(at + 10),
        tl.load(at + 11),
        tl.load(at + 12),
    )


@triton.jit
def record_and_head(item: tl.tensor, records: tl.tensor, HEADS: tl.constexpr, RUN: tl.constexpr) -> tuple:
    """Number the (record, head) pairs so that `RUN` neighbouring records of one head are taken together."""
    first = item // (RUN * HEADS) * RUN
    width = tl.maximum(tl.minimum(records - first, RUN), 1)
    rest = item - first * HEADS
    return first + rest % width, rest // width


@triton.jit
def _clamp(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), high)


@triton.jit
def _offset(seqs: Sequences, b: tl.tensor, live: tl.tensor) -> tl.tensor:
    given = tl.load(seqs.cu_seqlens_q + b, mask=live & (seqs.queries <= 0), other=0)
    return _clamp(tl.where(seqs.queries > 0, b * seqs.queries, given), seqs.max_tokens)


@triton.jit
def _queries(seqs: Sequences, policy: Policy, b: tl.tensor, live: tl.tensor) -> tuple:
    """A sequence's first token, its number of tokens, and its units here."""
    start = _offset(seqs, b, live)
    length = tl.maximum(_offset(seqs, b + 1, live) - start, 0)
    rows = length * policy.group
    taken = live & (rows > policy.min_rows) & (rows <= policy.max_rows)
    return start, length, tl.where(taken, tl.cdiv(rows, policy.tile_rows), 0)


@triton.jit
def _unit(seqs: Sequences, policy: Policy, b: tl.tensor, nth: tl.tensor, live: tl.tensor) -> tuple:
    """The nth unit of sequence b, counted from its last rows, uncut; and its number of key tiles."""
    q_start, q_len, units = _queries(seqs, policy, b, live)
    row = (units - 1 - nth) * policy.tile_rows
    row_end = tl.minimum(row + policy.tile_rows, q_len * policy.group)
    kv_len = _clamp(tl.load(seqs.kv_lens + b, mask=live, other=0), _MAX_KV_LEN)
    given = tl.load(seqs.bases + b, mask=live & (seqs.row_stride < 0), other=0)
    base = tl.where(seqs.row_stride < 0, _clamp(given, seqs.extent), b * seqs.row_stride)
    pages = tl.where(seqs.row_stride < 0, seqs.extent - base, seqs.extent).to(tl.int64)
    room = tl.where(seqs.page_size > 0, tl.minimum(pages * seqs.page_size, kv_len), kv_len).to(tl.int32)
    shift = kv_len - q_len
    seeded = (seqs.prefix > 0) & (shift >= seqs.prefix)
    lo = tl.maximum(shift + row // policy.group - policy.left, tl.where(seeded, seqs.prefix, 0))
    hi = tl.minimum(shift + (row_end - 1) // policy.group + policy.right + 1, room)
    empty = hi <= lo
    lo, hi = tl.where(empty, 0, lo), tl.where(empty, 0, hi)
    tiles = tl.cdiv(hi - lo + lo % policy.align, policy.tile_keys)
    unit = Piece(q_start, row, row_end, shift, b, base, lo, hi, 1, 0, 0, seeded.to(tl.int32), tl.where(empty, 0, room))
    return unit, tl.where(live, tiles, 0)


@triton.jit
def _count_units(seqs: Sequences, policy: Policy, firsts: tl.tensor) -> tl.tensor:
    """Write each sequence's first unit, and return their number."""
    total = tl.zeros([], tl.int64)
    for start in range(0, seqs.size, BLOCK):
        b = start + tl.arange(0, BLOCK)
        _, _, units = _queries(seqs, policy, b, b < seqs.size)
        tl.store(firsts + b, total + tl.cumsum(units.to(tl.int64), 0) - units, mask=b < seqs.size)
        total += tl.sum(units.to(tl.int64), 0)
    tl.debug_barrier()
    return tl.minimum(total, policy.max_units).to(tl.int32)


@triton.jit
def _measure(seqs: Sequences, policy: Policy, firsts: tl.tensor, units: tl.tensor, count: tl.tensor) -> tuple:
    """Write each unit's sequence, rank in it, key tiles, place on the line and queue. Return the costs."""
    total, light_total, longest = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, count, BLOCK):
        u = start + tl.arange(0, BLOCK)
        live = u < count
        b, span = tl.zeros([BLOCK], tl.int32), seqs.size
        while span > 1:  # The last sequence whose first unit is not after u.
            half = span // 2
            b = tl.where(tl.load(firsts + b + half) <= u, b + half, b)
            span -= half
        nth = (u - tl.load(firsts + b)).to(tl.int32)
        unit, tiles = _unit(seqs, policy, b, nth, live)
        light = (nth == 0) & (unit.row_end <= policy.light_rows)
        cost = tl.where(live, tiles + policy.overhead, 0).to(tl.int64)
        at = units + u.to(tl.int64) * SCRATCH
        tl.store(at, b, mask=live)
        tl.store(at + 1, nth, mask=live)
        tl.store(at + 2, tiles, mask=live)
        tl.store(at + 3, total + tl.cumsum(cost, 0) - tiles, mask=live)
        tl.store(at + 4, light.to(tl.int64), mask=live)
        total += tl.sum(cost, 0)
        light_total += tl.sum(tl.where(light, cost, 0), 0)
        longest = tl.maximum(longest, tl.max(tiles, 0))
    tl.debug_barrier()
    return total, light_total, longest


@triton.jit
def _cuts(policy: Policy, tiles: tl.tensor, total: tl.tensor, waves: tl.tensor) -> tl.tensor:
    """Pieces for a unit, such that all pieces of cut units fill at most `waves` rounds of the programs."""
    fair = (tiles + policy.overhead) * waves * policy.programs // (total * policy.heads)
    return tl.maximum(tl.minimum(tl.minimum(fair, tiles // policy.min_tiles), policy.max_pieces), 1)


@triton.jit
def _best_waves(policy: Policy, units: tl.tensor, count: tl.tensor, total: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """The `waves` for `_cuts` with the earliest estimated end. Large pieces run in rounds; small ones fill the gaps."""
    best, soonest = tl.zeros([], tl.int32), tl.full([], float("inf"), tl.float32)
    for waves in range(MOST_WAVES + 1):
        largest = longest // _cuts(policy, longest, total, waves)
        work, large_work, large = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
        for start in range(0, count, BLOCK):
            u = start + tl.arange(0, BLOCK)
            tiles = tl.load(units + u.to(tl.int64) * SCRATCH + 2, mask=u < count, other=0)
            pieces = _cuts(policy, tiles, total, waves)
            cost = tl.where(u < count, tiles + pieces * policy.overhead * tl.where(pieces > 1, 3, 1), 0)
            is_large = (u < count) & (2 * tiles >= largest * pieces)
            work += tl.sum(cost, 0)
            large_work += tl.sum(tl.where(is_large, cost, 0), 0)
            large += tl.sum(tl.where(is_large, pieces, 0), 0)
        rounds = tl.cdiv(large * policy.heads, policy.programs).to(tl.float32)
        end = tl.maximum(
            rounds * large_work / tl.maximum(large, 1), work.to(tl.float32) * policy.heads / policy.programs
        )
        end = tl.maximum(end, largest.to(tl.float32))
        better = end < 0.95 * soonest
        best, soonest = tl.where(better, waves, best), tl.where(better, end, soonest)
    return best


@triton.jit
def _write_pieces(
    seqs: Sequences,
    policy: Policy,
    work: WorkList,
    at: tl.tensor,
    mine: tl.tensor,
    pieces: tl.tensor,
    record: tl.tensor,
    slot: tl.tensor,
    share: tl.tensor,
) -> None:
    b, nth = tl.load(at, mask=mine, other=0).to(tl.int32), tl.load(at + 1, mask=mine, other=0).to(tl.int32)
    place = tl.load(at + 3, mask=mine, other=0)
    unit, tiles = _unit(seqs, policy, b, nth, mine)
    origin, first = unit.lo - unit.lo % policy.align, place // share
    by_share = (policy.workers > 0) & ((place + tiles - 1) // share - first < policy.max_pieces)
    length = tl.cdiv(tiles, tl.maximum(pieces, 1)).to(tl.int64)
    longer = tiles - (length - 1) * pieces  # So many pieces have `length` tiles, and the rest one fewer.
    lo = unit.lo
    for i in range(tl.max(pieces, 0)):
        live = i < pieces
        end = tl.where(by_share, (first + i + 1) * share - place, (i + 1) * length - tl.maximum(i + 1 - longer, 0))
        hi = tl.where(i + 1 < pieces, origin + end * policy.tile_keys, unit.hi).to(tl.int32)
        fields = (unit.q_start, unit.row, unit.row_end, unit.shift, b, unit.base, lo, hi)
        fields += (pieces, slot + i, slot, unit.seeded, unit.end)  # type: ignore[assignment]
        for word in tl.static_range(len(fields)):
            tl.store(work.records + (record + i).to(tl.int64) * RECORD + word, fields[word], mask=live)
        if policy.workers > 0:
            span = work.spans + 2 * tl.minimum(first + i, policy.workers - 1)
            tl.atomic_max(span, record + i + 1, mask=live, sem="relaxed")
            tl.atomic_add(span + 1, 1, mask=live, sem="relaxed")
        lo = hi


@triton.jit
def schedule(seqs: Sequences, policy: Policy, work: WorkList, scratch: tl.tensor) -> None:
    """`scratch` holds `size + SCRATCH * max_units` int64 words."""
    for start in range(0, 2 * policy.workers, BLOCK):
        word = start + tl.arange(0, BLOCK)
        tl.store(work.spans + word, 0, mask=word < 2 * policy.workers)
    units = scratch + seqs.size
    count = _count_units(seqs, policy, scratch)
    total, light_total, longest = _measure(seqs, policy, scratch, units, count)
    total = tl.maximum(total, 1)
    share = tl.maximum(tl.cdiv(total, tl.maximum(policy.workers, 1)), policy.min_tiles)
    waves = tl.zeros([], tl.int32)
    if (policy.programs > 0) & (policy.max_pieces > 1) & (longest >= 2 * policy.min_tiles):
        waves = _best_waves(policy, units, count, total, longest)

    # One sweep over the units for each sort key in use: the queue, then the octave of a piece's cost, falling.
    zero = tl.zeros([], tl.int32)
    key, records, heavy, slots, splits, most = zero, zero, zero, zero, zero, zero
    while key < 64:
        next_key = zero + 64
        for start in range(0, count, BLOCK):
            u = start + tl.arange(0, BLOCK)
            at = units + u.to(tl.int64) * SCRATCH
            tiles, place = tl.load(at + 2, mask=u < count, other=0), tl.load(at + 3, mask=u < count, other=0)
            spanned = tl.minimum((place + tl.maximum(tiles, 1) - 1) // share - place // share + 1, policy.max_pieces)
            pieces = tl.where(policy.workers > 0, spanned, _cuts(policy, tiles, total, waves)).to(tl.int32)
            octave = ((tiles.to(tl.float32) / pieces + 1).to(tl.int32, bitcast=True) >> 23) - 127
            keys = 32 * tl.load(at + 4, mask=u < count, other=0).to(tl.int32) + 31 - octave
            keys = tl.where(u < count, tl.where(policy.programs > 0, keys, 0), 64)
            next_key = tl.minimum(next_key, tl.min(tl.where(keys > key, keys, 64), 0))
            pieces = tl.where(keys == key, pieces, 0)
            if tl.max(pieces, 0) > 0:
                cut = (pieces > 1).to(tl.int32)
                record = records + tl.cumsum(pieces, 0) - pieces
                slot = slots + tl.cumsum(pieces * cut, 0) - pieces
                _write_pieces(seqs, policy, work, at, keys == key, pieces, record, slot, share)
                tl.store(work.splits + splits + tl.cumsum(cut, 0) - 1, record, mask=pieces > 1)
                records += tl.sum(pieces, 0)
                slots += tl.sum(pieces * cut, 0)
                splits += tl.sum(cut, 0)
                most = tl.maximum(most, tl.max(pieces, 0))
        heavy = tl.where(key < 32, records, heavy)
        key = next_key

    heavy_programs = ((total - light_total) * policy.programs + total // 2) // total
    tokens = _offset(seqs, zero + seqs.size, zero + seqs.size > 0)
    header = (heavy, records - heavy, tokens, splits, most, heavy_programs.to(tl.int32), zero, zero)
    for word in tl.static_range(len(header)):
        tl.store(work.header + word, header[word])
    # A kernel that starts early reads the list before it waits for this one, so the writes are released here.
    tl.debug_barrier()
    tl.atomic_xchg(work.header + FINISHED, 0, sem="release")
