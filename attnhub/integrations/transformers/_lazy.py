"""Eager attention's additive mask, with no memory behind it until an operation asks for its values.

So a model that slices the mask, adds to it or does its own attention with it is still right, while attnhub's layers
read what the mask was made from.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from attnhub.integrations.transformers._band import Band

_aten = torch.ops.aten


class LazyMask(torch.Tensor):
    """It has a band or a list of keys for each query, and loses that once the model may have changed its values."""

    attnhub_band: Band | None = None
    attnhub_indices: torch.Tensor | None = None
    _size: torch.Size
    _make: Callable[[], torch.Tensor]
    _dense: torch.Tensor | None = None
    _source: "LazyMask | None" = None  # The mask that this is a view of.
    _views: tuple[weakref.ref, ...] = ()

    @staticmethod
    def __new__(
        cls: type["LazyMask"],
        size: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        make: Callable,
        **layout: Any,
    ) -> "LazyMask":
        mask = torch.Tensor._make_wrapper_subclass(cls, size, dtype=dtype, device=device, **layout)
        mask._size, mask._make = torch.Size(size), make
        return mask

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """In Python, since torch.compile takes this class for a plain object."""
        return self._size

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._size)

    def materialize(self) -> torch.Tensor:
        if self._dense is None:
            self._dense = self._make()
        return self._dense

    def _expose(self) -> torch.Tensor:
        """The values, for an operation that writes them or returns their memory."""
        root = self._source if self._source is not None else self
        for mask in (root, *(view() for view in root._views)):
            if mask is not None:
                mask.attnhub_band = mask.attnhub_indices = None
        return self.materialize()

    def _view(self, func: Any, *args: Any) -> "LazyMask":
        """A slice stays lazy. Layers that share a cache take one, to drop the queries whose logits are not needed."""
        like = func(torch.empty_strided(self._size, self.stride(), device="meta"), *args)
        size, strides = like.shape, like.stride()  # `reshape` and `contiguous` go by the strides.
        view = LazyMask(size, self.dtype, self.device, lambda: func(self.materialize(), *args), strides=strides)
        root = view._source = self._source if self._source is not None else self
        root._views = (*(each for each in root._views if each() is not None), weakref.ref(view))
        if size == self._size:
            view.attnhub_band, view.attnhub_indices = self.attnhub_band, self.attnhub_indices
        elif (band := self.attnhub_band) is not None and func is _aten.slice.Tensor and args[0] in (2, -2):
            kept = range(band.queries)[slice(*args[1:], *[None] * (4 - len(args)))]
            if kept and kept.step == 1 and kept.stop == band.queries:
                view.attnhub_band = band.last(len(kept))
        return view

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (_aten.slice.Tensor, _aten.select.int, _aten.alias.default) and not kwargs:
            return args[0]._view(func, *args[1:])
        if func is _aten._to_copy.default and (band := args[0].attnhub_band) is not None:
            mask = args[0]  # A model spread over devices moves the mask to each layer.
            if kwargs.get("dtype", mask.dtype) == mask.dtype:
                return mask_of(band.to(kwargs.get("device", mask.device)), mask.dtype)
        only_reads = all(each.alias_info is None for each in func._schema.arguments)
        values = functools.partial(_unwrapped, cls.materialize if only_reads else cls._expose)
        result = func(*values(args), **{name: values(value) for name, value in kwargs.items()})
        # Some composite operators return their argument's memory without declaring it.
        returned = [each.untyped_storage() for each in _tensors_in([result]) if each.layout == torch.strided]
        for mask in _tensors_in(args):
            if isinstance(mask, cls) and any(each is mask.materialize().untyped_storage() for each in returned):
                mask._expose()
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self._size)}, dtype={self.dtype}, device={self.device})"


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for each in values:
        if isinstance(each, (list, tuple)):
            yield from _tensors_in(each)
        elif isinstance(each, torch.Tensor):
            yield each


def _unwrapped(unwrap: Callable[[LazyMask], torch.Tensor], argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return [_unwrapped(unwrap, each) for each in argument]
    return unwrap(argument) if isinstance(argument, LazyMask) else argument


def mask_of(band: Band, dtype: torch.dtype) -> torch.Tensor:
    """The mask that carries `band`."""
    if torch.compiler.is_compiling():
        return traced(band.dense(dtype), band)
    if not _can_be_lazy():
        return band.dense(dtype)
    mask = LazyMask((band.size, 1, band.queries, band.keys), dtype, band.device, functools.partial(band.dense, dtype))
    mask.attnhub_band = band
    return mask


def mask_of_lists(indices: torch.Tensor, keys: int, dtype: torch.dtype, make: Callable) -> torch.Tensor:
    """The mask that shows only the keys in `indices`, `[B, queries, n]` or `[B, heads, queries, n]`."""
    if not _can_be_lazy():
        return make()
    size = (indices.shape[0], indices.shape[1] if indices.ndim == 4 else 1, indices.shape[-2], keys)
    mask = LazyMask(size, dtype, indices.device, make)
    mask.attnhub_indices = indices
    return mask


def _can_be_lazy() -> bool:
    """The constructor that `LazyMask` needs is private, so a release of torch may lack it."""
    return hasattr(torch.Tensor, "_make_wrapper_subclass")


def traced(mask: torch.Tensor, origin: Band | torch.Tensor) -> torch.Tensor:
    """In compiled code the mask is a real one, which the compiler drops if nothing reads it."""
    mask = mask.clone()
    mask.attnhub_traced = origin  # type: ignore[attr-defined]
    return mask


def origin_of(mask: torch.Tensor) -> Band | torch.Tensor | None:
    """The band or the lists of keys that a mask was made from, unless the model may have changed it since."""
    if isinstance(mask, LazyMask):
        return mask.attnhub_indices if mask.attnhub_band is None else mask.attnhub_band
    origin = getattr(mask, "attnhub_traced", None) if torch.compiler.is_compiling() else None
    return origin if origin is not None and _never_written(mask).shape[0] else None


@torch.compiler.allow_in_graph
def _never_written(mask: torch.Tensor) -> torch.Tensor:
    """Has one element or none. A shape is the only form in which traced code can branch on a version counter."""
    return mask.new_empty(int(not mask.is_inference() and getattr(mask, "_version", None) == 0))
