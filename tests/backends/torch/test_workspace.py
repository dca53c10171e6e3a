"""The `torch` backend's CPU buffers belong to threads, not to plans."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.profiler import ProfilerActivity, profile

import attnhub
from attnhub.backends.torch import workspace
from tests.backends.torch.test_attention import build


def planned(batch, **options):
    spec = attnhub.Spec(
        q_heads=4, kv_heads=2, head_dim=16, dtype=torch.float32, page_size=4, backend="torch", **options
    )
    plan = attnhub.Plan(spec, "cpu")
    plan.update(batch)
    return plan


def test_idle_plans_hold_no_buffers():
    q, k, v, batch = build([1, 40], [500, 500], "NHD")
    plans = [planned(batch, scale=1 / n) for n in range(1, 22)]
    plans[0].run(q, k, v)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        for plan in plans[1:]:
            plan.run(q, k, v)
    kept = sum(event.nbytes() for event in run.profiler.kineto_results.events() if event.name() == "[memory]")
    assert kept / 20 < k.nbytes / 4  # Only the step's indices. One sequence's K and V would be k.nbytes.


def test_a_plan_moves_between_threads_and_keeps_no_buffer_of_theirs(monkeypatch):
    allocate, buffers = workspace._allocate, []

    def watched(*args):
        buffers.append(weakref.ref(buffer := allocate(*args)))
        return buffer

    q, k, v, batch = build([1, 40], [500, 500], "NHD")
    plan = planned(batch)
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(workspace, "_allocate", watched)
        there = pool.submit(plan.run, q, k, v).result()
    assert buffers and not any(buffer() is not None for buffer in buffers)
    assert torch.equal(plan.run(q, k, v), there)


def test_a_call_that_tracks_gradients_leaves_the_buffers_clean():
    q, k, v, batch = build([1, 40], [50, 50], "NHD")
    expected = planned(batch).run(q, k, v)
    planned(batch).run(*(x.clone().requires_grad_() for x in (q, k, v)))
    out = planned(batch).run(q, k, v)
    assert torch.equal(out, expected) and not out.requires_grad
