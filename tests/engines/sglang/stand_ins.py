"""What SGLang needs to run tiny models on a CPU, or on a GPU without building kernels. None of it is attention."""

import importlib
import multiprocessing
import sys
import types
from unittest import mock

import torch


def before_import():
    """sglang-kernel has no wheel for a CPU, and torchvision's operators do not load beside a CPU build of torch."""
    if "sgl_kernel" in sys.modules:
        return
    kernels = sys.modules["sgl_kernel"] = types.ModuleType("sgl_kernel")
    kernels.__getattr__ = _missing_kernel
    for function in _CHAIN_KERNELS:
        setattr(kernels, function.__name__, function)
    if not torch.version.cuda:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _missing_kernel(name):
    if name.startswith("__") or name == "common_ops":
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return kernel


def build_tree_kernel_efficient_cpu(
    parents, scores, seq_lens, mask, positions, index, child, sibling, topk, _, n, mode
):
    places = torch.arange(n)
    positions.copy_((seq_lens[:, None] + places).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))
    child.copy_(torch.where(places < n - 1, places + 1, -1))
    sibling.fill_(-1)


def verify_tree_greedy_cpu(*, predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    accept_token_num.copy_((candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1))
    accept_index.copy_(torch.where(torch.arange(candidates.shape[1]) <= accept_token_num[:, None], retrive_index, -1))
    predicts[: target_predict.numel()] = target_predict.flatten()


def assign_extend_cache_locs_cpu(rows, req_to_token, starts, ends, out, width):
    slots = torch.cat([req_to_token[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(rows, req_to_token, seq_lens, out, width, topk, steps):
    assign_extend_cache_locs_cpu(rows, req_to_token, seq_lens, seq_lens + steps, out, width)


def assign_req_to_token_pool_cpu(rows, req_to_token, starts, ends, slots, width):
    for row, start, end, own in zip(rows, starts, ends, slots.split((ends - starts).tolist()), strict=True):
        req_to_token[row, start:end] = own


def fill_bonus_tokens_cpu(tokens, accepted, out, stride):
    out.copy_(tokens.view(-1, stride)[range(len(accepted)), accepted.long() - 1])


def copy_all_layer_kv_cache_cpu(*args):
    """A chain moves no slots. SGLang calls this only to warm it up."""


_CHAIN_KERNELS = (
    copy_all_layer_kv_cache_cpu,
    build_tree_kernel_efficient_cpu,
    verify_tree_greedy_cpu,
    assign_extend_cache_locs_cpu,
    assign_draft_cache_locs_contiguous_cpu,
    assign_req_to_token_pool_cpu,
    fill_bonus_tokens_cpu,
)


def fork_processes():
    """This spares each of SGLang's processes its imports. It cannot be done once CUDA is in use."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None


def in_scheduler(case, on_gpu):
    from sglang.srt import platforms
    from sglang.srt.layers import activation, layernorm, rotary_embedding

    if case.unaided and on_gpu:
        sys.modules["sgl_kernel.elementwise"]._has_flashinfer = False  # FlashInfer would build its norms.
    else:
        norms = (layernorm.RMSNorm, layernorm.GemmaRMSNorm, layernorm.Gemma4RMSNorm)
        for layer in (*norms, activation.SiluAndMul, activation.GeluAndMul, rotary_embedding.RotaryEmbedding):
            layer.forward_cuda = layer.forward_cpu = layer.forward_native
    if case.model == "gpt_oss":  # Its experts' outputs are zero.
        from sglang.srt.models.gpt_oss import GptOssSparseMoeBlock

        GptOssSparseMoeBlock.forward = lambda self, hidden_states, *args, **kwargs: torch.zeros_like(hidden_states)
    if case.model == "deepseek_v3":
        from sglang.srt.models import deepseek_v2

        deepseek_v2.DeepseekV2MoE.forward = lambda self, hidden_states, *args, **kwargs: torch.zeros_like(hidden_states)
        deepseek_v2.fused_a_gemm_weight_eligible = lambda layer, **_: False  # SGLang would build it on a GPU.
        if not on_gpu:  # SGLang's RoPE for a CPU is only YaRN.
            deepseek_v2.get_rope_wrapper = lambda *args, device, **kwargs: rotary_embedding.get_rope(*args, **kwargs)
            torch.cuda.synchronize = lambda *args: None  # Its drafter calls this on any device.
    if case.model == "gemma4_text":  # From 1.0, it wants sglang-kernel's norms on a CPU.
        with mock.patch("sglang.srt.utils.is_cpu", return_value=False):
            importlib.import_module("sglang.srt.models.gemma4_causal")
    if on_gpu and "speculative_algorithm" in case.options:
        # A drafter imports these for a class to compare with, and the first needs DeepGEMM.
        for name in ("dsa_backend", "deepseek_v4_backend", "flashmla_backend"):
            module = sys.modules.setdefault(f"sglang.srt.layers.attention.{name}", types.ModuleType(name))
            for backend in ("DeepseekSparseAttnBackend", "DeepseekV4AttnBackend", "FlashMLABackend"):
                vars(module).setdefault(backend, type(backend, (), {}))
    if not on_gpu:
        # SGLang goes by the attention backend's name to decide whether its own allocator may use Triton.
        replace_everywhere("support_triton", lambda backend: False)
        if "enable_deterministic_inference" in case.options:  # It would put Triton kernels in the place of torch's.
            importlib.import_module("sglang.srt.batch_invariant_ops").enable_batch_invariant_mode = lambda **_: None
        if "kv_cache_dtype" in case.options:  # From 1.0, SGLang has an FP8 cache of another kind for a CPU.
            type(platforms.current_platform).is_cpu = lambda platform: False


def replace_everywhere(function, stand_in):
    """In each of SGLang's modules that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and function in vars(module):
            setattr(module, function, stand_in)
