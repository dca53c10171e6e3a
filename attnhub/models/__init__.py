"""The distinct kinds of attention layer in a model, given its `config.json`.

The model's own calls tell them, where transformers has its code (`trace`). Otherwise the config's keys do (`keys`).
"""

from collections.abc import Mapping

import torch

from attnhub.core.errors import InvalidInput
from attnhub.models import families, keys, shapes, trace, vocabulary
from attnhub.models.config import Config, MissingKey, read
from attnhub.models.keys import Reading
from attnhub.models.layer import PAGE_SIZE as PAGE_SIZE
from attnhub.models.layer import Attention, grouped
from attnhub.models.layer import Layer as Layer
from attnhub.models.layer import Model as Model

DTYPE_NAMES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}

_SHAPE_FLAGS = {"q_heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "head_dim": "head_dim"}


def _dtype(config: Config, notes: list[str]) -> torch.dtype:
    name = (config.text("dtype", "torch_dtype") or "auto").strip().lower().removeprefix("torch.")
    if name == "auto":
        notes.append("The config names no dtype, so bfloat16 is assumed.")
        return torch.bfloat16
    if name not in DTYPE_NAMES:
        raise config.bad(config.find("dtype", "torch_dtype") or "", "bfloat16, float16 or float32")
    return DTYPE_NAMES[name]


def _names(config: Config, keys: list[str]) -> str:
    return ", ".join(config.prefix + key for key in keys)


def _cannot_tell(config: Config, unknown: list[str], why: str) -> InvalidInput:
    if unknown:
        why = f"attnhub does not understand {_names(config, unknown)}, and {why}"
    return InvalidInput(
        f"{config.source}: cannot tell the model's layers: {why}. "
        "To go on, give explain, bench or tune all of --q-heads, --kv-heads and --head-dim"
    )


def _pass_over(config: Config, unknown: list[str], shape_given: bool, why: str) -> tuple[str, ...]:
    """Refuse attention keys that nothing here understands. If flags give the shape, say what is assumed instead."""
    if not unknown:
        return ()
    if not shape_given:
        raise _cannot_tell(config, unknown, why)
    names = _names(config, unknown)
    return (f"The flags give the shape. These keys are not understood, and are assumed not to matter: {names}.",)


def _from_keys(top: Config, config: Config, shape_given: bool, why: str, doubted: bool = False) -> Reading:
    """`why` says why the model's own calls are not the source. `doubted` holds that against a known family too."""
    assumed = _pass_over(config, vocabulary.not_understood(config), shape_given, why)
    reading = keys.read(top, config)
    if unknown := [each for each in (top, config) if each.family not in families.KNOWN]:
        why = f"attnhub does not know {unknown[0].text('model_type') or 'a model with no model_type'}, and {why}"
    if unknown or doubted:
        read_keys = ", ".join(key for key in vocabulary.attention_keys(config) if key in vocabulary.UNDERSTOOD)
        assumed += (
            f"The layers are assumed, because {why}. They are taken to be plain attention, "
            f"but for the usual meaning of {read_keys}.",
        )
        return reading._replace(assumed=assumed)
    notes = [f"The layers are read from the config's keys, because {why}.", *reading.notes]
    return reading._replace(notes=notes, assumed=assumed)


def _agree(ours: Reading, theirs: trace.Traced) -> bool:
    """A config that gives no depth agrees if its kinds of layer do."""
    stacks = [each.stack if ours.counted else list(dict.fromkeys(each.stack)) for each in (ours, theirs)]
    return len(stacks[0]) == len(stacks[1]) and all(map(Attention.same_as, *stacks))


def _layers(top: Config, config: Config, shape_given: bool) -> Reading:
    by_keys = None
    try:
        by_keys = keys.read(top, config)
    except InvalidInput as error:
        # transformers would accept or fill in what is a mistake in a file of a known family. A nested config lacks
        # keys with reason: only those that differ from the defaults are saved.
        if config.family in families.KNOWN and not (config.prefix and isinstance(error, MissingKey)):
            raise
    try:
        traced = trace.trace(top, config)
    except trace.Untraceable as failure:
        if isinstance(failure, trace.Inline) and config.family not in families.KNOWN and not shape_given:
            raise _cannot_tell(config, vocabulary.not_understood(config), str(failure)) from None
        return _from_keys(top, config, shape_given, str(failure))
    if not traced.stack:
        raise InvalidInput(f"{config.source}: has no layer of softmax attention: {traced.by} calls none")

    ignored = [key for key in vocabulary.attention_keys(config) if key not in traced.keys_used]
    unknown = [key for key in vocabulary.not_understood(config) if key in ignored]
    assumed = _pass_over(config, unknown, shape_given, f"{traced.by} reads no such key") + traced.assumed
    types = [f"layer_types {name}" for name in traced.unknown_types]
    assumed += _pass_over(config, types, shape_given, "a prompt does not show how such a layer decodes")
    notes = [f"The layers are those that {traced.by} calls.", *traced.notes]
    if by_keys and _agree(by_keys, traced):
        return by_keys._replace(notes=notes, assumed=assumed)  # So that no field depends on what is installed.
    if names := ", ".join(key for key in ignored if key not in unknown):
        if by_keys and set(ignored) & set(shapes.SIZE_KEYS):
            why = f"the file is not written for {traced.by}, which ignores {names}"
            return _from_keys(top, config, shape_given, why, doubted=True)
        assumed += (f"It is assumed that {names} can be ignored, as transformers does. Other code may not.",)
    return Reading(traced.stack, notes, assumed=assumed)


def load(source: str, dtype: torch.dtype | None = None, flags: Mapping[str, object] | None = None) -> Model:
    """Read a `config.json`, its folder, or a model's name on the hub.

    `dtype` replaces the config's. `flags` are the fields of `Spec` that the caller is going to replace.
    """
    top = read(source)
    config = keys.language_model(top)
    notes = [f"Only {config.prefix.rstrip('.')} is described."] if config.prefix else []
    dtype = dtype or _dtype(config, notes)
    shape_given = flags is not None and all(name in flags for name in _SHAPE_FLAGS)
    try:
        reading = _layers(top, config, shape_given)
    except MissingKey:
        if flags is None or not shape_given:
            raise
        config = config.updated({key: flags[name] for name, key in _SHAPE_FLAGS.items()})
        reading = _from_keys(top, config, True, "the config lacks its shape")
    try:
        layers = grouped(reading.stack, dtype, reading.counted)
    except InvalidInput as error:
        raise InvalidInput(f"{source}: {error}") from error
    return Model(source, layers, notes=(*notes, *reading.notes), assumed=reading.assumed)
