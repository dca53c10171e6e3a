"""Bands that no window describes: chunks, image spans, a prefix that attends both ways, and packed sequences."""

from typing import NamedTuple

import numpy as np
import torch

from attnhub.core.batch import Batch
from attnhub.integrations.transformers._band import CAUSAL, OPEN, Band, Windowed, aligns


class Ranges(NamedTuple):
    """Query i of sequence b sees the keys from `first[b, i]` to before `end[b, i]`, and none if that is empty."""

    first: np.ndarray
    end: np.ndarray

    def within(self, first: np.ndarray | int, end: np.ndarray | int) -> "Ranges":
        return Ranges(np.maximum(self.first, first), np.minimum(self.end, end))

    def same_keys(self, other: "Ranges") -> bool:
        both_empty = (self.first >= self.end) & (other.first >= other.end)
        return bool((both_empty | ((self.first == other.first) & (self.end == other.end))).all())

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first key that each sequence sees, and one past its last. Both are 0 if it sees none."""
        sees = self.first < self.end
        ends = self.end.max(1, where=sees, initial=0)
        return np.minimum(self.first.min(1, where=sees, initial=ends.max()), ends), ends


def band_of(ranges: Ranges, first: int, keys: int, device: torch.device) -> Band:
    """The simplest band for these ranges, since more backends take it. `first` is the first query's position."""
    (starts, ends), queries, sees = ranges.runs(), ranges.first.shape[1], ranges.first < ranges.end
    runs, p = Ranges(starts[:, None], ends[:, None]), first + np.arange(queries)
    left, right = (int(x.max(where=sees, initial=0)) for x in (p - ranges.first, ranges.end - 1 - p))
    for window in (OPEN, CAUSAL, (left, right)):
        seen = runs.within(0 if window[0] < 0 else p - window[0], keys if window[1] < 0 else p + window[1] + 1)
        if aligns(ends, first, queries, window) and ranges.same_keys(seen):
            return Windowed.on_host(starts, ends, first, queries, keys, window, device)
    return Ranged(ranges, first, keys, device)


class Ranged(Band):
    """Runs with `key_ranges`, or with `attention_chunk` where that says the same."""

    def __init__(self, ranges: Ranges, first: int, keys: int, device: torch.device) -> None:
        size, queries = ranges.first.shape
        super().__init__(size, queries, keys, device)
        self._ranges, self._first, pairs = ranges, first, np.stack(ranges, -1)
        self._limits = torch.from_numpy(pairs.astype(np.int32)).to(device, non_blocking=True)
        self._is_causal = bool((ranges.end <= np.arange(keys - queries, keys) + 1).all())
        starts, ends = ranges.runs()
        chunk = self._chunk(starts, ends)
        self.options = {"attention_chunk": chunk} if chunk else {"causal": False}
        self._batch = Batch.padded(
            q_lens=[self.queries] * self.size,
            kv_lens=ends - starts,
            kv_starts=starts if starts.any() else None,
            key_ranges=None if chunk else (pairs - starts[:, None, None]).reshape(-1, 2),
        )

    def _chunk(self, starts: np.ndarray, ends: np.ndarray) -> int | None:
        """The size of the causal chunks, counted from each run's start, that the ranges are."""
        chunk = int((self._ranges.end - self._ranges.first).max())
        p, start = ends[:, None] + np.arange(-self.queries, 0), starts[:, None]
        chunks = Ranges(np.maximum(p - (p - start) % chunk, start), p + 1)
        return chunk if self._ranges.same_keys(chunks) else None

    @property
    def is_causal(self) -> bool:
        return self._is_causal

    def limits(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._limits[..., :1], self._limits[..., 1:]

    def to(self, device: torch.device) -> Band:
        return Ranged(self._ranges, self._first, self.keys, device)

    def last(self, queries: int) -> Band:
        ranges = Ranges(self._ranges.first[:, -queries:], self._ranges.end[:, -queries:])
        return band_of(ranges, self._first + self.queries - queries, self.keys, self.device)
