"""The conformance suite, for the tests of a backend."""

from attnhub import hardware
from attnhub.conformance import notation, run
from attnhub.conformance.case import Case
from attnhub.hardware import DeviceLike

__all__ = ["Case", "check"]


def check(backend: str, case: Case | str, device: DeviceLike = None) -> float:
    """Run `case` on the named backend and return its worst score, where 8 is the limit.

    Raises `AssertionError` if the backend is wrong, `Unsupported` if its rows refuse the case, and
    `unittest.SkipTest`, which pytest honours, if the case cannot run on this machine.
    """
    __tracebackhide__ = True
    case = notation.parse(case, [Case]) if isinstance(case, str) else case
    outcome, error = run.run(backend, case, hardware.resolve(device))
    if outcome.status == "failed":
        raise AssertionError(f"{backend}: {outcome.detail}\ncase: {case}") from error
    if error:
        raise error
    if outcome.status == "skipped":
        import unittest

        raise unittest.SkipTest(outcome.detail)
    return outcome.score or 0.0
