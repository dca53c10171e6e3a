"""The spec's `Mask` applied to a Q tile: which keys the tile visits, and which scores are masked in a KV block.

Queries and keys are given as a sub-batch's columns. Adding `SubBatch.offsets` makes them the absolute positions that
the `Mask` takes. Under a window there are no offsets, so one mask serves every sequence and can be cached.
With `key_ranges` or `tree_mask`, `OwnKeysMask` reads each query's keys from the sub-batch instead.
"""

import functools

import numpy as np
import torch

from attnhub.backends.torch.queries import END, FIRST, FIRST_NEW, FURTHEST, NEAREST, POSITION
from attnhub.backends.torch.schedule import SubBatch
from attnhub.core.mask import Mask
from attnhub.core.spec import MAX_TREE
from attnhub.core.values import power_of_two

# The fused kernel's additive mask. It is finite because the kernel reports an LSE of 0 for a row of -inf (torch 2.13).
# Added to any score within +-1e37, it stays finite and far below every such score.
_MASKED = -3e38

_CPU = torch.device("cpu")


class TileMask:
    """For some of a sub-batch's queries. Its tensors broadcast to the scores, `[n, Hkv, queries, group, keys]`."""

    def __init__(self, mask: Mask, sub: SubBatch, queries: range) -> None:
        self._mask, self._sub = mask, sub
        history = sub.keys - sub.queries
        self.queries = range(history + queries.start, history + queries.stop)  # As columns.
        low, high = self.queries[0], self.queries[-1]
        if sub.offsets is None:
            first, end = mask.first_key(low), mask.end_key(high)
            self._unmasked = range(mask.first_key(high), mask.end_key(low))  # The keys that every query sees.
        else:
            offsets = sub.offsets.host[:, None]
            positions = offsets + np.array([low, high])
            firsts, ends = mask.first_key(positions) - offsets, mask.end_key(positions) - offsets
            first, end = int(firsts.min()), int(ends.max())
            self._unmasked = range(firsts.max(), ends.min())
        self.keys = range(max(first, 0), min(end, sub.keys))  # The keys that some query sees.

    def sees(self, block: range) -> bool:
        """Whether a block among `keys` has a key that some query sees."""
        return True

    def _sides(self, block: range) -> tuple[bool, bool]:
        """Whether a block has keys before some query's first, and keys after some query's last."""
        return block.start < self._unmasked.start, block.stop > self._unmasked.stop

    def _offsets(self) -> torch.Tensor | None:
        return None if self._sub.offsets is None else self._sub.offsets.device.view(-1, 1, 1, 1, 1)

    def masked(self, block: range, device: torch.device) -> torch.Tensor | None:
        """Which of a block's scores the `Mask` hides, if any. Padding is left to `padded`."""
        past, future = self._sides(block)
        if not (past or future):
            return None
        return _masked(self._mask, self.queries, block, past, future, self._offsets(), device)

    def padded(self, block: range) -> torch.Tensor | None:
        """Which of a block's keys are padding, as `[n, 1, 1, keys]`, if the sub-batch has any."""
        return None if self._sub.padding is None else _padded(self._sub.padding, block)

    def additive(self, block: range, group: int) -> torch.Tensor | None:
        """`masked` and `padded` together as the fused kernel takes them, for scores `[n, Hkv, rows, keys]`."""
        (past, future), result = self._sides(block), None
        if (past or future) and self._mask.is_window:
            queries, keys, shift = len(self.queries), len(block), self.queries.stop - block.stop
            cached = _window_mask(self._mask, power_of_two(queries), power_of_two(keys), shift, past, future, group)
            result = cached[-queries * group :, -keys:]
        elif past or future:
            result = _by_row(_masked(self._mask, self.queries, block, past, future, self._offsets(), _CPU), group)
        if self._sub.padding is not None:
            padding = padding_mask(self._sub.padding, block)
            result = padding if result is None else result.minimum(padding)
        return result

    def distances(self, block: range, device: torch.device) -> torch.Tensor:
        """`|p - j|` for each query and each of a block's keys."""
        queries, keys = (torch.arange(x.start, x.stop, dtype=torch.int32, device=device) for x in (self.queries, block))
        return (queries[:, None, None] - keys).abs_()

    def distance_range(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The distances from each query to the nearest key that it sees, and to the furthest."""
        queries, offsets, padding = (
            _columns(self.queries, device).view(1, 1, -1, 1, 1),
            self._offsets(),
            self._sub.padding,
        )
        positions = queries if offsets is None else queries + offsets
        to_start = queries if padding is None else queries - padding.view(-1, 1, 1, 1, 1)
        behind = to_start.minimum(positions - self._mask.first_key(positions))
        ahead = (self._sub.keys - queries).minimum(self._mask.end_key(positions) - positions) - 1
        return (-behind).clamp_(min=0).int(), behind.maximum(ahead).int()


class OwnKeysMask(TileMask):
    """For a sub-batch with `own` keys. Padding lies before every query's first, so it needs no mask of its own."""

    def __init__(self, sub: SubBatch, queries: range) -> None:
        assert sub.own is not None
        part = slice(queries.start, queries.stop)
        host, self._own = sub.own.host[..., part], sub.own.device[:, :, :, part]
        self._firsts, self._ends = host[FIRST], host[END]
        self._bits = None if sub.own.bits is None else sub.own.bits[:, :, part]
        self._first_new = int(host[FIRST_NEW].min())
        self.keys = range(self._firsts.min(), self._ends.max())
        self._unmasked = range(self._firsts.max(), self._ends.min())
        # Only `Tiler._blocks` reads this, to put a block's edge where the masked keys start.
        edge = self._unmasked.stop if self._bits is None else min(self._unmasked.stop, self._first_new)
        self.queries = range(edge - 1, edge - 1 + len(queries))

    def sees(self, block: range) -> bool:
        return bool(((self._firsts < block.stop) & (self._ends > block.start)).any())

    def masked(self, block: range, device: torch.device) -> torch.Tensor | None:
        bits = self._bits if block.stop > self._first_new else None
        if bits is None and not any(self._sides(block)):
            return None
        keys = _columns(block, device)
        hidden = (keys < self._own[FIRST]).logical_or_(keys >= self._own[END])
        if bits is not None:
            at = max(self._first_new - block.start, 0)
            new = keys[at:] - self._own[FIRST_NEW]
            hidden[..., at:].logical_or_((new >= 0) & (bits >> new.clamp(0, MAX_TREE - 1) & 1 == 0))
        return hidden

    def padded(self, block: range) -> None:
        return None

    def additive(self, block: range, group: int) -> torch.Tensor | None:
        masked = self.masked(block, _CPU)
        return None if masked is None else _by_row(masked, group)

    def distances(self, block: range, device: torch.device) -> torch.Tensor:
        return (self._own[POSITION] - _columns(block, device).int()).abs_()

    def distance_range(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        return self._own[NEAREST], self._own[FURTHEST]


def padding_mask(padding: torch.Tensor, block: range) -> torch.Tensor:
    """The fused kernel's additive mask for `SubBatch.padding` alone."""
    return _additive(_padded(padding, block))


def _columns(columns: range, device: torch.device) -> torch.Tensor:
    return torch.arange(columns.start, columns.stop, device=device)


def _padded(padding: torch.Tensor, block: range) -> torch.Tensor:
    return (_columns(block, padding.device) < padding).view(-1, 1, 1, len(block))


def _masked(
    mask: Mask,
    queries: range,
    block: range,
    past: bool,
    future: bool,
    offsets: torch.Tensor | None,
    device: torch.device,
) -> torch.Tensor:
    """Compares only on the sides that `past` and `future` ask for, of which there is at least one."""
    positions, keys = _columns(queries, device)[:, None, None], _columns(block, device)
    if offsets is not None:
        positions, keys = positions + offsets, keys + offsets
    if not future:
        return keys < mask.first_key(positions)
    after = keys >= mask.end_key(positions)
    return after.logical_or_(keys < mask.first_key(positions)) if past else after


@functools.lru_cache(maxsize=8)  # A prompt's tiles need only a few, and each can take megabytes.
def _window_mask(mask: Mask, queries: int, keys: int, shift: int, past: bool, future: bool, group: int) -> torch.Tensor:
    """An additive mask whose last query is `shift` past its last key. Its lower right corner serves smaller blocks."""
    columns = range(keys + shift - queries, keys + shift)
    return _by_row(_masked(mask, columns, range(keys), past, future, None, _CPU), group)


def _by_row(masked: torch.Tensor, group: int) -> torch.Tensor:
    """Booleans `[..., queries, 1, keys]` as an additive mask `[..., queries * group, keys]`."""
    return _additive(masked.expand(*masked.shape[:-2], group, -1)).flatten(-3, -2)


def _additive(masked: torch.Tensor) -> torch.Tensor:
    return masked.to(torch.float32, memory_format=torch.contiguous_format).mul_(_MASKED)
