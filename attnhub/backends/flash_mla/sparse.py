"""`sparse` on FlashMLA's kernel for a bfloat16 cache, which takes one list of rows for each token."""

import math

import torch
from torch.nn.functional import pad

from attnhub.backends.base import Result
from attnhub.backends.common import caches, lists
from attnhub.backends.flash_mla.library import LATENT, Build
from attnhub.core.chosen import Chosen
from attnhub.core.errors import Unsupported
from attnhub.core.spec import MAX_INDEX, Spec
from attnhub.core.tensors import Extras

_HEADS = 64  # It takes one or two tiles of this many heads.
_ENTRIES = 128  # A list's length is a multiple of this.


class Sparse:
    """The launch for one signature. It holds no tensor."""

    def __init__(self, build: Build, spec: Spec, k: torch.Tensor, chosen: Chosen) -> None:
        self._build, self._spec, self._spare_heads = build, spec, -spec.q_heads % _HEADS
        cache = k[None] if spec.kv == "ragged" else caches.as_nhd(k, spec.layout)
        self._pages, self._page_size = cache.shape[:2]
        # The kernel has one stride. With one that divides both of the cache's, every slot is a row of its view.
        stride = math.gcd(*cache.stride()[:2])
        self._page_step, self._slot_step = cache.stride(0) // stride, cache.stride(1) // stride
        rows = (self._pages - 1) * self._page_step + (self._page_size - 1) * self._slot_step + 1
        self._view = (rows, 1, spec.head_dim), (stride, stride, 1)
        tokens, _, entries = chosen.indices.shape
        self._keys = entries * chosen.block_size
        if max(rows, stride, tokens * max(self._keys + _ENTRIES, chosen.indices.stride(0))) > MAX_INDEX:
            raise Unsupported(
                "flash_mla numbers the cache's rows and the lists' entries in 32 bits. Use another backend"
            )
        slots_are_rows = (self._page_step, self._slot_step) == (self._page_size, 1)
        self._as_given = chosen.step is None and slots_are_rows and chosen.indices.dtype == torch.int32

    def _rows(self, q: torch.Tensor, chosen: Chosen) -> torch.Tensor:
        """The lists as rows of the view, and -1 for what is skipped."""
        indices, counts, block_size, step = chosen
        tokens = lists.tokens_of(step, q, self._pages * self._page_size)
        keys, live = lists.keys_of(indices[:, 0], counts, block_size, tokens.end, range(self._keys))
        page, slot = lists.locate(self._spec, step, tokens.seq, keys, self._page_size)
        live &= (page >= 0) & (page < self._pages) & (slot >= 0) & (slot < self._page_size)
        return (page * self._page_step + slot * self._slot_step).masked_fill_(~live, -1).int()[:, None]

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras, chosen: Chosen
    ) -> Result:
        spec, counts = self._spec, None
        rows = chosen.indices if self._as_given else self._rows(q, chosen)
        if self._as_given and chosen.counts is not None:
            counts = chosen.counts.clamp(0, self._keys).int()
        if self._keys % _ENTRIES:
            rows = pad(rows, (0, -self._keys % _ENTRIES), value=-1)
        sinks = all_sinks = None if extras.sinks is None else extras.sinks.float()
        if self._spare_heads:
            q = pad(q, (0, 0, 0, self._spare_heads))
            all_sinks = None if sinks is None else pad(sinks, (0, self._spare_heads))
        cache = k.as_strided(*self._view)
        result, _, lse = self._build.sparse(q, cache, rows, spec.softmax_scale, LATENT, all_sinks, counts)
        if self._spare_heads:
            result = out.copy_(result[:, : spec.q_heads])
        if not spec.return_lse:
            return result, None
        # Its LSE is +inf for a query with no key, and leaves the sink out.
        lse = lse[:, : spec.q_heads] * self._build.sparse_lse_unit
        lse.masked_fill_(lse == torch.inf, -torch.inf)
        return result, lse if sinks is None else lse.logaddexp(sinks)
