"""The fallback: attention under any mask and bias, in plain torch."""

import torch
import torch.nn.functional as F

from attnhub.core.errors import invalid


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask in the form that is added to the scores. A boolean one is True where a key is seen."""
    if mask.ndim < 3 or not (mask.is_floating_point() or mask.dtype == torch.bool):
        raise invalid("attention_mask", f"{tuple(mask.shape)} {mask.dtype}", "a boolean or additive [B, H, Sq, Sk] one")
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
    return mask


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
    dropout: float,
    weights: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """From `[B, H, tokens, D]` tensors to `[B, queries, Hq, Dv]` and, with `weights`, the probabilities.

    `sinks` is one logit per head, or `[B, Hq, queries, 1]`.
    """
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if not softcap and sinks is None and not weights:
        if bias is not None:  # A float32 mask would round to -inf, and hide a whole row where eager does not.
            bias = bias.to(q.dtype).clamp(min=torch.finfo(q.dtype).min)
        out = F.scaled_dot_product_attention(q, k, v, bias, dropout_p=dropout, scale=scale)
        return out.transpose(1, 2).contiguous(), None
    score_dtype = torch.promote_types(q.dtype, torch.float32)
    scores = (q @ k.transpose(2, 3)).to(score_dtype) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias
    if sinks is not None:
        sinks = sinks[:, None, None] if sinks.ndim == 1 else sinks
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1)
    p = F.dropout(scores.softmax(-1)[..., : k.shape[2]].to(v.dtype), dropout)
    return (p @ v).transpose(1, 2).contiguous(), p if weights else None
