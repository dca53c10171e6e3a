"""Lends plans to batches for `prefill` and `decode`.

A backend instance can be costly to build, and a batch lives for one step. So a plan goes back to a pool when its
batch is dropped, and the next step's batch takes it. Pools are kept by stream, whose order then protects the buffers.
"""

import functools
from typing import Any, NamedTuple

import torch

from attnhub import hardware, tensors
from attnhub.backends.runner import Call
from attnhub.batch import Batch
from attnhub.dispatch import registry
from attnhub.errors import invalid
from attnhub.plan import Plan, check_draft_lengths, on_device
from attnhub.spec import MAX_KV_LEN, Spec
from attnhub.step import Capacity
from attnhub.tensors import CacheShape, Extras

_IDLE_PLANS = 32  # Across all pools; each may hold some megabytes of workspace.

_idle: dict[tuple, list[Plan]] = {}
_captured: list[Plan] = []  # A graph refers to these plans' buffers for as long as it lives, which we cannot see.

registry.on_change(_idle.clear)


class Options(NamedTuple):
    """The keywords of `prefill` and `decode` that go into a `Spec`."""

    causal: bool
    scale: float | None
    sliding_window: int | None
    window_size: tuple[int, int] | None
    softcap: float | None
    softcap_fn: str
    num_splits: int | None
    batch_invariant: bool
    finite_cache: bool
    return_lse: bool
    backend: str | None


class _Lease:
    """Returns its plan to the pool when the batch that holds it is dropped."""

    def __init__(self, pool: tuple, plan: Plan) -> None:
        self.pool, self.plan, self.returnable = pool, plan, True

    def __del__(self, idle: dict[tuple, list[Plan]] = _idle, most: int = _IDLE_PLANS) -> None:
        if self.returnable:
            if len(idle) >= most:
                idle.clear()
            plans = idle.setdefault(self.pool, [])
            if len(plans) < 4:
                plans.append(self.plan)


@functools.lru_cache(maxsize=256, typed=True)
def _cached_spec(*values: Any) -> Spec:
    return _spec(*values)


def _spec(*values: Any) -> Spec:
    names = ("q_heads", "kv_heads", "head_dim", "value_dim", "dtype", "kv_dtype", "kv", "layout", "page_size")
    return Spec(**dict(zip((*names, "max_q_len", "alibi", "sinks", *Options._fields), values, strict=True)))


def _describe(
    q: torch.Tensor, k: torch.Tensor, batch: Batch, shape: CacheShape, decode: bool, options: tuple, extras: Extras
) -> Spec:
    meta, queries = batch._meta, None
    if decode:
        queries = q.shape[1] if q.ndim == 4 else 1
        check_draft_lengths(meta, queries)
        queries = max(queries, 1)
    elif q.ndim != 3:
        raise invalid("q", f"shape {tuple(q.shape)}", "[tokens, Hq, D] for prefill")
    elif meta.q is None:
        raise invalid("batch", "no query lengths", "q_lens or cu_seqlens_q for prefill; only decode may leave them out")
    sizes = (q.shape[-2], shape.kv_heads, shape.head_dim, shape.value_dim, q.dtype, k.dtype)
    cache = (meta.kv, meta.layout, shape.page_size if meta.kv == "paged" else None)
    values = (*sizes, *cache, queries, extras.alibi_slopes is not None, extras.sinks is not None, *options)
    try:
        return _cached_spec(*values)
    except TypeError:  # An option that cannot be hashed, which `Spec` will name.
        return _spec(*values)


def _new_plan(spec: Spec, device: torch.device) -> Plan:
    plan = object.__new__(Plan)
    plan._start(spec, device, Capacity(), graph=False)
    return plan


def bind(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch,
    decode: bool,
    options: tuple,
    out: torch.Tensor | None,
    extras: Extras,
) -> tuple[Call, bool]:
    """Check a call that `batch` has not seen, and plan it. Also says whether the result may be kept for the batch."""
    if not isinstance(batch, Batch):
        raise invalid("batch", type(batch).__name__, "an attnhub.Batch")
    meta = batch._meta
    shape = tensors.check_qkv(q, k, v, meta.kv, meta.layout)
    spec, device = _describe(q, k, batch, shape, decode, options, extras), q.device
    keys = MAX_KV_LEN if meta.kv == "paged" or meta.k.bound else min(shape.page_size, MAX_KV_LEN)
    capacity = Capacity(tokens=q.shape[:-2].numel(), kv_len=keys)
    with on_device(device):
        if hardware.capturing(device):
            return _bind_captured(spec, capacity, batch, q, k, v, out, extras, shape), False
        pool = (spec, device, hardware.current_stream(device))
        lease = batch._leases.get((pool, capacity))
        if lease is None:
            try:
                plan = _idle[pool].pop()
            except (KeyError, IndexError):
                plan = _new_plan(spec, device)
            lease = _Lease(pool, plan)
            plan._load(meta, capacity, shape)
            batch._leases[pool, capacity] = lease
        return lease.plan._prepare(q, k, v, out, extras, shape), True


def _bind_captured(
    spec: Spec,
    capacity: Capacity,
    batch: Batch,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    extras: Extras,
    shape: CacheShape,
) -> Call:
    """Host lengths cannot change, so their eager plan is reused. Device lengths can, so the graph plans them anew."""
    if batch._meta.host_lens:
        for (pool, held), lease in batch._leases.items():
            if pool[:2] == (spec, q.device) and held == capacity:
                if lease.returnable:
                    lease.returnable = False
                    _captured.append(lease.plan)
                return lease.plan._prepare(q, k, v, out, extras, shape)
    plan = _new_plan(spec, q.device)
    plan._usage = plan._usage._replace(cuda_graph=True)
    plan._load(batch._meta, capacity, shape)
    if len(batch._meta.on_device) < 1 + (batch._meta.q is not None) + len(batch._meta.indices):
        _captured.append(plan)  # The graph copies host values out of this plan's pinned memory.
    return plan._prepare(q, k, v, out, extras, shape)
