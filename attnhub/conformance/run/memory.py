"""Keeps the cases that need gigabytes of a GPU from running at once, in any process of this user."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import filelock
import torch

from attnhub.conformance.cases.cache_case import RopePaddedCase, WriteCase
from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.placement import geometry, pool_pages
from attnhub.conformance.cases.sparse_case import SparseCase
from attnhub.conformance.cases.suite import AnyCase

_LARGE = 2 << 30


def small_twin(case: AnyCase, device: torch.device) -> AnyCase | None:
    """If `case` is large, a small one that needs the same kernels: run first, it keeps a compiler out of the turn."""
    if device.type != "cuda":
        return None
    if isinstance(case, WriteCase | SparseCase):
        return case.but(far=0) if case.far else None
    if isinstance(case, RopePaddedCase):
        row = max(case.groups, 1) * case.kv_heads * case.head_dim * case.dtype.itemsize
        large = 2 * len(case.kv_lens) * case.padding * row > _LARGE
        return case.but(q_lens=(2, 1, 1), kv_lens=(87, 33, 5), padding=87) if large else None
    if isinstance(case, Case) and _is_large(case, device):
        q_lens, kv_lens = (tuple(min(n, 300) for n in lengths[:99]) for lengths in (case.queries, case.keys))
        return case.but(pool=0, far=0, q_lens=q_lens, kv_lens=kv_lens)
    return None


def _is_large(case: Case, device: torch.device) -> bool:
    spec = case.spec
    pool = pool_pages(case, device) * geometry(case).page_bytes
    keys = sum(case.keys) * spec.kv_heads * (spec.head_dim + spec.value_dim) * 3 * spec.kv_dtype.itemsize
    answers = sum(case.queries) * spec.q_heads * spec.value_dim * 4 * 8  # Several float64 copies.
    return bool(case.far) or pool + keys + answers > _LARGE


@contextlib.contextmanager
def turn(device: torch.device) -> Iterator[None]:
    user = os.getuid() if hasattr(os, "getuid") else 0
    with filelock.FileLock(os.path.join(tempfile.gettempdir(), f"attnhub-{user}-gpu{device.index}.lock")):
        try:
            yield
        finally:
            torch.cuda.empty_cache()
