"""Capability rows: what a row does not list is refused, with a reason and a remedy."""

from dataclasses import replace

import pytest
import torch

from attnhub import InvalidInput, Spec, Support
from attnhub.core.hardware import target
from attnhub.core.support import FEATURES, Refusal, Usage, describe, match

SPEC = Spec(q_heads=8, kv_heads=2, head_dim=64, dtype=torch.float16, page_size=16)
ROW = Support(platforms=("cuda",), kv=("paged",), head_dims=range(32, 129, 32), page_sizes=(16, 32), groups=(1, 4))
SM90, EASY = target("sm90"), Usage()
USES = {
    "non_causal": ({"causal": False}, {}),
    "window_left": ({"sliding_window": 1}, {}),
    "window_right": ({"causal": False, "window_size": (-1, 1)}, {}),
    "attention_chunk": ({"attention_chunk": 64}, {}),
    "key_ranges": ({"key_ranges": True}, {}),
    "tree_mask": ({"tree_mask": True}, {}),
    "head_scales": ({}, {"head_scales": True}),
    "sequence_slopes": ({}, {"sequence_slopes": True}),
    "softcap_tanh": ({"softcap": 30.0}, {}),
    "softcap_softsign": ({"softcap": 30.0, "softcap_fn": "softsign"}, {}),
    "alibi": ({"alibi": True}, {}),
    "sinks": ({"sinks": True}, {}),
    "lse": ({"return_lse": True}, {}),
    "num_splits": ({"num_splits": 1}, {}),
    "batch_invariant": ({"batch_invariant": True}, {}),
    "any_scale": ({"scale": 0.0}, {}),
    "float_scales": ({"v_scale": 2.0}, {}),
    "tensor_scales": ({}, {"tensor_scales": True}),
    "any_strides": ({}, {"aligned": False}),
    "cuda_graph": ({}, {"cuda_graph": True}),
    "causal": ({"causal": False, "window_size": (-1, 0)}, {}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_is_taken_only_if_listed(feature):
    options, usage = USES[feature]
    call = (replace(SPEC, **options), SM90, Usage(**usage))
    full, lacking = (replace(ROW, features=FEATURES.keys() - left_out) for left_out in (set(), {feature}))
    assert match([full], *call) is full
    assert match([lacking], *call).reason == f"does not support {FEATURES[feature]}"


@pytest.mark.parametrize(
    "options",
    [{"softcap": 0, "softcap_fn": "softsign"}, {"window_size": (-1, 7)}, {"sliding_window": 2**40}, {"scale": 9.0}],
)
def test_an_option_without_effect_needs_no_feature(options):
    assert match([ROW], replace(SPEC, **options), SM90, EASY) is ROW


@pytest.mark.parametrize(
    ("change", "reason", "remedy"),
    [
        ({"kv": "ragged", "page_size": None}, "kv ragged", "kv paged"),
        ({"dtype": torch.float32, "kv_dtype": None}, "dtype float32", "dtype float16, bfloat16"),
        ({"head_dim": 80, "value_dim": 80}, "head_dim 80", "head_dim 32 to 128 in steps of 32"),
        ({"value_dim": 32}, "value_dim 32", "value_dim equal to head_dim"),
        ({"kv_dtype": torch.float8_e5m2}, "kv_dtype float8_e5m2", "kv_dtype float16"),
        ({"q_heads": 6}, "query heads per KV head 3", "query heads per KV head 1, 4"),
        ({"layout": "HND"}, "layout HND", "layout NHD"),
        ({"page_size": 1}, "page_size 1", "page_size 16, 32"),
    ],
)
def test_a_size_outside_the_row_is_named_with_what_would_do(change, reason, remedy):
    assert match([ROW], replace(SPEC, **change), SM90, EASY) == (f"{reason} is not supported", f"use {remedy}")


@pytest.mark.parametrize(
    ("promised", "seen", "taken"),
    [(None, None, False), (1, None, True), (None, 4, True), (None, 8, False), (3, 8, True)],
)
def test_a_decode_row_needs_a_bound_from_the_spec_or_the_batch(promised, seen, taken):
    row = replace(ROW, max_q_len=4)
    assert (match([row], replace(SPEC, max_q_len=promised), SM90, Usage(max_q_len=seen)) is row) == taken


@pytest.mark.parametrize(("need", "hard"), [("uniform_q", True), ("value_in_key", True), ("host_lens", False)])
def test_unmet_needs_refuse_unless_the_core_can_meet_them(need, hard):
    row = replace(ROW, needs=(need,))
    assert match([row], SPEC, SM90, EASY) is row
    assert isinstance(match([row], SPEC, SM90, Usage(**{need: False})), Refusal) == hard


def test_a_row_that_needs_no_promise_comes_first():
    rows = [replace(ROW, needs=("finite_cache",)), ROW]
    assert match(rows, SPEC, SM90, EASY) is rows[1]
    assert match(rows, replace(SPEC, finite_cache=True), SM90, EASY) is rows[0]


def test_rows_are_not_combined_and_the_nearest_one_gives_every_reason():
    rows = [replace(ROW, features=("causal", "lse"), head_dims=(256,)), replace(ROW, features=("causal", "sinks"))]
    refusal = match(rows, replace(SPEC, return_lse=True, sinks=True, num_splits=2), SM90, EASY)
    assert refusal.reason == "does not support a bound on num_splits; does not support return_lse"


@pytest.mark.parametrize(
    ("platform", "archs", "fits", "misfit", "words"),
    [
        ("cuda", None, "sm75", "gfx942", "cuda"),
        ("cuda", range(80, 1000), "sm120", "sm75", "sm80 or newer"),
        ("cuda", range(90, 91), "sm90", "gfx90a", "sm90"),
        ("cuda", range(80, 91), "sm89", "sm100", "sm80 to sm90"),
        ("rocm", ("gfx942", "gfx950"), "gfx950", "gfx90a", "gfx942 or gfx950"),
    ],
)
def test_hardware(platform, archs, fits, misfit, words):
    row = replace(ROW, platforms=(platform,), archs=archs)
    assert match([row], SPEC, target(fits), EASY) is row
    assert match([row], SPEC, target(misfit), EASY).reason == f"runs on {words}, not on {misfit}"


def test_overlapping_ranges_of_hardware_read_as_one():
    rows = [replace(ROW, archs=archs) for archs in (range(90, 91), range(90, 120), range(80, 100))]
    assert match(rows, SPEC, target("sm75"), EASY).reason == "runs on sm80 to sm119, not on sm75"
    rows.append(replace(ROW, archs=range(75, 76)))
    assert match(rows, SPEC, target("gfx942"), EASY).reason == "runs on sm75 or sm80 to sm119, not on gfx942"


def test_a_refusal_is_that_of_a_row_for_the_same_kind_of_cache():
    rows = [replace(ROW, kv=("ragged",)), replace(ROW, page_sizes=(256,))]
    assert match(rows, SPEC, SM90, EASY).reason == "page_size 16 is not supported"


@pytest.mark.parametrize(
    "change",
    [
        {"platforms": ("amd",)},
        {"kv": "paged"},
        {"features": ("causal", "softcap")},
        {"needs": ("gpu",)},
        {"repairs": ("lse",)},
        {"layouts": ("nhd",)},
        {"head_dims": 128},
        {"head_dims": ()},
        {"page_sizes": lambda size: size % 16 == 0},
        {"archs": "gfx942"},
        {"archs": (80, 90)},
        {"dtypes": ("float16",)},
        {"dtypes": torch.float16},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_mistyped_row_is_refused_at_once(change):
    with pytest.raises(InvalidInput, match=f"^{next(iter(change))}: "):
        replace(ROW, **change)


def test_rows_written_with_lists_and_sets_are_the_same_hashable_rows():
    assert {replace(ROW, kv=["paged"], features={"causal"}, page_sizes=[16, 32], groups={4, 1})} == {ROW}


def test_an_open_range_reads_as_one():
    assert describe(Support(platforms=("cpu",), kv=("paged",), head_dims=(8,)).page_sizes) == "from 1"
