"""The first-use check: a kernel that has never run on this hardware is tried on a few cases before it is picked.

The cases go through the public API, which is above this layer. So the package's `__init__` registers them.
"""

import functools
import hashlib
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from attnhub.backends.base import Backend
from attnhub.core import hardware
from attnhub.core.hardware import Hardware
from attnhub.core.spec import Spec
from attnhub.core.support import Refusal, Support, Usage
from attnhub.dispatch import registry, verdicts


class Checks(Protocol):
    """Each runs a few cases on the named backend, and returns the worst case and its outcome."""

    def attention(self, backend: str, device: torch.device, spec: Spec, usage: Usage, row: Support) -> tuple: ...

    def cache_op(self, backend: str, device: torch.device, op: str, fields: dict[str, Any]) -> tuple: ...

    def sparse(self, backend: str, device: torch.device, fields: dict[str, Any]) -> tuple: ...


_loaders: list[Callable[[], Checks]] = []
register_checks = _loaders.append

_lock = threading.RLock()
_warned: set[str] = set()
_unchecked: dict[tuple[str, torch.device, str], Refusal] = {}  # Checks that could not run; a new process tries again.

registry.on_change(_unchecked.clear)

CAPTURING = Refusal("has no verdict here, and none can be reached during graph capture", "make the call once before")


def record(cls: type[Backend], on: Hardware) -> verdicts.Record:
    return verdicts.Record(cls.name, on, registry.versions(cls))


def objection(cls: type[Backend], on: Hardware, device: torch.device, traits: set[str]) -> Refusal | None:
    """The saved failure, if any, that counts against a call with these traits."""
    return record(cls, on).objection(traits, device)


@functools.cache
def source_digest(cls: type[Backend]) -> str:
    """Of the modules that define the backend and its bases, the rest of their packages, and its `_kernel_packages`."""
    files: set[Path] = set()
    for base in cls.__mro__[: cls.__mro__.index(Backend)]:
        module = sys.modules.get(base.__module__)
        if module and (file := getattr(module, "__file__", None)):
            alone = module.__package__ in (None, "", "attnhub.backends")
            files.update([Path(file)] if alone else Path(file).parent.glob("*.py"))
    for package in filter(None, map(importlib.util.find_spec, cls._kernel_packages)):
        files.update(file for folder in package.submodule_search_locations or () for file in Path(folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files) if file.is_file())).hexdigest()[:16]


def enabled(device: torch.device) -> bool:
    return os.environ.get("ATTNHUB_FIRST_USE") != "0" and device.type != "meta"


def check_attention(cls: type[Backend], device: torch.device, spec: Spec, usage: Usage, row: Support) -> Refusal | None:
    """Why `cls` is not trusted with such a call, if it is not."""
    if not enabled(device) or not (kernels := cls._unproven_kernels(spec, hardware.detect(device), usage)):
        return None
    identity = verdicts.identity(spec, usage, row)
    return _check(cls, device, identity, kernels, lambda: _loaders[-1]().attention(cls.name, device, spec, usage, row))


def check_cache_op(cls: type[Backend], device: torch.device, op: str, fields: dict[str, Any]) -> Refusal | None:
    """The same for a cache operation. `fields` describe the call, as those of its conformance case."""
    if not enabled(device) or not (kernels := cls._unproven_cache_kernels(op, hardware.detect(device))):
        return None
    identity = verdicts.identity_of((op, fields))
    return _check(cls, device, identity, kernels, lambda: _loaders[-1]().cache_op(cls.name, device, op, fields))


def check_sparse(cls: type[Backend], device: torch.device, fields: dict[str, Any]) -> Refusal | None:
    """The same for `sparse`."""
    if not enabled(device) or not (kernels := cls._unproven_sparse_kernels(hardware.detect(device))):
        return None
    identity = verdicts.identity_of(("sparse", fields))
    return _check(cls, device, identity, kernels, lambda: _loaders[-1]().sparse(cls.name, device, fields))


def _check(
    cls: type[Backend], device: torch.device, identity: str, kernels: tuple[str, ...], run: Callable[[], tuple]
) -> Refusal | None:
    """Run the check for the calls that `identity` names, unless these very kernels have a verdict for them."""
    saved, check = record(cls, hardware.detect(device)), f"{identity} by {', '.join(kernels)} at {source_digest(cls)}"
    with _lock:
        if refusal := saved.objection({identity}, device):
            return refusal
        if saved.has_passed(check):
            return None
        if refusal := _unchecked.get((cls.name, device, check)) or (CAPTURING if hardware.capturing(device) else None):
            return None if cls._last_resort else refusal
        case, outcome = run()
        # Cached choices are about other identities, so they stand.
        if outcome.status == "passed":
            saved.save(passed=check, notify=False)
            return None
        if outcome.status == "failed":
            failure = verdicts.Failure(
                case=str(case), detail=outcome.detail, found_by="its first-use check", rules=[[identity]]
            )
            saved.save([failure], notify=False)
            refusal = saved.objection({identity}, device)
        else:
            refusal = Refusal(f"could not be checked: {outcome.detail}", f"pass backend={cls.name!r}")
            _unchecked[cls.name, device, check] = refusal
            if cls._last_resort:
                return None
        assert refusal is not None
        if cls.name not in _warned:
            _warned.add(cls.name)
            message = f"attnhub: taking another backend, as {cls.name} {refusal.reason} (remedy: {refusal.remedy})"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return refusal
