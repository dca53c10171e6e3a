"""xformers: its FlashAttention operators for packed and padded keys, and its Triton split-K kernel for pages."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import math
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common import caches
from attnhub.backends.common.vendor import VendorBackend, require
from attnhub.core.batch import Batch
from attnhub.core.cache_calls import CacheCall, RopePadded
from attnhub.core.errors import Unsupported
from attnhub.core.hardware import Hardware
from attnhub.core.spec import MAX_KV_LEN, Spec
from attnhub.core.step import Step, offsets
from attnhub.core.support import Refusal, Support, Usage
from attnhub.core.tensors import Extras

_GRID = 65535  # The most CTAs along a CUDA grid's second axis.

_CAUSAL = Support(
    label="memory_efficient_attention",
    platforms=("cuda",),
    archs=range(80, 1000),
    kv=("ragged", "padded"),
    head_dims=range(8, 257, 8),
    max_seqs=_GRID,
    features=("causal", "window_left", "sinks", "lse"),
    needs=("host_lens",),
    repairs=("empty_rows", "sinks"),
)
_PAGED = dataclasses.replace(
    _CAUSAL,
    label="triton_splitk",
    kv=("paged",),
    layouts=("NHD", "HND"),
    page_sizes=range(16, MAX_KV_LEN, 16),
    head_dims=(16, 32, 64, 128, 256, 512),
    max_q_len=16,
    features=("causal", "sinks", "lse", "num_splits"),
    needs=("host_lens", "uniform_q"),
)


def _installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


@contextlib.contextmanager
def _hiding_flash_attn_4() -> Iterator[None]:
    """xformers takes any package named `flash_attn` for FlashAttention 2, and fails to import if it is version 4's."""
    if "xformers.ops" in sys.modules or _installed("flash-attn") or not _installed("flash-attn-4"):
        yield
        return
    loaded = sys.modules.get("flash_attn")
    sys.modules["flash_attn"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["flash_attn"]
        if loaded is not None:
            sys.modules["flash_attn"] = loaded


def _library() -> tuple[ModuleType, str]:
    with _hiding_flash_attn_4():
        ops, version = require("xformers", "xformers.ops", ">=0.0.35,<0.0.37")
    if not hasattr(ops, "memory_efficient_attention_forward"):
        raise Unsupported(f"xformers {version} has no attention without `mslk`, which only PyTorch's wheel index has")
    return ops, version


@functools.cache
def _split_k(fmha: ModuleType, tile: int, splits: int | None) -> Any:
    """The paged operator. A page must hold whole tiles, which by default have 64 keys."""
    return type("SplitK", (fmha.triton_splitk.FwOp,), {"BLOCK_N": tile, "SPLIT_K": splits})


def _refuse_rope(call: RopePadded) -> Refusal | None:
    tensors = (call.xq, call.xk, call.xv, call.cache_k, call.cache_v, call.out_q)
    heads = call.xq.shape[2:-1].numel() + 2 * call.xk.shape[2:-1].numel()
    objections = {
        "has no kv_starts": call.sequences.kv_starts is not None,
        "needs tensors on an NVIDIA GPU": not call.xq.is_cuda,
        "needs one dtype and head size throughout": len({(x.dtype, x.shape[-1]) for x in tensors}) > 1,
        "needs a last stride of 1": any(x.stride(-1) != 1 for x in tensors),
        "needs caches whose sequences are one run of rows": any(
            len(x) > 1 and x.stride(0) != x.shape[1] * x.stride(1) for x in (call.cache_k, call.cache_v)
        ),
        "writes one KV head where xk's have stride 0": not call.xk.stride(-2) and bool(call.cache_k.stride(-2)),
        "uses 32-bit offsets, which wrap here": max(map(caches.span, tensors)) > 2**31,
        f"takes at most {_GRID:,} sequences and heads": max(len(call.sequences.kv_lens), heads) > _GRID,
    }
    return next((Refusal(reason, "use another backend") for reason, found in objections.items() if found), None)


def _rope_mask(call: RopePadded) -> Any:
    """The caller's own mask, or the fields of one that `rope_padded` reads."""
    if not isinstance(call.attn_bias, Batch):
        return call.attn_bias
    (cu_seqlens_q, kv_lens, _), lengths = call.sequences, call.attn_bias._meta.q
    size, tokens, padding = len(kv_lens), call.xq.shape[1], call.padding
    order = torch.arange(size + 1, dtype=torch.int32, device=kv_lens.device)
    if cu_seqlens_q is None or lengths is None:
        cu_seqlens_q, longest = order * (tokens // size), tokens // size
    else:
        longest = min(lengths.bound or tokens, padding) if lengths.host is None else lengths.longest
    return SimpleNamespace(
        q_seqinfo=SimpleNamespace(seqstart=cu_seqlens_q, seqstart_py=[0] * size + [tokens], max_seqlen=longest),
        k_seqinfo=SimpleNamespace(seqstart=order * padding, seqstart_py=[size * padding], seqlen=kv_lens),
    )


class XformersBackend(VendorBackend):
    name = "xformers"
    rank = 30
    evidence = "run on an H100 (xformers 0.0.35, without FlashAttention 3)"
    install = 'pip install ".[xformers]", which is 0.0.35'
    rows = (_CAUSAL, dataclasses.replace(_CAUSAL, features=("non_causal", "sinks", "lse")), _PAGED)
    cache_ops = ("rope_padded",)

    @classmethod
    def probe(cls) -> dict[str, str]:
        version = _library()[1]
        # If its extension does not load it only warns, and then refuses every GPU tensor.
        if cause := getattr(importlib.import_module("xformers._cpp_lib"), "_cpp_library_load_exception", None):
            raise Unsupported(f"xformers {version} was built for another torch or CUDA: {' '.join(str(cause).split())}")
        return {"xformers": version}

    @classmethod
    def supports(cls, spec: Spec, hardware: Hardware, usage: Usage) -> Support | Refusal:
        row = super().supports(spec, hardware, usage)
        if isinstance(row, Support) and spec.page_size and usage.max_seqs * spec.kv_heads > _GRID:
            return Refusal(f"takes at most {_GRID:,} KV heads over all sequences", "split the batch")
        return row

    @classmethod
    def refuse_cache(cls, spec: Spec, row: Support, k: torch.Tensor, v: torch.Tensor) -> Refusal | None:
        if spec.kv == "ragged":
            return None
        k, v = caches.as_nhd(k, spec.layout), caches.as_nhd(v, spec.layout)
        if spec.page_size and max(k.stride(2), v.stride(2)) * spec.kv_heads >= 2**31:
            return Refusal("finds a paged cache's heads by 32-bit offsets", "use a contiguous cache")
        return caches.refuse_rows(k, v, spec.page_size or 1)

    @classmethod
    def bind_cache_op(cls, op: str, call: CacheCall) -> Callable[..., None] | Refusal:
        assert isinstance(call, RopePadded)
        rope_padded, options = _library()[0].rope_padded, call.rope._asdict()

        @torch.no_grad()  # Otherwise it refuses `out_q`.
        def run(call: RopePadded) -> None:
            rows = (x if len(x) == 1 else x.flatten(0, 1)[None] for x in (call.cache_k, call.cache_v))
            positions = {"first_seqpos": call.first_seqpos, "seqpos": call.seqpos}
            rope_padded(call.xq, call.xk, call.xv, *rows, _rope_mask(call), out_q=call.out_q, **positions, **options)

        return _refuse_rope(call) or run

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        fmha, spec = _library()[0].fmha, self.spec
        self._masks, self._inputs = fmha.attn_bias, fmha.Inputs
        if spec.page_size:  # 64 is the operator's default tile, and also the most splits that it chooses itself.
            self._operators = [
                _split_k(fmha, math.gcd(spec.page_size, 64), spec.num_splits and min(spec.num_splits, 64))
            ]
        elif spec.kv == "padded":  # FlashAttention 3, its first choice, lets a NaN in spare slots through.
            self._operators = [fmha.flash.FwOp]
        else:
            self._operators = [fmha.flash3.FwOp, fmha.flash.FwOp]

    def update(self, step: Step) -> None:
        self._step, self._keys = step, int(step.host_kv_lens.sum())
        self._chosen: dict[int, tuple[Any, Any]] = {}  # A mask and an operator, by the cache's pitch.

    def _bias(self, pitch: int) -> Any:
        spec, step, masks = self.spec, self._step, self._masks
        q_lens, kv_lens = step.host_q_lens.tolist(), step.host_kv_lens.tolist()
        if spec.page_size:
            table = step.page_table if pitch == spec.page_size else step.page_table * (pitch // spec.page_size)
            paged = masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
            return paged.from_seqlens(q_lens, kv_lens, table, spec.page_size, device=self.device)
        if spec.kv == "ragged":
            starts = offsets(step.host_kv_lens).tolist()
        else:
            starts = [b * pitch + start for b, start in enumerate([*step.host_kv_starts.tolist(), 0])]
        # Unlike the block-diagonal masks, these take any starts, and sequences with more queries than keys.
        gappy = masks.BlockDiagonalGappyKeysMask.from_seqlens(q_lens, starts, kv_lens, device=self.device)
        lengths = {"q_seqinfo": gappy.q_seqinfo, "k_seqinfo": gappy.k_seqinfo}
        if step.uniform_q is None:  # With `max_seqlen` of 1, FlashAttention assumes one query in every sequence.
            gappy.q_seqinfo.max_seqlen = max(step.max_q_len, 2)
        left, right = spec.window
        if left >= 0:
            return masks.BlockDiagonalCausalLocalAttentionPaddedKeysMask(**lengths, _window_size=left + 1)
        return masks.BlockDiagonalCausalWithOffsetGappyKeysMask(**lengths) if right == 0 else gappy

    def _choose(self, inputs: Any) -> Any:
        inputs.validate_inputs()
        for operator in self._operators:
            if not (reasons := operator.not_supported_reasons(inputs)):
                return operator
        raise Unsupported(f"xformers has no operator for this call: {'; '.join(reasons)}. Use another backend")

    def _grouped(self, rows: torch.Tensor) -> torch.Tensor:
        """`[rows, Hkv, D]` as `[1, rows, Hkv, group, D]`."""
        (count, heads, size), (row, head, _) = rows.shape, rows.stride()
        count = self._keys if self.spec.kv == "ragged" else count  # FlashAttention 3 would load spare rows too.
        return rows.as_strided((1, count, heads, self.spec.group, size), (count * row, row, head, 0, 1))

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        spec, pitch = self.spec, 0
        if spec.kv != "ragged":
            k, v = caches.as_nhd(k, spec.layout), caches.as_nhd(v, spec.layout)
            pitch, k, v = caches.pitch(k), caches.as_rows(k), caches.as_rows(v)
        bias, operator = self._chosen.get(pitch) or (self._bias(pitch), None)
        grouped = q.view(1, -1, spec.kv_heads, spec.group, spec.head_dim)
        inputs = self._inputs(grouped, self._grouped(k), self._grouped(v), bias, scale=spec.softmax_scale)
        if operator is None:  # Once per step, where `memory_efficient_attention` would check and choose in every layer.
            operator = self._choose(inputs)
            self._chosen[pitch] = bias, operator
        result, context = operator.apply(inputs, needs_gradient=spec.return_lse)  # That adds the LSE.
        return result.reshape(out.shape), context.lse.flatten(0, 2).T if spec.return_lse else None
