"""Prepares `sparse` once for each signature, and once more for each batch."""

from collections.abc import Callable
from typing import Any

import torch

from attnhub.api import calls
from attnhub.api.forms import Form
from attnhub.backends.base import Result, SparseRun
from attnhub.core import hardware, overlap, tensors
from attnhub.core.batch import Batch
from attnhub.core.chosen import Chosen
from attnhub.core.errors import Unsupported
from attnhub.core.spec import Spec
from attnhub.core.step import Capacity, Step
from attnhub.core.tensors import Arguments, Extras
from attnhub.dispatch import runner, sparse
from attnhub.dispatch.runner import Call
from attnhub.dispatch.select import Selection

Launch = Callable[..., Result]  # Takes the step, the indices and the counts, and then what a `Call` takes.

_captured: list[torch.Tensor] = []  # Host values that a graph copies at every replay. We cannot see when it is dropped.


class Bound:
    """The backend and its launch for every call with one signature. It holds none of their tensors."""

    def __init__(self, form: Form, arguments: Arguments, lists: Chosen, slots: bool, capturing: bool) -> None:
        """`lists` holds the caller's own tensors, and no step."""
        (spec, usage, _), indices = form.traits, lists.indices
        self.form, self._device = form, indices.device
        with hardware.on_device(self._device):
            selection, self.settled = sparse.choose(spec, usage._replace(cuda_graph=capturing), lists, slots)
        self.replayable = "cuda_graph" in selection.row.features
        has_work = indices.numel() and form.cache.pages and form.cache.page_size
        launch = _launch(selection, spec, arguments, lists) if has_work else _idle
        self.launch = hardware.pinned_to(self._device, launch)

    def for_batch(self, batch: Batch, out: torch.Tensor | None, stream: int, capturing: bool) -> tuple[Step, Launch]:
        """Check a batch against this call. A graph gets a step of its own, since a replay may find new lengths."""
        meta, spec, launch = batch._meta, self.form.traits.spec, self.launch
        if meta.masks:
            names = " or ".join(meta.masks)
            raise Unsupported(f"sparse does not support a batch with {names}. Leave the hidden keys out of the lists")
        key = ("sparse", spec.page_size, self._device, stream)
        if capturing or (step := batch._calls.get(key)) is None:
            step = calls.checked_step(meta, spec, self._device, Capacity(), 1)
            if not capturing:
                batch._calls[key] = step
        step.check_tensors(self.form.bounds.tokens, self.form.cache)
        if not calls.has_work(step):
            launch = _idle
        elif capturing:
            launch = _keeping_staged(launch)
        if out is not None and meta.on_device:
            launch = _protecting(meta.on_device, out, launch)
        return step, launch


def _idle(step: Step | None, indices: torch.Tensor, counts: torch.Tensor | None, *arguments: Any) -> Result:
    return calls.no_keys(*arguments)


def _keeping_staged(launch: Launch) -> Launch:
    def keeping(step: Step, *rest: Any) -> Result:
        result = launch(step, *rest)
        _captured.extend(step.staged)
        return result

    return keeping


def _protecting(on_device: dict[str, torch.Tensor], like: torch.Tensor, launch: Launch) -> Launch:
    """Refuse an `out` that overlaps the batch's device tensors, as attention does."""
    check: Call = calls.protecting(on_device, like, lambda q, k, v, out, extras: (q, None))

    def checked(step: Step, indices: torch.Tensor, counts: torch.Tensor | None, *arguments: Any) -> Result:
        check(*arguments)
        return launch(step, indices, counts, *arguments)

    return checked


def _launch(selection: Selection, spec: Spec, arguments: Arguments, lists: Chosen) -> Launch:
    """Adapts the arguments to the backend, which is bound by the first call that has work for it."""
    (q, k, v, out, extras), (indices, counts, block_size, _) = arguments, lists
    backend, any_strides = selection.backend, "any_strides" in selection.row.features
    shape, shared = (len(q), spec.q_heads, spec.value_dim), indices.ndim == 2
    copy_q = not any_strides and not (tensors.aligned(q) and q.stride(1) == q.shape[-1])
    copy_indices, copy_counts = indices.stride(-1) != 1, counts is not None and counts.stride(0) != 1
    direct = out is not None and (any_strides or (out.is_contiguous() and tensors.aligned(out)))
    tidy = any(a is not b for a, b in zip(extras, runner.tidy_extras(extras, q), strict=True))
    values = (out, q, k, v, indices, counts, *extras)
    watch, places = overlap.Watch(values, (0,)), [i for i, x in enumerate(values) if isinstance(x, torch.Tensor)]
    runs: dict[bool, SparseRun] = {}  # By whether it writes the caller's `out` or a new tensor.

    def launch(
        step: Step | None, indices: Any, counts: Any, q: Any, k: Any, v: Any, out: Any, extras: Extras
    ) -> Result:
        if in_place := direct:
            now: tuple = (out, q, k, v, indices, counts, *extras)
            in_place = not watch.among([now[i].data_ptr() for i in places])
        if copy_q:
            q = runner.dense(q)
        if copy_indices:
            indices = runner.dense(indices)
        if copy_counts:
            counts = runner.dense(counts)
        if tidy:
            extras = runner.tidy_extras(extras, q)
        target = out if in_place else q.new_empty(shape)
        chosen = Chosen(indices.unsqueeze(1) if shared else indices, counts, block_size, step)
        if (run := runs.get(in_place)) is None:
            with runner.lasting(), torch.no_grad():
                run = runs[in_place] = backend._bind_sparse(spec, q, k, v, target, extras, chosen)
        result, lse = run(q, k, v, target, extras, chosen)
        return result if out is None or result is out else out.copy_(result), lse

    return launch
