"""Ranks the backends for a call and takes the first that is fit for it."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attnhub import hardware
from attnhub.backends.base import Backend
from attnhub.dispatch import registry
from attnhub.errors import Unsupported, invalid
from attnhub.hardware import DeviceLike, Hardware
from attnhub.spec import Spec
from attnhub.support import NEEDS, Refusal, Support, Usage, match, unmet

Cache = tuple[torch.Tensor, torch.Tensor]


class Choice(NamedTuple):
    backend: type[Backend]
    row: Support


class Request(NamedTuple):
    """A call to find a backend for. `device` is None for hardware that is only described."""

    spec: Spec
    hardware: Hardware
    device: torch.device | None
    usage: Usage


def named_backend(name: str | None) -> type[Backend] | None:
    """The backend that a `backend=` argument, or else `ATTNHUB_BACKEND`, asks for."""
    if name is not None:
        return _lookup(name, "backend")
    name = os.environ.get("ATTNHUB_BACKEND")
    return _lookup(name, "ATTNHUB_BACKEND") if name else None


def _lookup(name: str, argument: str) -> type[Backend]:
    known = registry.backends()
    if isinstance(name, str) and name in known:
        return known[name]
    if isinstance(name, str) and (why := registry.broken_plugins().get(name)):
        raise Unsupported(f"backend {name!r} cannot be used: {why}. Reinstall or remove its package")
    raise invalid(argument, repr(name), f"one of {', '.join(known)}")


@functools.lru_cache(maxsize=4096)
def fit(cls: type[Backend], request: Request) -> Support | Refusal:
    """The row with which a backend would run the call if named."""
    refusal = registry.unavailable(cls, request.hardware)
    return refusal or cls.supports(request.spec, request.hardware, request.usage)


@functools.lru_cache(maxsize=1024)
def _ranked(request: Request) -> tuple[type[Backend], ...]:
    """Every backend, most wanted first, from the declarations alone: no library is imported to lose a comparison."""

    def key(cls: type[Backend]) -> tuple[bool, int]:
        row = match(cls.rows, request.spec, request.hardware, request.usage)
        if isinstance(row, Refusal):
            return True, -cls.rank
        return "host_lens" in unmet(row, request.spec, request.usage), -(cls.rank if row.rank is None else row.rank)

    return tuple(sorted(registry.backends().values(), key=key))


registry.on_change(fit.cache_clear)
registry.on_change(_ranked.cache_clear)


def _not_automatic(cls: type[Backend], row: Support, request: Request) -> Refusal | None:
    """Why a backend that could run the call is still not picked unasked."""
    if (cls.rank if row.rank is None else row.rank) <= 0:
        return Refusal("runs only when named", f"pass backend={cls.name!r}")
    if "finite_cache" in row.needs and not request.spec.finite_cache:
        return Refusal(f"needs {NEEDS['finite_cache']}", f"pass finite_cache=True or backend={cls.name!r}")
    return None


def _consider(cls: type[Backend], request: Request, cache: Cache | None, named: bool) -> Support | Refusal:
    row = fit(cls, request)
    if isinstance(row, Refusal):
        return row
    refusal = cls.refuse_cache(request.spec, row, *cache) if cache else None
    return refusal or (None if named else _not_automatic(cls, row, request)) or row


def _outcomes(request: Request, cache: Cache | None) -> Iterator[tuple[type[Backend], Support | Refusal]]:
    named = named_backend(request.spec.backend)
    for cls in (named,) if named else _ranked(request):
        yield cls, _consider(cls, request, cache, named is not None)


def choose(request: Request, cache: Cache | None = None) -> Choice:
    """Pick the backend for a call, or raise `Unsupported` with every candidate's reason."""
    refused = []
    for cls, outcome in _outcomes(request, cache):
        if isinstance(outcome, Support):
            return Choice(cls, outcome)
        refused.append(Candidate(cls.name, False, *outcome))
    error = Unsupported("\n".join([f"cannot run this call on {request.hardware.arch}:", *map(str, refused)]))
    vars(error)["_refused"] = tuple(refused)
    raise error


def refusals_in(error: Unsupported) -> tuple["Candidate", ...]:
    """Each candidate's reason, if `choose` raised `error`; nothing if a backend did, after it had been chosen."""
    return vars(error).get("_refused", ())


@dataclass(frozen=True)
class Candidate:
    """One backend's standing for a call."""

    name: str
    chosen: bool
    reason: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"  {self.name}: {self.reason}" + (f" (remedy: {self.remedy})" if self.remedy else "")


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns: the chosen `backend` (None if there is none) and every candidate's standing."""

    backend: str | None
    hardware: str
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        return "\n".join([f"{self.backend or 'no backend'} on {self.hardware}", *map(str, self.candidates)])


def explain_request(request: Request) -> Explanation:
    named = named_backend(request.spec.backend)
    winner = next((cls for cls, outcome in _outcomes(request, None) if isinstance(outcome, Support)), None)
    candidates = []
    for cls in sorted(_ranked(request), key=lambda cls: cls is not winner):
        row = _consider(cls, request, None, cls is named)
        if isinstance(row, Refusal):
            standing = row
        elif cls is winner:
            detail = cls.detail(request.spec, request.hardware, row)
            standing = Refusal(("named" if named else "chosen") + (f": {detail}" if detail else ""))
        else:
            why = f"{named.name} was named" if named else f"{winner.name if winner else 'another'} ranks higher"
            standing = Refusal(f"could run this, but {why}", f"pass backend={cls.name!r}")
        candidates.append(Candidate(cls.name, cls is winner, *standing))
    for name, why in registry.broken_plugins().items():
        candidates.append(Candidate(name, False, why, "reinstall or remove its package"))
    return Explanation(winner.name if winner else None, request.hardware.name, tuple(candidates))


def default_usage(spec: Spec, on: Hardware, cuda_graph: bool = False) -> Usage:
    """The usage assumed before a batch or a tensor has been seen."""
    graph, decode = cuda_graph and on.has_graphs, spec.max_q_len is not None and spec.max_q_len <= 8
    return Usage(
        cuda_graph=graph,
        host_lens=not graph,
        uniform_q=decode and not graph,
        value_in_key=spec.kv_heads == 1 and spec.value_dim < spec.head_dim and spec.head_dim > 256,
        kind="decode/large" if decode else "prefill/large",
    )


def explain(spec: Spec, device: DeviceLike = None) -> Explanation:
    """Say which backend a `Plan` for `spec` gets on `device`, and why each other one does not. Printable."""
    if not isinstance(spec, Spec):
        raise invalid("spec", type(spec).__name__, "an attnhub.Spec")
    device = hardware.resolve(device)
    on = hardware.detect(device)
    return explain_request(Request(spec, on, device, default_usage(spec, on)))
