"""What the cache-writing kernels share: reading, rotating and writing one token's heads.

A CTA has one token and one block of columns; heads of up to 512 columns are one block. It takes the heads in
tiles, and a usual model's are one tile. Offsets are 64-bit.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.convert import Format, encode_fp8, round_to, to_float32


class Strides(NamedTuple):
    """In elements. `row` leads to the next token or slot, and `block` to a blocked K's next x columns."""

    page: Any
    row: Any
    group: Any
    head: Any
    block: Any
    column: Any


class Operands(NamedTuple):
    """One of something for each tensor."""

    q: Any
    k: Any
    v: Any
    out: Any
    k_cache: Any
    v_cache: Any


class Row(NamedTuple):
    """One token's heads in one tensor. Nothing is written unless `live`, and what is written is divided by `scale`.

    For a scale per head, that is their address.
    """

    start: Any
    strides: Any
    live: Any
    scale: Any


@dataclass(frozen=True)
class Heads:
    """What is known of a tensor at compile time. Its first `2 * pairs` columns are rotated, and the rest copied."""

    heads: int
    dim: int
    tile_heads: int
    tile_copied: int
    pairs: int
    x: int = 0  # The width of a blocked K's blocks.
    fp8: Format | None = None
    scale: str = ""  # "float", "tensor", "heads" or none.
    scale_stride: int = 0  # From one head's scale to the next.


@dataclass(frozen=True)
class WriteConfig:
    q: Heads
    k: Heads
    v: Heads
    out: Heads
    k_cache: Heads
    v_cache: Heads
    groups: int
    tiles: int  # For each group.
    tile_pairs: int
    adjacent: bool
    float64: bool
    pdl: bool


@triton.jit
def source(base: tl.tensor, strides: Strides, token: tl.tensor) -> Row:
    return Row(base + token * strides.row, strides, True, 1.0)


@triton.jit
def target(
    base: tl.tensor,
    strides: Strides,
    page: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    scale: tl.tensor,
    F: tl.constexpr,
) -> Row:
    if F.scale == "tensor":
        divisor = to_float32(tl.load(scale))
    elif F.scale != "":
        divisor = scale
    else:
        divisor = 1.0
    return Row(base + page * strides.page + slot * strides.row, strides, live, divisor)


@triton.jit
def _locate(
    row: Row, tile: tl.tensor, columns: tl.tensor, end: tl.constexpr, F: tl.constexpr, C: tl.constexpr
) -> tuple:
    heads = tile % C.tiles * F.tile_heads + tl.arange(0, F.tile_heads)
    s, columns64 = row.strides, columns.to(tl.int64)
    if F.x:  # noqa: SIM108
        across = columns64 // F.x * s.block + columns64 % F.x * s.column
    else:
        across = columns64 * s.column
    down = tl.cast(tile // C.tiles, tl.int64) * s.group + heads.to(tl.int64) * s.head
    return row.start + down[:, None] + across[None, :], (heads < F.heads)[:, None] & (columns < end)[None, :]


@triton.jit
def _read(
    row: Row, tile: tl.tensor, columns: tl.tensor, end: tl.constexpr, F: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    at, inside = _locate(row, tile, columns, end, F, C)
    return tl.load(at, inside)


@triton.jit
def _write(
    row: Row, tile: tl.tensor, columns: tl.tensor, end: tl.constexpr, x: tl.tensor, F: tl.constexpr, C: tl.constexpr
) -> None:
    at, inside = _locate(row, tile, columns, end, F, C)
    if F.scale == "heads":
        heads = tile % C.tiles * F.tile_heads + tl.arange(0, F.tile_heads)
        scales = to_float32(tl.load(row.scale + tl.minimum(heads, F.heads - 1).to(tl.int64) * F.scale_stride))
        x = tl.div_rn(to_float32(x), tl.broadcast_to(scales[:, None], x.shape))
    elif F.scale != "":
        x = tl.div_rn(to_float32(x), row.scale)
    if F.fp8 is not None:
        x = encode_fp8(to_float32(x), F.fp8)
    elif x.dtype != at.dtype.element_ty:
        x = round_to(to_float32(x), at.dtype.element_ty)
    tl.store(at, x, inside & row.live)


@triton.jit
def block(start: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """This CTA's columns, or pairs."""
    return start + tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def read_copied(row: Row, tile: tl.tensor, F: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return _read(row, tile, block(2 * F.pairs, F.tile_copied), F.dim, F, C)


@triton.jit
def write_copied(row: Row, tile: tl.tensor, x: tl.tensor, F: tl.constexpr, C: tl.constexpr) -> None:
    _write(row, tile, block(2 * F.pairs, F.tile_copied), F.dim, x, F, C)


@triton.jit
def read_pairs(row: Row, tile: tl.tensor, F: tl.constexpr, C: tl.constexpr) -> tuple:
    if C.adjacent:
        both = _read(row, tile, block(0, 2 * C.tile_pairs), 2 * F.pairs, F, C)
        a, b = tl.split(tl.reshape(both, F.tile_heads, C.tile_pairs, 2))
    else:
        a = _read(row, tile, block(0, C.tile_pairs), F.pairs, F, C)
        b = _read(row, tile, block(F.pairs, C.tile_pairs), 2 * F.pairs, F, C)
    return a, b


@triton.jit
def write_rotated(
    row: Row,
    tile: tl.tensor,
    pairs: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    keep: tl.tensor,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Write `pairs` rotated, or zeros unless `keep`."""
    a, b = to_float32(pairs[0]).to(cos.dtype), to_float32(pairs[1]).to(cos.dtype)
    first = tl.where(keep, a * cos[None, :] - b * sin[None, :], 0.0).to(tl.float32)
    second = tl.where(keep, a * sin[None, :] + b * cos[None, :], 0.0).to(tl.float32)
    if C.adjacent:
        both = tl.reshape(tl.join(first, second), F.tile_heads, 2 * C.tile_pairs)
        _write(row, tile, block(0, 2 * C.tile_pairs), 2 * F.pairs, both, F, C)
    else:
        _write(row, tile, block(0, C.tile_pairs), F.pairs, first, F, C)
        _write(row, tile, block(F.pairs, C.tile_pairs), 2 * F.pairs, second, F, C)
