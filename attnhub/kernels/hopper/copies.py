"""The two ways to fill a stage of a ring: by `cp.async` from a pointer a row, and by TMA from a place a box."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from attnhub.kernels import pieces as shared
from attnhub.kernels.hopper.rings import TILE, Ring, row_layout, stage_of

PANEL = gl.constexpr(64)  # Columns in one 128-byte swizzle span. A tile lies in shared memory panel after panel.
BOX = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
COPY = gl.constexpr(row_layout(2))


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
def copy_rows(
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
def announce_rows(ring: Ring, count: gl.tensor) -> None:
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
def copy_boxes(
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
