"""Reads a batch on the device, and lists its Q tiles in the scheduler's scratch.

Every length and offset is clamped here, so no value can lead outside a buffer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.core.mask import Mask
from attnhub.core.spec import MAX_KV_LEN
from attnhub.kernels.attention.mask import KeyRange, seen_by_any
from attnhub.kernels.attention.work_list import WorkItem

BLOCK = tl.constexpr(256)  # Sequences or Q tiles handled at once.
_MAX_KV_LEN = tl.constexpr(MAX_KV_LEN)

# The words of each Q tile in `Scratch.tiles`.
SEQ = tl.constexpr(0)  # For a shared tile, the sequence whose pages it reads.
INDEX = tl.constexpr(1)  # Among the sequence's tiles. For a shared tile, where its tokens are listed.
ROWS = tl.constexpr(2)
FIRST_KEY = tl.constexpr(3)  # Shared tiles cover the keys before this one.
KEY_TILES = tl.constexpr(4)
KIND = tl.constexpr(5)
FIRST_SLOT, SPLITS = tl.constexpr(6), tl.constexpr(7)  # What the scheduler has made of a shared tile.
SEGMENTS = tl.constexpr(8)  # With `Tiling.segment_keys`, how many segments hold its keys.
TILE_WORDS = tl.constexpr(9)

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


class Tiling(NamedTuple):
    """What the scheduler needs to know of the attention kernel."""

    group: Any
    head_slices: Any
    tile_rows: Any
    tile_keys: Any
    tile_align: Any  # Key tiles start at multiples of this, which divides `tile_keys`.
    segment_keys: Any  # If positive, a Q tile stays whole or is split at every multiple of this.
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
def _own_item(
    sequence: Sequence, mask: Mask, tiling: Tiling, seq: tl.tensor, index: tl.tensor, first_key: tl.tensor
) -> WorkItem:
    """The work item for the whole of a sequence's own Q tile. Its tiles count from its last rows."""
    rows = sequence.q_len * tiling.group
    row = (tl.cdiv(rows, tiling.tile_rows) - 1 - index) * tiling.tile_rows
    row_end = tl.minimum(row + tiling.tile_rows, rows)
    q_position = sequence.kv_len - sequence.q_len
    own_keys = KeyRange(start=first_key, end=sequence.kv_end)
    keys = seen_by_any(mask, q_position + row // tiling.group, q_position + (row_end - 1) // tiling.group, own_keys)
    empty = keys.end <= keys.start
    return WorkItem(
        q_start=sequence.q_start,
        row=row,
        row_end=row_end,
        q_position=q_position,
        seq=seq,
        base=sequence.base,
        key_start=tl.where(empty, 0, keys.start),
        key_end=tl.where(empty, 0, keys.end),
        kv_end=tl.where(empty, 0, sequence.kv_end),
        tokens=-1,
        slot=-1,
        first_slot=0,
        num_splits=1,
        counter=0,
        has_prefix=(first_key > 0).to(tl.int32),
    )


@triton.jit
def unsplit_item(seqs: Sequences, mask: Mask, tiling: Tiling, at: tl.tensor, live: tl.tensor) -> WorkItem:
    """The work item for the whole of the listed Q tile `at`, but for its slots."""
    seq, index, first_key = load_word(at + SEQ, live), load_word(at + INDEX, live), load_word(at + FIRST_KEY, live)
    shared = load_word(at + KIND, live) >= SHARED
    own = _own_item(read_sequence(seqs, seq, live), mask, tiling, seq, index, first_key)
    end = first_key + load_word(at + KEY_TILES, live) * tiling.tile_keys
    return WorkItem(
        q_start=tl.where(shared, 0, own.q_start),
        row=tl.where(shared, 0, own.row),
        row_end=tl.where(shared, load_word(at + ROWS, live), own.row_end),
        q_position=tl.where(shared, end, own.q_position),
        seq=seq,
        base=own.base,
        key_start=tl.where(shared, first_key, own.key_start),
        key_end=tl.where(shared, end, own.key_end),
        kv_end=tl.where(shared, end, own.kv_end),
        tokens=tl.where(shared, index, -1),
        slot=-1,
        first_slot=0,
        num_splits=1,
        counter=0,
        has_prefix=tl.where(shared, 0, own.has_prefix),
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
        first_key = load_word(scratch.first_keys + seq, live & (shared_tiles > 0))
        item = _own_item(read_sequence(seqs, seq, live), mask, tiling, seq, index, first_key)
        key_tiles = tl.cdiv(item.key_end - item.key_start + item.key_start % tiling.tile_align, tiling.tile_keys)
        at = tile_address(scratch, shared_tiles + tile)
        tl.store(at + SEQ, seq, mask=live)
        tl.store(at + INDEX, index, mask=live)
        tl.store(at + ROWS, item.row_end - item.row, mask=live)
        tl.store(at + FIRST_KEY, first_key, mask=live)
        tl.store(at + KEY_TILES, key_tiles, mask=live)
        segment = tl.maximum(tiling.segment_keys, 1)
        tl.store(at + SEGMENTS, tl.cdiv(item.key_end, segment) - item.key_start // segment, mask=live)
        tl.store(at + KIND, tl.where((index == 0) & (item.row == 0), WHOLE, PART), mask=live)
    tl.debug_barrier()
    return shared_tiles + count
