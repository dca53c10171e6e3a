"""Runs a model that has no weights.

A weight, and every tensor computed from one, is *unknown*: a CPU tensor of the right shape whose strides are all 0, so
that it takes no memory and reads as zeros. Operators on unknown tensors only work out the result's shape. Positions
and masks do not depend on weights, so they keep their real values. Plain meta tensors would lose those, and would fail
wherever a model branches on a value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_LARGEST_KNOWN = 1 << 24  # Elements. Masks and positions of a few tokens are far smaller.
_NEED_STRIDES = {torch.ops.aten.view_as_complex.default, torch.ops.aten.view_as_real.default, torch.ops.aten.view.dtype}


class _Shape(NamedTuple):
    size: torch.Size
    dtype: torch.dtype


def _map(change: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """Change each `kind` in an operator's arguments or results. Lists become tuples, which can be hashed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return tuple([_map(change, kind, item) for item in value])
    return value


def _shape(tensor: torch.Tensor) -> _Shape:
    return _Shape(tensor.shape, tensor.dtype)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _as_positions(index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """A boolean index as integer ones, whose result has a shape that does not depend on their values."""
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else (index,)


class Weightless(TorchDispatchMode):
    """`watch` is told of each operator and its arguments."""

    def __init__(self, watch: Callable[[Any, tuple[Any, ...]], None]) -> None:
        super().__init__()
        self._watch = watch
        self._zeros: dict[torch.dtype, torch.Tensor] = {}
        self._unknown: dict[int, torch.Tensor] = {}  # By address. Held, so that no address is used again.
        self._results: dict[object, Any] = {}  # Meta kernels are slow, and a model's layers repeat.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and torch's guard against that is slow.

    def unknown(self, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._zeros:
            zero = self._zeros[dtype] = torch.zeros((), dtype=dtype)
            self._unknown[zero.data_ptr()] = zero
        return self._zeros[dtype].expand(size)

    def knows(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage().data_ptr() not in self._unknown

    def adopt(self, model: torch.nn.Module) -> None:
        """Replace the tensors of a model that was built on the meta device."""
        for module in model.modules():
            for table in (module._parameters, module._buffers, vars(module)):
                for name, tensor in table.items():
                    if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                        table[name] = self.unknown(tensor.shape, tensor.dtype)  # type: ignore[assignment]

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._watch(op, args)
        is_view = (op.is_view and op not in _NEED_STRIDES) or torch.Tag.inplace_view in op.tags
        if is_view or torch.Tag.data_dependent_output in op.tags:
            return op(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        _map(tensors.append, torch.Tensor, (*args, *kwargs.values()))
        if tensors and all(map(self.knows, tensors)):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            written = kwargs.get("out", args[0])
            if written.numel():
                self._unknown.setdefault(written.untyped_storage().data_ptr(), written)
            return written
        result = self._result(op, args, kwargs)
        if not tensors and not (isinstance(result, _Shape) and result.size.numel() > _LARGEST_KNOWN):
            return op(*args, **kwargs)
        return _map(lambda shape: self.unknown(*shape), _Shape, result)

    def _result(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The shapes of an operator's results."""
        if op is torch.ops.aten.index.Tensor:
            args = (args[0], [each for index in args[1] for each in _as_positions(index)])
        elif torch.Tag.dynamic_output_shape in op.tags:
            return _map(_shape, torch.Tensor, op(*args, **kwargs))
        # The types count, as 1 and 1.0 are equal yet give results of different dtypes.
        key = _map(_shape, torch.Tensor, (op, args, tuple(kwargs.items()), tuple(map(type, args))))
        if key not in self._results:
            options = {name: _map(_on_meta, torch.Tensor, value) for name, value in kwargs.items()}
            options |= {"device": "meta"} if "device" in options else {}
            self._results[key] = _map(_shape, torch.Tensor, op(*_map(_on_meta, torch.Tensor, args), **options))
        return self._results[key]
