"""The GPU's worker with stand-ins for a GPU. vLLM's Triton kernels run under Triton's interpreter."""

import contextlib

import torch
import triton.language as tl
import vllm.v1.worker.cpu.shm  # noqa: F401  # vLLM's own stand-ins for streams, events and pinned memory.
from triton.language.extra import libdevice
from vllm.distributed import parallel_state
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker

from tests.engines.vllm import cpu_graphs, cpu_platform

try:
    from vllm.model_executor.determinism import batch_invariant
except ImportError:  # Older releases.
    from vllm.model_executor.layers import batch_invariant

cpu_graphs.install()
cpu_platform.leave_out_mla_prefill()
batch_invariant.enable_batch_invariant_mode = lambda: None  # It would put Triton kernels in the place of torch's.
parallel_state.GroupCoordinator.graph_capture = lambda self, context=None: contextlib.nullcontext(context)
gpu_worker.kernel_warmup = lambda *args, **keywords: None
torch.ops._C.weak_ref_tensor = lambda tensor: tensor
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.fused_gumbel_argmax = lambda logits, seeds: logits.argmax(-1)  # Only warm-up samples at random.
topk_topp_sampler.HAS_TRITON = False  # Its kernel does not run under the interpreter.
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch  # The wheel has no CPU kernels.
libdevice.log1p = lambda x: tl.log(1 + x)  # The interpreter has no libdevice, which the sampler's warm-up calls.
for _name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):  # Layers look these up, and never call them.
    setattr(torch.ops._C, _name, None)


def _unpinned(factory):
    return lambda *args, pin_memory=False, **keywords: factory(*args, **keywords)


torch.tensor, torch.empty = _unpinned(torch.tensor), _unpinned(torch.empty)


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        self.parallel_config.disable_custom_all_reduce = True
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        gpu_worker.init_workspace_manager(self.device)
        if getattr(self.vllm_config, "use_v2_model_runner", True):
            from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        else:
            from vllm.v1.worker.gpu_model_runner import GPUModelRunner
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self):
        self.model_runner.profile_run()
        if self.compilation_config.cudagraph_mode:  # As on a GPU: a first cache and its graphs are made and dropped.
            self.model_runner.profile_cudagraph_memory()
        return self.cache_config.kv_cache_memory_bytes
