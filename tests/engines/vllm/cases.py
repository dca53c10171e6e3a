"""The engines that are started. A GPU and a CPU run the same cases, the CPU with shorter prompts and no compiler."""

from dataclasses import dataclass, field

K_SCALE, V_SCALE = 0.03125, 0.25
_IMAGES = {
    "limit_mm_per_prompt": {"image": 2, "video": 0, "audio": 0},
    "mm_encoder_attn_backend": "TORCH_SDPA",
    "disable_chunked_mm_input": True,  # As vLLM's CUDA platform sets it for such a model.
    "mm_processor_cache_gb": 0,  # With it, vLLM 0.26 gives Gemma 3's processor a text without its images, which fails.
    "skip_mm_profiling": True,
}


@dataclass(frozen=True)
class Case:
    model: str
    runner: int = 2  # Releases that have one model runner use that.
    graphs: str | None = "FULL_DECODE_ONLY"
    compiled: bool = False
    drafter: str | None = None
    sparse: bool = False
    block_size: int = 16
    options: dict = field(default_factory=dict)
    gpu: bool = True
    cpu: bool = True

    @property
    def is_mla(self):
        return self.model.startswith("deepseek")

    @property
    def has_images(self):
        return "limit_mm_per_prompt" in self.options

    @property
    def is_encoder(self):
        return self.options.get("runner") == "pooling"


# The slowest to start on a GPU come first.
CASES = {
    "llama-compiled": Case("llama", graphs="FULL_AND_PIECEWISE", compiled=True),
    "deepseek": Case("deepseek", graphs="FULL_AND_PIECEWISE", compiled=True, block_size=64),
    "deepseek-sparse": Case("deepseek", sparse=True, block_size=64),
    "deepseek-mtp": Case("deepseek-1", drafter="mtp"),
    "deepseek-mtp-v1": Case("deepseek-1", runner=1, drafter="mtp"),
    "gpt-oss-sinks": Case("gpt-oss", runner=1, block_size=64),
    "llama-eagle": Case("llama-1", drafter="eagle"),
    "llama-ngram": Case("llama", runner=1, drafter="ngram"),
    # It asks for graphs that prompts replay too, which would miss the spans.
    "gemma3-images": Case("gemma3", graphs="FULL", options=_IMAGES),
    "gemma2-mixed-graphs": Case("gemma2", graphs="FULL"),
    "llama-fp8": Case("llama", options={"kv_cache_dtype": "fp8"}),
    "bloom-alibi-eager": Case("bloom", runner=1, graphs=None),
    "modernbert-encoder": Case("modernbert", runner=1, graphs=None, options={"runner": "pooling"}),
    # Its images are longer than its window, and its last layers share caches.
    "gemma4-images": Case("gemma4", runner=1, options=_IMAGES),
    "llama-eagle-v1": Case("llama-1", runner=1, drafter="eagle", gpu=False),
    "llama4-chunked-local": Case("llama4", runner=1),
}
# With VLLM_BATCH_INVARIANT=1.
INVARIANT = {
    "llama-invariant": Case("llama", block_size=64, cpu=False),
    "deepseek-invariant": Case("deepseek", block_size=64),
}
