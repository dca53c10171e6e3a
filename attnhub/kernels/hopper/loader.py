"""The loaders, two warps each. One takes items from the queues and loads Q and K; the other follows it with V."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
)

from attnhub.kernels import pieces as shared
from attnhub.kernels.hopper.rings import TILE, Ring, Rings, await_free, key_tiles, publish, receive, row_layout, stage_of
from attnhub.kernels.launch import await_inputs
from attnhub.kernels.pieces import Buffers, CacheStrides, Sizes, Tensors
from attnhub.kernels.schedule import (
    FINISHED,
    HEAVY,
    HEAVY_PROGRAMS,
    LIGHT,
    NEXT_HEAVY,
    Piece,
    WorkList,
    read_piece,
    record_and_head,
)

PANEL = gl.constexpr(64)  # Columns in one 128-byte swizzle span. A tile lies in shared memory panel after panel.
BOX = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
COPY = gl.constexpr(row_layout(2))
CHUNK = gl.constexpr(32)  # Rows copied at a time, so that their pointers fit in a loader's few registers.


class Cache(NamedTuple):
    """K or V: its ring, and the two ways to address it."""

    ring: Ring
    base: Any
    strides: CacheStrides
    boxes: Any


@gluon.jit
def _copy_columns(
    tile: gl.shared_memory_descriptor,
    chunk: gl.tensor,
    starts: gl.tensor,
    live: gl.tensor,
    FIRST: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    chunks: gl.constexpr = tile.shape[0] // starts.shape[0]
    panels: gl.constexpr = tile.shape[1] // PANEL
    parts = tile._reinterpret(tile.dtype, [panels * chunks, starts.shape[0], PANEL], TILE)
    for panel in gl.static_range(panels):
        columns = FIRST + panel * PANEL + gl.arange(0, PANEL, gl.SliceLayout(0, COPY))
        mask = shared.within(live, columns, WIDTH, FIRST + (panel + 1) * PANEL > WIDTH)
        part = parts.index(panel * chunks + chunk)
        async_copy.async_copy_global_to_shared(part, starts[:, None] + columns[None, :], mask, ".cg")


@gluon.jit
def _copy_rows(
    ring: Ring,
    count: gl.tensor,
    chunk: gl.tensor,
    starts: gl.tensor,
    live: gl.tensor,
    WIDTH: gl.constexpr,
    REST: gl.constexpr,
) -> None:
    """Fill one chunk of a stage's rows by `cp.async`, from a pointer a row."""
    stage = stage_of(ring, count)
    _copy_columns(ring.tiles.index(stage), chunk, starts, live, 0, WIDTH)
    if REST:
        _copy_columns(ring.rest.index(stage), chunk, starts, live, ring.tiles.shape[2], WIDTH)


@gluon.jit
def _announce_rows(ring: Ring, count: gl.tensor) -> None:
    # Each thread holds the barrier open until its own copies land; only then may the one expected arrival come.
    # As in FlashAttention-3, that barrier is all that stands between these copies and the tensor cores' reads.
    full = ring.full.index(stage_of(ring, count))
    async_copy.mbarrier_arrive(full)
    tl.debug_barrier()
    mbarrier.arrive(full)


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
    stage = stage_of(ring, count)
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
        places = places + (place,)  # type: ignore[assignment]  # noqa: RUF005
    return places


@gluon.jit
def _load_tile(
    cache: Cache,
    piece: Piece,
    head: gl.tensor,
    start: gl.tensor,
    hi: gl.tensor,
    count: gl.tensor,
    sizes: Sizes,
    buffers: Buffers,
    WIDTH: gl.constexpr,
    REST: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if C.box == 0 or (start < piece.lo) | (start + C.tile_keys > hi):
        step: gl.constexpr = CHUNK if C.box else C.tile_keys  # Whole, all page numbers are read while it waits.
        for chunk in range(C.tile_keys // step):
            keys = start + chunk * step + gl.arange(0, step, gl.SliceLayout(1, COPY))
            wanted = (keys >= piece.lo) & (keys < hi)
            pages = shared.find_pages(piece, keys, wanted, sizes, buffers, C)
            await_free(cache.ring, count)
            rows = cache.base + shared.key_offsets(piece, head, pages, keys, cache.strides, C)
            _copy_rows(cache.ring, count, chunk, rows, wanted, WIDTH, REST)
        _announce_rows(cache.ring, count)
    else:
        places = _places(piece, start, buffers, C)
        await_free(cache.ring, count)
        _copy_boxes(cache.boxes, cache.ring, count, places, head, REST, C)


@gluon.jit
def _load_q(
    piece: Piece, head: gl.tensor, taken: gl.tensor, rings: Rings, tensors: Tensors, sizes: Sizes, C: gl.constexpr
) -> None:
    await_free(rings.q, taken)
    for chunk in range(C.tile_rows // CHUNK):
        rows = shared.locate(piece, head, chunk * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(1, COPY)), sizes, C)
        starts = tensors.q + rows.token * sizes.q.token + rows.head.to(gl.int64) * sizes.q.head
        _copy_rows(rings.q, taken, chunk, starts, rows.live, C.head_dim, C.head_rest)
    _announce_rows(rings.q, taken)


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
def load_keys(
    boxes: tma.tensor_descriptor,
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
    cache = Cache(rings.k, tensors.k, sizes.k, boxes)
    publish(rings.items, taken, item)
    while item >= 0:
        piece, head = read_piece(work, item // C.heads), item % C.heads
        origin, hi, tiles = key_tiles(piece, sizes, C)
        if C.q_stages > 1:
            _load_q(piece, head, taken, rings, tensors, sizes, C)
        for tile in range(tiles):
            start = origin + tile * C.tile_keys
            _load_tile(cache, piece, head, start, hi, count + tile, sizes, buffers, C.head_dim, C.head_rest, C)
            if C.q_stages == 1 and tile == 0:  # A single Q stage comes free later than K's.
                _load_q(piece, head, taken, rings, tensors, sizes, C)
        count += tiles
        taken += 1
        item = _take(work, queue, C)
        if item < 0:
            queue ^= 1
            item = _take(work, queue, C)
        publish(rings.items, taken, item)
    # The last program to find both queues empty resets them for the next layer.
    if gl.atomic_add(work.header + FINISHED, 1) == gl.num_programs(0) - 1:
        for word in gl.static_range(3):
            gl.store(work.header + NEXT_HEAVY + word, 0)


@gluon.jit
def load_values(
    boxes: tma.tensor_descriptor,
    rings: Rings,
    tensors: Tensors,
    sizes: Sizes,
    work: WorkList,
    buffers: Buffers,
    C: gl.constexpr,
) -> None:
    await_inputs(C.overlap)
    cache = Cache(rings.v, tensors.v, sizes.v, boxes)
    taken, count = gl.to_tensor(0), gl.to_tensor(0)
    item = receive(rings.items, taken)
    while item >= 0:
        piece, head = read_piece(work, item // C.heads), item % C.heads
        origin, hi, tiles = key_tiles(piece, sizes, C)
        for tile in range(tiles):
            start = origin + tile * C.tile_keys
            _load_tile(cache, piece, head, start, hi, count + tile, sizes, buffers, C.value_dim, 0, C)
        count += tiles
        taken += 1
        item = receive(rings.items, taken)
