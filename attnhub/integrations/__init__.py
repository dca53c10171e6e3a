"""attnhub inside other libraries: `transformers` and `distributed`. Each is imported when first used."""

import importlib
from types import ModuleType

__all__ = ["distributed", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
