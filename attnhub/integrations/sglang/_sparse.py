"""Sparse MLA. SGLang's indexer needs what its DSA backend prepares, so this is that backend on attnhub's kernel."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

from attnhub.api.sparse.call import sparse
from attnhub.integrations._sparse_mla import WARMUP_TOKENS


class AttnHubSparseBackend(DeepseekSparseAttnBackend):
    """Every step is absorbed and takes the route of `flashmla_sparse`, on which the lists hold slots."""

    # MLA layers go by these names to choose what they pass. SGLang would set them to the plugin's.
    prefill_attention_backend_str = decode_attention_backend_str = property(lambda self: "dsa", lambda self, name: None)

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.dsa_prefill_impl = self.dsa_decode_impl = "flashmla_sparse"
        device = torch.get_device_module(runner.device)
        device.synchronize()
        with device.stream(runner.forward_stream):  # A workspace belongs to a stream.
            self._warm_up()
        device.synchronize()

    def _warm_up(self) -> None:
        cache = self.token_to_kv_pool.get_key_buffer(self.token_to_kv_pool.start_layer)
        for tokens in WARMUP_TOKENS:
            q = cache.new_zeros(tokens, self.num_q_heads, cache.shape[-1])
            lists = cache.new_full((tokens, self.dsa_index_topk), -1, dtype=torch.int32)
            self._forward_flashmla_sparse(q, cache, self.kv_lora_rank, lists, sm_scale=1.0)

    def set_dsa_prefill_impl(self, forward_batch: Any = None) -> None:
        self.use_mha = False

    def _forward_flashmla_sparse(
        self,
        q_all: torch.Tensor,
        kv_cache: torch.Tensor,
        v_head_dim: int,
        page_table_1: torch.Tensor,
        sm_scale: float,
        topk_length: torch.Tensor | None = None,  # Not needed: -1 pads a short list.
        attn_sink: torch.Tensor | None = None,
        allow_small_heads: bool = False,
    ) -> torch.Tensor:
        k = kv_cache[:, None]
        return sparse(q_all, k, k[..., :v_head_dim], page_table_1, scale=sm_scale, sinks=attn_sink)
