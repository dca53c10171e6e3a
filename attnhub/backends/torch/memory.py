"""Reads and writes single rows of a cache of any strides, without copying the cache.

Some devices make an operator's input contiguous first, which for a strided cache is a copy of all of it. So operators
here only ever see the cache's memory as one contiguous table of *runs*: equal stretches of consecutive elements. A
row, which is one token's `[Hkv, D]`, is a list of runs.
"""

import functools
import math
from typing import NamedTuple

import torch

from attnhub.backends.torch.workspace import Scratch


class Runs(NamedTuple):
    """How a cache `[pages, page, Hkv, ...]` lies in memory. Strides and `length` are in runs of `width` elements."""

    width: int
    length: int  # Of the whole cache.
    page_stride: int
    slot_stride: int
    axes: tuple[tuple[int, int], ...]  # The sizes and strides that lead from a row's first run to its others.


def token_major(cache: torch.Tensor, layout: str) -> torch.Tensor:
    """A view of any cache as `[pages, page, Hkv, D]`, or `[pages, page, Hkv, D/x, x]` for a blocked K."""
    if cache.ndim == 3:
        return cache[None]
    return cache if layout == "NHD" else cache.movedim(2 if layout == "HND" else 3, 1)


@functools.lru_cache(maxsize=256)
def _runs(shape: torch.Size, strides: tuple[int, ...]) -> Runs:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    axes = [(size, stride) for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    dense = 1
    while axes and axes[-1][1] == dense:
        dense *= axes.pop()[0]
    width = math.gcd(dense, *strides[:2], *(stride for _, stride in axes))
    axes = [(size, stride // width) for size, stride in axes] + [(dense // width, 1)] * (dense > width)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return Runs(
        width=width,
        length=extent // width,
        page_stride=strides[0] // width,
        slot_stride=strides[1] // width,
        axes=tuple(axes),
    )


def _run_offsets(axes: tuple[tuple[int, int], ...], device: torch.device) -> torch.Tensor:
    """The offset of each of a row's runs from its first."""
    steps = torch.zeros((), dtype=torch.int64, device=device)
    for size, stride in axes:
        steps = steps[..., None] + torch.arange(size, device=device) * stride
    return steps.flatten()


_cpu_run_offsets = functools.lru_cache(maxsize=64)(_run_offsets)  # Not on a device, where a graph may be under capture.


class CacheRows:
    """A cache as rows of `[Hkv, D]`."""

    def __init__(self, cache: torch.Tensor, layout: str) -> None:
        self.view = view = token_major(cache, layout)
        self.runs = _runs(view.shape, view.stride())

    def address(self, page: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
        """Where rows start. A page number outside the cache gives its nearest page."""
        return page.clamp(0, len(self.view) - 1) * self.runs.page_stride + slot * self.runs.slot_stride

    @functools.cached_property
    def table(self) -> torch.Tensor:
        """The cache's memory as runs."""
        runs, view = self.runs, self.view
        if view.element_size() == 1:  # Not every device indexes FP8.
            view = view.view(torch.uint8)
        if runs.width == 1:
            return view.as_strided((runs.length,), (1,))
        return view.as_strided((runs.length, runs.width), (runs.width, 1))

    def index(self, address: torch.Tensor) -> torch.Tensor:
        """The runs of `table` that make up the rows at `address`."""
        axes, device = self.runs.axes, address.device
        if axes:
            address = address[..., None] + (_cpu_run_offsets if device.type == "cpu" else _run_offsets)(axes, device)
        return address.flatten()

    def read(self, address: torch.Tensor, scratch: Scratch | None = None) -> torch.Tensor:
        """Copies of rows, `[*address.shape, Hkv, D]`."""
        table, index = self.table, self.index(address)
        out = scratch.like(table, (index.shape[0], *table.shape[1:])) if scratch else None
        rows = torch.index_select(table, 0, index, out=out)
        if rows.dtype != self.view.dtype:
            rows = rows.view(self.view.dtype)
        return rows.view(*address.shape, self.view.shape[2], -1)

    def write(self, address: torch.Tensor, rows: torch.Tensor) -> None:
        """Store `rows`, whose elements have the cache's size, bit for bit."""
        table = self.table
        table.index_put_((self.index(address),), rows.view(table.dtype).reshape(-1, *table.shape[1:]))
