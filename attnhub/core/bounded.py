"""A cache of bounded size, for values that `functools.lru_cache` cannot compute from their keys."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(OrderedDict[K, V]):
    """A dict that evicts its oldest entry when `put` overfills it. Look-ups are a dict's, and need no lock."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def put(self, key: K, value: V) -> V:
        """Store `value` as the newest entry, and return it."""
        size = len(self)
        try:
            self[key] = value
            if len(self) == size:  # A new key is at the end already.
                self.move_to_end(key)
            while len(self) > self._limit:
                self.popitem(last=False)
        except KeyError:  # Another thread has evicted the entry, or cleared the table.
            pass
        return value
