"""Attention from torch's own operators: every option, on any device.

`update` divides the step into sub-batches (`schedule`). `run` uses torch's CUDA FlashAttention where that fits
(`flash`), and otherwise sends each sub-batch to a path of its own (`router`).
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

from attnhub.backends.base import Backend, Result, Setup, SparseRun
from attnhub.backends.torch import flash, fused, sparse
from attnhub.backends.torch.cache import OPS
from attnhub.backends.torch.layer import LayerArgs, factor
from attnhub.backends.torch.memory import CacheRows
from attnhub.backends.torch.queries import query_keys
from attnhub.backends.torch.router import Router
from attnhub.backends.torch.schedule import Schedule, spans_of
from attnhub.core.cache_calls import CACHE_OPS, CacheCall
from attnhub.core.hardware import PLATFORMS, Hardware
from attnhub.core.spec import DTYPES, FP8_DTYPES, KV_KINDS, LAYOUTS, MAX_HEAD_DIM, Spec
from attnhub.core.step import Step
from attnhub.core.support import Support
from attnhub.core.tensors import Extras, per_head

_FEATURES = (
    *("causal", "non_causal", "window_left", "window_right", "attention_chunk"),
    *("softcap_tanh", "softcap_softsign", "alibi", "sinks", "any_scale", "float_scales", "tensor_scales"),
    *("lse", "num_splits", "batch_invariant", "any_strides"),
    *("key_ranges", "tree_mask", "head_scales", "sequence_slopes"),
)


def _by_platform(row: Support) -> tuple[Support, Support]:
    """`row` for every platform but Ascend, and for Ascend without the FP8 formats that torch_npu has no type for."""
    return (
        dataclasses.replace(row, platforms=set(row.platforms) - {"ascend"}),
        dataclasses.replace(row, platforms=("ascend",), fp8=(torch.float8_e4m3fn, torch.float8_e5m2)),
    )


class TorchBackend(Backend):
    name = "torch"
    rank = 10
    trusted = True
    evidence = "run on x86-64 CPUs and an H100"
    cache_ops = CACHE_OPS
    _last_resort = True
    rows = _by_platform(
        Support(
            platforms=PLATFORMS,
            dtypes=DTYPES,
            fp8=FP8_DTYPES,
            kv=KV_KINDS,
            layouts=LAYOUTS,
            head_dims=range(1, MAX_HEAD_DIM + 1),
            value_dims=range(1, MAX_HEAD_DIM + 1),
            features=_FEATURES,
            needs=("host_lens",),
        )
    )
    _sparse_rows = _by_platform(sparse.ROW)

    @classmethod
    def probe(cls) -> dict[str, str]:
        return {"torch": str(torch.__version__)}

    @classmethod
    def proven_on(cls, hardware: Hardware) -> bool:
        return hardware.arch == "sm90" or hardware.name.lower() in ("x86_64", "amd64")

    @classmethod
    def detail(cls, spec: Spec, hardware: Hardware, row: Support) -> str:
        if flash.fits(spec, hardware) and flash.operator() and spec.softmax_scale > 0:
            return "torch's FlashAttention"
        is_fused = hardware.platform == "cpu" and fused.kernel_for(spec)
        return "torch's fused CPU attention, in tiles" if is_fused else "matrix products, in tiles"

    @classmethod
    def bind_cache_op(cls, op: str, call: CacheCall) -> Callable[..., None]:
        return OPS[op]

    @classmethod
    def _bind_sparse(cls, spec: Spec, *arguments: object, **named: object) -> SparseRun:
        return functools.partial(sparse.run, spec)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._router = Router(self.spec, self.device)
        self._forward = flash.operator() if flash.fits(self.spec, self.hardware) else None
        self._autocast = self.device.type if torch.amp.is_autocast_available(self.device.type) else None

    def update(self, step: Step) -> None:
        step = step.live
        own = query_keys(step) if step.meta.masks else None
        spans = spans_of(step, own)
        self._fully_masked = None  # Rows that are computed with a neighbour's keys, and must be cleared.
        if own is not None and own.fully_masked.any():
            self._fully_masked = step.upload(np.flatnonzero(own.fully_masked)).long()
        if self.spec.kv == "paged":
            _ = step.page_map  # Uploaded now, since `run` may be captured.
        self._zero_from = int(step.host_q_lens.sum())  # The output's rows after the last sequence.
        if spans.queries.sum() < self._zero_from:
            self._zero_from = 0  # No path writes a fully masked row, so all rows start at zero.
        self._schedule = self._rest = Schedule(step, spans, self._router.budget.gather, own)
        self._flash = flash.Flash(self._forward, step, spans) if self._forward and self._schedule.subs else None
        if self._flash:
            self._rest = Schedule(step, self._flash.rest, self._router.budget.gather)

    def _forget_step(self) -> None:
        """The schedules hold an address for every live key."""
        for name in ("_schedule", "_rest", "_flash", "_fully_masked"):
            vars(self).pop(name, None)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        if self._autocast and torch.is_autocast_enabled(self._autocast):
            with torch.autocast(self._autocast, enabled=False):  # Under it, even `cat` refuses the other 16-bit dtype.
                return self.run(q, k, v, out, extras)
        spec, sinks = self.spec, extras.sinks
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32) if spec.return_lse or sinks is not None else None
        if self._zero_from < out.shape[0]:
            out[self._zero_from :] = 0
        slopes = None if extras.alibi_slopes is None else extras.alibi_slopes.float()
        scale = spec.softmax_scale * factor(extras.k_scale)
        lse_error = None if sinks is None else q.new_zeros(q.shape[:2], dtype=torch.float32)
        keys, values = CacheRows(k, spec.layout), CacheRows(v, spec.layout)
        args = LayerArgs(q=q, k=keys, v=values, out=out, lse=lse, scale=scale, slopes=slopes, lse_error=lse_error)
        if self._flash and isinstance(scale, float) and scale > 0:
            in_place = self._flash.in_place(args)
            self._flash.run(args, in_place)
            if not in_place:
                self._router.run(self._rest, args)
        else:
            self._router.run(self._schedule, args)
        if self._fully_masked is not None:
            for result, nothing in ((out, 0), (lse, -torch.inf), (lse_error, 0)):
                if result is not None:
                    result.index_fill_(0, self._fully_masked, nothing)
        if extras.v_scale is not None:
            (out.unflatten(1, (spec.kv_heads, -1)) if per_head(extras.v_scale) else out).mul_(factor(extras.v_scale))
        if sinks is not None:
            assert lse is not None and lse_error is not None
            # The clamp gives a fully masked row under a sink of -inf the weight 0, and not NaN.
            margin = lse_error.add_(lse - sinks.float().clamp(min=torch.finfo(torch.float32).min))
            out.mul_(margin.sigmoid_()[..., None])
            lse = lse.logaddexp(sinks.float()) if spec.return_lse else None
        return out, lse
