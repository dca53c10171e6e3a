"""FlashAttention 3 over an FP8 cache, as vLLM calls it. It is a peer to be timed, and never a backend to serve with.

It multiplies in FP8, so the queries and the probabilities are rounded too, and it is less exact than attnhub promises.
"""

import dataclasses

import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.flash_attn.v3 import FlashAttn3Backend
from attnhub.bench.problem import Problem
from attnhub.core.support import Support
from attnhub.core.tensors import Extras

FP8 = torch.float8_e4m3fn
_COARSER = 4  # Its error may be this many times the usual limit: e4m3 is 16 times as coarse as bfloat16.


def score(problem: Problem, q: torch.Tensor, out: torch.Tensor) -> float:
    """`Problem.score`, for the queries as it sees them."""
    return problem.score(q.to(FP8).to(q.dtype), out) / _COARSER


class RoundedFlashAttn3(FlashAttn3Backend):
    name = "fa3_fp8"
    rank = 0

    @classmethod
    def rows_here(cls) -> tuple[Support, ...]:
        return tuple(
            dataclasses.replace(row, archs=range(90, 91), dtypes=(torch.bfloat16,), fp8=(FP8,))
            for row in super().rows_here()
            if row.label == "paged" and not row.value_dims and "FP8" not in cls._build.disabled
        )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._rounded: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # With its q, so that no address comes twice.

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        """A q is rounded only in its first call, which is not timed: vLLM fuses that into the kernel before."""
        if q.data_ptr() not in self._rounded:
            self._rounded[q.data_ptr()] = q, q.to(FP8)
        return super().run(self._rounded[q.data_ptr()][1], k, v, out, extras)
