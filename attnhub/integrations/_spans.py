"""Turns spans of a prompt that attend both ways into `key_ranges`, for the engines' plugins.

A span holds its own queries, so its union with a causal window is one range.
"""

from collections.abc import Iterable

import numpy as np
import torch

_SEQUENCE = 1 << 32  # More than any position. Sequence b's positions are counted from b times this.


def span_table(spans: Iterable[tuple[int, int, int]]) -> np.ndarray:
    """The sorted starts and ends, `[2, spans]`, of spans `(sequence, start, end)` that do not overlap."""
    rows = np.array(sorted(spans), dtype=np.int64)
    return np.ascontiguousarray((rows[:, :1] * _SEQUENCE + rows[:, 1:]).T)


def key_ranges(
    spans: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    kv_lens: torch.Tensor,
    tokens: int,
    window: int | None,
    window_cuts_spans: bool,
) -> torch.Tensor:
    """Each query sees the `window` keys that end with its own, and its span of the table `spans`.

    With `window_cuts_spans`, it does not see what its span holds before the window. The positions are worked out on the
    device, since beside drafts the host knows only bounds.
    """
    rows, q_ends = torch.arange(tokens, device=spans.device), cu_seqlens_q[1:].long()
    seqs = torch.searchsorted(q_ends, rows, right=True).clamp_(max=len(kv_lens) - 1)
    positions, origins = rows + (kv_lens - q_ends)[seqs], seqs * _SEQUENCE
    nearest = (torch.searchsorted(spans[0], origins + positions, right=True) - 1).clamp_(min=0)
    span_start, span_end = spans[:, nearest] - origins
    inside = (span_start <= positions) & (positions < span_end)
    end = torch.where(inside, span_end, positions + 1)
    start = torch.zeros_like(end) if window is None else positions - (window - 1)
    if window is not None and not window_cuts_spans:
        start = torch.where(inside, start.minimum(span_start), start)
    return torch.stack([start, end], dim=1).int()
