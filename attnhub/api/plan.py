"""Plans: choose once, prepare once per step, run once per layer."""

import dataclasses
import weakref
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from attnhub.api import announced, calls, compiled, forms, samples
from attnhub.api.captures import Captures
from attnhub.api.forms import Form
from attnhub.api.runners import Runners
from attnhub.api.sharing import Sharing
from attnhub.core import hardware, tensors, torch_ops
from attnhub.core.batch import Batch
from attnhub.core.bounded import Bounded
from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.graph_step import GraphStep
from attnhub.core.hardware import DeviceLike, on_device
from attnhub.core.metadata import Metadata
from attnhub.core.spec import MAX_INDEX, MAX_KV_LEN, MAX_SEQS, MAX_TOKENS, Spec
from attnhub.core.step import Capacity, Step
from attnhub.core.tensors import Arguments, Extras, Scale
from attnhub.core.values import integer
from attnhub.dispatch import select
from attnhub.dispatch.runner import Call, Runner


def _capacity(spec: Spec, seqs: int | None, tokens: int | None, kv_len: int | None, graph: bool) -> Capacity:
    limits = []
    for name, value, limit in (
        ("max_seqs", seqs, MAX_SEQS),
        ("max_tokens", tokens, MAX_TOKENS),
        ("max_kv_len", kv_len, MAX_KV_LEN),
    ):
        if value is None and graph:
            raise invalid(name, None, "a number, since cuda_graph=True sizes fixed buffers by it")
        limits.append(limit if value is None else integer(name, value, 1, limit))
    capacity = Capacity(*limits)
    if graph and spec.page_size and capacity.seqs * -(-capacity.kv_len // spec.page_size) > MAX_INDEX:
        raise invalid("max_kv_len", capacity.kv_len, f"at most {MAX_INDEX:,} pages over all max_seqs sequences")
    return capacity


class Plan:
    """One layer kind on one device: `update` it each step, then `run` it for each layer.

    `max_seqs`, `max_tokens` and `max_kv_len` are the most that a batch may hold. With `cuda_graph=True` all three are
    needed: metadata then goes into fixed buffers, and a captured `run` is right for every later batch that fits the
    plan and the captured tensors. Keep the plan for as long as its graphs.

    A plan holds one batch. Calls from several threads or streams take turns; different plans are independent.
    """

    _intact: "weakref.ref[Plan]"  # For a pooled plan: it gives None once the garbage collector has taken it for dead.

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
        try:
            graph = bool(cuda_graph)
        except (ValueError, RuntimeError):  # An array or a tensor of several values.
            raise invalid("cuda_graph", type(cuda_graph).__name__, "True or False") from None
        capacity = _capacity(spec, max_seqs, max_tokens, max_kv_len, graph)
        named = select.named_backend(spec.backend)
        spec = dataclasses.replace(spec, backend=named.name if named else None)
        self._set_up(spec, hardware.resolve(device), capacity, graph, replayed=graph)
        with on_device(self._device):
            self._runner = self._runners.choose(self._traits, None)

    def _set_up(self, spec: Spec, device: torch.device, capacity: Capacity, graph: bool, replayed: bool) -> None:
        self._spec, self._device, self._capacity, self._graph = spec, device, capacity, graph
        self._masks = announced.masks_of(spec)
        self._step_spec = spec  # With the masks of the current step, which an eager plan need not have announced.
        self._plans_in_capture = replayed and not graph
        self._runners = Runners(spec, device, capacity if graph else None, replayed)
        self._traits = self._runners.default_traits  # Those of the last call: the best guess at the next.
        self._bound: dict[Runner, None] = {}  # The runners that a graph plan has run, any of which may be captured.
        self._buffers: dict[str, torch.Tensor] = {}
        self._captures = Captures()
        self._step: Step | None = None
        self._queries = spec.max_q_len or 1  # A guess, for a batch that gives no query lengths; `run` sees the truth.
        self._calls: Bounded[tuple | None, Call] = Bounded(256)  # By signature, and checked against this step.
        self._call: tuple[tuple | None, Call | None] = (None, None)  # The last one used. Hashing a signature is slow.
        self._sharing, self._current_stream = Sharing(device), hardware.stream_reader(device)
        self._handle = torch_ops.handle(self)

    @classmethod
    def _pooled(cls, spec: Spec, device: torch.device, replayed: bool) -> "Plan":
        """A plan for `prefill` and `decode`. It chooses nothing until it has seen a call's batch and tensors."""
        plan = object.__new__(cls)
        plan._set_up(spec, device, Capacity(), graph=False, replayed=replayed)
        plan._intact = weakref.ref(plan)
        return plan

    def _take(self, meta: Metadata, form: Form) -> Step:
        """A pooled plan's `update`. The tensors are known already, so they give the bounds."""
        self._step = calls.checked_step(meta, self._spec, self._device, form.bounds, form.draft or 1)
        return self._step

    def _go_idle(self) -> None:
        self._step = None
        self._runners.forget_step()

    @property
    def spec(self) -> Spec:
        """The plan's spec. Its `backend` is the one that was named, there or in `ATTNHUB_BACKEND`."""
        return self._spec

    @property
    def backend(self) -> str:
        """The chosen backend's name."""
        return self._runner.name

    def __repr__(self) -> str:
        return f"<Plan on {self._device} with {self.backend}{', for graphs' if self._graph else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan holds device state and cannot be copied or pickled; make another from its Spec")

    def update(self, batch: Batch) -> None:
        """Take one step's lengths, page map and masks. If the batch is refused, the plan keeps the previous one."""
        if not isinstance(batch, Batch):
            raise invalid("batch", type(batch).__name__, "an attnhub.Batch")
        if is_dynamo_compiling():
            torch.ops.attnhub.update(self._handle, batch._handle)
            return
        meta, captures, sharing = batch._meta, self._captures, self._sharing
        with sharing.lock, on_device(self._device):
            sharing.enter(self._current_stream())
            capturing = hardware.capturing(self._device)
            if not self._graph and (capturing or captures.queries):
                got = "update() during a capture" if capturing else "update() after run() was captured"
                raise invalid("plan", got, "a plan made with cuda_graph=True, whose graphs follow its updates")
            queries = self._queries if len(meta.k) * self._queries <= self._capacity.tokens else 1
            step = self._checked(meta, min(captures.queries, default=queries))
            if captures.queries:
                captures.check(step)
            # A replay may have run the batch before, unseen.
            replaced = self._step is not None and self._step.meta is not meta and not captures.queries
            self._hold(step)
            if capturing and self._step is not None:
                captures.steps.append(self._step)
            sharing.updated(replaced)

    def _checked(self, meta: Metadata, queries: int) -> Step:
        spec = self._spec if meta.masks == self._masks else announced.spec_for(self._spec, meta.masks, self._graph)
        step = calls.checked_step(meta, spec, self._device, self._capacity, queries)
        step.check_capacity()
        return step

    def _hold(self, live: Step) -> None:
        """Make `live` the current step, or, should a backend object to it, go back to the one before."""
        before = self._step
        try:
            self._install(live)
        except Exception:
            self._step = None
            if before is not None:
                self._install(before.live)
            raise

    def _forget_calls(self) -> None:
        self._calls.clear()
        self._call = (None, None)

    def _install(self, live: Step) -> None:
        self._forget_calls()
        if live.spec is not self._step_spec:
            self._step_spec = live.spec
            self._traits = self._traits._replace(spec=announced.with_masks(self._traits.spec, live.meta.masks))
        step = GraphStep(live, self._buffers) if self._graph else live
        self._runner = self._runners.choose(self._traits, step)
        if self._graph:
            for runner in self._bound or (self._runner,):
                runner.update(step)
        elif step.has_host_lens and calls.has_work(step):  # Device lengths wait for `run`, whose tensors bound them.
            self._runner.update(step)
        self._step = step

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
    ) -> Any:
        """Attend for one layer, as `prefill` and `decode` do. Returns `(out, lse)` if the spec has `return_lse`."""
        spec = self._spec
        k_scale, v_scale = spec.k_scale if k_scale is None else k_scale, spec.v_scale if v_scale is None else v_scale
        if is_dynamo_compiling():
            given = (alibi_slopes, sinks, k_scale, v_scale)
            return compiled.trace(torch.ops.attnhub.run, q, k, v, out, given, spec.return_lse, self._handle)
        return self._run(q, k, v, out, tensors.extras(alibi_slopes, sinks, k_scale, v_scale))

    def _run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Any:
        try:
            signature = tensors.signature(q, k, v, out, extras)
        except (AttributeError, TypeError, RuntimeError):  # Bad input, which `_check` will name.
            signature = None
        sharing, stream = self._sharing, self._current_stream()
        sharing.lock.acquire()  # Half the cost of `with`.
        try:
            if sharing.displaced:
                sharing.check_run()
            if stream != sharing.stream_id:
                with on_device(self._device):
                    sharing.enter(stream)
            known, call = self._call
            if signature != known:
                call = self._calls.get(signature)
                self._call = signature, call
            if call is None or (stream and hardware.capturing(self._device)):
                call = self._bind(signature, (q, k, v, out, extras))
                self._call = signature, (None if signature is None else call)
                sharing.pending = None
            return calls.invoke(call, q, k, v, out, extras, self._spec.return_lse)
        finally:
            sharing.lock.release()

    def _check(self, arguments: Arguments) -> Form:
        spec, (q, k, v, _, extras) = self._step_spec, arguments
        cache = tensors.check_qkv(q, k, v, spec.kv, spec.layout)
        tensors.check_against_spec(spec, self._device, q, k, cache)
        for name, expected in (("alibi_slopes", spec.alibi), ("sinks", spec.sinks)):
            if expected and getattr(extras, name) is None:
                raise invalid(name, None, "a tensor, as the plan's spec announces one")
        return forms.check(spec, cache, arguments)

    def _bind(self, signature: tuple | None, arguments: Arguments) -> Call:
        """The call for tensors that this step has not seen, or that are being captured."""
        form = forms.remembered((self._step_spec, self._device), signature, lambda: self._check(arguments))
        with on_device(self._device):
            capturing = hardware.capturing(self._device)
            self._fit_step(form, capturing)
            return self._calls.put(form.signature, self._prepare(form, arguments, capturing))

    def _prepare(self, form: Form, arguments: Arguments, capturing: bool) -> Call:
        """Choose the backend for the current step and these tensors, and have it prepare the call."""
        step = self._step
        assert step is not None
        planned = form.traits is self._traits and self._runner.step is step
        runner = self._runner if planned else self._runners.choose(form.traits, step)
        if capturing and not self._plans_in_capture and runner.step is not step and calls.has_work(step):
            raise _not_warm()
        call = calls.prepare(runner, step, form, arguments)
        self._runner, self._traits = runner, form.traits
        if self._graph:
            self._bound[runner] = None
        if capturing:
            self._captures.add(form, arguments[1])
        return call

    def _is_warm(self, form: Form) -> bool:
        """Whether such a call would launch the backend's attention, and neither plan nor compile."""
        return self._step is not None and self._runners.choose(form.traits, self._step).is_ready(
            self._step, form.signature
        )

    def _fit_step(self, form: Form, capturing: bool) -> None:
        """Let the tensors settle what `update` could not know: query lengths left out, and bounds on device ones."""
        if self._step is None:
            raise InvalidInput("plan: got run() before any update(), expected plan.update(batch) first")
        live, limits = self._step.live, self._capacity
        rows, most = form.bounds.tokens, self._spec.max_q_len or 1
        if live.meta.q is None and most > 1 and not form.draft and rows > live.size:
            got = f"no query lengths, with {rows} rows of q for {live.size} sequences and max_q_len={most}"
            raise invalid("batch", got, "q_lens or cu_seqlens_q, or q as [B, n, Hq, D]")
        queries = (form.draft or 1) if live.meta.q is None else live.queries
        if not (self._graph or live.has_host_lens):
            limits = Capacity(
                seqs=limits.seqs,
                tokens=min(limits.tokens, form.bounds.tokens),
                kv_len=min(limits.kv_len, form.bounds.kv_len),
            )
        if queries != live.queries or (limits is not live.capacity and limits != live.capacity):
            if capturing:
                raise _not_warm()
            if self._captures.queries:
                raise invalid("q", "another shape than was captured", "a batch with query lengths, or another plan")
            step = self._checked(live.meta, queries)
            step.capacity, self._queries = limits, queries
            self._hold(step)

    def warmup(
        self,
        q: torch.Tensor | None = None,
        k: torch.Tensor | None = None,
        v: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> None:
        """Compile, check and allocate now what the first `run` would, and leave the current step as it was.

        With no arguments this covers contiguous tensors (V being a view of K for absorbed MLA), and float32 slopes
        and sinks if the spec announces them. For anything else, pass what `run` will get. Of the masks that come with
        a batch, it covers those that the spec announces. Only `out` is written.
        """
        spec, device = self._spec, self._device
        if q is None and k is None and v is None:
            rows, seqs = (self._capacity.tokens, self._capacity.seqs) if self._graph else (samples.TOKENS, 1)
            q, k, v = samples.zeros(spec, device, rows, seqs, self._runners.default_traits.usage.value_in_key)
            per_head = torch.zeros(spec.q_heads, dtype=torch.float32, device=device)
            alibi_slopes = per_head if spec.alibi and alibi_slopes is None else alibi_slopes
            sinks = per_head if spec.sinks and sinks is None else sinks
        q, k, v = tensors.tensor("q", q), tensors.tensor("k", k), tensors.tensor("v", v)
        cache = tensors.check_qkv(q, k, v, spec.kv, spec.layout)
        sharing = self._sharing
        with sharing.lock, on_device(device), torch.no_grad():
            if hardware.capturing(device) or (self._captures.queries and not self._graph):
                raise invalid("plan", "warmup() during or after a capture", "it before")
            tensors.check_against_spec(spec, device, q, k, cache)
            sharing.enter(self._current_stream())
            before, traits, pending, displaced = self._step, self._traits, sharing.pending, sharing.displaced
            sharing.displaced = set()  # The samples are this thread's own batches.
            try:
                for step in samples.steps(spec, self._capacity, q, cache):
                    step.check_capacity()
                    self._install(step)
                    self.run(q, k, v, out=out, alibi_slopes=alibi_slopes, sinks=sinks, k_scale=k_scale, v_scale=v_scale)
                    self._runner.reserve_workspace(self._capacity)
                    if self._graph:  # Its backend does not depend on the kind of batch.
                        break
            finally:
                self._step, sharing.pending, sharing.displaced = None, pending, displaced
                self._forget_calls()
                if before is not None:
                    self._traits = traits
                    self._install(before.live)


def _not_warm() -> InvalidInput:
    return invalid("plan", "a captured run() that would have to plan", "one run() with these arguments before capture")


compiled.define("run", "Tensor plan", lambda *args: torch_ops.resolve("plan", args[5])._run(*args[:5]))
torch_ops.define(
    "update(Tensor(a!) plan, Tensor batch) -> ()",  # Declared as a write, which keeps it in order with `run`.
    lambda plan, batch: torch_ops.resolve("plan", plan).update(torch_ops.resolve("batch", batch)),
    tags=compiled.PLANNED,
)
