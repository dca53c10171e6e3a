"""Runs one case on one named backend, in this process, through the public API."""

import math
import traceback

import torch

from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.sparse_case import SparseCase
from attnhub.conformance.cases.suite import AnyCase
from attnhub.conformance.run import cache_checks, checks, memory, sparse_checks
from attnhub.conformance.run.outcome import Judge, Mismatch, Outcome
from attnhub.core import hardware
from attnhub.core.errors import Unsupported
from attnhub.core.support import Support
from attnhub.dispatch import select

_NO_MEMORY = ("out of memory", "can't allocate memory")  # Not every allocator raises torch.OutOfMemoryError.


def _promised(backend: str, case: Case, device: torch.device) -> Case:
    """A backend that declares a need for finite unused memory gets that, and no score past its `max_score`."""
    cls = select.named_backend(backend)
    assert cls is not None
    if abs(case.level) > cls.max_score:
        case = case.but(level=math.copysign(cls.max_score, case.level))
    row = select.fit(cls, select.Request(case.spec, hardware.detect(device), device, case.usage))
    return case.but(poison="none") if isinstance(row, Support) and "finite_cache" in row.needs else case


def run(backend: str, case: AnyCase, device: torch.device) -> tuple[Outcome, Exception | None]:
    """The outcome, and the exception behind it, if any."""
    cls = select.named_backend(backend)
    if cls and isinstance(case, SparseCase) and abs(case.level) > cls.max_score:
        case = case.but(level=math.copysign(cls.max_score, case.level))
    case = _promised(backend, case, device) if isinstance(case, Case) else case
    twin = memory.small_twin(case, device)
    if twin is None:
        return _attempt(backend, case, device)
    _attempt(backend, twin, device)
    with memory.turn(device):
        return _attempt(backend, case, device)


def _attempt(backend: str, case: AnyCase, device: torch.device) -> tuple[Outcome, Exception | None]:
    judge, level = Judge(), case.level if isinstance(case, Case | SparseCase) else None
    try:
        with torch.no_grad(), hardware.on_device(device):
            if isinstance(case, Case):
                checks.CHECKS[case.check](judge, backend, case, device)
            elif isinstance(case, SparseCase):
                sparse_checks.check(judge, backend, case, device)
            else:
                cache_checks.check(judge, backend, case, device)
    except Mismatch as error:
        return Outcome("failed", judge.score, str(error), judge.sample, judge.lse_only, level), None
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, Exception) else None
        traceback.clear_frames(error.__traceback__)  # They hold the case's tensors.
        if isinstance(error, Unsupported) and (refusals := select.refusals_in(error)):
            return Outcome("refused", detail=refusals[0].reason), cause
        text = " ".join(str(error).split())[:400]
        if isinstance(error, MemoryError) or any(words in text for words in _NO_MEMORY):
            return Outcome("skipped", detail=text.partition(". ")[0] or "out of memory"), None
        return Outcome("failed", judge.score, f"raised {type(error).__name__}: {text}"), cause
    return Outcome("passed", judge.score, sample=judge.sample, level=level), None
