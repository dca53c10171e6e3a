"""`attnhub verify`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from attnhub import models
from attnhub.cli import options, output
from attnhub.cli.layers import to_run
from attnhub.conformance.cases import suite
from attnhub.conformance.report import findings, page
from attnhub.conformance.report.findings import Data
from attnhub.conformance.run import isolation
from attnhub.conformance.run.verify import Order, Verifier
from attnhub.core import hardware
from attnhub.core.errors import InvalidInput, Unsupported, invalid
from attnhub.core.values import integer
from attnhub.dispatch import registry, select

_COLUMNS = 5  # Backends side by side, to stay within 80 columns.


def verify(
    backend: options.Backends = None,
    model: options.Model = None,
    device: options.Device = None,
    full: Annotated[bool, typer.Option("--full", help="More combinations, and full-size workloads on a GPU.")] = False,
    case: Annotated[str | None, typer.Option("--case", metavar="CASE", help="Replay one case.")] = None,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="Draw other inputs.")] = 0,
    jobs: Annotated[
        int | None, typer.Option("--jobs", metavar="N", help="Processes at once. Default: one a core, up to 4.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option("--timeout", metavar="SECONDS", help="For one case. Default: 30 on a CPU, else 900."),
    ] = None,
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Also write one web page.")] = None,
    as_json: options.Json = False,
) -> output.Report:
    """Check each backend against float64 and the others, and save the verdicts."""
    where = hardware.resolve(device)
    if where.type == "meta":
        raise invalid("--device", where, "a device that computes")
    jobs = min(isolation.cores(), 4) if jobs is None else integer("--jobs", jobs, 1, 256)
    if timeout is not None and not 0 < timeout <= 86_400:
        raise invalid("--timeout", timeout, "seconds above 0, and a day at most")
    if case is not None and (model is not None or full or seed):
        raise InvalidInput("--case: got --model, --full or --seed too, expected none of them, as a case says it all")
    if html:
        output.check_writable("--html", html)
    loaded, whole = (None, True) if model is None else to_run(models.load(model))
    layers = [
        (layer.spec, phase == "decode", layer.value_in_key)
        for layer in (loaded.layers if loaded else ())
        for phase in layer.phases
    ]
    order = Order(full, integer("--seed", seed, 0, 2**61), layers, None if case is None else suite.parse(case))
    named = [cls for name in dict.fromkeys(backend or ()) if (cls := select.named_backend(name))]

    verifier = Verifier(where, order, jobs, timeout or (30 if where.type == "cpu" else 900))
    verifier.survey(named or sorted(registry.backends().values(), key=lambda cls: -cls.rank))
    for standing in verifier.standings.values() if named else ():
        if refusal := standing.unavailable:
            raise Unsupported(f"backend {standing.name!r} is unavailable: {refusal.reason} (remedy: {refusal.remedy})")
    with output.progress(sum(len(standing.cases) for standing in verifier.standings.values())) as advance:
        verifier.run(advance)

    data = findings.findings(verifier, where, not named)
    data.update(model=loaded.name if loaded else None, full=full)
    if data["ok"] and not any(each["passed"] for each in data["backends"]):
        why = [f"{each['name']}: {skip['detail']}" for each in data["backends"] for skip in each["skips"][:1]]
        raise Unsupported("nothing was checked: " + ("; ".join(why) or "no backend's rows take these shapes"))
    if html:
        html.write_text(page.page(data), encoding="utf-8", errors="replace")
    return output.Report(data, _view(data, html), data["ok"] and whole)


def _styled(text: str) -> Text:
    return Text(text, style="bold red" if text.startswith("FAIL") else "dim" if text in ("-", "skip") else "green")


def _tables(corner: str, backends: list[Data], rows: list[tuple[str, list[str]]]) -> Iterator[Table | str]:
    width = math.ceil(len(backends) / math.ceil(len(backends) / _COLUMNS))
    for first in range(0, len(backends), width):
        names = [each["name"] for each in backends[first : first + width]]
        table = output.table(corner, *names, right=names)
        for title, cells in rows:
            table.add_row(title, *map(_styled, cells[first : first + width]))
        yield from (table, "")


def _failures(data: Data, titles: dict[str, str]) -> Iterator[RenderableType]:
    for each in data["backends"]:
        for failure in each["failures"]:
            what = f"{each['name']}, {titles.get(failure['kind'], 'Loading')}: "
            yield Text.assemble((what, "bold red"), failure["detail"])
            yield output.one_line(f"  {failure['replay']}")
    for pair in findings.unexplained(data):
        yield Text(f"{' and '.join(pair['backends'])} differ by {pair['score']:.3g}", style="bold red")
        yield output.one_line(f"  {pair['replay']}")
    if not data["ok"]:
        yield ""


def _view(data: Data, html: Path | None) -> Iterator[RenderableType]:
    ran, titles = findings.ran(data), findings.kinds_run(data)
    shapes = f", shapes of {data['model']}" if data["model"] else ""
    yield from _failures(data, titles)  # First, so that hundreds of them do not push the tables off the screen.
    yield from (output.heading(f"{data['hardware']} ({data['device']}), torch {data['torch']}{shapes}"), "")
    if ran:
        yield f"Worst error against float64, in units of rounding (limit {data['limit']:g}; - is not declared)"
        rows = [(title, [findings.cell(each["kinds"].get(kind)) for each in ran]) for kind, title in titles.items()]
        yield from _tables("Kind of fault", ran, [*rows, ("Cases passed", [str(each["passed"]) for each in ran])])
    if data["pairs"]:
        yield f"Worst difference between two backends (limit {data['pair_limit']:.1f})"
        cells = [[findings.pair_cell(findings.pair_of(data, one, other)) for other in ran] for one in ran]
        yield from _tables("", ran, [(one["name"], row) for one, row in zip(ran, cells, strict=True)])
    for each in data["backends"]:
        if each["skips"]:
            yield f"{each['name']} skipped {len(each['skips'])}, such as: {each['skips'][0]['detail']}"
        elif each["available"] and each["ok"] and not each["kinds"]:
            yield f"{each['name']} takes none of these cases."
    if absent := [each["name"] for each in data["backends"] if not each["available"]]:
        yield f"Not available here (`attnhub info` says why): {', '.join(absent)}"
    if data["verdicts"]:
        yield output.one_line(f"Verdicts saved in {data['verdicts']}")
    if html:
        yield output.one_line(f"Page written to {html}")
    yield Text(findings.headline(data), style="bold green" if data["ok"] else "bold red")
