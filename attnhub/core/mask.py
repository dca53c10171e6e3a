"""Which keys a query sees, for code on the host. `kernels.attention.mask` is the same for the kernels.

Positions are absolute: key j is a sequence's j-th token, and query i of `q_len` sits at `i + kv_len - q_len`. A query
sees one run of keys, and neither end of that run moves left as the position grows. So a tile of queries needs the keys
from its first query's `first_key` to its last query's `end_key`. `token_masks` adds the masks that come with a batch.
"""

from typing import NamedTuple, TypeVar

import numpy as np
import torch

Positions = TypeVar("Positions", int, np.ndarray, torch.Tensor)

NO_BOUND = 1 << 29  # Further than any key, yet a position plus this still fits 32 bits.


def _at_least(x: Positions, low: Positions | int) -> Positions:
    if isinstance(x, torch.Tensor):
        return x.clamp(min=low)
    return np.maximum(x, low) if isinstance(x, np.ndarray) else max(x, low)


def _at_most(x: Positions, high: int) -> Positions:
    return min(x, high) if isinstance(x, int) else x.clip(max=high)


class Mask(NamedTuple):
    """A query at p sees keys `p - left` to `p + right`, within its own `chunk` if there is one. Causal is right = 0."""

    left: int = NO_BOUND
    right: int = NO_BOUND
    chunk: int = 0

    @property
    def hides_past(self) -> bool:
        """Whether a query's first key can be later than key 0."""
        return self.left < NO_BOUND or self.chunk > 0

    @property
    def hides_future(self) -> bool:
        """Whether a query's keys can end before the sequence does."""
        return self.right < NO_BOUND or self.chunk > 0

    @property
    def is_window(self) -> bool:
        """Whether only the distance from a query to a key matters, so that positions may be counted from anywhere."""
        return not self.chunk

    def first_key(self, position: Positions) -> Positions:
        """The first key that a query sees. It may be negative."""
        back = _at_most(position % self.chunk, self.left) if self.chunk else self.left
        return position - back

    def end_key(self, position: Positions) -> Positions:
        """One past the last key that a query sees. It may be past the sequence's end."""
        ahead = _at_most(self.chunk - position % self.chunk, self.right + 1) if self.chunk else self.right + 1
        return position + ahead

    def first_live_key(self, q_len: Positions, kv_len: Positions) -> Positions:
        """The first key that any of a sequence's queries sees. Memory before it is unused."""
        return _at_least(self.first_key(kv_len - q_len), 0)

    def live_queries(self, q_len: Positions, kv_len: Positions) -> Positions:
        """How many of a sequence's queries see a key. They are its last ones; any before them are fully masked."""
        fully_masked = _at_least(q_len - kv_len - (0 if self.chunk else self.right), 0)  # No chunk spans position 0.
        return (q_len - fully_masked) * (kv_len > 0)

    def max_live_keys(self, q_len: int) -> int:
        """An upper bound on the keys from `first_live_key` to the sequence's end."""
        return (min(self.left, self.chunk - 1) if self.chunk else self.left) + q_len

    def max_keys_seen(self, queries: int) -> int:
        """An upper bound on the keys that so many consecutive queries see, wherever they are in their sequence."""
        return self.max_live_keys(queries) + (min(self.right, self.chunk - 1) if self.chunk else self.right)
