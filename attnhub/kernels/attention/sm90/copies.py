"""The two ways to fill a stage: by `cp.async` with a pointer per row, and by TMA with coordinates per box."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from attnhub.kernels import compat
from attnhub.kernels.attention.rows import within
from attnhub.kernels.attention.sm90.pipeline import TILE_LAYOUT, Pipeline, arrive, row_layout, stage_of

_cp_async, _tma_load, reinterpret = map(compat.gluon_call, ("cp_async", "tma_load", "reinterpret"))

PANEL = gl.constexpr(64)  # Columns in one 128-byte swizzle span. A tile lies in shared memory panel after panel.
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
COPY_LAYOUT = gl.constexpr(row_layout(2))


@gluon.jit
def _copy_columns(
    tile: gl.shared_memory_descriptor,
    chunk: gl.tensor,
    starts: gl.tensor,
    live: gl.tensor,
    FIRST: gl.constexpr,
    END: gl.constexpr,
) -> None:
    chunks: gl.constexpr = tile.shape[0] // starts.shape[0]
    panels: gl.constexpr = tile.shape[1] // PANEL
    parts = reinterpret(tile, tile.dtype, [panels * chunks, starts.shape[0], PANEL], TILE_LAYOUT)
    starts = starts.to(gl.pointer_type(tile.dtype))
    for panel in gl.static_range(panels):
        columns = FIRST + panel * PANEL + gl.arange(0, PANEL, gl.SliceLayout(0, COPY_LAYOUT))
        inside = within(live, columns, END, FIRST + (panel + 1) * PANEL > END)
        part = parts.index(panel * chunks + chunk)
        _cp_async(part, starts[:, None] + columns[None, :], inside, ".cg")


@gluon.jit
def copy_rows(
    pipeline: Pipeline, tile: gl.tensor, chunk: gl.tensor, starts: gl.tensor, live: gl.tensor, COLUMNS: gl.constexpr
) -> None:
    """Fill one chunk of a tile's rows by `cp.async`, with a pointer per row."""
    _copy_columns(pipeline.tiles.index(tile), chunk, starts, live, COLUMNS.first, COLUMNS.end)
    if COLUMNS.rest:
        _copy_columns(pipeline.rest.index(tile), chunk, starts, live, COLUMNS.first + COLUMNS.tile, COLUMNS.end)


@gluon.jit
def commit_rows(pipeline: Pipeline, count: gl.tensor) -> None:
    """Mark a stage full once its `cp.async` copies have landed.

    Each thread adds a pending arrival that its copies complete, and then one thread makes the expected arrival.
    As in FlashAttention-3, no proxy fence stands between these copies and the tensor cores' reads.
    """
    full = pipeline.full.index(stage_of(pipeline, count))
    async_copy.mbarrier_arrive(full)
    arrive(full)


@gluon.jit
def _copy_panels(
    source: tma.tensor_descriptor,
    tile: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    coordinates: gl.tuple,
    head: gl.tensor,
    FIRST: gl.constexpr,
    C: gl.constexpr,
) -> None:
    per_panel: gl.constexpr = C.tile_keys // C.box
    panels: gl.constexpr = tile.shape[1] // PANEL
    boxes = reinterpret(tile, C.mma_dtype, [panels * per_panel, 1, 1, C.box, PANEL], BOX_LAYOUT)
    for i in gl.static_range(per_panel):
        for panel in gl.static_range(panels):
            at = [coordinates[i][0], head, coordinates[i][1], FIRST + panel * PANEL]
            _tma_load(source, at, full, boxes.index(panel * per_panel + i))


@gluon.jit
def copy_boxes(
    source: tma.tensor_descriptor,
    pipeline: Pipeline,
    count: gl.tensor,
    coordinates: gl.tuple,
    head: gl.tensor,
    COLUMNS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Fill a stage by TMA, with a (page, token) per box. TMA gives zeros for a page outside the cache."""
    stage = stage_of(pipeline, count)
    full = pipeline.full.index(stage)
    mbarrier.expect(full, C.tile_keys * (COLUMNS.tile + COLUMNS.rest) * 2)
    _copy_panels(source, pipeline.tiles.index(stage), full, coordinates, head, COLUMNS.first, C)
    if COLUMNS.rest:
        _copy_panels(source, pipeline.rest.index(stage), full, coordinates, head, COLUMNS.first + COLUMNS.tile, C)
