"""`Mask` against the definition of each mask, key by key."""

import itertools

import numpy as np
import pytest
import torch

import attnhub

SHAPE = {"q_heads": 1, "kv_heads": 1, "head_dim": 8, "dtype": torch.float32, "kv": "ragged"}
MASKS = list(itertools.product([-1, 0, 3], [-1, 0, 2], [None, 1, 4, 2**63]))


@pytest.mark.parametrize(("left", "right", "chunk"), MASKS)
def test_bounds_are_those_of_the_definition(left, right, chunk):
    mask = attnhub.Spec(**SHAPE, causal=False, window_size=(left, right), attention_chunk=chunk).mask

    def sees(p, j):
        return (left < 0 or j >= p - left) and (right < 0 or j <= p + right) and (not chunk or j // chunk == p // chunk)

    for q_len, kv_len in itertools.product([1, 3, 9], [0, 2, 13]):
        positions = range(kv_len - q_len, kv_len)
        seen = [[j for j in range(kv_len) if sees(p, j)] for p in positions]
        assert seen == [list(range(max(mask.first_key(p), 0), min(mask.end_key(p), kv_len))) for p in positions]
        assert mask.live_queries(q_len, kv_len) == sum(map(bool, seen))
        assert mask.first_live_key(q_len, kv_len) == min(itertools.chain(*seen), default=0)
        assert kv_len - mask.first_live_key(q_len, kv_len) <= mask.max_live_keys(q_len)
        for count, first in itertools.product((1, 2), range(q_len)):
            assert len({*itertools.chain(*seen[first : first + count])}) <= mask.max_keys_seen(count)
        for kind, bound in itertools.product((np.array, torch.tensor), (mask.first_key, mask.end_key)):
            assert bound(kind(positions)).tolist() == [bound(p) for p in positions]


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
def test_a_chunk_is_attended_to_as_a_sequence_of_its_own(triton_device, backend):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 100, 2, 32, device=triton_device)
    whole, apart = (attnhub.Batch.ragged(q_lens=lens) for lens in ([100], [40, 40, 20]))
    got = attnhub.prefill(q, k, v, whole, attention_chunk=40, backend=backend)
    torch.testing.assert_close(got, attnhub.prefill(q, k, v, apart, backend="reference"))


@pytest.mark.parametrize("chunk", [0, -1, 2.0, True])
def test_a_chunk_is_a_positive_integer(chunk):
    with pytest.raises(attnhub.InvalidInput, match="attention_chunk"):
        attnhub.Spec(**SHAPE, attention_chunk=chunk)
