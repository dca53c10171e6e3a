"""Measures one backend on one workload, in this process: its answer first, then its time."""

import functools
import math
from dataclasses import replace

import torch

from attnhub.bench import clock, rounded
from attnhub.bench.problem import Problem
from attnhub.bench.results import Result
from attnhub.bench.workloads import Workload
from attnhub.conformance.criterion import LIMIT
from attnhub.core.errors import Unsupported
from attnhub.core.hardware import on_device
from attnhub.dispatch import registry, select

_SCORE_STD = 3  # Of the scores in the first check. A nearly uniform softmax would hide a wrong scale or softcap.
_L2_MULTIPLE = 6  # A pass over the layers moves this many times the L2's size, so that no layer finds its data there.


def _room(device: torch.device) -> int:
    """Memory for copies of the tensors."""
    return min(torch.cuda.mem_get_info(device)[0] // 2, 16 << 30) if device.type == "cuda" else 256 << 20


def _wrong(backend: str, score: float, when: str = "") -> Result:
    how = "is not finite or not of the right shape" if math.isinf(score) else f"scores {score:.3g} (limit {LIMIT:g})"
    return Result(backend, "wrong", f"the answer{when} {how}", score=score)


def _measure(backend: str, workload: Workload, device: torch.device, way: str) -> Result:
    if way == "invariant":
        workload = replace(workload, spec=replace(workload.spec, batch_invariant=True))
    problem = Problem(workload, device)
    attend = problem.engine_call(backend) if way == "engine" else problem.call(backend)
    rounds = issubclass(registry.backends()[backend], rounded.RoundedFlashAttn3)
    scored = functools.partial(rounded.score, problem) if rounds else problem.score
    sharp = problem.tensors._replace(q=problem.tensors.q * _SCORE_STD)
    if (score := scored(sharp.q, attend(sharp))) > LIMIT:
        return _wrong(backend, score)
    del sharp
    layers = problem.layers(_L2_MULTIPLE * clock.cache_bytes(device), _room(device))
    calls = [functools.partial(attend, tensors) for tensors in layers]
    if device.type == "cuda":  # A capture would free the cache, and kernels run slower for a moment after that.
        torch.cuda.empty_cache()
    us = eager_us = clock.eager_us(calls, device)
    if captured := clock.capture(calls, device):
        graph, out = captured
        us = clock.replay_us(graph, len(calls))
    else:
        out = calls[0]()
    if (after := scored(problem.tensors.q, out)) > LIMIT:
        return _wrong(backend, after, " under graph replay" if captured else " to a later call")
    return Result(backend, "ok", score=max(score, after), us=us, eager_us=eager_us, graph=captured is not None)


def measure(backend: str, workload: Workload, device: torch.device, way: str = "plain") -> Result:
    """Refusals and a lack of memory are results. Whatever else the backend raises is passed on."""
    try:
        with torch.no_grad(), on_device(device):
            return _measure(backend, workload, device, way)
    except Unsupported as error:
        refusals = select.refusals_in(error)
        return Result(backend, "refused", refusals[0].reason if refusals else str(error))
    except (torch.OutOfMemoryError, MemoryError):
        return Result(backend, "skipped", "out of memory")
