"""Backends' rows as tables of plain strings, for `attnhub info` and for the docs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from attnhub.core.spec import DTYPES, KV_KINDS, LAYOUTS, MAX_HEADS
from attnhub.core.support import FEATURES, Support, describe, describe_hardware

Rows = Mapping[str, Collection[Support]]  # By backend.
Grid = list[list[str]]  # The headers, then one line a backend.

_SHORT = dict(zip(DTYPES, ("fp16", "bf16", "fp32"), strict=True))
_COLUMNS = 7  # Options side by side, to stay within 80 columns.

LEGEND = "yes: in every row of the backend; some: in some of its rows; -: refused."


def _forms(row: Support) -> set[str]:
    paged = {f"paged {layout}" for layout in row.layouts if "paged" in row.kv}
    return {
        *row.kv,
        *paged,
        *(_SHORT[dtype] for dtype in DTYPES if dtype in row.dtypes),
        *(["FP8 cache"] if row.fp8 else []),
    }


def _grid(backends: Rows, columns: Iterable[str], has: Callable[[Support], Collection[str]]) -> Grid:
    def cell(rows: Collection[Support], column: str) -> str:
        count = sum(column in has(row) for row in rows)
        return "-" if not count else "yes" if count == len(rows) else "some"

    headers = list(columns)
    lines = [[name, *(cell(rows, column) for column in headers)] for name, rows in backends.items()]
    return [["backend", *headers], *lines]


def matrix(backends: Rows) -> list[Grid]:
    """Cache forms and dtypes, then the options."""
    forms = [*KV_KINDS[:-1], *(f"paged {layout}" for layout in LAYOUTS), *_SHORT.values()]
    parts = (list(FEATURES)[first : first + _COLUMNS] for first in range(0, len(FEATURES), _COLUMNS))
    options = [_grid(backends, part, lambda row: row.features) for part in parts]
    return [_grid(backends, [*forms, "FP8 cache"], _forms), *options]


def in_words(row: Support) -> dict[str, str]:
    """One row's limits. What does not apply to it is empty."""
    paged = f"paged ({describe(row.layouts)}; page size {describe(row.page_sizes)})"
    sizes = [describe(row.head_dims)]
    if row.value_dims:
        sizes.append(f"V {describe(row.value_dims)}")
    if len(row.groups) < MAX_HEADS:
        sizes.append(f"group {describe(row.groups)}")
    if row.max_q_len:
        sizes.append(f"q_len up to {row.max_q_len}")
    if row.max_seqs:
        sizes.append(f"up to {row.max_seqs:,} sequences")
    return {
        "hardware": describe_hardware(row),
        "cache": ", ".join(paged if kv == "paged" else kv for kv in row.kv),
        "dtypes": describe(row.dtypes) + (f"; cache also {describe(row.fp8)}" if row.fp8 else ""),
        "sizes": "; ".join(sizes),
        "options": describe(row.features),
        "needs": describe(row.needs),
    }


def as_data(row: Support) -> dict[str, Any]:
    """One row for JSON. A range becomes its `min`, `max` and `step`."""

    def plain(value: Any) -> Any:
        if isinstance(value, range):
            return {"min": value[0], "max": value[-1], "step": value.step}
        if isinstance(value, tuple | list):
            return [item if isinstance(item, int) else describe([item]) for item in value]
        return value

    return {name: plain(value) for name, value in vars(row).items()}
