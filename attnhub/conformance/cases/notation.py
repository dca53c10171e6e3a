"""Writes a case as one short word that needs no quoting in a shell, and reads it back.

The word is the case's tag and then the fields that differ from their defaults:
`attention,dtype=float16,q_lens=9+1x3,sliding_window=8,sinks`. A lone name is True; `1x3` is 1, 1, 1.
"""

import dataclasses
import itertools
import types
import typing
from typing import Any, ClassVar, TypeVar

import torch

from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_SEQS

T = TypeVar("T", bound="Notated")


class Notated:
    """Base of the frozen dataclasses that describe cases."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    tag: ClassVar[str]

    def but(self: T, **changes: Any) -> T:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def __str__(self) -> str:
        words = [self.tag]
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) != field.default:
                words.append(field.name if value is True else f"{field.name}={_write(value)}")
        return ",".join(words)

    __repr__ = __str__


def _write(value: object) -> str:
    if isinstance(value, tuple):
        runs = ((item, len(list(same))) for item, same in itertools.groupby(value))
        return "+".join(f"{item}x{count}" if count > 1 else str(item) for item, count in runs)
    return str(value).removeprefix("torch.")


def _read(text: str, hint: Any) -> object:
    if isinstance(hint, types.UnionType):
        return None if text == "None" else _read(text, typing.get_args(hint)[0])
    if typing.get_origin(hint) is tuple:
        runs = [(int(item), int(count or 1)) for item, _, count in (run.partition("x") for run in text.split("+"))]
        if sum(count for _, count in runs) > MAX_SEQS:
            raise ValueError(text)
        return tuple(item for item, count in runs for _ in range(count))
    if hint is torch.dtype:
        if not isinstance(dtype := getattr(torch, text, None), torch.dtype):
            raise ValueError(text)
        return dtype
    return {"": True, "True": True, "False": False}[text] if hint is bool else hint(text)


def parse(text: str, classes: typing.Iterable[type[T]]) -> T:
    """The case that `str` wrote as `text`."""
    tag, *words = text.strip().split(",")
    known = {cls.tag: cls for cls in classes}
    if tag not in known:
        raise invalid("case", repr(text), f"a word that starts with one of {', '.join(known)}")
    hints, values = typing.get_type_hints(known[tag]), {}
    names = [field.name for field in dataclasses.fields(known[tag])]
    for name, _, value in (word.partition("=") for word in words):
        if name not in names:
            raise invalid("case", f"the field {name!r}", f"one of {', '.join(names)}")
        try:
            values[name] = _read(value, hints[name])
        except (ValueError, KeyError):
            raise invalid("case", f"{name}={value!r}", "a value as `attnhub verify` prints it") from None
    return known[tag](**values)
