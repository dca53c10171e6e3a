"""The loaders, two warps each. One takes items from the queues and loads Q and K; the other follows it with V.

A lone warp beside two busy consumers gets few issue slots, so the usual tile takes as few instructions as can be.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnhub.kernels import pieces as shared
from attnhub.kernels.hopper.copies import COPY, announce_rows, copy_boxes, copy_rows
from attnhub.kernels.hopper.rings import Ring, Rings, await_free, key_tiles, publish, receive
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

CHUNK = gl.constexpr(32)  # Rows copied at a time, where all their pointers would not fit in a loader's few registers.
BY_ROW = gl.constexpr(gl.SliceLayout(1, COPY.value))


class Cache(NamedTuple):
    """K or V: its ring, and the two ways to address it."""

    ring: Ring
    base: Any
    strides: CacheStrides
    boxes: Any


class Queues(NamedTuple):
    """The header's words that taking an item needs."""

    heavy: Any
    light: Any
    heavy_programs: Any
    counters: Any


@gluon.jit
def _places(piece: Piece, start: gl.tensor, buffers: Buffers, C: gl.constexpr) -> tuple:
    places = ()
    for i in gl.static_range(C.tile_keys // C.box):
        key = (start + i * C.box).to(gl.uint32)
        if C.page_size == 0:
            place = (piece.seq * (C.kv == "padded"), piece.base + start)
        else:
            page = gl.load(buffers.page_map + piece.base + key // C.page_size, mask=key < piece.end, other=-1)
            place = (page, (key % C.page_size).to(gl.int32) if C.page_size > C.box else 0)
        places = places + (place,)  # type: ignore[assignment]  # noqa: RUF005
    return places


@gluon.jit
def _paged_rows(
    cache: Cache, piece: Piece, head: gl.tensor, start: gl.tensor, sizes: Sizes, buffers: Buffers, C: gl.constexpr
) -> gl.tensor:
    """A pointer to each key of a tile that is wholly in use."""
    offsets = gl.arange(0, C.tile_keys, BY_ROW).to(gl.uint32)
    if C.align < C.page_size:  # Otherwise the tile starts on a page, and these are constants.
        offsets += start.to(gl.uint32) % C.page_size
    entries = buffers.page_map + piece.base + start.to(gl.uint32) // C.page_size
    pages = gl.minimum(gl.load(entries + offsets // C.page_size).to(gl.uint32), (sizes.pages - 1).to(gl.uint32))
    firsts = cache.base + head.to(gl.int64) * cache.strides.head + _times(offsets % C.page_size, cache.strides.token)
    return firsts + _times(pages, cache.strides.page)


@gluon.jit
def _times(index: gl.tensor, stride: gl.tensor) -> gl.tensor:
    """With both unsigned and 32-bit, the 64-bit product is one instruction."""
    if stride.dtype == gl.int32:
        stride = stride.to(gl.uint32)
    return index.to(gl.int64) * stride.to(gl.int64)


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
    IS_KEY: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Unused rows of V become zeros. Those of K may hold anything, since the mask replaces their scores."""
    width: gl.constexpr = C.head_dim if IS_KEY else C.value_dim
    rest: gl.constexpr = C.head_rest if IS_KEY else 0
    in_use = (start >= piece.lo) & (start + C.tile_keys <= piece.end)
    if C.box and (IS_KEY or in_use):
        places = _places(piece, start, buffers, C)
        await_free(cache.ring, count)
        copy_boxes(cache.boxes, cache.ring, count, places, head, rest, C)
    elif C.box == 0 and C.page_size > 0 and in_use:
        starts = _paged_rows(cache, piece, head, start, sizes, buffers, C)
        await_free(cache.ring, count)
        copy_rows(cache.ring, count, 0, starts, gl.full([C.tile_keys], True, gl.int1, BY_ROW), width, rest)
        announce_rows(cache.ring, count)
    else:
        await_free(cache.ring, count)
        for chunk in range(C.tile_keys // CHUNK):
            keys = start + chunk * CHUNK + gl.arange(0, CHUNK, BY_ROW)
            wanted = (keys >= piece.lo) & (keys < hi)
            pages = shared.find_pages(piece, keys, wanted, sizes, buffers, C)
            rows = cache.base + shared.key_offsets(piece, head, pages, keys, cache.strides, C)
            copy_rows(cache.ring, count, chunk, rows, wanted, width, rest)
        announce_rows(cache.ring, count)


@gluon.jit
def _load_q(
    piece: Piece, head: gl.tensor, taken: gl.tensor, rings: Rings, tensors: Tensors, sizes: Sizes, C: gl.constexpr
) -> None:
    offsets = gl.arange(0, CHUNK, BY_ROW)
    rows = shared.locate(piece, head, offsets, sizes, C)
    starts, live = shared.row_starts(tensors.q, sizes.q, rows), rows.live
    tokens = gl.maximum(gl.minimum(sizes.rows - piece.q_start, piece.row_end // C.group + 1), 0)
    end = gl.minimum(piece.row_end, tokens * C.group) - piece.row
    await_free(rings.q, taken)
    for chunk in range(C.tile_rows // CHUNK):
        copy_rows(rings.q, taken, chunk, starts, live, C.head_dim, C.head_rest)
        offsets += CHUNK
        if CHUNK % C.group == 0:  # The next chunk is the same heads, so many tokens on.
            starts, live = starts + sizes.q.token.to(gl.int64) * (CHUNK // C.group), offsets < end
        else:
            rows = shared.locate(piece, head, offsets, sizes, C)
            starts, live = shared.row_starts(tensors.q, sizes.q, rows), rows.live
    announce_rows(rings.q, taken)


@gluon.jit
def _item(queues: Queues, queue: gl.tensor, number: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The numbered item of a queue, or -1 past its end."""
    record, head = record_and_head(number, queues.heavy, C.heads, C.run)
    item = gl.where(queue == 0, record * C.heads + head, queues.heavy * C.heads + number)
    return gl.where(number < gl.where(queue == 0, queues.heavy, queues.light) * C.heads, item, -1)


@gluon.jit
def _take(queues: Queues, queue: gl.tensor, C: gl.constexpr) -> tuple:
    """The next item, from the other queue once this one is empty, and the queue to ask next time.

    Each program's first item is its own by position, so the counters start after those.
    """
    item, tries = gl.to_tensor(-1), gl.to_tensor(0)
    while (item < 0) & (tries < 2):
        given = gl.where(queue == 0, queues.heavy_programs, gl.num_programs(0) - queues.heavy_programs)
        item = _item(queues, queue, given + gl.atomic_add(queues.counters + queue, 1, sem="relaxed"), C)
        queue ^= (item < 0).to(gl.int32)
        tries += 1
    return item, queue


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
    header = work.header
    queues = Queues(
        gl.load(header + HEAVY), gl.load(header + LIGHT), gl.load(header + HEAVY_PROGRAMS), header + NEXT_HEAVY
    )
    queue = (gl.program_id(0) >= queues.heavy_programs).to(gl.int32)
    item = _item(queues, queue, gl.program_id(0) - queue * queues.heavy_programs, C)
    await_inputs(C.overlap)
    if item < 0:
        item, queue = _take(queues, queue ^ 1, C)
    taken, count = gl.to_tensor(0), gl.to_tensor(0)
    cache = Cache(rings.k, tensors.k, sizes.k, boxes)
    publish(rings.items, taken, item)
    while item >= 0:
        piece, head = read_piece(work, item // C.heads), item % C.heads
        origin, hi, tiles = key_tiles(piece, sizes, C)
        if C.q_stages > 1:
            _load_q(piece, head, taken, rings, tensors, sizes, C)
        for tile in range(tiles):
            _load_tile(cache, piece, head, origin + tile * C.tile_keys, hi, count + tile, sizes, buffers, True, C)
            if C.q_stages == 1 and tile == 0:  # A single Q stage comes free later than K's.
                _load_q(piece, head, taken, rings, tensors, sizes, C)
        item, queue = _take(queues, queue, C)
        count += tiles
        taken += 1
        publish(rings.items, taken, item)
    # The last program to find both queues empty resets them for the next layer.
    if gl.atomic_add(header + FINISHED, 1) == gl.num_programs(0) - 1:
        for word in gl.static_range(3):
            gl.store(header + NEXT_HEAVY + word, 0)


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
            _load_tile(cache, piece, head, origin + tile * C.tile_keys, hi, count + tile, sizes, buffers, False, C)
        count += tiles
        taken += 1
        item = receive(rings.items, taken)
