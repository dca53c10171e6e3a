"""Picks the backend for a cache operation."""

from collections.abc import Callable

import torch

from attnhub.backends.base import Backend
from attnhub.core import hardware
from attnhub.core.cache_calls import CacheCall
from attnhub.core.hardware import Hardware
from attnhub.core.support import Refusal, runs_on
from attnhub.dispatch import registry, select, trust


def _automatic(cls: type[Backend], on: Hardware) -> bool:
    """Only trusted code is picked unasked, since a wrong write stays in the cache."""
    return cls.trusted and any(
        runs_on(row, on) and (cls.rank if row.rank is None else row.rank) > 0 for row in cls.rows
    )


def bind(op: str, call: CacheCall, device: torch.device, name: str | None) -> Callable[..., None]:
    """The function that runs calls like `call`, or raise `Unsupported` with every candidate's reason.

    `ATTNHUB_BACKEND` is there to choose attention, so it counts here only if that backend offers the operation.
    """
    on, named = hardware.detect(device), select.named_backend(name)
    offering = sorted((cls for cls in registry.backends().values() if op in cls.cache_ops), key=lambda cls: -cls.rank)
    if named and (name is not None or named in offering):
        candidates = [named]
    else:
        candidates = [cls for cls in offering if _automatic(cls, on)]
    refused = []
    for cls in candidates:
        if cls in offering:
            refusal = registry.unavailable(cls, on)
            if not refusal and cls is not named:
                refusal = trust.objection(cls, on, device, {op})
            outcome = refusal or cls.bind_cache_op(op, call)
        else:
            outcome = Refusal(f"has no {op}", f"leave backend out, or use {', '.join(c.name for c in offering)}")
        if not isinstance(outcome, Refusal):
            return outcome
        refused.append(select.Candidate(cls.name, False, *outcome))
    raise select.refused_by_all(op, on, refused)
