"""The pipelines between the producers and the consumers: rings of stages, each with a full and an empty mbarrier.

Both sides count the tiles that have passed. A count gives the stage and the barrier's phase.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from attnhub.kernels.attention import kv
from attnhub.kernels.attention.params import Params
from attnhub.kernels.attention.work_list import WorkItem
from attnhub.kernels.compat import ARRIVE_SYNCS

TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def row_layout(warps: int) -> Any:
    """Eight lanes cover a 128-byte line of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


class Pipeline(NamedTuple):
    tiles: Any
    rest: Any  # Columns past the first power of two.
    full: Any
    empty: Any


class Pipelines(NamedTuple):
    q: Pipeline
    k: Pipeline
    v: Pipeline
    work: Pipeline  # Of work IDs, as `queues.read_work` takes them. -1 ends the kernel.


@gluon.jit
def _make_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Every barrier must be used. Triton gives an unused one's memory to a tile, and when the GPU switches between
    processes, it writes the barrier's state back there.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def with_barriers(
    tiles: gl.shared_memory_descriptor, rest: gl.shared_memory_descriptor, STAGES: gl.constexpr, READERS: gl.constexpr
) -> Pipeline:
    """With no `READERS`, the warps that fill a stage empty it too, and there is no barrier for that."""
    full = _make_barriers(STAGES, 1)
    empty = _make_barriers(STAGES, READERS) if READERS else full
    return Pipeline(tiles=tiles, rest=rest, full=full, empty=empty)


@gluon.jit
def _with_tiles(
    TILES: gl.constexpr,
    ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
    REST: gl.constexpr,
    STAGES: gl.constexpr,
    READERS: gl.constexpr,
    C: gl.constexpr,
) -> Pipeline:
    tiles = gl.allocate_shared_memory(C.mma_dtype, [TILES, ROWS, WIDTH], TILE_LAYOUT)
    rest = gl.allocate_shared_memory(C.mma_dtype, [TILES, ROWS, REST], TILE_LAYOUT) if REST else tiles
    return with_barriers(tiles, rest, STAGES, READERS)


@gluon.jit
def make_q_pipeline(C: gl.constexpr) -> Pipeline:
    """A stage has one tile of 64 rows for each warpgroup that reads it."""
    readers: gl.constexpr = C.mma_rows // 64
    return _with_tiles(C.q_stages * readers, 64, C.head_tile, C.head_rest, C.q_stages, readers, C)


@gluon.jit
def make_kv_pipeline(
    STAGES: gl.constexpr, WIDTH: gl.constexpr, REST: gl.constexpr, READERS: gl.constexpr, C: gl.constexpr
) -> Pipeline:
    return _with_tiles(STAGES, C.tile_keys, WIDTH, REST, STAGES, READERS, C)


@gluon.jit
def make_work_pipeline(READERS: gl.constexpr) -> Pipeline:
    ids = gl.allocate_shared_memory(gl.int32, [2, 1], VECTOR_LAYOUT)
    return with_barriers(ids, ids, 2, READERS)


@gluon.jit
def stage_of(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % pipeline.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // pipeline.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def wait_full(pipeline: Pipeline, count: gl.tensor) -> None:
    mbarrier.wait(pipeline.full.index(stage_of(pipeline, count)), _phase(pipeline, count))


@gluon.jit
def wait_empty(pipeline: Pipeline, count: gl.tensor) -> None:
    mbarrier.wait(pipeline.empty.index(stage_of(pipeline, count)), _phase(pipeline, count) ^ 1)


@gluon.jit
def arrive(barrier: gl.shared_memory_descriptor) -> None:
    """One thread arrives for all of this partition's warps, once they are all here."""
    if not ARRIVE_SYNCS:
        tl.debug_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def release(pipeline: Pipeline, count: gl.tensor) -> None:
    arrive(pipeline.empty.index(stage_of(pipeline, count)))


@gluon.jit
def publish(pipeline: Pipeline, count: gl.tensor) -> None:
    """Mark a stage full that was written by ordinary stores, which the tensor cores see only after a fence."""
    fence_async_shared()
    arrive(pipeline.full.index(stage_of(pipeline, count)))


@gluon.jit
def send_work(pipeline: Pipeline, count: gl.tensor, work_id: gl.tensor) -> None:
    wait_empty(pipeline, count)
    scalar: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    pipeline.tiles.index(stage_of(pipeline, count)).store(gl.full([1], work_id, gl.int32, scalar))
    arrive(pipeline.full.index(stage_of(pipeline, count)))


@gluon.jit
def receive_work(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    wait_full(pipeline, count)
    scalar: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    work_id = gl.max(pipeline.tiles.index(stage_of(pipeline, count)).load(scalar), 0)
    release(pipeline, count)
    return work_id


@gluon.jit
def key_tiles(item: WorkItem, params: Params, C: gl.constexpr) -> tuple:
    """The item's keys, where its first key tile starts, and its number of key tiles. With no key it still has one."""
    keys = kv.item_keys(item, params, C)
    origin = kv.tile_origin(keys.start, C)
    return keys, origin, gl.maximum(gl.cdiv(keys.end - origin, C.tile_keys), 1)
