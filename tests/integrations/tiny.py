"""Tiny random transformers models, and a record of the path that each attention call took."""

import copy
import functools

import torch
import transformers

import attnhub

VOCAB, WINDOW, LAYERS = 97, 5, 2

# Weights large enough that attention is far from uniform, and a softcap near the size of the scores.
_SHARED = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_MLA = {
    **{"num_key_value_heads": 4, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16},
    **{"kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": LAYERS},
}
# Enough heads that no two keys tie at a score of 0.
_INDEXER = {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 32}
_CONFIGS = {
    "deepseek_v32": _MLA | _INDEXER,
    "glm_moe_dsa": _MLA | _INDEXER | {"indexer_types": ["full", "shared"]},
    "qwen4_text": {
        **_GROUPED,
        **{"layer_types": ["indexed_attention"] * LAYERS, "hc_lowrank": 8},
        **{"indexer_budget": 4, "indexer_compress_ratio": 2, "indexer_head_dim": 16, "indexer_n_heads": 32},
    },
    "minimax_m3_vl_text": {
        **_GROUPED,
        **{"layer_types": ["minimax_m3_sparse"] * LAYERS, "mlp_layer_types": ["dense"] * LAYERS, "rotary_dim": 8},
        **{"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 3, "index_topk_blocks": 2},
        "dense_intermediate_size": 64,
    },
    "llama": _GROUPED,
    "gemma2": {**_GROUPED, "sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {**_GROUPED, "sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": _MLA,
    "llama4_text": {**_GROUPED, "attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 64},
    "bloom": {},
    "bert": {},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "bart": {
        **{f"{side}_{name}": 4 for side in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")},
        **{"decoder_layers": LAYERS, "init_std": 0.15, "decoder_start_token_id": 1, "forced_eos_token_id": None},
    },
    "t5": {"d_kv": 16, "d_ff": 64, "num_decoder_layers": LAYERS, "decoder_start_token_id": 1},
}
IMAGE, PATCHES = 2, 4  # The token that stands for a patch, and how many an image takes.
_LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_SIGLIP = _LAYER | {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4, "vision_use_head": False}
_GEMMA = _SHARED | _GROUPED | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_WITH_IMAGES = {
    "gemma3": {"text_config": _GEMMA, "vision_config": _SIGLIP, "mm_tokens_per_image": PATCHES},
    "paligemma": {
        "text_config": _SHARED | _GROUPED | {"model_type": "gemma"},
        **{"vision_config": _SIGLIP, "projection_dim": 64, "hidden_size": 64, "vocab_size": VOCAB},
    },
    "gemma4": {  # Its last two layers read the caches of the first two.
        "text_config": {
            **_GEMMA,
            **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _GEMMA["layer_types"] * 2},
            **{"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
            "use_bidirectional_attention": "vision",
        },
        "vision_config": {
            **_LAYER,
            **{"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4},
            **{"patch_size": 2, "pooling_kernel_size": 2},
        },
    },
}
_HEADS = {
    **dict.fromkeys(_WITH_IMAGES, transformers.AutoModelForImageTextToText),
    "bert": transformers.AutoModelForMaskedLM,
    "modernbert": transformers.AutoModelForMaskedLM,
    "bart": transformers.AutoModelForSeq2SeqLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}
DECODERS = ("llama", "gemma2", "gpt_oss", "deepseek_v3")


@functools.cache
def model(kind, implementation, device="cpu", dtype=torch.float32):
    """The same weights whatever the implementation and dtype: they are rounded to bfloat16."""
    attnhub.integrations.transformers.register()
    values = _WITH_IMAGES[kind] | {"image_token_id": IMAGE} if kind in _WITH_IMAGES else _SHARED | _CONFIGS[kind]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(values))
    head = _HEADS.get(kind, transformers.AutoModelForCausalLM)
    torch.manual_seed(0)
    built = head.from_config(config, attn_implementation=implementation, experts_implementation="eager")
    for name, weight in built.named_parameters():
        if name.endswith(("sinks", "mm_input_projection_weight")):
            weight.data.normal_(1, 1)
        weight.data = weight.data.bfloat16().to(dtype)
    return built.to(device).eval().requires_grad_(False)


def prompts(padding, length=12, device="cpu"):
    """Three prompts and their mask. One is shorter than the window, and one loses more than a window to padding."""
    ids = torch.randint(3, VOCAB, (3, length), generator=torch.Generator().manual_seed(length))
    at, lens = torch.arange(length), torch.tensor([[length], [length - 2], [3]])
    mask = {
        "none": torch.ones_like(ids),
        "left": at >= length - lens,
        "right": at < lens,
        "both": (at < lens + 1) & (at >= (lens < length)),
        "holes": (at % 4 != 2) | (lens == length),
    }[padding].long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def with_images(kind, padding="left"):
    """Two prompts with an image each. PaliGemma's first eight tokens attend both ways."""
    inputs = {name: x[:2] for name, x in prompts(padding).items()}
    inputs["input_ids"][0, 1 : 1 + PATCHES] = inputs["input_ids"][1, 3 : 3 + PATCHES] = IMAGE
    types = (torch.arange(12).expand(2, -1) >= 8 if kind == "paligemma" else inputs["input_ids"] == IMAGE).long()
    pixels = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    if kind != "gemma4":
        return inputs | {"pixel_values": pixels, "token_type_ids": types}
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
    return inputs | {"pixel_values": pixels.view(2, 16, 12), "image_position_ids": places, "mm_token_type_ids": types}


def generate(built, inputs, cache, tokens=8, **options):
    """The tokens and `[B, steps, vocabulary]` logits of greedy decoding."""
    options = {"disable_compile": True, "do_sample": False, "max_new_tokens": tokens} | options
    if cache != "dynamic":
        options["cache_implementation"] = cache
    result = built.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)
    return result.sequences, torch.stack(result.logits, 1)


def generate_batch(built, requests, **settings):
    """Each request's seven greedy tokens, from steps so small that prompts are split and mixed with decodes."""
    settings = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=8, **settings)
    config = transformers.GenerationConfig(max_new_tokens=7, do_sample=False, eos_token_id=-1)
    results = copy.deepcopy(built).generate_batch(
        requests, config, continuous_batching_config=settings, progress_bar=False
    )
    return {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
