"""Layers whose queries each attend to a list of keys (`indices`) or of blocks of keys (`block_indices`)."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np
import torch

from attnhub.api.sparse.call import sparse
from attnhub.core import hardware
from attnhub.core.chosen import MAX_LIST
from attnhub.core.errors import Unsupported, invalid
from attnhub.integrations.transformers._band import CAUSAL, Band, Windowed, everything
from attnhub.integrations.transformers._lazy import origin_of

_log = logging.getLogger("attnhub")


class Lists(NamedTuple):
    """`entries` is `[B, 1 or heads, queries, n]`. Entry i, unless negative, is the i-th block of rows of K."""

    entries: torch.Tensor
    block_size: int = 1

    def keys(self) -> torch.Tensor:
        """The entries as rows of K."""
        if self.block_size == 1:
            return self.entries
        offsets = torch.arange(self.block_size, dtype=torch.int32, device=self.entries.device)
        return (self.entries[..., None].int() * self.block_size + offsets).flatten(-2)

    def within(self, first: torch.Tensor, end: torch.Tensor) -> "Lists":
        """Without the keys outside each query's limits, which are `[B, queries, 1]`."""
        keys = self.keys()
        return Lists(keys.masked_fill((keys < first[:, None]) | (keys >= end[:, None]), -1))

    def hidden(self, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        """`[B, 1 or Hq, queries, keys]`, and True for a key that is not listed."""
        keys, (size, lists, queries, _), spare = self.keys(), self.entries.shape, k.shape[2]
        hidden = torch.ones((size, lists, queries, spare + 1), dtype=torch.bool, device=k.device)
        hidden = hidden.scatter(-1, keys.masked_fill((keys < 0) | (keys > spare), spare).long(), False)[..., :spare]
        return hidden if lists == 1 else hidden.repeat_interleave(q.shape[1] // lists, 1)


def read(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    mask: torch.Tensor | None,
    indices: torch.Tensor | None,
    block_indices: torch.Tensor | None,
) -> tuple[Lists | None, torch.Tensor | Band | None]:
    """A layer's lists if it has any, and the mask that applies beside them."""
    origin = None if mask is None else origin_of(mask)
    if block_indices is not None:
        if indices is not None:
            raise invalid("indices and block_indices", "both", "one")
        lists = Lists(_checked("block_indices", block_indices, q), _block_size(module))
        if not torch.compiler.is_compiling() and isinstance(origin, Band) and origin.left_padded:
            _warn_of_padding()
        return (lists, mask) if mask is not None else _under_counts(module, lists, block_indices, k)
    if indices is not None:
        return Lists(_checked("indices", indices, q)), None if origin is indices else mask
    if not isinstance(origin, torch.Tensor):
        return None, mask
    # These lists were meant only for a mask, in which a repeated entry counts once.
    entries = _checked("attention_mask's indices", origin, q).sort(-1).values
    return Lists(entries.masked_fill(entries.diff(prepend=entries[..., :1] - 1) == 0, -1)), None


@functools.cache
def _warn_of_padding() -> None:
    _log.warning(
        "This release's block indexer scores left padding as if it were text, so logits depend on the padding and "
        "differ between attnhub and eager attention. Pad on the right, or use transformers 5.27"
    )


def _checked(name: str, given: object, q: torch.Tensor) -> torch.Tensor:
    size, heads, queries, _ = q.shape
    if isinstance(given, torch.Tensor) and given.dtype in (torch.int32, torch.int64) and given.ndim in (3, 4):
        entries = given if given.ndim == 4 else given[:, None]
        if (
            entries.shape[0] == size
            and entries.shape[2] == queries
            and entries.shape[1] > 0 == heads % entries.shape[1]
        ):
            return entries
    got = f"{tuple(given.shape)} {given.dtype}" if isinstance(given, torch.Tensor) else type(given).__name__
    raise invalid(name, got, f"integers [{size}, {queries}, n], or [{size}, a divisor of {heads}, {queries}, n]")


def _block_size(module: Any) -> int:
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if not isinstance(size, int):
        raise Unsupported(
            f"{type(module).__name__} passes 'block_indices' to its attention, but has no indexer.block_size to say "
            'what they stand for. Use attn_implementation="eager"'
        )
    return size


def _under_counts(module: Any, lists: Lists, block_indices: torch.Tensor, k: torch.Tensor) -> tuple[Lists, Band | None]:
    """MiniMax M3 in transformers 5.27 passes no mask, so `_models` keeps what its indexer got in place of one.

    That is `[B, n + 1]`: the number of live tokens before each of the last n keys, and after them. Where those keys
    would start before K does, it starts that far below 0.
    """
    counts = getattr(block_indices, "attnhub_counts", None)
    if counts is None:
        raise Unsupported(
            f"{type(module).__name__} passes 'block_indices' and no mask, so attnhub cannot tell padding from text. "
            'Choose attnhub with attn_implementation= or set_attn_implementation, or use "eager"'
        )
    queries, keys, width = lists.entries.shape[2], k.shape[2], counts.shape[1] - 1
    if not (torch.compiler.is_compiling() or hardware.capturing(k.device)):
        if not hasattr(counts, "attnhub_unpadded"):  # Layers share it, so a step reads it once.
            host, counts.attnhub_unpadded = counts.numpy(force=True), None
            if (np.diff(host) == 1).all():
                ends = host[:, -1].astype(np.int64)
                first = int(ends[0]) - queries
                counts.attnhub_unpadded = Windowed.on_host(
                    np.zeros_like(ends), ends, first, queries, keys, CAUSAL, k.device
                )
        if counts.attnhub_unpadded is not None:
            return lists, counts.attnhub_unpadded
    chosen, shift = lists.keys(), counts[:, :1, None, None]
    positions = shift + torch.arange(width - queries, width, device=k.device)[:, None]
    live = (counts.diff() > 0).gather(1, (chosen - shift).clamp(0, width - 1).flatten(1)).view_as(chosen)
    return Lists(chosen.masked_fill(~live | (chosen > positions), -1)), None


def is_causal(lists: Lists, k: torch.Tensor, promised: bool) -> bool:
    """Whether no query lists a key past its own, which `sparse` would skip. Kolibri's do under right padding in 5.27.

    A prompt's lists are read back to tell. A graph cannot do that, so there it takes the model's promise.
    """
    queries, keys = lists.entries.shape[2], k.shape[2]
    if queries == 1 or torch.compiler.is_compiling() or hardware.capturing(k.device):
        return queries == 1 or promised
    chosen, positions = lists.keys(), torch.arange(keys - queries, keys, device=k.device)[:, None]
    return not ((chosen > positions) & (chosen < keys)).any()


def obstacle_in(lists: Lists, k: torch.Tensor, causal: bool) -> str | None:
    if not causal:
        return "lists with keys that come after their query"
    if k.shape[1] % lists.entries.shape[1]:
        return "more lists of keys than KV heads"
    return "lists of too many keys" if lists.entries.shape[3] * lists.block_size > MAX_LIST else None


def attend(
    lists: Lists, band: Band | None, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]
) -> torch.Tensor:
    """As `Band.attend`. A batch of whole rows serves for every length, where slots would make each a page size."""
    if band is not None and (torch.compiler.is_compiling() or band.padded or band.ragged or band.window != CAUSAL):
        lists, band = lists.within(*band.limits()), None
    batch = (band or everything(q, k)).batch
    entries, kv_heads = lists.entries.transpose(1, 2).flatten(0, 1), k.shape[1]
    if 1 < entries.shape[1] < kv_heads:
        entries = entries.repeat_interleave(kv_heads // entries.shape[1], 1)
    flat, k, v = q.transpose(1, 2).flatten(0, 1), k.transpose(1, 2), v.transpose(1, 2)
    out = sparse(flat, k, v, entries, batch=batch, block_size=lists.block_size, **options)
    return out.view(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
