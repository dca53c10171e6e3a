"""The public function: one look-up, then the launch that its signature is bound to."""

import functools
import os
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from attnhub.api import compiled
from attnhub.api.cache.binding import checking
from attnhub.api.calls import Output, invoke
from attnhub.api.sparse import checks
from attnhub.api.sparse.binding import Bound
from attnhub.core import batch as batches
from attnhub.core import hardware, tensors, torch_ops
from attnhub.core.batch import Batch, IndexLike
from attnhub.core.bounded import Bounded
from attnhub.core.cache_calls import Constant
from attnhub.core.chosen import Chosen
from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_INDEX
from attnhub.core.tensors import Extras, Scale
from attnhub.dispatch import registry

_SCHEMAS = dict(zip(checks.Options._fields, ("int", "str", "float?", "float?", "bool", "str?"), strict=True))

_bound: Bounded[tuple, Bound] = Bounded(2048)  # Prefill brings a new shape with almost every step.
registry.on_change(_bound.clear)
_captured: set[Bound] = set()  # A graph may read what a launch holds, for as long as it lives, which we cannot see.


def sparse(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: IndexLike,
    *,
    batch: Batch | None = None,
    block_size: int = 1,
    counts: IndexLike | None = None,
    layout: str = "NHD",
    scale: float | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention from each query of `q` `[tokens, Hq, D]` to the keys that it lists. A query with no key gives 0.

    Args:
        k, v: a paged cache, or with `batch` whatever its constructor says. V may be a view of K's first columns.
        indices: `[tokens, n]`, or `[tokens, Hkv, n]` for a list per KV head, in any order. A negative entry is
            skipped, and a repeated one counts twice. Without `batch` they are slots, `page * page_size + offset`.
        batch: makes the entries positions in the query's own sequence. Those after the query's are skipped.
        block_size: with `batch`, entry i stands for this many positions from `i * block_size`.
        counts: `[tokens]`; keeps only each list's first entries. Values are clamped to 0..n.
        layout: of a paged cache, as in `Batch.paged`. A batch brings its own.

    The other options, and the result, are those of `prefill`.
    """
    options = (block_size, layout, scale, softcap, return_lse, backend)
    if is_dynamo_compiling():
        return _trace(q, k, v, out, (None, sinks, k_scale, v_scale), indices, counts, batch, options)
    return _attend(q, k, v, out, tensors.extras(None, sinks, k_scale, v_scale), indices, counts, batch, options)


def _placed(name: str, value: Any, device: torch.device) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Integers as a tensor for the backend, and as one on the host if that is where they came from."""
    if isinstance(value, torch.Tensor):
        if not batches.on_host(value):
            return value, None
        if value.device == device:
            return value, value
    host = batches.as_index(name, value, MAX_INDEX, ndim=None)
    assert isinstance(host, np.ndarray)
    if name == "indices" and host.shape == (0,):  # An empty list stands for no tokens.
        host = host.reshape(0, 0)
    return Constant(host).on(device), torch.from_numpy(host)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    extras: Extras,
    indices: Any,
    counts: Any,
    batch: Batch | None,
    options: tuple,
) -> Output:
    """The hot path. `options` is in the order of `checks.Options`."""
    device = q.device if type(q) is torch.Tensor and not q.is_nested else tensors.tensor("q", q).device
    indices, host_indices = _placed("indices", indices, device)
    counts, host_counts = (None, None) if counts is None else _placed("counts", counts, device)
    try:
        key: tuple | None = (
            tensors.signature(q, k, v, out, extras),
            tensors.describe(indices),
            tensors.describe(counts),
            None if batch is None else (batch._meta.kv, batch._meta.layout),
            options,
            tuple(map(type, options)),  # 1.0 == 1, yet is no int.
            options[-1] is None and os.environ.get("ATTNHUB_BACKEND"),
        )
        bound = _bound.get(key)  # type: ignore[arg-type]
    except (AttributeError, TypeError, ValueError, RuntimeError):  # Bad input, which the checks will name.
        key = bound = None
    stream = hardware.current_stream(device)
    capturing = stream != 0 and hardware.capturing(device)
    if capturing and key is not None and not (bound and bound.replayable):  # That choice must not outlast captures.
        bound = _bound.get(key := (key, "graph"))
    if bound is None:
        arguments = (q, k, v, out, extras)
        form = checks.call(arguments, indices, counts, batch, checks.Options(*options))
        bound = Bound(form, arguments, Chosen(indices, counts, int(options[0]), None), batch is None, capturing)
        if key is not None and bound.settled:
            _bound.put(key, bound)
    if capturing:
        _captured.add(bound)
    if batch is None:
        step, launch = None, bound.launch
        if host_indices is not None and (counts is None or host_counts is not None):
            checks.slots(host_indices, host_counts, bound.form.cache)
        elif checking(device):
            checks.slots(indices, counts, bound.form.cache)
    elif capturing:
        step, launch = bound.for_batch(batch, out, stream, capturing)
    else:
        if (known := batch._calls.get((bound, stream))) is None:
            known = batch._calls[bound, stream] = bound.for_batch(batch, out, stream, capturing)
        step, launch = known
    return invoke(functools.partial(launch, step, indices, counts), q, k, v, out, extras, options[4])


def _trace(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    extras: tuple,
    indices: IndexLike,
    counts: IndexLike | None,
    batch: Batch | None,
    options: tuple,
) -> Output:
    if batch is not None and not isinstance(batch, Batch):
        raise invalid("batch", type(batch).__name__, "an attnhub.Batch or None")
    for (name, schema), value in zip(_SCHEMAS.items(), options, strict=True):
        compiled.expect_schema(name, schema, value)
    lists = torch_ops.indices("indices", indices), torch_ops.indices("counts", counts)
    torch_ops.expect(torch_ops.TENSOR, indices=lists[0])
    rest = (*map(torch_ops.detach, lists), None if batch is None else batch._handle, *options)
    return compiled.trace(torch.ops.attnhub.sparse, q, k, v, out, extras, options[4], *rest)


compiled.define(
    "sparse",
    "Tensor indices, Tensor? counts, Tensor? batch, " + ", ".join(f"{kind} {name}" for name, kind in _SCHEMAS.items()),
    lambda q, k, v, out, extras, indices, counts, batch, *options: _attend(
        q, k, v, out, extras, indices, counts, None if batch is None else torch_ops.resolve("batch", batch), options
    ),
)
