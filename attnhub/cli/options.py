"""The options that several commands share."""

from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Model = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="A config.json, its folder, or a model's name on the hub."),
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="Such as cpu or cuda:1. Default: the accelerator, if any."),
]
Backends = Annotated[
    list[str] | None, typer.Option("--backend", metavar="NAME", help="Only this backend. May be repeated.")
]
