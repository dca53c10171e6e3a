"""What checks have found on this machine, and which calls each failure keeps a backend from.

A call is described by its traits, such as "paged", "decode" and "softcap_tanh". A failure has rules, each a set of
traits, and counts against every call that has all the traits of one rule. An entry of `verdicts.json` is one
backend's on one device with one set of library versions: `{"failures": [...], "passed": [...]}`. A pass names
the calls that were checked, the kernels that ran them, and a digest of their source.
"""

import dataclasses
import hashlib
import shlex
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attnhub.core.hardware import Hardware
from attnhub.core.spec import SHAPES, Spec
from attnhub.core.support import Refusal, Support, Usage, call_features, describe
from attnhub.dispatch import store

_PASSED = 2000  # Passes kept per entry, the newest.
_FORMAT_1_FIELDS = {
    *SHAPES,
    *("causal", "scale", "sliding_window", "window_size", "softcap", "softcap_fn", "alibi", "sinks"),
    *("num_splits", "batch_invariant", "finite_cache", "return_lse"),
}


class Failure(NamedTuple):
    """`case` replays it, and is empty if the backend did not even load. `found_by` names the check."""

    case: str
    detail: str
    found_by: str
    rules: list[list[str]]


def _valid(entry: Any) -> bool:
    failures = [Failure(**each) for each in entry["failures"]]
    lists = [entry["passed"], *(rule for failure in failures for rule in failure.rules)]
    words = [*(word for failure in failures for word in failure[:3]), *(word for each in lists for word in each)]
    return all(type(each) is list for each in lists) and all(type(word) is str for word in words)


_store = store.Store("verdicts", _valid)
reload = _store.reload


def path() -> Path:
    return _store.path


def call_traits(spec: Spec, usage: Usage) -> set[str]:
    """The path that an attention call takes, and its options."""
    found = {"attention", spec.kv, (usage.kind or "prefill").partition("/")[0].replace("mixed", "prefill")}
    found |= set(call_features(spec, usage)) - {"causal"}
    return found if spec.kv_dtype == spec.dtype else found | {"fp8"}


def size_traits(spec: Spec) -> set[str]:
    """Its dtypes and sizes."""
    found = {describe([spec.dtype]), describe([spec.kv_dtype]), f"head size {spec.head_dim}/{spec.value_dim}"}
    pages = {f"layout {spec.layout}", f"page size {spec.page_size}"} if spec.kv == "paged" else set()
    return found | pages | {f"group {spec.group}"}


def identity(spec: Spec, usage: Usage, row: Support) -> str:
    """A trait that only calls with this very spec, run by this row, have."""
    values = {each.name: getattr(spec, each.name) for each in dataclasses.fields(spec)}
    # Options that came after format 1 count only when set, so that saved failures still match their calls.
    fields = {name: value for name, value in values.items() if name in _FORMAT_1_FIELDS or value}
    for name in ("backend", "k_scale", "v_scale"):
        fields.pop(name, None)
    return identity_of((fields, sorted(call_traits(spec, usage) - {"cuda_graph"}), row.label, row.kv, row.needs))


def identity_of(description: object) -> str:
    return "spec " + hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def replay_command(backend: str, device: torch.device | None, case: str = "") -> str:
    where = [] if device is None else ["--device", str(device)]
    return shlex.join(["attnhub", "verify", "--backend", backend, *where, *(["--case", case] if case else [])])


class Record:
    """One backend's verdicts on one kind of device, with these versions of its libraries."""

    def __init__(self, backend: str, on: Hardware, versions: Mapping[str, str]) -> None:
        self._backend, self._key = backend, f"{backend} | {store.key(on, versions)}"

    def _entry(self) -> dict[str, list]:
        return _store.get(self._key) or {"failures": [], "passed": []}

    @property
    def failures(self) -> list[Failure]:
        return [Failure(**each) for each in self._entry()["failures"]]

    def has_passed(self, check: str) -> bool:
        return check in self._entry()["passed"]

    def objection(self, traits: Collection[str], device: torch.device | None) -> Refusal | None:
        """Why the backend is not picked for a call with these traits, if it has failed on one like it."""
        for failure in self.failures:
            for rule in failure.rules:
                if set(rule) <= set(traits):
                    scope = ", ".join("this spec" if word.startswith("spec ") else word for word in rule) or "all calls"
                    command = replay_command(self._backend, device, failure.case)
                    reason = f"failed {failure.found_by} here ({scope}): {failure.detail}"
                    return Refusal(reason, f"upgrade or repair it; to check it again, run {command}")
        return None

    def save(
        self, failures: Iterable[Failure] = (), *, cleared: Collection[str] = (), passed: str = "", notify: bool = True
    ) -> bool:
        """Add `failures`, drop those whose case is among `cleared`, and note a check that passed."""
        new = {failure.case: failure._asdict() for failure in failures}

        def change(old: dict[str, list] | None) -> dict[str, list]:
            old = old or {"failures": [], "passed": []}
            kept = [each for each in old["failures"] if each["case"] not in new and each["case"] not in cleared]
            passes = list(dict.fromkeys([*old["passed"], *filter(None, [passed])]))
            return {"failures": [*kept, *new.values()], "passed": passes[-_PASSED:]}

        return _store.update(self._key, change, notify=notify)
