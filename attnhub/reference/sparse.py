"""Attention over listed keys in float64: plain attention of each query over a copy of its own keys."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from attnhub.core.spec import Spec
from attnhub.reference.attention import attention

Read = Callable[[int, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def listed_keys(entries: torch.Tensor, count: int | None, block_size: int, end: int) -> torch.Tensor:
    """The keys below `end` that one list stands for, repeats included."""
    entries = entries[: None if count is None else max(count, 0)].long()
    entries = entries[(entries >= 0) & (entries < end)]
    keys = (entries[:, None] * block_size + torch.arange(block_size, device=entries.device)).flatten()
    return keys[keys < end]


def sparse_attention(
    spec: Spec,
    q: torch.Tensor,
    indices: torch.Tensor,
    ends: Sequence[int],
    read: Read,
    *,
    counts: Sequence[int] | None = None,
    block_size: int = 1,
    sinks: torch.Tensor | None = None,
    k_scale: float | torch.Tensor = 1.0,
    v_scale: float | torch.Tensor = 1.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Attend from `q` `[tokens, Hq, D]` to the keys of `indices` `[tokens, 1 or Hkv, n]`. Returns as `attention` does.

    Token t sees no key from `ends[t]` on, and `read(t, keys)` gives its rows of K and V as `[keys, Hkv, D]`.
    """
    tokens, lists, _ = indices.shape
    q_heads, kv_heads = spec.q_heads // lists, spec.kv_heads // lists
    plain = dataclasses.replace(spec, causal=False, q_heads=q_heads, kv_heads=kv_heads)
    out = q.new_zeros((tokens, spec.q_heads, spec.value_dim), dtype=torch.float64)
    lse, spread = out.new_zeros((2, tokens, spec.q_heads))
    k_scales, v_scales = (
        torch.as_tensor(x, dtype=torch.float64, device=q.device).flatten().expand(spec.kv_heads)
        for x in (k_scale, v_scale)
    )
    for t in range(tokens):
        for i in range(lists):
            heads, kv = slice(i * q_heads, (i + 1) * q_heads), slice(i * kv_heads, (i + 1) * kv_heads)
            k, v = read(t, listed_keys(indices[t, i], None if counts is None else counts[t], block_size, ends[t]))
            out[t : t + 1, heads], lse[t : t + 1, heads], spread[t : t + 1, heads] = attention(
                plain,
                q[t : t + 1, heads],
                k[:, kv],
                v[:, kv],
                sinks=None if sinks is None else sinks[heads],
                k_scale=k_scales[kv],
                v_scale=v_scales[kv],
            )
    return out, lse, spread
