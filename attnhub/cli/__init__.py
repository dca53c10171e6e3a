"""The `attnhub` command. Exit status: 0 fine, 1 a check failed, 2 bad usage or input."""

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from rich.text import Text

import attnhub
from attnhub.cli import bench, explain, info, output, tune, verify
from attnhub.core.errors import AttnHubError

Command = Callable[..., output.Report]

COMMANDS: tuple[Command, ...] = (info.info, explain.explain, verify.verify, bench.bench, tune.tune)


def _reporting(command: Command) -> Callable[..., int]:
    """Run a command with standard output out of its reach, then print its report."""

    @functools.wraps(command)
    def run(**arguments: Any) -> int:
        with output.stdout_to_stderr(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", "yellow", str(message))
            report = command(**arguments)
            view = [] if arguments["as_json"] else list(report.view)
        if arguments["as_json"]:
            print(output.as_json(report.data), end="", flush=True)
        else:
            output.show(view, sys.stdout)
        return 0 if report.ok else 1

    return run


def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Inference attention behind one API: see what runs on this machine, check it, and measure it."""
    if version:
        print(f"attnhub {attnhub.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail(f"Missing command: one of {', '.join(command.__name__ for command in COMMANDS)}.")


def _app() -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=settings)
    app.callback(invoke_without_command=True)(_root)
    for command in COMMANDS:
        app.command()(_reporting(command))
    return app


def _say(label: str, style: str, message: str) -> None:
    output.show([Text.assemble((f"{label}: ", f"bold {style}"), message, no_wrap=True, overflow="ignore")], sys.stderr)


def _run(arguments: list[str]) -> int:
    try:
        return typer.main.get_command(_app()).main(arguments, "attnhub", standalone_mode=False) or 0
    except (AttnHubError, OSError) as error:
        status, message = 2, str(error)
    except Exception as error:
        # Usage errors are click's classes in some releases of typer and its own in others.
        if hasattr(error, "format_message"):
            path = getattr(getattr(error, "ctx", None), "command_path", "attnhub")
            status, message = 2, f"{error.format_message().rstrip('.')}. See `{path} --help`."
        else:
            traceback.print_exc()
            status, message = 1, f"{type(error).__name__}: {error}"
    _say("error", "red", message)
    if "--json" in arguments:
        print(output.as_json({"error": message}), end="", flush=True)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Without `argv`, it is the process's own command line."""
    if argv is not None:
        return _run([os.fspath(argument) for argument in argv])
    try:
        return _run(sys.argv[1:])
    finally:
        output.close_stdout()
