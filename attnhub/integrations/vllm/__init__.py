"""attnhub as an attention backend of vLLM. vLLM calls `register` in each of its processes, by an entry point."""

import functools
from typing import Any

from attnhub.integrations._releases import release_warning

__all__ = ["register"]

_BACKEND = f"{__name__}._backend.AttnHubBackend"  # vLLM imports it when it is asked for.


def register() -> None:
    """Offer attnhub as `--attention-backend CUSTOM`, and as `ATTNHUB` where vLLM takes new names.

    Calling it again does no harm. If another package holds `CUSTOM`, that package keeps it.
    """
    from vllm.logger import init_logger

    try:
        _register()
    except (ImportError, AttributeError) as error:  # It would stop an engine that has not asked for attnhub.
        reason = release_warning("vllm") or ""
        init_logger("vllm.attnhub").warning("attnhub's attention backend is not available: %s. %s", error, reason)


def _register() -> None:
    from vllm.logger import init_logger
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    takes_names = hasattr(AttentionBackendEnum, "register")
    if takes_names and "ATTNHUB" not in AttentionBackendEnum.__members__:
        register_backend("ATTNHUB", _BACKEND)
        # A spawned process unpickles vLLM's config before it loads plugins, when the name does not exist yet.
        AttentionBackendEnum.ATTNHUB.__reduce_ex__ = lambda protocol: (_named_backend, ())

    _refuse_deepseek_v4()
    custom = AttentionBackendEnum.CUSTOM
    if not custom.is_overridden():
        register_backend(custom, _BACKEND)
    elif custom.get_path() != _BACKEND:
        remedy = "--attention-backend ATTNHUB" if takes_names else "VLLM_PLUGINS=attnhub, which loads no other plugin"
        init_logger("vllm.attnhub").warning_once(
            "The attention backend CUSTOM is %s, not attnhub. For attnhub, use %s.", custom.get_path(), remedy
        )


@functools.cache
def _refuse_deepseek_v4() -> None:
    """That model picks one of vLLM's own backends whichever was asked for, and never calls the plugin."""
    from vllm.config import VllmConfig

    verify = VllmConfig.try_verify_and_update_config

    @functools.wraps(verify)
    def verify_for_attnhub(config: Any) -> None:
        backend, model = config.attention_config.backend, config.model_config
        asked = backend is not None and backend.is_overridden() and backend.get_path() == _BACKEND
        if asked and model is not None and model.hf_text_config.model_type.startswith("deepseek_v4"):
            from attnhub.integrations.vllm._refusals import refusal

            raise refusal("DeepSeek V4's compressed cache")
        verify(config)

    VllmConfig.try_verify_and_update_config = verify_for_attnhub


def _named_backend() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum.ATTNHUB
