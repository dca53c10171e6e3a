"""Lends planners to batches for `prefill` and `decode`.

A backend instance can be costly to build, and a batch lives for one step. So a planner goes back to a pool when its
batch is dropped, and the next step's batch takes it. Pools are kept by stream, whose order then protects the buffers.
"""

import threading
from typing import NamedTuple

from attnhub.api import planner
from attnhub.api.planner import Form, Planner, on_device
from attnhub.core import hardware, tensors
from attnhub.core.batch import Batch, Metadata
from attnhub.core.errors import invalid
from attnhub.core.spec import Spec
from attnhub.core.step import Step
from attnhub.core.tensors import Arguments
from attnhub.dispatch import registry
from attnhub.dispatch.runner import Call

_POOLS, _POOL_SIZE = 32, 4  # An idle planner may hold some megabytes of workspace.

_forms: dict[tuple, Form] = {}
_idle: dict[tuple, list[Planner]] = {}
_captured: list[object] = []  # What graphs refer to. They do so for as long as they live, which we cannot see.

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
    """A planner and its step. The planner returns to `pool`, if there is one, when the batch is dropped."""

    __slots__ = ("planner", "pool", "step")

    def __init__(self, pool: list[Planner] | None, planner: Planner, step: Step) -> None:
        self.pool, self.planner, self.step = pool, planner, step

    def __del__(self, most: int = _POOL_SIZE) -> None:
        if self.pool is not None and len(self.pool) < most:
            self.pool.append(self.planner)


def _check_form(meta: Metadata, decode: bool, options: tuple, arguments: Arguments) -> Form:
    q, k, v, _, extras = arguments
    cache = tensors.check_qkv(q, k, v, meta.kv, meta.layout)
    if q.ndim != 3 and not decode:
        raise invalid("q", f"shape {tuple(q.shape)}", "[tokens, Hq, D] for prefill")
    spec = Spec(
        q_heads=q.shape[-2],
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        value_dim=cache.value_dim,
        dtype=q.dtype,
        kv_dtype=k.dtype,
        kv=meta.kv,
        layout=meta.layout,
        page_size=cache.page_size if meta.kv == "paged" else None,
        max_q_len=None if not decode else max(q.shape[1], 1) if q.ndim == 4 else 1,
        alibi=extras.alibi_slopes is not None,
        sinks=extras.sinks is not None,
        **Options(*options)._asdict(),
    )
    return planner.check_form(spec, cache, arguments)._replace(draft=spec.max_q_len)


def _form(meta: Metadata, decode: bool, options: tuple, signature: tuple | None, arguments: Arguments) -> Form:
    if signature is None:
        return _check_form(meta, decode, options, arguments)
    key = (meta.kv, meta.layout, decode, options, tuple(map(type, options)), signature)  # 1.0 == 1, but is no integer.
    return _forms.get(key) or planner.remember(_forms, key, _check_form(meta, decode, options, arguments))


def _borrow(key: tuple, step: Step) -> _Lease:
    if (pool := _idle.get(key)) is None:
        if len(_idle) >= _POOLS:
            _idle.clear()
        pool = _idle[key] = []
    try:
        return _Lease(pool, pool.pop(), step)
    except IndexError:
        return _Lease(pool, Planner(step.spec, step.device, None, replayed=False), step)


def bind(batch: Batch, decode: bool, options: tuple, signature: tuple | None, arguments: Arguments) -> Call:
    """Check a call that `batch` has not seen, or that is being captured, and plan it."""
    if not isinstance(batch, Batch):
        raise invalid("batch", type(batch).__name__, "an attnhub.Batch")
    meta = batch._meta
    form = _form(meta, decode, options, signature, arguments)
    if meta.q is None and not decode:
        raise invalid("batch", "no query lengths", "q_lens or cu_seqlens_q for prefill; only decode may leave them out")
    spec, device = form.traits.spec, arguments[0].device
    with on_device(device):
        if hardware.capturing(device):
            return _bind_captured(batch, form, arguments)
        stream = hardware.current_stream(device)
        # Two threads interleave their launches even on one stream, so they cannot share a workspace.
        key = (spec, device, form.bounds, stream, threading.get_ident())
        if (lease := batch._leases.get(key)) is None:
            step = planner.checked_step(meta, spec, device, form.bounds, form.draft or 1)
            lease = batch._leases[key] = _borrow((spec, device, stream), step)
        runner = lease.planner.choose(form.traits, lease.step, arguments[1:3])
        return lease.planner.prepare(runner, lease.step, form, arguments)


def _bind_captured(batch: Batch, form: Form, arguments: Arguments) -> Call:
    """Host lengths cannot change, so their eager plan is reused. Device lengths can, so the graph plans them anew."""
    meta, spec, device = batch._meta, form.traits.spec, arguments[0].device
    for key, lease in reversed(list(batch._leases.items())) if meta.host_lens else ():
        if key[:3] == (spec, device, form.bounds):
            runner = lease.planner.choose(form.traits, lease.step, arguments[1:3])
            if runner.is_ready(lease.step, form.signature):
                if lease.pool is not None:
                    lease.pool = None
                    _captured.append(lease)
                return lease.planner.prepare(runner, lease.step, form, arguments)
    step = planner.checked_step(meta, spec, device, form.bounds, form.draft or 1)
    fresh = Planner(spec, device, None, replayed=True)
    runner = fresh.choose(form.traits, step, arguments[1:3])
    call = fresh.prepare(runner, step, form, arguments)
    # Our own backends allocate nothing else outside the graph's pool. A library may hold anything.
    _captured.extend(step.staged if runner.trusted else [fresh])
    return call
