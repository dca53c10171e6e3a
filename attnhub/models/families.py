"""What a config leaves unsaid because its model's code decides it. Keyed by `Config.family`."""

from typing import Any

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
    "qwen3": {"head_dim": 128},
    "falcon": {"multi_query": True},
    "gpt_bigcode": {"multi_query": True},
}

_LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
_GEMMA_2B = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 26}

# Multimodal models save only those keys of `text_config` that differ from its class's defaults.
NESTED_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"num_key_value_heads": 8, "sliding_window": 4096},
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
LINEAR_PERIOD = dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe", "olmo_hybrid"), 4)

SINKS = {"gpt_oss", "deepseek_v4", "flint", "granite_swa", "granitemoe_swa", "hy_v4", "hy_v4_vl"}
UNSCALED = {"t5", "mt5", "umt5", "longt5", "switch_transformers", "gpt_neo", "gemma3n", "gemma4", "gemma4_unified"}
ENCODERS = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "ernie", "eurobert"),
    *("modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta", "xlm-roberta-xl"),
    *("beit", "deit", "dinov2", "hubert", "vit", "wav2vec2"),
}
