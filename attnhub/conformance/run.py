"""Runs one case on one named backend, in this process, through the public API."""

import torch

from attnhub import hardware
from attnhub.conformance import checks
from attnhub.conformance.case import Case
from attnhub.conformance.outcome import Judge, Mismatch, Outcome, Skip
from attnhub.dispatch import select
from attnhub.errors import Unsupported
from attnhub.support import Support


def _promised(backend: str, case: Case, device: torch.device) -> Case:
    """A backend that declares a need for finite unused memory gets that."""
    cls = select.named_backend(backend)
    assert cls is not None
    row = select.fit(cls, select.Request(case.spec, hardware.detect(device), device, case.usage))
    return case.but(poison="none") if isinstance(row, Support) and "finite_cache" in row.needs else case


def run(backend: str, case: Case, device: torch.device) -> tuple[Outcome, Exception | None]:
    """The outcome, and the exception behind it, if any."""
    judge, case = Judge(), _promised(backend, case, device)
    try:
        with torch.no_grad():
            checks.CHECKS[case.check](judge, backend, case, device)
    except Mismatch as error:
        return Outcome("failed", judge.score, str(error), judge.sample, judge.lse_only), None
    except (Skip, MemoryError, torch.OutOfMemoryError) as error:
        return Outcome("skipped", detail=str(error).partition("\n")[0][:200] or "out of memory"), None
    except Exception as error:
        if isinstance(error, Unsupported) and (refusals := select.refusals_in(error)):
            return Outcome("refused", detail=refusals[0].reason), error
        return Outcome("failed", judge.score, f"raised {type(error).__name__}: {str(error).strip()[:400]}"), error
    return Outcome("passed", judge.score, sample=judge.sample), None
