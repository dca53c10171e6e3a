"""Compiled libraries that come in several builds, some of them inside a serving engine."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import TypeVar

import torch

from attnhub.core.errors import Unsupported

Build = TypeVar("Build")


def first_usable(loaders: Mapping[str, Callable[[str, str], Build]]) -> Build:
    """For `probe`: the first build that loads. A loader gets its key, a distribution, and that one's version."""
    failures = []
    for distribution, load in loaders.items():
        try:
            version = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
        try:
            return load(distribution, version)
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
            failures.append(f"{distribution} {version}: {cause}")
    first, *others = loaders
    raise Unsupported("; ".join(failures) or f"{first} is not installed, nor is {' or '.join(others)}")


def load_operators(package: str, stem: str) -> None:
    """Register the torch operators of a shared library in `package`, which is not imported: an engine takes seconds.

    It is the file that `import` would find. When the engine imports it, before or after, the dynamic linker gives it
    the same copy. Any other would register the operators again, which ends the process.
    """
    found = importlib.util.find_spec(package)
    folders = (found and found.submodule_search_locations) or ()
    files = (Path(folder, stem + suffix) for folder in folders for suffix in EXTENSION_SUFFIXES)
    if (file := next(filter(Path.is_file, files), None)) is None:
        raise Unsupported(f"it was built without {package}/{stem}")
    torch.ops.load_library(str(file))
