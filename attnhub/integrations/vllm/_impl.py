"""One attention layer: its cache write and its attention."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from attnhub.api.cache.ops import write_kv
from attnhub.api.plan import Plan
from attnhub.core.spec import Spec
from attnhub.integrations._invariance import INVARIANT_OPTIONS
from attnhub.integrations.vllm._metadata import AttnHubMetadata
from attnhub.integrations.vllm._plans import KindPlans
from attnhub.integrations.vllm._refusals import check_layer, refusal

SAMPLE_TOKENS = 16  # Enough for `Plan.warmup` to run a prefill as well as a decode.


def engine_options() -> dict[str, Any]:
    """The fields that vLLM's settings give every `Spec`."""
    return INVARIANT_OPTIONS if envs.VLLM_BATCH_INVARIANT else {}


def fp8_dtype(kv_cache_dtype: str) -> torch.dtype | None:
    """What the bytes of an FP8 cache hold."""
    if not kv_cache_dtype.startswith("fp8"):
        return None
    return torch.float8_e5m2 if kv_cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()


class Operands(NamedTuple):
    """What a layer passes on in every step. They are made once for each cache, since making a view is slow."""

    k_cache: Any  # None in an encoder, like `v_cache`.
    v_cache: Any
    scales: dict[str, Any]
    options: dict[str, Any]  # The scales, ALiBi slopes and sinks.


class AttnHubImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **unknown: Any,
    ) -> None:
        self.dtype = torch.get_default_dtype()  # vLLM sets it to the model's while it builds the layers.
        check_layer(self.dtype, kv_cache_dtype, unknown)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.logits_soft_cap, self.alibi_slopes, self.sinks = scale, logits_soft_cap, alibi_slopes, sinks
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name
        self.window, self.is_encoder = sliding_window, attn_type == AttentionType.ENCODER_ONLY
        self.fp8 = None if self.is_encoder else fp8_dtype(kv_cache_dtype)
        # vLLM measures memory with builders and a cache that it then drops, so both are held weakly.
        self.kinds: weakref.WeakSet[KindPlans] = weakref.WeakSet()
        self._cache: Callable[[], torch.Tensor | None] = lambda: None
        self._strides: list[tuple[int, ...]] = []  # Of the query, key, value and output, as the model passes them.

    def mask(self, causal: bool) -> dict[str, Any]:
        """The fields of a `Spec`. Without causality, vLLM's window reaches as far ahead as back."""
        if self.window is None:
            return {"causal": causal}
        return {"causal": causal, "window_size": (self.window - 1, 0 if causal else self.window - 1)}

    def spec(self, page_size: int) -> Spec:
        cache: dict[str, Any] = {"kv": "ragged"}
        if not self.is_encoder:
            cache = {"kv": "paged", "page_size": page_size, "layout": "HND", "kv_dtype": self.fp8}
        return Spec(
            q_heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=self.head_size,
            dtype=self.dtype,
            scale=float(self.scale),
            softcap=self.logits_soft_cap or None,
            alibi=self.alibi_slopes is not None,
            sinks=self.sinks is not None,
            **self.mask(causal=not self.is_encoder),
            **cache,
            **engine_options(),
        )

    def can_run(self, layer: Any) -> bool:
        """False until vLLM has allocated the layer's cache."""
        return self.is_encoder or layer.kv_cache.numel() > 0

    def _bind(self, layer: Any, kv_cache: torch.Tensor, device: torch.device) -> None:
        k_cache = v_cache = slopes = None
        if not self.is_encoder:
            typed = kv_cache.view(self.fp8) if self.fp8 else kv_cache
            k_cache, v_cache = (half.detach() for half in typed.split(self.head_size, dim=-1))
        if self.alibi_slopes is not None:
            slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=device)
        scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.fp8 else {}
        options = {"alibi_slopes": slopes, "sinks": self.sinks, **scales}
        self._operands = Operands(k_cache=k_cache, v_cache=v_cache, scales=scales, options=options)
        self._cache = weakref.ref(kv_cache, self._drop_views)

    def _drop_views(self, _: object) -> None:
        self._operands = self._operands._replace(k_cache=None, v_cache=None)

    def warm_up(self, layer: Any, plan: Plan, device: torch.device) -> None:
        """Compile the cache write and `plan`'s kernels, for the real cache and the model's strides."""
        size = self.head_size
        heads = self.num_heads, self.num_kv_heads, self.num_kv_heads, self.num_heads
        strides = self._strides or [(each * size, size, 1) for each in heads]
        q, k, v, out = (
            torch.empty_strided((SAMPLE_TOKENS, each, size), stride, dtype=self.dtype, device=device).zero_()
            for each, stride in zip(heads, strides, strict=True)
        )
        nowhere = torch.full((SAMPLE_TOKENS,), -1, dtype=torch.int64, device=device)
        self.do_kv_cache_update(layer, k, v, layer.kv_cache, nowhere)
        if not self.is_encoder:
            k, v = self._operands.k_cache, self._operands.v_cache
        plan.warmup(q, k, v, out=out, **self._operands.options)

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if kv_cache is not self._cache():
            self._bind(layer, kv_cache, key.device)
        if self.is_encoder:
            return
        k_cache, v_cache, scales, _ = self._operands
        if (tokens := slot_mapping.shape[0]) != key.shape[0]:  # Piecewise graphs pad the rows and not the slots.
            key, value = key[:tokens], value[:tokens]
        write_kv(key, value, k_cache, v_cache, slot_mapping, layout="HND", **scales)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: AttnHubMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise refusal("quantising the output inside attention")
        if attn_metadata is None:
            self._dummy_run(query, key, value, output)
            return output
        if kv_cache is not self._cache():
            self._bind(layer, kv_cache, query.device)
        k_cache, v_cache, _, options = self._operands
        plan = attn_metadata.plans.by_impl[self].planned(attn_metadata, self)
        if self.is_encoder:
            return plan.run(query, key, value, out=output, **options)
        return plan.run(query, k_cache, v_cache, out=output, **options)

    def _dummy_run(self, *tensors: torch.Tensor) -> None:
        """A run with no attention. With `enforce_eager`, the V1 runner's warm-up has no other."""
        if all(each is not None for each in tensors):  # A layer that shares a cache may get no key or value.
            self._strides = [each.stride() for each in tensors]
        for kind in self.kinds:
            kind.warm_up()
        tensors[-1].zero_()
