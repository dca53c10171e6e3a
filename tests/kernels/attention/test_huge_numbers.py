"""The kernels near float32's limits. The interpreter fuses no multiply-add, so a GPU shows more than it does."""

import pytest
import torch

import attnhub
from attnhub.testing import Case, check

ON_GPU = torch.cuda.is_available()
LARGEST = torch.finfo(torch.float32).max
PREFILL = Case(q_lens=(300 if ON_GPU else 20, 2), kv_lens=(700, 4100 if ON_GPU else 900), return_lse=True)
DECODE = Case(call="decode", kv_lens=(1500, 3, 333), return_lse=True)
LEVELS = [3e5, 4.6e7, -4.7e7, 2e10, -1e36, 1e37] if ON_GPU else [3e5, -1e36]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("case", [PREFILL, DECODE], ids=["prefill", "decode"])
def test_equal_scores_give_the_mean_of_v_across_splits(triton_device, case, level):
    check("triton", case.but(level=level), triton_device)


@pytest.mark.gpu
@pytest.mark.parametrize("level", [4.6e7, -3e8])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16},
        {"storage": "stepped"},
        {"scale": -0.3},
        {"softcap": 1e9},
        {"softcap": 1e9, "softcap_fn": "softsign"},
        {"sinks": True},
    ],
    ids=str,
)
def test_equal_scores_on_every_prefill_kernel(triton_device, options, level):
    check("triton", PREFILL.but(level=level, return_lse="softcap" not in options, **options), triton_device)


def test_equal_scores_across_a_shared_prefix(triton_device):
    prefix = 30_000 if ON_GPU else 832
    case = Case(call="decode", kv_lens=(prefix + 1, prefix + 2, prefix * 3 // 2), shared_prefix=prefix, level=2e10)
    check("triton", case.but(return_lse=True), triton_device)


@pytest.mark.parametrize("softcap_fn", ["tanh", "softsign"])
@pytest.mark.parametrize("softcap", [LARGEST, 1e-44])
def test_any_softcap(triton_device, softcap, softcap_fn):
    check("triton", Case(softcap=softcap, softcap_fn=softcap_fn, return_lse=True), triton_device)


def test_a_scale_that_underflows_float32(triton_device):
    check("triton", Case(scale=1e-50, return_lse=True), triton_device)


@pytest.mark.parametrize("sink", [3e10, 1e37, -1e37])
def test_huge_sinks(triton_device, sink):
    q, k, v = torch.randn(3, 40, 2, 64, device=triton_device).bfloat16()
    options = {"sinks": torch.full((2,), sink, device=triton_device), "return_lse": True}
    batch = attnhub.Batch.ragged(q_lens=[40])
    got, want = (attnhub.prefill(q, k, v, batch, backend=name, **options) for name in ("triton", "reference"))
    torch.testing.assert_close(got[0], want[0], rtol=2**-6, atol=2**-6)
    torch.testing.assert_close(got[1], want[1], rtol=1e-6, atol=1e-4)


def test_a_scale_past_the_limit_is_refused():
    with pytest.raises(attnhub.InvalidInput, match=r"scale: got 1e\+31"):
        attnhub.Spec(q_heads=1, kv_heads=1, head_dim=8, dtype=torch.float32, kv="ragged", scale=1e31)
