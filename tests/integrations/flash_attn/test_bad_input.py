import copy
import pickle

import numpy as np
import pytest
import torch

from attnhub import InvalidInput, Unsupported
from attnhub.integrations import flash_attn
from tests.integrations.flash_attn.cases import decode_step, dense, prompts


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (dense, {"q": halves(10, 2, 64)}, r"q: got shape \(10, 2, 64\), expected \[B, Sq, Hq, D\]"),
        (dense, {"q": None}, "q: got NoneType"),
        (dense, {"k": halves(3, 10, 1, 64)}, r"k: .* expected \[2, Sk, Hkv, 64\]"),
        (dense, {"v": halves(2, 9, 1, 64)}, r"v: .* expected \[2, 10, 1, Dv\]"),
        (dense, {"q": torch.zeros(2, 10, 2, 64)}, "dtype"),
        (dense, {"window_size": 3}, "window_size"),
        (dense, {"window_size": (1.5, 0)}, "window_size"),
        (dense, {"softmax_scale": float("nan")}, "softmax_scale"),
        (dense, {"softcap": "on"}, "softcap"),
        (dense, {"alibi_slopes": torch.zeros(3, 2)}, "alibi_slopes"),
        (prompts, {"cu_seqlens_q": [0, 4, 24]}, "cu_seqlens_q: got list"),
        (prompts, {"cu_seqlens_k": None}, "cu_seqlens_k: got NoneType"),
        (prompts, {"cu_seqlens_k": ints(0, 24)}, r"cu_seqlens_k: .* expected \[3\]"),
        (prompts, {"cu_seqlens_q": ints(0, 4, 25)}, r"cu_seqlens_q\[2\]: got 25"),
        (prompts, {"cu_seqlens_k": ints(0, 9, 4)}, "never fall"),
        (prompts, {"cu_seqlens_k": ints(0, 9, 25)}, "cu_seqlens_k"),
        (prompts, {"max_seqlen_q": 19}, "max_seqlen_q"),
        (prompts, {"max_seqlen_k": None}, "max_seqlen_k"),
        (decode_step, {"v": None}, "k and v: got one"),
        (decode_step, {"rotary_sin": None}, "rotary_cos and rotary_sin"),
        (decode_step, {"k": None, "v": None}, "rotary_cos: got no k"),
        (decode_step, {"k": halves(2, 1, 2, 64)}, r"k: .* expected \[2, n, 1, 64\]"),
        (decode_step, {"k": torch.zeros(2, 1, 1, 64)}, "dtype"),
        (decode_step, {"cache_seqlens": None}, "cache_seqlens: got None"),
        (decode_step, {"cache_seqlens": 48}, "cache_seqlens: got 48, expected an integer from 0 to 47"),
        (decode_step, {"cache_seqlens": ints(3, 48)}, r"cache_seqlens\[1\]: got 48"),
        (decode_step, {"cache_seqlens": ints(3, 4).float()}, "cache_seqlens: got dtype"),
        (decode_step, {"cache_leftpad": ints(-1, 0)}, r"cache_leftpad\[0\]"),
        (decode_step, {"cache_batch_idx": ints(0, 1)}, "block_table and cache_batch_idx"),
        (decode_step, {"block_table": None, "cache_seqlens": 1, "cache_batch_idx": ints(0, 6)}, "cache_batch_idx"),
        (decode_step, {"block_table": ints([4, 0, 2], [6, 5, 3])}, "page 6"),
        (decode_step, {"rotary_cos": halves(48, 33), "rotary_sin": halves(48, 33)}, "rotary_dim"),
        (decode_step, {"num_splits": None}, "num_splits"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(make, changes, message):
    make("cpu")()  # What this binds must not let the bad call through.
    case = make("cpu")
    case.arguments |= changes
    before = {name: x.clone() for name, x in case.arguments.items() if name.endswith("_cache")}
    with pytest.raises(InvalidInput, match=message):
        case()
    assert all(torch.equal(x, case.arguments[name]) for name, x in before.items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotary_cos": halves(20, 16), "rotary_sin": halves(20, 16)}, "got 20 positions, expected at least 48"),
        ({"cache_seqlens": 47, "q": halves(2, 3, 2, 64)}, "got 48 positions, expected at least 50"),
    ],
)
def test_rotary_tables_that_are_too_short_are_refused_with_no_length_read(triton_device, resident, changes, message):
    changes = {name: x.to(triton_device) if torch.is_tensor(x) else x for name, x in changes.items()}
    with pytest.raises(InvalidInput, match=f"rotary_cos: {message}"):
        decode_step(triton_device, **changes)()


def test_device_values_are_checked_when_that_is_asked_for(triton_device, resident, monkeypatch):
    case = decode_step(triton_device, (3, 48))
    case()
    monkeypatch.setenv("ATTNHUB_CHECK", "1")
    with pytest.raises(InvalidInput, match=r"cache_seqlens\[1\]"):
        case()


@pytest.mark.parametrize("make", [dense, prompts])
def test_dropout_and_attention_probabilities_are_refused_by_name(make):
    with pytest.raises(Unsupported, match="dropout_p"):
        make("cpu", dropout_p=0.1)()
    _, _, probabilities = make("cpu", return_attn_probs=True)()
    x = torch.ones(1)
    reads = (lambda p: p.shape, lambda p: p[0], lambda p: p >= 0, lambda p: p == 0, lambda p: p != 0, lambda p: x == p)
    reads += (lambda p: p * 2, lambda p: 1 - p, lambda p: p @ x, lambda p: -p, lambda p: torch.cat([x, p]))
    for read in (*reads, bool, float, list, torch.isnan, np.asarray, pickle.dumps, copy.deepcopy):
        with pytest.raises(Unsupported, match="return_attn_probs"):
            read(probabilities)
    assert "no attention probabilities" in repr(probabilities)


def test_a_packed_tensor_of_another_shape_is_refused():
    with pytest.raises(InvalidInput, match=r"qkv: .* expected \[..., 3, H, D\]"):
        flash_attn.flash_attn_qkvpacked_func(halves(1, 4, 2, 2, 64))
