"""The mask function that transformers calls once per step for each kind of layer."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from transformers import masking_utils

from attnhub.core import hardware
from attnhub.integrations.transformers._band import CAUSAL, OPEN, Band, Window


class BandMask(torch.Tensor):
    """Eager attention's additive mask, with no memory behind it until an operation asks for its values.

    So a model that slices the mask, adds to it or does its own attention with it is still right, and attnhub's layers
    read `attnhub_band` instead. A mask that has been used may have been changed, so it then has no band.
    """

    ndim = 4
    attnhub_band: Band | None
    _size: torch.Size
    _dense: torch.Tensor

    @staticmethod
    def __new__(cls, band: Band, dtype: torch.dtype) -> "BandMask":  # noqa: ANN001
        size = torch.Size((band.bounds.shape[1], 1, band.queries, band.keys))
        mask = torch.Tensor._make_wrapper_subclass(cls, size, dtype=dtype, device=band.bounds.device)
        mask.attnhub_band, mask._size = band, size
        return mask

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """In Python, since torch.compile takes this class for a plain object."""
        return self._size

    def materialize(self) -> torch.Tensor:
        if self.attnhub_band is not None:
            self._dense, self.attnhub_band = self.attnhub_band.dense(self.dtype), None
        return self._dense

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if str(func) == "aten._to_copy.default" and (band := args[0].attnhub_band) is not None:
            mask = args[0]  # A model spread over devices moves the mask to each layer.
            if kwargs.get("dtype", mask.dtype) == mask.dtype:
                return cls(band.to(kwargs.get("device", mask.device)), mask.dtype)
        return func(*_materialized(args), **{name: _materialized(value) for name, value in kwargs.items()})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BandMask(shape={tuple(self._size)}, dtype={self.dtype}, device={self.device})"


def _materialized(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return [_materialized(each) for each in argument]
    return argument.materialize() if isinstance(argument, BandMask) else argument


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
    window = _window_of(mask_function, kwargs.get("local_size"))
    band = None
    if window is not None and batch_size and q_length and kv_length:
        sizes = (batch_size, q_length, kv_length)
        band = _band_of(window, attention_mask, sizes, q_offset, kv_offset, torch.device(device))
    if band is None:
        kwargs.update(batch_size=batch_size, q_length=q_length, kv_length=kv_length, allow_is_bidirectional_skip=False)
        kwargs.update(q_offset=q_offset, kv_offset=kv_offset, mask_function=mask_function, dtype=dtype, device=device)
        return masking_utils.eager_mask(attention_mask=attention_mask, **kwargs)
    if not torch.compiler.is_compiling():
        # The constructor that BandMask needs is private, so a release may lack it.
        return BandMask(band, dtype) if hasattr(torch.Tensor, "_make_wrapper_subclass") else band.dense(dtype)
    mask = band.dense(dtype)  # The compiler drops it if nothing reads it.
    mask = mask.clone()
    mask.attnhub_traced = band  # type: ignore[attr-defined]
    return mask


def band_in(mask: torch.Tensor) -> Band | None:
    """The band of a mask from `create_mask`, unless the model may have changed the mask since."""
    if isinstance(mask, BandMask):
        return mask.attnhub_band
    band = getattr(mask, "attnhub_traced", None) if torch.compiler.is_compiling() else None
    return band if band is not None and _never_written(mask).shape[0] else None


@torch.compiler.allow_in_graph
def _never_written(mask: torch.Tensor) -> torch.Tensor:
    """Has one element or none. A shape is the only form in which traced code can branch on a version counter."""
    return mask.new_empty(int(not mask.is_inference() and getattr(mask, "_version", None) == 0))


def _window_of(function: Callable, size: int | None) -> Window | None:
    """The window that a mask function stands for. Chunks, overlays and packed sequences show only in the function."""
    if function is masking_utils.causal_mask_function:
        return CAUSAL
    if function is masking_utils.bidirectional_mask_function:
        return OPEN
    if not isinstance(size, int) or size < 1 or torch.compiler.is_compiling():  # It cannot trace into closures.
        return None
    if _same(function, masking_utils.sliding_window_causal_mask_function(size)):
        return size - 1, 0
    if _same(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return size, size
    return None


def _same(a: Any, b: Any) -> bool:
    """Whether two functions are the same code closed over the same values."""
    if type(a) is not type(b):
        return False
    if isinstance(a, FunctionType):
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _same(*cells)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int) and a == b


def _band_of(
    window: Window,
    padding: torch.Tensor | None,
    sizes: tuple[int, int, int],
    q_offset: int | torch.Tensor,
    kv_offset: int,
    device: torch.device,
) -> Band | None:
    """Reading `padding` is the step's one sync. A compiled or captured graph cannot sync, so there padding is dense."""
    size, queries, keys = sizes
    in_graph = torch.compiler.is_compiling() or hardware.capturing(device)
    if isinstance(kv_offset, torch.Tensor) or (isinstance(q_offset, torch.Tensor) and q_offset.ndim):
        return None
    if padding is None and isinstance(q_offset, torch.Tensor) and window[1] <= 0:
        return Band.on_device(size, q_offset - kv_offset, queries, keys, window, device)
    if in_graph:
        if padding is not None or isinstance(q_offset, torch.Tensor):
            return None
        last = q_offset - kv_offset + queries
        aligned = window == OPEN or last == keys or (window[1] == 0 and 0 <= last < keys)
        return Band.on_device(size, last - queries, queries, keys, window, device) if aligned else None
    first = int(q_offset) - kv_offset
    reach = min(keys, first + queries) if window[1] == 0 else keys
    if padding is None:
        starts, ends = np.zeros(size, np.int64), np.full(size, reach)
    elif padding.ndim == 2 and len(padding) == size and padding.shape[1] > kv_offset and reach > 0:
        live = padding[:, kv_offset : kv_offset + reach].cpu().numpy() != 0
        starts = live.argmax(1)
        ends = starts + live.sum(1)
        if (live & (np.arange(live.shape[1]) >= ends[:, None])).any():
            return None  # Holes.
    else:
        return None
    if window != OPEN and (first < 0 or ends.max() > first + queries):
        return None
    return Band.on_host(starts, ends, first, queries, keys, window, device)
