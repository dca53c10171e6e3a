import pytest
import torch

import attnhub
from tests.cli import planted
from tests.models.test_models import DEEPSEEK


def reasons(answer):
    return {candidate["name"]: candidate for candidate in answer["candidates"]}


def test_flags_give_the_library_s_own_answer(run):
    flags = (
        "--q-heads 12 --kv-heads 4 --head-dim 80 --dtype fp16 --kv-dtype fp8 --page-size 1 --layout HND --softcap 30"
    )
    [layer] = run("explain", "--json", "--sinks", "--no-causal", "--attention-chunk", 64, *flags.split()).data["layers"]
    shape = {"q_heads": 12, "kv_heads": 4, "head_dim": 80, "page_size": 1, "layout": "HND", "softcap": 30.0}
    shape |= {"sinks": True, "causal": False, "value_dim": 80, "attention_chunk": 64}
    assert layer["spec"].items() >= (shape | {"dtype": "float16", "kv_dtype": "float8_e4m3fn"}).items()
    for phase, queries in (("prefill", None), ("decode", 1)):
        spec = attnhub.Spec(dtype=torch.float16, kv_dtype=torch.float8_e4m3fn, max_q_len=queries, **shape)
        answer = attnhub.explain(spec)
        assert layer[phase] == {"backend": answer.backend, "candidates": list(map(vars, answer.candidates))}


@pytest.mark.parametrize(
    ("target", "page_size", "able", "unable"),
    [
        ("sm80", 16, "triton", "aiter"),
        ("sm100", 16, "triton", "npu"),
        ("gfx942", 16, "aiter", "cudnn"),
        ("ascend910b", 128, "npu", "triton"),
    ],
)
def test_absent_hardware_is_answered_from_the_declarations(run, target, page_size, able, unable):
    ran = run("explain", "--json", "--target", target, "--page-size", page_size, "--finite-cache")
    assert (ran.status, ran.data["hardware"]["present"]) == (0, False)
    for phase in ("prefill", "decode"):
        found = reasons(ran.data["layers"][0][phase])
        assert found[able]["reason"].startswith(("chosen", "could run this"))
        assert f"not on {target}" in found[unable]["reason"]
        assert all(each["remedy"] for each in found.values() if not each["chosen"])


def test_each_kind_of_layer_is_answered(run, config):
    path = config(model_type="gemma2", head_dim=256, sliding_window=4096, attn_logit_softcapping=50.0)
    ran = run("explain", "--model", path.parent, "--target", "ascend910b")
    assert "sliding (16 layers): 32/8 heads of 256, bfloat16, pages of 16, window 4096, softcap 50" in ran.words
    assert "full (16 layers)" in ran.words and "does not support softcap with tanh" in ran.words
    assert ran.words.count("prefill -> torch, decode -> torch") == 2


def test_mla_is_expanded_for_prefill_and_absorbed_for_decode(run, config):
    flags = ("--page-size", 64, "--dtype", "float16", "--target", "sm90", "--json")
    expanded, absorbed = run("explain", "--model", config(**DEEPSEEK), *flags).data["layers"]
    assert "use value_dim equal to head_dim" in reasons(expanded["prefill"])["xformers"]["remedy"]
    assert (expanded["decode"], absorbed["prefill"]) == (None, None)
    assert expanded["prefill"]["backend"] and absorbed["decode"]["backend"]
    assert (expanded["spec"]["kv"], absorbed["spec"]["page_size"], absorbed["spec"]["dtype"]) == (
        "ragged",
        64,
        "float16",
    )


def test_a_call_that_nothing_runs_is_status_1(run):
    ran = run("explain", "--target", "gfx942", "--backend", "aiter", "--dtype", "float32")
    assert ran.status == 1 and "prefill -> none" in ran.words
    assert "dtype float32 is not supported (remedy: use dtype float16, bfloat16" in ran.words


def test_a_plugin_s_rank_counts(run, register):
    register(planted.Sluggish)
    assert "torch could run this, but sluggish ranks higher" in run("explain", "--device", "cpu").words


def test_an_unusable_config_is_status_2_with_the_key(run, config):
    ran = run("explain", "--json", "--model", config(num_attention_heads=...))
    assert ran.status == 2 and "num_attention_heads" in ran.err and "num_attention_heads" in ran.data["error"]


@pytest.mark.parametrize(
    ("arch", "options", "words"),
    [
        ("sm90", {}, "named: sm90_prefill, the Gluon kernel for Hopper"),
        ("sm90", {"max_q_len": 4}, "named: portable_decode, the portable decode kernel"),
        ("sm90", {"max_q_len": 5, "q_heads": 128}, "named: sm90_decode, the Gluon kernel for drafts with large groups"),
        ("sm90", {"head_dim": 512, "k_scale": 0.5}, "named: sm90_wide_prefill, the Gluon kernel for heads above 256"),
        ("sm90", {"head_dim": 512, "kv_dtype": torch.float8_e5m2}, "not sm90_wide_prefill: it takes 16-bit caches"),
        ("sm100", {}, "(run only on sm90 with Triton 3.6, 3.8, 3.9); not sm90_prefill: it is for sm90 only"),
    ],
)
def test_explain_names_the_kernel_and_says_why_gluon_is_not_used(machine, arch, options, words):
    machine.become(arch)
    shape = {"q_heads": 8, "kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16, "kv": "ragged", "backend": "triton"}
    assert words in attnhub.explain(attnhub.Spec(**shape | options), "cpu").candidates[0].reason
