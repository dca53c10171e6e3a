"""What `torch.compile` sees: opaque operators that write into their arguments, and handles for Python objects.

Public functions go through an operator only while they are being compiled. An operator never returns its result,
because Inductor then copies the KV cache. Plans and batches travel as host tensors, because an integer would be
baked into the graph and compiled again for each.
"""

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from attnhub.core import autograd
from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_TOKENS

_library = torch.library.Library("attnhub", "DEF")
_objects: dict[int, weakref.ref] = {}  # A `WeakValueDictionary` costs microseconds for each batch.
_numbers = itertools.count(int.from_bytes(os.urandom(7), "big"))  # Another process's handle then matches nothing.


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any] | None = None, tags: Iterable[torch.Tag] = ()
) -> None:
    """Register `torch.ops.attnhub.<name>` for every device. With no `fake`, it returns nothing."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnhub::{name}", fake or (lambda *args, **kwargs: None), lib=_library)


class _Owner(np.ndarray):
    """A handle's memory, which keeps `target` alive."""

    target: object


def handle(target: object, owning: bool = False) -> torch.Tensor:
    """A host tensor that `resolve` turns back into `target`, for as long as that lives (or, if `owning`, this does)."""
    number = next(_numbers)
    _objects[number] = weakref.ref(target, functools.partial(_objects.pop, number))
    array = np.array([number], np.int64)
    if owning:
        array = owner = array.view(_Owner)
        owner.target = target
    return torch.from_numpy(array)


def resolve(name: str, handle: torch.Tensor) -> Any:
    reference = _objects.get(int(handle.item()))
    if reference is None or (target := reference()) is None:
        raise invalid(name, "one that no longer exists", "it to live until the compiled call returns")
    return target


def detach(x: Any) -> Any:
    """An operator's argument without its history."""
    return x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x


TENSOR, TEXT = (torch.Tensor,), (str,)
INTEGER = (int, np.integer, np.bool_, np.ndarray, torch.Tensor)  # The compiler sees NumPy's scalars as arrays.
NUMBER = (float, np.floating, *INTEGER)


def expect(kinds: tuple[type, ...], optional: bool = False, **arguments: object) -> None:
    """Raise `InvalidInput` for a type that an operator's schema would reject. Values are checked when it runs."""
    for name, value in arguments.items():
        if not (isinstance(value, kinds) or (optional and value is None)):
            raise invalid(name, type(value).__name__, kinds[0].__name__)


def new_output(like: torch.Tensor, shape: Sequence[int], tokens: int, dtype: torch.dtype | None = None) -> tuple:
    """The tensor for an operator to write, and the one to return. A call that is too large to run gets one element."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It loads SymPy, as compiling does.

    if statically_known_true(tokens > MAX_TOKENS):
        target = like.new_empty([1] * len(shape), dtype=dtype)
        return target, target.expand(shape)
    target = like.new_empty(shape, dtype=dtype)
    return target, target


def _check_integers(name: str, value: Any) -> None:
    for item in value:
        if isinstance(item, (list, tuple)):
            _check_integers(name, item)
        elif not isinstance(item, (range, *INTEGER)):
            raise invalid(name, f"{type(value).__name__} of {type(item).__name__}", "integers")


def indices(name: str, value: Any) -> torch.Tensor | None:
    """Lengths or indices as an operator takes them."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, (np.ndarray, range)):
        _check_integers(name, value if isinstance(value, (list, tuple)) else [value])
    index = torch.from_numpy(value) if isinstance(value, np.ndarray) else torch.tensor(value, device="cpu")
    return index if index.numel() else index.long()  # An empty list takes the default dtype.


SCALES = "Tensor? k_scale, float? k_float, Tensor? v_scale, float? v_float"  # A schema has no float-or-tensor.


def split_scales(*scales: Any) -> list:
    """`k_scale` and `v_scale` as the arguments that `SCALES` declares."""
    expect(NUMBER, optional=True, k_scale=scales[0], v_scale=scales[1])
    return [part for x in scales for part in ((detach(x), None) if isinstance(x, torch.Tensor) else (None, x))]


def join_scales(k_scale: Any, k_float: Any, v_scale: Any, v_float: Any) -> tuple[Any, Any]:
    return k_float if k_scale is None else k_scale, v_float if v_scale is None else v_scale


def guarded(result: torch.Tensor, inputs: Iterable[object], out: torch.Tensor | None = None) -> torch.Tensor:
    """`autograd.guarded` for compiled code. `out` is the caller's tensor, if `result` was written there."""
    sources = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (sources and torch.is_grad_enabled()):
        return result if out is None else out
    result = torch.ops.attnhub.inference_only(result, sources)
    return result if out is None else out.copy_(result)


def claim(x: torch.Tensor) -> None:
    """Call this on the second of two tensors that an operator writes, if the two may be views of one.

    Inductor lets an operator write only one graph input of each storage in place. It copies the other, from the wrong
    address if that has an offset. After this write, which does nothing, `x` is no longer a graph input.
    """
    torch.ops.attnhub.claim(detach(x))


def _remember_sources(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    ctx.sources = [(x.shape, x.dtype) for x in inputs[1]]


def _refuse_later(ctx: Any, grad: torch.Tensor) -> tuple[None, list[torch.Tensor]]:
    """The backward pass is traced along with the forward one, so it must raise only when it is run."""
    return None, [torch.ops.attnhub.no_backward(grad, shape, dtype) for shape, dtype in ctx.sources]


def _copy(result: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return result.clone()


define("claim(Tensor(a!) x) -> ()", lambda x: None)
define("inference_only(Tensor result, Tensor[] inputs) -> Tensor", _copy, _copy)
define(
    "no_backward(Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor",
    lambda *args: autograd.refuse(),
    lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype),
)
torch.library.register_autograd("attnhub::inference_only", _refuse_later, setup_context=_remember_sources, lib=_library)
