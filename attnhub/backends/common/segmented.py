"""For libraries that plan on the host and reject empty sequences or large batches: one step as several calls."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from attnhub.backends.base import Result
from attnhub.backends.common.vendor import VendorBackend
from attnhub.core.spec import MAX_INDEX, MAX_SEQS, Spec
from attnhub.core.step import Step, offsets
from attnhub.core.support import Refusal, Support
from attnhub.core.tensors import Extras


class Segment(NamedTuple):
    """Sequences that all have queries and keys, and whose rows of q (and of packed K and V) adjoin."""

    rows: slice
    keys: slice  # Of packed K and V; everything for a paged cache.
    q_lens: np.ndarray
    kv_lens: np.ndarray  # Without the whole pages left of a sliding window, which `page_table` leaves out too.
    page_table: torch.Tensor | None


def segments(step: Step, max_seqs: int, max_pages: int) -> Iterator[Segment]:
    """As few segments as the limits allow: nearly always one. A shared page counts toward `max_pages` at each use."""
    page_size, mask = step.spec.page_size, step.spec.mask
    live = np.flatnonzero((step.host_q_lens > 0) & (step.host_kv_lens > 0))
    q_lens, kv_lens = step.host_q_lens[live], step.host_kv_lens[live]
    rows, keys = offsets(step.host_q_lens)[live], offsets(step.host_kv_lens)[live]
    gaps = rows[1:] != (rows + q_lens)[:-1]
    skipped = pages = np.zeros_like(live)
    if page_size:
        if mask.hides_past and mask.is_window:  # Dropping pages shifts positions, which only a window allows.
            skipped = mask.first_live_key(q_lens, kv_lens) // page_size
            kv_lens = kv_lens - skipped * page_size
        pages = -(-kv_lens // page_size)
    else:
        gaps |= keys[1:] != (keys + kv_lens)[:-1]
    pages_before, start = offsets(pages), 0
    for run_end in (*(np.flatnonzero(gaps) + 1), len(live)):
        while start < run_end:
            fits = np.searchsorted(pages_before, pages_before[start] + max_pages, side="right") - 1
            part = slice(start, min(run_end, start + max_seqs, max(fits, start + 1)))
            yield Segment(
                rows=_span(rows[part], q_lens[part]),
                keys=slice(None) if page_size else _span(keys[part], kv_lens[part]),
                q_lens=q_lens[part],
                kv_lens=kv_lens[part],
                page_table=_table(step, live[part], skipped[part], int(pages[part].max())) if page_size else None,
            )
            start = part.stop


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
    """Calls `attend` once per segment, on contiguous tensors. Its rows need "host_lens" and the "empty_rows" repair."""

    max_seqs: ClassVar[int] = MAX_SEQS
    pool_bounds_pages: ClassVar[bool] = False  # Whether a call may list no more pages than the cache has.

    @classmethod
    def refuse_cache(cls, spec: Spec, row: Support, k: torch.Tensor, v: torch.Tensor) -> Refusal | None:
        if spec.kv == "paged" and not (k.is_contiguous() and v.is_contiguous()):
            return Refusal("needs contiguous K and V caches", "allocate them apart, or as one [2, pages, ...] tensor")
        return None

    def arguments(self, step: Step, segment: Segment) -> dict[str, Any]:
        """The library's keywords for a segment. Built once per step."""
        raise NotImplementedError

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, arguments: dict[str, Any]) -> Result:
        """One call of the library: the output, and the LSE `[rows, Hq]` if the spec asks for it."""
        raise NotImplementedError

    def update(self, step: Step) -> None:
        self._step = step.live
        self._calls: dict[int, list[tuple[Segment, dict[str, Any]]]] = {}  # By `max_pages`, which depends on K.

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        max_pages = len(k) if self.pool_bounds_pages and self.spec.page_size else MAX_INDEX
        if max_pages not in self._calls:
            parts = segments(self._step, self.max_seqs, max_pages)
            self._calls[max_pages] = [(part, self.arguments(self._step, part)) for part in parts]
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if self.spec.return_lse else None
        for part, arguments in self._calls[max_pages]:
            queries, keys, values = (x.contiguous() for x in (q[part.rows], k[part.keys], v[part.keys]))
            result = self.attend(queries, keys, values, arguments)
            if len(result[0]) == len(q):
                return result
            out[part.rows] = result[0]
            if lse is not None and result[1] is not None:
                lse[part.rows] = result[1]
        return out, lse
