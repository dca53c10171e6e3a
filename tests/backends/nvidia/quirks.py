"""Calls that a vendor gets wrong unless its adapter steps in. They run against the emulators, and on a GPU."""

import pytest
import torch

from attnhub import Unsupported, available_backends
from attnhub.backends.flash_attn.v3 import FlashAttn3Backend
from attnhub.conformance.cases.sparse_case import SparseCase
from attnhub.core import hardware
from attnhub.testing import Case, check

RAGGED, DECODE = Case(kv="ragged"), Case(call="decode")
MLA = DECODE.but(q_heads=16, kv_heads=1, head_dim=576, value_dim=512, storage="latent", return_lse=True)
MLA_64 = MLA.but(page_size=64)
CHOSEN = SparseCase(q_heads=16, kv_heads=1, head_dim=576, value_dim=512, storage="latent", slots=True, return_lse=True)
# The only live page is also the last, so repeating it leftwards in the table would bring its unused end along.
LAST_PAGE_ONLY = DECODE.but(kv_lens=(37, 293, 5), sliding_window=3)
NO_KEYS = Case(page_size=256, q_lens=(19, 1, 150, 70), kv_lens=(97, 0, 20, 130), return_lse=True)

QUIRKS = {
    "cudnn": {
        "one query gives the LSE of one head per group": DECODE.but(return_lse=True),
        "the decode kernel has no offsets": DECODE.but(kv_lens=(3000, 0, 17), spare_rows=2, out=True, strided_q=True),
        "a window counts the query": RAGGED.but(sliding_window=2, needles=True),
        "fully masked rows": RAGGED.but(q_lens=(40, 3, 0, 2), kv_lens=(17, 0, 5, 9), return_lse=True),
    },
    "flash_attn": {
        "one query at most is taken for exactly one": RAGGED.but(q_lens=(1, 0, 1, 1), kv_lens=(5, 9, 0, 40)),
        "causal ALiBi shifts the LSE": RAGGED.but(alibi=True, return_lse=True),
        "in decode too": DECODE.but(kv="padded", starts=True, alibi=True, return_lse=True),
        "an open right side ends at the KV length": RAGGED.but(
            q_lens=(40,), kv_lens=(3,), causal=False, window_size=(1, -1)
        ),
        "and a large one is ignored": RAGGED.but(q_lens=(40,), kv_lens=(3,), causal=False, window_size=(-1, 5)),
        "an empty row's LSE is +inf": DECODE.but(page_size=256, kv_lens=(0, 300), return_lse=True, sinks=True),
        "a paged tile with no key writes outside the LSE": NO_KEYS,
        "with lengths on the device too": NO_KEYS.but(meta="device", spare_rows=2, alibi=True),
        "and under a window": NO_KEYS.but(causal=False, window_size=(5, 3)),
    },
    "flash_attn_3": {
        "whole tiles are loaded after the last key": RAGGED.but(poison="v"),
        "and after the end of a large page": Case(page_size=128, q_lens=(200,), kv_lens=(210,)),
        "and left of a window": LAST_PAGE_ONLY,
        "lengths count left padding": DECODE.but(kv="padded", starts=True),
        "vLLM takes a padded cache's size from max_seqlen_k": Case(kv="padded"),
        "a schedule is for the table's width": DECODE.but(kv_lens=(3000, 0, 17), softcap=2.0, meta="device"),
        "a sink far above a split's scores": DECODE.but(kv_lens=(3000,), sinks=True, lift=-120.0, return_lse=True),
        "splits hide a query's NaN": DECODE.but(kv_lens=(3000,), nan_query=True),
        "MLA is two products": MLA,
        "of which either may hold a NaN": MLA.but(kv_lens=(3000,), nan_query=True),
    },
    "flash_mla": {
        "an empty row's LSE is +inf": MLA_64.but(q_lens=(3,) * 3, kv_lens=(0, 2, 700), sinks=True),
        "a tile ends amid a query's heads": MLA_64.but(q_lens=(8, 8), kv_lens=(67, 2051), q_heads=40, out=True),
        "an empty list's LSE is +inf": CHOSEN.but(counts=True),
        "the LSE leaves the sink out": CHOSEN.but(sinks=True, q_heads=64, entries=128),
        "it has one stride and no pages": CHOSEN.but(slots=False, kv="padded", starts=True, block_size=4, q_heads=72),
    },
    "flash_attn_4": {
        "tiles are loaded left of a window": LAST_PAGE_ONLY,
        "there is no left padding": Case(kv="padded", starts=True, storage="halves"),
        "an empty row's LSE is its sink": RAGGED.but(
            q_lens=(4, 2), kv_lens=(2, 0), sinks=True, return_lse=True, spare_rows=2
        ),
    },
    "flashinfer": {
        "more queries than keys lose the mask": Case(q_lens=(300, *[1] * 9), kv_lens=(150, *[400] * 9), q_heads=6),
        "split-KV stops at a causal window": Case(q_lens=(600,), kv_lens=(700,), causal=False, window_size=(9, -1)),
        "fa3 has a wrong tile of V under a window": Case(q_lens=(256,), kv_lens=(700,), sliding_window=200),
        "fa3 loads whole tiles after the last key": RAGGED.but(q_lens=(120,), kv_lens=(120,)),
        "packed keys drop their scales": RAGGED.but(scales="float"),
        "one long sequence among many": DECODE.but(kv_lens=(9000, *[20] * 140), return_lse=True),
        "an FP8 cache": DECODE.but(kv_dtype=torch.float8_e4m3fn, scales="float"),
        "MLA": MLA,
        "MLA with drafts": MLA.but(q_lens=(4, 4), kv_lens=(2, 700), q_heads=128),
    },
    "xformers": {
        "one query at most is taken for exactly one": RAGGED.but(q_lens=(1, 0, 1, 1), kv_lens=(5, 9, 0, 40)),
        "its causal mask refuses more queries than keys": RAGGED.but(q_lens=(40, 3), kv_lens=(17, 9)),
        "pages lie further apart than their size": DECODE.but(layout="HND", storage="halves", return_lse=True),
        "there is no left padding": DECODE.but(kv="padded", starts=True, return_lse=True),
    },
}


def expected_refusal(name, case, device):
    """Words of the refusal that a case must get, or None if it must run. A library is a full build, or `fa3-fwd`."""
    sm = hardware.detect(device).sm
    if name == "flashinfer" and sm < 80:
        return "dtype bfloat16"
    if name == "flash_attn_3":
        assert name in available_backends(device)  # Loads the build.
        if case.kv == "paged" and "PAGEDKV" in FlashAttn3Backend._build.disabled:
            return "kv paged"
        if case.head_dim == 576 and sm != 90:
            return "head_dim 576"
    return None


def check_quirk(name, quirk, device="cpu"):
    case = QUIRKS[name][quirk]
    if words := expected_refusal(name, case, hardware.resolve(device)):
        with pytest.raises(Unsupported, match=words):
            check(name, case, device)
    else:
        check(name, case, device)
