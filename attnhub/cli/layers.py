"""The layers that a command is about: a model's, or one given by flags. Flags change a model's layers too."""

import warnings
from dataclasses import fields, replace
from typing import Annotated, Any

import torch
import typer

from attnhub import models
from attnhub.core.errors import InvalidInput, Unsupported, invalid
from attnhub.core.spec import FP8_DTYPES, MAX_HEAD_DIM, Spec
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
    if layer.oversize:
        sizes = [changes.get(name, size) for name, size in zip(("head_dim", "value_dim"), layer.oversize, strict=True)]
        if "value_dim" not in changes and len(set(layer.oversize)) == 1:
            sizes[1] = sizes[0]
        implied["value_dim"] = min(sizes[1], MAX_HEAD_DIM)
        layer = replace(layer, oversize=(sizes[0], sizes[1]) if max(sizes) > MAX_HEAD_DIM else None)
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
        found = models.load(model, chosen, changes)
    else:
        spec = Spec(q_heads=32, kv_heads=8, head_dim=128, dtype=chosen or default, page_size=models.PAGE_SIZE)
        found = Model("", (Layer("sliding" if "sliding_window" in changes else "full", spec),))
        if "q_heads" in changes:
            changes.setdefault("kv_heads", changes["q_heads"])
    return replace(found, layers=tuple(_changed(layer, changes) for layer in found.layers))


def to_run(model: Model) -> tuple[Model, bool]:
    """For a command that runs the layers: the model without those that attnhub cannot run, and whether it is whole."""
    left_out = [f"{layer.name}: {layer.note}" for layer in model.layers if not layer.runs]
    if len(left_out) == len(model.layers):
        raise Unsupported(f"{model.name}: none of its layers can run. {' '.join(left_out)}")
    dense = [
        f"{each.name}: run over all keys, not chosen ones." for each in model.layers if each.runs and each.is_sparse
    ]
    for message in (*model.assumed, *dense, *(f"Left out, {each}" for each in left_out)):
        warnings.warn(message, stacklevel=1)
    return replace(model, layers=tuple(layer for layer in model.layers if layer.runs)), not left_out


def spec_data(layer: Layer) -> dict[str, Any]:
    """A layer's spec for JSON."""
    values = {field.name: getattr(layer.spec, field.name) for field in fields(layer.spec)}
    values.update(zip(("head_dim", "value_dim"), layer.oversize or (), strict=False))
    return values | {name: describe([values[name]]) for name in ("dtype", "kv_dtype")}
