"""The arguments of the attention kernels, and the steps that they share.

Nothing here makes a tensor from scratch, so Gluon kernels, whose tensors carry layouts, can call it too.
Scores and log-sum-exps are kept in base 2 until they are stored.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.schedule import Piece

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))


class Tensors(NamedTuple):
    """What changes from layer to layer. The last four pointers may be None; `lse` is written if `Sizes` says so."""

    q: Any
    k: Any
    v: Any
    out: Any
    lse: Any
    alibi_slopes: Any
    sinks: Any
    k_scale: Any
    v_scale: Any
    score_factor: Any  # The softmax scale, times k_scale if that is a float.
    value_factor: Any


class RowStrides(NamedTuple):
    token: Any
    head: Any
    dim: Any


class CacheStrides(NamedTuple):
    """Element (page, token, head, d) of any layout is at the sum of these, with d split as `block * x + dim`."""

    page: Any
    token: Any
    head: Any
    block: Any
    dim: Any


class Sizes(NamedTuple):
    """What stays the same from layer to layer. A side of the window with no bound is a huge number."""

    q: RowStrides
    k: CacheStrides
    v: CacheStrides
    out: RowStrides
    rows: Any
    pages: Any
    page_size: Any
    left: Any
    right: Any
    softcap: Any
    store_lse: Any


class Buffers(NamedTuple):
    """What belongs to the step. `seed` and `seed_lse` hold the result over a shared prefix."""

    page_map: Any
    partial: Any  # float32 [slots, heads, tile rows, value columns]
    partial_lse: Any
    seed: Any
    seed_lse: Any
    workers: Any
    merges: Any  # Whether the attention kernel merges its own partial results.


class Rows(NamedTuple):
    """For each row of a tile."""

    token: Any
    head: Any
    position: Any
    live: Any


@triton.jit
def regroup(q: RowStrides, k: CacheStrides, v: CacheStrides, out: RowStrides, rest: tl.tuple) -> Sizes:
    """Triton 3.6 loses a constant two tuples deep in a kernel's argument when passing it on, unless it is rebuilt."""
    return Sizes(q, k, v, out, *rest)


@triton.jit
def locate(piece: Piece, kv_head: tl.tensor, offsets: tl.tensor, sizes: Sizes, C: tl.constexpr) -> Rows:
    row = piece.row + offsets
    index = (row.to(tl.uint32) // C.group).to(tl.int32)
    token = piece.q_start + index
    live = (row < piece.row_end) & (token < sizes.rows)
    return Rows(token.to(tl.int64), kv_head * C.group + row - index * C.group, piece.shift + index, live)


@triton.jit
def key_range(piece: Piece, sizes: Sizes, C: tl.constexpr) -> tuple:
    """Where a piece's first key tile starts, and the end of the keys that exist."""
    hi = piece.hi
    if C.page_size == 0:
        hi = tl.where(piece.seq * (C.kv == "padded") < sizes.pages, tl.minimum(hi, sizes.page_size - piece.base), 0)
    return piece.lo // C.align * C.align, hi


@triton.jit
def seen_by_all(piece: Piece, hi: tl.tensor, sizes: Sizes, C: tl.constexpr) -> tuple:
    """The keys that every row of the tile sees. A key tile inside this range needs no mask."""
    first, last = piece.shift + piece.row // C.group, piece.shift + (piece.row_end - 1) // C.group
    return tl.maximum(piece.lo, last - sizes.left), tl.minimum(hi, first + sizes.right + 1)


@triton.jit
def find_pages(
    piece: Piece, keys: tl.tensor, wanted: tl.tensor, sizes: Sizes, buffers: Buffers, C: tl.constexpr
) -> tl.tensor:
    """The page of each key. A number outside the cache becomes its last page."""
    if C.page_size == 0:
        pages = keys * 0 + piece.seq * (C.kv == "padded")
    else:
        pages = tl.load(
            buffers.page_map + piece.base + (keys.to(tl.uint32) // C.page_size).to(tl.int32), mask=wanted, other=0
        )
        pages = tl.minimum(pages.to(tl.uint32), (sizes.pages - 1).to(tl.uint32)).to(tl.int32)
    return pages


@triton.jit
def key_offsets(
    piece: Piece, kv_head: tl.tensor, pages: tl.tensor, keys: tl.tensor, strides: CacheStrides, C: tl.constexpr
) -> tl.tensor:
    """Where each key's row starts, in 64 bits."""
    tokens = piece.base + keys if C.page_size == 0 else (keys.to(tl.uint32) % C.page_size).to(tl.int32)
    head = kv_head.to(tl.int64) * strides.head
    return pages.to(tl.int64) * strides.page + tokens.to(tl.int64) * strides.token + head


@triton.jit
def score_factor(tensors: Tensors) -> tl.tensor:
    factor = tensors.score_factor
    if tensors.k_scale is not None:
        factor *= tl.load(tensors.k_scale).to(tl.float32)
    return factor


@triton.jit
def _tanh(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.fast_tanh:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        # The quotient cancels near 0, where a large cap would magnify its error; the series is exact there.
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        y = tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))
    return y


@triton.jit
def to_logits(
    products: tl.tensor, factor: tl.tensor, rows: Rows, keys: tl.tensor, tensors: Tensors, sizes: Sizes, C: tl.constexpr
) -> tl.tensor:
    """Scale q.k, cap it and add ALiBi."""
    if C.softcap == "tanh":
        logits = _tanh(products * (factor / sizes.softcap), C) * (sizes.softcap * LOG2E)
    elif C.softcap == "softsign":
        logits = products * (factor * LOG2E) / (1 + tl.abs(products * (factor / sizes.softcap)))
    else:
        logits = products * (factor * LOG2E)
    if tensors.alibi_slopes is not None:
        slopes = tl.load(tensors.alibi_slopes + rows.head).to(tl.float32) * LOG2E
        logits -= slopes[:, None] * tl.abs(rows.position[:, None] - keys[None, :]).to(tl.float32)
    return logits


@triton.jit
def first_seen(piece: Piece, rows: Rows, sizes: Sizes) -> tl.tensor:
    return tl.maximum(rows.position - sizes.left, piece.lo)


@triton.jit
def end_seen(hi: tl.tensor, rows: Rows, sizes: Sizes) -> tl.tensor:
    return tl.minimum(rows.position + sizes.right + 1, hi)


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """What to subtract from the logits: their maximum, unless the row has seen nothing."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def add_logit(peak: tl.tensor, total: tl.tensor, logit: tl.tensor) -> tuple:
    """Count one more logit. Returns the new peak and total, the old sum's decay, and the new logit's weight."""
    new_peak = tl.maximum(peak, logit)
    shift = finite_or_zero(new_peak)
    decay, weight = tl.exp2(peak - shift), tl.exp2(logit - shift)
    return new_peak, total * decay + weight, decay, weight


@triton.jit
def divisor(total: tl.tensor) -> tl.tensor:
    """What normalises a row, such that an empty one gives 0 and a log-sum-exp of -inf. NaN stays NaN."""
    return tl.where(total == 0, 1.0, total)


@triton.jit
def finish_rows(
    peak: tl.tensor, total: tl.tensor, rows: Rows, tensors: Tensors, sizes: Sizes, C: tl.constexpr
) -> tl.tensor:
    """Add the sink, store the LSE, and return the factor that turns the accumulator into the output."""
    factor = tensors.value_factor
    if tensors.v_scale is not None:
        factor *= tl.load(tensors.v_scale).to(tl.float32)
    if tensors.sinks is not None:
        sinks = tl.load(tensors.sinks + rows.head).to(tl.float32) * LOG2E
        peak, total, decay, _ = add_logit(peak, total, sinks)
        factor *= decay
    total = divisor(total)
    if sizes.store_lse != 0:
        tl.store(tensors.lse + rows.token * C.q_heads + rows.head, (peak + tl.log2(total)) * LN2, mask=rows.live)
    return factor / total


@triton.jit
def narrow(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Round float32 to the output's type."""
    if C.interpreted and C.dtype == tl.bfloat16:  # The interpreter's cast does not round to nearest.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
        y = tl.where(x != x, 0x7FC0, rounded).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        y = x.to(C.dtype)
    return y


@triton.jit
def within(live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """A mask for rows by columns, which tests the columns only if the tile is wider than the head."""
    return live[:, None] & (columns < WIDTH)[None, :] if PADDED else live[:, None]


@triton.jit
def row_starts(base: tl.tensor, strides: RowStrides, rows: Rows) -> tl.tensor:
    return base + rows.token * strides.token + rows.head.to(tl.int64) * strides.head


@triton.jit
def row_pointers(base: tl.tensor, strides: RowStrides, rows: Rows, columns: tl.tensor) -> tl.tensor:
    return row_starts(base, strides, rows)[:, None] + columns.to(tl.int64)[None, :] * strides.dim


@triton.jit
def store_output(
    out: tl.tensor, rows: Rows, columns: tl.tensor, tensors: Tensors, sizes: Sizes, C: tl.constexpr
) -> None:
    mask = within(rows.live, columns, C.value_dim, C.value_dim % C.value_tile != 0)
    tl.store(row_pointers(tensors.out, sizes.out, rows, columns), out, mask=mask)


@triton.jit
def partial_rows(slot: tl.tensor, head: tl.tensor, offsets: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Row numbers in the buffers of partial results."""
    return (slot * C.heads + head) * C.tile_rows + offsets


@triton.jit
def store_partial(
    acc: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    buffers: Buffers,
    C: tl.constexpr,
) -> None:
    total = divisor(total)
    norm = 1 / total
    tl.store(buffers.partial_lse + at, peak + tl.log2(total), mask=live)
    tl.store(buffers.partial + at[:, None] * C.value_tile + columns[None, :], acc * norm[:, None], mask=live[:, None])


@triton.jit
def fill_spare_rows(
    tokens: tl.tensor, offsets: tl.tensor, columns: tl.tensor, tensors: Tensors, sizes: Sizes, C: tl.constexpr
) -> None:
    """Give the rows of q past the last sequence the result of seeing no key. All programs share this."""
    step: tl.constexpr = offsets.shape[0]
    count = (sizes.rows - tokens) * C.q_heads
    for tile in range(tl.program_id(0), tl.cdiv(count, step), tl.num_programs(0)):
        at = tile * step + offsets
        rows = Rows((tokens + at // C.q_heads).to(tl.int64), at % C.q_heads, at, at < count)
        nothing = (at * 0).to(tl.float32)
        finish_rows(nothing - INF, nothing, rows, tensors, sizes, C)
        for first in range(0, C.value_dim, columns.shape[0]):
            mask = within(rows.live, first + columns, C.value_dim, True)
            zeros = (nothing[:, None] + (columns * 0)[None, :]).to(C.dtype)
            tl.store(row_pointers(tensors.out, sizes.out, rows, first + columns), zeros, mask=mask)


@triton.jit
def add_seed(
    acc: tl.tensor, peak: tl.tensor, total: tl.tensor, rows: Rows, columns: tl.tensor, buffers: Buffers, C: tl.constexpr
) -> tuple:
    """Merge in the result over the shared prefix."""
    at = rows.token * C.q_heads + rows.head
    lse = tl.load(buffers.seed_lse + at, mask=rows.live, other=-INF) * LOG2E
    mask = within(rows.live, columns, C.value_dim, C.value_dim % C.value_tile != 0)
    seed = tl.load(buffers.seed + at[:, None] * C.value_dim + columns[None, :], mask=mask, other=0.0)
    peak, total, decay, weight = add_logit(peak, total, lse)
    return acc * decay[:, None] + seed.to(tl.float32) * weight[:, None], peak, total
