"""A workload's seeded tensors, the call that is timed, and the check of its answer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from attnhub.api.attention import decode, prefill
from attnhub.api.plan import Plan
from attnhub.bench.workloads import Workload
from attnhub.conformance import criterion
from attnhub.conformance.cases.storage import Geometry, bits
from attnhub.core.batch import Batch
from attnhub.core.spec import KEYWORDS
from attnhub.core.step import offsets
from attnhub.reference.attention import attention

_SEQUENCES = 6  # Sequences whose answers are compared with the oracle's, beside the longest.
_ROWS = 4  # Queries compared at the start, middle and end of each.
_ENGINE_SEQS, _ENGINE_KV_LEN = 256, 131_072  # An engine's usual limits.


class Qkv(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


def _page_table(workload: Workload) -> np.ndarray:
    """Shuffled pages, each sequence's own but for the shared prefix. Unused entries are 0."""
    size = workload.spec.page_size
    assert size
    shared, counts = workload.shared_prefix // size, -(-np.array(workload.kv_lens) // size)
    table = np.zeros((len(counts), counts.max()), np.int32)
    columns = np.arange(table.shape[1])
    own = (columns >= shared) & (columns < counts[:, None])
    groups = workload.prefix_groups
    prefixes, table[own] = np.split(
        np.random.default_rng(0).permutation(groups * shared + own.sum()), [groups * shared]
    )
    table[:, :shared] = prefixes.reshape(groups, shared)[np.arange(len(counts)) % groups]
    return table


class Problem:
    """Scores have unit variance, and every slot of the cache is finite."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device, spec = workload, device, workload.spec
        self._random = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(0)
        lens: dict[str, Any] = {"q_lens": workload.q_lens, "kv_lens": workload.kv_lens}
        if spec.page_size:
            table = _page_table(workload)
            self._table = torch.from_numpy(table).to(device)
            pages, slots = int(table.max()) + 1, spec.page_size
            lens |= {"page_table": self._table, "layout": spec.layout, "shared_prefix": workload.announced_prefix}
        else:
            pages, slots = (
                (1, sum(workload.kv_lens)) if spec.kv == "ragged" else (len(workload.kv_lens), max(workload.kv_lens))
            )
        self._batch = getattr(Batch, spec.kv)(**lens)
        sizes = (pages, slots, spec.kv_heads, spec.head_dim, spec.value_dim)
        self._form = Geometry(spec.kv, spec.layout, spec.kv_dtype, *sizes)
        self._in_key = workload.value_in_key and spec.layout != "blocked" and spec.value_dim <= spec.head_dim
        lead = (len(workload.q_lens), spec.max_q_len) if (spec.max_q_len or 1) > 1 else (sum(workload.q_lens),)
        q = self._normal((*lead, spec.q_heads, spec.head_dim)) / (spec.softmax_scale * spec.head_dim**0.5)
        k_shape, v_shape = self._form.shapes()
        k = self._normal(k_shape).to(spec.kv_dtype)
        v = k[..., : spec.value_dim] if self._in_key else self._normal(v_shape).to(spec.kv_dtype)
        self.tensors = Qkv(q, k, v)
        slopes = torch.exp2(-8 * torch.arange(1, spec.q_heads + 1, device=device) / spec.q_heads)
        self._extras: dict[str, Any] = {
            "alibi_slopes": slopes if spec.alibi else None,
            "sinks": self._normal((spec.q_heads,)).float() + 8 if spec.sinks else None,  # High enough to matter.
        }

    def _normal(self, shape: tuple[Any, ...]) -> torch.Tensor:
        values = torch.randn(shape, generator=self._random, device=self._random.device, dtype=self.workload.spec.dtype)
        return values.to(self.device)

    def layers(self, traffic: int, room: int) -> list[Qkv]:
        """One copy of the tensors per layer: enough layers to move `traffic` bytes, as far as `room` bytes allow."""
        q, k, v = self.tensors
        count = min(max(-(-traffic // self.workload.bytes), 2), room // (q.nbytes + k.nbytes + v.nbytes), 128)
        keys = [bits(k).clone().view(k.dtype) for _ in range(count - 1)]
        values = [key[..., : v.shape[-1]] if self._in_key else bits(v).clone().view(v.dtype) for key in keys]
        return [self.tensors, *(Qkv(q.clone(), key, value) for key, value in zip(keys, values, strict=True))]

    def call(self, backend: str) -> Callable[[Qkv], torch.Tensor]:
        spec, batch = self.workload.spec, self._batch
        options: dict[str, Any] = {name: getattr(spec, name) for name in KEYWORDS} | self._extras | {"backend": backend}
        attend = decode if spec.max_q_len else prefill
        if spec.return_lse:
            return lambda tensors: attend(*tensors, batch, **options)[0]
        return lambda tensors: attend(*tensors, batch, **options)

    def engine_call(self, backend: str) -> Callable[[Qkv], torch.Tensor]:
        """Over pages, as an engine calls it: lengths and scales on the device, and for decode a roomy graph plan."""
        workload, spec, device = self.workload, self.workload.spec, self.device
        room: dict[str, Any] = {}
        if spec.max_q_len:
            seqs, keys = max(len(workload.kv_lens), _ENGINE_SEQS), max(*workload.kv_lens, _ENGINE_KV_LEN)
            room = {"max_seqs": seqs, "max_tokens": seqs * spec.max_q_len, "max_kv_len": keys, "cuda_graph": True}
        plan = Plan(replace(spec, backend=backend, return_lse=False), device, **room)
        batch = Batch.paged(
            cu_seqlens_q=torch.tensor(offsets(np.array(workload.q_lens)), dtype=torch.int32, device=device),
            kv_lens=torch.tensor(workload.kv_lens, dtype=torch.int32, device=device),
            page_table=self._table,
            layout=spec.layout,
            max_q_len=max(workload.q_lens),
            max_kv_len=max(workload.kv_lens),
        )
        plan.update(batch)
        scale = None if spec.kv_dtype == spec.dtype else torch.ones((), device=device)
        return lambda tensors: plan.run(*tensors, **self._extras, k_scale=scale, v_scale=scale)

    def _samples(self) -> Iterator[tuple[int, range]]:
        """Sequences, each with a run of its queries."""
        workload = self.workload
        spread = np.linspace(0, len(workload.q_lens) - 1, _SEQUENCES).astype(int).tolist()
        for b in sorted({*spread, int(np.argmax(workload.kv_lens))}):
            count = workload.q_lens[b]
            if not workload.spec.causal:  # Only under a causal mask can the oracle be given a prefix of the keys.
                yield b, range(count)
                continue
            for first in sorted({0, count // 2 // _ROWS * _ROWS, max(count - _ROWS, 0)}):
                yield b, range(first, min(first + _ROWS, count))

    def _slots(self, b: int, keys: range) -> tuple[torch.Tensor, torch.Tensor]:
        spec, at = self.workload.spec, torch.arange(keys.start, keys.stop, device=self.device)
        if spec.page_size:
            return self._table[b, at // spec.page_size].long(), at % spec.page_size
        if spec.kv == "padded":
            return torch.full_like(at, b), at
        return torch.zeros_like(at), at + sum(self.workload.kv_lens[:b])

    def score(self, q: torch.Tensor, out: torch.Tensor) -> float:
        """The worst conformance score of sampled rows of the answer for `q`; infinite if any row is not finite."""
        workload, spec = self.workload, self.workload.spec
        if out.shape != (*q.shape[:-1], spec.value_dim) or out.dtype != q.dtype or not out.isfinite().all():
            return float("inf")
        where = self.device if self.device.type == "cuda" else torch.device("cpu")  # Other devices lack float64.
        extras: dict[str, Any] = {name: x if x is None else x.to(where) for name, x in self._extras.items()}
        q, out, starts, worst = q.flatten(0, -3), out.flatten(0, -3), offsets(np.array(workload.q_lens)), 0.0
        for b, queries in self._samples():
            keys = range(workload.kv_lens[b] - workload.q_lens[b] + queries.stop)  # From 0: positions are absolute.
            k, v = (self._form.read(cache, self._slots(b, keys)).to(where) for cache in self.tensors[1:])
            rows = slice(starts[b] + queries.start, starts[b] + queries.stop)
            right = attention(spec, q[rows].to(where), k, v, **extras)
            judged = torch.ones(len(queries), dtype=torch.bool, device=where)
            expected = criterion.attention_expected(*right, spec.dtype, judged)
            worst = max(worst, float(criterion.scores(out[rows], expected.out, expected.unit).max()))
        return worst
