"""Finds a build of FlashMLA. Its two functions take the same leading arguments in each, by position."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnhub.backends.common import builds
from attnhub.core.errors import Unsupported

LATENT = 512  # V is this many of K's first columns.


class Build(NamedTuple):
    distribution: str
    version: str
    dense: Callable[..., Any]  # `dense_decode_fwd`
    sparse: Callable[..., Any]  # `sparse_prefill_fwd`
    sparse_lse_unit: float  # The natural logarithm of its base.


def _build(distribution: str, version: str, functions: Any, sparse_lse_unit: float = 1.0, **keywords: Any) -> Build:
    # Releases before 2026 have another interface, and DeepSeek's from 2026.09.30 have no kernel for Hopper.
    if not hasattr(functions, "dense_decode_fwd"):
        raise Unsupported("it has no dense_decode_fwd, which comes with the kernels for Hopper")
    return Build(
        distribution=distribution,
        version=version,
        dense=functools.partial(functions.dense_decode_fwd, **keywords),
        sparse=functools.partial(functions.sparse_prefill_fwd, **keywords),
        sparse_lse_unit=sparse_lse_unit,
    )


def _extension(distribution: str, version: str) -> Build:
    return _build(distribution, version, importlib.import_module("flash_mla.cuda"))


def _sglang_package(distribution: str, version: str) -> Build:
    builds.load_operators("flash_mla", "_C_legacy")
    return _build(distribution, version, torch.ops.flash_mla_legacy)


def _vllm(distribution: str, version: str) -> Build:
    builds.load_operators("vllm", "_flashmla_C")
    return _build(distribution, version, torch.ops._flashmla_C, out_=None)


def _sglang_kernel(distribution: str, version: str) -> Build:
    builds.load_operators("sgl_kernel", "flashmla_ops")
    return _build(distribution, version, torch.ops.sgl_kernel, sparse_lse_unit=math.log(2))


def load() -> Build:
    return builds.first_usable(
        {
            "flash_mla": _extension,
            "sgl-flash-mla": _sglang_package,
            "tokenspeed-flashmla": _extension,
            "vllm": _vllm,
            "sglang-kernel": _sglang_kernel,
        }
    )
