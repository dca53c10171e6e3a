"""The suite's own parts: what the cases cover, and that their inputs are what they say."""

import itertools
import math

import pytest
import torch

import attnhub
from attnhub import testing
from attnhub.conformance import criterion
from attnhub.conformance.cases import rows, suite
from attnhub.conformance.cases.covering import cover, each
from attnhub.conformance.cases.inputs import build
from attnhub.conformance.cases.scenarios import classic_cache
from attnhub.core.step import Step
from attnhub.testing import Case
from tests.conformance import planted

CPU = torch.device("cpu")


def test_a_pairwise_cover_holds_every_pair_in_far_fewer_than_all_combinations():
    sizes = {"a": 5, "b": 3, "c": 3, "d": 2, "e": 2, "f": 2, "g": 1}
    found = cover([each(name, *range(size)) for name, size in sizes.items()], pairwise=True)
    for a, b in itertools.combinations(sizes, 2):
        assert len({(fields[a], fields[b]) for fields in found}) == sizes[a] * sizes[b]
    assert len(found) <= 20


def test_cases_reach_a_rows_edges_and_step_just_outside_it():
    features = ("causal", "window_left", "lse")
    sizes = {"head_dims": range(32, 257, 8), "page_sizes": (16, 64), "groups": range(1, 9)}
    row = attnhub.Support(platforms=["cpu"], kv=["paged"], layouts=["NHD", "HND"], features=features, **sizes)
    inside, outside = list(rows.inside(row, full=True)), list(rows.outside([row]))
    assert all(rows.takes([row], case) for case in inside)
    assert {32, 256} <= {case.head_dim for case in inside}
    assert {1, 8} <= {case.spec.group for case in inside}
    assert len({(case.layout, case.sliding_window) for case in inside}) == 4
    assert {31, 33, 264} <= {case.head_dim for case in outside}
    assert 9 in {case.spec.group for case in outside}
    assert any(case.softcap for case in outside) and any(case.dtype == torch.float32 for case in outside)


def test_a_narrow_backend_still_gets_every_kind_that_it_declares(register):
    class Narrow(planted.Honest):
        name = "narrow"
        rows = (attnhub.Support(platforms=["cpu"], dtypes=[torch.float32], kv=["ragged"], head_dims=(48,)),)

    kinds = {case.kind for case in testing.cases(*register(Narrow), "cpu")}
    assert {"option", "unused", "strides", "empty", "stale", "mask", "range", "groups", "refusal"} <= kinds
    assert not {"graph", "lse", "invariance"} & kinds


def test_inputs_have_the_spread_and_the_poison_that_the_case_asks_for():
    inputs = build(Case(q_lens=(64,), kv_lens=(300,), logits=3.0, sliding_window=100), CPU)
    scores = 0.3 * inputs.q[:, 0].float() @ inputs.keys[:, 0].float().T
    assert scores.std() == pytest.approx(3, rel=0.05)
    assert inputs.values.float().std() == pytest.approx(1, rel=0.05)
    # The first query sees keys from 137 on, so 8 whole pages are free, and they hold NaN as all else does.
    assert (~inputs.k.isnan().any(-1).any(-1)).sum() == (~inputs.v.isnan().all(-1).all(-1)).sum() == 300 - 128
    assert inputs.k[0].isnan().all()


def test_far_pages_lie_on_both_sides_of_both_boundaries():
    inputs = build(Case(far=32), CPU)
    starts = torch.from_numpy(inputs.placed.page).unique() * inputs.k.stride(0)
    assert set(torch.bucketize(starts, torch.tensor([2**31, 2**32]), right=True).tolist()) == {0, 1, 2}


def test_the_classic_scenario_crosses_every_head_size_with_every_dtype():
    decodes = [case for case in classic_cache("full", pairwise=True) if case.call == "decode"]
    assert len({(case.head_dim, case.dtype) for case in decodes}) == 6 * 3
    assert any(case.pool * case.page_size * case.kv_heads * case.head_dim > 2**31 for case in decodes)


def test_scores():
    right, unit = torch.tensor([[3.0, 4], [0, 0], [math.nan, 1], [1, 1]]).double(), torch.tensor([0.5, 0, 1, 1])
    assert criterion.scores(right, right, unit).tolist() == [0, 0, 0, 0]
    got = torch.tensor([[3.0, 5], [0, 1e-30], [1, 1], [math.nan, 1]])
    assert criterion.scores(got, right, unit).tolist() == [2, math.inf, math.inf, math.inf]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("nonsense", "starts with"),
        ("attention,colour=red", "colour"),
        ("attention,dtype=nn", "dtype"),
        ("attention,q_lens=1x99999999999", "q_lens"),
        ("attention,q_heads=3", "q_heads"),
        ("attention,call=decode,q_lens=1+2", "q_lens"),
        ("write_kv,tokens=0", "tokens"),
        ("rope_padded,padding=3", "kv_lens"),
    ],
)
def test_a_bad_word_names_its_fault(text, named):
    with pytest.raises(attnhub.InvalidInput, match=named):
        suite.parse(text)


def test_check_tells_wrong_from_refused(register):
    register(planted.DropsSoftcap)
    assert 0 < testing.check("drops_softcap", "attention,head_dim=32", "cpu") < 8
    with pytest.raises(AssertionError, match=r"(?s)the output scores .*--case attention,head_dim=32,softcap=2.0"):
        testing.check("drops_softcap", Case(head_dim=32, softcap=2.0), "cpu")
    with pytest.raises(attnhub.Unsupported, match="head_dim 128"):
        testing.check("drops_softcap", Case(), "cpu")
    with pytest.raises(attnhub.InvalidInput, match="backend"):
        testing.check("nobody", Case(), "cpu")


def test_refusing_a_declared_case_is_a_failure(register):
    class Reneges(planted.Honest):
        name = "reneges"

        def update(self, step):
            raise attnhub.Unsupported("not today")

    with pytest.raises(AssertionError, match="not today"):
        testing.check(*register(Reneges), Case(head_dim=32), "cpu")


# The core checks metadata and devices before any backend sees them, so these two faults are planted in the core.
def test_unchecked_metadata_is_caught(monkeypatch):
    monkeypatch.setattr(Step, "check_batch", lambda self: None)
    monkeypatch.setattr(Step, "check_tensors", lambda self, rows, cache: None)
    with pytest.raises(AssertionError, match="beyond the cache"):
        testing.check("reference", Case(check="metadata", kv="padded"), "cpu")


def test_unchecked_devices_are_caught(monkeypatch):
    monkeypatch.setattr("attnhub.core.tensors.tensor", lambda name, value, device=None: value)
    with pytest.raises(AssertionError):
        testing.check("reference", Case(check="device"), "cpu")


@pytest.mark.parametrize("seed", range(1, 21))
def test_no_false_alarm(register, seed):
    """Every seed runs the peaked cases, where rounding shows most, and its share of the rest."""
    for backend, shares in ((*register(planted.Honest), 4), ("torch", 20)):
        for at, case in enumerate(testing.cases(backend, "cpu", seed=seed)):
            if at % shares == seed % shares or getattr(case, "logits", 0) >= 2:
                testing.check(backend, case, "cpu")
