"""What a plan's CUDA graphs have frozen."""

import weakref

import torch

from attnhub.api.forms import Form, bad_slope_rows
from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_SEQS, MAX_TOKENS
from attnhub.core.step import Step
from attnhub.core.tensors import CacheShape


class Captures:
    """No `run` checks a replay, so `update` checks each batch against this."""

    def __init__(self) -> None:
        self.queries: set[int] = set()  # Rows of q per sequence in each captured `run`. Empty until there is one.
        self.steps: list[Step] = []  # A captured `update` uses these steps' memory at every replay.
        self._slope_rows = 0  # The most sequences that a captured `run` has slopes for.
        self._caches: weakref.WeakKeyDictionary[torch.UntypedStorage, CacheShape] = weakref.WeakKeyDictionary()

    def add(self, form: Form, k: torch.Tensor) -> None:
        self.queries.add(form.draft or 1)
        self._slope_rows = max(self._slope_rows, MAX_SEQS if form.slope_rows is None else form.slope_rows)
        if form.traits.spec.kv == "paged":
            self._caches[k.untyped_storage()] = form.cache

    def check(self, step: Step) -> None:
        """Any one of the graphs may be replayed, or none, so only what fits no captured cache is refused."""
        if step.meta.q is None and len(self.queries) > 1:
            raise invalid("batch", "no query lengths", f"them, as graphs hold {sorted(self.queries)} per sequence")
        if step.size > self._slope_rows:
            raise bad_slope_rows(self._slope_rows, step.size)
        if step.meta.masks and (tokens := step.tokens) is not None:
            step.meta.check_masks(tokens, step.max_q_len)
        if caches := list(self._caches.values()):
            step.check_tensors(MAX_TOKENS, max(caches))
