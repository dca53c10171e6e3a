"""A stand-in for the indexer of sparse MLA, whose kernels need a GPU and DeepGEMM. transformers gets the same lists."""

import json

import torch
import transformers
from transformers.masking_utils import eager_mask

TOPK = 16


def positions_seen(positions, layer):
    """`[tokens, TOPK]`: every key, every second or every third, back from the query's own. -1 pads a short list."""
    strides = 1 + (positions + layer) % 3
    return (positions[:, None] - strides[:, None] * torch.arange(TOPK, device=positions.device)).clamp(min=-1).int()


def _attention(module, q, k, v, mask, **keywords):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import eager_attention_forward

    positions = torch.arange(q.shape[2], device=q.device)
    seen = q.new_full((len(positions), len(positions) + 1), -torch.inf)  # The last column takes the padding.
    seen[positions[:, None], positions_seen(positions, module.layer_idx)] = 0
    return eager_attention_forward(module, q, k, v, seen[None, None, :, :-1], **keywords)


def attention():
    """The name of an attention for transformers' DeepSeek V3, which is V3.2 without its indexer."""
    transformers.AttentionInterface.register("chosen_keys", _attention)
    transformers.AttentionMaskInterface.register("chosen_keys", eager_mask)
    return "chosen_keys"


def declare(folder):
    """Makes a saved DeepSeek V3 a V3.2."""
    path, sizes = folder / "config.json", {"index_topk": TOPK, "index_n_heads": 64, "index_head_dim": 128}
    names = {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | sizes | names))
