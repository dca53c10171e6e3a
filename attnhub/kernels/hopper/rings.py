"""The rings of tiles between the loaders and the consumers. Every stage has a barrier for "full" and one for "free".

Both sides count the tiles that have passed; a count gives the stage and the barrier's phase.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnhub.kernels import pieces as shared
from attnhub.kernels.pieces import Sizes
from attnhub.kernels.schedule import Piece

TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@gluon.constexpr_function
def row_layout(warps: int) -> Any:
    """Eight lanes cover a 128-byte line of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


class Ring(NamedTuple):
    tiles: Any
    rest: Any  # Columns past the first power of two.
    full: Any
    free: Any


class Rings(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    items: Ring  # Each is a record times the number of heads, plus a head; -1 at the end.


@gluon.jit
def _with_barriers(
    tiles: gl.shared_memory_descriptor, rest: gl.shared_memory_descriptor, READERS: gl.constexpr
) -> Ring:
    stages: gl.constexpr = tiles.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(free.index(stage), READERS)
    return Ring(tiles, rest, full, free)


@gluon.jit
def make_ring(
    STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, REST: gl.constexpr, C: gl.constexpr
) -> Ring:
    tiles = gl.allocate_shared_memory(C.dtype, [STAGES, ROWS, WIDTH], TILE)
    rest = gl.allocate_shared_memory(C.dtype, [STAGES, ROWS, REST], TILE) if REST else tiles
    return _with_barriers(tiles, rest, 2)


@gluon.jit
def make_item_ring() -> Ring:
    """The loader of V reads this one too."""
    items = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return _with_barriers(items, items, 3)


@gluon.jit
def stage_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def await_full(ring: Ring, count: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(stage_of(ring, count)), _lap(ring, count))


@gluon.jit
def await_free(ring: Ring, count: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(stage_of(ring, count)), _lap(ring, count) ^ 1)


@gluon.jit
def release(ring: Ring, count: gl.tensor) -> None:
    tl.debug_barrier()  # One thread arrives for the warpgroup.
    mbarrier.arrive(ring.free.index(stage_of(ring, count)))


@gluon.jit
def publish(items: Ring, count: gl.tensor, item: gl.tensor) -> None:
    await_free(items, count)
    scalar: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    items.tiles.index(stage_of(items, count)).store(gl.full([1], item, gl.int32, scalar))
    tl.debug_barrier()
    mbarrier.arrive(items.full.index(stage_of(items, count)))


@gluon.jit
def receive(items: Ring, count: gl.tensor) -> gl.tensor:
    await_full(items, count)
    item = gl.max(items.tiles.index(stage_of(items, count)).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    release(items, count)
    return item


@gluon.jit
def key_tiles(piece: Piece, sizes: Sizes, C: gl.constexpr) -> tuple:
    """`key_range` and the number of tiles. A piece with no key still takes one, wholly masked."""
    origin, hi = shared.key_range(piece, sizes, C)
    return origin, hi, gl.maximum(gl.cdiv(hi - origin, C.tile_keys), 1)
