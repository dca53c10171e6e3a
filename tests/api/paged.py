"""A paged cache with random steps over it, judged by the oracle without going through a `Batch` or a `Plan`."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import torch

import attnhub
from attnhub.conformance import criterion
from attnhub.conformance.run.outcome import Judge
from attnhub.reference.attention import attention


def assert_attends(result, spec, q, q_lens, keys_and_values, **extras):
    """`keys_and_values` has each sequence's `[keys, Hkv, D]` pair. Rows past the last sequence must be 0."""
    flat = q.detach().flatten(0, -3)
    out = flat.new_zeros((len(flat), spec.q_heads, spec.value_dim), dtype=torch.float64)
    lse, spread = out.new_full(out.shape[:2], -torch.inf), out.new_zeros(out.shape[:2])
    if "sinks" in extras:
        lse[:] = extras["sinks"]
    for (start, end), (k, v) in zip(itertools.pairwise([0, *np.cumsum(q_lens)]), keys_and_values, strict=True):
        out[start:end], lse[start:end], spread[start:end] = attention(spec, flat[start:end], k, v, **extras)
    judged = torch.ones(len(flat), dtype=torch.bool, device=q.device)
    result = tuple(x.detach() for x in result) if spec.return_lse else result.detach()
    Judge().attention(result, q, criterion.attention_expected(out, lse, spread, spec.dtype, judged), spec.return_lse)


class Work(NamedTuple):
    q: torch.Tensor
    q_lens: list[int]
    kv_lens: list[int]
    table: np.ndarray

    def batch(self, on=None, implied=False, **options):
        """With `on`, everything is a tensor on that device. `implied` leaves the query lengths out."""
        given = {"kv_lens": self.kv_lens, "page_table": self.table} | ({} if implied else {"q_lens": self.q_lens})
        if on is not None:
            given = {name: torch.tensor(x, dtype=torch.int32, device=on) for name, x in given.items()}
        return attnhub.Batch.paged(**given, **options)


class Pool:
    """On a GPU the sizes are a real model's, so that all tests share a few compiled kernels."""

    def __init__(self, device, pages=24, seed=0, **options):
        self.device, self.random = torch.device(device), np.random.default_rng(seed)
        gpu = self.device.type == "cuda"
        sizes = {"head_dim": 128, "dtype": torch.bfloat16} if gpu else {"head_dim": 16, "dtype": torch.float32}
        self.spec = attnhub.Spec(**{"q_heads": 8, "kv_heads": 2, "page_size": 16} | sizes | options)
        self.k, self.v = (self.normal(pages, self.spec.page_size or 16, 2, self.spec.head_dim) for _ in "kv")

    def normal(self, *shape):
        return torch.from_numpy(self.random.standard_normal(shape, np.float32)).to(self.device, self.spec.dtype)

    def work(self, q_lens, kv_lens, rows=None, draft=None):
        counts = -(-np.array(kv_lens, np.int64) // self.spec.page_size)
        table = self.random.integers(len(self.k), size=(len(counts), counts.max(initial=0) + 1))
        table[np.arange(table.shape[1]) >= counts[:, None]] = -1
        q = 2 * self.normal(sum(q_lens) if rows is None else rows, self.spec.q_heads, self.spec.head_dim)
        return Work(q.unflatten(0, (-1, draft)) if draft else q, list(q_lens), list(kv_lens), table)

    def plan(self, graph=False, **changes):
        limits = {"max_seqs": 4, "max_tokens": 40, "max_kv_len": 100}
        limits |= {name: changes.pop(name) for name in limits if name in changes}
        return attnhub.Plan(dataclasses.replace(self.spec, **changes), self.device, **limits, cuda_graph=graph)

    def check(self, result, work, *, extras=None, **changes):
        pages = torch.as_tensor(work.table, device=self.device)
        rows = zip(pages, work.kv_lens, strict=True)
        pairs = ([cache[row].flatten(0, 1)[:n] for cache in (self.k, self.v)] for row, n in rows)
        assert_attends(result, dataclasses.replace(self.spec, **changes), work.q, work.q_lens, pairs, **extras or {})
