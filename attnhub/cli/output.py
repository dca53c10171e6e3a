"""How every command prints. A command returns a `Report` and never writes to standard output itself."""

import contextlib
import ctypes
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from attnhub.core.errors import invalid

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class Report(NamedTuple):
    """A command's result: `data` for `--json`, the parts of `view` otherwise. Unless `ok`, the exit status is 1."""

    data: dict[str, Any]
    view: Iterable[RenderableType]
    ok: bool = True


def _console(file: TextIO) -> Console:
    """No string is read as markup, so names and messages from outside stay text. Style with `rich.text.Text`."""
    return Console(file=file, markup=False, emoji=False, highlight=False)


def _printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def show(parts: Iterable[RenderableType], file: TextIO) -> None:
    """Print without trailing blanks, control characters, or characters that the file's encoding lacks."""
    console = _console(file)
    segments = console.render(Group(*parts))
    with console.capture() as captured:
        console.print(Segments(Segment(_printable(text), style) for text, style, _ in segments), crop=False)
    text = "".join(line.rstrip() + "\n" for line in captured.get().splitlines())
    file.write(text.encode(console.encoding, "replace").decode(console.encoding))
    file.flush()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(data: dict[str, Any]) -> str:
    """Strict JSON, in which NaN and infinity are null."""
    return json.dumps(_finite(data), indent=2, default=str) + "\n"


def table(*headers: str, right: Iterable[str] = ()) -> Table:
    """A table whose cells wrap and are never cut short. The columns named in `right` are aligned right."""
    numeric = set(right)
    columns = (Column(name, overflow="fold", justify="right" if name in numeric else "left") for name in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def pairs(lines: Iterable[tuple[str, RenderableType]]) -> RenderableType:
    """Names, each with a text that wraps beside it."""
    grid = Table.grid(
        Column(overflow="fold", max_width=32), Column(overflow="fold", ratio=1), padding=(0, 2), expand=True
    )
    for name, text in lines:
        grid.add_row(name, text)
    return Padding(grid, (0, 0, 0, 2))


def worth_saying(advice: str) -> bool:
    """Whether a remedy adds to a list that already shows the other backends."""
    return advice not in ("", "use another backend")


def heading(text: str) -> Text:
    return Text(text, style="bold")


def one_line(text: str) -> Text:
    """Text that is never wrapped, such as a command or a path to be copied."""
    return Text(text, no_wrap=True, overflow="ignore")


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[..., None]]:
    """A progress bar on standard error, if that is a terminal. Yields `advance(description, steps=1)`."""
    console = _console(sys.stderr)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # It is drawn only when it advances: a refreshing thread would disturb timings.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)

        def advance(description: str, steps: int = 1) -> None:
            bar.update(task, description=_printable(description), advance=steps, refresh=True)

        yield advance


def check_writable(option: str, path: Path) -> None:
    """Refuse a file that cannot be written, before the work that would fill it."""
    if os.path.isdir(path):
        raise invalid(option, f"the folder {path}", "a file's name")
    if not os.path.isdir(path.parent):
        raise invalid(option, path, "a file in a folder that exists")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise invalid(option, path, "a file that can be written")


def _flush() -> None:
    for stream in (sys.stdout, sys.__stdout__):
        if stream is not None:
            stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)  # What native code has printed.


def close_stdout() -> None:
    """Send to standard error whatever is printed from now on, as a library may do when the process exits."""
    with contextlib.suppress(OSError):
        os.dup2(2, 1)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep standard output free of what Python code, native code and child processes print."""
    _flush()
    saved = os.dup(1)
    close_stdout()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, 1)
        os.close(saved)
