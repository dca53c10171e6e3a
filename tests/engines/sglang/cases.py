"""The engines that the tests start: a tiny random model, SGLang's options, and the calls that attnhub must get."""

import dataclasses
from dataclasses import dataclass, field

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 512,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,  # Large enough for attention to reach the logits.
}
ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": SHAPE,
    "gemma2": SHAPE
    | ALTERNATING
    | {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 100, "hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": SHAPE | ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 7.0},
    # Its last two layers read the caches of its first two.
    "gemma4_text": SHAPE
    | ALTERNATING
    | {"num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {
        "num_attention_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "swa_head_dim": 256,
        "swa_v_head_dim": 256,
        "swa_num_key_value_heads": 2,
        "hidden_size_per_layer_input": 0,
        "moe_intermediate_size": 256,
    },
    # Its first three layers are chunked, and it has no experts.
    "llama4_text": SHAPE
    | {"num_hidden_layers": 4, "attention_chunk_size": 16, "attn_temperature_tuning": False}
    | {"intermediate_size_mlp": 256, "interleave_moe_layer_step": 5, "use_qk_norm": False},
    # With the real sizes of a head, and experts only in a drafter.
    "deepseek_v3": {name: value for name, value in SHAPE.items() if name != "head_dim"}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128, "first_k_dense_replace": 2}
    | {"n_routed_experts": 8, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1, "moe_layer_freq": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "bert": {name: value for name, value in SHAPE.items() if name not in ("head_dim", "num_key_value_heads")}
    | {"num_attention_heads": 2, "max_position_embeddings": 512, "position_embedding_type": "absolute"},
}
FP8_SCALE = 0.005  # Keys and values saturate at 2.24, so a run that ignores the scale gives other answers.


@dataclass(frozen=True)
class Case:
    model: str
    calls: tuple[str, ...]  # Events of `probe` that must come after start-up.
    options: dict = field(default_factory=dict)
    sizes: dict = field(default_factory=dict)  # Where they differ from the model's.
    dtype: str = "float32"
    prefix: int = 70  # Tokens that the requests of a group share.
    # As a user runs it: SGLang spawns its processes, and on a GPU builds and runs its own RoPE and activation kernels.
    unaided: bool = False
    sparse: bool = False  # Makes DeepSeek V3 a V3.2, with a stand-in for its indexer.

    def on_gpu(self, *calls, **options):
        """In bfloat16, with long prefixes, the overlap scheduler and decode graphs that need padding."""
        common = {
            "chunked_prefill_size": 1024,
            "cuda_graph_bs_decode": [1, 4, 16],
            "cuda_graph_bs_prefill": [128, 256, 512],  # Larger steps are eager.
        }
        options = common | self.options | options
        return dataclasses.replace(self, calls=calls, options=options, dtype="bfloat16", prefix=2100)


EAGER = ("eager EXTEND", "eager DECODE")
VERIFY = (
    "eager TARGET_VERIFY",
    "graph TARGET_VERIFY",
    "eager DECODE",
    "graph DECODE",
)  # The decodes are the drafter's.
EAGLE = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
TREE = EAGLE | {"speculative_eagle_topk": 3, "speculative_num_draft_tokens": 7}
STANDALONE = {"speculative_algorithm": "STANDALONE", "disable_radix_cache": True}
GRAPHS = {"cuda_graph_bs_decode": [1, 3]}  # A batch of two is padded, and one of four is eager.
FULL_PREFILL = {"cuda_graph_config": {"prefill": {"backend": "full", "full_prefill_max_req": 12}}}
MLA = ("eager EXTEND", "graph DECODE", "expanded", "merged")
DETERMINISTIC = {"enable_deterministic_inference": True}
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
IMAGES = {
    "enable_multimodal": True,
    "skip_tokenizer_init": False,
    "chunked_prefill_size": -1,
    "mm_attention_backend": "sdpa",
}
WHOLE_PROMPTS = {"is_embedding": True, "disable_radix_cache": True, "chunked_prefill_size": -1}

CPU = {
    "llama": Case("llama", (*EAGER, "mixed"), {"enable_mixed_chunk": True}, unaided=True),
    "gemma2": Case("gemma2", EAGER, {"page_size": 4}),
    "shared-caches": Case("gemma4_text", (*EAGER, "window pool")),
    # The sliding-window pool keeps only the end of a prompt that is not chunked, so no prefix would be found.
    "images": Case("gemma4_text", (*EAGER, "spans"), IMAGES | {"disable_radix_cache": True}),
    "deepseek": Case("deepseek_v3", (*MLA, "eager DECODE", "absorbed EXTEND"), GRAPHS),
    "deepseek-deterministic-drafts": Case(
        "deepseek_v3",
        (*VERIFY, "graph DRAFT_EXTEND_V2", "absorbed EXTEND", "invariant"),
        EAGLE | GRAPHS | DETERMINISTIC,
        sizes={"num_hidden_layers": 1, "num_nextn_predict_layers": 1},  # As many as its drafter has.
    ),
    "deepseek-sparse": Case(
        "deepseek_v3",
        ("sparse EXTEND", "sparse DECODE"),
        {"page_size": 64, "chunked_prefill_size": 64},
        dtype="bfloat16",
        sparse=True,
    ),
    "fp8": Case("llama", EAGER, FP8, dtype="bfloat16"),
    "eagle": Case("llama", (*VERIFY, "eager DRAFT_EXTEND_V2", "graph DRAFT_EXTEND_V2"), EAGLE | GRAPHS),
    "eagle-tree": Case("llama", (*VERIFY, "tree"), TREE | GRAPHS),
    "sinks-window-pool": Case(
        "gpt_oss",
        (*EAGER, "graph DECODE", "graph EXTEND", "window pool"),
        GRAPHS | FULL_PREFILL | {"cuda_graph_bs_prefill": [8, 24]},
    ),
    "standalone": Case("gpt_oss", VERIFY, EAGLE | GRAPHS | STANDALONE),
    "chunks-tree": Case("llama4_text", (*VERIFY, "tree", "window pool"), TREE | GRAPHS | STANDALONE),
    "encoder": Case("bert", ("eager EXTEND",), WHOLE_PROMPTS),
    "tensor-parallel": Case("llama", EAGER, {"tp_size": 2}),
    "prefill-only": Case("llama", ("eager EXTEND",), {"decode_attention_backend": "torch_native"}),
    "decode-only": Case(
        "llama", ("eager DECODE",), {"attention_backend": "torch_native", "decode_attention_backend": "attnhub"}
    ),
}
REFUSED = {"draft-tree": Case("llama", (), TREE | {"speculative_eagle_topk": 8, "speculative_num_draft_tokens": 65})}

_LLAMA = Case("llama", ())
# The slowest come first, since only a few start at once.
GPU = {
    "llama": dataclasses.replace(_LLAMA, unaided=True).on_gpu(
        "eager EXTEND", "graph DECODE", "between graphs", "mixed", enable_mixed_chunk=True
    ),
    "compiled": _LLAMA.on_gpu(
        "graph DECODE",
        "eager DECODE",
        cuda_graph_backend_prefill="disabled",
        cuda_graph_bs_decode=[4],
        enable_torch_compile=True,
    ),
    "deepseek": Case("deepseek_v3", ()).on_gpu(*MLA, "absorbed EXTEND", cuda_graph_backend_prefill="disabled"),
    "deterministic": _LLAMA.on_gpu(
        "eager EXTEND", "graph DECODE", "invariant", cuda_graph_backend_prefill="disabled", **DETERMINISTIC
    ),
    "piecewise": _LLAMA.on_gpu("graph DECODE", "between graphs", cuda_graph_backend_prefill="tc_piecewise"),
    "eagle": _LLAMA.on_gpu("graph TARGET_VERIFY", "graph DRAFT_EXTEND_V2", "graph DECODE", **EAGLE),
    "eagle-tree": _LLAMA.on_gpu("graph TARGET_VERIFY", "graph DECODE", "tree", **TREE),
    "chunks-tree": Case("llama4_text", ()).on_gpu("graph TARGET_VERIFY", "graph DECODE", "tree", **TREE | STANDALONE),
    "images": CPU["images"].on_gpu("eager EXTEND", "graph DECODE", "spans"),
    "sinks-window-pool": Case("gpt_oss", ()).on_gpu("eager EXTEND", "graph DECODE", "window pool"),
    "fp8-pages-full-prefill": CPU["fp8"].on_gpu("graph EXTEND", "graph DECODE", page_size=16, **FULL_PREFILL),
    "gemma2": CPU["gemma2"].on_gpu("eager EXTEND", "graph DECODE"),
    "encoder": CPU["encoder"].on_gpu("eager EXTEND", cuda_graph_backend_prefill="disabled"),
}
