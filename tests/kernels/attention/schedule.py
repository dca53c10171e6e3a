"""Runs the scheduler on its own, in guarded buffers, and reads its work list back."""

from typing import NamedTuple

import numpy as np
import torch

from attnhub.core.mask import NO_BOUND, Mask
from attnhub.kernels.attention import program, q_tiles, scheduler, work_list
from attnhub.kernels.attention.prefixes import PrefixPolicy
from attnhub.kernels.attention.q_tiles import Policy, Scratch, Sequences, Tiling
from attnhub.kernels.attention.work_list import WorkItem, WorkList
from attnhub.kernels.launch import address, target_of

GUARD, TOP = -77, 2**31 - 1
EVEN = {"group": 4, "head_slices": 2, "tile_rows": 16, "tile_keys": 64, "tile_align": 1, "min_split_tiles": 1}
EVEN |= {"item_overhead": 2, "memory_bound_rows": TOP, "num_ctas": 0, "left": NO_BOUND, "right": 0}
EVEN |= {"min_rows": 0, "max_rows": TOP, "num_shares": 12, "max_splits": TOP, "max_q_tiles": 400}
EVEN |= {"segment_keys": 0, "max_segments": 0, "max_slots": 0}
SORTED = EVEN | {"tile_rows": 128, "tile_keys": 128, "memory_bound_rows": 64, "num_shares": 0, "num_ctas": 24}
SORTED |= {"min_split_tiles": 2, "item_overhead": 1}
NO_SHARING = PrefixPolicy(tile_rows=0, max_rows=0, slots=0, min_saved_keys=0)
LEVELS = work_list.PREFIX_LEVELS.value


class Planned(NamedTuple):
    header: list
    items: list
    shares: list  # The work items of each even share.
    tokens: list
    prefixes: np.ndarray  # [sequences, levels, 3]
    merges: list


def plan(
    device, settings, cu_seqlens_q, kv_lens, max_tokens=None, table=None, page_size=0, sharing=NO_SHARING, ranges=None
):
    mask, tiling, policy = (
        kind(**{name: value for name, value in settings.items() if name in kind._fields})
        for kind in (Mask, Tiling, Policy)
    )
    splits = 2 * policy.num_shares or scheduler.MAX_WAVES.value * tiling.num_ctas // tiling.head_slices
    words, size = work_list.ITEM_WORDS.value, len(kv_lens)
    tiles = policy.max_q_tiles + (size * LEVELS // 2 if sharing.tile_rows else 0)

    def guarded(kind, dtype, **sizes):
        return kind(**{name: torch.full((n + 64,), GUARD, dtype=dtype, device=device) for name, n in sizes.items()})

    work = guarded(
        WorkList,
        torch.int32,
        header=work_list.ARRIVALS.value,
        items=words * (tiles + max(splits, policy.max_segments)),
        shares=splits,
        merges=(splits + size * bool(sharing.tile_rows)) * tiling.tile_rows // 2,
        tokens=size * LEVELS * (sharing.max_rows // tiling.group),
        prefixes=size * LEVELS * 3,
    )
    per_sequence = {"first_tiles": size, "first_keys": size, "segments": size * LEVELS, "seats": size * LEVELS}
    scratch = guarded(Scratch, torch.int64, tiles=q_tiles.TILE_WORDS.value * tiles, **per_sequence)
    offsets, lengths, pages, key_ranges = (
        torch.tensor(x, dtype=torch.int32, device=device)
        for x in (cu_seqlens_q, kv_lens, [0] if table is None else table, [0] if ranges is None else ranges)
    )
    seqs = Sequences._make([0] * len(Sequences._fields))._replace(
        cu_seqlens_q=address(offsets),
        kv_lens=address(lengths),
        bases=address(lengths),
        page_map=address(pages),
        size=size,
        max_tokens=max_tokens or int(cu_seqlens_q[-1]),
        row_stride=pages.shape[-1] if page_size else 0,
        extent=pages.shape[-1] if page_size else TOP,
        page_size=page_size,
        key_ranges=address(key_ranges),
        tree_mask=address(key_ranges),
        has_key_ranges=int(ranges is not None),
        mask_rows=TOP if ranges is None else len(ranges),
    )
    target, memory = target_of(device), Scratch(*map(address, scratch))
    if sharing.tile_rows:
        program.start_prefix_finder(target).result().launcher.launch((size, 1, 1), seqs, tiling, sharing, memory)
    launch = program.start_scheduler(target).result().launcher.launch
    launch((1, 1, 1), seqs, mask, tiling, policy, sharing, WorkList(*map(address, work)), memory)
    for buffer in (*work, *scratch):
        assert (buffer[-64:] == GUARD).all()

    header, listed, shares, merges, tokens, prefixes = (buffer[:-64].tolist() for buffer in work)
    items = [WorkItem(*listed[i * words :][:words]) for i in range(header[0] + header[1])]
    used = [item.slot + row for item in items if item.slot >= 0 for row in range(item.row_end - item.row)]
    assert sorted(used) == list(range(len(used)))
    assert len(used) <= splits * tiling.tile_rows + sharing.slots + policy.num_shares * sharing.tile_rows
    ends_and_counts = zip(shares[0 : 2 * policy.num_shares : 2], shares[1::2], strict=False)
    return Planned(
        header=header,
        items=items,
        shares=[items[end - count : end] for end, count in ends_and_counts],
        tokens=tokens,
        prefixes=np.reshape(prefixes, (size, LEVELS, 3)),
        merges=list(zip(merges[0 : 2 * header[work_list.MERGES.value] : 2], merges[1::2], strict=False)),
    )
