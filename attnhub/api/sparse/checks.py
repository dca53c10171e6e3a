"""The checks of a call of `sparse`."""

from typing import NamedTuple

import torch

from attnhub.api import forms
from attnhub.api.forms import Form
from attnhub.core import tensors
from attnhub.core.batch import Batch
from attnhub.core.chosen import MAX_CHOSEN, MAX_LIST
from attnhub.core.errors import invalid
from attnhub.core.spec import LAYOUTS, Spec
from attnhub.core.tensors import Arguments, CacheShape
from attnhub.core.values import integer, one_of


class Options(NamedTuple):
    """The keywords that are neither tensors nor the batch, as the caller gave them."""

    block_size: int
    layout: str
    scale: float | None
    softcap: float | None
    return_lse: bool
    backend: str | None


def _cache_kind(batch: Batch | None, options: Options) -> tuple[str, str]:
    """The spec's `kv` and `layout`."""
    layout = one_of("layout", options.layout, LAYOUTS)
    if batch is None:
        if options.block_size != 1:
            raise invalid("block_size", f"{options.block_size} with no batch", "1, as the entries are then slots")
        return "paged", layout
    if not isinstance(batch, Batch):
        raise invalid("batch", type(batch).__name__, "an attnhub.Batch or None")
    meta = batch._meta
    if layout not in ("NHD", meta.layout):  # The default cannot be told from "NHD" given on purpose.
        raise invalid("layout", repr(layout), f"the batch's {meta.layout!r}, or to be left out")
    return meta.kv, meta.layout


def _integers(name: str, value: torch.Tensor, device: torch.device) -> None:
    if tensors.tensor(name, value).dtype not in (torch.int32, torch.int64):
        raise invalid(name, f"dtype {value.dtype}", "int32 or int64")
    if value.device != device:
        raise invalid(name, f"a tensor on {value.device}", f"one on {device}, or on the host")


def _lists(indices: torch.Tensor, counts: torch.Tensor | None, block_size: int, q: torch.Tensor, kv_heads: int) -> None:
    tokens = len(q)
    _integers("indices", indices, q.device)
    if indices.shape[:-1] not in ((tokens,), (tokens, 1), (tokens, kv_heads)):
        expected = f"[{tokens}, n] with a list per token, or [{tokens}, {kv_heads}, n] with one per KV head"
        raise invalid("indices", f"shape {tuple(indices.shape)}", expected)
    if (entries := indices.shape[-1]) > MAX_LIST:
        raise invalid("indices", f"lists of {entries:,} entries", f"at most {MAX_LIST:,}")
    if entries * block_size > MAX_CHOSEN:
        got = f"{block_size:,} with lists of {entries:,} entries"
        raise invalid("block_size", got, f"at most {MAX_CHOSEN:,} keys in a list")
    if counts is not None:
        _integers("counts", counts, q.device)
        if counts.shape != (tokens,):
            raise invalid("counts", f"shape {tuple(counts.shape)}", f"[{tokens}], one per token")


def call(
    arguments: Arguments, indices: torch.Tensor, counts: torch.Tensor | None, batch: Batch | None, options: Options
) -> Form:
    """Check everything but the values of the lists and of the batch."""
    q, k, v, _, _ = arguments
    block_size = integer("block_size", options.block_size, 1, MAX_CHOSEN)
    kv, layout = _cache_kind(batch, options)
    if q.ndim != 3:
        raise invalid("q", f"shape {tuple(q.shape)}", "[tokens, Hq, D] for sparse")
    cache = tensors.check_qkv(q, k, v, kv, layout)
    _lists(indices, counts, block_size, q, cache.kv_heads)
    spec = Spec(
        q_heads=q.shape[1],
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        value_dim=cache.value_dim,
        dtype=q.dtype,
        kv_dtype=k.dtype,
        kv=kv,
        layout=layout,
        page_size=cache.page_size if kv == "paged" else None,
        scale=options.scale,
        softcap=options.softcap,
        return_lse=options.return_lse,
        backend=options.backend,
    )
    return forms.check(spec, cache, arguments)


def slots(indices: torch.Tensor, counts: torch.Tensor | None, cache: CacheShape) -> None:
    """Raise for a slot past the cache. Entries past their list's count may hold anything."""
    room = cache.pages * cache.page_size
    if not indices.numel() or int(indices.max()) < room:
        return
    bad = indices >= room
    if counts is not None:
        kept = counts.to(indices.device).view(-1, *[1] * (indices.ndim - 1))
        bad &= torch.arange(indices.shape[-1], device=indices.device) < kept
    if bad.any():
        at = bad.nonzero()[0].tolist()
        expected = f"below {room:,} (k has {cache.pages:,} pages of {cache.page_size}), or negative to skip"
        raise invalid(f"indices{at}", int(indices[tuple(at)]), expected)
