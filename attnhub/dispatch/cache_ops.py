"""Picks the backend for a cache operation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnhub.backends.base import Backend
from attnhub.core import hardware
from attnhub.core.cache_calls import CacheCall, RopePadded, RopeWrite, WriteKv
from attnhub.core.hardware import Hardware
from attnhub.core.support import FEATURES, Refusal, runs_on
from attnhub.core.tensors import per_head
from attnhub.dispatch import registry, select, trust


def _automatic(cls: type[Backend], on: Hardware) -> bool:
    """Only trusted code is picked unasked, since a wrong write stays in the cache."""
    return cls.trusted and any(
        runs_on(row, on) and (cls.rank if row.rank is None else row.rank) > 0 for row in cls.rows
    )


def _per_head(call: CacheCall) -> bool:
    write = call.write if isinstance(call, RopeWrite) else call
    return isinstance(write, WriteKv) and (per_head(write.k_scale) or per_head(write.v_scale))


def _refuse_scales(cls: type[Backend], call: CacheCall) -> Refusal | None:
    if _per_head(call) and not any("head_scales" in row.features for row in cls.rows):
        return Refusal(f"does not support {FEATURES['head_scales']}", "pass one scale, or use another backend")
    return None


def _describe(call: CacheCall) -> dict[str, Any]:
    """What a kernel for `call` is specialised on, as the fields of a conformance case."""
    if isinstance(call, RopeWrite):
        rope = {"q_heads": call.q.shape[1], "interleaved": bool(call.interleaved), "rotary_dim": 2 * call.cos.shape[1]}
        return _describe(call.write) | rope
    if isinstance(call, WriteKv):
        scales = [type(x) is float for x in (call.k_scale, call.v_scale) if x is not None]
        return {
            "dtype": call.k.dtype,
            "kv_dtype": call.k_cache.dtype,
            "kv_heads": call.k.shape[1],
            "head_dim": call.k.shape[2],
            "value_dim": call.v.shape[2],
            "layout": call.layout,
            "scales": "heads" if _per_head(call) else "none" if not scales else "float" if all(scales) else "tensor",
        }
    if isinstance(call, RopePadded):
        return {
            "dtype": call.xq.dtype,
            "q_heads": call.xq.shape[-2],
            "kv_heads": call.xk.shape[-2],
            "head_dim": call.xq.shape[-1],
            "groups": min(call.xq.shape[2], 2) if call.xq.ndim == 5 else 0,
            "adjacents": bool(call.rope.adjacents),
            "internal_dtype": call.rope.internal_dtype,
        }
    return {"dtype": call.out.dtype, "head_dim": call.out.shape[-1]}


class Bound(NamedTuple):
    run: Callable[..., None]
    settled: bool  # Whether the choice may be kept.
    backend: type[Backend]


def bind(op: str, call: CacheCall, device: torch.device, name: str | None) -> Bound:
    """The function that runs calls like `call`. Or raise `Unsupported`.

    `ATTNHUB_BACKEND` is there to choose attention, so it counts here only if that backend offers the operation.
    """
    on, named = hardware.detect(device), select.named_backend(name)
    offering = sorted((cls for cls in registry.backends().values() if op in cls.cache_ops), key=lambda cls: -cls.rank)
    if named and (name is not None or named in offering):
        candidates = [named]
    else:
        candidates = [cls for cls in offering if _automatic(cls, on)]
    refused, settled = [], True
    for cls in candidates:
        if cls in offering:
            refusal = registry.unavailable(cls, on) or _refuse_scales(cls, call)
            if not refusal and cls is not named:
                refusal = trust.objection(cls, on, device, {op}) or trust.check_cache_op(
                    cls, device, op, _describe(call)
                )
                settled = settled and refusal is not trust.CAPTURING
            outcome = refusal or cls.bind_cache_op(op, call)
        else:
            outcome = Refusal(f"has no {op}", f"leave backend out, or use {', '.join(c.name for c in offering)}")
        if not isinstance(outcome, Refusal):
            return Bound(outcome, settled, cls)
        refused.append(select.Candidate(cls.name, False, *outcome))
    raise select.refused_by_all(op, on, refused)
