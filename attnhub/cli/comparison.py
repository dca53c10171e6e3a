"""The table of `attnhub bench --compare`: the automatic choice against the fastest other backend."""

import statistics
from collections.abc import Iterator

from rich.console import RenderableType

from attnhub.bench.plot import microseconds
from attnhub.bench.results import Benchmark, Race
from attnhub.cli import output


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _cells(race: Race) -> tuple[list[str], float | None, float | None]:
    """A row of the table, its speed, and that as an engine calls it."""
    times, variants = race.times, {each.way: each.us for each in race.variants}
    peer = next((name for name in times if name != race.automatic), "-")
    ours, theirs = times.get(race.automatic or ""), times.get(peer)
    speed, engine = _ratio(theirs, ours), _ratio(theirs, variants.get("engine"))
    floor, *timed = (microseconds(us) if us else "-" for us in (race.floor_us, theirs, ours))
    ratios = (f"{x:.2f}" if x else "-" for x in (speed, engine, _ratio(variants.get("invariant"), ours)))
    return [race.name, floor, peer, *timed, *ratios], speed, engine


def _mean(what: str, speeds: list[tuple[float, float | None]]) -> str:
    plain, engine = (statistics.geometric_mean(x) for x in zip(*((a, b or a) for a, b in speeds), strict=True))
    return f"Geometric mean of {what}: {plain:.2f}, and {engine:.2f} with the engine's calls."


def view(benchmark: Benchmark) -> Iterator[RenderableType]:
    figures = ("floor", "its us", "us", "speed", "engine", "invariant")
    table, speeds, unshared = output.table("workload", figures[0], "best peer", *figures[1:], right=figures), [], []
    for race in benchmark.workloads:
        cells, speed, engine = _cells(race)
        table.add_row(*cells)
        if speed:
            speeds.append((speed, engine))
            unshared += [] if race.shares else [(speed, engine)]
    yield from (table, "")
    if speeds:
        yield _mean(f"all {len(speeds)}", speeds)
    if 0 < len(unshared) < len(speeds):
        yield _mean(f"the {len(unshared)} with no shared prefix", unshared)
    chosen = ", ".join(dict.fromkeys(race.automatic for race in benchmark.workloads if race.automatic))
    yield (
        f"`us` is the automatic choice's time for a layer ({chosen or 'none'}), and `speed` the peer's time over that. "
        "`engine` is the speed with lengths on the device, tensor scales and a plan. `invariant` is the time with "
        "batch_invariant=True over the time without."
    )
