"""FlashAttention 4, whose kernels are compiled on first use by the CuTe DSL."""

import dataclasses
import functools
from types import ModuleType

import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common import caches
from attnhub.backends.common.vendor import require
from attnhub.backends.flash_attn.family import MASKS, FlashBackend
from attnhub.core.errors import Unsupported
from attnhub.core.spec import Spec
from attnhub.core.step import Step
from attnhub.core.support import Refusal, Support
from attnhub.core.tensors import Extras

_FEATURES = (*MASKS, "softcap_tanh", "sinks", "lse", "num_splits")
_HOPPER = Support(
    label="packed",
    platforms=("cuda",),
    archs=range(90, 91),
    kv=("ragged",),
    head_dims=range(8, 257, 8),
    features=(*_FEATURES, "cuda_graph"),
    repairs=("empty_rows",),
)
_PADDED = dataclasses.replace(_HOPPER, label="padded", kv=("padded",), features=_FEATURES)
# Where a page is a tile, and on Blackwell also where it is part of one, its unused end is loaded and a NaN there gets
# through its zero weight. Hopper's tiles are 64 keys or more.
_PAGED = dataclasses.replace(
    _HOPPER, label="paged", kv=("paged",), layouts=("NHD", "HND"), head_dims=range(16, 257, 16), needs=("finite_cache",)
)
_SMALL_PAGES = dataclasses.replace(_PAGED, page_sizes=range(1, 64), needs=())


def _library() -> tuple[ModuleType, str]:
    return require("flash-attn-4", "flash_attn.cute.interface", ">=4.0.0b43,<5")


class FlashAttn4Backend(FlashBackend):
    name = "flash_attn_4"
    rank = 60
    evidence = "run on an H100 (flash-attn-4 4.0.0b43)"
    install = 'pip install ".[flash-attn-4]"'
    rows = (
        _HOPPER,
        _PADDED,
        _SMALL_PAGES,
        _PAGED,
        *(
            dataclasses.replace(row, archs=range(90, 120), head_dims=(192,), value_dims=(128,))
            for row in (_HOPPER, _PAGED)
        ),
        *(
            dataclasses.replace(row, archs=range(80, 130), head_dims=range(row.head_dims[0], 129, row.head_dims[0]))
            for row in (_HOPPER, _PADDED, _PAGED)
        ),
    )

    @classmethod
    def probe(cls) -> dict[str, str]:
        library, version = _library()
        if not hasattr(library, "TensorwiseScales"):
            raise Unsupported("flash_attn/cute is not flash-attn-4's: flash-attn 2 overwrites it with an older copy")
        return {"flash-attn-4": version, "nvidia-cutlass-dsl": require("nvidia-cutlass-dsl", "cutlass")[1]}

    @classmethod
    def refuse_cache(cls, spec: Spec, row: Support, k: torch.Tensor, v: torch.Tensor) -> Refusal | None:
        return caches.refuse_rows(k, v) if spec.kv == "padded" else None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec = self.spec
        left, right = (None if side < 0 else side for side in spec.window)
        # This is all that `flash_attn_varlen_func` calls, and unlike that it takes `out`.
        self._forward = functools.partial(
            _library()[0]._flash_attn_fwd,
            softmax_scale=spec.softmax_scale,
            causal=right == 0,
            softcap=spec.softcap,
            window_size_left=left,
            window_size_right=right,
            num_splits=0 if spec.num_splits is None else 1,
            return_lse=spec.return_lse,
        )

    def update(self, step: Step) -> None:
        super().update(step)
        self._offsets: dict[int, torch.Tensor] = {}

    def _padded_offsets(self, pitch: int) -> torch.Tensor:
        """There is no left padding, but packed keys may have gaps: `seqused_k` then gives the lengths."""
        if pitch not in self._offsets:
            offsets = torch.arange(len(self.cu_seqlens_q), dtype=torch.int32, device=self.device) * pitch
            if self.kv_starts is not None:
                offsets[:-1] += self.kv_starts
            self._offsets[pitch] = offsets
        return self._offsets[pitch]

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        spec, cu_seqlens_k, sinks = self.spec, self.cu_seqlens_k, extras.sinks
        if spec.kv == "padded":
            cu_seqlens_k, k, v = self._padded_offsets(caches.pitch(k)), caches.as_rows(k), caches.as_rows(v)
        lse = self._forward(
            q,
            caches.as_nhd(k, spec.layout),
            caches.as_nhd(v, spec.layout),
            cu_seqlens_q=self.cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            seqused_k=self.kv_lens,
            max_seqlen_q=self.max_q_len,
            max_seqlen_k=self.max_kv_len,
            page_table=self.page_table,
            learnable_sink=sinks.float() if sinks is not None and sinks.dtype == torch.float64 else sinks,
            out=out,
        )[1]
        return out, lse.T if spec.return_lse else None
