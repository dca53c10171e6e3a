"""Divides a step into sub-batches: sequences of about one shape, which are computed as one dense batch.

A sub-batch's sequences have the same number of live queries. Their live keys are aligned at the right, in *columns*
that count from the longest sequence's first. A shorter one is padded at the left with copies of its own first live key,
so no unused slot is ever read, and no sequence meets another's data.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from attnhub.backends.torch.memory import CacheRows
from attnhub.backends.torch.queries import NEAREST, QueryKeys, SubBatchKeys
from attnhub.core import hardware
from attnhub.core.step import Step, offsets

VECTOR = 16  # Keys per SIMD vector in torch's fused CPU attention. It takes any remainder one key at a time.
# On the CPU, from this many elements a sequence costs more to gather than to read in place in a call of its own. With
# fewer than `_MANY` sequences of its shape, batching saves few calls, and the threshold is a quarter of this.
_IN_PLACE, _MANY = 1 << 14, 16
_KEPT_ADDRESSES = 1 << 19  # These (4 MB) are kept for a whole step, however small the cache.


class Spans(NamedTuple):
    """For each sequence: its live queries, which see some key, and its live keys, which some query sees."""

    seq: np.ndarray
    row: np.ndarray  # The first live query's row of q.
    queries: np.ndarray
    start: np.ndarray  # The first live key: a position in a paged sequence, else a row of the cache.
    keys: np.ndarray


def spans_of(step: Step, own: QueryKeys | None = None) -> Spans:
    """With the queries' `own` keys, all of a sequence's queries count as live if one is."""
    q_lens, kv_lens = step.host_q_lens, step.host_kv_lens
    mask = step.spec.mask
    if own is None:
        queries, first, end = mask.live_queries(q_lens, kv_lens), mask.first_live_key(q_lens, kv_lens), kv_lens
    else:
        queries, first, end = q_lens * (own.live_end > 0), own.live_first, own.live_end
    origin = offsets(kv_lens)[:-1] if step.spec.kv == "ragged" else step.host_kv_starts
    keys = (end - first) * (queries > 0)
    return Spans(
        seq=np.arange(step.size), row=offsets(q_lens)[1:] - queries, queries=queries, start=origin + first, keys=keys
    )


def locate(step: Step, seq: torch.Tensor, position: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The page and slot of keys counted as in `Spans.start`. A bad page map on the device stays within its tensors."""
    if not (page_size := step.spec.page_size):
        return seq if step.spec.kv == "padded" else torch.zeros_like(seq), position
    indices, indptr, _, extent = step.page_map
    column = position // page_size
    if indptr is None:
        page = indices[seq, column]
    else:
        page = indices[(indptr[seq] + column).clamp_(0, extent - 1)] if extent else torch.zeros_like(column)
    return page.long(), position - column * page_size


class ColumnOffsets(NamedTuple):
    """For each sequence, the absolute position of column 0."""

    host: np.ndarray
    device: torch.Tensor


class SubBatch(NamedTuple):
    """`size` sequences of `queries` queries and, padding included, `keys` keys."""

    size: int
    queries: int
    keys: int
    row: int  # The first of its consecutive rows: of q, or with `gathers_q`, of `Schedule.gathered_rows`.
    page: int | None  # For one sequence that is read in place, its page of `CacheRows.view`. None if keys are gathered.
    start: int  # The first key's slot in that page, or else its index in `Schedule.addresses`.
    width: int  # Addresses per sequence. Whole prompts fill a SIMD vector with their last key, which causality hides.
    gathers_q: bool = False
    padding: torch.Tensor | None = None  # `[size, 1]`: each sequence's columns before its first key.
    offsets: ColumnOffsets | None = None  # Left out if the mask is a window, which takes columns as positions.
    own: SubBatchKeys | None = None  # With `key_ranges` or `tree_mask`, it stands for all masks, and for `offsets`.


def _bucket(keys: np.ndarray) -> np.ndarray:
    """Lengths that round up to the same value are padded to one length, which adds at most a quarter, or 7 keys."""
    multiple = np.maximum(1 << np.maximum(np.frexp(keys)[1] - 3, 0), 8)
    return -(-keys // multiple) * multiple


class Schedule:
    """The sub-batches of the sequences that have work, each with about `budget` elements of q and of K at most.

    Index tensors are made for all sub-batches at once, since a small operator costs as much as a short sequence.
    """

    def __init__(self, step: Step, spans: Spans, budget: int, own: QueryKeys | None = None) -> None:
        self._step = step
        self._addresses: dict[tuple, tuple[range, torch.Tensor]] = {}  # The latest found, by the cache's strides.
        self._gathered_keys = 0
        self._seqs: np.ndarray  # The sequences, in the order of the sub-batches.
        self._device_seqs: torch.Tensor | None = None
        self._pass_size = max(budget // 8, 1)  # Addresses found at once. Each takes about 80 bytes of temporaries.
        self.subs: list[SubBatch] = []
        self.prepared: dict[tuple, list] = {}  # What `Router` derives from the sub-batches, kept for the step.
        self.gathered_rows: torch.Tensor | None = None  # q's rows for the sub-batches whose own are not consecutive.
        live = np.flatnonzero(spans.queries)
        if len(live):
            buckets = _bucket(spans.keys[live])
            order = np.lexsort((spans.keys[live], buckets, spans.queries[live]))
            spans = Spans(*np.stack(spans)[:, live[order]])
            edges = np.flatnonzero(np.diff(spans.queries) | np.diff(buckets[order])) + 1
            self._divide(spans, [0, *edges.tolist(), len(live)], budget)
            self._seqs = spans.seq
            if own is not None:
                self._add_own_keys(spans, own)
            elif not step.spec.mask.is_window:
                self._add_offsets(step.host_kv_lens[spans.seq])

    def _divide(self, spans: Spans, edges: list[int], budget: int) -> None:
        """`spans` is sorted, and between two `edges` its sequences are close enough in shape to share a sub-batch."""
        step, spec = self._step, self._step.spec
        seq, row, queries, start, keys = (field.tolist() for field in spans)
        # Rounding may depend on alignment, which varies for a view but not for a copy.
        viewable = spec.kv != "paged" and not spec.batch_invariant
        # For each gathered sequence: its sub-batch's `keys` and `width`, and its rows in `gathered_rows`.
        columns, widths, moved = np.zeros((3, len(seq)), np.int64)
        key_count = row_count = 0
        padded = []
        for low, high in itertools.pairwise(edges):
            count = queries[low]
            elements = max(count * spec.q_heads, keys[high - 1] * spec.kv_heads) * max(spec.head_dim, spec.value_dim)
            large = step.device.type == "cpu" and elements >= (_IN_PLACE if high - low >= _MANY else _IN_PLACE // 4)
            alone = spec.batch_invariant or (viewable and large)
            most = 1 if alone else max(1, budget // elements)
            for at in range(low, high, most):  # This may run once per sequence, so structs are built by position.
                end = min(at + most, high)
                size, longest = end - at, keys[end - 1]
                if viewable and size == 1:
                    page = seq[at] if spec.kv == "padded" else 0
                    self.subs.append(SubBatch(1, count, longest, row[at], page, start[at], longest))
                    continue
                gathers_q = row[at:end] != list(range(row[at], row[at] + count * size, count))
                if keys[at] < longest:
                    padded.append((len(self.subs), slice(at, end)))
                first_row = row_count if gathers_q else row[at]
                width = -(-longest // VECTOR) * VECTOR if 1 < count == keys[at] == longest else longest
                self.subs.append(SubBatch(size, count, longest, first_row, None, key_count, width, gathers_q))
                columns[at:end], widths[at:end], moved[at:end] = longest, width, count * gathers_q
                key_count, row_count = key_count + size * width, row_count + size * count * gathers_q
        if row_count:
            rows = np.repeat(spans.row - offsets(moved)[:-1], moved) + np.arange(row_count)
            self.gathered_rows = step.upload(rows).long()
        if key_count:
            self._gathered_keys = key_count
            ends, padding = np.cumsum(widths), columns - spans.keys
            fields = [ends, spans.seq, spans.start, spans.keys - 1, ends - widths + padding, padding]
            self._table = step.upload(np.stack(fields)).long()  # `_find` reads all but the last.
            for index, members in padded:
                self.subs[index] = self.subs[index]._replace(padding=self._table[-1, members, None])

    def _add_offsets(self, kv_lens: np.ndarray) -> None:
        """`kv_lens` is in the order of the sub-batches. The upload happens here, since a layer may be captured."""
        sizes = [sub.size for sub in self.subs]
        host = kv_lens - np.repeat([sub.keys for sub in self.subs], sizes)
        parts = zip(self.subs, np.split(host, np.cumsum(sizes)[:-1]), self._step.upload(host).split(sizes), strict=True)
        self.subs = [sub._replace(offsets=ColumnOffsets(host=own, device=device)) for sub, own, device in parts]

    def _add_own_keys(self, spans: Spans, own: QueryKeys) -> None:
        """`spans` is in the order of the sub-batches."""
        step, starts = self._step, offsets(spans.queries)
        rows = np.repeat(spans.row - starts[:-1], spans.queries) + np.arange(starts[-1])
        columns = np.repeat([sub.keys for sub in self.subs], [sub.size for sub in self.subs])
        host = np.ascontiguousarray(own.table[:, rows])
        host[:NEAREST] -= np.repeat(own.live_end[spans.seq] - columns, spans.queries)
        device, bits, at = step.upload(host), None if own.bits is None else step.upload_int64(own.bits[rows]), 0
        for index, sub in enumerate(self.subs):
            part, shape = slice(at, at := at + sub.size * sub.queries), (sub.size, 1, sub.queries, 1, 1)
            keys = SubBatchKeys(
                host=host[:, part].reshape(-1, sub.size, sub.queries),
                device=device[:, part].unflatten(1, shape),
                bits=None if bits is None else bits[part].view(shape),
            )
            self.subs[index] = sub._replace(own=keys)

    def by_sub_batch(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each sub-batch's rows of `x`, which has one per sequence. What is uploaded in a capture is not kept."""
        if (seqs := self._device_seqs) is None:
            seqs = self._step.upload(self._seqs)
            self._device_seqs = None if hardware.capturing(self._step.device) else seqs
        return x.index_select(0, seqs).split([sub.size for sub in self.subs])

    def keeps_addresses(self, cache: CacheRows) -> bool:
        """Whether the step's addresses are few enough to keep. With shared pages they can outgrow the cache itself."""
        if self._gathered_keys <= _KEPT_ADDRESSES:
            return True
        row, elements = cache.view.shape[2:].numel(), cache.runs.length * cache.runs.width
        if self._gathered_keys * row <= 2 * elements:  # Little is shared. The factor allows for padding.
            return True
        index_bytes = 8 * self._gathered_keys * row // cache.runs.width  # An int64 for each run of each key.
        return index_bytes <= elements * cache.view.element_size() // 8

    def addresses(self, cache: CacheRows, first: int, count: int) -> torch.Tensor:
        """The cache addresses of `count` keys from `first` on, numbering all gathered sub-batches' keys in order.

        Layers whose caches have equal strides share them.
        """
        key, last = (cache.view.shape[0], cache.runs.page_stride, cache.runs.slot_stride), first + count
        known, found = self._addresses.get(key, (range(0), None))
        if found is None or first < known.start or last > known.stop:
            if hardware.capturing(self._step.device):
                return self._find(cache, range(first, last))
            known = range(self._gathered_keys)
            if not self.keeps_addresses(cache):
                known = known[first - first % self._pass_size : last + -last % self._pass_size]
            found = self._find(cache, known)
            self._addresses[key] = known, found
        return found[first - known.start : last - known.start]

    def _find(self, cache: CacheRows, keys: range) -> torch.Tensor:
        if len(keys) > self._pass_size:
            found = self._table.new_empty(len(keys))
            for at in range(0, len(keys), self._pass_size):
                found[at : at + self._pass_size] = self._find(cache, keys[at : at + self._pass_size])
            return found
        index = torch.arange(keys.start, keys.stop, device=self._step.device)
        owner = torch.searchsorted(self._table[0], index, right=True)
        seq, start, last, first = (self._table[field].index_select(0, owner) for field in (1, 2, 3, 4))
        position = index.sub_(first).clamp_(min=0).minimum(last).add_(start)
        return cache.address(*locate(self._step, seq, position))
