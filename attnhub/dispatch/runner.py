"""Runs one backend instance under the contract: allocates, adapts q and `out`, and applies the row's repairs."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from attnhub.backends.base import Backend, Result, Run, Setup
from attnhub.core import hardware, overlap, tensors
from attnhub.core.bounded import Bounded
from attnhub.core.spec import MAX_SCORE
from attnhub.core.step import Capacity, Step
from attnhub.core.tensors import NO_EXTRAS, Arguments, Extras, aligned
from attnhub.dispatch import repairs

Call = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, Extras], Result]

_ORDINARY = contextlib.nullcontext()


def lasting() -> contextlib.AbstractContextManager:
    """Where buffers that outlive a call are made: an inference tensor could not be written outside that mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _ORDINARY


class Runner:
    """`step` is the one that the backend has planned."""

    def __init__(self, backend: type[Backend], setup: Setup) -> None:
        self.name, self._spec, self._row = backend.name, setup.spec, setup.row
        self.trusted, self._device_type = backend.trusted, setup.device.type
        self._adds_sinks = setup.spec.sinks and "sinks" in setup.row.repairs
        if self._adds_sinks:
            setup = dataclasses.replace(setup, spec=dataclasses.replace(setup.spec, sinks=False, return_lse=True))
        if (cap := setup.spec.softcap) and backend.max_score < MAX_SCORE:
            # Such a cap changes no score that this backend takes, but could overflow inside it.
            cap = None if cap > 1e8 * backend.max_score else max(cap, 1e-10)
            setup = dataclasses.replace(setup, spec=dataclasses.replace(setup.spec, softcap=cap))
        with lasting():
            self._backend = backend(setup)
        self._empty = repairs.EmptyRows(setup.capacity is not None) if "empty_rows" in setup.row.repairs else None
        self._calls: Bounded[tuple, Call] = Bounded(64)  # Prefill brings a new shape with almost every step.
        self._rows: int | None = None
        self._whole: int | None = None  # The rows of a q for which this step needs no repair.
        self.step: Step | None = None

    def read_lengths(self, live: Step) -> None:
        """Bring device lengths and masks to the host and check them, if the backend needs them there."""
        if not live.has_host_lens and "host_lens" in self._row.needs:
            _ = live.host_q_lens, live.host_kv_lens, live.host_kv_starts, live.host_key_ranges, live.host_tree_mask
            live.check_batch()

    def update(self, step: Step) -> None:
        """Plan `step`, unless that is done."""
        if self.step is step:
            return
        self.step = None
        with lasting():
            self._backend.update(step)
            if self._empty:
                self._empty.update(step)
                self._rows = step.tokens
                plain = not (self._empty.possible or self._spec.return_lse or self._adds_sinks)
                self._whole = self._rows if plain else None
        self.step = step

    def forget_step(self) -> None:
        self.step = None
        self._backend._forget_step()

    def reserve_workspace(self, capacity: Capacity) -> None:
        with lasting():
            self._backend._reserve_workspace(capacity)

    def is_ready(self, step: Step, signature: tuple) -> bool:
        """Whether such a call would launch the backend's attention and no planning."""
        return self.step is step and signature in self._calls

    def bind(self, signature: tuple, arguments: Arguments) -> Call:
        """The call for tensors of this signature, in this step and every later one."""
        if (call := self._calls.get(signature)) is None:
            with lasting(), torch.no_grad():
                call = self._calls.put(signature, self._prepare(*arguments))
        return call

    def _prepare(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras
    ) -> Call:
        any_strides, draft = "any_strides" in self._row.features, q.ndim == 4
        lead, shape = q.shape[:-2], (q.shape[:-2].numel(), self._spec.q_heads, self._spec.value_dim)
        flat_q = q.flatten(0, -3)
        copy_q = not any_strides and not (aligned(flat_q) and flat_q.stride(1) == q.shape[-1])
        direct = out is not None and ((any_strides and not draft) or (out.is_contiguous() and aligned(out)))
        tidy = extras is not NO_EXTRAS and any(a is not b for a, b in zip(extras, tidy_extras(extras, q), strict=True))
        target = out.view(shape) if out is not None and direct else q.new_empty(shape)
        run = self._backend.bind(dense(flat_q) if copy_q else flat_q, k, v, target, tidy_extras(extras, q))
        run = self._shielded(run)
        if self._row.repairs:
            run = self._repaired(run, shape[0])
        if not (draft or copy_q or tidy or self._spec.return_lse) and (out is None or direct):
            if direct:
                return self._apart(run, (q, k, v, out, extras))
            allocating = _allocating(run, shape, q.shape == shape and q.is_contiguous())
            if self._backend._by_address and not self._row.repairs:  # For a caller that has other views of the tensors.
                vars(allocating)["by_address"] = hardware.pinned_to(q.device, run), self._backend
            return allocating

        def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Result:
            if draft:
                q = q.flatten(0, 1)
            if copy_q:
                q = dense(q)
            target = q.new_empty(shape) if out is None or not direct else out.view(shape) if draft else out
            result, lse = run(q, k, v, target, tidy_extras(extras, q) if tidy else extras)
            if lse is not None:
                lse = lse.contiguous().unflatten(0, lead) if draft else lse.contiguous()
            if out is None:
                return result.unflatten(0, lead) if draft else result, lse
            if result is not target or not direct:
                out.copy_(result.view(out.shape))
            return out, lse

        return self._apart(call, (q, k, v, out, extras)) if direct else call

    def _apart(self, direct: Run, arguments: Arguments) -> Call:
        """`direct` writes `out` while it reads. A call whose `out` overlaps an input goes through a new tensor."""
        q, k, v, out, extras = arguments
        assert out is not None
        by_q, by_k, by_v = (overlap.Pair(out, x) for x in (q, k, v))
        q_low, k_low, v_low, high = by_q.low, by_k.low, by_v.low, by_q.high
        others = [
            (i, pair.low, pair)
            for i, x in enumerate(extras)
            if isinstance(x, torch.Tensor) and x.device == out.device
            for pair in [overlap.Pair(out, x)]
        ]
        runner = weakref.proxy(self)  # A cycle would keep a dropped plan's workspace until the next collection.

        def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: Any, extras: Any) -> Result:
            at = out.data_ptr()
            shared = (
                (q_low < (distance := q.data_ptr() - at) < high and by_q[distance])
                or (k_low < (distance := k.data_ptr() - at) < high and by_k[distance])
                or (v_low < (distance := v.data_ptr() - at) < high and by_v[distance])
            )
            for i, low, pair in others:
                shared = shared or (low < (distance := extras[i].data_ptr() - at) < high and pair[distance])
            if shared:
                staged = (q, k, v, None, extras)
                result = runner.bind(tensors.signature(*staged), staged)(*staged)
            else:
                result = direct(q, k, v, out, extras)
            return result if result[0] is out else (out.copy_(result[0]), result[1])

        return call

    def _shielded(self, run: Run) -> Run:
        """`run` outside the caller's autocast. attnhub's own backends are not affected by it, and skip the test."""
        kind = self._device_type
        if self.trusted or not torch.amp.is_autocast_available(kind):
            return run

        def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
            if not torch.is_autocast_enabled(kind):
                return run(q, k, v, out, extras)
            with torch.autocast(kind, enabled=False):
                return run(q, k, v, out, extras)

        return call

    def _repaired(self, run: Run, q_rows: int) -> Run:
        run_any = self._shielded(self._backend.run)
        log2, empty, adds_sinks = "lse_log2" in self._row.repairs, self._empty, self._adds_sinks

        def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
            if self._whole == q_rows:
                return run(q, k, v, out, extras)
            inner, rows = extras._replace(sinks=None) if adds_sinks else extras, self._rows
            if rows is None or rows == q.shape[0]:
                out, lse = run(q, k, v, out, inner)
            else:
                head = out[:rows]
                result, lse = run_any(q[:rows], k, v, head, inner)
                if result is not head:
                    head.copy_(result)
                if lse is not None:
                    lse = torch.nn.functional.pad(lse, (0, 0, 0, q.shape[0] - rows))
            if lse is not None and log2:
                lse = repairs.natural_log(lse)
            if empty:
                empty.fill(out, 0)
                if lse is not None:
                    empty.fill_lse(lse, inner.sinks)
            if adds_sinks:
                assert lse is not None and extras.sinks is not None
                lse = repairs.add_sinks(out, lse, extras.sinks)
            return out, lse

        return call


def _allocating(run: Run, shape: tuple[int, ...], like_q: bool) -> Call:
    """The call when there is no `out` and nothing needs adapting."""

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Result:
        return run(q, k, v, torch.empty_like(q) if like_q else q.new_empty(shape), extras)

    return call


def dense(q: torch.Tensor) -> torch.Tensor:
    return q.clone(memory_format=torch.contiguous_format)


def tidy_extras(extras: Extras, q: torch.Tensor) -> Extras:
    """Make per-head tensors contiguous, and scales either Python floats or tensors on q's device."""
    if extras is NO_EXTRAS:
        return extras
    slopes, sinks = (None if x is None else x.contiguous() for x in (extras.alibi_slopes, extras.sinks))
    k_scale, v_scale = (
        None if x is None else x.contiguous() if isinstance(x, torch.Tensor) and x.device == q.device else float(x)
        for x in (extras.k_scale, extras.v_scale)
    )
    return Extras(alibi_slopes=slopes, sinks=sinks, k_scale=k_scale, v_scale=v_scale)
