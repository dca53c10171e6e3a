"""Tells which of a config's keys bear on attention, and which of those the reader of keys does not understand."""

import re
from typing import Any

from attnhub.models import families, pattern, shapes
from attnhub.models.config import Config

# Both match whole words of a key, between its underscores.
_ATTENTION = re.compile(
    r"(^|_)(att|attn|attention|attentions|heads?|kv|qk|mla|swa|windows?|sliding|local|global|chunk|sparse|sparsity"
    r"|index|indexer|compress\w*|sinks?|alibi|softcap\w*|softmax|causal|bidirectional|relative|rel|hybrid|cross"
    r"|layer_types|block_types?|block_configs|mup|prefix_lm)(_|$)"
)
# What happens before or after the attention call, or only in training, or in another part of the model.
_ELSEWHERE = re.compile(
    r"(^|_)(drop\w*|pdrop|\w*norm|ln|eps|rope|nope|rotary|lora|gat(e|ed|ing)|proj|projection|implementation|flash|fp32"
    r"|upcast|init|initializer|loss|token|ignore|id|ids|final|lm_head|mtp|mlp|ffn|feed_forward|moe|experts?|router|clip"
    r"|vision|visual|image|video|audio|classifier|pooler|parallel|res|residual|temperature|floor|activation|fusion)(_|$)"
    r"|^(use_|add_)?(attention|attn|qkv|attention_qkv|attention_out)_bias$|^output_attentions$"
    r"|^(attention_value_scale|qk_head_dim|num_kv_shared_layers|pruned_heads|cross_attention_hidden_size)$"
    r"|^(bos|eos|pad|unk|mask)_index$|sparse_step$"
)
# A model with these has layers that are not attention, so its config has to say which.
_RECURRENT = re.compile(r"(^|_)(mamba|ssm|linear|lru|kda|state_size|d_state|chunk_size$)(_|$)")

UNDERSTOOD = {
    *shapes.KEYS,
    *(f"swa_{key}" for key in shapes.KEYS),
    *pattern.KEYS,
    *("attn_config", "is_causal", "use_bidirectional_attention", "add_cross_attention", "cross_attention_layers"),
    *("relative_attention", "relative_attention_num_buckets", "relative_attention_max_distance"),
    *("encoder_attention_heads", "num_encoder_attention_heads", "num_decoder_attention_heads"),
}


def _is_off(key: str, value: Any) -> bool:
    if value is False:
        return not re.search("causal|^scale_(attn|attention)(_weights)?$", key)
    return value is None or value in ([], {})


def attention_keys(config: Config) -> list[str]:
    """The keys that may change which attention calls the model makes."""
    return [
        key
        for key, value in config.values.items()
        if (key in UNDERSTOOD or (_ATTENTION.search(key) and not _ELSEWHERE.search(key))) and not _is_off(key, value)
    ]


def not_understood(config: Config) -> list[str]:
    """The attention keys that the reader of keys would pass over."""
    config = config.merged("attn_config")
    understood = UNDERSTOOD | set(families.OWN_KEYS.get(config.family, ()))
    if config.find("index_topk"):  # The rest of an indexer's settings only decide which keys it chooses.
        understood |= {key for key in config.values if key.startswith("index")}
    if config.values.get("use_bidirectional_attention") not in (True, "vision"):
        understood.remove("use_bidirectional_attention")
    recurrent = [key for key in config.values if _RECURRENT.search(key) and not _is_off(key, config.values[key])]
    keys = [key for key in attention_keys(config) if key not in recurrent]
    if not (config.find(*pattern.HYBRID_KEYS) or config.family in families.KNOWN):
        keys += [key for key in recurrent if not _ELSEWHERE.search(key)]
    return [key for key in keys if key not in understood]
