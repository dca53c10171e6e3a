"""Checks backends against the oracle and each other, each in processes of its own, and saves the verdicts.

This process loads no vendor library, so two that cannot share a process are still compared.
"""

import contextlib
import itertools
import pickle
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from attnhub.backends.base import Backend
from attnhub.conformance import criterion
from attnhub.conformance.cases import rows, suite
from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.suite import AnyCase, Layer
from attnhub.conformance.run import blame, execute
from attnhub.conformance.run.isolation import Last, Lost, isolated
from attnhub.conformance.run.outcome import Outcome
from attnhub.core import hardware
from attnhub.core.errors import InvalidInput
from attnhub.core.support import Refusal, Support, runs_on
from attnhub.dispatch import registry, trust, verdicts

_IN_COMMON = 8  # The fewest cases that two backends should both run, if their rows overlap.


class Order(NamedTuple):
    """What to run: one `case`, or the cases of a model's `layers`, or else the suite."""

    full: bool = False
    seed: int = 0
    layers: Sequence[Layer] = ()
    case: AnyCase | None = None


class _Target(NamedTuple):
    name: str
    pickled: bytes  # The class, for a backend that only this process has registered.
    device: torch.device


@dataclass
class Standing:
    """One backend's part in a run. `unavailable` says why it has no cases, and `lost` that loading it went wrong."""

    name: str
    versions: dict[str, str] = field(default_factory=dict)
    unavailable: Refusal | None = None
    lost: str = ""
    rows: list[Support] = field(default_factory=list)
    cases: list[AnyCase] = field(default_factory=list)
    outcomes: dict[AnyCase, Outcome] = field(default_factory=dict)

    def with_status(self, status: str) -> list[tuple[AnyCase, Outcome]]:
        return [(case, self.outcomes[case]) for case in self.cases if self.outcomes[case].status == status]


class Comparison(NamedTuple):
    """How far two backends differ on the cases that both ran. `case` is where they differ most."""

    backends: tuple[str, str]
    shared: int
    score: float
    case: AnyCase

    @property
    def agrees(self) -> bool:
        return self.score <= criterion.PAIR_LIMIT


def _load(target: _Target) -> type[Backend]:
    return registry.backends().get(target.name) or registry.register_backend(pickle.loads(target.pickled))


def _survey_one(target: _Target, order: Order) -> Standing:
    cls, on = _load(target), hardware.detect(target.device)
    if refusal := registry.unavailable(cls, on):
        return Standing(cls.name, unavailable=refusal)
    if order.case:
        return Standing(cls.name, registry.versions(cls), cases=[order.case])
    cases = suite.cases(cls, target.device, full=order.full, seed=order.seed, layers=order.layers)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About a damaged file, the parent warns.
        earlier = [] if order.layers else trust.record(cls, on).failures
    for failure in earlier:  # So that a repair lifts the verdict.
        with contextlib.suppress(InvalidInput):
            cases.append(suite.parse(failure.case))
    here = [row for row in cls.rows_here() if runs_on(row, on)]
    return Standing(cls.name, registry.versions(cls), rows=here, cases=list(dict.fromkeys(cases)))


def _lend(lender: Standing, borrower: Standing) -> None:
    """Give `borrower` a few of the other's cases, if the two have too few in common to be compared."""
    own = set(borrower.cases)
    plain = [case for case in lender.cases if isinstance(case, Case) and case.check == "once"]
    if sum(case in own for case in plain) < _IN_COMMON:
        fit = [case for case in plain if case not in own and rows.takes(borrower.rows, case)]
        borrower.cases += fit[:: len(fit) // _IN_COMMON or 1][:_IN_COMMON]


def _run_one(target: _Target, case: AnyCase) -> Outcome | Last:
    outcome, _ = execute.run(_load(target).name, case, target.device)
    if outcome.status == "failed" and target.device.type != "cpu":
        try:
            torch.accelerator.synchronize(target.device)
        except RuntimeError:  # A fault such as a stray address spoils the device for this process.
            return Last(Lost("crashed", outcome.detail))
    return outcome


class Verifier:
    """`survey` finds each backend's cases, and then `run` runs them."""

    def __init__(self, device: torch.device, order: Order, jobs: int, seconds: float) -> None:
        self._device, self._order, self._jobs, self._seconds = device, order, jobs, seconds
        self._targets: dict[str, _Target] = {}
        self.standings: dict[str, Standing] = {}
        self.saved = True

    def survey(self, backends: Sequence[type[Backend]]) -> None:
        on = hardware.detect(self._device)
        for cls in backends:
            standing = self.standings[cls.name] = Standing(cls.name)
            if not any(runs_on(row, on) for row in cls.rows):
                standing.unavailable = registry.unavailable(cls, on)
                continue
            try:
                pickled = b"" if registry.is_installed(cls) else pickle.dumps(cls)
                self._targets[cls.name] = _Target(cls.name, pickled, self._device)
            except (pickle.PicklingError, AttributeError):
                standing.unavailable = Refusal("another process cannot import its class", "define it in a module")
        orders = {target: [self._order] for target in self._targets.values()}
        for target, _, found in isolated(_survey_one, orders, jobs=self._jobs, seconds=self._seconds):
            lost = isinstance(found, Lost) and f"{found.how} while loading: {found.detail}"
            self.standings[target.name] = Standing(target.name, lost=lost) if lost else found
        for lender, borrower in itertools.permutations(self.standings.values(), 2):
            if not self._order.layers:
                _lend(lender, borrower)

    def run(self, done: Callable[[str], None]) -> None:
        """Call `done` with the backend's name after each case."""
        work = {target: self.standings[name].cases for name, target in self._targets.items()}
        for target, case, outcome in isolated(_run_one, work, jobs=self._jobs, seconds=self._seconds):
            if isinstance(outcome, Lost):
                status = "not run" if outcome.how == "not run" else "failed"
                outcome = Outcome(status, detail=f"{outcome.how}: {outcome.detail}")
            self.standings[target.name].outcomes[case] = outcome
            done(target.name)
        verdicts.reload()
        for standing in self.standings.values():
            self._save(standing)

    def _save(self, standing: Standing) -> None:
        on = hardware.detect(self._device)
        loading = verdicts.Record(standing.name, on, {})
        if standing.lost:
            self.saved &= loading.save([verdicts.Failure("", standing.lost, "attnhub verify", [[]])])
        elif loading.objection((), None):
            self.saved &= loading.save(cleared=[""])
        if standing.cases:
            record = verdicts.Record(standing.name, on, standing.versions)
            outcomes = {case: standing.outcomes[case] for case in standing.cases}
            if self._order.case:  # A case typed by hand may itself be at fault, so a replay only lifts a verdict.
                outcomes = {case: outcome for case, outcome in outcomes.items() if outcome.status == "passed"}
            failures = blame.failures(outcomes, whole_suite=not self._order.layers)
            judged = {str(case) for case, outcome in outcomes.items() if outcome.status not in ("skipped", "not run")}
            self.saved &= record.save(failures, cleared=judged)

    def pairs(self) -> list[Comparison]:
        found = []
        for one, other in itertools.combinations(self.standings.values(), 2):
            scores = {}
            for case in one.cases:
                first, second = one.outcomes[case], other.outcomes.get(case, Outcome("not run"))
                ours, theirs = first.sample, second.sample
                if ours and theirs and first.level == second.level and ours.rows.shape == theirs.rows.shape:
                    scores[case] = float(criterion.scores(*map(torch.from_numpy, (theirs.rows, *ours))).max())
            if scores:
                worst = max(scores, key=scores.__getitem__)
                found.append(Comparison((one.name, other.name), len(scores), scores[worst], worst))
        return found
