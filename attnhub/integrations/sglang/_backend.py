"""The attention backend: SGLang's calls for each step and for each layer."""

import functools
import logging
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec, get_spec

from attnhub.api.cache.ops import write_kv
from attnhub.integrations import _mla
from attnhub.integrations._releases import release_warning
from attnhub.integrations.sglang import _refusals
from attnhub.integrations.sglang._gather import Branches
from attnhub.integrations.sglang._layers import Layer, Layers
from attnhub.integrations.sglang._masks import DraftTree, ImageSpans
from attnhub.integrations.sglang._plans import EagerPlans, GraphPlans, Slots

logger = logging.getLogger(__name__)


@functools.cache
def warn_of_release() -> None:
    if warning := release_warning("sglang"):
        logger.warning(warning)


def _is_prefill(mode: Any) -> bool:
    return mode.is_extend() and not (mode.is_target_verify() or mode.is_draft_extend_v2())


def _take_image_spans(runner: Any) -> ImageSpans | None:
    if not _refusals.prefills_images(runner):
        return None
    if spans := ImageSpans.of(runner.model):
        _refusals.check_whole_images(runner)
    runner.model.prepare_attn_masks = lambda *args, **kwargs: None  # It would warn that images are left causal.
    return spans


class AttnHubBackend(AttentionBackend):
    """Serves one model runner. A drafter has one more for each step of its decode, numbered by `draft_step` from 1."""

    needs_cpu_seq_lens = False
    extend_dummy_seqs_capped_by_req_pool = True

    def __init__(self, runner: Any, draft_step: int = 0) -> None:
        warn_of_release()
        _refusals.check_engine(runner)
        # SGLang reads these three.
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.max_context_len = runner.model_config.context_len

        self._draft_step, self._layers = draft_step, Layers(runner)
        has_window_pool = any(kind.in_window_pool for kind in self._layers.kinds)
        mapping = self.token_to_kv_pool.full_to_swa_index_mapping if has_window_pool else None
        topk = get_spec().speculative_eagle_topk or 1
        branches = Branches(number=topk, stride=get_spec().speculative_num_steps) if draft_step else Branches()
        self._slots = Slots(req_to_token=self.req_to_token_pool.req_to_token, full_to_window=mapping, branches=branches)
        drafts = None if runner.is_draft_worker else get_spec().speculative_num_draft_tokens
        self._verify_mask = self._make_verify_mask(drafts, is_read=topk > 1) if drafts else None
        self._tree = DraftTree(self._verify_mask.buffer, drafts) if drafts and self._verify_mask and topk > 1 else None
        if self._tree and any(layer.alibi_slopes is not None for layer in self._layers.by_id.values()):
            raise _refusals.refusal("draft trees with ALiBi", "Pass --speculative-eagle-topk 1")
        self._images = _take_image_spans(runner)
        self._make_eager_plans(runner, drafts)
        self._decode_graph: GraphPlans  # Also for a draft's verify and extend.
        self._prefill_graph: GraphPlans | None = None
        self.forward_metadata: EagerPlans | GraphPlans = self._eager
        self.prompts: list[_mla.Prompts] = []  # The step's sequences, if MLA layers are to expand it.

    def _make_eager_plans(self, runner: Any, drafts: int | None) -> None:
        """One set serves any step. MLA's decodes and verifies, trees and steps with images have their own.

        A workspace belongs to a stream, so they warm up on the one that the overlap scheduler runs the model on.
        """
        device, make = torch.get_device_module(runner.device), functools.partial(EagerPlans, self._layers, self._slots)
        device.synchronize()
        with device.stream(runner.forward_stream):
            self._eager = make()
            self._eager_decode = make(max_q_len=drafts or 1) if self._layers.is_mla else self._eager
            self._eager_verify = make(self._tree, max_q_len=drafts) if self._tree else self._eager_decode
            self._eager_images = make(self._images) if self._images else self._eager
            for each in {layer.plans for layer in self._layers.expanded.values()}:
                each.warm_up()
        device.synchronize()

    def _make_verify_mask(self, tokens: int, is_read: bool) -> VerifyMask:
        """It covers the drafts alone. Without it, SGLang would fill one as long as the contexts, even for a chain."""
        table = self._slots.req_to_token
        seqs = 2 * len(table)  # As many as an eager plan takes.
        buffer = table.new_ones(seqs * tokens * tokens, dtype=torch.bool)
        return VerifyMask(buffer=buffer, mode=TreeMaskMode.QLEN_ONLY, max_bs=seqs, is_read=is_read)

    @property
    def verify_mask(self) -> VerifyMask | None:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """A tree is read only after this call: inside the graph, or as the eager step begins."""

    def init_forward_metadata(self, forward_batch: Any) -> None:
        batch, mode, plans = forward_batch, forward_batch.forward_mode, self._eager
        if mode.is_idle():
            return
        if mode.is_decode():
            plans = self._eager_decode
            plans.update(batch, extra=self._draft_step)
        elif mode.is_target_verify():
            plans, q_len, device = self._eager_verify, batch.spec_info.draft_token_num, batch.seq_lens.device
            offsets = torch.arange(0, (batch.batch_size + 1) * q_len, q_len, dtype=torch.int32, device=device)
            plans.update(batch, q_len, cu_seqlens_q=offsets, q_lens_hint=[q_len] * batch.batch_size, max_q_len=q_len)
        elif (on_host := batch.extend_seq_lens_cpu) is None:
            plans.update(batch, 0, q_lens=batch.extend_seq_lens)
        else:
            hint = [*on_host, *[0] * (batch.batch_size - len(on_host))]  # 0.5.17 pads only the device's lengths.
            queries = {"q_lens": batch.extend_seq_lens}
            if self._images and self._images.load(batch):
                offsets = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
                plans, queries = self._eager_images, {"cu_seqlens_q": offsets}
            plans.update(batch, 0, **queries, q_lens_hint=hint, max_q_len=max([1, *hint]))
        self._begin_step(plans, batch)
        if self._layers.expanded and _is_prefill(mode):
            self.prompts = self._prompts_to_expand(batch)

    def _prompts_to_expand(self, batch: Any) -> list[_mla.Prompts]:
        """SGLang runs a whole step in one form. Expanding takes the lengths on the host."""
        if batch.extend_seq_lens_cpu is None or batch.extend_prefix_lens_cpu is None:
            return []
        q_lens = np.array(batch.extend_seq_lens_cpu)
        kv_lens = q_lens + np.array(batch.extend_prefix_lens_cpu)
        if _mla.expansion_savings(q_lens, kv_lens).sum() <= 0:
            return []
        table = self._slots.req_to_token[batch.req_pool_indices[: len(q_lens)], : int(kv_lens.max())]
        return _mla.split_prompts(q_lens.tolist(), kv_lens.tolist(), table, page_size=1, max_keys=_mla.MAX_KEYS)

    def _begin_step(self, plans: EagerPlans | GraphPlans, batch: Any) -> None:
        if not self._draft_step:  # A drafter's batch has all its steps' slots, until each step runs.
            plans.load_window_slots(batch.out_cache_loc)
        self.forward_metadata, self.prompts = plans, []

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        seqs = max_bs * self._slots.branches.number
        self._decode_graph = GraphPlans(
            self._layers,
            self._slots,
            self._tree,
            max_seqs=seqs,
            max_tokens=max_num_tokens,
            q_len=max_num_tokens // seqs,
        )

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        batch, mode = forward_batch, forward_batch.forward_mode
        if _is_prefill(mode):
            if self._prefill_graph is None:  # The first capture. Every batch is padded to its size.
                tokens = max(get_exec().graph.cuda_graph_config.prefill.bs)
                limits = {"max_seqs": batch.batch_size, "max_tokens": tokens}
                self._prefill_graph = GraphPlans(self._layers, self._slots, None, **limits, q_len=None)
            plans = self._prefill_graph
            plans.load(batch, extra=0)
            plans.update(batch.batch_size)  # 0.5.17 has no `init_forward_metadata_in_graph` for these graphs.
        else:
            plans = self._decode_graph
            assert plans.q_len
            plans.load(batch, extra=plans.q_len if mode.is_target_verify() else self._draft_step)
        self._begin_step(plans, batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if not _is_prefill(forward_batch.forward_mode):
            self._decode_graph.update(forward_batch.batch_size)

    def prepare_prefill_qkv(
        self,
        *,
        q: torch.Tensor,
        q_pe: torch.Tensor,
        kv_a: torch.Tensor,
        k_pe: torch.Tensor,
        positions: torch.Tensor,
        layer: Any,
        forward_batch: Any,
    ) -> tuple[torch.Tensor, None, None]:
        """An MLA layer calls this before an expanded step, in place of its own RoPE, cache write and projection.

        It returns no keys or values, since `forward` expands the new tokens from the cache, with the earlier ones.
        """
        if layer.rotary_emb is not None:
            q[..., layer.qk_nope_head_dim :], k_pe = layer.rotary_emb(positions, q_pe, k_pe)
        slots = forward_batch.out_cache_loc
        cache, tokens = self._loaded(layer.attn_mha).k_cache, len(slots)
        _mla.write_rows(kv_a[:tokens, None], k_pe[:tokens], cache, slots, None)
        return q, None, None

    def _loaded(self, layer: RadixAttention) -> Layer:
        if self.token_to_kv_pool.layer_transfer_counter is not None:
            self.token_to_kv_pool.get_kv_buffer(layer.layer_id)  # Waits while it is loaded from the host's cache.
        return self._layers.by_id[layer.layer_id]

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> torch.Tensor:
        """Write the layer's cache and attend. Returns `[tokens, Hq * Dv]`."""
        if others:
            _refusals.check_keywords(others)
        heads = layer.tp_q_head_num
        if forward_batch.forward_mode.is_idle():
            return q.new_zeros(q.shape[0], heads * layer.v_head_dim)
        step, own, pool = self.forward_metadata, self._loaded(layer), self.token_to_kv_pool
        k_cache, v_cache, k_scale, v_scale = own.k_cache, own.v_cache, own.k_scale, own.v_scale
        if save_kv_cache and k is not None and v is not None:
            slots = forward_batch.out_cache_loc
            if own.in_window_pool:
                known = step.window_slots
                slots = pool.translate_loc_from_full_to_swa(slots) if known is None else known[: k.shape[0]]
            if self._layers.is_mla:
                _mla.write_rows(v, k[..., layer.v_head_dim :], k_cache, slots, None)
            else:
                write_kv(k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale)
        q, out = q.reshape(-1, heads, layer.qk_head_dim), forward_batch._attn_output  # A prefill graph's own buffer.
        if out is not None:
            out = out.view(-1, heads, layer.v_head_dim)
        if self.prompts and (expanded := self._layers.expanded.get(layer)):
            out = q.new_empty(len(q), heads, layer.v_head_dim) if out is None else out
            expanded.plans.run(self.prompts, q, k_cache[:, 0], expanded.parent.kv_b_proj, out)
            return out.flatten(1)
        out = step.plans[own.kind].run(
            q, k_cache, v_cache, out=out, alibi_slopes=own.alibi_slopes, sinks=sinks, k_scale=k_scale, v_scale=v_scale
        )
        return out.flatten(1)

    forward_decode = forward_extend = forward
