"""What came of running a case, and the judge that compares its answers with the right ones."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from attnhub.conformance import criterion
from attnhub.conformance.criterion import LIMIT, Expected

_SAMPLED = 16_384  # Numbers of an answer that are kept, to compare backends that ran in different processes.


class Sample(NamedTuple):
    """Rows spread evenly over an answer, each with the error that scores 1."""

    rows: np.ndarray
    unit: np.ndarray


@dataclass(frozen=True)
class Outcome:
    """`status` is "passed", "failed", "refused" (outside the backend's rows) or "skipped" (cannot run here)."""

    status: str
    score: float | None = None  # The worst of the case's answers, if it got that far.
    detail: str = ""
    sample: Sample | None = None
    lse_only: bool = False  # It failed on the LSE, with the output right.
    level: float | None = None  # Of the scores that the backend got, which its `max_score` may have lowered.


class Mismatch(Exception):
    """The backend broke the contract."""


class Judge:
    """Scores each answer of one case, keeps the worst score, and raises `Mismatch` at the first wrong answer."""

    def __init__(self) -> None:
        self.score: float | None = None
        self.sample: Sample | None = None
        self.lse_only = False

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise Mismatch(otherwise)

    def tensor(self, what: str, got: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        found = (tuple(got.shape), got.dtype, got.device) if isinstance(got, torch.Tensor) else type(got).__name__
        self.require(found == (shape, dtype, device), f"{what} is {found}, not {(shape, dtype, device)}")

    def rows(self, what: str, got: torch.Tensor, expected: Expected) -> None:
        got = got.reshape(expected.out.shape)
        if self.sample is None and got.numel():
            flat, unit = got.flatten(0, -2), expected.unit.flatten()
            step = flat.numel() // _SAMPLED | 1
            self.sample = Sample(flat[::step].float().cpu().numpy(), unit[::step].float().cpu().numpy())
        self._worst(what, got, criterion.scores(got, expected.out, expected.unit))

    def attention(self, result: Any, q: torch.Tensor, expected: Expected, lse: bool, when: str = "") -> None:
        """Judge what `prefill`, `decode` or `Plan.run` returned for `q`."""
        out = result[0] if lse else result
        self.tensor(f"the output{when}", out, (*q.shape[:-1], expected.out.shape[-1]), q.dtype, q.device)
        self.rows(f"the output{when}", out, expected)
        if lse:
            self.lse_only = True
            self.tensor(f"the LSE{when}", result[1], tuple(q.shape[:-1]), torch.float32, q.device)
            got = result[1].reshape(expected.unit.shape)
            self._worst(f"the LSE{when}", got[..., None], criterion.lse_scores(got, expected))
            self.lse_only = False

    def _worst(self, what: str, got: torch.Tensor, scores: torch.Tensor) -> None:
        worst = float(scores.max()) if scores.numel() else 0.0
        self.score = max(self.score or 0.0, worst)
        if worst > LIMIT:
            at = tuple(int(i) for i in np.unravel_index(int(scores.argmax()), scores.shape))
            how = f"scores {worst:,.1f} (limit {LIMIT:g})"
            if math.isinf(worst):
                how = "is not the exact value due" if got[at].float().isfinite().all() else "holds NaN or infinity"
            count = f"{int((scores > LIMIT).sum()):,} of {scores.numel():,} rows are wrong"
            raise Mismatch(f"{what} {how} at {list(at)}; {count}")
