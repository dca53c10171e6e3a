"""Capabilities as data: the rows that a backend declares, and matching a call against them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from attnhub.core.errors import invalid
from attnhub.core.hardware import PLATFORMS, Hardware
from attnhub.core.spec import KV_KINDS, LAYOUTS, MAX_HEADS, MAX_KV_LEN, OPTION_FEATURES, Spec, features_of

HALF = (torch.float16, torch.bfloat16)

# What a row may offer, each with the words that a refusal uses for it: the options' features, then those of `Usage`.
FEATURES = {name: feature.words for name, feature in OPTION_FEATURES.items()} | {
    "tensor_scales": "k_scale or v_scale as a tensor",
    "head_scales": "k_scale or v_scale per KV head",
    "sequence_slopes": "alibi_slopes per sequence",
    "any_strides": "K or V whose rows are not dense, distinct and 16-byte aligned",
    "cuda_graph": "graph replay with changing lengths",
}
# What a row may demand of the caller.
NEEDS = {
    "host_lens": "lengths on the host",
    "finite_cache": "a cache with no NaN or infinity in unused slots",
    "uniform_q": "the same number of queries in every sequence, known on the host",
    "value_in_key": "V to be a view of K's first columns",
    "one_kv_head": "exactly one KV head",
}
# What attnhub repairs after the backend has run.
REPAIRS = {
    "lse_log2": "the LSE comes in base 2",
    "empty_rows": "fully masked rows, and rows past the last sequence, hold anything",
    "sinks": "sinks are added from the LSE, which the backend must then return",
}


@dataclass(frozen=True, kw_only=True)
class Support:
    """One combination of things that a backend runs. What no row lists is refused.

    Sizes are a `range` (which gives bounds and multiples) or a tuple of values. `archs` is a `range` of compute
    capabilities or a tuple of names such as "gfx942"; None is all of the platforms'. `value_dims=None` means equal
    to the head size. `fp8` lists the cache dtypes taken beside q's own. `label` names the row, usually after the
    vendor's entry point. `rank`, if set, replaces the backend's for this row.
    """

    label: str = ""
    platforms: Collection[str]
    archs: range | tuple[str, ...] | None = None
    dtypes: Collection[torch.dtype] = HALF
    fp8: Collection[torch.dtype] = ()
    kv: Collection[str]
    layouts: Collection[str] = ("NHD",)
    page_sizes: range | tuple[int, ...] = range(1, MAX_KV_LEN + 1)
    head_dims: range | tuple[int, ...]
    value_dims: range | tuple[int, ...] | None = None
    groups: range | tuple[int, ...] = range(1, MAX_HEADS + 1)
    max_q_len: int | None = None
    max_seqs: int | None = None
    features: Collection[str] = ("causal",)
    needs: Collection[str] = ()
    repairs: Collection[str] = ()
    rank: int | None = None

    def __post_init__(self) -> None:
        known = {"platforms": PLATFORMS, "kv": KV_KINDS, "layouts": LAYOUTS}
        for name, choices in (known | {"features": FEATURES, "needs": NEEDS, "repairs": REPAIRS}).items():
            given = getattr(self, name)
            if isinstance(given, str) or not set(given) <= set(choices):
                raise invalid(name, repr(given), f"a collection drawn from {', '.join(choices)}")
            object.__setattr__(self, name, tuple(choice for choice in choices if choice in given))
        for name in ("dtypes", "fp8"):
            self._settle(name, torch.dtype, "a collection of torch dtypes")
        self._settle("archs", str, "a range of compute capabilities, or a collection of names")
        for name in ("page_sizes", "head_dims", "value_dims", "groups"):
            self._settle(name, int, "a range or a collection of integers")

    def _settle(self, name: str, kind: type, expected: str) -> None:
        """Check a field's items, and make it hashable."""
        given = getattr(self, name)
        if (given is None and name in ("archs", "value_dims")) or (isinstance(given, range) and given):
            return
        listed = isinstance(given, Collection) and not isinstance(given, str) and (given or name == "fp8")
        if not (listed and all(isinstance(item, kind) for item in given)):
            raise invalid(name, repr(given), expected)
        object.__setattr__(self, name, tuple(sorted(given) if kind is int else given))


class Usage(NamedTuple):
    """What matters about a call beyond its `Spec`. The defaults are the easiest case."""

    cuda_graph: bool = False
    host_lens: bool = True
    uniform_q: bool = True
    max_q_len: int | None = None  # Rounded up to a power of two, so that choices can be cached.
    aligned: bool = True  # K and V.
    aligned_q: bool = True  # q and `out`. For a row without "any_strides" they are copied if they are not.
    value_in_key: bool = True
    float_scales: bool = False
    tensor_scales: bool = False
    k_scale: bool = False  # Whether K's is among the scales.
    kind: str | None = None  # `Step.kind`
    max_seqs: int = 127  # From `step.seqs_bound`.
    head_scales: bool = False  # Whether a scale has one element for each of several KV heads.
    sequence_slopes: bool = False  # Whether `alibi_slopes` is `[B, Hq]`.


class Refusal(NamedTuple):
    reason: str
    remedy: str = ""


def call_features(spec: Spec, usage: Usage) -> list[str]:
    """The features that a call uses."""
    used = {
        "float_scales": usage.float_scales,
        "tensor_scales": usage.tensor_scales,
        "head_scales": usage.head_scales,
        "sequence_slopes": usage.sequence_slopes,
        "any_strides": not usage.aligned,
        "cuda_graph": usage.cuda_graph,
    }
    return list(dict.fromkeys([*features_of(spec), *filter(used.get, used)]))


def describe(values: Iterable[object]) -> str:
    """A row's sizes, names or dtypes in words."""
    if isinstance(values, range):
        span = f"from {values[0]}" if values[-1] > MAX_KV_LEN // 2 else f"{values[0]} to {values[-1]}"
        return span if values.step == 1 else f"{span} in steps of {values.step}"
    return ", ".join(str(value).removeprefix("torch.") for value in values)


def describe_hardware(row: Support) -> str:
    if isinstance(row.archs, range):
        first, last = row.archs[0], row.archs[-1]
        return f"sm{first}" if first == last else f"sm{first} or newer" if last >= 200 else f"sm{first} to sm{last}"
    return describe(row.archs or row.platforms)


def elsewhere(rows: Iterable[Support], hardware: Hardware) -> Refusal:
    """The refusal of a backend that has no row for this hardware."""
    rows = list(rows)
    sms = {sm for row in rows if isinstance(row.archs, range) for sm in row.archs}
    starts, stops = sorted(sms - {sm + 1 for sm in sms}), sorted({sm + 1 for sm in sms} - sms)
    ranged = [row for row in rows if isinstance(row.archs, range)]
    joined = [replace(ranged[0], archs=each) for each in map(range, starts, stops)]  # Those that touch read as one.
    rows = joined + [row for row in rows if row not in ranged]
    places = dict.fromkeys(place for row in rows for place in describe_hardware(row).split(", "))
    return Refusal(f"runs on {' or '.join(places) or 'no hardware'}, not on {hardware.arch}", "use another backend")


def runs_on(row: Support, hardware: Hardware) -> bool:
    if hardware.platform not in row.platforms:
        return False
    return row.archs is None or (hardware.sm if isinstance(row.archs, range) else hardware.arch) in row.archs


def objections(row: Support, spec: Spec, usage: Usage) -> Iterator[Refusal]:
    """Every way in which a call falls outside `row`, the hardware aside."""
    checks: list[tuple[str, object, Collection[object]]] = [
        ("kv", spec.kv, row.kv),
        ("dtype", spec.dtype, row.dtypes),
        ("head_dim", spec.head_dim, row.head_dims),
        ("value_dim", spec.value_dim, row.value_dims or (spec.head_dim,)),
        ("kv_dtype", spec.kv_dtype, (spec.dtype, *row.fp8)),
        ("query heads per KV head", spec.group, row.groups),
    ]
    if spec.kv == "paged" and "paged" in row.kv:
        checks += [("layout", spec.layout, row.layouts), ("page_size", spec.page_size, row.page_sizes)]
    for name, value, allowed in checks:
        if value not in allowed:
            instead = "equal to head_dim" if name == "value_dim" and not row.value_dims else describe(allowed)
            yield Refusal(f"{name} {describe([value])} is not supported", f"use {name} {instead}")
    queries = min((bound for bound in (spec.max_q_len, usage.max_q_len) if bound is not None), default=None)
    if row.max_q_len is not None and (queries is None or queries > row.max_q_len):
        yield Refusal(f"takes at most {row.max_q_len} queries per sequence", "use it for decode only")
    if row.max_seqs is not None and usage.max_seqs > row.max_seqs:
        yield Refusal(f"takes at most {row.max_seqs:,} sequences", "split the batch")
    for feature in call_features(spec, usage):
        if feature not in row.features:
            words = FEATURES.get(feature, feature)
            yield Refusal(f"does not support {words}", "leave that out, or use another backend")
    facts = {"uniform_q": usage.uniform_q, "value_in_key": usage.value_in_key, "one_kv_head": spec.kv_heads == 1}
    for need in row.needs:
        if not facts.get(need, True):
            yield Refusal(f"needs {NEEDS[need]}", "use another backend")


def match(rows: Collection[Support], spec: Spec, hardware: Hardware, usage: Usage) -> Support | Refusal:
    """The first row that takes the call, or the objections of the nearest one.

    Among rows that take it, one that needs no promise the caller has not made comes first.
    """
    here = [row for row in rows if runs_on(row, hardware)]
    if not here:
        return elsewhere(rows, hardware)
    tried = [(list(objections(row, spec, usage)), row) for row in here]
    found, row = min(tried, key=lambda x: (len(x[0]), spec.kv not in x[1].kv, len(unmet(x[1], spec, usage))))
    if not found:
        return row
    return Refusal("; ".join(r.reason for r in found), "; ".join(dict.fromkeys(r.remedy for r in found)))


def unmet(row: Support, spec: Spec, usage: Usage) -> list[str]:
    """The needs of `row` that keep it from being a first choice, though it runs when named."""
    met = {"finite_cache": spec.finite_cache, "host_lens": usage.host_lens}
    return [need for need in row.needs if not met.get(need, True)]
