"""Learns a model's layers from the attention calls that its code in transformers makes. No weights are needed."""

from typing import NamedTuple

from packaging.version import Version

from attnhub.models import keys, pattern
from attnhub.models.config import Config
from attnhub.models.layer import Attention
from attnhub.models.trace.errors import Inline as Inline
from attnhub.models.trace.errors import Untraceable as Untraceable

_OLDEST = (5, 17)
_NOTED_DEFAULTS = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window")


class Traced(NamedTuple):
    stack: list[Attention]
    notes: list[str]
    by: str  # The model's class, in words.
    keys_used: set[str]
    unknown_types: list[str]  # Such layers may decode otherwise than they take a prompt, which is all that is traced.
    assumed: tuple[str, ...] = ()


def _version() -> str:
    try:
        import transformers
    except Exception as error:  # A broken installation raises more than ImportError.
        absent = isinstance(error, ModuleNotFoundError) and error.name == "transformers"
        raise Untraceable("transformers " + ("is not installed" if absent else f"does not import ({error})")) from error
    if Version(transformers.__version__).release < _OLDEST:
        raise Untraceable(f"transformers {transformers.__version__} is older than {'.'.join(map(str, _OLDEST))}")
    return transformers.__version__


def _trace(whole: Config, text: Config, version: str) -> Traced:
    by = f"transformers {version}"
    try:
        from attnhub.models.trace import build, calls  # These import parts of transformers that a release may move.

        with build.offline():
            if (classes := build.model_class(whole)) is None:
                raise Untraceable("has no code for it")
            by = f"{classes[0].__name__} of {by}"
            model = build.on_meta(*classes, whole)
            stack, notes = calls.record(model)
            built = model.config.get_text_config(decoder=True)
            types = pattern.in_usual_words(getattr(built, "layer_types", None) or ())
            defaults = build.defaults_taken(built, text, _NOTED_DEFAULTS)
            if any(attention.latent for attention in stack):
                defaults.pop("head_dim", None)  # MLA's sizes come from other keys.
            notes = keys.defaults_note(text.family, defaults) + notes
            unknown = sorted(set(types) - pattern.TYPES)
            return Traced(stack, notes + keys.left_out_notes(types), by, build.keys_used(model), unknown)
    except Untraceable as why:
        raise type(why)(f"{by} {why}") from None
    except Exception as error:  # A model's code may raise anything, on a config that it cannot use.
        detail = " ".join(str(error).split())[:200].rstrip(".")
        raise Untraceable(f"{by} fails on this config ({type(error).__name__}: {detail})") from error


def trace(top: Config, text: Config) -> Traced:
    """Trace the model of `top`, or failing that its language model `text` alone. Raises `Untraceable`."""
    version = _version()
    pattern.depth(text)  # Refuses a depth that would take hours to build.
    try:
        return _trace(top, text, version)
    except Untraceable as why:
        if not text.prefix:
            raise
        note = f"The rest of the model is assumed not to change these layers: {why}."
    return _trace(text, text, version)._replace(assumed=(note,))
