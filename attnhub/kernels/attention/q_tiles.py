"""Reads a batch on the device, and lists its Q tiles in the scheduler's scratch.

Every length and offset is clamped here, so no value can lead outside a buffer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.core.mask import Mask
from attnhub.core.spec import MAX_KV_LEN
from attnhub.kernels.attention.mask import FAR, KeyRange, first_key, seen_by_any, seen_by_row, within_range
from attnhub.kernels.attention.segments import segment_of
from attnhub.kernels.attention.work_list import WorkItem

BLOCK = tl.constexpr(256)  # Sequences or Q tiles handled at once.
_MAX_KV_LEN = tl.constexpr(MAX_KV_LEN)

# The words of each Q tile in `Scratch.tiles`.
SEQ = tl.constexpr(0)  # For a shared tile, the sequence whose pages it reads.
INDEX = tl.constexpr(1)  # Among the sequence's tiles. For a shared tile, where its tokens are listed.
ROWS = tl.constexpr(2)
KEY_START, KEY_END = tl.constexpr(3), tl.constexpr(4)
KEY_TILES = tl.constexpr(5)
KIND = tl.constexpr(6)
SEGMENTS = tl.constexpr(7)  # With `Tiling.segment_keys`, how many segments hold its keys.
KV_START, HAS_PREFIX = tl.constexpr(8), tl.constexpr(9)  # As in `WorkItem`. Shared tiles have neither.
# What the scheduler has made of it.
FIRST_SLOT, SPLITS, FIRST_SHARE = tl.constexpr(10), tl.constexpr(11), tl.constexpr(12)
SHARE_OFFSET = tl.constexpr(13)  # Of its keys in that share, if its splits end where the shares do. Otherwise -1.
TILE_WORDS = tl.constexpr(14)

# The values of `KIND`: a tile among a sequence's several, a sequence's only tile, a shared tile, and a shared tile
# whose keys other shared tiles read too.
PART, WHOLE, SHARED, SIBLING = map(tl.constexpr, range(4))


class Sequences(NamedTuple):
    """The batch. `q_len`, if positive, replaces `cu_seqlens_q`."""

    cu_seqlens_q: Any
    kv_lens: Any
    bases: Any  # With a negative `row_stride`, where each sequence begins: in the page map, or among the cache's rows.
    page_map: Any
    size: Any
    q_len: Any
    max_tokens: Any
    row_stride: Any
    table_rows: Any  # If positive, the table has this many rows, and `bases` holds each sequence's.
    extent: Any  # As in `PageMap`.
    page_size: Any  # 0 without pages.
    key_ranges: Any
    tree_mask: Any
    has_key_ranges: Any
    mask_rows: Any  # The tokens that the masks have a row for.


class Tiling(NamedTuple):
    """What the scheduler needs to know of the attention kernel."""

    group: Any
    head_slices: Any
    tile_rows: Any
    tile_keys: Any
    tile_align: Any  # Key tiles start at multiples of this, which divides `tile_keys`.
    segment_keys: Any  # If positive, keys are split only between `segments` of this size.
    min_split_tiles: Any  # A split has about this many key tiles or more.
    item_overhead: Any  # What starting and ending a work item costs, in key tiles.
    memory_bound_rows: Any  # A sequence or shared tile with at most this many rows goes in the second queue.
    num_ctas: Any  # Positive for longest first.


class Policy(NamedTuple):
    """How to schedule this step. It takes the sequences with more than `min_rows` rows and at most `max_rows`."""

    min_rows: Any
    max_rows: Any
    num_shares: Any  # Positive for even shares. If `num_ctas` is 0 too, Q tiles stay whole and in order.
    max_splits: Any
    max_q_tiles: Any  # Shared tiles not counted.
    max_segments: Any  # Over all the Q tiles that are split into segments.
    max_slots: Any  # For those segments' partial results.


class Scratch(NamedTuple):
    """The scheduler's own memory, in int64 words."""

    tiles: Any  # Shared tiles come first.
    first_tiles: Any  # Each sequence's first own tile.
    first_keys: Any  # Each sequence's first key that no shared tile covers.
    segments: Any  # For each sequence and level, the keys that it could share.
    seats: Any  # For each sequence and level, its shared tile and its first row there.


class Sequence(NamedTuple):
    q_start: Any
    q_len: Any
    kv_len: Any
    base: Any
    kv_end: Any  # `kv_len`, or less if the page map is too short for it.


@triton.jit
def _clamp(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), high)


@triton.jit
def first_token(seqs: Sequences, seq: tl.tensor, live: tl.tensor) -> tl.tensor:
    given = tl.load(seqs.cu_seqlens_q + seq, mask=live & (seqs.q_len <= 0), other=0)
    return _clamp(tl.where(seqs.q_len > 0, seq * seqs.q_len, given), seqs.max_tokens)


@triton.jit
def read_queries(seqs: Sequences, seq: tl.tensor, live: tl.tensor) -> tuple:
    """A sequence's first token and its number of tokens."""
    start = first_token(seqs, seq, live)
    return start, tl.where(live, tl.maximum(first_token(seqs, seq + 1, live) - start, 0), 0)


@triton.jit
def read_sequence(seqs: Sequences, seq: tl.tensor, live: tl.tensor) -> Sequence:
    q_start, q_len = read_queries(seqs, seq, live)
    kv_len = _clamp(tl.load(seqs.kv_lens + seq, mask=live, other=0), _MAX_KV_LEN)
    given = tl.load(seqs.bases + seq, mask=live & ((seqs.row_stride < 0) | (seqs.table_rows > 0)), other=0)
    row = tl.where(seqs.table_rows > 0, _clamp(given, seqs.table_rows - 1), seq)
    base = tl.where(seqs.row_stride < 0, _clamp(given, seqs.extent), row * seqs.row_stride)
    pages = tl.where(seqs.row_stride < 0, seqs.extent - base, seqs.extent).to(tl.int64)
    kv_end = tl.where(seqs.page_size > 0, tl.minimum(pages * seqs.page_size, kv_len), kv_len).to(tl.int32)
    return Sequence(q_start=q_start, q_len=q_len, kv_len=kv_len, base=base, kv_end=kv_end)


@triton.jit
def tile_address(scratch: Scratch, tile: tl.tensor) -> tl.tensor:
    return scratch.tiles + tile.to(tl.int64) * TILE_WORDS


@triton.jit
def load_word(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=live, other=0).to(tl.int32)


@triton.jit
def _own_rows(sequence: Sequence, tiling: Tiling, index: tl.tensor) -> tuple:
    """The first row and the end of one of a sequence's own Q tiles. They count from its last rows."""
    rows = sequence.q_len * tiling.group
    row = (tl.cdiv(rows, tiling.tile_rows) - 1 - index) * tiling.tile_rows
    return row, tl.minimum(row + tiling.tile_rows, rows)


@triton.jit
def _span_of_ranges(
    seqs: Sequences, sequence: Sequence, mask: Mask, first_query: tl.tensor, queries: tl.tensor, keys: KeyRange
) -> KeyRange:
    """From the first to the last of `keys` that any of a Q tile's queries sees, by its range."""
    start, end = queries * 0 + FAR, queries * 0
    for first in range(0, tl.max(queries, 0), 4):
        for i in tl.static_range(4):  # Their loads overlap.
            query = first_query + first + i
            token, position = sequence.q_start + query, sequence.kv_len - sequence.q_len + query
            listed = (first + i < queries) & (token < seqs.mask_rows)
            seen = within_range(seen_by_row(mask, position, keys), seqs.key_ranges, token, listed)
            start = tl.where(seen.start < seen.end, tl.minimum(start, seen.start), start)
            end = tl.where(seen.start < seen.end, tl.maximum(end, seen.end), end)
    return KeyRange(start=start, end=end)


@triton.jit
def unsplit_item(seqs: Sequences, tiling: Tiling, at: tl.tensor, live: tl.tensor) -> WorkItem:
    """The work item for the whole of the listed Q tile `at`, but for its slots."""
    seq, index = load_word(at + SEQ, live), load_word(at + INDEX, live)
    key_start, key_end = load_word(at + KEY_START, live), load_word(at + KEY_END, live)
    shared, sequence = load_word(at + KIND, live) >= SHARED, read_sequence(seqs, seq, live)
    row = tl.where(shared, 0, _own_rows(sequence, tiling, index)[0])
    return WorkItem(
        q_start=tl.where(shared, 0, sequence.q_start),
        row=row,
        row_end=row + load_word(at + ROWS, live),
        q_position=tl.where(shared, key_end, sequence.kv_len - sequence.q_len),
        seq=seq,
        base=sequence.base,
        key_start=key_start,
        key_end=key_end,
        kv_start=load_word(at + KV_START, live & ~shared),
        kv_end=tl.where(shared | (key_end == 0) | (seqs.has_key_ranges != 0), key_end, sequence.kv_end),
        tokens=tl.where(shared, index, -1),
        slot=-1,
        first_slot=0,
        num_splits=1,
        counter=0,
        has_prefix=load_word(at + HAS_PREFIX, live & ~shared),
    )


@triton.jit
def list_own_tiles(
    seqs: Sequences, mask: Mask, tiling: Tiling, policy: Policy, scratch: Scratch, shared_tiles: tl.tensor
) -> tl.tensor:
    """List the sequences' own tiles after the shared ones, and return the number of all tiles."""
    total = tl.zeros([], tl.int64)
    for start in range(0, seqs.size, BLOCK):
        seq = start + tl.arange(0, BLOCK)
        rows = read_queries(seqs, seq, seq < seqs.size)[1] * tiling.group
        taken = (rows > policy.min_rows) & (rows <= policy.max_rows)
        q_tiles = tl.where(taken, tl.cdiv(rows, tiling.tile_rows), 0).to(tl.int64)
        tl.store(scratch.first_tiles + seq, total + tl.cumsum(q_tiles, 0) - q_tiles, mask=seq < seqs.size)
        total += tl.sum(q_tiles, 0)
    tl.debug_barrier()
    count = tl.minimum(total, policy.max_q_tiles).to(tl.int32)
    for start in range(0, count, BLOCK):
        tile = start + tl.arange(0, BLOCK)
        live = tile < count
        seq, span = tl.zeros([BLOCK], tl.int32), seqs.size
        while span > 1:  # Binary search for the last sequence whose first tile is not after this one.
            half = span // 2
            seq = tl.where(tl.load(scratch.first_tiles + seq + half) <= tile, seq + half, seq)
            span -= half
        index = (tile - tl.load(scratch.first_tiles + seq)).to(tl.int32)
        sequence = read_sequence(seqs, seq, live)
        row, row_end = _own_rows(sequence, tiling, index)
        first, last, q_position = row // tiling.group, (row_end - 1) // tiling.group, sequence.kv_len - sequence.q_len
        own = KeyRange(start=load_word(scratch.first_keys + seq, live & (shared_tiles > 0)), end=sequence.kv_end)
        keys, kv_start = seen_by_any(mask, q_position + first, q_position + last, own), first_key(mask, q_position)
        if seqs.has_key_ranges != 0:
            keys = _span_of_ranges(seqs, sequence, mask, first, tl.where(live, last - first + 1, 0), own)
            kv_start = keys.start
        empty = keys.end <= keys.start
        start_key, end_key = tl.where(empty, 0, keys.start), tl.where(empty, 0, keys.end)
        key_tiles = tl.cdiv(end_key - start_key + start_key % tiling.tile_align, tiling.tile_keys)
        at, size = tile_address(scratch, shared_tiles + tile), tl.maximum(tiling.segment_keys, 1)
        segments = tl.where(empty, 0, segment_of(end_key - 1, size) - segment_of(start_key, size) + 1)
        tl.store(at + SEQ, seq, mask=live)
        tl.store(at + INDEX, index, mask=live)
        tl.store(at + ROWS, row_end - row, mask=live)
        tl.store(at + KEY_START, start_key, mask=live)
        tl.store(at + KEY_END, end_key, mask=live)
        tl.store(at + KEY_TILES, key_tiles, mask=live)
        tl.store(at + KIND, tl.where((index == 0) & (row == 0), WHOLE, PART), mask=live)
        tl.store(at + SEGMENTS, segments, mask=live)
        tl.store(at + KV_START, kv_start, mask=live)
        tl.store(at + HAS_PREFIX, own.start > 0, mask=live)
    tl.debug_barrier()
    return shared_tiles + count
