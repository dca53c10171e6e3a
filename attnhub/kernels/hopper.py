"""Prefill for Hopper, in Gluon.

One persistent program a multiprocessor takes records from the schedule's queues, longest first. Some programs start on
the queue that the tensor cores bound and the others on the one that memory bounds, so a mixed batch uses both at once;
a program whose queue is empty helps with the other. Three warpgroups share a program:

- The loader fetches records and fills rings of Q, K and V tiles in shared memory, running ahead into the next record.
  A key tile that is wholly in use comes by TMA, one box a page. A tile on an edge, and every tile of a cache whose pages
  are too small for boxes, comes by `cp.async`, which writes zeros in place of unused rows: their NaN is never read.
- Two consumers take 64 rows each. While the tensor cores multiply one tile's P by V and the next tile's Q by K, a
  consumer computes the softmax in between.

Each ring has a barrier for "full" and one for "free" at every stage.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnhub.kernels import pieces as shared
from attnhub.kernels.launch import admit_next, await_inputs
from attnhub.kernels.pieces import INF, LOG2E, Buffers, Rows, Sizes, Tensors
from attnhub.kernels.schedule import (
    FINISHED,
    HEAVY,
    HEAVY_PROGRAMS,
    LIGHT,
    NEXT_HEAVY,
    TOKENS,
    Piece,
    WorkList,
    read_piece,
    record_and_head,
)

PANEL = gl.constexpr(64)  # Columns in one 128-byte swizzle span. A tile lies in shared memory panel after panel.
TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
BOX = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
HEADROOM = gl.constexpr(6.0)
SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Ring(NamedTuple):
    tiles: Any
    rest: Any  # Columns past the first power of two.
    full: Any
    free: Any


class Rings(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    items: Any  # Beside each Q tile: its record times the number of heads, plus its head; -1 at the end.


@gluon.constexpr_function
def _products(width: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def _sectors(width: int) -> Any:
    """`_products` after one exchange between neighbouring lanes, so that four lanes store a whole 32-byte sector."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 16 << i] for i in range(width.bit_length() - 5)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _ring(STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, REST: gl.constexpr, C: gl.constexpr) -> Ring:
    tiles = gl.allocate_shared_memory(C.dtype, [STAGES, ROWS, WIDTH], TILE)
    rest = gl.allocate_shared_memory(C.dtype, [STAGES, ROWS, REST], TILE) if REST else tiles
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(free.index(stage), 2)
    return Ring(tiles, rest, full, free)


@gluon.jit
def _stage(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def _await_full(ring: Ring, count: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(_stage(ring, count)), _lap(ring, count))


@gluon.jit
def _await_free(ring: Ring, count: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(_stage(ring, count)), _lap(ring, count) ^ 1)


@gluon.jit
def _release(ring: Ring, count: gl.tensor) -> None:
    tl.debug_barrier()  # One thread arrives for the warpgroup.
    mbarrier.arrive(ring.free.index(_stage(ring, count)))


@gluon.jit
def _key_tiles(piece: Piece, sizes: Sizes, C: gl.constexpr) -> tuple:
    """`key_range` and the number of tiles. A piece with no key still takes one, wholly masked."""
    origin, hi = shared.key_range(piece, sizes, C)
    return origin, hi, gl.maximum(gl.cdiv(hi - origin, C.tile_keys), 1)


@gluon.jit
def _copy_rows(
    ring: Ring, count: gl.tensor, starts: gl.tensor, live: gl.tensor, WIDTH: gl.constexpr, REST: gl.constexpr
) -> None:
    """Fill a stage by `cp.async`, from a pointer a row."""
    stage = _stage(ring, count)
    span: gl.constexpr = ring.tiles.shape[2]
    columns = gl.arange(0, span, gl.SliceLayout(0, COPY))
    mask = shared.within(live, columns, WIDTH, span > WIDTH)
    async_copy.async_copy_global_to_shared(ring.tiles.index(stage), starts[:, None] + columns[None, :], mask, ".cg")
    if REST:
        more = span + gl.arange(0, REST, gl.SliceLayout(0, COPY))
        more_mask = shared.within(live, more, WIDTH, span + REST > WIDTH)
        async_copy.async_copy_global_to_shared(
            ring.rest.index(stage), starts[:, None] + more[None, :], more_mask, ".cg"
        )
    # Each thread holds the barrier open until its own copies land; only then may the one expected arrival come.
    async_copy.mbarrier_arrive(ring.full.index(stage))
    tl.debug_barrier()
    mbarrier.arrive(ring.full.index(stage))


@gluon.jit
def _copy_panels(
    source: tma.tensor_descriptor,
    tile: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    places: gl.tuple,
    head: gl.tensor,
    FIRST: gl.constexpr,
    C: gl.constexpr,
) -> None:
    per_panel: gl.constexpr = C.tile_keys // C.box
    panels: gl.constexpr = tile.shape[1] // PANEL
    boxes = tile._reinterpret(C.dtype, [panels * per_panel, 1, 1, C.box, PANEL], BOX)
    for i in gl.static_range(per_panel):
        for panel in gl.static_range(panels):
            at = [places[i][0], head, places[i][1], FIRST + panel * PANEL]
            tma.async_copy_global_to_shared(source, at, full, boxes.index(panel * per_panel + i))


@gluon.jit
def _copy_boxes(
    source: tma.tensor_descriptor,
    ring: Ring,
    count: gl.tensor,
    places: gl.tuple,
    head: gl.tensor,
    REST: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Fill a stage by TMA, from a (page, token) a box. TMA gives zeros for a page outside the cache."""
    stage = _stage(ring, count)
    span: gl.constexpr = ring.tiles.shape[2]
    mbarrier.expect(ring.full.index(stage), C.tile_keys * (span + REST) * 2)
    _copy_panels(source, ring.tiles.index(stage), ring.full.index(stage), places, head, 0, C)
    if REST:
        _copy_panels(source, ring.rest.index(stage), ring.full.index(stage), places, head, span, C)


@gluon.jit
def _places(piece: Piece, start: gl.tensor, buffers: Buffers, C: gl.constexpr) -> tuple:
    places = ()
    for i in gl.static_range(C.tile_keys // C.box):
        key = (start + i * C.box).to(gl.uint32)
        if C.page_size == 0:
            place = (piece.seq * (C.kv == "padded"), piece.base + start)
        else:
            place = (gl.load(buffers.page_map + piece.base + key // C.page_size), (key % C.page_size).to(gl.int32))
        places = places + (place,)  # noqa: RUF005
    return places


@gluon.jit
def _load_rows(
    piece: Piece,
    head: gl.tensor,
    start: gl.tensor,
    hi: gl.tensor,
    count: gl.tensor,
    rings: Rings,
    tensors: Tensors,
    sizes: Sizes,
    buffers: Buffers,
    C: gl.constexpr,
) -> None:
    keys = start + gl.arange(0, C.tile_keys, gl.SliceLayout(1, COPY))
    wanted = (keys >= piece.lo) & (keys < hi)
    pages = shared.find_pages(piece, keys, wanted, sizes, buffers, C)
    _await_free(rings.k, count)
    k_rows = tensors.k + shared.key_offsets(piece, head, pages, keys, sizes.k, C)
    _copy_rows(rings.k, count, k_rows, wanted, C.head_dim, C.head_rest)
    _await_free(rings.v, count)
    v_rows = tensors.v + shared.key_offsets(piece, head, pages, keys, sizes.v, C)
    _copy_rows(rings.v, count, v_rows, wanted, C.value_dim, 0)


@gluon.jit
def _publish(rings: Rings, taken: gl.tensor, item: gl.tensor) -> None:
    _await_free(rings.q, taken)
    rings.items.index(_stage(rings.q, taken)).store(gl.full([1], item, gl.int32, SCALAR))


@gluon.jit
def _load_q(
    piece: Piece, head: gl.tensor, taken: gl.tensor, rings: Rings, tensors: Tensors, sizes: Sizes, C: gl.constexpr
) -> None:
    rows = shared.locate(piece, head, gl.arange(0, C.tile_rows, gl.SliceLayout(1, COPY)), sizes, C)
    starts = tensors.q + rows.token * sizes.q.token + rows.head.to(gl.int64) * sizes.q.head
    _copy_rows(rings.q, taken, starts, rows.live, C.head_dim, C.head_rest)


@gluon.jit
def _item(work: WorkList, queue: gl.tensor, number: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The numbered item of a queue, or -1 past its end."""
    heavy, light = gl.load(work.header + HEAVY), gl.load(work.header + LIGHT)
    record, head = record_and_head(number, heavy, C.heads, C.run)
    item = gl.where(queue == 0, record * C.heads + head, heavy * C.heads + number)
    return gl.where(number < gl.where(queue == 0, heavy, light) * C.heads, item, -1)


@gluon.jit
def _take(work: WorkList, queue: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The next item of a queue. Each program's first is its own by position, so the counters start after those."""
    heavy_programs = gl.load(work.header + HEAVY_PROGRAMS)
    given = gl.where(queue == 0, heavy_programs, gl.num_programs(0) - heavy_programs)
    return _item(work, queue, given + gl.atomic_add(work.header + NEXT_HEAVY + queue, 1, sem="relaxed"), C)


@gluon.jit
def _loader(
    k_boxes: tma.tensor_descriptor,
    v_boxes: tma.tensor_descriptor,
    rings: Rings,
    tensors: Tensors,
    sizes: Sizes,
    work: WorkList,
    buffers: Buffers,
    C: gl.constexpr,
) -> None:
    heavy_programs = gl.load(work.header + HEAVY_PROGRAMS)
    queue = (gl.program_id(0) >= heavy_programs).to(gl.int32)
    item = _item(work, queue, gl.program_id(0) - queue * heavy_programs, C)
    await_inputs(C.overlap)
    if item < 0:
        queue ^= 1
        item = _take(work, queue, C)
    taken, count = gl.to_tensor(0), gl.to_tensor(0)
    while item >= 0:
        piece, head = read_piece(work, item // C.heads), item % C.heads
        origin, hi, tiles = _key_tiles(piece, sizes, C)
        for tile in range(tiles):
            # With one Q stage, the first K and V go ahead, since that stage is the last to come free.
            if C.q_stages > 1:
                if tile == 0:
                    _publish(rings, taken, item)
                    _load_q(piece, head, taken, rings, tensors, sizes, C)
            start = origin + tile * C.tile_keys
            if C.box == 0:
                _load_rows(piece, head, start, hi, count, rings, tensors, sizes, buffers, C)
            elif (start < piece.lo) | (start + C.tile_keys > hi):
                _load_rows(piece, head, start, hi, count, rings, tensors, sizes, buffers, C)
            else:
                places = _places(piece, start, buffers, C)
                _await_free(rings.k, count)
                _copy_boxes(k_boxes, rings.k, count, places, head, C.head_rest, C)
                _await_free(rings.v, count)
                _copy_boxes(v_boxes, rings.v, count, places, head, 0, C)
            if C.q_stages == 1:
                if tile == 0:
                    _publish(rings, taken, item)
                    _load_q(piece, head, taken, rings, tensors, sizes, C)
            count += 1
        taken += 1
        item = _take(work, queue, C)
        if item < 0:
            queue ^= 1
            item = _take(work, queue, C)
    _publish(rings, taken, item)
    tl.debug_barrier()
    mbarrier.arrive(rings.q.full.index(_stage(rings.q, taken)))
    # The last program to find both queues empty resets them for the next layer.
    if gl.atomic_add(work.header + FINISHED, 1) == gl.num_programs(0) - 1:
        for word in gl.static_range(3):
            gl.store(work.header + NEXT_HEAVY + word, 0)


@gluon.jit
def _start_products(
    rings: Rings, taken: gl.tensor, count: gl.tensor, HALF: gl.constexpr, C: gl.constexpr
) -> gl.base_value:
    """Start q.k for one key tile."""
    q_stage, k_stage = _stage(rings.q, taken), _stage(rings.k, count)
    zero = gl.zeros([64, C.tile_keys], gl.float32, _products(C.tile_keys))
    q, k = rings.q.tiles.index(q_stage).slice(64 * HALF, 64), rings.k.tiles.index(k_stage)
    _await_full(rings.k, count)
    if C.fence:
        fence_async_shared()
    products = warpgroup_mma(q, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    if C.head_rest:
        q_rest, k_rest = rings.q.rest.index(q_stage).slice(64 * HALF, 64), rings.k.rest.index(k_stage)
        products = warpgroup_mma(q_rest, k_rest.permute((1, 0)), products, is_async=True)
    return products


class Frame(NamedTuple):
    """What one piece's loop over the keys keeps fixed."""

    piece: Piece
    rows: Rows
    hi: Any
    first: Any  # `seen_by_all`
    last: Any
    factor: Any


@gluon.jit
def _keep(x: gl.tensor, a: gl.tensor, b: gl.tensor, TEST: gl.constexpr) -> gl.tensor:
    """`x` where `a TEST b`, else -inf. As a `where`, all 64 tests are made first and overflow the predicates."""
    code: gl.constexpr = "{ .reg .pred p; setp." + TEST + ".s32 p, $2, $3; selp.f32 $0, $1, 0fFF800000, p; }"
    return gl.inline_asm_elementwise(code, "=f,f,r,r", [x, a, b], gl.float32, True, 1)


@gluon.jit
def _softmax(
    x: gl.tensor, peak: gl.tensor, start: gl.tensor, frame: Frame, tensors: Tensors, sizes: Sizes, C: gl.constexpr
) -> tuple:
    """Turn products into weights. Returns them, the new peak, and the decay of what came before."""
    columns = gl.arange(0, C.tile_keys, gl.SliceLayout(0, _products(C.tile_keys)))
    if C.softcap is None and tensors.alibi_slopes is None:
        factor = frame.factor * LOG2E  # Positive, so it can wait until after the maximum and fuse with the shift.
    else:
        x, factor = shared.to_logits(x, frame.factor, frame.rows, start + columns, tensors, sizes, C), 1.0
    # Bits 1 and 2 of a column come from the lane and the rest from the register, so each test is against a constant.
    of_register, of_lane = (columns & ~6)[None, :], (start + (columns & 6))[None, :]
    if start + C.tile_keys > frame.last:
        x = _keep(x, of_register, shared.end_seen(frame.hi, frame.rows, sizes)[:, None] - of_lane, "lt")
    if C.windowed:
        if start < frame.first:
            x = _keep(x, of_register, shared.first_seen(frame.piece, frame.rows, sizes)[:, None] - of_lane, "ge")
    new_peak = gl.maximum(peak, gl.max(x, 1) * factor)
    if C.lazy:
        new_peak = gl.where(new_peak > peak + HEADROOM, new_peak, peak)
    shift = shared.finite_or_zero(new_peak)
    return gl.exp2(x * factor - shift[:, None]), new_peak, gl.exp2(peak - shift)


@gluon.constexpr_function
def _decay_code(count: int) -> str:
    copies = " ".join(f"mov.f32 ${i}, ${count + i};" for i in range(count))
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    test = f"setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
    return f"{{ .reg .pred p; {copies} {test} vote.sync.any.pred p, p, -1; @!p bra.uni done; {products} done: }}"


@gluon.constexpr_function
def _decay_operands(count: int) -> str:
    return ",".join(["=&f"] * count + ["f"] * 2 * count)


@gluon.jit
def _decay(acc: gl.tensor, decay: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """`acc * decay`, skipped by a warp whose rows all have a decay of 1. Gluon has no branch for one warp."""
    decay = gl.convert_layout(decay, gl.SliceLayout(1, _products(C.value_tile)), assert_trivial=True)[:, None]
    count: gl.constexpr = C.value_tile // 2
    if C.lazy:
        acc = gl.inline_asm_elementwise(
            _decay_code(count), _decay_operands(count), [acc, decay], gl.float32, True, count
        )
    else:
        acc = acc * decay
    return acc


@gluon.jit
def _lane_sums(p: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Each row's sum in four parts, one a lane, which spares the exchange between lanes until the end."""
    return gl.sum(gl.sum(p.reshape([64, C.tile_keys // 8, 4, 2]), 1), 2)


@gluon.jit
def _pack(p: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two a register. Carried round the loop singly, they would be packed again at every turn."""
    even, odd = gl.split(p.reshape([64, C.tile_keys // 2, 2]))
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if C.dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def _start_sums(packed: gl.tensor, acc: gl.tensor, rings: Rings, count: gl.tensor, C: gl.constexpr) -> gl.base_value:
    """Start adding P times V to `acc`."""
    p = gl.join(packed.to(gl.int16), (packed >> 16).to(gl.int16)).to(C.dtype, bitcast=True).reshape([64, C.tile_keys])
    p = gl.convert_layout(p, gl.DotOperandLayout(0, _products(C.value_tile), 2), assert_trivial=True)
    return warpgroup_mma(p, rings.v.tiles.index(_stage(rings.v, count)), acc, is_async=True)


@gluon.jit
def _attend_piece(
    piece: Piece,
    head: gl.tensor,
    taken: gl.tensor,
    count: gl.tensor,
    rings: Rings,
    tensors: Tensors,
    sizes: Sizes,
    buffers: Buffers,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    scores: gl.constexpr = _products(C.tile_keys)
    sums: gl.constexpr = _products(C.value_tile)
    by_row: gl.constexpr = gl.SliceLayout(1, sums)
    products = _start_products(rings, taken, count, HALF, C)
    origin, hi, tiles = _key_tiles(piece, sizes, C)
    rows = shared.locate(piece, head, 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, scores)), sizes, C)
    first, last = shared.seen_by_all(piece, hi, sizes, C)
    frame = Frame(piece, rows, hi, first, last, shared.score_factor(tensors))
    x = warpgroup_mma_wait(0, deps=[products])
    _release(rings.k, count)
    peak = gl.full([64], -INF, gl.float32, gl.SliceLayout(1, scores))
    x, peak, _ = _softmax(x, peak, origin, frame, tensors, sizes, C)
    total = _lane_sums(x, C)
    p = _pack(x, C)
    acc = gl.zeros([64, C.value_tile], gl.float32, sums)
    _await_full(rings.v, count)
    for tile in range(1, tiles):
        next_products = _start_products(rings, taken, count + 1, HALF, C)
        next_acc = _start_sums(p, acc, rings, count, C)
        y = warpgroup_mma_wait(1, deps=[next_products])
        _release(rings.k, count + 1)
        y, peak, decay = _softmax(y, peak, origin + tile * C.tile_keys, frame, tensors, sizes, C)
        total = total * gl.convert_layout(decay, gl.SliceLayout(1, total.type.layout))[:, None] + _lane_sums(y, C)
        # This wait also keeps ptxas from hoisting the next one above the softmax, which would undo the overlap.
        _await_full(rings.v, count + 1)
        acc, p = warpgroup_mma_wait(0, deps=[next_acc, p])
        _release(rings.v, count)
        p = _pack(y, C)
        acc = _decay(acc, decay, C)
        count += 1
    _release(rings.q, taken)
    if C.fence:
        fence_async_shared()
    last_acc = _start_sums(p, acc, rings, count, C)
    acc, p = warpgroup_mma_wait(0, deps=[last_acc, p])
    _release(rings.v, count)

    offsets = 64 * HALF + gl.arange(0, 64, by_row)
    out_rows = shared.locate(piece, head, offsets, sizes, C)
    out_peak, out_total = gl.convert_layout(peak, by_row), gl.convert_layout(gl.sum(total, 1), by_row)
    if piece.pieces > 1:
        at, columns = (
            shared.partial_rows(piece.slot, head, offsets, C),
            gl.arange(0, C.value_tile, gl.SliceLayout(0, sums)),
        )
        shared.store_partial(acc, out_peak, out_total, at, out_rows.live, columns, buffers, C)
    else:
        sectors: gl.constexpr = _sectors(C.value_tile)
        out = (acc * shared.finish_rows(out_peak, out_total, out_rows, tensors, sizes, C)[:, None]).to(C.dtype)
        stored = shared.locate(piece, head, 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, sectors)), sizes, C)
        across = gl.arange(0, C.value_tile, gl.SliceLayout(0, sectors))
        shared.store_output(gl.convert_layout(out, sectors), stored, across, tensors, sizes, C)


@gluon.jit
def _receive(rings: Rings, taken: gl.tensor) -> gl.tensor:
    _await_full(rings.q, taken)
    return gl.max(rings.items.index(_stage(rings.q, taken)).load(SCALAR), 0)


@gluon.jit
def _consumer(
    rings: Rings, tensors: Tensors, sizes: Sizes, work: WorkList, buffers: Buffers, HALF: gl.constexpr, C: gl.constexpr
) -> None:
    await_inputs(C.overlap)
    if HALF == 0:
        offsets, columns = gl.arange(0, 16, gl.SliceLayout(1, COPY)), gl.arange(0, 64, gl.SliceLayout(0, COPY))
        shared.fill_spare_rows(gl.load(work.header + TOKENS), offsets, columns, tensors, sizes, C)
    taken, count = gl.to_tensor(0), gl.to_tensor(0)
    item = _receive(rings, taken)
    while item >= 0:
        piece = read_piece(work, item // C.heads)
        _, _, tiles = _key_tiles(piece, sizes, C)
        if piece.row + 64 * HALF < piece.row_end:
            _attend_piece(piece, item % C.heads, taken, count, rings, tensors, sizes, buffers, HALF, C)
        else:  # No row is this consumer's, so it only passes the tiles on.
            _release(rings.q, taken)
            for tile in range(tiles):
                _await_full(rings.k, count + tile)
                _release(rings.k, count + tile)
                _await_full(rings.v, count + tile)
                _release(rings.v, count + tile)
        count += tiles
        taken += 1
        item = _receive(rings, taken)


@gluon.jit
def attend(
    tensors: Tensors,
    sizes: Sizes,
    work: WorkList,
    buffers: Buffers,
    k_boxes: tma.tensor_descriptor,
    v_boxes: tma.tensor_descriptor,
    C: gl.constexpr,
) -> None:
    admit_next(C.overlap)
    sizes = shared.regroup(sizes.q, sizes.k, sizes.v, sizes.out, sizes[4:])
    rings = Rings(
        _ring(C.q_stages, C.tile_rows, C.head_tile, C.head_rest, C),
        _ring(C.stages, C.tile_keys, C.head_tile, C.head_rest, C),
        _ring(C.stages, C.tile_keys, C.value_tile, 0, C),
        gl.allocate_shared_memory(gl.int32, [C.q_stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    gl.warp_specialize(
        [
            (_consumer, (rings, tensors, sizes, work, buffers, gl.constexpr(0), C)),
            (_consumer, (rings, tensors, sizes, work, buffers, gl.constexpr(1), C)),
            (_loader, (k_boxes, v_boxes, rings, tensors, sizes, work, buffers, C)),
        ],
        [4, 4],
        [C.consumer_registers, 504 - 2 * C.consumer_registers],
    )
