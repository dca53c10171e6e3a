"""Each query's own keys, for a step with `key_ranges` or `tree_mask`, worked out on the host once per step.

No path of this backend computes a fully masked row. Such a query borrows the keys of a neighbour in its sequence, so
its tile visits no more of them, and its row is cleared afterwards.
"""

from typing import NamedTuple

import numpy as np
import torch

from attnhub.core import token_masks
from attnhub.core.spec import MAX_KV_LEN, MAX_TREE
from attnhub.core.step import Step, offsets

# The rows of `QueryKeys.table`. All but the last two are positions in the query's sequence.
FIRST, END, POSITION, FIRST_NEW, NEAREST, FURTHEST = range(6)


class QueryKeys(NamedTuple):
    """A query sees key `FIRST`, key `END - 1`, and those between that its `bits` allow, counted from `FIRST_NEW`.

    `NEAREST` and `FURTHEST` are its distances to them.
    """

    table: np.ndarray  # `[6, tokens]`
    bits: np.ndarray | None
    fully_masked: np.ndarray  # One flag per token.
    live_first: np.ndarray  # For each sequence, the first key that some query sees, and one past the last.
    live_end: np.ndarray


class SubBatchKeys(NamedTuple):
    """`QueryKeys` of one sub-batch, in its columns."""

    host: np.ndarray  # `[6, n, queries]`
    device: torch.Tensor  # `[6, n, 1, queries, 1, 1]`, so that each row broadcasts to the scores.
    bits: torch.Tensor | None  # `[n, 1, queries, 1, 1]`


def _below(count: np.ndarray) -> np.ndarray:
    """Words whose lowest `count` bits are set."""
    words = (np.uint64(1) << count.clip(0, MAX_TREE - 1).astype(np.uint64)) - np.uint64(1)
    return np.where(count >= MAX_TREE, ~np.uint64(0), words)


def _bit_length(words: np.ndarray) -> np.ndarray:
    """Each half is exact in float64."""
    high, low = (np.frexp(half.astype(np.float64))[1] for half in (words >> np.uint64(32), words.astype(np.uint32)))
    return np.where(high > 0, high + 32, low).astype(np.int64)


def _seen(
    first: np.ndarray, end: np.ndarray, new: np.ndarray, bits: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """`first` and `end` moved in to keys that the tree allows. `new` is the position of the first new token."""
    if bits is None:
        return first, end
    words = bits.view(np.uint64) & _below(end - new) & ~_below(first - new)
    cached_end = np.minimum(end, new)
    lowest = np.where(words != 0, new + _bit_length(words & (~words + np.uint64(1))) - 1, MAX_KV_LEN)
    return np.where(first < cached_end, first, lowest), np.where(words != 0, new + _bit_length(words), cached_end)


def query_keys(step: Step) -> QueryKeys:
    bounds, q_lens = token_masks.host_bounds(step), step.host_q_lens
    seq, position, tokens = bounds.seq, bounds.position, len(bounds.seq)
    bits = None if step.host_tree_mask is None else token_masks.host_rows(step.host_tree_mask, tokens)
    new = (step.host_kv_lens - q_lens)[seq]
    first, end = _seen(bounds.first, bounds.end, new, bits)
    live_first, live_end = token_masks.host_live_keys(step, bounds._replace(first=first, end=end))
    behind = _seen(first, np.minimum(end, position + 1), new, bits)
    ahead = _seen(np.maximum(first, position), end, new, bits)
    nearest = np.minimum(
        np.where(behind[0] < behind[1], position - behind[1] + 1, 2 * MAX_KV_LEN),
        np.where(ahead[0] < ahead[1], ahead[0] - position, 2 * MAX_KV_LEN),
    )
    table = np.stack([first, end, position, new, nearest, np.maximum(position - first, end - 1 - position)])
    rows, fully_masked = np.arange(tokens), first >= end
    before = np.maximum.accumulate(np.where(fully_masked, -1, rows))
    after = np.minimum.accumulate(np.where(fully_masked, tokens - 1, rows)[::-1])[::-1]
    source = np.where(before >= offsets(q_lens)[seq], before, after)
    return QueryKeys(
        table=table[:, source],
        bits=None if bits is None else bits[source],
        fully_masked=fully_masked,
        live_first=live_first,
        live_end=live_end,
    )
