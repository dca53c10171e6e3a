"""One MLA layer. vLLM's layer absorbs the queries of a step's first sequences, and leaves the rest to be expanded."""

import weakref
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionType, MLAAttentionImpl

from attnhub.api.plan import Plan
from attnhub.core.spec import Spec
from attnhub.integrations import _mla
from attnhub.integrations.vllm._impl import SAMPLE_TOKENS, engine_options, fp8_dtype
from attnhub.integrations.vllm._metadata import AttnHubMLAMetadata
from attnhub.integrations.vllm._plans import Kind
from attnhub.integrations.vllm._refusals import check_layer, refusal


class AttnHubMLAImpl(MLAAttentionImpl):
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: _mla.Projection,
        **unknown: Any,
    ) -> None:
        self.dtype = torch.get_default_dtype()
        check_layer(self.dtype, kv_cache_dtype, unknown)
        if attn_type != AttentionType.DECODER:
            raise refusal(f"MLA layers of type {attn_type}")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_lora_rank, self.qk_head_dim, self.v_head_dim = kv_lora_rank, qk_head_dim, v_head_dim
        self.kv_b_proj, self.kv_cache_dtype, self.fp8 = kv_b_proj, kv_cache_dtype, fp8_dtype(kv_cache_dtype)
        self.kinds: weakref.WeakSet[Kind] = weakref.WeakSet()

    def mask(self, causal: bool) -> dict[str, Any]:
        return {"causal": causal}

    def spec(self, page_size: int) -> Spec:
        """Of the absorbed form."""
        return Spec(
            q_heads=self.num_heads,
            kv_heads=1,
            head_dim=self.head_size,
            value_dim=self.kv_lora_rank,
            dtype=self.dtype,
            kv_dtype=self.fp8 or self.dtype,
            page_size=page_size,
            layout="HND",
            scale=float(self.scale),
            **engine_options(),
        )

    def can_run(self, layer: Any) -> bool:
        return layer.kv_cache.numel() > 0

    def _typed(self, kv_cache: torch.Tensor) -> torch.Tensor:
        return kv_cache.view(self.fp8) if self.fp8 else kv_cache

    def _absorbed(self, kv_cache: torch.Tensor, layer: Any) -> dict[str, Any]:
        """A plan's arguments. The keys are the cache's rows and the values their first columns, under one scale."""
        k, scale = self._typed(kv_cache)[:, None], layer._k_scale if self.fp8 else None
        return {"k": k, "v": k[..., : self.kv_lora_rank], "k_scale": scale, "v_scale": scale}

    def warm_up(self, layer: Any, plan: Plan, device: torch.device) -> None:
        """Compile the cache write and `plan`'s kernels, for the real cache."""
        plan.warmup(self._warm_up_write(layer, device), **self._absorbed(layer.kv_cache, layer))

    def _warm_up_write(self, layer: Any, device: torch.device) -> torch.Tensor:
        """Returns sample queries."""
        q = torch.zeros(SAMPLE_TOKENS, self.num_heads, self.head_size, dtype=self.dtype, device=device)
        nowhere = torch.full((SAMPLE_TOKENS,), -1, dtype=torch.int64, device=device)
        rank = self.kv_lora_rank
        self._write(q[:, 0, :rank], q[:, :1, rank:], layer.kv_cache, nowhere, layer._k_scale)
        return q

    def _write(
        self, latent: torch.Tensor, rotated: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, scale: torch.Tensor
    ) -> None:
        tokens = len(slots)  # Piecewise graphs pad the rows and not the slots.
        parts = latent[:tokens, None], rotated[:tokens].reshape(tokens, 1, self.head_size - self.kv_lora_rank)
        _mla.write_rows(*parts, self._typed(cache)[:, :, None], slots, scale if self.fp8 else None)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor | None,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,  # Says that the scale is 1.
    ) -> None:
        for kind in self.kinds:  # With `enforce_eager`, the V1 runner's warm-up calls nothing else of the plugin.
            kind.warm_up()
        if slot_mapping is not None and kv_cache.numel():
            self._write(kv_c_normed, k_pe, kv_cache, slot_mapping.flatten(), k_scale)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: AttnHubMLAMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        """The absorbed form. Returns `[tokens, Hq, kv_lora_rank]`, and no LSE."""
        step = attn_metadata.decode
        plan = step.plans.by_impl[self].planned(step, self)
        q = _mla.concatenate(*q) if isinstance(q, tuple) else q
        return plan.run(q, **self._absorbed(kv_c_and_k_pe_cache, layer)), None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: AttnHubMLAMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """The expanded form. The new tokens are read from the cache, like the rest."""
        if output_scale is not None:
            raise refusal("quantising the output inside attention")
        plans = attn_metadata.decode.plans.by_impl[self].expanded
        out, scale = output.view(-1, self.num_heads, self.v_head_dim), k_scale if self.fp8 else None
        plans.run(attn_metadata.prompts, q, kv_c_and_k_pe_cache, self.kv_b_proj, out, scale)
