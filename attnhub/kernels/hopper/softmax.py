"""The running softmax of one consumer, written for the fewest instructions between two matrix products."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.kernels import pieces as shared
from attnhub.kernels.pieces import LOG2E, Rows, Sizes, Tensors
from attnhub.kernels.schedule import Piece

# A row's peak is raised only when a logit passes it by this much, in base 2, so most tiles need no rescaling.
HEADROOM = gl.constexpr(6.0)


class Frame(NamedTuple):
    """What one piece's loop over the keys keeps fixed."""

    piece: Piece
    rows: Rows
    hi: Any
    first: Any  # `seen_by_all`
    last: Any
    factor: Any


@gluon.constexpr_function
def product_layout(width: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _keep(x: gl.tensor, a: gl.tensor, b: gl.tensor, TEST: gl.constexpr) -> gl.tensor:
    """`x` where `a TEST b`, else -inf. As a `where`, all 64 tests are made first and overflow the predicates."""
    code: gl.constexpr = "{ .reg .pred p; setp." + TEST + ".s32 p, $2, $3; selp.f32 $0, $1, 0fFF800000, p; }"
    return gl.inline_asm_elementwise(code, "=f,f,r,r", [x, a, b], gl.float32, True, 1)


@gluon.jit
def weigh(
    x: gl.tensor, peak: gl.tensor, start: gl.tensor, frame: Frame, tensors: Tensors, sizes: Sizes, C: gl.constexpr
) -> tuple:
    """Turn products into weights. Returns them, the new peak, and the decay of what came before."""
    columns = gl.arange(0, C.tile_keys, gl.SliceLayout(0, product_layout(C.tile_keys)))
    if C.softcap is None and tensors.alibi_slopes is None:
        factor = frame.factor * LOG2E  # Positive, so it can wait until after the maximum and fuse with the shift.
    else:
        x, factor = shared.to_logits(x, frame.factor, frame.rows, start + columns, tensors, sizes, C), 1.0
    # Bits 1 and 2 of a column come from the lane and the rest from the register, so each test is against a constant.
    of_register, of_lane = (columns & ~6)[None, :], (start + (columns & 6))[None, :]
    if start + C.tile_keys > frame.last:
        x = _keep(x, of_register, shared.end_seen(frame.hi, frame.rows, sizes)[:, None] - of_lane, "lt")
    if C.windowed and start < frame.first:
        x = _keep(x, of_register, shared.first_seen(frame.piece, frame.rows, sizes)[:, None] - of_lane, "ge")
    new_peak = gl.maximum(peak, gl.max(x, 1) * factor)
    new_peak = gl.where(new_peak > peak + HEADROOM, new_peak, peak)
    shift = shared.finite_or_zero(new_peak)
    return gl.exp2(x * factor - shift[:, None]), new_peak, gl.exp2(peak - shift)


@gluon.constexpr_function
def _decay_code(count: int) -> str:
    copies = " ".join(f"mov.f32 ${i}, ${count + i};" for i in range(count))
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    test = f"setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
    return f"{{ .reg .pred p; {copies} {test} vote.sync.any.pred p, p, -1; @!p bra.uni done; {products} done: }}"


@gluon.constexpr_function
def _decay_operands(count: int) -> str:
    return ",".join(["=&f"] * count + ["f"] * 2 * count)


@gluon.jit
def decayed(acc: gl.tensor, decay: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """`acc * decay`, skipped by a warp whose rows all have a decay of 1. Gluon has no branch for one warp."""
    decay = gl.convert_layout(decay, gl.SliceLayout(1, product_layout(C.value_tile)), assert_trivial=True)[:, None]
    count: gl.constexpr = C.value_tile // 2
    return gl.inline_asm_elementwise(_decay_code(count), _decay_operands(count), [acc, decay], gl.float32, True, count)


@gluon.jit
def lane_sums(p: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Each row's sum in four parts, one a lane, which spares the exchange between lanes until the end."""
    return gl.sum(gl.sum(p.reshape([64, C.tile_keys // 8, 4, 2]), 1), 2)


@gluon.jit
def anchored(total: gl.tensor) -> gl.tensor:
    """A branch on sums that are never negative. ptxas hoists a wait for the tensor cores above any arithmetic, which
    would undo the overlap, but not above a branch that needs the whole softmax."""
    test: gl.constexpr = "{ .reg .pred p; setp.lt.f32 p, $2, 0.0; setp.lt.or.f32 p, $3, 0.0, p; @p trap; }"
    code: gl.constexpr = test + " mov.f32 $0, $2; mov.f32 $1, $3;"
    return gl.inline_asm_elementwise(code, "=&f,=&f,f,f", [total], gl.float32, False, 2)


@gluon.jit
def pack(p: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two a register. Carried round the loop singly, they would be packed again at every turn."""
    even, odd = gl.split(p.reshape([64, C.tile_keys // 2, 2]))
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if C.dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, True, 1)
