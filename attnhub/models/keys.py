"""Reads a model's layers from the keys of its config alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from attnhub.core.errors import invalid
from attnhub.models import families, layer, pattern, shapes
from attnhub.models.config import Config
from attnhub.models.layer import Attention, Trait

_NESTED_KEYS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")


class Reading(NamedTuple):
    stack: list[Attention]
    notes: list[str]
    counted: bool = True  # False if the config does not say how many layers there are.
    assumed: tuple[str, ...] = ()


def language_model(top: Config) -> Config:
    """The part of the config that describes the text layers."""
    config, inherited = top, dict[str, object]()
    while nested := config.child(*_NESTED_KEYS):
        inherited |= {key: config.values[key] for key in ("model_type", "dtype", "torch_dtype") if config.find(key)}
        config = nested
    if config.find("dtype", "torch_dtype"):
        inherited.pop("dtype", None)
    return config.updated({key: value for key, value in inherited.items() if not config.find(key)})


def defaults_note(family: str, absent: dict[str, object]) -> list[str]:
    listed = ", ".join(f"{key}={value}" for key, value in absent.items())
    return [f"Keys left out take the defaults of {family}: {listed}."] if absent else []


def left_out_notes(types: Iterable[str], counted: bool = True) -> list[str]:
    counts = Counter(types)
    return [
        f"Layers of type {kind} are left out{f' ({count} of {counts.total()})' * counted}."
        for kind, count in counts.items()
        if kind in pattern.NO_ATTENTION
    ]


def _is_causal(config: Config) -> bool:
    if config.flag("is_decoder"):
        return True
    masked = any(name.endswith("ForMaskedLM") for name in config.items(str, "architectures") or ())
    both_ways = config.values.get("use_bidirectional_attention") is True
    return not (config.family in families.ENCODERS or masked or both_ways) and config.flag("is_causal", default=True)


def _traits(top: Config, config: Config, kind: str) -> tuple[Trait, ...]:
    image_spans = config.values.get("use_bidirectional_attention") == "vision" and kind == pattern.SLIDING
    traits = {
        layer.SPARSE: kind in pattern.SPARSE or (kind == pattern.FULL and config.find("index_topk")),
        layer.COMPRESSED: kind in pattern.COMPRESSED,
        layer.POSITION_BIAS: config.find("relative_attention_num_buckets")
        or config.flag("relative_attention")
        or (config.text("position_embedding_type") or "").startswith("relative"),
        layer.SPANS: image_spans or (config.prefix and top.family in families.SPANS),
    }
    return tuple(trait for trait, applies in traits.items() if applies)


def _cross(attention: Attention) -> Attention:
    return replace(attention, keys="cross", causal=False, sliding_window=None, traits=())


def _stack(top: Config, config: Config, causal: bool) -> Reading:
    types, counted = pattern.layer_types(config)
    crossing = config.items(int, "cross_attention_layers") or ()
    stack = []
    for index, kind in enumerate(types):
        if kind not in pattern.NO_ATTENTION:
            own = shapes.of_layer(config, index, kind)
            options = shapes.scores(own, kind) | shapes.mask(own, kind, causal)
            options |= shapes.latent_heads(own) if own.find("kv_lora_rank") else shapes.heads(own)
            attention = Attention(traits=_traits(top, own, kind), **options)
            stack.append(_cross(attention) if index in crossing else attention)
    if not stack:
        got = f"only {', '.join(dict.fromkeys(types))}"
        raise invalid(f"{config.source}: layer_types", got, "a layer of softmax attention")
    return Reading(stack, left_out_notes(types, counted), counted)


def _side(config: Config, side: str) -> Config:
    """One half of an encoder-decoder model."""
    names = {
        "num_attention_heads": (f"{side}_attention_heads", f"num_{side}_attention_heads"),
        "num_hidden_layers": (f"{side}_layers", f"num_{side}_layers"),
    }
    return config.updated({key: config.integer(*own) for key, own in names.items() if config.find(*own)})


def read(top: Config, config: Config) -> Reading:
    """The layers of `config`, which is the language model of `top`."""
    config = config.merged("attn_config")
    defaults = families.DEFAULTS.get(config.family, {})
    if config.prefix:
        defaults = defaults | families.NESTED_DEFAULTS.get(config.family, {})
    absent = {key: value for key, value in defaults.items() if key not in config.values}
    config = config.updated(absent)
    if unused := families.UNUSED.get(config.family):
        config = config.updated({unused: None})
    seq2seq = config.flag("is_encoder_decoder") and not config.prefix.endswith("decoder.")
    stack, notes, counted, _ = _stack(top, _side(config, "decoder"), seq2seq or _is_causal(config))
    if stack[0].causal and not seq2seq and not shapes.gives_kv_heads(config):
        notes.append("The config gives no number of KV heads, so one per query head is assumed.")
    if seq2seq or config.flag("add_cross_attention"):
        stack = [each for attention in stack for each in (attention, _cross(attention))]
    if seq2seq:
        stack = _stack(top, _side(config, "encoder"), False).stack + stack
    return Reading(stack, defaults_note(config.family, absent) + notes, counted)
