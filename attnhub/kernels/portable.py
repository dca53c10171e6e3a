"""Attention in plain Triton, for every GPU, option and layout.

A program takes one KV head and the records that the schedule gave it. With a *narrow* tile (decode) that is an even
share of the batch's keys, and every key tile is masked, which costs nothing beside the memory traffic. With a *wide*
tile (prefill) it is one record, and only the key tiles on the mask's edges are masked.

A head size that is no power of two is split in two that are, as 576 = 512 + 64. V wider than one tile is shared out by
columns among programs. Every load is masked or clamped, so unused memory is never read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels import pieces as shared
from attnhub.kernels.combine import merge_if_last
from attnhub.kernels.launch import admit_next, await_inputs
from attnhub.kernels.pieces import INF, Buffers, CacheStrides, Rows, Sizes, Tensors
from attnhub.kernels.schedule import HEAVY, TOKENS, Piece, WorkList, read_piece, record_and_head

_WIDEN_PAIRS = tl.constexpr(
    "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $2, 0, 0x3120; mov.b32 {even, odd}, t;"
    " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
)


class Tile(NamedTuple):
    """What one piece's loop over the keys keeps fixed."""

    piece: Piece
    rows: Rows
    kv_head: Any
    hi: Any
    q: Any
    q_rest: Any
    factor: Any
    columns: Any


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.interpreted:  # It has no bfloat16 arithmetic.
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def _from_fp8(byte: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Widen FP8, exactly."""
    if C.native_fp8:
        value = byte.to(tl.float8e4nv if C.fp8 == "e4m3fn" else tl.float8e5, bitcast=True).to(tl.float16)
    else:
        # Put the bits in a float16's place, whose subnormals line up with FP8's, and correct the exponent's bias.
        bits = byte.to(tl.uint16)
        if C.fp8 == "e5m2":
            value = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        elif C.fp8 == "e5m2fnuz":  # Its top exponent holds numbers, not float16's infinities, so lower that one first.
            top = (bits & 0x7C) == 0x7C
            value = (tl.where(top, bits - 4, bits) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
            value = tl.where(byte == 0x80, float("nan"), tl.where(top, value, value * 0.5))
        else:
            value = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
            if C.fp8 == "e4m3fn":
                value = tl.where((byte & 0x7F) == 0x7F, float("nan"), value * 256.0)
            else:
                value = tl.where(byte == 0x80, float("nan"), value * 128.0)
    return value.to(C.dot_dtype)


@triton.jit
def _load_pairs(starts: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """The even columns of e4m3 rows, and the odd ones, as float16.

    Loaded as 16-bit pairs, they reach the tensor cores by `ldmatrix`. As bytes, each would take a load of its own.
    """
    rows = starts.to(tl.pointer_type(tl.int16))
    pairs = tl.load(rows[:, None] + tl.arange(0, WIDTH // 2)[None, :], mask=wanted[:, None], other=0)
    return tl.inline_asm_elementwise(_WIDEN_PAIRS, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2)


@triton.jit
def _load_cache(
    starts: tl.tensor,
    strides: CacheStrides,
    wanted: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    X: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Keys by columns. `X` is the blocked layout's innermost size, or 0."""
    if X:
        across = (columns // X).to(tl.int64) * strides.block + (columns % X).to(tl.int64) * strides.dim
    else:
        across = columns.to(tl.int64) * strides.dim
    tile = tl.load(starts[:, None] + across[None, :], mask=shared.within(wanted, columns, WIDTH, PADDED), other=0)
    if C.fp8 != "":
        tile = _from_fp8(tile, C)
    return tile


@triton.jit
def _load_k(starts: tl.tensor, wanted: tl.tensor, sizes: Sizes, C: tl.constexpr) -> tuple:
    """K's columns in two parts: even and odd, or the first power of two and the rest, if there is any."""
    if C.paired:
        k, rest = _load_pairs(starts, wanted, C.head_dim)
    else:
        k = _load_cache(
            starts, sizes.k, wanted, tl.arange(0, C.head_tile), C.head_dim, C.head_dim < C.head_tile, C.x, C
        )
        rest = k
        if C.head_rest:
            padded: tl.constexpr = C.head_dim < C.head_tile + C.head_rest
            columns = C.head_tile + tl.arange(0, C.head_rest)
            rest = _load_cache(starts, sizes.k, wanted, columns, C.head_dim, padded, C.x, C)
    return k, rest


@triton.jit
def _load_q(rows: Rows, columns: tl.tensor, tensors: Tensors, sizes: Sizes, C: tl.constexpr) -> tl.tensor:
    mask = shared.within(rows.live, columns, C.head_dim, C.head_dim < C.head_tile + C.head_rest)
    return tl.load(shared.row_pointers(tensors.q, sizes.q, rows, columns), mask=mask, other=0)


@triton.jit
def _to_float16(q: tl.tensor, q_rest: tl.tensor, factor: tl.tensor) -> tuple:
    """Scale each bfloat16 row by a power of two into float16's range, since FP8 widens to float16 fastest."""
    q, q_rest = q.to(tl.float32), q_rest.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(q), 1), tl.max(tl.abs(q_rest), 1))
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64)[:, None]
    up = ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    down = ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    return (q * up).to(tl.float16), (q_rest * up).to(tl.float16), factor * down


@triton.jit
def _wanted(tile: Tile, start: tl.tensor, C: tl.constexpr) -> tuple:
    keys = start // C.align * C.align + tl.arange(0, C.tile_keys)
    wanted = keys < tile.hi
    if C.align > 1:
        wanted &= keys >= tile.piece.lo
    return keys, wanted


@triton.jit
def _pages(piece: Piece, start: tl.tensor, hi: tl.tensor, sizes: Sizes, buffers: Buffers, C: tl.constexpr) -> tl.tensor:
    keys = start // C.align * C.align + tl.arange(0, C.tile_keys)
    return shared.find_pages(piece, keys, keys // C.align * C.align < hi, sizes, buffers, C)


@triton.jit
def _step(
    state: tl.tuple,
    tile: Tile,
    start: tl.tensor,
    pages: tl.tensor,
    tensors: Tensors,
    sizes: Sizes,
    EDGE: tl.constexpr,
    C: tl.constexpr,
) -> tuple:
    """Take one key tile into the running softmax. With `C.paired`, `acc` holds V's even columns and `odd` the rest."""
    acc, odd, peak, total = state
    keys, wanted = _wanted(tile, start, C)
    if not EDGE:
        wanted = tl.full([C.tile_keys], True, tl.int1)
    k, k_rest = _load_k(
        tensors.k + shared.key_offsets(tile.piece, tile.kv_head, pages, keys, sizes.k, C), wanted, sizes, C
    )
    products = _dot(tile.q, tl.trans(k), tl.zeros([C.dot_rows, C.tile_keys], tl.float32), C)
    if C.head_rest or C.paired:
        products = _dot(tile.q_rest, tl.trans(k_rest), products, C)
    v_rows = tensors.v + shared.key_offsets(tile.piece, tile.kv_head, pages, keys, sizes.v, C)
    padded: tl.constexpr = C.value_dim % C.value_tile != 0
    if C.paired:
        v, v_odd = _load_pairs(v_rows, wanted, C.value_dim)
    elif C.value_in_key:
        v = k
    elif C.align > 1 and EDGE:  # V runs along the keys: load whole vectors, which stay inside the page.
        v = _load_cache(v_rows, sizes.v, keys // C.align * C.align < tile.hi, tile.columns, C.value_dim, padded, 0, C)
        v = tl.where(wanted[:, None], v, tl.zeros_like(v))
    else:
        v = _load_cache(v_rows, sizes.v, wanted, tile.columns, C.value_dim, padded, 0, C)

    logits = shared.to_logits(products, tile.factor, tile.rows, keys, tensors, sizes, C)
    if EDGE:
        seen = keys[None, :] < shared.end_seen(tile.hi, tile.rows, sizes)[:, None]
        if C.windowed or C.align > 1:
            seen &= keys[None, :] >= shared.first_seen(tile.piece, tile.rows, sizes)[:, None]
        logits = tl.where(seen, logits, -INF)
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    shift = shared.finite_or_zero(new_peak)
    p, decay = tl.exp2(logits - shift[:, None]), tl.exp2(peak - shift)
    rounded = shared.narrow(p, C) if C.dot_dtype == C.dtype else p.to(C.dot_dtype)
    if C.paired:
        odd = _dot(rounded, v_odd, odd * decay[:, None], C)
    return _dot(rounded, v, acc * decay[:, None], C), odd, new_peak, total * decay + tl.sum(p, 1)


@triton.jit
def _attend_piece(
    piece: Piece, head: tl.tensor, tensors: Tensors, sizes: Sizes, work: WorkList, buffers: Buffers, C: tl.constexpr
) -> None:
    kv_head = head // C.value_tiles
    columns = head % C.value_tiles * C.value_tile + tl.arange(0, C.value_tile)
    rows = shared.locate(piece, kv_head, tl.arange(0, C.dot_rows), sizes, C)
    origin, hi = shared.key_range(piece, sizes, C)
    pages = _pages(piece, origin, hi, sizes, buffers, C)
    await_inputs(C.overlap)

    q = _load_q(rows, tl.arange(0, C.head_tile), tensors, sizes, C)
    q_rest = _load_q(rows, C.head_tile + tl.arange(0, C.head_rest), tensors, sizes, C) if C.head_rest else q
    factor = shared.score_factor(tensors)
    if C.dot_dtype != C.dtype:
        q, q_rest, factor = _to_float16(q, q_rest, factor)
    if C.paired:
        q, q_rest = tl.split(q.reshape(C.dot_rows, C.head_tile // 2, 2))
    tile = Tile(piece, rows, kv_head, hi, q, q_rest, factor, columns)
    acc = tl.zeros([C.dot_rows, C.value_tile // 2 if C.paired else C.value_tile], tl.float32)
    state = (acc, acc, tl.full([C.dot_rows], -INF, tl.float32), tl.zeros([C.dot_rows], tl.float32))

    if C.wide:
        tiles = tl.cdiv(tl.maximum(hi - origin, 0), C.tile_keys)
        first, last = shared.seen_by_all(piece, hi, sizes, C)
        before = tl.minimum(tl.cdiv(first - origin, C.tile_keys), tiles)
        inside = tl.maximum(tl.maximum(last - origin, 0) // C.tile_keys - before, 0)
        for i in range(before, before + inside):
            start = origin + i * C.tile_keys
            state = _step(state, tile, start, _pages(piece, start, hi, sizes, buffers, C), tensors, sizes, False, C)
        for i in tl.range(tiles - inside, num_stages=1):
            start = origin + tl.where(i < before, i, i + inside) * C.tile_keys
            state = _step(state, tile, start, _pages(piece, start, hi, sizes, buffers, C), tensors, sizes, True, C)
    else:
        for start in range(origin, hi, C.tile_keys):
            state = _step(state, tile, start, pages, tensors, sizes, True, C)
            # Read one turn ahead, page numbers take no stage of the pipeline from K and V.
            pages = _pages(piece, start + C.tile_keys, hi, sizes, buffers, C)

    acc, odd, peak, total = state
    if C.paired:
        acc = tl.join(acc, odd).reshape(C.dot_rows, C.value_tile)
    if piece.pieces > 1:
        at = shared.partial_rows(piece.slot, head, tl.arange(0, C.dot_rows), C)
        shared.store_partial(acc, peak, total, at, rows.live, tl.arange(0, C.value_tile), buffers, C)
        if not C.wide and buffers.merges != 0:
            merge_if_last(piece, head, tensors, sizes, work, buffers, C)
    else:
        if not C.wide and piece.seeded != 0:
            acc, peak, total = shared.add_seed(acc, peak, total, rows, columns, buffers, C)
        out = acc * shared.finish_rows(peak, total, rows, tensors, sizes, C)[:, None]
        shared.store_output(shared.narrow(out, C), rows, columns, tensors, sizes, C)


@triton.jit
def attend(tensors: Tensors, sizes: Sizes, work: WorkList, buffers: Buffers, C: tl.constexpr) -> None:
    admit_next(C.overlap)
    sizes = shared.regroup(sizes.q, sizes.k, sizes.v, sizes.out, sizes[4:])
    records, tokens = tl.load(work.header + HEAVY), tl.load(work.header + TOKENS)
    if C.wide:
        record, head = record_and_head(tl.program_id(0), records, C.heads, C.run)
        if tl.program_id(0) < records * C.heads:
            _attend_piece(read_piece(work, record), head, tensors, sizes, work, buffers, C)
    else:
        worker, head = tl.program_id(0) // C.heads, tl.program_id(0) % C.heads
        end, count = worker + 1, (worker < records).to(tl.int32)
        if buffers.workers > 0:
            end, count = tl.load(work.spans + 2 * worker), tl.load(work.spans + 2 * worker + 1)
        for i in range(count):
            _attend_piece(read_piece(work, end - count + i), head, tensors, sizes, work, buffers, C)
    await_inputs(C.overlap)
    shared.fill_spare_rows(tokens, tl.arange(0, 16), tl.arange(0, 64), tensors, sizes, C)
