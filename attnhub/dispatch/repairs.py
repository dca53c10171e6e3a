"""The repairs that a `Support` row can ask for, so that no adapter writes its own."""

import math

import torch

from attnhub.core.step import Step


class EmptyRows:
    """Knows which rows of q see no key, from step to step. A graph plan's mask stays at one address."""

    def __init__(self, fixed: bool) -> None:
        self._fixed = fixed
        self._mask: torch.Tensor | None = None
        self._start = 0  # With no mask, every row from here on is empty.

    @property
    def possible(self) -> bool:
        """Whether a row of this step's sequences may be empty."""
        return self._mask is not None

    def update(self, step: Step) -> None:
        right = step.spec.window[1]
        if step.has_host_lens:
            q_lens, kv_lens = step.host_q_lens, step.host_kv_lens
            blind = (kv_lens == 0) & (q_lens > 0) if right < 0 else q_lens > (kv_lens + right) * (kv_lens > 0)
            if not blind.any():
                self._mask, self._start = None, step.max_tokens
                return
        rows = torch.arange(step.max_tokens, dtype=torch.int32, device=step.device)
        seq = (torch.searchsorted(step.cu_seqlens_q, rows, right=True) - 1).clamp_(0, step.size - 1)
        to_end, kv_lens_of = step.cu_seqlens_q[seq + 1] - rows, step.kv_lens[seq]
        mask = (to_end <= 0) | (kv_lens_of <= 0)
        if right >= 0:
            mask |= to_end > kv_lens_of + right
        if self._fixed and self._mask is not None:
            self._mask.copy_(mask)
        else:
            with torch.inference_mode(False):
                self._mask = mask.clone()
        self._start = len(mask)

    def fill(self, x: torch.Tensor, value: float) -> None:
        """Set the empty rows of `x`."""
        if self._mask is not None:
            rows = min(len(x), self._start)
            x[:rows].masked_fill_(self._mask[:rows].view(-1, *[1] * (x.ndim - 1)), value)
        if x.shape[0] > self._start:
            x[self._start :] = value

    def fill_lse(self, lse: torch.Tensor, sinks: torch.Tensor | None) -> None:
        """Set the empty rows of an LSE that counts `sinks`."""
        self.fill(lse, -torch.inf)
        if sinks is not None and (self._mask is not None or len(lse) > self._start):
            lse.clamp_(min=sinks.float())  # Every other row is at least its sink already.


def natural_log(lse: torch.Tensor) -> torch.Tensor:
    return lse * math.log(2)


def add_sinks(out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """Rescale `out` in place for one more logit with no value, and return the LSE that counts it."""
    total = torch.logaddexp(lse, sinks.float())
    out.mul_((lse - total.masked_fill(total == -torch.inf, 0)).exp()[..., None])
    return total
