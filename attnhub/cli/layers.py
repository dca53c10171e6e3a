"""The layers that a command is about: a model's, or one given by flags. Flags change a model's layers too."""

from dataclasses import fields, replace
from typing import Annotated, Any

import torch
import typer

from attnhub import models
from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.spec import FP8_DTYPES, Spec
from attnhub.core.support import describe
from attnhub.models import Layer, Model

QHeads = Annotated[int | None, typer.Option("--q-heads", metavar="N", help="Query heads.")]
KvHeads = Annotated[int | None, typer.Option("--kv-heads", metavar="N", help="KV heads.")]
HeadDim = Annotated[int | None, typer.Option("--head-dim", metavar="N", help="Head size of Q and K.")]
ValueDim = Annotated[int | None, typer.Option("--value-dim", metavar="N", help="Head size of V, if it differs.")]
Dtype = Annotated[str | None, typer.Option("--dtype", metavar="DTYPE", help="bfloat16, float16 or float32.")]
KvDtype = Annotated[str | None, typer.Option("--kv-dtype", metavar="DTYPE", help="Such as float8_e4m3fn.")]
Kv = Annotated[str | None, typer.Option("--kv", metavar="FORM", help="paged, padded or ragged.")]
PageSize = Annotated[int | None, typer.Option("--page-size", metavar="N", help="Tokens a page. Default: 16.")]
Layout = Annotated[str | None, typer.Option("--layout", metavar="LAYOUT", help="NHD, HND or blocked.")]
Window = Annotated[int | None, typer.Option("--sliding-window", metavar="N", help="Keys that a query sees.")]
Softcap = Annotated[float | None, typer.Option("--softcap", metavar="X", help="Cap on the scores.")]

_CACHE_DTYPES = models.DTYPE_NAMES | {describe([dtype]): dtype for dtype in FP8_DTYPES} | {"fp8": torch.float8_e4m3fn}


def parse_dtype(option: str, name: str | None) -> torch.dtype | None:
    known = _CACHE_DTYPES if option == "--kv-dtype" else models.DTYPE_NAMES
    dtype = None if name is None else known.get(name.lower().removeprefix("torch."))
    if name is not None and dtype is None:
        raise invalid(option, repr(name), f"one of {describe(dict.fromkeys(known.values()))}")
    return dtype


def _changed(layer: Layer, changes: dict[str, Any]) -> Layer:
    spec, implied = layer.spec, dict[str, Any]()
    if "head_dim" in changes and spec.value_dim == spec.head_dim:
        implied["value_dim"] = None
    if "sliding_window" in changes:
        implied["window_size"] = None
    if changes.get("kv", spec.kv) == "paged":
        implied["page_size"] = spec.page_size or models.PAGE_SIZE
    elif "kv" in changes:
        implied["page_size"] = None
    else:  # This layer has no cache, and those flags are meant for the model's layers that do.
        changes = {name: value for name, value in changes.items() if name not in ("page_size", "layout", "kv_dtype")}
    try:
        return replace(layer, spec=replace(spec, **(implied | changes)))
    except InvalidInput as error:
        name, _, why = str(error).partition(":")
        raise InvalidInput(f"--{name.replace('_', '-')}:{why}") from error


def resolve(model: str | None, dtype: str | None, default: torch.dtype, **flags: Any) -> Model:
    """Apply the flags, which are `Spec`'s fields. Without a model they start from Llama 3 8B's shape in `default`."""
    chosen = parse_dtype("--dtype", dtype)
    flags["kv_dtype"] = parse_dtype("--kv-dtype", flags.get("kv_dtype"))
    changes = {name: value for name, value in flags.items() if value is not None}
    if model is not None:
        found = models.load(model, chosen)
    else:
        spec = Spec(q_heads=32, kv_heads=8, head_dim=128, dtype=chosen or default, page_size=models.PAGE_SIZE)
        found = Model("", (Layer("sliding" if "sliding_window" in changes else "full", spec),))
        if "q_heads" in changes:
            changes.setdefault("kv_heads", changes["q_heads"])
    return replace(found, layers=tuple(_changed(layer, changes) for layer in found.layers))


def spec_data(spec: Spec) -> dict[str, Any]:
    """A spec for JSON."""
    values = {field.name: getattr(spec, field.name) for field in fields(spec)}
    return values | {name: describe([values[name]]) for name in ("dtype", "kv_dtype")}
