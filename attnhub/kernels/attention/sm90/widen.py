"""FP8 caches. A producer copies a tile's bytes into a staging pipeline, and one tile later widens them to float16.

The consumers then run as for a 16-bit cache, and no value is rounded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.kernels.attention.sm90.copies import reinterpret
from attnhub.kernels.attention.sm90.pipeline import Pipeline, publish, stage_of, wait_empty, wait_full

_ROWS = gl.constexpr(32)  # Widened at a time.
_PAIRS_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32, rank=2))
# Eight neighbouring lanes take the same 16 bytes of eight rows, which the swizzle spreads over all banks.
_LANES = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [2, 1], [0, 1]))


@gluon.jit
def widen(staging: Pipeline, pipeline: Pipeline, count: gl.tensor, C: gl.constexpr) -> None:
    """The staged tile holds two FP8 values in each 16-bit element."""
    code: gl.constexpr = "cvt.rn.f16x2.e4m3x2 $0, $1;" if C.fp8 == "e4m3fn" else "cvt.rn.f16x2.e5m2x2 $0, $1;"
    pairs: gl.constexpr = pipeline.tiles.shape[2] // 2
    source = staging.tiles.index(stage_of(staging, count))
    if pairs < source.shape[1]:
        source = source.slice(0, pairs, dim=1)
    target = reinterpret(pipeline.tiles.index(stage_of(pipeline, count)), gl.int32, source.shape, _PAIRS_LAYOUT)
    wait_full(staging, count)
    narrow = source.slice(0, _ROWS).load(_LANES)
    wait_empty(pipeline, count)
    for row in gl.static_range(0, C.tile_keys, _ROWS):
        wide = gl.inline_asm_elementwise(code, "=r,h", [narrow.to(gl.int16, bitcast=True)], gl.int32, True, 1)
        if row + _ROWS < C.tile_keys:
            narrow = source.slice(row + _ROWS, _ROWS).load(_LANES)
        target.slice(row, _ROWS).store(wide)
    publish(pipeline, count)
