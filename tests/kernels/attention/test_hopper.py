"""Each Gluon kernel is the one that runs on Hopper, and is right on every path by which it loads its tiles."""

import itertools

import pytest
import torch

from attnhub.kernels.attention import passes
from attnhub.kernels.attention.sm90 import config
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.launch import described
from attnhub.testing import Case, check

LONG = Case(
    q_heads=12, kv_heads=2, q_lens=(1500, 1, 0, 333, 4, 1), kv_lens=(2100, 7000, 5, 200, 129, 0), return_lse=True
)
FP8 = LONG.but(kv_dtype=torch.float8_e4m3fn, scales="tensor", q_lens=(1500, 30, 9, 333, 4, 3), needles=True)
DRAFTS = Case(call="decode", q_heads=32, kv_heads=2, q_lens=(5,) * 4, kv_lens=(9000, 3, 700, 0), return_lse=True)
LATENT = DRAFTS.but(q_heads=128, kv_heads=1, head_dim=576, value_dim=512, storage="latent", page_size=64, q_lens=None)
SHARING = {"kv_lens": tuple(range(4100, 4160, 2)), "common_keys": (4000,), "common_groups": (2,), "needles": True}
CASES = {
    "sm90_prefill": [
        LONG,
        LONG.but(meta="device", spare_rows=300, needles=True, nan_query=True),
        LONG.but(page_size=1, table="csr", dtype=torch.float16),
        LONG.but(page_size=1, page_runs=True, table="rows", needles=True),
        LONG.but(
            page_size=1, page_runs=True, head_dim=192, value_dim=128, layout="HND", sliding_window=700, needles=True
        ),
        LONG.but(page_size=1, page_runs=True, head_dim=256, storage="halves", logits=3.0),
        LONG.but(page_size=256, layout="HND", head_dim=64, sliding_window=300, sinks=True, needles=True),
        LONG.but(head_dim=64, sliding_window=128, sinks=True, needles=True),
        LONG.but(kv="ragged", head_dim=192, value_dim=128, causal=False),
        LONG.but(
            kv="padded", starts=True, head_dim=256, softcap=5.0, window_size=(500, 70), causal=False, needles=True
        ),
        LONG.but(attention_chunk=500, needles=True),
        LONG.but(attention_chunk=37, causal=False, kv="ragged", needles=True),
        LONG.but(page_size=48, head_dim=80, alibi=True, softcap=3.0, softcap_fn="softsign"),
        LONG.but(scale=-0.3, scales="tensor"),
        FP8,
        FP8.but(head_dim=192, value_dim=128, batch_invariant=True),
        FP8.but(page_size=64, head_dim=64, kv_dtype=torch.float8_e5m2, sliding_window=300),
        FP8.but(page_size=1, page_runs=True, head_dim=256, dtype=torch.float16),
    ],
    "sm90_decode": [
        DRAFTS.but(needles=True),
        DRAFTS.but(q_lens=(3,) * 30, **SHARING),
        DRAFTS.but(q_heads=64, q_lens=(8,) * 4, sliding_window=2000, sinks=True, meta="device", check="graph"),
        DRAFTS.but(kv_dtype=torch.float8_e4m3fn, scales="tensor", page_size=64),
    ],
    "sm90_wide_prefill": [
        LONG.but(head_dim=512, needles=True),
        LONG.but(head_dim=512, scale=-0.05, scales="tensor"),
        LONG.but(head_dim=576, value_dim=512, storage="latent", page_size=64, sliding_window=300, sinks=True),
    ],
    "sm90_wide_decode": [
        LATENT.but(needles=True),
        LATENT.but(q_heads=16, **SHARING),
        LATENT.but(q_heads=32, q_lens=(3,) * 30, **SHARING),
        LATENT.but(q_heads=16, page_size=1, page_runs=True, q_lens=(3,) * 4, meta="device", check="graph"),
        LATENT.but(q_heads=32, head_dim=320, value_dim=256, dtype=torch.float16, nan_query=True),
        LATENT.but(q_heads=8, head_dim=512, page_size=16, kv_lens=(3000,) * 60, q_lens=None),
        DRAFTS.but(head_dim=512, q_lens=None, softcap=5.0),
    ],
}


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "case"), [(name, case) for name in CASES for case in CASES[name]], ids=str)
def test_the_gluon_kernel_runs_on_hopper_and_is_right(triton_device, monkeypatch, kernel, case):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    used, run = set(), passes.Pass.run
    monkeypatch.setattr(passes.Pass, "run", lambda self, *args: (used.add(self.name), run(self, *args)))
    check("triton", case, triton_device)
    assert used == {kernel}


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("invariant", [False, True])
def test_the_tiles_of_every_head_size_fit_with_the_stages_that_they_need(kv_dtype, invariant):
    sizes, target = (16, 64, 96, 128, 192, 256, 320, 384, 512, 576), described("sm90")
    for head_dim, value_dim, make in itertools.product(sizes, sizes, (config.prefill, config.decode)):
        spec = Case(head_dim=head_dim, value_dim=value_dim, kv_dtype=kv_dtype, batch_invariant=invariant).spec
        wide = config.is_wide(spec)
        if (config.wide_refusal if wide else config.refusal)(spec, Variant(), "sm90"):
            continue
        (c,) = make(spec, Variant(), target, 80)
        assert c.num_stages >= (1 if wide else 2) and (c.fp8_stages > 0) == bool(c.fp8), spec
        head, staged = c.head_tile + c.head_rest, c.fp8_stages * (c.k_columns.tile + c.v_columns.tile)
        halves = c.q_stages * c.mma_rows * head + c.tile_keys * (c.num_stages * (head + c.value_tile) + staged)
        assert 2 * halves + 4 * c.mma_rows * c.value_tile * bool(c.segment_keys) <= 224 << 10, spec
