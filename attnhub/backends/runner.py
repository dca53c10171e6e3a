"""Runs one backend instance under the contract: allocates, adapts q and `out`, and applies the row's repairs."""

import dataclasses
from collections.abc import Callable

import torch

from attnhub.backends import repairs
from attnhub.backends.base import Backend, Result, Run, Setup
from attnhub.step import Step
from attnhub.tensors import NO_EXTRAS, Extras, aligned

Call = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, Extras], Result]

_REMEMBERED = 64  # Prepared calls kept a runner. Prefill brings a new shape with almost every step.


class Runner:
    def __init__(self, backend: type[Backend], setup: Setup) -> None:
        self.name, self._spec, self._row = backend.name, setup.spec, setup.row
        self._adds_sinks = setup.spec.sinks and "sinks" in setup.row.repairs
        if self._adds_sinks:
            setup = dataclasses.replace(setup, spec=dataclasses.replace(setup.spec, sinks=False, return_lse=True))
        with torch.inference_mode(False):
            self._backend = backend(setup)
        self._empty = repairs.EmptyRows(setup.capacity is not None) if "empty_rows" in setup.row.repairs else None
        self._calls: dict[tuple, Call] = {}
        self._rows: int | None = None
        self.step: Step | None = None

    def update(self, step: Step) -> None:
        self.step = None
        if "host_lens" in self._row.needs and not step.live.has_host_lens:
            _ = step.live.host_q_lens, step.live.host_kv_lens, step.live.host_kv_starts
            step.live.check_batch()
        self._backend.update(step)
        if self._empty:
            self._empty.update(step)
            self._rows = step.tokens
        self.step = step

    def bind(
        self, key: tuple, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras
    ) -> Call:
        """The call for tensors whose `signature` is `key`."""
        if key not in self._calls:
            if len(self._calls) >= _REMEMBERED:
                self._calls.clear()
            self._calls[key] = self._prepare(q, k, v, out, extras)
        return self._calls[key]

    def _prepare(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras
    ) -> Call:
        any_strides, draft = "any_strides" in self._row.features, q.ndim == 4
        lead, shape = q.shape[:-2], (q.shape[:-2].numel(), self._spec.q_heads, self._spec.value_dim)
        flat_q = q.flatten(0, -3)
        copy_q = not any_strides and not (aligned(flat_q) and flat_q.stride(1) == q.shape[-1])
        direct = out is not None and out.data_ptr() not in (q.data_ptr(), k.data_ptr(), v.data_ptr())
        if out is not None and direct:
            direct = (any_strides and not draft) or (out.is_contiguous() and aligned(out))
        tidy = extras is not NO_EXTRAS and any(a is not b for a, b in zip(extras, _tidy(extras, q), strict=True))
        target = out.view(shape) if out is not None and direct else q.new_empty(shape)
        run = self._backend.bind(_dense(flat_q) if copy_q else flat_q, k, v, target, _tidy(extras, q))
        if self._row.repairs:
            run = self._repaired(run)

        def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> Result:
            if draft:
                q = q.flatten(0, 1)
            if copy_q:
                q = _dense(q)
            target = q.new_empty(shape) if out is None or not direct else out.view(shape) if draft else out
            result, lse = run(q, k, v, target, _tidy(extras, q) if tidy else extras)
            if lse is not None:
                lse = lse.contiguous().unflatten(0, lead) if draft else lse.contiguous()
            if out is None:
                return result.unflatten(0, lead) if draft else result, lse
            if result is not target or not direct:
                out.copy_(result.view(out.shape))
            return out, lse

        return call

    def _repaired(self, run: Run) -> Run:
        log2, empty, adds_sinks = "lse_log2" in self._row.repairs, self._empty, self._adds_sinks

        def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
            inner, rows = extras._replace(sinks=None) if adds_sinks else extras, self._rows
            if rows is None or rows == q.shape[0]:
                out, lse = run(q, k, v, out, inner)
            else:
                head = out[:rows]
                result, lse = self._backend.run(q[:rows], k, v, head, inner)
                if result is not head:
                    head.copy_(result)
                if lse is not None:
                    lse = torch.nn.functional.pad(lse, (0, 0, 0, q.shape[0] - rows))
            if lse is not None and log2:
                lse = repairs.natural_log(lse)
            if empty:
                empty.fill(out, 0)
                if lse is not None:
                    empty.fill(lse, -torch.inf)
            if adds_sinks:
                assert lse is not None and extras.sinks is not None
                lse = repairs.add_sinks(out, lse, extras.sinks)
            return out, lse

        return call


def _dense(q: torch.Tensor) -> torch.Tensor:
    return q.clone(memory_format=torch.contiguous_format)


def _tidy(extras: Extras, q: torch.Tensor) -> Extras:
    """Make per-head tensors contiguous, and scales either Python floats or tensors on q's device."""
    slopes, sinks = (None if x is None else x.contiguous() for x in extras[:2])  # type: ignore[union-attr]
    k_scale, v_scale = (
        x if x is None or (isinstance(x, torch.Tensor) and x.device == q.device) else float(x) for x in extras[2:]
    )
    return Extras(slopes, sinks, k_scale, v_scale)
