"""The fixed cases of `key_ranges`, `tree_mask`, scales per KV head and slopes per sequence.

Nearly each costs a compilation, so most try several things. The first of each feature uses no other, so that a backend
which declares only that one gets it.
"""

from collections.abc import Iterator

import torch

from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.covering import Fields

_FP8: Fields = {"kv_dtype": torch.float8_e4m3fn, "scales": "tensor"}
_MLA: Fields = {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "storage": "latent", "page_size": 64}
_AHEAD: Fields = {"ranges": "spans", "causal": False}


def _paths(size: str, **fields: object) -> tuple[Case, Case, Case]:
    """Prefill, decode and drafts. Lengths pass several tiles, and are long enough for KV splits."""
    prompt, keys = {"tiny": (140, 300), "small": (300, 1_200), "full": (600, 3_000)}[size]
    case = Case(kind="mask", needles=True).but(**fields)
    queries = (64, 64, 1, 33) if case.tree_mask else (prompt, prompt // 2, 1, 20)
    decode = case.but(call="decode", kv_lens=(keys, keys // 3, 70, 40, 3))
    prefill = case.but(q_lens=queries, kv_lens=(prompt, keys, keys // 2, 13))
    return prefill, decode, decode.but(q_lens=(4,) * 5)


def _key_ranges(size: str, full: bool) -> Iterator[Case]:
    prefill, decode, drafts = _paths(size, key_ranges=True)
    yield from (prefill, decode.but(meta="mixed"))
    yield prefill.but(causal=False, return_lse=True, meta="device", table="csr", out=True, spare_rows=2)
    yield prefill.but(kind="unused", kv="ragged", head_dim=64, ranges="documents")
    yield prefill.but(head_dim=256, window_size=(99, -1), **_AHEAD)
    yield drafts.but(kv="padded", starts=True, causal=False, attention_chunk=200, return_lse=True)
    yield prefill.but(kind="invariance", check="invariance", batch_invariant=True, **_AHEAD)
    if not full:
        return
    yield prefill.but(attention_chunk=100, sinks=True, return_lse=True)
    yield prefill.but(kv="padded", starts=True, sliding_window=70, softcap=2.0)
    yield prefill.but(page_size=1, causal=False, **_FP8)
    yield prefill.but(kv="ragged", head_dim=192, value_dim=128, **_AHEAD)
    yield prefill.but(dtype=torch.float32, head_dim=80, alibi=True, causal=False, return_lse=True)
    yield prefill.but(kind="splits", num_splits=5, return_lse=True)
    yield prefill.but(kind="huge", level=2e10, q_lens=(70, 20, 1, 20))
    yield prefill.but(kind="empty", q_lens=(0, 12, 0, 3, 9, 0), kv_lens=(0, 40, 17, 0, 4, 0), out=True)
    yield decode.but(kind="splits", num_splits=37, head_dim=64, table="rows", meta="device")
    yield decode.but(head_dim=256, sliding_window=200, sinks=True)
    yield decode.but(kind="invariance", check="invariance", batch_invariant=True)
    yield decode.but(kind="graph", check="graph")
    yield drafts.but(layout="HND", **_FP8, **_AHEAD)
    yield drafts.but(causal=False, **_MLA)


def _trees(size: str, full: bool) -> Iterator[Case]:
    prefill, decode, drafts = _paths(size, tree_mask=True)
    count, keys = (41, 3_000) if size == "full" else (7, 1_100)
    lens = tuple(keys + 9 + b * 37 % 150 for b in range(count))
    shared = drafts.but(kind="prefixes", q_lens=(4,) * count, kv_lens=lens, common_keys=(keys,), common_groups=(2,))
    yield from (prefill, drafts.but(q_lens=(16,) * 5), shared)
    yield drafts.but(key_ranges=True, return_lse=True, **_MLA)
    yield prefill.but(kind="graph", check="graph", meta="device", key_ranges=True, causal=False)
    yield drafts.but(kind="graph", check="graph")
    if not full:
        return
    yield prefill.but(kv="ragged", head_dim=64, causal=False, return_lse=True, meta="mixed")
    yield prefill.but(head_dim=256, sliding_window=40, sinks=True)
    yield prefill.but(kind="invariance", check="invariance", batch_invariant=True)
    yield prefill.but(alibi=True, causal=False, return_lse=True, **_FP8)
    yield decode.but(kv="padded", kv_lens=(9, 1, 300, 1, 40, 1), return_lse=True)
    yield drafts.but(kind="splits", q_lens=(64,) * 5, q_heads=2, num_splits=37, causal=False)
    yield drafts.but(q_lens=(16,) * 5, q_heads=16, attention_chunk=drafts.keys[0] // 2 - 4, **_FP8)
    # The new tokens of some lie inside the common pages.
    yield shared.but(kv_lens=tuple(keys // 128 * 128 - 2 + b % 9 for b in range(count)), return_lse=True)


def _wider_arguments(size: str, full: bool) -> Iterator[Case]:
    prefill, decode, drafts = _paths(size, kind="option", scales="heads", q_heads=6, kv_heads=3)
    yield prefill.but(kv_dtype=torch.float8_e4m3fn)
    yield decode.but(kv_dtype=torch.float8_e4m3fn, scales="v_heads", return_lse=True)
    if full:
        yield prefill.but(kv="ragged", scales="k_heads", softcap=2.0, head_dim=64)
        yield prefill.but(scaled_k=False, sinks=True, head_dim=256)
        yield drafts.but(check="graph", kind="graph", kv_dtype=torch.float8_e5m2, tree_mask=True)
        yield decode.but(
            kind="prefixes", kv_lens=tuple(range(2_100, 2_900, 50 if size == "full" else 200)), shared_prefix=2_048
        )
    prefill, decode, drafts = _paths(size, kind="option", alibi=True, sequence_slopes=True)
    yield from (prefill, decode.but(return_lse=True))
    if full:
        yield prefill.but(kv="ragged", key_ranges=True, return_lse=True, **_AHEAD)
        yield prefill.but(kind="invariance", check="invariance", batch_invariant=True)
        yield drafts.but(kind="graph", check="graph", meta="device")
        yield drafts.but(**_MLA)


def token_corpus(size: str, full: bool) -> Iterator[Case]:
    """`size` and `full` are as in `corpus`."""
    for cases in (_key_ranges, _trees, _wider_arguments):
        yield from cases(size, full)
