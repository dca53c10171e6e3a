"""CUDA graphs on a CPU: a capture records calls with their tensors, and a replay makes the same calls again.

So, as on a GPU, a replay sees new values only in the memory that was captured, and decides nothing anew.
"""

import contextlib
import functools
import types

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import GridExecutor

from attnhub import Plan
from attnhub.core import hardware
from attnhub.integrations import _mla
from attnhub.integrations.vllm import _impl, _plans, _sparse

_capture = None


class Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        with torch.inference_mode():
            for function, args, keywords, results in self.calls:
                again = function(*args, **keywords)
                for old, new in zip(_pytree.tree_leaves(results), _pytree.tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def reset(self):
        self.calls = []


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        _capture.calls.append((function, args, kwargs or {}, results))
        return results


@contextlib.contextmanager
def _graph(graph, *args, **keywords):
    global _capture
    _capture = graph
    try:
        with _Recorder():
            yield
    finally:
        _capture = None


def _record_whole(owner, name):
    """For what is a kernel launch on a GPU, and on a CPU reads its tensors' values in Python."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def recorded(*args, **keywords):
        if _capture is None:
            return function(*args, **keywords)
        with _disable_current_modes():
            results = function(*args, **keywords)
        _capture.calls.append((function, args, keywords, results))
        return results

    setattr(owner, name, recorded)


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _graph
    torch.cuda.is_current_stream_capturing = lambda: _capture is not None
    _plans.hardware = types.SimpleNamespace(
        capturing=lambda device: _capture is not None, stream_reader=hardware.stream_reader
    )
    _record_whole(GridExecutor, "__call__")
    _record_whole(_plans.KindPlans, "_plan_graph")
    _record_whole(Plan, "run")
    _record_whole(_sparse.AttnHubSparseImpl, "forward_mqa")
    _record_whole(_impl, "write_kv")
    _record_whole(_mla, "write_kv")
