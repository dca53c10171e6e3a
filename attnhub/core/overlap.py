"""Whether tensors share memory.

A prepared call serves every later one with the same shapes and strides, wherever its tensors lie. So the bytes that
a tensor spans are worked out once, and each call compares addresses. Only where two spans meet, as those of
interleaved views do, is the exact test made, once for each distance between the two.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from attnhub.core.bounded import Bounded

# Views made by slicing take a few steps of NumPy's search. Strides that take more than this count as overlapping.
_MAX_WORK = 100_000
_REMEMBERED = 16  # Distances kept per pair of tensors. Usually every layer has the same one.
_ORIGIN = 1 << 62  # A made-up address for the arrays given to NumPy, which never reads them.


class Footprint(NamedTuple):
    """The bytes that a tensor covers, counted from its address. `span` is one past the last, or 0 if it is empty."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    itemsize: int
    span: int


def _footprint(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Footprint:
    span = 0 if 0 in shape else itemsize + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return Footprint(shape=tuple(shape), strides=tuple(strides), itemsize=itemsize, span=span)


def footprint(x: torch.Tensor) -> Footprint:
    return _of_layout(x.shape, x.stride(), x.element_size())


@functools.lru_cache(maxsize=1024)
def _of_layout(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Footprint:
    return _footprint(shape, [stride * itemsize for stride in strides], itemsize)


def _array(x: Footprint, address: int) -> np.ndarray:
    shape = tuple(size if stride else 1 for size, stride in zip(x.shape, x.strides, strict=True))
    layout = {"shape": shape, "strides": x.strides, "typestr": f"V{x.itemsize}", "data": (address, True), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def shares(a: Footprint, b: Footprint, distance: int) -> bool:
    """Whether some byte is in both, if `b` starts `distance` bytes after `a`."""
    if not (a.span and b.span and -b.span < distance < a.span):
        return False
    try:
        return np.shares_memory(_array(a, _ORIGIN), _array(b, _ORIGIN + distance), _MAX_WORK)  # type: ignore[arg-type]
    except (RuntimeError, OverflowError):  # The search gave up.
        return True


@functools.lru_cache(maxsize=1024)
def repeats(x: Footprint) -> bool:
    """Whether two elements share memory: along some axis, the first slice meets a later one."""
    axes = sorted((stride, size) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1)
    inner = _footprint((), (), x.itemsize)
    for stride, size in axes if x.span else ():
        strides = (stride, *inner.strides)
        if stride < inner.span and shares(inner, _footprint((size - 1, *inner.shape), strides, x.itemsize), stride):
            return True
        inner = _footprint((size, *inner.shape), strides, x.itemsize)
    return False


class Pair(Bounded[int, bool]):
    """`shares` for two tensors' layouts, by distance. It is false unless `low < distance < high`."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor) -> None:
        super().__init__(_REMEMBERED)
        self._a, self._b = footprint(a), footprint(b)
        self.low, self.high = -self._b.span, self._a.span

    def __missing__(self, distance: int) -> bool:
        return self.put(distance, shares(self._a, self._b, distance))


class Watch:
    """Finds the overlaps among a call's arguments, for every call whose tensors have the layouts of `values`.

    `written` are the outputs' indices in `values`. Whatever is not a tensor on their device is ignored.
    """

    def __init__(self, values: Sequence[Any], written: Iterable[int]) -> None:
        outputs = [i for i in written if values[i] is not None]
        device = values[outputs[0]].device if outputs and not values[outputs[0]].is_meta else None
        self._places = [i for i, x in enumerate(values) if isinstance(x, torch.Tensor)]
        self._pairs = []
        for (a, i), (b, j) in itertools.permutations(enumerate(self._places), 2):
            if i in outputs and (j not in outputs or j > i) and values[j].device == device:
                pair = Pair(values[i], values[j])
                self._pairs.append((a, b, pair.low, pair.high, pair))

    def among(self, at: Sequence[int]) -> list[tuple[int, int]]:
        """The indices of each output and an argument that it overlaps. `at` is every tensor's address, in order."""
        found = []
        for a, b, low, high, pair in self._pairs:
            if low < (distance := at[b] - at[a]) < high and pair[distance]:
                found.append((self._places[a], self._places[b]))
        return found


def snapshot(x: torch.Tensor) -> torch.Tensor:
    """A copy in memory of its own. Axes of stride 0 stay so."""
    distinct = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
    return distinct.clone(memory_format=torch.contiguous_format).expand(x.shape)
