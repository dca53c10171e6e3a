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
from attnhub.kernels.attention.sm90.pipeline import Pipeline, Pipelines, key_tiles, receive_work, send_work, wait_empty
from attnhub.kernels.attention.work_list import (
    COMPUTE_BOUND,
    COMPUTE_BOUND_CTAS,
    FINISHED_CTAS,
    LONGEST,
    MEMORY_BOUND,
    QUEUE_COUNTERS,
    WorkItem,
    WorkList,
    item_and_slice,
    read_item,
    read_page_map,
)
from attnhub.kernels.compat import gdc_wait

CHUNK = gl.constexpr(32)  # Rows copied at a time, where all their pointers would not fit in a producer's few registers.
LONG_L2_GROUP = gl.constexpr(128)  # About one wave of CTAs.
BY_ROW = gl.constexpr(gl.SliceLayout(1, COPY_LAYOUT.value))


class Cache(NamedTuple):
    """K or V: its pipeline, and the two ways to address it."""

    pipeline: Pipeline
    base: Any
    strides: CacheStrides
    descriptor: Any


class Queues(NamedTuple):
    """The header's words that taking a work item needs."""

    compute_bound: Any
    memory_bound: Any
    compute_bound_ctas: Any
    l2_group: Any
    counters: Any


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
def _load_tile(
    cache: Cache,
    item: WorkItem,
    head: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    count: gl.tensor,
    params: Params,
    page_map: gl.tensor,
    IS_KEY: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Unused rows of V become zeros. Those of K may hold anything, since the mask replaces their scores."""
    width: gl.constexpr = C.head_dim if IS_KEY else C.value_dim
    rest: gl.constexpr = C.head_rest if IS_KEY else 0
    in_use = (start >= item.key_start) & (start + C.tile_keys <= item.kv_end)
    if C.box and not C.runs and (IS_KEY or in_use):
        coordinates = _box_coordinates(item, start, page_map, C)
        wait_empty(cache.pipeline, count)
        copy_boxes(cache.descriptor, cache.pipeline, count, coordinates, head, rest, C)
    elif (C.box == 0 or C.runs) and C.page_size > 0 and in_use:
        starts = _paged_rows(cache, item, head, start, params, page_map, C)
        run = _run_start(page_map + item.base + start, params, C) if C.runs else -1
        wait_empty(cache.pipeline, count)
        if C.runs and run >= 0:
            copy_boxes(cache.descriptor, cache.pipeline, count, ((run * 0, run),), head, rest, C)
        else:
            copy_rows(cache.pipeline, count, 0, starts, gl.full([C.tile_keys], True, gl.int1, BY_ROW), width, rest)
            commit_rows(cache.pipeline, count)
    else:
        wait_empty(cache.pipeline, count)
        for chunk in range(C.tile_keys // CHUNK):
            keys = start + chunk * CHUNK + gl.arange(0, CHUNK, BY_ROW)
            wanted = (keys >= item.key_start) & (keys < end)
            pages = kv.find_pages(item, keys, wanted, params, page_map, C)
            rows = cache.base + kv.key_offsets(item, head, pages, keys, cache.strides, C)
            copy_rows(cache.pipeline, count, chunk, rows, wanted, width, rest)
        commit_rows(cache.pipeline, count)


@gluon.jit
def _load_q(
    item: WorkItem,
    head: gl.tensor,
    items_done: gl.tensor,
    pipelines: Pipelines,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    C: gl.constexpr,
) -> None:
    offsets = gl.arange(0, CHUNK, BY_ROW)
    if C.shared_rows > 0 and item.tokens >= 0:
        wait_empty(pipelines.q, items_done)
        for chunk in range(C.tile_rows // CHUNK):
            in_q = gathered(locate(item, head, chunk * CHUNK + offsets, params, C), item, work, params)
            firsts = row_starts(tensors.q, params.q, in_q)
            copy_rows(pipelines.q, items_done, chunk, firsts, in_q.live, C.head_dim, C.head_rest)
    else:
        rows = locate(item, head, offsets, params, C)
        starts, live = row_starts(tensors.q, params.q, rows), rows.live
        tokens = gl.maximum(gl.minimum(params.q_rows - item.q_start, item.row_end // C.group + 1), 0)
        end = gl.minimum(item.row_end, tokens * C.group) - item.row
        wait_empty(pipelines.q, items_done)
        for chunk in range(C.tile_rows // CHUNK):
            copy_rows(pipelines.q, items_done, chunk, starts, live, C.head_dim, C.head_rest)
            offsets += CHUNK
            if CHUNK % C.group == 0:  # The next chunk is the same heads, a few tokens later.
                starts, live = starts + params.q.token.to(gl.int64) * (CHUNK // C.group), offsets < end
            else:
                rows = locate(item, head, offsets, params, C)
                starts, live = row_starts(tensors.q, params.q, rows), rows.live
    commit_rows(pipelines.q, items_done)


@gluon.jit
def _work_id(queues: Queues, queue: gl.tensor, number: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The work ID at `number` in a queue, or -1 past its end."""
    index, head = item_and_slice(number, queues.compute_bound, C.head_slices, queues.l2_group)
    work_id = gl.where(queue == 0, index * C.head_slices + head, queues.compute_bound * C.head_slices + number)
    return gl.where(
        number < gl.where(queue == 0, queues.compute_bound, queues.memory_bound) * C.head_slices, work_id, -1
    )


@gluon.jit
def _take(queues: Queues, queue: gl.tensor, C: gl.constexpr) -> tuple:
    """The next work ID, from the other queue once this one is empty, and the queue to ask next time.

    Each CTA's first work ID follows from its index, so the counters start after those.
    """
    work_id, tries = gl.to_tensor(-1), gl.to_tensor(0)
    while (work_id < 0) & (tries < 2):
        given = gl.where(queue == 0, queues.compute_bound_ctas, gl.num_programs(0) - queues.compute_bound_ctas)
        work_id = _work_id(queues, queue, given + gl.atomic_add(queues.counters + queue, 1, sem="relaxed"), C)
        queue ^= (work_id < 0).to(gl.int32)
        tries += 1
    return work_id, queue


@gluon.jit
def produce_qk(
    descriptor: tma.tensor_descriptor,
    pipelines: Pipelines,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    C: gl.constexpr,
) -> None:
    header = work.header
    queues = Queues(
        compute_bound=gl.load(header + COMPUTE_BOUND),
        memory_bound=gl.load(header + MEMORY_BOUND),
        compute_bound_ctas=gl.load(header + COMPUTE_BOUND_CTAS),
        l2_group=gl.where(gl.load(header + LONGEST) > C.l2_key_tiles, LONG_L2_GROUP, C.l2_group),
        counters=header + QUEUE_COUNTERS,
    )
    queue = (gl.program_id(0) >= queues.compute_bound_ctas).to(gl.int32)
    work_id = _work_id(queues, queue, gl.program_id(0) - queue * queues.compute_bound_ctas, C)
    page_map = read_page_map(work)
    gdc_wait(C.pdl)
    if work_id < 0:
        work_id, queue = _take(queues, queue ^ 1, C)
    items_done, count = gl.to_tensor(0), gl.to_tensor(0)
    cache = Cache(pipeline=pipelines.k, base=tensors.k, strides=params.k, descriptor=descriptor)
    send_work(pipelines.work, items_done, work_id)
    while work_id >= 0:
        item, head = read_item(work, work_id // C.head_slices), work_id % C.head_slices
        keys, origin, tiles = key_tiles(item, params, C)
        if C.q_stages > 1:
            _load_q(item, head, items_done, pipelines, tensors, params, work, C)
        for tile in range(tiles):
            _load_tile(
                cache, item, head, origin + tile * C.tile_keys, keys.end, count + tile, params, page_map, True, C
            )
            if C.q_stages == 1 and tile == 0:  # A single Q stage is released later than K's.
                _load_q(item, head, items_done, pipelines, tensors, params, work, C)
        work_id, queue = _take(queues, queue, C)
        count += tiles
        items_done += 1
        send_work(pipelines.work, items_done, work_id)
    # The last CTA to find both queues empty resets them for the next layer.
    if gl.atomic_add(header + FINISHED_CTAS, 1) == gl.num_programs(0) - 1:
        for word in gl.static_range(3):  # Both counters, and FINISHED_CTAS.
            gl.store(header + QUEUE_COUNTERS + word, 0)


@gluon.jit
def produce_v(
    descriptor: tma.tensor_descriptor,
    pipelines: Pipelines,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    C: gl.constexpr,
) -> None:
    page_map = read_page_map(work)
    gdc_wait(C.pdl)
    cache = Cache(pipeline=pipelines.v, base=tensors.v, strides=params.v, descriptor=descriptor)
    items_done, count = gl.to_tensor(0), gl.to_tensor(0)
    work_id = receive_work(pipelines.work, items_done)
    while work_id >= 0:
        item, head = read_item(work, work_id // C.head_slices), work_id % C.head_slices
        keys, origin, tiles = key_tiles(item, params, C)
        for tile in range(tiles):
            _load_tile(
                cache, item, head, origin + tile * C.tile_keys, keys.end, count + tile, params, page_map, False, C
            )
        count += tiles
        items_done += 1
        work_id = receive_work(pipelines.work, items_done)
