"""Computes a group in bounded memory: tiles of queries, each passing once over chunks of the keys that it sees."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from attnhub.backends.torch import pieces
from attnhub.backends.torch.memory import Rows, Scratch
from attnhub.backends.torch.pieces import Alibi, Partial, Piece
from attnhub.backends.torch.schedule import Group, Schedule
from attnhub.spec import Spec


class Budget(NamedTuple):
    """Elements held at once."""

    rows: int  # Of K, copied out of the cache.
    scores: int  # Of a piece's scores, or of its mask where the scores are never stored.


CPU_BUDGET = Budget(rows=1 << 19, scores=1 << 21)  # What is copied is still in the processor's cache when it is used.
DEVICE_BUDGET = Budget(rows=1 << 23, scores=1 << 24)  # Few launches.

_LONG = 256  # Tokens from which a prompt repays a copy of its keys.
_HISTORY = 384  # Keys from which it pays to keep those that need no mask apart from those that do.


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
        self._prompts = self.fused and self.window == (-1, 0) and spec.value_dim == spec.head_dim
        self._q, self._k, self._v, self._held_k, self._held_v = (Scratch(2 * self.budget.rows) for _ in range(5))

    def run(self, schedule: Schedule, layer: Layer) -> None:
        rows, in_order = schedule.rows, layer
        if rows is not None:
            out, lse = (None if x is None else x.new_empty((len(rows), *x.shape[1:])) for x in (layer.out, layer.lse))
            assert out is not None
            in_order = layer._replace(q=layer.q.index_select(0, rows), out=out, lse=lse)
        for group in schedule.groups:
            own = in_order if group.sorted else layer
            if not (self._is_prompt(group, layer) and self._run_prompts(schedule, group, own)):
                self._run_tiles(schedule, group, own)
        if rows is not None:
            layer.out[rows] = in_order.out
            if layer.lse is not None and in_order.lse is not None:
                layer.lse[rows] = in_order.lse

    def _is_prompt(self, group: Group, layer: Layer) -> bool:
        """Whether torch's own causal mask fits, which it applies before the scale, and tiles would be no faster."""
        fits = self._prompts and 1 < group.queries == group.keys and group.padding is None and layer.scale > 0
        return bool(fits) and not (self.spec.group > 1 and self.spec.head_dim >= 128 and group.keys >= _LONG)

    def _run_prompts(self, schedule: Schedule, group: Group, layer: Layer) -> bool:
        q, (k, v) = _by_head(layer.q, group), self._read(schedule, group, layer, 0, group.keys)
        if self.spec.batch_invariant:
            q = self._q.like(q, q.shape).copy_(q)
        if group.keys >= _LONG:
            k, v = self._hold(k, v)
        result = pieces.prompt(q, k, v, float(layer.scale))
        if result:
            _by_head(layer.out, group).copy_(result[0])
            if layer.lse is not None:
                _by_head(layer.lse, group).copy_(result[1])
        return result is not None

    def _hold(self, k: torch.Tensor, v: torch.Tensor) -> Partial:
        """Keys that are read many times are read faster when each head's rows are together."""
        return self._held_k.like(k, k.shape).copy_(k), self._held_v.like(v, v.shape).copy_(v)

    def _tile(self, group: Group) -> int:
        """Queries in a tile: enough rows for a fast product, and few enough that little of it is masked."""
        spec, (left, right) = self.spec, self.window
        most = max(1024 // spec.group, 8) if self.fused else max(self.budget.scores >> 9, 1) // spec.q_heads
        if left >= 0 or right >= 0:
            seen = group.keys if left < 0 else min(group.keys, 2 * left)
            most = min(most, max(seen // 8, 192 // spec.group, 32))
        tiles = max(group.queries // max(most, 1), 1)
        return -(-group.queries // tiles)

    def _run_tiles(self, schedule: Schedule, group: Group, layer: Layer) -> None:
        spec, tile = self.spec, self._tile(group)
        row_size = group.size * spec.kv_heads * max(spec.head_dim, spec.value_dim)
        held = None
        if tile < group.queries and group.keys <= max(16 * self.budget.rows // row_size, group.queries):
            held = self._hold(*self._read(schedule, group, layer, 0, group.keys))
        chunk = self.budget.scores // (group.size * tile * (spec.group if self.fused else spec.q_heads))
        if not (self.fused and (held or (group.page is not None and spec.kv_dtype == spec.dtype))):
            chunk = min(chunk, self.budget.rows * min(tile, 2) // row_size)

        def read(first: int, last: int) -> Partial:
            if held:
                return held[0][:, :, first:last], held[1][:, :, first:last]
            return self._read(schedule, group, layer, first, last)

        for first in range(0, group.queries, tile):
            queries = range(first, min(first + tile, group.queries))
            q = _folded(layer.q, group, queries, spec)
            if len(queries) > 1 or spec.batch_invariant:  # Products may round by their operands' alignment.
                q = self._q.like(q, q.shape).copy_(q)
            results = self._attend(group, layer, q.flatten(2, 3), queries, max(chunk, 16), read)
            for target, result in zip((layer.out, layer.lse), results, strict=True):
                if target is not None:
                    target = _folded(target, group, queries, spec)
                    target.copy_(result.view(target.shape))

    def _read(self, schedule: Schedule, group: Group, layer: Layer, first: int, last: int) -> Partial:
        """K and V as `[n, Hkv, keys, D]`: views if the keys lie in order, else copies."""
        found = []
        for cache, scratch in ((layer.k, self._k), (layer.v, self._v)):
            if group.page is None:
                shape, at = (group.size, last - first), group.start + first
                rows = cache.read(schedule.addresses(cache).as_strided(shape, (group.keys, 1), at), scratch)
                rows = rows.transpose(1, 2)
            else:
                view, (page, slot, head, column) = cache.view, cache.view.stride()
                at = view.storage_offset() + group.page * page + (group.start + first) * slot
                rows = view.as_strided((1, view.shape[2], last - first, view.shape[3]), (page, head, slot, column), at)
            found.append(rows if rows.dtype == self.spec.dtype else rows.to(self.spec.dtype))
        return found[0], found[1]

    def _attend(
        self,
        group: Group,
        layer: Layer,
        q: torch.Tensor,
        queries: range,
        chunk: int,
        read: Callable[[int, int], Partial],
    ) -> Partial:
        left, right = self.window
        low, high = (i + group.keys - group.queries for i in (queries[0], queries[-1]))  # Their positions.
        begin = 0 if left < 0 else max(low - left, 0)
        end = group.keys if right < 0 else min(high + right + 1, group.keys)
        alibi = None if layer.slopes is None else self._alibi(group, layer.slopes, low, high)
        merged = None
        edge = end - -(-len(queries) // 16) * 16
        apart = self.fused and right >= 0 and len(queries) >= 16 and edge - begin >= _HISTORY and end - edge < chunk
        cuts = [end] * apart + [*range(edge if apart else end, begin, -chunk), begin]
        for last, first in itertools.pairwise(cuts):
            window = (left if high - first > left else -1, right if last - 1 - low > right else -1)
            padding = group.padding - first if first and group.padding is not None else group.padding
            piece = Piece(len(queries), last - first, high - last + 1, window, padding)
            k, v = read(first, last)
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


def _by_head(x: torch.Tensor, group: Group) -> torch.Tensor:
    """A group's rows of `x` `[rows, Hq, ...]` as `[n, Hq, queries, ...]`."""
    (_, heads, *shape), (row, head, *strides) = x.shape, x.stride()
    at = x.storage_offset() + group.row * row
    return x.as_strided((group.size, heads, group.queries, *shape), (group.queries * row, head, row, *strides), at)


def _folded(x: torch.Tensor, group: Group, queries: range, spec: Spec) -> torch.Tensor:
    """A tile's rows of `x` `[rows, Hq, ...]` as `[n, Hkv, queries, group, ...]`."""
    row, head, *strides = x.stride()
    shape = (group.size, spec.kv_heads, len(queries), spec.group, *x.shape[2:])
    at = x.storage_offset() + (group.row + queries.start) * row
    return x.as_strided(shape, (group.queries * row, spec.group * head, row, head, *strides), at)
