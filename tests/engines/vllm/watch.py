"""Counts what the plugin does in a process, and on a GPU makes it an error for the plugin to wait for the device."""

import collections
import functools

import psutil
import torch

from attnhub import Plan
from attnhub.integrations import _mla
from attnhub.integrations.vllm import _spans, _sparse
from attnhub.integrations.vllm._builder import AttnHubBuilder
from attnhub.integrations.vllm._impl import AttnHubImpl
from attnhub.integrations.vllm._mla_builder import AttnHubMLABuilder
from attnhub.integrations.vllm._mla_impl import AttnHubMLAImpl
from attnhub.kernels import compat


def start():
    """Call it when the engine has warmed up. The counts that it returns keep growing."""
    counts = collections.Counter()

    def count(owner, name, label, no_sync=False):
        function, no_sync = getattr(owner, name), no_sync and torch.cuda.is_available()

        @functools.wraps(function)
        def counted(*args, **keywords):
            counts[label] += 1
            if not no_sync:
                return function(*args, **keywords)
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function(*args, **keywords)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        setattr(owner, name, counted)

    for builder, impl, attend in (
        (AttnHubBuilder, AttnHubImpl, "forward"),
        (AttnHubMLABuilder, AttnHubMLAImpl, "forward_mqa"),
    ):
        count(builder, "build", "steps", no_sync=True)
        count(impl, attend, "eager_layers", no_sync=True)
        count(impl, "do_kv_cache_update", "eager_writes", no_sync=True)
    count(_sparse.AttnHubSparseBuilder, "build", "steps", no_sync=True)
    count(_sparse.AttnHubSparseImpl, "forward_mqa", "eager_layers", no_sync=True)
    count(_sparse.AttnHubSparseImpl, "warm_up_lists", "warm_ups")
    count(AttnHubMLAImpl, "forward_mha", "expanded_layers", no_sync=True)
    count(_spans, "key_ranges", "span_steps")
    count(_mla, "merge", "merges")
    count(Plan, "warmup", "warm_ups")
    count(compat, "compile_kernel", "compiles")
    count(torch.cuda.CUDAGraph, "replay", "replays")
    return counts


class WorkerExtension:
    """The same for a server's worker, whose methods a client can call."""

    def watch(self):
        if not hasattr(self, "_counts"):
            self._counts = start()
        gpu_bytes = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
        return {**self._counts, "gpu_bytes": gpu_bytes, "host_bytes": psutil.Process().memory_info().rss}
