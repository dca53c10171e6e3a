"""Runs backends over workloads, one backend after another and each in its own process."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from attnhub.backends.base import Backend
from attnhub.bench import clock
from attnhub.bench.measure import measure
from attnhub.bench.results import Benchmark, Race, Result
from attnhub.bench.workloads import Workload
from attnhub.conformance.run.isolation import Lost, isolated
from attnhub.core import hardware
from attnhub.core.errors import Unsupported, invalid
from attnhub.core.support import Refusal, Support, describe, runs_on
from attnhub.dispatch import registry, select


def usual_dtype(device: torch.device) -> torch.dtype:
    """What models are served in on this device."""
    on = hardware.detect(device)
    return torch.float32 if on.platform == "cpu" else torch.float16 if 0 < on.sm < 80 else torch.bfloat16


def rank_of(cls: type[Backend], row: Support) -> int:
    return cls.rank if row.rank is None else row.rank


def request(workload: Workload, device: torch.device) -> select.Request:
    """A workload as a question for dispatch."""
    return select.Request(workload.spec, hardware.detect(device), device, workload.usage)


def entrants(names: Iterable[str] | None, device: torch.device) -> list[type[Backend]]:
    """The named backends, or else each available one that dispatch may pick automatically."""
    on, known = hardware.detect(device), registry.backends()
    if not names:
        usable = (known[name] for name in registry.available_backends(device))
        return [cls for cls in usable if any(rank_of(cls, row) > 0 for row in cls.rows if runs_on(row, on))]
    named = [cls for name in dict.fromkeys(names) if (cls := select.named_backend(name))]
    for cls in named:
        if refusal := registry.unavailable(cls, on):
            raise Unsupported(f"--backend {cls.name}: {refusal.reason} (remedy: {refusal.remedy or 'leave it out'})")
    return named


def _in_child(cls: type[Backend], job: tuple[Workload, torch.device]) -> Result:
    registry.register_backend(cls)
    return measure(cls.name, job[0], hardware.resolve(job[1]))


def run(
    workloads: Sequence[Workload],
    backends: Sequence[type[Backend]],
    device: torch.device,
    seconds: float,
    advance: Callable[[str], None] = lambda done: None,
) -> Benchmark:
    """Measure every pair, calling `advance` after each. A crash, or a pair that takes over `seconds`, is a result."""
    if device.type == "meta":
        raise invalid("device", device, "one that computes")
    on, dtype = hardware.detect(device), workloads[0].spec.dtype
    rates = clock.rates(device, dtype)
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    results: dict[tuple[Workload, type[Backend]], Result] = {}
    for workload in workloads:
        asked = request(workload, device)
        for cls in backends:
            if isinstance(row := select.fit(cls, asked._replace(spec=replace(asked.spec, backend=cls.name))), Refusal):
                results[workload, cls] = Result(cls.name, "refused", row.reason)
                advance(f"{cls.name}: {workload.name}")
    jobs = {cls: [(w, device) for w in workloads if (w, cls) not in results] for cls in backends}
    for cls, (workload, _), result in isolated(_in_child, jobs, seconds=seconds):
        if isinstance(result, Lost):
            result = Result(cls.name, "failed", f"{result.how}: {result.detail}")
        results[workload, cls] = result
        advance(f"{cls.name}: {workload.name}")

    def race(w: Workload) -> Race:
        return Race(
            name=w.name,
            kind=w.kind,
            shape=w.in_words(),
            flop=w.flop,
            bytes=w.bytes,
            floor_us=rates.floor_us(w.flop, w.bytes),
            automatic=select.preferred(request(w, device)),
            results=tuple(results[w, cls] for cls in backends),
        )

    versions = {"attnhub": sys.modules["attnhub"].__version__, "torch": str(torch.__version__)}
    for cls in backends:
        versions |= registry.probe(cls).versions
    return Benchmark(
        device=on.name,
        dtype=describe([dtype]),
        versions=versions,
        copy_tbps=rates.bytes_per_us / 1e6,
        matmul_tflops=rates.flop_per_us / 1e6,
        workloads=tuple(map(race, workloads)),
    )
