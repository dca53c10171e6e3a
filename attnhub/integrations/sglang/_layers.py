"""A model's attention layers, read once at start-up."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec

from attnhub.api.cache.ops import write_kv
from attnhub.api.plan import Plan
from attnhub.core.spec import FP8_DTYPES, Spec
from attnhub.core.tensors import Scale
from attnhub.integrations import _mla
from attnhub.integrations._invariance import INVARIANT_OPTIONS
from attnhub.integrations.sglang import _refusals

_SINKS = ("sinks", "attention_sink_bias", "softmax_offset")  # What models call them.
_WARMUP_TOKENS = 16


class Kind(NamedTuple):
    """Layers of one kind share a plan."""

    spec: Spec
    in_window_pool: bool  # The sliding-window pool numbers its slots in its own way.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    kind: int  # Its place in `Layers.kinds`.
    in_window_pool: bool
    k_cache: torch.Tensor  # [slots, 1, Hkv, D]: the pool as pages of one token, whatever SGLang's page size.
    v_cache: torch.Tensor
    k_scale: Scale
    v_scale: Scale
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None  # Only for the warm-up: the model passes them with each call.


class Expanded(NamedTuple):
    """The second attention module of an MLA layer, which has the first one's id and cache."""

    plans: _mla.ExpandedPlans
    parent: Any  # It holds the projection, which LoRA replaces after start-up.


class Layers:
    """`by_id` goes by SGLang's `layer_id`. Layers that share a cache have one id, and the scales of the first.

    `expanded` is empty unless every layer has that form. It is also empty in the deterministic mode, since the two
    forms round differently and the batch would decide which a token gets.
    """

    def __init__(self, runner: Any) -> None:
        self.kinds: list[Kind] = []
        self.by_id: dict[int, Layer] = {}
        self.expanded: dict[RadixAttention, Expanded] = {}
        self.is_mla, parents = runner.use_mla_backend, {}
        for parent, attention in _attention_modules(runner.model):
            _refusals.check_layer(attention)
            if self.is_mla and _is_expanded(parent, attention):
                parents[attention] = parent
                continue
            layer = self._read(runner, parent, attention)
            if self.by_id.setdefault(attention.layer_id, layer).kind != layer.kind:
                raise _refusals.refusal(f"layers of different kinds on the cache of layer {attention.layer_id}")
        if not all(kind.spec.causal for kind in self.kinds):
            _refusals.check_whole_prompts(runner)
        if len(parents) == len(self.by_id) and not any(kind.spec.batch_invariant for kind in self.kinds):
            make_plans = functools.cache(_mla.ExpandedPlans)
            for attention, parent in parents.items():
                own = self.by_id[attention.layer_id]
                spec, device = self.kinds[own.kind].spec, own.k_cache.device
                plans = make_plans(spec, attention.qk_head_dim, attention.v_head_dim, device)
                self.expanded[attention] = Expanded(plans=plans, parent=parent)

    def _read(self, runner: Any, parent: torch.nn.Module, attention: RadixAttention) -> Layer:
        pool = runner.token_to_kv_pool
        k_cache, v_cache = pool.get_kv_buffer(attention.layer_id)
        in_window_pool = isinstance(pool, SWAKVPool) and pool.layers_mapping[attention.layer_id][1]
        kind = Kind(_spec(runner, attention, k_cache.dtype), in_window_pool)
        if kind not in self.kinds:
            self.kinds.append(kind)
        # A checkpoint's scales are loaded for any cache. SGLang itself writes an MLA cache without them.
        scaled = k_cache.dtype in FP8_DTYPES and not self.is_mla
        return Layer(
            kind=self.kinds.index(kind),
            in_window_pool=in_window_pool,
            k_cache=k_cache[:, None],
            v_cache=v_cache[:, None],
            k_scale=attention.k_scale if scaled else None,
            v_scale=attention.v_scale if scaled else None,
            # Baichuan keeps its slopes beside the layer, and passes them to no backend on a GPU.
            alibi_slopes=getattr(parent, "alibi_slopes", None),
            sinks=next((getattr(parent, name) for name in _SINKS if hasattr(parent, name)), None),
        )

    def warm_up(self, plans: list[Plan]) -> None:
        """Compile what each layer's cache write and its plan, one per kind, will launch. No cache is written."""
        for layer in self.by_id.values():
            plan, k_cache, v_cache = plans[layer.kind], layer.k_cache, layer.v_cache
            spec = plan.spec
            scales: dict[str, Any] = {"k_scale": layer.k_scale, "v_scale": layer.v_scale}
            q, k, v = (
                k_cache.new_zeros((_WARMUP_TOKENS, *shape), dtype=spec.dtype)
                for shape in ((spec.q_heads, spec.head_dim), k_cache.shape[2:], v_cache.shape[2:])
            )
            nowhere = torch.full((_WARMUP_TOKENS,), -1, dtype=torch.int64, device=q.device)
            if self.is_mla:
                _mla.write_rows(v, k[..., spec.value_dim :], k_cache, nowhere, None)
            else:
                write_kv(k, v, k_cache, v_cache, nowhere, **scales)
            plan.warmup(q, k_cache, v_cache, alibi_slopes=layer.alibi_slopes, sinks=layer.sinks, **scales)


def _attention_modules(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, RadixAttention]]:
    """Each one with its parent. SGLang's wrapper of a transformers model keeps them in a plain dict."""
    for parent in model.modules():
        children = (*parent.children(), *getattr(parent, "attention_instances", {}).values())
        yield from ((parent, child) for child in children if isinstance(child, RadixAttention))


def _is_expanded(parent: torch.nn.Module, attention: RadixAttention) -> bool:
    """Only layers that are built on DeepSeek's let the backend choose their form."""
    return attention is getattr(parent, "attn_mha", None) and hasattr(parent, "dispatch_attn_forward_method")


def _spec(runner: Any, attention: RadixAttention, kv_dtype: torch.dtype) -> Spec:
    causal, reach = attention.attn_type == AttentionType.DECODER, attention.sliding_window_size
    invariant = get_exec().deterministic.enable_deterministic_inference
    return Spec(
        q_heads=attention.tp_q_head_num,
        kv_heads=attention.tp_k_head_num,
        head_dim=attention.qk_head_dim,
        value_dim=attention.v_head_dim,
        dtype=runner.dtype,
        kv_dtype=kv_dtype,
        page_size=1,
        causal=causal,
        scale=attention.scaling,
        softcap=attention.logit_cap or None,
        # SGLang's window leaves the query's own key out, as `window_size` does.
        window_size=None if reach in (None, -1) else (reach, 0 if causal else reach),
        attention_chunk=runner.attention_chunk_size if attention.use_irope else None,
        **(INVARIANT_OPTIONS if invariant else {}),
    )
