"""One step, as the builder hands it to the layers."""

from dataclasses import dataclass
from typing import Any

import torch

from attnhub.core.batch import Batch
from attnhub.integrations._mla import Prompts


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
    # The `span_table`. By this name, vLLM 0.26's Gemma 4 clears it for the layers that stay causal.
    mm_prefix_range_tensor: torch.Tensor | None = None

    def eager_batch(self, kv: str, **masks: torch.Tensor) -> Batch:
        """For this step alone, with what the host knows of it."""
        size, offsets, lengths = self.num_seqs, self.host_cu_seqlens_q.numpy(), self.host_kv_lens
        known: dict[str, Any] = {"max_q_len": self.max_q_len, "q_lens_hint": offsets[1 : size + 1] - offsets[:size]}
        if kv == "paged":
            known["max_kv_len"] = self.max_kv_len
            # Where vLLM 0.26 makes other sequences of a step's, it keeps the old ones' host lengths.
            if lengths is not None and lengths.shape[0] >= size:
                known["kv_lens_hint"] = lengths.numpy()[:size]
        return self._batch(kv, known | masks)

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


@dataclass(eq=False, kw_only=True)
class AttnHubMLAMetadata:
    """vLLM's MLA layer reads all of these but `prompts`. Its "decodes" are the sequences that it absorbs."""

    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    decode: AttnHubMetadata
    prompts: list[Prompts]  # The sequences after those.
    prefill: None = None  # What vLLM's own prefill kernels would read.
    shardq: None = None  # How vLLM's own sparse kernels share queries between ranks.

    @classmethod
    def of(cls, step: AttnHubMetadata, absorbed: AttnHubMetadata, prompts: list[Prompts]) -> "AttnHubMLAMetadata":
        return cls(
            num_actual_tokens=step.num_tokens,
            num_decodes=absorbed.num_seqs,
            num_decode_tokens=absorbed.num_tokens,
            num_prefills=step.num_seqs - absorbed.num_seqs,
            decode=absorbed,
            prompts=prompts,
        )
