"""attnhub as an attention backend of SGLang: `--attention-backend attnhub`."""

from typing import Any

__all__ = ["register"]

_NAME = "attnhub"


def register() -> None:
    """Make the backend's name known. SGLang calls this in each of its processes, and a second call does no harm.

    SGLang logs and drops what a plugin raises here, so every refusal waits until the backend is made.
    """
    from sglang.srt import server_args
    from sglang.srt.layers.attention import attention_registry

    if _NAME in attention_registry.ATTENTION_BACKENDS:
        return
    attention_registry.register_attention_backend(_NAME)(_make_backend)
    server_args.add_attention_backend_choices([_NAME])
    server_args.add_deterministic_attention_backend_choices([_NAME])
    server_args.add_radix_supported_deterministic_attention_backend_choices([_NAME])

    from attnhub.integrations.sglang import _model_lists

    _model_lists.join(_NAME)


def _make_backend(runner: Any) -> Any:
    from attnhub.integrations.sglang import _backend, _drafts, _refusals

    if getattr(runner.token_to_kv_pool, "use_dsa", False):
        _backend.warn_of_release()
        _refusals.check_sparse_engine(runner)
        from attnhub.integrations.sglang._sparse import AttnHubSparseBackend

        return AttnHubSparseBackend(runner)
    if runner.is_draft_worker:
        _drafts.offer(_NAME)
    if runner.use_mla_backend:
        from attnhub.integrations.sglang import _mla_forms

        _mla_forms.offer(_NAME)
    return _backend.AttnHubBackend(runner)
