"""Divides a step into groups: sequences of one shape that are computed together.

A group's sequences have the same number of queries. Their keys are aligned at the right, so that one mask serves all,
and a shorter sequence is padded at the left with copies of its own first key. No unused slot is ever read, and no
sequence meets another's data.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from attnhub import hardware
from attnhub.backends.torch.memory import Rows
from attnhub.step import Step, offsets

_ALONE = 1 << 17  # Elements from which copying a sequence into a group costs more than a call of its own.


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


@dataclass
class Group:
    """`size` sequences of `queries` queries and, padding included, `keys` keys."""

    step: Step
    size: int
    queries: int
    keys: int
    rows: int | torch.Tensor  # The first of consecutive rows of q, or else all of them as `[size, queries]`.
    padding: torch.Tensor | None  # `[size, 1]`
    place: tuple[int, int] | None  # The page and slot from which the keys lie in order, if they do.
    seq: torch.Tensor
    start: torch.Tensor
    _addresses: dict[tuple, torch.Tensor] = field(default_factory=dict)

    def read(self, cache: Rows, first: int, last: int) -> torch.Tensor:
        """Keys `first` to `last` as `[size, keys, Hkv, D]`: a view if they lie in order, else a copy."""
        if self.place is None:
            address = self._address(cache)
            return cache.read(address if last - first == self.keys else address[:, first:last])
        page, slot = self.place
        return cache.view[page : page + self.size, slot + first : slot + last]

    def _address(self, cache: Rows) -> torch.Tensor:
        key = (len(cache.view), cache.runs.page_stride, cache.runs.slot_stride)
        if key in self._addresses:
            return self._addresses[key]
        position = torch.arange(self.keys, device=self.step.device)
        if self.padding is not None:
            position = (position - self.padding).clamp_(min=0)
        address = cache.address(*locate(self.step, self.seq, position + self.start))
        if not hardware.capturing(self.step.device):
            self._addresses[key] = address
        return address


def _bucket(keys: np.ndarray) -> np.ndarray:
    """Round up by a quarter at most, or to a multiple of 8."""
    unit = np.maximum(1 << np.maximum(np.frexp(keys)[1] - 3, 0), 8)
    return -(-keys // unit) * unit


def groups_of(step: Step, spans: Spans, budget: int) -> list[Group]:
    """Group the sequences that have work, so that a group's queries and its keys have about `budget` elements."""
    spec = step.spec
    live = np.flatnonzero(spans.queries)
    if not len(live):
        return []
    buckets = _bucket(spans.keys)
    order = live[np.lexsort((spans.keys[live], buckets[live], spans.queries[live]))]
    seq, row, queries, start, keys = (column[order] for column in spans)
    table = step.upload(np.stack([seq, row, start, keys])).long()[..., None]
    edges = np.flatnonzero(np.diff(queries) | np.diff(buckets[order])) + 1
    groups = []
    for low, high in zip([0, *edges.tolist()], [*edges.tolist(), len(order)], strict=True):
        count, longest = int(queries[low]), int(keys[high - 1])
        elements = max(count * spec.q_heads, longest * spec.kv_heads) * max(spec.head_dim, spec.value_dim)
        alone = spec.batch_invariant or (spec.kv != "paged" and elements >= _ALONE and step.device.type == "cpu")
        size = 1 if alone else max(1, budget // elements)
        for at in range(low, high, size):
            end = min(at + size, high)
            width, many = int(keys[end - 1]), end - at > 1
            seqs, rows, starts, lengths = table[:, at:end]
            scattered = many and (np.diff(row[at:end]) != count).any()
            in_place = not (many or spec.kv == "paged" or spec.batch_invariant)  # A copy's alignment never varies.
            groups.append(
                Group(
                    step,
                    end - at,
                    count,
                    width,
                    rows + torch.arange(count, device=step.device) if scattered else int(row[at]),
                    width - lengths if keys[at] < width else None,
                    (int(seq[at]) if spec.kv == "padded" else 0, int(start[at])) if in_place else None,
                    seqs,
                    starts,
                )
            )
    return groups
