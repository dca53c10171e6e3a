"""flash-attn 2.8's functions, for inference, on any device: change the import and nothing else.

The defaults are flash-attn's, so `causal` is False. Masks are aligned to the bottom right: query i of a sequence sits
at key position `p = i + kv_len - q_len`. A query that sees no key gives output 0 and LSE `+inf`.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from attnhub.core import tensors
from attnhub.core.errors import Unsupported, invalid
from attnhub.integrations.flash_attn._arguments import Inputs, options_of, whole
from attnhub.integrations.flash_attn._layers import attend
from attnhub.integrations.flash_attn._probabilities import NO_PROBABILITIES

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _refuse_dropout(dropout_p: object) -> NoReturn:
    raise Unsupported(f"dropout_p: got {dropout_p}, but attnhub is for inference and has no dropout. Pass 0.0")


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention for sequences of one length: `q` is `[B, Sq, Hq, D]`, and `k` and `v` are `[B, Sk, Hkv, D]`.

    Args:
        dropout_p: must be 0.
        softmax_scale: multiplies the scores; `D ** -0.5` by default.
        causal: see only keys `j <= p`.
        window_size: see keys `p - left` to `p + right`; -1 is no bound.
        softcap: if positive, `c * tanh(s / c)` on the scaled score.
        alibi_slopes: `[Hq]` or `[B, Hq]`; adds `-slope * abs(p - j)`.
        deterministic: concerns only the backward pass, which attnhub does not have.
        return_attn_probs: return `(out, lse, probabilities)`. The LSE is float32 `[B, Hq, Sq]`. There are no
            probabilities, as in flash-attn without dropout, and reading the third item raises `Unsupported`.
    """
    if dropout_p:
        _refuse_dropout(dropout_p)
    options = options_of("dense", softmax_scale, causal, window_size, softcap, return_attn_probs)
    result = attend(Inputs(q, k, v, alibi_slopes), options)
    return (*result, NO_PROBABILITIES) if return_attn_probs else result[0]


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention for sequences packed end to end: `q` is `[tokens, Hq, D]`, and `k` and `v` `[kv_tokens, Hkv, D]`.

    The other arguments are those of `flash_attn_func`, and the LSE is `[Hq, tokens]`.

    Args:
        cu_seqlens_q, cu_seqlens_k: `[B + 1]`, the running sums of the lengths.
        max_seqlen_q: at least the longest query length.
        max_seqlen_k: the longest KV length. It changes speed only.
        block_table: `[B, max_pages]`. `k` and `v` are then a paged cache, `[pages, page_size, Hkv, D]`.
    """
    if dropout_p:
        _refuse_dropout(dropout_p)
    longest = whole("max_seqlen_q", max_seqlen_q), whole("max_seqlen_k", max_seqlen_k)
    options = options_of("varlen", softmax_scale, causal, window_size, softcap, return_attn_probs, *longest)
    result = attend(Inputs(q, k, v, alibi_slopes, block_table, cu_seqlens_q, cu_seqlens_k), options)
    return (*result, NO_PROBABILITIES) if return_attn_probs else result[0]


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` to a cache in place, if they are given, and attend to it. `q` is `[B, Sq, Hq, D]`.

    The other arguments are those of `flash_attn_func`.

    Args:
        k_cache, v_cache: `[sequences, slots, Hkv, D]`, or with `block_table` `[pages, page_size, Hkv, D]`.
        k, v: `[B, n, Hkv, D]`. They go to the slots from `cache_seqlens` on.
        rotary_cos, rotary_sin: `[positions, rotary_dim / 2]`, with a row for each slot that a sequence has. New key t
            is rotated by row `cache_seqlens + t`. So is query t if the call is causal or has a window; otherwise every
            query is rotated by row `cache_seqlens`.
        cache_seqlens: an int or `[B]`; the slots in use before this call, `cache_leftpad` included. None is all.
        cache_batch_idx: `[B]`, each sequence's place in the cache. Not with `block_table`.
        cache_leftpad: `[B]`, the slots before each sequence's first key.
        block_table: `[B, max_pages]`, for pages of any size.
        rotary_interleaved: pair columns `(2m, 2m + 1)`; if False, `(m, m + rotary_dim / 2)`.
        num_splits: at most this many KV splits; 0 lets attnhub choose.
        return_softmax_lse: return `(out, lse)`, the LSE being float32 `[B, Hq, Sq]`.
    """
    if cache_seqlens is None or isinstance(cache_seqlens, torch.Tensor):
        lengths, length = cache_seqlens, None
    else:
        lengths, length = None, whole("cache_seqlens", cache_seqlens)
    own = (0, 0, length, whole("num_splits", num_splits), bool(rotary_interleaved))
    options = options_of("kvcache", softmax_scale, causal, window_size, softcap, return_softmax_lse, *own)
    indices = (block_table, None, None, lengths, cache_batch_idx, cache_leftpad)
    result = attend(Inputs(q, k_cache, v_cache, alibi_slopes, *indices, k, v, rotary_cos, rotary_sin), options)
    return result if return_softmax_lse else result[0]


def _unpacked(name: str, packed: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    if tensors.tensor(name, packed).ndim < 3 or packed.shape[-3] != count:
        raise invalid(name, f"shape {tuple(packed.shape)}", f"[..., {count}, H, D]")
    return packed.unbind(-3)


def flash_attn_qkvpacked_func(qkv: torch.Tensor, *args: Any, **keywords: Any) -> Any:
    """`flash_attn_func` for `qkv` `[B, S, 3, H, D]`."""
    q, k, v = _unpacked("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *args, **keywords)


def flash_attn_kvpacked_func(q: torch.Tensor, kv: torch.Tensor, *args: Any, **keywords: Any) -> Any:
    """`flash_attn_func` for `kv` `[B, Sk, 2, Hkv, D]`."""
    k, v = _unpacked("kv", kv, 2)
    return flash_attn_func(q, k, v, *args, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int, *args: Any, **keywords: Any
) -> Any:
    """`flash_attn_varlen_func` for `qkv` `[tokens, 3, H, D]`."""
    q, k, v = _unpacked("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **keywords)


def flash_attn_varlen_kvpacked_func(q: torch.Tensor, kv: torch.Tensor, *args: Any, **keywords: Any) -> Any:
    """`flash_attn_varlen_func` for `kv` `[kv_tokens, 2, Hkv, D]`."""
    k, v = _unpacked("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *args, **keywords)
