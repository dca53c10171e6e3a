import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import attnhub
from attnhub import Batch, Plan, Spec
from attnhub.backends.torch import TorchBackend
from attnhub.bench import tuning
from attnhub.bench.results import Benchmark, Race, Result
from attnhub.bench.workloads import Workload
from attnhub.core import hardware
from attnhub.dispatch import registry, select, timings
from attnhub.dispatch.timings import Timing
from tests.cli import planted

CPU = torch.device("cpu")
SPEC = Spec(q_heads=2, kv_heads=1, head_dim=16, dtype=torch.float32, page_size=16)
FLAGS = ("--device=cpu", "--q-heads=2", "--kv-heads=1", "--head-dim=16")


@pytest.fixture(autouse=True)
def _sluggish_ranks_first(register):
    register(planted.Sluggish)


def batch(q_lens, kv_lens, **more):
    return Batch.paged(
        q_lens=q_lens, kv_lens=kv_lens, page_table=[[0] * (max(kv_lens) // 16 + 1)] * len(kv_lens), **more
    )


def chosen(q_lens=(1, 1), kv_lens=(40, 20), shared_prefix=0, **changes):
    plan = Plan(replace(SPEC, **changes), CPU)
    plan.update(batch(q_lens, kv_lens, shared_prefix=shared_prefix))
    return plan.backend


def save(kind="decode/small", names=("torch", "sluggish"), versions=None):
    saved = [Timing(name, 1.0 + at, versions or TorchBackend.probe()) for at, name in enumerate(names)]
    assert timings.save(hardware.detect(CPU), {(timings.layer_key(SPEC), kind): saved})


def test_tuning_steers_dispatch_and_a_wrong_backend_never_wins(run, register, home):
    register(planted.Idle)
    assert chosen() == "sluggish"
    ran = run("tune", "--json", *FLAGS)
    assert (ran.status, ran.data["path"], len(ran.data["kinds"])) == (1, str(home / "timings.json"), 9)
    for kind in ran.data["kinds"]:
        assert (kind["untuned"], kind["tuned"]) == ("sluggish", "torch")
        assert [timing["backend"] for timing in kind["timings"]] == ["torch", "sluggish"]
    timings._store.reload()  # As another process would see it.
    assert chosen() == chosen((30, 1), (30, 9)) == chosen((1,), (40_000,)) == "torch"
    assert "measured fastest by attnhub tune" in run("explain", *FLAGS, "--dtype=float32").words
    assert run("tune", "--reset", "--device=cpu").status == 0
    assert chosen() == "sluggish"


def test_a_read_only_home_is_one_warning_and_status_1(run, config, home):
    home.write_text("a file, so that not even root can make the folder")
    encoder = config(model_type="bert", num_attention_heads=1, num_key_value_heads=1, head_dim=16)
    ran = run("tune", "--device=cpu", "--backend=torch", "--model", encoder)
    assert (
        ran.status == 1
        and "Could not write" in ran.out
        and sum("timings.json" in line for line in ran.err.splitlines()) == 1
    )
    assert [line.split()[2::2] for line in ran.out.splitlines() if "prefill/" in line] == [["sluggish", "torch"]] * 2


def test_calls_follow_the_timings(monkeypatch):
    calls, q, cache = [], torch.ones(2, 2, 16), torch.ones(1, 16, 1, 16)
    monkeypatch.setattr(planted.Sluggish, "run", lambda *call: calls.append(call) or TorchBackend.run(*call))
    attnhub.decode(q, cache, cache, batch((1, 1), (40, 20)))
    save()
    attnhub.decode(q, cache, cache, batch((1, 1), (40, 20)))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "other",
    [
        {"backend": "sluggish"},
        {"batch_invariant": True},
        {"num_splits": 1},
        {"head_dim": 32},
        {"q_heads": 4},
        {"sliding_window": 8},
        {"softcap": 30},
        {"q_lens": (4, 4)},
        {"q_lens": (40, 20)},
        {"kv_lens": (40_000, 20)},
        {"shared_prefix": 16},
    ],
    ids=str,
)
def test_timings_apply_only_to_calls_like_the_measured_one(other):
    save()
    assert chosen() == chosen(q_heads=8, kv_heads=4, scale=0.1, return_lse=True) == "torch"
    assert chosen(**other) == "sluggish"


def test_a_backend_named_by_the_environment_stays(monkeypatch):
    save()
    monkeypatch.setenv("ATTNHUB_BACKEND", "sluggish")
    assert chosen() == "sluggish"


def test_a_graph_plan_keeps_its_backend():
    spec, q, cache = replace(SPEC, max_q_len=1), torch.ones(2, 2, 16), torch.ones(1, 16, 1, 16)
    plan = Plan(spec, CPU, max_seqs=2, max_tokens=2, max_kv_len=64, cuda_graph=True)
    for _ in range(2):
        plan.update(batch((1, 1), (40, 20)))
        plan.run(q, cache, cache)
        assert plan.backend == "sluggish"
        save("decode/small"), save("decode/large")
    on = hardware.detect(CPU)
    eager = select.Request(spec, on, CPU, select.default_usage(spec, on))
    assert timings.ranking(eager.spec, eager.hardware, eager.usage) == ("torch", "sluggish")
    assert timings.ranking(eager.spec, eager.hardware, eager.usage._replace(cuda_graph=True)) == ()


def test_timings_lapse_with_the_winner_s_version_and_outlive_its_removal():
    save(versions={"torch": "1.0"})
    assert chosen() == "sluggish"
    save(names=("uninstalled", "torch", "sluggish"))
    assert chosen() == "torch"


def test_saving_one_kind_keeps_the_others():
    save("decode/small"), save("prefill/small")
    assert chosen() == chosen((40, 20)) == "torch"


def test_a_file_in_format_1_opens(home, monkeypatch):
    home.mkdir()
    shutil.copy(Path(__file__).with_name("data") / "timings-1.json", home / "timings.json")
    monkeypatch.setattr(hardware, "detect", lambda device: hardware.Hardware("cpu", "cpu", "x86_64"))
    monkeypatch.setattr(attnhub, "__version__", "0.1.0")
    monkeypatch.setattr(torch, "__version__", "2.13.0+cpu")
    monkeypatch.setattr(registry, "probe", registry.probe.__wrapped__)
    assert (chosen(), chosen((40, 20))) == ("torch", "sluggish")


@pytest.mark.parametrize("entries", [[], {"key": {"layer": {"kind": [{"backend": 1, "us": 1, "versions": {}}]}}}])
def test_a_damaged_file_gives_a_warning_and_the_defaults(home, entries):
    home.mkdir()
    (home / "timings.json").write_text(json.dumps({"format": 1, "entries": entries}))
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert chosen() == "sluggish"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"sluggish": 110, "torch": 100}, "ok", ["torch", "sluggish"]),
        ({"sluggish": 102, "torch": 100}, "ok", ["sluggish", "torch"]),
        ({"sluggish": 110, "torch": 100}, "failed", ["sluggish"]),
        ({"sluggish": 110, "reference": 1}, "ok", ["sluggish"]),
        ({"torch": 100}, "ok", []),
    ],
    ids=["faster", "a tie", "a fault elsewhere", "only when named", "the default was not measured"],
)
def test_who_wins(first, second, expected):
    loads = [Workload("a", SPEC, (1,), (9,)), Workload("b", SPEC, (9,), (9,))]
    results = [[Result(name, "ok", us=1, eager_us=us) for name, us in first.items()], [Result("torch", second)]]
    races = tuple(Race(w.name, w.kind, "", 1, 1, 1, None, tuple(r)) for w, r in zip(loads, results, strict=True))
    found = tuning.winners(Benchmark("cpu", "float32", {}, 1, 1, races), loads, CPU)
    assert [timing.backend for timing in found[timings.layer_key(SPEC), "decode/small"]] == expected
