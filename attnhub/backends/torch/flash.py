"""The FlashAttention 2 inside torch's CUDA builds, called directly.

SDPA is avoided because it may pick cuDNN, which compiles for each new length. A ragged or padded cache is read in
place. Otherwise the live keys of a few sequences at a time are gathered.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from attnhub.backends.torch.layer import LayerArgs
from attnhub.backends.torch.matmul import prescaled
from attnhub.backends.torch.memory import CacheRows
from attnhub.backends.torch.schedule import Spans, locate
from attnhub.core import tensors
from attnhub.core.hardware import Hardware
from attnhub.core.spec import MAX_INDEX, Spec
from attnhub.core.step import Step, offsets

_MAX_GATHER = 1 << 24  # Elements of K gathered at once (32 MB), unless one sequence's q alone is larger.
_MAX_SEQS = 65_535  # The kernel's grid has the batch on an axis of this size.
_KEYWORDS = {"scale", "window_size_left", "window_size_right", "seqused_k"}

Operator = Callable[..., tuple[torch.Tensor, ...]]


class _FlashCall(NamedTuple):
    """One call of the operator, for consecutive sequences."""

    seqs: slice
    rows: slice
    keys: int
    max_q: int
    max_k: int


def operator() -> Operator | None:
    """The operator. It is private, so a release may lack it or one of its arguments."""
    try:
        found = torch.ops.aten._flash_attention_forward.default
        return found if {argument.name for argument in found._schema.arguments} >= _KEYWORDS else None
    except AttributeError:
        return None


def fits(spec: Spec, hardware: Hardware) -> bool:
    shape = spec.head_dim == spec.value_dim and spec.head_dim <= 256 and not spec.head_dim % 8
    options = not (spec.softcap or spec.alibi or spec.batch_invariant)  # torch compiles the first two out.
    built = hardware.sm >= 80 and (not hardware.present or torch.backends.cuda.is_flash_attention_available())
    # Only a window can be given to it, and its keys start at the first live one, not at position 0.
    window = spec.mask.is_window and not (spec.key_ranges or spec.tree_mask)
    return built and shape and options and window and spec.dtype != torch.float32


class Flash:
    """One step. `rest` holds the sequences that are too long to gather, which `run` leaves out unless `in_place`."""

    def __init__(self, forward: Operator, step: Step, spans: Spans) -> None:
        spec, self._forward = step.spec, forward
        self._step, self._spans, self._rows = step, spans, offsets(step.host_q_lens)
        room = _MAX_GATHER // (spec.kv_heads * spec.head_dim)
        too_long = spans.keys > np.maximum(room, spans.queries * spec.group)
        self.rest = spans._replace(queries=spans.queries * too_long)
        self._in_place = [self._call(at, min(at + _MAX_SEQS, step.size)) for at in range(0, step.size, _MAX_SEQS)]
        self._gathered = []
        ends, stops, at = offsets(spans.keys), np.append(np.flatnonzero(too_long), step.size), 0
        while at < step.size:
            end = max(int(ends.searchsorted(ends[at] + room, "right")) - 1, at + 1)
            end = min(end, at + _MAX_SEQS, int(stops[stops.searchsorted(at)]))
            if end > at:
                self._gathered.append(self._call(at, end))
            at = max(end, at + 1)
        self._cu_q = step.cu_seqlens_q
        self._start, self._keys = step.upload(np.pad(np.stack([spans.start, spans.keys]), ((0, 0), (0, 1))))

    def _call(self, first: int, last: int) -> _FlashCall:
        keys, queries = self._spans.keys[first:last], self._step.host_q_lens[first:last]
        # Both bounds are raised. With max_q = 1 the operator assumes that every sequence has a query, and it ignores
        # a side of the window that is max_k or more.
        max_q = max(int(queries.max()), 2)
        rows = slice(int(self._rows[first]), int(self._rows[last]))
        return _FlashCall(
            seqs=slice(first, last), rows=rows, keys=int(keys.sum()), max_q=max_q, max_k=int(keys.max()) + max_q
        )

    def in_place(self, args: LayerArgs) -> bool:
        spec = self._step.spec
        return spec.kv != "paged" and spec.kv_dtype == spec.dtype and _flat(args.k.view) and _flat(args.v.view)

    def run(self, args: LayerArgs, in_place: bool) -> None:
        mask = self._step.spec.mask
        left, right = mask.left if mask.hides_past else -1, mask.right if mask.hides_future else -1
        for call in self._in_place if in_place else self._gathered:
            if not call.keys:
                continue
            bounds = slice(call.seqs.start, call.seqs.stop + 1)
            k, v, starts = self._views(args, bounds) if in_place else self._gather(args, call)
            q, scale = prescaled(args.q[call.rows], float(args.scale))
            out, lse, *_ = self._forward(
                q if tensors.aligned(q) else q.clone(memory_format=torch.contiguous_format),
                k,
                v,
                self._cu_q[bounds] - call.rows.start,
                starts,
                call.max_q,
                call.max_k,
                0.0,
                right == 0,
                False,
                scale=scale,
                window_size_left=left,
                window_size_right=right,
                seqused_k=self._keys[call.seqs],
            )
            args.out[call.rows] = out
            if args.lse is not None:
                # The operator gives an LSE of +inf both to a fully masked row and to a row of NaN.
                lse = lse.masked_fill_(lse == torch.inf, -torch.inf).T
                args.lse[call.rows] = lse.masked_fill_(out[..., 0].isnan() & (lse == -torch.inf), torch.nan)

    def _views(self, args: LayerArgs, bounds: slice) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        starts = self._start[bounds]
        if self._step.spec.kv == "padded":
            seqs = torch.arange(bounds.start, bounds.stop, dtype=torch.int32, device=starts.device)
            starts = starts + seqs * args.k.view.shape[1]
        return args.k.view.flatten(0, 1), args.v.view.flatten(0, 1), starts

    def _gather(self, args: LayerArgs, call: _FlashCall) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        starts = torch.nn.functional.pad(self._keys[call.seqs].cumsum(0, dtype=torch.int32), (1, 0))
        at = torch.arange(call.keys, device=starts.device)
        seq = torch.searchsorted(starts.long(), at, right=True) - 1
        where = locate(self._step, seq + call.seqs.start, at - starts[seq] + self._start[call.seqs][seq])

        def read(cache: CacheRows) -> torch.Tensor:
            return cache.read(cache.address(*where)).to(self._step.spec.dtype)

        return read(args.k), read(args.v), starts


def _flat(cache: torch.Tensor) -> bool:
    """Whether `[pages, page, Hkv, D]` can be viewed as the kernel's `[rows, Hkv, D]`."""
    pages, page = cache.shape[:2]
    even = pages == 1 or cache.stride(0) == page * cache.stride(1)
    return even and pages * page <= MAX_INDEX and tensors.aligned(cache)
