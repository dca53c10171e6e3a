"""A consumer warpgroup: 64 rows of each item, with the softmax overlapping the matrix products."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnhub.kernels import pieces as shared
from attnhub.kernels.hopper.rings import Rings, await_full, key_tiles, receive, release, row_layout, stage_of
from attnhub.kernels.hopper.softmax import Frame, anchored, decayed, lane_sums, pack, product_layout, weigh
from attnhub.kernels.launch import await_inputs
from attnhub.kernels.pieces import INF, Buffers, Sizes, Tensors
from attnhub.kernels.schedule import TOKENS, Piece, WorkList, read_piece


@gluon.constexpr_function
def sector_layout(width: int) -> Any:
    """`product_layout` after one exchange between neighbouring lanes, so that four lanes store a 32-byte sector."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 16 << i] for i in range(width.bit_length() - 5)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _start_products(
    rings: Rings, taken: gl.tensor, count: gl.tensor, HALF: gl.constexpr, C: gl.constexpr
) -> gl.base_value:
    """Start q.k for one key tile."""
    q_stage, k_stage = stage_of(rings.q, taken), stage_of(rings.k, count)
    zero = gl.zeros([64, C.tile_keys], gl.float32, product_layout(C.tile_keys))
    q, k = rings.q.tiles.index(q_stage).slice(64 * HALF, 64), rings.k.tiles.index(k_stage)
    await_full(rings.k, count)
    products = warpgroup_mma(q, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    if C.head_rest:
        q_rest, k_rest = rings.q.rest.index(q_stage).slice(64 * HALF, 64), rings.k.rest.index(k_stage)
        products = warpgroup_mma(q_rest, k_rest.permute((1, 0)), products, is_async=True)
    return products


@gluon.jit
def _start_sums(packed: gl.tensor, acc: gl.tensor, rings: Rings, count: gl.tensor, C: gl.constexpr) -> gl.base_value:
    """Start adding P times V to `acc`."""
    p = gl.join(packed.to(gl.int16), (packed >> 16).to(gl.int16)).to(C.dtype, bitcast=True).reshape([64, C.tile_keys])
    p = gl.convert_layout(p, gl.DotOperandLayout(0, product_layout(C.value_tile), 2), assert_trivial=True)
    return warpgroup_mma(p, rings.v.tiles.index(stage_of(rings.v, count)), acc, is_async=True)


@gluon.jit
def _sum_keys(
    piece: Piece,
    head: gl.tensor,
    taken: gl.tensor,
    count: gl.tensor,
    rings: Rings,
    tensors: Tensors,
    sizes: Sizes,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> tuple:
    """The weighted sum of a piece's values, with each row's peak and its total in four parts."""
    scores: gl.constexpr = product_layout(C.tile_keys)
    products = _start_products(rings, taken, count, HALF, C)
    origin, hi, tiles = key_tiles(piece, sizes, C)
    rows = shared.locate(piece, head, 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, scores)), sizes, C)
    first, last = shared.seen_by_all(piece, hi, sizes, C)
    frame = Frame(piece, rows, hi, first, last, shared.score_factor(tensors))
    x = warpgroup_mma_wait(0, deps=[products])
    release(rings.k, count)
    peak = gl.full([64], -INF, gl.float32, gl.SliceLayout(1, scores))
    x, peak, _ = weigh(x, peak, origin, frame, tensors, sizes, C)
    total = lane_sums(x, C)
    p = pack(x, C)
    acc = gl.zeros([64, C.value_tile], gl.float32, product_layout(C.value_tile))
    await_full(rings.v, count)
    for tile in range(1, tiles):
        next_products = _start_products(rings, taken, count + 1, HALF, C)
        next_acc = _start_sums(p, acc, rings, count, C)
        y = warpgroup_mma_wait(1, deps=[next_products])
        release(rings.k, count + 1)
        y, peak, decay = weigh(y, peak, origin + tile * C.tile_keys, frame, tensors, sizes, C)
        total = anchored(
            total * gl.convert_layout(decay, gl.SliceLayout(1, total.type.layout))[:, None] + lane_sums(y, C)
        )
        acc, p = warpgroup_mma_wait(0, deps=[next_acc, p])
        release(rings.v, count)
        p = pack(y, C)
        acc = decayed(acc, decay, C)
        count += 1
        await_full(rings.v, count)
    release(rings.q, taken)
    last_acc = _start_sums(p, acc, rings, count, C)
    acc, p = warpgroup_mma_wait(0, deps=[last_acc, p])
    release(rings.v, count)
    return acc, peak, total


@gluon.jit
def _store(
    state: gl.tuple,
    piece: Piece,
    head: gl.tensor,
    tensors: Tensors,
    sizes: Sizes,
    buffers: Buffers,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    sums: gl.constexpr = product_layout(C.value_tile)
    by_row: gl.constexpr = gl.SliceLayout(1, sums)
    acc, peak, total = state[0], gl.convert_layout(state[1], by_row), gl.convert_layout(gl.sum(state[2], 1), by_row)
    offsets = 64 * HALF + gl.arange(0, 64, by_row)
    rows = shared.locate(piece, head, offsets, sizes, C)
    if piece.pieces > 1:
        at = shared.partial_rows(piece.slot, head, offsets, C)
        columns = gl.arange(0, C.value_tile, gl.SliceLayout(0, sums))
        shared.store_partial(acc, peak, total, at, rows.live, columns, buffers, C)
    else:
        sectors: gl.constexpr = sector_layout(C.value_tile)
        out = (acc * shared.finish_rows(peak, total, rows, tensors, sizes, C)[:, None]).to(C.dtype)
        stored = shared.locate(piece, head, 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, sectors)), sizes, C)
        across = gl.arange(0, C.value_tile, gl.SliceLayout(0, sectors))
        # Not `store_output`: a stride of 1 reaches the second consumer as a variable, and its stores would be scalar.
        where = shared.row_starts(tensors.out, sizes.out, stored)[:, None] + across[None, :]
        mask = shared.within(stored.live, across, C.value_dim, C.value_dim < C.value_tile)
        gl.store(where, gl.convert_layout(out, sectors), mask=mask)


@gluon.jit
def consume(
    rings: Rings, tensors: Tensors, sizes: Sizes, work: WorkList, buffers: Buffers, HALF: gl.constexpr, C: gl.constexpr
) -> None:
    await_inputs(C.overlap)
    if HALF == 0:
        lines: gl.constexpr = row_layout(4)
        offsets, columns = gl.arange(0, 16, gl.SliceLayout(1, lines)), gl.arange(0, 64, gl.SliceLayout(0, lines))
        shared.fill_spare_rows(gl.load(work.header + TOKENS), offsets, columns, tensors, sizes, C)
    taken, count = gl.to_tensor(0), gl.to_tensor(0)
    item = receive(rings.items, taken)
    while item >= 0:
        piece, head = read_piece(work, item // C.heads), item % C.heads
        _, _, tiles = key_tiles(piece, sizes, C)
        await_full(rings.q, taken)
        if piece.row + 64 * HALF < piece.row_end:
            state = _sum_keys(piece, head, taken, count, rings, tensors, sizes, HALF, C)
            _store(state, piece, head, tensors, sizes, buffers, HALF, C)
        else:  # No row is this consumer's, so it only passes the tiles on.
            release(rings.q, taken)
            for tile in range(tiles):
                await_full(rings.k, count + tile)
                release(rings.k, count + tile)
                await_full(rings.v, count + tile)
                release(rings.v, count + tile)
        count += tiles
        taken += 1
        item = receive(rings.items, taken)
