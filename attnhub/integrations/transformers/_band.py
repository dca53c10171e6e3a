"""The masks that attnhub's kernels express, and running a layer under one.

Positions count from the first row of the K tensor that the layer gets.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from attnhub.api.attention import decode, prefill
from attnhub.core.batch import Batch
from attnhub.core.step import offsets

Window = tuple[int, int]  # Keys p - left to p + right, -1 being no bound.
OPEN, CAUSAL = (-1, -1), (-1, 0)


def mask_options(window: Window) -> dict[str, Any]:
    """A window as keywords of `prefill` and `decode`."""
    return {"causal": window[1] == 0, "window_size": None if window in (OPEN, CAUSAL) else window}


class _QueryGroup(NamedTuple):
    """Queries that share a window. `rows` is each one's row among all queries, or one past the last for padding."""

    batch: Batch
    window: Window
    rows: torch.Tensor


class Band:
    """A window around each query, over one unbroken run of keys per sequence. Built once per step and kind of layer.

    `bounds` is int32 `[3, B]` on the device: each run's start, its length, and the first query's position. `ragged`
    says that the queries of some sequence go on past its last key, as under right padding.
    """

    def __init__(self, bounds: torch.Tensor, queries: int, keys: int, window: Window, padded: bool) -> None:
        self.bounds, self.queries, self.keys, self.window, self.padded = bounds, queries, keys, window, padded
        self.options = mask_options(window)
        self.ragged = False
        self._batch: Batch | None = None  # For all queries at once; a ragged band has groups instead.
        self._groups: list[_QueryGroup] = []

    @classmethod
    def on_host(
        cls, starts: np.ndarray, ends: np.ndarray, first: int, queries: int, keys: int, window: Window, device: Any
    ) -> "Band":
        """Runs from `starts` to `ends`. Under a window, none may end after the last query, `first + queries - 1`."""
        lens = ends - starts
        bounds = torch.from_numpy(np.array([starts, lens, np.full_like(lens, first)], np.int32))
        band = cls(bounds.to(device, non_blocking=True), queries, keys, window, bool((lens < keys).any()))
        runs: dict[str, Any] = {"kv_lens": lens, "kv_starts": starts if starts.any() else None}
        band.ragged = window != OPEN and bool((ends[lens > 0] < first + queries).any())
        if band.ragged:
            band._groups = _group_queries(runs, ends - first, queries, window, first + queries, device)
        else:
            band._batch = Batch.padded(q_lens=None if queries == 1 else np.full_like(lens, queries), **runs)
        return band

    @classmethod
    def on_device(
        cls, size: int, first: int | torch.Tensor, queries: int, keys: int, window: Window, device: Any
    ) -> "Band":
        """Sequences with no padding, without reading `first`, which a static cache keeps on the device."""
        zeros = torch.zeros(size, dtype=torch.int32, device=device)
        lens = zeros + keys if window == OPEN else (zeros + first + queries).clamp(max=keys)
        band = cls(torch.stack([zeros, lens, zeros + first]).int(), queries, keys, window, False)
        band._batch = band._from_bounds()
        return band

    def to(self, device: torch.device) -> "Band":
        """The same mask for layers on another device."""
        band = Band(self.bounds.to(device), self.queries, self.keys, self.window, self.padded)
        band.ragged, band._groups = self.ragged, [each._replace(rows=each.rows.to(device)) for each in self._groups]
        if self._batch is not None:
            band._batch = self._batch if self._batch._meta.host_lens else band._from_bounds()
        return band

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The additive `[B, 1, queries, keys]` mask that eager attention would have got."""
        starts, lens, first = self.bounds[:, :, None, None, None]
        j = torch.arange(self.keys, device=first.device)
        p = first + torch.arange(self.queries, device=first.device)[:, None]
        left, right = self.window
        hidden = (j < starts) | (j >= starts + lens) | ((j < p - left) & (left >= 0)) | ((j > p + right) & (right >= 0))
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)

    def _from_bounds(self) -> Batch:
        lens = self.bounds[1]
        if self.queries == 1:
            return Batch.padded(kv_lens=lens)
        cu_seqlens_q = torch.arange(len(lens) + 1, dtype=torch.int32, device=lens.device) * self.queries
        return Batch.padded(kv_lens=lens, cu_seqlens_q=cu_seqlens_q, max_q_len=self.queries)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        """From `[B, H, tokens, D]` tensors to `[B, queries, Hq, Dv]`. K and V are read where they lie."""
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if (batch := self._batch) is None:
            return self._in_groups(q, k, v, options)
        if self.queries == 1:
            return decode(q.squeeze(2), k, v, batch, **self.options, **options).unsqueeze(1)
        out = prefill(q.transpose(1, 2).flatten(0, 1), k, v, batch, **self.options, **options)
        return out.view(q.shape[0], self.queries, q.shape[1], v.shape[3])

    def _in_groups(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        flat = q.transpose(1, 2).flatten(0, 1)
        out = q.new_zeros((len(flat) + 1, q.shape[1], v.shape[3]))
        for batch, window, rows in self._groups:
            out[rows] = prefill(flat[rows.clamp(max=len(flat) - 1)], k, v, batch, **mask_options(window), **options)
        return out[:-1].unflatten(0, (q.shape[0], self.queries))


def _group_queries(
    runs: dict[str, Any], ends: np.ndarray, queries: int, window: Window, span: int, device: Any
) -> list[_QueryGroup]:
    """Separate the queries up to each run's end from those past it. `ends` counts from the first query.

    attnhub aligns a sequence's last query with its last key, which holds for the first group. The second group, the
    right padding, sees all keys. Under a left bound of n it sees the last n, n - 1, ... 1 keys instead, which is what
    n aligned queries see under the window (0, -1).
    """
    left, inside = window[0], ends.clip(0, queries)
    beyond = (inside, queries - inside, OPEN)
    if 0 <= left < span - 1:
        beyond = (inside, np.where(inside < queries, ends + left - inside, 0).clip(min=0), (0, -1))
    groups = []
    for firsts, counts, seen in ((np.zeros_like(inside), inside, window), beyond):
        sequence = np.repeat(np.arange(len(counts)), counts)
        at = np.arange(len(sequence)) + (firsts - offsets(counts)[:-1])[sequence]
        rows = torch.from_numpy(np.where(at < queries, sequence * queries + at, len(counts) * queries))
        if len(rows):
            groups.append(_QueryGroup(Batch.padded(q_lens=counts, **runs), seen, rows.to(device, non_blocking=True)))
    return groups
