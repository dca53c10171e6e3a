"""The masks that some steps bring beside the layers' own: draft trees, and spans of image tokens."""

import dataclasses
from typing import Any, Protocol

import torch

from attnhub.core.spec import Spec
from attnhub.integrations._spans import key_ranges, span_table


class StepMask(Protocol):
    """`layer` is the spec of a kind of layer, with its own window or chunks."""

    def spec(self, layer: Spec) -> Spec:
        """The spec that plans for these steps have instead."""

    def tensors(self, layer: Spec, cu_seqlens_q: torch.Tensor, kv_lens: torch.Tensor) -> dict[str, torch.Tensor]:
        """The keywords of `Batch.paged`."""


class DraftTree:
    """For verify steps of `tokens` per sequence. SGLang writes to `buffer` which drafts each draft sees."""

    def __init__(self, buffer: torch.Tensor, tokens: int) -> None:
        self._sees = buffer.view(-1, tokens, tokens)
        self._bits = 1 << torch.arange(tokens, device=buffer.device)

    def spec(self, layer: Spec) -> Spec:
        local = bool(layer.window_size or layer.attention_chunk)
        return dataclasses.replace(layer, tree_mask=True, key_ranges=local, window_size=None, attention_chunk=None)

    def tensors(self, layer: Spec, cu_seqlens_q: torch.Tensor, kv_lens: torch.Tensor) -> dict[str, torch.Tensor]:
        sees, masks = self._sees[: len(kv_lens)], {}
        if layer.window_size or layer.attention_chunk:
            # A window or a chunk goes by a draft's depth in the tree, and not by its place among the keys.
            prefixes = kv_lens[:, None] - len(self._bits)
            positions = prefixes + sees.sum(-1) - 1
            starts = layer.mask.first_key(positions)
            sees = sees & (positions[:, None, :] >= starts[:, :, None])
            bounds = starts.minimum(prefixes), kv_lens[:, None].expand_as(starts)
            masks["key_ranges"] = torch.stack(bounds, dim=-1).view(-1, 2).int()
        return masks | {"tree_mask": (sees * self._bits).sum(-1).flatten()}


class ImageSpans:
    """For prefill steps in which an image's tokens see each other both ways, in all layers or only the sliding ones."""

    def __init__(self, sliding_only: bool) -> None:
        self._sliding_only = sliding_only

    @classmethod
    def of(cls, model: Any) -> "ImageSpans | None":
        """For a model that has SGLang's `prepare_attn_masks`, by the rule of transformers."""
        if model.config.model_type == "gemma3":
            return cls(sliding_only=False)
        return cls(sliding_only=True) if model.config.text_config.use_bidirectional_attention == "vision" else None

    def load(self, batch: Any) -> bool:
        """Take a prefill's spans. False if none holds a query of the step."""
        spans = [
            (seq, start, last + 1)
            for seq, inputs in enumerate(batch.mm_inputs or ())
            for item in (inputs.mm_items if inputs else ())
            if item.is_image() or item.is_video()
            for start, last in item.offsets
            if last >= batch.extend_prefix_lens_cpu[seq]
        ]
        if spans:
            table, device = torch.from_numpy(span_table(spans)), batch.seq_lens.device
            self._table = table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)
            self._tokens = sum(batch.extend_seq_lens_cpu)
        return bool(spans)

    def _applies(self, layer: Spec) -> bool:
        return bool(layer.window_size) or not self._sliding_only

    def spec(self, layer: Spec) -> Spec:
        if not self._applies(layer):
            return layer
        return dataclasses.replace(layer, causal=False, window_size=None, key_ranges=True)

    def tensors(self, layer: Spec, cu_seqlens_q: torch.Tensor, kv_lens: torch.Tensor) -> dict[str, torch.Tensor]:
        if not self._applies(layer):
            return {}
        lengths: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "kv_lens": kv_lens, "tokens": self._tokens}
        window = layer.window_size[0] + 1 if layer.window_size else None
        return {"key_ranges": key_ranges(self._table, **lengths, window=window, window_cuts_spans=True)}
