"""RoPE, cache writes and merging in float64, straight from their definitions."""

import math

import torch

from attnhub.core.cache_calls import Rope


def angles(rope: Rope, positions: torch.Tensor, dim: int) -> torch.Tensor:
    """`rope_padded`'s angle for each position and pair, `[T, dim / 2]`."""
    frequencies = []
    for pair in range(dim // 2):
        f = rope.theta ** (-2 * pair / dim)
        if rope.use_dynamic_scaling:
            waves = rope.dynamic_old_context_len * f / (2 * math.pi)
            low, high = rope.dynamic_low_freq_factor, rope.dynamic_high_freq_factor
            r = 0 if waves < low else 1 if waves >= high else (waves - low) / (high - low)
            f = (1 - r) * f / rope.dynamic_scale_factor + r * f
        frequencies.append(f / rope.linear_scale)
    return positions.double()[:, None] * torch.tensor(frequencies, dtype=torch.float64, device=positions.device)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, adjacent: bool) -> torch.Tensor:
    """Rotate the first `2 * pairs` columns of `x` `[T, ..., D]` by `cos` and `sin` `[T, pairs]`."""
    pairs = cos.shape[1]
    cos, sin = (t.double().reshape(len(x), *[1] * (x.ndim - 2), pairs) for t in (cos, sin))
    first = torch.arange(pairs, device=x.device) * (2 if adjacent else 1)
    second = first + (1 if adjacent else pairs)
    out = x.to(torch.float64, copy=True)
    a, b = out[..., first], out[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    return out


def new_tokens(q_lens: list[int], kv_lens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each new token's sequence, and its place in that sequence: the new tokens are the last."""
    found = [(b, at) for b, (n, end) in enumerate(zip(q_lens, kv_lens, strict=True)) for at in range(end - n, end)]
    table = torch.tensor(found, dtype=torch.int64, device="cpu").view(-1, 2)
    return table[:, 0], table[:, 1]


def quantise(x: torch.Tensor, dtype: torch.dtype, scale: float | torch.Tensor = 1.0) -> torch.Tensor:
    """What a cache of `dtype` holds for `x`: `x / scale`, to the nearest even. FP8 saturates.

    A scale is a float32, or one for each head of `x` `[T, Hkv, D]`.
    """
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device).double()
    x = x.double() / (scale[:, None] if scale.numel() > 1 else scale.reshape(()))
    if dtype.itemsize == 1:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.float().to(dtype)


def scatter(cache: torch.Tensor, layout: str, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Put `rows` `[T, Hkv, D]`, of the cache's dtype, at `slots`. One outside the cache writes nothing."""
    cache = cache.movedim({"NHD": 1, "HND": 2, "blocked": 3}[layout], 1)
    if cache.element_size() == 1:  # Not every device indexes FP8.
        cache, rows = cache.view(torch.uint8), rows.view(torch.uint8)
    pages, page_size = cache.shape[:2]
    inside = (slots >= 0) & (slots < pages * page_size)
    slots = slots[inside].long()
    cache[slots // page_size, slots % page_size] = rows[inside].reshape(len(slots), *cache.shape[2:])


def merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention over two sets of keys from attention over each. A side whose LSE is -inf counts for nothing."""
    lse_a, lse_b = lse_a.double(), lse_b.double()
    a, b = (
        (out.double() * (own - other).sigmoid()[..., None]).masked_fill(own[..., None] == -torch.inf, 0)
        for out, own, other in ((out_a, lse_a, lse_b), (out_b, lse_b, lse_a))
    )
    return a + b, lse_a.logaddexp(lse_b)
