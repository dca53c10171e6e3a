"""Computes a group in bounded memory: tiles of queries, each passing once over chunks of the keys that it sees."""

from typing import NamedTuple

import torch

from attnhub.backends.torch import pieces
from attnhub.backends.torch.memory import Rows
from attnhub.backends.torch.pieces import Alibi, Partial, Piece
from attnhub.backends.torch.schedule import Group
from attnhub.spec import Spec


class Budget(NamedTuple):
    """Elements held at once."""

    rows: int  # Of K, copied out of the cache.
    scores: int  # Of a piece's scores, or of its mask where the scores are never stored.


CPU_BUDGET = Budget(rows=1 << 19, scores=1 << 21)  # What is copied is still in the processor's cache when it is used.
DEVICE_BUDGET = Budget(rows=1 << 23, scores=1 << 24)  # Few launches.


class Layer(NamedTuple):
    """One call's inputs and outputs. `scale` includes K's."""

    q: torch.Tensor
    k: Rows
    v: Rows
    out: torch.Tensor
    lse: torch.Tensor | None
    scale: float | torch.Tensor
    slopes: torch.Tensor | None


class Tiler:
    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.spec, self.window = spec, spec.window
        self.budget = CPU_BUDGET if device.type == "cpu" else DEVICE_BUDGET
        self.fused = device.type == "cpu" and not (spec.softcap or spec.alibi) and spec.value_dim <= spec.head_dim

    def _tile(self, group: Group) -> int:
        """Queries in a tile: enough rows for a fast product, and few enough that little of it is masked."""
        spec, (left, right) = self.spec, self.window
        most = max(1024 // spec.group, 8) if self.fused else max(self.budget.scores >> 9, 1) // spec.q_heads
        if left >= 0 or right >= 0:
            seen = group.keys if left < 0 else min(group.keys, 2 * left)
            most = min(most, max(seen // 8, 192 // spec.group, 32))
        tiles = max(group.queries // max(most, 1), 1)
        return -(-group.queries // tiles)

    def run(self, group: Group, layer: Layer) -> None:
        spec, tile = self.spec, self._tile(group)
        row_size = group.size * spec.kv_heads * max(spec.head_dim, spec.value_dim)
        held = None
        if tile < group.queries and group.keys * row_size <= 16 * self.budget.rows:
            held = self._read(group, layer, 0, group.keys)
        chunk = self.budget.scores // (group.size * tile * (spec.group if self.fused else spec.q_heads))
        if not (self.fused and (held or (group.place and spec.kv_dtype == spec.dtype))):
            chunk = min(chunk, self.budget.rows * min(tile, 4) // row_size)
        for first in range(0, group.queries, tile):
            queries = range(first, min(first + tile, group.queries))
            q = _take(layer.q, group, queries).unflatten(2, (spec.kv_heads, -1)).transpose(1, 2).flatten(2, 3)
            if spec.batch_invariant:  # Products may round by their operands' alignment.
                q = q.clone(memory_format=torch.contiguous_format)
            out, lse = self._attend(group, layer, q, queries, max(chunk, 16), held)
            self._put(layer.out, group, queries, out)
            if layer.lse is not None:
                self._put(layer.lse, group, queries, lse)

    def _read(self, group: Group, layer: Layer, first: int, last: int) -> Partial:
        k, v = (group.read(cache, first, last).to(self.spec.dtype).transpose(1, 2) for cache in (layer.k, layer.v))
        return k, v

    def _attend(
        self, group: Group, layer: Layer, q: torch.Tensor, queries: range, chunk: int, held: Partial | None
    ) -> Partial:
        left, right = self.window
        low, high = (i + group.keys - group.queries for i in (queries[0], queries[-1]))  # Their positions.
        begin = 0 if left < 0 else max(low - left, 0)
        end = group.keys if right < 0 else min(high + right + 1, group.keys)
        alibi = None if layer.slopes is None else self._alibi(group, layer.slopes, low, high)
        merged = None
        for last in range(end, begin, -chunk):
            first = max(last - chunk, begin)
            window = (left if high - first > left else -1, right if last - 1 - low > right else -1)
            padding = group.padding - first if first and group.padding is not None else group.padding
            piece = Piece(len(queries), last - first, high - last + 1, window, padding)
            k, v = (x[:, :, first:last] for x in held) if held else self._read(group, layer, first, last)
            if self.fused:
                out, lse = pieces.fused(self.spec, piece, q, k, v, float(layer.scale))
            else:
                out, lse = pieces.plain(self.spec, piece, q, k, v, layer.scale, alibi)
            if merged:
                out = merged[0].float().lerp_(out.float(), (lse - merged[1]).sigmoid_()[..., None])
                lse = lse.logaddexp(merged[1])
            merged = out, lse
        return out, lse - (alibi.slopes * alibi.origin).flatten(2) if alibi else lse

    def _alibi(self, group: Group, slopes: torch.Tensor, low: int, high: int) -> Alibi:
        left, right = self.window
        slopes = slopes.view(self.spec.kv_heads, 1, -1, 1)
        position = torch.arange(low, high + 1, device=slopes.device)
        behind = position[None] if group.padding is None else position - group.padding
        ahead = group.keys - 1 - position
        nearest = (-behind).clamp(min=0)
        furthest = (behind if left < 0 else behind.clamp(max=left)).maximum(
            ahead if right < 0 else ahead.clamp(max=right)
        )
        return Alibi(slopes, torch.where(slopes < 0, *(x.int()[:, None, :, None, None] for x in (furthest, nearest))))

    def _put(self, target: torch.Tensor, group: Group, queries: range, values: torch.Tensor) -> None:
        values = values.unflatten(2, (len(queries), -1)).transpose(1, 2)
        target = target.unflatten(1, (self.spec.kv_heads, -1))
        if isinstance(group.rows, int):
            _take(target, group, queries).copy_(values)
        else:
            target[group.rows[:, queries.start : queries.stop]] = values.to(target.dtype)


def _take(x: torch.Tensor, group: Group, queries: range) -> torch.Tensor:
    """A tile's rows of `x` as `[n, queries, ...]`: a view if the group's rows are consecutive."""
    if not isinstance(group.rows, int):
        rows = group.rows[:, queries.start : queries.stop]
        return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
    size, (stride, *strides) = (group.size, len(queries), *x.shape[1:]), x.stride()
    offset = x.storage_offset() + (group.rows + queries.start) * stride
    return x.as_strided(size, (group.queries * stride, stride, *strides), offset)
