"""Inference only: inputs that require grad work, and `backward()` says why it cannot."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch

from attnhub.core.errors import Unsupported

T = TypeVar("T")


def refuse() -> NoReturn:
    raise Unsupported("attnhub is for inference only and has no backward pass. Train with torch's own attention")


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> None:
        refuse()


def needs_guard(inputs: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def guarded(compute: Callable[[], T], inputs: Iterable[object]) -> T:
    """Compute a tensor, or a tuple of them, with no graph; then tie it to `inputs` by a node whose backward raises."""
    with torch.no_grad():
        result = compute()
    sources = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]

    def tie(x: torch.Tensor | None) -> torch.Tensor | None:
        if x is None or type(x.grad_fn).__name__ == "_NoBackwardBackward":  # A reused `out` must not grow a chain.
            return x
        if x.requires_grad and x.is_leaf:  # It cannot take a history in place.
            return _NoBackward.apply(x.detach(), x, *sources)
        try:
            return _NoBackward.apply(x, *sources)
        except RuntimeError:  # A view made under no_grad cannot take a history in place.
            return _NoBackward.apply(x.detach(), *sources)

    return tuple(map(tie, result)) if isinstance(result, tuple) else tie(result)  # type: ignore[return-value,arg-type]
