"""A vLLM platform that runs the GPU's model runners on a CPU. vLLM loads it as a plugin, in each of its processes."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        """Unlike the CPU's own, it leaves graphs, the page size and asynchronous scheduling as a GPU has them."""
        config.parallel_config.worker_cls = f"{__package__}.cpu_worker.Worker"
        config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_attn_backend_cls(cls, selected, attn_selector_config, num_heads=None):
        """As on a GPU. The CPU's own ignores the choice."""
        backend = selected or AttentionBackendEnum.CPU_ATTN
        asked = attn_selector_config._asdict()
        if reasons := backend.get_class().validate_configuration(device_capability=DeviceCapability(9, 0), **asked):
            raise ValueError(f"{backend} is not valid for this configuration: {reasons}")
        return ".".join(backend.get_class().full_cls_name())

    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def opaque_attention_op(cls):
        return False

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def get_global_graph_pool(cls):
        return None

    @classmethod
    def graph_pool_handle(cls):
        return None

    @classmethod
    def fp8_dtype(cls):
        return torch.float8_e4m3fn


def leave_out_mla_prefill():
    """An MLA layer makes one of vLLM's prefill backends, which needs a GPU. The plugin never calls it."""
    from vllm.model_executor.layers.attention import mla_attention

    mla_attention.get_mla_prefill_backend = lambda config: lambda **sizes: None
