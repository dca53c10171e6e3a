"""Computes a group in bounded memory: tiles of queries, each passing once over chunks of the keys that it sees.

On the CPU, a tile whose LSE shows that its scores were too large for float32 is computed again in float64. Other
devices cannot look at the LSE without a wait, so they always carry `row_max` and `row_sum` from chunk to chunk.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from attnhub.backends.torch import pieces
from attnhub.backends.torch.decode import Decode
from attnhub.backends.torch.memory import Rows, Scratch
from attnhub.backends.torch.pieces import Alibi, Partial, Piece
from attnhub.backends.torch.schedule import VECTOR, Group, Schedule
from attnhub.core.spec import Spec


class Budget(NamedTuple):
    """Elements held at once."""

    rows: int  # Of K, copied out of the cache.
    scores: int  # Of a piece's scores, or of its mask where the scores are never stored.


CPU_BUDGET = Budget(rows=1 << 18, scores=1 << 21)  # A thread's copies are still in its cache when they are used.
DEVICE_BUDGET = Budget(rows=1 << 23, scores=1 << 24)  # Few launches.

# torch's causal CPU attention skips only blocks of 512 keys, so prompts between these lengths are faster in tiles.
_SHORT, _LONG = 272, 768
_SCRATCH = 1 << 20  # Elements in each buffer that is kept from call to call.
_HELD = 1 << 23  # Elements of K that are copied once for all of a sequence's tiles.
_HISTORY = 640  # Keys from which it pays to keep those that need no mask apart from those that do.


class Layer(NamedTuple):
    """One call's inputs and outputs. `scale` includes K's."""

    q: torch.Tensor
    k: Rows
    v: Rows
    out: torch.Tensor
    lse: torch.Tensor | None
    scale: float | torch.Tensor
    slopes: torch.Tensor | None
    lse_error: torch.Tensor | None  # For sinks: what `lse` lost in rounding. Left at 0 where that is negligible.


class _Tile(NamedTuple):
    """Some of a group's queries. `read` gives K and V from one key up to another."""

    group: Group
    queries: range
    q: torch.Tensor
    read: Callable[[int, int], Partial]

    @property
    def positions(self) -> tuple[int, int]:
        """Of the first query and the last."""
        past = self.group.keys - self.group.queries
        return past + self.queries[0], past + self.queries[-1]


class Tiler:
    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.spec, self.window = spec, spec.window
        self.budget = DEVICE_BUDGET
        if device.type == "cpu":
            threads = 1 if spec.batch_invariant else min(torch.get_num_threads(), 8)
            self.budget = CPU_BUDGET._replace(rows=CPU_BUDGET.rows * threads)
        fits = device.type == "cpu" and not (spec.softcap or spec.alibi) and spec.value_dim <= spec.head_dim
        self._kernel = pieces.cpu_kernel() if fits else None
        self.fused = self._kernel is not None
        self._prompts = self.fused and self.window == (-1, 0) and spec.value_dim == spec.head_dim
        self._q, self._k, self._v, self._held_k, self._held_v = (Scratch(_SCRATCH) for _ in range(5))
        self._buffers = None
        if self.fused and (spec.value_dim, spec.kv_dtype) == (spec.head_dim, spec.dtype) and not spec.batch_invariant:
            room = self.budget.rows + VECTOR * spec.kv_heads * spec.head_dim
            self._buffers = torch.empty(2, room, dtype=spec.dtype, device=device)

    def run(self, schedule: Schedule, layer: Layer) -> None:
        rows, in_order = schedule.rows, layer
        if rows is not None:
            in_order = layer._replace(
                q=layer.q.index_select(0, rows),
                out=layer.out.new_empty((len(rows), *layer.out.shape[1:])),
                lse=None if layer.lse is None else layer.lse.new_empty((len(rows), self.spec.q_heads)),
                lse_error=None if layer.lse_error is None else layer.lse_error.index_select(0, rows),
            )
        # Under such a scale, a product can overflow or underflow float32 and leave no trace in the LSE.
        if layer.q.is_cpu and layer.scale and not 1e-30 <= abs(float(layer.scale)) <= 1e30:
            for group in schedule.groups:
                self._run_tiles(schedule, group, in_order if group.sorted else layer, float64=True)
        else:
            for group, decode in self._remaining(schedule, layer):
                own = in_order if group.sorted else layer
                if decode:
                    done = self._run_decode(decode, group, own)
                else:
                    done = self._is_prompt(group, layer) and self._run_prompts(schedule, group, own)
                if not done:
                    self._run_tiles(schedule, group, own)
        if rows is not None:
            layer.out[rows] = in_order.out
            for target, result in ((layer.lse, in_order.lse), (layer.lse_error, in_order.lse_error)):
                if target is not None and result is not None:
                    target[rows] = result

    def _remaining(self, schedule: Schedule, layer: Layer) -> Iterable[tuple[Group, Decode | None]]:
        """Run the short prompts of a packed batch in one tight loop, and return the other groups."""
        everything = zip(schedule.groups, self._decodes(schedule, layer.k, layer.v), strict=True)
        if not (
            self._prompts and self.spec.kv == "ragged" and self.spec.kv_dtype == self.spec.dtype and layer.scale > 0
        ):
            return everything
        places, others, pairs = [], [], list(everything)
        for pair in pairs:
            group = pair[0]
            if group.page == 0 and 1 < group.queries == group.keys < _SHORT:
                places.append((group.keys, group.row, group.start))
            else:
                others.append(pair)
        if not places or not layer.q.stride(2) == layer.k.view.stride(3) == layer.v.view.stride(3) == 1:
            return pairs
        tensors = [x.transpose(1, 2) for x in (layer.q[None], layer.k.view, layer.v.view, layer.out[None])]
        assert self._kernel
        return others if pieces.packed_prompts(self._kernel, tensors, places, layer.lse, float(layer.scale)) else pairs

    def _decodes(self, schedule: Schedule, k: Rows, v: Rows) -> list[Decode | None]:
        key = (k.view.shape, k.runs, v.runs)
        if key not in schedule.prepared:
            # With narrower runs, the indices would be a large share of the cache's own size.
            fits = k.view.ndim == 4 and min(k.runs.width, v.runs.width) >= max(self.spec.head_dim, 2)
            fits = fits and schedule.keeps_addresses(k) and schedule.keeps_addresses(v)
            schedule.prepared[key] = [
                Decode(schedule, group, k, v, self._buffers, self.budget.rows)
                if fits and self._buffers is not None and group.queries == 1 and group.page is None
                else None
                for group in schedule.groups
            ]
        return schedule.prepared[key]

    def _run_decode(self, decode: Decode, group: Group, layer: Layer) -> bool:
        assert self._kernel
        results = decode.run(self._kernel, _by_kv_head(layer.q, group, self.spec), layer.k, layer.v, float(layer.scale))
        if results:
            _by_kv_head(layer.out, group, self.spec).copy_(results[0])
            if layer.lse is not None:
                _by_kv_head(layer.lse, group, self.spec).copy_(results[1])
        return results is not None

    def _is_prompt(self, group: Group, layer: Layer) -> bool:
        """Whether torch's own causal mask fits, which it applies before the scale, and tiles would be no faster."""
        fits = self._prompts and 1 < group.queries == group.keys and group.padding is None and layer.scale > 0
        return bool(fits) and (
            group.keys < _SHORT or (group.keys >= _LONG and self.spec.group * self.spec.head_dim < 256)
        )

    def _run_prompts(self, schedule: Schedule, group: Group, layer: Layer) -> bool:
        q, (k, v) = _by_head(layer.q, group), self._read(schedule, group, layer, 0, group.width)
        if self.spec.batch_invariant:
            q = self._q.like(q, q.shape).copy_(q)
        if group.keys >= _LONG:
            k, v = self._hold(k, v)
        assert self._kernel
        result = pieces.prompt(self._kernel, q, k, v, float(layer.scale))
        if result:
            _by_head(layer.out, group).copy_(result[0])
            if layer.lse is not None:
                _by_head(layer.lse, group).copy_(result[1])
        return result is not None

    def _hold(self, k: torch.Tensor, v: torch.Tensor) -> Partial:
        """Rows that lie a multiple of 2 KB apart evict each other from the processor's cache, so copy those."""
        if k.stride(2) * k.element_size() % 2048:
            return k, v
        return self._held_k.like(k, k.shape).copy_(k), self._held_v.like(v, v.shape).copy_(v)

    def _tile(self, group: Group) -> int:
        """Queries in a tile: enough rows for a fast product, and few enough that little of it is masked."""
        spec, (left, right) = self.spec, self.window
        most = 1024 // spec.group if self.fused else (self.budget.scores >> 9) // spec.q_heads
        if left >= 0 or right >= 0:
            seen = group.keys if left < 0 else min(group.keys, 2 * left)
            most = min(most, max(seen // 8, 64 if spec.q_heads * spec.head_dim > 1024 else 96))
        tile = max(-(-most // VECTOR), 1) * VECTOR
        return group.queries if 2 * group.queries < 3 * tile else tile

    def _run_tiles(self, schedule: Schedule, group: Group, layer: Layer, float64: bool = False) -> None:
        spec, tile = self.spec, self._tile(group)
        row_size = group.size * spec.kv_heads * max(spec.head_dim, spec.value_dim)
        held = None
        if tile < group.queries and group.keys <= max(_HELD // row_size, group.queries):
            held = self._hold(*self._read(schedule, group, layer, 0, group.keys))
        most_read = self.budget.rows // row_size
        plain_chunk = fused_chunk = min(self.budget.scores // (group.size * tile * spec.q_heads), most_read)
        if self.fused:
            fused_chunk = self.budget.scores // (group.size * tile * spec.group)
            if not (held or (group.page is not None and spec.kv_dtype == spec.dtype)):
                fused_chunk = min(fused_chunk, self.budget.rows * min(tile, 4) // row_size)

        def read(first: int, last: int) -> Partial:
            if held:
                return held[0][:, :, first:last], held[1][:, :, first:last]
            return self._read(schedule, group, layer, first, last)

        # Tiles end on whole vectors of keys.
        lead = (group.keys - group.queries) % VECTOR if tile < group.queries else 0
        for first in range(-lead, group.queries, tile):
            queries = range(max(first, 0), min(first + tile, group.queries))
            q = _folded(layer.q, group, queries, spec)
            if (
                len(queries) > 1 and spec.group > 1
            ) or spec.batch_invariant:  # Products may round by their operands' alignment.
                q = self._q.like(q, q.shape).copy_(q)
            own = _Tile(group=group, queries=queries, q=q.flatten(2, 3), read=read)
            results: tuple[torch.Tensor, ...] = ()
            if not float64:
                results = self._fused(own, layer, fused_chunk) if self.fused else self._plain(own, layer, plain_chunk)
            if not results:
                results = self._plain(own, layer, plain_chunk, torch.float64)
            for target, result in zip((layer.out, layer.lse, layer.lse_error), results, strict=False):
                if target is not None:
                    target = _folded(target, group, queries, spec)
                    target.copy_(result.view(target.shape))

    def _read(self, schedule: Schedule, group: Group, layer: Layer, first: int, last: int) -> Partial:
        """K and V as `[n, Hkv, keys, D]`: views if the keys lie in order, else copies."""
        found = []
        for cache, scratch in ((layer.k, self._k), (layer.v, self._v)):
            if group.page is None:
                count = (group.size - 1) * group.width + last - first
                addresses = schedule.addresses(cache, group.start + first, count)
                rows = cache.read(addresses.as_strided((group.size, last - first), (group.width, 1)), scratch)
                rows = rows.transpose(1, 2)
            else:
                view, (page, slot, head, column) = cache.view, cache.view.stride()
                at = int(view.storage_offset()) + group.page * page + (group.start + first) * slot
                rows = view.as_strided((1, view.shape[2], last - first, view.shape[3]), (page, head, slot, column), at)
            found.append(rows if rows.dtype == self.spec.dtype else rows.to(self.spec.dtype))
        return found[0], found[1]

    def _pieces(self, tile: _Tile, chunk: int) -> Iterator[tuple[Piece, torch.Tensor, torch.Tensor]]:
        """Each chunk of the keys that a tile sees, with its K and V."""
        (left, right), (low, high), group, queries = self.window, tile.positions, tile.group, len(tile.queries)
        chunk = max(chunk // VECTOR, 1) * VECTOR
        begin = 0 if left < 0 else max(low - left, 0)
        end = group.keys if right < 0 else min(high + right + 1, group.keys)
        edge = low - (low - begin) % VECTOR
        apart = self.fused and right >= 0 and queries >= VECTOR and edge - begin >= _HISTORY and end - edge < chunk
        cuts = [end] * apart + [*range(edge if apart else end, begin, -chunk), begin]
        for last, first in itertools.pairwise(cuts):
            window = (left if high - first > left else -1, right if last - 1 - low > right else -1)
            padding = group.padding - first if first and group.padding is not None else group.padding
            piece = Piece(queries=queries, keys=last - first, shift=high - last + 1, window=window, padding=padding)
            yield piece, *tile.read(first, last)

    def _fused(self, tile: _Tile, layer: Layer, chunk: int) -> tuple[torch.Tensor, ...]:
        """The output and the LSE, or nothing if the scores are too large."""
        assert self._kernel
        merged = None
        for piece, k, v in self._pieces(tile, chunk):
            out, lse = pieces.fused(self._kernel, self.spec, piece, tile.q, k, v, float(layer.scale))
            if merged:
                out = merged[0].float().lerp_(out.float(), (lse - merged[1]).sigmoid_()[..., None])
                lse = lse.logaddexp(merged[1])
            merged = out, lse
        return (out, lse) if pieces.in_range(lse, self.spec.dtype) else ()

    def _plain(
        self, tile: _Tile, layer: Layer, chunk: int, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, ...]:
        """The output and as much of the LSE as the layer wants, or nothing if the scores are too large."""
        alibi = None if layer.slopes is None else self._alibi(tile.group, layer.slopes.to(dtype), *tile.positions)
        state = None
        for piece, k, v in self._pieces(tile, chunk):
            state = pieces.plain(self.spec, piece, tile.q, k, v, layer.scale, alibi, dtype, state)
        assert state
        if tile.q.is_cpu and dtype == torch.float32 and not pieces.in_range(state.row_max, self.spec.dtype):
            return ()
        if layer.lse is None:
            return (state.out(),)
        if alibi:
            state.row_max.sub_((alibi.slopes * alibi.origin).flatten(2, 3))
        out, lse = state.out(), state.lse()
        return (out, lse) if layer.lse_error is None else (out, lse, state.lse_error(lse))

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
        furthest, nearest = (x.int()[:, None, :, None, None] for x in (furthest, nearest))
        return Alibi(slopes, furthest.where(slopes < 0, nearest))


def _by_head(x: torch.Tensor, group: Group) -> torch.Tensor:
    """A group's rows of `x` `[rows, Hq, ...]` as `[n, Hq, queries, ...]`."""
    (_, heads, *shape), (row, head, *strides) = x.shape, x.stride()
    at = x.storage_offset() + group.row * row
    return x.as_strided((group.size, heads, group.queries, *shape), (group.queries * row, head, row, *strides), at)


def _by_kv_head(x: torch.Tensor, group: Group, spec: Spec) -> torch.Tensor:
    """The rows of `x` `[rows, Hq, ...]` for a group with one query a sequence, as `[n, Hkv, group, ...]`."""
    row, head, *strides = x.stride()
    shape = (group.size, spec.kv_heads, spec.group, *x.shape[2:])
    return x.as_strided(shape, (row, spec.group * head, head, *strides), x.storage_offset() + group.row * row)


def _folded(x: torch.Tensor, group: Group, queries: range, spec: Spec) -> torch.Tensor:
    """A tile's rows of `x` `[rows, Hq, ...]` as `[n, Hkv, queries, group, ...]`."""
    row, head, *strides = x.stride()
    shape = (group.size, spec.kv_heads, len(queries), spec.group, *x.shape[2:])
    at = x.storage_offset() + (group.row + queries.start) * row
    return x.as_strided(shape, (group.queries * row, spec.group * head, row, head, *strides), at)
