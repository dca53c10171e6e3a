"""Writes the work items of Q tiles that the scheduler has placed, one per thread.

While it places the tiles, the scheduler only *claims* each item: it notes there the Q tile and which split of it.
"""

import triton
import triton.language as tl

from attnhub.kernels.attention import q_tiles
from attnhub.kernels.attention.q_tiles import BLOCK, Policy, Scratch, Sequences, Tiling, load_word, tile_address
from attnhub.kernels.attention.segments import segment_of, segment_start
from attnhub.kernels.attention.work_list import ITEM_WORDS, WorkItem, WorkList


@triton.jit
def claim(work: WorkList, first_item: tl.tensor, tile: tl.tensor, first_split: tl.tensor, count: tl.tensor) -> None:
    """Claim `count` items for each of a block of Q tiles. A claim is one int64, so it starts at an even word."""
    for i in range(tl.max(count, 0)):
        at = work.items + (first_item + i).to(tl.int64) * ITEM_WORDS
        tl.store(at.to(tl.pointer_type(tl.int64)), tile.to(tl.int64) << 32 | first_split + i, mask=i < count)


@triton.jit
def _split_end(
    at: tl.tensor,
    live: tl.tensor,
    whole: WorkItem,
    split: tl.tensor,
    splits: tl.tensor,
    tiling: Tiling,
    share_cost: tl.tensor,
) -> tl.tensor:
    """Where a split of the Q tile listed `at` ends. Split -1 ends where the tile starts."""
    key_tiles = load_word(at + q_tiles.KEY_TILES, live)
    length = tl.cdiv(key_tiles, splits)
    longer = key_tiles - (length - 1) * splits  # So many splits have `length` key tiles, and the rest one fewer.
    even_end = (split + 1) * length - tl.maximum(split + 1 - longer, 0)
    offset = tl.load(at + q_tiles.SHARE_OFFSET, mask=live, other=0)
    tiles = tl.where(offset >= 0, (split + 1).to(tl.int64) * share_cost - offset, even_end).to(tl.int32)
    end = whole.key_start - whole.key_start % tiling.tile_align + tiles * tiling.tile_keys
    if tiling.segment_keys > 0:  # Each split but the first is one segment.
        last = segment_of(whole.key_end - 1, tiling.segment_keys)
        end = segment_start(last + split + 2 - splits, tiling.segment_keys)
    return tl.where(split < 0, whole.key_start, tl.where(split + 1 < splits, end, whole.key_end))


@triton.jit
def write_claimed(
    seqs: Sequences,
    tiling: Tiling,
    policy: Policy,
    work: WorkList,
    scratch: Scratch,
    count: tl.tensor,
    share_cost: tl.tensor,
) -> None:
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        to, live = work.items + index.to(tl.int64) * ITEM_WORDS, index < count
        claimed = tl.load(to.to(tl.pointer_type(tl.int64)), mask=live, other=0)
        at, split = tile_address(scratch, claimed >> 32), claimed.to(tl.int32)
        whole = q_tiles.unsplit_item(seqs, tiling, at, live)
        splits = tl.maximum(load_word(at + q_tiles.SPLITS, live), 1)
        first_slot, first_share = load_word(at + q_tiles.FIRST_SLOT, live), load_word(at + q_tiles.FIRST_SHARE, live)
        item = WorkItem(
            q_start=whole.q_start,
            row=whole.row,
            row_end=whole.row_end,
            q_position=whole.q_position,
            seq=whole.seq,
            base=whole.base,
            key_start=_split_end(at, live, whole, split - 1, splits, tiling, share_cost),
            key_end=_split_end(at, live, whole, split, splits, tiling, share_cost),
            kv_start=whole.kv_start,
            kv_end=whole.kv_end,
            tokens=whole.tokens,
            slot=first_slot + split * (whole.row_end - whole.row),
            first_slot=first_slot,
            num_splits=splits,
            counter=first_share,
            has_prefix=whole.has_prefix,
        )
        tl.debug_barrier()  # The words take the claims' place, and need not be stored by the threads that read those.
        for word in tl.static_range(ITEM_WORDS):
            tl.store(to + word, item[word], mask=live)
        if policy.num_shares > 0:
            share = work.shares + 2 * tl.minimum(first_share + split, policy.num_shares - 1)
            tl.atomic_max(share, index + 1, mask=live, sem="relaxed")
            tl.atomic_add(share + 1, 1, mask=live, sem="relaxed")
