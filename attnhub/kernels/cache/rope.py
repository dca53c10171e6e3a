"""`write_kv`, `rope_write` and `rope_padded`: one kernel each, and one CTA per token (see `rows`).

A CTA starts to read its heads before it knows where they go, so that at small sizes the look-ups of the slot and
the angles hide behind that read. It then works out its angles once, for every head of q and k. The token count is only
the grid's size, and an index from the device is checked before it is used.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.cache.rows import (
    Operands,
    Row,
    block,
    read_copied,
    read_pairs,
    source,
    target,
    write_copied,
    write_rotated,
)
from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.convert import to_float32

_RADIANS = tl.constexpr(2 * math.pi / 2**64)  # In one unit of `cache_calls.turns`.
_FANOUT = tl.constexpr(256)


class Pages(NamedTuple):
    slots_stride: Any
    page_size: Any
    slots: Any  # In the whole cache.


class Table(NamedTuple):
    positions_stride: Any
    rows: Any
    cos_row: Any
    cos_column: Any
    sin_row: Any
    sin_column: Any


class PerSequence(NamedTuple):
    """`rope_padded`'s index tensors, or their strides. All but `kv_lens` may be None."""

    cu_seqlens_q: Any
    kv_lens: Any
    kv_starts: Any
    first_seqpos: Any
    seqpos: Any


@triton.jit
def _start(C: tl.constexpr) -> tl.tensor:
    gdc_wait(C.pdl)
    gdc_launch_dependents(C.pdl)
    return tl.program_id(0).to(tl.int64)


@triton.jit
def _slot(slots: tl.tensor, token: tl.tensor, pages: Pages) -> tuple:
    slot = tl.load(slots + token * pages.slots_stride).to(tl.int64)
    live = (slot >= 0) & (slot < pages.slots)
    slot = tl.where(live, slot, 0)
    page = slot // pages.page_size
    return page, slot - page * pages.page_size, live


@triton.jit
def _read(q: Row, k: Row, v: Row, tile: tl.tensor, C: tl.constexpr) -> tuple:
    return read_pairs(q, tile, C.q, C), read_pairs(k, tile, C.k, C), read_copied(v, tile, C.v, C)


@triton.jit
def _write(
    rows: Operands, tile: tl.tensor, held: tl.tuple, cos: tl.tensor, sin: tl.tensor, keep: tl.tensor, C: tl.constexpr
) -> None:
    tl.debug_barrier()  # `out` may be q, and another warp may have read the same pair.
    write_rotated(rows.out, tile, held[0], cos, sin, keep, C.out, C)
    write_rotated(rows.k_cache, tile, held[1], cos, sin, True, C.k_cache, C)
    write_copied(rows.v_cache, tile, held[2], C.v_cache, C)
    if 2 * C.q.pairs < C.q.dim:
        q, k = read_copied(rows.q, tile, C.q, C), read_copied(rows.k, tile, C.k, C)
        write_copied(rows.out, tile, q, C.out, C)
        write_copied(rows.k_cache, tile, k, C.k_cache, C)


@triton.jit
def _finish(rows: Operands, first: tl.tuple, cos: tl.tensor, sin: tl.tensor, keep: tl.tensor, C: tl.constexpr) -> None:
    _write(rows, 0, first, cos, sin, keep, C)
    if C.groups * C.tiles > 1:
        for tile in range(1, C.groups * C.tiles):
            _write(rows, tile, _read(rows.q, rows.k, rows.v, tile, C), cos, sin, keep, C)


@triton.jit
def write_kv(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    s: Operands,
    pages: Pages,
    C: tl.constexpr,
) -> None:
    token = _start(C)
    k_row, v_row = source(k, s.k, token), source(v, s.v, token)
    keys, values = read_copied(k_row, 0, C.k, C), read_copied(v_row, 0, C.v, C)
    page, slot, live = _slot(slots, token, pages)
    k_to = target(k_cache, s.k_cache, page, slot, live, k_scale, C.k_cache)
    v_to = target(v_cache, s.v_cache, page, slot, live, v_scale, C.v_cache)
    write_copied(k_to, 0, keys, C.k_cache, C)
    write_copied(v_to, 0, values, C.v_cache, C)
    for tile in range(1, C.tiles):
        keys, values = read_copied(k_row, tile, C.k, C), read_copied(v_row, tile, C.v, C)
        write_copied(k_to, tile, keys, C.k_cache, C)
        write_copied(v_to, tile, values, C.v_cache, C)


@triton.jit
def rope_write(
    q: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    s: Operands,
    pages: Pages,
    table: Table,
    C: tl.constexpr,
) -> None:
    token = _start(C)
    position = tl.load(positions + token * table.positions_stride).to(tl.int64)
    q_row, k_row, v_row = source(q, s.q, token), source(k, s.k, token), source(v, s.v, token)
    first = _read(q_row, k_row, v_row, 0, C)
    page, slot, live = _slot(slots, token, pages)
    known = (position >= 0) & (position < table.rows)
    pair = block(0, C.tile_pairs).to(tl.int64)
    inside = known & (pair < C.q.pairs)
    cos = to_float32(tl.load(cos_table + position * table.cos_row + pair * table.cos_column, inside))
    sin = to_float32(tl.load(sin_table + position * table.sin_row + pair * table.sin_column, inside))
    k_to = target(k_cache, s.k_cache, page, slot, live & known, k_scale, C.k_cache)
    v_to = target(v_cache, s.v_cache, page, slot, live & known, v_scale, C.v_cache)
    rows = Operands(q_row, k_row, v_row, source(out, s.out, token), k_to, v_to)
    _finish(rows, first, tl.where(known, cos, float("nan")), sin, True, C)


@triton.jit
def _sequence_of(token: tl.tensor, starts: tl.tensor, stride: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before `token`; some sequence, whatever `starts` holds."""
    low, span = size * 0, size
    while span > 1:
        step = (span + (_FANOUT - 1)) // _FANOUT
        ahead = (1 + tl.arange(0, _FANOUT)) * step
        passed = (tl.load(starts + (low + ahead).to(tl.int64) * stride, ahead < span) <= token) & (ahead < span)
        skipped = tl.sum(passed.to(tl.int32)) * step
        low, span = low + skipped, tl.minimum(step, span - skipped)
    return low.to(tl.int64)


@triton.jit
def _cos_sin(units: tl.tensor, C: tl.constexpr) -> tuple:
    """Of an angle in 2^-64 of a circle."""
    if C.float64:
        angle = units.to(tl.float64) * tl.full((), _RADIANS, tl.float64)
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        # The top bits give the nearest quarter turn. Within an eighth of it, Taylor's series is good to 3e-8.
        top = (units >> 32).to(tl.int32)
        rest = (top << 2) >> 2
        quarter = (top >> 30) - (rest >> 31)
        x = rest.to(tl.float32) * (_RADIANS * 4294967296.0)
        xx = x * x
        near_sin = x + x * xx * (-1 / 6 + xx * (1 / 120 + xx * (-1 / 5040 + xx * (1 / 362880))))
        near_cos = 1 + xx * (-1 / 2 + xx * (1 / 24 + xx * (-1 / 720 + xx * (1 / 40320))))
        odd, sign = (quarter & 1) != 0, tl.where((quarter & 2) != 0, -1.0, 1.0)
        cos, sin = sign * tl.where(odd, -near_sin, near_cos), sign * tl.where(odd, near_cos, near_sin)
    return cos, sin


@triton.jit
def rope_padded(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    out: tl.tensor,
    turns: tl.tensor,
    index: PerSequence,
    stride: PerSequence,
    size: tl.tensor,
    queries: tl.tensor,
    padding: tl.tensor,
    s: Operands,
    C: tl.constexpr,
) -> None:
    """Each sequence has `queries` tokens if there is no `cu_seqlens_q`."""
    token = _start(C)
    q_row, k_row, v_row = source(q, s.q, token), source(k, s.k, token), source(v, s.v, token)
    first = _read(q_row, k_row, v_row, 0, C)
    pair = block(0, C.tile_pairs)
    speed = tl.load(turns + pair, pair < C.q.pairs)
    if index.cu_seqlens_q is None:
        seq = (tl.program_id(0) // queries).to(tl.int64)
        to_end = (seq + 1) * queries - token
    else:
        seq = _sequence_of(token, index.cu_seqlens_q, stride.cu_seqlens_q, size)
        to_end = tl.load(index.cu_seqlens_q + (seq + 1) * stride.cu_seqlens_q) - token
    place = tl.load(index.kv_lens + seq * stride.kv_lens) - to_end
    slot, position = place, place
    if index.kv_starts is not None:
        slot += tl.load(index.kv_starts + seq * stride.kv_starts)
    if index.first_seqpos is not None:
        position += tl.load(index.first_seqpos + seq * stride.first_seqpos)
    if index.seqpos is not None:
        position = tl.load(index.seqpos + token * stride.seqpos).to(tl.int64)
    cos, sin = _cos_sin(position * speed, C)
    live = (to_end > 0) & (place >= 0) & (slot >= 0) & (slot < padding)
    k_to = target(k_cache, s.k_cache, seq, slot, live, None, C.k_cache)
    v_to = target(v_cache, s.v_cache, seq, slot, live, None, C.v_cache)
    _finish(Operands(q_row, k_row, v_row, source(out, s.out, token), k_to, v_to), first, cos, sin, to_end > 0, C)
