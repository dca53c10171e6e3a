"""The way of a call: a look-up by signature, the layer that was bound for it, and the operators for `torch.compile`."""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from attnhub.api import compiled
from attnhub.api.cache import binding
from attnhub.core import autograd, batch, hardware, torch_ops
from attnhub.core.bounded import Bounded
from attnhub.core.values import power_of_two
from attnhub.dispatch import registry, select
from attnhub.integrations.flash_attn._arguments import Inputs, Options, allocator, check
from attnhub.integrations.flash_attn._by_batch import ByBatch

Result = tuple[torch.Tensor, torch.Tensor | None]
Layer = Callable[[Inputs, torch.Tensor], torch.Tensor | None]  # Writes `out`, and returns the LSE `[tokens, Hq]`.
Bound = tuple[Layer, Callable[[torch.Tensor], torch.Tensor]]  # With what makes `out` from q.


class _Scope(NamedTuple):
    """What one thread has bound for one stream, whose order protects the plans' buffers."""

    layers: Bounded[tuple, Bound]  # By signature.
    plans: Bounded


_Scopes = Bounded[tuple[int, int], _Scope]  # By stream and thread.

_STREAMS = 64
_KINDS = 256  # Enough for a model whose every layer has its own options.
_scopes: _Scopes = Bounded(_STREAMS)
# A graph gets scopes of its own, as it may be replayed on any stream and beside any other. The buffers then come from
# its memory pool, and its first layer of each kind builds the work list at every replay. They are dropped at the next
# call outside that capture, so that the pool can go when the graph does.
_captured: Bounded[object, _Scopes] = Bounded(1)
registry.on_change(_scopes.clear)
registry.on_change(_captured.clear)

# `os.environ.get` raises and catches for a variable that is not set, which would take a tenth of a layer's time.
_setting = os.environ._data.get  # type: ignore[attr-defined]
_BACKEND, _CHECK = map(os.environ.encodekey, ("ATTNHUB_BACKEND", "ATTNHUB_CHECK"))


@functools.cache
def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _capture_id(stream: int) -> object:
    """What tells the capture under way from every other. Except on CUDA it is always new, so each call plans."""
    if not torch.version.cuda:
        return object()
    status, number = ctypes.c_int(), ctypes.c_uint64()
    asked = (ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(number), None, None, None)
    if error := _cuda_driver().cuStreamGetCaptureInfo_v2(*asked):
        raise RuntimeError(f"cuStreamGetCaptureInfo failed with CUDA error {error}")
    return number.value


def _scope(device: torch.device) -> _Scope:
    scopes = _scopes
    if stream := hardware.current_stream(device):  # The default stream cannot be captured.
        with hardware.on_device(device):
            if hardware.capturing(device):
                scopes = _captured.get(capture := _capture_id(stream)) or _captured.put(capture, Bounded(_STREAMS))
    if _captured and scopes is _scopes:
        _captured.clear()
    return scopes.get(where := (stream, get_ident())) or scopes.put(where, _Scope(Bounded(_KINDS), Bounded(_KINDS)))


def _is_for_triton(x: Inputs) -> bool:
    """Whether the tensors are where the host cannot read them, and no setting asks for another way."""
    if batch.on_host(x.q) or binding.checking(x.q.device):
        return False
    triton, named = registry.backends()["triton"], select.named_backend(None)
    if named is not None:
        return named is triton
    return x.q.is_cuda and not registry.unavailable(triton, hardware.detect(x.q.device))


def _bind(scope: _Scope | None, x: Inputs, options: Options) -> Bound:
    spec, sizes = check(x, options)
    device, shape = x.q.device, (*x.q.shape[:-1], spec.value_dim)
    layer: Layer | None = None
    if scope and sizes.seqs and sizes.max_queries and sizes.capacity and len(x.k) and _is_for_triton(x):
        from attnhub.integrations.flash_attn import _resident, _trial

        with hardware.on_device(device), torch.no_grad():
            if _trial.is_trusted(device):
                layer = _resident.bind(scope.plans, spec, sizes, options, x, x.q.new_empty(shape))
    run = (layer or ByBatch(spec, sizes, options.rotary_interleaved)).__call__  # type: ignore[operator]
    return hardware.pinned_to(device, run), allocator(x.q, shape)


def _find(x: Inputs, options: Options) -> Bound:
    keys = options.max_seqlen_k  # It grows with every decode step, and only its order of magnitude matters.
    rounded = (*options[:8], power_of_two(keys)) if keys else options
    try:
        layouts = [t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in x]
        key = (rounded, x.k.data_ptr() == x.v.data_ptr(), _setting(_BACKEND), _setting(_CHECK), *layouts)
        device = x.q.device
    except (AttributeError, TypeError, RuntimeError):  # Bad input, which the checks will name.
        return _bind(None, x, Options(*rounded))
    scope = _scope(device)
    return scope.layers.get(key) or scope.layers.put(key, _bind(scope, x, Options(*rounded)))


def _lse_shape(q: torch.Tensor) -> tuple[int, ...]:
    return (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])


def _run(x: Inputs, options: Options, out: torch.Tensor | None = None, lse: torch.Tensor | None = None) -> Result:
    layer, allocate = _find(x, options)
    out = allocate(x.q) if out is None else out
    ours = layer(x, out)
    if ours is None:
        return out, None
    lse = ours.new_empty(_lse_shape(out)) if lse is None else lse
    # flash-attn puts the heads before the queries, and gives +inf for a query with no key.
    return out, torch.nan_to_num(ours.view(out.shape[:-1]).mT, math.nan, math.inf, math.inf, out=lse)


def attend(x: Inputs, options: Options) -> Result:
    if is_dynamo_compiling():
        return _trace(x, options)
    if torch.is_grad_enabled():
        for each in x:
            if each is not None and getattr(each, "requires_grad", False):
                return autograd.guarded(lambda: _run(x, options), x)
    return _run(x, options)


def _trace(x: Inputs, options: Options) -> Result:
    q = x.q
    torch_ops.expect(torch_ops.TENSOR, q=q, k=x.k, v=x.v)
    torch_ops.expect(torch_ops.TENSOR, True, **dict(zip(Inputs._fields, x, strict=True)))
    tokens = math.prod(q.shape[:-2])
    target, out = torch_ops.new_output(q, (*q.shape[:-1], *x.v.shape[-1:]), tokens)
    lse_target, lse = (
        torch_ops.new_output(q, _lse_shape(q), tokens, torch.float32) if options.return_lse else (None, None)
    )
    if x.new_k is None:
        torch.ops.attnhub.flash_attn(target, lse_target, *map(torch_ops.detach, x), *options)
    else:
        torch_ops.claim(x.v)
        torch.ops.attnhub.flash_attn_append(target, lse_target, *map(torch_ops.detach, x), *options)
    return torch_ops.guarded(out, x), None if lse is None else torch_ops.guarded(lse, x)


def _kernel(out: torch.Tensor, lse: torch.Tensor | None, *args: Any) -> None:
    count = len(Inputs._fields)
    _run(Inputs(*args[:count]), Options(*args[count:]), out, lse)


_OPTIONAL = ", ".join(f"Tensor? {name}" for name in Inputs._fields[3:])
_OPTIONS = (
    "str function, float? softmax_scale, bool causal, SymInt left, SymInt right, float softcap, bool return_lse, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, SymInt? cache_seqlen, int num_splits, bool rotary_interleaved"
)
for _name, _caches in (("flash_attn", "Tensor k, Tensor v"), ("flash_attn_append", "Tensor(c!) k, Tensor(d!) v")):
    _schema = f"{_name}(Tensor(a!) out, Tensor(b!)? lse, Tensor q, {_caches}, {_OPTIONAL}, {_OPTIONS}) -> ()"
    torch_ops.define(_schema, _kernel, tags=compiled.PLANNED)
