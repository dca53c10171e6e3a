"""Ascend, through `torch_npu.npu_fused_infer_attention_score` in its TND layout."""

import dataclasses
import functools
import importlib
from typing import Any

import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common.segmented import Segment, SegmentedBackend
from attnhub.backends.common.vendor import require
from attnhub.core.hardware import Hardware
from attnhub.core.spec import Spec
from attnhub.core.step import Step
from attnhub.core.support import Refusal, Support, Usage

_NO_MASK, _CAUSAL, _BAND = 0, 3, 4  # Values of `sparse_mode`. The last two align to the bottom right.
_UNBOUNDED = 2**31 - 1
_MAX_HEADS = 256

_EQUAL_HEADS = Support(
    label="npu_fused_infer_attention_score",
    platforms=("ascend",),
    archs=("ascend910b",),
    kv=("ragged", "paged"),
    layouts=("NHD", "HND"),
    page_sizes=range(16, 513, 16),
    head_dims=range(16, 257, 16),
    groups=range(1, 65),
    features=("causal", "non_causal", "window_left", "window_right", "lse", "sinks"),
    needs=("host_lens",),
    repairs=("empty_rows", "sinks"),
)
# Unequal head sizes take another of CANN's kernels, which is documented to ignore a window for a single query.
_UNEQUAL_HEADS = dataclasses.replace(
    _EQUAL_HEADS, kv=("ragged",), head_dims=(192,), value_dims=(128,), features=("causal", "non_causal", "lse", "sinks")
)


@functools.cache
def _fixed_mask(device: torch.device) -> torch.Tensor:
    """The one mask that the operator takes for every length and window: 1, for hidden, above the diagonal."""
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.int8, device="cpu").triu_(1).to(device)


class NpuBackend(SegmentedBackend):
    name = "npu"
    rank = 60
    evidence = "contract-tested, never run on the hardware (torch-npu 2.13.0)"
    install = "install CANN, then the torch-npu release that matches your torch"
    rows = (_EQUAL_HEADS, _UNEQUAL_HEADS)
    max_seqs = 4096
    pool_bounds_pages = True

    @classmethod
    def probe(cls) -> dict[str, str]:
        module, version = require("torch-npu", "torch_npu", ">=2.7.1")
        # The kernels belong to CANN, so a verdict must not outlive its version.
        return {"torch-npu": version, "cann": str(module.npu.utils.get_cann_version())}

    @classmethod
    def supports(cls, spec: Spec, hardware: Hardware, usage: Usage) -> Support | Refusal:
        row = super().supports(spec, hardware, usage)
        if isinstance(row, Support) and spec.q_heads > _MAX_HEADS:
            return Refusal(f"takes at most {_MAX_HEADS} query heads", "use another backend")
        return row

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec, (left, right) = self.spec, self.spec.window
        mode = _BAND if left >= 0 or right > 0 else _CAUSAL if right == 0 else _NO_MASK
        # The defaults are one head and a scale of 1; nothing is inferred from the tensors.
        self._operator = functools.partial(
            importlib.import_module("torch_npu").npu_fused_infer_attention_score,
            input_layout="TND",
            num_heads=spec.q_heads,
            num_key_value_heads=spec.kv_heads,
            scale=spec.softmax_scale,
            sparse_mode=mode,
            atten_mask=None if mode == _NO_MASK else _fixed_mask(self.device),
            pre_tokens=left if left >= 0 else _UNBOUNDED,
            next_tokens=right if right >= 0 else _UNBOUNDED,
            block_size=spec.page_size or 0,
            softmax_lse_flag=spec.return_lse,
        )

    def arguments(self, step: Step, segment: Segment) -> dict[str, Any]:
        # Running totals with no leading 0, except that a paged cache's lengths are plain.
        kv_lens = segment.kv_lens if self.spec.page_size else segment.kv_lens.cumsum()
        return {
            "actual_seq_lengths": segment.q_lens.cumsum().tolist(),
            "actual_seq_lengths_kv": kv_lens.tolist(),
            "block_table": segment.page_table,
        }

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, arguments: dict[str, Any]) -> Result:
        if self.spec.page_size and self.spec.layout == "NHD":  # Four dimensions would be read as HND.
            k, v = k.flatten(2), v.flatten(2)
        out, lse = self._operator(q, k, v, **arguments)
        return out, lse.squeeze(2) if self.spec.return_lse else None
