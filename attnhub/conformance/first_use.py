"""Runs the first-use check inside the caller's process, and leaves that as it was."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from attnhub.conformance import shaped
from attnhub.conformance.case import Case
from attnhub.conformance.inputs import build
from attnhub.conformance.outcome import Outcome
from attnhub.conformance.run import run as run_case
from attnhub.spec import Spec
from attnhub.support import Support, Usage


@contextlib.contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Out of the caller's autocast and default device, and with its random states restored afterwards.

    The inputs come from private generators, but the backend under test may use the global ones.
    """
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.index is None else [device.index]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"))
        stack.enter_context(torch.inference_mode(False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        stack.callback(random.setstate, python)
        stack.callback(np.random.set_state, numpy)
        yield


def run(backend: str, device: torch.device, spec: Spec, usage: Usage, row: Support) -> tuple[Case, Outcome]:
    """The first case that failed; or else one that could not run; or else one that passed, if any did."""
    results = []
    with _apart(device):
        for case in shaped.for_first_use(spec, usage, row):
            try:
                float(build(case, device).q.sum())
            except Exception as error:  # As under a fake-tensor mode. That says nothing about the backend.
                return case, Outcome("skipped", detail=f"its inputs cannot be made ({type(error).__name__})")
            results.append((case, run_case(backend, case, device)[0]))
            if results[-1][1].status == "failed":
                break
    return min(results, key=lambda each: ("failed", "skipped", "passed", "refused").index(each[1].status))
