"""MLA's expanded form, for the engines' plugins.

An MLA cache holds one row per token: a latent vector, then a rotated part. The absorbed form attends to those rows as
they are. The expanded form first projects them to a key and a value for each head, and then needs a third of the work
per score. The expanded keys are large, so a step's sequences are taken a few at a time, and a very long one in chunks.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from attnhub.api.cache.ops import merge, write_kv
from attnhub.api.plan import Plan
from attnhub.core.batch import Batch
from attnhub.core.spec import Spec

# Expanding a key costs what this many queries then save on it. The figure is worked out from DeepSeek's sizes and an
# H100's rates: 262,144 FLOP and 1.1 KB of traffic per key and head, against 1,536 FLOP saved per score.
BREAK_EVEN_QUERIES = 256
MAX_KEYS = 32_768  # Expanded at once. With 128 heads they take 3.8 GB.
_SAMPLE_TOKENS = 16

Projection = Callable[[torch.Tensor], tuple[torch.Tensor, object]]  # An engine's linear layer: its output and a bias.


def expansion_savings(q_lens: np.ndarray, kv_lens: np.ndarray) -> np.ndarray:
    """What the expanded form saves on each sequence, counted in expansions of one key. Absorbing a query costs one."""
    return q_lens * (kv_lens - q_lens / 2) / BREAK_EVEN_QUERIES + q_lens - kv_lens


def concatenate(first: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    """Join along the last axis. `rest` may have one head for all of `first`'s."""
    if not rest.shape[-1]:
        return first
    joined = target = first.new_empty((*first.shape[:-1], first.shape[-1] + rest.shape[-1]))
    try:  # torch copies strided tensors an element at a time, so the elements are made as wide as they can be.
        target, first, rest = (each.view(torch.int64) for each in (joined, first, rest))
    except RuntimeError:  # Their rows are not dense and aligned.
        target = joined
    target[..., : first.shape[-1]].copy_(first)
    target[..., first.shape[-1] :].copy_(rest)
    return joined


def write_rows(
    latent: torch.Tensor, rotated: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, scale: torch.Tensor | None
) -> None:
    """Write the two parts, each `[tokens, 1, columns]`, side by side into `cache`, `[pages, page, 1, columns]`."""
    rank = latent.shape[-1]
    if rotated.shape[-1]:
        write_kv(rotated, latent, cache[..., rank:], cache[..., :rank], slots, k_scale=scale, v_scale=scale)
    else:
        write_kv(latent, latent, cache, cache, slots, k_scale=scale, v_scale=scale)


class Chunk(NamedTuple):
    """Keys that are expanded together, and where each lies in the cache."""

    batch: Batch
    pages: torch.Tensor
    offsets: torch.Tensor


class Prompts(NamedTuple):
    """Consecutive sequences. Only a sequence that is alone has `earlier` chunks, and its queries see all of those."""

    rows: slice  # Of the query.
    last: Chunk
    earlier: list[Chunk]


def split_prompts(
    q_lens: list[int], kv_lens: list[int], page_table: torch.Tensor, page_size: int, max_keys: int
) -> list[Prompts]:
    """Divide a step so that no chunk has more than `max_keys` keys, or more than its own queries if those are more."""

    def chunk(queries: list[int], keys: list[int], slots: torch.Tensor) -> Chunk:
        return Chunk(Batch.ragged(q_lens=queries, kv_lens=keys), pages=slots // page_size, offsets=slots % page_size)

    parts, row, in_page = [], 0, torch.arange(page_size, device=page_table.device)
    for seqs in _runs(kv_lens, max_keys):
        queries, keys = q_lens[seqs], kv_lens[seqs]
        pages = page_table[seqs, : -(-max(keys) // page_size), None]
        table = (pages.long() * page_size + in_page).flatten(1)
        slots = torch.cat([own[:length] for own, length in zip(table, keys, strict=True)])
        cut = max(len(slots) - max(max_keys, queries[0]), 0)
        last = chunk(queries, [keys[0] - cut, *keys[1:]], slots[cut:])
        earlier = [chunk(queries, [len(each)], each) for each in slots[:cut].split(max_keys)] if cut else []
        parts.append(Prompts(rows=slice(row, row + sum(queries)), last=last, earlier=earlier))
        row += sum(queries)
    return parts


def _runs(lengths: list[int], most: int) -> Iterator[slice]:
    """The longest runs of sequences whose lengths add up to at most `most`. A longer sequence is a run of its own."""
    first = total = 0
    for index, length in enumerate(lengths):
        if index > first and total + length > most:
            yield slice(first, index)
            first, total = index, 0
        total += length
    yield slice(first, len(lengths))


class ExpandedPlans:
    """The plans for one kind of layer. `absorbed` is its spec in the other form, whose cache it reads."""

    def __init__(self, absorbed: Spec, head_dim: int, value_dim: int, device: torch.device) -> None:
        self._rank, self._kv_dtype, self._device = absorbed.value_dim, absorbed.kv_dtype, device
        self._spec = Spec(
            q_heads=absorbed.q_heads,
            kv_heads=absorbed.q_heads,
            head_dim=head_dim,
            value_dim=value_dim,
            dtype=absorbed.dtype,
            kv="ragged",
            scale=absorbed.scale,
            softcap=absorbed.softcap,
            return_lse=True,
        )
        self._plans = {causal: Plan(dataclasses.replace(self._spec, causal=causal), device) for causal in (True, False)}
        self._batches: dict[bool, Batch] = {}  # What each plan holds. A step of one chunk is planned only once.

    def warm_up(self) -> None:
        spec = self._spec
        q, k, v = (
            torch.zeros(_SAMPLE_TOKENS, spec.q_heads, size, dtype=spec.dtype, device=self._device)
            for size in (spec.head_dim, spec.head_dim, spec.value_dim)
        )
        for plan in self._plans.values():
            plan.warmup(q, k, v)
        lse = torch.zeros(q.shape[:2], dtype=torch.float32, device=self._device)
        merge(v, lse, v, lse)

    def run(
        self,
        step: list[Prompts],
        q: torch.Tensor,
        cache: torch.Tensor,
        project: Projection,
        out: torch.Tensor,
        scale: torch.Tensor | None = None,
    ) -> None:
        """Attend to `cache`, `[pages, page, columns]`, which holds the step's own tokens too. `scale` is for FP8."""

        def attend(chunk: Chunk, causal: bool, q: torch.Tensor, out: torch.Tensor | None) -> tuple:
            plan = self._plans[causal]
            if self._batches.get(causal) is not chunk.batch:
                plan.update(chunk.batch)
                self._batches[causal] = chunk.batch
            return plan.run(q, *self._expand(chunk, cache, project, scale), out=out)

        for rows, last, earlier in step:
            result, lse = attend(last, True, q[rows], out[rows])
            for chunk in earlier:
                result, lse = merge(result, lse, *attend(chunk, False, q[rows], None))
            if earlier:
                out[rows] = result
        if (tokens := step[-1].rows.stop) < len(out):
            out[tokens:].zero_()

    def _expand(
        self, chunk: Chunk, cache: torch.Tensor, project: Projection, scale: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec = self._spec

        def read(columns: torch.Tensor) -> torch.Tensor:
            if self._kv_dtype == spec.dtype:
                return columns[chunk.pages, chunk.offsets]
            rows = columns.view(torch.uint8)[chunk.pages, chunk.offsets].view(self._kv_dtype).float()
            return (rows if scale is None else rows * scale).to(spec.dtype)

        projected = project(read(cache[..., : self._rank]))[0].unflatten(1, (spec.q_heads, -1))
        unrotated, v = projected[..., : -spec.value_dim], projected[..., -spec.value_dim :]
        return concatenate(unrotated, read(cache[..., self._rank :])[:, None]), v
