"""Tiny models with random weights. Most share one head shape, so that a GPU compiles few kernels for them."""

import copy
import json
import math

import safetensors.torch
import tokenizers
import torch
import transformers

from tests.engines import images

VOCABULARY, MAX_LEN, WINDOW = 256, 2560, 40
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": MAX_LEN,
}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "head_dim": 64}
# With the real sizes of a head, and no experts.
_MLA = _SHAPE | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128, "first_k_dense_replace": 2}
_ALTERNATING = ["sliding_attention", "full_attention"]
# As in the 31B model, a global layer caches half as much per token as a sliding one, so vLLM gives it larger pages.
_GEMMA4_GLOBAL = {"global_head_dim": 512, "num_global_key_value_heads": 1}
_LAST_NORMS = ("model.norm.weight", "model.language_model.norm.weight", "transformer.ln_f.weight")
_SHARPENED = ("q_proj", "k_proj", "o_proj", "q_b_proj", "kv_b_proj", "query_key", "Wqkv")

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_GROUPED),
    "llama-1": lambda: transformers.LlamaConfig(**_GROUPED | {"num_hidden_layers": 1}),
    "gemma2": lambda: transformers.Gemma2Config(
        **_GROUPED, sliding_window=WINDOW, attn_logit_softcapping=2.0, query_pre_attn_scalar=32
    ),
    "gemma3": lambda: images.gemma3(
        transformers.Gemma3TextConfig(
            **_GROUPED, layer_types=_ALTERNATING, sliding_window=WINDOW, query_pre_attn_scalar=16
        )
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **_GROUPED, sliding_window=WINDOW, num_local_experts=2, num_experts_per_tok=2
    ),
    "bloom": lambda: transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=256, n_layer=2, n_head=4),
    "modernbert": lambda: transformers.ModernBertConfig(
        **_SHAPE, local_attention=WINDOW, pad_token_id=0, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2
    ),
    "gemma4": lambda: images.gemma4(
        transformers.Gemma4TextConfig(
            **_GROUPED | {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 256},
            layer_types=_ALTERNATING * 2,
            num_kv_shared_layers=2,
            sliding_window=WINDOW,
            attention_k_eq_v=True,
            **_GEMMA4_GLOBAL,
            hidden_size_per_layer_input=0,
        )
    ),
    "deepseek": lambda: transformers.DeepseekV3Config(**_MLA),
    "deepseek-1": lambda: transformers.DeepseekV3Config(**_MLA | {"num_hidden_layers": 1}, num_nextn_predict_layers=1),
    "llama4": lambda: transformers.Llama4TextConfig(
        **_GROUPED,
        intermediate_size_mlp=256,
        interleave_moe_layer_step=3,  # Past the last layer.
        no_rope_layers=[1, 0],
        attention_chunk_size=32,
        attn_temperature_tuning=False,
    ),
}


def build(name):
    """Weights are such that attention is sharp and decides the logits."""
    torch.manual_seed(0)
    kind = transformers.AutoModel if name == "modernbert" else transformers.AutoModelForCausalLM
    model = kind.from_config(CONFIGS[name](), attn_implementation="eager").eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if key.endswith("sinks"):
            weight.normal_(4, 1)
        elif key in _LAST_NORMS and model.config.tie_word_embeddings:
            weight[::2] -= 2  # Flips half the signs, or the model would only repeat its last token.
        elif ".experts." in key:  # So that the engine may leave them out.
            weight.zero_()
        elif "q_norm" in key:  # Gemma 4 does not scale its scores.
            weight.fill_(2 / math.sqrt(len(weight)))
        elif weight.ndim > 1 and "bias" not in key:
            gain = 1.5 if any(part in key for part in _SHARPENED) else 1
            weight.normal_(0, gain / math.sqrt(weight.shape[-1]))
        weight.copy_(weight.bfloat16())  # So that every dtype holds the same weights.
    if hasattr(model.config, "vision_config"):
        images.mute_reserved(model)
    return model


def save(model, folder):
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    if hasattr(model.config, "vision_config"):
        images.complete(model.config, folder)
    text = model.config.get_text_config()
    if shared := getattr(text, "num_kv_shared_layers", 0):
        # vLLM 0.26 asks for a norm of the keys that these layers do not compute.
        weights, layers = safetensors.torch.load_file(folder / "model.safetensors"), text.num_hidden_layers
        for layer in range(layers - shared, layers):
            name = f"model.language_model.layers.{layer}.self_attn"
            weights[f"{name}.k_norm.weight"] = torch.ones_like(weights[f"{name}.q_norm.weight"])
        safetensors.torch.save_file(weights, folder / "model.safetensors")


def without_layer_configs(folder):
    """vLLM 0.26 cannot read Gemma 4's sizes from the per-layer configs of newer transformers. Returns its overrides."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    config["text_config"]["per_layer_config"] = None
    path.write_text(json.dumps(config))
    return {"text_config": _GEMMA4_GLOBAL}


def eagle_head(model):
    """Makes `model`, of one layer, its own EAGLE head: the head drafts what the model says only if both attend right.

    The head has no norm before its layer, so the embeddings are normalised. It misses only a sequence's first token.
    """
    embeddings, size = model.model.embed_tokens.weight, model.config.hidden_size
    embeddings.copy_(embeddings.sign())
    model.model.layers[0].self_attn.o_proj.weight.mul_(4)
    kept = ("layers.", "embed_tokens.")
    weights = {key: value for key, value in model.model.state_dict().items() if key.startswith(kept)}
    del weights["layers.0.input_layernorm.weight"]
    return weights | {"fc.weight": torch.eye(size, 2 * size)}


def save_with_mtp_layer(model, folder):
    """The same for DeepSeek's own drafter, which is one more layer. It misses a sequence's first two tokens."""
    model.model.embed_tokens.weight.sign_()
    save(model, folder)
    size, weights = model.config.hidden_size, model.model.layers[0].state_dict()
    weights |= {f"{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    weights |= {"embed_tokens.weight": model.model.embed_tokens.weight, "shared_head.head.weight": model.lm_head.weight}
    weights["eh_proj.weight"] = torch.eye(size, 2 * size)
    path, layer = folder / "model.safetensors", {f"model.layers.1.{name}": each for name, each in weights.items()}
    safetensors.torch.save_file(safetensors.torch.load_file(path) | layer, path)


def favour_two_tokens(model):
    """Makes the output repeat itself, so that n-gram drafts are often accepted."""
    head = model.lm_head.weight
    head[3], head[4] = 4 * head[3], -4 * head[3]
    head[:3], head[5:] = head[:3] / 8, head[5:] / 8


def with_fp8_cache(model, k_scale, v_scale):
    """A copy whose keys and values are rounded as an FP8 cache rounds them."""
    from transformers.masking_utils import eager_mask
    from transformers.models.llama.modeling_llama import eager_attention_forward

    def rounded(x, scale):
        return ((x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)

    def attention(module, q, k, v, *args, **keywords):
        return eager_attention_forward(module, q, rounded(k, k_scale), rounded(v, v_scale), *args, **keywords)

    transformers.AttentionInterface.register("fp8", attention)
    transformers.AttentionMaskInterface.register("fp8", eager_mask)
    model = copy.deepcopy(model)
    model.config._attn_implementation = "fp8"
    return model
