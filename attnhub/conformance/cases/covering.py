"""Few combinations that still hold every value, or every pair of values."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Fields = dict[str, Any]


def each(name: str, *values: Any) -> list[Fields]:
    """The factor whose levels set one field."""
    return [{name: value} for value in values]


def cover(factors: Sequence[Sequence[Mapping[str, Any]]], pairwise: bool) -> list[Fields]:
    """Fields that hold each level of each factor once, or each pair of levels. The same on every run."""
    sizes = [len(levels) for levels in factors]
    picks = (
        _pairs(sizes)
        if pairwise
        else [[(n + at // 2) % size for at, size in enumerate(sizes)] for n in range(max(sizes))]
    )
    return [{k: v for levels, at in zip(factors, pick, strict=True) for k, v in levels[at].items()} for pick in picks]


def _pairs(sizes: list[int]) -> list[list[int]]:
    """Greedily: start from a pair that is missing, and give each other factor the level that adds the most."""
    order = sorted(range(len(sizes)), key=lambda at: -sizes[at])
    missing = dict.fromkeys(
        frozenset([(a, i), (b, j)])
        for a, b in itertools.combinations(order, 2)
        for i, j in itertools.product(range(sizes[a]), range(sizes[b]))
    )
    picks: list[list[int]] = []
    while missing:
        pick = dict(next(iter(missing)))
        for at in order:
            if at not in pick:
                levels = [(level + len(picks)) % sizes[at] for level in range(sizes[at])]
                gains = [sum(frozenset([(at, level), other]) in missing for other in pick.items()) for level in levels]
                pick[at] = levels[gains.index(max(gains))]
        for pair in itertools.combinations(pick.items(), 2):
            missing.pop(frozenset(pair), None)
        picks.append([pick[at] for at in range(len(sizes))])
    return picks
