"""Sharded attention in real processes over gloo on loopback, against the oracle on the whole sequences."""

import datetime
import itertools
import os
import random
import sys
import types

import pytest
import torch
import torch.distributed as dist

import attnhub
from attnhub.core.spec import OPTION_FEATURES, Feature
from attnhub.integrations import distributed

PAGE = 4


def shard_of(kind, keys, values, q_lens):
    """One rank's batch and cache, from its shard of each sequence. Unused slots hold NaN."""
    lens = [len(k) for k in keys]
    if kind == "ragged":
        return attnhub.Batch.ragged(q_lens=q_lens, kv_lens=lens), torch.cat(keys), torch.cat(values)
    pages = -(-max(lens) // PAGE)
    k, v = (x[0].new_full((len(lens), pages * PAGE, *x[0].shape[1:]), torch.nan) for x in (keys, values))
    for b, length in enumerate(lens):
        k[b, :length], v[b, :length] = keys[b], values[b]
    if kind == "padded":
        return attnhub.Batch.padded(q_lens=q_lens, kv_lens=lens), k, v
    table = torch.arange(len(lens) * pages).flip(0).view(len(lens), pages)
    k, v = (x.view(len(lens) * pages, PAGE, *x.shape[2:]).flip(0) for x in (k, v))
    return attnhub.Batch.paged(q_lens=q_lens, kv_lens=lens, page_table=table), k, v


def check_case(rng, call, kind, group):
    """Random cuts: a shard may be empty, and the new tokens may lie on one rank or across several."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    torch.manual_seed(rng.randrange(1000))
    q_lens = {"decode": [1] * 4, "draft": [3] * 4, "prefill": [6, 1, 0, rng.randint(2, 9)]}[call]
    kv_lens = [q_lens[0] + 40, rng.randint(3, 9), 0, q_lens[3]]
    q = torch.randn(sum(q_lens) + 2 * (call == "prefill"), 4, 16)
    keys, values = ([torch.randn(n, 2, dim) for n in kv_lens] for dim in (16, 8))
    options = {"causal": rng.random() < 0.8, "scale": 0.4, "softcap": rng.choice([None, 2.0]), "return_lse": True}
    options["sinks"] = rng.choice([None, torch.randn(4) + 1])
    whole = shard_of("ragged", keys, values, q_lens)
    expected = attnhub.prefill(q, *whole[1:], whole[0], backend="reference", **options)

    last_rank = rng.choice([None, *range(size)])
    place = rank if last_rank is None else (rank - last_rank - 1) % size
    cuts = [[0, *sorted(rng.choice([0, n, rng.randint(0, n)]) for _ in range(size - 1)), n] for n in kv_lens]
    mine = ([x[cut[place] : cut[place + 1]] for x, cut in zip(xs, cuts, strict=True)] for xs in (keys, values))
    local, k, v = shard_of(kind, *mine, q_lens if call == "prefill" or kind == "ragged" else None)
    batch = distributed.ShardedBatch(local, group, last_rank=last_rank)
    if call == "draft":
        q, *expected = (x.unflatten(0, (4, 3)) for x in (q, *expected))
    attend = distributed.prefill if call == "prefill" else distributed.decode
    torch.testing.assert_close(attend(q, k, v, batch, **options), tuple(expected))
    out = torch.full_like(expected[0], torch.nan)
    assert attend(q, k, v, batch, **options | {"return_lse": False, "out": out}) is out
    torch.testing.assert_close(out, expected[0])


def check_a_rank_with_no_keys_at_all(rank, size):
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, 2, 16, dtype=torch.bfloat16) for n in (5, 30, 30))
    expected = attnhub.prefill(q, k, v, attnhub.Batch.ragged(q_lens=[5], kv_lens=[30]), backend="reference")
    for holder in range(size):
        held = 30 * (rank == holder)
        batch = distributed.ShardedBatch(attnhub.Batch.ragged(q_lens=[5], kv_lens=[held]))
        torch.testing.assert_close(distributed.prefill(q, k[:held], v[:held], batch), expected, atol=1e-2, rtol=1e-2)


def check_huge_scores_under_global_state():
    """The shards are equal, so each has the same share."""
    q, v = torch.full((2, 2, 16), 2.0**40, dtype=torch.bfloat16), torch.ones(2, 2, 16, dtype=torch.bfloat16)
    with torch.device("meta"), torch.autocast("cpu", torch.float16):
        batch = distributed.ShardedBatch(attnhub.Batch.ragged(q_lens=[2]))
        out = distributed.prefill(q, q, v, batch, sinks=v[0, :, 0])
    torch.testing.assert_close(out, v)


def check_refusals(rank, size):
    """Each is raised on every rank, so the group stays in step."""
    q = k = v = torch.ones(2, 2, 16)
    local = attnhub.Batch.ragged(q_lens=[2])
    for message, batch, options in (
        ("q_lens: .* on rank 1", attnhub.Batch.ragged(q_lens=[2 + rank]), {}),
        ("2 sequences on rank 1", attnhub.Batch.ragged(q_lens=[2] * (1 + rank)), {}),
        ("last_rank: got 1 on rank 1", local, {"last_rank": rank}),
        ("last_rank", local, {"last_rank": size}),
        (r"attnhub.Batch \(on rank 1\)", None if rank == 1 else local, {}),
    ):
        with pytest.raises(attnhub.InvalidInput, match=message):
            distributed.ShardedBatch(batch, **options)
    for name, mask in (("key_ranges", [[0, 1], [0, 2]]), ("tree_mask", [1, 2])):
        with pytest.raises(attnhub.Unsupported, match=f"{name} depends on each key's position"):
            distributed.ShardedBatch(attnhub.Batch.ragged(q_lens=[2], **{name: mask}) if rank == 1 else local)
    batch = distributed.ShardedBatch(local)
    refused = {"sliding_window": 4, "window_size": (1, 0), "alibi_slopes": torch.ones(2), "batch_invariant": True}
    for name, value in refused.items():
        with pytest.raises(attnhub.Unsupported, match=name):
            distributed.prefill(q, k, v, batch, **{name: value})
    for name, value in {"sinks": torch.ones(3), "out": torch.ones(2), "causal": "yes", "softcap": -1.0}.items():
        with pytest.raises(attnhub.InvalidInput, match=name):
            distributed.prefill(q, k, v, batch, **{name: value})
    with pytest.raises(attnhub.InvalidInput, match="ShardedBatch"):
        distributed.prefill(q, k, v, local)
    out = distributed.prefill(q.clone().requires_grad_(), k, v, batch)
    torch.testing.assert_close(out, v)
    with pytest.raises(attnhub.Unsupported, match="inference only"):
        out.sum().backward()


def run_rank(rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=300), size, rank)
    rng = random.Random(size)
    check_refusals(rank, size)
    check_a_rank_with_no_keys_at_all(rank, size)
    check_huge_scores_under_global_state()
    for _, call, kind in itertools.product(range(6), ("decode", "draft", "prefill"), ("ragged", "padded", "paged")):
        check_case(rng, call, kind, None)
    others = dist.new_group(list(range(1, size)))
    if rank:
        for _ in range(4):
            check_case(rng, "prefill", "paged", others)
    else:
        with pytest.raises(attnhub.InvalidInput, match="belongs"):
            distributed.ShardedBatch(attnhub.Batch.ragged(q_lens=[1]), others)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [2, 3])
def test_shards_give_the_whole_answer_on_every_rank(size, tmp_path):
    torch.multiprocessing.spawn(run_rank, (size, (tmp_path / "store").as_uri()), nprocs=size)


@pytest.fixture
def alone():
    """A sharded batch of two tokens, in a group of this process alone. Its collectives are stubs."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield distributed.ShardedBatch(attnhub.Batch.ragged(q_lens=[2]))
    dist.destroy_process_group()


@pytest.mark.parametrize(("default", "value"), [(None, 0), (None, torch.ones(2)), (False, True)])
def test_a_new_keyword_is_refused_unless_it_has_its_default(alone, monkeypatch, default, value):
    def prefill(*args, new_mask=None, **options):
        return attnhub.prefill(*args, **options)

    prefill.__kwdefaults__ = attnhub.prefill.__kwdefaults__ | {"new_mask": default}
    monkeypatch.setattr(distributed, "attention", types.SimpleNamespace(prefill=prefill))
    x = torch.ones(2, 2, 16)
    with pytest.raises(attnhub.Unsupported, match="new_mask is not supported across ranks"):
        distributed.prefill(x, x, x, alone, new_mask=value)
    out = distributed.prefill(x, x, x, alone, new_mask=default, sliding_window=None, batch_invariant=False)
    torch.testing.assert_close(out, x)
    with pytest.raises(TypeError, match="misspelt"):
        distributed.prefill(x, x, x, alone, misspelt=None)


def test_a_new_feature_of_a_listed_option_is_refused(alone, monkeypatch):
    monkeypatch.setitem(OPTION_FEATURES, "new", Feature("a scale of 3", lambda spec: spec.scale == 3))
    x = torch.ones(2, 2, 16)
    with pytest.raises(attnhub.Unsupported, match="a scale of 3 is not supported across ranks"):
        distributed.prefill(x, x, x, alone, scale=3.0)


def test_a_process_group_is_needed():
    with pytest.raises(attnhub.InvalidInput, match="init_process_group"):
        distributed.ShardedBatch(attnhub.Batch.ragged(q_lens=[1]))
