"""The attention function that transformers calls once per layer: attnhub where it can express the call, else dense."""

import contextlib
import functools
import logging
import threading
from typing import Any

import numpy as np
import torch

from attnhub.api.attention import prefill
from attnhub.core import hardware
from attnhub.core.batch import Batch
from attnhub.core.errors import Unsupported, invalid
from attnhub.core.spec import DTYPES, MAX_HEAD_DIM
from attnhub.integrations.transformers import _dense
from attnhub.integrations.transformers._band import OPEN, Band, mask_options
from attnhub.integrations.transformers._masks import band_in

# What models and `generate` pass down to every layer for purposes other than attention.
IGNORED = {
    *("use_cache", "cache_position", "position_ids", "position_embeddings", "seq_idx", "deterministic", "layer_idx"),
    *("output_hidden_states", "output_router_logits", "return_dict", "tie_last_hidden_states", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "input_ids", "token_type_ids", "mm_token_type_ids"),
    *("encoder_hidden_states", "encoder_attention_mask", "encoder_outputs", "pixel_values", "image_sizes"),
    *("interpolate_pos_encoding", "max_length_q", "max_length_k"),
}

_log = logging.getLogger("attnhub")


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    scaling: float | None = None,
    dropout: float | None = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As in eager attention, only the mask hides keys, and dropout is for a module in training.

    `is_causal` and `sliding_window` are ignored: they restate the mask for kernels that take none, at times wrongly.
    """
    refuse_unknown(module, kwargs)
    query, key, value = same_dtype(query, key, value)
    sinks = s_aux if sinks is None else sinks
    if dropout and not getattr(module, "training", True):
        dropout = 0.0
    if attention_mask is None:
        band: Band | None = _whole(query, key)
    else:
        band = band_in(attention_mask)
        if band is not None and not _fits(band, query, key):
            # Eager attention gets no mask where nothing is hidden, so transformers may size such a one wrongly.
            band = _whole(query, key) if band.window == OPEN and not band.padded else None
    packed = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if packed:
        _check_packed(query, key, cu_seq_lens_q, cu_seq_lens_k, band)

    if band is None:
        obstacle: str | None = "a mask that is more than padding and a window, or that a graph cannot inspect"
    elif band.ragged and torch.compiler.is_compiling():
        obstacle = "right padding under torch.compile"
    elif packed and band.padded:
        obstacle = "cu_seq_lens_q beside padding"
    elif position_bias is not None or dropout or output_attentions:
        obstacle = "position_bias" if position_bias is not None else "dropout" if dropout else "output_attentions"
    else:
        obstacle = _obstacle_in(query, key, value, sinks)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": sinks}
    if band is not None and obstacle is None:
        if not packed:
            return band.attend(query, key, value, options), None
        lengths = (cu_seq_lens_q, cu_seq_lens_k, kwargs.get("max_length_q"), kwargs.get("max_length_k"))
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        batch = packed_batch(band if attention_mask is not None else object(), *lengths)
        return prefill(q, k, v, batch, **mask_options(band.window), **options)[None], None

    if not torch.compiler.is_compiling():
        _note_fallback(obstacle)
    bias = _dense.additive(attention_mask, query.dtype) if band is None else band.dense(query.dtype)  # type: ignore[arg-type]
    if packed:
        apart = _sequence_of(cu_seq_lens_q, query)[:, None] != _sequence_of(cu_seq_lens_k, key)
        bias = bias.masked_fill(apart, torch.finfo(bias.dtype).min)
    if position_bias is not None:
        bias = bias + position_bias
    with _without_autocast(query.device.type):
        return _dense.attend(
            query, key, value, bias, dropout=dropout or 0.0, weights=bool(output_attentions), **options
        )


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager:
    active = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if active else contextlib.nullcontext()


def refuse_unknown(module: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    for name, given in kwargs.items():
        if name not in IGNORED and given is not None:
            raise Unsupported(
                f"{type(module).__name__} passes {name!r} to its attention, which attnhub does not know and so cannot "
                f'honour. Use attn_implementation="eager", or register(ignore=[{name!r}]) if it changes nothing'
            )


def same_dtype(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Under autocast, float32 rotary tables leave q and k in float32 while v is not."""
    if q.dtype == k.dtype == v.dtype or not torch.is_autocast_enabled(q.device.type):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _fits(band: Band, q: torch.Tensor, k: torch.Tensor) -> bool:
    return band.queries == q.shape[2] and band.keys == k.shape[2] and band.bounds.shape[1] == k.shape[0]


def _obstacle_in(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None) -> str | None:
    if q.dtype not in DTYPES:
        return f"dtype {q.dtype}"
    if q.shape[0] != k.shape[0] or q.shape[3] > MAX_HEAD_DIM or v.shape[3] > MAX_HEAD_DIM:
        return f"queries shared by a batch, or head sizes above {MAX_HEAD_DIM}"
    return "sinks that differ by token" if sinks is not None and sinks.ndim != 1 else None


def _whole(q: torch.Tensor, k: torch.Tensor) -> Band:
    """The band of a layer that got no mask: every query sees every key."""
    size, queries, keys = k.shape[0], q.shape[2], k.shape[2]
    if torch.compiler.is_compiling() or hardware.capturing(q.device):
        return Band.on_device(size, keys - queries, queries, keys, OPEN, q.device)
    return _recent_whole(size, queries, keys, q.device, threading.get_ident())


@functools.lru_cache(maxsize=8)
def _recent_whole(size: int, queries: int, keys: int, device: torch.device, thread: int) -> Band:
    """By thread, since a batch's plans belong to one thread at a time."""
    return Band.on_host(np.zeros(size, np.int64), np.full(size, keys), keys - queries, queries, keys, OPEN, device)


def _check_packed(q: torch.Tensor, k: torch.Tensor, cu_q: object, cu_k: object, band: Band | None) -> None:
    if cu_q is None or cu_k is None:
        raise invalid("cu_seq_lens_q and cu_seq_lens_k", "only one", "both")
    if q.shape[0] != 1 or k.shape[0] != 1:
        raise invalid("cu_seq_lens_q", f"a batch of {q.shape[0]} rows", "the sequences packed into one row")
    if q.shape[2] != k.shape[2] and (band is None or band.window != OPEN):
        raise invalid("cu_seq_lens_q", f"{q.shape[2]} queries and {k.shape[2]} keys", "no cached keys beside them")


def _sequence_of(offsets: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.searchsorted(offsets.to(x.device), torch.arange(x.shape[2], device=x.device), right=True)


class _Recent(threading.local):
    step: object = None
    batches: dict[tuple[int, int], tuple[Batch, Any, Any]]


_recent = _Recent()


def packed_batch(step: object, cu_q: Any, cu_k: Any, max_q_len: Any, max_kv_len: Any) -> Batch:
    """The batch of these offsets, built once for all layers that pass the same object as `step`."""
    if torch.compiler.is_compiling():
        return Batch.ragged(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, max_q_len=max_q_len, max_kv_len=max_kv_len)
    if _recent.step is not step:
        _recent.step, _recent.batches = step, {}
    key = (id(cu_q), id(cu_k))
    if key not in _recent.batches:
        max_q_len, max_kv_len = (None if bound is None else int(bound) for bound in (max_q_len, max_kv_len))
        batch = Batch.ragged(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, max_q_len=max_q_len, max_kv_len=max_kv_len)
        _recent.batches[key] = batch, cu_q, cu_k  # Kept alive, so that their ids are not reused.
    return _recent.batches[key][0]


@functools.cache
def _note_fallback(obstacle: str | None) -> None:
    _log.warning("attnhub uses dense attention, which is slower and takes more memory, for %s", obstacle)
