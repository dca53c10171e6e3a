"""attnhub inside vLLM, SGLang, transformers and `torch.distributed`, and in place of flash-attn. Each loads on use."""

import importlib
from types import ModuleType

__all__ = ["distributed", "flash_attn", "sglang", "transformers", "vllm"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
