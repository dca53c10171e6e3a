"""The base of every vendor adapter."""

import importlib
import importlib.metadata
from types import ModuleType

from packaging.specifiers import SpecifierSet

from attnhub.backends.base import Backend
from attnhub.core.errors import Unsupported


class VendorBackend(Backend):
    """An adapter for a vendor's library."""

    # Their kernels mask with finite numbers, combine splits by a float32 LSE, or fuse the scale into the subtraction of
    # `row_max`. Each goes wrong for huge scores.
    max_score = 1e3


def require(distribution: str, module: str, versions: str = "") -> tuple[ModuleType, str]:
    """For `probe`: import `module` if `distribution` is installed at a version within `versions`; return both."""
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise Unsupported(f"{distribution} is not installed") from None
    if not SpecifierSet(versions).contains(version, prereleases=True):
        raise Unsupported(f"{distribution} {version} is installed, but {versions} is needed")
    return importlib.import_module(module), version
