"""Runs a few tokens through a model without weights, and describes each attention call that it makes."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from attnhub.core.mask import NO_BOUND, Mask
from attnhub.models import layer, pattern
from attnhub.models.layer import Attention, Trait
from attnhub.models.trace import masks
from attnhub.models.trace.errors import Inline, Untraceable
from attnhub.models.trace.weightless import Weightless

# Distinct primes, so that a tensor's size tells which sequence it belongs to.
_PROMPT, _TARGET, _SOURCE = 11, 7, 13
_TOKEN_TYPES = (0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0)

_HIDDEN = -1e3  # Older models hide a key with -10,000.

_SOFTMAX = {torch.ops.aten._softmax.default, torch.ops.aten._safe_softmax.default, torch.ops.aten.logsumexp.default}
_FUSED_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class _Recorder:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.mode = Weightless(self._watch)
        self.mode.adopt(model)
        self.running: list[torch.nn.Module] = []
        for module in model.modules():
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, always_call=True)
        self.reset()

    def reset(self) -> None:
        self.stack: list[Attention] = []
        self.notes: dict[str, None] = {}
        self._masks: list[tuple[torch.Tensor, Mask | None]] = []
        self._lengths = {_SOURCE}
        self._caller: torch.nn.Module | None = None

    def _enter(self, module: torch.nn.Module, inputs: object) -> None:
        self.running.append(module)
        if module is self._caller:
            self._caller = None

    def _leave(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        self.running.pop()

    def _watch(self, op: Any, args: tuple[Any, ...]) -> None:
        if op is _FUSED_ATTENTION or (op in _SOFTMAX and self.running):
            name = type(self.running[-1]).__name__
            if op is _FUSED_ATTENTION or name.endswith("Attention") or self._is_square(args[0]):
                raise Inline(f"computes attention inside {name}, with no call to learn from")

    @staticmethod
    def _is_square(scores: torch.Tensor) -> bool:
        return scores.ndim > 2 and scores.shape[-2] == scores.shape[-1] >= _TARGET

    def make_mask(self, mask_function: Any = masking_utils.causal_mask_function, **options: Any) -> Any:
        options["allow_is_bidirectional_skip"] = False
        made = masking_utils.eager_mask(mask_function=mask_function, **options)
        self._masks.append((made, masks.identify(mask_function)))
        return made

    def attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (batch, q_heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = query.shape, value.shape
        results = (
            self.mode.unknown((batch, q_len, q_heads, value_dim), query.dtype),
            self.mode.unknown((batch, q_heads, q_len, kv_len), query.dtype),
        )
        if q_heads == _PROMPT and q_len not in (_PROMPT, _TARGET):  # The tokens are where the heads should be.
            self.notes[f"{type(module).__name__} is left out: it mixes a token's own states, not tokens."] = None
            return results
        scale = options.get("scaling")
        sinks = next((options[name] for name in ("s_aux", "sinks") if options.get(name) is not None), None)
        traits = [
            trait
            for trait, applies in {
                layer.SPARSE: self._chooses_keys(attention_mask, options),
                layer.COMPRESSED: _layer_type(module) in pattern.COMPRESSED,
                layer.POSITION_BIAS: self._is_bias(options.get("position_bias")),
                layer.TOKEN_SINKS: sinks is not None and sinks.numel() != q_heads,
            }.items()
            if applies
        ]
        if layer.COMPRESSED in traits and _layer_type(module) in pattern.SPARSE:
            traits.insert(0, layer.SPARSE)
        mask, alibi, mask_traits = self._mask(module, attention_mask, q_len, kv_len, options)
        if layer.SPARSE not in traits and layer.COMPRESSED not in traits:  # Their masks hold the chosen keys.
            traits += mask_traits
        keys: Any = "own" if q_len == kv_len or mask.right == 0 else "cross" if kv_len in self._lengths else "cached"
        self._lengths |= {q_len} if keys == "own" else set()
        rank = getattr(module, "kv_lora_rank", None)
        attention = Attention(
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=value_dim,
            scale=None if scale is None or math.isclose(scale, head_dim**-0.5) else float(scale),
            softcap=options.get("softcap") or None,
            alibi=alibi,
            sinks=sinks is not None,
            latent=(rank, module.qk_rope_head_dim) if rank else None,
            keys=keys,
            traits=tuple(traits),
            **masks.as_options(mask),
        )
        if self._caller is module and self.stack[-1] == attention:
            self.notes[f"Each {type(module).__name__} makes its call more than once."] = None
        else:
            self.stack.append(attention)
        self._caller = module
        return results

    def _chooses_keys(self, mask: torch.Tensor | None, options: dict[str, Any]) -> bool:
        """transformers 5.17 gives eager attention None for the lists, and a mask that is made from them."""
        lists = [options[name] for name in ("indices", "block_indices") if name in options]
        return any(each is not None or (mask is not None and not self.mode.knows(mask)) for each in lists)

    def _is_bias(self, bias: torch.Tensor | None) -> bool:
        """T5's cross-attention passes a bias of zeros."""
        return bias is not None and (not self.mode.knows(bias) or bool(bias.any()))

    def _mask(
        self, module: Any, given: torch.Tensor | None, q_len: int, kv_len: int, options: dict[str, Any]
    ) -> tuple[Mask, bool, list[Trait]]:
        """The mask of a call, whether it holds ALiBi, and what else it does. In eager attention only it hides keys."""
        if given is None:
            return Mask(), False, []
        window = options.get("sliding_window")
        stated = Mask(left=window - 1 if window else NO_BOUND, right=0) if _says_causal(module, options) else Mask()
        if not self.mode.knows(given):
            return stated, False, [layer.LEARNED_MASK]
        bias = given.float() if given.is_floating_point() else torch.where(given.bool(), 0.0, -torch.inf)
        visible = bias > _HIDDEN
        storage = given.untyped_storage().data_ptr()
        made = [mask for tensor, mask in self._masks if tensor.untyped_storage().data_ptr() == storage]
        if not made:
            # The model changed a mask, or built its own. A few tokens cannot show a window, so it has to name any.
            known = {mask for _, mask in self._masks}
            made = list(known) if len(known) == 1 else [Mask() if bool(visible.all()) else stated]
        if (mask := made[0]) is None:
            return stated, False, [layer.OTHER_MASK]
        expected = masks.seen(mask, torch.arange(kv_len - q_len, kv_len), torch.arange(kv_len))
        if bool((expected & ~visible).any()):
            return mask, False, [layer.OTHER_MASK]
        traits = [layer.SPANS] if bool((visible & ~expected).any()) else []
        if not bool(bias[visible].any()):
            return mask, False, traits
        steps = bias[..., -1, :].diff()
        alibi = mask.right == 0 and torch.allclose(steps, steps[..., :1], rtol=0.1)
        return mask, alibi, traits if alibi else [*traits, layer.POSITION_BIAS]


def _says_causal(module: Any, options: dict[str, Any]) -> bool:
    return bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])


def _layer_type(module: Any) -> str | None:
    types, index = getattr(getattr(module, "config", None), "layer_types", None), getattr(module, "layer_idx", None)
    return types[index] if types and index is not None and index < len(types) else None


def _picture_or_sound(model: Any, mode: Weightless) -> dict[str, torch.Tensor]:
    config, name = model.config, model.main_input_name
    if name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        size: tuple[int, ...] = (1, getattr(config, "num_channels", 3), side, side)
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        size = (1, config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "input_values":
        size = (1, 16_000)  # A second of speech.
    else:
        raise Untraceable(f"takes {name}, of a size that the config does not give")
    return {name: mode.unknown(size, torch.float32)}


def _inputs(model: Any, mode: Weightless) -> Iterator[dict[str, Any]]:
    """Arguments for a forward pass, the most telling first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    text = config.get_text_config(decoder=True)
    given: dict[str, Any] = {"use_cache": False} if "use_cache" in takes else {}
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = torch.ones(1, _TARGET, dtype=torch.long)
    if getattr(text, "add_cross_attention", False) or getattr(text, "cross_attention_layers", None):
        for name in {"encoder_hidden_states", "cross_attention_states"} & set(takes):
            given[name] = mode.unknown((1, _SOURCE, text.hidden_size), torch.float32)
    if "input_ids" not in takes:
        yield given | _picture_or_sound(model, mode)
        return
    given |= {"input_ids": torch.ones(1, _PROMPT, dtype=torch.long)}
    given |= {"attention_mask": torch.ones(1, _PROMPT, dtype=torch.long)} if "attention_mask" in takes else {}
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    passed_on = {name for part in parts for name in inspect.signature(part.forward).parameters}
    if types := {"token_type_ids", "mm_token_type_ids"} & passed_on:
        yield given | {name: torch.tensor([_TOKEN_TYPES]) for name in types}
    yield given


def record(model: Any) -> tuple[list[Attention], list[str]]:
    """The model's attention layers in the order of their calls, and notes on them. `model` is on the meta device."""
    recorder = _Recorder(model)
    with (
        # In place of the eager functions: under any other name, some models take another path.
        mock.patch.dict(AttentionInterface._global_mapping, eager=recorder.attend),
        mock.patch.dict(AttentionMaskInterface._global_mapping, eager=recorder.make_mask),
        torch.no_grad(),
        recorder.mode,
    ):
        *preferred, plain = _inputs(model, recorder.mode)
        for inputs in preferred:
            with contextlib.suppress(Exception):  # Some models accept an image's token types only with its pixels.
                model(**inputs)
                return recorder.stack, list(recorder.notes)
            recorder.reset()
        model(**plain)
    return recorder.stack, list(recorder.notes)
