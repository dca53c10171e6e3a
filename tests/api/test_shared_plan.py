"""One plan in several threads or streams, and batches that leave their query lengths out."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attnhub import Batch, InvalidInput, Plan, Spec, decode

SPEC = Spec(q_heads=4, kv_heads=2, head_dim=32, dtype=torch.float32, page_size=1)


def batch_of(keys):
    return Batch.paged(kv_lens=[keys], page_table=torch.arange(keys).flip(0)[None])


def layer(keys, device="cpu"):
    return torch.randn(1, 4, 32, device=device), *torch.randn(2, keys, 1, 2, 32, device=device)


def test_runs_from_two_threads_are_right(device):
    plan, layers, start = Plan(SPEC, device), [layer(2000, device) for _ in range(2)], threading.Barrier(2)
    plan.update(batch_of(2000))
    wanted = [plan.run(*x) for x in layers]

    def serve(tensors):
        start.wait()
        return [plan.run(*tensors) for _ in range(100)]

    with ThreadPoolExecutor(2) as threads:
        for results, want in zip(threads.map(serve, layers), wanted, strict=True):
            torch.testing.assert_close(torch.stack(results), want.expand(100, -1, -1, -1))


@pytest.mark.gpu
def test_runs_on_two_streams_are_right():
    plan, layers = Plan(SPEC, "cuda"), [layer(100_000, "cuda") for _ in range(2)]
    plan.update(batch_of(100_000))
    wanted, streams, results = [plan.run(*x) for x in layers], [torch.cuda.Stream() for _ in layers], []
    torch.cuda.synchronize()
    for i in range(100):
        with torch.cuda.stream(streams[i % 2]):
            results.append(plan.run(*layers[i % 2]))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, wanted * 50)


def test_a_thread_never_runs_a_batch_that_replaced_its_own():
    plan, tensors = Plan(SPEC, "cpu"), layer(9)
    with ThreadPoolExecutor(1) as other:
        plan.update(batch_of(3))
        other.submit(plan.update, batch_of(9)).result()
        torch.testing.assert_close(other.submit(plan.run, *tensors).result(), decode(*tensors, batch_of(9)))
        plan.warmup()
        with pytest.raises(InvalidInput, match="another thread's update"):
            plan.run(*tensors)
    plan.update(batch_of(3))
    torch.testing.assert_close(plan.run(*tensors), decode(*tensors, batch_of(3)))


def test_a_plan_can_be_handed_from_thread_to_thread():
    plan, tensors = Plan(SPEC, "cpu"), layer(9)
    with ThreadPoolExecutor(1) as other:
        for keys in (3, 5):
            plan.update(batch_of(keys))
            torch.testing.assert_close(other.submit(plan.run, *tensors).result(), decode(*tensors, batch_of(keys)))
            other.submit(plan.update, batch_of(keys + 1)).result()
            torch.testing.assert_close(plan.run(*tensors), decode(*tensors, batch_of(keys + 1)))


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("most", [None, 1, 3])
def test_spare_rows_need_query_lengths_if_the_spec_allows_drafts(most, graph):
    spec = dataclasses.replace(SPEC, max_q_len=most)
    plan = Plan(spec, "cpu", max_seqs=4, max_tokens=12, max_kv_len=9, cuda_graph=graph)
    (q, k, v), out = layer(9), torch.full((3, 4, 32), 7.0)
    plan.update(batch_of(9))
    want = plan.run(q, k, v)
    if most == 3:
        with pytest.raises(InvalidInput, match=r"^batch: got no query lengths"):
            plan.run(q.repeat(3, 1, 1), k, v, out=out)
        assert (out == 7).all()
    else:
        plan.run(q.repeat(3, 1, 1), k, v, out=out)
        torch.testing.assert_close(out, torch.cat([want, torch.zeros(2, 4, 32)]))
