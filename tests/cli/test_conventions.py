"""What holds for every command, and `info`."""

import io
import json
import os
import runpy
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest

import attnhub
from attnhub.cli import info, main, output
from attnhub.core.support import FEATURES
from attnhub.dispatch import registry
from tests.cli import planted

ROOT = Path(__file__).parents[2]


def test_json_is_alone_on_standard_output_of_a_real_process():
    script = (
        "import runpy, attnhub; from tests.cli import planted; attnhub.register_backend(planted.Noisy); "
        "planted.print_at_exit(); runpy.run_module('attnhub', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "info", "--json", "--device", "cpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "libfoo.so" in next(b for b in json.loads(done.stdout)["backends"] if "noisy" in b["name"])["reason"]
    for noise in ("from Python", "from a descriptor", "from C", "at exit"):
        assert noise in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frobnicate", "frobnicate"),
        ("info --colour", "--colour"),
        ("info --device toaster", "toaster"),
        ("info --device cuda:99", "cuda:99"),
        ("info --backend flush", "flush"),
        ("explain --target sm", "sm80"),
        ("explain --target sm80 --device cpu", "at most one"),
        ("explain --q-heads many", "--q-heads"),
        ("explain --q-heads 7 --kv-heads 2", "--q-heads"),
        ("explain --head-dim 0", "--head-dim"),
        ("explain --softcap nan", "--softcap"),
        ("explain --dtype int8", "--dtype"),
        ("explain --kv ragged --page-size 16", "--page-size"),
        ("explain --backend flush", "flush"),
        ("explain --model /no/such/config.json", "does not exist"),
        ("bench --workload decode-nothing", "decode-chat"),
        ("bench --backend npu --device cpu", "ascend910b"),
        ("bench --plot times.txt", ".png"),
        ("bench --plot /no/such/folder/times.png", "--plot"),
        ("bench --from /no/such/times.json", "cannot be read"),
        ("bench --from times.json --backend torch", "--from"),
        ("bench --device meta", "meta"),
        ("tune --timeout 0", "--timeout"),
        ("tune --backend flush", "flush"),
    ],
)
def test_bad_usage_is_status_2_and_names_the_cause(run, arguments, cause):
    plain, as_json = run(*arguments.split()), run(*arguments.split(), "--json")
    assert (plain.status, plain.out, as_json.status) == (2, "", 2)
    assert cause in plain.err and "Traceback" not in plain.err
    assert cause in as_json.data["error"]


def test_a_fault_of_our_own_still_gives_json(run, monkeypatch):
    monkeypatch.setattr(info, "_device", lambda device: 1 / 0)
    ran = run("info", "--json")
    assert (ran.status, ran.data) == (1, {"error": "ZeroDivisionError: division by zero"})


def test_help_and_version(run):
    assert run("--version").out == f"attnhub {attnhub.__version__}\n"
    assert run().status == 2
    for command in ("info", "explain", "verify", "bench", "tune"):
        assert command in run("--help").out
        assert "--json" in run(command, "--help").out


def test_json_has_no_nan():
    assert json.loads(output.as_json({"scores": (1.5, float("nan"), float("inf"))})) == {"scores": [1.5, None, None]}


@pytest.mark.parametrize("arguments", ["info", "info --backend aiter", "explain", "explain --target gfx942 --alibi"])
def test_piped_output_is_plain_and_fits_80_columns(run, arguments):
    ran = run(*arguments.split())
    assert ran.status == 0 and "\x1b" not in ran.out and "\N{HORIZONTAL ELLIPSIS}" not in ran.out
    assert all(len(line) <= 80 and line == line.rstrip() for line in ran.out.splitlines())


@pytest.mark.parametrize("command", ["info", "explain"])
def test_text_from_outside_stays_text(run, register, command):
    register(planted.Noisy)
    words = run(command, "--device", "cpu").words
    assert "[red]noisy[/red]" in words and "libfoo.so[/bold] is ?[2Jmissing" in words


def test_output_survives_an_ascii_stream(register, monkeypatch):
    register(planted.Noisy)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["info", "--device", "cpu"]) == 0
    assert b":smile: [/]" in sys.stdout.buffer.getvalue()


def test_info_gives_every_backend_s_state(run):
    data = run("info", "--json", "--device", "cpu").data
    assert data["devices"][-1]["device"] == "cpu"
    states = {state["name"]: state for state in data["backends"]}
    assert states.keys() == registry.backends().keys()
    assert [name for name in states if states[name]["available"]] == attnhub.available_backends("cpu")
    assert all(bool(state["reason"]) != state["available"] for state in states.values())
    assert states["torch"]["versions"] == {"torch": data["versions"]["torch"]}
    assert states["torch"]["rows"][0]["head_dims"] == {"min": 1, "max": 1024, "step": 1}
    assert states["aiter"]["reason"] == "runs on gfx90a or gfx942 or gfx950, not on cpu"
    for name in ("aiter", "npu", "flash_attn_npu"):
        assert "contract-tested, never run on the hardware" in states[name]["evidence"]


def test_info_says_who_has_sparse(run):
    states = run("info", "--json", "--device", "cpu").data["backends"]
    assert {state["name"] for state in states if state["sparse_rows"]} == {"triton", "flash_mla", "torch", "reference"}
    words = run("info", "--device", "cpu", "--backend", "torch").words
    assert "also: sparse, write_kv" in words and "torch, sparse" in words


def test_info_lists_a_plugin_that_does_not_load(run, machine):
    machine.install("torn", "1.0", "torn", "raise OSError('wrong CUDA build')", "torn = torn:Backend")
    state = run("info", "--json").data["backends"][-1]
    assert (state["name"], state["available"]) == ("torn", False) and "wrong CUDA build" in state["reason"]


def test_the_matrix_follows_the_rows(run, register):
    def row(**more):
        return attnhub.Support(platforms=("cpu",), head_dims=(64,), **more)

    class Two(attnhub.Backend):
        name = "two"
        rows = (row(kv=("ragged",), features=("causal", "alibi")), row(kv=("ragged", "paged"), layouts=("HND",)))

    register(Two)
    lines = [line.split()[1:] for line in run("info", "--device", "cpu").out.splitlines() if line.startswith("two ")]
    assert lines[0] == ["yes", "-", "-", "some", "-", "yes", "yes", "-", "-"]
    offered = {name: cell for name, cell in zip(FEATURES, chain(*lines[1:]), strict=True) if cell != "-"}
    assert offered == {"causal": "yes", "alibi": "some"}
    assert "paged (HND; page size from 1)" in run("info", "--backend", "two").words


def test_the_matrix_breaks_no_word_at_80_columns(run):
    shown = run("info", "--device", "cpu").out.partition("\nCapabilities\n")[2].split()
    assert set(shown) >= {word for feature in FEATURES for word in feature.split("_")}
    assert all(shown.count(name) == shown.count("torch") for name in registry.backends())


def test_the_capability_table_in_the_docs_is_current():
    generate = runpy.run_path(os.fspath(ROOT / "docs" / "generate.py"))
    stale = generate["PAGE"].read_text(encoding="utf-8") != generate["current"]()
    assert not stale, "docs/backends.md is stale: run `python docs/generate.py`"
