"""Attention as two matrix products and an online softmax: every option, on any device.

The query heads of one KV head are packed into the rows, so K and V are read once: q is `[n, Hkv, queries * group, D]`,
and k and v are `[n, Hkv, keys, D]`.
"""

import math
from typing import NamedTuple

import torch

from attnhub.backends.torch.masks import TileMask
from attnhub.core.spec import Spec


class SoftmaxState(NamedTuple):
    """After some KV blocks. `row_sum` stays apart from `row_max`, since a huge LSE would round it away."""

    acc: torch.Tensor  # The output times `row_sum`.
    row_max: torch.Tensor  # `[n, Hkv, rows, 1]`, as is `row_sum`.
    row_sum: torch.Tensor

    def out(self) -> torch.Tensor:
        return self.acc / self.row_sum

    def lse(self) -> torch.Tensor:
        return self.row_sum.log().add_(self.row_max)[..., 0].float()

    def lse_error(self, lse: torch.Tensor) -> torch.Tensor:
        """The exact LSE less the rounded `lse`."""
        return (self.row_max - lse[..., None]).add_(self.row_sum.log())[..., 0].nan_to_num_(0, 0, 0)


class Alibi(NamedTuple):
    """Each row's largest bias is subtracted from its biases, so the heaviest keys keep float32's precision."""

    slopes: torch.Tensor  # `[1 or n, Hkv, 1, group, 1]`
    origin: torch.Tensor  # `[n, Hkv, queries, group, 1]`: the distance to the key with the largest bias.

    @classmethod
    def of(cls, spec: Spec, slopes: torch.Tensor, tile: TileMask) -> "Alibi":
        slopes = slopes.view(-1, spec.kv_heads, 1, spec.group, 1)
        nearest, furthest = tile.distance_range(slopes.device)
        return cls(slopes=slopes, origin=furthest.where(slopes < 0, nearest))


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` at its operands' accuracy, whatever TF32 is set to."""
    if a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return (a.double() @ b.double()).to(a.dtype)
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out=out.flatten(0, 1))
    return out


def _exact_product(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """`q @ k.mT` in float64, such that equal keys get equal scores, whatever order the product sums each in.

    Each operand is split into its leading 21 bits and the rest. Up to 1024 products of leading parts add up exactly in
    float64's 53 bits, and the rounding error of the other terms is far below the result's last bit.
    """

    def leading(x: torch.Tensor) -> torch.Tensor:
        quantum = (x.abs().amax(-1, keepdim=True).frexp().exponent - 21).clamp_(min=-1000).double().exp2_()
        return (x / quantum).round_().mul_(quantum)

    q_high, k_high = leading(q), leading(k)
    rest = _product(q_high, (k - k_high).mT).add_(_product(q - q_high, k.mT))
    return _product(q_high, k_high.mT).add_(rest.nan_to_num_(0, 0, 0))  # An infinity counts in the leading part.


def prescaled(q: torch.Tensor, scale: float) -> tuple[torch.Tensor, float]:
    """Move a small scale's power of two into q, which rounds nothing, so that `q @ k` is finite for scores to 1e37."""
    # 32 times 1e37 still fits float32, and products of float16 values cannot overflow it.
    if abs(scale) >= 1 / 32 or q.dtype == torch.float16:
        return q, scale
    mantissa, exponent = math.frexp(scale)
    return q * (2.0**exponent if scale else 0.0), mantissa


def scores_of(spec: Spec, q: torch.Tensor, k: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    """Scaled and capped."""
    if isinstance(scale, torch.Tensor):
        scale = scale.to(q.dtype)
        power = scale.abs().clamp_(2.0**-126, 1).log2_().floor_().exp2_()
        q, scale = q * power, scale / power
    else:
        q, scale = prescaled(q, scale)
    scores = _exact_product(q, k) if q.dtype == torch.float64 else _product(q, k.mT)
    if not spec.softcap:
        return scores.mul_(scale)
    # Any cap below 1e-8 gives equal weights in float32, so raising it changes nothing and keeps `scale / cap` finite.
    cap, tanh = max(spec.softcap, 1e-8), spec.softcap_fn == "tanh"
    if cap > 1e30:  # x = score / cap may underflow, so multiply the score by f(x) / x, which is then 1.
        ratio = scores.mul_(scale).abs().mul_(1e-30).mul_(1e30 / cap).clamp_(min=1e-30)
        return scores.mul_(ratio.tanh().div_(ratio) if tanh else ratio.add_(1).reciprocal_())
    scores.mul_(scale / cap)
    if cap < 1 and not tanh:  # The ratio may have overflowed.
        scores.clamp_(-1e30, 1e30)
    return (scores.tanh_() if tanh else scores.div_(scores.abs().add_(1))).mul_(cap)


def attend(
    spec: Spec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    tile: TileMask,
    block: range,
    scale: float | torch.Tensor,
    dtype: torch.dtype,
    alibi: Alibi | None = None,
    state: SoftmaxState | None = None,
) -> SoftmaxState:
    """Attend to one KV block, computing in `dtype`. `state` is that of the tile's earlier blocks."""
    q, k, v = (x.to(dtype, memory_format=torch.contiguous_format) for x in (q, k, v))
    scores = scores_of(spec, q, k, scale)
    lowest = torch.finfo(dtype).min  # Finite, so that a fully masked row gives no NaN, and has no weight later.
    masked, padded = tile.masked(block, q.device), tile.padded(block)
    if alibi or masked is not None:
        by_query = scores.unflatten(2, (-1, spec.group))
        if alibi:
            by_query.addcmul_((alibi.origin - tile.distances(block, q.device)).to(dtype), alibi.slopes)
        if masked is not None:
            by_query.masked_fill_(masked, lowest)
    if padded is not None:
        scores.masked_fill_(padded, lowest)
    return online_softmax(scores, v, state)


def online_softmax(scores: torch.Tensor, v: torch.Tensor, state: SoftmaxState | None) -> SoftmaxState:
    """Add one KV block to `state`. Masked scores hold their dtype's lowest finite value. `scores` is overwritten."""
    row_max = scores.amax(-1, keepdim=True)
    if state:
        row_max = row_max.maximum(state.row_max)
    row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
    acc = _product(scores, v)
    if state:
        row_scale = (state.row_max - row_max).exp_()
        row_sum.addcmul_(state.row_sum, row_scale)
        acc.addcmul_(state.acc, row_scale)
    return SoftmaxState(acc=acc, row_max=row_max, row_sum=row_sum)
