"""Turns a benchmark of each kind of batch into the timings that dispatch follows."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from attnhub.backends.base import Backend
from attnhub.bench import race
from attnhub.bench.results import Benchmark
from attnhub.bench.workloads import Workload
from attnhub.core.support import Support
from attnhub.dispatch import registry, select, timings
from attnhub.dispatch.timings import Timing

TIE = 1.03  # Times closer than this ratio are noise, and the built-in rank decides between them.


def _ranks(workload: Workload, device: torch.device, backends: Sequence[type[Backend]]) -> dict[str, int]:
    """The built-in rank of each backend that dispatch may pick for a workload."""
    request = race.request(workload, device)
    rows = {cls: select.fit(cls, request) for cls in backends}
    ranks = {cls.name: race.rank_of(cls, row) for cls, row in rows.items() if isinstance(row, Support)}
    return {name: rank for name, rank in ranks.items() if rank > 0}


def untuned(workload: Workload, device: torch.device) -> str | None:
    """The backend that the built-in ranks pick."""
    request = race.request(workload, device)
    return select.preferred(request._replace(usage=request.usage._replace(kind=None)))


def tuned(workload: Workload, device: torch.device) -> str | None:
    """The backend that dispatch picks with the saved timings."""
    return select.preferred(race.request(workload, device))


def in_order(times: Mapping[str, float], ranks: Mapping[str, int]) -> Iterator[str]:
    """Fastest first, ties going to the higher rank."""
    left = dict(times)
    while left:
        best = max((name for name in left if left[name] <= TIE * min(left.values())), key=ranks.__getitem__)
        del left[best]
        yield best


def winners(
    benchmark: Benchmark, workloads: Sequence[Workload], device: torch.device
) -> dict[tuple[str, str], list[Timing]]:
    """What `timings.save` takes. Eager times decide, since only eager calls follow them.

    A backend that was wrong or crashed on any workload is in no list. If the backend that the built-in ranks
    pick has no time for another reason, such as a lack of memory, the list is empty and the ranks still apply.
    """
    known = registry.backends()
    faulty = {result.backend for each in benchmark.workloads for result in each.results if result.is_fault}
    found = {}
    for workload, each in zip(workloads, benchmark.workloads, strict=True):
        ranks = _ranks(workload, device, [known[r.backend] for r in each.results if r.backend not in faulty])
        times = {r.backend: r.eager_us for r in each.results if r.eager_us and r.backend in ranks}
        fair = untuned(workload, device) in {*times, *faulty}
        order = in_order(times, ranks) if fair else ()
        saved = [Timing(name, round(times[name], 2), registry.probe(known[name]).versions) for name in order]
        found[timings.layer_key(workload.spec), workload.kind] = saved
    return found
