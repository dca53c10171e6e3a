"""The tiny tensors and batches that `Plan.warmup` runs."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from attnhub.core import tensors
from attnhub.core.batch import Batch
from attnhub.core.metadata import Metadata
from attnhub.core.spec import Spec
from attnhub.core.step import Capacity, Step

TOKENS = 16
_KINDS = (
    "decode/small",
    "decode/large",
    "decode/skewed",
    "prefill/small",
    "prefill/large",
    "mixed/small",
    "mixed/large",
)


class _Sample(Step):
    """A tiny step that gets the backend of a real one of its `kind`."""

    kind = ""

    @property
    def uniform_q(self) -> int | None:
        return super().uniform_q if self.kind.startswith("decode") else None


def zeros(
    spec: Spec, device: torch.device, rows: int, seqs: int, value_in_key: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Contiguous q, k and v for `spec`."""
    heads, page = spec.kv_heads, spec.page_size or TOKENS
    if spec.layout == "blocked":
        x = math.gcd(spec.head_dim, 16 // spec.kv_dtype.itemsize)
        shapes = [(1, heads, spec.head_dim // x, page, x), (1, heads, spec.value_dim, page)]
    else:
        lead = {"ragged": (page,), "padded": (seqs, page), "paged": (1, page)}[spec.kv]
        lead = (1, heads, page) if spec.layout == "HND" else (*lead, heads)
        shapes = [(*lead, spec.head_dim), (*lead, spec.value_dim)]
    k, v = (torch.zeros(shape, dtype=spec.kv_dtype, device=device) for shape in shapes)
    q = torch.zeros(rows, spec.q_heads, spec.head_dim, dtype=spec.dtype, device=device)
    return q, k, k[..., : spec.value_dim] if value_in_key and spec.layout != "blocked" else v


def _one_sequence(spec: Spec, queries: int, keys: int) -> Metadata:
    given: dict[str, Any] = {
        "q_lens": [queries],
        "kv_lens": [keys],
        "key_ranges": [[0, keys]] * queries if spec.key_ranges else None,
        "tree_mask": [-1] * queries if spec.tree_mask else None,
    }
    if spec.page_size:
        given |= {"page_table": [[0] * -(-keys // spec.page_size)], "layout": spec.layout}
    return getattr(Batch, spec.kv)(**given)._meta


def steps(spec: Spec, capacity: Capacity, q: torch.Tensor, cache: tensors.CacheShape) -> Iterator[Step]:
    """A step of one sequence, at the cache's start, for each kind of batch that may come."""
    most = min(TOKENS, q.shape[:-2].numel(), capacity.tokens, spec.max_q_len or TOKENS)
    keys = min(TOKENS, capacity.kv_len, TOKENS if spec.page_size else cache.page_size)
    for kind in _KINDS:
        decode = kind.startswith("decode")
        if decode or most > 8:
            queries = q.shape[1] if q.ndim == 4 else min(most, 1) if decode else most
            step = _Sample(_one_sequence(spec, queries, keys), spec, q.device, capacity, 1)
            step.kind = kind
            yield step
