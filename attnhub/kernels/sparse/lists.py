"""What the sparse kernels work on, and how they turn a query's list into rows of the cache.

A *task* is one token, one tile of the query heads of one head slice, and one split of the token's list. Nothing is
planned: all of that follows from its number. Nothing here makes a tensor from scratch, so Gluon can call it too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.attention import kv
from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.attention.q_tiles import Sequences, first_token, read_sequence
from attnhub.kernels.attention.rows import Rows, store_split_acc, store_split_stats


class Lists(NamedTuple):
    indices: Any
    counts: Any  # Or None.
    token_stride: Any
    head_stride: Any  # 0 if all KV heads have the same list.
    length: Any
    splits: Any
    tasks: Any


class Task(NamedTuple):
    token: Any
    head_slice: Any
    kv_head: Any
    first_head: Any  # Among the KV head's query heads.
    split: Any
    entries: Any  # The list.
    # With a batch, the query's sequence as `kv` takes it, and the end of the keys that it may see.
    seq: Any
    base: Any
    key_start: Any
    key_end: Any


@triton.jit
def _find_sequence(seqs: Sequences, token: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before `token`, by a search that probes at all `offsets` at once."""
    seq, span = token * 0, seqs.size
    if seqs.q_len > 0:
        seq, span = token // seqs.q_len, 1
    while span > 1:
        span = tl.cdiv(span, offsets.shape[0])
        probes = seq + offsets * span
        started = (probes < seqs.size) & (first_token(seqs, probes, probes < seqs.size) <= token)
        seq = tl.max(tl.where(started, probes, seq), 0)
    return seq


@triton.jit
def find_task(number: tl.tensor, lists: Lists, C: tl.constexpr) -> Task:
    """All but its sequence. The head tiles of one token are neighbours, so they meet in L2."""
    head_tiles: tl.constexpr = (C.group + C.tile_rows - 1) // C.tile_rows
    rest = number // head_tiles
    head_slice, rest = rest % C.head_slices, rest // C.head_slices
    token, kv_head = rest // lists.splits, head_slice // C.value_tiles
    return Task(
        token=token,
        head_slice=head_slice,
        kv_head=kv_head,
        first_head=number % head_tiles * C.tile_rows,
        split=rest % lists.splits,
        entries=lists.indices + token.to(tl.int64) * lists.token_stride + kv_head.to(tl.int64) * lists.head_stride,
        seq=0,
        base=0,
        key_start=0,
        key_end=0,
    )


@triton.jit
def with_sequence(task: Task, seqs: Sequences, offsets: tl.tensor, C: tl.constexpr) -> Task:
    if C.positions:
        seq = _find_sequence(seqs, task.token, offsets)
        sequence = read_sequence(seqs, seq, seq < seqs.size)
        query = task.token - sequence.q_start
        key_end = tl.minimum(sequence.kv_len - sequence.q_len + query + 1, sequence.kv_end)
        task = Task(*task[:6], seq, sequence.base, 0, tl.where((query >= 0) & (query < sequence.q_len), key_end, 0))
    return task


@triton.jit
def read_keys(task: Task, places: tl.tensor, end: tl.tensor, params: Params, C: tl.constexpr) -> tl.tensor:
    """The slot or position at each of `places` before `end`, or -1 for none. A block takes `C.block_size` places."""
    entries = tl.load(task.entries + places.to(tl.uint32) // C.block_size, mask=places < end, other=-1)
    if C.positions:
        key_end = kv.item_keys(task, params, C).end
        exists = (entries >= 0) & (entries < tl.cdiv(key_end, C.block_size))
        keys = entries.to(tl.int32) * C.block_size + (places.to(tl.uint32) % C.block_size).to(tl.int32)
        keys = tl.where(exists & (keys < key_end), keys, -1)
    else:
        slots = params.pages.to(tl.int64) * C.page_size
        keys = tl.where((entries >= 0) & (entries < slots), entries, -1)
    return keys


@triton.jit
def list_end(task: Task, lists: Lists, params: Params, offsets: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """One past the list's last place that has a key. Many lists end in padding."""
    count = lists.length
    if lists.counts is not None:
        count = tl.minimum(tl.maximum(tl.load(lists.counts + task.token), 0), count).to(tl.int32)
    used = count * 0
    for first in range(0, count, offsets.shape[0]):
        entry = first + offsets
        keys = read_keys(task, tl.minimum(entry, count) * C.block_size, count * C.block_size, params, C)
        used = tl.max(tl.where(keys >= 0, entry + 1, used), 0)
    return used * C.block_size


@triton.jit
def split_places(task: Task, end: tl.tensor, lists: Lists, C: tl.constexpr) -> tuple:
    """The task's first place in a list with this `end`, and its own end."""
    per_split = tl.cdiv(tl.cdiv(end, C.tile_keys), lists.splits) * C.tile_keys
    return task.split * per_split, tl.minimum((task.split + 1) * per_split, end)


@triton.jit
def find_pages(task: Task, keys: tl.tensor, seqs: Sequences, params: Params, C: tl.constexpr) -> tl.tensor:
    if C.positions:
        pages = kv.find_pages(task, keys, keys >= 0, params, seqs.page_map, C)
    else:
        pages = (tl.maximum(keys, 0) // C.page_size).to(tl.int32)
    return pages


@triton.jit
def key_rows(
    task: Task, pages: tl.tensor, keys: tl.tensor, cache: tl.tensor, strides: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """A pointer to each key's row in K or V."""
    if keys.dtype == tl.int64:
        keys %= C.page_size
    return cache + kv.key_offsets(task, task.kv_head, pages, keys, strides, C)


@triton.jit
def locate(task: Task, offsets: tl.tensor, C: tl.constexpr) -> Rows:
    head = task.first_head + offsets
    return Rows(
        token=(offsets * 0 + task.token).to(tl.int64),
        head=task.kv_head * C.group + tl.minimum(head, C.group - 1),
        position=offsets,
        live=(offsets < C.tile_rows) & (head < C.group),
    )


@triton.jit
def partial_row(rows: Rows, value_tile: tl.tensor, split: tl.tensor, lists: Lists, C: tl.constexpr) -> tl.tensor:
    """Where a split's result is in the workspace. A row's splits follow each other."""
    return ((rows.token.to(tl.int32) * C.q_heads + rows.head) * C.value_tiles + value_tile) * lists.splits + split


@triton.jit
def store_partial_stats(
    row_max: tl.tensor, row_sum: tl.tensor, rows: Rows, task: Task, tensors: Tensors, lists: Lists, C: tl.constexpr
) -> None:
    at = partial_row(rows, task.head_slice % C.value_tiles, task.split, lists, C)
    store_split_stats(row_max, row_sum, at, rows.live, tensors)


@triton.jit
def store_partial_acc(
    acc: tl.tensor, rows: Rows, columns: tl.tensor, task: Task, tensors: Tensors, lists: Lists, C: tl.constexpr
) -> None:
    at = partial_row(rows, task.head_slice % C.value_tiles, task.split, lists, C)
    store_split_acc(acc, at, rows.live, columns, tensors, C)
