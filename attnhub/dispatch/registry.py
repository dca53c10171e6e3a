"""The known backends, and whether each one's library loads."""

import functools
import importlib
import importlib.metadata
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from attnhub.backends.base import Backend
from attnhub.core import hardware
from attnhub.core.errors import AttnHubError, invalid
from attnhub.core.hardware import DeviceLike, Hardware
from attnhub.core.support import Refusal, Support, elsewhere, runs_on

_BUILT_IN = (
    "reference:ReferenceBackend",
    "triton:TritonBackend",
    "torch:TorchBackend",
    "flash_mla.backend:FlashMlaBackend",
    "flash_attn.v3:FlashAttn3Backend",
    "flashinfer.backend:FlashInferBackend",
    "flash_attn.v4:FlashAttn4Backend",
    "cudnn:CudnnBackend",
    "flash_attn.v2:FlashAttn2Backend",
    "xformers:XformersBackend",
    "aiter:AiterBackend",
    "npu:NpuBackend",
    "flash_attn_npu:FlashAttnNpuBackend",
)

B = TypeVar("B", bound=type[Backend])

_lock = threading.RLock()
_registered: dict[str, type[Backend]] = {}
_broken: dict[str, str] = {}
_packages: dict[type[Backend], dict[str, str]] = {}  # The distribution that brought each plugin, and its version.
_caches: list[Callable[[], None]] = []


class Probe(NamedTuple):
    """The outcome of a backend's probe: its libraries' versions, or why it cannot be used."""

    versions: dict[str, str]
    refusal: Refusal | None


def on_change(clear: Callable[[], None]) -> None:
    """Have `changed` call `clear`."""
    _caches.append(clear)


def changed() -> None:
    """Forget every cached choice, because backends, verdicts or timings have changed."""
    for clear in _caches:
        clear()


def _why(error: BaseException) -> str:
    return str(error) if isinstance(error, AttnHubError) else f"{type(error).__name__}: {error}"


def _check(cls: object, known: dict[str, type[Backend]]) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise invalid("cls", repr(cls), "a subclass of attnhub.Backend")
    name, rows = getattr(cls, "name", None), getattr(cls, "rows", None)
    if not isinstance(name, str) or not name:
        raise invalid("cls.name", repr(name), "a string that is not empty")
    if not isinstance(rows, tuple | list) or not all(isinstance(row, Support) for row in rows):
        raise invalid("cls.rows", repr(rows), "a tuple of attnhub.Support")
    if not isinstance(cls.rank, int):
        raise invalid("cls.rank", repr(cls.rank), "an integer")
    if known.get(name, cls) is not cls:
        raise invalid("cls.name", repr(name), f"a name that is free; {known[name].__qualname__} has it")


@functools.cache
def _discover() -> None:
    for entry in _BUILT_IN:
        module, name = entry.split(":")
        cls = getattr(importlib.import_module(f"attnhub.backends.{module}"), name)
        _registered[cls.name], _packages[cls] = cls, {}
    for point in importlib.metadata.entry_points(group="attnhub.backends"):
        try:
            cls = point.load()
            _check(cls, _registered)
            _registered[cls.name] = cls
            _packages[cls] = {point.dist.name: point.dist.version} if point.dist else {}
        except (Exception, SystemExit) as error:
            _broken[point.name] = f"its entry point {point.value} failed: {_why(error)}"


_discovering = False


def backends() -> dict[str, type[Backend]]:
    """Every backend by name, usable or not. No vendor library is imported."""
    global _discovering
    with _lock:
        if not _discovering:  # A plugin may call `register_backend` while it is being loaded.
            _discovering = True
            try:
                _discover()
            finally:
                _discovering = False
        return dict(_registered)


def broken_plugins() -> dict[str, str]:
    """Entry points that did not load, with the cause."""
    known = backends()
    return {name: why for name, why in _broken.items() if name not in known}


def register_backend(cls: B) -> B:
    """Add a backend for this process. Returns `cls`, so it serves as a decorator."""
    with _lock:
        _check(cls, backends())
        _registered[cls.name] = cls
    changed()
    return cls


def unregister(name: str) -> None:
    with _lock:
        del _registered[name]
    changed()


@functools.cache
def probe(cls: type[Backend]) -> Probe:
    """Load a backend's libraries, once. Whatever goes wrong makes it unavailable and disturbs nothing else."""
    try:
        return Probe(dict(cls.probe()), None)
    except (Exception, SystemExit) as error:
        return Probe({}, Refusal(_why(error), cls.install))


def is_installed(cls: type[Backend]) -> bool:
    """Whether a new process finds this backend by itself: it is built in, or has an entry point."""
    return cls in _packages


def versions(cls: type[Backend]) -> dict[str, str]:
    """What a backend's verdicts depend on: its libraries' versions, and its own package's if it is a plugin."""
    return _packages.get(cls, {}) | probe(cls).versions


def unavailable(cls: type[Backend], on: Hardware) -> Refusal | None:
    """Why a backend cannot be used on this hardware at all. Its library is imported only if the hardware fits."""
    if not any(runs_on(row, on) for row in cls.rows):
        return elsewhere(cls.rows, on)
    return probe(cls).refusal if on.present else None


def available_backends(device: DeviceLike = None) -> list[str]:
    """The names of the backends usable on `device` (default: the current accelerator, or the CPU), best first."""
    on = hardware.detect(hardware.resolve(device))
    ranked = sorted(backends().values(), key=lambda cls: -cls.rank)
    return [cls.name for cls in ranked if not unavailable(cls, on)]
