"""What an attention kernel is specialised on, and each kernel's tile sizes. No length is among these."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import triton.language as tl

from attnhub.core.spec import FP8_DTYPES, Spec, features_of
from attnhub.core.values import power_of_two
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.attention.work_list import MERGE_ROWS
from attnhub.kernels.launch import Target

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_STAGE_BYTES = 40 * 1024  # Of K and V in one pipeline stage: 64 keys for heads up to 192/128.
_WIDE_STAGE_BYTES = 64 * 1024  # 32 keys for heads of 512 in prefill. With 16, the softmax's share is too large.
_SEGMENT_KEYS = 512  # Shorter ones spread a decode over more CTAs, and cost a prefill more folding.
# A shared tile gives every query all of its keys, knows no positions, and adds a split. It takes only these features.
_SHARED_TILE_FEATURES = {"causal", "non_causal", "window_right", "softcap_tanh", "softcap_softsign", "sinks", "lse"}
_SHARED_TILE_FEATURES |= {"any_scale", "float_scales", "tree_mask"}


@dataclass(frozen=True, repr=False, kw_only=True)
class Constants:
    """Values that a kernel takes at compile time."""

    def __repr__(self) -> str:
        """Triton puts this in its cache keys and function names, so it is short but tells every config apart."""
        return "C" + hashlib.sha256(repr(list(vars(self).items())).encode()).hexdigest()[:20]

    def as_argument(self) -> tl.constexpr:
        """A plain integer from an attribute cannot go into a shape, so each is wrapped."""
        sizes: dict[str, Any] = {name: tl.constexpr(value) for name, value in vars(self).items() if type(value) is int}
        sizes |= {name: value.as_argument() for name, value in vars(self).items() if isinstance(value, Constants)}
        return tl.constexpr(replace(self, **sizes))


@dataclass(frozen=True, repr=False, kw_only=True)
class OutputConfig(Constants):
    """The part of `KernelConfig` that `combine` takes, so that more calls share one compiled kernel."""

    q_heads: int
    group: int
    value_dim: int
    dtype: Any
    pdl: bool
    value_tile: int
    value_tiles: int
    head_slices: int  # KV heads times value tiles. A work item is run once for each.
    tile_rows: int = 16
    shared_rows: int = 0  # Of a shared tile, or 0 if the kernel runs none.
    invariant: bool  # A row's bits must not depend on the batch, so the compiler may fuse no multiply-add.
    segment_keys: int = 0  # If positive, keys are split only between `segments`, whose results are folded in order.


@dataclass(frozen=True, repr=False, kw_only=True)
class KernelConfig(OutputConfig):
    """The kernels' compile-time argument `C`."""

    kv: str
    page_size: int  # 0 without pages.
    head_dim: int
    interpreted: bool
    mma_dtype: Any
    fp8: str  # As in "e4m3fn", or empty.
    native_fp8: bool
    fp8_pairs: bool  # FP8 is loaded as 16-bit pairs.
    softcap: str | None  # The spec's function, or "approximate_tanh".
    any_scale: bool  # The factor for q.k may be zero or negative.
    hides_past: bool
    chunked: bool
    key_ranges: bool
    tree_mask: bool
    head_tile: int  # A power of two. With head_rest, another or 0, it covers head_dim.
    head_rest: int
    x: int  # The innermost size of a blocked K, or 0.
    key_align: int  # Keys are loaded in vectors or boxes of this many, which divides a page.
    tile_align: int  # Key tiles start at multiples of this, and it is a multiple of `key_align`.
    value_in_key: bool  # V's tile is K's, so it is not loaded again.
    mma_rows: int = 16  # One CTA's rows: enough for the tensor cores, and for its part of a Q tile.
    row_slices: int = 1  # The CTAs that a Q tile's rows are dealt to. They read its keys in step, and meet in L2.
    tile_keys: int = 64
    num_warps: int = 4
    num_stages: int = 3
    max_registers: int | None = None  # Per thread.
    late_sum: bool = False  # `row_sum` keeps a term for each of a tile's keys, so the loop sums nothing across warps.
    l2_group: int = 16  # Neighbouring work items of one head slice that run side by side.
    positions: bool = False  # In `sparse`, whether the entries are positions in a batch, or else slots.
    block_size: int = 1  # The keys that such an entry stands for.
    shared: "KernelConfig | None" = None  # For shared tiles, if they have a loop of their own.

    @property
    def output(self) -> OutputConfig:
        output = OutputConfig(**{field.name: getattr(self, field.name) for field in fields(OutputConfig)})
        return replace(output, tile_rows=min(self.tile_rows, MERGE_ROWS.value), shared_rows=min(self.shared_rows, 1))


def can_share_prefix(spec: Spec) -> bool:
    return spec.kv == "paged" and _SHARED_TILE_FEATURES.issuperset(features_of(spec))


def shared_rows(spec: Spec, tile_rows: int) -> int:
    """`tile_rows`, if such a tile can hold two sequences of this spec, and otherwise 0."""
    return tile_rows if can_share_prefix(spec) and 2 * spec.group <= tile_rows else 0


def two_tiles(width: int, least: int) -> tuple[int, int]:
    """Two powers of two that cover `width`, or one and 0 if two would be no smaller."""
    whole = max(power_of_two(width), least)
    rest = max(power_of_two(max(width - whole // 2, 1)), least)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def base_config(spec: Spec, variant: Variant, target: Target) -> KernelConfig:
    """Everything but the tile sizes."""
    fp8 = str(spec.kv_dtype).removeprefix("torch.float8_") if spec.kv_dtype in FP8_DTYPES else ""
    head_tile, head_rest = two_tiles(spec.head_dim, 16)
    value_tile = max(power_of_two(spec.value_dim), 16) if spec.value_dim <= 512 else 128
    value_tiles = -(-spec.value_dim // value_tile)
    native_fp8 = target.sm >= 89 and fp8 in ("e4m3fn", "e5m2")
    whole_tiles = spec.head_dim == head_tile >= 32 and spec.value_dim == value_tile >= 32 and not variant.value_in_key
    softcap = spec.softcap_fn if spec.softcap else None
    if softcap == "tanh" and target.sm >= 75 and spec.dtype == torch.bfloat16 and (spec.softcap or 0) <= 64:
        softcap = "approximate_tanh"  # Its error of 2^-11 grows with the cap, and is too much for float16.
    key_align = math.gcd(spec.page_size, 16) if variant.v.vector_axis == "token" and spec.page_size else 1
    return KernelConfig(
        kv=spec.kv,
        page_size=spec.page_size or 0,
        q_heads=spec.q_heads,
        group=spec.group,
        head_dim=spec.head_dim,
        value_dim=spec.value_dim,
        dtype=_DTYPES[spec.dtype],
        mma_dtype=tl.float16 if fp8 and spec.dtype != torch.float32 else _DTYPES[spec.dtype],
        fp8=fp8,
        native_fp8=native_fp8,
        fp8_pairs=native_fp8 and fp8 == "e4m3fn" and spec.dtype != torch.float32 and whole_tiles and variant.dense_rows,
        softcap=softcap,
        any_scale=spec.softmax_scale <= 0 or variant.has_k_scale,
        hides_past=spec.mask.hides_past or spec.key_ranges,
        chunked=spec.mask.chunk > 0,
        key_ranges=spec.key_ranges,
        tree_mask=spec.tree_mask,
        pdl=target.has_pdl,
        interpreted=target.arch == "interpreter",
        head_tile=head_tile,
        head_rest=head_rest,
        value_tile=value_tile,
        value_tiles=value_tiles,
        head_slices=spec.kv_heads * value_tiles,
        x=variant.x,
        key_align=key_align,
        tile_align=key_align,
        invariant=spec.batch_invariant,
        value_in_key=variant.value_in_key and value_tile == head_tile and value_tiles == 1,
    )


def segment_keys(spec: Spec) -> int:
    """A mask that leaves each query few keys needs no splits, and so no segments."""
    return _SEGMENT_KEYS if spec.batch_invariant and spec.mask.max_live_keys(1) > _SEGMENT_KEYS else 0


def _bytes_per_key(c: KernelConfig) -> int:
    size = 1 if c.fp8 else c.dtype.primitive_bitwidth // 8
    return (c.head_tile + c.head_rest + (0 if c.value_in_key else c.value_tile)) * size


def _shrinking(c: KernelConfig) -> Iterator[KernelConfig]:
    """`c`, then configs that need ever less shared memory."""
    yield c
    while c.tile_keys > 16 or c.num_stages > 1 or c.mma_rows > 16:
        if c.tile_keys > 16 and c.num_stages <= 2:
            c = replace(c, tile_keys=c.tile_keys // 2)
        elif c.num_stages > 1:
            c = replace(c, num_stages=c.num_stages - 1)
        else:
            c = replace(c, tile_rows=c.mma_rows // 2, mma_rows=c.mma_rows // 2)
        yield c


def _fitting_keys(c: KernelConfig, target: Target, budget: int, most: int) -> int:
    """The largest key tile of which one stage stays within `budget` bytes and a third of the shared memory."""
    return max(16, min(most, power_of_two(min(budget, target.shared_memory // 3) // _bytes_per_key(c) + 1) // 2))


def _for_rdna(c: KernelConfig, target: Target) -> KernelConfig:
    """`c` cut down for AMD's 32-lane cards, where a wave has a quarter of CDNA's registers. Chosen by spill counts."""
    if not target.arch.startswith("gfx1") or c.dtype == tl.float32:
        return c
    width = max(c.head_tile + c.head_rest, c.value_tile)
    rows = min(c.tile_rows, 128 if width <= 128 else 32)
    c = replace(c, tile_rows=rows, mma_rows=max(rows, 16), num_warps=8 if rows > 64 or width > 128 else 4)
    # RDNA 3 holds each operand of a product twice, once in each half of the wave.
    keys = 32 if width <= (64 if target.arch.startswith("gfx11") else 128) else 16
    return replace(c, tile_keys=keys, num_stages=1, late_sum=False)


def portable_decode(spec: Spec, variant: Variant, target: Target, rows: int) -> Iterator[KernelConfig]:
    """Tiles for `rows` packed rows per sequence, best first."""
    c = base_config(spec, variant, target)
    if c.dtype == tl.float32:  # Without the tensor cores, the operands of a larger tile would spill.
        tile_rows, keys, warps = min(power_of_two(rows), 16), _fitting_keys(c, target, 16 * 1024, 32), 4
    else:
        tile_rows = min(power_of_two(rows), max(16, min(64, 8192 // c.value_tile)))  # 64 accumulators per thread.
        keys, warps = _fitting_keys(c, target, _STAGE_BYTES, 128 if c.fp8_pairs else 64), 4
        if target.sm and not c.fp8 and _bytes_per_key(c) <= 256 and tile_rows <= 16:
            # More, smaller CTAs hide the start of each short work item. Eight fit if each thread has 128 registers,
            # and six with the 168 that keep this loop from spilling beside the one for shared tiles.
            c, keys, warps = replace(c, max_registers=168 if can_share_prefix(spec) else 128), 32, 2
        elif c.fp8_pairs and _bytes_per_key(c) <= 256 and tile_rows <= 16:
            # Widening makes this loop wait on its own instructions, and so on the clock. More CTAs hide that.
            keys, warps = 64, 2
        elif target.sm and c.value_in_key and keys == 32 and target.shared_memory > 200_000:
            keys, warps = 64, 8
        elif not c.fp8 and _bytes_per_key(c) == 512 and tile_rows <= 16:  # These have registers to spare.
            c = replace(c, late_sum=True)
    c = replace(c, tile_rows=tile_rows, mma_rows=max(tile_rows, 16), tile_keys=keys, num_warps=warps)
    c = _for_rdna(replace(c, num_stages=3 if target.sm else 2), target)
    return (_with_shared_tiles(each, spec, target) for each in _shrinking(c))


def _with_shared_tiles(c: KernelConfig, spec: Spec, target: Target) -> KernelConfig:
    """Give the decode kernel a loop for shared tiles, as tall as its registers allow.

    Height saves more than width does, so it is the key tile that shrinks until as many CTAs fit as without that loop.
    """
    accumulators = (128 if c.value_tile == 256 else 64) * 32 * c.num_warps
    tall = 16 if c.dtype == tl.float32 or c.num_stages == 1 else max(16, min(64, accumulators // c.value_tile))
    if not (rows := shared_rows(spec, tall)):
        return c
    keys = min(c.tile_keys, 16 if c.max_registers else 64)
    if rows == 64:  # Hopper's tensor cores read such a tile's Q, and every stage, from shared memory.
        room = target.shared_memory // 2 - rows * (c.head_tile + c.head_rest) * 2
        keys = _fitting_keys(c, target, room // c.num_stages, keys if c.value_tile < 256 else 16)
    shared = replace(c, tile_rows=rows, mma_rows=rows, tile_keys=keys, late_sum=False)
    return replace(c, shared_rows=rows, shared=replace(shared, fp8_pairs=c.fp8_pairs and rows < 64))


def portable_prefill(spec: Spec, variant: Variant, target: Target, rows: int) -> Iterator[KernelConfig]:
    """Tiles, best first."""
    c = base_config(spec, variant, target)
    float32, width = c.dtype == tl.float32, max(c.head_tile + c.head_rest, c.value_tile)
    if float32:
        tile_rows, keys, warps = 32 if width <= 128 else 16, 32 if width <= 64 else 16, 4
    else:
        tile_rows = 128 if width <= 192 else 64 if width <= 256 else 32
        keys = _fitting_keys(c, target, _STAGE_BYTES if width <= 256 else _WIDE_STAGE_BYTES, 64)
        warps = 4 if width <= 64 or tile_rows == 64 or not target.sm else 8
    if c.invariant:  # It runs the decodes too, and holds a second accumulator.
        tile_rows = min(tile_rows, 64 if width <= 128 else 32)
    if c.interpreted:  # Its time goes by operations, not by elements.
        tile_rows, keys = 64, 64
    c = replace(c, fp8_pairs=False, tile_rows=tile_rows, mma_rows=tile_rows, tile_keys=keys)
    c = replace(c, num_warps=warps, num_stages=3 if target.sm and not float32 else 2, segment_keys=segment_keys(spec))
    c = _for_rdna(c, target)
    return (replace(each, tile_align=each.tile_keys) if c.invariant else each for each in _shrinking(c))
