"""Runs a call on attnhub's own kernels, with a plan that stays on the device and follows the lengths (`refresh`).

A step therefore costs the host no more than a layer does, unless its shapes are new.
"""

from functools import partial

import torch

from attnhub.api import forms
from attnhub.backends.triton import TritonBackend
from attnhub.core import hardware, tensors
from attnhub.core.bounded import Bounded
from attnhub.core.mask import NO_BOUND
from attnhub.core.spec import MAX_INDEX, Spec
from attnhub.core.support import Support
from attnhub.core.tensors import NO_EXTRAS, Extras
from attnhub.dispatch import select
from attnhub.integrations.flash_attn import _append
from attnhub.integrations.flash_attn._append import Places, is_fused
from attnhub.integrations.flash_attn._arguments import Inputs, Options, Sizes, allocator
from attnhub.kernels.attention.deferred import Deferred
from attnhub.kernels.attention.passes import Bounds
from attnhub.kernels.attention.q_tiles import Sequences
from attnhub.kernels.attention.refresh import Given, Reading, Written
from attnhub.kernels.attention.variant import Variant, params_of
from attnhub.kernels.compat import INTERPRETED
from attnhub.kernels.launch import address, unnamed

Arguments = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, Extras]  # q, k, v, out, extras

_PASSES = 2  # The most that a step has: a prefill kernel's and a decode kernel's.


Plans = Bounded[tuple, Deferred]


def _may_run(spec: Spec, arguments: Arguments) -> bool:
    """Whether `triton` is named, or could be picked unasked. Its rank does not count: no other can follow lengths."""
    q, k, v = arguments[:3]
    on, named = hardware.detect(q.device), select.named_backend(None)
    usage = forms.check(spec, tensors.cache_shape(k, v, spec.kv, spec.layout), arguments).traits.usage
    request = select.Request(spec, on, q.device, usage._replace(host_lens=False, max_q_len=spec.max_q_len))
    return isinstance(select.consider(TritonBackend, request, None, named is not None), Support)


def _is_dense(index: torch.Tensor | None) -> bool:
    if index is None:
        return True
    return index.dtype == torch.int32 and index.stride(-1) == 1 and index.stride(0) * len(index) <= MAX_INDEX


def _given(x: Inputs) -> tuple:
    """The tensors of `Given`."""
    keys = x.cache_seqlens if x.cu_seqlens_k is None else x.cu_seqlens_k
    return x.cu_seqlens_q, keys, x.cache_leftpad, x.cache_batch_idx if x.block_table is None else x.block_table


def _densified(given: tuple) -> tuple:
    return tuple(
        x if _is_dense(x) else x.to(torch.int32, copy=True, memory_format=torch.contiguous_format) for x in given
    )


def _bounds(spec: Spec, sizes: Sizes, options: Options, x: Inputs) -> Bounds:
    known = x.cu_seqlens_k is None and x.cache_seqlens is None
    keys = sizes.cached + sizes.new if known else min(options.max_seqlen_k or sizes.capacity, sizes.capacity)
    keys, even = min(keys, spec.mask.max_live_keys(sizes.max_queries)), known and not spec.key_ranges
    return Bounds(
        seqs=sizes.seqs,
        tokens=sizes.tokens,
        q_len=sizes.max_queries,
        keys=keys,
        even=even,
        mean_keys=keys * even,
        least_q_len=sizes.queries or 1,
    )


def bind(plans: Plans, spec: Spec, sizes: Sizes, options: Options, x: Inputs, out: torch.Tensor) -> "Resident | None":
    """The layer for calls like this one, or None if `triton` is not to run it. `plans` are the current stream's."""
    q, slopes = x.q.flatten(0, -3), x.alibi_slopes
    q = q if x.rotary_cos is None else q.new_empty(q.shape)
    arguments = (q, x.k, x.v, out.flatten(0, -3), NO_EXTRAS if slopes is None else Extras(slopes.contiguous()))
    key = (spec, Variant.of(spec, *arguments), q.device)
    if (planned := plans.get(key)) is None:
        if not _may_run(spec, arguments):
            return None
        planned = plans.put(key, Deferred(*key))
    return Resident(planned, spec, sizes, options, x, arguments)


class Resident:
    """The layer for one signature, on one stream and in one thread."""

    def __init__(
        self, planned: Deferred, spec: Spec, sizes: Sizes, options: Options, x: Inputs, arguments: Arguments
    ) -> None:
        q, given = arguments[0], _given(x)
        self._planned, self._token, self._run = planned, object(), planned.bind(params_of(spec, *arguments))
        self._bounds, self._all_dense = _bounds(spec, sizes, options, x), all(map(_is_dense, given))
        self._follows = any(each is not None for each in given)
        self._rotated = None if x.rotary_cos is None else allocator(x.q, x.q.shape)
        self._copies_q = x.rotary_cos is None and q.data_ptr() != x.q.data_ptr()
        self._refresh = planned.refresh.bind((1, 1, 1), hardware.current_stream(q.device))
        self._launches: list[tuple] = []

        self._copies = q.new_empty((_PASSES, 3, sizes.seqs + 1), dtype=torch.int32)  # Of the lengths.
        self._unread = address(self._copies)
        self._ranges = q.new_empty((sizes.tokens, 2), dtype=torch.int32) if spec.key_ranges else self._copies
        self._sequences = self._describe(spec, sizes, _densified(given)[3])

        fused, new_keys = is_fused(x, sizes), sizes.seqs * sizes.new
        rotated_queries = 0 if fused else sizes.tokens
        places = Places._make(q.new_empty(n, dtype=torch.int64) for n in (new_keys, new_keys, rotated_queries))
        reading = Reading(
            has_keys=int(given[1] is not None),
            cumulative=int(x.cu_seqlens_k is not None),
            cached=sizes.cached,
            new=sizes.new,
            capacity=sizes.capacity,
            query_step=sizes.query_step,
            cache_rows=x.k.shape[-3],
            rotated_queries=rotated_queries,
        )
        self._fixed = (reading, Written._make(map(address, places)))
        appended = (x, sizes, options.rotary_interleaved, places, None if x.rotary_cos is None else q)
        self._append = None if x.new_k is None else _append.bind(*appended)

    def _describe(self, spec: Spec, sizes: Sizes, table: torch.Tensor | None) -> list[Sequences]:
        """The batch as each pass's scheduler reads it, from its own copy of the lengths."""
        if table is not None:
            row_stride, extent = table.stride(0), table.shape[1:].numel()
        else:
            row_stride, extent = (-1, MAX_INDEX) if spec.kv == "ragged" else (0, MAX_INDEX - NO_BOUND)
        sequences = partial(
            Sequences,
            page_map=self._unread,
            size=sizes.seqs,
            q_len=sizes.queries,
            max_tokens=sizes.tokens,
            row_stride=row_stride,
            table_rows=0,
            extent=extent,
            page_size=spec.page_size or 0,
            key_ranges=address(self._ranges),
            tree_mask=self._unread,
            has_key_ranges=int(spec.key_ranges),
            mask_rows=sizes.tokens,
        )
        rows = [*map(address, self._copies.flatten(0, 1))]
        return [sequences(cu_seqlens_q=rows[i], kv_lens=rows[i + 1], bases=rows[i + 2]) for i in (0, 3)]

    def _take_plan(self) -> None:
        recorded = zip(self._sequences, self._planned.schedules(self._sequences[0], self._bounds), strict=False)
        self._launches = [unnamed((*self._fixed, sequences, *rest)) for sequences, rest in recorded]

    def __call__(self, x: Inputs, out: torch.Tensor) -> torch.Tensor | None:
        """The hot path. The kernels take only addresses, so q and `out` keep the caller's shapes."""
        stale = self._planned.owner is not self._token
        if stale or self._follows:
            if stale:
                self._take_plan()
            given = _given(x) if self._all_dense else _densified(_given(x))
            pointers = tuple([self._unread if each is None else address(each) for each in given])
            for rest in self._launches:
                self._refresh(Given(*pointers) if INTERPRETED else pointers, int(stale), *rest)
            self._planned.owner = self._token
        q, slopes = x.q.flatten(0, -3) if self._copies_q else x.q, x.alibi_slopes
        if self._append is not None:
            rotated = None if self._rotated is None else self._rotated(q)
            self._append(x, rotated)
            q = q if rotated is None else rotated
        return self._run(q, x.k, x.v, out, NO_EXTRAS if slopes is None else Extras(slopes.contiguous()))[1]
