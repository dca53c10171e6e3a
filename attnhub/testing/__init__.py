"""The conformance suite, for the tests of a backend.

@pytest.mark.parametrize("case", attnhub.testing.cases("mine"), ids=str)
def test_conforms(case):
    attnhub.testing.check("mine", case)
"""

import unittest

from attnhub.conformance.cases import suite
from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.suite import AnyCase
from attnhub.conformance.run import execute
from attnhub.core import hardware
from attnhub.core.errors import Unsupported, invalid
from attnhub.core.hardware import DeviceLike
from attnhub.dispatch import registry, select, verdicts

__all__ = ["Case", "cases", "check"]


def cases(backend: str, device: DeviceLike = None, *, full: bool = False, seed: int = 0) -> list[AnyCase]:
    """The cases that `attnhub verify` runs on the named backend. Raises `Unsupported` if that is unavailable."""
    cls, device = select.named_backend(_name(backend)), hardware.resolve(device)
    assert cls is not None
    if refusal := registry.unavailable(cls, hardware.detect(device)):
        raise Unsupported(f"backend {backend!r} is unavailable: {refusal.reason}")
    return suite.cases(cls, device, full=full, seed=seed)


def check(backend: str, case: AnyCase | str, device: DeviceLike = None) -> float:
    """Run `case` on the named backend in this process, and return its worst score. The limit is 8.

    Raises `AssertionError` if the backend is wrong, `Unsupported` if its rows do not take the case, and
    `unittest.SkipTest`, which pytest honours, if the case cannot run on this machine. No verdict is saved.
    """
    __tracebackhide__ = True
    case, device = suite.parse(case) if isinstance(case, str) else case, hardware.resolve(device)
    if not isinstance(case, AnyCase):
        raise invalid("case", type(case).__name__, "one of `cases`, a `Case`, or the word that either prints as")
    outcome, error = execute.run(_name(backend), case, device)
    if outcome.status == "failed":
        replay = verdicts.replay_command(backend, device, str(case))
        raise AssertionError(f"{backend}: {outcome.detail}\nreplay: {replay}") from error
    if error:
        raise error
    if outcome.status == "skipped":
        raise unittest.SkipTest(outcome.detail)
    return outcome.score or 0.0


def _name(backend: str) -> str:
    if not isinstance(backend, str):
        raise invalid("backend", repr(backend), "a backend's name")
    return backend
