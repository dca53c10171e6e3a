"""`attnhub bench`."""

import fnmatch
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import RenderableType
from rich.text import Text

from attnhub.bench import plot, race, results, workloads
from attnhub.bench.plot import microseconds
from attnhub.bench.results import Benchmark, Race, Result
from attnhub.bench.workloads import Workload
from attnhub.cli import comparison, layers, options, output
from attnhub.core import hardware
from attnhub.core.errors import InvalidInput, invalid
from attnhub.models import Model

SECONDS = 600  # Some libraries compile for minutes on their first call.

Timeout = Annotated[
    int,
    typer.Option("--timeout", metavar="SECONDS", min=1, max=86_400, help="For one backend on one workload."),
]
Names = Annotated[
    list[str] | None,
    typer.Option("--workload", metavar="NAME", help="Only these, such as 'decode-*'. May be repeated."),
]
Compare = Annotated[
    bool, typer.Option("--compare", help="One row for each workload: the automatic choice against the best other.")
]
Plot = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Draw the results as .png, .svg or .pdf.")]
Saved = Annotated[
    Path | None, typer.Option("--from", metavar="FILE", help="Measure nothing: show what --json printed earlier.")
]


def of_model(model: Model, device: torch.device, kv: str | None) -> list[Workload]:
    """Each kind of batch on each layer. Unless the cache's form was given, prompts are also run without a cache."""
    forms = [form for layer in model.layers for form in ([layer] if kv else [layer, *workloads.packed(layer)])]
    return [each for form in forms for each in workloads.by_kind(form, device.type == "cpu")]


def measured(jobs: Sequence[race.Job], device: torch.device, seconds: int) -> Benchmark:
    with output.progress(len(jobs)) as advance:
        advance("measuring the device", steps=0)
        return race.run(jobs, device, seconds, advance)


def _is_news(result: Result, each: Race) -> bool:
    """Whether a result without a time is shown. A refusal is, only if no backend ran the workload."""
    return result.status != "ok" and (result.status != "refused" or not each.times)


def faults(benchmark: Benchmark) -> Iterator[RenderableType]:
    """What went wrong, each cause once with the workloads that met it."""
    met: dict[tuple[str, str], list[str]] = {}
    for each in benchmark.workloads:
        for result in each.results + each.variants:
            if _is_news(result, each):
                name = result.backend if result.way == "plain" else f"{result.backend}, {result.way}"
                met.setdefault((name, result.detail), []).append(each.name)
    if met:
        yield from ("", output.heading("Not timed"))
        yield output.pairs((name, f"{', '.join(where)}: {detail}") for (name, detail), where in met.items())


def _lines(each: Race) -> Iterator[list[RenderableType]]:
    by_name, times = {result.backend: result for result in each.results}, each.times
    for place, (name, us) in enumerate(times.items()):
        rates, timed = each.rates(us), by_name[name]
        label = Text(name + " *" * (name == each.automatic), "" if place else "bold")
        figures = [f"{rates['tflops']:#.3g}".rstrip("."), f"{rates['tbps']:#.3g}", f"{rates['floor_share']:.0%}"]
        yield [label, microseconds(us), *figures, "" if timed.graph else "eager"]
    for result in each.results:
        if _is_news(result, each):
            yield [result.backend, Text(result.status, "red" if result.is_fault else "dim"), "", "", "", ""]


def _every_time(benchmark: Benchmark) -> Iterator[RenderableType]:
    graphs = any(result.graph for each in benchmark.workloads for result in each.results)
    figures = ("us", "TFLOP/s", "TB/s", "of floor")
    table = output.table("workload", "backend", *figures, *[""] * graphs, right=figures)
    for each in benchmark.workloads:
        for at, line in enumerate(_lines(each)):
            table.add_row("" if at else each.name, *(line if graphs else line[:-1]))
    yield from (table, "")
    yield f"Microseconds per layer, {'by graph replay unless marked eager' if graphs else 'timed eagerly'}."
    yield "* is the automatic choice. Backends that refuse a workload are left out."


def _view(benchmark: Benchmark, compare: bool) -> Iterator[RenderableType]:
    yield f"{benchmark.device}, {benchmark.dtype}; " + ", ".join(map(" ".join, benchmark.versions.items()))
    yield from (f"Measured: copy {benchmark.copy_tbps:.3g} TB/s, matmul {benchmark.matmul_tflops:.3g} TFLOP/s", "")
    yield from comparison.view(benchmark) if compare else _every_time(benchmark)
    yield from filter(None, [benchmark.note])
    yield from faults(benchmark)


def _matching(everything: list[Workload], patterns: list[str] | None) -> list[Workload]:
    names = [workload.name for workload in everything]
    for pattern in patterns or ():
        if not fnmatch.filter(names, pattern):
            raise invalid("--workload", repr(pattern), f"a name or pattern that matches one of {', '.join(names)}")
    return [each for each in everything if any(fnmatch.fnmatch(each.name, pattern) for pattern in patterns or "*")]


def bench(
    model: options.Model = None,
    device: options.Device = None,
    backend: options.Backends = None,
    workload: Names = None,
    q_heads: layers.QHeads = None,
    kv_heads: layers.KvHeads = None,
    head_dim: layers.HeadDim = None,
    dtype: layers.Dtype = None,
    kv_dtype: layers.KvDtype = None,
    kv: layers.Kv = None,
    page_size: layers.PageSize = None,
    layout: layers.Layout = None,
    timeout: Timeout = SECONDS,
    plot_to: Plot = None,
    saved: Saved = None,
    as_json: options.Json = False,
    compare: Compare = False,
) -> output.Report:
    """Time the available backends, after checking each answer.

    Runs the built-in workloads, which are smaller on a CPU. With a model or a shape, runs each kind of batch on each of
    its layers instead. Exit status 1 means that a backend was wrong, crashed or hung.
    """
    shape: dict[str, Any] = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim}
    shape |= {"kv_dtype": kv_dtype, "kv": kv, "page_size": page_size, "layout": layout}
    own_shape = any(value is not None for value in (model, *shape.values()))
    if plot_to:
        plot.check(plot_to)
        output.check_writable("--plot", plot_to)
    if saved:
        if own_shape or device or backend or workload or dtype:
            raise InvalidInput("--from: measures nothing, so it takes no option but --compare, --plot and --json")
        benchmark, whole = results.load(saved), True
    else:
        where = hardware.resolve(device)
        found, whole = layers.to_run(layers.resolve(model, dtype, race.usual_dtype(where), **shape))
        usual = workloads.built_in(found.layers[0].spec.dtype, where.type == "cpu")
        chosen = _matching(of_model(found, where, kv) if own_shape else usual, workload)
        if compare:
            jobs = race.jobs_to_compare(chosen, backend, where)
        else:
            jobs = race.jobs(chosen, race.entrants(backend, where))
        benchmark = measured(jobs, where, timeout)
        if where.type == "cpu" and not own_shape:
            benchmark = replace(benchmark, note=workloads.SHRUNK)
    drawn = True
    if plot_to:
        try:
            plot.draw(benchmark, plot_to)
        except (InvalidInput, OSError) as error:  # The figures took minutes to get, so they are still shown.
            warnings.warn(f"{plot_to} was not written: {error}", stacklevel=1)
            drawn = False
    return output.Report(benchmark.as_data(), _view(benchmark, compare), benchmark.ok and drawn and whole)
