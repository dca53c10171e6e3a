"""attnhub's own backends through the suite and the five scenarios."""

import pytest
import torch

from attnhub import testing
from attnhub.conformance.cases.cache_case import MergeCase, RopePaddedCase, RopeWriteCase, WriteCase
from attnhub.conformance.cases.cache_corpus import rope_padded_scenario
from attnhub.conformance.cases.scenarios import SCENARIOS
from attnhub.conformance.cases.sparse_case import SparseCase
from attnhub.testing import Case

on_cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton's interpreter is off")


def scenarios(size, pairwise):
    cases = [case for scenario in (*SCENARIOS, rope_padded_scenario) for case in scenario(size, pairwise)]
    # Our angles are accurate whatever `internal_dtype` says, so the long sequence is held to its bound without "f64".
    return [case.but(internal_dtype="") if getattr(case, "elementwise", False) else case for case in cases]


@pytest.mark.parametrize("case", scenarios("small", pairwise=True), ids=str)
def test_scenarios_on_torch(case):
    testing.check("torch", case, "cpu")


@on_cpu_only
@pytest.mark.parametrize("case", scenarios("tiny", pairwise=False), ids=str)
def test_scenarios_on_triton_interpreted(case):
    testing.check("triton", case, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("case", scenarios("full", pairwise=True), ids=str)
def test_scenarios_on_triton_at_full_size(case):
    testing.check("triton", case, "cuda")


@pytest.mark.parametrize(
    "case", [case for case in testing.cases("torch", "cpu", full=True) if case.kind != "scenario"], ids=str
)
def test_the_full_suite_on_torch(case):
    testing.check("torch", case, "cpu")


@on_cpu_only
@pytest.mark.parametrize("kind", ["offsets", "graph", "empty", "invariance", "metadata", "refusal"])
def test_faults_that_random_cases_miss_on_triton_interpreted(kind):
    cases = [case for case in testing.cases("triton", "cpu") if case.kind == kind]
    assert cases
    for case in cases:
        testing.check("triton", case, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("kind", ["offsets", "graph", "stale", "device"])
def test_faults_that_show_only_on_a_gpu(backend, kind):
    cases = [case for case in testing.cases(backend, "cuda") if case.kind == kind]
    if not cases:
        pytest.skip(f"{backend} declares none of these")
    for case in cases:
        testing.check(backend, case, "cuda")


_GAPS = {"q_lens": (0, 70, 1, 9), "kv_lens": (0, 150, 300, 4), "exact": True, "return_lse": True}
_DECODES = {"call": "decode", "kv_lens": (1, 0, 3000, 47), "exact": True, "return_lse": True}
_LATENT = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "storage": "latent"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(**_GAPS),
        Case(**_GAPS, kv="ragged", meta="device", spare_rows=3),
        Case(**_GAPS, table="csr", page_size=1, sliding_window=24),
        Case(**_GAPS, kv="padded", starts=True, head_dim=80, dtype=torch.float32),
        Case(**_DECODES),
        Case(**_DECODES, table="csr", meta="device", layout="blocked", q_heads=10, head_dim=80),
        Case(**_DECODES, q_lens=(3,) * 4, kv_dtype=torch.float8_e4m3fn, scales="tensor"),
        Case(**_DECODES, **_LATENT, q_heads=16),
        Case(call="decode", kv_lens=(1001, 1040, 1077), shared_prefix=1000, exact=True),
        Case(call="decode", check="plan", meta="device", kv_lens=(1000, 37)),
        Case(**_GAPS, kv_dtype=torch.float8_e4m3fn, scales="heads"),
        Case(**_GAPS, head_dim=64, causal=False, ranges="wild", meta="device"),
        Case(**_GAPS, head_dim=512, scales="heads"),
        Case(**_GAPS | {"kv_lens": (0, 150, 1300, 4)}, batch_invariant=True),
        Case(**_DECODES, q_lens=(5,) * 4, q_heads=32, kv_heads=2, tree_mask=True),
        Case(**_DECODES, **_LATENT, q_heads=128),
        SparseCase(**_LATENT, q_heads=16, exact=True),
        SparseCase(**_LATENT, q_heads=64, slots=True, exact=True),
        SparseCase(kv_dtype=torch.float8_e4m3fn, head_lists=True, counts=True, exact=True),
        SparseCase(dtype=torch.float32, block_size=4, exact=True),
        WriteCase(layout="blocked"),
        WriteCase(kv_dtype=torch.float8_e4m3fn, scales="heads"),
        RopeWriteCase(head_dim=80, rotary_dim=48),
        RopePaddedCase(head_dim=100, groups=3),
        MergeCase(head_dim=80),
    ],
    ids=str,
)
def test_small_cases_for_a_sanitizer(case):
    """Each kernel once, with no spare memory. Under compute-sanitizer, set PYTORCH_NO_CUDA_MEMORY_CACHING=1."""
    testing.check("triton", case, "cuda")
