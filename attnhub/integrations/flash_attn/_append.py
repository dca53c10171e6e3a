"""Rotates a call's queries and new keys, and appends the keys and values to the cache."""

from typing import NamedTuple

import torch

from attnhub.api.cache import binding, checks, ops
from attnhub.core.cache_calls import RopeWrite, WriteKv
from attnhub.integrations.flash_attn._arguments import Inputs, Sizes


class Places(NamedTuple):
    """int64, with an entry for each new key, and in the last for each query."""

    slots: torch.Tensor
    positions: torch.Tensor
    q_positions: torch.Tensor


def is_fused(x: Inputs, sizes: Sizes) -> bool:
    """Whether one cache operation does it all: if there is a rotation, the queries are at the new keys' positions."""
    return x.rotary_cos is None or (sizes.new == sizes.queries and sizes.query_step == 1)


def append(x: Inputs, sizes: Sizes, interleaved: bool, places: Places, rotated: torch.Tensor | None) -> None:
    """`rotated` gets the queries, `[tokens, Hq, D]`, if the call has rotary tables."""
    k, v = x.new_k.flatten(0, 1), x.new_v.flatten(0, 1)
    if rotated is None:
        ops.write_kv(k, v, x.k, x.v, places.slots)
        return
    q, rest = x.q.flatten(0, 1), (x.rotary_cos, x.rotary_sin, interleaved, "NHD", None, None, None)
    if not is_fused(x, sizes):  # The queries go first, beside keys that are written nowhere.
        unwritten = (each.new_empty(each.shape[1:]).expand(len(q), -1, -1) for each in (k, v))
        nowhere = places.slots.new_full((len(q),), -1)
        ops._rope_write(rotated, q, next(unwritten), next(unwritten), x.k, x.v, places.q_positions, nowhere, *rest)
        rotated, q = None, k
    ops._rope_write(rotated, q, k, v, x.k, x.v, places.positions, places.slots, *rest)


class BoundAppend:
    """A fused `append` for every call with the first one's signature, and `places` on the device. On the hot path."""

    def __init__(
        self, x: Inputs, sizes: Sizes, interleaved: bool, places: Places, rotated: torch.Tensor | None
    ) -> None:
        self._sizes, self._interleaved, self._places = sizes, interleaved, places
        call, values = self._call(x, rotated)
        if isinstance(call, RopeWrite):
            checks.rope_write(call.write, call.q, call.positions, call.cos, call.sin, interleaved)
        else:
            checks.write_kv(call)
        op = "write_kv" if rotated is None else "rope_write"
        self._run, self._overlaps = binding.bind(None, op, call, None, values, (0, 1))

    def _call(self, x: Inputs, rotated: torch.Tensor | None) -> tuple[WriteKv | RopeWrite, tuple]:
        """The operation's arguments, and those that are the caller's memory, the caches first."""
        k, v, (slots, positions, _) = x.new_k.flatten(0, 1), x.new_v.flatten(0, 1), self._places
        write = WriteKv(k, v, x.k, x.v, slots, "NHD", None, None)
        if rotated is None:
            return write, (x.k, x.v, k, v)
        q, cos, sin = x.q.flatten(0, 1), x.rotary_cos, x.rotary_sin
        return RopeWrite(write, q, rotated, positions, cos, sin, self._interleaved), (x.k, x.v, k, v, q, cos, sin)

    def __call__(self, x: Inputs, rotated: torch.Tensor | None) -> None:
        call, values = self._call(x, rotated)
        binding.check_writable(("k_cache", "v_cache"), x.k, x.v)
        if self._overlaps.among([*map(torch.Tensor.data_ptr, values)]):
            append(x, self._sizes, self._interleaved, self._places, rotated)
        else:
            self._run(call)
