"""What a config leaves unsaid because its model's code decides it. Keyed by `Config.family`."""

from typing import Any

# The families whose keys alone are read rightly, as `scripts/sweep_models.py` checks. Of any other, the answer says
# that it is assumed.
KNOWN = {
    *("llama", "llama4", "mllama", "mllama_text_model", "mistral", "mistral3", "ministral3", "mixtral", "llava"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_next"),
    *("qwen3_5", "qwen3_5_moe", "gemma", "gemma2", "gemma3", "gemma3n", "gemma4", "paligemma", "vaultgemma"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k25", "kimi_linear", "minicpm3"),
    *("glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "minimax_m2", "mimo_v2_flash", "gpt_oss", "nemotron_h"),
    *("phi", "phi3", "phimoe", "olmo", "olmo2", "olmo3", "olmoe", "cohere", "cohere2", "granite", "granitemoe"),
    *("exaone4", "starcoder2", "stablelm", "seed_oss", "jamba", "lfm2", "falcon", "falcon_h1", "dbrx"),
    *("gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "bloom", "t5", "mt5", "bart", "mbart", "marian"),
    *("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "modernbert"),
    *("deberta", "deberta-v2", "mpnet", "ibert", "megatron-bert", "rembert", "roformer"),
    *("gpt_neox_japanese", "openai-gpt", "xglm", "mvp", "mpt"),
}

_GEMMA = {"head_dim": 256}
_GEMMA2 = _GEMMA | {"query_pre_attn_scalar": 256, "sliding_window": 4096}

# What transformers assumes for a key that is left out, where the general rule would give something else.
DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 50.0},
    "gemma3": _GEMMA2,
    "gemma3n": _GEMMA | {"sliding_window": 512},
    "gemma4": _GEMMA | {"sliding_window": 512},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128},
    "vaultgemma": _GEMMA,
    "mistral": {"sliding_window": 4096},
    "mimo_v2_flash": {"head_dim": 192},
    **{family: {"head_dim": 128} for family in ("qwen3", "minimax_m2")},
    **{family: {"head_dim": 256} for family in ("qwen3_next", "qwen3_5", "qwen3_5_moe")},
    "falcon": {"multi_query": True},
    "gpt_bigcode": {"multi_query": True},
}

_LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
_GEMMA_2B = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 26}

# Multimodal models save only those keys of `text_config` that differ from its class's defaults.
NESTED_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"num_key_value_heads": 8},
    "qwen2": _LLAMA,
    "gemma2": _GEMMA_2B,
    "gemma3": _GEMMA_2B,
}

# With no `layer_types`, one layer in this many is full attention and the others slide.
SLIDING_PERIOD = {
    **dict.fromkeys(("gemma2", "vaultgemma", "gpt_oss"), 2),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), 3),
    **dict.fromkeys(("cohere2", "olmo3", "exaone4", "afmoe", "cwm"), 4),
    "gemma3n": 5,
    **dict.fromkeys(("gemma3", "gemma4", "mimo_v2_flash"), 6),
}
FULL_LAYER_FIRST = {"modernbert", "modernbert-decoder", "cwm"}
# Likewise, where the others are linear attention.
LINEAR_PERIOD = dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe", "olmo_hybrid", "kimi_linear"), 4)

# Attention keys that are understood in one family only.
OWN_KEYS = {
    "gpt_neo": ("attention_types", "window_size"),
    "bloom": ("offset_alibi",),
    "llama4": ("attn_scale",),
    "mpt": ("attn_type", "attn_impl", "alibi_bias_max"),
    "falcon_h1": ("attention_in_multiplier", "attention_out_multiplier"),
    **dict.fromkeys(("deberta", "deberta-v2"), ("max_relative_positions", "pos_att_type", "share_att_key")),
}
# Keys that a family's config has and its code does not use.
UNUSED = {"gemma": "use_bidirectional_attention", "gemma3": "attn_logit_softcapping"}
# Multimodal models whose image, or whole prefix, attends in both directions in every layer.
SPANS = {"gemma3", "paligemma"}
SINKS = {"gpt_oss", "deepseek_v4", "flint", "granite_swa", "granitemoe_swa", "hy_v4", "hy_v4_vl"}
UNSCALED = {"t5", "mt5", "umt5", "longt5", "switch_transformers", "gpt_neo", "gemma3n", "gemma4", "gemma4_unified"}
ENCODERS = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "ernie", "eurobert"),
    *("modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta", "xlm-roberta-xl"),
    *("ibert", "megatron-bert", "rembert", "roformer"),
    *("beit", "deit", "dinov2", "hubert", "vit", "wav2vec2"),
}
