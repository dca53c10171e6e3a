"""What both engines' plugins know of sparse MLA, in which the engine's indexer chooses each query's keys."""

from collections.abc import Iterator

import torch

# Other families add to the layer: pooled or compressed rows, sinks, shared caches. The last type is their drafter's.
_MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa", "deepseek_mtp")
# Few tokens split their lists the most, and so need the largest workspace.
WARMUP_TOKENS = tuple(1 << power for power in range(9))


def reasons_to_refuse(model_type: str, cache_dtype: str | torch.dtype, batch_invariant: bool) -> Iterator[str]:
    if model_type not in _MODEL_TYPES:
        yield f"the sparse attention of {model_type} models, only that of DeepSeek V3.2 and GLM-5"
    if not str(cache_dtype).endswith(("auto", "float16", "float32")):
        yield f"sparse MLA over packed FP8 rows or any other quantised cache, such as {cache_dtype}"
    if batch_invariant:
        yield "sparse MLA with batch invariance"
