"""Turns vLLM's description of a step into the plugin's."""

from typing import Any

import torch
import vllm
from packaging.version import Version
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from attnhub.integrations.vllm._chunks import ChunkPlans
from attnhub.integrations.vllm._metadata import AttnHubMetadata
from attnhub.integrations.vllm._plans import GroupPlans, Kind
from attnhub.integrations.vllm._refusals import has_spans, refusal
from attnhub.integrations.vllm._spans import SpanPlans, spans_of


class AttnHubBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True
    _kind_plans: type[Kind] = SpanPlans

    def __init_subclass__(cls) -> None:
        """vLLM's subclass for chunked layers cuts each step up on the host and forbids full graphs. Undo both."""
        super().__init_subclass__()
        if cls.__name__ == "ChunkedLocalAttentionBuilder":
            del cls.build, cls.get_cudagraph_support
            cls._kind_plans = ChunkPlans

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        """A full graph applies no spans, so no step with several tokens of one prompt may replay it."""
        if not has_spans(vllm_config):
            return cls._cudagraph_support
        # In 0.26, a piece of a prompt that is as long as a verify step replays that step's graph. In 0.36 it does not.
        if Version(vllm.__version__).release < (0, 36):
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._plans = GroupPlans(self._kind_plans, kv_cache_spec.block_size, vllm_config, device)
        self._add_layers()
        # An encoder needs no cache, and with `enforce_eager` vLLM 0.35 gives it no warm-up run. In sleep mode, what is
        # allocated here could be discarded with the cache.
        if not vllm_config.model_config.enable_sleep_mode:
            self._plans.warm_up()

    def _add_layers(self) -> None:
        for name in self.layer_names:
            layer = self.vllm_config.compilation_config.static_forward_context[name]
            self._check(layer)
            self._plans.add(layer)

    def _check(self, layer: Any) -> None:
        if layer.head_size_v != layer.head_size:
            raise refusal(f"values of head size {layer.head_size_v} beside keys of {layer.head_size}")

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> AttnHubMetadata:
        return self._describe(common_attn_metadata)

    def _describe(self, common: CommonAttentionMetadata) -> AttnHubMetadata:
        if not isinstance(common.causal, bool):
            raise refusal("batches that are causal for some requests and not for others")
        if len(self.layer_names) != len(self._plans.by_impl):  # The V1 runner's drafters add layers to a made group.
            self._add_layers()
        self._plans.warm_up()  # Here, since every step of vLLM's warm-up may be a replay, in which no layer is called.
        return AttnHubMetadata(
            plans=self._plans,
            causal=common.causal,
            num_seqs=common.num_reqs,
            num_tokens=common.num_actual_tokens,
            max_q_len=int(common.max_query_len),
            max_kv_len=int(common.max_seq_len),
            cu_seqlens_q=common.query_start_loc,
            kv_lens=common.seq_lens,
            page_table=common.block_table_tensor,
            host_cu_seqlens_q=common.query_start_loc_cpu,
            host_kv_lens=common.seq_lens_cpu_upper_bound,
            mm_prefix_range_tensor=spans_of(common),
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> AttnHubMetadata:
        step = super().build_for_cudagraph_capture(common_attn_metadata)
        self._plans.prepare_capture(step)
        return step

    def update_draft_decode_metadata(self, metadata: AttnHubMetadata) -> None:
        """There is nothing to refresh: each pass over the layers plans from vLLM's buffers."""
