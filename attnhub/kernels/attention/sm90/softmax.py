"""One consumer's masking and online softmax, written for the fewest instructions between two matrix products."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.kernels.attention import kv
from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.attention.rows import locate, slope_indices
from attnhub.kernels.attention.softmax import Scales, make_scales, online_softmax, rescale_limit, to_scores
from attnhub.kernels.attention.tile_mask import TileMask, make_tile_mask
from attnhub.kernels.attention.work_list import WorkItem, WorkList

# In base 2. Most tiles then leave `row_max` alone and need no rescaling, and weights up to 64 still fit float16.
RESCALE_THRESHOLD = gl.constexpr(6.0)


class ConsumerTile(NamedTuple):
    """What one work item's loop over the keys keeps fixed."""

    positions: Any
    slopes: Any
    mask: TileMask
    scales: Scales


@gluon.constexpr_function
def mma_layout(width: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def make_tile(
    item: WorkItem,
    head: gl.tensor,
    factor: gl.tensor,
    tensors: Tensors,
    params: Params,
    work: WorkList,
    FIRST_ROW: gl.constexpr,
    C: gl.constexpr,
) -> ConsumerTile:
    rows = locate(item, head, FIRST_ROW + gl.arange(0, 64, gl.SliceLayout(1, mma_layout(C.tile_keys))), params, C)
    return ConsumerTile(
        positions=rows.position,
        slopes=slope_indices(rows, item, params, C),
        mask=make_tile_mask(item, rows, kv.item_keys(item, params, C), params, work, C),
        scales=make_scales(factor, tensors, params, C),
    )


@gluon.jit
def _mask_unless(scores: gl.tensor, a: gl.tensor, b: gl.tensor, TEST: gl.constexpr) -> gl.tensor:
    """`scores` where `a TEST b`, else -inf. With `gl.where`, all 64 tests come first and the predicates spill."""
    code: gl.constexpr = "{ .reg .pred p; setp." + TEST + ".s32 p, $2, $3; selp.f32 $0, $1, 0fFF800000, p; }"
    return gl.inline_asm_elementwise(code, "=f,f,r,r", [scores, a, b], gl.float32, True, 1)


@gluon.jit
def _mask_by_tree(scores: gl.tensor, tree: gl.tensor, new_key: gl.tensor) -> gl.tensor:
    """`mask.tree_allows`, written as `_mask_unless` is. A shift by 64 or more gives 0."""
    bit: gl.constexpr = "{ .reg .pred p; .reg .b64 t; shr.u64 t, $2, $3; and.b64 t, t, 1; setp.ne.u64 p, t, 0;"
    code: gl.constexpr = bit + " setp.lt.or.s32 p, $3, 0, p; selp.f32 $0, $1, 0fFF800000, p; }"
    return gl.inline_asm_elementwise(code, "=f,f,l,r", [scores, tree, new_key], gl.float32, True, 1)


@gluon.constexpr_function
def _max_above_code() -> str:
    test = "setp.gt.f32 p, $2, $4; setp.gt.or.f32 p, $3, $5, p; vote.sync.any.pred p, p, -1;"
    steps = (
        f"shfl.sync.bfly.b32 x, ${row}, {lane}, 31, -1; max.f32 ${row}, ${row}, x;" for lane in "12" for row in "01"
    )
    copies = "mov.f32 $0, $2; mov.f32 $1, $3;"
    return f"{{ .reg .pred p; .reg .f32 x; {test} {copies} @!p bra.uni done; {' '.join(steps)} done: }}"


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a


@gluon.jit
def max_above(scores: gl.tensor, limit: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Each row's maximum if that is above `limit`, and otherwise any of its scores.

    No exponential can start before this ends. So a lane takes its own maximum in many short chains, not one long one,
    and a warp shuffles between lanes only if one of them is above the limit, which is seldom.
    """
    by_lane = gl.max(gl.max(gl.max(scores.reshape([64, C.tile_keys // 32, 4, 4, 2]), 1), 1), 2)
    limit = gl.convert_layout(limit, gl.SliceLayout(1, by_lane.type.layout))[:, None]
    by_lane = gl.inline_asm_elementwise(_max_above_code(), "=&f,=&f,f,f,f,f", [by_lane, limit], gl.float32, True, 2)
    return gl.convert_layout(gl.reduce(by_lane, 1, _either), gl.SliceLayout(1, scores.type.layout))


@gluon.jit
def softmax_step(
    qk: gl.tensor,
    score_max: gl.tensor,
    row_max: gl.tensor,
    start: gl.tensor,
    tile: ConsumerTile,
    tensors: Tensors,
    C: gl.constexpr,
) -> tuple:
    """Mask one key tile's scores, and return what `online_softmax` does."""
    columns = gl.arange(0, C.tile_keys, gl.SliceLayout(0, mma_layout(C.tile_keys)))
    scores, mask = to_scores(qk, tile.scales, tile.slopes, tile.positions, start + columns, tensors, C), tile.mask
    # Bits 1 and 2 of a column come from the lane and the rest from the register, so each test is against a constant.
    of_register, of_lane = (columns & ~6)[None, :], (start + (columns & 6))[None, :]
    if start + C.tile_keys > mask.unmasked.end:
        scores = _mask_unless(scores, of_register, mask.row_keys.end[:, None] - of_lane, "lt")
    if C.hides_past and start < mask.unmasked.start:
        scores = _mask_unless(scores, of_register, mask.row_keys.start[:, None] - of_lane, "ge")
    if C.tree_mask and start + C.tile_keys > mask.first_new_key:
        scores = _mask_by_tree(scores, mask.tree[:, None], of_register + (of_lane - mask.first_new_key))
    tile_max = max_above(scores, rescale_limit(score_max, tile.scales, RESCALE_THRESHOLD), C)
    return online_softmax(scores, tile_max, score_max, row_max, tile.scales, RESCALE_THRESHOLD)


@gluon.constexpr_function
def _rescale_code(count: int) -> str:
    copies = " ".join(f"mov.f32 ${i}, ${count + i};" for i in range(count))
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    test = f"setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
    return f"{{ .reg .pred p; {copies} {test} vote.sync.any.pred p, p, -1; @!p bra.uni done; {products} done: }}"


@gluon.constexpr_function
def _rescale_operands(count: int) -> str:
    return ",".join(["=&f"] * count + ["f"] * 2 * count)


@gluon.jit
def rescale(acc: gl.tensor, row_scale: gl.tensor) -> gl.tensor:
    """`acc * row_scale`, skipped by a warp whose rows all have a scale of 1. Gluon cannot branch for one warp."""
    row_scale = gl.convert_layout(row_scale, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    count: gl.constexpr = acc.shape[1] // 2
    if count > 32:  # Fewer products take less time than the branch.
        operands = [acc, row_scale]
        acc = gl.inline_asm_elementwise(
            _rescale_code(count), _rescale_operands(count), operands, gl.float32, True, count
        )
    else:
        acc *= row_scale
    return acc


@gluon.jit
def lane_sums(p: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Each row's sum in four parts, one per lane, which puts off the shuffle between lanes until the end."""
    return gl.sum(gl.sum(p.reshape([64, C.tile_keys // 8, 4, 2]), 1), 2)


@gluon.jit
def add_lane_sums(row_sum: gl.tensor, row_scale: gl.tensor, p: gl.tensor, C: gl.constexpr) -> gl.tensor:
    lane_scale = gl.convert_layout(row_scale, gl.SliceLayout(1, row_sum.type.layout))[:, None]
    return gl.fma(row_sum, lane_scale, lane_sums(p, C))


@gluon.jit
def scheduling_barrier(row_sum: gl.tensor) -> gl.tensor:
    """Keeps the softmax ahead of the next wait for the tensor cores, so that the two overlap.

    ptxas hoists that wait above any arithmetic, but not above a branch. This one tests the sums, and is never taken.
    """
    test: gl.constexpr = "{ .reg .pred p; setp.lt.f32 p, $2, 0.0; setp.lt.or.f32 p, $3, 0.0, p; @p trap; }"
    code: gl.constexpr = test + " mov.f32 $0, $2; mov.f32 $1, $3;"
    return gl.inline_asm_elementwise(code, "=&f,=&f,f,f", [row_sum], gl.float32, False, 2)


@gluon.jit
def pack(p: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two per register. As single 16-bit loop variables they would be repacked in every iteration."""
    even, odd = gl.split(p.reshape([64, C.tile_keys // 2, 2]))
    code: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if C.mma_dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, True, 1)
