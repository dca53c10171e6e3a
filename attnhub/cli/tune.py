"""`attnhub tune`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import RenderableType
from rich.text import Text

from attnhub.bench import race, tuning
from attnhub.bench.plot import microseconds
from attnhub.bench.results import Benchmark
from attnhub.cli import layers, options, output
from attnhub.cli.bench import SECONDS, Timeout, faults, measured, of_model
from attnhub.core import hardware
from attnhub.dispatch import timings


def _outcome(saved: bool, what: str) -> RenderableType:
    return output.one_line(f"{what} {timings.path()}" if saved else f"Could not write {timings.path()}")


def _view(benchmark: Benchmark, kinds: list[dict[str, Any]], saved: bool) -> Iterator[RenderableType]:
    yield from (f"{benchmark.device}, {benchmark.dtype}: microseconds an eager call", "")
    table = output.table("batch", "untuned", "us", "tuned", "us ", right=("us", "us "))
    for kind in kinds:
        cells: list[RenderableType] = []
        for name in (kind["untuned"], kind["tuned"]):
            us = next((timing["us"] for timing in kind["timings"] if timing["backend"] == name), None)
            cells += [Text(name or "none", "" if name == kind["untuned"] else "bold"), microseconds(us) if us else "-"]
        table.add_row(kind["name"], *cells)
    yield table
    yield from faults(benchmark)
    yield from ("", _outcome(saved, "Saved in"))


def tune(
    model: options.Model = None,
    device: options.Device = None,
    backend: Annotated[
        list[str] | None, typer.Option("--backend", metavar="NAME", help="Race only this against the untuned choice.")
    ] = None,
    q_heads: layers.QHeads = None,
    kv_heads: layers.KvHeads = None,
    head_dim: layers.HeadDim = None,
    dtype: layers.Dtype = None,
    kv_dtype: layers.KvDtype = None,
    kv: layers.Kv = None,
    page_size: layers.PageSize = None,
    layout: layers.Layout = None,
    timeout: Timeout = SECONDS,
    reset: Annotated[bool, typer.Option("--reset", help="Measure nothing: forget this device's timings.")] = False,
    as_json: options.Json = False,
) -> output.Report:
    """Find the fastest backend for each kind of batch, and have dispatch use it.

    Tunes a model's layers, or one layer given by flags, which start from 32/8 heads of 128. Exit status 1 means that a
    backend was wrong, crashed or hung, or that the timings could not be saved.
    """
    where = hardware.resolve(device)
    on, data = hardware.detect(where), dict[str, Any](path=str(timings.path()))
    if reset:
        saved = timings.forget(on)
        return output.Report(data | {"saved": saved}, [_outcome(saved, f"Forgot the timings of {on.name} in")], saved)
    shape = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim}
    cache = {"kv_dtype": kv_dtype, "kv": kv, "page_size": page_size, "layout": layout}
    found, whole = layers.to_run(layers.resolve(model, dtype, race.usual_dtype(where), **shape, **cache))
    chosen = of_model(found, where, kv)
    untuned = [tuning.untuned(workload, where) for workload in chosen]
    entrants = race.entrants(backend and [*backend, *filter(None, untuned)], where)
    benchmark = measured(race.jobs(chosen, entrants), where, timeout)
    winners = tuning.winners(benchmark, chosen, where)
    saved = timings.save(on, winners)
    kinds = [
        {"name": workload.name, "kind": workload.kind, "untuned": before, "tuned": tuning.tuned(workload, where)}
        | {"timings": [timing._asdict() for timing in winners[timings.layer_key(workload.spec), workload.kind]]}
        for workload, before in zip(chosen, untuned, strict=True)
    ]
    data |= {"saved": saved, "kinds": kinds, "benchmark": benchmark.as_data()}
    return output.Report(data, _view(benchmark, kinds, saved), saved and benchmark.ok and whole)
