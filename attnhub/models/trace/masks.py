"""Finds which of attnhub's masks a transformers mask function is, by asking it about far positions."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attnhub.core.mask import NO_BOUND, Mask

MaskFunction = Callable[..., torch.Tensor]

_FAR = 100_000_007  # Beyond any context, and prime, so that it is at the start of no chunk.


class _PlainTextBeyond(TorchFunctionMode):
    """Mask functions look up each token's span in a table as long as the prompt. Later tokens are in none: -1."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except IndexError:
            return torch.tensor(-1)


def seen(mask: Mask, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Which of these keys each of these queries sees, `[queries, keys]`."""
    return (mask.first_key(queries)[:, None] <= keys) & (keys < mask.end_key(queries)[:, None])


def identify(function: MaskFunction) -> Mask | None:
    """The mask that `function` gives to plain text, or None if attnhub has no such mask."""
    zero = torch.tensor(0)

    def sees(query: int, key: int) -> bool:
        return bool(function(zero, zero, torch.tensor(query), torch.tensor(key)))

    def first_key(query: int) -> int:
        return bisect_left(range(query), True, key=lambda key: sees(query, key))

    with _PlainTextBeyond():
        first = first_key(_FAR)
        right = bisect_left(range(1, _FAR), True, key=lambda ahead: not sees(_FAR, _FAR + ahead))
        mask = Mask(right=NO_BOUND if right == _FAR - 1 else right)
        if first:
            before = first_key(first - 1)
            slides = first - 1 - before == _FAR - first
            mask = mask._replace(left=_FAR - first) if slides else mask._replace(chunk=first - before)
        edges = [at + step for at in (3, _FAR // 2, first or _FAR // 3, _FAR, _FAR + right) for step in range(-3, 4)]
        places = torch.tensor(edges)
        theirs = function(zero, zero, places[:, None], places[None, :])
    return mask if bool((theirs == seen(mask, places, places)).all()) else None


def as_options(mask: Mask) -> dict[str, Any]:
    """A mask as `Spec`'s options."""
    left, right = (-1 if side == NO_BOUND else side for side in (mask.left, mask.right))
    options: dict[str, Any] = {"causal": right == 0, "attention_chunk": mask.chunk or None}
    if right == 0:
        return options | {"sliding_window": left + 1 or None}
    return options | {"window_size": None if left == right == -1 else (left, right)}
