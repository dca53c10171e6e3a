"""The checks of a step against its plan and its tensors, as far as the host knows its values."""

from typing import TYPE_CHECKING

import numpy as np

from attnhub.core import token_masks
from attnhub.core.errors import invalid
from attnhub.core.metadata import check_page_rows, check_range, lengths_of, offsets
from attnhub.core.spec import MAX_TOKENS
from attnhub.core.tensors import CacheShape

if TYPE_CHECKING:
    from attnhub.core.step import Step


def check_capacity(step: "Step") -> None:
    """Check the batch against its plan's limits."""
    k, capacity = step.meta.k, step.capacity
    for what, got, limit, name in (
        ("sequences", step.size, capacity.seqs, "max_seqs"),
        ("tokens", step.tokens or 0, capacity.tokens, "max_tokens"),
        ("keys in a sequence", (k.bound or 0) if k.host is None else k.longest, capacity.kv_len, "max_kv_len"),
        ("queries in a sequence", step.max_q_len, step.spec.max_q_len or MAX_TOKENS, "max_q_len"),
    ):
        if got > limit:
            raise invalid("batch", f"{got:,} {what}", f"at most {limit:,} (the plan's {name})")


def check_batch(step: "Step") -> None:
    """Check the batch against the spec and the device."""
    meta, spec = step.meta, step.spec
    if (meta.kv, meta.layout) != (spec.kv, spec.layout):
        raise invalid("batch", f"a {meta.kv} one ({meta.layout})", f"the plan's {spec.kv} ({spec.layout})")
    for name, index in meta.on_device.items():
        if index.device != step.device:
            raise invalid(name, f"a tensor on {index.device}", f"one on {step.device}, or on the host")
    if "page_rows" in meta.on_device and (rows := meta.known("page_rows")) is not None:
        check_page_rows(rows, meta.indices["page_table"])
    if spec.page_size and meta.k.host is not None:
        if meta.table_width is not None:
            room = meta.table_width * spec.page_size
            if meta.k.longest > room:
                check_range("kv_lens", meta.k.host, room, f"page_table's width times {spec.page_size}")
        elif (indptr := meta.known("kv_indptr")) is not None:
            check_range("kv_indptr", indptr, len(meta.indices["kv_indices"]), "the length of kv_indices")
            rooms = lengths_of("kv_indptr", indptr, from_zero=False) * spec.page_size
            check_range("kv_lens", meta.k.host, rooms, f"its pages in kv_indptr times {spec.page_size}")


def check_tensors(step: "Step", q_rows: int, cache: CacheShape) -> None:
    """Check the batch against a call's tensors."""
    meta, k = step.meta, step.meta.k
    if (step.tokens or 0) > q_rows:
        raise invalid("q", f"{q_rows} rows", f"at least the batch's {step.tokens} tokens")
    if meta.masks and (tokens := step.tokens) is not None:
        meta.check_masks(tokens, step.max_q_len)
    if meta.kv == "ragged":
        if k.total > cache.page_size:
            raise invalid("k", f"{cache.page_size} rows", f"at least the {k.total} of {k.name}")
    elif meta.kv == "padded":
        if step.size > cache.pages:
            raise invalid("k", f"{cache.pages} sequences", f"the {step.size} of kv_lens")
        room: int | np.ndarray = cache.page_size
        if (starts := meta.known("kv_starts")) is not None:
            check_range("kv_starts", starts, cache.page_size, "k's slots")
            room = cache.page_size - starts
        if k.host is not None:
            check_range("kv_lens", k.host, room, "k's slots from the sequence's start")
    elif "page_table" in meta.on_device and meta.known("page_table") is None:
        return
    elif (used := step._pages_in_use) is not None and used.size and used.view(np.uint64).max() >= cache.pages:
        name = "kv_indices" if meta.table_width is None else "page_table"
        page = used[used.view(np.uint64) >= cache.pages][0]
        raise invalid(name, f"page {page} among those in use", f"0 to {cache.pages - 1}, as k has {cache.pages}")


def pages_in_use(step: "Step") -> np.ndarray | None:
    """The page numbers that some query reads, if the host can tell."""
    meta, page_size = step.meta, step.spec.page_size
    table, indptr, indices = meta.known("page_table"), meta.known("kv_indptr"), meta.known("kv_indices")
    if (table is None and (indptr is None or indices is None)) or meta.k.host is None or not page_size:
        return None
    mask, knows_q = step.spec.mask, step.tokens is not None
    if (hides_past := mask.hides_past or step.spec.key_ranges) and not knows_q:
        return None
    counts = -(-meta.k.host // page_size)
    firsts: np.ndarray | int = 0
    if step.spec.key_ranges:
        if meta.known("key_ranges") is None:
            return None
        first, end = token_masks.host_live_keys(step, token_masks.host_bounds(step))
        firsts = first // page_size
        counts = -(-end // page_size) - firsts
    elif hides_past:
        firsts = mask.first_live_key(step.host_q_lens, meta.k.host) // page_size
        counts -= firsts
    if knows_q:
        counts = np.where(step.host_q_lens > 0, counts, 0)
    if table is not None:
        if "page_rows" in meta.indices:
            if (rows := meta.known("page_rows")) is None:
                return None
            table = table[rows]
        indices, indptr = table.reshape(-1), np.arange(step.size + 1) * table.shape[1]
    assert indices is not None and indptr is not None
    starts = offsets(counts)
    pages = indices[np.arange(starts[-1]) + np.repeat(indptr[:-1] + firsts - starts[:-1], counts)]
    if step.shared_prefix and not hides_past:  # Otherwise the first entries may be unused, and hold anything.
        _check_prefix(step, indices, indptr)
    return pages


def _check_prefix(step: "Step", indices: np.ndarray, indptr: np.ndarray) -> None:
    assert step.spec.page_size
    rows = np.flatnonzero(step.host_kv_lens >= step.shared_prefix)
    if len(rows):
        pages = indices[indptr[rows, None] + np.arange(step.shared_prefix // step.spec.page_size)]
        if (differs := (pages != pages[0]).any(1)).any():
            got = f"{step.shared_prefix}, but sequences {rows[0]} and {rows[differs.argmax()]} differ there"
            raise invalid("shared_prefix", got, "the same first pages in every sequence")
