"""The part that the operators behind `Plan.run`, `prefill` and `decode` have in common."""

from collections.abc import Callable
from typing import Any

import torch

from attnhub import tensors, tracing
from attnhub.planner import Output

# A plan allocates buffers that outlive the call, which the graphs of `mode="reduce-overhead"` do not allow.
PLANNED = (torch.Tag.cudagraph_unsafe,)
_TENSORS = (
    "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor(b!)? lse, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? k_scale, float? k_float, Tensor? v_scale, float? v_float"
)


def define(name: str, rest: str, attend: Callable[..., Any]) -> None:
    """Register an operator that runs `attend(q, k, v, out, extras, *rest)`."""

    def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, lse: Any, *args: Any) -> None:
        slopes, sinks, k_scale, k_float, v_scale, v_float = args[:6]
        scales = (k_float if k_scale is None else k_scale, v_float if v_scale is None else v_scale)
        result = attend(q, k, v, out, tensors.extras(slopes, sinks, *scales), *args[6:])
        if lse is not None:
            lse.copy_(result[1])

    tracing.define(f"{name}({_TENSORS}, {rest}) -> ()", kernel, tags=PLANNED)


def trace(
    op: Callable[..., None],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    extras: tuple,
    return_lse: bool,
    *rest: Any,
) -> Output:
    """Record one call of such an operator. `extras` is in the order of `Extras`."""
    slopes, sinks, k_scale, v_scale = extras
    target = q.new_empty(tensors.out_shape(q, k, v)) if out is None else tracing.detach(out)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
    scales = (*tracing.split_scale(k_scale), *tracing.split_scale(v_scale))
    op(*map(tracing.detach, (q, k, v, target, lse, slopes, sinks)), *scales, *rest)
    result = tracing.guarded(target, (q, k, v, *extras))
    if out is not None:
        result = out if result is target else out.copy_(result)
    return result if lse is None else (result, tracing.guarded(lse, (q, k, v, *extras)))
