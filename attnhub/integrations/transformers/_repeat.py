"""A short cut for a layer that is just like an earlier one of its step, since small models wait for the host.

`Band.attend` makes four views to give attnhub's tensors their axes in its order. A backend that reads only addresses
needs none of them, so its launch is kept and is given transformers' own tensors.
"""

from threading import get_ident
from typing import Any

import torch

from attnhub.core import hardware
from attnhub.core.tensors import NO_EXTRAS, Extras, signature
from attnhub.integrations.transformers._band import Band


def launch(
    band: Band, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: Any, softcap: Any, sinks: Any
) -> torch.Tensor | None:
    """The layer's output, or None if no earlier layer had these shapes, strides and options."""
    extras = NO_EXTRAS if sinks is None else Extras(sinks=sinks)
    try:
        stream = hardware.current_stream(band.device)
        known = band.launches.get((signature(q, k, v, None, extras), scale, softcap, stream, get_ident()))
    except (AttributeError, TypeError, RuntimeError):  # Bad input, which the long way will name.
        return None
    if known is None or (stream and hardware.capturing(band.device)):
        return None
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks)):
        return None
    run, shape = known
    out = q.new_empty(shape)
    run(q, k, v, out, extras)
    return out


def attend(band: Band, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """`band.attend`, keeping its launch if the backend allows that."""
    if band.ragged or torch.compiler.is_compiling():
        return band.attend(q, k, v, options)
    calls = band.batch._calls
    before, out = len(calls), band.attend(q, k, v, options)
    q_was_viewed = band.queries == 1 or band.size == 1 or q.stride(0) == band.queries * q.stride(2)
    if len(calls) == before + 1 and q_was_viewed and q.device == band.device:
        (*_, stream, thread), call = next(reversed(calls.items()))
        if thread == get_ident() and (run := getattr(call, "by_address", None)) is not None:
            extras = NO_EXTRAS if options["sinks"] is None else Extras(sinks=options["sinks"])
            key = (signature(q, k, v, None, extras), options["scale"], options["softcap"], stream, thread)
            band.launches[key] = run, out.shape
    return out
