"""Attention for one sequence in float64, straight from its definition."""

import torch

from attnhub.core.spec import Spec

_SCORES = 1 << 23  # Scores held at once: 64 MB, however long the sequence.


def _sees(spec: Spec, p: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
    """Whether a query at p sees key j. This does not use `Mask`, so that a mistake there cannot hide."""
    left, right = spec.window
    in_window = ((j >= p - left) | (left < 0)) & ((j <= p + right) | (right < 0))
    chunk = min(spec.attention_chunk or 0, 2**62)
    return in_window & (j // chunk == p // chunk) if chunk else in_window


def _in_tree(bits: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Whether a query with these bits sees the key that is new token `new`, which is negative for a cached key."""
    return (new < 0) | ((new < 64) & (bits >> new.clamp(0, 63) & 1 == 1))


def visible_keys(spec: Spec, q_len: int, kv_len: int, key_ranges: torch.Tensor | None = None) -> range:
    """From the first key that some query sees to the last, whatever a tree hides. Nothing else may be read."""
    (left, right), chunk, found = spec.window, spec.attention_chunk, []
    for i in range(q_len) if key_ranges is not None or q_len < 2 else (0, q_len - 1):
        p = i + kv_len - q_len
        start, end = (0, kv_len) if key_ranges is None else key_ranges[i].tolist()
        start = max(start, 0, p - left if left >= 0 else 0, p - p % chunk if chunk else 0)
        end = min(end, kv_len, p + right + 1 if right >= 0 else end, p - p % chunk + chunk if chunk else end)
        if start < end or key_ranges is None:
            found.append((start, end))
    return range(min(start for start, _ in found), max(end for _, end in found)) if found else range(0)


def gather(cache: torch.Tensor, layout: str, pages: torch.Tensor, keys: range) -> torch.Tensor:
    """Rows `keys` of the sequence whose page numbers are `pages`, as `[keys, Hkv, D]`."""
    return gather_at(cache, layout, pages, torch.arange(keys.start, max(keys.start, keys.stop), device=cache.device))


def gather_at(cache: torch.Tensor, layout: str, pages: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    """The same for any positions."""
    if layout == "HND":
        cache = cache.transpose(1, 2)
    elif layout == "blocked":
        cache = cache.movedim(3, 1)
    bits = cache.view(torch.uint8) if cache.element_size() == 1 else cache  # Not every device indexes FP8.
    return bits[pages[at // cache.shape[1]].long(), at % cache.shape[1]].flatten(2).view(cache.dtype)


def _scores(q: torch.Tensor, keys: torch.Tensor, scale: float) -> torch.Tensor:
    """A matrix product may round equal keys differently. Huge scores would show that, so they are summed in order."""
    scores = q @ keys.T * scale
    if (scores.norm(dim=-1) > 1e6).any():
        scores = sum(q[..., d, None] * keys[:, d] for d in range(keys.shape[1])) * scale  # type: ignore[assignment]
    return scores


def attention(
    spec: Spec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    first_key: int = 0,
    kv_len: int | None = None,
    key_ranges: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: float | torch.Tensor = 1.0,
    v_scale: float | torch.Tensor = 1.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Attend from `q` `[q_len, Hq, D]` to `k` and `v` `[keys, Hkv, D]`, a sequence's keys from `first_key` on.

    Without `kv_len`, they are its last keys. The masks and the slopes `[Hq]` are this sequence's own.

    Returns the output, the log-sum-exp, and `sum_j p_j^2 |v_j|^2` per row, which says how much rounding the
    probabilities may move the output.
    """
    q_len, kv_len = len(q), first_key + len(k) if kv_len is None else kv_len
    out = q.new_zeros((q_len, spec.q_heads, spec.value_dim), dtype=torch.float64)
    lse, spread = out.new_zeros((2, q_len, spec.q_heads))
    j = torch.arange(first_key, first_key + len(k), device=q.device)
    k_scales, v_scales = (
        torch.as_tensor(x, dtype=torch.float64, device=q.device).flatten().expand(spec.kv_heads)
        for x in (k_scale, v_scale)
    )
    rows = max(1, _SCORES // max(1, len(k) * spec.group))
    for kv_head in range(spec.kv_heads):
        heads = slice(kv_head * spec.group, (kv_head + 1) * spec.group)
        keys, values = k[:, kv_head].double() * k_scales[kv_head], v[:, kv_head].double() * v_scales[kv_head]
        for first in range(0, q_len, rows):
            i = torch.arange(first, min(first + rows, q_len), device=q.device)
            positions = (i + kv_len - q_len)[:, None, None]
            scores = _scores(q[i, heads].double(), keys, spec.softmax_scale)
            if spec.softcap:
                cap = max(spec.softcap, 1e-300)  # A GPU divides by way of the reciprocal, which must be finite.
                scores = cap * (scores / cap).tanh() if spec.softcap_fn == "tanh" else scores / (1 + scores.abs() / cap)
            if alibi_slopes is not None:
                scores -= alibi_slopes[heads, None].double() * (positions - j).abs()
            seen = _sees(spec, positions, j)
            if key_ranges is not None:
                seen &= (j >= key_ranges[i, :1, None]) & (j < key_ranges[i, 1:, None])
            if tree_mask is not None:
                seen &= _in_tree(tree_mask[i, None, None], j - (kv_len - q_len))
            scores.masked_fill_(~seen, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[heads, None].double().expand(len(i), -1, 1)], -1)
            own_lse = scores.logsumexp(-1)
            # Not exp(scores - lse): a huge LSE has no bits left for the log of the number of keys.
            p = scores.softmax(-1)[..., : len(k)]
            p[own_lse == -torch.inf] = 0
            out[i, heads], lse[i, heads], spread[i, heads] = p @ values, own_lse, p.square() @ values.square().sum(-1)
    return out, lse, spread
