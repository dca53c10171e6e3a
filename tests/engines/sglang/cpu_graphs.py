"""SGLang's own CUDA graph runners on a CPU, with graphs that replay recorded operators on the recorded tensors."""

import contextlib
import sys
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.engines.sglang.stand_ins import replace_everywhere


class Graph(TorchDispatchMode):
    recording = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self.add(lambda: operator(*args, **kwargs or {}))

    def add(self, call):
        self.calls.append((call, result := call()))
        return result

    @torch.inference_mode()
    def replay(self):
        for call, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _as_one_kernel(method):
    """attnhub's CPU backend reads lengths in Python, so its calls are replayed whole, with the arguments captured."""

    def recorded(*args, **kwargs):
        if Graph.recording is None:
            return method(*args, **kwargs)
        with _disable_current_modes():
            return Graph.recording.add(lambda: method(*args, **kwargs))

    return recorded


def _capture_one(backend, shape_key, forward_fn, *args, **kwargs):
    forward_fn()
    with Graph() as Graph.recording:
        backend._outputs[shape_key] = forward_fn()
    backend._graphs[shape_key], Graph.recording = Graph.recording, None


def _replay(backend, shape_key, *args, **kwargs):
    backend._graphs[shape_key].replay()
    return backend._outputs[shape_key]


def _attention_with_output(*args, use_mha_companion, **kwargs):
    from sglang.srt.layers.radix_attention import _unified_attention_with_output_impl

    _unified_attention_with_output_impl(*args, use_mha_companion, False, **kwargs)


def install():
    from sglang.srt.layers import radix_attention
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
    from sglang.srt.speculative import eagle_worker_v2

    from attnhub.integrations.sglang._plans import GraphPlans, Plan

    Plan.run, GraphPlans.update = _as_one_kernel(Plan.run), _as_one_kernel(GraphPlans.update)
    writer = sys.modules["attnhub.integrations.sglang._backend"]
    writer.write_kv = writer._mla.write_kv = _as_one_kernel(writer.write_kv)
    FullCudaGraphBackend.capture_session = lambda backend, stream: contextlib.nullcontext()
    FullCudaGraphBackend.capture_one, FullCudaGraphBackend.replay = _capture_one, _replay
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    if hasattr(radix_attention, "unified_attention_with_output"):  # This operator is registered only for CUDA.
        radix_attention.unified_attention_with_output = _attention_with_output
    torch.cpu.is_current_stream_capturing = lambda: False
    replace_everywhere("graph_capture", lambda **_: contextlib.nullcontext(types.SimpleNamespace(stream=None)))
    replace_everywhere("get_available_gpu_memory", lambda *args, **kwargs: 16.0)

    def capture_prefill(*, model_runner, capture=cuda_graph_setup.capture_prefill_graph, **kwargs):
        model_runner.device = torch.device("cpu")  # From 1.0, SGLang captures nothing if this equals "cpu".
        captured = capture(model_runner=model_runner, **kwargs)
        model_runner.device = "cpu"
        return captured

    cuda_graph_setup.capture_prefill_graph = capture_prefill

    def start(scheduler, *args, start=Scheduler.__init__, **kwargs):
        from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

        start(scheduler, *args, **kwargs)
        runner = scheduler.tp_worker.model_runner
        if runner.is_generation:
            runner.decode_cuda_graph_runner = DecodeCudaGraphRunner(runner)
        if scheduler.draft_worker:
            drafter = scheduler.draft_worker.draft_worker
            drafter.cuda_graph_runner = eagle_worker_v2.EAGLEDraftCudaGraphRunner(drafter)
            if isinstance(drafter.draft_extend_attn_backend, eagle_worker_v2.TritonAttnBackend):
                drafter.cuda_graph_runner_for_draft_extend = eagle_worker_v2.EAGLEDraftExtendCudaGraphRunner(drafter)

    Scheduler.__init__ = start
