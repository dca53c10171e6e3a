"""Checks a call's tensors, once for each signature, and keeps what follows from them."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from attnhub.core import tensors
from attnhub.core.bounded import Bounded
from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.metadata import Metadata
from attnhub.core.spec import MAX_KV_LEN, Spec
from attnhub.core.step import Capacity
from attnhub.core.support import Usage
from attnhub.core.tensors import Arguments, CacheGeometry, CacheShape


class Traits(NamedTuple):
    """What a call's tensors contribute to the choice of a backend. `cache` is None until K and V have been seen."""

    spec: Spec
    usage: Usage  # Only the fields that tensors decide are set.
    cache: CacheGeometry | None = None


class Form(NamedTuple):
    """What follows from the `signature` of tensors that have passed their checks."""

    signature: tuple
    traits: Traits
    cache: CacheShape
    bounds: Capacity  # The most that these tensors can hold.
    draft: int | None  # The queries per sequence, if q's shape gives them.
    slope_rows: int | None  # The sequences that `alibi_slopes` has a row for, if it is `[B, Hq]`.


_forms: Bounded[tuple, Form] = Bounded(4096)  # Prefill brings a new shape for each spec with almost every step.


def remembered(caller: Hashable, signature: tuple | None, check: Callable[[], Form]) -> Form:
    """`check()`, or its result for an earlier call. `caller` is all that it depends on besides the signature."""
    if signature is None:  # Bad input, which `check` will name.
        return check()
    return _forms.get((caller, signature)) or _forms.put((caller, signature), check())


def check(spec: Spec, cache: CacheShape, arguments: Arguments) -> Form:
    """Finish checking a call whose q, k and v fit `spec`."""
    q, k, v, out, extras = arguments
    if out is not None:
        tensors.check_out("out", out, (*q.shape[:-1], cache.value_dim), q)
    tensors.check_extras(extras, q, cache.kv_heads)
    slopes = extras.alibi_slopes
    slope_rows = len(slopes) if slopes is not None and slopes.ndim == 2 else None
    alibi, sinks = slopes is not None, extras.sinks is not None
    if (spec.alibi, spec.sinks) != (alibi, sinks):
        spec = dataclasses.replace(spec, alibi=alibi, sinks=sinks)
    scales = [x for x in (extras.k_scale, extras.v_scale) if x is not None]
    on_device = [isinstance(x, torch.Tensor) and x.device == q.device for x in scales]
    usage = Usage(
        aligned=tensors.aligned(k) and tensors.aligned(v),
        aligned_q=tensors.aligned(q) and (out is None or tensors.aligned(out)),
        value_in_key=tensors.value_in_key(k, v),
        float_scales=False in on_device,
        tensor_scales=True in on_device,
        k_scale=extras.k_scale is not None,
        head_scales=any(map(tensors.per_head, scales)),
        sequence_slopes=slope_rows is not None,
    )
    keys = MAX_KV_LEN if spec.kv == "paged" else min(cache.page_size, MAX_KV_LEN)
    return Form(
        signature=tensors.signature(*arguments),
        traits=Traits(spec=spec, usage=usage, cache=CacheGeometry.of(k, v)),
        cache=cache,
        bounds=Capacity(tokens=q.shape[:-2].numel(), kv_len=keys),
        draft=max(q.shape[1], 1) if q.ndim == 4 else None,
        slope_rows=slope_rows,
    )


def bad_slope_rows(rows: int, seqs: int) -> InvalidInput:
    return invalid("alibi_slopes", f"{rows} rows", f"one for each of the batch's {seqs} sequences")


def check_draft_lengths(meta: Metadata, queries: int) -> None:
    """In decode, q's row b is sequence b: every length is `queries`, or 0 for padding at the end."""
    q = meta.q
    if q is None or q.host is None or (q.longest == queries and q.total == len(q.host) * queries):
        return
    live = q.total // queries
    if (q.host[:live] != queries).any() or q.host[live:].any():
        raise invalid(q.name, f"lengths {q.host[:16].tolist()}", f"{queries} per sequence, as q has; or use prefill")
