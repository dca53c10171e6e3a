"""The plans of one backend, one per kind of layer: a set for eager steps, and a set for each kind of CUDA graph."""

import dataclasses
from typing import Any, NamedTuple

import torch

from attnhub.api.plan import Plan
from attnhub.core.batch import Batch
from attnhub.integrations.sglang._gather import gather
from attnhub.integrations.sglang._layers import Layers


class Slots(NamedTuple):
    """Where SGLang keeps each request's tokens."""

    req_to_token: torch.Tensor  # [requests + 1, longest context]
    full_to_window: torch.Tensor | None  # For each of those slots, its slot in the sliding-window pool.


class Plans:
    """`window_slots` is where the step's new tokens go in the sliding-window pool, if that is known in advance."""

    def __init__(self, layers: Layers, slots: Slots, max_q_len: int | None, **limits: Any) -> None:
        self._kinds, self._slots, self._device = layers.kinds, slots, slots.req_to_token.device
        self._width = slots.req_to_token.shape[1]
        specs = (dataclasses.replace(kind.spec, max_q_len=max_q_len) for kind in layers.kinds)
        self.plans = [Plan(spec, self._device, max_kv_len=self._width, **limits) for spec in specs]
        self.window_slots: torch.Tensor | None = None
        layers.warm_up(self.plans)

    def _update(self, batches: dict[bool, Batch]) -> None:
        """`batches` goes by whether a layer is in the sliding-window pool."""
        for kind, plan in zip(self._kinds, self.plans, strict=True):
            plan.update(batches[kind.in_window_pool])

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self._device)


class EagerPlans(Plans):
    """For steps whose attention is launched from Python, as it is in piecewise and breakable graphs too."""

    def __init__(self, layers: Layers, slots: Slots, max_q_len: int | None = None) -> None:
        # Data-parallel attention may pad a batch past the number of requests.
        super().__init__(layers, slots, max_q_len=max_q_len, max_seqs=2 * len(slots.req_to_token))
        self._pools = {kind.in_window_pool for kind in layers.kinds}
        if slots.full_to_window is not None:
            one = torch.zeros(1, dtype=torch.int64, device=self._device)
            self._window_table(one, one, extra=0, width=1)  # Compiles it.

    def update(self, batch: Any, extra: int, **queries: Any) -> None:
        """`extra` tokens per sequence are not yet counted in its `seq_lens`. `queries` go to `Batch.paged`."""
        rows, hint, longest = batch.req_pool_indices, None, self._width
        if batch.seq_lens_cpu is not None:
            hint = batch.seq_lens_cpu.numpy() + extra
            longest = min(int(hint.max(initial=1)), longest)
        common, batches = {"kv_lens_hint": hint, "max_kv_len": longest, **queries}, {}
        if True in self._pools:
            table, kv_lens = self._window_table(rows, batch.seq_lens, extra, longest)
            batches[True] = Batch.paged(kv_lens=kv_lens, page_table=table, **common)
        else:
            kv_lens = batch.seq_lens + extra if extra else batch.seq_lens
        if False in self._pools:
            batches[False] = Batch.paged(kv_lens=kv_lens, page_table=self._slots.req_to_token, page_rows=rows, **common)
        self._update(batches)

    def _window_table(
        self, rows: torch.Tensor, seq_lens: torch.Tensor, extra: int, width: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        table, kv_lens, slots = self._empty(len(rows), width), self._empty(len(rows)), self._slots
        gather(
            table, kv_lens, slots.req_to_token, rows.long(), seq_lens.long(), extra=extra, mapping=slots.full_to_window
        )
        return table, kv_lens

    def load_window_slots(self, slots: torch.Tensor) -> None:
        if (mapping := self._slots.full_to_window) is not None:
            self.window_slots = mapping[slots]


class GraphPlans(Plans):
    """For graphs that hold the attention. Each sequence has `q_len` queries, or any number if that is None.

    These read a copy of the batch's rows of `req_to_token`. Once a replay has begun, SGLang's overlap scheduler is free
    to write there, and to hand a finished request's row to a new one. Other requests would then go wrong too, if the
    prefix that they share is read through that row.
    """

    def __init__(self, layers: Layers, slots: Slots, *, max_seqs: int, max_tokens: int, q_len: int | None) -> None:
        super().__init__(layers, slots, max_q_len=q_len, max_seqs=max_seqs, max_tokens=max_tokens, cuda_graph=True)
        self.q_len = q_len
        pools = {kind.in_window_pool for kind in layers.kinds}
        self._tables = {pool: self._empty(max_seqs, self._width).zero_() for pool in pools}
        self._kv_lens = self._empty(max_seqs)
        self._rows = torch.arange(max_seqs + 1, dtype=torch.int32, device=self._device)
        self._cu_seqlens_q = self._rows * (q_len or 0)
        self._window_slots = torch.zeros(max_tokens, dtype=torch.int64, device=self._device)

    def load(self, batch: Any, extra: int) -> None:
        """Copy what the graphs read from a batch. `extra` tokens per sequence are not yet counted in its `seq_lens`."""
        seqs, slots = batch.batch_size, self._slots
        rows, seq_lens = batch.req_pool_indices[:seqs], batch.seq_lens[:seqs]
        for in_window_pool, table in self._tables.items():
            mapping = slots.full_to_window if in_window_pool else None
            gather(table, self._kv_lens, slots.req_to_token, rows, seq_lens, extra=extra, mapping=mapping)
        if self.q_len is None:
            torch.cumsum(batch.extend_seq_lens[:seqs], 0, dtype=torch.int32, out=self._cu_seqlens_q[1 : seqs + 1])

    def load_window_slots(self, slots: torch.Tensor) -> None:
        if (mapping := self._slots.full_to_window) is not None:
            self.window_slots = self._window_slots.zero_()  # A graph's padding goes to the spare slot 0.
            self.window_slots[: len(slots)] = mapping[slots]

    def update(self, seqs: int) -> None:
        """Plan the batch that was loaded. This reads only fixed buffers, so it may be captured."""
        cu_seqlens_q = None if self.q_len == 1 else self._cu_seqlens_q[: seqs + 1]
        common: dict[str, Any] = {"kv_lens": self._kv_lens[:seqs], "page_rows": self._rows[:seqs]}
        self._update(
            {
                pool: Batch.paged(cu_seqlens_q=cu_seqlens_q, page_table=table, **common)
                for pool, table in self._tables.items()
            }
        )
