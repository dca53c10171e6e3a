"""What SGLang needs to run tiny models on a CPU, or on a GPU without building kernels. None of it is attention."""

import ctypes
import functools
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
    for function in _DRAFT_KERNELS:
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
    parents, chosen, seq_lens, mask, positions, index, child, sibling, topk, _, n, mode
):
    """A candidate's number over `topk` is its parent's place in `parents`. Node 0 is the root."""
    assert mode.name == "QLEN_ONLY"
    sees = mask.view(-1, n, n)[: len(seq_lens)].copy_(torch.eye(n))
    for b, candidates in enumerate(chosen.tolist()):
        for node, candidate in enumerate(candidates, 1):
            parent = candidate // topk and 1 + candidates.index(parents[b, candidate // topk])
            sees[b, node] |= sees[b, parent]
            sibling[b, node], child[b, parent] = int(child[b, parent]), node
    positions.copy_((seq_lens[:, None] + sees.sum(-1) - 1).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))


def verify_tree_greedy_cpu(**arguments):
    predicts, accepted, counts, drafts, index, child, sibling, wanted = arguments.values()
    predicts[: wanted.numel()] = wanted.flatten()
    for b in range(len(drafts)):
        path, node = [0], child[b, 0]
        while node >= 0:
            if drafts[b, node] == wanted[b, path[-1]]:
                path, node = [*path, int(node)], child[b, node]
            else:
                node = sibling[b, node]
        accepted[b, : len(path)], counts[b] = index[b, path], len(path) - 1


def assign_extend_cache_locs_cpu(rows, req_to_token, starts, ends, out, width):
    slots = torch.cat([req_to_token[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(rows, req_to_token, seq_lens, out, width, topk, steps):
    assign_extend_cache_locs_cpu(rows, req_to_token, seq_lens, seq_lens + topk * steps, out, width)


def assign_req_to_token_pool_cpu(rows, req_to_token, starts, ends, slots, width):
    for row, start, end, own in zip(rows, starts, ends, slots.split((ends - starts).tolist()), strict=True):
        req_to_token[row, start:end] = own


def fill_bonus_tokens_cpu(tokens, accepted, out, stride):
    out.copy_(tokens.view(-1, stride)[range(len(accepted)), accepted.long() - 1])


def fill_accept_out_cache_loc_cpu(accepted, slots, out):
    own = slots[accepted[accepted >= 0]]
    out[: len(own)] = own


def copy_all_layer_kv_cache_cpu(addresses, strides, targets, sources):
    for address, stride in zip(addresses.tolist(), strides.tolist(), strict=True):
        rows = [ctypes.string_at(address + slot * stride, stride) for slot in sources.tolist()]
        for slot, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * stride, row, stride)


_DRAFT_KERNELS = (
    copy_all_layer_kv_cache_cpu,
    build_tree_kernel_efficient_cpu,
    verify_tree_greedy_cpu,
    assign_extend_cache_locs_cpu,
    assign_draft_cache_locs_contiguous_cpu,
    assign_req_to_token_pool_cpu,
    fill_bonus_tokens_cpu,
    fill_accept_out_cache_loc_cpu,
)


def fork_processes():
    """This spares each of SGLang's processes its imports. It cannot be done once CUDA is in use."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None


class Indexer(torch.nn.Module):
    """Like SGLang's own, it turns its lists into slots."""

    def __init__(self, **sizes):
        super().__init__()

    def forward(self, *, positions, forward_batch, layer_id, **_):
        from sglang.srt.model_executor.forward_context import get_attn_backend

        from tests.engines.indexer import positions_seen

        rows, lists = forward_batch.req_pool_indices, positions_seen(positions, layer_id)
        if forward_batch.forward_mode.is_extend():
            rows = rows.repeat_interleave(forward_batch.extend_seq_lens)
        return torch.where(lists < 0, -1, get_attn_backend().req_to_token[rows[:, None], lists])


def use_transformers_tower(folder, dtype, device):
    """For Gemma 4's images, whose embeddings from SGLang 0.5.17's own tower differ from transformers'."""
    import transformers
    from sglang.srt.models.gemma4_mm import Gemma4ForConditionalGeneration

    @functools.cache
    def load():
        return transformers.AutoModel.from_pretrained(folder, dtype=dtype, attn_implementation="eager").to(device)

    def embed(self, items):
        inputs = zip(*((item.feature, item.image_position_ids) for item in items), strict=True)
        pixels, places = (torch.cat([x.view(-1, *x.shape[-2:]).to(device) for x in each]) for each in inputs)
        features = load().get_image_features(pixels, places, return_dict=True).pooler_output
        return torch.cat([each.view(-1, each.shape[-1]) for each in features])

    Gemma4ForConditionalGeneration.get_image_feature = embed


def adapt_to(case):
    """For a CPU, before SGLang's processes are forked."""
    if case.sparse:  # SGLang chooses its kernels for this model by the GPU.
        torch.cuda.get_device_capability = lambda *args: (9, 0)
    if case.model == "gemma4_text":  # From 1.0, it wants sglang-kernel's norms on a CPU.
        with mock.patch.object(torch.ops, "sgl_kernel", mock.Mock()):
            importlib.import_module("sglang.srt.models.gemma4_causal")._is_cpu = False


def in_scheduler(case, on_gpu):
    from sglang.srt import platforms
    from sglang.srt.layers import activation, layernorm, rotary_embedding

    if case.unaided and on_gpu:
        sys.modules["sgl_kernel.elementwise"]._has_flashinfer = False  # FlashInfer would build its norms.
    else:
        norms = (layernorm.RMSNorm, layernorm.GemmaRMSNorm, layernorm.Gemma4RMSNorm)
        for layer in (*norms, activation.SiluAndMul, activation.GeluAndMul, rotary_embedding.RotaryEmbedding):
            layer.forward_cuda = layer.forward_cpu = layer.forward_native
    if case.model == "llama4_text":  # It counts on RoPE's kernel to work in place.

        def rotate(self, positions, *given, **options):
            rotated = self.forward_native(positions, *given, **options)
            return tuple(old.copy_(new) for old, new in zip(given, rotated, strict=True))

        rotary_embedding.RotaryEmbedding.forward = rotate
    if case.model == "gpt_oss":  # Its experts' outputs are zero.
        from sglang.srt.models.gpt_oss import GptOssSparseMoeBlock

        GptOssSparseMoeBlock.forward = lambda self, hidden_states, *args, **kwargs: torch.zeros_like(hidden_states)
    if case.model == "deepseek_v3":
        from sglang.srt.models import deepseek_v2

        deepseek_v2.DeepseekV2MoE.forward = lambda self, hidden_states, *args, **kwargs: torch.zeros_like(hidden_states)
        deepseek_v2.fused_a_gemm_weight_eligible = lambda layer, **_: False  # SGLang would build it on a GPU.
        if case.sparse:
            deepseek_v2.Indexer, deepseek_v2.dsa_indexer_cls = Indexer, lambda: Indexer
        if not on_gpu:  # SGLang's RoPE for a CPU is only YaRN.
            deepseek_v2.get_rope_wrapper = lambda *args, device, **kwargs: rotary_embedding.get_rope(*args, **kwargs)
            torch.cuda.synchronize = lambda *args: None  # Its drafter calls this on any device.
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
