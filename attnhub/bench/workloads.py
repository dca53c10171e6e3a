"""What is timed: the built-in workloads, and one for each kind of batch for any layer."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from attnhub.core.batch import Batch
from attnhub.core.spec import Spec
from attnhub.core.step import Capacity, Step
from attnhub.core.support import Usage
from attnhub.core.values import power_of_two
from attnhub.models import Layer
from attnhub.models.words import in_words

Lens = tuple[int, ...]

_LONG = 32_768  # The longest context of a reasoning model's decodes.
SHRUNK = "Workloads are cut down for a CPU, to an eighth of the lengths in their names."


@dataclass(frozen=True)
class Workload:
    """One layer's call for one batch. `spec.max_q_len` is set where that call is `decode`."""

    name: str
    spec: Spec
    q_lens: Lens
    kv_lens: Lens
    shared_prefix: int = 0
    prefix_groups: int = 1  # Sequences take turns among so many prefixes. A batch can announce only a single one.
    value_in_key: bool = False

    @property
    def announced_prefix(self) -> int:
        return self.shared_prefix if self.prefix_groups == 1 else 0

    @property
    def flop(self) -> int:
        """The FLOP of the two matrix products, over the (query, key) pairs that the mask lets through."""
        mask, pairs = self.spec.mask, 0
        for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True):
            at = np.arange(kv_len - q_len, kv_len)
            pairs += int((mask.end_key(at).clip(0, kv_len) - mask.first_key(at).clip(0, kv_len)).sum())
        return 2 * pairs * self.spec.q_heads * (self.spec.head_dim + self.spec.value_dim)

    @property
    def bytes(self) -> int:
        """The least that must move: q, the output, and each visible key and value once."""
        spec, mask = self.spec, self.spec.mask
        keys = sum(n - mask.first_live_key(q, n) for q, n in zip(self.q_lens, self.kv_lens, strict=True))
        keys -= self.shared_prefix * (len(self.kv_lens) - self.prefix_groups)
        width = spec.head_dim + spec.value_dim
        cache = keys * spec.kv_heads * (spec.head_dim if self.value_in_key else width) * spec.kv_dtype.itemsize
        return cache + sum(self.q_lens) * spec.q_heads * width * spec.dtype.itemsize

    @property
    def usage(self) -> Usage:
        """How dispatch sees this call."""
        meta = replace(
            Batch.ragged(q_lens=self.q_lens, kv_lens=self.kv_lens)._meta, shared_prefix=self.announced_prefix
        )
        step = Step(meta, self.spec, torch.device("cpu"), Capacity(), queries=1)
        longest, uniform = power_of_two(step.max_q_len), step.uniform_q is not None
        return Usage(uniform_q=uniform, max_q_len=longest, value_in_key=self.value_in_key, kind=step.kind)

    @property
    def kind(self) -> str:
        return self.usage.kind or ""

    def in_words(self) -> str:
        sizes = f"B={len(self.q_lens)}, {sum(self.q_lens):,} tokens, {sum(self.kv_lens):,} keys"
        shared = f", {self.shared_prefix:,} of them shared" if self.shared_prefix else ""
        shared += f" in {self.prefix_groups} groups" if self.prefix_groups > 1 else ""
        return f"{in_words(self.spec)}; {sizes}{shared}"


def _chat(count: int, median: int, sigma: float, most: int = 8192) -> Lens:
    """Lengths as a chat service sees them: a log-normal's evenly spaced quantiles, shuffled."""
    quantiles = (NormalDist(0, sigma).inv_cdf((i + 0.5) / count) for i in range(count))
    lengths = [min(round(median * math.exp(x)), most) for x in quantiles]
    random.Random(0).shuffle(lengths)
    return tuple(lengths)


def _workload(name: str, spec: Spec, queries: Lens | int | None, kv_lens: Lens, **more: Any) -> Workload:
    """`queries` is the query lengths; or a number, for `decode`; or None, for whole prompts."""
    if isinstance(queries, int):
        return Workload(
            name, replace(spec, max_q_len=queries), q_lens=(queries,) * len(kv_lens), kv_lens=kv_lens, **more
        )
    return Workload(name, spec, q_lens=queries or kv_lens, kv_lens=kv_lens, **more)


def _shrunk(workload: Workload) -> Workload:
    """The same kind of work for a CPU: an eighth of the lengths, a quarter of many sequences, two KV heads."""
    spec, size = workload.spec, len(workload.q_lens)
    size, kv_heads = size // 4 if size > 4 else size, min(spec.kv_heads, 2)
    spec = replace(spec, q_heads=spec.group * kv_heads, kv_heads=kv_heads)
    if spec.sliding_window:
        spec = replace(spec, sliding_window=max(spec.sliding_window // 8, 128))
    q_lens, kv_lens = (
        tuple(n // 8 if n > 8 else n for n in lens[:size]) for lens in (workload.q_lens, workload.kv_lens)
    )
    return replace(workload, spec=spec, q_lens=q_lens, kv_lens=kv_lens, shared_prefix=workload.shared_prefix // 8)


def built_in(dtype: torch.dtype, small: bool) -> list[Workload]:
    """The workloads of serving, in Llama 3 8B's shape unless they test another. `small` is for a CPU.

    Their caches are finite, as an engine's are, and they say so, which lets each library take its fastest kernel.
    """

    def layer(heads: tuple[int, int] = (32, 8), size: int = 128, page: int | None = 16, **options: Any) -> Spec:
        cache: dict[str, Any] = {"finite_cache": True, "page_size": page, "kv": "paged" if page else "ragged"}
        return Spec(q_heads=heads[0], kv_heads=heads[1], head_dim=size, dtype=dtype, **cache, **options)

    paged, packed, even = layer(), layer(page=None), (4096,) * 64
    fp8, oss, qwen, gemma = (
        layer(kv_dtype=torch.float8_e4m3fn),
        layer((64, 8), 64),
        layer((16, 2), 256),
        layer((32, 4), 512),
    )

    def latent(name: str, heads: int, queries: int, kv_lens: Lens) -> Workload:
        return _workload(name, layer((heads, 1), 576, 64, value_dim=512), queries, kv_lens, value_in_key=True)

    def sharing(name: str, spec: Spec, count: int, groups: int, prefix: int) -> Workload:
        kv_lens = tuple(prefix + n for n in _chat(count, 200, 1.0, 600))
        return _workload(name, spec, 1, kv_lens, shared_prefix=prefix, prefix_groups=groups)

    workloads = [
        _workload("prefill-8k", packed, None, (8192,)),
        _workload("prefill-ragged", packed, None, _chat(24, 350, 0.87)),
        _workload("prefill-mla", layer((32, 32), 192, None, value_dim=128), None, (2048,) * 4),
        _workload("prefill-gemma", layer((16, 8), 256, None, sliding_window=4096, softcap=50), None, (8192,)),
        _workload("prefill-chunked", paged, (512,) * 4, (8192,) * 4),
        _workload("prefill-page1", layer((6, 1), page=1), None, (8192,)),
        _workload("mixed", paged, (1024,) + (1,) * 63, (4096, *_chat(63, 1200, 0.92))),
        _workload("verify-4", paged, 4, (4096,) * 32),
        _workload("decode-1x1k", paged, 1, (1024,)),
        _workload("decode-1x128k", paged, 1, (131_072,)),
        _workload("decode-64x4k", paged, 1, even),
        _workload("decode-chat", paged, 1, _chat(256, 900, 1.0)),
        _workload("decode-skewed", paged, 1, (65_536,) + (512,) * 63),
        _workload("decode-mha", layer((40, 40)), 1, (2048,) * 16),
        _workload("decode-window", replace(oss, sliding_window=128), 1, (4096,) * 128),
        _workload("decode-fp8", fp8, 1, even),
        latent("decode-mla", 16, 1, even),
        _workload("decode-prefix", paged, 1, (8448,) * 64, shared_prefix=8192),
        sharing("prefix-groups", paged, 64, 4, 12_000),
        sharing("prefix-page1", layer(page=1), 96, 2, 6001),
        _workload("oss-prefill", oss, None, (8192,)),
        _workload("oss-prefill-window", replace(oss, sliding_window=128), None, (8192,)),
        _workload("oss-decode", oss, 1, _chat(64, 4500, 0.9, _LONG)),
        _workload("h256-prefill", qwen, (4096,), (16_384,)),
        _workload("h256-decode", qwen, 1, _chat(64, 4400, 1.07, _LONG)),
        _workload("h512-prefill", gemma, None, (8192,)),
        _workload("h512-decode", gemma, 1, _chat(32, 4400, 0.82, _LONG)),
        latent("mla-128", 128, 1, _chat(64, 3600, 0.86, _LONG)),
        latent("mla-64-draft", 64, 2, _chat(64, 2900, 0.94, _LONG)),
        _workload("fp8-prefill", fp8, (2048,), (16_384,)),
        _workload("fp8-mixed", fp8, (1024,) + (1,) * 63, (8192, *_chat(63, 1600, 0.96, _LONG))),
        _workload("draft-group16", layer((64, 4)), 4, _chat(32, 4200, 0.7, _LONG)),
        _workload("agent-turns", layer((64, 8)), _chat(16, 130, 0.96)[::-1], _chat(16, 15_000, 0.95, 2 * _LONG)),
        _workload("prefill-short", paged, None, (512,)),
        _workload("decode-tp8", layer((8, 1)), 1, _chat(8, 3700, 1.2, _LONG)),
    ]
    return [_shrunk(workload) for workload in workloads] if small else workloads


# Two batches for each `Step.kind`: a typical one for a GPU, and for a CPU about the smallest of that kind.
_BATCHES: dict[str, tuple[tuple[Lens | int | None, Lens], ...]] = {
    "prefill/small": ((None, _chat(4, 350, 0.87)), (None, _chat(2, 100, 0.87))),
    "prefill/large": ((None, (4096, *_chat(15, 350, 0.87))), (None, (128,) * 64)),
    "mixed/small": (((256,) + (1,) * 15, (1024, *_chat(15, 600, 0.9))), ((32,) + (1,) * 7, (128, *_chat(7, 100, 0.9)))),
    "mixed/large": (((1024,) + (1,) * 63, (4096, *_chat(63, 1200, 0.92))), ((128,) + (1,) * 31, (1024,) * 32)),
    "decode/small": ((1, _chat(8, 900, 1.0)), (1, _chat(4, 200, 1.0))),
    "decode/large": ((1, _chat(64, 1200, 0.92)), (1, _chat(48, 600, 0.6))),
    "decode/skewed": ((1, (65_536,) + (512,) * 63), (1, (28_672,) + (144,) * 31)),
}


def by_kind(layer: Layer, small: bool) -> Iterator[Workload]:
    """One workload for each kind of batch that a layer meets."""
    phases = {*layer.phases, "mixed"} if len(layer.phases) > 1 else set(layer.phases)
    for kind, sizes in _BATCHES.items():
        if kind.partition("/")[0] in phases:
            yield _workload(f"{layer.name} {kind}", layer.spec, *sizes[small], value_in_key=layer.value_in_key)


def packed(layer: Layer) -> Iterator[Layer]:
    """A paged layer as it runs on new prompts, whose K and V are not read from the cache."""
    if layer.spec.kv == "paged" and "prefill" in layer.phases:
        spec = replace(layer.spec, kv="ragged", page_size=None, layout="NHD", kv_dtype=layer.spec.dtype)
        yield Layer(f"{layer.name} ragged", spec, ("prefill",))
