"""The cases of `sparse`. `size` and `full` are as in `corpus`.

Each new shape, dtype or option costs a kernel's compiling, so a case changes several of them at once.
"""

from collections.abc import Iterator
from typing import Any

import torch

from attnhub.conformance.cases.covering import Fields
from attnhub.conformance.cases.sparse_case import SparseCase

_F16, _F32, _I64 = torch.float16, torch.float32, torch.int64
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _loads(size: str) -> tuple[Fields, Fields]:
    """Few tokens with long lists, which a GPU must split; and enough tokens to fill one without splitting."""
    entries, keys = (195, 230) if size == "tiny" else (2051, 2300)
    tokens = {"tiny": 5, "small": 24, "full": 600}[size]
    few = {"q_lens": (2, 1), "kv_lens": (keys, keys // 3), "entries": entries}
    return few, {"q_lens": (tokens, 0, 3), "kv_lens": (tokens + 150, 9, 3), "entries": 130 if size == "full" else 65}


def sparse_corpus(size: str, full: bool) -> Iterator[SparseCase]:
    few, many = _loads(size)
    latent = SparseCase(q_heads=16, kv_heads=1, head_dim=576, value_dim=512, storage="latent", page_size=64, scale=0.07)
    mla, grouped = latent.but(slots=True), SparseCase()
    wide = SparseCase(q_heads=24, head_dim=256)
    blocks = SparseCase(q_heads=64, kv_heads=4, head_lists=True, block_size=128, entries=3, page_size=128)
    blocks = blocks.but(q_lens=(2, 1), kv_lens=(513, 128))
    decode: Fields = {"call": "decode", "q_lens": None}

    yield mla.but(**few, lists="top")
    yield mla.but(**many)
    yield mla.but(**few, lists="rising", logits=6.0)
    yield mla.but(**few, q_heads=8, sinks=True, return_lse=True, index_dtype=_I64)
    yield mla.but(**many, q_heads=64, counts=True, out=True)
    yield mla.but(q_heads=128, q_lens=(2, 1), kv_lens=(200, 37), kv_dtype=_E4M3, scales="float")
    yield latent.but(**decode, q_heads=12, value_dim=None, head_dim=512, dtype=_F16, entries=63, spare_rows=2)
    yield latent.but(q_heads=32, check="graph", meta="device", counts=True)
    yield wide.but(**few, table="csr", layout="HND", counts=True, return_lse=True)
    yield blocks
    yield grouped.but(**many, kv="ragged", head_dim=64, dtype=_F16, softcap=2.0, spare_rows=2, out=True)
    yield grouped.but(kv="padded", starts=True, head_dim=80, dtype=_F32, head_lists=True, return_lse=True)
    yield grouped.but(layout="blocked", kv_dtype=_E4M3, scales="heads", block_size=4, entries=17, index_dtype=_I64)
    yield grouped.but(**few, slots=True, level=1e30, return_lse=True)
    yield grouped.but(slots=True, far=32, return_lse=True)
    if not full:
        return

    yield mla.but(**many, q_heads=8, dtype=_F16, softcap=2.0)
    yield mla.but(**few, q_heads=12, counts=True, check="graph")
    yield mla.but(entries=1, exact=True)
    yield mla.but(**few, q_heads=32, kv_dtype=_E4M3, scales="tensor", sinks=True)
    yield mla.but(**few, q_heads=64, lists="rising", logits=6.0, counts=True, out=True)
    yield mla.but(**many, q_heads=128, lists="top", return_lse=True, page_size=1)
    yield mla.but(**few, q_heads=64, head_dim=512, value_dim=None, sinks=True, return_lse=True)
    yield mla.but(q_heads=32, head_dim=320, value_dim=256, entries=63, strided_q=True, out=True)
    yield mla.but(q_heads=8, dtype=_F32, entries=63)
    yield mla.but(**few, level=-1e30, storage="plain")
    yield latent.but(**few, table="rows", meta="device", lists="top", v_mean=1.0, logits=0.5)
    yield latent.but(**many, kv="ragged", q_heads=64, meta="device", spare_rows=3, return_lse=True)
    yield latent.but(**decode, kv="padded", q_heads=8, block_size=4, entries=33, poison="inf")
    yield wide.but(**many, q_heads=16, kv_dtype=_E4M3, scales="k_heads", slots=True, storage="halves")
    yield wide.but(**few, lists="rising", logits=6.0, dtype=_F16, kv="padded", meta="mixed", starts=True)
    yield blocks.but(**decode, check="graph", meta="device", page_size=16, counts=True, sinks=True)
    yield blocks.but(kv="ragged", kv_dtype=_E5M2, scales="v_heads", lists="top", index_dtype=_I64)
    yield grouped.but(**few, q_heads=64, kv_heads=8, head_dim=64, sinks=True, return_lse=True, poison="v")
    yield grouped.but(q_heads=3, kv_heads=3, head_lists=True, slots=True, layout="HND", page_size=24, poison="k")
    yield grouped.but(**few, head_dim=192, value_dim=128, storage="joined", dtype=_F32, softcap=30.0, lift=15.0)
    yield grouped.but(q_heads=10, head_dim=80, slots=True, layout="blocked", dtype=_F16, scale=-0.3, entries=1)
    yield grouped.but(q_lens=(4, 2, 0), kv_lens=(2, 0, 9), block_size=3, entries=5, return_lse=True, exact=True)
    yield grouped.but(storage="stepped", strided_q=True, out=True, table="csr", page_size=1, scale=None)
    yield grouped.but(**many, level=-1e30, sinks=True, return_lse=True, scales="tensor", scaled_k=False)
    yield grouped.but(far=31, meta="device", counts=True, index_dtype=_I64)


def for_first_use(fields: dict[str, Any]) -> list[SparseCase]:
    """Small cases of one call's shapes and options: a few long lists, and many short ones."""
    case = SparseCase(kind="model", entries=1, **fields)
    if case.softcap and case.softcap > 4:  # Scores near its size, without which dropping it would not show.
        case = case.but(lift=min(case.softcap / 2, 40.0))
    long, short = (max(3, keys // case.block_size) for keys in (600, 65))
    return [
        case.but(q_lens=(2, 1), kv_lens=(700 + 2 * case.block_size, 37), entries=long),
        case.but(q_lens=(150, 1), kv_lens=(170, 0), entries=short, table="csr", starts=True, out=True, spare_rows=1),
    ]
