"""The plans of one backend, one per kind of layer: a set for eager steps, and a set for each kind of CUDA graph."""

import dataclasses
from typing import Any, NamedTuple

import torch

from attnhub.api.plan import Plan
from attnhub.core.batch import Batch
from attnhub.integrations.sglang._gather import Branches, gather
from attnhub.integrations.sglang._layers import Layers
from attnhub.integrations.sglang._masks import StepMask


class Slots(NamedTuple):
    """Where SGLang keeps each request's tokens."""

    req_to_token: torch.Tensor  # [requests + 1, longest context]
    full_to_window: torch.Tensor | None  # For each of those slots, its slot in the sliding-window pool.
    branches: Branches


class Plans:
    """`window_slots` is where the step's new tokens go in the sliding-window pool, if that is known in advance."""

    def __init__(
        self, layers: Layers, slots: Slots, mask: StepMask | None, max_q_len: int | None, **limits: Any
    ) -> None:
        self._kinds, self._slots, self._device = layers.kinds, slots, slots.req_to_token.device
        self._mask, self._width = mask, slots.req_to_token.shape[1]
        masked = (mask.spec(kind.spec) if mask else kind.spec for kind in layers.kinds)
        specs = (dataclasses.replace(spec, max_q_len=max_q_len) for spec in masked)
        self.plans = [Plan(spec, self._device, max_kv_len=self._width, **limits) for spec in specs]
        self.window_slots: torch.Tensor | None = None
        layers.warm_up(self.plans)

    def _update(self, page_maps: dict[bool, dict[str, Any]], **lengths: Any) -> None:
        """All are keywords of `Batch.paged`. `page_maps` goes by whether a layer is in the sliding-window pool."""
        if self._mask is None:
            batches = {pool: Batch.paged(**pages, **lengths) for pool, pages in page_maps.items()}
            for kind, plan in zip(self._kinds, self.plans, strict=True):
                plan.update(batches[kind.in_window_pool])
            return
        for kind, plan in zip(self._kinds, self.plans, strict=True):
            masks: dict[str, Any] = self._mask.tensors(kind.spec, lengths["cu_seqlens_q"], lengths["kv_lens"])
            plan.update(Batch.paged(**page_maps[kind.in_window_pool], **lengths, **masks))

    def _gather(
        self,
        in_window_pool: bool,
        table: torch.Tensor,
        kv_lens: torch.Tensor,
        rows: torch.Tensor,
        seq_lens: torch.Tensor,
        extra: int,
    ) -> None:
        source, mapping, branches = self._slots
        mapping = mapping if in_window_pool else None
        gather(table, kv_lens, source, rows, seq_lens, extra=extra, mapping=mapping, branches=branches)

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self._device)


class EagerPlans(Plans):
    """For steps whose attention is launched from Python, as it is in piecewise and breakable graphs too."""

    def __init__(
        self, layers: Layers, slots: Slots, mask: StepMask | None = None, max_q_len: int | None = None
    ) -> None:
        # Data-parallel attention may pad a batch past the number of requests.
        super().__init__(layers, slots, mask, max_q_len, max_seqs=2 * len(slots.req_to_token) * slots.branches.number)
        pools = {kind.in_window_pool for kind in layers.kinds}
        self._copied = {pool: pool or slots.branches.number > 1 for pool in pools}  # Or else read in place.
        one = torch.zeros(1, dtype=torch.int64, device=self._device)
        for pool in filter(self._copied.get, pools):
            self._copy_rows(pool, one, one, extra=0, width=1)  # Compiles it.

    def update(self, batch: Any, extra: int, **queries: Any) -> None:
        """`extra` tokens per sequence are not yet counted in its `seq_lens`. `queries` go to `Batch.paged`."""
        rows, hint, longest = batch.req_pool_indices, None, self._width
        if batch.seq_lens_cpu is not None:
            hint = batch.seq_lens_cpu.numpy().repeat(self._slots.branches.number) + extra
            longest = min(int(hint.max(initial=1)), longest)
        page_maps, kv_lens = {}, None
        for pool, copied in self._copied.items():
            if copied:
                table, kv_lens = self._copy_rows(pool, rows, batch.seq_lens, extra, longest)
                page_maps[pool] = {"page_table": table}
            else:
                page_maps[pool] = {"page_table": self._slots.req_to_token, "page_rows": rows}
        if kv_lens is None:
            kv_lens = batch.seq_lens + extra if extra else batch.seq_lens
        self._update(page_maps, kv_lens=kv_lens, kv_lens_hint=hint, max_kv_len=longest, **queries)

    def _copy_rows(
        self, in_window_pool: bool, rows: torch.Tensor, seq_lens: torch.Tensor, extra: int, width: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        seqs = len(rows) * self._slots.branches.number
        table, kv_lens = self._empty(seqs, width), self._empty(seqs)
        self._gather(in_window_pool, table, kv_lens, rows.long(), seq_lens.long(), extra=extra)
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

    def __init__(
        self,
        layers: Layers,
        slots: Slots,
        mask: StepMask | None = None,
        *,
        max_seqs: int,
        max_tokens: int,
        q_len: int | None,
    ) -> None:
        super().__init__(layers, slots, mask, q_len, max_seqs=max_seqs, max_tokens=max_tokens, cuda_graph=True)
        self.q_len = q_len
        pools = {kind.in_window_pool for kind in layers.kinds}
        self._tables = {pool: self._empty(max_seqs, self._width).zero_() for pool in pools}
        self._kv_lens = self._empty(max_seqs)
        self._rows = torch.arange(max_seqs + 1, dtype=torch.int32, device=self._device)
        self._cu_seqlens_q = self._rows * (q_len or 0)
        self._window_slots = torch.zeros(max_tokens, dtype=torch.int64, device=self._device)

    def load(self, batch: Any, extra: int) -> None:
        """Copy what the graphs read from a batch. `extra` tokens per sequence are not yet counted in its `seq_lens`."""
        seqs = batch.batch_size
        rows, seq_lens = batch.req_pool_indices[:seqs], batch.seq_lens[:seqs]
        for in_window_pool, table in self._tables.items():
            self._gather(in_window_pool, table, self._kv_lens, rows, seq_lens, extra)
        if self.q_len is None:
            torch.cumsum(batch.extend_seq_lens[:seqs], 0, dtype=torch.int32, out=self._cu_seqlens_q[1 : seqs + 1])

    def load_window_slots(self, slots: torch.Tensor) -> None:
        if (mapping := self._slots.full_to_window) is not None:
            self.window_slots = self._window_slots.zero_()  # A graph's padding goes to the spare slot 0.
            self.window_slots[: len(slots)] = mapping[slots]

    def update(self, requests: int) -> None:
        """Plan the batch that was loaded. This reads only fixed buffers, so it may be captured."""
        seqs = requests * self._slots.branches.number
        cu_seqlens_q = None if self.q_len == 1 else self._cu_seqlens_q[: seqs + 1]
        page_maps = {
            pool: {"page_table": table, "page_rows": self._rows[:seqs]} for pool, table in self._tables.items()
        }
        self._update(page_maps, cu_seqlens_q=cu_seqlens_q, kv_lens=self._kv_lens[:seqs])
