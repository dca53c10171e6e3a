"""The distinct kinds of attention layer in a model, read from its `config.json` without transformers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.spec import Spec
from attnhub.models import families, pattern, shapes
from attnhub.models.config import Config, read

DTYPE_NAMES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
PAGE_SIZE = 16

_NESTED_KEYS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
_SPARSE = ("indexed_attention", "deepseek_sparse_attention")
_COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")


@dataclass(frozen=True)
class Layer:
    """`count` layers (None if unknown) that are the same call. `note` says what of them `spec` cannot express."""

    name: str
    spec: Spec
    phases: tuple[str, ...] = ("prefill", "decode")
    value_in_key: bool = False
    count: int | None = None
    note: str = ""


@dataclass(frozen=True)
class Model:
    """`notes` say what was assumed and what was left out."""

    name: str
    layers: tuple[Layer, ...]
    notes: tuple[str, ...] = ()


def _language_model(top: Config, notes: list[str]) -> Config:
    """The part of the config that describes the text layers, with what its family takes for granted."""
    config, inherited = top, dict[str, object]()
    while nested := config.child(*_NESTED_KEYS):
        inherited |= {key: config.values[key] for key in ("model_type", "dtype", "torch_dtype") if config.find(key)}
        config = nested
    if inherited:
        notes.append(f"Only {config.prefix.rstrip('.')} is described.")
    if config.find("dtype", "torch_dtype"):
        inherited.pop("dtype", None)
    config = config.updated({key: value for key, value in inherited.items() if not config.find(key)})
    if attention := config.child("attn_config"):
        config = config.updated({key: value for key, value in attention.values.items() if not config.find(key)})
    defaults = families.DEFAULTS.get(config.family, {})
    if config.prefix:
        defaults = defaults | families.NESTED_DEFAULTS.get(config.family, {})
    if absent := {key: value for key, value in defaults.items() if key not in config.values}:
        listed = ", ".join(f"{key}={value}" for key, value in absent.items())
        notes.append(f"Keys left out take the defaults of {config.family}: {listed}.")
    return config.updated(absent)


def _dtype(config: Config, notes: list[str]) -> torch.dtype:
    name = (config.text("dtype", "torch_dtype") or "auto").strip().lower().removeprefix("torch.")
    if name == "auto":
        notes.append("The config names no dtype, so bfloat16 is assumed.")
        return torch.bfloat16
    if name not in DTYPE_NAMES:
        raise config.bad(config.find("dtype", "torch_dtype") or "", "bfloat16, float16 or float32")
    return DTYPE_NAMES[name]


def _is_causal(config: Config) -> bool:
    if config.flag("is_decoder"):
        return True
    masked = any(name.endswith("ForMaskedLM") for name in config.items(str, "architectures") or ())
    both_ways = config.values.get("use_bidirectional_attention") in (True, "all")
    return not (config.family in families.ENCODERS or masked or both_ways) and config.flag("is_causal", default=True)


def _caveat(config: Config, kind: str) -> str:
    if config.find("relative_attention_num_buckets") or config.flag("relative_attention"):
        return "The model adds a learned relative position bias, which attnhub has no option for."
    if kind in _COMPRESSED:
        return "The model also attends to compressed keys, which this leaves out."
    if kind in _SPARSE or (kind == pattern.FULL and config.find("index_topk")):
        return "The model picks a subset of a long sequence's keys; attnhub attends to all that it is given."
    return ""


def _self_attention(config: Config, kind: str, causal: bool, dtype: torch.dtype) -> Iterator[Layer]:
    """One layer as one call, or as MLA's two."""
    note = _caveat(config, kind)
    options = shapes.scores(config, kind) | shapes.mask(
        config, pattern.SLIDING if kind in _COMPRESSED else kind, causal
    )
    slides = "sliding_window" in options or "window_size" in options

    def spec(sizes: dict, paged: bool) -> Spec:
        cache: dict = {"kv": "paged", "page_size": PAGE_SIZE} if paged else {"kv": "ragged"}
        try:
            return Spec(dtype=dtype, **(options | sizes | cache))
        except InvalidInput as error:
            raise InvalidInput(f"{config.source}: {error}") from error

    if config.find("kv_lora_rank"):
        expanded, absorbed = shapes.latent_heads(config)
        name = "sliding MLA" if slides else "MLA"
        yield Layer(f"{name} expanded", spec(expanded, False), ("prefill",), note=note)
        yield Layer(f"{name} absorbed", spec(absorbed, True), ("decode",), value_in_key=True, note=note)
    elif causal:
        name = "sliding" if slides else "chunked" if kind == pattern.CHUNKED else "full"
        yield Layer(name, spec(shapes.heads(config), True), note=note)
    else:
        yield Layer(
            "sliding encoder" if slides else "encoder", spec(shapes.heads(config), False), ("prefill",), note=note
        )


def _stack(config: Config, causal: bool, dtype: torch.dtype, notes: list[str]) -> list[Layer]:
    """A stack of layers, equal ones counted together."""
    types, counted = pattern.layer_types(config)
    crossing = config.items(int, "cross_attention_layers") or ()
    found: Counter[Layer] = Counter()
    others: Counter[str] = Counter()
    for index, kind in enumerate(types):
        if kind not in (pattern.FULL, pattern.SLIDING, pattern.CHUNKED, *_SPARSE, *_COMPRESSED):
            others[kind] += 1
            continue
        layers = _self_attention(shapes.of_layer(config, index, kind), kind, causal, dtype)
        found.update(map(_cross, layers) if index in crossing else layers)
    if not found:
        raise invalid(f"{config.source}: layer_types", f"only {', '.join(others)}", "a layer of softmax attention")
    notes += [f"Layers of type {kind} are left out{f' ({n} of {len(types)})' * counted}." for kind, n in others.items()]
    return [replace(layer, count=count if counted else None) for layer, count in found.items()]


def _cross(layer: Layer) -> Layer:
    spec = replace(layer.spec, kv="ragged", page_size=None, causal=False, sliding_window=None)
    return replace(layer, name="cross", spec=spec, note="")


def _side(config: Config, side: str) -> Config:
    """One half of an encoder-decoder model."""
    names = {
        "num_attention_heads": (f"{side}_attention_heads", f"num_{side}_attention_heads"),
        "num_hidden_layers": (f"{side}_layers", f"num_{side}_layers"),
    }
    return config.updated({key: config.integer(*own) for key, own in names.items() if config.find(*own)})


def _named_apart(layers: list[Layer]) -> Iterator[Layer]:
    seen: Counter[str] = Counter()
    for layer in layers:
        seen[layer.name] += 1
        yield layer if seen[layer.name] == 1 else replace(layer, name=f"{layer.name} {seen[layer.name]}")


def load(source: str, dtype: torch.dtype | None = None) -> Model:
    """Read a `config.json`, its folder, or a model's name on the hub. `dtype` replaces the config's."""
    notes: list[str] = []
    config = _language_model(read(source), notes)
    dtype = dtype or _dtype(config, notes)
    if config.flag("is_encoder_decoder") and not config.prefix:
        decoder = _stack(_side(config, "decoder"), True, dtype, notes)
        layers = [*_stack(_side(config, "encoder"), False, dtype, notes), *decoder, *map(_cross, decoder)]
    else:
        layers = _stack(_side(config, "decoder"), _is_causal(config), dtype, notes)
        if config.flag("add_cross_attention"):
            layers += [_cross(layer) for layer in layers]
    return Model(source, tuple(_named_apart(layers)), tuple(notes))
