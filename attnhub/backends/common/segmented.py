"""For libraries that plan on the host and reject empty sequences or large batches: one step as several calls."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common.vendor import VendorBackend
from attnhub.core.spec import MAX_INDEX, MAX_SEQS, Spec
from attnhub.core.step import Step, offsets
from attnhub.core.support import Refusal, Support
from attnhub.core.tensors import Extras


class Segment(NamedTuple):
    """Sequences that all have queries and keys, and whose rows of q (and of ragged K and V) adjoin."""

    rows: slice
    keys: slice | tuple[torch.Tensor, torch.Tensor]  # Indexing by it packs K and V. A paged cache is kept whole.
    q_lens: np.ndarray
    kv_lens: np.ndarray  # Without the keys, or whole pages, left of a sliding window. The other fields omit them too.
    page_table: torch.Tensor | None


def segments(step: Step, max_seqs: int, max_pages: int) -> Iterator[Segment]:
    """As few segments as the limits allow: nearly always one. A shared page counts toward `max_pages` at each use."""
    page_size, mask, ragged = step.spec.page_size, step.spec.mask, step.spec.kv == "ragged"
    live = np.flatnonzero((step.host_q_lens > 0) & (step.host_kv_lens > 0))
    q_lens, kv_lens = step.host_q_lens[live], step.host_kv_lens[live]
    rows, keys = offsets(step.host_q_lens)[live], offsets(step.host_kv_lens)[live]
    gaps = rows[1:] != (rows + q_lens)[:-1]
    skipped = pages = np.zeros_like(live)
    if ragged:
        gaps |= keys[1:] != (keys + kv_lens)[:-1]
    elif mask.hides_past and mask.is_window:  # Dropping keys shifts positions, which only a window allows.
        skipped = mask.first_live_key(q_lens, kv_lens) // (page_size or 1)
        kv_lens = kv_lens - skipped * (page_size or 1)
    if page_size:
        pages = -(-kv_lens // page_size)
    pages_before, start = offsets(pages), 0
    for run_end in (*(np.flatnonzero(gaps) + 1), len(live)):
        while start < run_end:
            fits = np.searchsorted(pages_before, pages_before[start] + max_pages, side="right") - 1
            part = slice(start, min(run_end, start + max_seqs, max(fits, start + 1)))
            index: slice | tuple[torch.Tensor, torch.Tensor] = slice(None)
            if ragged:
                index = _span(keys[part], kv_lens[part])
            elif not page_size:
                index = entries(step, live[part], step.host_kv_starts[live[part]] + skipped[part], kv_lens[part])
            yield Segment(
                rows=_span(rows[part], q_lens[part]),
                keys=index,
                q_lens=q_lens[part],
                kv_lens=kv_lens[part],
                page_table=_table(step, live[part], skipped[part], int(pages[part].max())) if page_size else None,
            )
            start = part.stop


def entries(step: Step, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """An index that takes `counts[i]` entries of row `rows[i]` from `starts[i]` on, one run after another."""
    columns = np.arange(counts.sum()) + np.repeat(starts - offsets(counts)[:-1], counts)
    both = step.upload(np.stack([np.repeat(rows, counts), columns])).long()
    return both[0], both[1]


def _span(starts: np.ndarray, lengths: np.ndarray) -> slice:
    return slice(int(starts[0]), int(starts[-1] + lengths[-1]))


def _table(step: Step, seqs: np.ndarray, skipped: np.ndarray, width: int) -> torch.Tensor:
    table = step.page_table
    if len(seqs) < len(table):
        table = table.index_select(0, step.upload(seqs))
    if skipped.any():
        columns = step.upload(skipped)[:, None].long() + torch.arange(width, device=table.device)
        table = table.gather(1, columns.clamp_(max=table.shape[1] - 1))
    return table


class SegmentedBackend(VendorBackend):
    """Calls `attend` once per segment, on contiguous tensors. Its rows need "host_lens" and the "empty_rows" repair.

    The library sees packed keys or an NHD cache. A padded cache's live keys are copied into packed form. An HND cache
    is an NHD one with a single head and `kv_heads` times the pages, so every sequence is passed once for each KV head.
    """

    max_seqs: ClassVar[int] = MAX_SEQS
    pool_bounds_pages: ClassVar[bool] = False  # Whether a call may list no more pages than the cache has.

    @classmethod
    def refuse_cache(cls, spec: Spec, row: Support, k: torch.Tensor, v: torch.Tensor) -> Refusal | None:
        if spec.kv == "paged" and not (k.is_contiguous() and (v.is_contiguous() or "value_in_key" in row.needs)):
            return Refusal("needs contiguous K and V caches", "allocate them apart, or as one [2, pages, ...] tensor")
        return None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.copies = self.spec.kv_heads if self.spec.layout == "HND" else 1

    def arguments(self, step: Step, segment: Segment) -> dict[str, Any]:
        """The library's keywords for a segment. Built once per step."""
        raise NotImplementedError

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, arguments: dict[str, Any]) -> Result:
        """One call of the library: the output, and the LSE `[rows, Hq]` if the spec asks for it."""
        raise NotImplementedError

    def update(self, step: Step) -> None:
        self.step = step.live
        self._calls: dict[int, list[tuple[Segment, dict[str, Any]]]] = {}  # By `max_pages`, which depends on K.

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        max_pages = len(k) if self.pool_bounds_pages and self.spec.page_size else MAX_INDEX
        if max_pages not in self._calls:
            parts = segments(self.step, self.max_seqs // self.copies, max_pages)
            self._calls[max_pages] = [(part, self.arguments(self.step, _by_head(part, self.copies))) for part in parts]
        if self.spec.layout == "HND":
            k, v = (x.flatten(0, 1)[:, :, None] for x in (k, v))
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if self.spec.return_lse else None
        for part, arguments in self._calls[max_pages]:
            keys, values = (k, v) if self.spec.page_size else (k[part.keys].contiguous(), v[part.keys].contiguous())
            part_out, part_lse = self.attend(_heads_to_rows(q[part.rows], self.copies), keys, values, arguments)
            part_out = _rows_to_heads(part_out, self.copies)
            part_lse = None if part_lse is None else _rows_to_heads(part_lse, self.copies)
            if len(part_out) == len(q):
                return part_out, part_lse
            out[part.rows] = part_out
            if lse is not None and part_lse is not None:
                lse[part.rows] = part_lse
        return out, lse


def _by_head(segment: Segment, copies: int) -> Segment:
    """The segment's sequences once for each of `copies` KV heads, whose pages are interleaved."""
    if copies == 1 or (table := segment.page_table) is None:
        return segment
    heads = torch.arange(copies, dtype=torch.int32, device=table.device)
    return segment._replace(
        q_lens=np.tile(segment.q_lens, copies),
        kv_lens=np.tile(segment.kv_lens, copies),
        page_table=(table * copies + heads[:, None, None]).flatten(0, 1),
    )


def _heads_to_rows(x: torch.Tensor, copies: int) -> torch.Tensor:
    """`[T, copies * G, ...]` as a contiguous `[copies * T, G, ...]`."""
    return (x if copies == 1 else x.unflatten(1, (copies, -1)).transpose(0, 1).flatten(0, 1)).contiguous()


def _rows_to_heads(x: torch.Tensor, copies: int) -> torch.Tensor:
    return (x if copies == 1 else x.unflatten(0, (copies, -1)).transpose(0, 1).flatten(1, 2)).contiguous()
