"""For some models SGLang asserts that the backend is on a list of its own, which a plugin cannot add to.

The lists name the backends that have sinks, chunked attention, windows or shared caches. attnhub has them all, so
while SGLang checks such a model, it reads attnhub's name as `triton`, which is on every list.
"""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt import server_args

_ARCHITECTURES = (
    "GptOssFor",
    "Llama4For",
    "Gemma4For",
    "Gemma4UnifiedFor",
    "Exaone4For",
    "ExaoneMoEFor",
    "ExaoneMoeFor",
)
_OPTIONS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


class _AsTriton:
    """A view of SGLang's arguments in which the backend `name` reads as `triton`."""

    def __init__(self, arguments: Any, name: str) -> None:
        self._arguments, self._name = arguments, name

    def __getattr__(self, option: str) -> Any:
        value = getattr(self._arguments, option)
        return "triton" if option in _OPTIONS and value == self._name else value


def join(name: str) -> None:
    """Have the backend `name` pass those lists. A launch that does not ask for it is checked as before."""
    arguments = server_args.ServerArgs
    if hasattr(arguments, "_handle_model_specific_adjustments"):  # Until 0.5.18.
        owner, check, module = arguments, "_handle_model_specific_adjustments", server_args
        model_config_of = arguments.get_model_config
    else:
        from sglang.srt.arg_groups import model_hook

        owner, check, module = model_hook, "handle_model_specific_adjustments", model_hook
        model_config_of = model_hook.model_config_of
    if hasattr(module, "resolved_view"):  # A release that the plugin is not written for must still start.
        setattr(owner, check, _admitting(name, getattr(owner, check), module, model_config_of))


def _admitting(name: str, check: Callable, module: Any, model_config_of: Callable) -> Callable:
    """`check` reads the arguments through its `module`'s `resolved_view`."""

    @functools.wraps(check)
    def admitting(arguments: Any) -> None:
        view = module.resolved_view
        asked = any(getattr(view(arguments), option) == name for option in _OPTIONS)
        architecture = model_config_of(arguments).hf_config.architectures[0] if asked else ""
        if architecture.startswith("DeepseekV4"):  # SGLang would put its own backend in the place of this one.
            from attnhub.integrations.sglang._refusals import refusal

            raise refusal("DeepSeek V4's compressed cache", "Leave out --attention-backend")
        if architecture.startswith(_ARCHITECTURES):
            module.resolved_view = lambda arguments: _AsTriton(view(arguments), name)
        try:
            check(arguments)
        finally:
            module.resolved_view = view

    return admitting
