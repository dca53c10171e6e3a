"""What attnhub does when a model is given its name, for the models that the attention interface alone does not serve.

transformers has no hook for that moment, so two of `PreTrainedModel`'s methods are wrapped. A model with any other
implementation runs as it did.
"""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel

from attnhub.core.errors import Unsupported
from attnhub.integrations.transformers import _lazy

_NAMES = ("attnhub", "paged|attnhub")
_BUILD_PARAMETERS = ["config", "topk_indices", "query_states", "kv_length"]

_log = logging.getLogger("attnhub")


@functools.cache
def install() -> None:
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, *args: Any, **keywords: Any) -> str:
        if (name := choose(model, *args, **keywords)) in _NAMES:
            for code in _source_modules(type(model)):
                _adapt(code)
        return name

    @functools.wraps(finish)
    def post_init(model: Any, *args: Any, **keywords: Any) -> None:
        finish(model, *args, **keywords)
        if model.config._attn_implementation in _NAMES and not _is_part(model):
            _warn_if_unused(model)

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation  # type: ignore[method-assign, assignment]
    PreTrainedModel.post_init = post_init  # type: ignore[method-assign, assignment]


def _source_modules(kind: type) -> Iterator[ModuleType]:
    """The Python modules that define a model's class and its bases, up to `PreTrainedModel`."""
    for base in kind.__mro__:
        if base is not PreTrainedModel and issubclass(base, PreTrainedModel) and base.__module__ in sys.modules:
            yield sys.modules[base.__module__]


@functools.cache
def _adapt(code: ModuleType) -> None:
    for name, value in list(vars(code).items()):
        if name.endswith("_CLASSES") and type(value) is dict and "eager" in value:
            setattr(code, name, _AttentionClasses(value))
        elif name == "build_attention_mask_from_topk":
            setattr(code, name, _lazily(value))
        elif name == "MiniMaxM3VLIndexer" and "attention_mask" in inspect.signature(value.forward).parameters:
            value.forward = _keeping_counts(value.forward)


class _AttentionClasses(dict):
    """An older model's table of attention classes, which it looks up by the implementation's name."""

    def __missing__(self, name: str) -> type:
        if name not in _NAMES:
            raise KeyError(name)
        raise Unsupported(
            f"{self['eager'].__name__} is attention code of the model's own, outside transformers' attention "
            f"interface, so it cannot use attnhub. Load the model with attn_implementation set to one of {list(self)}, "
            'or give attnhub only to the parts that can use it, as in attn_implementation={"text_config": "attnhub"}'
        )


def _lazily(build: Callable[..., Any]) -> Callable[..., Any]:
    """From 5.27, sparse models turn their lists of keys into a dense mask in every layer. attnhub needs the lists."""

    @functools.wraps(build)
    def build_lazily(config: Any, topk_indices: torch.Tensor, query_states: torch.Tensor, kv_length: int) -> Any:
        if config._attn_implementation not in _NAMES:
            return build(config, topk_indices, query_states, kv_length)
        if torch.compiler.is_compiling():
            return _lazy.traced(build(config, topk_indices, query_states, kv_length), topk_indices)
        make = functools.partial(build, config, topk_indices, query_states.new_empty(0), kv_length)
        return _lazy.mask_of_lists(topk_indices, kv_length, query_states.dtype, make)

    return build_lazily if list(inspect.signature(build).parameters) == _BUILD_PARAMETERS else build


def _keeping_counts(forward: Callable[..., Any]) -> Callable[..., Any]:
    """MiniMax M3 in 5.27 tells its indexer about padding and not its attention, so the blocks carry that along."""

    @functools.wraps(forward)
    def forward_with_counts(
        indexer: Any, hidden_states: Any, position_embeddings: Any, attention_mask: Any, *args: Any, **keywords: Any
    ) -> Any:
        result = forward(indexer, hidden_states, position_embeddings, attention_mask, *args, **keywords)
        if indexer.config._attn_implementation in _NAMES and isinstance(result, tuple) and attention_mask.ndim == 2:
            result[0].attnhub_counts = attention_mask
        return result

    return forward_with_counts


def _is_part(model: Any) -> bool:
    """Whether another model is building this one."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and owner is not model:
            return True
        frame = frame.f_back
    return False


def _warn_if_unused(model: Any) -> None:
    if not any(map(_uses_interface, {type(module) for module in model.modules()})):
        _log.warning(
            "%s never calls attnhub, and runs its own code: none of its layers uses the attention interface",
            type(model).__name__,
        )


def _uses_interface(kind: type) -> bool:
    methods = (each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each))
    return not issubclass(kind, PreTrainedModel) and any(
        "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(method).__code__.co_names for method in methods
    )
