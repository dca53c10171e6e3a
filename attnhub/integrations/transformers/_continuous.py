"""`generate_batch` in the releases that look for a `paged|` implementation, such as 5.17.

The step's sequences come packed into one row, and the attention function itself updates and gathers the cache.
"""

from typing import Any

import torch

from attnhub.api.attention import prefill
from attnhub.core.errors import Unsupported
from attnhub.integrations.transformers._attention import refuse_unknown, same_dtype
from attnhub.integrations.transformers._packed import packed_batch


def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    cache: Any = None,
    scaling: float | None = None,
    dropout: float | None = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if cache is None:
        raise Unsupported('"paged|attnhub" is for generate_batch. Use attn_implementation="attnhub" for anything else')
    if not hasattr(cache, "sliding_windows") or "max_seqlen_k" not in kwargs:
        raise Unsupported("attnhub does not know this release's continuous batching. Use transformers 5.17 for it")
    if attention_mask is not None or (dropout and module.training) or kwargs.pop("block_table", None) is not None:
        raise Unsupported("attnhub's continuous batching takes no mask, dropout or block table. Use paged|eager")
    cu_q, cu_k, max_q, max_k, read_index, write_index = (
        kwargs.pop(name)
        for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_q", "max_seqlen_k", "read_index", "write_index")
    )
    for name in ("sliding_window", "logits_indices", "logits_processor_args"):  # The cache has the window.
        kwargs.pop(name, None)
    refuse_unknown(module, kwargs)
    window = cache.sliding_windows[module.layer_idx]  # 1 stands for none.
    if isinstance(cu_k, dict):
        kind = "full_attention" if window == 1 else "sliding_attention"
        cu_k, max_k = cu_k[kind], max_k[kind]
    query, key, value = same_dtype(query, key, value)
    k, v = cache.update(key, value, module.layer_idx, read_index, write_index)
    batch = packed_batch(cu_q, cu_q, cu_k, max_q, max_k)  # Each step slices its offsets anew.
    q, window = query[0].transpose(0, 1), None if window == 1 else window
    return prefill(q, k, v, batch, scale=scaling, softcap=softcap, sinks=s_aux, sliding_window=window)[None], None
