"""Attention over keys and values that are sharded across a `torch.distributed` group.

Every rank holds the same queries and attends to its own shard. The ranks then exchange their log-sum-exps, rescale
their outputs by them and add them up, so no key or value ever travels.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from attnhub.api import attention
from attnhub.api.forms import check_draft_lengths
from attnhub.core import autograd, tensors
from attnhub.core.batch import Batch
from attnhub.core.errors import InvalidInput, Unsupported, invalid
from attnhub.core.metadata import Lengths
from attnhub.core.spec import KEYWORDS, MAX_TOKENS, OPTION_FEATURES, Spec, features_of
from attnhub.core.step import offsets
from attnhub.core.values import integer

__all__ = ["ShardedBatch", "decode", "prefill"]

# The keywords of `prefill` that are passed on to each shard as they are, beside those that `_attend` names, and the
# features that they may use. Anything else is refused.
_PER_SHARD = ("scale", "softcap", "softcap_fn", "k_scale", "v_scale", "num_splits", "finite_cache", "backend")
_FEATURES = ("causal", "non_causal", "any_scale", "softcap_tanh", "softcap_softsign", "num_splits")

_KEEP_ON_ONE_RANK = "Keep that layer's keys on one rank and call attnhub there"
_NEEDS_POSITIONS = f"depends on each key's position, which a shard does not know. {_KEEP_ON_ONE_RANK}"
_WHY_NOT = dict.fromkeys(("sliding_window", "window_size", "alibi_slopes"), _NEEDS_POSITIONS) | {
    "batch_invariant": "cannot hold across ranks, as the order of a collective's sums may vary"
}


class _RowGroup(NamedTuple):
    """Some of q's rows, which share one kind of mask on this shard."""

    batch: Batch
    causal: bool
    rows: torch.Tensor


class ShardedBatch:
    """One step's batch over a whole group. Every rank builds one per step, as they exchange their lengths here.

    `batch` describes this rank's shard: its `kv_lens` count only the keys held here and may be 0, and its query
    lengths are the same on every rank. A sequence is its shards joined in rank order, the new tokens last.
    `last_rank`, a rank within `group`, rotates that order so that it ends there. If any rank's batch has
    `key_ranges` or `tree_mask`, every rank raises `Unsupported`.
    """

    def __init__(self, batch: Batch, group: "dist.ProcessGroup | None" = None, *, last_rank: int | None = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise invalid("group", "no process group", "torch.distributed.init_process_group() to have been called")
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise invalid("group", "one without this process", "a group that it belongs to")
        shards: list[Any] = [None] * size
        dist.all_gather_object(shards, _describe(batch, last_rank, size), group)
        _check_agreement(shards)
        for name in (name for shard in shards for name in shard.masks):
            raise Unsupported(f"{name} {_NEEDS_POSITIONS}")
        order = np.roll(np.arange(size), -1 - shards[rank].last_rank).tolist()
        later = [shards[other].kv_lens for other in order[order.index(rank) + 1 :]]
        self._batch, self._group, self._size = batch, group, size
        self._keys_after = sum(later, np.zeros(len(batch), np.int64))
        self._masks: dict[tuple, bool | list[_RowGroup]] = {}

    def _causal_mask(self, q: torch.Tensor) -> bool | list[_RowGroup]:
        """How a causal mask falls on this shard: as `causal=` for all of q, or as two groups of rows.

        A query that lies past the shard's end sees all of it. The others end where the shard does, which is the
        alignment of an ordinary causal call.
        """
        key = (q.shape[:-2], q.device)
        if key not in self._masks:
            meta = self._batch._meta
            queries = q.shape[1] if q.ndim == 4 else 1
            q_lens = np.full(len(self._batch), queries) if meta.q is None else meta.q.read()
            within = q_lens - self._keys_after
            within[within <= 1] = 0  # The query at the shard's last key sees all of it too.
            if not (self._keys_after.any() and within.any()):
                self._masks[key] = not self._keys_after.any()
            else:
                if q_lens.sum() > q.shape[:-2].numel():
                    raise invalid("q", f"{q.shape[:-2].numel()} rows", f"at least the batch's {q_lens.sum()} tokens")
                early = np.arange(q_lens.sum()) < np.repeat(offsets(q_lens)[:-1] + within, q_lens)
                self._masks[key] = [
                    _RowGroup(
                        _with_queries(self._batch, lens), causal, torch.from_numpy(np.flatnonzero(rows)).to(q.device)
                    )
                    for lens, causal, rows in ((within, True, early), (q_lens - within, False, ~early))
                ]
        return self._masks[key]


class _Shard(NamedTuple):
    q_lens: list[int] | None
    kv_lens: np.ndarray
    last_rank: int
    masks: tuple[str, ...]


def _describe(batch: Batch, last_rank: int | None, size: int) -> _Shard | str:
    """This rank's lengths, or what is wrong with them: raising here would leave the other ranks waiting."""
    try:
        if not isinstance(batch, Batch):
            raise invalid("batch", type(batch).__name__, "an attnhub.Batch")
        q, k = batch._meta.q, batch._meta.k
        last = size - 1 if last_rank is None else integer("last_rank", last_rank, 0, size - 1)
        return _Shard(None if q is None else q.read().tolist(), k.read(), last, batch._meta.masks)
    except InvalidInput as error:
        return str(error)


def _check_agreement(shards: list[Any]) -> None:
    first = shards[0]
    for rank, shard in enumerate(shards):
        if isinstance(shard, str):
            raise InvalidInput(f"{shard} (on rank {rank})")
        for name, got, expected in (
            ("batch", f"{len(shard.kv_lens)} sequences", f"{len(first.kv_lens)} sequences"),
            ("q_lens", shard.q_lens, first.q_lens),
            ("last_rank", shard.last_rank, first.last_rank),
        ):
            if got != expected:
                raise invalid(name, f"{got} on rank {rank}", f"{expected}, as on rank 0")


def _with_queries(batch: Batch, q_lens: np.ndarray) -> Batch:
    lengths = Lengths("q_lens", q_lens, cumulative=False, bound=None, bound_name="max_q_len", limit=MAX_TOKENS)
    return Batch._of(dataclasses.replace(batch._meta, q=lengths))


def prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: ShardedBatch, **options: Any) -> Any:
    """`attnhub.prefill` over every rank's shard. Each rank passes the same `q` and options and gets the whole result.

    An option that is not known to hold across shards raises `Unsupported`: `alibi_slopes`, `batch_invariant`, and
    every mask but `causal`.
    """
    return _attend(q, k, v, batch, False, **options)


def decode(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: ShardedBatch, **options: Any) -> Any:
    """`attnhub.decode` over every rank's shard, as for `prefill`.

    With one query per sequence, keys may lie on any rank.
    """
    return _attend(q, k, v, batch, True, **options)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: ShardedBatch,
    decode: bool,
    /,
    *,
    causal: bool = True,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    if not isinstance(batch, ShardedBatch):
        raise invalid("batch", type(batch).__name__, "a ShardedBatch")
    _check_options(options, (attention.decode if decode else attention.prefill).__kwdefaults__ or {})
    meta = batch._batch._meta
    shape = tensors.check_qkv(q, k, v, meta.kv, meta.layout)
    tensors.check_extras(tensors.Extras(sinks=sinks), q, shape.kv_heads)
    if out is not None:
        tensors.check_out("out", out, (*q.shape[:-1], shape.value_dim), q)
    # Ranks take different paths below, so what any path would refuse is refused here, on all of them.
    if causal not in (True, False):
        raise invalid("causal", repr(causal), "True or False")
    if decode:
        check_draft_lengths(meta, q.shape[1] if q.ndim == 4 else 1)
    elif q.ndim != 3 or meta.q is None:
        raise invalid("prefill", f"q {tuple(q.shape)} and {batch._batch}", "[tokens, Hq, D] and query lengths")

    def compute() -> tuple[torch.Tensor, torch.Tensor]:
        mask = batch._causal_mask(q) if causal else False
        if isinstance(mask, bool):
            attend = attention.decode if decode else attention.prefill
            part, lse = attend(q, k, v, batch._batch, causal=mask, return_lse=True, **options)
        else:
            part, lse = _by_row_group(q, k, v, mask, shape.value_dim, options)
        merged, lse = _merge(part, lse, sinks, batch)
        return merged.to(q.dtype) if out is None else out.copy_(merged), lse

    inputs = (q, k, v, sinks)
    result = autograd.guarded(compute, inputs) if autograd.needs_guard(inputs) else compute()
    return result if return_lse else result[0]


def _check_options(options: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Refuse a keyword that is set and not listed, and a feature that is not listed. `defaults` has every keyword."""
    unlisted = f"is not supported across ranks. {_KEEP_ON_ONE_RANK}"
    for name, value in options.items():
        if name not in defaults:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        is_set = value if defaults[name] is False else value is not defaults[name]
        if is_set and name not in _PER_SHARD:
            raise Unsupported(f"{name} {_WHY_NOT.get(name, unlisted)}")
    given = {name: options[name] for name in KEYWORDS if name in options}
    for feature in features_of(Spec(q_heads=1, kv_heads=1, head_dim=1, dtype=torch.float32, kv="ragged", **given)):
        if feature not in _FEATURES:
            raise Unsupported(f"{OPTION_FEATURES[feature].words if feature in OPTION_FEATURES else feature} {unlisted}")


def _by_row_group(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, groups: list[_RowGroup], value_dim: int, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    out = q.new_zeros((*q.shape[:-1], value_dim))
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)
    flat_q, flat_out, flat_lse = q.flatten(0, -3), out.flatten(0, -3), lse.flatten(0, -2)
    for batch, causal, rows in groups:
        result = attention.prefill(flat_q[rows], k, v, batch, causal=causal, return_lse=True, **options)
        flat_out[rows], flat_lse[rows] = result
    return out, lse


def _merge(
    out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor | None, batch: ShardedBatch
) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole result in float32, from this rank's. No shard saw the sinks, so they count once, here."""
    every = lse.new_empty((batch._size, *lse.shape))
    dist.all_gather(list(every.unbind()), lse, batch._group)
    if sinks is not None:
        every = torch.cat([every, sinks.float().expand(1, *lse.shape)])
    merged_lse = every.logsumexp(0)
    # Not exp(lse - merged_lse): a huge LSE is rounded so coarsely that those shares need not add up to 1.
    share = every.softmax(0)[dist.get_rank(batch._group)].masked_fill_(merged_lse == -torch.inf, 0)
    merged = (out * share[..., None]).contiguous()
    dist.all_reduce(merged, group=batch._group)
    return merged, merged_lse
