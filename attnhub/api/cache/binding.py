"""What the cache operations share: host values, and running a call that is checked and bound once for its shapes."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from attnhub.core import autograd, batch, hardware, overlap, tensors
from attnhub.core.batch import IndexLike
from attnhub.core.bounded import Bounded
from attnhub.core.cache_calls import CacheCall, Constant
from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_HEADS, MAX_TOKENS
from attnhub.core.tensors import Scale
from attnhub.core.values import finite
from attnhub.dispatch import cache_ops, registry

Run = Callable[..., None]


class Bound(NamedTuple):
    """An operation for one signature. `overlaps.among` takes the addresses that `find` gave."""

    run: Run
    overlaps: overlap.Watch


_bound: Bounded[tuple, Bound] = Bounded(2048)  # Prefill brings a new shape with almost every step.
registry.on_change(_bound.clear)


def checking(device: torch.device) -> bool:
    """Whether values on the device are read back to be checked."""
    return os.environ.get("ATTNHUB_CHECK") == "1" and not hardware.capturing(device)


def indices(name: str, value: IndexLike, device: torch.device) -> tuple[torch.Tensor, np.ndarray | None]:
    """Integers on the device, and on the host too if that is where they came from."""
    if isinstance(value, torch.Tensor) and not batch.on_host(value):
        return value, None
    host = batch.as_index(name, value, MAX_TOKENS + 1)
    assert isinstance(host, np.ndarray)
    return torch.from_numpy(host) if device.type == "cpu" else Constant(host).on(device), host


def scale(name: str, value: Scale, device: torch.device) -> Scale:
    """None, a float that can divide, or a tensor on the device."""
    if value is None or (type(value) is float and 1e-37 < value < 1e37):
        return value
    if isinstance(value, torch.Tensor):
        if not (batch.on_host(value) or checking(device)):
            return value
        if tensors.tensor(name, value).numel() != 1:  # The operation's own checks see to its shape and device.
            for each in value.tolist() if value.ndim == 1 and len(value) <= MAX_HEADS else ():
                _divisor(name, each)
            return value
        tensors.check_scale(name, value, device, 1)
        value = value.item()
    return _divisor(name, value)


def _divisor(name: str, value: object) -> float:
    if not 1e-37 < abs(number := finite(name, value)) < 1e37:
        raise invalid(name, number, "a number within float32's range, and not 0")
    return number


def find(op: str, backend: str | None, options: tuple, values: tuple) -> tuple[tuple | None, Bound | None, list[int]]:
    """A call's key, its operation if such a call has been checked, and its tensors' addresses. On the hot path.

    The key holds everything that checks and a bound launch depend on: for a scale or None in `values`, just its type.
    """
    parts: list[Any] = [op, backend, os.environ.get("ATTNHUB_BACKEND") if backend is None else None, options]
    addresses = []
    try:
        for x in values:
            if x is not None and isinstance(x, torch.Tensor):
                addresses.append(at := x.data_ptr())
                parts.append((x.shape, x.stride(), x.dtype, x.device, at & 15))
            else:
                parts.append(type(x))
        key = tuple(parts)
        return key, _bound.get(key), addresses
    except (TypeError, ValueError, RuntimeError):  # Bad input, which the checks will name.
        return None, None, addresses


def bind(
    key: tuple | None, op: str, call: CacheCall, backend: str | None, values: tuple, written: Iterable[int]
) -> Bound:
    """The operation for a call that has passed its checks. `written` are the places of its outputs in `values`."""
    if backend is not None and not isinstance(backend, str):
        raise invalid("backend", repr(backend), "a backend's name or None")
    first = values[0]
    with hardware.on_device(first.device):
        run, settled, _ = cache_ops.bind(op, call, first.device, backend)
    if not first.numel():
        run, written = _nothing, ()
    bound = Bound(run=hardware.pinned_to(first.device, run), overlaps=overlap.Watch(values, written))
    return _bound.put(key, bound) if key is not None and settled else bound


def check_writable(names: tuple[str, str], k_cache: torch.Tensor, v_cache: torch.Tensor) -> None:
    if not torch.is_inference_mode_enabled() and (k_cache.is_inference() or v_cache.is_inference()):
        tensors.check_writable(names[0], k_cache)
        tensors.check_writable(names[1], v_cache)


def apart(overlaps: list[tuple[int, int]], values: tuple, outputs: dict[int, str]) -> list:
    """`values` with a copy of each input that an output overlaps. Outputs, named by their places, may not overlap."""
    for i, j in overlaps:
        if j in outputs:
            raise invalid(outputs[j], f"a tensor that shares memory with {outputs[i]}", "one that does not")
    read = {j for _, j in overlaps}
    return [overlap.snapshot(x) if j in read else x for j, x in enumerate(values)]


def _nothing(call: CacheCall) -> None:
    """What there is to do for no tokens."""


def finish(run: Run, call: CacheCall, result: Any, values: tuple) -> Any:
    """Run the call and return `result`, which it writes, under the inference-only guard."""
    if not autograd.needs_guard(values):
        run(call)
        return result

    def compute() -> Any:
        run(call)
        return result

    return autograd.guarded(compute, values)
