"""What one of transformers' mask functions lets each query see.

Chunks, image spans and packed sequences show only in that function, which is a tree of closures. Those that
transformers itself defines are read, in time linear in the length. Any other is evaluated, a few queries at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import masking_utils

from attnhub.core.mask import NO_BOUND
from attnhub.integrations.transformers._band import CAUSAL, OPEN, Window
from attnhub.integrations.transformers._ranged import Ranges

_CAUSAL, _OPEN = masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function
# Query and key pairs to evaluate at once. A function may make an int64 for each, and a GPU needs few launches.
_PAIRS_ON_CPU, _PAIRS_ON_DEVICE = 1 << 20, 1 << 24
# The factories of transformers' closures, each with arguments that it takes.
_FACTORIES = {
    "and_masks": (),
    "or_masks": (),
    "sliding_window_overlay": (1,),
    "sliding_window_bidirectional_overlay": (1,),
    "chunked_overlay": (1, None),
    "blockwise_overlay": (None,),
    "packed_sequence_mask_function": (None,),
    "remap_positions_for_packed_sequence": (None, None),
}
_FACTORY_OF = {
    getattr(masking_utils, name)(*arguments).__code__: name
    for name, arguments in _FACTORIES.items()
    if hasattr(masking_utils, name)
}


class _Unreadable(Exception):
    """The function is not one that is known, or its parts do not each leave one run of keys."""


def _opened(function: Any) -> tuple[str | None, list[Any]]:
    """The factory that made a closure, and that factory's arguments in the order of their names."""
    factory = _FACTORY_OF.get(getattr(function, "__code__", None))
    return factory, [cell.cell_contents for cell in function.__closure__] if factory else []


def window_of(function: Callable) -> Window | None:
    """The window that a mask function stands for, if it is nothing more."""
    if function is _CAUSAL:
        return CAUSAL
    if function is _OPEN:
        return OPEN
    if torch.compiler.is_compiling():  # It cannot trace into closures.
        return None
    match _opened(function):
        case "and_masks", [(overlay, base)]:
            match _opened(overlay):
                case "sliding_window_overlay", [int(size)] if base is _CAUSAL and size > 0:
                    return size - 1, 0
                case "sliding_window_bidirectional_overlay", [int(size)] if base is _OPEN and size > 0:
                    return size, size
    return None


def ranges_of(
    function: Callable, sizes: tuple[int, int, int], q_offset: int, kv_offset: int, device: torch.device, **given: Any
) -> Ranges | None:
    """The rows of K that each query sees, or None if those of some query are not one run. They may include padding.

    `given` is further keywords of transformers' own mask builder.
    """
    size, queries, keys = sizes
    p = np.broadcast_to(q_offset + np.arange(queries), (size, queries))
    in_k = Ranges(np.full_like(p, kv_offset), np.full_like(p, kv_offset + keys))
    try:
        first, end = in_k.within(*_read(function, p, in_k))
    except _Unreadable:
        return _evaluate(function, sizes, q_offset, kv_offset, device, **given)
    return Ranges(first - kv_offset, end - kv_offset)


def _read(function: Callable, p: np.ndarray, known: Ranges) -> Ranges:
    """The keys of the queries at `p`, `[B, queries]`. It need be right only within `known`."""
    before, after = np.full_like(p, -NO_BOUND), np.full_like(p, NO_BOUND)
    if function is _CAUSAL or function is _OPEN:
        return Ranges(before, p + 1 if function is _CAUSAL else after)
    match _opened(function):
        case "and_masks", [parts]:
            for part in reversed(parts):  # Packed sequences come last, and the others' positions depend on them.
                known = known.within(*_read(part, p, known))
            return known
        case "or_masks", [parts] if parts:
            return functools.reduce(_union, (_read(part, p, known) for part in parts))
        case "sliding_window_overlay", [int(size)]:
            return Ranges(p - size + 1, after)
        case "sliding_window_bidirectional_overlay", [int(size)]:
            return Ranges(p - size, p + size + 1)
        case "chunked_overlay", [int(size), torch.Tensor() as left_padding] if size > 0:
            first = p - (p - _on_host(left_padding[:, None], len(p))) % size
            return Ranges(first, first + size)
        case "blockwise_overlay", [torch.Tensor() as given]:
            ids = _on_host(given, len(p))
            first, end = _same_id(ids, p, ids >= 0)
            return Ranges(first, np.where(np.take_along_axis(ids, p, 1) >= 0, end, first))
        case "packed_sequence_mask_function", [torch.Tensor() as given]:
            ids = _on_host(given, len(p))
            return _same_id(ids, p, np.ones_like(ids, bool))
        case "remap_positions_for_packed_sequence", [inner, torch.Tensor() as given]:
            positions = _on_host(given, len(p))
            shifts = np.arange(positions.shape[1]) - positions
            if known.same_keys(known.within(*_run_around(shifts, p))):
                shift = np.take_along_axis(shifts, p, 1)
                first, end = _read(inner, p - shift, Ranges(known.first - shift, known.end - shift))
                return Ranges(first + shift, end + shift)
    raise _Unreadable


def _on_host(rows: torch.Tensor, size: int) -> np.ndarray:
    if rows.ndim != 2 or len(rows) != size or rows.is_floating_point():
        raise _Unreadable
    return rows.cpu().numpy().astype(np.int64)


def _union(a: Ranges, b: Ranges) -> Ranges:
    no_a, no_b = a.first >= a.end, b.first >= b.end
    if not (no_a | no_b | ((a.first <= b.end) & (b.first <= a.end))).all():
        raise _Unreadable
    a = Ranges(np.where(no_a, b.first, a.first), np.where(no_a, b.end, a.end))
    b = Ranges(np.where(no_b, a.first, b.first), np.where(no_b, a.end, b.end))
    return Ranges(np.minimum(a.first, b.first), np.maximum(a.end, b.end))


def _begins(values: np.ndarray) -> np.ndarray:
    """True where a run of equal values begins."""
    return np.diff(values, prepend=values[:, :1] - 1) != 0


def _run_around(values: np.ndarray, p: np.ndarray) -> Ranges:
    """The run of equal values that holds each of `p`."""
    width = values.shape[1]
    if p.min() < 0 or p.max() >= width:
        raise _Unreadable
    begins, row_starts = _begins(values).ravel(), width * np.arange(len(values))[:, None]
    edges, run = np.append(np.flatnonzero(begins), values.size), begins.cumsum()[p + row_starts]
    return Ranges(edges[run - 1] - row_starts, edges[run] - row_starts)


def _same_id(ids: np.ndarray, p: np.ndarray, counted: np.ndarray) -> Ranges:
    """The keys that have each query's id. No id that is `counted` may come in two runs."""
    for row, begins in zip(ids, _begins(ids) & counted, strict=True):
        if len(np.unique(row[begins])) < begins.sum():
            raise _Unreadable
    return _run_around(ids, p)


def _evaluate(
    function: Callable, sizes: tuple[int, int, int], q_offset: int, kv_offset: int, device: torch.device, **given: Any
) -> Ranges | None:
    size, queries, keys = sizes
    step = max((_PAIRS_ON_CPU if device.type == "cpu" else _PAIRS_ON_DEVICE) // (size * keys), 1)
    found = torch.empty((3, size, queries), dtype=torch.int64, device=device)
    for at in range(0, queries, step):
        seen = masking_utils.sdpa_mask(
            batch_size=size,
            q_length=min(step, queries - at),
            kv_length=keys,
            q_offset=q_offset + at,
            kv_offset=kv_offset,
            mask_function=function,
            allow_is_causal_skip=False,
            device=device,
            **given,
        )
        assert seen is not None
        seen = seen[:, 0].bool()
        runs = seen[..., 0] + (seen[..., 1:] > seen[..., :-1]).sum(-1)
        found[..., at : at + step] = torch.stack([seen.byte().argmax(-1), seen.sum(-1), runs])
    first, count, most = found.cpu().numpy()
    return Ranges(first, first + count) if most.max() <= 1 else None
