"""Copies a batch's rows of `req_to_token`, each only as far as its length on the device reaches.

A few CTAs share each row and take its blocks in turn, so the cost follows the tokens and not the context length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_BLOCK = 2048
_CTAS_PER_ROW = 8
_ARGUMENTS = (
    *("table", "kv_lens", "req_to_token", "rows", "seq_lens", "mapping"),
    *("extra", "branches", "branch_stride", "width", "source_stride"),
)


class Branches(NamedTuple):
    """A drafter decodes `number` branches per request. Its row continues with `stride` slots for each."""

    number: int = 1
    stride: int = 0


@triton.jit(do_not_specialize=_ARGUMENTS)  # No value or alignment starts a compile.
def _gather_kernel(
    table: tl.tensor,
    kv_lens: tl.tensor,
    req_to_token: tl.tensor,
    rows: tl.tensor,
    seq_lens: tl.tensor,
    mapping: tl.tensor,
    extra: tl.int32,
    branches: tl.int32,
    branch_stride: tl.int32,
    width: tl.int32,
    source_stride: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    request, skipped = seq // branches, seq % branches * branch_stride
    seq_len = tl.load(seq_lens + request).to(tl.int32)
    kv_len = tl.minimum(seq_len + extra, width)
    if tl.program_id(1) == 0:
        tl.store(kv_lens + seq, kv_len)
    source = req_to_token + tl.load(rows + request).to(tl.int64) * source_stride
    target = table + seq.to(tl.int64) * width
    for start in range(tl.program_id(1) * BLOCK, kv_len, tl.num_programs(1) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        slots = tl.load(source + at, at < kv_len, other=-1)
        if skipped > 0:
            own = (at >= seq_len) & (at < kv_len) & (at + skipped < source_stride)
            slots = tl.where(own, tl.load(source + at + skipped, own), slots)
        if mapping is not None:
            slots = tl.load(mapping + slots, slots >= 0, other=-1).to(tl.int32)
        tl.store(target + at, slots, at < kv_len)


def gather(
    table: torch.Tensor,
    kv_lens: torch.Tensor,
    req_to_token: torch.Tensor,
    rows: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    extra: int,
    mapping: torch.Tensor | None,
    branches: Branches,
) -> None:
    """Set `kv_lens[b]` to `seq_lens[b] + extra`, and that many entries of `table[b]` from `req_to_token[rows[b]]`.

    `table` is contiguous. With a `mapping`, it gets `mapping[slot]` for each slot. With several `branches`, each
    request gets that many rows, which differ in their `extra` entries.
    """
    seqs, width = len(rows) * branches.number, table.shape[1]
    if table.is_cuda:
        tensors = (table, kv_lens, req_to_token, rows, seq_lens, mapping)
        _gather_kernel[seqs, _CTAS_PER_ROW](*tensors, extra, *branches, width, req_to_token.stride(0), _BLOCK)
    else:
        rows, seq_lens = rows.repeat_interleave(branches.number), seq_lens.repeat_interleave(branches.number)
        at, skipped = torch.arange(width), torch.arange(seqs)[:, None] % branches.number * branches.stride
        columns = torch.where(at < seq_lens[:, None], at, at + skipped).clamp(max=req_to_token.shape[1] - 1)
        slots = req_to_token[rows[:, None], columns]
        table[:seqs] = slots if mapping is None else mapping[slots]
        kv_lens[:seqs] = (seq_lens + extra).clamp(max=width)
