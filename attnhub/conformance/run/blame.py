"""Turns a backend's failed cases into the kinds of call that it is kept from."""

from collections.abc import Mapping

from attnhub.conformance.cases.suite import AnyCase
from attnhub.conformance.run.outcome import Outcome
from attnhub.dispatch.verdicts import Failure


def failures(outcomes: Mapping[AnyCase, Outcome], whole_suite: bool) -> list[Failure]:
    """A failure counts against the calls that share its path and options, at any size.

    After the whole suite there is more to go on. If a failed case has traits that no passed case has, such as a
    softcap or one head size, those take the blame instead, on every path. Cases with the fewest such traits are
    looked at first, and a case that their rules cover adds none.
    """
    # A huge softcap changes nothing, so passing such a case does not show that the option works.
    passed = [case for case, outcome in outcomes.items() if outcome.status == "passed" and case.kind != "huge"]
    cleared = set().union(*(traits for case in passed for traits in case.traits))
    given_up = any(outcome.status == "not run" for outcome in outcomes.values())

    def order(case: AnyCase) -> tuple[int, int]:
        return len(set.union(*case.traits) - cleared), len(case.traits[0])

    found: dict[AnyCase, Failure] = {}
    made: list[list[str]] = []
    for case in sorted((case for case, outcome in outcomes.items() if outcome.status == "failed"), key=order):
        call, sizes = case.traits
        if not outcomes[case].lse_only:
            call -= {"lse"}
        suspects = (call | sizes) - cleared if whole_suite else set()
        if given_up:
            rules = [[case.tag]]
        elif case.kind == "refusal":  # It took a call that it does not declare, so just such calls are suspect.
            rules = [sorted(call | sizes)]
        elif covering := [rule for rule in made if set(rule) <= call | sizes]:
            rules = covering[:1]
        elif case.tag in suspects:
            rules = [[case.tag]]
        else:
            rules = [[case.tag, trait] for trait in sorted(suspects)] or [sorted(call)]
        made += [rule for rule in rules if rule not in made]
        found.setdefault(case.but(seed=0), Failure(str(case), outcomes[case].detail, "attnhub verify", rules))
    return list(found.values())
