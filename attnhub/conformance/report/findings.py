"""A run of `verify` as plain data: what `--json` prints, and what the tables and the page are drawn from."""

import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from attnhub.conformance import criterion
from attnhub.conformance.cases.case import KINDS
from attnhub.conformance.run.outcome import Outcome
from attnhub.conformance.run.verify import Comparison, Standing, Verifier
from attnhub.core import hardware
from attnhub.core.support import Refusal
from attnhub.dispatch import registry, verdicts

Data = dict[str, Any]


def _tally(outcomes: Iterable[Outcome]) -> Data:
    """`score` is the worst that is a number; a failure by NaN, an exception or a crash has none."""
    outcomes = list(outcomes)
    counts = Counter(outcome.status for outcome in outcomes)
    scores = [outcome.score for outcome in outcomes if outcome.score is not None and outcome.score < torch.inf]
    passed, failed = counts["passed"], counts["failed"]
    return {
        "passed": passed,
        "failed": failed,
        "skipped": len(outcomes) - passed - failed,
        "score": max(scores, default=None),
    }


def _backend(standing: Standing, device: torch.device) -> Data:
    name, outcomes = standing.name, standing.outcomes
    failures = [
        {"kind": case.kind, "case": str(case), "score": outcome.score, "detail": outcome.detail}
        for case, outcome in standing.with_status("failed")
    ]
    if standing.lost:
        failures.append({"kind": None, "case": "", "score": None, "detail": standing.lost})
    unrun = (pair for status in ("refused", "skipped", "not run") for pair in standing.with_status(status))
    kinds = {kind: [outcome for case, outcome in outcomes.items() if case.kind == kind] for kind in KINDS}
    reason, remedy = standing.unavailable or (None, None)
    return {
        "name": name,
        "available": reason is None,
        "reason": reason,
        "remedy": remedy,
        "versions": standing.versions,
        "ok": not failures,
        **_tally(outcomes.values()),
        "kinds": {kind: _tally(found) for kind, found in kinds.items() if found},
        "failures": [each | {"replay": verdicts.replay_command(name, device, str(each["case"]))} for each in failures],
        "skips": [{"kind": case.kind, "case": str(case), "detail": outcome.detail} for case, outcome in unrun],
    }


def _pair(pair: Comparison, device: torch.device) -> Data:
    one, other = pair.backends
    replay = f"{verdicts.replay_command(one, device, str(pair.case))} --backend {shlex.quote(other)}"
    return {"backends": [one, other], "ok": pair.agrees, "cases": pair.shared, "score": pair.score, "replay": replay}


def findings(verifier: Verifier, device: torch.device, with_broken_plugins: bool) -> Data:
    standings = list(verifier.standings.values())
    for name, why in registry.broken_plugins().items() if with_broken_plugins else ():
        standings.append(Standing(name, unavailable=Refusal(why, "reinstall or remove its package")))
    backends = [_backend(standing, device) for standing in standings]
    pairs = [_pair(pair, device) for pair in verifier.pairs()]
    on = hardware.detect(device)
    return {
        "ok": all(each["ok"] for each in (*backends, *pairs)),
        "device": str(device),
        "hardware": on.name,
        "arch": on.arch,
        "torch": str(torch.__version__),
        "limit": criterion.LIMIT,
        "pair_limit": criterion.PAIR_LIMIT,
        "backends": backends,
        "pairs": pairs,
        "verdicts": str(verdicts.path()) if verifier.saved else None,
    }


def ran(data: Data) -> list[Data]:
    """The backends that had cases."""
    return [backend for backend in data["backends"] if backend["kinds"]]


def kinds_run(data: Data) -> dict[str, str]:
    return {kind: title for kind, title in KINDS.items() if any(kind in each["kinds"] for each in data["backends"])}


def cell(tally: Data | None) -> str:
    """A kind's result in a few characters."""
    if tally is None:
        return "-"
    if tally["failed"]:
        return f"FAIL {tally['failed']}/{tally['failed'] + tally['passed']}"
    return "skip" if not tally["passed"] else "ok" if tally["score"] is None else f"{tally['score']:.1f}"


def pair_cell(pair: Data | None) -> str:
    return "-" if pair is None else f"{pair['score']:.1f}" if pair["ok"] else "FAIL"


def pair_of(data: Data, one: Data, other: Data) -> Data | None:
    return next((pair for pair in data["pairs"] if set(pair["backends"]) == {one["name"], other["name"]}), None)


def unexplained(data: Data) -> list[Data]:
    """The pairs that disagree though neither backend failed."""
    wrong = {backend["name"] for backend in data["backends"] if not backend["ok"]}
    return [pair for pair in data["pairs"] if not pair["ok"] and not wrong & set(pair["backends"])]


def headline(data: Data) -> str:
    passed = sum(backend["passed"] for backend in data["backends"])
    wrong = [backend["name"] for backend in data["backends"] if not backend["ok"]]
    if wrong:
        count = sum(len(backend["failures"]) for backend in data["backends"])
        return f"Failed: {', '.join(wrong)}. {count:,} of {count + passed:,} checks went wrong."
    if not data["ok"]:
        return "Failed: two backends disagree."
    return f"Passed: {passed:,} of {passed:,} checks, on {', '.join(backend['name'] for backend in ran(data))}."
