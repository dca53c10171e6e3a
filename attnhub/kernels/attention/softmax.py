"""The online softmax, shared by the Triton and Gluon kernels.

Logits and `row_max` are in base 2. A row's state is `(row_max, row_sum)`, and stays a pair until its LSE is stored:
added to a large `row_max`, `log(row_sum)` would be rounded away, and splits would be combined with the wrong weights.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.convert import round_to, to_float32

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
_LARGEST, _SMALLEST = tl.constexpr(3.4e38), tl.constexpr(1e-37)  # Bounds that keep float32 factors finite and positive.

# `score * scale - row_max` is one fused multiply-add, so at the row's largest score it is not 0 but the rounding error
# of `row_max`. Below this logit that is at most 2. From here on it could overflow the weights, so the scale is
# replaced by the next power of two, whose products are exact. That sharpens the softmax where neighbouring float32
# scores already differ in weight by a factor of 16.
_HUGE = tl.constexpr(2.0**26)


class Scales(NamedTuple):
    """Positive factors: scalars, or one for each row."""

    to_cap: Any  # Takes q.k to the argument of the softcap function.
    to_logit: Any  # Takes a capped score to a logit.
    softmax: Any  # What `online_softmax` still has to apply: `to_logit`, or 1 with ALiBi.
    softmax_huge: Any  # Takes its place for scores of `huge_score` or more.
    huge_score: Any


@triton.jit
def score_factor(tensors: Tensors, params: Params, kv_head: tl.tensor) -> tl.tensor:
    factor = tl.cast(tensors.score_factor, tl.float32)
    if tensors.k_scale is not None:
        factor *= tl.load(tensors.k_scale + kv_head * params.k_scale_stride).to(tl.float32)
    return factor


@triton.jit
def sign_of(factor: tl.tensor) -> tl.tensor:
    """0 and NaN stay as they are."""
    return tl.where(factor > 0, 1.0, tl.where(factor < 0, -1.0, factor))


@triton.jit
def prepare_q(q: tl.tensor, q_rest: tl.tensor, factor: tl.tensor, C: tl.constexpr) -> tuple:
    """Both parts of Q's columns as the tensor cores take them, and what is left of `factor`, which is not negative."""
    if C.any_scale or C.mma_dtype != C.dtype:
        q, q_rest = to_float32(q), to_float32(q_rest)
        multiplier, factor = sign_of(factor), tl.abs(factor)
        if C.mma_dtype != C.dtype:  # FP8 converts to float16 fastest, so scale each bfloat16 row into its range.
            largest = tl.maximum(tl.max(tl.abs(q), 1), tl.max(tl.abs(q_rest), 1))
            exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64)
            multiplier *= ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]  # To 2^14 at the most.
            factor *= ((exponent - 14) << 23).to(tl.float32, bitcast=True)
        q, q_rest = round_to(q * multiplier, C.mma_dtype), round_to(q_rest * multiplier, C.mma_dtype)
    return q, q_rest, factor


@triton.jit
def make_scales(factor: tl.tensor, tensors: Tensors, params: Params, C: tl.constexpr) -> Scales:
    """`factor` multiplies q.k, and is not negative."""
    cap = tl.maximum(tl.cast(params.softcap, tl.float32), _SMALLEST)
    to_logit = tl.maximum((cap if C.softcap == "approximate_tanh" else factor) * LOG2E, _SMALLEST)
    softmax = to_logit if tensors.alibi_slopes is None else tl.cast(1.0, tl.float32)
    power_of_two = ((softmax.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    to_cap = tl.minimum(factor / cap, _LARGEST)
    huge_score = tl.minimum(_HUGE / softmax, _LARGEST)
    return Scales(to_cap=to_cap, to_logit=to_logit, softmax=softmax, softmax_huge=power_of_two, huge_score=huge_score)


@triton.jit
def _column(x: tl.tensor) -> tl.tensor:
    return x[:, None] if len(x.shape) == 1 else x


@triton.jit
def load_logits(natural: tl.tensor) -> tl.tensor:
    """Load sinks or slopes, in base 2. The clamp also keeps the product from fusing with a later subtraction."""
    logits = tl.load(natural).to(tl.float32) * LOG2E
    return tl.where(logits > _LARGEST, _LARGEST, logits)


@triton.jit
def to_scores(
    qk: tl.tensor,
    scales: Scales,
    slopes: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    tensors: Tensors,
    C: tl.constexpr,
) -> tl.tensor:
    """Apply the softcap and ALiBi. The result times `scales.softmax` is the logit. `slopes` are indices."""
    scores, x = qk, qk * _column(scales.to_cap)
    if C.softcap == "approximate_tanh":
        scores = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    elif C.softcap == "tanh":
        # The quotient cancels near 0, where a large cap would magnify its error; the series is exact there.
        square = x * x
        series = qk * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        quotient = (1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)) * _column(1 / scales.to_cap)
        scores = tl.where(square < 0.0625, series, quotient)
    elif C.softcap == "softsign":
        scores = qk / (1 + tl.abs(x))
    if tensors.alibi_slopes is not None:
        distances = tl.abs(positions[:, None] - keys[None, :]).to(tl.float32)
        scores = scores * _column(scales.to_logit) - load_logits(tensors.alibi_slopes + slopes)[:, None] * distances
    return scores


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from the logits: their maximum, unless the row is fully masked so far."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def rescale_limit(score_max: tl.tensor, scales: Scales, RESCALE_THRESHOLD: tl.constexpr) -> tl.tensor:
    """The largest score that leaves the maxima as they are. A division by the scale would stay inside the loop."""
    return score_max + scales.huge_score * (RESCALE_THRESHOLD / _HUGE)


@triton.jit
def online_softmax(
    scores: tl.tensor,
    tile_max: tl.tensor,
    score_max: tl.tensor,
    row_max: tl.tensor,
    scales: Scales,
    RESCALE_THRESHOLD: tl.constexpr,
) -> tuple:
    """Take in one tile of masked scores. Returns its weights P, the new maxima, and `row_scale` for earlier tiles.

    `score_max` is `row_max` before scaling. They move only when a logit exceeds `row_max` by `RESCALE_THRESHOLD`.
    After the last tile, `final_max` gives the true `row_max`.
    """
    if RESCALE_THRESHOLD > 0:
        score_max = tl.where(tile_max > rescale_limit(score_max, scales, RESCALE_THRESHOLD), tile_max, score_max)
    else:
        score_max = tl.maximum(tile_max, score_max)
    scale = tl.where(tl.abs(score_max) < scales.huge_score, scales.softmax, scales.softmax_huge)
    new_max = score_max * scale
    subtracted = finite_or_zero(new_max)
    p = tl.exp2(tl.fma(scores, scale[:, None], -subtracted[:, None]))
    return p, score_max, new_max, tl.exp2(row_max - subtracted)


@triton.jit
def final_max(score_max: tl.tensor, row_max: tl.tensor, scales: Scales) -> tl.tensor:
    return tl.where(tl.abs(score_max) < scales.huge_score, row_max, score_max * scales.softmax)


@triton.jit
def fold(total: tl.tuple, segment: tl.tuple) -> tuple:
    """Add the next segment's `(acc, row_max, row_sum)` to those before it. An empty side leaves the other exact."""
    new_max = tl.maximum(total[1], segment[1])
    subtracted = finite_or_zero(new_max)
    before, after = tl.exp2(total[1] - subtracted), tl.exp2(segment[1] - subtracted)
    acc = tl.fma(total[0], before[:, None], segment[0] * after[:, None])
    return acc, new_max, tl.fma(total[2], before, segment[2] * after)


@triton.jit
def merge_stats(row_max: tl.tensor, row_sum: tl.tensor, other_max: tl.tensor, other_sum: tl.tensor) -> tuple:
    """Returns `row_max` and `row_sum` over both sets of keys, the first set's `row_scale`, and the second's weight."""
    new_max = tl.maximum(row_max, other_max)
    subtracted = finite_or_zero(new_max)
    row_scale, weight = tl.exp2(row_max - subtracted), other_sum * tl.exp2(other_max - subtracted)
    return new_max, row_sum * row_scale + weight, row_scale, weight
