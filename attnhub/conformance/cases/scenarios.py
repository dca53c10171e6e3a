"""Five workloads taken from the contracts of well-known kernels, each at three sizes.

"full" is for an accelerator, "small" for a CPU, and "tiny" for Triton's interpreter.
"""

from typing import Any

import torch

from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.covering import Fields, cover, each

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def _heads(*pairs: tuple[int, int]) -> list[Fields]:
    return [{"q_heads": q_heads, "kv_heads": kv_heads} for q_heads, kv_heads in pairs]


def _lens(*pairs: tuple[tuple[int, ...], tuple[int, ...]]) -> list[Fields]:
    return [{"q_lens": q_lens, "kv_lens": kv_lens} for q_lens, kv_lens in pairs]


def _cases(factors: list[list[Fields]], pairwise: bool, **fixed: Any) -> list[Case]:
    return [Case(kind="scenario", **fixed | fields) for fields in cover(factors, pairwise)]


def classic_cache(size: str, pairwise: bool) -> list[Case]:
    """Decode over the blocked layout from a large pool, and causal prefill from one fused q, k, v tensor."""
    heads = _heads((2, 2), (8, 1)) if size == "tiny" else _heads((40, 40), (64, 8))
    keys, pool, prompts = {
        "tiny": ((1, 33, 270), 40, (1, 70, 17)),
        "small": ((1, 16, 17, 33, 64, 129, 530), 100, (1, 70, 33)),
        "full": ((1, 16, 33, 511, 2049, 9000, 58_001), 40_000, (4096, 1, 1777)),
    }[size]
    dims = each("head_dim", 64, 80, 96, 112, 128, 256)
    options = [each("page_size", 16, 32), each("alibi", False, True), each("num_splits", 1, 8)]
    factors = [dims, each("dtype", FP16, BF16, FP32), heads, *options]
    decode = _cases(factors, pairwise, call="decode", layout="blocked", kv_lens=keys, pool=pool)
    # A library may compile for minutes for each pair of head size and dtype, so those are not crossed.
    kernels = [dim | {"dtype": dtype} for dim, dtype in zip(dims, (BF16, FP32, FP16, FP32, BF16, BF16), strict=True)]
    fused = {"kv": "ragged", "storage": "fused", "exact": True, "q_lens": prompts, "kv_lens": prompts}
    return decode + _cases([kernels, heads], pairwise, **fused)


def token_pages(size: str, pairwise: bool) -> list[Case]:
    """Prefill over pages of one token, by shuffled CSR indices, with K and V in one tensor."""
    n, longest = {"tiny": (40, 130), "small": (128, 512), "full": (2048, 8192)}[size]
    seven = (n, 1, n // 2 + 1, 7, n - 1, 2, n // 3)[: 3 if size == "tiny" else 7]
    fewer = tuple(1 + keys // 3 for keys in seven)
    lens = _lens((fewer, seven), (seven, seven), ((longest,), (longest,)))
    masks = [each | {"causal": causal} for causal in (True, False) for each in lens]
    masks.append({"q_lens": seven, "kv_lens": fewer, "causal": False})
    caps: list[Fields] = [{}, *({"softcap": 30.0, "softcap_fn": fn, "lift": 15.0} for fn in ("tanh", "softsign"))]
    factors = [masks, caps, _heads((6, 1), (3, 1)), each("storage", "halves", "sliced")]
    return _cases(factors, pairwise, layout="HND", page_size=1, table="csr")


def packed_queries(size: str, pairwise: bool) -> list[Case]:
    """Packed queries over pages of 128."""
    many = ((1, 128, 300, 17, 1024, 5, 129), (1024, 128, 777, 129, 1024, 5, 256))
    lens = {
        "tiny": _lens(((1, 20), (129, 140)), ((33,), (33,))),
        "small": _lens(((1, 128, 30, 17, 9, 5, 2), (300, 128, 257, 129, 127, 5, 256)), ((130,), (130,))),
        "full": _lens(many, ((1000,), (1024,))),
    }[size]
    heads = _heads((1, 1), (4, 1), (4, 2) if size == "tiny" else (16, 8))
    return _cases([heads, lens, each("causal", True, False), each("layout", "NHD", "HND")], pairwise, page_size=128)


def unequal_heads(size: str, pairwise: bool) -> list[Case]:
    """Packed, with 192 for q and k and 128 for v, and the LSE compared."""
    lens = _lens(((87, 1, 12), (87, 40, 86)), ((5,), (87,)))
    heads = _heads((1, 1), (4, 1) if size == "tiny" else (16, 1))
    factors = [heads, each("causal", True, False), lens, each("exact", True, False)]
    return _cases(factors, pairwise, kv="ragged", head_dim=192, value_dim=128, return_lse=True)


SCENARIOS = (classic_cache, token_pages, packed_queries, unequal_heads)
