"""FlashAttention 3, through its torch operator, which writes in place and skips 100 µs of Python."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common.caches import FixedTensors, as_nhd
from attnhub.backends.flash_attn import v3_builds
from attnhub.backends.flash_attn.family import MASKS, FlashBackend
from attnhub.core.step import Step
from attnhub.core.support import Support
from attnhub.core.tensors import Extras

_LATENT = 512
_SMALLEST_TILE = 64  # Keys.
_MAX_SPLITS = 128  # As in FlashAttention 2.

# Sinks are added from the LSE in every build. The engines' own take only bfloat16, and give an infinite LSE where a
# sink is 88 above a split's scores, which combining then turns into NaN (vLLM 0.26).
_FEATURES = (*MASKS, "softcap_tanh", "sinks", "lse", "num_splits")
# Contiguous keys are loaded a whole tile at a time, and a NaN after the last one gets through its zero weight. With
# lengths on the host, K and V are trimmed there, and the hardware fills the tile with zeros.
_PACKED = Support(
    label="packed",
    platforms=("cuda",),
    archs=range(80, 91),
    kv=("ragged",),
    head_dims=range(8, 257, 8),
    features=_FEATURES,
    needs=("host_lens",),
    repairs=("empty_rows", "sinks"),
)
_UNTRIMMED = dataclasses.replace(
    _PACKED,
    label="packed or padded",
    kv=("ragged", "padded"),
    features=(*_FEATURES, "cuda_graph"),
    needs=("finite_cache",),
)
_PAGED = dataclasses.replace(_UNTRIMMED, label="paged", kv=("paged",), layouts=("NHD", "HND"), needs=())
_HOPPER = range(90, 91)


def _built_rows(rows: tuple[Support, ...], disabled: frozenset[str]) -> Iterator[Support]:
    """The part of each row that a build has kernels for. A head size runs on any kernel for that size or more."""
    largest = max((size for size in (64, 96, 128, 192, 256) if f"HDIM{size}" not in disabled), default=0)
    gone = {"LOCAL": {"window_left", "window_right"}, "SOFTCAP": {"softcap_tanh"}}
    lacking = set().union(*(features for flag, features in gone.items() if flag in disabled))
    for row in rows:
        # The kernel for unequal head sizes is named after the size of q k alone, which is 64 for MLA.
        width = {(192,): 192, (576,): 64}.get(row.head_dims)  # type: ignore[arg-type]
        needed = {f"HDIM{width}", f"HDIMDIFF{width}"} | ({"PAGEDKV"} if "paged" in row.kv else set())
        if largest and not needed & disabled:
            yield dataclasses.replace(
                row,
                archs=_HOPPER if "SM8X" in disabled else row.archs,
                dtypes=(torch.bfloat16,) if "FP16" in disabled else row.dtypes,
                head_dims=row.head_dims if width else range(8, largest + 1, 8),
                features=set(row.features) - lacking,
            )


class FlashAttn3Backend(FlashBackend):
    name = "flash_attn_3"
    rank = 80
    evidence = (
        "run on an H100 (vLLM 0.26, fa3-fwd 0.0.3); the other builds are contract-tested, never run on the hardware "
        "(flash_attn_3 3.0.0, sglang-kernel 0.4.5)"
    )
    install = "install vLLM or SGLang, or build the hopper folder of github.com/Dao-AILab/flash-attention"
    rows = (
        _PACKED,
        _UNTRIMMED,
        _PAGED,
        *(
            dataclasses.replace(row, archs=_HOPPER, head_dims=(192,), value_dims=(128,))
            for row in (_PACKED, _UNTRIMMED, _PAGED)
        ),
        dataclasses.replace(
            _PAGED, label="paged MLA", archs=_HOPPER, head_dims=(576,), value_dims=(_LATENT,), needs=("value_in_key",)
        ),
    )
    _build: v3_builds.Build

    @classmethod
    def probe(cls) -> dict[str, str]:
        cls._build = v3_builds.load()
        return {cls._build.distribution: cls._build.version}

    @classmethod
    def rows_here(cls) -> tuple[Support, ...]:
        return tuple(_built_rows(cls.rows, cls._build.disabled))

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._mla = "value_in_key" in self.row.needs
        # A page of whole tiles is loaded by TMA, its unused end included. Passing `leftpad_k`, even zeros, avoids that.
        self._pads = (self.spec.page_size or 0) >= _SMALLEST_TILE and not self.spec.finite_cache
        self._leftpad: torch.Tensor | None = None
        self._fixed = FixedTensors(setup.capacity is not None)

    def _splits(self) -> int:
        """`num_splits`, where 0 lets it choose. For prompts with little history, split-KV only adds a combine pass."""
        if "SPLIT" in self._build.disabled or self.max_kv_len <= 2 * self.max_q_len:
            return 1
        return min(self.spec.num_splits or 0, _MAX_SPLITS)

    def update(self, step: Step) -> None:
        super().update(step)
        spec, kv_lens = self.spec, self.kv_lens
        if kv_lens is not None and self.kv_starts is not None:  # `seqused_k` counts the left padding.
            kv_lens = self._fixed.keep("ends", kv_lens + self.kv_starts)
        if spec.kv == "padded":
            self._leftpad = self.kv_starts
        elif self._pads and (self._leftpad is None or len(self._leftpad) != step.size):
            self._leftpad = torch.zeros_like(step.kv_lens)
        self._size, self._keys = step.size, int(step.host_kv_lens.sum()) if "host_lens" in self.row.needs else None
        shared = {
            "cu_seqlens_q": self.cu_seqlens_q,
            "seqused_k": kv_lens,
            "max_seqlen_q": self.max_q_len,
            "leftpad_k": self._leftpad,
            "is_causal": spec.window[1] == 0,
            "window_size_left": spec.window[0],
            "window_size_right": spec.window[1],
            "num_splits": self._splits(),
        }
        self._options = shared | {"softmax_scale": spec.softmax_scale, "softcap": spec.softcap or 0.0}
        if spec.kv == "ragged":  # vLLM's build takes any `max_seqlen_k` for a cache's own size (0.26).
            self._options |= {"cu_seqlens_k": self.cu_seqlens_k, "max_seqlen_k": self.max_kv_len}
        elif spec.kv == "paged":
            self._options |= {"page_table": self.page_table, "scheduler_metadata": self._plan(shared)}

    def _plan(self, shared: dict[str, Any]) -> torch.Tensor | None:
        """The schedule, which each layer would otherwise work out in a kernel of its own.

        `fwd` checks only its size, so it must be made from exactly the sizes that `fwd` will find.
        """
        spec = self.spec
        if self._build.schedule is None:
            return None
        assert self.page_table is not None and spec.page_size
        schedule = self._build.schedule(
            batch_size=self._size,
            max_seqlen_k=self.page_table.shape[1] * spec.page_size,
            num_heads=spec.q_heads,
            num_heads_k=spec.kv_heads,
            headdim=spec.head_dim - _LATENT * self._mla,
            headdim_v=spec.value_dim,
            qkv_dtype=spec.kv_dtype,
            page_size=spec.page_size,
            has_softcap=bool(spec.softcap),
            **shared,
        )
        return self._fixed.keep("schedule", schedule)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        spec, more = self.spec, {}
        if spec.kv == "paged":
            k, v = as_nhd(k, spec.layout), as_nhd(v, spec.layout)
        elif spec.kv == "padded" and k.shape[0] != self._size:  # A graph plan's padding may exceed the cache.
            order = torch.arange(self._size, dtype=torch.int32, device=self.device)
            more["kv_batch_idx"] = order.clamp_(max=k.shape[0] - 1)
        elif self._keys is not None and k.shape[0] != self._keys:
            k, v = k[: self._keys], v[: self._keys]
        if self._mla:  # The scores are q k + q_v v.
            more["q_v"], q, k = q[..., :_LATENT], q[..., _LATENT:], k[..., _LATENT:]
        lse = self._build.forward(q, k, v, out=out, **self._options, **more)[1].T
        # A row with NaN scores gets an infinite LSE, and from split-KV an output of 0. Zero times that LSE is NaN.
        if self._options["num_splits"] != 1:
            out.select(-1, 0).add_(lse, alpha=0)
        return out, lse.add(lse, alpha=0) if spec.return_lse else None
