"""What the backend cannot serve. Each of these stops the engine's start-up with its reason."""

from typing import Any

from sglang.srt.arg_groups.overrides import attention_backends_of, resolved_view
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec

from attnhub.core.errors import Unsupported
from attnhub.core.spec import MAX_TREE
from attnhub.integrations._sparse_mla import reasons_to_refuse
from attnhub.integrations.sglang import _NAME

# SGLang's options, with what each turns on. Not every release has every one.
_OPTIONS = {
    "enable_prefill_cp": "context parallelism",
    "enable_two_batch_overlap": "two-batch overlap",
    "enable_pdmux": "prefill and decode multiplexing",
    "enable_unified_memory": "the unified memory pool",
    "enable_hisparse": "HiSparse",
    "enable_mis": "multi-item scoring",
    "enable_multi_layer_eagle": "multi-layer EAGLE",
    "speculative_adaptive": "adaptive speculation",
    "dllm_algorithm": "diffusion language models",
    "cuda_graph_persistence": "CUDA graphs that are saved to disk",
}
_DRAFTERS = ("EAGLE", "EAGLE3", "STANDALONE")

# A layer's attributes that `_layers` reads.
_HONOURED = (
    *("layer_id", "tp_q_head_num", "tp_k_head_num", "tp_v_head_num", "head_dim", "qk_head_dim", "v_head_dim"),
    *("scaling", "logit_cap", "sliding_window_size", "use_irope", "attn_type", "k_scale", "v_scale"),
)
# Those that SGLang acts on before it calls the backend, copies of the above, and other kernels' tuning.
_NEUTRAL = (
    *("quant_method", "rotary_emb", "allow_fused_kv_store", "use_prefill_attention_wrapper"),
    *("training", "k_scale_float", "v_scale_float", "num_splits", "pack_gqa", "kv_b_proj"),
)
# Any other attribute must have the value that turns it off: the one here, or else None or False.
_OFF = {"pos_encoding_mode": "NONE", "logit_capping_method": "tanh", "xai_temperature_len": -1}


def refusal(what: str, remedy: str = "Choose another --attention-backend") -> Unsupported:
    return Unsupported(f"The attnhub attention backend does not support {what}. {remedy}")


def _check_options(options: Any) -> None:
    for name, what in _OPTIONS.items():
        if getattr(options, name, None):
            raise refusal(what, f"Leave out --{name.replace('_', '-')}, or choose another --attention-backend")
    if options.attn_cp_size > 1 or options.dcp_size > 1:
        raise refusal("context parallelism")


def check_sparse_engine(runner: Any) -> None:
    """Refuse the options, model or KV pool of a model runner with sparse MLA."""
    options, pool = resolved_view(runner.server_args), runner.token_to_kv_pool
    _check_options(options)
    model_type = runner.model_config.hf_config.model_type
    for what in reasons_to_refuse(model_type, pool.dtype, options.enable_deterministic_inference):
        raise refusal(what)
    if pool.dtype != runner.dtype:
        raise refusal(f"sparse MLA over a {pool.dtype} cache in a {runner.dtype} model", "Pass --dtype bfloat16")
    if type(pool).__name__ != "DSATokenToKVPool":
        raise refusal(f"a cache of type {type(pool).__name__}")
    if options.speculative_algorithm:
        raise refusal("speculation with sparse MLA")
    if set(attention_backends_of(options)) != {_NAME}:
        raise refusal("sparse MLA in only the prefill or only the decode steps")


def check_engine(runner: Any) -> None:
    """Refuse a model runner's options, model or KV pool."""
    options, config = resolved_view(runner.server_args), runner.model_config
    _check_options(options)
    _check_speculation(options)
    if config.is_encoder_decoder:
        raise refusal("cross attention")
    if prefills_images(runner) and not runner.model.config.model_type.startswith(("gemma3", "gemma4")):
        raise refusal(f"the image masks of {type(runner.model).__name__}")
    if getattr(runner, "prefill_aware_swa", False):
        raise refusal("a sliding window that keeps the whole prompt")
    _check_pool(runner.token_to_kv_pool)


def prefills_images(runner: Any) -> bool:
    """Whether this backend gets prompts with images from a model that masks them in its own way."""
    options = resolved_view(runner.server_args)
    limits = options.limit_mm_data_per_request or {}
    return (
        runner.model_config.is_multimodal
        and hasattr(runner.model, "prepare_attn_masks")
        and not runner.is_draft_worker
        and attention_backends_of(options)[0] == _NAME
        and not limits.get("image") == limits.get("video") == 0
    )


def check_whole_images(runner: Any) -> None:
    """For a model whose image tokens see later ones."""
    text_only = """or --limit-mm-data-per-request '{"image": 0, "video": 0}' to serve text"""
    if (resolved_view(runner.server_args).chunked_prefill_size or -1) > 0:
        what = "image spans with chunked prefill, which may cut an image in two"
        raise refusal(what, f"Pass --chunked-prefill-size -1, {text_only}")
    if get_exec().graph.cuda_graph_config.prefill.backend == "full":
        raise refusal("image spans in full prefill graphs", f"Choose another kind of prefill graph, {text_only}")


def _check_speculation(options: Any) -> None:
    if not (algorithm := options.speculative_algorithm):
        return
    if algorithm not in _DRAFTERS:
        raise refusal(f"speculation by {algorithm}", f"It supports {', '.join(_DRAFTERS)}")
    if options.speculative_eagle_topk == 1:
        return
    if options.speculative_num_draft_tokens > MAX_TREE:
        raise refusal(f"draft trees of more than {MAX_TREE} tokens", "Lower --speculative-num-draft-tokens")
    if options.page_size > 1:
        raise refusal("draft trees on pages of several tokens", "Pass --page-size 1 or --speculative-eagle-topk 1")
    if options.pp_size > 1:
        raise refusal("draft trees under pipeline parallelism", "Pass --speculative-eagle-topk 1")


def _check_pool(pool: Any) -> None:
    """Subclasses of these three pools lay out or quantise the cache in other ways."""
    if type(pool) is MLATokenToKVPool:
        return
    for part in (pool.full_kv_pool, pool.swa_kv_pool) if type(pool) is SWAKVPool else (pool,):
        if type(part) is not MHATokenToKVPool:
            raise refusal(f"a cache of type {type(part).__name__}")
        if part.is_quantized_kv_cache:
            raise refusal("FP4 caches", "Pass --kv-cache-dtype fp8_e4m3 or auto")
        if part.kv_cache_layout != "nhd":
            raise refusal(f"the cache layout {part.kv_cache_layout!r}")


def check_layer(layer: RadixAttention) -> None:
    """Refuse an attribute that is set and that the backend does not know, since it may change the result."""
    if layer.is_cross_attention:
        raise refusal("cross attention")
    if type(layer) is not RadixAttention:
        raise refusal(f"attention layers of type {type(layer).__name__}")
    for name, value in (vars(layer) | dict(layer.named_parameters()) | dict(layer.named_buffers())).items():
        if name in _HONOURED or name in _NEUTRAL or name.startswith("_"):
            continue
        if not (value == _OFF[name] if name in _OFF else value is None or value is False):
            raise refusal(f"{name}={value!r} on attention layer {layer.layer_id}")


def check_whole_prompts(runner: Any) -> None:
    """For a model whose tokens see later ones."""
    options = resolved_view(runner.server_args)
    if not options.disable_radix_cache or (options.chunked_prefill_size or -1) > 0:
        what = "bidirectional attention over a prompt that is chunked or partly cached"
        raise refusal(what, "Pass --disable-radix-cache --chunked-prefill-size -1")


def check_keywords(keywords: dict[str, Any]) -> None:
    """A model passes these with each call, so they are first seen in the engine's first forward pass."""
    if given := [name for name, value in keywords.items() if value is not None and value is not False]:
        raise refusal(f"the attention argument {given[0]!r}, which this model passes")
