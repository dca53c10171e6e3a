"""The part that the operators behind `Plan.run`, `prefill` and `decode` have in common."""

import math
from collections.abc import Callable
from typing import Any

import torch

from attnhub.api.planner import Output
from attnhub.core import tensors, torch_ops

# A plan allocates buffers that outlive the call, which the graphs of `mode="reduce-overhead"` do not allow.
PLANNED = (torch.Tag.cudagraph_unsafe,)
_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor(b!)? lse, Tensor? alibi_slopes, Tensor? sinks"


def define(name: str, rest: str, attend: Callable[..., Any]) -> None:
    """Register an operator that runs `attend(q, k, v, out, extras, *rest)`."""

    def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, lse: Any, *args: Any) -> None:
        extras = tensors.extras(args[0], args[1], *torch_ops.join_scales(*args[2:6]))
        result = attend(q, k, v, out, extras, *args[6:])
        if lse is not None:
            lse.copy_(result[1])

    torch_ops.define(f"{name}({_TENSORS}, {torch_ops.SCALES}, {rest}) -> ()", kernel, tags=PLANNED)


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
    torch_ops.expect(torch_ops.TENSOR, q=q, k=k, v=v)
    torch_ops.expect(torch_ops.TENSOR, optional=True, out=out, alibi_slopes=slopes, sinks=sinks)
    tokens = math.prod(q.shape[:-2])
    if out is None:
        target, result = torch_ops.new_output(q, tensors.out_shape(q, k, v), tokens)
    else:
        target = result = torch_ops.detach(out)
    lse_target, lse = torch_ops.new_output(q, q.shape[:-1], tokens, torch.float32) if return_lse else (None, None)
    given = map(torch_ops.detach, (q, k, v, target, lse_target, slopes, sinks))
    op(*given, *torch_ops.split_scales(k_scale, v_scale), *rest)
    result = torch_ops.guarded(result, (q, k, v, *extras), out)
    return result if lse is None else (result, torch_ops.guarded(lse, (q, k, v, *extras)))
