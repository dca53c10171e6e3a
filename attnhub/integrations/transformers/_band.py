"""The masks that attnhub's kernels express, and running a layer under one.

Positions count from the first row of the K tensor that the layer gets.
"""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np
import torch

from attnhub.api.attention import decode, prefill
from attnhub.core import hardware
from attnhub.core.batch import Batch
from attnhub.core.step import offsets

Window = tuple[int, int]  # Keys p - left to p + right, -1 being no bound.
OPEN, CAUSAL = (-1, -1), (-1, 0)


def mask_options(window: Window) -> dict[str, Any]:
    """A window as keywords of `prefill` and `decode`."""
    return {"causal": window[1] == 0, "window_size": None if window in (OPEN, CAUSAL) else window}


class Band:
    """A mask under which each query sees one unbroken run of keys. Built once per step and kind of layer."""

    window: Window | None = None  # None if no window describes it.
    padded = False  # Whether some sequence has fewer keys than K has rows.
    left_padded = False
    ragged = False  # Whether the queries of some sequence go on past its last key, as under right padding.
    grows = False  # Whether it is an unpadded step with a dynamic cache.
    _batch: Batch | None = None
    options: dict[str, Any]

    def __init__(self, size: int, queries: int, keys: int, device: torch.device) -> None:
        self.size, self.queries, self.keys, self.device = size, queries, keys, device
        self.launches: dict[tuple, Any] = {}  # See `_repeat`.

    @property
    def batch(self) -> Batch:
        """A ragged band has none. One that grows seldom needs its own, so that is built on demand."""
        if self._batch is None:
            self._batch = self._whole_batch()
        return self._batch

    def _whole_batch(self) -> Batch:
        q_lens = None if self.queries == 1 else [self.queries] * self.size
        return Batch.padded(kv_lens=[self.keys] * self.size, q_lens=q_lens)

    @property
    def is_causal(self) -> bool:
        """Whether no query sees a key past its own, were the last query at the last row of K."""
        return self.queries == 1 or (self.window is not None and self.window[1] == 0)

    def limits(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query's first key and one past its last, as `[B, queries, 1]` on the device."""
        raise NotImplementedError

    def to(self, device: torch.device) -> "Band":
        """The same mask for layers on another device."""
        raise NotImplementedError

    def last(self, queries: int) -> "Band":
        """The same mask for the last few queries."""
        raise NotImplementedError

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The additive `[B, 1, queries, keys]` mask that eager attention would have got."""
        (first, end), j = self.limits(), torch.arange(self.keys, device=self.device)
        hidden = ((j < first) | (j >= end))[:, None]
        return hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        """From `[B, H, tokens, D]` tensors to `[B, queries, Hq, Dv]`. K and V are read where they lie."""
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if self.queries == 1:
            return decode(q.squeeze(2), k, v, self.batch, **self.options, **options).unsqueeze(1)
        out = prefill(q.transpose(1, 2).flatten(0, 1), k, v, self.batch, **self.options, **options)
        return out.view(q.shape[0], self.queries, q.shape[1], v.shape[3])


class _QueryGroup(NamedTuple):
    """Queries that share a window. `rows` is each one's row among all queries, or one past the last for padding."""

    batch: Batch
    window: Window
    rows: torch.Tensor


class Windowed(Band):
    """A window around each query, over one unbroken run of keys per sequence. Every backend takes these.

    `_bounds` is int32 `[3, B]` on the device: each run's start, its length, and the first query's position. It is None
    if every run is all of K, and the last query sits at the last key.
    """

    window: Window
    _bounds: torch.Tensor | None = None
    _runs: tuple[np.ndarray, np.ndarray, int] | None = None  # The arguments of `on_host`.
    _groups: list[_QueryGroup]  # What a ragged band has in place of a batch.

    @classmethod
    def whole(
        cls, size: int, queries: int, keys: int, window: Window, device: torch.device, dynamic: bool = False
    ) -> "Windowed":
        """No padding, and no unwritten rows in K. This is the usual step, so it makes no tensor."""
        band = cls(size, queries, keys, device)
        band.window, band.options = window, mask_options(window)
        band.grows, band._batch = dynamic, None if dynamic else band._whole_batch()
        return band

    @classmethod
    def on_host(
        cls, starts: np.ndarray, ends: np.ndarray, first: int, queries: int, keys: int, window: Window, device: Any
    ) -> "Windowed":
        """Runs from `starts` to `ends`, with the first query at `first`. They must pass `aligns`."""
        band, lens = cls(len(starts), queries, keys, device), ends - starts
        band.window, band.options, band._runs = window, mask_options(window), (starts, ends, first)
        bounds = torch.from_numpy(np.array([starts, lens, np.full_like(lens, first)], np.int32))
        band._bounds, band.padded = bounds.to(device, non_blocking=True), bool((lens < keys).any())
        band.left_padded = bool(starts.any())
        runs: dict[str, Any] = {"kv_lens": lens, "kv_starts": starts if band.left_padded else None}
        band.ragged = window != OPEN and bool((ends[lens > 0] < first + queries).any())
        if band.ragged:
            band._groups = _group_queries(runs, ends - first, queries, window, first + queries, device)
        else:
            band._batch = Batch.padded(q_lens=None if queries == 1 else np.full_like(lens, queries), **runs)
        return band

    @classmethod
    def on_device(
        cls, size: int, first: int | torch.Tensor, queries: int, keys: int, window: Window, device: Any
    ) -> "Windowed":
        """Sequences with no padding, without reading `first`, which a static cache keeps on the device."""
        band = cls(size, queries, keys, device)
        zeros = torch.zeros(size, dtype=torch.int32, device=device)
        lens = zeros + keys if window == OPEN else (zeros + first + queries).clamp(max=keys)
        band.window, band.options = window, mask_options(window)
        band._bounds = bounds = torch.stack([zeros, lens, zeros + first]).int()
        if queries == 1:
            band._batch = Batch.padded(kv_lens=bounds[1])
        else:
            cu_seqlens_q = torch.arange(size + 1, dtype=torch.int32, device=device) * queries
            band._batch = Batch.padded(kv_lens=bounds[1], cu_seqlens_q=cu_seqlens_q, max_q_len=queries)
        return band

    def to(self, device: torch.device) -> Band:
        return self._rebuilt(self.queries, device)

    def last(self, queries: int) -> Band:
        return self._rebuilt(queries, self.device)

    def _rebuilt(self, queries: int, device: torch.device) -> Band:
        rest, dropped = (queries, self.keys, self.window, device), self.queries - queries
        if self._bounds is None:
            return self.whole(self.size, *rest, dynamic=self.grows)
        if self._runs is None:
            return self.on_device(self.size, self._bounds[2].to(device) + dropped, *rest)
        starts, ends, first = self._runs
        return self.on_host(starts, ends, first + dropped, *rest)

    def limits(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self._bounds is None:
            starts = torch.zeros((self.size, 1, 1), dtype=torch.int32, device=self.device)
            lens, first = starts + self.keys, starts + (self.keys - self.queries)
        else:
            starts, lens, first = self._bounds[:, :, None, None]
        p, (left, right) = first + torch.arange(self.queries, device=self.device)[:, None], self.window
        return (
            starts.expand_as(p) if left < 0 else starts.maximum(p - left),
            (starts + lens).expand_as(p) if right < 0 else (starts + lens).minimum(p + right + 1),
        )

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        if not self.ragged:
            return Band.attend(self, q, k, v, options)
        flat, k, v = q.transpose(1, 2).flatten(0, 1), k.transpose(1, 2), v.transpose(1, 2)
        out = q.new_zeros((len(flat) + 1, q.shape[1], v.shape[3]))
        for batch, window, rows in self._groups:
            out[rows] = prefill(flat[rows.clamp(max=len(flat) - 1)], k, v, batch, **mask_options(window), **options)
        return out[:-1].unflatten(0, (q.shape[0], self.queries))


def everything(q: torch.Tensor, k: torch.Tensor) -> Band:
    """The band of a layer that got no mask: every query sees every key."""
    size, queries, keys = k.shape[0], q.shape[2], k.shape[2]
    if torch.compiler.is_compiling() or hardware.capturing(q.device):
        return Windowed.on_device(size, keys - queries, queries, keys, OPEN, q.device)
    return _recent_whole(size, queries, keys, q.device, threading.get_ident())


@functools.lru_cache(maxsize=8)
def _recent_whole(size: int, queries: int, keys: int, device: torch.device, thread: int) -> Band:
    """By thread, since a batch's plans belong to one thread at a time."""
    return Windowed.whole(size, queries, keys, OPEN, device)


def aligns(ends: np.ndarray, first: int, queries: int, window: Window) -> bool:
    """Whether `Windowed.on_host` takes these runs: under a window, none may end after the last query."""
    return window == OPEN or (first >= 0 and ends.max() <= first + queries)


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
