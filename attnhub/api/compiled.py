"""The part that the operators behind `Plan.run`, `prefill` and `decode` have in common."""

import math
from collections.abc import Callable
from typing import Any

import torch

from attnhub.api.calls import Output
from attnhub.core import tensors, torch_ops

# A plan allocates buffers that outlive the call, which the graphs of `mode="reduce-overhead"` do not allow.
PLANNED = (torch.Tag.cudagraph_unsafe,)
_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor(b!)? lse, Tensor? alibi_slopes, Tensor? sinks"


def define(name: str, rest: str, attend: Callable[..., Any]) -> None:
    """Register an operator that runs `attend(q, k, v, out, extras, *rest)`."""

    def kernel(*args: Any) -> None:
        q, k, v, out, lse, alibi_slopes, sinks, k_scale, k_float, v_scale, v_float, *others = args
        extras = tensors.extras(alibi_slopes, sinks, *torch_ops.join_scales(k_scale, k_float, v_scale, v_float))
        result = attend(q, k, v, out, extras, *others)
        if lse is not None:
            lse.copy_(result[1])

    torch_ops.define(f"{name}({_TENSORS}, {torch_ops.SCALES}, {rest}) -> ()", kernel, tags=PLANNED)


_KINDS = {
    "bool": torch_ops.INTEGER,
    "int": torch_ops.INTEGER,
    "int[]": (tuple, list),
    "float": torch_ops.NUMBER,
    "str": torch_ops.TEXT,
}


def expect_schema(name: str, schema: str, value: Any) -> None:
    """Refuse, as `InvalidInput`, a value whose type the operator's schema would refuse."""
    torch_ops.expect(_KINDS[schema.removesuffix("?")], optional=schema.endswith("?"), **{name: value})
    for item in value if isinstance(value, (tuple, list)) else ():
        torch_ops.expect(torch_ops.INTEGER, **{name: item})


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
