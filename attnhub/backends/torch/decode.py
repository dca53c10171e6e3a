"""Plain decode on CPU, where a sequence's work is so small that every operator call shows.

Indices, masks and views of the two buffers that keys are copied into are made once a step. A chunk of keys then costs
two copies and one fused attention a layer, and a long sequence's chunks are merged all at once.
"""

from typing import NamedTuple

import torch

from attnhub.backends.torch import pieces
from attnhub.backends.torch.memory import Rows
from attnhub.backends.torch.schedule import VECTOR, Group, Schedule


class _Copy(NamedTuple):
    runs: torch.Tensor
    into: torch.Tensor
    by_head: torch.Tensor


class Decode:
    """A group with one query a sequence, for every cache that lies in memory as `k` and `v` do."""

    def __init__(self, schedule: Schedule, group: Group, k: Rows, v: Rows, buffers: torch.Tensor, budget: int) -> None:
        """Each of the two `buffers` has room for `budget` elements and one more vector of keys."""
        heads, dim = k.view.shape[2:]
        chunks = -(-group.size * group.keys * heads * dim // budget)
        chunk = -(-group.keys // (chunks * VECTOR)) * VECTOR if group.size == 1 else group.keys
        self._mask = None if group.padding is None else pieces.padding_mask(group.padding, group.keys)
        self._chunks = []
        for first in range(0, group.keys, chunk):
            keys, copies = min(chunk, group.keys - first), []
            for cache, buffer in zip((k, v), buffers, strict=True):
                index = cache.index(schedule.addresses(cache, group.start + first, group.size * keys))
                into = buffer[: group.size * keys * heads * dim].view(-1, cache.runs.width)
                copies.append(_Copy(index, into, into.view(group.size, keys, heads, dim).transpose(1, 2)))
            self._chunks.append(copies)

    def run(self, kernel: pieces.Kernel, q: torch.Tensor, k: Rows, v: Rows, scale: float) -> pieces.Partial | None:
        """`q` is `[n, Hkv, group, D]`. None if the result cannot be trusted."""
        parts = []
        for keys, values in self._chunks:
            torch.index_select(k.table, 0, keys.runs, out=keys.into)
            torch.index_select(v.table, 0, values.runs, out=values.into)
            parts.append(pieces.flash(kernel, q, keys.by_head, values.by_head, self._mask, scale))
        out, lse = parts[0] if len(parts) == 1 else map(torch.stack, zip(*parts, strict=True))
        if not pieces.trusted(lse, q.dtype):
            return None
        return (out, lse) if len(parts) == 1 else ((out * lse.softmax(0)[..., None]).sum(0), lse.logsumexp(0))
