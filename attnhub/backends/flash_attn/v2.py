"""FlashAttention 2, from its own package."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import torch
from torch.nn.functional import pad

from attnhub.backends.base import Result, Setup
from attnhub.backends.common.caches import as_nhd
from attnhub.backends.common.vendor import require
from attnhub.backends.flash_attn.family import MASKS, FlashBackend
from attnhub.backends.flash_attn.live_rows import LiveRows, live_rows
from attnhub.core import hardware
from attnhub.core.spec import MAX_KV_LEN
from attnhub.core.step import Step
from attnhub.core.support import Support
from attnhub.core.tensors import Extras

_MAX_SPLITS = 128  # The library's limit.
_MAX_DECODE_QUERIES = 16  # Up to this many per sequence, Q tiles alone seldom fill the GPU.
_OPTIONS = ("softcap_tanh", "alibi", "sinks", "lse", "num_splits")
_PACKED = Support(
    label="flash_attn_varlen_func",
    platforms=("cuda",),
    archs=range(80, 1000),
    kv=("ragged",),
    head_dims=range(8, 257, 8),
    max_seqs=65535,
    features=(*MASKS, *_OPTIONS, "cuda_graph"),
    repairs=("empty_rows", "sinks"),
)
# Options that a build may have compiled out: a call that it then rejects, and the features that are lost.
_TRIALS: tuple[tuple[dict[str, Any], tuple[str, ...]], ...] = (
    ({"window_size": (1, 1)}, ("window_left", "window_right", "alibi")),
    ({"softcap": 1.0}, ("softcap_tanh",)),
)


def _library() -> tuple[ModuleType, str]:
    return require("flash-attn", "flash_attn.flash_attn_interface", ">=2.7.1,<3")


def _built_with(head_dim: int = 32, alibi: bool = False, **options: Any) -> bool:
    """Whether the build takes a tiny call. It keeps no record of its flags, but does refuse what they removed."""
    device = hardware.resolve(None)
    x = torch.zeros(4, 1, head_dim, dtype=torch.float16, device=device)
    offsets = torch.arange(0, 5, 4, dtype=torch.int32, device=device)
    slopes = torch.zeros(1, dtype=torch.float32, device=device) if alibi else None
    try:
        _library()[0].flash_attn_varlen_func(x, x, x, offsets, offsets, 4, 4, alibi_slopes=slopes, **options)
    except RuntimeError as error:
        if "build does not support" not in str(error):
            raise
        return False
    return True


class FlashAttn2Backend(FlashBackend):
    name = "flash_attn"
    rank = 40
    evidence = "contract-tested, never run on the hardware (flash-attn 2.8.3)"
    install = "pip install flash-attn --no-build-isolation"
    rows = (
        _PACKED,
        dataclasses.replace(
            _PACKED,
            label="flash_attn_varlen_func, or flash_attn_with_kvcache for decode",
            kv=("paged",),
            layouts=("NHD", "HND"),
            page_sizes=range(256, MAX_KV_LEN, 256),
        ),
        dataclasses.replace(
            _PACKED,
            label="flash_attn_with_kvcache",
            kv=("padded",),
            features=("causal", "window_left", *_OPTIONS),
            needs=("uniform_q",),
        ),
    )
    _rows_here: tuple[Support, ...] = ()

    @classmethod
    def probe(cls) -> dict[str, str]:
        version = _library()[1]
        missing = {feature for options, features in _TRIALS if not _built_with(**options) for feature in features}
        if not _built_with(alibi=True):
            missing.add("alibi")
        head_dims = _PACKED.head_dims if _built_with(head_dim=8) else (32, 64, 96, 128, 192, 256)
        cls._rows_here = tuple(
            dataclasses.replace(row, head_dims=head_dims, features=set(row.features) - missing) for row in cls.rows
        )
        return {"flash-attn": version}

    @classmethod
    def rows_here(cls) -> tuple[Support, ...]:
        return cls._rows_here

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        library, spec = _library()[0], self.spec
        options = {"softmax_scale": spec.softmax_scale, "causal": spec.window[1] == 0, "softcap": spec.softcap or 0.0}
        self._varlen = functools.partial(library.flash_attn_varlen_func, return_attn_probs=True, **options)
        splits = min(spec.num_splits or 0, _MAX_SPLITS)
        self._kvcache = functools.partial(
            library.flash_attn_with_kvcache, num_splits=splits, return_softmax_lse=True, **options
        )
        self._live: LiveRows | None = None

    def update(self, step: Step) -> None:
        super().update(step)
        # Only the kvcache function has split-KV.
        queries = step.uniform_q
        decodes = queries is not None and queries <= min(_MAX_DECODE_QUERIES, self.max_kv_len)
        self._size = step.size if self.spec.kv == "padded" or (self.spec.kv == "paged" and decodes) else 0
        if self.kv_lens is not None and self.kv_starts is not None:
            self.kv_lens = self.kv_lens + self.kv_starts  # `cache_seqlens` counts the left padding.
        if self.kv_lens is not None and not self._size:
            offsets = pad(self.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
            fixed = self.cu_seqlens_k if self.capacity else None
            self.cu_seqlens_k = offsets if fixed is None else fixed.copy_(offsets)
        if self.spec.kv == "paged" and not self._size:
            self._live = live_rows(step, self._live if self.capacity else None)

    def _window(self, keys: int, alibi: bool) -> tuple[int, int]:
        """`window_size` for a call whose bound on KV lengths is `keys`."""
        left, right = self.spec.window
        # Under a plain causal mask ALiBi is added as slope * j, which shifts the LSE and loses precision far from the
        # start (2.8.3). Under a window it is the true distance, so ask for the largest one that it does not ignore.
        if alibi and not 0 <= left < keys:
            left = keys - 1
        return left, right

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        spec, table = self.spec, self.page_table
        k, v = as_nhd(k, spec.layout), as_nhd(v, spec.layout)
        slopes = None if extras.alibi_slopes is None else extras.alibi_slopes.float()
        if self._size:
            keys = k.shape[1] * (1 if table is None else table.shape[1])
            out, lse = self._kvcache(
                q.unflatten(0, (self._size, -1)),
                k,
                v,
                cache_seqlens=self.kv_lens,
                cache_leftpad=self.kv_starts,
                block_table=table,
                window_size=self._window(keys, slopes is not None),
                alibi_slopes=slopes,
            )
            return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1) if spec.return_lse else None
        # With `max_seqlen_q` of 1 it assumes exactly one query in every sequence. It also clamps each side of the
        # window to `max_seqlen_k`, which hides keys if a sequence has more queries than that.
        queries = max(self.max_q_len, 2)
        keys = max(self.max_kv_len, queries)
        window = self._window(keys, slopes is not None)
        live, rows = self._live, len(q)
        offsets = (live or self).cu_seqlens_q, self.cu_seqlens_k
        if live:
            q = q.index_select(0, live.sources[:rows])
        result, lse, _ = self._varlen(
            q, k, v, *offsets, queries, keys, window_size=window, alibi_slopes=slopes, block_table=table
        )
        if not live:
            return result, lse.T if spec.return_lse else None
        places = live.places[:rows]  # There may be fewer than rows.
        torch.index_select(result, 0, places, out=out[: len(places)])
        return out, pad(lse.T[places], (0, 0, 0, rows - len(places))) if spec.return_lse else None
