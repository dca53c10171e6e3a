"""The flat list of pages that FlashInfer takes. From lengths on the host it is one gather; `Step.csr` takes thirty."""

from typing import NamedTuple

import numpy as np
import torch

from attnhub.core.step import Step, offsets

_MAX_ON_HOST = 1 << 18  # Pages. At a few nanoseconds each, more would take longer than `Step.csr`'s launches.


class Pages(NamedTuple):
    """The pages that some KV lengths fill."""

    counts: np.ndarray
    indptr: np.ndarray
    last_page_len: np.ndarray

    @classmethod
    def of(cls, kv_lens: np.ndarray, page_size: int) -> "Pages":
        counts = (kv_lens + (page_size - 1)) // page_size
        return cls(counts=counts, indptr=offsets(counts), last_page_len=kv_lens - (counts - 1) * page_size)


def page_indices(step: Step, pages: Pages | None = None) -> torch.Tensor:
    """Each sequence's pages, one after another. An unused entry of the caller's is never among them.

    `pages` are those of the step's own KV lengths, if they are at hand.
    """
    page_size, mask = step.spec.page_size, step.spec.mask
    assert page_size
    if not step.size:
        return torch.empty(0, dtype=torch.int32, device=step.device)
    counts, before, _ = pages or Pages.of(step.host_kv_lens, page_size)
    indices, indptr, row_stride, extent = step.page_map
    starts = np.arange(step.size + 1) * row_stride if indptr is None else step.meta.known("kv_indptr")
    idle = not step.uniform_q and counts[step.host_q_lens == 0].any()  # Such a sequence's entries may be anything.
    if starts is None or idle or not 0 < before[-1] <= _MAX_ON_HOST:
        return step.csr.indices
    entries = (starts - before)[:-1].repeat(counts)
    entries += np.arange(len(entries))
    if mask.hides_past:  # An entry left of the window repeats the first one in use.
        first = starts[:-1] + mask.first_live_key(step.host_q_lens, step.host_kv_lens) // page_size
        np.maximum(entries, first.repeat(counts), out=entries)
    if indptr is None:
        indices = indices.as_strided(((step.size - 1) * row_stride + extent,), (1,))
    return indices.index_select(0, step.upload(entries))
