"""Runs backends over workloads, one backend after another and each in its own process."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from attnhub.backends.base import Backend
from attnhub.backends.flash_attn.v3 import FlashAttn3Backend
from attnhub.bench import clock, rounded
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


class Job(NamedTuple):
    backend: type[Backend]
    workload: Workload
    way: str = "plain"  # As in `Result`.


def jobs(workloads: Sequence[Workload], backends: Sequence[type[Backend]]) -> list[Job]:
    return [Job(cls, workload) for workload in workloads for cls in backends]


def jobs_to_compare(workloads: Sequence[Workload], names: Sequence[str] | None, device: torch.device) -> list[Job]:
    """Those of the named backends, the automatic choice called in each way, and FlashAttention 3 in FP8."""
    automatic = [select.preferred(request(workload, device)) for workload in workloads]
    backends = entrants(names and [*filter(None, automatic), *names], device)
    found = jobs(workloads, backends)
    for workload, name in zip(workloads, automatic, strict=True):
        ways = ("engine", "invariant") if workload.spec.kv == "paged" else ("invariant",)
        found += [Job(cls, workload, way) for cls in backends if cls.name == name for way in ways]
        if workload.spec.kv_dtype == rounded.FP8 and FlashAttn3Backend in backends:
            found.append(Job(rounded.RoundedFlashAttn3, workload))
    return found


def _in_child(group: object, item: tuple[Job, torch.device]) -> Result:
    job, device = item
    registry.register_backend(job.backend)
    return measure(job.backend.name, job.workload, hardware.resolve(device), job.way)


def run(
    todo: Sequence[Job], device: torch.device, seconds: float, advance: Callable[[str], None] = lambda done: None
) -> Benchmark:
    """Measure every job, calling `advance` after each. A crash, or a job that takes over `seconds`, is a result."""
    if device.type == "meta":
        raise invalid("device", device, "one that computes")
    on, dtype = hardware.detect(device), todo[0].workload.spec.dtype
    rates = clock.rates(device, dtype)
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    results: dict[Job, Result] = {}

    def record(job: Job, result: Result) -> None:
        results[job] = replace(result, way=job.way)
        advance(f"{job.backend.name}: {job.workload.name}")

    groups: dict[tuple[type[Backend], str], list[tuple[Job, torch.device]]] = {}
    for job in todo:
        cls, asked = job.backend, request(job.workload, device)
        if isinstance(row := select.fit(cls, asked._replace(spec=replace(asked.spec, backend=cls.name))), Refusal):
            record(job, Result(cls.name, "refused", row.reason))
        else:
            groups.setdefault((cls, job.way), []).append((job, device))
    for _, (job, _), result in isolated(_in_child, groups, seconds=seconds):
        lost = isinstance(result, Lost)
        record(job, Result(job.backend.name, "failed", f"{result.how}: {result.detail}") if lost else result)

    def race(w: Workload) -> Race:
        own = [results[job] for job in todo if job.workload == w]
        return Race(
            name=w.name,
            kind=w.kind,
            shape=w.in_words(),
            flop=w.flop,
            bytes=w.bytes,
            floor_us=rates.floor_us(w.flop, w.bytes),
            automatic=select.preferred(request(w, device)),
            results=tuple(each for each in own if each.way == "plain"),
            variants=tuple(each for each in own if each.way != "plain"),
            shares=w.shared_prefix > 0,
        )

    versions = {"attnhub": sys.modules["attnhub"].__version__, "torch": str(torch.__version__)}
    for cls in dict.fromkeys(job.backend for job in todo):
        versions |= registry.probe(cls).versions
    return Benchmark(
        device=on.name,
        dtype=describe([dtype]),
        versions=versions,
        copy_tbps=rates.bytes_per_us / 1e6,
        matmul_tflops=rates.flop_per_us / 1e6,
        workloads=tuple(map(race, dict.fromkeys(job.workload for job in todo))),
    )
