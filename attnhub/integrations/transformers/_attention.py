"""The attention function that transformers calls once per layer: attnhub where it can express the call, else dense."""

import contextlib
import functools
import logging
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attnhub.core.errors import Unsupported
from attnhub.core.spec import DTYPES, MAX_HEAD_DIM
from attnhub.integrations.transformers import _dense, _packed, _repeat, _sparse
from attnhub.integrations.transformers._band import OPEN, Band, everything
from attnhub.integrations.transformers._lazy import origin_of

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
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As in eager attention, only the mask hides keys, and dropout is for a module in training.

    `is_causal` and `sliding_window` hide nothing: they restate the mask for kernels that take none, at times wrongly.
    """
    sinks = s_aux if sinks is None else sinks
    if dropout and not getattr(module, "training", True):
        dropout = 0.0
    if not kwargs.keys() <= IGNORED:
        refuse_unknown(module, kwargs)
    packed = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    obstacle = "position_bias" if position_bias is not None else "dropout" if dropout else None
    obstacle = obstacle or ("output_attentions" if output_attentions else None)
    listed = indices is not None or block_indices is not None
    plain = not (obstacle or packed or listed or is_dynamo_compiling())
    band = getattr(attention_mask, "attnhub_band", None) if plain else None
    if band and (out := _repeat.launch(band, query, key, value, scaling, softcap, sinks)) is not None:
        return out, None

    query, key, value = same_dtype(query, key, value)
    if listed:
        indices = None if "indices" in IGNORED else indices
        block_indices = None if "block_indices" in IGNORED else block_indices
    lists, mask = _sparse.read(module, query, key, attention_mask, indices, block_indices)
    band = _band_for(mask, query, key)
    if packed:
        _packed.check(query, key, cu_seq_lens_q, cu_seq_lens_k, band)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": sinks}
    obstacle = obstacle or _obstacle_in(query, key, value, sinks)
    if band is None:
        obstacle = obstacle or "a mask with holes, a mask that is given as values, or one that a graph cannot inspect"
    elif lists is not None:
        says_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = _sparse.is_causal(lists, key, promised=listed and says_causal) if mask is None else band.is_causal
        obstacle = obstacle or _sparse.obstacle_in(lists, key, causal)
    elif band.ragged and not packed and torch.compiler.is_compiling():
        obstacle = "right padding under torch.compile"
    if band is not None and obstacle is None:
        try:
            if lists is not None:
                kept = lists.within(*_packed.limits(cu_seq_lens_q, cu_seq_lens_k, query)) if packed else lists
                return _sparse.attend(kept, None if mask is None else band, query, key, value, options), None
            if not packed:
                return _repeat.attend(band, query, key, value, options), None
            lengths = (cu_seq_lens_q, cu_seq_lens_k, kwargs.get("max_length_q"), kwargs.get("max_length_k"))
            return _packed.attend(object() if mask is None else band, band, query, key, value, lengths, options), None
        except Unsupported:
            if lists is None and band.window is not None and not (packed and band.padded):
                raise
            obstacle = "ranges or lists of keys, which the backend does not take"

    if not torch.compiler.is_compiling():
        _note_fallback(obstacle)
    bias = _dense.additive(mask, query.dtype) if band is None else band.dense(query.dtype)  # type: ignore[arg-type]
    if lists is not None:
        bias = torch.where(lists.hidden(query, key), torch.finfo(bias.dtype).min, bias)
    if packed:
        first, end = _packed.limits(cu_seq_lens_q, cu_seq_lens_k, query)
        j = torch.arange(key.shape[2], device=key.device)
        bias = bias.masked_fill((j < first) | (j >= end), torch.finfo(bias.dtype).min)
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


def _band_for(mask: torch.Tensor | Band | None, q: torch.Tensor, k: torch.Tensor) -> Band | None:
    if mask is None:
        return everything(q, k)
    if not isinstance(band := mask if isinstance(mask, Band) else origin_of(mask), Band):
        return None
    if band.queries == q.shape[2] and band.keys == k.shape[2] and band.size == k.shape[0]:
        return band
    # Eager attention gets no mask where nothing is hidden, so transformers may size such a one wrongly.
    return everything(q, k) if band.window == OPEN and not band.padded else None


def _obstacle_in(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None) -> str | None:
    if q.dtype not in DTYPES:
        return f"dtype {q.dtype}"
    if q.shape[0] != k.shape[0] or q.shape[3] > MAX_HEAD_DIM or v.shape[3] > MAX_HEAD_DIM:
        return f"queries shared by a batch, or head sizes above {MAX_HEAD_DIM}"
    return "sinks that differ by token" if sinks is not None and sinks.ndim != 1 else None


@functools.cache
def _note_fallback(obstacle: str | None) -> None:
    _log.warning("attnhub uses dense attention, which is slower and takes more memory, for %s", obstacle)
