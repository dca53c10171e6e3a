"""From the lists of `sparse` to rows of the cache, with torch's operators. Nothing is read back from the device."""

from typing import NamedTuple

import torch

from attnhub.core.spec import Spec
from attnhub.core.step import Step


class Tokens(NamedTuple):
    """Of each row of q, int64 `[tokens, 1]`."""

    seq: torch.Tensor
    end: torch.Tensor  # One past the last key that it may see.


def tokens_of(step: Step | None, q: torch.Tensor, slots: int) -> Tokens:
    rows = torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]
    if step is None:
        return Tokens(seq=rows.long(), end=torch.full_like(rows, slots, dtype=torch.int64))
    seq = (torch.searchsorted(step.cu_seqlens_q, rows, right=True) - 1).clamp_(0, step.size - 1)
    to_end = step.cu_seqlens_q[seq + 1].long() - rows
    return Tokens(seq=seq, end=(step.kv_lens[seq] - to_end + 1).masked_fill_(to_end <= 0, 0))


def locate(
    spec: Spec, step: Step | None, seq: torch.Tensor, keys: torch.Tensor, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each key's page, and its row there. Bad device values may put either outside the cache."""
    if step is None:
        return keys // page_size, keys % page_size
    if spec.kv == "ragged":
        return torch.zeros_like(keys), keys + step.cu_seqlens_k[seq]
    if spec.kv == "padded":
        return seq.expand_as(keys), keys if step.kv_starts is None else keys + step.kv_starts[seq]
    table, indptr, _, extent = step.page_map
    column = keys // page_size if indptr is None else keys // page_size + indptr[seq]
    column = column.clamp_(0, extent - 1)
    return (table[seq, column] if indptr is None else table[column]).long(), keys % page_size


def keys_of(
    entries: torch.Tensor, counts: torch.Tensor | None, block_size: int, end: torch.Tensor, columns: range
) -> tuple[torch.Tensor, torch.Tensor]:
    """Some columns of the lists with their blocks spelt out: the keys, which are 0 where skipped, and which count."""
    at = torch.arange(columns.start, columns.stop, device=entries.device)
    entry = entries[:, at // block_size].long()
    keys = entry * block_size + at % block_size
    live = (entry >= 0) & (entry < end) & (keys < end)  # The second test catches a product that overflowed.
    if counts is not None:
        live &= at // block_size < counts[:, None]
    return keys.masked_fill_(~live, 0), live
