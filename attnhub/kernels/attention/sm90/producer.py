"""The producers, two warps each. One takes work items from the queues and loads Q and K; the other follows with V.

A producer warp beside two busy consumers gets few issue slots, so the usual tile takes as few instructions as possible.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnhub.kernels.attention import kv
from attnhub.kernels.attention.params import CacheStrides, Params, Tensors
from attnhub.kernels.attention.rows import gathered, locate, row_starts
from attnhub.kernels.attention.sm90.copies import COPY_LAYOUT, commit_rows, copy_boxes, copy_rows
from attnhub.kernels.attention.sm90.pipeline import (
    Pipeline,
    Pipelines,
    key_tiles,
    receive_work,
    send_work,
    stage_of,
    wait_empty,
)
from attnhub.kernels.attention.sm90.queues import end_work, first_work, next_work, read_work
from attnhub.kernels.attention.sm90.widen import widen
from attnhub.kernels.attention.work_list import WorkItem, WorkList, read_page_map
from attnhub.kernels.compat import gdc_wait

CHUNK = gl.constexpr(32)  # Rows copied at a time, where all their pointers would not fit in a producer's few registers.
BY_ROW = gl.constexpr(gl.SliceLayout(1, COPY_LAYOUT.value))


class Cache(NamedTuple):
    """K or V: the pipeline that its bytes are copied to, and the two ways to address it."""

    pipeline: Pipeline
    base: Any
    strides: CacheStrides
    descriptor: Any


@gluon.jit
def _box_coordinates(item: WorkItem, start: gl.tensor, page_map: gl.tensor, C: gl.constexpr) -> tuple:
    coordinates = ()
    for i in gl.static_range(C.tile_keys // C.box):
        key = (start + i * C.box).to(gl.uint32)
        if C.page_size == 0:
            box = (item.seq * (C.kv == "padded"), item.base + start)
        else:
            page = gl.load(page_map + item.base + key // C.page_size, mask=key < item.kv_end, other=-1)
            box = (page, (key % C.page_size).to(gl.int32) if C.page_size > C.box else 0)
        coordinates = coordinates + (box,)  # type: ignore[assignment]  # noqa: RUF005
    return coordinates


@gluon.jit
def _paged_rows(
    cache: Cache,
    item: WorkItem,
    head: gl.tensor,
    start: gl.tensor,
    params: Params,
    page_map: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """A pointer to each key of a tile that is wholly in use."""
    offsets = gl.arange(0, C.tile_keys, BY_ROW).to(gl.uint32)
    if C.key_align < C.page_size:  # Otherwise the tile starts on a page, and these are constants.
        offsets += start.to(gl.uint32) % C.page_size
    entries = page_map + item.base + start.to(gl.uint32) // C.page_size
    pages = gl.minimum(gl.load(entries + offsets // C.page_size).to(gl.uint32), (params.pages - 1).to(gl.uint32))
    firsts = cache.base + head.to(gl.int64) * cache.strides.head + _times(offsets % C.page_size, cache.strides.token)
    return firsts + _times(pages, cache.strides.page)


@gluon.jit
def _run_start(entries: gl.tensor, params: Params, C: gl.constexpr) -> gl.tensor:
    """The first of a tile's pages if they are consecutive and inside the cache, or else -1."""
    first, last = gl.load(entries), gl.load(entries + C.tile_keys - 1)
    start = gl.to_tensor(-1)
    if (first >= 0) & (first <= params.pages - C.tile_keys) & (last == first + C.tile_keys - 1):
        offsets = gl.arange(0, C.tile_keys, gl.BlockedLayout([C.tile_keys // 32], [32], [2], [0]))
        start = gl.min(gl.where(gl.load(entries + offsets) == first + offsets, first, -1), 0)
    return start


@gluon.jit
def _times(index: gl.tensor, stride: gl.tensor) -> gl.tensor:
    """With both unsigned and 32-bit, the 64-bit product is one instruction."""
    if stride.dtype == gl.int32:
        stride = stride.to(gl.uint32)
    return index.to(gl.int64) * stride.to(gl.int64)


@gluon.jit
def _wait_for_room(pipeline: Pipeline, count: gl.tensor, C: gl.constexpr) -> None:
    if C.fp8_stages == 0:  # The warps that fill a staging pipeline empty it too.
        wait_empty(pipeline, count)


@gluon.jit
def _copy_tile(
    cache: Cache,
    item: WorkItem,
    head: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    count: gl.tensor,
    params: Params,
    page_map: gl.tensor,
    COLUMNS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Unused rows of values become zeros. Those of keys may hold anything, since the mask replaces their scores."""
    in_use = start + C.tile_keys <= item.kv_end
    if C.hides_past:
        in_use &= start >= item.kv_start
    stage = stage_of(cache.pipeline, count)
    if C.box and not C.runs and (not COLUMNS.values or in_use):
        coordinates = _box_coordinates(item, start, page_map, C)
        _wait_for_room(cache.pipeline, count, C)
        copy_boxes(cache.descriptor, cache.pipeline, count, coordinates, head, COLUMNS, C)
    elif (C.box == 0 or C.runs) and C.page_size > 0 and in_use:
        starts = _paged_rows(cache, item, head, start, params, page_map, C)
        run = _run_start(page_map + item.base + start, params, C) if C.runs else -1
        _wait_for_room(cache.pipeline, count, C)
        if C.runs and run >= 0:
            copy_boxes(cache.descriptor, cache.pipeline, count, ((run * 0, run),), head, COLUMNS, C)
        else:
            copy_rows(cache.pipeline, stage, 0, starts, gl.full([C.tile_keys], True, gl.int1, BY_ROW), COLUMNS)
            commit_rows(cache.pipeline, count)
    else:
        keys = start + gl.arange(0, CHUNK, BY_ROW)
        pages = kv.find_pages(item, keys, keys < end, params, page_map, C)
        _wait_for_room(cache.pipeline, count, C)
        for chunk in range(C.tile_keys // CHUNK):
            rows = cache.base + kv.key_offsets(item, head, pages, keys, cache.strides, C)
            wanted = (keys >= item.key_start) & (keys < end)
            keys += CHUNK
            pages = kv.find_pages(item, keys, keys < end, params, page_map, C)
            copy_rows(cache.pipeline, stage, chunk, rows, wanted, COLUMNS)
        commit_rows(cache.pipeline, count)


@gluon.jit
def _load_tile(
    cache: Cache,
    widened: Pipeline,
    item: WorkItem,
    head: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    count: gl.tensor,
    params: Params,
    page_map: gl.tensor,
    COLUMNS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Start copying a tile. With an FP8 cache, also widen the one before it."""
    if C.fp8_stages == 1 and count > 0:
        widen(cache.pipeline, widened, count - 1, C)
    _copy_tile(cache, item, head, start, end, count, params, page_map, COLUMNS, C)
    if C.fp8_stages > 1 and count > 0:
        widen(cache.pipeline, widened, count - 1, C)


@gluon.jit
def _copy_q_rows(
    q: Pipeline, items_done: gl.tensor, chunk: gl.tensor, starts: gl.tensor, live: gl.tensor, C: gl.constexpr
) -> None:
    tile = stage_of(q, items_done) * (C.mma_rows // 64) + chunk // (64 // CHUNK)
    copy_rows(q, tile, chunk % (64 // CHUNK), starts, live, C.q_columns)


@gluon.jit
def _load_q(
    item: WorkItem,
    head: gl.tensor,
    items_done: gl.tensor,
    q: Pipeline,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    C: gl.constexpr,
) -> None:
    offsets = gl.arange(0, CHUNK, BY_ROW)
    chunks = gl.cdiv(item.row_end - item.row, 64) * (64 // CHUNK)  # A warpgroup with no row reads none.
    if C.shared_rows > 0 and item.tokens >= 0:
        wait_empty(q, items_done)
        for chunk in range(chunks):
            in_q = gathered(locate(item, head, chunk * CHUNK + offsets, params, C), item, work, params)
            _copy_q_rows(q, items_done, chunk, row_starts(tensors.q, params.q, in_q), in_q.live, C)
    else:
        rows = locate(item, head, offsets, params, C)
        starts, live = row_starts(tensors.q, params.q, rows), rows.live
        tokens = gl.maximum(gl.minimum(params.q_rows - item.q_start, item.row_end // C.group + 1), 0)
        end = gl.minimum(item.row_end, tokens * C.group) - item.row
        wait_empty(q, items_done)
        for chunk in range(chunks):
            _copy_q_rows(q, items_done, chunk, starts, live, C)
            offsets += CHUNK
            if CHUNK % C.group == 0:  # The next chunk is the same heads, a few tokens later.
                starts, live = starts + params.q.token.to(gl.int64) * (CHUNK // C.group), offsets < end
            else:
                rows = locate(item, head, offsets, params, C)
                starts, live = row_starts(tensors.q, params.q, rows), rows.live
    commit_rows(q, items_done)


@gluon.jit
def produce_qk(
    descriptor: tma.tensor_descriptor,
    pipelines: Pipelines,
    staging: Pipeline,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    C: gl.constexpr,
) -> None:
    """Without FP8, `staging` is K's own pipeline."""
    page_map = read_page_map(work)
    work_id, cursor, queues = first_work(work, C)
    items_done, count = gl.to_tensor(0), gl.to_tensor(0)
    cache = Cache(pipeline=staging, base=tensors.k, strides=params.k, descriptor=descriptor)
    send_work(pipelines.work, items_done, work_id)
    while work_id >= 0:
        item, head = read_work(work, work_id, C)
        keys, origin, tiles = key_tiles(item, params, C)
        if C.q_stages > 1:
            _load_q(item, head, items_done, pipelines.q, tensors, params, work, C)
        for tile in range(tiles):
            start = origin + tile * C.tile_keys
            _load_tile(cache, pipelines.k, item, head, start, keys.end, count + tile, params, page_map, C.k_columns, C)
            if C.q_stages == 1 and tile == 0:  # A single Q stage is released later than K's.
                _load_q(item, head, items_done, pipelines.q, tensors, params, work, C)
        work_id, cursor = next_work(work_id, cursor, queues, C)
        count += tiles
        items_done += 1
        send_work(pipelines.work, items_done, work_id)
    if C.fp8_stages > 0 and count > 0:
        widen(staging, pipelines.k, count - 1, C)
    end_work(work, C)


@gluon.jit
def produce_v(
    descriptor: tma.tensor_descriptor,
    pipelines: Pipelines,
    staging: Pipeline,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    C: gl.constexpr,
) -> None:
    """Without FP8, `staging` is V's own pipeline."""
    page_map = read_page_map(work)
    gdc_wait(C.pdl)
    cache = Cache(pipeline=staging, base=tensors.v, strides=params.v, descriptor=descriptor)
    items_done, count = gl.to_tensor(0), gl.to_tensor(0)
    work_id = receive_work(pipelines.work, items_done)
    while work_id >= 0:
        item, head = read_work(work, work_id, C)
        keys, origin, tiles = key_tiles(item, params, C)
        for tile in range(tiles):
            start = origin + tile * C.tile_keys
            _load_tile(cache, pipelines.v, item, head, start, keys.end, count + tile, params, page_map, C.v_columns, C)
        count += tiles
        items_done += 1
        work_id = receive_work(pipelines.work, items_done)
    if C.fp8_stages > 0 and count > 0:
        widen(staging, pipelines.v, count - 1, C)
