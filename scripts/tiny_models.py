"""Small models with random weights, one for each family in transformers."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from attnhub.models.config import Config
from attnhub.models.trace import build

_MAX_PARAMETERS = 150_000_000
_DEPTH = 6  # The longest usual period of a pattern of layers.
_VOCABULARY = 400
# The most that a key may be. Windows, chunks and lists of keys end up shorter than the sweep's prompt.
_LIMITS = {
    r"(\w+_)?vocab_size\w*": _VOCABULARY,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|expert_dim)\w*|n_inner|ff_dim": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_expert_group": 1,
    r"num_kv_shared_layers": 0,
    r"sliding_window(_size)?|attention_window_size|window_size|local_attention|attention_chunk_size": 12,
    r"index_topk|keep_window_size|indexer_budget": 16,
    r"(mamba_)?chunk_size": 16,
    r"depth|num_global_layers": 1,
}
_DEPTHS = re.compile(r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers")
_HEADS = re.compile(r"num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads")
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim", "emb_dim")
_RECIPES = ((True, False, True), (True, True, True), (True, False, False), (False, False, True))
# What the defaults of some classes leave null, though their models need it.
_NEEDED = {
    "num_experts": 4,
    "top_k_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "head_dim": 64,
    "num_key_value_heads": 2,
    "vocab_size": _VOCABULARY,
    "sliding_window": 12,
}


def _shrunk(values: dict[str, Any], narrow: bool, fill: bool, shallow: bool) -> dict[str, Any]:
    """`narrow` cuts the heads to four of the same size, `fill` gives null keys a value, `shallow` cuts layers."""
    small = {
        key: _shrunk(value, narrow, fill, shallow) if isinstance(value, dict) else value
        for key, value in values.items()
    }
    numbers = {key: value for key, value in small.items() if type(value) is int}
    for key, value in numbers.items():
        small[key] = min([value, *(limit for names, limit in _LIMITS.items() if re.fullmatch(names, key))])
        if re.search(r"token_(id|index)$", key) and value >= _VOCABULARY:
            small[key] = _VOCABULARY // 2 + value % (_VOCABULARY // 2)
        if shallow and _DEPTHS.fullmatch(key) and value > _DEPTH:
            small |= {name: each[:_DEPTH] for name, each in small.items() if type(each) is list and len(each) == value}
            small[key] = _DEPTH
    if shallow and (layers := small.get("per_layer_config")):
        small["per_layer_config"] = {index: own for index, own in layers.items() if int(index) < _DEPTH}
    if narrow and (heads := {key: value for key, value in numbers.items() if _HEADS.fullmatch(key)}):
        before = max(*heads.values(), 1)
        small |= dict.fromkeys(heads, 4) | {
            key: max(numbers[key] // before, 8) * 4 for key in _WIDTHS if key in numbers
        }
        small |= {"mamba_d_head": "auto"} if "mamba_d_head" in numbers else {}
        if kv_heads := numbers.get("num_key_value_heads"):
            small["num_key_value_heads"] = 4 if kv_heads == before else min(kv_heads, 2)
    return small | {key: value for key, value in _NEEDED.items() if fill and small.get(key, 0) is None}


def default_config(family: str) -> dict[str, Any]:
    return json.loads(transformers.AutoConfig.for_model(family).to_json_string())


def candidates(values: dict[str, Any], failures: list[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Small configs like `values`, each with its model. Not every one runs, as some sizes depend on others."""
    for narrow, fill, shallow in _RECIPES:
        small = _shrunk(copy.deepcopy(values), narrow, fill, shallow)
        try:
            if (classes := build.model_class(Config(small, ""))) is None:
                return
            cls, kind = classes
            config = kind.from_dict(kind._decode_special_floats(copy.deepcopy(small)))
            with torch.device("meta"):
                if cls._from_config(copy.deepcopy(config)).num_parameters() > _MAX_PARAMETERS:
                    failures.append("too large")
                    continue
            model = cls._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        except Exception as error:
            failures.append(repr(error))
            continue
        for parameter in model.parameters():  # Learned biases and sinks often start as zeros.
            if parameter.is_floating_point() and parameter.numel() < 100_000:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        yield small, model
