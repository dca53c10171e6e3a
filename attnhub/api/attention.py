"""`prefill` and `decode`: a thin layer over `Plan`."""

from typing import Any

import torch

from attnhub import hardware, tensors
from attnhub.api import leases
from attnhub.batch import Batch
from attnhub.plan import Output, invoke
from attnhub.tensors import Extras, Scale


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
    """Attention for any number of queries a sequence: prompts, chunks and mixed batches. `q` is `[tokens, Hq, D]`.

    Query i of a sequence sits at key position `p = i + kv_len - q_len`, and head h reads KV head `h // (Hq // Hkv)`.
    A query that sees no key gives 0, as do rows past the last sequence.

    Args:
        k, v: the keys and values, shaped as the constructor of `batch` says. They are read where they lie.
        causal: see only keys `j <= p`.
        scale: multiplies the scores; `D ** -0.5` by default.
        sliding_window: see W keys, the query's own among them (`j > p - W`).
        window_size: see keys `p - left` to `p + right`; -1 is no bound. Not with `sliding_window`.
        softcap, softcap_fn: `c * tanh(s / c)` on the scaled score, or `s / (1 + abs(s / c))` for "softsign".
        alibi_slopes: float `[Hq]`; adds `-slope * abs(p - j)` after the cap.
        sinks: float `[Hq]`; one more logit a head, with no value, counted in the LSE.
        k_scale, v_scale: dequantise an FP8 cache; a float or a one-element tensor.
        num_splits: at most this many partitions of the keys; None lets the backend choose.
        batch_invariant: a sequence's bits do not depend on its neighbours in the batch.
        finite_cache: promises that unused slots hold no NaN or infinity, which admits backends that need that.
        out: written in place and returned.
        return_lse: return `(out, lse)`, the log-sum-exp being float32, in natural log, `[tokens, Hq]`.
        backend: a backend's name. It runs or raises, and is never replaced.

    Returns:
        `q`'s shape with V's last dimension, in `q`'s dtype.
    """
    scores = (causal, scale, sliding_window, window_size, softcap, softcap_fn)
    options = (*scores, num_splits, batch_invariant, finite_cache, return_lse, backend)
    return _attend(q, k, v, batch, False, options, out, tensors.extras(alibi_slopes, sinks, k_scale, v_scale))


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
    """Attention for one query a sequence, `q` `[B, Hq, D]`, or for n draft tokens each, `q` `[B, n, Hq, D]`.

    The batch may leave its query lengths out. The options are those of `prefill`.
    """
    scores = (causal, scale, sliding_window, window_size, softcap, softcap_fn)
    options = (*scores, num_splits, batch_invariant, finite_cache, return_lse, backend)
    return _attend(q, k, v, batch, True, options, out, tensors.extras(alibi_slopes, sinks, k_scale, v_scale))


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch,
    decode: bool,
    options: tuple,
    out: torch.Tensor | None,
    extras: Extras,
) -> Output:
    """The hot path: one look-up, then the prepared call. `options` is in the order of `leases.Options`."""
    if type(options[3]) is list:
        options = (*options[:3], tuple(options[3]), *options[4:])
    key = None
    try:
        stream = hardware.current_stream(q.device)
        key = (decode, options, stream, tensors.signature(q, k, v, out, extras))
        call = None if stream and hardware.capturing(q.device) else batch._calls.get(key)
    except (AttributeError, TypeError, RuntimeError):  # Bad input, which `bind` will name.
        call = None
    if call is None:
        call, keep = leases.bind(q, k, v, batch, decode, options, out, extras)
        if keep:
            batch._calls[key] = call
    return invoke(call, q, k, v, out, extras, options[9])
