"""With `batch_invariant`, a consumer folds each segment that it ends into totals, in the middle of its loop."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.kernels.attention.segments import segment_of
from attnhub.kernels.attention.sm90.softmax import mma_layout
from attnhub.kernels.attention.softmax import fold


class Totals(NamedTuple):
    """Over the segments that have ended. The accumulator is in shared memory, and holds anything before the first."""

    acc: Any
    row_max: Any
    row_sum: Any


@gluon.jit
def allocate_totals(C: gl.constexpr) -> gl.shared_memory_descriptor:
    """An accumulator for each consumer."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    return gl.allocate_shared_memory(gl.float32, [C.mma_rows // 64, 64, C.value_tile], layout)


@gluon.jit
def with_totals(state: gl.tuple, totals: Totals, origin: gl.tensor, last_key: gl.tensor, C: gl.constexpr) -> tuple:
    """Fold the `state` of the segment that holds `last_key` after those from `origin` on."""
    if segment_of(origin, C.segment_keys) != segment_of(last_key, C.segment_keys):
        state = fold((totals.acc.load(mma_layout(C.value_tile)), totals.row_max, totals.row_sum), state)
    return state


@gluon.jit
def end_segment(state: gl.tuple, totals: Totals, origin: gl.tensor, end: gl.tensor, C: gl.constexpr) -> tuple:
    """Store the totals' accumulator, and return their `row_max` and `row_sum`."""
    acc, row_max, row_sum = with_totals(state, totals, origin, end - 1, C)
    totals.acc.store(acc)
    return row_max, row_sum
