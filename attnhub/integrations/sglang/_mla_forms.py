"""Has SGLang's MLA layers expand the steps that the backend wants expanded, and absorb all others."""

import functools
from typing import Any

from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_common import attention_backend_handler as handlers


def _form(attention: Any, forward_batch: Any) -> Any:
    # SGLang's graphs around an eager attention are captured once, for steps of every kind.
    if handlers.is_in_tc_piecewise_cuda_graph() or handlers.is_in_breakable_cuda_graph():
        return handlers.AttnForwardMethod.MLA
    if forward_batch.forward_mode.is_extend_without_speculative():
        backend = get_attn_backend()
        if getattr(backend, "prefill_backend", backend).prompts:  # It is wrapped if another backend decodes.
            return handlers.AttnForwardMethod.MHA
    return handlers.AttnForwardMethod.MLA


@functools.cache
def offer(name: str) -> None:
    """Add the backend `name` to the table in which those layers look their form up."""
    handlers.AttentionBackendRegistry.register(name, _form)
