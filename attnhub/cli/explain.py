"""`attnhub explain`."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Annotated, Any

import torch
import typer
from rich.console import RenderableType
from rich.text import Text

from attnhub.cli import layers, options, output
from attnhub.core import hardware
from attnhub.core.errors import InvalidInput
from attnhub.core.hardware import Hardware
from attnhub.dispatch import registry, select, sparse
from attnhub.models import Layer, Model
from attnhub.models.words import in_words

Target = Annotated[
    str | None,
    typer.Option("--target", metavar="ARCH", help="Hardware that is not here: sm80, sm100, gfx942, ascend910b, ..."),
]


def _phase(layer: Layer, phase: str, on: Hardware, device: torch.device | None, graph: bool) -> dict[str, Any]:
    if not layer.runs:
        refusals = [select.Candidate(name, chosen=False, reason=layer.note) for name in registry.backends()]
        return {"backend": None, "candidates": [asdict(candidate) for candidate in refusals]}
    spec = replace(layer.spec, max_q_len=1 if phase == "decode" else None)
    usage = select.default_usage(spec, on, graph)
    usage = usage._replace(value_in_key=usage.value_in_key or layer.value_in_key)
    request = select.Request(spec, on, device, usage)
    candidates = sparse.candidates(request) if layer.is_sparse else select.explain_request(request).candidates
    backend = next((candidate.name for candidate in candidates if candidate.chosen), None)
    return {"backend": backend, "candidates": [asdict(candidate) for candidate in candidates]}


def _standing(candidate: dict[str, Any], label: str = "") -> Text:
    text = Text.assemble(label, (candidate["reason"], "green" if candidate["chosen"] else ""))
    if output.worth_saying(candidate["remedy"]):
        text.append(f" (remedy: {candidate['remedy']})", "dim")
    return text


def _reasons(answers: dict[str, Any], skip: set[str]) -> RenderableType:
    """Each backend's standing, said once where it is the same for prefill and decode."""
    by_name: dict[str, dict[str, Any]] = {}
    for phase, answer in answers.items():
        for candidate in answer["candidates"]:
            by_name.setdefault(candidate["name"], {})[phase] = candidate
    lines = []
    for name, phases in by_name.items():
        first, *others = phases.values()
        apart = Text("\n").join(_standing(candidate, f"{phase}: ") for phase, candidate in phases.items())
        if name not in skip:
            lines.append((name, _standing(first) if all(other == first for other in others) else apart))
    return output.pairs(lines)


def _view(model: Model, on: Hardware, described: list[dict[str, Any]]) -> Iterator[RenderableType]:
    where = f"{on.name} ({on.arch})" if on.present else f"{on.arch}, with every backend taken to be installed"
    yield f"{model.name} on {where}" if model.name else f"On {where}"
    yield from (Text(note, "yellow") for note in model.assumed)
    yield from model.notes
    unusable = {name for name, cls in registry.backends().items() if registry.unavailable(cls, on)}
    for layer, entry in zip(model.layers, described, strict=True):
        count = f" ({layer.count} layer{'s' * (layer.count > 1)})" if layer.count else ""
        yield from ("", Text.assemble((f"{layer.name}{count}", "bold"), f": {in_words(layer.spec, layer.oversize)}"))
        if layer.note:
            yield Text(layer.note, "yellow")
        answers = {phase: entry[phase] for phase in layer.phases}
        yield Text(", ").join(
            Text.assemble(f"{phase} -> ", (answer["backend"], "bold green") if answer["backend"] else ("none", "red"))
            for phase, answer in answers.items()
        )
        if layer.runs:
            yield _reasons(answers, unusable)
    if unusable:
        yield from ("", output.heading("Unavailable for every layer"))
        refusals = {name: registry.unavailable(cls, on) for name, cls in registry.backends().items()}
        yield output.pairs(
            (name, _standing(why._asdict() | {"chosen": False})) for name, why in refusals.items() if why
        )


def explain(
    model: options.Model = None,
    device: options.Device = None,
    target: Target = None,
    q_heads: layers.QHeads = None,
    kv_heads: layers.KvHeads = None,
    head_dim: layers.HeadDim = None,
    value_dim: layers.ValueDim = None,
    dtype: layers.Dtype = None,
    kv_dtype: layers.KvDtype = None,
    kv: layers.Kv = None,
    page_size: layers.PageSize = None,
    layout: layers.Layout = None,
    sliding_window: layers.Window = None,
    attention_chunk: Annotated[
        int | None, typer.Option("--attention-chunk", metavar="N", help="Keys in a chunk.")
    ] = None,
    softcap: layers.Softcap = None,
    softcap_fn: Annotated[str | None, typer.Option("--softcap-fn", metavar="FN", help="tanh or softsign.")] = None,
    causal: Annotated[bool | None, typer.Option("--causal/--no-causal", help="Causal by default.")] = None,
    alibi: Annotated[bool, typer.Option("--alibi", help="With ALiBi slopes.")] = False,
    sinks: Annotated[bool, typer.Option("--sinks", help="With attention sinks.")] = False,
    return_lse: Annotated[bool, typer.Option("--return-lse", help="With the log-sum-exp.")] = False,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="The same bits in any batch.")] = False,
    finite_cache: Annotated[bool, typer.Option("--finite-cache", help="Unused slots hold no NaN.")] = False,
    cuda_graph: Annotated[bool, typer.Option("--cuda-graph", help="For a graph plan.")] = False,
    backend: Annotated[str | None, typer.Option("--backend", metavar="NAME", help="As if this one were named.")] = None,
    as_json: options.Json = False,
) -> output.Report:
    """Say which backend runs prefill and decode, and why no other does.

    Answers for each kind of layer in a model, or for one layer given by flags, which start from 32/8 heads of 128 in
    bfloat16. With a model, the flags change its layers. Exit status 1 means that some call has no backend.
    """
    if target is not None and device is not None:
        raise InvalidInput("--target and --device: got both, expected at most one")
    where = hardware.resolve(device) if target is None else None
    on = hardware.target(target or "") if where is None else hardware.detect(where)
    shape = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim}
    cache = {"kv_dtype": kv_dtype, "kv": kv, "page_size": page_size, "layout": layout}
    scores = {"sliding_window": sliding_window, "softcap": softcap, "softcap_fn": softcap_fn, "causal": causal}
    scores["attention_chunk"] = attention_chunk
    switches = {"alibi": alibi, "sinks": sinks, "return_lse": return_lse}
    switches |= {"batch_invariant": batch_invariant, "finite_cache": finite_cache}
    turned_on = {name: True for name, value in switches.items() if value}
    found = layers.resolve(model, dtype, torch.bfloat16, backend=backend, **shape, **cache, **scores, **turned_on)
    described: list[dict[str, Any]] = [
        {"name": layer.name, "count": layer.count, "spec": layers.spec_data(layer), "note": layer.note}
        | {"prefill": None, "decode": None}
        | {phase: _phase(layer, phase, on, where, cuda_graph) for phase in layer.phases}
        for layer in found.layers
    ]
    data = {"model": model, "hardware": asdict(on), "notes": [*found.assumed, *found.notes], "layers": described}
    ok = all(
        entry[phase]["backend"] for layer, entry in zip(found.layers, described, strict=True) for phase in layer.phases
    )
    return output.Report(data, _view(found, on, described), ok)
