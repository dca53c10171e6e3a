"""`attnhub verify`, from the command line."""

import json
import shlex
from html.parser import HTMLParser

import pytest
import torch

import attnhub
from attnhub.backends.torch import TorchBackend
from attnhub.cli import main
from attnhub.conformance.cases.case import KINDS
from attnhub.conformance.run import blame
from attnhub.conformance.run.isolation import isolated
from attnhub.conformance.run.outcome import Outcome
from attnhub.conformance.run.verify import Order, Verifier
from attnhub.dispatch import verdicts
from attnhub.testing import Case
from tests.conformance import planted

CASE = Case(head_dim=32)


@pytest.fixture
def verify(capfd, home):
    def run(*arguments, backends=()):
        named = [word for name in backends for word in ("--backend", name)]
        status = main(["verify", "--json", "--device", "cpu", *named, *map(str, arguments)])
        data = json.loads(capfd.readouterr().out)
        return status, data | {"by_name": {each["name"]: each for each in data.get("backends", ())}}

    return run


def test_each_kind_that_a_backend_can_get_wrong_on_a_cpu_is_planted():
    elsewhere = {"metadata", "device", "sparse"}  # Planted by `test_suite.py` and `test_sparse.py`.
    no_faults = {"scenario", "model"}
    assert KINDS.keys() - {kind for _, kind in planted.WRONG.values()} == elsewhere | no_faults


@pytest.mark.parametrize("name", planted.WRONG)
def test_the_default_run_catches(verify, register, name):
    cls, kind = planted.WRONG[name]
    status, data = verify("--jobs", 1, backends=register(cls))
    found = data["by_name"][name]
    assert status == 1 and found["kinds"][kind]["failed"]
    assert found["passed"], "it is wrong in one way only"


def test_crashes_and_hangs_are_findings_and_the_rest_still_run(verify, register):
    names = register(planted.Crashes, planted.Hangs, planted.CrashesOnLoad, planted.Honest)
    status, data = verify("--timeout", 8, "--jobs", 2, backends=names)
    crashes, hangs, unloadable, honest = (data["by_name"][name] for name in names)
    assert status == 1 and honest["ok"] and honest["passed"] > 100
    assert "crashed: its process ended with signal 9" in crashes["failures"][0]["detail"] and crashes["passed"] > 50
    hung = ["hung: no answer within 8 s"]
    assert [each["detail"] for each in hangs["failures"]] in (hung, hung * 2)  # Both jobs may be caught at once.
    assert "exit status 7" in unloadable["failures"][0]["detail"]
    explanation = attnhub.explain(CASE.spec, "cpu")  # Loading the third would end this process.
    assert explanation.backend == "honest"
    assert "hangs: failed attnhub verify here (attention): hung" in str(explanation)


class Repairable(planted.Honest):
    name = "repairable"

    def cap(self, scores):
        return super().cap(scores) if verdicts.path().with_name("repaired").exists() else scores


def test_a_failure_steers_dispatch_replays_and_is_lifted_by_a_repair(verify, register, home, capfd, monkeypatch):
    monkeypatch.setenv("ATTNHUB_FIRST_USE", "0")
    status, data = verify(backends=register(Repairable))
    capped = CASE.but(softcap=50.0, head_dim=16, call="decode").spec
    assert attnhub.Plan(CASE.spec, "cpu").backend == "repairable"
    assert attnhub.Plan(capped, "cpu").backend == "torch"
    assert "repairable: failed attnhub verify here (attention, softcap_tanh)" in str(attnhub.explain(capped, "cpu"))

    failure = data["by_name"]["repairable"]["failures"][0]
    assert main(shlex.split(failure["replay"])[1:]) == status == 1
    shown = capfd.readouterr().out
    assert f"  {failure['replay']}\n" in shown and failure["detail"][:25] in " ".join(shown.split())

    (home / "repaired").touch()
    assert verify("--seed", 5, backends=["repairable"])[0] == 0
    assert attnhub.Plan(capped, "cpu").backend == "repairable"


def test_a_failed_write_keeps_a_trusted_backend_from_writing(verify, register):
    register(TrustedWriter)
    new, caches = torch.ones(1, 1, 8), torch.zeros(2, 1, 4, 1, 8)
    assert verify(backends=["trusted_writer"])[0] == 1
    attnhub.write_kv(new, new, *caches, [-1])
    assert not caches.any()
    attnhub.write_kv(new, new, *caches, [-1], backend="trusted_writer")
    assert caches.any()


class TrustedWriter(planted.WritesSlotMinusOne):
    name = "trusted_writer"
    trusted = True


def test_a_case_that_is_itself_at_fault_condemns_nobody(verify):
    assert verify("--case", "rope_padded,head_dim=7", backends=["torch"])[0] == 1
    assert "rope_padded" not in verdicts.path().read_text()


def test_blame_falls_on_what_never_passed_or_else_on_the_path():
    passed, failed = Outcome("passed"), Outcome("failed")

    def rules(outcomes, whole_suite=True):
        return [failure.rules for failure in blame.failures(outcomes, whole_suite)]

    assert rules({Case(): passed, Case(head_dim=80): failed}) == [[["attention", "head size 80/80"]]]
    assert rules({Case(): passed, Case(far=32): failed}) == [[["attention", "paged", "prefill"]]]
    assert rules({Case(sinks=True, return_lse=True): failed}, False) == [[["attention", "paged", "prefill", "sinks"]]]
    assert rules({Case(): failed}) == [[["attention"]]]


def test_pairs_are_compared_across_processes(verify, register):
    names = [*register(planted.Honest, planted.DropsSoftcap), "torch"]
    status, data = verify("--case", CASE.but(softcap=2.0), backends=names)
    pairs = {tuple(pair["backends"]): pair for pair in data["pairs"]}
    assert status == 1 and [pair["ok"] for pair in pairs.values()] == [False, True, False]
    assert 0 < pairs["honest", "torch"]["score"] < 3


class Modest(planted.Honest):
    name, max_score = "modest", 1e3


def test_only_backends_that_got_the_same_huge_scores_are_compared_on_them(verify, register):
    names = [*register(planted.Honest, Modest), "torch"]
    status, data = verify("--case", CASE.but(level=1e36), backends=names)
    assert status == 0 and [pair["backends"] for pair in data["pairs"]] == [["honest", "torch"]]


def test_backends_with_other_cases_are_still_compared(register):
    register(planted.Honest)
    verifier = Verifier(torch.device("cpu"), Order(), jobs=1, seconds=120)
    verifier.survey([planted.Honest, TorchBackend])
    assert len(set.intersection(*(set(each.cases) for each in verifier.standings.values()))) >= 8


class _Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_names_from_outside_stay_text(register, tmp_path, capfd):
    name, case = *register(planted.Markup), str(CASE.but(softcap=2.0))
    arguments = ["verify", "--backend", name, "--device", "cpu", "--case", case]
    assert main([*arguments, "--backend", "torch", "--html", str(tmp_path / "page.html")]) == 1
    page = _Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "onerror"}
    assert name in page.text and "<img src=x onerror=alert(1)>" in page.text
    replay = next(line for line in capfd.readouterr().out.splitlines() if line.startswith("  attnhub verify"))
    assert shlex.split(replay)[1:] == arguments


def test_a_models_own_shapes(verify, register, tmp_path):
    config = {"model_type": "mistral", "num_hidden_layers": 2, "hidden_size": 192, "num_attention_heads": 6}
    config |= {"num_key_value_heads": 2, "sliding_window": 512, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    names = register(planted.WindowOneShort, planted.DropsSoftcap)
    status, data = verify("--model", tmp_path, backends=names)
    assert status == 1 and [data["by_name"][name]["ok"] for name in names] == [False, True]
    assert all("sliding_window=512" in each["case"] for each in data["by_name"][names[0]]["failures"])


def test_without_a_name_every_available_backend_runs(verify):
    status, data = verify("--case", "attention,q_lens=3,kv_lens=9")
    assert status == 0
    assert {name for name, each in data["by_name"].items() if each["passed"]} == set(attnhub.available_backends("cpu"))
    assert "not on cpu" in data["by_name"]["cudnn"]["reason"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--backend", "nobody"], "nobody"),
        (["--backend", "cudnn"], "unavailable"),
        (["--backend", "honest", "--case", "attention"], "head_dim 128"),
        (["--case", "attention,heads=4"], "heads"),
        (["--case", "attention", "--full"], "--case"),
        (["--jobs", "0"], "--jobs"),
        (["--timeout", "nan"], "--timeout"),
        (["--seed", "-1"], "--seed"),
        (["--html", "no/such/folder/page.html"], "--html"),
    ],
)
def test_bad_usage(verify, register, arguments, named):
    register(planted.Honest)
    status, data = verify(*arguments)
    assert status == 2 and named in data["error"]


def test_processes_share_a_groups_items_and_lose_none():
    results = list(isolated(pow, {2: range(60), 3: range(3)}, jobs=3, seconds=60))
    assert sorted(results) == [(base, n, base**n) for base, count in ((2, 60), (3, 3)) for n in range(count)]
