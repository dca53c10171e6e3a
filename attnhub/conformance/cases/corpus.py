"""The fixed attention cases: for each kind of fault seen in the field, small inputs that show it.

They keep to the default dtype and head size wherever those do not matter, since each change may cost a compilation.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.covering import Fields
from attnhub.conformance.cases.token_corpus import token_corpus

PAGED_PREFILL, PAGED_DECODE = Case(), Case(call="decode")
PACKED, PADDED_DECODE = Case(kv="ragged"), Case(kv="padded", call="decode")
_PAGED = (PAGED_PREFILL, PAGED_DECODE)
_MAIN = (*_PAGED, PACKED, PADDED_DECODE)
_EVERY = (*_MAIN, Case(kv="padded"), Case(kv="ragged", call="decode"))

OPTIONS: tuple[Fields, ...] = (
    {"logits": 3.0},
    {"scale": None},
    {"sliding_window": 24},
    {"softcap": 2.0},
    {"softcap": 2.0, "softcap_fn": "softsign"},
    {"alibi": True},
    {"sinks": True},
    {"kv_dtype": torch.float8_e4m3fn, "scales": "float"},
    {"kv_dtype": torch.float8_e4m3fn, "scales": "tensor"},
)


def _on(paths: Sequence[Case], kind: str, *variants: Fields, **shared: Any) -> Iterator[Case]:
    """Each variant on each path. Decode takes query lengths only if they are all the same."""
    for path in paths:
        for variant in variants or ({},):
            fields = shared | variant
            if path.call == "decode" and len(set(fields.get("q_lens", "1"))) > 1:
                del fields["q_lens"]
            yield path.but(kind=kind, **fields)


def _shared_pages(size: str, full: bool) -> Iterator[Case]:
    """Batches with enough in common that a backend which can read it once does."""
    count, keys = (7, 1_100) if size == "tiny" else (41, 3_000)
    lens = tuple(keys + 9 + b * 37 % 150 for b in range(count))
    decode = PAGED_DECODE.but(kind="prefixes", kv_lens=lens, common_keys=(keys,), common_groups=(2,), needles=True)
    mixed = decode.but(call="prefill", q_lens=(40, *(1 + b % 3 for b in range(count - 1))))
    nested: Fields = {"common_keys": (keys // 2, keys), "common_groups": (1, 2 if size == "tiny" else 13)}
    # Members whose queries, and whose ends, lie inside the last of the common pages.
    part_filled: Fields = {"kv_lens": tuple(keys // 128 * 128 - 2 + b % 9 for b in range(count))}
    for case in (decode, mixed) if full or size != "tiny" else (decode,):
        yield from (case.but(**each) for each in (nested, part_filled, {"common_pages": "moved"}))
        yield case.but(common_pages="gap", table="csr", return_lse=True)
    yield mixed.but(check="graph", meta="device", table="rows")
    yield decode.but(check="graph", meta="device", common_groups=(1,))
    if full or size != "tiny":
        yield decode.but(q_lens=(4,) * count, page_size=1, table="rows", meta="device", nan_query=True, **nested)
        yield decode.but(kv_dtype=torch.float8_e4m3fn, scales="tensor", sinks=True, softcap=4.0, return_lse=True)
        yield decode.but(q_heads=14, head_dim=64, level=2e10)


def _tall_and_wide(size: str, full: bool) -> Iterator[Case]:
    """Drafts with more packed rows than one tile holds, and heads wider than one accumulator does."""
    lens = (200, 5, 70) if size == "tiny" else (5_000, 5, 1_100)
    drafts = PAGED_DECODE.but(kind="groups", kv_heads=1, kv_lens=lens, needles=True, return_lse=True)
    latent = drafts.but(head_dim=576, value_dim=512, storage="latent", page_size=64)
    yield drafts.but(q_heads=28, q_lens=(5,) * 3)
    if full or size != "tiny":
        yield latent.but(q_heads=64, q_lens=(2,) * 3)
        yield drafts.but(call="prefill", q_heads=8, head_dim=512, q_lens=(150, 1, 3))
        yield drafts.but(call="prefill", q_heads=8, head_dim=64, q_lens=(150, 1, 3), sinks=True)
    if full:
        yield latent.but(q_heads=32, head_dim=320, value_dim=256, page_size=1, check="graph")
        yield drafts.but(q_heads=16, q_lens=(5,) * 3, kv_dtype=torch.float8_e4m3fn, scales="tensor")


def corpus(size: str, full: bool) -> Iterator[Case]:
    """`full` takes each kind to more paths. `size` is as in `scenarios`."""
    paths, some = (_EVERY, _MAIN) if full else (_MAIN, _PAGED)
    long = 700 if size == "tiny" else 32_000
    middle = 300 if size == "tiny" else 1_000

    yield from _on(paths, "option", *OPTIONS, {"causal": False, "q_lens": (3, 3, 3)})
    yield from _on(
        some, "option", {"scales": "float"}, {"scale": -0.3}, {"scale": 0.0}, {"softcap": 50.0, "lift": 25.0}
    )

    yield from _on(_PAGED, "option", logits=3.0, q_lens=(middle // 8, 1), kv_lens=(3 * middle, 9))

    yield from _on(_PAGED, "offsets", far=32, table="csr")
    many = {"tiny": 40, "small": 600, "full": 65_536}[size]
    yield from _on((PAGED_DECODE, PACKED), "offsets", q_lens=(1,) * many, kv_lens=(3,) * (many - 1) + (5,), out=True)

    holes: Fields = {"q_lens": (20, 64, 1, 9), "kv_lens": (32, 64, 96, 48)}
    poisons = ({"poison": "k"}, {"poison": "v"}, {"poison": "inf", "kv_lens": (33, 65, 95, 47)})
    yield from _on(paths, "unused", *poisons, {"exact": True, "table": "csr"}, {"starts": True}, **holes)
    yield from _on(_PAGED, "unused", {"page_size": 128}, {"sliding_window": 24, "kv_lens": (99, 64, 200, 48)}, **holes)

    yield from _on(some, "strides", *({"storage": how} for how in ("halves", "broadcast", "stepped", "shifted")))
    yield from _on(_PAGED, "strides", {"storage": "joined", "layout": "HND"}, {"strided_q": True, "out": True})
    yield PACKED.but(kind="strides", storage="fused")
    yield PAGED_PREFILL.but(kind="strides", page_size=1, page_runs=True, q_lens=(200, 1), kv_lens=(2 * middle, middle))
    latent = {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "storage": "latent", "page_size": 64}
    yield from _on((PAGED_DECODE,), "strides", latent)

    gaps: Fields = {"q_lens": (0, 12, 0, 3, 9, 0), "kv_lens": (0, 40, 17, 0, 4, 0), "out": True}
    yield from _on(paths, "empty", {}, {"return_lse": True, "spare_rows": 2}, {"sinks": True, "meta": "device"}, **gaps)

    replayed: Fields = {"check": "graph", "q_lens": (21, 1), "kv_lens": (middle, 37)}
    yield from _on(_MAIN, "graph", **replayed)
    yield from _on(_PAGED, "graph", meta="device", table="csr", sliding_window=24, **replayed)

    yield from _on(_MAIN, "stale", check="stale", q_lens=(12, 1), kv_lens=(50, 20))

    yield from _on(paths, "lse", return_lse=True)
    yield from _on(some, "lse", {"sinks": True}, {"q_lens": (3, 3, 3)}, return_lse=True)
    merged = {"check": "merge", "q_lens": (64,), "kv_lens": (64 + (256 if size == "tiny" else 3072),)}
    yield from _on((PAGED_PREFILL, PACKED), "lse", merged, return_lse=True)

    edges: Fields = {"q_lens": (1, 4, 70), "kv_lens": (9, 4, 200), "needles": True}
    windows = ({"sliding_window": 2}, {"sliding_window": 65}, {"window_size": (17, 5), "causal": False})
    yield from _on(paths, "mask", {}, {"q_lens": (4, 4, 4)}, *windows, **edges)
    yield from _on(some, "mask", {"window_size": (0, 0)}, {"sliding_window": 65, "q_lens": (4, 4, 4)}, **edges)

    chunks: tuple[Fields, ...] = (
        {},
        {"causal": False},
        {"sliding_window": 20, "q_lens": (4, 4, 4), "kv_lens": (98, 2, 200)},
    )
    yield from _on(paths, "mask", *chunks, attention_chunk=48, **edges)
    yield from _on(_PAGED, "splits", attention_chunk=middle, q_lens=(40, 1), kv_lens=(2 * middle + 20, 3 * middle - 1))

    flat = {"q_lens": (9, 1), "kv_lens": (long, 3), "logits": 0.5, "v_mean": 1.0}
    yield from _on(paths, "range", flat, {"nan_query": True}, {"lift": 100.0, "logits": 2.0})
    yield from _on(some, "range", flat, {"logits": 3.0}, dtype=torch.float16)
    yield from _on(_PAGED, "range", flat, {"logits": 3.0}, dtype=torch.float32)

    uneven: Fields = {"q_lens": (40, 1, 2), "kv_lens": (middle + 13, 3 * middle, 5)}
    levels = (3e5, -7e7, 2e10, -1e36, 1e36) if full else (2e10, -1e36)
    yield from _on(some, "huge", *({"level": level} for level in levels), **uneven)
    yield from _on(_PAGED, "huge", {"level": 2e10, "sinks": True}, {"level": -1e36, "sliding_window": 24}, **uneven)
    yield from _on(_PAGED, "huge", {"softcap": torch.finfo(torch.float32).max}, {"softcap": 1e-40})

    yield from _on(some, "defaults", check="defaults", return_lse=True, logits=3.0, **uneven)
    yield from _on(_PAGED, "defaults", check="defaults", dtype=torch.float32, return_lse=True)
    yield from _on(some, "overlap", check="overlap")

    yield from _on(_MAIN, "metadata", check="metadata", table="csr", starts=True)
    yield from _on(_PAGED, "metadata", {}, {"meta": "mixed"}, {"meta": "device", "check": "graph"}, table="rows")

    ragged: Fields = {"q_lens": (11, 1, 2), "kv_lens": (middle + 13, 2 * middle, 5), "logits": 0.5}
    yield from _on(some, "splits", {}, *({"num_splits": n} for n in (1, 2, 37)), **ragged)
    yield from _on(_PAGED, "splits", {"sliding_window": middle - 100, "num_splits": 5}, {"sinks": True}, **ragged)
    prefix = {"q_lens": (1,) * 5, "kv_lens": tuple(middle + n for n in (1, 9, 40, 77, 200)), "shared_prefix": middle}
    yield from _on(_PAGED, "prefixes", prefix)
    yield from _shared_pages(size, full)

    groups = [{"q_heads": 2 * group} for group in (3, 5, 7, 12, 16)]
    yield from _on((PAGED_DECODE,), "groups", *groups)
    yield from _on((PAGED_PREFILL, PACKED) if full else (PAGED_PREFILL,), "groups", *groups[:: 1 if full else 3])
    yield from _tall_and_wide(size, full)

    alike: Fields = {"q_lens": (40, 1, 9), "kv_lens": (middle, 3 * middle, 9)}
    yield from _on(_MAIN, "invariance", check="invariance", batch_invariant=True, **alike)

    yield from _on(_PAGED, "device", check="device")

    yield from token_corpus(size, full)
