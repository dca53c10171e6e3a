"""`sparse` from torch's operators: gather the rows of a tile of tokens and entries, then an online softmax.

Nothing is read back from the device, and the tiles depend on shapes alone, so a graph can hold the call.
"""

import torch

from attnhub.backends.base import Result
from attnhub.backends.common.lists import keys_of, locate, tokens_of
from attnhub.backends.torch import matmul
from attnhub.backends.torch.layer import factor
from attnhub.backends.torch.memory import CacheRows, token_major
from attnhub.core.chosen import Chosen, full_support
from attnhub.core.spec import Spec
from attnhub.core.tensors import Extras, Scale, per_head, value_in_key

ROW = full_support(features=("cuda_graph",))

# Elements of K, V and scores in a tile. A CPU's should stay in its caches; a GPU's must be worth its launches.
_CPU_TILE, _DEVICE_TILE = 1 << 20, 1 << 25
_LOWEST = torch.finfo(torch.float32).min


def _of_heads(scale: Scale, heads: slice) -> float | torch.Tensor:
    return factor(scale[heads] if isinstance(scale, torch.Tensor) and per_head(scale) else scale)


def _start(q: torch.Tensor, value_dim: int, sinks: torch.Tensor | None) -> matmul.SoftmaxState | None:
    """A sink is a key that has been seen already, and whose value is 0."""
    if sinks is None:
        return None
    row_max = sinks.float().clamp(min=_LOWEST).view(1, *q.shape[1:3], 1)
    return matmul.SoftmaxState(acc=q.new_zeros((1, 1, 1, value_dim)), row_max=row_max, row_sum=torch.ones_like(row_max))


def run(
    spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras, chosen: Chosen
) -> Result:
    kind = q.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return run(spec, q, k, v, out, extras, chosen)
    indices, counts, block_size, step = chosen
    shares_rows, (_, lists, entries) = value_in_key(k, v) and spec.layout != "blocked", indices.shape
    k, v = token_major(k, spec.layout), token_major(v, spec.layout)
    (pages, page_size), kv_heads = k.shape[:2], spec.kv_heads // lists
    tokens = tokens_of(step, q, pages * page_size)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if spec.return_lse else None
    room = (_CPU_TILE if q.is_cpu else _DEVICE_TILE) // kv_heads
    width, length = spec.head_dim + spec.value_dim, entries * block_size
    tile_keys = max(1, min(length, room // (width + spec.group)))
    tile_tokens = max(1, room // (tile_keys * (width + spec.group) + spec.group * width))
    for i in range(lists):
        own = slice(i * kv_heads, (i + 1) * kv_heads)
        heads = slice(own.start * spec.group, own.stop * spec.group)
        k_rows, v_rows = CacheRows(k[:, :, own], "NHD"), CacheRows(v[:, :, own], "NHD")
        scale, v_scale = spec.softmax_scale * _of_heads(extras.k_scale, own), _of_heads(extras.v_scale, own)
        for first in range(0, len(q), tile_tokens):
            rows = slice(first, first + tile_tokens)
            queries = q[rows, heads].unflatten(1, (kv_heads, -1)).float().contiguous()
            state = _start(queries, spec.value_dim, None if extras.sinks is None else extras.sinks[heads])
            for start in range(0, length, tile_keys):
                columns, kept = range(start, min(start + tile_keys, length)), None if counts is None else counts[rows]
                keys, live = keys_of(indices[rows, i], kept, block_size, tokens.end[rows], columns)
                page, row = locate(spec, step, tokens.seq[rows], keys, page_size)
                skipped = ~(live & (page >= 0) & (page < pages) & (row >= 0) & (row < page_size))
                k_tile = _read(k_rows, page, row, skipped)
                v_tile = k_tile[..., : spec.value_dim] if shares_rows else _read(v_rows, page, row, skipped)
                scores = matmul.scores_of(spec, queries, k_tile, scale).masked_fill_(skipped[:, None, None], _LOWEST)
                state = matmul.online_softmax(scores, v_tile, state)
            assert state is not None
            out[rows, heads] = state.out().mul_(v_scale).flatten(1, 2)
            if lse is not None:
                lse[rows, heads] = state.lse().masked_fill_(state.row_max[..., 0] == _LOWEST, -torch.inf).flatten(1)
    return out, lse


def _read(cache: CacheRows, page: torch.Tensor, row: torch.Tensor, skipped: torch.Tensor) -> torch.Tensor:
    """Float32 `[tokens, Hkv, keys, D]`. Skipped keys are 0, since the row read in their place may hold NaN."""
    rows = cache.read(cache.address(page, row.masked_fill(skipped, 0))).transpose(1, 2)
    return rows.to(torch.float32, memory_format=torch.contiguous_format).masked_fill_(skipped[:, None, :, None], 0)
