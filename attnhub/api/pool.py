"""The pool of `Plan`s behind `prefill` and `decode`.

A plan can be costly to build, and a batch lives for one step. So a batch borrows a plan for each spec that it is used
with, and returns them when it is dropped, for the next step's batch. Idle plans are kept by stream, whose order then
protects their buffers.
"""

import threading

import torch

from attnhub.api import forms
from attnhub.api.forms import Form
from attnhub.api.plan import Plan
from attnhub.core import hardware, tensors
from attnhub.core.batch import Batch
from attnhub.core.bounded import Bounded
from attnhub.core.errors import invalid
from attnhub.core.metadata import Metadata
from attnhub.core.spec import KEYWORDS, Spec
from attnhub.core.tensors import Arguments
from attnhub.dispatch import registry
from attnhub.dispatch.runner import Call

# Enough for a model whose every layer has its own spec, in prefill and decode. An idle plan is small: it drops its
# step, and workspaces are shared.
MAX_SPECS, _PLANS_PER_SPEC = 512, 4

_idle: Bounded[tuple, list[Plan]] = Bounded(MAX_SPECS)
# A cache that grows by a token has a new shape at every step, and a new spec is slow to check, hash and compare.
_specs: Bounded[tuple | None, Spec] = Bounded(MAX_SPECS)
_WINDOW_SIZE = KEYWORDS.index("window_size")
_captured: list[object] = []  # What graphs refer to. They do so for as long as they live, which we cannot see.

registry.on_change(_idle.clear)


class _Lease:
    """A borrowed plan. It returns to `idle` when the batch is dropped, unless a graph has captured it.

    A batch in a reference cycle is dropped by the garbage collector, which first clears every weak reference to the
    plan and its parts. Such a plan cannot be used again.
    """

    __slots__ = ("idle", "plan")

    def __init__(self, idle: list[Plan], plan: Plan) -> None:
        self.idle, self.plan = idle, plan

    def __del__(self, most: int = _PLANS_PER_SPEC) -> None:
        if len(self.idle) < most and not self.plan._captures.queries and self.plan._intact():
            self.plan._go_idle()
            self.idle.append(self.plan)


def _check(meta: Metadata, decode: bool, options: tuple, arguments: Arguments, caller: tuple | None) -> Form:
    """`caller` is as in `bind`, or None if it cannot be hashed."""
    q, k, v, _, extras = arguments
    cache = tensors.check_qkv(q, k, v, meta.kv, meta.layout)
    if q.ndim != 3 and not decode:
        raise invalid("q", f"shape {tuple(q.shape)}", "[tokens, Hq, D] for prefill")
    max_q_len = None if not decode else max(q.shape[1], 1) if q.ndim == 4 else 1
    page_size = cache.page_size if meta.kv == "paged" else None
    has_extras = (extras.alibi_slopes is not None, extras.sinks is not None)
    window = repr(options[_WINDOW_SIZE])  # Its items' types count too.
    key = caller and (caller, window, q.shape[-2], cache[2:], q.dtype, k.dtype, page_size, max_q_len, has_extras)
    spec = _specs.get(key) or Spec(
        q_heads=q.shape[-2],
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        value_dim=cache.value_dim,
        dtype=q.dtype,
        kv_dtype=k.dtype,
        kv=meta.kv,
        layout=meta.layout,
        page_size=page_size,
        max_q_len=max_q_len,
        alibi=extras.alibi_slopes is not None,
        sinks=extras.sinks is not None,
        key_ranges="key_ranges" in meta.masks,
        tree_mask="tree_mask" in meta.masks,
        **dict(zip(KEYWORDS, options, strict=True)),
    )
    if key:
        _specs.put(key, spec)
    return forms.check(spec, cache, arguments)._replace(draft=spec.max_q_len)


def _refuse_spare_rows(meta: Metadata, form: Form, q: torch.Tensor, decode: bool) -> None:
    """Rows that belong to nothing in the call were made for another batch. Only a `Plan` takes larger buffers."""
    for name in meta.masks:
        if (rows := len(meta.indices[name])) > form.bounds.tokens:
            raise invalid(name, f"{rows:,} rows", f"one for each of q's {form.bounds.tokens:,} tokens")
    if form.slope_rows and form.slope_rows > max(len(meta.k), len(q) if decode else 0):
        raise forms.bad_slope_rows(form.slope_rows, len(meta.k))


def bind(batch: Batch, decode: bool, options: tuple, signature: tuple | None, arguments: Arguments) -> Call:
    """Check a call that `batch` has not seen, or that is being captured, and have a plan prepare it."""
    if not isinstance(batch, Batch):
        raise invalid("batch", type(batch).__name__, "an attnhub.Batch")
    meta = batch._meta
    caller = (meta.kv, meta.layout, meta.masks, decode, options, tuple(map(type, options)))  # 1.0 == 1, yet is no int.
    form = forms.remembered(caller, signature, lambda: _check(meta, decode, options, arguments, signature and caller))
    if meta.q is None and not decode:
        raise invalid("batch", "no query lengths", "q_lens or cu_seqlens_q for prefill; only decode may leave them out")
    if meta.masks or form.slope_rows:
        _refuse_spare_rows(meta, form, arguments[0], decode)
    spec, device = form.traits.spec, arguments[0].device
    with hardware.on_device(device):
        if hardware.capturing(device):
            return _bind_captured(batch, form, arguments)
        stream = hardware.current_stream(device)
        # These calls skip the plan's lock, so each thread borrows its own.
        key = (spec, device, form.bounds, stream, threading.get_ident())
        if (lease := batch._leases.get(key)) is None:
            kind = (spec, device, stream)
            idle = _idle.put(kind, _idle.get(kind, []))
            try:
                lease = _Lease(idle, idle.pop())
            except IndexError:
                lease = _Lease(idle, Plan._pooled(spec, device, replayed=False))
            lease.plan._take(meta, form)
            batch._leases[key] = lease
        return lease.plan._prepare(form, arguments, capturing=False)


def _bind_captured(batch: Batch, form: Form, arguments: Arguments) -> Call:
    """Host lengths cannot change, so their eager plan is reused. Device lengths can, so the graph plans them anew."""
    meta, spec, device = batch._meta, form.traits.spec, arguments[0].device
    for key, lease in reversed(list(batch._leases.items())) if meta.host_lens else ():
        if key[:3] == (spec, device, form.bounds) and lease.plan._is_warm(form):
            if not lease.plan._captures.queries:
                _captured.append(lease.plan)
            return lease.plan._prepare(form, arguments, capturing=True)
    plan = Plan._pooled(spec, device, replayed=True)
    step = plan._take(meta, form)
    call = plan._prepare(form, arguments, capturing=True)
    # Our own backends allocate nothing else outside the graph's memory pool. A library may hold anything.
    _captured.extend(step.staged if plan._runner.trusted else [plan])
    return call
