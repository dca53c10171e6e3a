"""The mask function that transformers calls once per step for each kind of layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import masking_utils

from attnhub.core import hardware
from attnhub.integrations.transformers import _functions, _ranged
from attnhub.integrations.transformers._band import OPEN, Band, Window, Windowed, aligns
from attnhub.integrations.transformers._lazy import mask_of


def create_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> torch.Tensor:
    """Eager attention's mask, which carries a `Band` if it is one. Never None, even if it hides nothing."""
    if not isinstance(device, torch.device) or (device.index is None and device.type == "cuda"):
        device = hardware.resolve(device)
    if batch_size and q_length and kv_length:
        sizes = (batch_size, q_length, kv_length)
        if (band := _band_of(mask_function, attention_mask, sizes, q_offset, kv_offset, device, kwargs)) is not None:
            return mask_of(band, dtype)
    kwargs.update(batch_size=batch_size, q_length=q_length, kv_length=kv_length, allow_is_bidirectional_skip=False)
    kwargs.update(q_offset=q_offset, kv_offset=kv_offset, mask_function=mask_function, dtype=dtype, device=device)
    return masking_utils.eager_mask(attention_mask=attention_mask, **kwargs)


def _band_of(
    function: Callable,
    padding: torch.Tensor | None,
    sizes: tuple[int, int, int],
    q_offset: int | torch.Tensor,
    kv_offset: int,
    device: torch.device,
    kwargs: dict[str, Any],
) -> Band | None:
    """This reads `padding` and any tensors in `function`. A compiled or captured graph cannot, so it gets None."""
    (size, queries, keys), window = sizes, _functions.window_of(function)
    if isinstance(kv_offset, torch.Tensor):
        return None
    if isinstance(q_offset, torch.Tensor):
        if q_offset.ndim:
            return None
        if padding is None and window is not None and window[1] <= 0:
            return Windowed.on_device(size, q_offset - kv_offset, queries, keys, window, device)
    if torch.compiler.is_compiling() or hardware.capturing(device):
        if window is None or padding is not None or isinstance(q_offset, torch.Tensor):
            return None
        return _in_graph(window, sizes, q_offset - kv_offset, device)
    if window is None and device.type == "meta":
        return None
    first = int(q_offset) - kv_offset
    reach = min(keys, first + queries) if window is not None and window[1] == 0 else keys
    live = None
    if padding is not None:
        if padding.ndim != 2 or padding.shape[0] != size or padding.shape[1] <= kv_offset or reach <= 0:
            return None
        live = padding.numpy(force=True)[:, kv_offset : kv_offset + reach]
    if live is None or np.count_nonzero(live) == size * reach:
        if window is not None and reach == keys and (window == OPEN or 0 <= first == keys - queries):
            dynamic = kwargs.get("allow_is_causal_skip", True)  # It is False in decode with a static cache.
            return Windowed.whole(size, queries, keys, window, device, dynamic)
        starts, ends = np.zeros(size, np.int64), np.full(size, reach)
    elif (runs := _runs(live != 0)) is not None:
        starts, ends = runs
    else:
        return None
    if window is not None and aligns(ends, first, queries, window):
        return Windowed.on_host(starts, ends, first, queries, keys, window, device)
    given = {"use_vmap": kwargs.get("use_vmap", False), "attention_mask": None if padding is None else padding.bool()}
    if (ranges := _functions.ranges_of(function, sizes, first + kv_offset, kv_offset, device, **given)) is None:
        return None
    return _ranged.band_of(ranges.within(starts[:, None], ends[:, None]), first, keys, device)


def _in_graph(window: Window, sizes: tuple[int, int, int], first: int, device: torch.device) -> Band | None:
    size, queries, keys = sizes
    last = first + queries
    aligned = window == OPEN or last == keys or (window[1] == 0 and 0 <= last < keys)
    return Windowed.on_device(size, first, queries, keys, window, device) if aligned else None


def _runs(live: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Where each row's live keys start and end, or None if there are holes among them."""
    starts = live.argmax(1)
    ends = starts + live.sum(1)
    return None if (live & (np.arange(live.shape[1]) >= ends[:, None])).any() else (starts, ends)
