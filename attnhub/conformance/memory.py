"""Keeps the cases that need gigabytes of a GPU from running at once, in any process of this user."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import filelock
import torch

from attnhub.conformance.case import Case
from attnhub.conformance.placement import geometry, pool_pages

_LARGE = 2 << 30


def is_large(case: Case, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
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
