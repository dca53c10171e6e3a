"""The workspace for KV splits is allocated by `warmup`, and plans share it."""

import threading

import pytest
import torch

import attnhub
from attnhub.kernels.attention import passes, workspace

HEADS = {"q_heads": 4, "kv_heads": 1, "head_dim": 64, "dtype": torch.bfloat16, "page_size": 16, "backend": "triton"}
KEYS = 120_000 if torch.cuda.is_available() else 3200


@pytest.fixture
def allocations(monkeypatch):
    """The bytes of each large `torch.empty`, starting from no workspace."""
    sizes, empty = [], torch.empty

    def watched(*args, **keywords):
        made = empty(*args, **keywords)
        sizes.extend([made.nbytes] * (made.nbytes > 4096 and made.is_floating_point()))
        return made

    workspace._shared.cache_clear()
    monkeypatch.setattr(torch, "empty", watched)
    return sizes


def traffic(device, q_len, seqs=1):
    pages = KEYS // 16
    q = torch.randn(seqs * q_len, 4, 64, device=device).bfloat16()
    k, v = torch.randn(2, pages, 16, 1, 64, device=device).bfloat16()
    lens = {"q_lens": [q_len] * seqs, "kv_lens": [KEYS] * seqs}
    return attnhub.Batch.paged(**lens, page_table=[list(range(pages))] * seqs), (q, k, v)


@pytest.mark.parametrize("max_q_len", [1, None])
def test_nothing_large_is_allocated_after_warmup(triton_device, allocations, monkeypatch, max_q_len):
    plan = attnhub.Plan(attnhub.Spec(**HEADS, max_q_len=max_q_len), triton_device)
    plan.warmup()
    assert allocations
    steps = [traffic(triton_device, max_q_len or 20), traffic(triton_device, 1, 3)]
    allocations.clear()
    monkeypatch.delattr(passes.Pass, "_grow")
    for batch, tensors in steps:
        plan.update(batch)
        plan.run(*tensors)
    assert not allocations


def test_plans_share_one_workspace(triton_device, allocations):
    batch, tensors = traffic(triton_device, 1)
    attnhub.decode(*tensors, batch, scale=0.5, backend="triton")
    assert allocations
    allocations.clear()
    attnhub.decode(*tensors, batch, scale=0.25, backend="triton")
    assert not allocations


@pytest.mark.gpu
def test_threads_on_one_stream_do_not_mix_their_splits(triton_device):
    wrong = []

    def work(batch, tensors):
        want = attnhub.decode(*tensors, batch, backend="triton")
        results = [attnhub.decode(*tensors, batch, backend="triton") for _ in range(500)]
        wrong.append(sum(not torch.equal(each, want) for each in results))

    threads = [threading.Thread(target=work, args=traffic(triton_device, 1)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [0, 0, 0]
