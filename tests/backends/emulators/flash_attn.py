"""FlashAttention 2 and 4 on the CPU: the signatures of 2.8.3 and 4.0.0b43, the checks behind them, and their quirks."""

import torch

from tests.backends.emulators.common import (
    MemoryFault,
    check,
    check_half,
    check_int32,
    flash,
    native,
    read_pages,
    spans,
)

VERSION = "2.8.3"
_TILE = 128


def check_inputs(q, k, v):
    check_half(q, k, v)
    check(all(x.stride(-1) == 1 for x in (q, k, v)), "Input tensor must have contiguous last dimension")
    check(q.shape[-2] % k.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    check(q.shape[-1] == k.shape[-1] and q.shape[-1] % 8 == 0, "head_size should be a multiple of 8")
    check(q.shape[-1] <= 256, "FlashAttention forward only supports head dimension at most 256")


@native()
def unwritten(q, value_dim):
    return torch.full((*q.shape[:-1], value_dim), torch.nan, dtype=q.dtype), torch.full(q.shape[:-1], torch.nan)


def capped(cap):
    return lambda scores, i, j: cap * torch.tanh(scores / cap) if cap else scores


def _skips_a_tile(queries, keys, causal, window):
    """Whether the first tile of 64 queries sees no key."""
    right = 0 if causal else window[1]
    return keys == 0 or (right >= 0 and 64 + keys - queries + right <= 0)


class FlashAttn2:
    """`flash_attn.flash_attn_interface`. `disabled` holds the names after `FLASHATTENTION_DISABLE_`."""

    def __init__(self, disabled=()):
        self._disabled = disabled

    def _sequence(self, q, k, v, bound, scale, causal, window, cap, slopes):
        """`bound` is what the library takes for the longest KV length."""
        left, right = (-1 if side >= bound else side for side in (window[0], 0 if causal else window[1]))
        plain_causal = left < 0 and right == 0
        lacks = {"LOCAL": not plain_causal and max(left, right) >= 0, "SOFTCAP": cap, "ALIBI": slopes is not None}
        for flag, used in (lacks | {"UNEVEN_K": q.shape[-1] % 32}).items():
            check(not (used and flag in self._disabled), f"This flash attention build does not support {flag}.")
        check(slopes is None or slopes.dtype == torch.float32, "ALiBi slopes must have dtype fp32")
        if max(left, right) >= 0:
            left, right = (bound if side < 0 else side for side in (left, right))

        def adjust(scores, i, j):
            scores = capped(cap)(scores, i, j)
            if slopes is None:
                return scores
            return scores + slopes[:, None, None] * (j if plain_causal else -(i + len(k) - len(q) - j).abs())

        sides = (None if side < 0 else side for side in (left, right))
        return flash(q, k, v, len(k), scale or q.shape[-1] ** -0.5, *sides, adjust, empty=(0.0, torch.inf))

    def flash_attn_varlen_func(
        self,
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        softcap=0.0,
        alibi_slopes=None,
        deterministic=False,
        return_attn_probs=False,
        block_table=None,
    ):
        check_inputs(q, k, v)
        check_int32(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        check(k.shape == v.shape and k.ndim == (3 if block_table is None else 4), "k must have the shape of v")
        size = len(cu_seqlens_q) - 1
        check(0 < size < 65536 and len(cu_seqlens_k) == size + 1, "invalid configuration argument")
        rows = spans(cu_seqlens_q.tolist(), len(q))
        if max_seqlen_q == 1 and q.shape[1] > k.shape[-2] and window_size[0] < 0 and alibi_slopes is None:
            check(len(q) == size, "shape is invalid for input")
            rows = [slice(b, b + 1) for b in range(size)]
        if block_table is not None:
            check(k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
            check(block_table.dtype == torch.int32 and len(block_table) == size, "block_table must be int32 [B, pages]")
        out, lse = unwritten(q, v.shape[-1])
        for b, keys in enumerate(spans(cu_seqlens_k.tolist(), len(k) if block_table is None else 2**31)):
            if rows[b].stop == rows[b].start:
                continue
            at = slice(rows[b].start, min(rows[b].stop, rows[b].start + -(-max_seqlen_q // 64) * 64))
            count = keys.stop - keys.start
            if block_table is not None and _skips_a_tile(rows[b].stop - rows[b].start, count, causal, window_size):
                raise MemoryFault("a tile with no key stores its LSE as if the array were [batch, heads, max_seqlen_q]")
            cache = (x[keys] if block_table is None else read_pages(x, block_table[b], count) for x in (k, v))
            options = softmax_scale, causal, window_size, softcap, alibi_slopes
            out[at], lse[at] = self._sequence(q[at], *cache, max_seqlen_k, *options)
        return (out, lse.T.contiguous(), None) if return_attn_probs else out

    def flash_attn_with_kvcache(
        self,
        q,
        k_cache,
        v_cache,
        k=None,
        v=None,
        rotary_cos=None,
        rotary_sin=None,
        cache_seqlens=None,
        cache_batch_idx=None,
        cache_leftpad=None,
        block_table=None,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        softcap=0.0,
        rotary_interleaved=True,
        alibi_slopes=None,
        num_splits=0,
        return_softmax_lse=False,
    ):
        check_inputs(q, k_cache, v_cache)
        check_int32(cache_seqlens=cache_seqlens)
        check(q.ndim == k_cache.ndim == 4 and k_cache.shape == v_cache.shape, "q and the caches must be 4D")
        check(len(cache_seqlens) == len(q) and num_splits <= 128, "wrong cache_seqlens, or num_splits > 128")
        bound, starts = k_cache.shape[1], [0] * len(q) if cache_leftpad is None else cache_leftpad.tolist()
        if block_table is not None:
            check(bound % 256 == 0, "Paged KV cache block size must be divisible by 256")
            check(cache_leftpad is None, "We don't support Paged KV and leftpad_k running at the same time yet")
            bound *= block_table.shape[1]
        out, lse = unwritten(q, q.shape[-1])
        for b, (start, end) in enumerate(zip(starts, cache_seqlens.tolist(), strict=True)):
            if not start <= end <= bound:
                raise MemoryFault(f"keys {start} to {end} of {bound}")
            cache = (
                x[b, start:end] if block_table is None else read_pages(x, block_table[b], end)
                for x in (k_cache, v_cache)
            )
            options = softmax_scale, causal, window_size, softcap, alibi_slopes
            out[b], lse[b] = self._sequence(q[b], *cache, bound, *options)
        return (out, lse.transpose(1, 2).contiguous()) if return_softmax_lse else out


@native()
def flash_attn_4_forward(
    q,
    k,
    v,
    *,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    seqused_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    page_table=None,
    softmax_scale=None,
    causal=False,
    softcap=None,
    window_size_left=None,
    window_size_right=None,
    learnable_sink=None,
    num_splits=1,
    return_lse=False,
    out=None,
):
    """`flash_attn.cute.interface._flash_attn_fwd` on Hopper, less the parameters that have no use in inference."""
    check_inputs(q, k, v)
    check((page_table is None) != (cu_seqlens_k is None), "page_table is not supported with cu_seqlens_k")
    check(num_splits <= 1, "SM90 forward does not split")
    check(page_table is None or q.shape[-1] % 16 == 0, "Non-TMA paged KV requires head dimensions divisible by 16")
    check(learnable_sink is None or learnable_sink.dtype != torch.float64, "learnable_sink has the wrong dtype")
    lse, window = torch.full(q.shape[:2], torch.nan), (window_size_left, 0 if causal else window_size_right)
    for b, rows in enumerate(spans(cu_seqlens_q.tolist(), len(q))):
        if rows.stop == rows.start:
            continue
        count = int(cu_seqlens_k[b + 1] - cu_seqlens_k[b] if seqused_k is None else seqused_k[b])
        if page_table is None:
            cache = (x[int(cu_seqlens_k[b]) :][:count] for x in (k, v))
        else:
            loaded = -(-count // _TILE) * _TILE if k.shape[1] == _TILE else count
            cache = (read_pages(x, page_table[b], loaded) for x in (k, v))
        out[rows], lse[rows] = flash(q[rows], *cache, count, softmax_scale, *window, capped(softcap))
        if learnable_sink is not None:
            out[rows] *= torch.sigmoid(lse[rows] - learnable_sink.float())[..., None]
            lse[rows] = lse[rows].logaddexp(learnable_sink.float())
    return out, lse.T.contiguous() if return_lse else None, None, None, None
