"""What `Plan`, `prefill` and `decode` share: from checked tensors and a step to a call that is ready to launch.

Work is done as seldom as its inputs change. A `Form` is checked once for each signature of tensors, a backend is
chosen once for each class of batch, and only the backend's own `update` happens every step.
"""

import contextlib
import dataclasses
import os
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch

from attnhub.backends.base import Result, Setup
from attnhub.core import autograd, hardware, overlap, tensors
from attnhub.core.batch import Metadata
from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_KV_LEN, Spec
from attnhub.core.step import Capacity, Step, seqs_bound
from attnhub.core.tensors import NO_EXTRAS, Arguments, CacheShape, Extras
from attnhub.dispatch import registry, select
from attnhub.dispatch.runner import Call, Runner

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED = 256
_ALREADY_THERE = contextlib.nullcontext()
_era = 0  # Counts the changes to backends, verdicts and timings.


def _next_era() -> None:
    global _era
    _era += 1


registry.on_change(_next_era)


def remember(table: dict[K, V], key: K, value: V) -> V:
    """Add to a table of bounded size. Prefill brings a new shape with almost every step."""
    if len(table) >= _REMEMBERED:
        table.clear()
    table[key] = value
    return value


def on_device(device: torch.device) -> AbstractContextManager:
    """Make `device` current, at no cost where it is the only one or already current."""
    if device.index is None or device.index == torch.accelerator.current_device_index():
        return _ALREADY_THERE
    return torch.accelerator.device_index(device.index)


class Traits(NamedTuple):
    """What a call's tensors contribute to the choice of a backend. `cache` is empty until K and V have been seen."""

    spec: Spec
    aligned: bool
    value_in_key: bool
    float_scales: bool = False
    tensor_scales: bool = False
    cache: tuple = ()


class Form(NamedTuple):
    """What follows from the `signature` of tensors that have passed their checks."""

    signature: tuple
    traits: Traits
    cache: CacheShape
    bounds: Capacity  # The most that these tensors can hold.
    draft: int | None  # n, if q is `[B, n, Hq, D]`.


def check_form(spec: Spec, cache: CacheShape, arguments: Arguments) -> Form:
    """Finish checking a call whose q, k and v fit `spec`."""
    q, k, v, out, extras = arguments
    if out is not None:
        tensors.check_out("out", out, (*q.shape[:-1], cache.value_dim), q)
    tensors.check_extras(extras, q)
    alibi, sinks = extras.alibi_slopes is not None, extras.sinks is not None
    if (spec.alibi, spec.sinks) != (alibi, sinks):
        spec = dataclasses.replace(spec, alibi=alibi, sinks=sinks)
    scales = [isinstance(x, torch.Tensor) and x.device == q.device for x in extras[2:] if x is not None]
    aligned, geometry = tensors.aligned(k) and tensors.aligned(v), (k.shape, k.stride(), v.shape, v.stride())
    traits = Traits(spec, aligned, tensors.value_in_key(k, v), False in scales, True in scales, geometry)
    keys = MAX_KV_LEN if spec.kv == "paged" else min(cache.page_size, MAX_KV_LEN)
    bounds = Capacity(tokens=q.shape[:-2].numel(), kv_len=keys)
    return Form(tensors.signature(*arguments), traits, cache, bounds, max(q.shape[1], 1) if q.ndim == 4 else None)


def checked_step(meta: Metadata, spec: Spec, device: torch.device, capacity: Capacity, queries: int) -> Step:
    """The step for a batch that fits `spec` and `device`."""
    step = Step(meta, spec, device, capacity, queries)
    if meta.on_device and os.environ.get("ATTNHUB_CHECK") == "1" and not hardware.capturing(device):
        step.read_back()
    step.check_batch()
    return step


def check_draft_lengths(meta: Metadata, queries: int) -> None:
    """In decode, q's row b is sequence b: every length is `queries`, or 0 for padding at the end."""
    q = meta.q
    if q is None or q.host is None or (q.longest == queries and q.total == len(q.host) * queries):
        return
    live = q.total // queries
    if (q.host[:live] != queries).any() or q.host[live:].any():
        raise invalid(q.name, f"lengths {q.host[:16].tolist()}", f"{queries} a sequence, as q has; or use prefill")


class Planner:
    """The backend instances of one plan. `capacity` is a graph plan's; `replayed` says that calls will be captured."""

    def __init__(self, spec: Spec, device: torch.device, capacity: Capacity | None, replayed: bool) -> None:
        self._device, self._capacity, self._hardware = device, capacity, hardware.detect(device)
        self._usage = select.default_usage(spec, self._hardware, replayed)
        self._one_device = device.index is None or torch.accelerator.device_count() == 1
        self._runners: dict[tuple, Runner] = {}
        self._chosen: dict[tuple, Runner] = {}
        self.default_traits = Traits(spec, self._usage.aligned, self._usage.value_in_key)

    def choose(self, traits: Traits, step: Step | None, cache: select.Cache | None = None) -> Runner:
        """The runner for a step, or for any step. A graph plan keeps one for each `traits`, whatever the step."""
        profile = None if step is None or self._capacity else step.profile
        key = (traits, profile, _era, traits.spec.backend or os.environ.get("ATTNHUB_BACKEND")) if profile else traits
        if runner := self._chosen.get(key):
            return runner
        if cache is None and traits.cache:
            return self.choose(traits._replace(cache=()), step)
        usage = self._usage._replace(
            aligned=traits.aligned,
            value_in_key=traits.value_in_key,
            float_scales=traits.float_scales,
            tensor_scales=traits.tensor_scales,
        )
        if profile:
            usage = usage._replace(host_lens=profile[0], uniform_q=profile[1], max_q_len=profile[2], kind=profile[3])
            usage = usage._replace(max_seqs=profile[4])
        elif self._capacity:
            usage = usage._replace(max_seqs=seqs_bound(self._capacity.seqs))
        spec = traits.spec
        backend, row = select.choose(select.Request(spec, self._hardware, self._device, usage), cache)
        which = (backend, row, spec.alibi, spec.sinks)
        if (runner := self._runners.get(which)) is None:
            setup = Setup(spec, self._device, self._hardware, row, self._capacity)
            runner = self._runners[which] = Runner(backend, setup)
        if profile and hardware.capturing(self._device):  # A better backend may await a check that cannot run now.
            return runner
        return remember(self._chosen, key, runner)

    def prepare(self, runner: Runner, step: Step, form: Form, arguments: Arguments) -> Call:
        """Check a step against a call's tensors, plan it unless `runner` already has, and return the call."""
        live, cache, rows = step.live, form.cache, form.bounds.tokens
        if runner.step is not step:
            runner.read_lengths(live)
        if form.draft:
            check_draft_lengths(live.meta, form.draft)
        live.check_tensors(rows, cache)
        if rows and cache.pages and cache.page_size and has_work(step):
            runner.update(step)
            call = runner.bind(form.signature, arguments)
        else:
            call = _no_keys
        if arguments[3] is not None and live.meta.on_device:
            call = _sparing(live.meta.on_device, arguments[3], call)
        return call if self._one_device else _on(self._device, call)


def has_work(step: Step) -> bool:
    """Whether some query may see a key. Backends are asked for nothing else."""
    return bool(step.size and step.max_tokens and step.max_kv_len)


def _no_keys(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Result:
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)
    if extras.sinks is not None:
        lse[:] = extras.sinks
    return q.new_zeros(tensors.out_shape(q, k, v)) if out is None else out.zero_(), lse


def _sparing(indices: dict[str, torch.Tensor], like: torch.Tensor, call: Call) -> Call:
    """Refuse an `out` that overlaps the batch's device tensors, which later layers read too."""
    own, spans = overlap.footprint(like), []
    for name, index in indices.items():
        theirs, at = overlap.footprint(index), index.data_ptr()
        spans.append((at - own.span, at + theirs.span, at, theirs, name))

    def checked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: Any, extras: Extras) -> Result:
        out_at = out.data_ptr()
        for low, high, at, theirs, name in spans:
            if low < out_at < high and overlap.shares(own, theirs, at - out_at) and not out.is_meta:
                raise invalid("out", f"a tensor that shares memory with the batch's {name}", "one that does not")
        return call(q, k, v, out, extras)

    return checked


def _on(device: torch.device, call: Call) -> Call:
    def there(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Result:
        with on_device(device):
            return call(q, k, v, out, extras)

    return there


def invoke(
    call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras, lse: bool
) -> Output:
    """The end of the hot path."""
    if out is not None and out.is_inference():
        tensors.check_writable("out", out)
    if torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (out is not None and out.requires_grad)
        or (extras is not NO_EXTRAS and autograd.needs_guard(extras))
    ):
        result = _guarded(call, (q, k, v, out, extras))
    else:
        result = call(q, k, v, out, extras)
    return result if lse else result[0]  # type: ignore[return-value]


def _guarded(call: Call, arguments: Arguments) -> Result:
    return autograd.guarded(lambda: call(*arguments), (*arguments[:3], *arguments[4]))
