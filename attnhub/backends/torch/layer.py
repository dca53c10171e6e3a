"""One layer's tensors, and a sub-batch's part of them in the shapes that the attention operators take."""

from typing import NamedTuple

import torch

from attnhub.backends.torch.memory import CacheRows
from attnhub.backends.torch.schedule import Schedule, SubBatch
from attnhub.backends.torch.workspace import BUFFERS
from attnhub.core.spec import Spec
from attnhub.core.tensors import Scale

KvPair = tuple[torch.Tensor, torch.Tensor]

_ALIASED_STRIDE = 2048  # Bytes. Rows a multiple of this apart fall into the same few sets of a CPU's cache.


class LayerArgs(NamedTuple):
    """One call's inputs and outputs."""

    q: torch.Tensor
    k: CacheRows
    v: CacheRows
    out: torch.Tensor
    lse: torch.Tensor | None
    scale: float | torch.Tensor  # The softmax scale times `k_scale`. Per head, it is `[Hkv, 1, 1]`.
    slopes: torch.Tensor | None  # `[Hq]`, or a row per sequence: of the batch, and in `Tiler` of the sub-batch.
    lse_error: torch.Tensor | None  # For sinks: the rounding error of `lse`. Left at 0 where that is negligible.


def read_kv(schedule: Schedule, sub: SubBatch, args: LayerArgs, first: int, end: int) -> KvPair:
    """Columns `first` to `end` of K and V as `[n, Hkv, keys, D]` in q's dtype.

    They are views if the keys are consecutive in the cache, and otherwise copies that are valid until the next call.
    """
    found, dtype = [], args.q.dtype
    for cache, scratch in ((args.k, BUFFERS.k), (args.v, BUFFERS.v)):
        if sub.page is None:
            count = (sub.size - 1) * sub.width + end - first
            addresses = schedule.addresses(cache, sub.start + first, count)
            rows = cache.read(addresses.as_strided((sub.size, end - first), (sub.width, 1)), scratch).transpose(1, 2)
        else:
            view, (page, slot, head, element) = cache.view, cache.view.stride()
            at = int(view.storage_offset()) + sub.page * page + (sub.start + first) * slot
            rows = view.as_strided((1, view.shape[2], end - first, view.shape[3]), (page, head, slot, element), at)
        found.append(rows if rows.dtype == dtype else rows.to(dtype))
    return found[0], found[1]


def for_reuse(k: torch.Tensor, v: torch.Tensor) -> KvPair:
    """K and V for many Q tiles to read: dense copies, if their rows would evict each other from the CPU's cache."""
    if k.stride(2) * k.element_size() % _ALIASED_STRIDE:
        return k, v
    return BUFFERS.dense_k.copy(k), BUFFERS.dense_v.copy(v)


def by_head(x: torch.Tensor, sub: SubBatch) -> torch.Tensor:
    """A sub-batch's rows of `x` `[rows, Hq, ...]` as `[n, Hq, queries, ...]`."""
    (_, heads, *shape), (row, head, *strides) = x.shape, x.stride()
    at = x.storage_offset() + sub.row * row
    return x.as_strided((sub.size, heads, sub.queries, *shape), (sub.queries * row, head, row, *strides), at)


def by_kv_head(x: torch.Tensor, sub: SubBatch, spec: Spec) -> torch.Tensor:
    """The rows of `x` `[rows, Hq, ...]` for a sub-batch with one query per sequence, as `[n, Hkv, group, ...]`."""
    row, head, *strides = x.stride()
    shape = (sub.size, spec.kv_heads, spec.group, *x.shape[2:])
    return x.as_strided(shape, (row, spec.group * head, head, *strides), x.storage_offset() + sub.row * row)


def pack_gqa(x: torch.Tensor, sub: SubBatch, queries: range, spec: Spec) -> torch.Tensor:
    """A Q tile's rows of `x` `[rows, Hq, ...]` as `[n, Hkv, queries, group, ...]`."""
    row, head, *strides = x.stride()
    shape = (sub.size, spec.kv_heads, len(queries), spec.group, *x.shape[2:])
    at = x.storage_offset() + (sub.row + queries.start) * row
    return x.as_strided(shape, (sub.queries * row, spec.group * head, row, head, *strides), at)


def factor(scale: Scale) -> float | torch.Tensor:
    """One per head is `[Hkv, 1, 1]`. On the CPU it is float64, as a float is."""
    if isinstance(scale, torch.Tensor):
        if scale.numel() > 1:
            return (scale.double() if scale.is_cpu else scale.float()).view(-1, 1, 1)
        if not scale.is_cpu:
            return scale.float().reshape(1)  # A 0-d tensor would be rounded to the other operand's dtype.
    return 1.0 if scale is None else float(scale)
