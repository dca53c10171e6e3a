"""What vLLM's model runner would hand to the plugin, for tests of single layers."""

import types

import torch

PAGE, PAGES = 16, 8


def make_builder(config, *layers):
    names, spec = [layer.layer_name for layer in layers], types.SimpleNamespace(block_size=PAGE)
    return layers[0].attn_backend.get_builder_cls()(spec, names, config, torch.device("cpu"))


def common(q_lens, kv_lens, causal=True, table=None):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    offsets, lengths = torch.tensor([0, *q_lens]).cumsum(0).int(), torch.tensor(kv_lens).int()
    return CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets.clone(),
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths + 2,
        num_reqs=len(q_lens),
        num_actual_tokens=sum(q_lens),
        max_query_len=max(q_lens),
        max_seq_len=4 * PAGE,
        block_table_tensor=torch.randperm(PAGES).view(2, 4).int() if table is None else table,
        slot_mapping=torch.full((sum(q_lens),), -1),
        causal=causal,
    )
