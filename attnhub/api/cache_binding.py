"""What the cache operations share: host values, and running a call that is checked and bound once for its shapes."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attnhub import autograd, batch, hardware, tensors
from attnhub.batch import IndexLike
from attnhub.cache_calls import CacheCall, Constant
from attnhub.dispatch import cache_ops, registry
from attnhub.errors import invalid
from attnhub.planner import on_device
from attnhub.spec import finite
from attnhub.tensors import Scale

Run = Callable[..., None]

_REMEMBERED = 2048  # Prefill brings a new shape with almost every step.

_bound: dict[tuple, Run] = {}
registry.on_change(_bound.clear)


def checking(device: torch.device) -> bool:
    """Whether values on the device are read back to be checked."""
    return os.environ.get("ATTNHUB_CHECK") == "1" and not hardware.capturing(device)


def indices(name: str, value: IndexLike, device: torch.device) -> tuple[torch.Tensor, np.ndarray | None]:
    """Integers on the device, and on the host too if that is where they came from."""
    if isinstance(value, torch.Tensor) and not batch.on_host(value):
        return value, None
    host = batch.as_index(name, value)
    assert isinstance(host, np.ndarray)
    return torch.from_numpy(host) if device.type == "cpu" else Constant(host).on(device), host


def scale(name: str, value: Scale, device: torch.device) -> Scale:
    """None, a float that can divide, or a tensor on the device."""
    if value is None or (type(value) is float and 1e-37 < value < 1e37):
        return value
    if isinstance(value, torch.Tensor):
        if not (batch.on_host(value) or checking(device)):
            return value
        tensors.check_scale(name, value, device)
        value = value.item()
    if not 1e-37 < abs(number := finite(name, value)) < 1e37:
        raise invalid(name, number, "a number within float32's range, and not 0")
    return number


def signature(*values: Any) -> list:
    """Everything that checks and a bound launch depend on, for tensors; just the type of a scale or None."""
    return [
        (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15) if isinstance(x, torch.Tensor) else type(x)
        for x in values
    ]


def bound(
    op: str,
    call: CacheCall,
    check: Callable[[Any], None],
    backend: str | None,
    options: tuple,
    values: tuple,
) -> Run:
    """The function for `call`, all of whose tensors and scales are in `values`. New shapes are checked first."""
    key = None
    try:
        key = (op, backend, backend or os.environ.get("ATTNHUB_BACKEND"), options, *signature(*values))
        return _bound[key]
    except KeyError:
        pass
    except (TypeError, RuntimeError):  # Bad input, which `check` will name.
        key = None
    check(call)
    first = values[0]
    with on_device(first.device):
        run = cache_ops.bind(op, call, first.device, backend)
    if not first.numel():
        run = _nothing
    elif first.device.index is not None and torch.accelerator.device_count() > 1:
        run = _on(first.device, run)
    if key is not None:
        if len(_bound) >= _REMEMBERED:
            _bound.clear()
        _bound[key] = run
    return run


def _nothing(call: CacheCall) -> None:
    """What there is to do for no tokens."""


def _on(device: torch.device, run: Run) -> Run:
    def there(call: CacheCall) -> None:
        with on_device(device):
            run(call)

    return there


def finish(run: Run, call: CacheCall, result: Any, values: tuple) -> Any:
    """Run the call and return `result`, which it writes, under the inference-only guard."""
    if not autograd.needs_guard(values):
        run(call)
        return result

    def compute() -> Any:
        run(call)
        return result

    return autograd.guarded(compute, values)
