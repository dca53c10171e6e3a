"""Automatic selection tries an outside backend before it trusts it."""

import contextlib
import dataclasses
import importlib
import json
import os
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import attnhub
from attnhub.backends.torch import TorchBackend
from attnhub.backends.triton import TritonBackend
from attnhub.conformance.cases.cache_case import MergeCase, RopePaddedCase, RopeWriteCase, WriteCase
from attnhub.conformance.cases.inputs import build
from attnhub.conformance.run import cache_checks, first_use
from attnhub.conformance.run.outcome import Judge
from attnhub.core import hardware
from attnhub.core.tensors import CacheGeometry
from attnhub.dispatch import select, timings, trust, verdicts
from attnhub.testing import Case
from tests.conformance import planted

CPU = torch.device("cpu")
CASE = Case(head_dim=32)


def call(case=CASE, backend=None):
    """Make a call, which must be right."""
    inputs = build(case, CPU)
    Judge().attention(inputs.attend(backend), inputs.q, inputs.expected, case.return_lse)


def standing(name, case=CASE):
    return next(each for each in attnhub.explain(case.spec, "cpu").candidates if each.name == name)


@pytest.fixture
def counted(register):
    class Counted(planted.Honest):
        name = "counted"
        runs = 0

        def run(self, *arguments):
            Counted.runs += 1
            return super().run(*arguments)

    register(Counted)
    return Counted


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("reads_page_tails", {}),
        ("reads_page_tails", {"call": "decode"}),
        ("drops_softcap", {"softcap": 50.0}),
        ("drops_softcap", {"softcap": 50.0, "call": "decode"}),
        ("lse_in_base_2", {"return_lse": True}),
        ("lse_0_when_empty", {"return_lse": True}),
        ("top_left_mask", {}),
        ("window_one_short", {"sliding_window": 4096}),
        ("pads_head_groups", {"q_heads": 6}),
        ("assumes_last_stride", {"storage": "stepped"}),
    ],
)
def test_a_wrong_backend_gives_one_warning_and_the_next_is_taken(register, name, fields):
    register(planted.WRONG[name][0])
    with pytest.warns(RuntimeWarning, match=f"{name} failed its first-use check") as caught:
        call(CASE.but(**fields))
        call(CASE.but(**fields, dtype=torch.float16))
    assert len(caught) == 1


def test_the_verdict_is_about_that_spec_and_a_named_backend_is_never_replaced(register):
    register(planted.DropsSoftcap)
    capped = CASE.but(softcap=2.0)
    with pytest.warns(RuntimeWarning):
        assert attnhub.explain(capped.spec, "cpu").backend == attnhub.Plan(capped.spec, "cpu").backend == "torch"
    assert "attnhub verify --backend drops_softcap" in standing("drops_softcap", capped).remedy
    assert attnhub.Plan(CASE.spec, "cpu").backend == "drops_softcap"
    assert attnhub.Plan(dataclasses.replace(capped.spec, backend="drops_softcap"), "cpu").backend == "drops_softcap"


@pytest.mark.parametrize("method", ["__init__", "update", "run"])
def test_a_library_that_fails_late_is_passed_over(register, method):
    def broken(*arguments):
        raise OSError("libfast.so: undefined symbol")

    register(type("Late", (planted.Honest,), {"name": "late", method: broken}))
    with pytest.warns(RuntimeWarning, match="undefined symbol"):
        call()
    assert "undefined symbol" in standing("late").reason


def test_running_out_of_memory_is_no_lasting_verdict(register):
    class Cramped(planted.Honest):
        name = "cramped"
        room = False

        def update(self, step):
            if not self.room:
                raise torch.OutOfMemoryError("out of memory")
            super().update(step)

    register(Cramped)
    with pytest.warns(RuntimeWarning, match="could not be checked"):
        call()
    Cramped.room = True
    verdicts.reload()
    assert standing("cramped").chosen


def test_a_fake_tensor_mode_is_no_lasting_verdict(counted):
    with pytest.warns(RuntimeWarning, match="could not be checked"), torch._subclasses.FakeTensorMode():
        attnhub.explain(CASE.spec, "cpu")
    verdicts.reload()
    assert standing("counted").chosen


def test_a_pass_is_remembered_until_a_library_changes(counted, monkeypatch):
    call()
    assert counted.runs == 3
    verdicts.reload()
    call()
    assert counted.runs == 4
    monkeypatch.setattr("torch.__version__", "99")
    verdicts.reload()
    call()
    assert counted.runs == 7


def test_the_callers_state_is_left_alone(counted):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]

    before = states()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert attnhub.Plan(CASE.but(dtype=torch.float32).spec, "cpu").backend == "counted"
    assert counted.runs and states() == before


def test_another_threads_random_numbers_are_not_repeated(register):
    drawn = []

    def draw():
        drawn.append((torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()))

    class Slow(planted.Honest):
        name = "slow"

        def run(self, *arguments):
            other = threading.Thread(target=draw)
            other.start()
            other.join()
            return super().run(*arguments)

    register(Slow)
    assert attnhub.Plan(CASE.spec, "cpu").backend == "slow" and drawn
    draw()
    assert [len(set(numbers)) for numbers in zip(*drawn, strict=True)] == [len(drawn)] * 3


def test_sync_debug_mode_is_not_changed_while_other_threads_run(counted, monkeypatch):
    changes = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", changes.append)
    usage = select.default_usage(CASE.spec, hardware.detect(CPU))
    with ThreadPoolExecutor(1) as pool:
        check = pool.submit(first_use.attention, "counted", torch.device("cuda"), CASE.spec, usage, counted.rows[0])
    outcome = check.result()[1]
    assert (changes, outcome.status) == ([], "skipped") and "sync debug mode" in outcome.detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton's interpreter is off")
@pytest.mark.parametrize(
    ("arch", "version", "checked"), [("sm90", "3.6", False), ("sm90", "3.7", True), ("gfx942", "3.6", True)]
)
def test_our_own_kernels_are_checked_where_they_are_not_proven(home, machine, monkeypatch, arch, version, checked):
    monkeypatch.setattr("attnhub.kernels.compat.RELEASE", version)
    machine.become(arch)
    monkeypatch.setattr(TritonBackend, "bind", lambda *arguments: lambda q, k, v, out, extras: (out.zero_(), None))
    with pytest.warns(RuntimeWarning, match="triton failed") if checked else contextlib.nullcontext():
        assert attnhub.Plan(CASE.spec, "cpu").backend == ("torch" if checked else "triton")


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_our_own_kernels_pass_it(triton_device, phase, cuda_graph):
    spec = Case(call=phase, sliding_window=64, softcap=30.0).spec
    usage = select.default_usage(spec, hardware.detect(triton_device))._replace(cuda_graph=cuda_graph)
    assert first_use.attention("triton", triton_device, spec, usage, TritonBackend.rows[0])[1].status == "passed"


def test_it_can_be_switched_off(counted, monkeypatch):
    monkeypatch.setenv("ATTNHUB_FIRST_USE", "0")
    assert (attnhub.Plan(CASE.spec, "cpu").backend, counted.runs) == ("counted", 0)


def test_during_capture_nothing_is_checked_and_nothing_unchecked_is_trusted(counted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "capturing", lambda device: True)
        assert (attnhub.Plan(CASE.spec, "cpu").backend, counted.runs) == ("torch", 0)
    assert attnhub.Plan(CASE.spec, "cpu").backend == "counted"


@pytest.mark.gpu
def test_a_real_capture_takes_a_trusted_backend(counted):
    inputs = build(CASE.but(call="decode", meta="device"), torch.device("cuda", 0))
    counted.rows = (dataclasses.replace(counted.rows[0], features=("causal", "cuda_graph"), needs=()),)
    inputs.attend("triton")
    batch, graph = inputs.batch(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = inputs.attend(None, batch)
    graph.replay()
    Judge().attention(out, inputs.q, inputs.expected, False)
    assert counted.runs == 0


def test_a_cached_choice_still_heeds_objections_to_the_cache(register):
    class Picky(planted.Honest):
        name = "picky"

        @classmethod
        def refuse_cache(cls, spec, row, k, v):
            return None if k.is_contiguous() else select.Refusal("needs contiguous K")

    register(Picky)
    on = hardware.detect(CPU)
    request = select.Request(CASE.spec, on, CPU, select.default_usage(CASE.spec, on))
    dense, gapped = (build(CASE.but(storage=how), CPU) for how in ("plain", "halves"))
    chosen = [
        select.choose(request, CacheGeometry.of(x.k, x.v)).backend.name for x in (gapped, gapped, dense, dense, gapped)
    ]
    assert chosen == ["torch", "torch", "picky", "picky", "torch"]


def test_timings_reorder_the_choice_but_never_admit_a_wrong_backend(register):
    register(planted.Honest, planted.TopLeft)

    def tune(*names):
        measured = [
            timings.Timing(name, 1.0 + at, select.registry.probe(select.named_backend(name)).versions)
            for at, name in enumerate(names)
        ]
        timings.save(hardware.detect(CPU), {(timings.layer_key(CASE.spec), "prefill/large"): measured})

    tune("torch", "honest")
    assert "measured fastest by attnhub tune" in standing("torch").reason
    assert standing("honest").reason == "could run this, but torch measured faster"
    tune("top_left_mask", "reference", "torch", "honest")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert attnhub.Plan(CASE.spec, "cpu").backend == "torch"


_PLUGIN = """
from tests.conformance.planted import ReadsPageTails

class Speedy(ReadsPageTails):
    name = "speedy"
    rank = 1000
"""
_USER = """
import json, attnhub
from tests.dispatch.test_first_use import CASE, call
call()
print(json.dumps([attnhub.available_backends("cpu")[0], str(attnhub.explain(CASE.spec, "cpu"))]))
"""


def test_a_wrong_plugin_that_ranks_first_never_answers(home, tmp_path):
    site = tmp_path / "site"
    (info := site / "speedy-1.0.dist-info").mkdir(parents=True)
    (site / "speedy.py").write_text(_PLUGIN)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: speedy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[attnhub.backends]\nspeedy = speedy:Speedy\n")
    path = os.pathsep.join([str(site), str(Path(__file__).parents[2]), *sys.path])
    for warned in (1, 0):  # The second process finds the verdict saved.
        command, environment = [sys.executable, "-c", _USER], os.environ | {"PYTHONPATH": path}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        first, explanation = json.loads(done.stdout)
        assert first == "speedy" and explanation.startswith("torch on")
        assert "speedy: failed its first-use check here (this spec): the output holds NaN" in explanation
        assert done.stderr.count("taking another backend") == warned
    assert "speedy 1.0" in (home / "verdicts.json").read_text()


def test_a_saved_pass_does_not_outlive_a_change_to_the_source(machine):
    def runs_in_a_new_process(source):
        (machine.site / "edited.py").write_text(source)
        sys.modules.pop("edited", None)
        importlib.invalidate_caches()
        cls = attnhub.register_backend(importlib.import_module("edited").Edited)
        verdicts.reload()
        assert attnhub.Plan(CASE.spec, "cpu").backend == "edited"
        select.registry.unregister("edited")
        return len(cls.steps)

    source = (
        "from tests.conformance.planted import Honest\n"
        "class Edited(Honest):\n"
        "    name, steps = 'edited', []\n"
        "    def update(self, step): self.steps.append(super().update(step))\n"
    )
    assert [runs_in_a_new_process(text) for text in (source, source, source + "TILE = 64\n")] == [2, 0, 2]
    del sys.modules["edited"]


def test_tritons_passes_depend_on_every_file_of_its_kernels(monkeypatch):
    before, read = trust.source_digest.__wrapped__(TritonBackend), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == "consumer.py"))
    assert trust.source_digest.__wrapped__(TritonBackend) != before


def test_a_pass_by_one_kernel_does_not_count_for_another(counted, monkeypatch):
    for kernel, runs in (("tuned", 2), ("tuned", 2), ("fallback", 4)):
        monkeypatch.setattr(counted, "_unproven_kernels", lambda *arguments, name=kernel: (name,))
        verdicts.reload()
        assert (attnhub.Plan(CASE.spec, "cpu").backend, counted.runs) == ("counted", runs)


def test_torch_is_checked_on_hardware_where_it_has_never_run(home, machine, monkeypatch):
    monkeypatch.setattr(TorchBackend, "run", lambda self, q, k, v, out, extras: (out.zero_(), None))
    assert attnhub.Plan(CASE.spec, "cpu").backend == "torch"
    machine.become("ascend910b")
    with pytest.warns(RuntimeWarning), pytest.raises(attnhub.Unsupported, match="torch: failed its first-use check"):
        attnhub.Plan(CASE.spec, "cpu")


def test_torch_still_runs_when_its_check_cannot(home, machine, monkeypatch):
    machine.become("ascend910b")
    monkeypatch.setattr(hardware, "capturing", lambda device: True)
    assert attnhub.Plan(CASE.spec, "cpu").backend == "torch"


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton's interpreter is off")
@pytest.mark.parametrize(
    "case", [WriteCase(layout="blocked"), RopeWriteCase(), RopePaddedCase(groups=3), MergeCase()], ids=str
)
@pytest.mark.parametrize("broken", [False, True])
def test_cache_kernels_are_checked_where_they_have_never_run(machine, home, monkeypatch, case, broken):
    machine.become("gfx942")
    if broken:
        monkeypatch.setattr(TritonBackend, "bind_cache_op", lambda op, call: lambda call: None)
    with pytest.warns(RuntimeWarning, match="triton failed") if broken else contextlib.nullcontext():
        cache_checks.check(Judge(), None, case, CPU)
    assert f"by {case.tag} at" in (home / "verdicts.json").read_text()
    assert len(trust.record(TritonBackend, hardware.detect(CPU)).failures) == broken
