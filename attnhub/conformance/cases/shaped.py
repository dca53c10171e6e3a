"""Cases with the very shapes and options of a given `Spec`: for the first-use check, and for a model's layers."""

import dataclasses
from collections.abc import Iterator

from attnhub.conformance.cases.case import Case
from attnhub.core.spec import MAX_TREE, Spec
from attnhub.core.support import Support, Usage

_WIDEST = 16_384  # A window up to this size is overrun. A wider one would take too much memory for a quick check.


def _like(spec: Spec, decode: bool, latent: bool) -> Case:
    """A mixed batch, or one of decodes, whose longest sequence overruns the window."""
    shared = {field.name for field in dataclasses.fields(Case)} & {field.name for field in dataclasses.fields(Spec)}
    fields = {name: getattr(spec, name) for name in shared}
    fields["page_size"] = spec.page_size or Case.page_size
    fields["kv_dtype"] = None if spec.kv_dtype == spec.dtype else spec.kv_dtype
    fields["value_dim"] = None if spec.value_dim == spec.head_dim else spec.value_dim
    most = spec.max_q_len or (1 if decode else 70)
    most = min(most, MAX_TREE) if spec.tree_mask else most
    queries = (min(most, 8),) * 3 if decode else tuple(min(most, n) for n in (19, 1, 70))
    reach = spec.mask.max_live_keys(0)
    return Case(
        kind="model",
        call="decode" if decode and spec.max_q_len and spec.max_q_len <= 8 else "prefill",
        q_lens=queries,
        kv_lens=(301 + reach * (reach <= _WIDEST), 37, queries[2]),
        scales="none" if spec.kv_dtype == spec.dtype else "float",
        storage="latent" if latent else "plain",
        poison="none" if spec.finite_cache else "nan",
        needles=True,
        **fields,
    )


def _capped(case: Case) -> Case:
    """Scores near a softcap's size, without which dropping it would not show."""
    return case.but(lift=min(case.softcap / 2, 40.0)) if case.softcap and case.softcap > 4 else case


def for_first_use(spec: Spec, usage: Usage, row: Support, finds_prefixes: bool) -> list[Case]:
    """Mask edges, then the cap, empty sequences and `out`; each with poison in unused slots unless that is excused."""
    latent = usage.value_in_key and spec.layout != "blocked" and spec.value_dim <= spec.head_dim
    case = _like(spec, (usage.kind or "").startswith("decode"), latent)
    if "uniform_q" in row.needs:
        case = case.but(q_lens=(max(case.queries),) * 3)
    if not (usage.aligned and (usage.aligned_q or "any_strides" not in row.features)) and not latent:
        case = case.but(storage="stepped")
    floats = usage.float_scales or spec.k_scale is not None or spec.v_scale is not None
    scales = [name for name, used in (("float", floats), ("tensor", usage.tensor_scales)) if used] or ["none"]
    if usage.head_scales:
        scales = ["k_heads" if usage.float_scales else "heads"]
    k_scale = usage.k_scale or spec.k_scale is not None or scales == ["none"]
    case = case.but(scales=scales[0], scaled_k=k_scale, check="plan" if usage.cuda_graph else "once")
    case = case.but(sequence_slopes=usage.sequence_slopes)
    second = case.but(scales=scales[-1], needles=False, table="csr", starts=True, out=True, seed=1)
    second = second.but(ranges="spans") if spec.key_ranges else second
    cases = [case, _capped(second.but(kv_lens=(97, 0, 130)))]
    if usage.kind == "decode/shared" or (finds_prefixes and spec.kv == "paged" and not spec.mask.hides_past):
        # Enough keys in common, over all KV heads, that a backend which can read them once does.
        prefix, count = -(-2048 // case.page_size) * case.page_size, max(4, 48 // spec.kv_heads)
        queries = (*case.queries, *case.queries[1:2] * count)
        lengths = {"q_lens": queries, "kv_lens": tuple(prefix + 70 + n for n in range(len(queries)))}
        cases.append(case.but(shared_prefix=prefix, needles=False, **lengths))
    return cases


def for_layer(spec: Spec, decode: bool, latent: bool, size: str) -> Iterator[Case]:
    """The kinds of fault that a model's layer can meet, at that layer's shapes."""
    case = _like(dataclasses.replace(spec, max_q_len=1 if decode else None), decode, latent)
    plain, long = case.but(needles=False), {"tiny": 700, "small": 4_000, "full": 32_000}[size]
    yield plain
    yield _capped(plain.but(kind="option", logits=1.5 if spec.softcap else 3.0))
    yield case.but(kind="mask")
    yield plain.but(kind="unused", poison="inf", table="csr", kv_lens=(96, 33, 127))
    yield plain.but(kind="empty", kv_lens=(0, 40, 4), out=True, spare_rows=2)
    yield plain.but(kind="lse", return_lse=True)
    yield plain.but(kind="range", q_lens=(1 if decode else 9, 1), kv_lens=(long, 3), logits=0.5, v_mean=1.0)
    yield plain.but(kind="graph", check="graph")
    if not latent:
        yield plain.but(kind="strides", storage="halves")
