"""Caches for cases: every layout and way of lying in memory, filled with poison."""

import math
import mmap
from typing import NamedTuple

import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STALE = 24.0  # What unused memory holds where it must be finite: large enough to show if it leaks.
_SPARSE_PAGES = 64  # In 2^31 elements of a far cache on the CPU.


class Geometry(NamedTuple):
    """A cache's form. A padded cache is one page per sequence, and a ragged one is a single page."""

    kv: str
    layout: str
    dtype: torch.dtype
    pages: int
    page_size: int
    kv_heads: int
    head_dim: int
    value_dim: int

    @property
    def page_elements(self) -> int:
        return self.page_size * self.kv_heads * self.head_dim

    @property
    def page_bytes(self) -> int:
        """Of K and V together."""
        return self.page_size * self.kv_heads * (self.head_dim + self.value_dim) * self.dtype.itemsize

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        pages, slots, heads = self.pages, self.page_size, self.kv_heads
        if self.layout == "blocked":
            x = math.gcd(16 // self.dtype.itemsize, self.head_dim)
            return (pages, heads, self.head_dim // x, slots, x), (pages, heads, self.value_dim, slots)
        lead = (pages, heads, slots) if self.layout == "HND" else (pages, slots, heads)[self.kv == "ragged" :]
        return (*lead, self.head_dim), (*lead, self.value_dim)

    def slots(self, cache: torch.Tensor) -> torch.Tensor:
        """A view of K's or V's bits whose first axes are page, slot and head."""
        if self.kv == "ragged":
            return bits(cache)[None]
        return bits(cache).movedim({"NHD": 1, "HND": 2, "blocked": 3}[self.layout], 1)

    def read(self, cache: torch.Tensor, at: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        """The rows at (page, slot), as `[rows, Hkv, D]`."""
        return self.slots(cache)[at].flatten(2).view(self.dtype)

    def write(self, cache: torch.Tensor, at: tuple[torch.Tensor, torch.Tensor], rows: torch.Tensor) -> None:
        view = self.slots(cache)
        if not view.stride(2):
            view, rows = view[:, :, :1], rows[:, :1]
        view[at] = bits(rows.to(self.dtype)).reshape(len(rows), *view.shape[2:])


def bits(x: torch.Tensor) -> torch.Tensor:
    """`x` as integers, which compare NaN with itself and which every device can index."""
    return x.view(_BITS[x.element_size()])


def fill(x: torch.Tensor, value: float) -> torch.Tensor:
    if math.isinf(value) and x.element_size() == 1:
        value = math.nan  # Most FP8 types have no infinity.
    bits(x).fill_(bits(torch.tensor(value, dtype=torch.float32, device="cpu").to(x.dtype)).item())
    return x


def poisons(poison: str) -> tuple[float, float]:
    """What unused memory of K and of V holds."""
    both = {"nan": math.nan, "inf": math.inf}.get(poison, _STALE)
    return math.nan if poison == "k" else both, math.nan if poison == "v" else both


def allocate(form: Geometry, storage: str, poison: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """K and V, all poison, lying in memory as `storage` says."""
    values, shapes = poisons(poison), form.shapes()

    def new(*shape: int) -> torch.Tensor:
        buffer = torch.empty(shape, dtype=form.dtype, device=device)
        return buffer if storage == "plain" else fill(buffer, values[0])

    def every_second(*shape: int) -> torch.Tensor:
        return new(*(2 * n for n in shape[:-1]), shape[-1])[(slice(None, None, 2),) * (len(shape) - 1)]

    lead, *inner = shapes[0]
    if storage == "broadcast":
        caches = map(torch.Tensor.expand, allocate(form._replace(kv_heads=1), "plain", poison, device), shapes)
        return next(caches), next(caches)
    if storage == "halves":
        sizes = [math.prod(shape[1:]) for shape in shapes]
        parts = new(lead, sum(sizes)).split(sizes, 1)
        k, v = (part.unflatten(1, shape[1:]) for part, shape in zip(parts, shapes, strict=True))
    elif storage == "sliced":
        k, v = every_second(lead, 2, *inner).unbind(1) if len(set(shapes)) == 1 else (every_second(*s) for s in shapes)
    elif storage == "joined":
        k, v = new(*shapes[0][:-1], form.head_dim + form.value_dim).split([form.head_dim, form.value_dim], -1)
    elif storage == "latent":
        k = new(*shapes[0])
        v = k[..., : form.value_dim]
    elif storage == "stepped":
        k, v = (new(*shape, 2)[..., 0] for shape in shapes)
    elif storage == "shifted":
        k, v = (new(math.prod(shape) + 1)[1:].view(shape) for shape in shapes)
    else:
        k, v = (new(*shape) for shape in shapes)
    return fill(k, values[0]), fill(v, values[1])


def far_boundary(form: Geometry, device: torch.device, live: int) -> int:
    """The first page of a far cache that starts at or past 2^31 elements."""
    if device.type == "cpu":
        return min(max(_SPARSE_PAGES, 2 * live), 2**31 // form.page_elements)
    return -(-(2**31) // form.page_elements)


def allocate_far(form: Geometry, boundary: int, poison: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """A cache whose page `boundary` starts at 2^31 elements.

    On the CPU a few pages lie far apart in address space that is never committed, so it takes little memory.
    """
    if device.type != "cpu":
        return allocate(form, "plain", poison, device)
    stride, caches = -(-(2**31) // (16 * boundary)) * 16, []
    for shape, value in zip(form.shapes(), poisons(poison), strict=True):
        flags = {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)} if hasattr(mmap, "MAP_PRIVATE") else {}
        try:
            space = mmap.mmap(-1, form.pages * stride * form.dtype.itemsize, **flags)
        except OSError as error:
            raise MemoryError(f"no address space for a far cache: {error}") from error
        pages = torch.frombuffer(space, dtype=torch.uint8).view(form.dtype).view(form.pages, stride)
        caches.append(fill(pages[:, : math.prod(shape[1:])].unflatten(1, shape[1:]), value))
    return caches[0], caches[1]
