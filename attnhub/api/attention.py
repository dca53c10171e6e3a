"""`prefill` and `decode`: each finds the call that its batch holds, or has a pooled plan prepare one."""

from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attnhub.api import compiled, pool
from attnhub.api.calls import Output, invoke
from attnhub.core import hardware, tensors, torch_ops
from attnhub.core.batch import Batch
from attnhub.core.errors import invalid
from attnhub.core.spec import KEYWORDS, OPTIONS
from attnhub.core.tensors import Extras, Scale


def prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch,
    *,
    causal: bool = True,
    scale: float | None = None,
    sliding_window: int | None = None,
    window_size: tuple[int, int] | None = None,
    attention_chunk: int | None = None,
    softcap: float | None = None,
    softcap_fn: str = "tanh",
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    finite_cache: bool = False,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention for any number of queries per sequence: prompts, chunks and mixed batches. `q` is `[tokens, Hq, D]`.

    Query i of a sequence sits at key position `p = i + kv_len - q_len`, and head h reads KV head `h // (Hq // Hkv)`.
    A query that sees no key gives 0, as do rows past the last sequence. A key is seen only if every mask allows it,
    the batch's `key_ranges` and `tree_mask` included.

    Args:
        k, v: the keys and values, shaped as the constructor of `batch` says. They are read where they lie.
        causal: see only keys `j <= p`.
        scale: multiplies the scores; `D ** -0.5` by default.
        sliding_window: see W keys, the query's own among them (`j > p - W`).
        window_size: see keys `p - left` to `p + right`; -1 is no bound. Not with `sliding_window`.
        attention_chunk: see only the keys of the query's own chunk (`j // C == p // C`), as in Llama 4.
        softcap, softcap_fn: `c * tanh(s / c)` on the scaled score, or `s / (1 + abs(s / c))` for "softsign".
        alibi_slopes: float `[Hq]`, or `[B, Hq]` with a row per sequence; adds `-slope * abs(p - j)` after the cap.
        sinks: float `[Hq]`; one more logit per head, with no value, counted in the LSE.
        k_scale, v_scale: dequantise an FP8 cache; a float, a one-element tensor or `[Hkv]`.
        num_splits: at most this many KV splits; None lets the backend choose.
        batch_invariant: a sequence's bits do not depend on its neighbours in the batch. On `triton` they do not depend
            on how it was chunked either, or on whether `prefill` or `decode` ran it.
        finite_cache: promises that unused slots hold no NaN or infinity, which admits backends that need that.
        out: written in place and returned.
        return_lse: return `(out, lse)`, the log-sum-exp being float32, in natural log, `[tokens, Hq]`.
        backend: a backend's name. It runs or raises, and is never replaced.

    Returns:
        `q`'s shape with V's last dimension, in `q`'s dtype.
    """
    options = (causal, scale, sliding_window, window_size, softcap, softcap_fn,
               num_splits, batch_invariant, finite_cache, return_lse, backend, attention_chunk)  # fmt: skip
    if is_dynamo_compiling():
        return _trace(q, k, v, out, (alibi_slopes, sinks, k_scale, v_scale), batch, False, options)
    return _attend(q, k, v, out, tensors.extras(alibi_slopes, sinks, k_scale, v_scale), batch, False, options)


def decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch,
    *,
    causal: bool = True,
    scale: float | None = None,
    sliding_window: int | None = None,
    window_size: tuple[int, int] | None = None,
    attention_chunk: int | None = None,
    softcap: float | None = None,
    softcap_fn: str = "tanh",
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    finite_cache: bool = False,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention for one query per sequence, `q` `[B, Hq, D]`, or for n draft tokens each, `q` `[B, n, Hq, D]`.

    The batch may leave its query lengths out. The options are those of `prefill`.
    """
    options = (causal, scale, sliding_window, window_size, softcap, softcap_fn,
               num_splits, batch_invariant, finite_cache, return_lse, backend, attention_chunk)  # fmt: skip
    if is_dynamo_compiling():
        return _trace(q, k, v, out, (alibi_slopes, sinks, k_scale, v_scale), batch, True, options)
    return _attend(q, k, v, out, tensors.extras(alibi_slopes, sinks, k_scale, v_scale), batch, True, options)


_WINDOW_SIZE, _RETURN_LSE = KEYWORDS.index("window_size"), KEYWORDS.index("return_lse")
_SCHEMAS = tuple(OPTIONS[name].schema for name in KEYWORDS)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    extras: Extras,
    batch: Batch,
    decode: bool,
    options: tuple,
) -> Output:
    """The hot path: one look-up, then the call that a plan has prepared. `options` is in the order of `KEYWORDS`."""
    if type(options[_WINDOW_SIZE]) is list:
        options = (*options[:_WINDOW_SIZE], tuple(options[_WINDOW_SIZE]), *options[_WINDOW_SIZE + 1 :])
    try:
        signature = tensors.signature(q, k, v, out, extras)
        device = signature[3]
        stream = hardware.current_stream(device)
        key = (signature, options, decode, stream, get_ident())
        call = batch._calls.get(key)
    except (AttributeError, TypeError, RuntimeError):  # Bad input, which `bind` will name.
        signature = None
    if signature is None or (stream and hardware.capturing(device)):  # The default stream cannot be captured.
        call = pool.bind(batch, decode, options, signature, (q, k, v, out, extras))
    elif call is None:
        call = batch._calls[key] = pool.bind(batch, decode, options, signature, (q, k, v, out, extras))
    return invoke(call, q, k, v, out, extras, options[_RETURN_LSE])


def _trace(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    extras: tuple,
    batch: Batch,
    decode: bool,
    options: tuple,
) -> Output:
    if not isinstance(batch, Batch):
        raise invalid("batch", type(batch).__name__, "an attnhub.Batch")
    for name, schema, value in zip(KEYWORDS, _SCHEMAS, options, strict=True):
        compiled.expect_schema(name, schema, value)
    rest = (batch._handle, decode, *options)
    return compiled.trace(torch.ops.attnhub.attend, q, k, v, out, extras, options[_RETURN_LSE], *rest)


compiled.define(
    "attend",
    ", ".join(["Tensor batch", "bool decode", *(f"{OPTIONS[name].schema} {name}" for name in KEYWORDS)]),
    lambda q, k, v, out, extras, batch, decode, *options: _attend(
        q, k, v, out, extras, torch_ops.resolve("batch", batch), decode, options
    ),
)
