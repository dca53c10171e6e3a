"""Runs a call on any backend, by way of a `Batch`.

Lengths that the host can read are compared by value with those of recent steps, so layers share a batch and its plans,
and no change is missed. Others get a new batch at each call.
"""

import os
from typing import NamedTuple

import numpy as np
import torch

from attnhub.api import pool
from attnhub.api.cache import binding
from attnhub.core import batch as batches
from attnhub.core import tensors
from attnhub.core.batch import Batch
from attnhub.core.bounded import Bounded
from attnhub.core.metadata import check_range, lengths_of, to_host
from attnhub.core.spec import KEYWORDS, MAX_INDEX, Spec
from attnhub.dispatch import registry
from attnhub.integrations.flash_attn._append import Places, append
from attnhub.integrations.flash_attn._arguments import INDICES, Inputs, Sizes

Indices = dict[str, torch.Tensor]  # Those of `INDICES` that a call has.


class _Step(NamedTuple):
    batch: Batch
    places: Places | None


_steps: Bounded[tuple, _Step] = Bounded(4)  # A step has a few kinds of layer. Each batch holds on to its plans.
registry.on_change(_steps.clear)


def _check_values(given: dict[str, np.ndarray], sizes: Sizes, cache_seqs: int) -> None:
    """What the batch would not check, or not under flash-attn's names."""
    if "cu_seqlens_q" in given:
        lengths = lengths_of("cu_seqlens_q", given["cu_seqlens_q"])
        check_range("cu_seqlens_q", given["cu_seqlens_q"], sizes.tokens, "the rows of q")
        check_range("lengths in cu_seqlens_q", lengths, sizes.max_queries, "max_seqlen_q")
        lengths = lengths_of("cu_seqlens_k", given["cu_seqlens_k"], from_zero=False)
        check_range("lengths in cu_seqlens_k", lengths, sizes.capacity, "the keys that a sequence has room for")
    for name, high, why in (
        ("cache_seqlens", sizes.capacity - sizes.new, f"the cache's slots, less the {sizes.new} appended"),
        ("cache_leftpad", sizes.capacity, "the cache's slots"),
        ("cache_batch_idx", cache_seqs - 1, "k_cache's last sequence"),
    ):
        if name in given:
            check_range(name, given[name], high, why)


def _places(cached: torch.Tensor, table: torch.Tensor | None, sizes: Sizes, page_size: int) -> Places:
    steps = torch.arange(max(sizes.new, sizes.queries, sizes.seqs), device=cached.device)
    positions = cached[:, None] + steps[: sizes.new]
    inside = positions.clamp(0, sizes.capacity - 1)
    pages = steps[: sizes.seqs, None] if table is None else table.long().gather(1, inside // page_size)
    slots = (pages * page_size + inside % page_size).masked_fill_(inside != positions, -1)
    q_positions = cached[:, None] + steps[: sizes.queries] * sizes.query_step
    return Places(slots=slots.flatten(), positions=positions.flatten(), q_positions=q_positions.flatten())


def _step(given: Indices, sizes: Sizes, page_size: int, appends: bool) -> _Step:
    table = given["cache_batch_idx"][:, None] if "cache_batch_idx" in given else given.get("block_table")
    if "cu_seqlens_q" in given:
        queries, offsets = (
            {"cu_seqlens_q": given["cu_seqlens_q"], "max_q_len": sizes.max_queries},
            given["cu_seqlens_k"],
        )
        if table is None:
            return _Step(Batch.ragged(**queries, cu_seqlens_k=offsets), None)  # type: ignore[arg-type]
        return _Step(Batch.paged(**queries, kv_lens=offsets.diff(), page_table=table), None)  # type: ignore[arg-type]
    if (cached := given.get("cache_seqlens")) is None:
        device = next(iter(given.values())).device if given else "cpu"
        cached = torch.full((sizes.seqs,), sizes.cached, dtype=torch.int32, device=device)
    ranges = None
    if (leftpad := given.get("cache_leftpad")) is not None:
        ranges = torch.stack([leftpad, torch.full_like(leftpad, MAX_INDEX)], 1).repeat_interleave(sizes.queries, 0)
    kv_lens, q_lens = cached + sizes.new, None if sizes.queries == 1 else np.full(sizes.seqs, sizes.queries)
    if table is None:
        batch = Batch.padded(kv_lens=kv_lens, q_lens=q_lens, key_ranges=ranges)
    else:
        batch = Batch.paged(kv_lens=kv_lens, q_lens=q_lens, key_ranges=ranges, page_table=table)
    return _Step(batch, _places(cached, table, sizes, max(page_size, 1)) if appends else None)


class ByBatch:
    """The layer for one signature."""

    def __init__(self, spec: Spec, sizes: Sizes, interleaved: bool) -> None:
        self._sizes, self._interleaved = sizes, interleaved
        self._options = tuple(getattr(spec, name) for name in KEYWORDS)
        self._reads_back = False  # Whether the backend waits for device lengths anyway.

    def _step_of(self, x: Inputs) -> _Step:
        given = {name: index for name in INDICES if (index := getattr(x, name)) is not None}
        rest = (self._sizes, x.k.shape[-3], x.new_k is not None)
        if not (all(map(batches.on_host, given.values())) or self._reads_back or binding.checking(x.q.device)):
            return _step(given, *rest)
        values = {name: to_host(index) for name, index in given.items()}
        contents = ((name, each.shape, each.tobytes()) for name, each in values.items())
        key = (*contents, *rest, len(x.k), os.environ.get("ATTNHUB_BACKEND"))
        if (step := _steps.get(key)) is None:
            _check_values(values, self._sizes, len(x.k))
            step = _step({name: torch.from_numpy(each) for name, each in values.items()}, *rest)
        return _steps.put(key, step)

    def __call__(self, x: Inputs, out: torch.Tensor) -> torch.Tensor | None:
        """The attention is checked and planned before the cache is written, so a refused call writes nothing."""
        batch, places = self._step_of(x)
        q = x.q.flatten(0, -3)
        rotated = None if x.rotary_cos is None else q.new_empty(q.shape)
        extras = tensors.extras(x.alibi_slopes, None, None, None)
        arguments = (q if rotated is None else rotated, x.k, x.v, out.flatten(0, -3), extras)
        call = pool.bind(batch, self._sizes.queries == 1, self._options, tensors.signature(*arguments), arguments)
        self._reads_back = batch._meta.k.host is not None and (self._reads_back or not batch._meta.host_lens)
        if places is not None:
            append(x, self._sizes, self._interleaved, places, rotated)
        return call(*arguments)[1]
