"""Attention from a tile of queries to a chunk of keys, with its LSE.

The query heads of one KV head are folded into the rows, so K and V are read once: q is `[n, Hkv, queries * group, D]`,
and k and v are `[n, Hkv, keys, D]`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from attnhub.core.spec import Spec

Partial = tuple[torch.Tensor, torch.Tensor]
Kernel = Callable[..., Partial]

# The fused kernel's additive mask. It is finite because the kernel reports an LSE of 0 for a row of -inf (torch 2.13).
# Added to any score within +-1e37, it stays finite and far below every such score.
_HIDDEN = -3e38

# The largest LSE at which float32 still resolves a chunk's weight, or a sink's, to the accuracy of each output dtype.
_MAX_LSE = {torch.float32: 2.0**9, torch.float16: 2.0**13, torch.bfloat16: 2.0**15}


class State(NamedTuple):
    """An online softmax over the keys so far. A huge LSE would round `row_sum` away, so it is kept apart."""

    weighted: torch.Tensor  # The output times `row_sum`.
    row_max: torch.Tensor  # `[n, Hkv, rows, 1]`, as is `row_sum`.
    row_sum: torch.Tensor

    def out(self) -> torch.Tensor:
        return self.weighted / self.row_sum

    def lse(self) -> torch.Tensor:
        return self.row_sum.log().add_(self.row_max)[..., 0].float()

    def lse_error(self, lse: torch.Tensor) -> torch.Tensor:
        """What `lse` lost in rounding."""
        return (self.row_max - lse[..., None]).add_(self.row_sum.log())[..., 0].nan_to_num_(0, 0, 0)


class Alibi(NamedTuple):
    """Distances count from `origin`, where a row's bias peaks, so that far keys keep float32's precision."""

    slopes: torch.Tensor  # `[Hkv, 1, group, 1]`
    origin: torch.Tensor  # `[n, Hkv, queries, group, 1]`


class Piece(NamedTuple):
    """Where a tile and a chunk lie. `shift` is the last query's position less the last key's."""

    queries: int
    keys: int
    shift: int
    window: tuple[int, int]  # The spec's, with -1 for a side that hides nothing here.
    padding: torch.Tensor | None  # `[n, 1]`: keys at the chunk's left that belong to no sequence.


def _distances(queries: int, keys: int, shift: int, device: torch.device) -> torch.Tensor:
    """`p - j` as `[queries, 1, keys]`."""
    last = shift + keys
    positions = torch.arange(last - queries, last, dtype=torch.int32, device=device)
    return positions[:, None, None] - torch.arange(keys, dtype=torch.int32, device=device)


def _outside(distances: torch.Tensor, window: tuple[int, int]) -> torch.Tensor:
    left, right = window
    if left < 0 or right < 0:
        return distances > left if right < 0 else distances < -right
    return (distances > left) | (distances < -right)


def _padded(padding: torch.Tensor, keys: int) -> torch.Tensor:
    return (torch.arange(keys, device=padding.device) < padding).view(-1, 1, 1, keys)


def padding_mask(padding: torch.Tensor, keys: int) -> torch.Tensor:
    return _additive(_padded(padding, keys))


@functools.lru_cache(maxsize=8)
def _mask(queries: int, keys: int, shift: int, window: tuple[int, int], group: int) -> torch.Tensor:
    """An additive mask, whose bottom right corner serves any smaller piece."""
    hidden = _outside(_distances(queries, keys, shift, torch.device("cpu")), window)
    return _additive(hidden.expand(-1, group, -1)).flatten(0, 1)


def _additive(hidden: torch.Tensor) -> torch.Tensor:
    return hidden.to(torch.float32, memory_format=torch.contiguous_format).mul_(_HIDDEN)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def cpu_kernel() -> Kernel | None:
    """torch's CPU FlashAttention. The operator is private, so a release may lack it."""
    return getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


def fused(
    kernel: Kernel, spec: Spec, piece: Piece, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
) -> Partial:
    """Through torch's CPU FlashAttention, which has no softcap and wants V as wide as K."""
    mask = None
    if piece.window != (-1, -1):
        mask = _mask(_power_of_two(piece.queries), _power_of_two(piece.keys), piece.shift, piece.window, spec.group)
        mask = mask[-q.shape[2] :, -piece.keys :]
    if piece.padding is not None:
        padded = padding_mask(piece.padding, piece.keys)
        mask = padded if mask is None else mask.minimum(padded)
    spare = spec.head_dim - spec.value_dim
    out, lse = flash(kernel, q, k, torch.nn.functional.pad(v, (0, spare)) if spare else v, mask, scale)
    if spare:
        out = out[..., :-spare]
    if _lost_nan(lse):
        state = plain(spec, piece, q, k, v, scale, None, torch.float32)
        out, lse = out.where(lse[..., None] != 0, state.out().to(out.dtype)), lse.where(lse != 0, state.lse())
    return out, lse


def flash(
    kernel: Kernel, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> Partial:
    if q.shape[2] == 1 and q.dtype != torch.float32:  # Its 16-bit product is faster with two rows than with one.
        out, lse = flash(kernel, torch.cat([q, q], 2), k, v, mask, scale)
        return out[:, :, :1], lse[:, :, :1]
    return kernel(_dense(q), _dense(k), _dense(v), attn_mask=mask, scale=scale)


def prompt(kernel: Kernel, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> Partial | None:
    """Causal attention for whole prompts, all `[n, H, tokens, D]` with nothing folded; None if it cannot be trusted."""
    out, lse = kernel(_dense(q), _dense(k), _dense(v), is_causal=True, scale=scale)
    return (out, lse) if trusted(lse, q.dtype) else None


def packed_prompts(
    kernel: Kernel,
    tensors: list[torch.Tensor],
    places: list[tuple[int, int, int]],
    lse: torch.Tensor | None,
    scale: float,
) -> bool:
    """`prompt` for many that lie in place, with no call that can be spared. Says whether the results can be trusted.

    `tensors` are q, k, v and the output, as `[1, H, rows, D]`. A place is a prompt's length, q's row and k's row.
    """
    q, k, v, out = tensors
    found = []
    for tokens, row, start in places:
        own = (q.narrow(2, row, tokens), k.narrow(2, start, tokens), v.narrow(2, start, tokens))
        result, own_lse = kernel(*own, is_causal=True, scale=scale)
        out.narrow(2, row, tokens).copy_(result)
        found.append(own_lse)
        if lse is not None:
            lse[row : row + tokens] = own_lse[0].T
    return trusted(torch.cat(found, 2), q.dtype)


def _dense(x: torch.Tensor) -> torch.Tensor:
    """The fused kernel assumes a last stride of 1, unchecked."""
    return x if x.stride(3) == 1 else x.contiguous()


def _lost_nan(lse: torch.Tensor) -> bool:
    """With under one vector of keys, the fused kernel takes a row of NaN for a masked one and gives 0 (torch 2.13)."""
    return not lse.numpy().all()


def in_range(lse: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether float32 was enough for the scores behind an LSE on the CPU. An overflow shows as NaN, which fails."""
    return bool(np.abs(lse.numpy()).max() < _MAX_LSE[dtype])


def trusted(lse: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the fused kernel's result stands."""
    sizes = np.abs(lse.numpy())  # `_lost_nan` and `in_range` on one array: this runs once for every small group.
    return bool(sizes.min() > 0 and sizes.max() < _MAX_LSE[dtype])


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` at its operands' accuracy, whatever TF32 is set to."""
    if a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return (a.double() @ b.double()).to(a.dtype)
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out=out.flatten(0, 1))
    return out


def _split_product(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """`q @ k.mT` in float64, the same for equal keys wherever they lie, though a product's order of summation is not.

    The leading 21 bits of the rows multiply and add exactly, and the rounding of the rest is far below the last bit.
    """

    def leading(x: torch.Tensor) -> torch.Tensor:
        unit = (x.abs().amax(-1, keepdim=True).frexp().exponent - 21).clamp_(min=-1000).double().exp2_()
        return (x / unit).round_().mul_(unit)

    q_high, k_high = leading(q), leading(k)
    rest = _product(q_high, (k - k_high).mT).add_(_product(q - q_high, k.mT))
    return _product(q_high, k_high.mT).add_(rest.nan_to_num_(0, 0, 0))  # An infinity counts in the leading part.


def prescaled(q: torch.Tensor, scale: float) -> tuple[torch.Tensor, float]:
    """Move a small scale's power of two into q, which rounds nothing, so that `q @ k` is finite for scores to 1e37."""
    if abs(scale) >= 1 / 32 or q.dtype == torch.float16:  # Products of float16 values cannot overflow float32.
        return q, scale
    mantissa, exponent = math.frexp(scale)
    return q * (2.0**exponent if scale else 0.0), mantissa


def _scores(spec: Spec, q: torch.Tensor, k: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    """Scaled and capped."""
    if isinstance(scale, torch.Tensor):
        power = scale.abs().clamp_(2.0**-126, 1).log2_().floor_().exp2_()
        q, scale = q * power, scale / power
    else:
        q, scale = prescaled(q, scale)
    scores = _split_product(q, k) if q.dtype == torch.float64 else _product(q, k.mT)
    if not spec.softcap:
        return scores.mul_(scale)
    # Scores under the floor all weigh the same in float32, and it keeps `scale / cap` finite.
    cap, tanh = max(spec.softcap, 1e-8), spec.softcap_fn == "tanh"
    if cap > 1e30:  # A score's ratio to this cap may underflow, so it only sets a factor, which is then 1.
        ratio = scores.mul_(scale).abs().mul_(1e-30).mul_(1e30 / cap).clamp_(min=1e-30)
        return scores.mul_(ratio.tanh().div_(ratio) if tanh else ratio.add_(1).reciprocal_())
    scores.mul_(scale / cap)
    if cap < 1 and not tanh:  # The ratio may have overflowed.
        scores.clamp_(-1e30, 1e30)
    return (scores.tanh_() if tanh else scores.div_(scores.abs().add_(1))).mul_(cap)


def plain(
    spec: Spec,
    piece: Piece,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | torch.Tensor,
    alibi: Alibi | None,
    dtype: torch.dtype,
    before: State | None = None,
) -> State:
    """Through two matrix products in `dtype`: every option, on any device. `before` holds earlier chunks."""
    q, k, v = (x.to(dtype, memory_format=torch.contiguous_format) for x in (q, k, v))
    scores = _scores(spec, q, k, scale)
    hidden = torch.finfo(dtype).min  # Finite, so that a fully masked row gives no NaN, and has no weight later.
    masked = piece.window != (-1, -1)
    if alibi or masked:
        by_query = scores.unflatten(2, (piece.queries, spec.group))
        distances = _distances(piece.queries, piece.keys, piece.shift, q.device)
        if alibi:
            by_query.addcmul_((alibi.origin - distances.abs()).to(dtype), alibi.slopes)
        if masked:
            by_query.masked_fill_(_outside(distances, piece.window), hidden)
    if piece.padding is not None:
        scores.masked_fill_(_padded(piece.padding, piece.keys), hidden)
    row_max = scores.amax(-1, keepdim=True)
    if before:
        row_max = row_max.maximum(before.row_max)
    row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
    weighted = _product(scores, v)
    if before:
        rescale = (before.row_max - row_max).exp_()
        row_sum.addcmul_(before.row_sum, rescale)
        weighted.addcmul_(before.weighted, rescale)
    return State(weighted=weighted, row_max=row_max, row_sum=row_sum)
