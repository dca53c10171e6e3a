"""Short cuts for a layer that is like an earlier one, since small models wait for the host.

`Band.attend` makes four views to give the tensors attnhub's order of axes. A backend that reads only addresses needs
none of them, so the step's later layers get the first one's launch, with transformers' own tensors. With a dynamic
cache and no padding, the first layer does not plan from scratch either: it resizes the plan of an earlier step.
"""

import math
import os
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

import torch

from attnhub.core import hardware
from attnhub.core.bounded import Bounded
from attnhub.core.spec import MAX_INDEX, MAX_KV_LEN, MAX_TOKENS
from attnhub.core.step import DECODE_QUERIES, LARGE_KEYS, LARGE_TOKENS
from attnhub.core.tensors import NO_EXTRAS, Extras, signature
from attnhub.dispatch import registry, runner
from attnhub.integrations.transformers._band import Band


class _Launch(NamedTuple):
    run: Callable[..., Any]
    out_shape: tuple[int, ...]
    growing: Any  # The plan that later steps resize, if `run` is from one.


_growing: Bounded[tuple | None, Any] = Bounded(32)  # A few kinds of layer, for a few models, streams or batch sizes.
registry.on_change(_growing.clear)


def launch(
    band: Band, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: Any, softcap: Any, sinks: Any
) -> torch.Tensor | None:
    """The layer's output, or None if no earlier layer was like it."""
    if not (band.launches or (band.grows and _growing)):
        return None
    extras, device = NO_EXTRAS if sinks is None else Extras(sinks=sinks), band.device
    try:
        stream = hardware.current_stream(device)
        key = (signature(q, k, v, None, extras), scale, softcap, stream, get_ident())
        known = band.launches.get(key)
    except (AttributeError, TypeError, RuntimeError):  # Bad input, which the long way will name.
        return None
    if stream and hardware.capturing(device):
        return None
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks)):
        return None
    if known is None or (known.growing and known.growing.lengths != (band.queries, band.keys)):
        if (growing := _growing.get(_kind(band, key))) is None:
            return None
        with hardware.on_device(device):
            run = growing.resize(band.queries, band.keys, q.stride(), k.stride(), v.stride())
        shape = (band.size, band.queries, q.shape[1], v.shape[3])
        known = band.launches[key] = _Launch(hardware.pinned_to(device, run), shape, growing)
    out = q.new_empty(known.out_shape)
    known.run(q, k, v, out, extras)
    return out


def _q_is_a_view(band: Band, strides: tuple[int, ...]) -> bool:
    """Whether `Band.attend` can put the queries of all sequences in a row without copying them."""
    return band.queries == 1 or band.size == 1 or strides[0] == band.queries * strides[2]


def _kind(band: Band, key: tuple) -> tuple | None:
    """All that a `Growing` and the choice of its backend depend on. None for a layer that it does not serve."""
    size, queries, keys, tensors = band.size, band.queries, band.keys, key[0]
    if not band.grows or keys > MAX_KV_LEN or size * queries > MAX_TOKENS:
        return None
    kinds = []
    for at, tokens in ((0, queries), (5, keys), (10, keys)):  # Where `signature` has q, k and v.
        shape, strides, dtype, device, misalignment = tensors[at : at + 5]
        if len(shape) != 4 or shape[0] != size or shape[2] != tokens or device != band.device:
            return None
        # Rows must be dense and start on 16-byte boundaries, or other lengths might need another kernel.
        if misalignment or strides[3] != 1 or math.gcd(*strides[:3]) % 8 or 0 in strides or max(strides) > MAX_INDEX:
            return None
        kinds.append((shape[1], shape[3], dtype, device))
    if not _q_is_a_view(band, tensors[1]):
        return None
    # The backend is chosen for each kind of batch, as in `Step.kind`.
    choice = (queries <= DECODE_QUERIES, size * queries >= LARGE_TOKENS, size * keys >= LARGE_KEYS)
    return *kinds, tensors[15:], size, queries == 1, band.window, key[1:], choice, os.environ.get("ATTNHUB_BACKEND")


def attend(band: Band, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """`band.attend`, keeping what `launch` needs if the backend allows that."""
    if band.ragged or torch.compiler.is_compiling():
        return band.attend(q, k, v, options)
    calls = band.batch._calls
    before, out = len(calls), band.attend(q, k, v, options)
    if len(calls) != before + 1 or not _q_is_a_view(band, q.stride()) or q.device != band.device:
        return out
    (*_, stream, thread), call = next(reversed(calls.items()))
    if thread == get_ident() and hasattr(call, "by_address"):
        run, backend = call.by_address
        extras = NO_EXTRAS if options["sinks"] is None else Extras(sinks=options["sinks"])
        key = (signature(q, k, v, None, extras), options["scale"], options["softcap"], stream, thread)
        band.launches[key] = _Launch(run, out.shape, None)
        if (kind := _kind(band, key)) is not None and kind not in _growing:
            views = (q.transpose(1, 2).flatten(0, 1), k.transpose(1, 2), v.transpose(1, 2), out.flatten(0, 1))
            with hardware.on_device(q.device), runner.lasting():
                _growing.put(kind, backend._growing(*views, extras))
    return out
