"""Ascend, through flash-attn-npu's FlashAttention 3 interface."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
from typing import Any

import torch
from packaging.version import Version

from attnhub.backends.base import Result, Setup
from attnhub.backends.common.caches import FixedTensors, LivePages
from attnhub.backends.common.segmented import Segment, SegmentedBackend
from attnhub.backends.common.vendor import require
from attnhub.core.step import Step, offsets
from attnhub.core.support import Support
from attnhub.core.tensors import Extras

# The module was renamed in 0.3.0, which also added windows, softcap and packed keys, and transposed the LSE.
_MODULE, _OLD_MODULE = "flash_attn_npu_3", "flash_attn_npu_v3"
_PAGE_SIZE = 128

_OLD_ROW = Support(
    label="flash_attn_with_kvcache",
    platforms=("ascend",),
    archs=("ascend910b",),
    kv=("paged",),
    layouts=("NHD", "HND"),
    page_sizes=(_PAGE_SIZE,),
    head_dims=range(8, 257, 8),
    features=("causal", "non_causal", "lse", "sinks"),
    needs=("host_lens",),
    repairs=("empty_rows", "sinks"),
)
_PACKED_ROW = dataclasses.replace(_OLD_ROW, label="flash_attn_varlen_func", kv=("ragged", "padded"))
# A window's right side is clamped to the longest KV length (0.4.2), which is wrong for a sequence with more queries
# than that. So a window goes only with the causal mask.
_CAUSAL = ("causal", "window_left", "softcap_tanh", "lse", "sinks")
_UNMASKED = ("non_causal", "softcap_tanh", "lse", "sinks")
# Before 0.4.2, windows zero rows or fault, and a decode that is split is wrong at head size 256.
_NO_WINDOW = ("causal", *_UNMASKED)
_BEFORE_042 = (
    dataclasses.replace(_OLD_ROW, head_dims=range(8, 129, 8), features=_NO_WINDOW),
    dataclasses.replace(_PACKED_ROW, features=_NO_WINDOW),
)
# With a schedule made on the device, a call reads nothing back. Its workspace grows with the bound on queries times
# that on keys. It has no LSE, whose heads lie as far apart as the step has tokens, which a graph cannot know.
_SCHEDULED_ROW = dataclasses.replace(
    _OLD_ROW,
    layouts=("NHD",),
    max_q_len=16,
    features=("causal", "window_left", "softcap_tanh", "cuda_graph"),
    needs=(),
    repairs=("empty_rows",),
)


def _module_name() -> str:
    only_old = not importlib.util.find_spec(_MODULE) and importlib.util.find_spec(_OLD_MODULE)
    return _OLD_MODULE if only_old else _MODULE


class FlashAttnNpuBackend(SegmentedBackend):
    name = "flash_attn_npu"
    rank = 50  # Below `npu`: without a schedule, the library reads lengths back from the device in every paged call.
    evidence = "contract-tested, never run on the hardware (flash-attn-npu 0.1.1, 0.3.0 and 0.4.2.post1)"
    install = "with CANN 8.5 or newer and torch-npu: pip install --no-build-isolation flash-attn-npu"
    rows = (
        _SCHEDULED_ROW,
        *(dataclasses.replace(row, features=each) for row in (_OLD_ROW, _PACKED_ROW) for each in (_CAUSAL, _UNMASKED)),
    )

    @classmethod
    def probe(cls) -> dict[str, str]:
        _, version = require("flash-attn-npu", _module_name(), ">=0.1.1")
        cann = importlib.import_module("torch_npu").npu.utils.get_cann_version()
        return {"flash-attn-npu": version, "cann": str(cann)}

    @classmethod
    def rows_here(cls) -> tuple[Support, ...]:
        if _module_name() == _OLD_MODULE:
            return (_OLD_ROW,)
        return cls.rows if Version(importlib.metadata.version("flash-attn-npu")) >= Version("0.4.2") else _BEFORE_042

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec, name = self.spec, _module_name()
        self._library = importlib.import_module(name)
        self._function = getattr(self._library, self.row.label)
        self._lse_by_head = name == _MODULE  # Its shape cannot tell: there may be as many tokens as heads.
        self._options = {
            "softmax_scale": spec.softmax_scale,
            "causal": spec.window[1] == 0,
            "window_size": (spec.window[0], -1),
            "softcap": spec.softcap or 0.0,
        }
        self._scheduled: dict[str, Any] = {}
        self._fixed, self._pages = FixedTensors(self.capacity is not None), LivePages(self.capacity is not None)

    def update(self, step: Step) -> None:
        if "host_lens" in self.row.needs:
            super().update(step)
            return
        spec, pages = self.spec, self._pages
        pages.update(step)
        room = pages.table.shape[1] * _PAGE_SIZE
        shared = self._options | {
            "cache_seqlens": self._fixed.keep("kv_lens", pages.kv_lens.clamp(1, room)),
            "cu_seqlens_q": step.cu_seqlens_q,
            "max_seqlen_q": step.max_q_len,
        }
        schedule = self._library.get_scheduler_metadata(
            batch_size=step.size,
            max_seqlen_k=room,
            num_heads_q=spec.q_heads,
            num_heads_kv=spec.kv_heads,
            headdim=spec.head_dim,
            qkv_dtype=spec.dtype,
            page_size=_PAGE_SIZE,
            **shared,
        )
        # The library takes only a tensor that it returned itself, which `keep` then refills.
        schedule = self._fixed.keep("schedule", schedule)
        self._scheduled = shared | {"page_table": pages.table, "scheduler_metadata": schedule}

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        if self._scheduled:
            return self._function(q.contiguous(), k, v, **self._scheduled), None
        return super().run(q, k, v, out, extras)

    def arguments(self, step: Step, segment: Segment) -> dict[str, Any]:
        common = self._options | {
            "cu_seqlens_q": step.upload(offsets(segment.q_lens)),
            "max_seqlen_q": int(segment.q_lens.max()),
        }
        if segment.page_table is None:
            return common | {
                "cu_seqlens_k": step.upload(offsets(segment.kv_lens)),
                "max_seqlen_k": int(segment.kv_lens.max()),
                "return_attn_probs": True,
            }
        return common | {
            "page_table": segment.page_table,
            "cache_seqlens": step.upload(segment.kv_lens),
            "return_softmax_lse": True,
        }

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, arguments: dict[str, Any]) -> Result:
        out, lse, *_ = self._function(q, k, v, **arguments)
        return out, (lse.T if self._lse_by_head else lse) if self.spec.return_lse else None
