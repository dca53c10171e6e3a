"""What vLLM asks of a backend before it builds a model: what it takes, and how its cache is laid out."""

from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from attnhub.integrations.vllm._builder import AttnHubBuilder
from attnhub.integrations.vllm._impl import AttnHubImpl
from attnhub.integrations.vllm._mla_builder import AttnHubMLABuilder
from attnhub.integrations.vllm._mla_impl import AttnHubMLAImpl
from attnhub.integrations.vllm._refusals import CACHE_DTYPES
from attnhub.integrations.vllm._sparse import AttnHubSparseBuilder, AttnHubSparseImpl


class _Backend(AttentionBackend):
    """vLLM itself refuses what is not declared, such as packed FP8 rows."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(CACHE_DTYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # It must name a member of vLLM's enum, in every release.

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # Any size works, but vLLM 0.26 gives sliding layers the smallest that is declared.

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """Without `--block-size`. Hopper's prefill kernel loads pages of 64 tokens by TMA, which is faster."""
        return max(default_block_size, 64) if current_platform.is_cuda() else default_block_size

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= 576

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class AttnHubMLABackend(_Backend):
    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[AttnHubMLAImpl]:
        return AttnHubMLAImpl

    @staticmethod
    def get_builder_cls() -> type[AttnHubMLABuilder]:
        return AttnHubMLABuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (1, 0, 2, 3) if include_num_layers_dimension else (0, 1, 2)


class AttnHubSparseBackend(AttnHubMLABackend):
    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return True  # The layer refuses all but 16 bits, and says more of why.

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False

    @staticmethod
    def get_impl_cls() -> type[AttnHubSparseImpl]:
        return AttnHubSparseImpl

    @staticmethod
    def get_builder_cls() -> type[AttnHubSparseBuilder]:  # type: ignore[override]
        return AttnHubSparseBuilder


class AttnHubBackend(_Backend):
    """The class that is registered. It hands MLA layers over to the two above.

    vLLM has one class for each name, and wants another for MLA. On CUDA it validates a layer against the registered
    class, at once asks for `full_cls_name`, and gives the layer the class that this names.
    """

    _validated_mla: type[_Backend] | None = None

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, **layer: Any) -> list[str]:
        cls._validated_mla = None
        if not use_mla:
            return super().validate_configuration(use_mla=False, **layer)
        if current_platform.is_rocm():  # It takes the registered class, whatever that is named.
            return ["MLA not supported on ROCm"]
        mla = AttnHubSparseBackend if layer["use_sparse"] else AttnHubMLABackend
        reasons = mla.validate_configuration(use_mla=True, **layer)
        cls._validated_mla = None if reasons else mla
        return reasons

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        mla, cls._validated_mla = cls._validated_mla, None
        return mla.full_cls_name() if mla else super().full_cls_name()

    @staticmethod
    def get_impl_cls() -> type[AttnHubImpl]:
        return AttnHubImpl

    @staticmethod
    def get_builder_cls() -> type[AttnHubBuilder]:
        return AttnHubBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    # Up to 0.28, vLLM asks the backend for these two. Since then it lays the cache out itself, in the same shape.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """The order that the user or a KV connector has chosen. With layers, pages are outermost."""
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)
