"""What the plugin cannot do, of the things that vLLM does not ask a backend about in every release."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger

from attnhub.core.errors import Unsupported
from attnhub.integrations._releases import release_warning

CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


def refusal(*reasons: str) -> Unsupported:
    return Unsupported(f"attnhub does not support {'; '.join(reasons)}. Use another --attention-backend")


def has_spans(config: VllmConfig) -> bool:
    """Whether a prompt may have spans that attend both ways. vLLM 0.26 says so even when it takes no images."""
    inputs = config.model_config.multimodal_config
    return config.model_config.is_mm_prefix_lm and not (inputs and inputs.language_model_only)


def check_layer(dtype: torch.dtype, cache_dtype: str, options: dict[str, Any]) -> None:
    """`options` are the layer's arguments that the plugin does not know."""
    if warning := release_warning("vllm"):
        init_logger("vllm.attnhub").warning_once(warning)
    if reasons := list(_reasons(get_current_vllm_config(), dtype, cache_dtype, options)):
        raise refusal(*reasons)


def _reasons(config: VllmConfig, dtype: torch.dtype, cache_dtype: str, options: dict[str, Any]) -> Iterator[str]:
    if config.parallel_config.decode_context_parallel_size > 1:
        yield "decode context parallelism"
    if config.model_config.rswa_window is not None:
        yield "reference sliding window attention (R-SWA)"
    if config.model_config.is_diffusion:
        yield "diffusion models, which are causal for some requests and not for others"
    if cache_dtype not in CACHE_DTYPES or (cache_dtype.endswith("float16") and getattr(torch, cache_dtype) != dtype):
        yield f"a {cache_dtype} KV cache for a model in {dtype}"
    for name, value in options.items():
        if value is not None:
            yield f"the attention option {name}"
