"""Ascend, through flash-attn-npu's FlashAttention 3 interface."""

import dataclasses
import importlib
import importlib.util
from typing import Any

import numpy as np
import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common.segmented import Segment, SegmentedBackend
from attnhub.backends.common.vendor import require
from attnhub.core.step import Step, offsets
from attnhub.core.support import Support

# The module was renamed in 0.3.0, which also added windows, softcap and packed keys, and transposed the LSE.
_MODULE, _OLD_MODULE = "flash_attn_npu_3", "flash_attn_npu_v3"

_OLD_ROW = Support(
    label="flash_attn_with_kvcache",
    platforms=("ascend",),
    archs=("ascend910b",),
    kv=("paged",),
    layouts=("NHD", "HND"),
    page_sizes=(128,),
    head_dims=range(8, 257, 8),
    features=("causal", "non_causal", "lse", "sinks"),
    needs=("host_lens",),
    repairs=("empty_rows", "sinks"),
)
# A window's right side is clamped to the longest KV length (0.4.2), which is wrong for a sequence with more queries
# than that. So a window goes only with the causal mask.
_CAUSAL = ("causal", "window_left", "softcap_tanh", "lse", "sinks")
_UNMASKED = ("non_causal", "softcap_tanh", "lse", "sinks")


def _module_name() -> str:
    only_old = not importlib.util.find_spec(_MODULE) and importlib.util.find_spec(_OLD_MODULE)
    return _OLD_MODULE if only_old else _MODULE


class FlashAttnNpuBackend(SegmentedBackend):
    name = "flash_attn_npu"
    rank = 50  # Below `npu`: the library reads lengths back from the device in every paged call.
    evidence = "contract-tested, never run on the hardware (flash-attn-npu 0.1.1 and 0.4.2.post1)"
    install = "with CANN 8.5 or newer and torch-npu: pip install --no-build-isolation flash-attn-npu"
    rows = tuple(
        dataclasses.replace(_OLD_ROW, label=label, kv=(kv,), features=features)
        for label, kv in (("flash_attn_with_kvcache", "paged"), ("flash_attn_varlen_func", "ragged"))
        for features in (_CAUSAL, _UNMASKED)
    )

    @classmethod
    def probe(cls) -> dict[str, str]:
        _, version = require("flash-attn-npu", _module_name(), ">=0.1.1")
        cann = importlib.import_module("torch_npu").npu.utils.get_cann_version()
        return {"flash-attn-npu": version, "cann": str(cann)}

    @classmethod
    def rows_here(cls) -> tuple[Support, ...]:
        return (_OLD_ROW,) if _module_name() == _OLD_MODULE else cls.rows

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        name = _module_name()
        self._function = getattr(importlib.import_module(name), self.row.label)
        self._lse_by_head = name == _MODULE  # Its shape cannot tell: there may be as many tokens as heads.
        # The kernel knows NHD only. An HND cache is an NHD one with a single head and `kv_heads` times the pages, so
        # every sequence is passed once for each KV head.
        self._copies = self.spec.kv_heads if self.spec.layout == "HND" else 1

    def arguments(self, step: Step, segment: Segment) -> dict[str, Any]:
        spec, copies = self.spec, self._copies
        common = {
            "cu_seqlens_q": step.upload(offsets(np.tile(segment.q_lens, copies))),
            "max_seqlen_q": int(segment.q_lens.max()),
            "softmax_scale": spec.softmax_scale,
            "causal": spec.window[1] == 0,
            "window_size": (spec.window[0], -1),
            "softcap": spec.softcap or 0.0,
        }
        if (table := segment.page_table) is None:
            return common | {
                "cu_seqlens_k": step.upload(offsets(segment.kv_lens)),
                "max_seqlen_k": int(segment.kv_lens.max()),
                "return_attn_probs": True,
            }
        if copies > 1:
            heads = torch.arange(copies, dtype=torch.int32, device=self.device)
            table = (table * copies + heads[:, None, None]).flatten(0, 1)
        return common | {
            "page_table": table,
            "cache_seqlens": step.upload(np.tile(segment.kv_lens, copies)),
            "return_softmax_lse": True,
        }

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, arguments: dict[str, Any]) -> Result:
        if self.spec.layout == "HND":
            k, v = (x.view(-1, x.shape[2], 1, x.shape[3]) for x in (k, v))
        out, lse, *_ = self._function(_heads_to_rows(q, self._copies), k, v, **arguments)
        lse = _rows_to_heads(lse.T if self._lse_by_head else lse, self._copies) if self.spec.return_lse else None
        return _rows_to_heads(out, self._copies), lse


def _heads_to_rows(x: torch.Tensor, copies: int) -> torch.Tensor:
    """`[T, copies * G, ...]` as a contiguous `[copies * T, G, ...]`."""
    return x.unflatten(1, (copies, -1)).transpose(0, 1).flatten(0, 1).contiguous()


def _rows_to_heads(x: torch.Tensor, copies: int) -> torch.Tensor:
    return x.unflatten(0, (copies, -1)).transpose(0, 1).flatten(1, 2).contiguous()
