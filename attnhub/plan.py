"""Plans: choose once, prepare once a step, run once a layer."""

import contextlib
import dataclasses
import os
from contextlib import AbstractContextManager

import torch

from attnhub import autograd, hardware, tensors
from attnhub.backends.base import Result, Setup
from attnhub.backends.runner import Call, Runner
from attnhub.batch import Batch, Metadata
from attnhub.dispatch import select
from attnhub.errors import InvalidInput, invalid
from attnhub.graph_step import GraphStep
from attnhub.hardware import DeviceLike
from attnhub.spec import MAX_INDEX, MAX_KV_LEN, MAX_SEQS, MAX_TOKENS, Spec, integer
from attnhub.step import Capacity, Step
from attnhub.support import Usage
from attnhub.tensors import NO_EXTRAS, CacheShape, Extras, Scale

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def on_device(device: torch.device) -> AbstractContextManager:
    """Make `device` current, at no cost where it is the only one or already current."""
    if device.index is None or device.index == torch.accelerator.current_device_index():
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def invoke(
    call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras, lse: bool
) -> Output:
    """The end of the hot path."""
    plain = extras is NO_EXTRAS and out is None and not (q.requires_grad or k.requires_grad or v.requires_grad)
    if plain or not autograd.needs_guard((q, k, v, out, *extras)):
        result = call(q, k, v, out, extras)
    else:
        result = autograd.guarded(lambda: call(q, k, v, out, extras), (q, k, v, *extras))
    return result if lse else result[0]  # type: ignore[return-value]


class Plan:
    """One layer kind on one device: `update` it each step, then `run` it for each layer.

    `max_seqs`, `max_tokens` and `max_kv_len` are the most that a batch may hold. With `cuda_graph=True` all three are
    needed: metadata then goes into fixed buffers, and a captured `run` is right for every later batch that fits.
    A plan belongs to one stream and one thread at a time; different plans share nothing.
    """

    def __init__(
        self,
        spec: Spec,
        device: DeviceLike = None,
        *,
        max_seqs: int | None = None,
        max_tokens: int | None = None,
        max_kv_len: int | None = None,
        cuda_graph: bool = False,
    ) -> None:
        if not isinstance(spec, Spec):
            raise invalid("spec", type(spec).__name__, "an attnhub.Spec")
        limits = []
        for name, value, limit in (
            ("max_seqs", max_seqs, MAX_SEQS),
            ("max_tokens", max_tokens, MAX_TOKENS),
            ("max_kv_len", max_kv_len, MAX_KV_LEN),
        ):
            if value is None and cuda_graph:
                raise invalid(name, None, "a number, since cuda_graph=True sizes fixed buffers by it")
            limits.append(limit if value is None else integer(name, value, 1, limit))
        capacity = Capacity(*limits)
        if cuda_graph and spec.page_size and capacity.seqs * -(-capacity.kv_len // spec.page_size) > MAX_INDEX:
            raise invalid("max_kv_len", capacity.kv_len, f"at most {MAX_INDEX:,} pages over all max_seqs sequences")
        named = select.named_backend(spec.backend)
        spec = dataclasses.replace(spec, backend=named.name if named else None)
        self._start(spec, hardware.resolve(device), capacity, bool(cuda_graph))
        with on_device(self._device):
            self._runner = self._runner_for(self._spec, self._usage, None)

    def _start(self, spec: Spec, device: torch.device, capacity: Capacity, graph: bool) -> None:
        self._spec, self._device, self._capacity, self._graph = spec, device, capacity, graph
        self._hardware = hardware.detect(device)
        self._variant = spec  # The spec with the optional tensors of the last call.
        self._usage = select.default_usage(spec, self._hardware, graph)
        self._runners: dict[tuple, Runner] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        self._step: Step | None = None
        self._queries = spec.max_q_len or 1  # For a batch that gives no query lengths.
        self._calls: dict[tuple, Call] = {}  # Checked against this step.
        self._seen: tuple[int, CacheShape] | None = None  # What replays may run on, which no `run` will check.

    @property
    def backend(self) -> str:
        """The chosen backend's name."""
        return self._runner.name

    def update(self, batch: Batch) -> None:
        """Take one step's lengths and page map. If the batch is refused, the plan still holds the previous one."""
        if not isinstance(batch, Batch):
            raise invalid("batch", type(batch).__name__, "an attnhub.Batch")
        with on_device(self._device):
            self._load(batch._meta, self._capacity)
            if not self._graph:
                self._runner = self._runner_for(self._variant, self._batch_usage(), None)
            self._refresh()

    def _load(self, meta: Metadata, capacity: Capacity, cache: CacheShape | None = None) -> None:
        step = Step(meta, self._spec, self._device, capacity, self._queries)
        if meta.on_device and os.environ.get("ATTNHUB_CHECK") == "1" and not hardware.capturing(self._device):
            step.read_back()
        step.check_batch()
        if cache is None:
            step.check_capacity()
        else:  # The capacity came from these tensors, so they give the clearer message.
            step.check_tensors(capacity.tokens, cache)
        if self._seen:
            step.check_tensors(*self._seen)
        self._step, self._calls = GraphStep(step, self._buffers) if self._graph else step, {}

    def _refresh(self) -> None:
        """Bring up to date the runner in use; in a graph plan, every runner that a replay might use."""
        step = self._step
        assert step is not None
        if step.size and step.max_tokens:
            for runner in self._runners.values() if self._graph else (self._runner,):
                if runner.step is not step:
                    runner.update(step)

    def _batch_usage(self) -> Usage:
        step = self._step
        assert step is not None
        if self._graph:
            return self._usage
        longest = 1 << (max(step.max_q_len, 1) - 1).bit_length()
        uniform = step.uniform_q is not None
        return self._usage._replace(host_lens=step.has_host_lens, uniform_q=uniform, max_q_len=longest, kind=step.kind)

    def _runner_for(self, spec: Spec, usage: Usage, cache: select.Cache | None) -> Runner:
        if self._graph and self._seen:  # It may have been captured, so its backend is settled.
            spec = dataclasses.replace(spec, backend=self._runner.name)
        backend, row = select.choose(select.Request(spec, self._hardware, self._device, usage), cache)
        key = (backend, row, spec.alibi, spec.sinks)
        if key not in self._runners:
            setup = Setup(spec, self._device, self._hardware, row, self._capacity if self._graph else None)
            self._runners[key] = Runner(backend, setup)
        return self._runners[key]

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> Output:
        """Attend for one layer, as `prefill` and `decode` do. Returns `(out, lse)` if the spec has `return_lse`."""
        spec = self._spec
        k_scale, v_scale = spec.k_scale if k_scale is None else k_scale, spec.v_scale if v_scale is None else v_scale
        extras = tensors.extras(alibi_slopes, sinks, k_scale, v_scale)
        try:
            call = self._calls[tensors.signature(q, k, v, out, extras)]
        except (KeyError, AttributeError, TypeError, RuntimeError):
            call = None
        if call is None:
            call = self._bind(q, k, v, out, extras)
        return invoke(call, q, k, v, out, extras, spec.return_lse)

    def _bind(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras
    ) -> Call:
        """Check a call's tensors against the plan and the step, and prepare the call."""
        spec = self._spec
        if self._step is None:
            raise InvalidInput("plan: got run() before any update(), expected plan.update(batch) first")
        shape = tensors.check_qkv(q, k, v, spec.kv, spec.layout)
        tensors.check_against_spec(spec, self._device, q, k, shape)
        for flag, name, given in ((spec.alibi, "alibi_slopes", extras[0]), (spec.sinks, "sinks", extras[1])):
            if flag and given is None:
                raise invalid(name, None, "a tensor, as the plan's spec announces one")
        with on_device(self._device):
            self._take_queries(q)
            call = self._prepare(q, k, v, out, extras, shape)
        if self._graph:
            self._seen = (max(q.shape[:-2].numel(), self._seen[0] if self._seen else 0), shape)
        return call

    def _take_queries(self, q: torch.Tensor) -> None:
        """Let q's shape give the query lengths that the batch left out, or check it against those it has."""
        assert self._step is not None
        step = self._step.live
        queries = q.shape[1] if q.ndim == 4 else self._spec.max_q_len or 1
        if step.meta.q is not None:
            if q.ndim == 4:
                check_draft_lengths(step.meta, queries)
        elif queries != self._queries and queries:
            if self._graph and self._seen:
                raise invalid(
                    "q", f"{queries} queries a sequence", f"{self._queries}, as in this graph plan's last run"
                )
            before, self._queries = self._queries, queries
            try:
                self._load(step.meta, step.capacity)
            except InvalidInput:
                self._queries = before
                raise

    def _prepare(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None,
        extras: Extras,
        shape: CacheShape,
    ) -> Call:
        step, spec, rows = self._step, self._spec, q.shape[:-2].numel()
        assert step is not None
        if out is not None:
            tensors.check_out("out", out, (*q.shape[:-1], shape.value_dim), q)
        scales: list[bool] = []
        if extras is not NO_EXTRAS:
            tensors.check_extras(extras, q)
            if (spec.alibi, spec.sinks) != (wanted := (extras.alibi_slopes is not None, extras.sinks is not None)):
                spec = dataclasses.replace(spec, alibi=wanted[0], sinks=wanted[1])
            scales = [isinstance(x, torch.Tensor) and x.device == q.device for x in extras[2:] if x is not None]
        step.live.check_tensors(rows, shape)
        usage = self._batch_usage()._replace(
            aligned=tensors.aligned(k) and tensors.aligned(v),
            value_in_key=tensors.value_in_key(k, v),
            float_scales=False in scales,
            tensor_scales=True in scales,
        )
        self._runner = runner = self._runner_for(spec, usage, (k, v))
        self._variant, self._usage = spec, usage
        self._refresh()
        if not step.live.has_host_lens:
            step.live.check_tensors(rows, shape)  # The backend may have read lengths back.
        key = tensors.signature(q, k, v, out, extras)
        if not (rows and step.size and step.max_tokens and step.max_kv_len and shape.pages and shape.page_size):
            call: Call = _no_keys(shape.value_dim)
        else:
            with torch.no_grad():
                call = runner.bind(key, q, k, v, out, extras)
        if self._device.index is not None and torch.accelerator.device_count() > 1:
            call = _on(self._device, call)
        self._calls[key] = call
        return call


def check_draft_lengths(meta: Metadata, queries: int) -> None:
    """With q as `[B, n, Hq, D]`, row b is sequence b: lengths are n, or 0 for padding at the end."""
    q = meta.q
    if q is None or q.host is None or (q.longest == queries and q.total == len(q) * queries):
        return
    live = q.total // max(queries, 1)
    if (q.host[:live] != queries).any() or q.host[live:].any():
        raise invalid(q.name, f"lengths {q.host[:16].tolist()}", f"{queries} a sequence, as q has; or use prefill")


def _on(device: torch.device, call: Call) -> Call:
    def there(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Result:
        with on_device(device):
            return call(q, k, v, out, extras)

    return there


def _no_keys(value_dim: int) -> Call:
    """The answer when no query sees a key, which no backend is asked for."""

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Result:
        lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)
        if extras.sinks is not None:
            lse[:] = extras.sinks
        return q.new_zeros((*q.shape[:-1], value_dim)) if out is None else out.zero_(), lse

    return call
