"""ROCm, through AMD's aiter: Composable Kernel (CK) for packed and paged prefill, and its HIP kernel for decode."""

import dataclasses
import functools
import importlib
import importlib.util
import math
from typing import Any

import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common.caches import FixedTensors, LivePages, as_nhd
from attnhub.backends.common.vendor import VendorBackend, require
from attnhub.core import hardware
from attnhub.core.errors import Unsupported
from attnhub.core.hardware import Hardware
from attnhub.core.spec import MAX_INDEX, Spec
from attnhub.core.step import DECODE_QUERIES, Step
from attnhub.core.support import Refusal, Support, Usage, match
from attnhub.core.tensors import Extras
from attnhub.core.values import power_of_two

_PACKED, _PAGED, _DECODE = "flash_attn_varlen_func", "mha_batch_prefill_func", "paged_attention_v1"
_OVER_READ = 256  # Entries of `kv_page_indices` that paged prefill may read after the last one in use.
_PARTITION = 256  # Keys that one CTA of the decode kernel takes.
_REDUCED_KEYS = 64 * _PARTITION  # The decode kernel is compiled for a number of loops over this many keys.
_GRID = 65_535  # The kernels put the batch on a second or third axis of the grid.
_ALIBI_POSITIONS = 2**16  # CK computes ALiBi distances in 16 bits.

_ALWAYS = ("causal", "non_causal", "window_right", "cuda_graph")
_SOFTCAPS = ("softcap_tanh", "softcap_softsign")  # A CK build has one of the two.
_FINITE = ("finite_cache",)  # The unused end of a last page is multiplied by 0, not skipped.

_softcaps: dict[str, str | None] = {}  # What each CK entry point was found to compute.

# Sinks come from the LSE, since `sink_ptr` is dropped whenever aiter (0.1.20) picks its assembly kernel.
_PACKED_ROW = Support(
    label=_PACKED,
    platforms=("rocm",),
    archs=("gfx90a", "gfx942", "gfx950"),
    kv=("ragged",),
    head_dims=range(8, 257, 8),
    max_seqs=_GRID,
    features=(*_ALWAYS, "window_left", *_SOFTCAPS, "lse", "sinks"),
    repairs=("empty_rows", "sinks"),
)
# gfx90a has no kernel for a cache above 2 GiB.
_PAGED_ROW = dataclasses.replace(_PACKED_ROW, label=_PAGED, archs=("gfx942", "gfx950"), kv=("paged",))
# With an FP8 cache the decode kernel rounds the probabilities to FP8 too, so that is not offered.
_DECODE_ROW = Support(
    label=_DECODE,
    platforms=("rocm",),
    archs=_PACKED_ROW.archs,
    kv=("paged",),
    layouts=("NHD", "HND"),
    head_dims=(64, 128, 256),
    groups=range(1, 17),
    max_q_len=1,
    max_seqs=_GRID,
    repairs=("empty_rows",),
)
# A group above 16 takes two equal passes, and every KV head but the first then starts at the wrong query head (0.1.20).
_GROUPS = ((_DECODE_ROW.groups, ()), (range(18, 33, 2), ("one_kv_head",)))
# The prefill kernels give each query head a tile of 128 rows and never split keys, so `triton` goes first for decode.
_FEW_QUERIES: dict[str, Any] = {"max_q_len": DECODE_QUERIES, "rank": 90}
# Under a causal mask CK's ALiBi is off by a constant per row, which spoils the LSE. Since long sequences have to be
# refused at `update`, these rows run only when named.
_ALIBI: dict[str, Any] = {"features": (*_ALWAYS, "window_left", "alibi"), "repairs": ("empty_rows",), "rank": 0}


class AiterBackend(VendorBackend):
    name = "aiter"
    rank = 110  # Above `triton`: neither has been run on AMD hardware, and this one gets the first-use check.
    evidence = "contract-tested, never run on the hardware (amd-aiter 0.1.20)"
    install = "build amd-aiter 0.1.20 or newer from github.com/ROCm/aiter; PyPI's `aiter` is unrelated"
    rows = (
        # Decode caps its scores last, so the cap would undo the window and squash the ALiBi bias.
        *(
            dataclasses.replace(
                _DECODE_ROW, page_sizes=page_sizes, groups=groups, needs=needs + heads, features=_ALWAYS + features
            )
            for groups, heads in _GROUPS
            for page_sizes, needs in (((1,), ()), ((16, 32), _FINITE))
            for features in (("window_left", "alibi"), ("softcap_tanh",))
        ),
        # With pages of one token, CK can read in front of V and fault (rocm-libraries #10180, which is after 0.1.20).
        dataclasses.replace(_PAGED_ROW, page_sizes=(1,), layouts=("NHD", "HND"), rank=0),
        dataclasses.replace(_PAGED_ROW, page_sizes=(16, 1024), needs=_FINITE, **_FEW_QUERIES),
        dataclasses.replace(_PAGED_ROW, page_sizes=(16, 1024), needs=_FINITE),
        dataclasses.replace(_PAGED_ROW, page_sizes=(1, 16, 1024), needs=_FINITE, **_ALIBI),
        dataclasses.replace(_PACKED_ROW, **_FEW_QUERIES),
        _PACKED_ROW,
        dataclasses.replace(_PACKED_ROW, head_dims=(192,), value_dims=(128,), **_FEW_QUERIES),
        dataclasses.replace(_PACKED_ROW, head_dims=(192,), value_dims=(128,)),
        dataclasses.replace(_PACKED_ROW, **_ALIBI),
    )

    @classmethod
    def probe(cls) -> dict[str, str]:
        try:
            # Earlier releases pin a CK that reads the wrong pages from a cache that spans a 4 GiB boundary.
            aiter, version = require("amd-aiter", "aiter", ">=0.1.20")
        except Unsupported as error:
            if "not installed" in str(error) and importlib.util.find_spec("aiter"):
                raise Unsupported(f"{error}; the `aiter` module that is here belongs to another package") from None
            raise
        if missing := [name for name in (_PACKED, _PAGED, _DECODE) if not hasattr(aiter, name)]:
            causes = "AITER_TRITON_ONLY is set, or an unrelated package of that name hides amd-aiter"
            raise Unsupported(f"the module `aiter` lacks {', '.join(missing)}: {causes}")
        if not aiter.core.ENABLE_CK:  # Packed prefill would go to a Triton kernel that drops the softcap.
            raise Unsupported("aiter's CK kernels are switched off by ENABLE_CK=0")
        return {"amd-aiter": version, "hip": str(torch.version.hip)}

    @classmethod
    def rows_here(cls) -> tuple[Support, ...]:
        return tuple(map(_with_built_softcap, cls.rows))

    @classmethod
    def supports(cls, spec: Spec, hardware: Hardware, usage: Usage) -> Support | Refusal:
        row = match(cls.rows, spec, hardware, usage)
        if isinstance(row, Support) and hardware.arch == "gfx950" and (call := _faulty_on_gfx950(spec, row)):
            return Refusal(f"on gfx950, AMD records {row.label} as faulty with {call}", "use another backend")
        if isinstance(row, Support) and spec.softcap and hardware.present:  # Probing compiles a kernel.
            built = _with_built_softcap(row)
            if f"softcap_{spec.softcap_fn}" not in built.features:
                switch = f"CK_TILE_ATTENTION_LOGITS_SOFT_CAP_DEFAULT={int(spec.softcap_fn == 'softsign')}"
                reason = f"this build's {row.label} did not give a {spec.softcap_fn} softcap when probed"
                return Refusal(reason, f"rebuild aiter's kernels with {switch}, or use another backend")
            return built
        return row

    @classmethod
    def refuse_cache(cls, spec: Spec, row: Support, k: torch.Tensor, v: torch.Tensor) -> Refusal | None:
        reason = None
        if row.label == _PACKED:
            if max(len(x) * x.stride(0) * x.element_size() for x in (k, v)) > MAX_INDEX:
                reason = "addresses packed K and V with 32 bits, and these span more than 2 GiB"
        elif max(*k.stride(), *v.stride()) > MAX_INDEX:
            reason = "takes strides of 32 bits"
        elif row.label == _DECODE:
            if k.stride() != v.stride():
                reason = "reads V with K's strides, and these differ"
        elif not all(_nested(_token_major(x, spec.layout)) for x in (k, v)):
            reason = "needs a cache ordered in memory by page, then token, then head"
        return Refusal(reason, "use another backend") if reason else None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._function = getattr(importlib.import_module("aiter"), self.row.label)
        self._one = torch.ones(1, dtype=torch.float32, device=self.device)
        self._fixed, self._pages = FixedTensors(self.capacity is not None), LivePages(self.capacity is not None)

    def update(self, step: Step) -> None:
        if self.spec.alibi and self.row.label != _DECODE and max(step.max_q_len, step.max_kv_len) > _ALIBI_POSITIONS:
            raise Unsupported(
                f"aiter's prefill gets ALiBi wrong past {_ALIBI_POSITIONS:,} tokens per sequence. "
                "Give a max_q_len and max_kv_len within that, or use another backend"
            )
        self._arguments = self._decode_arguments(step) if self.row.label == _DECODE else self._prefill_arguments(step)

    def _prefill_arguments(self, step: Step) -> dict[str, Any]:
        left, right = self.spec.window
        causal = right == 0
        if left == 0 and right <= 0:
            # Unless a side of the window is positive, aiter (0.1.20) picks its assembly kernel, which has no window.
            # This right side hides nothing, and `causal` overrides it.
            right = step.max_q_len
        arguments = {
            "cu_seqlens_q": step.cu_seqlens_q,
            "max_seqlen_q": step.max_q_len,
            # It ignores a side of the window that reaches this bound, which is wrong with more queries than keys.
            "max_seqlen_k": max(step.max_kv_len, right + 1),
            "softmax_scale": self.spec.softmax_scale,
            "logits_soft_cap": self.spec.softcap or 0.0,
            "causal": causal,
            "window_size": (left, right),
            "return_lse": self.spec.return_lse,
        }
        if self.row.label == _PACKED:
            return arguments | {"cu_seqlens_k": step.cu_seqlens_k}
        return arguments | {
            # A build with masks is picked first, and has no kernel for a window that is then ignored (0.1.20).
            "max_seqlen_k": max(step.max_kv_len, left + 1, right + 1),
            "kv_indptr": step.csr.indptr,
            "kv_page_indices": self._fixed.keep("indices", _padded_indices(step)),
            "kv_last_page_lens": step.csr.last_page_len,
        }

    def _decode_arguments(self, step: Step) -> dict[str, Any]:
        self._pages.update(step)  # The kernel works through every key that it is given, and masks afterwards.
        table, lengths, bound = self._pages.table, self._pages.kv_lens, max(self._pages.max_kv_len, 1)
        if step.uniform_q is None:  # The kernel takes row i for sequence i, but some may have no query.
            rows = torch.arange(step.max_tokens, dtype=torch.int32, device=self.device)
            seqs = (torch.searchsorted(step.cu_seqlens_q, rows, right=True) - 1).clamp_(max=step.size - 1)
            table, lengths = table[seqs], lengths[seqs]
        if bound > _REDUCED_KEYS and self.capacity is None:  # A growing context then compiles only as it doubles.
            bound = power_of_two(bound)
            table = torch.nn.functional.pad(table, (0, bound // (self.spec.page_size or 1) - table.shape[1]))
        return {
            "block_tables": self._fixed.keep("table", table),
            "context_lens": self._fixed.keep("lengths", lengths.clamp(min=1)),  # 0 reads in front of the workspace.
            "max_context_len": bound,
            "cu_query_lens": None,
            "scale": self.spec.softmax_scale,
            "logits_soft_cap": self.spec.softcap or 0.0,
            "sliding_window": self.spec.window[0] + 1,  # A count of keys here, and 0 for none.
            "kv_cache_layout": self.spec.layout,
            "kv_cache_dtype": "auto",
            "k_scale": self._one,
            "v_scale": self._one,
        }

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        slopes = None if extras.alibi_slopes is None else extras.alibi_slopes.float()
        if self.row.label == _DECODE:
            self._decode(q, k, v, out, slopes)
            return out, None
        if self.row.label == _PAGED:
            k, v = (_token_major(x, self.spec.layout) for x in (k, v))
        result = self._function(q, k, v, out=out, alibi_slopes=slopes, **self._arguments)
        return out, result[1].T if self.spec.return_lse else None

    def _decode(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, slopes: torch.Tensor | None
    ) -> None:
        arguments, rows = self._arguments, len(q)
        if rows < len(arguments["context_lens"]):  # The table's height, not q's, sizes the launch.
            arguments = arguments | {name: arguments[name][:rows] for name in ("block_tables", "context_lens")}
        partials = len(arguments["context_lens"]) * q.shape[1] * -(-arguments["max_context_len"] // _PARTITION)
        workspace = q.new_empty(partials * (q.shape[2] * q.element_size() + 8), dtype=torch.uint8)
        self._function(out, workspace, q, k, v, alibi_slopes=slopes, **arguments)


def _faulty_on_gfx950(spec: Spec, row: Support) -> str | None:
    """What about this call aiter's own tests, or AMD's port of FlashInfer, avoid there as of 0.1.20."""
    masked = spec.window != (-1, -1)  # Every mask takes the same kernel.
    if row.label == _PACKED and masked and spec.softcap and 64 < spec.head_dim <= 128:
        return "a mask and a softcap at this head size"
    if row.label == _PAGED and masked and not spec.softcap and str(torch.version.hip).startswith("7.2."):
        return "a mask and no softcap under ROCm 7.2"
    return "pages of 1024" if row.label == _PAGED and spec.page_size == 1024 else None


def _token_major(cache: torch.Tensor, layout: str) -> torch.Tensor:
    """A view as `[pages, page, Hkv, D]`, or as `[pages, Hkv, D]` for pages of one token."""
    cache = as_nhd(cache, layout).squeeze(1)
    if cache.shape[-2] == 1:  # aiter checks a single head's stride too.
        cache = cache.squeeze(-2).unsqueeze(-2)
    return cache


def _nested(x: torch.Tensor) -> bool:
    return all(x.stride(dim) >= x.shape[dim + 1] * x.stride(dim + 1) for dim in range(x.ndim - 1))


def _padded_indices(step: Step) -> torch.Tensor:
    """`step.csr.indices` with room for the over-read, and a page in use wherever no query has a page.

    What is read too far is multiplied by 0, so padding with page 0 would let a NaN there through.
    """
    indptr, indices, _ = step.csr
    indices = torch.nn.functional.pad(indices, (0, _OVER_READ))
    entries = torch.arange(len(indices), dtype=torch.int32, device=step.device)
    seqs = torch.searchsorted(indptr, entries, right=True) - 1
    used = torch.nn.functional.pad(step.q_lens, (0, 1))[seqs] > 0
    return torch.where(used, indices, indices[used.int().argmax(0, keepdim=True)])


def _with_built_softcap(row: Support) -> Support:
    if not set(_SOFTCAPS) <= set(row.features):
        return row
    if row.label not in _softcaps and not hardware.capturing(device := hardware.resolve(None)):
        _softcaps[row.label] = _measure_softcap(row.label, device)
    return dataclasses.replace(row, features=set(row.features) - (set(_SOFTCAPS) - {_softcaps.get(row.label)}))


def _measure_softcap(function: str, device: torch.device) -> str | None:
    """Which of `_SOFTCAPS` a CK entry point computes, if either.

    An environment variable chose it when the kernel was compiled, and left no other trace. Here the last query sees
    scores of 4 and 0, with values of 1 and 0, so its output is the sigmoid of the capped 4.
    """
    q, k, v = torch.zeros(3, 2, 1, 128, dtype=torch.bfloat16, device=device)
    q[..., 0], k[0, :, 0], v[0] = 2, 2, 1
    index = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    offsets = index([0, 2])
    keys = (offsets,) if function == _PACKED else (offsets, index([0, 1] + [0] * _OVER_READ))
    try:
        attend = getattr(importlib.import_module("aiter"), function)
        out = attend(q, k, v, offsets, *keys, 2, 2, softmax_scale=1.0, logits_soft_cap=2.0)
        got = out[1, 0, 0].item()
    except Exception:  # It did not compile or run. Calls without a cap use other kernels.
        return None
    capped = {"softcap_tanh": 2 * math.tanh(2), "softcap_softsign": 4 / 3}
    return next((name for name, score in capped.items() if abs(got - 1 / (1 + math.exp(-score))) < 0.02), None)
