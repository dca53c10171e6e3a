"""Draws the lists of a case for `sparse`, poisons the rows that they leave out, and asks the oracle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from attnhub.api.sparse.call import sparse
from attnhub.conformance.cases import inputs, storage
from attnhub.conformance.cases.inputs import Inputs, oracle_device
from attnhub.conformance.cases.sparse_case import SparseCase
from attnhub.conformance.criterion import Expected, attention_expected
from attnhub.core import batch as batches
from attnhub.core.batch import Batch
from attnhub.core.step import offsets
from attnhub.reference.sparse import listed_keys, sparse_attention

_RUN = 64  # Entries in a kernel's tile, or a multiple of them.


@dataclass
class SparseInputs:
    case: SparseCase
    dense: Inputs
    indices: torch.Tensor
    counts: torch.Tensor | None
    expected: Expected

    def batch(self) -> Batch | None:
        return None if self.case.slots else self.dense.batch()

    def attend(self, backend: str, batch: Batch | None, out: torch.Tensor | None = None) -> Any:
        """Make the call through the public API."""
        case, dense = self.case, self.dense
        options = {name: getattr(case, name) for name in ("block_size", "scale", "softcap", "return_lse")}
        options |= dense.extras | ({"layout": case.layout} if case.slots else {})
        given = (dense.q, dense.k, dense.v, self.indices)
        return sparse(*given, batch=batch, counts=self.counts, out=out, backend=backend, **options)


def _first_and_end(case: SparseCase, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row of q: where its sequence starts among the stored keys, and how many of that one's it may see."""
    queries, keys = np.array(case.dense.queries), np.array(case.dense.keys)
    seq = np.repeat(np.arange(len(keys)), queries)
    to_end = 0 if case.slots else offsets(queries)[1:][seq] - np.arange(len(seq)) - 1
    spare = (0, tokens - len(seq))
    return np.pad(offsets(keys)[seq], spare), np.pad(np.maximum(keys[seq] - to_end, 0), spare)


def _top(case: SparseCase, rng: np.random.Generator, blocks: int) -> np.ndarray:
    chosen = rng.permutation(blocks)[: case.entries]
    return np.pad(chosen, (0, case.entries - len(chosen)), constant_values=-1)


def _wild(case: SparseCase, rng: np.random.Generator, blocks: int, number: int) -> np.ndarray:
    """The list with this `number`, for a query that sees `blocks` blocks."""
    n, info = case.entries, torch.iinfo(case.index_dtype)
    entries = rng.integers(0, blocks + 2 + blocks // 8, n)
    entries[rng.integers(n)] = entries[rng.integers(n)] = blocks  # The first after the query's own.
    entries[rng.integers(n)] = entries[-1] = max(blocks - 1, 0)  # The query's own.
    skipped = [-1, -1, -1, -2, info.min, info.max, info.max // case.block_size // 2 + 1]
    if case.block_size > 1:
        skipped.append(-(-(2**info.bits) // case.block_size) if case.block_size > 2 else -1)  # The product wraps.
    if case.index_dtype == torch.int64:
        skipped += [2**32, 2**32 + 1, 2**31, 1 - 2**32]
    holes = rng.random(n) < 0.2
    holes[-1] = False
    if number % 7 == 1:
        holes[: min((n - 1) // _RUN, 2) * _RUN] = True  # Whole tiles pass before the first key.
    elif number % 7 == 2:
        holes[:] = True
    elif number % 7 == 5:
        holes[n // 8 : -1] = True  # Whole KV splits in the middle have no key.
    return np.where(holes, rng.choice(np.array(skipped, np.int64), n), entries)


def _positions(case: SparseCase, dense: Inputs, first: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, Any]:
    """The lists `[tokens, 1 or Hkv, entries]`, in positions or blocks of each query's sequence, and their counts."""
    rng, n = np.random.default_rng([case.seed, case.entries]), case.entries
    lists = np.empty((len(end), case.kv_heads if case.head_lists else 1, n), np.int64)
    for number, (t, head) in enumerate(np.ndindex(lists.shape[:2])):
        blocks = -(-int(end[t]) // case.block_size)
        own = lists[t, head] = _wild(case, rng, blocks, number) if case.lists == "wild" else _top(case, rng, blocks)
        if case.lists == "rising" and len(own := own[own >= 0]):
            keys = dense.keys.view(torch.uint8)[torch.from_numpy(own + first[t]), head].view(dense.keys.dtype)
            scores = (keys.float() * dense.q[t, head * dense.case.spec.group].float()).sum(-1)
            lists[t, head, : len(own)] = own[scores.argsort().cpu().numpy()]
    if not case.counts:
        return lists, None
    huge = torch.iinfo(case.index_dtype).max // 2 + 1  # In 64 bits, its low half is 0.
    edges = [n // 2 + 1, n, n + 9, n - 1, -3, huge, 1, 0, min(_RUN, n)]
    return lists, np.concatenate([edges, rng.integers(0, n + 1, len(end))])[: len(end)]


def _as_slots(dense: Inputs, lists: np.ndarray, first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """A position past its sequence becomes a slot past the cache; or -1 on the host, where that would be refused."""
    placed, first, end = dense.placed, first[:, None, None], end[:, None, None]
    slot_of = np.append(placed.page * placed.form.page_size + placed.slot, -1)
    room = placed.form.pages * placed.form.page_size
    outside = -1 if batches.on_host(dense.q) else np.maximum(lists, room + np.clip(lists - end, 0, 2))
    inside = (lists >= 0) & (lists < end)
    return np.where(inside, slot_of[np.where(inside, lists + first, -1)], np.where(lists < 0, lists, outside))


def _poison(dense: Inputs, used: torch.Tensor) -> None:
    """Fill each stored key's head with poison, unless `used` `[keys, Hkv]` is set for it."""
    placed, device = dense.placed, dense.q.device
    at = (torch.from_numpy(placed.page).to(device), torch.from_numpy(placed.slot).to(device))
    if dense.case.storage == "broadcast":
        used = used.any(1, keepdim=True)
    k_poison, v_poison = storage.poisons(dense.case.poison)
    for cache, rows, poison in ((dense.v, dense.values, v_poison), (dense.k, dense.keys, k_poison)):
        filled = storage.bits(storage.fill(torch.empty_like(rows), poison))
        placed.form.write(cache, at, storage.bits(rows).where(used.to(device)[..., None], filled).view(rows.dtype))


def build(case: SparseCase, device: torch.device) -> SparseInputs:
    dense, where = inputs.build(case.dense, device), oracle_device(device)
    first, end = _first_and_end(case, len(dense.q))
    lists, counts = _positions(case, dense, first, end)
    positions, kept = torch.from_numpy(lists), None if counts is None else counts.tolist()
    used = torch.zeros((len(dense.keys), lists.shape[1]), dtype=torch.bool)
    for t, head in np.ndindex(lists.shape[:2]):
        used[first[t] + listed_keys(positions[t, head], kept and kept[t], case.block_size, int(end[t])), head] = True
    _poison(dense, used)

    k, v = (storage.bits(x).to(where) for x in (dense.keys, dense.values))

    def read(t: int, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        at = keys.to(where) + int(first[t])
        return k[at].view(dense.k.dtype), v[at].view(dense.v.dtype)

    extras: dict[str, Any] = {name: x if isinstance(x, float) else x.to(where) for name, x in dense.extras.items()}
    spec, q = dense.case.spec, dense.q.to(where)
    right = sparse_attention(spec, q, positions, end.tolist(), read, counts=kept, block_size=case.block_size, **extras)
    entries = torch.from_numpy(_as_slots(dense, lists, first, end) if case.slots else lists)
    if case.index_dtype == torch.int32:
        entries = entries.clamp(max=2**31 - 1)
    return SparseInputs(
        case=case,
        dense=dense,
        indices=(entries if case.head_lists else entries[:, 0]).to(device, case.index_dtype),
        counts=None if counts is None else torch.from_numpy(counts).to(device, case.index_dtype),
        expected=attention_expected(*right, spec.dtype, torch.ones(len(q), dtype=torch.bool, device=where)),
    )
