"""Rotates a call's queries and new keys, and appends the keys and values to the cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attnhub.api.cache import binding, checks, ops
from attnhub.core import overlap
from attnhub.core.bounded import Bounded
from attnhub.core.cache_calls import RopeWrite, WriteKv
from attnhub.dispatch import cache_ops, registry
from attnhub.integrations.flash_attn._arguments import Inputs, Sizes

Append = Callable[[Inputs, torch.Tensor | None], None]


class Places(NamedTuple):
    """int64, with an entry for each new key, and in the last for each query."""

    slots: torch.Tensor
    positions: torch.Tensor
    q_positions: torch.Tensor


def is_fused(x: Inputs, sizes: Sizes) -> bool:
    """Whether one cache operation does it all: if there is a rotation, the queries are at the new keys' positions."""
    return x.rotary_cos is None or (sizes.new == sizes.queries and sizes.query_step == 1)


def append(x: Inputs, sizes: Sizes, interleaved: bool, places: Places, rotated: torch.Tensor | None) -> None:
    """`rotated`, which is contiguous, gets the queries if the call has rotary tables."""
    k, v = x.new_k.flatten(0, 1), x.new_v.flatten(0, 1)
    if rotated is None:
        ops.write_kv(k, v, x.k, x.v, places.slots)
        return
    q, rest = x.q.flatten(0, 1), (x.rotary_cos, x.rotary_sin, interleaved, "NHD", None, None, None)
    rotated = rotated.view(q.shape)
    if not is_fused(x, sizes):  # The queries go first, beside keys that are written nowhere.
        unwritten = (each.new_empty(each.shape[1:]).expand(len(q), -1, -1) for each in (k, v))
        nowhere = places.slots.new_full((len(q),), -1)
        ops._rope_write(rotated, q, next(unwritten), next(unwritten), x.k, x.v, places.q_positions, nowhere, *rest)
        rotated, q = None, k
    ops._rope_write(rotated, q, k, v, x.k, x.v, places.positions, places.slots, *rest)


class _Kernel(NamedTuple):
    run: Callable[..., None]
    overlaps: overlap.Watch


# A cache that is given its length as an int has a new layer at every step, and binding takes as long as ten layers.
_kernels: Bounded[tuple | None, _Kernel] = Bounded(256)
registry.on_change(_kernels.clear)


def _given(x: Inputs) -> tuple:
    """The caller's tensors that an append touches, the caches first."""
    written = (x.k, x.v, x.new_k, x.new_v)
    return written if x.rotary_cos is None else (*written, x.q, x.rotary_cos, x.rotary_sin)


def _call(x: Inputs, interleaved: bool, places: Places, rotated: torch.Tensor | None) -> WriteKv | RopeWrite:
    write = WriteKv(x.new_k, x.new_v, x.k, x.v, places.slots, "NHD", None, None)
    if rotated is None:
        return write
    return RopeWrite(write, x.q, rotated, places.positions, x.rotary_cos, x.rotary_sin, interleaved)


def _kernel(x: Inputs, interleaved: bool, places: Places, rotated: torch.Tensor | None) -> _Kernel | None:
    """The launch for a fused append, if it is our kernel's. That takes only addresses, so nothing need be flattened."""
    op, given = "write_kv" if rotated is None else "rope_write", _given(x)
    key = binding.find(op, None, (interleaved,), given)[0]
    if known := _kernels.get(key):
        return known
    flat = x._replace(q=x.q.flatten(0, 1), new_k=x.new_k.flatten(0, 1), new_v=x.new_v.flatten(0, 1))
    if any(a.data_ptr() != b.data_ptr() for a, b in zip(given, _given(flat), strict=True)):
        return None
    call = _call(flat, interleaved, places, rotated)
    if isinstance(call, RopeWrite):
        checks.rope_write(call.write, call.q, call.positions, call.cos, call.sin, interleaved)
    else:
        checks.write_kv(call)
    run, _, backend = cache_ops.bind(op, call, x.q.device, None)
    if not backend._by_address:
        return None
    return _kernels.put(key, _Kernel(run, overlap.Watch(given, (0, 1))))


def bind(x: Inputs, sizes: Sizes, interleaved: bool, places: Places, rotated: torch.Tensor | None) -> Append:
    """`append` for every call with this one's signature, and `places` on the device. It is on the hot path."""
    kernel = _kernel(x, interleaved, places, rotated) if is_fused(x, sizes) else None

    def run(x: Inputs, rotated: torch.Tensor | None) -> None:
        if kernel is None or kernel.overlaps.among([each.data_ptr() for each in _given(x)]):
            append(x, sizes, interleaved, places, rotated)
        else:
            binding.check_writable(("k_cache", "v_cache"), x.k, x.v)
            kernel.run(_call(x, interleaved, places, rotated))

    return run
