"""The checks of the cache operations that depend only on shapes, strides, dtypes and options."""

import numpy as np
import torch

from attnhub.core import tensors
from attnhub.core.cache_calls import Rope, RopePadded, WriteKv
from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.spec import DTYPES, FP8_DTYPES, LAYOUTS, MAX_SEQS, MAX_TOKENS
from attnhub.core.values import finite, one_of


def _float(name: str, x: torch.Tensor, like: torch.Tensor) -> None:
    tensors.tensor(name, x, None if x is like else like.device)
    if x.dtype not in DTYPES:
        raise invalid(name, f"dtype {x.dtype}", "float16, bfloat16 or float32")
    if x.dtype != like.dtype:
        raise invalid(name, f"dtype {x.dtype}", f"{like.dtype}, as the other inputs have")


def _shape(name: str, x: torch.Tensor, expected: tuple[int, ...], why: str) -> None:
    if x.shape != expected:
        raise invalid(name, f"shape {tuple(x.shape)}", f"{tuple(expected)}, {why}")


def _heads(name: str, x: torch.Tensor, ndims: tuple[int, ...], form: str) -> None:
    if x.ndim not in ndims or 0 in x.shape[-2:]:
        raise invalid(name, f"shape {tuple(x.shape)}", f"{form}, with at least one head and one column")


def _indices(name: str, x: torch.Tensor, count: int, each: str, device: torch.device) -> None:
    tensors.tensor(name, x, device)
    if x.dtype not in (torch.int32, torch.int64):
        raise invalid(name, f"dtype {x.dtype}", "int32 or int64")
    _shape(name, x, (count,), f"one per {each}")


def _at_most(name: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise invalid(name, f"{count:,} {what}", f"at most {limit:,}")


def _flag(name: str, value: object) -> None:
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.ndim) or value not in (True, False):
        raise invalid(name, repr(value), "True or False")


def write_kv(call: WriteKv) -> None:
    k, v, k_cache, v_cache = call[:4]
    one_of("layout", call.layout, LAYOUTS)
    for name, x in (("k", k), ("v", v)):
        _float(name, x, k)
        _heads(name, x, (3,), "[tokens, Hkv, D]")
    _at_most("k", len(k), MAX_TOKENS, "tokens")
    names = ("k_cache", "v_cache")
    for name, cache in zip(names, (k_cache, v_cache), strict=True):
        tensors.tensor(name, cache, k.device)
        tensors.check_out(name, cache, cache.shape, cache)
    shape = tensors.cache_shape(k_cache, v_cache, "paged", call.layout, names)
    if k_cache.dtype != k.dtype and k_cache.dtype not in FP8_DTYPES:
        hint = "; view FP8 bytes with .view(torch.float8_e4m3fn)" if k_cache.dtype == torch.uint8 else ""
        raise invalid("k_cache", f"dtype {k_cache.dtype}", f"k's {k.dtype}, or an FP8 type{hint}")
    _shape("k", k, (len(k), shape.kv_heads, shape.head_dim), f"to match k_cache in the {call.layout} layout")
    _shape("v", v, (len(k), shape.kv_heads, shape.value_dim), "to match k and v_cache")
    _indices("slots", call.slots, len(k), "token", k.device)
    tensors.check_scale("k_scale", call.k_scale, k.device, shape.kv_heads)
    tensors.check_scale("v_scale", call.v_scale, k.device, shape.kv_heads)


def rope_write(
    write: WriteKv, q: torch.Tensor, positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> None:
    write_kv(write)
    k = write.k
    _float("q", q, k)
    _heads("q", q, (3,), "[tokens, Hq, D]")
    _shape("q", q, (len(k), q.shape[1], k.shape[2]), "to match k")
    _indices("positions", positions, len(k), "token", k.device)
    _flag("interleaved", interleaved)
    for name, table in (("cos", cos), ("sin", sin)):
        if tensors.tensor(name, table, k.device).dtype not in (*DTYPES, torch.float64):
            raise invalid(name, f"dtype {table.dtype}", "a float dtype")
    if cos.ndim != 2 or not cos.numel() or 2 * cos.shape[1] > k.shape[2]:
        form = f"[positions, rotary_dim / 2], with rotary_dim from 2 to the head size {k.shape[2]}"
        raise invalid("cos", f"shape {tuple(cos.shape)}", form)
    _shape("sin", sin, cos.shape, "as cos has")


def _rope(rope: Rope) -> None:
    _flag("use_dynamic_scaling", rope.use_dynamic_scaling)
    _flag("adjacents", rope.adjacents)
    one_of("internal_dtype", rope.internal_dtype, ("", "f32", "f64"))
    for name in Rope._fields:
        used = name in ("theta", "linear_scale") or (rope.use_dynamic_scaling and name.startswith("dynamic_"))
        if used and finite(name, getattr(rope, name)) < 1e-30:
            raise invalid(name, getattr(rope, name), "a positive number")
        try:
            hash(getattr(rope, name))  # Even an unused one is part of a cache's key.
        except TypeError:
            raise invalid(name, type(getattr(rope, name)).__name__, "a Python number or flag") from None


def _padded_cache(name: str, cache: torch.Tensor, source: str, x: torch.Tensor) -> None:
    """As in xformers, heads of stride 0 are one head, in the cache and in what is written to it."""
    one_head = [t.shape[-2] == 1 or not t.stride(-2) for t in (cache, x)] if cache.ndim == x.ndim else [False]
    heads = cache.shape[-2] if all(one_head) and cache.shape[-2] else x.shape[-2]
    _shape(name, cache, (*cache.shape[:2], *x.shape[2:-2], heads, x.shape[-1]), f"to match {source}")
    distinct = cache[..., :1, :] if all(one_head) else cache
    tensors.check_out(name, distinct, distinct.shape, x)


def rope_padded(call: RopePadded, out_q: torch.Tensor | None) -> None:
    """`out_q` is the caller's. That of `call` is not read, as it may not be allocated yet."""
    xq, xk, xv, cache_k, cache_v = call[:5]
    _rope(call.rope)
    for name, x in zip(RopePadded._fields, call[:5], strict=False):
        _float(name, x, xq)
    _heads("xq", xq, (4, 5), "[1, tokens, H, D] or [1, tokens, G, H, D]")
    _shape("xq", xq, (1, *xq.shape[1:]), "with the sequences end to end")
    if xq.shape[-1] % 2:
        raise invalid("xq", f"head size {xq.shape[-1]}", "an even one")
    tokens, device, (cu_seqlens_q, kv_lens, kv_starts) = xq.shape[1], xq.device, call.sequences
    _at_most("xq", tokens, MAX_TOKENS, "tokens")
    for name, x in (("xk", xk), ("xv", xv)):
        _heads(name, x, (xq.ndim,), f"{xq.ndim} dimensions as in xq")
    _shape("xk", xk, (*xq.shape[:-2], xk.shape[-2], xq.shape[-1]), "to match xq")
    _shape("xv", xv, (*xk.shape[:-1], xv.shape[-1]), "to match xk")
    _padded_cache("cache_k", cache_k, "xk", xk)
    _padded_cache("cache_v", cache_v, "xv", xv)
    _shape("cache_v", cache_v, (*cache_k.shape[:2], *cache_v.shape[2:]), "to match cache_k")
    if out_q is not None:
        tensors.check_out("out_q", out_q, xq.shape, xq)
    size = kv_lens.numel()
    _at_most("attn_bias", size, MAX_SEQS, "sequences")
    for name, index, count, each in (
        ("attn_bias: kv_lens", kv_lens, size, "sequence"),
        ("attn_bias: cu_seqlens_q", cu_seqlens_q, size + 1, "sequence, after a 0"),
        ("attn_bias: kv_starts", kv_starts, size, "sequence"),
        ("first_seqpos", call.first_seqpos, size, "sequence"),
        ("seqpos", call.seqpos, tokens, "token"),
    ):
        if index is not None:
            _indices(name, index, count, each, device)
    if call.first_seqpos is not None and call.seqpos is not None:
        raise InvalidInput("first_seqpos and seqpos: got both, expected at most one")
    if tokens and (not size or (cu_seqlens_q is None and tokens % size)):
        raise invalid("xq", f"{tokens} tokens", f"the same number for each of the {size} sequences, or query lengths")
    if size and len(cache_k) != size and (len(cache_k) != 1 or cache_k.shape[1] % size):
        form = f"[1, B * padding, ...] or [B, padding, ...] for the {size} sequences"
        raise invalid("cache_k", f"shape {tuple(cache_k.shape)}", form)


def merge(out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor) -> None:
    _float("out_a", out_a, out_a)
    _float("out_b", out_b, out_a)
    if not out_a.ndim or not out_a.shape[-1]:
        raise invalid("out_a", f"shape {tuple(out_a.shape)}", "[..., D]")
    _shape("out_b", out_b, out_a.shape, "as out_a has")
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        if tensors.tensor(name, lse, out_a.device).dtype != torch.float32:
            raise invalid(name, f"dtype {lse.dtype}", "float32")
        _shape(name, lse, out_a.shape[:-1], "the output's without its last dimension")
    _at_most("out_a", lse_a.numel(), 2**31 - 1, "heads over all tokens")
