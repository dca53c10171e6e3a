"""Keeps fully masked rows from FlashAttention 2's packed call over pages.

There, a Q tile that sees no key stores its LSE as if the array were `[B, Hq, max_seqlen_q]`. It is `[Hq, rows]`, so the
store lands on other rows or past the end, whether or not the LSE is wanted (2.7.1 to 2.8.3).
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from attnhub.core.step import Step


class LiveRows(NamedTuple):
    """A step's rows of q that see a key, moved up to adjoin. They are each sequence's last, so no position changes."""

    cu_seqlens_q: torch.Tensor
    sources: torch.Tensor  # For each moved row, its row of q.
    places: torch.Tensor  # For each row of q, its moved row. That of a fully masked row is any.


def live_rows(step: Step, fixed: LiveRows | None) -> LiveRows | None:
    """None if the host knows that no row is fully masked. A graph plan passes its last result, which is refilled."""
    mask = step.spec.mask
    if step.has_host_lens and (mask.live_queries(step.host_q_lens, step.host_kv_lens) == step.host_q_lens).all():
        return None
    offsets = pad(mask.live_queries(step.q_lens, step.kv_lens).cumsum(0, dtype=torch.int32), (1, 0))
    ends, moved_ends = step.cu_seqlens_q[1:], offsets[1:]
    shifts = pad(ends - moved_ends, (0, 1))  # Rows past the last sequence stay.
    rows = torch.arange(step.max_tokens, dtype=torch.int32, device=step.device)
    found = LiveRows(
        cu_seqlens_q=offsets,
        sources=rows + shifts[torch.searchsorted(moved_ends, rows, right=True)],
        places=(rows - shifts[torch.searchsorted(ends, rows, right=True)]).clamp_(min=0),
    )
    return found if fixed is None else LiveRows(*map(torch.Tensor.copy_, fixed, found))
