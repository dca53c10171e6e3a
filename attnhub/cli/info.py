"""`attnhub info`."""

import platform
from collections.abc import Collection, Iterator
from typing import Any

import torch
from rich.console import RenderableType
from rich.text import Text

import attnhub
from attnhub.backends.base import Backend
from attnhub.cli import capabilities, options, output
from attnhub.core import hardware
from attnhub.core.hardware import Hardware
from attnhub.core.support import Refusal, Support
from attnhub.dispatch import registry, select


def _device(device: torch.device) -> dict[str, Any]:
    on = hardware.detect(device)
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    return {"device": str(device), "platform": on.platform, "arch": on.arch, "name": on.name, "memory": memory}


def _state(name: str, refusal: Refusal | None) -> dict[str, Any]:
    reason, remedy = refusal or ("", "")
    nothing: dict[str, Any] = {"versions": {}, "evidence": "", "rank": None}
    nothing |= {"cache_ops": [], "rows": [], "sparse_rows": [], "caveats": []}
    return {"name": name, "available": refusal is None, "reason": reason, "remedy": remedy} | nothing


def _backend(cls: type[Backend], on: Hardware) -> tuple[dict[str, Any], Collection[Support]]:
    """A backend's state, and its rows: those of the installed build if it is usable, else the declared ones."""
    refusal = registry.unavailable(cls, on)
    rows = cls.rows if refusal else cls.rows_here()
    state = _state(cls.name, refusal) | {"evidence": cls.evidence, "rank": cls.rank, "cache_ops": cls.cache_ops}
    state["versions"] = {} if refusal else registry.probe(cls).versions
    state["caveats"] = [] if refusal else cls._caveats(on)
    state["rows"] = [capabilities.as_data(row) for row in rows]
    state["sparse_rows"] = [capabilities.as_data(row) for row in cls._sparse_rows]
    return state, rows


def _standing(state: dict[str, Any]) -> Text:
    if state["available"]:
        versions = ", ".join(f"{library} {version}" for library, version in state["versions"].items())
        text = Text.assemble(("available", "green"), f": {versions}" if versions else "")
    else:
        text = Text.assemble(("unavailable", "yellow"), f": {state['reason']}")
    for caveat in state["caveats"]:
        text.append(f"\n{caveat}", "yellow")
    if state["available"] and (others := ["sparse"] * bool(state["sparse_rows"]) + list(state["cache_ops"])):
        text.append(f"\nalso: {', '.join(others)}", "dim")
    for label in ("remedy", "evidence"):
        if output.worth_saying(state[label]):
            text.append(f"\n{label}: {state[label]}", "dim")
    return text


def _matrix(rows: capabilities.Rows) -> Iterator[RenderableType]:
    yield output.heading("Capabilities")
    for headers, *lines in capabilities.matrix(rows):
        table = output.table(*(header.replace("_", " ").replace(" ", "\n") for header in headers))
        for line in lines:
            table.add_row(*(Text(cell, "dim" if cell == "-" else "") for cell in line))
        yield from (table, "")
    yield capabilities.LEGEND
    yield "`attnhub info --backend NAME` lists a backend's rows, with their sizes."


def _rows(rows: capabilities.Rows) -> Iterator[RenderableType]:
    for name, own in rows.items():
        for row in own:
            table = output.pairs((label, words) for label, words in capabilities.in_words(row).items() if words)
            yield from (output.heading(f"{name}: {row.label}" if row.label else name), table, "")


def _view(data: dict[str, Any], rows: capabilities.Rows, in_detail: bool) -> Iterator[RenderableType]:
    yield ", ".join(f"{library} {version}" for library, version in data["versions"].items())
    yield from ("", output.heading("Devices"))
    yield output.pairs(
        (d["device"], f"{d['name']} ({d['arch']}, {d['memory'] / 2**30:.0f} GiB)" if d["memory"] else d["name"])
        for d in data["devices"]
    )
    yield from ("", output.heading(f"Backends on {data['device']}, best first"))
    yield from (output.pairs((state["name"], _standing(state)) for state in data["backends"]), "")
    yield from _rows(rows) if in_detail else _matrix(rows)


def info(
    device: options.Device = None, backend: options.Backends = None, as_json: options.Json = False
) -> output.Report:
    """Show the hardware, and each backend's state and capabilities."""
    where = hardware.resolve(device)
    on, broken = hardware.detect(where), registry.broken_plugins()
    names = dict.fromkeys(backend or [*registry.backends(), *broken])
    classes = [cls for name in names if name not in broken and (cls := select.named_backend(name))]

    def place(cls: type[Backend]) -> tuple[bool, int]:
        return bool(registry.unavailable(cls, on)), -cls.rank

    found = {cls.name: _backend(cls, on) for cls in sorted(classes, key=place)}
    states = [state for state, _ in found.values()]
    states += [
        _state(name, Refusal(broken[name], "reinstall or remove its package")) for name in names if name in broken
    ]
    versions = {"attnhub": attnhub.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    devices = [_device(each) for each in hardware.devices()]
    data = {"versions": versions, "device": str(where), "devices": devices, "backends": states}
    rows = {name: own for name, (_, own) in found.items()}
    if backend:
        rows |= {f"{cls.name}, sparse": cls._sparse_rows for cls in classes}
    return output.Report(data, _view(data, rows, bool(backend)))
