"""What the FlashAttention generations share: packed queries, KV by offsets or a page table, LSE `[Hq, rows]`."""

import torch

from attnhub.backends.base import Setup
from attnhub.backends.common.caches import LivePages
from attnhub.backends.common.vendor import VendorBackend
from attnhub.core.step import Step

MASKS = ("causal", "non_causal", "window_left", "window_right")


class FlashBackend(VendorBackend):
    """Reads a step into the attributes below, which the generations pass on under their own names."""

    cu_seqlens_q: torch.Tensor
    max_q_len: int
    max_kv_len: int
    cu_seqlens_k: torch.Tensor | None = None  # Ragged.
    kv_lens: torch.Tensor | None = None  # Padded and paged.
    kv_starts: torch.Tensor | None = None
    page_table: torch.Tensor | None = None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._pages = LivePages(fixed=setup.capacity is not None)

    def update(self, step: Step) -> None:
        self.cu_seqlens_q, self.max_q_len, self.max_kv_len = step.cu_seqlens_q, step.max_q_len, step.max_kv_len
        if self.spec.kv == "ragged":
            self.cu_seqlens_k = step.cu_seqlens_k
        elif self.spec.kv == "padded":
            self.kv_lens, self.kv_starts = step.kv_lens, step.kv_starts
        else:
            pages = self._pages
            pages.update(step)
            self.page_table, self.kv_lens, self.max_kv_len = pages.table, pages.kv_lens, pages.max_kv_len
