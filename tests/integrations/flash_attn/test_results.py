"""Every argument against the oracle, by each way that a call can take."""

import inspect
import math

import pytest
import torch

from attnhub import Unsupported
from attnhub.integrations import flash_attn
from tests.integrations.flash_attn.cases import FUNCTIONS, decode_step, dense, drawn, plain, prompts

SEEDS = range(40)


@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_calls_match_the_oracle(device, seed):
    """The second call finds its layer bound. On a GPU the sequences are long enough to be split."""
    case = drawn(seed, device, longest=40 if device.type == "cpu" else 1500)
    case.check()
    case.check()


def test_the_seeds_draw_every_argument():
    for function in FUNCTIONS:
        cases = [case for seed in SEEDS if (case := drawn(seed, "cpu")).function == function]
        names = set(inspect.signature(getattr(flash_attn, function)).parameters) - {"dropout_p"}
        assert {name for case in cases for name in case.arguments} == names


def test_many_more_seeded_calls_match_on_the_torch_backend(device, monkeypatch):
    monkeypatch.setenv("ATTNHUB_BACKEND", "torch")
    for seed in range(40, 240):
        drawn(seed, device).check()


def test_lengths_on_the_device_reach_any_backend(device, device_lengths, monkeypatch):
    monkeypatch.setenv("ATTNHUB_BACKEND", "torch")
    for seed in SEEDS:
        case = drawn(seed, device)
        case.check()
        case.check()


@pytest.mark.parametrize("seed", range(12))
def test_seeded_calls_match_on_our_kernels(triton_device, resident, seed):
    drawn(seed, triton_device).check()


def test_a_query_with_no_key_gives_zero_and_an_infinite_lse(device):
    q, k = plain(device).floats(1, 5, 2, 64), plain(device).floats(1, 2, 1, 64)
    out, lse, _ = flash_attn.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert not out[0, :3].any() and out[0, 3:].all()
    assert (lse[0, :, :3] == math.inf).all() and lse[0, :, 3:].isfinite().all()
    out, lse, _ = flash_attn.flash_attn_func(q, k[:, :0], k[:, :0], return_attn_probs=True)
    assert not out.any() and (lse == math.inf).all()


def test_calls_with_no_query_return_nothing_and_still_append(device):
    a = dense(device).arguments
    assert flash_attn.flash_attn_func(a["q"][:0], a["k"][:0], a["v"][:0]).shape == (0, 10, 2, 64)
    step = decode_step(device)
    step.arguments["q"] = step.arguments["q"][:, :0]
    assert step().shape == (2, 0, 2, 64)
    assert torch.equal(step.arguments["v_cache"][4, 5], step.arguments["v"][0, 0])


def test_options_may_be_tensors_lists_and_ints(device):
    """flash-attn's own tests pass the window as a tensor."""
    right = prompts(device, window_size=(3, 0), softmax_scale=0.5, softcap=2.0)()
    loose = {"softmax_scale": torch.tensor(0.5), "softcap": 2, "causal": 1, "max_seqlen_q": torch.tensor(24)}
    for window in (torch.tensor([3, 0]), [3, -7]):
        assert torch.equal(prompts(device, window_size=window, **loose)(), right)


def test_max_seqlen_k_changes_no_result(device):
    """A graph keeps the value that it was captured with."""
    prompts(device, max_seqlen_k=1).check()


def test_the_packed_functions_give_what_the_others_do(device):
    qkv, cu = plain(device).floats(2, 12, 3, 2, 64), plain(device).index([0, 12, 24])
    right, flat = flash_attn.flash_attn_func(*qkv.unbind(2), causal=True), qkv.flatten(0, 1)
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, None, True),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], causal=True),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, cu, 12, causal=True),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], cu, cu, 12, 12, causal=True),
    ):
        torch.testing.assert_close(out.view_as(right), right, atol=2e-3, rtol=2e-3)


def test_new_keys_that_lie_in_the_cache_are_read_before_it_is_written(triton_device, resident):
    step = decode_step(triton_device, rotary_cos=None, rotary_sin=None, k=None, v=None)
    a = step.arguments
    a["k"], a["v"] = (a[name][4:6, 3:6] for name in ("k_cache", "v_cache"))  # They go to slots 5 to 7 and 4 to 6.
    step.check()


@pytest.mark.parametrize("make", [dense, prompts, decode_step])
def test_inputs_may_require_grad_and_backward_raises(device, make):
    case = make(device)
    case.arguments["q"] = case.arguments["q"].clone().requires_grad_()
    case.check()
    with pytest.raises(Unsupported, match="no backward"):
        case().sum().backward()


def test_torchs_defaults_change_nothing(device):
    case = decode_step(device)
    with torch.device("meta"), torch.autocast(device.type, torch.bfloat16):
        out = case()
    assert torch.equal(out, case())
