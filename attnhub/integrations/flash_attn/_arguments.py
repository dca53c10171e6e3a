"""The arguments of all of flash-attn's functions in one form, and the checks that need no value from a tensor."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnhub.core import tensors
from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.spec import MAX_KV_LEN, MAX_SEQS, MAX_TOKENS, Spec
from attnhub.core.step import DECODE_QUERIES
from attnhub.core.values import finite, integer


class Inputs(NamedTuple):
    """A call's tensors. `k` and `v` are those that are attended to, so for `flash_attn_with_kvcache` the caches."""

    q: Any
    k: Any
    v: Any
    alibi_slopes: Any = None
    block_table: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    cache_seqlens: Any = None
    cache_batch_idx: Any = None
    cache_leftpad: Any = None
    new_k: Any = None
    new_v: Any = None
    rotary_cos: Any = None
    rotary_sin: Any = None


INDICES = Inputs._fields[4:10]  # Those that describe the step, and are the same in all its layers.


class Options(NamedTuple):
    """The other arguments, in plain Python types."""

    function: str  # "dense", "varlen" or "kvcache".
    softmax_scale: float | None
    causal: bool
    left: int
    right: int
    softcap: float
    return_lse: bool
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    cache_seqlen: int | None = None  # `cache_seqlens`, if that is an int.
    num_splits: int = 0
    rotary_interleaved: bool = False


def whole(name: str, value: Any) -> int:
    """As in flash-attn, a NumPy integer or a tensor of one element will do."""
    if type(value) is int:
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise invalid(name, repr(value), "an integer") from None


def _real(name: str, value: Any) -> float:
    return finite(name, value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value)


def options_of(function: str, scale: Any, causal: Any, window: Any, softcap: Any, lse: Any, *rest: Any) -> Options:
    """On the hot path. `rest` have their types already."""
    try:
        left, right = window
    except (TypeError, ValueError):
        raise invalid("window_size", repr(window), "(left, right)") from None
    if type(left) is not int or type(right) is not int:
        left, right = whole("window_size", left), whole("window_size", right)
    if scale is not None and type(scale) is not float:
        scale = _real("softmax_scale", scale)
    if type(softcap) is not float:
        softcap = _real("softcap", softcap)
    return Options(function, scale, bool(causal), left, right, softcap, bool(lse), *rest)


def allocator(q: torch.Tensor, shape: tuple[int, ...]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes a contiguous tensor of `shape` from one like `q`. Where `empty_like` does that, it takes half the time."""
    if q.shape == shape and torch.empty_like(q).is_contiguous():
        return torch.empty_like
    return lambda q: q.new_empty(shape)


class Sizes(NamedTuple):
    """What a call's shapes and options say of its step."""

    seqs: int
    tokens: int
    queries: int  # Of each sequence, or 0 if `cu_seqlens_q` gives them.
    max_queries: int
    new: int  # Keys appended to each sequence.
    cached: int  # Each sequence's keys before those, or 0 if a tensor gives them.
    capacity: int  # The most keys that a sequence can have.
    query_step: int  # From one query's rotary position to the next one's: 1 or 0.


def _shape(name: str, x: Any, device: torch.device, *expected: int | str) -> None:
    """A string among `expected` stands for any size."""
    shape = tensors.tensor(name, x, device).shape
    if len(shape) != len(expected) or any(type(a) is int and a != b for a, b in zip(expected, shape, strict=True)):
        raise invalid(name, f"shape {tuple(shape)}", f"[{', '.join(map(str, expected))}]")


def _check_indices(x: Inputs, seqs: int) -> None:
    shapes = {"block_table": (seqs, "max_pages"), "cu_seqlens_q": (seqs + 1,), "cu_seqlens_k": (seqs + 1,)}
    for name in INDICES:
        if (index := getattr(x, name)) is not None:
            _shape(name, index, x.q.device, *shapes.get(name, (seqs,)))
            if index.dtype not in (torch.int32, torch.int64):
                raise invalid(name, f"dtype {index.dtype}", "int32 or int64")
    if x.block_table is not None and x.cache_batch_idx is not None:
        raise InvalidInput("block_table and cache_batch_idx: got both, expected at most one")


def _check_append(x: Inputs, options: Options) -> None:
    """The cache operations check the dtypes, and the rotary tables."""
    for names, (a, b) in (("k and v", (x.new_k, x.new_v)), ("rotary_cos and rotary_sin", (x.rotary_cos, x.rotary_sin))):
        if (a is None) != (b is None):
            raise InvalidInput(f"{names}: got one, expected both or neither")
    if x.new_k is None:
        if x.rotary_cos is not None:
            raise invalid("rotary_cos", "no k and v beside it", "new keys to rotate and append")
        return
    if x.cache_seqlens is None and options.cache_seqlen is None:
        raise invalid("cache_seqlens", None, "the slots at which to append k and v")
    _shape("k", x.new_k, x.q.device, len(x.q), "n", *x.k.shape[2:])
    _shape("v", x.new_v, x.q.device, *x.new_k.shape[:2], *x.v.shape[2:])
    if x.rotary_cos is not None:
        _shape("rotary_cos", x.rotary_cos, x.q.device, "positions", "rotary_dim / 2")
        _shape("rotary_sin", x.rotary_sin, x.q.device, *x.rotary_cos.shape)


def _sizes(x: Inputs, options: Options) -> Sizes:
    q, k, device = x.q, x.k, tensors.tensor("q", x.q).device
    varlen, names = options.function == "varlen", ("k_cache", "v_cache") if options.function == "kvcache" else "kv"
    _shape("q", q, device, *(("tokens",) if varlen else ("B", "Sq")), "Hq", "D")
    if x.block_table is not None:
        rows: tuple = ("pages", "page_size")
    else:
        rows = ("kv_tokens",) if varlen else (len(q), "Sk") if options.function == "dense" else ("sequences", "slots")
    _shape(names[0], k, device, *rows, "Hkv", q.shape[-1])
    _shape(names[1], x.v, device, *k.shape[:-1], "Dv")
    tokens = q.shape[:-2].numel()
    if varlen:
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            _shape(name, getattr(x, name), device, "B + 1")
        seqs, queries = max(len(x.cu_seqlens_q) - 1, 0), 0
        max_queries = min(integer("max_seqlen_q", options.max_seqlen_q, 0, 2**63 - 1), tokens)
    else:
        seqs, queries, max_queries = len(q), q.shape[1], q.shape[1]
    if seqs > MAX_SEQS:
        raise invalid("q", f"{seqs:,} sequences", f"at most {MAX_SEQS:,}")
    _check_indices(x, seqs)
    _check_append(x, options)
    if not varlen and x.block_table is None and x.cache_batch_idx is None and len(k) < seqs:
        raise invalid(names[0], f"{len(k)} sequences", f"at least q's {seqs}")
    capacity = min(k.shape[-3] * (1 if x.block_table is None else x.block_table.shape[1]), MAX_KV_LEN)
    new, cached = 0 if x.new_k is None else x.new_k.shape[1], 0
    if new > capacity or seqs * new > MAX_TOKENS:
        raise invalid("k", f"{new:,} tokens for each of {seqs:,} sequences", f"what fits their {capacity:,} slots")
    if options.cache_seqlen is not None:
        cached = integer("cache_seqlens", options.cache_seqlen, 0, capacity - new)
    elif not varlen and x.cache_seqlens is None:
        cached = capacity
    query_step = int(options.causal or options.left >= 0 or options.right >= 0 or queries == 1)
    reach = max(capacity, cached + (queries - 1) * query_step + 1)  # Lengths on the device are not read.
    if x.rotary_cos is not None and len(x.rotary_cos) < reach:
        raise invalid("rotary_cos", f"{len(x.rotary_cos):,} positions", f"at least {reach:,}, for every slot and query")
    return Sizes(
        seqs=seqs,
        tokens=tokens,
        queries=queries,
        max_queries=max_queries,
        new=new,
        cached=cached,
        capacity=capacity,
        query_step=query_step,
    )


def check(x: Inputs, options: Options) -> tuple[Spec, Sizes]:
    """With `cache_batch_idx`, each sequence of the cache is one page. `cache_leftpad` becomes `key_ranges`."""
    sizes = _sizes(x, options)
    kv = "paged" if x.block_table is not None or x.cache_batch_idx is not None else "padded"
    kv = "ragged" if x.k.ndim == 3 else kv
    cache = tensors.check_qkv(x.q, x.k, x.v, kv, "NHD")
    if (slopes := x.alibi_slopes) is not None:
        tensors.check_extras(tensors.Extras(slopes), x.q, cache.kv_heads)
        _shape("alibi_slopes", slopes, x.q.device, *(sizes.seqs, x.q.shape[-2])[-slopes.ndim :])
    left, right = (side if 0 <= side < MAX_KV_LEN else -1 for side in (options.left, options.right))
    spec = Spec(
        q_heads=x.q.shape[-2],
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        value_dim=cache.value_dim,
        dtype=x.q.dtype,
        kv_dtype=x.k.dtype,
        kv=kv,
        page_size=cache.page_size if kv == "paged" else None,
        max_q_len=sizes.max_queries if 0 < sizes.max_queries <= DECODE_QUERIES else None,
        causal=options.causal,
        scale=None if options.softmax_scale is None else finite("softmax_scale", options.softmax_scale),
        window_size=None if left < 0 and right < 0 else (left, right),
        key_ranges=x.cache_leftpad is not None,
        softcap=options.softcap if finite("softcap", options.softcap) > 0 else None,
        alibi=slopes is not None,
        num_splits=options.num_splits if options.num_splits > 0 else None,
        return_lse=options.return_lse,
    )
    return spec, sizes
