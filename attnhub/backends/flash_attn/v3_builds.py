"""Finds a build of FlashAttention 3, and gives its operators the keywords and defaults of the original's."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnhub.backends.common import builds
from attnhub.core import hardware
from attnhub.core.errors import Unsupported

_KEYWORDS = frozenset({"q_v", "out", "page_table", "kv_batch_idx", "leftpad_k", "is_causal", "softcap", "num_splits"})
# What the adapter passes to one operator or the other, of the arguments that cannot be None.
_PASSED = frozenset(
    {"q", "k", "v", "softmax_scale", "softcap", "is_causal", "window_size_left", "window_size_right", "num_splits"}
    | {"batch_size", "max_seqlen_q", "max_seqlen_k", "num_heads", "num_heads_k", "headdim", "headdim_v"}
    | {"qkv_dtype", "seqused_k", "has_softcap"}
)
# The engines' operators have no defaults. These values turn off what the adapter does not use.
_OFF = {
    "attention_chunk": 0,
    "cp_rank": 0,
    "cp_world_size": 1,
    "is_rotary_interleaved": False,
    "max_seqlen_k_new": 0,
    "only_qv": False,
    "sm_margin": 0,
}


class Build(NamedTuple):
    distribution: str
    version: str
    forward: Callable[..., Any]
    schedule: Callable[..., torch.Tensor] | None  # `get_scheduler_metadata`
    disabled: frozenset[str]  # Such as "PAGEDKV" and "HDIM256".


def _with_defaults(operator: Any) -> Callable[..., Any]:
    defaults: dict[str, Any] = {}
    for argument in operator._schema.arguments:
        if argument.has_default_value():
            continue
        if isinstance(argument.type, torch.OptionalType) or argument.name in _OFF:
            defaults[argument.name] = _OFF.get(argument.name)
        elif argument.name not in _PASSED:
            raise Unsupported(f"its operator {operator._schema.name} needs an unknown argument, {argument.name}")
    return functools.partial(operator, **defaults)


def _build(distribution: str, version: str, namespace: str, disabled: frozenset[str]) -> Build:
    operators = getattr(torch.ops, namespace)
    forward, schedule = (getattr(operators, name, None) for name in ("fwd", "get_scheduler_metadata"))
    if forward is None or not {argument.name for argument in forward.default._schema.arguments} >= _KEYWORDS:
        raise Unsupported(f"it has no operator {namespace}::fwd with the arguments known from 2.8.3")
    if "VARLEN" in disabled:
        raise Unsupported("it was built without variable lengths (FLASH_ATTENTION_DISABLE_VARLEN)")
    return Build(
        distribution=distribution,
        version=version,
        forward=_with_defaults(forward.default),
        schedule=None if schedule is None else _with_defaults(schedule.default),
        disabled=disabled,
    )


def _disabled(modules: tuple[str, ...]) -> frozenset[str]:
    """What the build left out. Builds from before late 2025 do not say, and raise an error when asked for it."""
    for module in modules:
        try:
            flags = importlib.import_module(module).CONFIG["build_flags"]
        except ModuleNotFoundError:
            continue
        return frozenset(name.partition("_DISABLE_")[2].upper() for name, on in flags.items() if on)
    return frozenset()


def _standalone(configs: tuple[str, ...], name: str, version: str) -> Build:
    """Its distribution, package and operators have one name. `configs` are where it may record its build flags."""
    importlib.import_module(f"{name}._C")
    return _build(name, version, name, _disabled(configs))


def _vllm(distribution: str, version: str) -> Build:
    builds.load_operators("vllm", "vllm_flash_attn/_vllm_fa3_C")
    return _build(distribution, version, "_vllm_fa3_C", frozenset({"SM8X"}))


def _sglang(distribution: str, version: str) -> Build:
    builds.load_operators("sgl_kernel", "flash_ops")
    return _build(distribution, version, "sgl_kernel", frozenset())


def load() -> Build:
    loaders: dict[str, Callable[[str, str], Build]] = {
        "flash_attn_3": functools.partial(_standalone, ("flash_attn_3.flash_attn_config", "flash_attn_config")),
        "vllm": _vllm,
        "sglang-kernel": _sglang,
        "fa3_fwd": functools.partial(_standalone, ("fa3_fwd_config",)),  # A third party's build, with no pages.
    }
    if hardware.detect(hardware.resolve(None)).sm != 90:  # Any other build is more use than one for Hopper only.
        loaders["vllm"] = loaders.pop("vllm")
    return builds.first_usable(loaders)
