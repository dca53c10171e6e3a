"""Attention over a cache that is a new, longer tensor at every step, as transformers' dynamic cache is."""

from collections.abc import Callable

import torch

from attnhub.core.spec import Spec
from attnhub.core.step import Step
from attnhub.kernels.attention.launcher import Attention, Result, sequences_of
from attnhub.kernels.attention.params import CacheStrides, Params, RowStrides
from attnhub.kernels.attention.passes import Bounds
from attnhub.kernels.attention.variant import Variant

Strides = tuple[int, ...]


class Growing:
    """A plan for sequences of equal lengths that fill a padded cache. It serves one stream.

    Only the two lengths and the strides differ between steps, so a step needs no batch and no choice of kernel.
    """

    def __init__(self, spec: Spec, variant: Variant, params: Params, step: Step) -> None:
        """`step` is one such step, and becomes this object's own."""
        self.lengths = (0, 0)
        self._params, self._kv_lens, self._sequences = params, step.kv_lens, sequences_of(spec, step)
        self._attention = Attention(spec, variant, step.device, graph=False)

    def resize(self, queries: int, keys: int, q: Strides, k: Strides, v: Strides) -> Callable[..., Result]:
        """Plan a step, and return its launch, which is right for as long as `lengths` is `(queries, keys)`.

        The strides are those of `[B, H, tokens, D]` tensors, and must give the same `Variant` as the first step's.
        """
        params, sequences = self._params, self._sequences
        size, tokens = sequences.size, sequences.size * queries
        if self.lengths != (queries, keys):
            self.lengths, live = (0, 0), min(keys, params.mask.max_live_keys(queries))
            torch.fill_(self._kv_lens, keys)
            if queries != sequences.q_len:
                sequences = sequences._replace(q_len=queries, max_tokens=tokens)
            bounds = Bounds(
                seqs=size,
                tokens=tokens,
                q_len=queries,
                keys=live,
                even=True,
                mean_keys=live,
                least_q_len=queries,
                host_bound=True,
            )
            self._attention.plan(sequences, bounds)
            self.lengths = (queries, keys)
        return self._attention.bind(
            params._replace(
                q=RowStrides(token=q[0 if queries == 1 else 2], head=q[1], dim=q[3]),
                k=CacheStrides(page=k[0], token=k[2], head=k[1], block=0, dim=k[3]),
                v=CacheStrides(page=v[0], token=v[2], head=v[1], block=0, dim=v[3]),
                q_rows=tokens,
                page_size=keys,
            )
        )
