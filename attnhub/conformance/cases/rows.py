"""Cases made from a backend's `Support` rows: their edges, combinations within them, and one step outside them."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.covering import Fields, cover, each
from attnhub.core.errors import InvalidInput
from attnhub.core.spec import DTYPES, FP8_DTYPES, KV_KINDS, LAYOUTS, MAX_HEADS
from attnhub.core.support import Support, objections

_DEFAULT = Case()
_LARGEST_PAGE = 1024  # Rows that set no bound are tried up to here.

# For each feature, fields that use it and no other but those that it widens.
_USING: dict[str, Fields] = {
    "causal": {"causal": True},
    "non_causal": {"causal": False},
    "window_left": {"sliding_window": 29},
    "window_right": {"window_size": (-1, 6), "causal": False},
    "attention_chunk": {"attention_chunk": 50},
    "key_ranges": {"key_ranges": True},
    "tree_mask": {"tree_mask": True, "q_lens": (1, 1), "kv_lens": (40, 9)},
    "softcap_tanh": {"softcap": 2.0},
    "softcap_softsign": {"softcap": 2.0, "softcap_fn": "softsign"},
    "alibi": {"alibi": True},
    "sequence_slopes": {"alibi": True, "sequence_slopes": True},
    "sinks": {"sinks": True},
    "lse": {"return_lse": True},
    "num_splits": {"num_splits": 3},
    "batch_invariant": {"batch_invariant": True},
    "any_scale": {"scale": -0.3},
    "float_scales": {"scales": "float"},
    "tensor_scales": {"scales": "tensor"},
    "head_scales": {"scales": "heads"},
    "any_strides": {"storage": "stepped"},
}


def takes(rows: Collection[Support], case: Case) -> bool:
    """Whether one of `rows` declares this case."""
    return any(not any(objections(row, case.spec, case.usage)) for row in rows)


def _changed(case: Case, **fields: Any) -> list[Case]:
    """The changed case, unless there is no such thing."""
    try:
        return [case.but(**fields)]
    except InvalidInput:
        return []


def _nearest(allowed: Sequence[int], wanted: int) -> int:
    if isinstance(allowed, range):
        return allowed[min(max(0, (wanted - allowed.start) // allowed.step), len(allowed) - 1)]
    return min(allowed, key=lambda value: abs(value - wanted))


def _first(allowed: Collection[Any], wanted: Any) -> Any:
    return wanted if wanted in allowed else next(iter(allowed))


def _heads(row: Support, group: int) -> Fields:
    """Two KV heads, so that mixing them up shows. An absorbed MLA cache has only one."""
    kv_heads = 1 if 2 * group > MAX_HEADS or {"value_in_key", "one_kv_head"} & set(row.needs) else 2
    return {"q_heads": group * kv_heads, "kv_heads": kv_heads}


def _moved(case: Case, row: Support) -> list[Case]:
    """`case` with the fields that it leaves at their defaults moved to the nearest values in `row`."""
    head_dim = _nearest(row.head_dims, case.head_dim)
    value_dim = _nearest(row.value_dims, head_dim) if row.value_dims else head_dim
    moves: list[Fields] = [
        {"dtype": _first(row.dtypes, case.dtype)},
        {"head_dim": head_dim, "value_dim": None if value_dim == head_dim else value_dim},
        _heads(row, _nearest(row.groups, case.spec.group)),
        {"causal": "causal" in row.features},
    ]
    if "value_in_key" in row.needs:
        moves += [{"storage": "latent"}, {"kv_heads": 1}]
    if (kv := _first(row.kv, case.kv)) == "paged":
        moves += [{"layout": _first(row.layouts, "NHD")}, {"page_size": _nearest(row.page_sizes, case.page_size)}]
    free = [move for move in moves if all(getattr(case, name) == getattr(_DEFAULT, name) for name in move)]
    return _changed(case, kv=kv, **{name: value for move in free for name, value in move.items()})


def fitted(rows: Collection[Support], case: Case) -> list[Case]:
    """`case` if the rows take it. Otherwise a case that differs only in what it does not care about, or nothing."""
    if takes(rows, case):
        return [case]
    kinds = {kv for row in rows for kv in row.kv}
    near = (moved for row in rows if case.kv in row.kv or case.kv not in kinds for moved in _moved(case, row))
    if case.check == "overlap":  # `out` has q's shape there.
        near = (moved for moved in near if moved.spec.value_dim == moved.head_dim)
    return list(itertools.islice((moved for moved in near if takes(rows, moved)), 1))


def _queries(row: Support) -> list[Fields]:
    """Prefill, decode and draft tokens, as far as the row goes. Lengths fall on both sides of common tile sizes."""
    most = row.max_q_len or 130
    even = {"q_lens": (min(most, 65),) * 2, "kv_lens": (129, 65)}
    ragged = {"q_lens": tuple(min(most, n) for n in (130, 1, 15)), "kv_lens": (130, 257, 64)}
    found: list[Fields] = [{"call": "prefill", **(even if "uniform_q" in row.needs else ragged)}]
    if row.max_q_len and row.max_q_len & (row.max_q_len - 1):  # Dispatch rounds prefill's lengths up to a power of two.
        found.clear()
    lengths = {1, min(most, 3)}
    return found + [{"call": "decode", "q_lens": (n,) * 3, "kv_lens": (257, n, 128)} for n in sorted(lengths)]


def _base(row: Support) -> list[Case]:
    return _moved(Case(needles=True, **_queries(row)[0]), row)


def _edges(allowed: Sequence[int], odd: int, full: bool) -> list[int]:
    """The ends, and in a full run every value of a short list, or one near `odd` in a long one."""
    ends = (allowed[0], allowed[-1]) if isinstance(allowed, range) else (min(allowed), max(allowed))
    inner = () if not full else allowed if len(allowed) <= 6 else (_nearest(allowed, odd),)
    return sorted({*ends, *inner})


def _kernels(row: Support, base: Case, full: bool) -> list[Fields]:
    """Changes to `base` that each cost a library a compilation: dtypes and head sizes. They are not crossed."""
    found = each("dtype", *row.dtypes)
    scales = next((name for name in ("float", "tensor") if f"{name}_scales" in row.features), "none")
    found += [{"kv_dtype": dtype, "scales": scales} for dtype in row.fp8]
    values = row.value_dims
    for size in _edges(row.head_dims, 88, full):
        found.append({"head_dim": size, "value_dim": _nearest(values, size) if values and size not in values else None})
    if values:
        found += each("value_dim", *(size for size in _edges(values, 72, full) if size != base.spec.value_dim))
    return found


def _pages(row: Support) -> list[int]:
    return sorted({_nearest(row.page_sizes, size) for size in (1, 24, 128)})


def _offered(row: Support, *features: str) -> list[Fields]:
    return [_USING[name] for name in features if name in row.features]


def inside(row: Support, full: bool) -> Iterator[Case]:
    """Each edge of the row alone; then each of its choices once, or in a full run each pair of them."""
    for base in _base(row):
        kernels, calls = _kernels(row, base, full), _queries(row)
        edges = [*kernels, *(_heads(row, group) for group in _edges(row.groups, 6, full))]
        if "paged" in row.kv:
            sizes = {_nearest(row.page_sizes, size) for size in (1, _LARGEST_PAGE)}
            edges += [
                {"kv": "paged", "layout": _first(row.layouts, "NHD"), "page_size": size} for size in sorted(sizes)
            ]
        if row.max_q_len and row.max_q_len <= 512:
            edges.append({"call": "decode", "q_lens": (row.max_q_len,) * 2, "kv_lens": (row.max_q_len, 600)})
        for at, edge in enumerate(edges):
            for call in calls[:2] if full else [calls[at % len(calls[:2])]]:
                small = {"q_lens": (1,), "kv_lens": (70,)} if edge.get("q_heads", 0) > 64 else {}
                yield from _changed(base, **call | edge | small)
        rotation = itertools.cycle(kernels)
        for fields in cover(_factors(row, calls), pairwise=full):
            plain = not fields.keys() & {"sliding_window", "window_size", "attention_chunk", "softcap"}
            yield from _changed(base, **fields | (next(rotation) if plain else {}))[:1] or _changed(base, **fields)


def _factors(row: Support, calls: list[Fields]) -> list[list[Fields]]:
    forms = [{"kv": kv, "layout": layout} for kv in row.kv for layout in (row.layouts if kv == "paged" else ["NHD"])]
    strides = [{}] if "value_in_key" in row.needs else [{}, {"storage": "halves"}, *_offered(row, "any_strides")]
    factors: list[list[Fields]] = [
        forms,
        calls,
        [{}, *_offered(row, "window_left", "window_right", "attention_chunk")],
        [{}, *_offered(row, "softcap_tanh", "softcap_softsign")],
        [{}, *_offered(row, "non_causal")],
        [{}, *_offered(row, "float_scales", "tensor_scales")],
        [{}, *_offered(row, "num_splits", "batch_invariant")],
        *([{}, *_offered(row, name)] for name in ("alibi", "sinks", "lse")),
        [_heads(row, group) for group in sorted({_nearest(row.groups, group) for group in (1, 2, 6)})],
        strides,
        [{}, {"table": "csr", "starts": True}],
        [{}, {"meta": "device"}] if "uniform_q" not in row.needs else [{}],
        [{}, {"out": True, "spare_rows": 2}],
    ]
    return [*factors, each("page_size", *_pages(row))] if "paged" in row.kv else factors


def outside(rows: Collection[Support]) -> Iterator[Case]:
    """Calls one step outside a row, that no other row takes either."""
    for row in rows:
        for base in _base(row):
            steps = [*_USING.values(), *each("dtype", *DTYPES), *each("kv_dtype", *FP8_DTYPES), *each("kv", *KV_KINDS)]
            steps += [{"kv": "paged", "layout": layout} for layout in LAYOUTS]
            steps += [{"call": "prefill", "q_lens": (130, 1), "kv_lens": (130, 9)}, {"storage": "plain"}]
            steps += [{"head_dim": size} for size in _beyond(row.head_dims)]
            steps += [{"value_dim": size} for size in _beyond(row.value_dims or (base.head_dim,))]
            steps += [{"page_size": size} for size in _beyond(row.page_sizes) if size <= _LARGEST_PAGE]
            steps += [_heads(row, group) for group in _beyond(row.groups) if 0 < group <= 64]
            for step in steps:
                changed = _changed(base, kind="refusal", check="refusal", needles=False, **step)
                yield from (case for case in changed if not takes(rows, case))


def _beyond(allowed: Sequence[int]) -> list[int]:
    low, high = _edges(allowed, 0, False)[0], _edges(allowed, 0, False)[-1]
    return [size for size in (low - 1, low + 1, high + 1, high + 8) if size not in allowed]
