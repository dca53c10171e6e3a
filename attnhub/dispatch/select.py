"""Ranks the backends for a call and takes the first that is fit for it."""

import functools
import inspect
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attnhub.backends.base import Backend
from attnhub.core import hardware
from attnhub.core.bounded import Bounded
from attnhub.core.errors import Unsupported, invalid
from attnhub.core.hardware import DeviceLike, Hardware
from attnhub.core.spec import Spec
from attnhub.core.support import NEEDS, Refusal, Support, Usage, match, unmet
from attnhub.core.tensors import CacheGeometry
from attnhub.dispatch import registry, timings, trust, verdicts


@dataclass(frozen=True, eq=False)
class Selection:
    """A backend and its row. `_selection` makes one object for each pair, so plans can use it as a cheap key."""

    backend: type[Backend]
    row: Support

    def refuse_cache(self, spec: Spec, cache: CacheGeometry | None) -> Refusal | None:
        if cache is None or self._takes_any_cache:
            return None
        return self.backend.refuse_cache(spec, self.row, *cache.stand_ins())

    @functools.cached_property
    def _takes_any_cache(self) -> bool:
        return inspect.getattr_static(self.backend, "refuse_cache") is vars(Backend)["refuse_cache"]


_selection = functools.cache(Selection)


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


def fit(cls: type[Backend], request: Request) -> Support | Refusal:
    """The row with which a backend would run the call if named."""
    refusal = registry.unavailable(cls, request.hardware)
    return refusal or cls.supports(request.spec, request.hardware, request.usage)


def _ranked(request: Request) -> tuple[type[Backend], ...]:
    """Every backend, most wanted first, by timings and declarations: no library is imported to lose a comparison."""
    measured = timings.ranking(request.spec, request.hardware, request.usage) if request.device else ()

    def key(cls: type[Backend]) -> tuple[bool, int, int]:
        row = match(cls.rows, request.spec, request.hardware, request.usage)
        if isinstance(row, Refusal):
            return True, len(measured), -cls.rank
        place = measured.index(cls.name) if cls.name in measured else len(measured)
        rank = cls.rank if row.rank is None else row.rank
        return "host_lens" in unmet(row, request.spec, request.usage), place, -rank

    return tuple(sorted(registry.backends().values(), key=key))


def not_automatic(cls: type[Backend], row: Support, request: Request) -> Refusal | None:
    """Why a backend that could run the call is still not picked unasked."""
    if (cls.rank if row.rank is None else row.rank) <= 0:
        return Refusal("runs only when named", f"pass backend={cls.name!r}")
    if "finite_cache" in row.needs and not request.spec.finite_cache:
        return Refusal(f"needs {NEEDS['finite_cache']}", f"pass finite_cache=True or backend={cls.name!r}")
    return None


def _failed(cls: type[Backend], row: Support, request: Request) -> Refusal | None:
    """The saved failure, if any, that counts against this call."""
    spec, on, device, usage = request
    if device is None or not on.present:
        return None
    traits = verdicts.call_traits(spec, usage) | verdicts.size_traits(spec) | {verdicts.identity(spec, usage, row)}
    return trust.objection(cls, on, device, traits)


def _eligible(cls: type[Backend], request: Request, named: bool) -> Support | Refusal:
    """What declarations and saved verdicts say. Nothing is run."""
    if named:
        return fit(cls, request)
    # Loading it may have crashed `verify`, so that is looked up before it is loaded here.
    crashed = request.device and verdicts.Record(cls.name, request.hardware, {}).objection((), request.device)
    row = crashed or fit(cls, request)
    return row if isinstance(row, Refusal) else not_automatic(cls, row, request) or _failed(cls, row, request) or row


def consider(cls: type[Backend], request: Request, cache: CacheGeometry | None, named: bool) -> Support | Refusal:
    spec, on, device, usage = request
    row = _eligible(cls, request, named)
    if isinstance(row, Refusal):
        return row
    refusal = _selection(cls, row).refuse_cache(spec, cache)
    if not (refusal or named) and device is not None and on.present:
        refusal = trust.check_attention(cls, device, spec, usage, row)
    return refusal or row


def _outcomes(request: Request, cache: CacheGeometry | None) -> Iterator[tuple[type[Backend], Support | Refusal]]:
    named = named_backend(request.spec.backend)
    for cls in (named,) if named else _ranked(request):
        yield cls, consider(cls, request, cache, named is not None)


# The one cache of choices. For each call and `ATTNHUB_BACKEND`: the selection, the better ones that objected only to
# the KV cache at hand, and that cache. It is not in the key, since a ragged batch's has a new shape at every step.
_chosen: Bounded[tuple, tuple[Selection, list[Selection], CacheGeometry | None]] = Bounded(4096)
registry.on_change(_chosen.clear)


def choose(request: Request, cache: CacheGeometry | None = None, step: tuple[bool, tuple] | None = None) -> Selection:
    """Pick the backend for a call, or raise `Unsupported` with every candidate's reason. Called once per step.

    `step` is whether the call is replayed, and `Step.profile`. They replace those fields of the request's usage, and
    are passed apart from it so that a step whose choice is known builds no `Usage`.
    """
    spec, on, device, usage = request
    name = spec.backend or os.environ.get("ATTNHUB_BACKEND")
    key = (spec, device or on, usage, step, name)
    if known := _chosen.get(key):
        chosen, better, judged = known
        if cache == judged:
            return chosen
        if not chosen.refuse_cache(spec, cache) and (not better or all(x.refuse_cache(spec, cache) for x in better)):
            return chosen
    if step:
        cuda_graph, (host_lens, uniform_q, max_q_len, kind, max_seqs) = step
        usage = usage._replace(cuda_graph=cuda_graph, host_lens=host_lens, uniform_q=uniform_q)
        request = request._replace(usage=usage._replace(max_q_len=max_q_len, kind=kind, max_seqs=max_seqs))
    refused, better, settled = [], [], True
    for cls, outcome in _outcomes(request, cache):
        if isinstance(outcome, Support):
            chosen = _selection(cls, outcome)
            unchecked = cls._last_resort and device and hardware.capturing(device)
            if settled and not unchecked:  # Otherwise a first-use check has to wait until the capture is over.
                _chosen.put(key, (chosen, better, cache))
            return chosen
        row = _eligible(cls, request, bool(name))
        if isinstance(row, Support) and _selection(cls, row).refuse_cache(spec, cache):
            better.append(_selection(cls, row))
        settled = settled and outcome is not trust.CAPTURING
        refused.append(Candidate(cls.name, False, *outcome))
    raise refused_by_all("this call", request.hardware, refused)


def refused_by_all(what: str, on: Hardware, refused: list["Candidate"]) -> Unsupported:
    error = Unsupported("\n".join([f"cannot run {what} on {on.arch}:", *map(str, refused)]))
    vars(error)["_refused"] = tuple(refused)
    return error


def preferred(request: Request) -> str | None:
    """The automatic choice by declarations, timings and saved verdicts. Unlike `choose`, it runs no kernel."""
    return next((cls.name for cls in _ranked(request) if isinstance(_eligible(cls, request, False), Support)), None)


def refusals_in(error: Unsupported) -> tuple["Candidate", ...]:
    """Each candidate's reason, if dispatch raised `error`; nothing if a backend did, after it had been chosen."""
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
    """Walks the candidates as `choose` does, first-use checks included, so that it names what a call would get."""
    named, tried, winner = named_backend(request.spec.backend), {}, None
    for cls, outcome in _outcomes(request, None):
        tried[cls] = outcome
        if isinstance(outcome, Support):
            winner = cls
            break
    measured = timings.ranking(request.spec, request.hardware, request.usage) if request.device and not named else ()
    candidates = []
    for cls in sorted(_ranked(request), key=lambda cls: cls is not winner):
        row = tried.get(cls) or _eligible(cls, request, False)
        if isinstance(row, Refusal):
            standing = row
        elif cls is winner:
            notes = [cls.detail(request.spec, request.hardware, row)]
            if named and (failure := _failed(cls, row, request)):
                notes.append(f"it {failure.reason}")
            elif measured[:1] == (cls.name,):
                notes.insert(0, "measured fastest by attnhub tune")
            detail = "; ".join(filter(None, notes))
            standing = Refusal(("named" if named else "chosen") + (f": {detail}" if detail else ""))
        else:
            first = named.name if named else winner.name if winner else "another"
            faster = first in measured and cls.name in measured[measured.index(first) :]
            why = "was named" if named else "measured faster" if faster else "ranks higher"
            standing = Refusal(f"could run this, but {first} {why}", f"pass backend={cls.name!r}")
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
        k_scale=spec.k_scale is not None,
        kind="decode/large" if decode else "prefill/large",
    )


def explain(spec: Spec, device: DeviceLike = None) -> Explanation:
    """Say which backend a `Plan` for `spec` gets on `device`, and why each other one does not. Printable."""
    if not isinstance(spec, Spec):
        raise invalid("spec", type(spec).__name__, "an attnhub.Spec")
    device = hardware.resolve(device)
    on = hardware.detect(device)
    return explain_request(Request(spec, on, device, default_usage(spec, on)))
