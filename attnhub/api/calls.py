"""From a chosen backend, a step and checked tensors to a call that is ready to launch, and the launch itself."""

import os
from typing import Any

import torch

from attnhub.api.forms import Form, bad_slope_rows, check_draft_lengths
from attnhub.backends.base import Result
from attnhub.core import autograd, hardware, overlap, tensors
from attnhub.core.errors import invalid
from attnhub.core.metadata import Metadata
from attnhub.core.spec import Spec
from attnhub.core.step import Capacity, Step
from attnhub.core.tensors import NO_EXTRAS, Arguments, Extras
from attnhub.dispatch.runner import Call, Runner

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def checked_step(meta: Metadata, spec: Spec, device: torch.device, capacity: Capacity, queries: int) -> Step:
    """The step for a batch that fits `spec` and `device`."""
    step = Step(meta, spec, device, capacity, queries)
    if meta.on_device and os.environ.get("ATTNHUB_CHECK") == "1" and not hardware.capturing(device):
        step.read_back()
    step.check_batch()
    return step


def prepare(runner: Runner, step: Step, form: Form, arguments: Arguments) -> Call:
    """Check a step against a call's tensors, plan it unless `runner` already has, and return the call."""
    live, cache, rows, out = step.live, form.cache, form.bounds.tokens, arguments[3]
    if runner.step is not step:
        runner.read_lengths(live)
    if form.draft:
        check_draft_lengths(live.meta, form.draft)
    live.check_tensors(rows, cache)
    if form.slope_rows is not None and step.size and form.slope_rows < (live.size or 1):  # A graph always reads a row.
        raise bad_slope_rows(form.slope_rows, live.size)
    if rows and cache.pages and cache.page_size and has_work(step):
        runner.update(step)
        call = runner.bind(form.signature, arguments)
    else:
        call = no_keys
    if out is not None and live.meta.on_device:
        call = protecting(live.meta.on_device, out, call)
    return hardware.pinned_to(step.device, call)


def has_work(step: Step) -> bool:
    """Whether some query may see a key. Backends are asked for nothing else."""
    return bool(step.size and step.max_tokens and step.max_kv_len)


def no_keys(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Result:
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)
    if extras.sinks is not None:
        lse[:] = extras.sinks
    return q.new_zeros(tensors.out_shape(q, k, v)) if out is None else out.zero_(), lse


def protecting(indices: dict[str, torch.Tensor], like: torch.Tensor, call: Call) -> Call:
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
