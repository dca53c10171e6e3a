"""The repairs that a `Support` row can ask for, so that no adapter writes its own."""

import math

import torch

from attnhub.core import token_masks
from attnhub.core.step import Step


class EmptyRows:
    """A step's empty rows of q: the fully masked ones, and those past the last sequence.

    With `fixed`, for a graph plan, the flags stay at one address.
    """

    def __init__(self, fixed: bool) -> None:
        self._fixed = fixed
        self._flags: torch.Tensor | None = None
        self._start = 0  # Every row from here on is empty, and has no flag.

    @property
    def possible(self) -> bool:
        """Whether a row of this step's sequences may be fully masked."""
        return self._flags is not None

    def update(self, step: Step) -> None:
        mask = step.spec.mask
        if step.meta.masks:
            self._keep(token_masks.fully_masked(step))
            return
        if step.has_host_lens:
            q_lens, kv_lens = step.host_q_lens, step.host_kv_lens
            # The first test is a shortcut: a query sees its own key, if it has one.
            if (q_lens <= kv_lens).all() or (mask.live_queries(q_lens, kv_lens) == q_lens).all():
                self._flags, self._start = None, step.max_tokens
                return
        rows = torch.arange(step.max_tokens, dtype=torch.int32, device=step.device)
        seq = (torch.searchsorted(step.cu_seqlens_q, rows, right=True) - 1).clamp_(0, step.size - 1)
        to_end, kv_lens_of = step.cu_seqlens_q[seq + 1] - rows, step.kv_lens[seq]
        empty = (to_end <= 0) | (kv_lens_of <= 0)
        if mask.hides_future:
            empty |= mask.end_key(kv_lens_of - to_end) <= 0
        self._keep(empty)

    def _keep(self, empty: torch.Tensor) -> None:
        if self._fixed and self._flags is not None:
            self._flags.copy_(empty)
        else:
            with torch.inference_mode(False):
                self._flags = empty.clone()
        self._start = len(empty)

    def fill(self, x: torch.Tensor, value: float) -> None:
        """Set the empty rows of `x`."""
        if self._flags is not None:
            rows = min(len(x), self._start)
            x[:rows].masked_fill_(self._flags[:rows].view(-1, *[1] * (x.ndim - 1)), value)
        if x.shape[0] > self._start:
            x[self._start :] = value

    def fill_lse(self, lse: torch.Tensor, sinks: torch.Tensor | None) -> None:
        """Set the empty rows of an LSE that counts `sinks`."""
        self.fill(lse, -torch.inf)
        if sinks is not None and (self._flags is not None or len(lse) > self._start):
            lse.clamp_(min=sinks.float())  # Every other row is at least its sink already.


def natural_log(lse: torch.Tensor) -> torch.Tensor:
    return lse * math.log(2)


def add_sinks(out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """Rescale `out` in place for one more logit with no value, and return the LSE that counts it."""
    with_sinks = torch.logaddexp(lse, sinks.float())
    out.mul_((lse - with_sinks.masked_fill(with_sinks == -torch.inf, 0)).exp()[..., None])
    return with_sinks
