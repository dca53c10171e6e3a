"""Ascend, through `torch_npu.npu_fused_infer_attention_score`."""

import dataclasses
import functools
import importlib
import re
from typing import Any

import numpy as np
import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common.segmented import Segment, SegmentedBackend, entries
from attnhub.backends.common.vendor import require
from attnhub.core.errors import Unsupported
from attnhub.core.hardware import Hardware
from attnhub.core.spec import Spec
from attnhub.core.step import Step, offsets
from attnhub.core.support import Refusal, Support, Usage
from attnhub.core.tensors import Extras

_NO_MASK, _CAUSAL, _BAND = 0, 3, 4  # Values of `sparse_mode`. The last two align to the bottom right.
_UNBOUNDED = 2**31 - 1
_MAX_HEADS = 256
_MAX_SLOTS = 262_144  # Of a padded cache that a decode reads in place.
_LATENT = 512  # Absorbed MLA's V. The rest of K is its rotary part.
_ARCHS = ("ascend910b", "ascend950")

# CANN's kernel for these sizes takes only the TND layout, with packed keys or a cache of three dimensions.
_EQUAL_HEADS = Support(
    label="npu_fused_infer_attention_score",
    platforms=("ascend",),
    archs=("ascend910b",),
    kv=("ragged", "padded", "paged"),
    layouts=("NHD", "HND"),
    page_sizes=range(16, 513, 16),
    head_dims=range(16, 257, 16),
    groups=range(1, 65),
    features=("causal", "non_causal", "window_left", "window_right", "lse", "sinks"),
    needs=("host_lens",),
    repairs=("empty_rows", "sinks"),
)
# The 950 has other kernels, so it gets only the sizes that serving on it commonly has.
_ON_950 = dataclasses.replace(_EQUAL_HEADS, archs=("ascend950",), page_sizes=(128,), head_dims=(64, 128))
# Unequal head sizes take another of CANN's kernels, which is documented to ignore a window for a single query.
_UNEQUAL_HEADS = dataclasses.replace(
    _EQUAL_HEADS,
    archs=_ARCHS,
    kv=("ragged", "padded"),
    head_dims=(192,),
    value_dims=(128,),
    features=("causal", "non_causal", "lse", "sinks"),
)
_MLA = dataclasses.replace(
    _EQUAL_HEADS,
    archs=_ARCHS,
    kv=("paged",),
    head_dims=(576,),
    value_dims=(_LATENT,),
    groups=tuple(2**n for n in range(8)),
    max_q_len=16,
    features=("causal", "non_causal"),
    needs=("host_lens", "value_in_key", "one_kv_head"),
    repairs=("empty_rows",),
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
    install = "install CANN 8.5 or newer, a CPU build of torch, and then the torch-npu release that matches it"
    rows = (_EQUAL_HEADS, _ON_950, _UNEQUAL_HEADS, _MLA)
    max_seqs = 4096
    pool_bounds_pages = True

    @classmethod
    def probe(cls) -> dict[str, str]:
        module, version = require("torch-npu", "torch_npu", ">=2.7.1")
        cann = str(module.npu.utils.get_cann_version())  # Empty if torch_npu cannot tell.
        if cann and [int(part) for part in re.findall(r"\d+", cann)[:2]] < [8, 5]:
            raise Unsupported(f"CANN {cann} is installed, but 8.5 or newer is needed")
        return {"torch-npu": version, "cann": cann}  # The kernels are CANN's, so a verdict must not outlive it.

    @classmethod
    def supports(cls, spec: Spec, hardware: Hardware, usage: Usage) -> Support | Refusal:
        row = super().supports(spec, hardware, usage)
        if isinstance(row, Support) and spec.q_heads > _MAX_HEADS:
            return Refusal(f"takes at most {_MAX_HEADS} query heads", "use another backend")
        return row

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # The defaults are one head and a scale of 1; nothing is inferred from the tensors.
        self._operator = functools.partial(
            importlib.import_module("torch_npu").npu_fused_infer_attention_score,
            num_heads=self.spec.q_heads // self.copies,
            num_key_value_heads=self.spec.kv_heads // self.copies,
            scale=self.spec.softmax_scale,
            block_size=self.spec.page_size or 0,
            softmax_lse_flag=self.spec.return_lse,
        )
        self._mask, self._mla = _fixed_mask(self.device), self.row == _MLA

    def update(self, step: Step) -> None:
        super().update(step)
        step, spec = self.step, self.spec
        self._padded_lens: list[int] = []  # Set for a decode whose keys are each sequence's first slots.
        if spec.kv == "padded" and spec.head_dim == spec.value_dim and (step.host_q_lens == 1).all():
            kv_lens = step.host_kv_lens
            if kv_lens.all() and not (step.host_kv_starts + spec.mask.first_live_key(step.host_q_lens, kv_lens)).any():
                self._padded_lens = kv_lens.tolist()

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        if self._padded_lens and len(k) == len(q) == len(self._padded_lens) and k.shape[1] <= _MAX_SLOTS:
            for layout, axis in (("BSND", 1), ("BNSD", 2)):
                keys, values = k.transpose(1, axis), v.transpose(1, axis)
                if keys.is_contiguous() and values.is_contiguous():
                    options = {"input_layout": layout, "actual_seq_lengths_kv": self._padded_lens}
                    result, lse = self._operator(q.contiguous().unsqueeze(axis), keys, values, **options)
                    return result.squeeze(axis), lse.flatten(1) if self.spec.return_lse else None
        return super().run(q, k, v, out, extras)

    def arguments(self, step: Step, segment: Segment) -> dict[str, Any]:
        left, right = self.spec.window
        if segment.q_lens.max() == 1:  # No key is ahead of a lone query, and CANN's decode kernel takes no mask.
            right = -1 if left < 0 else 0
        mode = _BAND if left >= 0 or right > 0 else _CAUSAL if right == 0 else _NO_MASK
        # Running totals with no leading 0, except that a paged cache's lengths are plain.
        kv_lens = segment.kv_lens if self.spec.page_size else segment.kv_lens.cumsum()
        arguments = {
            "input_layout": "TND",
            "actual_seq_lengths": segment.q_lens.cumsum().tolist(),
            "actual_seq_lengths_kv": kv_lens.tolist(),
            "block_table": segment.page_table,
            "sparse_mode": mode,
            "atten_mask": None if mode == _NO_MASK else self._mask,
            "pre_tokens": left if left >= 0 else _UNBOUNDED,
            "next_tokens": right if right >= 0 else _UNBOUNDED,
        }
        return arguments | _gathered_pages(step, segment) if self._mla else arguments

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, arguments: dict[str, Any]) -> Result:
        if self._mla:  # The operator takes the latent and the rotary parts as two contiguous tensors.
            arguments = dict(arguments)
            used = k.index_select(0, arguments.pop("pages")).flatten(2)
            q, arguments["query_rope"] = (x.contiguous() for x in q.split(_LATENT, 2))
            k, arguments["key_rope"] = (x.contiguous() for x in used.split(_LATENT, 2))
            v = k
        elif self.spec.page_size:
            k, v = k.flatten(2), v.flatten(2)
        out, lse = self._operator(q, k, v, **arguments)
        return out, lse.squeeze(2) if self.spec.return_lse else None


def _gathered_pages(step: Step, segment: Segment) -> dict[str, torch.Tensor]:
    """The "pages" in use, and the "block_table" of a cache that holds just those, in that order."""
    assert segment.page_table is not None and step.spec.page_size
    counts = -(-segment.kv_lens // step.spec.page_size)
    table = offsets(counts)[:-1, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    pages = segment.page_table[entries(step, np.arange(len(counts)), np.zeros_like(counts), counts)]
    return {"pages": pages, "block_table": step.upload(table)}
