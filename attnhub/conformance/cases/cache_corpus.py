"""The fixed cases of cache writes, RoPE and merging. `size` and `full` are as in `corpus`."""

from collections.abc import Collection, Iterator

import torch

from attnhub.conformance.cases.cache_case import CacheCase, MergeCase, RopePaddedCase, RopeWriteCase, WriteCase
from attnhub.conformance.cases.covering import Fields, cover, each
from attnhub.core.spec import DTYPES, FP8_DTYPES, LAYOUTS


def rope_padded_scenario(size: str, pairwise: bool) -> list[RopePaddedCase]:
    """The scenario of xformers' `rope_padded`: a few tokens into padded caches, and one long sequence."""
    far = {"tiny": 300, "small": 500, "full": 18_300}[size]
    factors: list[list[Fields]] = [
        each("internal_dtype", "", "f32", "f64"),
        each("positions", "slots", "first_seqpos", "seqpos"),
        [{"padding": 87}, {"padding": far, "kv_lens": (far, 33, far - 20)}],
        each("head_dim", 100, 4098),
        each("groups", 0, 3),
        each("adjacents", True, False),
        each("linear_scale", 1.0, 4.0),
        each("dtype", torch.bfloat16, torch.float32),
    ]
    few = [RopePaddedCase(kind="scenario", q_heads=10, **fields) for fields in cover(factors, pairwise)]
    n = 70 if size == "tiny" else 65_536
    long = RopePaddedCase(kind="scenario", q_lens=(n,), kv_lens=(n,), padding=n, internal_dtype="f64", elementwise=True)
    return [*few, long if size == "full" else long.but(q_heads=1, kv_heads=1, head_dim=16)]


def cache_corpus(size: str, full: bool, features: Collection[str]) -> Iterator[CacheCase]:
    """`features` are those that the backend's rows declare."""
    caches: list[Fields] = [{}, {"scales": "float"}]
    caches += [{"kv_dtype": dtype, "scales": ("float", "tensor")[at % 2]} for at, dtype in enumerate(FP8_DTYPES[:2])]
    sizes: list[Fields] = [{}, {"head_dim": 80, "kv_heads": 3, "q_heads": 9}, {"head_dim": 192, "value_dim": 128}]
    factors = [caches, each("layout", *LAYOUTS), each("dtype", *DTYPES), sizes, each("page_size", 16, 1, 24)]
    yield from (WriteCase(**fields) for fields in cover(factors, full))
    rotations: list[Fields] = [{}, {"interleaved": True}, {"rotary_dim": 32}, {"rotary_dim": 48, "interleaved": True}]
    yield from (RopeWriteCase(kind="rope", **fields) for fields in cover([*factors, rotations], full))
    for write in (WriteCase(), RopeWriteCase()):
        yield from (write.but(kind="strides", storage=how) for how in ("halves", "joined", "stepped"))
        yield write.but(kind="offsets", far=32)
        if "cuda_graph" in features:
            yield write.but(kind="graph", graph=True)
        if "head_scales" in features:
            yield write.but(kv_dtype=torch.float8_e4m3fn, scales="heads", q_heads=6, kv_heads=3)
            if full:  # More heads than one tile holds.
                yield write.but(scales="v_heads", q_heads=20, kv_heads=20, layout="blocked", tokens=9)

    rope = RopePaddedCase(kind="rope", q_lens=(9, 1, 3))
    yield from (rope, rope.but(theta=500_000.0, adjacents=False, out=True), rope.but(dynamic=True, positions="seqpos"))
    yield rope.but(kind="empty", q_lens=(0, 2, 0, 1, 0), kv_lens=(0, 9, 4, 1, 0))
    for positions in ("first_seqpos", "seqpos"):
        yield rope.but(kind="range", positions=positions, dtype=torch.float16)
    if size == "full":
        yield rope.but(kind="offsets", padding=2**22 + 8)  # The last sequence starts past 2^31 elements.

    yield from (MergeCase(kind="lse", dtype=dtype) for dtype in DTYPES)
    yield MergeCase(kind="range", lift=200.0, head_dim=80, q_heads=3)
