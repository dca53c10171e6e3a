"""Computes any sub-batch in bounded memory: Q tiles, each passing once over the KV blocks that it sees.

On the CPU, a tile whose LSE shows that its scores were too large for float32 is computed again in float64. Other
devices cannot read the LSE without a sync, so they always carry `row_max` and `row_sum` from block to block.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from attnhub.backends.torch import fused, matmul
from attnhub.backends.torch.layer import KvPair, LayerArgs, for_reuse, pack_gqa, read_kv
from attnhub.backends.torch.masks import OwnKeysMask, TileMask
from attnhub.backends.torch.schedule import VECTOR, Schedule, SubBatch
from attnhub.backends.torch.workspace import BUFFERS
from attnhub.core.spec import Spec


class Budget(NamedTuple):
    """The elements that exist at once."""

    gather: int  # Of K, gathered from the cache.
    scores: int  # Of a Q tile's scores for one KV block, or of their mask where the scores are never stored.


CPU_BUDGET = Budget(
    gather=1 << 18, scores=1 << 21
)  # `gather` is per thread: it is still in that core's cache when read.
DEVICE_BUDGET = Budget(gather=1 << 23, scores=1 << 24)  # Large, so that there are few launches.
_MAX_THREADS = 8  # That count towards `gather`. It bounds the buffers on a large machine.

_READ_ONCE = 1 << 23  # Up to these elements of K (32 MB of float32), all Q tiles share one read of K and V.
_FUSED_ROWS = 1024  # Rows per KV head in a Q tile: a few of the fused kernel's own tiles, which have up to 256.
_MIN_BLOCK = 512  # A matmul Q tile leaves room for KV blocks of this many keys, to amortise rescaling its output.
_MIN_UNMASKED = 640  # From this many keys left of the diagonal, sparing them the mask pays for one more kernel call.


def budget_for(spec: Spec, device: torch.device) -> Budget:
    if device.type != "cpu":
        return DEVICE_BUDGET
    threads = 1 if spec.batch_invariant else min(torch.get_num_threads(), _MAX_THREADS)
    return CPU_BUDGET._replace(gather=CPU_BUDGET.gather * threads)


class _TileInputs(NamedTuple):
    q: torch.Tensor  # `[n, Hkv, queries * group, D]`
    mask: TileMask
    read: Callable[[range], KvPair]  # Gives a KV block's K and V.


class Tiler:
    def __init__(self, spec: Spec, budget: Budget, kernel: fused.CpuKernel | None) -> None:
        """Without the fused `kernel`, it uses matrix products."""
        self._spec, self._mask, self._budget, self._kernel = spec, spec.mask, budget, kernel
        self._hides_future = spec.mask.hides_future or spec.key_ranges or spec.tree_mask

    def run(self, schedule: Schedule, sub: SubBatch, args: LayerArgs, *, float64: bool = False) -> None:
        spec, tile_size = self._spec, self._tile_size(sub)
        per_key = sub.size * spec.kv_heads * max(spec.head_dim, spec.value_dim)
        whole = None
        if tile_size < sub.queries and sub.keys <= max(_READ_ONCE // per_key, sub.queries):
            whole = for_reuse(*read_kv(schedule, sub, args, 0, sub.keys))
        in_place = whole is not None or (sub.page is not None and spec.kv_dtype == spec.dtype)
        fused_keys, matmul_keys = self._block_sizes(sub.size * tile_size, tile_size, per_key, in_place)

        def read(block: range) -> KvPair:
            if whole:
                return whole[0][:, :, block.start : block.stop], whole[1][:, :, block.start : block.stop]
            return read_kv(schedule, sub, args, block.start, block.stop)

        # The first tile is cut short, so that under a causal mask every tile's keys end on a whole SIMD vector.
        shortfall = (sub.keys - sub.queries) % VECTOR if tile_size < sub.queries else 0
        for first in range(-shortfall, sub.queries, tile_size):
            queries = range(max(first, 0), min(first + tile_size, sub.queries))
            q = pack_gqa(args.q, sub, queries, spec)
            # Packing several queries needs a copy. So does batch invariance: rounding may depend on q's alignment.
            if (len(queries) > 1 and spec.group > 1) or spec.batch_invariant:
                q = BUFFERS.q.copy(q)
            mask = TileMask(self._mask, sub, queries) if sub.own is None else OwnKeysMask(sub, queries)
            tile = _TileInputs(q=q.flatten(2, 3), mask=mask, read=read)
            results: tuple[torch.Tensor, ...] = ()
            if not float64:
                results = self._fused(tile, args, fused_keys) if self._kernel else self._matmul(tile, args, matmul_keys)
            if not results:
                results = self._matmul(tile, args, matmul_keys, torch.float64)
            for target, result in zip((args.out, args.lse, args.lse_error), results, strict=False):
                if target is not None:
                    target = pack_gqa(target, sub, queries, spec)
                    target.copy_(result.view(target.shape))

    def _tile_size(self, sub: SubBatch) -> int:
        """Queries in a Q tile: enough for a fast product, and few enough that little of it is masked."""
        spec, mask = self._spec, self._mask
        most = _FUSED_ROWS // spec.group if self._kernel else self._budget.scores // (_MIN_BLOCK * spec.q_heads)
        if mask.hides_past or self._hides_future:
            # Each edge of the mask wastes half a square of the tile's size. This keeps that to an eighth of the
            # work for a causal mask and a quarter for a window, down to the size where a call's overhead costs more.
            smallest = 64 if spec.q_heads * spec.head_dim > 1024 else 96
            most = min(most, max(min(sub.keys // 8, mask.max_live_keys(1) // 4), smallest))
        size = max(-(-most // VECTOR), 1) * VECTOR
        return sub.queries if 2 * sub.queries < 3 * size else size  # Less than half a tile is not worth a second one.

    def _block_sizes(self, queries: int, tile_size: int, per_key: int, in_place: bool) -> tuple[int, int]:
        """Keys in a KV block, for the fused kernel and for matrix products.

        `queries` counts a tile's in all of its sequences, and `per_key` the elements of K in one column.
        """
        spec, budget = self._spec, self._budget
        fused_keys = budget.scores // (queries * spec.group)  # KV heads share the mask, which is all that is stored.
        if not in_place:  # With several queries, fewer merges gain more than a gather that fits the CPU's cache.
            fused_keys = min(fused_keys, budget.gather * min(tile_size, 4) // per_key)
        return fused_keys, min(budget.scores // (queries * spec.q_heads), budget.gather // per_key)

    def _blocks(self, tile: TileMask, size: int) -> Iterator[range]:
        """The KV blocks that a tile sees, last first, so that each tile meets the diagonal with the same mask."""
        size, first, end = max(size // VECTOR, 1) * VECTOR, tile.keys.start, tile.keys.stop
        edges = [*range(end, first, -size), first]
        if self._kernel and self._hides_future and len(tile.queries) >= VECTOR:
            diagonal = tile.queries.start - (tile.queries.start - first) % VECTOR
            if diagonal - first >= _MIN_UNMASKED and end - diagonal < size:
                edges = [end, *range(diagonal, first, -size), first]
        return filter(tile.sees, (range(start, stop) for stop, start in itertools.pairwise(edges)))

    def _fused(self, tile: _TileInputs, args: LayerArgs, block_size: int) -> tuple[torch.Tensor, ...]:
        """The output and the LSE, or nothing if the scores are too large."""
        merged = None
        for block in self._blocks(tile.mask, block_size):
            out, lse = self._fused_block(tile, block, float(args.scale))
            if merged:
                out = merged[0].float().lerp_(out.float(), (lse - merged[1]).sigmoid_()[..., None])
                lse = lse.logaddexp(merged[1])
            merged = out, lse
        return (out, lse) if fused.in_range(lse, self._spec.dtype) else ()

    def _fused_block(self, tile: _TileInputs, block: range, scale: float) -> fused.OutLse:
        assert self._kernel
        spec, (k, v) = self._spec, tile.read(block)
        missing = spec.head_dim - spec.value_dim  # The kernel wants V as wide as K.
        padded_v = torch.nn.functional.pad(v, (0, missing)) if missing else v
        out, lse = fused.attend(self._kernel, tile.q, k, padded_v, tile.mask.additive(block, spec.group), scale)
        if missing:
            out = out[..., :-missing]
        if fused.may_have_lost_nan(lse):
            state = matmul.attend(spec, tile.q, k, v, tile=tile.mask, block=block, scale=scale, dtype=torch.float32)
            out, lse = out.where(lse[..., None] != 0, state.out().to(out.dtype)), lse.where(lse != 0, state.lse())
        return out, lse

    def _matmul(
        self, tile: _TileInputs, args: LayerArgs, block_size: int, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, ...]:
        """The output and whichever of `lse` and `lse_error` the call wants, or nothing if the scores are too large."""
        spec, q, state = self._spec, tile.q, None
        alibi = None if args.slopes is None else matmul.Alibi.of(spec, args.slopes.to(dtype), tile.mask)
        for block in self._blocks(tile.mask, block_size):
            k, v = tile.read(block)
            state = matmul.attend(
                spec, q, k, v, tile=tile.mask, block=block, scale=args.scale, dtype=dtype, alibi=alibi, state=state
            )
        assert state
        if q.is_cpu and dtype == torch.float32 and not fused.in_range(state.row_max, spec.dtype):
            return ()
        if args.lse is None:
            return (state.out(),)
        if alibi:
            state.row_max.sub_((alibi.slopes * alibi.origin).flatten(2, 3))
        out, lse = state.out(), state.lse()
        return (out, lse) if args.lse_error is None else (out, lse, state.lse_error(lse))
