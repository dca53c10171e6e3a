import json
import sys
from dataclasses import replace

import pytest
import torch

from attnhub import Spec, models
from attnhub.bench import clock, rounded, workloads
from attnhub.bench.measure import measure
from attnhub.bench.problem import Problem, _page_table
from attnhub.bench.race import jobs_to_compare
from attnhub.bench.workloads import Workload
from attnhub.conformance.criterion import LIMIT
from attnhub.core.spec import KEYWORDS
from attnhub.dispatch import registry
from tests.backends.emulators import nvidia
from tests.cli import planted

CPU = torch.device("cpu")
SPEC = Spec(q_heads=4, kv_heads=2, head_dim=32, value_dim=16, dtype=torch.float32, page_size=4)
TINY = Workload("tiny", SPEC, (1, 30, 9), (50, 30, 21))


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(clock, "_SECONDS", 0)


def results(data):
    return {(race["name"], result["backend"]): result for race in data["workloads"] for result in race["results"]}


@pytest.mark.parametrize(
    "mask", [{}, {"causal": False}, {"sliding_window": 7}, {"causal": False, "window_size": (3, 2)}], ids=str
)
def test_flop_and_bytes_count_what_the_mask_lets_through(mask):
    workload = replace(TINY, spec=replace(SPEC, **mask))
    left, right = (bound if bound >= 0 else 999 for bound in workload.spec.window)
    lens = list(zip(workload.q_lens, workload.kv_lens, strict=True))
    seen = [
        (b, p, j) for b, (q, n) in enumerate(lens) for p in range(n - q, n) for j in range(n) if -right <= p - j <= left
    ]
    assert workload.flop == len(seen) * 4 * 2 * (32 + 16)
    assert workload.bytes == (len({(b, j) for b, _, j in seen}) * 2 + 40 * 4) * (32 + 16) * 4


def test_every_keyword_of_the_spec_reaches_the_timed_call(monkeypatch):
    monkeypatch.setattr("attnhub.bench.problem.prefill", lambda *args, **options: options)
    spec = replace(SPEC, num_splits=3, batch_invariant=True, backend="torch")
    problem = Problem(replace(TINY, spec=spec), CPU)
    passed = problem.call("torch")(problem.tensors)
    assert {name: passed[name] for name in KEYWORDS} == {name: getattr(spec, name) for name in KEYWORDS}


def test_shared_and_absorbed_keys_count_once():
    by_name = {each.name: each for each in workloads.built_in(torch.bfloat16, small=False)}
    assert by_name["decode-prefix"].bytes == (8192 + 64 * 256) * 8 * 256 * 2 + 64 * 32 * 256 * 2
    assert by_name["decode-mla"].bytes == 64 * 4096 * 576 * 2 + 64 * 16 * 1088 * 2
    assert by_name["decode-prefix"].kind == "decode/shared"
    grouped = by_name["prefix-groups"]
    assert grouped.bytes == (sum(grouped.kv_lens) - 60 * 12_000) * 8 * 256 * 2 + 64 * 32 * 256 * 2
    assert len({tuple(row[: 12_000 // 16]) for row in _page_table(grouped)}) == 4


def test_the_built_in_workloads_promise_a_finite_cache_and_those_for_tuning_do_not():
    """Saved timings apply to calls that make no such promise."""
    assert all(each.spec.finite_cache for each in workloads.built_in(torch.bfloat16, small=False))
    assert not any(each.spec.finite_cache for each in workloads.by_kind(models.Layer("full", SPEC), small=True))


@pytest.mark.parametrize("small", [True, False])
def test_each_kind_s_workload_is_of_that_kind(small):
    made = list(workloads.by_kind(models.Layer("full", SPEC), small))
    assert len(made) == 7 and [each.name for each in made] == [f"full {each.kind}" for each in made]


@pytest.mark.parametrize("workload", workloads.built_in(torch.float32, small=True), ids=lambda each: each.name)
def test_the_check_passes_a_right_answer_to_each_workload_and_no_other(workload):
    problem = Problem(workload, CPU)
    assert all(x.float().isfinite().all() for x in problem.tensors)
    q, out = problem.tensors.q, problem.call("torch")(problem.tensors)
    assert problem.score(q, out) <= LIMIT
    out.view(-1, out.shape[-1])[-1] *= 1.01
    assert problem.score(q, out) > LIMIT


@pytest.mark.parametrize(
    "changes",
    [
        {"layout": "HND", "sinks": True, "sliding_window": 7},
        {"layout": "blocked", "alibi": True, "dtype": torch.bfloat16, "kv_dtype": torch.float8_e5m2},
        {"kv": "padded", "page_size": None, "softcap": 2, "scale": 1},
        {"kv": "ragged", "page_size": None, "causal": False, "window_size": (3, 2), "alibi": True},
        {"return_lse": True, "finite_cache": True},
    ],
    ids=str,
)
def test_any_layer_can_be_measured(register, changes):
    register(planted.Biased)
    workload = replace(TINY, spec=replace(SPEC, **changes))
    right, wrong = measure("torch", workload, CPU), measure("biased", workload, CPU)
    assert (right.status, right.graph, right.us == right.eager_us > 0) == ("ok", False, True)
    assert (wrong.status, wrong.us) == ("wrong", None)


def test_the_answer_is_checked_again_after_timing(register):
    register(planted.Forgetful)
    assert "to a later call" in measure("forgetful", TINY, CPU).detail


def test_copies_are_distinct_and_an_absorbed_v_stays_a_view():
    workload = replace(TINY, value_in_key=True)
    layers = Problem(workload, CPU).layers(3 * workload.bytes, 1 << 30)
    assert len({each.k.data_ptr() for each in layers}) == 3
    assert all(each.v.data_ptr() == each.k.data_ptr() for each in layers)


def test_faults_are_reported_and_never_win(run, register, tmp_path):
    register(planted.Sluggish, planted.Idle, planted.Fragile)
    names = ("decode-1x1k", "decode-mha", "decode-window")
    ran = run("bench", "--device", "cpu", "--json", *(f"--workload={name}" for name in names))
    data, found = ran.data, results(ran.data)
    assert ran.status == 1 and {backend for _, backend in found} == {"sluggish", "torch", "idle", "fragile"}
    assert [found[name, "idle"]["status"] for name in names] == ["wrong"] * 3
    assert [found[name, "fragile"]["status"] for name in names] == ["failed", "failed", "ok"]
    assert "signal 9" in found["decode-1x1k", "fragile"]["detail"]
    race, timed = data["workloads"][0], found["decode-1x1k", "torch"]
    assert (race["fastest"], race["automatic"]) == ("torch", "sluggish")
    floor = max(race["flop"] / data["matmul_tflops"], race["bytes"] / data["copy_tbps"]) / 1e6
    figures = race["flop"] / 1e6, race["bytes"] / 1e6, floor
    assert [timed[key] * timed["us"] for key in ("tflops", "tbps", "floor_share")] == pytest.approx(figures)

    (tmp_path / "times.json").write_text(ran.out)
    assert run("bench", "--from", tmp_path / "times.json", "--json").data == data
    shown = run("bench", "--from", tmp_path / "times.json")
    assert shown.status == 1 and "no kernel for [bold]this[/bold]" in shown.words and "sluggish *" in shown.words
    assert "cut down for a CPU" in shown.words
    assert max(map(len, shown.out.splitlines())) <= 80


def test_a_comparison_also_times_the_automatic_choice_as_an_engine_calls_it(run, register, tmp_path):
    register(planted.Sluggish)
    chosen = ("--workload=decode-1x1k", "--workload=prefill-ragged")
    ran = run("bench", "--device=cpu", "--compare", "--backend=torch", "--json", *chosen)
    assert ran.status == 0 and {backend for _, backend in results(ran.data)} == {"sluggish", "torch"}
    ways = [[(each["backend"], each["way"]) for each in entry["variants"]] for entry in ran.data["workloads"]]
    assert ways == [[("sluggish", "invariant")], [("sluggish", "engine"), ("sluggish", "invariant")]]
    (tmp_path / "times.json").write_text(ran.out)
    assert run("bench", "--from", tmp_path / "times.json", "--json").data == ran.data


@pytest.mark.parametrize("name", ["verify-4", "fp8-mixed", "prefix-groups"])
def test_an_engines_call_is_checked_like_any_other(register, name):
    register(planted.Biased)
    workload = next(each for each in workloads.built_in(torch.float32, small=True) if each.name == name)
    assert [measure(each, workload, CPU, "engine").status for each in ("torch", "biased")] == ["ok", "wrong"]


def test_flash_attn_3_joins_a_comparison_over_an_fp8_cache_and_is_checked(machine):
    nvidia.with_engine_flash_attn_3(machine, "vllm")
    spec = Spec(q_heads=4, kv_heads=2, head_dim=64, dtype=torch.bfloat16, kv_dtype=rounded.FP8, page_size=16)
    fp8, plain = replace(TINY, spec=spec), replace(TINY, spec=replace(spec, kv_dtype=spec.dtype))
    jobs = jobs_to_compare([fp8, plain], ["flash_attn_3"], CPU)
    assert [job.workload for job in jobs if job.backend is rounded.RoundedFlashAttn3] == [fp8]

    class Loud(rounded.RoundedFlashAttn3):
        def run(self, *arguments):
            return super().run(*arguments)[0].mul_(1.25), None

    for cls, status in ((rounded.RoundedFlashAttn3, "ok"), (Loud, "wrong")):
        registry.register_backend(cls)
        assert measure(cls.name, fp8, CPU).status == status
        registry.unregister(cls.name)


def test_a_workload_that_every_backend_refuses_says_why(run, register):
    class Narrow(planted.Idle):
        name, rows = "narrow", (replace(planted.Idle.rows[0], head_dims=(64,)),)

    register(Narrow)
    ran = run("bench", "--device=cpu", "--backend=narrow", "--workload=mixed")
    assert ran.status == 0 and "narrow mixed: head_dim 128 is not supported" in ran.words


def test_a_hang_is_reported(run, register):
    register(planted.Stuck)
    ran = run("bench", "--device=cpu", "--backend=stuck", "--workload=decode-1x1k", "--timeout=1")
    assert ran.status == 1 and "hung: no answer within 1 s" in ran.words


def test_a_model_s_layers_are_timed(run, config):
    path = config(model_type="gpt_oss", num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    ran = run("bench", "--device=cpu", "--model", path, "--workload", "* decode/small", "--json")
    assert ran.status == 0 and [(race["name"], race["fastest"]) for race in ran.data["workloads"]] == [
        ("sliding decode/small", "torch"),
        ("full decode/small", "torch"),
    ]
    assert ran.data["workloads"][0]["shape"].startswith("4/2 heads of 16, bfloat16, pages of 16, window 128, sinks;")


@pytest.fixture
def saved(tmp_path):
    """Write results in format 1, with made-up figures."""

    def result(backend, status, us):
        return {"backend": backend, "status": status, "detail": "", "score": 1, "us": us, "eager_us": us, "graph": True}

    def write(**changes):
        entries = [result("triton", "ok", 100), result("$\\odd{$", "ok", 125), result("cudnn", "refused", None)]
        race = {"name": "mixed", "kind": "mixed/large", "shape": "", "flop": 9e9, "bytes": 1e8, "floor_us": 50}
        data = {
            "format": 1,
            "device": "<GPU>",
            "dtype": "bfloat16",
            "versions": {},
            "copy_tbps": 2,
            "matmul_tflops": 500,
        }
        data["workloads"] = [race | {"automatic": "triton", "results": entries} | changes.pop("race", {})]
        (tmp_path / "times.json").write_text(json.dumps(data | changes))
        return tmp_path / "times.json"

    return write


def test_saved_results_are_shown_and_drawn(run, saved, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ran = run("bench", "--from", saved(), "--plot", tmp_path / "times.svg")
    assert ran.status == 0 and "mixed triton * 100 90.0 1.00 50%" in ran.words and "cudnn" not in ran.words
    picture = (tmp_path / "times.svg").read_text(encoding="utf-8")
    assert "1.25\N{MULTIPLICATION SIGN} $\\odd{$" in picture and "&lt;GPU&gt;" in picture and "cudnn" not in picture


def test_a_comparison_gives_ratios_and_their_means(run, saved):
    data = json.loads(saved().read_text())
    first = data["workloads"][0]
    ours, theirs, _ = first["results"]
    variants = [ours | {"way": "engine", "us": 250}, ours | {"way": "invariant", "us": 110}]
    shared = first | {"name": "prefix", "shares": True, "results": [ours, theirs | {"us": 500}], "variants": variants}
    ran = run("bench", "--compare", "--from", saved(workloads=[first, shared]))
    assert "mixed 50.0 $\\odd{$ 125 100 1.25 - - prefix 50.0 $\\odd{$ 500 100 5.00 2.00 1.10" in ran.words
    assert "all 2: 2.50, and 1.58 with" in ran.words and "the 1 with no shared prefix: 1.25" in ran.words

    shared["variants"] = [ours | {"way": "engine", "status": "wrong", "detail": "off"}]
    ran = run("bench", "--compare", "--from", saved(workloads=[shared]))
    assert ran.status == 1 and "triton, engine prefix: off" in ran.words


def test_a_plot_without_matplotlib_is_refused_before_measuring(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    ran = run("bench", "--plot", tmp_path / "times.png")
    assert ran.status == 2 and "pip install matplotlib" in ran.err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2}, "format 2"),
        ({"workloads": [{}]}, "the key name"),
        ({"race": {"floor_us": 0}}, "0 is no positive"),
    ],
)
def test_other_files_are_refused(run, saved, changes, cause):
    ran = run("bench", "--from", saved(**changes))
    assert ran.status == 2 and cause in ran.err


@pytest.mark.gpu
def test_a_backend_that_cannot_be_captured_is_timed_eagerly(run, register):
    register(planted.Waiting, planted.Synchronising)
    backends = ("triton", "waiting", "synchronising")
    ran = run(
        "bench", "--json", "--workload=decode-1x1k", "--workload=decode-mha", *(f"--backend={b}" for b in backends)
    )
    assert ran.status == 0, ran.out
    for (_, backend), result in results(ran.data).items():
        assert (result["status"], result["graph"]) == ("ok", backend == "triton")
