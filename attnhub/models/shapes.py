"""One layer's heads, head sizes and scores, from the many names that configs have for them."""

import math
from typing import Any

from attnhub.core.spec import MAX_HEAD_DIM, MAX_HEADS
from attnhub.models import families, pattern
from attnhub.models.config import Config

HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_KV_HEAD_KEYS = (
    "num_kv_heads",
    "num_key_value_heads",
    "n_kv_heads",
    "n_head_kv",
    "kv_n_heads",
    "multi_query_group_num",
)
_HEAD_DIM_KEYS = ("head_dim", "attention_head_dim", "d_kv", "d_head", "dim_head", "kv_channels")
_WIDTH_KEYS = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
SIZE_KEYS = (*HEAD_KEYS, *_KV_HEAD_KEYS, *_HEAD_DIM_KEYS, "v_head_dim", "kv_lora_rank")
KEYS = (
    *(*SIZE_KEYS, "qk_nope_head_dim", "qk_rope_head_dim", "multi_query", "multi_query_attention"),
    *("num_attention_heads_per_layer", "per_layer_config", "global_head_dim", "num_global_key_value_heads"),
    *("attention_k_eq_v", "query_pre_attn_scalar", "scale_attn_weights", "attention_multiplier", "softmax_scale"),
    *("attn_logit_softcapping", "alibi", "add_swa_attention_sink_bias", "add_full_attention_sink_bias"),
)


def of_layer(config: Config, index: int, kind: str) -> Config:
    """The config with what it says of one layer, or of that layer's type, in place of the general values."""
    given, changes = config.values, {}
    if kind == pattern.SLIDING:
        if config.family == "mimo_v2_flash":
            changes["num_key_value_heads"] = 2 * config.required("num_key_value_heads")
        changes |= {key.removeprefix("swa_"): given[key] for key in given if key.startswith("swa_") and given[key]}
    elif config.family.startswith("gemma4") and "per_layer_config" not in given:
        changes["head_dim"] = config.integer("global_head_dim") or 512
        if config.flag("attention_k_eq_v") and (kv_heads := config.integer("num_global_key_value_heads")):
            changes["num_key_value_heads"] = kv_heads
    if heads := config.items(int, "num_attention_heads_per_layer"):
        changes["num_attention_heads"] = heads[index % len(heads)]
    if blocks := config.items(dict, "block_configs"):
        block = pattern.block_attention(Config(blocks[index % len(blocks)], config.source, f"block_configs[{index}]."))
        if block:
            changes["num_key_value_heads"] = config.required(*HEAD_KEYS) // block.required("n_heads_in_group")
    if layers := config.child("per_layer_config"):
        own = layers.child(*(f"{index:0{width}}" for width in range(1, 5)))
        changes |= own.values if own else {}
    return config.updated(changes)


def heads(config: Config) -> dict[str, Any]:
    """The head counts and sizes of a layer that is not MLA."""
    q_heads = config.required(*HEAD_KEYS, high=MAX_HEADS)
    kv_heads = config.integer(*_KV_HEAD_KEYS) or q_heads
    if config.flag("multi_query") and not (config.flag("new_decoder_architecture") or config.find("n_head_kv")):
        kv_heads = 1
    if q_heads % kv_heads:
        raise config.bad(config.find(*_KV_HEAD_KEYS) or "", f"a divisor of the {q_heads} query heads")
    head_dim = config.integer(*_HEAD_DIM_KEYS, high=MAX_HEAD_DIM)
    if head_dim is None:
        width = config.required(*_WIDTH_KEYS, why=", and so is head_dim")
        head_dim = width // q_heads
        if width % q_heads or head_dim > MAX_HEAD_DIM:
            expected = f"{q_heads} heads times a size up to {MAX_HEAD_DIM}, as there is no head_dim"
            raise config.bad(config.find(*_WIDTH_KEYS) or "", expected)
    value_dim = config.integer("v_head_dim", high=MAX_HEAD_DIM) or head_dim
    return {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim}


def gives_kv_heads(config: Config) -> bool:
    return bool(config.find(*_KV_HEAD_KEYS, "multi_query", "kv_lora_rank", "block_configs"))


def latent_heads(config: Config) -> dict[str, Any]:
    """The same for MLA, expanded to one K and V per head."""
    q_heads, why = config.required(*HEAD_KEYS, high=MAX_HEADS), ", which kv_lora_rank calls for"
    rank, plain, value = (config.required(key, why=why) for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    if (rotated := config.integer("qk_rope_head_dim", low=0)) is None:
        raise config.missing("qk_rope_head_dim", why)
    sizes = {"q_heads": q_heads, "kv_heads": q_heads, "head_dim": plain + rotated, "value_dim": value}
    return sizes | {"latent": (rank, rotated), "scale": (plain + rotated) ** -0.5 * _yarn_gain(config)}


def _yarn_gain(config: Config) -> float:
    """DeepSeek's models fold YaRN's temperature into the softmax scale."""
    rope = config.child("rope_parameters", "rope_scaling")
    if rope is None or rope.text("rope_type", "type") in (None, "default"):
        return 1.0
    return (1 + 0.1 * (rope.number("mscale_all_dim") or 0) * math.log(max(rope.number("factor") or 1, 1))) ** 2


def _scale(config: Config) -> float | None:
    if (scalar := config.number("query_pre_attn_scalar")) is not None:
        if scalar <= 0:
            raise config.bad("query_pre_attn_scalar", "a positive number")
        return scalar**-0.5
    if config.family in families.UNSCALED or not config.flag("scale_attn_weights", default=True):
        return 1.0
    return config.number("attention_multiplier", "softmax_scale")


def scores(config: Config, kind: str) -> dict[str, Any]:
    """`Spec`'s options for what happens to a score."""
    family = config.family
    softcap = config.number("attn_logit_softcapping")
    if softcap is not None and softcap < 0:
        raise config.bad("attn_logit_softcapping", "a positive number, or null")
    sinks_key = f"add_{'swa' if kind == pattern.SLIDING else 'full'}_attention_sink_bias"
    sinks = family in families.SINKS or (family == "mimo_v2_flash" and kind == pattern.SLIDING)
    return {
        "scale": _scale(config),
        "softcap": softcap or None,
        "alibi": family == "bloom" or config.flag("alibi") or config.text("position_embedding_type") == "alibi",
        "sinks": config.flag(sinks_key, default=sinks),
    }


def mask(config: Config, kind: str, causal: bool) -> dict[str, Any]:
    """`Spec`'s options for which keys a query sees."""
    if kind == pattern.CHUNKED:
        return {"causal": causal, "attention_chunk": config.required("attention_chunk_size")}
    if kind not in (pattern.SLIDING, *pattern.COMPRESSED) or not config.flag("use_sliding_window", default=True):
        return {"causal": causal}
    window = pattern.window(config.updated({"use_sliding_window": True}))
    if window is None:
        raise config.missing("sliding_window", ", which its sliding layers need")
    if not causal:
        return {"causal": False, "window_size": (window // 2, window // 2)}
    if config.family == "mimo_v2_flash" and (earlier := config.integer("sliding_window_size")):
        window = earlier + 1  # This key does not count the query's own token.
    return {"sliding_window": window}
