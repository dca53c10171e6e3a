"""The kernel that keeps a work list up to date with the caller's length tensors. One CTA runs before each layer.

The host cannot tell that a device tensor has changed: an inference tensor has no version counter, and neither a custom
kernel nor a graph's replay advances one. So this compares the lengths with the copy from which the list was built, and
runs the scheduler only if they differ. Nothing in the list depends on the page table's entries, since no pages are
shared.
"""

import functools
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnhub.core.mask import Mask
from attnhub.core.spec import MAX_INDEX
from attnhub.kernels import launch
from attnhub.kernels.attention import program, scheduler, work_list
from attnhub.kernels.attention.prefixes import PrefixPolicy
from attnhub.kernels.attention.q_tiles import BLOCK, Policy, Scratch, Sequences, Tiling
from attnhub.kernels.attention.work_list import WorkList
from attnhub.kernels.evidence import H100

EVIDENCE = H100._replace(releases=("3.6",))  # `verify`, which ran under the others, does not launch it.
_NO_END = tl.constexpr(MAX_INDEX)


class Given(NamedTuple):
    """The caller's tensors, int32 and dense. One that the call lacks is not read."""

    cu_seqlens_q: Any
    keys: Any  # `cu_seqlens_k` or `cache_seqlens`.
    leftpad: Any
    table: Any


class Reading(NamedTuple):
    """How to read them."""

    has_keys: Any
    cumulative: Any
    cached: Any  # This and the next three are as in `Sizes`.
    new: Any
    capacity: Any
    query_step: Any
    cache_rows: Any  # Of a page, or of a sequence in a padded cache.
    rotated_queries: Any  # The tokens that need an entry in `q_positions`.


class Written(NamedTuple):
    """As in `Places`."""

    slots: Any
    positions: Any
    q_positions: Any


@triton.jit
def _copy(at: tl.tensor, values: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Store `values`, and return 1 if that changes anything."""
    changed = tl.max((live & (tl.load(at, mask=live, other=0) != values)).to(tl.int32), 0)
    tl.debug_barrier()  # Two threads may hold one element.
    tl.store(at, values, mask=live)
    return changed


@triton.jit
def _cached(given: Given, reading: Reading, seq: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(given.keys + seq, mask=live & (reading.has_keys != 0), other=0) + reading.cached


@triton.jit
def _copy_lengths(given: Given, reading: Reading, seqs: Sequences) -> tl.tensor:
    """`seqs.bases` gets the offsets of packed keys, or else the left padding."""
    changed = tl.zeros([], tl.int32)
    for start in range(0, seqs.size + 1, BLOCK):
        seq = start + tl.arange(0, BLOCK)
        live, has_offset = seq < seqs.size, (seq <= seqs.size) & (seqs.q_len <= 0)
        offset = tl.load(given.cu_seqlens_q + seq, mask=has_offset, other=0)
        cached = _cached(given, reading, seq, live)
        end = tl.load(given.keys + seq + 1, mask=live & (reading.cumulative != 0), other=0)
        leftpad = tl.load(given.leftpad + seq, mask=live & (seqs.has_key_ranges != 0), other=0)
        kv_len = tl.where(reading.cumulative != 0, end - cached, cached + reading.new)
        changed |= _copy(seqs.cu_seqlens_q + seq, offset, has_offset)
        changed |= _copy(seqs.kv_lens + seq, kv_len, live)
        changed |= _copy(seqs.bases + seq, tl.where(reading.cumulative != 0, cached, leftpad), live)
    return changed


@triton.jit
def _write_places(given: Given, reading: Reading, written: Written, seqs: Sequences) -> None:
    """The slots depend on the page table, which is not compared, so they are written for every layer."""
    for start in range(0, seqs.size * reading.new, BLOCK):
        token = start + tl.arange(0, BLOCK)
        seq, live = token // reading.new, token < seqs.size * reading.new
        position = _cached(given, reading, seq, live) + token % reading.new
        inside = live & (position >= 0) & (position < reading.capacity)
        entry = given.table + seq * seqs.row_stride + position // reading.cache_rows
        page = tl.where(seqs.page_size > 0, tl.load(entry, mask=inside & (seqs.page_size > 0), other=0), seq)
        slot = page.to(tl.int64) * reading.cache_rows + position % reading.cache_rows
        tl.store(written.slots + token, tl.where(inside, slot, -1), mask=live)
        tl.store(written.positions + token, position.to(tl.int64), mask=live)
    for start in range(0, reading.rotated_queries, BLOCK):
        token = start + tl.arange(0, BLOCK)
        live = token < reading.rotated_queries
        position = _cached(given, reading, token // seqs.q_len, live) + token % seqs.q_len * reading.query_step
        tl.store(written.q_positions + token, position.to(tl.int64), mask=live)


@triton.jit
def _write_ranges(given: Given, seqs: Sequences) -> None:
    for start in range(0, seqs.max_tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        live = token < seqs.max_tokens
        tl.store(seqs.key_ranges + 2 * token, tl.load(given.leftpad + token // seqs.q_len, mask=live), mask=live)
        tl.store(seqs.key_ranges + 2 * token + 1, _NO_END, mask=live)


@triton.jit
def refresh(
    given: Given,
    stale: tl.tensor,
    reading: Reading,
    written: Written,
    seqs: Sequences,
    mask: Mask,
    tiling: Tiling,
    policy: Policy,
    sharing: PrefixPolicy,
    work: WorkList,
    scratch: Scratch,
) -> None:
    """`stale` says that the list must be built in any case. The arguments from `seqs` on are the scheduler's."""
    changed = _copy_lengths(given, reading, seqs) | stale
    _write_places(given, reading, written, seqs)
    if changed != 0:
        if seqs.has_key_ranges != 0:
            _write_ranges(given, seqs)
        tl.debug_barrier()
        scheduler.schedule(seqs, mask, tiling, policy, sharing, work, scratch)
    tl.debug_barrier()
    work_list.write_address(work, work_list.PAGE_MAP, given.table)
    # As in the scheduler: under PDL the attention kernel reads the list before its `gdc_wait`.
    tl.debug_barrier()
    tl.atomic_xchg(work.header + work_list.FINISHED_CTAS, 0, sem="release")


@functools.cache
def start(target: launch.Target) -> Future[launch.Compiled]:
    """One compiled kernel serves every call."""
    given = Given._make([launch.pointer(torch.int32)] * len(Given._fields))
    written = Written._make([launch.pointer(torch.int64)] * len(Written._fields))
    reading, *settings = map(program.integers, (Reading, Tiling, Policy, PrefixPolicy))
    args = (given, 0, reading, written, program.SEQUENCES, Mask(), *settings, program.WORK_LIST, program.SCRATCH)
    return launch.start(refresh, args, target, num_warps=BLOCK.value // 32)
