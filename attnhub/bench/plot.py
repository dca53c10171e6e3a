"""A benchmark as one picture: each backend's share of the measured floor, workload by workload."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

from attnhub.bench.results import Benchmark, Race
from attnhub.core.errors import InvalidInput, invalid

_FORMATS = (".png", ".svg", ".pdf")
_INK, _GREY, _BAR, _LOSS = "#1b1f24", "#667085", "#bcd8ef", "#b42318"
_COLOURS = ("#d55e00", "#009e73", "#7b3294", "#e69f00", "#1b1f24", "#cc79a7", "#8c8c8c", "#8c510a")
_MARKERS = "oDs^vPX"


def check(path: Path) -> None:
    """Refuse what could not be drawn, before anything is measured."""
    if path.suffix.lower() not in _FORMATS:
        raise invalid("--plot", path, f"a name that ends in {', '.join(_FORMATS)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InvalidInput("--plot: needs `pip install matplotlib`") from None


def microseconds(us: float) -> str:
    return f"{us:,.0f}" if us >= 100 else f"{us:.1f}"


def _verdict(race: Race, lead: str) -> tuple[str, str]:
    """The lead's speed relative to the fastest other backend, and the colour to say it in."""
    times = race.times
    rival = next((name for name in times if name != lead), None)
    if lead not in times or rival is None:
        return "", _GREY
    ratio = times[rival] / times[lead]
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN} {rival}", _LOSS if round(ratio, 2) < 1 else _INK


def _draw(axes: Any, races: list[Race], lead: str, others: list[str]) -> list[Any]:
    """One bar per row for `lead`, and a mark for each other backend. Returns what the legend shows."""

    def shares(name: str) -> tuple[list[int], list[float]]:
        rows = [row for row, race in enumerate(races) if name in race.times]
        return rows, [100 * races[row].floor_us / races[row].times[name] for row in rows]

    handles = [axes.barh(*shares(lead), height=0.78, color=_BAR, zorder=2)]
    for at, (name, colour, marker) in enumerate(zip(others, itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))):
        rows, values = shares(name)
        shift = 0.66 * ((at + 0.5) / len(others) - 0.5)  # Keeps ties apart.
        look = {"color": colour, "marker": marker, "s": 34, "edgecolors": "white", "linewidths": 0.5}
        handles.append(axes.scatter(values, [row + shift for row in rows], zorder=3, clip_on=False, **look))
    beside = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": 9}
    axes.text(1.09, -1, "\N{MICRO SIGN}s", ha="right", color=_GREY, **beside)
    if others:
        axes.text(1.12, -1, "speed / best other's", color=_GREY, **beside)
    for row, race in enumerate(races):
        words, colour = _verdict(race, lead)
        axes.text(1.09, row, microseconds(race.times[lead]) if lead in race.times else "-", ha="right", **beside)
        axes.text(1.12, row, words, color=colour, **beside)
    return handles


def _frame(axes: Any, races: list[Race]) -> None:
    best = max(100 * race.floor_us / us for race in races for us in race.times.values())
    axes.set(xlim=(0, max(102, best + 2)), ylim=(len(races) - 0.4, -0.6))
    axes.set_yticks(range(len(races)), [race.name for race in races])
    axes.xaxis.set_major_formatter("{x:.0f}%")
    axes.set_xlabel("floor time / measured time (further right is faster)", color=_GREY)
    axes.axvline(100, color=_GREY, linewidth=0.8, linestyle="--", zorder=2.5)
    axes.grid(axis="x", color="#eaecf0", zorder=0)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(benchmark: Benchmark, path: Path) -> None:
    """Bars are `triton` if it ran, or else the backend that won most often."""
    import matplotlib
    from matplotlib.figure import Figure

    races = [race for race in benchmark.workloads if race.times]
    if not races:
        raise InvalidInput("--plot: no backend ran any workload, so there is nothing to draw")
    names = sorted({name for race in races for name in race.times})
    winners = [next(iter(race.times)) for race in races]
    lead = "triton" if "triton" in names else max(names, key=winners.count)
    others = [name for name in names if name != lead]
    eager = sorted({r.backend for race in races for r in race.results if r.status == "ok" and not r.graph})
    method = (
        f"Floor: the larger of FLOP at the measured {benchmark.matmul_tflops:.3g} TFLOP/s and bytes at the measured "
    )
    method += f"{benchmark.copy_tbps:.3g} TB/s. " + (f"Timed eagerly: {', '.join(eager)}. " if eager else "")
    method += ", ".join(f"{library} {version}" for library, version in benchmark.versions.items())
    settings: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 10, "text.color": _INK}
    with matplotlib.rc_context(settings | {"svg.hashsalt": "attnhub"}):
        figure = Figure(figsize=(7, 0.32 * len(races) + 0.1))
        axes = figure.add_axes((0, 0, 1, 1))
        _frame(axes, races)
        handles = _draw(axes, races, lead, others)
        legend = {
            "ncols": len(handles) if len(handles) <= 7 else 5,
            "frameon": False,
            "borderpad": 0,
            "columnspacing": 0.9,
            "handletextpad": 0.4,
        }
        shown = axes.legend(handles, [lead, *others], loc="lower left", bbox_to_anchor=(0, 1), **legend)
        title = f"Attention on {benchmark.device}, {benchmark.dtype}"
        axes.annotate(title, (0, 1), (0, 8), shown, "offset points", va="bottom", fontsize=13, fontweight="bold")
        footer: dict[str, Any] = {"va": "top", "fontsize": 8, "color": _GREY}
        axes.annotate(
            textwrap.fill(f"{benchmark.note} {method}".strip(), 135),
            (0, 0),
            (0, -40),
            "axes fraction",
            "offset points",
            **footer,
        )
        figure.savefig(path, dpi=150, bbox_inches="tight", pad_inches=0.25, facecolor="white")
