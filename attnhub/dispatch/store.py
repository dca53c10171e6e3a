"""Small JSON files under `ATTNHUB_HOME` that many processes read and write.

A file is `{"format": 1, "entries": {key: value}}`. Writers take a lock and replace it whole, so a reader needs no
lock and never sees half a file. Trouble with a file is never an error: it gives one warning, and the defaults.
"""

import json
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from attnhub.core.hardware import Hardware
from attnhub.dispatch import registry

FORMAT = 1
_LOCK_SECONDS = 20

_lock = threading.RLock()
_warned: set[Path] = set()


class _Newer(Exception):
    """The file is of a later format, and is left as it is."""


def home() -> Path:
    if folder := os.environ.get("ATTNHUB_HOME"):
        return Path(os.path.expanduser(folder))
    import platformdirs

    return platformdirs.user_cache_path("attnhub")


def key(on: Hardware, versions: Mapping[str, str] | None = None) -> str:
    """Names a device and the libraries that a result depends on: attnhub, torch, and those in `versions`."""
    own = {"attnhub": sys.modules["attnhub"].__version__, "torch": str(torch.__version__)}
    libraries = sorted((own | dict(versions or {})).items())
    return " | ".join([f"{on.name} ({on.arch})", *(f"{name} {version}" for name, version in libraries)])


class Store:
    """The file `<name>.json`. `valid` says whether one entry's value is well formed; if it raises, it is not."""

    def __init__(self, name: str, valid: Callable[[Any], object]) -> None:
        self._name, self._valid = name, valid
        self._loaded: dict[Path, dict[str, Any]] = {}

    @property
    def path(self) -> Path:
        return home() / f"{self._name}.json"

    def get(self, key: str) -> Any:
        """An entry, or None. The file is read once per process, and again on `update` and `reload`."""
        path = self.path
        with _lock:
            if path not in self._loaded:
                self._loaded[path] = {}
                try:
                    self._loaded[path] = self._read(path)
                except (OSError, ValueError, _Newer) as error:
                    about = path.parent if isinstance(error, OSError) else path
                    _warn(about, f"{path} cannot be used ({error}), so its defaults apply")
            return self._loaded[path].get(key)

    def reload(self) -> None:
        """Have the next `get` see what other processes have saved."""
        with _lock:
            self._loaded.clear()
        registry.changed()

    def update(self, key: str, change: Callable[[Any], Any], *, notify: bool = True) -> bool:
        """Replace an entry with `change(its value or None)`, which must not alter its argument. True if it was saved.

        If it cannot be saved, it holds for this process alone. Unless `notify` is off, cached choices are forgotten.
        """
        import filelock

        path, saved = self.path, True
        with _lock:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
                    entries = self._read_or_set_aside(path)
                    entries[key] = change(entries.get(key))
                    _replace(path, json.dumps({"format": FORMAT, "entries": entries}, indent=1, sort_keys=True))
                self._loaded[path] = entries
            except (OSError, NotImplementedError, _Newer) as error:  # Some network file systems have no locks.
                about = path if isinstance(error, _Newer) else path.parent  # One warning per folder, not per file.
                _warn(about, f"{path} cannot be written ({error}), so results last for this process only")
                value = change(self.get(key))
                self._loaded[path][key], saved = value, False
        if notify:
            registry.changed()
        return saved

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            data = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return {}
        try:
            document = json.loads(data)
            if document["format"] > FORMAT:
                raise _Newer(f"a newer attnhub wrote it, in format {document['format']}")
            if document["format"] == FORMAT and all(map(self._valid, document["entries"].values())):
                return document["entries"]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise ValueError("it is damaged")

    def _read_or_set_aside(self, path: Path) -> dict[str, Any]:
        try:
            return self._read(path)
        except ValueError:
            kept = path.replace(path.with_suffix(".damaged"))
            _warn(path, f"{path} was damaged, so it is kept as {kept.name} and started afresh")
            return {}


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".tmp")  # The lock makes this name ours.
    with draft.open("w", encoding="utf-8") as file:
        file.write(text + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _warn(about: Path, message: str) -> None:
    if about not in _warned:
        _warned.add(about)
        warnings.warn(f"attnhub: {message}. ATTNHUB_HOME chooses the folder", RuntimeWarning, stacklevel=2)
