"""Spans of a prompt that attend both ways, such as Gemma's images.

Only a step with a query inside a span runs with `key_ranges`, under which shared pages are not looked for. Such a step
is never replayed from a full graph.
"""

import dataclasses
import inspect
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from attnhub.api.plan import Plan
from attnhub.core.spec import Spec
from attnhub.integrations._spans import key_ranges, span_table
from attnhub.integrations.vllm._metadata import AttnHubMetadata
from attnhub.integrations.vllm._plans import KindPlans
from attnhub.integrations.vllm._refusals import has_spans

# In 0.26 a layer has no such argument. Its attribute of that name does not say whether spans apply: Gemma 3's is False.
_LAYERS_OPT_OUT = "use_mm_prefix" in inspect.signature(Attention.__init__).parameters


def spans_of(common: CommonAttentionMetadata) -> torch.Tensor | None:
    """The `span_table` of the spans that hold some query of the step, if any does."""
    # A sequence's only query has no key ahead of it.
    if not common.mm_req_doc_ranges or common.max_query_len <= 1 or not common.causal:
        return None
    spans = [(seq, start, last + 1) for seq, own in common.mm_req_doc_ranges.items() for start, last in own]
    if spans and common.seq_lens_cpu_upper_bound is not None:  # It is exact for a prompt, and only those have spans.
        offsets, kv_lens = common.query_start_loc_cpu.tolist(), common.seq_lens_cpu_upper_bound.tolist()
        spans = [
            (seq, start, end)
            for seq, start, end in spans
            if start < kv_lens[seq] and end > kv_lens[seq] - (offsets[seq + 1] - offsets[seq])
        ]
    return async_tensor_h2d(span_table(spans), device=common.seq_lens.device) if spans else None


class SpanPlans(KindPlans):
    """Adds an eager plan for steps with spans, whose ranges hold the causal mask and the window too."""

    def __init__(self, layer: Any, spec: Spec, config: VllmConfig, device: torch.device) -> None:
        super().__init__(layer, spec, config, device)
        self._takes_spans, self._window_cuts_spans = self.traits(layer)
        self._ranged = self._ranged_plan() if self._takes_spans and has_spans(config) else None

    @staticmethod
    def traits(layer: Any) -> tuple[bool, ...]:
        causal_only = layer.impl.is_encoder or (_LAYERS_OPT_OUT and not layer.use_mm_prefix)
        return not causal_only, layer.mm_prefix_clamp_sliding_window

    def _ranged_plan(self) -> Plan:
        return Plan(dataclasses.replace(self._spec, causal=False, window_size=None, key_ranges=True), self._device)

    def _warm_up(self) -> None:
        super()._warm_up()
        if self._ranged:
            self._layer.impl.warm_up(self._layer, self._ranged, self._device)

    def _plan_eager(self, step: AttnHubMetadata) -> Plan:
        spans = step.mm_prefix_range_tensor
        if spans is None or not self._takes_spans:
            return super()._plan_eager(step)
        # A model's own code may bring spans that its config does not announce.
        plan = self._ranged = self._ranged or self._ranged_plan()
        ranges = key_ranges(
            spans,
            cu_seqlens_q=step.cu_seqlens_q[: step.num_seqs + 1],
            kv_lens=step.kv_lens[: step.num_seqs],
            tokens=step.num_tokens,
            window=self._layer.impl.window,
            window_cuts_spans=self._window_cuts_spans,
        )
        plan.update(step.eager_batch("paged", key_ranges=ranges))
        return plan
