"""FlashMLA's rows, and its dense decode."""

import dataclasses

import torch

from attnhub.backends.base import Result, Setup, SparseRun
from attnhub.backends.common.caches import as_nhd
from attnhub.backends.common.vendor import VendorBackend
from attnhub.backends.flash_mla import library
from attnhub.backends.flash_mla.library import LATENT
from attnhub.backends.flash_mla.sparse import Sparse
from attnhub.core import hardware
from attnhub.core.chosen import Chosen
from attnhub.core.spec import KV_KINDS, Spec
from attnhub.core.step import Step
from attnhub.core.support import Support
from attnhub.core.tensors import Extras

_DENSE = Support(
    label="MLA decode",
    platforms=("cuda",),
    archs=range(90, 91),
    kv=("paged",),
    layouts=("NHD", "HND"),
    page_sizes=(64,),
    head_dims=(576,),
    value_dims=(LATENT,),
    groups=range(33, 129),
    max_q_len=8,
    max_seqs=2047,  # With the two bounds above, this keeps its offsets into the partial results within 32 bits.
    features=("causal", "non_causal", "sinks", "lse"),
    needs=("uniform_q", "value_in_key", "one_kv_head"),
    repairs=("empty_rows", "sinks"),
)
_SPARSE = Support(
    label="sparse MLA",
    platforms=("cuda",),
    archs=range(90, 91),
    dtypes=(torch.bfloat16,),
    kv=KV_KINDS,
    layouts=("NHD", "HND"),
    head_dims=(LATENT, 576),
    value_dims=(LATENT,),
    groups=range(1, 129),
    features=("causal", "sinks", "lse", "cuda_graph"),
    needs=("value_in_key", "one_kv_head"),
)


class FlashMlaBackend(VendorBackend):
    name = "flash_mla"
    rank = 90
    evidence = (
        "run on an H100 (vLLM 0.26); the other builds are contract-tested, never run on the hardware "
        "(FlashMLA of 2026-04, sgl-flash-mla 1.0.0, sglang-kernel 0.4.5)"
    )
    install = "install vLLM or SGLang, which bring it"
    # With 16 heads it is the slowest of the three libraries that have MLA, and with 64 or more the fastest.
    rows = (_DENSE, dataclasses.replace(_DENSE, groups=range(1, 33), rank=65))
    _sparse_rows = (_SPARSE,)
    _build: library.Build

    @classmethod
    def probe(cls) -> dict[str, str]:
        cls._build = library.load()
        return {cls._build.distribution: cls._build.version}

    @classmethod
    def _bind_sparse(
        cls,
        spec: Spec,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor,
        extras: Extras,
        chosen: Chosen,
    ) -> SparseRun:
        return Sparse(cls._build, spec, k, chosen)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._fence = torch.empty(1, dtype=torch.int32, device=self.device)

    def update(self, step: Step) -> None:
        self._size, self._kv_lens, self._table = step.size, step.kv_lens, step.page_table
        self._schedule: list[torch.Tensor | None] = [None, None]  # The step's first call makes it.
        self._captured = hardware.capturing(self.device)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        spec = self.spec
        # Its kernel is launched with PDL but never waits for the one before, which may be a `rope_write` that has let
        # it start early (vLLM 0.26). An ordinary kernel between the two does wait.
        self._fence.fill_(1)
        out, lse, *schedule = self._build.dense(
            q.unflatten(0, (self._size, -1)),
            as_nhd(k, spec.layout),
            LATENT,
            self._kv_lens,
            self._table,
            spec.softmax_scale,
            spec.window[1] == 0,
            *self._schedule,
        )
        # A schedule made in a capture has no values until the replay, so only a step made in it too may keep that.
        if self._schedule[0] is None and (self._captured or not hardware.capturing(self.device)):
            self._schedule = schedule
        return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1) if spec.return_lse else None
