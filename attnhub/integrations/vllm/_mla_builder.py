"""Divides a step of an MLA model between the absorbed form and the expanded one."""

import dataclasses
from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from attnhub.core.spec import Spec
from attnhub.integrations import _mla
from attnhub.integrations.vllm._builder import AttnHubBuilder
from attnhub.integrations.vllm._metadata import AttnHubMLAMetadata
from attnhub.integrations.vllm._plans import KindPlans, most_decode_queries
from attnhub.integrations.vllm._refusals import has_spans, refusal


class MLAKindPlans(KindPlans):
    """Adds an eager plan for decodes and drafts, which are all that most steps absorb, and the expanded form's."""

    def __init__(self, layer: Any, spec: Spec, config: VllmConfig, device: torch.device) -> None:
        super().__init__(layer, spec, config, device, decode_q_len=1 + config.num_speculative_tokens)
        if not spec.batch_invariant:
            self.expanded = _mla.ExpandedPlans(spec, layer.impl.qk_head_dim, layer.impl.v_head_dim, device)

    def _warm_up(self) -> None:
        super()._warm_up()
        if not self._spec.batch_invariant:
            self.expanded.warm_up()


class AttnHubMLABuilder(AttnHubBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # A graph holds the absorbed form alone.
    _kind_plans = MLAKindPlans
    reorder_batch_threshold = _mla.BREAK_EVEN_QUERIES  # The V1 runner then puts the sequences to absorb first.

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        # vLLM sets memory aside for the projection of this many keys. The joined keys take nearly as much again.
        self._max_keys = min(layer.chunked_prefill_workspace_size // 2, _mla.MAX_KEYS)
        # The two forms round differently, and which of them a token gets depends on the batch.
        self._expands = not envs.VLLM_BATCH_INVARIANT

    def _check(self, layer: Any) -> None:
        if not isinstance(layer, MLAAttention):  # Such a layer reads the metadata of vLLM's own backends.
            raise refusal(f"MLA layers of type {type(layer).__name__}")
        if has_spans(self.vllm_config):
            raise refusal("spans of a prompt that attend both ways in MLA layers")

    def build(  # type: ignore[override]
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> AttnHubMLAMetadata:
        step, most = self._describe(common_attn_metadata), most_decode_queries(self.vllm_config)
        if step.max_q_len <= most or step.host_kv_lens is None or not (step.causal and self._expands):
            return AttnHubMLAMetadata.of(step, absorbed=step, prompts=[])
        offsets = step.host_cu_seqlens_q.numpy()[: step.num_seqs + 1]
        q_lens, kv_lens = np.diff(offsets), step.host_kv_lens.numpy()[: step.num_seqs]
        first = _first_expanded(q_lens, kv_lens, most)
        if first == step.num_seqs:
            return AttnHubMLAMetadata.of(step, absorbed=step, prompts=[])
        # With adaptive verification, the device may give a sequence more drafts than the host's estimate.
        longest = max(int(q_lens[:first].max(initial=0)), 1 + self.vllm_config.num_speculative_tokens)
        absorbed = dataclasses.replace(step, num_seqs=first, num_tokens=int(offsets[first]), max_q_len=longest)
        lengths = q_lens[first:].tolist(), kv_lens[first:].tolist()
        prompts = _mla.split_prompts(*lengths, step.page_table[first:], self.kv_cache_spec.block_size, self._max_keys)
        return AttnHubMLAMetadata.of(step, absorbed=absorbed, prompts=prompts)

    def build_for_cudagraph_capture(  # type: ignore[override]
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> AttnHubMLAMetadata:
        step = self._describe(common_attn_metadata)
        self._plans.prepare_capture(step)
        return AttnHubMLAMetadata.of(step, absorbed=step, prompts=[])


def _first_expanded(q_lens: np.ndarray, kv_lens: np.ndarray, most_decode: int) -> int:
    """The sequence from which on expanding saves the most, or the number of sequences if it saves nothing.

    Expanding takes exact lengths on the host. Those of a sequence that may be verifying drafts are only bounds.
    """
    savings = _mla.expansion_savings(q_lens, kv_lens)
    savings[((q_lens <= most_decode) & (kv_lens > q_lens)) | (kv_lens < q_lens)] = -np.inf
    return len(savings) - int(np.append(0, savings[::-1].cumsum()).argmax())
