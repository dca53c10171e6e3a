"""Finds a model's `config.json`, parses it, and reads its keys with errors that name them."""

import json
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attnhub.core.errors import InvalidInput, invalid

_LARGEST_FILE = 32 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class MissingKey(InvalidInput):
    """A config lacks a key that its layers cannot be read without."""


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InvalidInput(
            f"model: {name!r} is no file or folder, and a name on the hub needs `pip install huggingface_hub`"
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # Its own classes, and those of whichever HTTP library it uses.
        why = " ".join(str(error).split()) or type(error).__name__
        raise InvalidInput(f"model: {name!r} is no file or folder, and the hub gave no config.json: {why}") from error


def _locate(source: str) -> Path:
    path = Path(os.path.expanduser(source))
    if source and os.path.isdir(path):
        if not os.path.exists(path / "config.json"):
            raise invalid("model", f"the folder {source}", "one that holds a config.json")
        return path / "config.json"
    if source and os.path.exists(path):
        return path
    if _HUB_NAME.fullmatch(source) and not source.lower().endswith(".json"):
        return _download(source)
    raise invalid("model", f"{source!r}, which does not exist", "a config.json, its folder, or a name on the hub")


def read(source: str) -> "Config":
    """Parse the config that `source` names: a file, its folder, or a model on the hub."""
    try:
        with _locate(source).open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InvalidInput(f"{source}: cannot be read: {error.strerror}") from error
    if len(raw) > _LARGEST_FILE:
        raise invalid(source, f"a file over {_LARGEST_FILE >> 20} MB", "a config.json")
    try:
        # Every key that matters is ASCII, so a name saved in a legacy code page does no harm.
        values = json.loads(raw.decode(json.detect_encoding(raw), "replace"))
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :].strip()
        why = f"{error}, at {_brief(rest)}" if rest else "it ends early" if error.doc.strip() else "it is empty"
        raise InvalidInput(f"{source}: is not JSON: {why}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{source}: is not JSON: {error}") from error
    if not isinstance(values, dict):
        raise invalid(source, _brief(values), "a JSON object")
    return Config(values, source)


def _brief(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


@dataclass(frozen=True)
class Config:
    """One JSON object of a config. Readers take a key and its other names; a null counts as left out."""

    values: dict[str, Any]
    source: str
    prefix: str = ""

    def find(self, *keys: str) -> str | None:
        return next((key for key in keys if self.values.get(key) is not None), None)

    def bad(self, key: str, expected: str) -> InvalidInput:
        return invalid(f"{self.source}: {self.prefix}{key}", _brief(self.values.get(key)), expected)

    def missing(self, key: str, why: str = "") -> InvalidInput:
        return MissingKey(f"{self.source}: the key {self.prefix}{key} is missing{why}")

    def updated(self, values: dict[str, Any]) -> "Config":
        return replace(self, values=self.values | values)

    def child(self, *keys: str) -> "Config | None":
        if (key := self.find(*keys)) is None:
            return None
        if not isinstance(self.values[key], dict):
            raise self.bad(key, "an object")
        return Config(self.values[key], self.source, f"{self.prefix}{key}.")

    def number(self, *keys: str) -> float | None:
        if (key := self.find(*keys)) is None:
            return None
        value = self.values[key]
        if type(value) not in (int, float) or not abs(value) < 1e18:
            raise self.bad(key, "a number")
        return float(value)

    def integer(self, *keys: str, low: int = 1, high: float = math.inf) -> int | None:
        if (key := self.find(*keys)) is None:
            return None
        value = self.values[key]
        if type(value) not in (int, float) or not abs(value) < 1e18 or value % 1 or not low <= value <= high:
            raise self.bad(key, f"an integer from {low}" + (f" to {high:,}" if high < math.inf else " up"))
        return int(value)

    def required(self, *keys: str, high: float = math.inf, why: str = "") -> int:
        if (value := self.integer(*keys, high=high)) is None:
            raise self.missing(keys[0], why)
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key)
        if value not in (None, True, False):
            raise self.bad(key, "true or false")
        return default if value is None else bool(value)

    def text(self, *keys: str) -> str | None:
        if (key := self.find(*keys)) is None:
            return None
        if not isinstance(self.values[key], str):
            raise self.bad(key, "a string")
        return self.values[key]

    def items(self, kind: type, *keys: str) -> list[Any] | None:
        if (key := self.find(*keys)) is None:
            return None
        value = self.values[key]
        if not isinstance(value, list) or any(type(item) is not kind for item in value):
            raise self.bad(key, "a list of " + {str: "strings", int: "integers", dict: "objects"}[kind])
        return value

    def merged(self, key: str) -> "Config":
        """This config with the keys of the object at `key` too, where it has none of its own."""
        inner = self.child(key)
        return self.updated({name: each for name, each in inner.values.items() if not self.find(name)} if inner else {})

    def children(self, key: str) -> "list[Config]":
        listed = self.items(dict, key) or ()
        return [Config(each, self.source, f"{self.prefix}{key}[{index}].") for index, each in enumerate(listed)]

    @property
    def family(self) -> str:
        """`model_type`, the same for a model and for its text part."""
        return (self.text("model_type") or "").removesuffix("_text")
