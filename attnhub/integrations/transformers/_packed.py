"""Sequences packed into one row, which `cu_seq_lens_q` and `cu_seq_lens_k` keep apart."""

import threading
from typing import Any

import torch

from attnhub.api.attention import prefill
from attnhub.core.batch import Batch
from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_INDEX
from attnhub.integrations.transformers._band import OPEN, Band, mask_options


def check(q: torch.Tensor, k: torch.Tensor, cu_q: object, cu_k: object, band: Band | None) -> None:
    if cu_q is None or cu_k is None:
        raise invalid("cu_seq_lens_q and cu_seq_lens_k", "only one", "both")
    if q.shape[0] != 1 or k.shape[0] != 1:
        raise invalid("cu_seq_lens_q", f"a batch of {q.shape[0]} rows", "the sequences packed into one row")
    if q.shape[2] != k.shape[2] and (band is None or band.window != OPEN):
        raise invalid("cu_seq_lens_q", f"{q.shape[2]} queries and {k.shape[2]} keys", "no cached keys beside them")


def limits(cu_q: Any, cu_k: Any, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As `Band.limits`: the keys of each query's own sequence."""
    sequence = torch.searchsorted(cu_q.to(q.device), torch.arange(q.shape[2], device=q.device), right=True)
    edges = torch.nn.functional.pad(cu_k.to(q.device), (0, 1), value=MAX_INDEX)
    return edges[sequence - 1][None, :, None], edges[sequence][None, :, None]


def attend(
    step: object, band: Band, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: tuple, options: dict[str, Any]
) -> torch.Tensor:
    """As `Band.attend`. `lengths` is the two offsets and their two bounds."""
    (cu_q, cu_k, max_q_len, max_kv_len), window = lengths, None if band.padded else band.window
    batch = packed_batch(step, cu_q, cu_k, max_q_len, max_kv_len, within=None if window else band)
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return prefill(q, k, v, batch, **mask_options(window or OPEN), **options)[None]


class _Recent(threading.local):
    step: object = None
    batches: dict[tuple[int, int], tuple[Batch, Any, Any]]


_recent = _Recent()


def packed_batch(
    step: object, cu_q: Any, cu_k: Any, max_q_len: Any, max_kv_len: Any, within: Band | None = None
) -> Batch:
    """The batch of these offsets, built once for all layers that pass the same object as `step`."""
    if torch.compiler.is_compiling():
        return _batch(cu_q, cu_k, max_q_len, max_kv_len, within)
    if _recent.step is not step:
        _recent.step, _recent.batches = step, {}
    key = (id(cu_q), id(cu_k))
    if key not in _recent.batches:
        max_q_len, max_kv_len = (None if bound is None else int(bound) for bound in (max_q_len, max_kv_len))
        batch = _batch(cu_q, cu_k, max_q_len, max_kv_len, within)
        _recent.batches[key] = batch, cu_q, cu_k  # Kept alive, so that their ids are not reused.
    return _recent.batches[key][0]


def _batch(cu_q: Any, cu_k: Any, max_q_len: Any, max_kv_len: Any, within: Band | None) -> Batch:
    ranges = None
    if within is not None:  # Its limits count from the start of the row, and ranges from that of each sequence.
        rows = torch.arange(within.queries, device=within.device)
        sequence = torch.searchsorted(cu_q.to(within.device)[1:-1], rows, right=True)
        ranges = torch.cat(within.limits(), -1)[0] - cu_k.to(within.device)[sequence, None]
    return Batch.ragged(
        cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, max_q_len=max_q_len, max_kv_len=max_kv_len, key_ranges=ranges
    )
