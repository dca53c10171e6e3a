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
_CONFIGS = {
    "llama": _GROUPED,
    "gemma2": {**_GROUPED, "sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {**_GROUPED, "sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **{"num_key_value_heads": 4, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16},
        **{"kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": LAYERS},
    },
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
_HEADS = {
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
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_SHARED | _CONFIGS[kind]))
    head = _HEADS.get(kind, transformers.AutoModelForCausalLM)
    torch.manual_seed(0)
    built = head.from_config(config, attn_implementation=implementation, experts_implementation="eager")
    for name, weight in built.named_parameters():
        if name.endswith("sinks"):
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
