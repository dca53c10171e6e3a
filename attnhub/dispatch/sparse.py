"""Picks the backend for `sparse`."""

from typing import NamedTuple

import torch

from attnhub.backends.base import Backend
from attnhub.core import hardware
from attnhub.core.hardware import Hardware
from attnhub.core.spec import Spec
from attnhub.core.support import Refusal, Support, Usage, match
from attnhub.dispatch import registry, select


class Lists(NamedTuple):
    """What a kernel may be specialised on, beside the spec and the usage."""

    per_head: bool  # Whether each of several KV heads has its own list.
    block_size: int
    slots: bool  # Whether the call has no batch.


def offering() -> list[type[Backend]]:
    """The backends that have `sparse` on some hardware, best first."""
    return sorted((cls for cls in registry.backends().values() if cls._sparse_rows), key=lambda cls: -cls.rank)


def fit(cls: type[Backend], spec: Spec, on: Hardware, usage: Usage) -> Support | Refusal:
    """The row with which a backend would run the call if named."""
    if not cls._sparse_rows:
        names = ", ".join(each.name for each in offering())
        return Refusal("has no sparse attention", f"leave backend and ATTNHUB_BACKEND out, or use {names}")
    return registry.unavailable(cls, on) or match(cls._sparse_rows, spec, on, usage)


def choose(spec: Spec, device: torch.device, usage: Usage, lists: Lists) -> tuple[select.Selection, bool]:
    """The backend and its row, and whether that choice may be kept. Or raise `Unsupported` with every reason."""
    on, named = hardware.detect(device), select.named_backend(spec.backend)
    refused = []
    for cls in (named,) if named else sorted(registry.backends().values(), key=lambda cls: -cls.rank):
        outcome = fit(cls, spec, on, usage)
        if isinstance(outcome, Support) and not named:
            outcome = select.not_automatic(cls, outcome, select.Request(spec, on, device, usage)) or outcome
        if isinstance(outcome, Support):
            return select.Selection(cls, outcome), True
        refused.append(select.Candidate(cls.name, False, *outcome))
    raise select.refused_by_all("sparse", on, refused)
