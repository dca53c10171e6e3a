"""Chunked local attention (Llama 4), in which a query sees only the keys of its own chunk.

Shared pages are not looked for under `attention_chunk`, so it is kept for steps whose queries may lie in two chunks.
"""

import dataclasses
from typing import Any

import torch
from vllm.config import VllmConfig

from attnhub.api.plan import Plan
from attnhub.core.spec import Spec
from attnhub.integrations.vllm._metadata import AttnHubMetadata
from attnhub.integrations.vllm._plans import KindPlans, graph_shape


class ChunkPlans(KindPlans):
    """Its own plans have no chunks. They serve sequences that end in their first chunk, and decodes."""

    def __init__(self, layer: Any, spec: Spec, config: VllmConfig, device: torch.device) -> None:
        super().__init__(layer, spec, config, device)
        self._chunk, self._page_size = layer.attention_chunk_size, spec.page_size or 1
        self._masked = KindPlans(layer, dataclasses.replace(spec, attention_chunk=self._chunk), config, device)

    def _warm_up(self) -> None:
        super()._warm_up()
        self._masked._warm_up()

    def _unmasked(self, step: AttnHubMetadata, max_q_len: int | None, max_kv_len: int) -> AttnHubMetadata | None:
        """A step that gives the same result without the mask, if there is one for these bounds."""
        if max_kv_len <= self._chunk:
            return step
        # Batch invariance is promised for keys at the same positions.
        if max_q_len != 1 or self._chunk % self._page_size or self._spec.batch_invariant:
            return None
        return _last_chunks(step, self._chunk, self._chunk // self._page_size)

    def _unmasked_in_graph(self, step: AttnHubMetadata) -> AttnHubMetadata | None:
        shape = graph_shape(step, self._config)
        return self._unmasked(step, shape.max_q_len, shape.pages * self._page_size)

    def prepare_capture(self, step: AttnHubMetadata) -> None:
        if unmasked := self._unmasked_in_graph(step):
            super().prepare_capture(unmasked)
        else:
            self._masked.prepare_capture(step)

    def _plan_graph(self, step: AttnHubMetadata) -> Plan:
        unmasked = self._unmasked_in_graph(step)
        return super()._plan_graph(unmasked) if unmasked else self._masked._plan_graph(step)

    def _plan_eager(self, step: AttnHubMetadata) -> Plan:
        unmasked = self._unmasked(step, step.max_q_len, step.max_kv_len)
        return super()._plan_eager(unmasked) if unmasked else self._masked._plan_eager(step)


def _last_chunks(step: AttnHubMetadata, chunk: int, pages: int) -> AttnHubMetadata:
    """Each sequence cut to the chunk of its last key. A chunk has `pages` pages."""
    kv_lens, table, hint = step.kv_lens[: step.num_seqs], step.page_table[: step.num_seqs], step.host_kv_lens
    passed = (kv_lens - 1).clamp_(min=0) // chunk
    columns = torch.arange(pages, device=table.device).add(passed[:, None], alpha=pages)
    return dataclasses.replace(
        step,
        max_kv_len=chunk,
        kv_lens=kv_lens.sub(passed, alpha=chunk),
        page_table=table.gather(1, columns.clamp_(max=table.shape[1] - 1)),
        host_kv_lens=None if hint is None else (hint - 1).fmod_(chunk).add_(1),
    )
