"""attnhub as an attention implementation of Hugging Face transformers."""

from collections.abc import Iterable

from attnhub.core.errors import Unsupported, invalid

__all__ = ["register"]


def register(*, ignore: Iterable[str] = ()) -> None:
    """Make `attn_implementation="attnhub"` available. Calling it again does no harm.

    An attention argument that attnhub does not know is refused, since it might change the result. `ignore` names
    arguments that you know do not.
    """
    names = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(name, str) for name in names):
        raise invalid("ignore", repr(names), "names of keyword arguments")
    try:
        import transformers
    except ImportError as error:
        raise Unsupported(f"transformers cannot be imported ({error}). Install transformers>=5.17") from error
    from packaging.version import Version

    if Version(transformers.__version__).release < (5, 17):
        raise Unsupported(f"transformers {transformers.__version__} is too old. Install transformers>=5.17")

    from attnhub.integrations.transformers import _attention, _continuous, _masks, _models

    _attention.IGNORED.update(names)
    _models.install()
    transformers.AttentionInterface.register("attnhub", _attention.attention)
    # Without a mask function of the same name, transformers silently drops the padding mask.
    transformers.AttentionMaskInterface.register("attnhub", _masks.create_mask)
    if (
        "paged|sdpa" in transformers.AttentionInterface()
    ):  # Later releases admit no outside backend to `generate_batch`.
        transformers.AttentionInterface.register("paged|attnhub", _continuous.attention)
