"""Runs the first-use check inside the caller's process, and leaves that as it was."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from attnhub.conformance.cases import shaped, sparse_corpus
from attnhub.conformance.cases.cache_case import CACHE_CASES
from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.inputs import Draws, build
from attnhub.conformance.cases.suite import AnyCase
from attnhub.conformance.run import execute
from attnhub.conformance.run.outcome import Outcome
from attnhub.core.spec import Spec
from attnhub.core.support import Support, Usage
from attnhub.dispatch import registry

_SYNC_IS_ERROR = 2


@contextlib.contextmanager
def apart(device: torch.device) -> Iterator[None]:
    """Out of the caller's inference mode, default device and autocast, which belong to its thread.

    The global random generators belong to every thread, so they are neither used nor saved and restored.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        # The check waits for the device. Sync debug mode is process-wide, so it is lifted only for a lone thread.
        if device.type == "cuda" and threading.active_count() == 1 and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def may_wait(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_sync_debug_mode() != _SYNC_IS_ERROR


def _run(backend: str, device: torch.device, cases: Iterable[AnyCase]) -> tuple[AnyCase, Outcome]:
    """The first case that failed; or else one that could not run; or else one that passed, if any did."""
    results = []
    with apart(device):
        for case in cases:
            if not may_wait(device):
                return case, Outcome("skipped", detail="it waits for the device, which sync debug mode forbids")
            try:
                float((build(case, device).q if isinstance(case, Case) else Draws(0, device).normal(1)).sum())
            except Exception as error:  # As under a fake-tensor mode. That says nothing about the backend.
                return case, Outcome("skipped", detail=f"its inputs cannot be made ({type(error).__name__})")
            results.append((case, execute.run(backend, case, device)[0]))
            if results[-1][1].status == "failed":
                break
    return min(results, key=lambda each: ("failed", "skipped", "passed", "refused").index(each[1].status))


def attention(backend: str, device: torch.device, spec: Spec, usage: Usage, row: Support) -> tuple[AnyCase, Outcome]:
    finds_prefixes = registry.backends()[backend]._finds_prefixes
    return _run(backend, device, shaped.for_first_use(spec, usage, row, finds_prefixes))


def cache_op(backend: str, device: torch.device, op: str, fields: dict[str, Any]) -> tuple[AnyCase, Outcome]:
    return _run(backend, device, [kind(**fields) for kind in CACHE_CASES if kind.tag == op])


def sparse(backend: str, device: torch.device, fields: dict[str, Any]) -> tuple[AnyCase, Outcome]:
    return _run(backend, device, sparse_corpus.for_first_use(fields))
