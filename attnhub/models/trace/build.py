"""Builds a model on the meta device, from transformers' own code alone."""

import contextlib
import dataclasses
import importlib
import inspect
import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from huggingface_hub import constants
from transformers.integrations import hub_kernels

from attnhub.models import shapes
from attnhub.models.config import Config
from attnhub.models.trace.errors import Untraceable

# These name code to load, from the hub or from other packages, and say nothing about the model's attention.
_LOADS_CODE = re.compile(r"auto_map|quantization_config|trust_remote_code|.*(attn|experts)_implementation.*")
_MAX_MODULES = 30_000  # Seconds of building. The largest models have a few thousand.
_EXPERTS = re.compile(r".*_experts(_per_tok)?|moe_.*(size|topk)")


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keep transformers quiet and away from the hub: some models fetch a kernel or a config while they are built."""
    refusal = FileNotFoundError("kernels from the hub are off")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(constants, "HF_HUB_OFFLINE", True))
        for loader in filter(None, (hub_kernels, sys.modules.get("kernels"))):  # Offline, they still load a cached one.
            stack.enter_context(mock.patch.object(loader, "get_kernel", side_effect=refusal))
        # At 0, transformers refuses remote code without asking on the terminal.
        stack.enter_context(mock.patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        yield


def _for_transformers(value: Any) -> Any:
    """A copy of a config's values, without the keys that load code."""
    if isinstance(value, list):
        return list(map(_for_transformers, value))
    if not isinstance(value, dict):
        return value
    if set(value) == {"__float__"}:  # How transformers saves infinity.
        return float(value["__float__"])
    return {key: _for_transformers(item) for key, item in value.items() if not _LOADS_CODE.fullmatch(key)}


def _named_class(config: Config) -> Any:
    """The first of `architectures` that transformers has."""
    for name in config.items(str, "architectures") or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) and found.config_class:
            return found
    return None


def model_class(config: Config) -> tuple[Any, Any] | None:
    """transformers' classes for this model and for its config, if it has them."""
    named, model_type = _named_class(config), config.text("model_type") or ""
    if model_type not in transformers.CONFIG_MAPPING:
        return named and (named, named.config_class)
    kind = transformers.CONFIG_MAPPING[model_type]
    if named and named.config_class is kind:
        return named, kind
    for table in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if kind in table:
            found = table[kind]
            return found[0] if isinstance(found, tuple) else found, kind
    # The parts of a multimodal model are in no table.
    code = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    names = [name for name in code.__all__ if not name.endswith("PreTrainedModel")]
    own = [each for name in names if getattr(each := getattr(code, name), "config_class", None) is kind]
    return (own[0], kind) if own else None


def on_meta(cls: Any, kind: Any, config: Config) -> Any:
    values = _for_transformers(config.values)
    values.pop("model_type", None)
    if "text_config" in kind.sub_configs and not config.find("text_config") and config.find(*shapes.HEAD_KEYS):
        values["text_config"] = _for_transformers(values)  # Or transformers would use the default text model.
    made = kind(**values)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    modules = itertools.count()

    def count(*_: object) -> None:
        if next(modules) > _MAX_MODULES:
            raise Untraceable(f"has over {_MAX_MODULES:,} modules for this config")

    with torch.device("meta"), torch.nn.modules.module.register_module_module_registration_hook(count):
        try:
            return cls._from_config(made, **options).eval()
        except TypeError:
            # Some classes have no default for their experts' sizes, which do not matter to attention.
            text = made.get_text_config(decoder=True)
            text.update({key: 2 for key, value in vars(text).items() if value is None and _EXPERTS.fullmatch(key)})
            return cls._from_config(made, **options).eval()


def defaults_taken(built: Any, config: Config, names: Iterable[str]) -> dict[str, object]:
    """The defaults of transformers' class for those of `names` that the file leaves out."""
    own_names = {built.attribute_map.get(name, name) for name in names}
    given = {built.attribute_map.get(key, key) for key in config.values}
    return {
        each.name: each.default
        for each in dataclasses.fields(built)
        if each.name in own_names - given and each.default and vars(built).get(each.name) == each.default
    }


def keys_used(model: Any) -> set[str]:
    """Every name that the model's code could read from a config: its fields, and the words of its source files."""
    names = set()
    parts = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    for part in parts:
        names |= {each.name for each in dataclasses.fields(part.config)} | set(part.config.attribute_map)
    for source in {inspect.getmodule(each) for part in parts for each in (type(part), type(part.config))}:
        names |= set(re.findall(r"\w+", inspect.getsource(source))) if source else set()
    return names | {"per_layer_config", "is_causal"}  # transformers itself reads these, for any model.
