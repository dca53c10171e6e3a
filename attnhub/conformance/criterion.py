"""When an answer is right. Every tolerance of the suite is here.

For each (token, head), against float64 computed from the same rounded inputs:

    score = |out - ref| / (u * sqrt(|ref|^2 + sum_j p_j^2 |v_j|^2))

The root is what rounding the output and the probabilities can move, so the score means the same for one key and for
100,000. Where nothing can be rounded, as for a query that sees no key, the answer must be exact.
"""

import math
from typing import NamedTuple

import torch

LIMIT = 8.0
PAIR_LIMIT = LIMIT * math.sqrt(2)  # Two backends' errors are independent, so their squares add.

# For the half types, u is the unit roundoff. In float32 the sums over a head and over the keys round as coarsely as
# the output does, so u is 64 roundoffs. That still fails a kernel that multiplies in TF32, whose roundoff is 2^-11.
U = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-18}


class Expected(NamedTuple):
    """The right rows `[..., D]`, each with the error that scores 1. If that is infinite, any finite row passes."""

    out: torch.Tensor
    unit: torch.Tensor
    lse: torch.Tensor | None = None
    lse_unit: torch.Tensor | None = None


def attention_expected(
    out: torch.Tensor, lse: torch.Tensor, spread: torch.Tensor, dtype: torch.dtype, judged: torch.Tensor
) -> Expected:
    """From what the oracle returns, for the tokens where `judged` is set.

    An error in the LSE is a relative error in every weight that a merge derives from it, so its unit is absolute:
    2u, which admits rounding `q * scale`, plus the LSE's own rounding to float32.
    """
    unit = row_unit((out.square().sum(-1) + spread).sqrt(), dtype, out.shape[-1])
    lse_unit = 2 * U[dtype] + 2.0**-23 * lse.abs().nan_to_num(posinf=0)
    return Expected(out, unit.where(judged[:, None], math.inf), lse, lse_unit.where(judged[:, None], math.inf))


def row_unit(size: torch.Tensor, dtype: torch.dtype, width: int) -> torch.Tensor:
    """The error that scores 1 in rows of `width` numbers whose length is about `size`, underflow allowed for."""
    info = torch.finfo(dtype)
    u = U.get(dtype, info.eps / 8)  # In FP8, the limit times the unit roundoff would pass a dropped scale.
    return u * size + (size > 0) * (info.smallest_normal * info.eps * math.sqrt(width))


def scores(got: torch.Tensor, right: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
    """Each row's score. A row must hold NaN just if the right one does, and the same infinities."""
    got = got.to(right.device).to(right.dtype)
    error = (got - right).masked_fill_(got == right, 0).norm(dim=-1)
    score = (error / unit).masked_fill_(error == 0, 0).nan_to_num_(nan=math.inf, posinf=math.inf)
    return score.masked_fill_(right.isnan().any(-1) & got.isnan().any(-1), 0)


def lse_scores(got: torch.Tensor, expected: Expected) -> torch.Tensor:
    assert expected.lse is not None and expected.lse_unit is not None
    right = expected.lse.where(expected.lse_unit.isfinite(), 0)
    return scores(got[..., None], right[..., None], expected.lse_unit)


def rounded(right: torch.Tensor, dtype: torch.dtype | None) -> Expected:
    """Rows that need only be rounded to `dtype`; with None, rows that must be copied exactly."""
    size = right.norm(dim=-1)
    return Expected(right, 0 * size if dtype is None else row_unit(size, dtype, right.shape[-1]))


def rotated(right: torch.Tensor, dtype: torch.dtype, angles: torch.Tensor | None) -> Expected:
    """Rows turned by `angles` `[tokens, pairs]`, which may be rounded to float32. None allows them no error."""
    unit = rounded(right, dtype).unit
    if angles is None:
        return Expected(right, unit)
    slack = 2.0**-23 * angles.square().mean(-1).sqrt()
    return Expected(right, unit + right.norm(dim=-1) * slack.view(-1, *[1] * (unit.ndim - 1)))


def close(got: torch.Tensor, right: torch.Tensor) -> bool:
    """The bound on single elements that xformers sets for `rope_padded` in bfloat16."""
    return torch.allclose(got.to(right.device).to(right.dtype), right, atol=5e-3, rtol=8e-3)
