"""Divides a step into groups: sequences of one shape that are computed together.

A group's sequences have the same number of queries. Their keys are aligned at the right, so that one mask serves all,
and a shorter sequence is padded at the left with copies of its own first key. No unused slot is ever read, and no
sequence meets another's data.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from attnhub.backends.torch.memory import Rows
from attnhub.core import hardware
from attnhub.core.step import Step, offsets

VECTOR = 16  # torch's CPU attention takes what is left of the keys after its last whole vector one at a time.
_ALONE = 1 << 14  # Elements from which copying a sequence into a large group costs more than a call of its own.
_KEPT = 1 << 19  # Keys whose addresses are kept for a whole step, however small the cache.


class Spans(NamedTuple):
    """For each sequence: the queries that see a key, and the keys that are seen."""

    seq: np.ndarray
    row: np.ndarray
    queries: np.ndarray
    start: np.ndarray  # The first key: a position in a paged sequence, else a row of the cache.
    keys: np.ndarray


def spans_of(step: Step) -> Spans:
    q_lens, kv_lens = step.host_q_lens, step.host_kv_lens
    left, right = step.spec.window
    queries = (q_lens if right < 0 else np.minimum(q_lens, kv_lens + right)) * (kv_lens > 0)
    first = np.zeros_like(kv_lens) if left < 0 else np.maximum(kv_lens - q_lens - left, 0)
    origin = offsets(kv_lens)[:-1] if step.spec.kv == "ragged" else step.host_kv_starts
    keys = (kv_lens - first) * (queries > 0)
    return Spans(np.arange(step.size), offsets(q_lens)[1:] - queries, queries, origin + first, keys)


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


class Group(NamedTuple):
    """`size` sequences of `queries` queries and, padding included, `keys` keys."""

    size: int
    queries: int
    keys: int
    row: int  # The first of its consecutive rows: of q, or if `sorted`, of `Schedule.rows`.
    sorted: bool
    page: int | None  # The page in which a lone sequence's keys lie in order, if they do.
    start: int  # The first key's slot in that page, or else its place in `Schedule.addresses`.
    width: int  # Keys held for each sequence. Whole prompts may repeat their last, which the causal mask hides.
    padding: torch.Tensor | None  # `[size, 1]`


def _bucket(keys: np.ndarray) -> np.ndarray:
    """Round up by a quarter at most, or to a multiple of 8."""
    unit = np.maximum(1 << np.maximum(np.frexp(keys)[1] - 3, 0), 8)
    return -(-keys // unit) * unit


class Schedule:
    """The groups of the sequences that have work, each with about `budget` elements of q and of K at most.

    Index tensors are made for all groups at once, since a small operator costs as much as a short sequence.
    """

    def __init__(self, step: Step, spans: Spans, budget: int) -> None:
        self._step = step
        self._addresses: dict[tuple, tuple[range, torch.Tensor]] = {}  # The latest found, by the cache's strides.
        self._copied = 0  # Keys of the groups that are copied.
        self._block = max(budget // 8, 1)  # Addresses found at once. Each takes about 80 bytes of temporaries.
        self.groups: list[Group] = []
        self.prepared: dict[tuple, list] = {}  # What others derive from the groups, for as long as the step lasts.
        self.rows: torch.Tensor | None = None  # q's rows for the groups whose own are not consecutive.
        live = np.flatnonzero(spans.queries)
        if len(live):
            buckets = _bucket(spans.keys[live])
            order = np.lexsort((spans.keys[live], buckets, spans.queries[live]))
            spans = Spans(*np.stack(spans)[:, live[order]])
            edges = np.flatnonzero(np.diff(spans.queries) | np.diff(buckets[order])) + 1
            self._divide(spans, [0, *edges.tolist(), len(live)], budget)

    def _divide(self, spans: Spans, edges: list[int], budget: int) -> None:
        step, spec = self._step, self._step.spec
        seq, row, queries, start, keys = (column.tolist() for column in spans)
        viewable = spec.kv != "paged" and not spec.batch_invariant  # A copy's alignment never varies.
        aligned, widths, moved = np.zeros((3, len(seq)), np.int64)  # For each sequence: `keys`, `width`, sorted rows.
        copied_keys = sorted_rows = 0
        padded = []
        for low, high in itertools.pairwise(edges):
            count = queries[low]
            elements = max(count * spec.q_heads, keys[high - 1] * spec.kv_heads) * max(spec.head_dim, spec.value_dim)
            large = step.device.type == "cpu" and elements >= (_ALONE if high - low >= 16 else _ALONE // 4)
            alone = spec.batch_invariant or (viewable and large)
            most = 1 if alone else max(1, budget // elements)
            for at in range(low, high, most):
                end = min(at + most, high)
                size, width = end - at, keys[end - 1]
                if viewable and size == 1:
                    page = seq[at] if spec.kv == "padded" else 0
                    self.groups.append(Group(1, count, width, row[at], False, page, start[at], width, None))
                    continue
                apart = row[at:end] != list(range(row[at], row[at] + count * size, count))
                if keys[at] < width:
                    padded.append((len(self.groups), slice(at, end)))
                first = sorted_rows if apart else row[at]
                held = -(-width // VECTOR) * VECTOR if 1 < count == keys[at] == width else width
                self.groups.append(Group(size, count, width, first, apart, None, copied_keys, held, None))
                aligned[at:end], widths[at:end], moved[at:end] = width, held, count * apart
                copied_keys, sorted_rows = copied_keys + size * held, sorted_rows + size * count * apart
        if sorted_rows:
            self.rows = step.upload(np.repeat(spans.row - offsets(moved)[:-1], moved) + np.arange(sorted_rows)).long()
        if copied_keys:
            self._copied = copied_keys
            ends, padding = np.cumsum(widths), aligned - spans.keys
            columns = [spans.seq, spans.start, spans.keys - 1, ends, ends - widths + padding, padding]
            self._table = step.upload(np.stack(columns)).long()
            for index, members in padded:
                self.groups[index] = self.groups[index]._replace(padding=self._table[5, members, None])

    def keeps_addresses(self, cache: Rows) -> bool:
        """Whether all the step's addresses are small beside the cache. Sequences that share pages can have far more."""
        if self._copied <= _KEPT:
            return True
        row, elements = cache.view.shape[2:].numel(), cache.runs.total * cache.runs.width
        if self._copied * row <= 2 * elements:  # Little is shared. The factor allows for padding.
            return True
        index_bytes = 8 * self._copied * row // cache.runs.width  # An int64 for each run of each key.
        return index_bytes <= elements * cache.view.element_size() // 8

    def addresses(self, cache: Rows, first: int, count: int) -> torch.Tensor:
        """Where `count` keys lie, from the `first` of the copied groups' keys, which are counted end to end.

        Layers with the same strides share them.
        """
        key, last = (cache.view.shape[0], cache.runs.page_stride, cache.runs.slot_stride), first + count
        known, found = self._addresses.get(key, (range(0), None))
        if found is None or first < known.start or last > known.stop:
            if hardware.capturing(self._step.device):
                return self._find(cache, range(first, last))
            known = range(self._copied)
            if not self.keeps_addresses(cache):
                known = known[first - first % self._block : last + -last % self._block]
            found = self._find(cache, known)
            self._addresses[key] = known, found
        return found[first - known.start : last - known.start]

    def _find(self, cache: Rows, keys: range) -> torch.Tensor:
        if len(keys) > self._block:
            found = self._table.new_empty(len(keys))
            for at in range(0, len(keys), self._block):
                found[at : at + self._block] = self._find(cache, keys[at : at + self._block])
            return found
        index = torch.arange(keys.start, keys.stop, device=self._step.device)
        owner = torch.searchsorted(self._table[3], index, right=True)
        seq, start, last, first = (self._table[column].index_select(0, owner) for column in (0, 1, 2, 4))
        position = index.sub_(first).clamp_(min=0).minimum(last).add_(start)
        return cache.address(*locate(self._step, seq, position))
