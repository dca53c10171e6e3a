"""The cases of `sparse`: they pass our backends, catch planted faults, and decide which backend is picked."""

import functools

import pytest
import torch

import attnhub
from attnhub import testing
from attnhub.conformance.cases import suite
from attnhub.conformance.cases.sparse_case import SparseCase
from attnhub.conformance.cases.sparse_corpus import sparse_corpus
from attnhub.conformance.cases.sparse_inputs import build
from attnhub.conformance.run import blame, execute, sparse_checks
from attnhub.core import hardware
from attnhub.dispatch import trust
from tests.conformance.planted_sparse import WRONG, Honest

CPU = torch.device("cpu")
kept = functools.cache(build)


@pytest.fixture
def default_cases(register, monkeypatch):
    """Registers a backend, and gives its default cases, the quickest first. Their inputs are drawn once for all."""
    monkeypatch.setattr(
        sparse_checks, "build", lambda case, device: (build if case.check == "graph" else kept)(case, device)
    )

    def of(backend):
        found = [case for case in testing.cases(*register(backend), "cpu") if isinstance(case, SparseCase)]
        return sorted(found, key=lambda case: case.entries * case.head_dim)

    return of


def test_the_default_run_passes_an_honest_backend(default_cases):
    cases = default_cases(Honest)
    assert len(cases) == len(list(sparse_corpus("small", full=False)))
    assert max(testing.check(Honest.name, case, "cpu") for case in cases) < 2


@pytest.mark.parametrize("name", WRONG)
def test_the_default_run_catches_a_planted_fault(default_cases, name):
    outcomes = (execute.run(name, case, CPU)[0] for case in default_cases(WRONG[name]))
    failure = next(outcome for outcome in outcomes if outcome.status != "passed")
    assert failure.status == "failed"
    assert failure.detail.startswith(("the output", "the LSE"))


@pytest.mark.parametrize("case", list(sparse_corpus("tiny", full=False)), ids=str)
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_with_values_that_the_host_does_not_check(monkeypatch, backend, case):
    monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)
    testing.check(backend, case, "cpu")


def quick_to_interpret(case):
    return case.dense.spec.group <= 16 and case.check == "once" and case.dtype != torch.float32 and not case.far


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton's interpreter is off")
@pytest.mark.parametrize("case", list(filter(quick_to_interpret, sparse_corpus("tiny", full=False))), ids=str)
def test_triton_interpreted(monkeypatch, case):
    monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)
    testing.check("triton", case, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("case", list(sparse_corpus("full", full=True)), ids=str)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_on_a_gpu(backend, case):
    testing.check(backend, case, "cuda")


def test_rising_lists_rise_and_unlisted_rows_are_poison():
    inputs = build(SparseCase(slots=True, lists="rising", q_lens=(1,), kv_lens=(200,)), CPU)
    keys = inputs.dense.k.flatten(0, 1)[:, 0].float()
    assert ((keys[inputs.indices[0]] @ inputs.dense.q[0, 0].float()).diff() > 0).all()
    assert (~keys.isnan().any(-1)).sum() == 65


@pytest.mark.parametrize(
    ("text", "named"),
    [("sparse,entries=0", "entries"), ("sparse,slots,block_size=2", "block_size"), ("sparse,check=graph", "check")],
)
def test_a_bad_word_names_its_fault(text, named):
    with pytest.raises(attnhub.InvalidInput, match=named):
        suite.parse(text)


def call(case):
    inputs = build(case, CPU)
    return inputs.attend(None, inputs.batch()), inputs.attend("torch", inputs.batch())


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("ignores_counts", {"counts": True}),
        ("drops_the_softcap", {"softcap": 30.0, "lift": 15.0, "slots": True}),
        ("uses_the_first_heads_list", {"head_lists": True, "block_size": 4, "kv": "ragged"}),
    ],
)
def test_the_first_use_check_passes_over_a_wrong_backend(register, name, fields):
    register(WRONG[name])
    with pytest.warns(RuntimeWarning, match=f"{name} failed its first-use check"):
        got, right = call(SparseCase(head_dim=16, **fields))
    assert torch.equal(got, right)


def test_a_pass_is_remembered_and_a_failed_verify_counts_against_sparse_alone(register):
    class Counted(Honest):
        name, calls = "counted", 0

        @staticmethod
        def attend(*arguments):
            Counted.calls += 1
            return Honest.attend(*arguments)

    register(Counted)
    case = SparseCase(head_dim=16)
    call(case)
    call(case.but(entries=9, q_lens=(1, 1, 1)))
    assert Counted.calls == 2 + 2
    record = trust.record(Counted, hardware.detect(CPU))
    record.save(blame.failures({case: execute.Outcome("failed", detail="planted")}, whole_suite=True))
    call(case)
    assert Counted.calls == 4
    assert [failure.rules for failure in record.failures] == [[["sparse"]]]
