"""Launches the kernels of the cache operations.

Only what a model fixes is compiled in: head counts and sizes, dtypes, options and alignment.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from attnhub.core.cache_calls import CacheCall, Merge, RopePadded, RopeWrite, WriteKv, turns
from attnhub.core.tensors import Scale, cache_shape, per_head
from attnhub.kernels import launch
from attnhub.kernels.cache import merge as merge_states
from attnhub.kernels.cache import rope
from attnhub.kernels.cache.rows import Heads, Operands, Strides, WriteConfig
from attnhub.kernels.compat import INTERPRETED
from attnhub.kernels.convert import FORMATS
from attnhub.kernels.evidence import H100, Evidence
from attnhub.kernels.launch import Target, Typed, address, int64

_COLUMNS = 512  # In one CTA.
_TILE = 4096  # Elements of q held at once, and of k and v together.

# For each axis of a tensor, the `Strides` field that it is.
_TOKENS = ("row", "head", "column")
_PADDED = {4: ("page", "row", "head", "column"), 5: ("page", "row", "group", "head", "column")}
_PAGED = {
    "NHD": (_PADDED[4],) * 2,
    "HND": (("page", "head", "row", "column"),) * 2,
    "blocked": (("page", "head", "block", "row", "column"), ("page", "head", "column", "row")),
}


class Invocation(NamedTuple):
    """A kernel's arguments for one call. `changing` gives those that differ in the next call, ready to launch."""

    fn: Any
    grid: tuple[int, int, int]
    leading: tuple
    fixed: tuple
    changing: Callable[[Any], tuple]

    def build(self, target: Target) -> launch.Compiled:
        return launch.build(self.fn, (*self.leading, *self.fixed), target, pdl=True)


def _constant(config: Any) -> tl.constexpr:
    """The compiler lets a kernel pass on a part of its config only if that is a `constexpr` too."""
    parts = {name: _constant(part) for name, part in vars(config).items() if dataclasses.is_dataclass(part)}
    return tl.constexpr(config if INTERPRETED else dataclasses.replace(config, **parts))


def _unit_or_any(stride: int) -> Any:
    return tl.constexpr(1) if stride == 1 else int64(stride)


def _operand(x: torch.Tensor, axes: tuple[str, ...]) -> tuple[Any, Strides]:
    """A pointer and its strides, with the widest vector that every head starts on."""
    given, size = dict(zip(axes, x.stride(), strict=True)), x.element_size()
    column, dense = given.pop("column"), x.shape[axes.index("column")]
    unit = math.gcd(16 // size, x.data_ptr() // size, dense, *given.values()) if column == 1 else 1
    strides = {name: int64(given[name], unit) if name in given else tl.constexpr(0) for name in Strides._fields[:-1]}
    return Typed(x, launch.pointer(x).type, unit * size), Strides(**strides, column=_unit_or_any(column))


def _scaled(heads: Heads, scale: Scale) -> Heads:
    if isinstance(scale, torch.Tensor) and per_head(scale):
        return dataclasses.replace(heads, scale="heads", scale_stride=scale.stride(0))
    return dataclasses.replace(heads, scale="" if scale is None else "float" if isinstance(scale, float) else "tensor")


def _tile(columns: int) -> int:
    return min(next_power_of_2(max(columns, 1)), _COLUMNS)


def _config(
    sizes: list[tuple[int, int]], pairs: int, target: Target, adjacent: bool = False
) -> tuple[WriteConfig, int]:
    """Tiles for the heads and head sizes of q, k and v, and how many blocks of columns they take."""
    tensors, blocks = [], cdiv(2 * pairs, _COLUMNS)
    for (heads, dim), own_pairs, room in zip(sizes, (pairs, pairs, 0), (_TILE, _TILE // 2, _TILE // 2), strict=True):
        tile_heads = min(next_power_of_2(heads), room // _tile(dim))
        tile_copied = _tile(dim - 2 * own_pairs)
        tensors.append(Heads(heads=heads, dim=dim, tile_heads=tile_heads, tile_copied=tile_copied, pairs=own_pairs))
        blocks = max(blocks, cdiv(dim - 2 * own_pairs, _COLUMNS))
    q, k, v = tensors
    tiles = max(cdiv(each.heads, each.tile_heads) for each in tensors)
    config = WriteConfig(
        q=q,
        k=k,
        v=v,
        out=q,
        k_cache=k,
        v_cache=v,
        groups=1,
        tiles=tiles,
        tile_pairs=_tile(2 * pairs) // 2,
        adjacent=adjacent,
        float64=False,
        pdl=target.has_pdl,
    )
    return config, blocks


def _paged(call: WriteKv, config: WriteConfig) -> tuple[tuple, Operands, rope.Pages, WriteConfig]:
    """What `write_kv` and `rope_write` share: leading arguments, strides, the pages, and `config` with the caches."""
    axes = (_TOKENS, _TOKENS, *_PAGED[call.layout])
    pointers, (k, v, k_cache, v_cache) = zip(*map(_operand, call[:4], axes), strict=True)
    shape, fp8 = cache_shape(call.k_cache, call.v_cache, "paged", call.layout), FORMATS.get(call.k_cache.dtype)
    x = call.k_cache.shape[4] if call.layout == "blocked" else 0
    config = dataclasses.replace(
        config,
        k_cache=_scaled(dataclasses.replace(config.k, x=x, fp8=fp8), call.k_scale),
        v_cache=_scaled(dataclasses.replace(config.v, fp8=fp8), call.v_scale),
    )
    pages = rope.Pages(
        slots_stride=int64(call.slots.stride(0)),
        page_size=int64(max(shape.page_size, 1)),
        slots=int64(shape.pages * shape.page_size),
    )
    strides = Operands(q=None, k=k, v=v, out=None, k_cache=k_cache, v_cache=v_cache)
    return (*pointers, call.slots, call.k_scale, call.v_scale), strides, pages, config


def _write_arguments(call: WriteKv) -> tuple:
    k, v, k_cache, v_cache, slots, _, k_scale, v_scale = call
    if isinstance(k_scale, torch.Tensor):
        k_scale = address(k_scale)
    if isinstance(v_scale, torch.Tensor):
        v_scale = address(v_scale)
    return address(k), address(v), address(k_cache), address(v_cache), address(slots), k_scale, v_scale


def _heads(x: torch.Tensor) -> tuple[int, int]:
    return x.shape[-2], x.shape[-1]


def write_kv(call: WriteKv, target: Target) -> Invocation:
    config, blocks = _config([(1, 1), _heads(call.k), _heads(call.v)], 0, target)
    leading, strides, pages, config = _paged(call, config)
    fixed = (strides, pages, _constant(config))
    return Invocation(rope.write_kv, (len(call.k), blocks, 1), leading, fixed, _write_arguments)


def rope_write(call: RopeWrite, target: Target) -> Invocation:
    write, cos, sin = call.write, call.cos, call.sin
    config, blocks = _config(
        [_heads(x) for x in (call.q, write.k, write.v)], cos.shape[1], target, bool(call.interleaved)
    )
    leading, strides, pages, config = _paged(write, config)
    (q, q_strides), (out, out_strides) = _operand(call.q, _TOKENS), _operand(call.out, _TOKENS)
    (cos_at, by_cos), (sin_at, by_sin) = (_operand(x, ("row", "column")) for x in (cos, sin))
    table = rope.Table(
        positions_stride=int64(call.positions.stride(0)),
        rows=int64(len(cos)),
        cos_row=by_cos.row,
        cos_column=by_cos.column,
        sin_row=by_sin.row,
        sin_column=by_sin.column,
    )
    fixed = (strides._replace(q=q_strides, out=out_strides), pages, table, _constant(config))

    def changing(call: RopeWrite) -> tuple:
        return *map(address, call[1:6]), *_write_arguments(call.write)

    leading = (q, out, call.positions, cos_at, sin_at, *leading)
    return Invocation(rope.rope_write, (len(call.q), blocks, 1), leading, fixed, changing)


def rope_padded(call: RopePadded, target: Target) -> Invocation:
    xq, device, size = call.xq, call.xq.device, len(call.sequences.kv_lens)
    tokens, dim, speeds = xq.shape[1], xq.shape[-1], turns(call.rope, xq.shape[-1])
    caches = [call.by_sequence(cache) for cache in (call.cache_k, call.cache_v)]
    config, blocks = _config([_heads(x) for x in (xq, *caches)], dim // 2, target, bool(call.rope.adjacents))
    config = dataclasses.replace(config, groups=xq.shape[2:-2].numel(), float64=call.rope.internal_dtype == "f64")
    axes = _PADDED[xq.ndim]
    q, k, v, out = (_operand(x[0], axes[1:]) for x in (xq, call.xk, call.xv, call.out_q))
    k_cache, v_cache = (_operand(cache, axes) for cache in caches)
    index = rope.PerSequence(*call.sequences, call.first_seqpos, call.seqpos)
    table = launch.pointer(speeds.on(device), aligned=True)
    leading = (*(each[0] for each in (q, k, v, k_cache, v_cache, out)), table, index)
    strides = Operands(*(each[1] for each in (q, k, v, out, k_cache, v_cache)))
    index_strides = rope.PerSequence(*(None if x is None else int64(x.stride(0)) for x in index))
    fixed = (index_strides, size, tokens // size, int64(call.padding), strides, _constant(config))

    def changing(call: RopePadded) -> tuple:
        index = [None if x is None else address(x) for x in (*call.sequences, call.first_seqpos, call.seqpos)]
        return *map(address, call[:6]), address(speeds.on(device)), rope.PerSequence(*index)

    return Invocation(rope.rope_padded, (tokens, blocks, 1), leading, fixed, changing)


def merge(call: Merge, target: Target) -> Invocation:
    rows, heads, dim = call.out.shape
    config = merge_states.MergeConfig(
        dim=dim, tile_heads=_TILE // 2 // _tile(dim), tile_columns=_tile(dim), pdl=target.has_pdl
    )
    (out_a, a), (out_b, b), (out, _) = (_operand(x, _TOKENS) for x in call[::2])
    sides = [
        merge_states.Side(
            row=s.row, head=s.head, column=s.column, lse_row=int64(lse.stride(0)), lse_head=int64(lse.stride(1))
        )
        for s, lse in ((a, call.lse_a), (b, call.lse_b))
    ]
    grid = (cdiv(rows * heads, config.tile_heads), cdiv(dim, config.tile_columns), 1)
    leading = (out_a, call.lse_a, out_b, call.lse_b, out, call.lse)
    fixed = (*sides, heads, rows * heads, _constant(config))
    return Invocation(merge_states.merge, grid, leading, fixed, lambda call: tuple(map(address, call)))


class CacheKernel(NamedTuple):
    describe: Callable[..., Invocation]
    evidence: Evidence


KERNELS = {op.__name__: CacheKernel(describe=op, evidence=H100) for op in (write_kv, rope_write, rope_padded, merge)}


def bind(op: str, call: CacheCall) -> Callable[..., None]:
    first = call.q if isinstance(call, RopeWrite) else call[0]
    if not first.numel():
        return lambda call: None
    target = launch.target_of(first.device)
    invocation = KERNELS[op].describe(call, target)
    start, fixed = invocation.build(target).launcher.launch, launch.values(invocation.fixed)
    grid, changing = invocation.grid, invocation.changing
    return lambda call: start(grid, *changing(call), *fixed)
