"""FlashInfer's rows, and which of its wrappers serves each."""

import dataclasses
import importlib.util
import os
import shutil
from types import ModuleType

import torch

from attnhub.backends.base import Result, Run, Setup
from attnhub.backends.common import caches
from attnhub.backends.common.vendor import VendorBackend, require
from attnhub.backends.flashinfer.wrappers import Latent, Prefill
from attnhub.core.errors import Unsupported
from attnhub.core.hardware import Hardware
from attnhub.core.spec import Spec
from attnhub.core.step import Step
from attnhub.core.support import Refusal, Support, Usage
from attnhub.core.tensors import Extras

_UNSIGNED = 2**32  # Offsets into q, and into packed K and V, wrap here. Those into pages do not.

# Head sizes that are not a multiple of 64 are not rejected, and give wrong answers (0.7.2). Sinks passed to `run` are
# ignored, and ALiBi knows only its own slopes.
_FEATURES = ("causal", "non_causal", "window_left", "softcap_tanh", "sinks", "lse", "num_splits")
_PACKED = Support(
    label="packed prefill",
    platforms=("cuda",),
    archs=range(80, 1000),
    kv=("ragged",),
    head_dims=(64, 128, 256, 512),
    features=_FEATURES,
    needs=("host_lens",),
    repairs=("lse_log2", "empty_rows", "sinks"),
)
_PAGED = dataclasses.replace(
    _PACKED,
    label="paged prefill and decode",
    fp8=(torch.float8_e4m3fn, torch.float8_e5m2),
    kv=("ragged", "paged"),
    layouts=("NHD", "HND"),
    features=(*_FEATURES, "float_scales"),
)
# On Hopper it goes before FlashAttention 3 for this decode, where it is between 5% slower and 60% faster, and for MLA.
_AHEAD = 85
_DECODE = dataclasses.replace(_PAGED, archs=range(90, 91), head_dims=(128, 256), max_q_len=1, rank=_AHEAD)
_REPLAYED = dataclasses.replace(
    _PAGED, label="paged decode", kv=("paged",), max_q_len=16, features=(*_PAGED.features, "cuda_graph")
)
_MLA = Support(
    label="MLA decode",
    platforms=("cuda",),
    archs=range(80, 1000),
    kv=("paged",),
    layouts=("NHD", "HND"),
    head_dims=(576,),
    value_dims=(512,),
    groups=(1, 2, 4, 8, 16, 32, 64, 128),  # If a Q tile ends amid a query's heads, the causal mask can lose a key.
    max_q_len=8,
    max_seqs=1023,  # Its work list holds 16,384 work items.
    features=("causal", "non_causal", "sinks", "lse"),
    needs=("host_lens", "value_in_key"),
    repairs=("empty_rows", "sinks"),
    rank=_AHEAD,
)
# Above 64 heads, the shape of its grid depends on the batch.
_MLA_REPLAYED = dataclasses.replace(
    _MLA, groups=range(1, 65), max_q_len=1, max_seqs=8191, features=(*_MLA.features, "cuda_graph")
)


def _library() -> tuple[ModuleType, str]:
    return require("flashinfer-python", "flashinfer", ">=0.7.2,<0.8")


def _can_get_kernels() -> bool:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    compilers = ("nvcc", *(os.path.join(home, "bin", "nvcc") for home in homes if home))
    return any(map(shutil.which, compilers)) or importlib.util.find_spec("flashinfer_jit_cache") is not None


class FlashInferBackend(VendorBackend):
    name = "flashinfer"
    rank = 70
    evidence = "run on an H100 (flashinfer-python 0.7.2.post1)"
    install = 'pip install ".[flashinfer]", with the CUDA toolkit (nvcc) or FlashInfer\'s flashinfer-jit-cache'
    rows = (
        _PACKED,
        _DECODE,
        _PAGED,
        _REPLAYED,
        dataclasses.replace(
            _PACKED, head_dims=(192,), value_dims=(128,), kv=("ragged", "paged"), layouts=_PAGED.layouts
        ),
        _MLA,
        _MLA_REPLAYED,
        *(
            dataclasses.replace(row, archs=range(75, 76), dtypes=(torch.float16,), fp8=(), head_dims=(64, 128))
            for row in (_PACKED, _PAGED)
        ),
    )

    @classmethod
    def probe(cls) -> dict[str, str]:
        version = _library()[1]
        if not _can_get_kernels():
            raise Unsupported(f"flashinfer-python {version} compiles its kernels on first use, but nvcc was not found")
        return {"flashinfer-python": version}

    @classmethod
    def supports(cls, spec: Spec, hardware: Hardware, usage: Usage) -> Support | Refusal:
        row = super().supports(spec, hardware, usage)
        if isinstance(row, Support) and "value_in_key" in row.needs and spec.kv_heads != 1:
            return Refusal("takes MLA with one KV head only", "use another backend")
        return row

    @classmethod
    def refuse_cache(cls, spec: Spec, row: Support, k: torch.Tensor, v: torch.Tensor) -> Refusal | None:
        if max(caches.span(x[0] if spec.page_size else x) for x in (k, v)) > _UNSIGNED:
            return Refusal("addresses at most 2^32 elements of packed keys, or of one page", "use a paged cache")
        if max(k.stride(0), v.stride(0)) >= _UNSIGNED:
            return Refusal("keeps a cache's strides in 32 bits", "use a contiguous cache")
        return None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._wrapper = (Latent if "value_in_key" in self.row.needs else Prefill)(_library()[0], setup)

    def update(self, step: Step) -> None:
        self._wrapper.update(step)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        return self._wrapper.run(q, k, v, out, extras)

    def bind(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Run:
        if max(caches.span(q), out.numel()) > _UNSIGNED:
            raise Unsupported(
                "flashinfer addresses at most 2^32 elements of q. Split the batch, or use another backend"
            )
        self._wrapper.expect(k, v)
        return self._wrapper.run
