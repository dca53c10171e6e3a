"""What the commands do with a model that attnhub cannot run, or cannot read."""

import sys

import pytest

from tests.models.test_models import DEEPSEEK


@pytest.fixture(autouse=True)
def _without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


COMPRESSED = {"compress_ratios": [0, 128], "sliding_window": 8}


def test_a_layer_that_cannot_run_is_status_1(run, config):
    ran = run("explain", "--json", "--model", config(**COMPRESSED))
    backends = {each["name"]: each["decode"]["backend"] for each in ran.data["layers"]}
    assert (ran.status, backends) == (1, {"sliding": "torch", "compressed sliding": None})
    assert "which attnhub cannot run. prefill -> none" in run("explain", "--model", config(**COMPRESSED)).words


def test_a_layer_that_chooses_its_keys_gets_a_backend_of_sparse(run, config):
    flags = ("explain", "--json", "--model", config(**DEEPSEEK, index_topk=2048), "--target", "sm90")
    ran = run(*flags)
    answer = ran.data["layers"][1]["decode"]
    reasons = {each["name"]: each["reason"] for each in answer["candidates"]}
    assert (ran.status, answer["backend"], reasons["flashinfer"]) == (0, "triton", "has no sparse attention")
    assert reasons["torch"] == "could run this, but triton ranks higher"
    assert run(*flags, "--backend", "torch").data["layers"][1]["decode"]["backend"] == "torch"
    assert run(*flags, "--backend", "flashinfer").status == run(*flags, "--sliding-window", 8).status == 1


def test_commands_that_run_layers_leave_out_those_that_cannot(run, config):
    path = config(num_attention_heads=1, num_key_value_heads=1, head_dim=16, **COMPRESSED)
    ran = run("bench", "--device=cpu", "--backend=torch", "--model", path, "--workload", "* decode/small", "--json")
    assert (ran.status, [race["name"] for race in ran.data["workloads"]]) == (1, ["sliding decode/small"])
    assert "Left out, compressed sliding" in ran.err
    for command in ("verify", "tune"):
        ran = run(command, "--model", config(relative_attention=True))
        assert ran.status == 2 and "none of its layers can run" in ran.err


def test_a_head_too_large_is_given_at_its_size(run, config):
    path = config(**DEEPSEEK | {"kv_lora_rank": 1024})
    ran = run("explain", "--json", "--model", path)
    expanded, absorbed = ran.data["layers"]
    assert (ran.status, expanded["prefill"]["backend"], absorbed["decode"]["backend"]) == (1, "torch", None)
    assert (absorbed["spec"]["head_dim"], absorbed["spec"]["value_dim"]) == (1088, 1024)
    assert "128/1 heads of 1088 (V 1024)" in run("explain", "--model", path).words
    assert run("explain", "--model", path, "--head-dim", 576, "--value-dim", 512).status == 0


@pytest.mark.parametrize("keys", [{"attention_dilation": 2}, {"num_attention_heads": ..., "attention_width": 2}])
def test_flags_stand_in_for_keys_that_are_not_understood(run, config, keys):
    path, name = config(**keys), list(keys)[-1]
    ran = run("explain", "--model", path, "--q-heads", 16)
    assert ran.status == 2 and (name in ran.err or "num_attention_heads is missing" in ran.err)
    flags = ("explain", "--model", path, "--q-heads", 16, "--kv-heads", 2, "--head-dim", 64)
    ran, said = run(*flags, "--json"), f"assumed not to matter: {name}."
    assert ran.status == 0 and said in ran.data["notes"][0] and said in run(*flags).words
    assert [(each["count"], each["spec"]["kv_heads"]) for each in ran.data["layers"]] == [(32, 2)]
