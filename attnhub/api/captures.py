"""What a plan's CUDA graphs have frozen."""

import weakref

import torch

from attnhub.api.forms import Form
from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_TOKENS
from attnhub.core.step import Step
from attnhub.core.tensors import CacheShape


class Captures:
    """No `run` checks a replay, so `update` checks each batch against this."""

    def __init__(self) -> None:
        self.queries: set[int] = set()  # Rows of q per sequence in each captured `run`. Empty until there is one.
        self.steps: list[Step] = []  # A captured `update` uses these steps' memory at every replay.
        self._caches: weakref.WeakKeyDictionary[torch.UntypedStorage, CacheShape] = weakref.WeakKeyDictionary()

    def add(self, form: Form, k: torch.Tensor) -> None:
        self.queries.add(form.draft or 1)
        if form.traits.spec.kv == "paged":
            self._caches[k.untyped_storage()] = form.cache

    def check(self, step: Step) -> None:
        """Any one of the graphs may be replayed, or none, so only what fits no captured cache is refused."""
        if step.meta.q is None and len(self.queries) > 1:
            raise invalid("batch", "no query lengths", f"them, as graphs hold {sorted(self.queries)} per sequence")
        if caches := list(self._caches.values()):
            step.check_tensors(MAX_TOKENS, max(caches))
