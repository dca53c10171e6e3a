"""Plain decode on the CPU, where a sequence is so little work that the cost of each operator call shows.

A lone query sees all of its live keys under any `Mask`, range or tree, so only padding is masked. Indices are made once
per step. In each layer a KV split then costs two gathers and one fused attention, and the splits are combined at the
end.
"""

from typing import NamedTuple

import torch

from attnhub.backends.torch import fused
from attnhub.backends.torch.layer import LayerArgs, by_kv_head
from attnhub.backends.torch.masks import padding_mask
from attnhub.backends.torch.memory import CacheRows
from attnhub.backends.torch.schedule import VECTOR, Schedule, SubBatch
from attnhub.backends.torch.workspace import BUFFERS, SplitShape
from attnhub.core.spec import Spec


class _SplitIndices(NamedTuple):
    shape: SplitShape
    k_index: torch.Tensor  # Into `CacheRows.table`.
    v_index: torch.Tensor


def fits(spec: Spec, schedule: Schedule, k: CacheRows, v: CacheRows) -> bool:
    """Whether the kernel can take the cache's rows as they are, and a whole step's indices are small enough to keep."""
    if (spec.value_dim, spec.kv_dtype) != (spec.head_dim, spec.dtype) or spec.batch_invariant:
        return False
    # There is an int64 index per run, so with runs narrower than a head they would rival the cache in size.
    long_runs = k.view.ndim == 4 and min(k.runs.width, v.runs.width) >= max(spec.head_dim, 2)
    return long_runs and schedule.keeps_addresses(k) and schedule.keeps_addresses(v)


class Decode:
    """A gathered sub-batch with one query per sequence, for any caches with the shapes and strides of `k` and `v`."""

    def __init__(self, schedule: Schedule, sub: SubBatch, k: CacheRows, v: CacheRows, budget: int) -> None:
        """A split has about `budget` elements of K. The schedule has already kept several sequences within that."""
        heads, dim = k.view.shape[2:]
        num_splits = -(-sub.size * sub.keys * heads * dim // budget)
        split_keys = -(-sub.keys // (num_splits * VECTOR)) * VECTOR if sub.size == 1 else sub.keys
        self._sub = sub
        self._mask = None if sub.padding is None else padding_mask(sub.padding, range(sub.keys))
        self._splits = []
        for first in range(0, sub.keys, split_keys):
            keys = min(split_keys, sub.keys - first)
            rows = (sub.size, keys, heads, dim)
            shape = SplitShape(dtype=k.view.dtype, rows=rows, k_width=k.runs.width, v_width=v.runs.width)
            k_index, v_index = (x.index(schedule.addresses(x, sub.start + first, sub.size * keys)) for x in (k, v))
            self._splits.append(_SplitIndices(shape=shape, k_index=k_index, v_index=v_index))

    def run(self, kernel: fused.CpuKernel, spec: Spec, args: LayerArgs) -> bool:
        """Returns False, with nothing written, if the kernel's result is not valid."""
        q, scale, partials = by_kv_head(args.q, self._sub, spec), float(args.scale), []
        for shape, k_index, v_index in self._splits:
            k_runs, v_runs, k, v = BUFFERS.split_views(shape)
            torch.index_select(args.k.table, 0, k_index, out=k_runs)
            torch.index_select(args.v.table, 0, v_index, out=v_runs)
            partials.append(fused.attend(kernel, q, k, v, self._mask, scale))
        out, lse = partials[0] if len(partials) == 1 else map(torch.stack, zip(*partials, strict=True))
        if not fused.is_valid(lse, q.dtype):
            return False
        if len(partials) > 1:
            out, lse = (out * lse.softmax(0)[..., None]).sum(0), lse.logsumexp(0)
        by_kv_head(args.out, self._sub, spec).copy_(out)
        if args.lse is not None:
            by_kv_head(args.lse, self._sub, spec).copy_(lse)
        return True
