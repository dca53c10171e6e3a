"""What `key_ranges` and `tree_mask` leave of each query's `Mask`.

Ranges follow no order, so a query's keys are worked out token by token: from `first` to `end`, in positions of its
sequence, and none if `first >= end`. A sequence's live keys run from the first that any of its queries has to the last,
and its other keys are unused. A tree only hides keys among those, and makes none unused.

The functions named `host_*` use NumPy and need the values on the host. The others run on the device and never sync.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from attnhub.core.mask import NO_BOUND
from attnhub.core.metadata import offsets
from attnhub.core.spec import MAX_INDEX, MAX_TREE

if TYPE_CHECKING:
    from attnhub.core.step import Step


class HostBounds(NamedTuple):
    """One entry per token, before the tree is applied."""

    seq: np.ndarray
    position: np.ndarray
    first: np.ndarray
    end: np.ndarray


def host_rows(mask: np.ndarray, tokens: int) -> np.ndarray:
    """Exactly `tokens` rows. A mask is short only while a plan guesses query lengths, which `run` then corrects."""
    missing = tokens - len(mask)
    return mask[:tokens] if missing <= 0 else np.concatenate([mask, np.zeros((missing, *mask.shape[1:]), np.int64)])


def host_bounds(step: "Step") -> HostBounds:
    mask, q_lens, kv_lens = step.spec.mask, step.host_q_lens, step.host_kv_lens
    seq = np.repeat(np.arange(step.size), q_lens)
    position = np.arange(len(seq)) + (kv_lens - offsets(q_lens)[1:])[seq]
    first, end = np.maximum(mask.first_key(position), 0), np.minimum(mask.end_key(position), kv_lens[seq])
    if (ranges := step.host_key_ranges) is not None:
        ranges = host_rows(ranges, len(seq)).clip(0, NO_BOUND)
        first, end = np.maximum(first, ranges[:, 0]), np.minimum(end, ranges[:, 1])
    return HostBounds(seq=seq, position=position, first=first, end=end)


def host_live_keys(step: "Step", bounds: HostBounds) -> tuple[np.ndarray, np.ndarray]:
    """Each sequence's first live key, and one past its last. Both are 0 if it has none."""
    first, end = np.zeros((2, step.size), np.int64)
    if len(bounds.seq):
        seqs, sees = np.flatnonzero(step.host_q_lens), bounds.first < bounds.end
        starts = offsets(step.host_q_lens)[seqs]
        first[seqs] = np.minimum.reduceat(np.where(sees, bounds.first, MAX_INDEX), starts)
        end[seqs] = np.maximum.reduceat(np.where(sees, bounds.end, 0), starts)
    return np.minimum(first, end), end


def _rows(mask: torch.Tensor, tokens: int) -> torch.Tensor:
    mask = mask[:tokens]
    return torch.cat([mask, mask.new_zeros((tokens - len(mask), *mask.shape[1:]))])


def _bounds(step: "Step") -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The sequence, `first` and `end` of each of `max_tokens` rows. A row past the last sequence has no key."""
    mask, rows = step.spec.mask, torch.arange(step.max_tokens, dtype=torch.int32, device=step.device)
    seq = (torch.searchsorted(step.cu_seqlens_q, rows, right=True) - 1).clamp_(0, step.size - 1)
    to_end, kv_len = step.cu_seqlens_q[seq + 1] - rows, step.kv_lens[seq]
    first, end = mask.first_key(kv_len - to_end).clamp(min=0), mask.end_key(kv_len - to_end).minimum(kv_len)
    if step.key_ranges is not None:
        ranges = _rows(step.key_ranges, len(rows)).clamp(0, NO_BOUND)
        first, end = first.maximum(ranges[:, 0]), end.minimum(ranges[:, 1])
    return seq, first, end.masked_fill(to_end <= 0, 0)


def live_keys(step: "Step") -> tuple[torch.Tensor, torch.Tensor]:
    """`host_live_keys` on the device."""
    seq, first, end = _bounds(step)
    none, zeros = first >= end, first.new_zeros(step.size)
    end = zeros.scatter_reduce(0, seq, end.masked_fill(none, 0), "amax")
    return end.scatter_reduce(0, seq, first.masked_fill(none, MAX_INDEX), "amin"), end


def fully_masked(step: "Step") -> torch.Tensor:
    """For each of `max_tokens` rows of q, whether it sees no key."""
    seq, first, end = _bounds(step)
    if step.tree_mask is None:
        return first >= end
    cached, bit = (step.kv_lens - step.q_lens)[seq], torch.arange(MAX_TREE, device=step.device)
    in_bounds = (bit >= (first - cached)[:, None]) & (bit < (end - cached)[:, None])
    allowed = (_rows(step.tree_mask, len(seq))[:, None] >> bit & 1).bool()
    return (first >= end.minimum(cached)) & ~(in_bounds & allowed).any(1)
