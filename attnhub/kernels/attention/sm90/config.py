"""Which calls the Hopper kernels take, and with which tiles. Nothing here needs Gluon."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from attnhub.core.spec import Spec
from attnhub.core.values import power_of_two
from attnhub.kernels import compat
from attnhub.kernels.attention.config import Constants, KernelConfig, base_config, segment_keys, shared_rows, two_tiles
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.launch import Target

_TILE_BYTES = 224 * 1024  # Shared memory for tiles; barriers take the rest.
_LEAST_BOX = 64  # Keys. `cp.async` is faster than many smaller boxes.
_SHORT_KEYS = 256  # With a window up to this, much of a tile of 128 keys would be masked.
_L2_BYTES = 24 << 20  # Half of L2, since each of its two partitions keeps a copy of what both read.


@dataclass(frozen=True, repr=False, kw_only=True)
class Columns(Constants):
    """What a producer copies of each row, in 16-bit elements."""

    first: int = 0
    tile: int  # A power of two.
    rest: int = 0  # Another, or 0.
    end: int  # Zeros stand for the columns from here on.
    values: bool = False  # Whether P is multiplied by any of them.


@dataclass(frozen=True, repr=False, kw_only=True)
class Sm90Config(KernelConfig):
    box: int  # Keys in a TMA box, or 0 for no TMA.
    runs: bool  # Pages hold one key, and a box is a key tile whose pages happen to be consecutive.
    q_columns: Columns
    k_columns: Columns
    v_columns: Columns
    q_stages: int
    fp8_stages: int = 0  # Of each staging pipeline.
    even_shares: bool  # Or else the queues.
    round_robin: bool  # All work items are short, so each CTA's follow from its index, and it asks no queue.
    l2_key_tiles: int  # Past this many in a Q tile, one head's work items run together to keep its keys in L2.
    consumer_registers: int  # In the wide kernel, an accumulator's. The scorer gets what is left.
    producer_registers: int


def refusal(spec: Spec, variant: Variant, arch: str) -> str | None:
    if arch != "sm90":
        return "it is for sm90 only"
    if spec.dtype == torch.float32 or spec.kv_dtype not in (spec.dtype, torch.float8_e4m3fn, torch.float8_e5m2):
        return "it takes float16 and bfloat16, and caches of those, e4m3fn or e5m2"
    if spec.layout == "blocked":
        return "it does not read the blocked layout"
    if math.gcd(spec.head_dim, spec.value_dim) * spec.kv_dtype.itemsize % 16 or not variant.dense_rows:
        return "it needs dense heads that start and end on 16-byte boundaries"
    return None


def is_wide(spec: Spec) -> bool:
    return max(spec.head_dim, spec.value_dim) > 256


def has_many_rows(spec: Spec, rows: int) -> bool:
    """Whether a decode with so many packed rows per sequence is faster here than on the portable kernel."""
    return rows > (32 if spec.kv_dtype == spec.dtype else 64)


def wide_refusal(spec: Spec, variant: Variant, arch: str) -> str | None:
    if reason := refusal(spec, variant, arch):
        return reason
    takes = spec.kv_dtype == spec.dtype and spec.value_dim <= 512
    return None if takes else "it takes 16-bit caches with values up to 512"


def _config(c: KernelConfig, spec: Spec, variant: Variant, rows: int | None, **rest: Any) -> Sm90Config:
    """Add what follows from the tile sizes. `rows` is a decode's packed rows per sequence."""
    keys, row_slices = c.tile_keys, -(-(rows or 1) // c.mma_rows)
    box = math.gcd(c.page_size, keys) if c.page_size else keys
    key_align, tma = box if c.page_size else 1, not variant.broadcast_kv
    bytes_per_key = 2 * sum(each.tile + each.rest for each in (rest["k_columns"], rest["v_columns"]))
    c = replace(
        c,
        tile_rows=c.mma_rows * row_slices,
        row_slices=row_slices,
        shared_rows=shared_rows(spec, c.mma_rows * row_slices),
        l2_group=1 if c.head_slices <= 8 else 64,  # With 1, q is read in whole rows.
        key_align=key_align,
        tile_align=keys if c.invariant else key_align,
        fp8_pairs=False,
    )
    return Sm90Config(
        **vars(c),
        box=0 if not tma else keys if c.page_size == 1 else box if box >= _LEAST_BOX else 0,
        runs=tma and c.page_size == 1,
        q_columns=Columns(tile=c.head_tile, rest=c.head_rest, end=c.head_dim),
        even_shares=rows is not None,
        round_robin=spec.mask.max_live_keys(1) <= _SHORT_KEYS and not spec.window[1],
        l2_key_tiles=_L2_BYTES // (c.head_slices * keys * bytes_per_key),
        **rest,
    )


def _tall(spec: Spec, variant: Variant, target: Target, rows: int | None) -> Sm90Config:
    """A warpgroup for each 64 rows, and as many keys and stages as shared memory holds."""
    c = base_config(spec, variant, target)
    head_tile, head_rest = (max(power_of_two(c.head_dim), 64), 0) if c.fp8 else two_tiles(c.head_dim, 64)
    head, value_tile = head_tile + head_rest, max(power_of_two(c.value_dim), 64)
    k_columns = Columns(tile=head_tile, rest=head_rest, end=c.head_dim)
    v_columns = Columns(tile=value_tile, end=c.value_dim, values=True)
    if c.fp8:
        k_columns, v_columns = (replace(x, tile=max(x.tile // 2, 64), end=x.end // 2) for x in (k_columns, v_columns))
    # With heads of 64 the softmax takes longer than the products, and two consumers leave the tensor cores idle.
    consumers = 3 if head == value_tile == 64 and not c.fp8 and rows is None else 2
    q_bytes, key_bytes = consumers * 64 * head * 2, (head + value_tile) * 2
    staged_bytes = (k_columns.tile + v_columns.tile) * 2 if c.fp8 else 0
    room, total_bytes = _TILE_BYTES - q_bytes, consumers * 64 * value_tile * 4
    folds = value_tile <= 128 and total_bytes + 64 * (2 * key_bytes + staged_bytes) <= room  # Registers, then memory.
    segment = segment_keys(spec) if folds else 0
    room -= total_bytes if segment else 0
    fits = 2 * 128 * (key_bytes + staged_bytes) <= room
    if consumers == 3:  # These have no registers for a softcap or ALiBi beside 128 scores.
        fits = not (spec.softcap or spec.alibi) and spec.mask.max_live_keys(1) > _SHORT_KEYS
    keys = 128 if value_tile <= 128 and fits else 64
    room -= 2 * keys * key_bytes
    fp8_stages = min(2, room // (keys * staged_bytes)) if c.fp8 else 0
    room -= fp8_stages * keys * staged_bytes
    q_stages = 2 if room >= q_bytes else 1
    stages = min(4, 2 + (room - (q_stages - 1) * q_bytes) // (keys * key_bytes))
    if consumers == 3:  # The fewest registers with no spill in the loop.
        registers = 152 if keys == 128 else 144
    else:
        tight = compat.RELEASE == "3.9" and spec.dtype == torch.float16  # Its ptxas would spill in the loop.
        registers = 224 if value_tile > 128 else 216 if head > 128 or c.fp8 or tight else 208
    c = replace(c, head_tile=head_tile, head_rest=head_rest, value_tile=value_tile, value_in_key=False)
    return _config(
        replace(c, mma_rows=64 * consumers, tile_keys=keys, num_stages=stages, segment_keys=segment),
        spec,
        variant,
        rows,
        k_columns=k_columns,
        v_columns=v_columns,
        q_stages=q_stages,
        fp8_stages=fp8_stages,
        consumer_registers=registers,
        # A thread of each warpgroup has 65,536 / 128 registers between them, less what rounding to 8 each takes.
        producer_registers=(504 if consumers == 2 else 512) - consumers * registers,
    )


def _wide(spec: Spec, variant: Variant, target: Target, rows: int | None) -> Sm90Config:
    """64 rows by 64 keys."""
    c = base_config(spec, variant, target)
    head_tile, head_rest = two_tiles(c.head_dim, 64)
    value_tile = max(power_of_two(c.value_dim), 256)
    value_in_key = variant.value_in_key and c.value_dim == head_tile
    k_columns = Columns(tile=head_tile, rest=head_rest, end=c.head_dim)
    v_columns = Columns(tile=value_tile, end=c.value_dim, values=True)
    if value_in_key:
        k_columns = replace(k_columns, first=value_tile // 2, tile=value_tile // 2, values=True)
        v_columns = replace(v_columns, tile=value_tile // 2)
    room = _TILE_BYTES - 64 * (head_tile + head_rest + 64) * 2  # After Q and P.
    stages = min(4, room // (64 * (k_columns.tile + k_columns.rest + v_columns.tile) * 2))
    c = replace(c, head_tile=head_tile, head_rest=head_rest, value_tile=value_tile, value_in_key=value_in_key)
    return _config(
        replace(c, mma_rows=64, tile_keys=64, num_stages=stages),
        spec,
        variant,
        rows,
        k_columns=k_columns,
        v_columns=v_columns,
        q_stages=1,
        consumer_registers=168,
        producer_registers=80,
    )


def prefill(spec: Spec, variant: Variant, target: Target, rows: int) -> Iterator[KernelConfig]:
    yield (_wide if is_wide(spec) else _tall)(spec, variant, target, None)


def decode(spec: Spec, variant: Variant, target: Target, rows: int) -> Iterator[KernelConfig]:
    yield (_wide if is_wide(spec) else _tall)(spec, variant, target, rows)
