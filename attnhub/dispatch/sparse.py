"""Picks the backend for `sparse`."""

from dataclasses import replace
from typing import Any

from attnhub.backends.base import Backend
from attnhub.core import hardware
from attnhub.core.chosen import Chosen
from attnhub.core.hardware import Hardware
from attnhub.core.spec import Spec
from attnhub.core.support import Refusal, Support, Usage, match
from attnhub.dispatch import registry, select, trust

_LARGEST_CHECKED = 1024  # The first-use check cuts larger pages and blocks to this, to stay small.


def _ranked() -> list[type[Backend]]:
    return sorted(registry.backends().values(), key=lambda cls: -cls.rank)


def fit(cls: type[Backend], spec: Spec, on: Hardware, usage: Usage) -> Support | Refusal:
    """The row with which a backend would run the call if named."""
    if not cls._sparse_rows:
        names = ", ".join(each.name for each in _ranked() if each._sparse_rows)
        return Refusal("has no sparse attention", f"use one of {names}")
    return registry.unavailable(cls, on) or match(cls._sparse_rows, spec, on, usage)


def _objection(cls: type[Backend], row: Support, request: select.Request) -> Refusal | None:
    """Why a backend that takes the call is not picked unless named, going by its row and by saved verdicts."""
    _, on, device, _ = request
    if refusal := select.not_automatic(cls, row, request):
        return refusal
    return None if device is None else trust.objection(cls, on, device, {"sparse"})


def candidates(request: select.Request) -> list[select.Candidate]:
    """Each backend's standing, from declarations and saved verdicts. The chosen one is first."""
    spec, on, _, usage = request
    spec = replace(spec, max_q_len=None)  # It is one call for prefill and decode.
    named, winner = select.named_backend(spec.backend), None
    outcomes: dict[str, Support | Refusal] = {}
    for cls in _ranked():
        outcome = fit(cls, spec, on, usage)
        if isinstance(outcome, Support) and cls is not named:
            outcome = _objection(cls, outcome, request) or outcome
        if isinstance(outcome, Support) and winner is None and named in (None, cls):
            winner = cls.name
        outcomes[cls.name] = outcome
    candidates = [select.Candidate(winner, True, "named" if named else "chosen")] if winner else []
    why = f"could run this, but {f'{named.name} was named' if named else f'{winner} ranks higher'}"
    for name, outcome in outcomes.items():
        if name != winner:
            refusal = outcome if isinstance(outcome, Refusal) else Refusal(why, f"pass backend={name!r}")
            candidates.append(select.Candidate(name, False, *refusal))
    return candidates


def _describe(spec: Spec, usage: Usage, lists: Chosen, slots: bool) -> dict[str, Any]:
    """What a kernel for the call may be specialised on, as the fields of a conformance case."""
    names = ("dtype", "kv_dtype", "q_heads", "kv_heads", "head_dim", "value_dim", "kv", "layout")
    fields = {name: getattr(spec, name) for name in (*names, "scale", "softcap", "sinks", "return_lse")}
    latent = usage.value_in_key and spec.layout != "blocked"
    scales = "float" if usage.float_scales else "tensor" if usage.tensor_scales else "none"
    if usage.head_scales:
        scales = "k_heads" if usage.float_scales else "heads"
    return fields | {
        "page_size": min(spec.page_size or 1, _LARGEST_CHECKED),
        "storage": "latent" if latent else "plain" if usage.aligned and usage.aligned_q else "stepped",
        "scales": scales,
        "scaled_k": usage.k_scale or scales == "none",
        "slots": slots,
        "head_lists": lists.indices.shape[1:-1].numel() > 1,
        "block_size": min(lists.block_size, _LARGEST_CHECKED),
        "counts": lists.counts is not None,
        "index_dtype": lists.indices.dtype,
    }


def choose(spec: Spec, usage: Usage, lists: Chosen, slots: bool) -> tuple[select.Selection, bool]:
    """The backend and its row, and whether that choice may be kept. Or raise `Unsupported` with every reason.

    `slots` is whether the call has no batch. `lists` needs no step.
    """
    device = lists.indices.device
    on, named = hardware.detect(device), select.named_backend(spec.backend)
    refused, settled = [], True
    for cls in (named,) if named else _ranked():
        outcome = fit(cls, spec, on, usage)
        if isinstance(outcome, Support) and not named:
            outcome = (
                _objection(cls, outcome, select.Request(spec, on, device, usage))
                or trust.check_sparse(cls, device, _describe(spec, usage, lists, slots))
                or outcome
            )
        if isinstance(outcome, Support):
            return select.Selection(cls, outcome), settled
        settled = settled and outcome is not trust.CAPTURING
        refused.append(select.Candidate(cls.name, False, *outcome))
    raise select.refused_by_all("sparse", on, refused)
