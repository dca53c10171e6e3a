"""Sparse MLA layers. vLLM's indexer lists each query's keys by position, and every step runs in the absorbed form."""

from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

from attnhub.api.sparse.call import sparse
from attnhub.core.batch import Batch
from attnhub.integrations import _mla, _sparse_mla
from attnhub.integrations.vllm._builder import AttnHubBuilder
from attnhub.integrations.vllm._metadata import AttnHubMetadata, AttnHubMLAMetadata
from attnhub.integrations.vllm._mla_impl import AttnHubMLAImpl
from attnhub.integrations.vllm._plans import Kind
from attnhub.integrations.vllm._refusals import has_spans, refusal


def _reasons(config: VllmConfig, cache_dtype: str) -> list[str]:
    model_type = config.model_config.hf_text_config.model_type
    reasons = list(_sparse_mla.reasons_to_refuse(model_type, cache_dtype, envs.VLLM_BATCH_INVARIANT))
    if getattr(config.attention_config, "hisparse_config", None) is not None:
        reasons.append("HiSparse")
    return reasons


class AttnHubSparseImpl(AttnHubMLAImpl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *,
        kv_cache_dtype: str,
        indexer: Any,
        topk_indices_buffer: Any,
        index_group_builder: Any = None,  # It serves vLLM's own translation of the lists to slots.
        **layer: Any,
    ) -> None:
        if reasons := _reasons(get_current_vllm_config(), kv_cache_dtype):
            raise refusal(*reasons)
        super().__init__(kv_cache_dtype=kv_cache_dtype, **layer)
        self._indexer, self._shared_lists = indexer, topk_indices_buffer

    @property
    def _lists(self) -> torch.Tensor:
        """A layer with no indexer reads an earlier layer's. A drafter's indexer gets another buffer after loading."""
        return self._shared_lists if self._indexer is None else self._indexer.topk_indices_buffer

    def record_logical_topk_ready(self) -> None:
        """vLLM calls this after the indexer, which has run on the same stream."""

    def _attend(self, q: torch.Tensor, cache: torch.Tensor, lists: torch.Tensor, batch: Batch) -> torch.Tensor:
        k = cache[:, None]
        return sparse(q, k, k[..., : self.kv_lora_rank], lists, batch=batch, scale=float(self.scale))

    def warm_up_lists(self, layer: Any, device: torch.device) -> None:
        """Compile the cache write and the attention, for the real cache."""
        q = self._warm_up_write(layer, device)[:1]
        for tokens in _sparse_mla.WARMUP_TOKENS:
            offsets = torch.tensor([0, tokens], dtype=torch.int32, device=device)
            pages = offsets.new_zeros(1, 1)
            batch = Batch.paged(cu_seqlens_q=offsets, kv_lens=offsets.new_ones(1), page_table=pages, layout="HND")
            lists = self._lists.new_full((tokens, self._lists.shape[1]), -1)
            self._attend(q.repeat(tokens, 1, 1), layer.kv_cache, lists, batch)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: AttnHubMLAMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        step = attn_metadata.decode
        batch = step.plans.by_impl[self].planned(step, self)
        q = _mla.concatenate(*q) if isinstance(q, tuple) else q
        return self._attend(q, kv_c_and_k_pe_cache, self._lists[: len(q)], batch), None


class SparseKind(Kind[Batch]):
    """`sparse` needs no plan, only the step's batch."""

    def _warm_up(self) -> None:
        self._layer.impl.warm_up_lists(self._layer, self._device)

    def prepare_capture(self, step: AttnHubMetadata) -> None:
        """One program serves graphs of every size."""

    def _plan_eager(self, step: AttnHubMetadata) -> Batch:
        return step.graph_batch("paged")

    _plan_graph = _plan_eager


class AttnHubSparseBuilder(AttnHubBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # As the indexer has.
    _kind_plans = SparseKind

    def _check(self, layer: Any) -> None:
        if type(layer) is not MLAAttention and type(layer).__name__ != "DeepseekV32Attention":
            raise refusal(f"sparse MLA layers of type {type(layer).__name__}")
        if has_spans(self.vllm_config):
            raise refusal("spans of a prompt that attend both ways in MLA layers")

    def build(  # type: ignore[override]
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> AttnHubMLAMetadata:
        step = self._describe(common_attn_metadata)
        return AttnHubMLAMetadata.of(step, absorbed=step, prompts=[])

    def build_for_cudagraph_capture(  # type: ignore[override]
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> AttnHubMLAMetadata:
        return self.build(0, common_attn_metadata)
