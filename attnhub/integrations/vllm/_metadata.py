"""One step, as the builder hands it to the layers."""

from dataclasses import dataclass
from typing import Any

import torch

from attnhub.core.batch import Batch


@dataclass(eq=False)
class AttnHubMetadata:
    """The tensors are vLLM's own buffers. vLLM subclasses this, copies its fields and adds attributes to it."""

    plans: Any  # The builder's `GroupPlans`.
    causal: bool
    num_seqs: int  # Padding included, as in `num_tokens`.
    num_tokens: int
    max_q_len: int
    max_kv_len: int
    cu_seqlens_q: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor
    host_cu_seqlens_q: torch.Tensor  # These two are estimates: with drafts, only the device knows the lengths.
    host_kv_lens: torch.Tensor | None

    def eager_batch(self, kv: str) -> Batch:
        """For this step alone, with what the host knows of it."""
        size, offsets, lengths = self.num_seqs, self.host_cu_seqlens_q.numpy(), self.host_kv_lens
        known: dict[str, Any] = {"max_q_len": self.max_q_len, "q_lens_hint": offsets[1 : size + 1] - offsets[:size]}
        if kv == "paged":
            known["max_kv_len"] = self.max_kv_len
            # Where vLLM 0.26 cuts sequences into chunks for local attention, it keeps the uncut host lengths.
            if lengths is not None and lengths.shape[0] >= size:
                known["kv_lens_hint"] = lengths.numpy()[:size]
        return self._batch(kv, known)

    def graph_batch(self, kv: str) -> Batch:
        """For whatever the buffers hold when a graph is replayed."""
        return self._batch(kv, {})

    def _batch(self, kv: str, known: dict[str, Any]) -> Batch:
        size = self.num_seqs
        offsets = self.cu_seqlens_q[: size + 1]
        if kv == "ragged":
            return Batch.ragged(cu_seqlens_q=offsets, **known)
        kv_lens, page_table = self.kv_lens[:size], self.page_table[:size]
        return Batch.paged(cu_seqlens_q=offsets, kv_lens=kv_lens, page_table=page_table, layout="HND", **known)
