"""`Plan`: reuse from step to step, refusals that leave it usable, warm-up, and what a capture freezes."""

import copy
import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnhub
from attnhub import InvalidInput, Unsupported
from attnhub.dispatch import registry
from tests.api.paged import Pool

both_kinds = pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])


def run(plan, pool, work, **options):
    return plan.run(work.q, pool.k, pool.v, **options)


@both_kinds
@pytest.mark.parametrize("lengths", ["host", "device"])
def test_one_plan_follows_growing_shrinking_and_empty_steps(device, graph, lengths):
    pool = Pool(device)
    plan = pool.plan(graph, return_lse=True)
    steps = [([1], [5]), ([30, 1, 0, 9], [100, 1, 7, 9]), ([], []), ([1, 1], [0, 0]), ([1], [70]), ([2, 2], [40, 2])]
    for q_lens, kv_lens in steps:
        work = pool.work(q_lens, kv_lens, rows=min(40, sum(q_lens) + 1))
        plan.update(work.batch(device if lengths == "device" else None))
        pool.check(run(plan, pool, work), work, return_lse=True)


@both_kinds
def test_a_graph_or_eager_plan_on_triton_follows_its_steps(triton_device, graph):
    pool = Pool(triton_device)
    plan = pool.plan(graph, backend="triton", max_q_len=1, max_tokens=4)
    for kv_lens in ([5], [33, 0, 17], [], [2]):
        work = pool.work([1] * len(kv_lens), kv_lens, rows=4)
        plan.update(work.batch(implied=True))
        pool.check(run(plan, pool, work), work)


@both_kinds
def test_a_step_is_planned_once_however_many_layers_run(spy, graph):
    pool = Pool("cpu")
    plan = pool.plan(graph)
    for step in range(1, 4):
        work = pool.work([step, 1], [20, 9])
        plan.update(work.batch())
        for out in (None, torch.empty_like(work.q), None):
            pool.check(run(plan, pool, work, out=out), work)
        assert (len(spy.made), len(spy.planned)) == (1, step)


@both_kinds
def test_layers_with_and_without_sinks_share_a_plan(device, graph):
    pool = Pool(device)
    plan, sinks = pool.plan(graph, max_q_len=1), torch.linspace(-1, 3, 8, device=device)
    for kv_lens in ([20, 9], [3, 77], [50, 1]):
        work = pool.work([1, 1], kv_lens)
        plan.update(work.batch())
        for extras in ({}, {"sinks": sinks}, {}):
            pool.check(run(plan, pool, work, **extras), work, extras=extras)


@both_kinds
@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "limit"),
    [
        ([1] * 5, [9] * 5, "max_seqs"),
        ([20, 21], [30, 30], "max_tokens"),
        ([1], [101], "max_kv_len"),
        ([33], [40], "max_q_len"),
    ],
)
def test_a_batch_past_the_capacity_is_refused_and_the_step_before_still_runs(graph, q_lens, kv_lens, limit):
    pool = Pool("cpu")
    plan, work = pool.plan(graph, max_q_len=32), pool.work([3, 1], [20, 9])
    plan.update(work.batch())
    with pytest.raises(InvalidInput, match=limit):
        plan.update(pool.work(q_lens, kv_lens).batch())
    pool.check(run(plan, pool, work), work)
    full = pool.work([10] * 4, [100] * 4)
    plan.update(full.batch())
    pool.check(run(plan, pool, full), full)


@both_kinds
def test_a_backend_that_fails_halfway_through_an_update_gets_the_step_before_again(spy, graph):
    pool = Pool("cpu")
    plan, work = pool.plan(graph), pool.work([3, 1], [20, 9])
    plan.update(work.batch())
    run(plan, pool, work)
    spy.objection = lambda step: step.size == 1 and MemoryError("no room")
    with pytest.raises(MemoryError):
        plan.update(pool.work([4], [50]).batch())
    pool.check(run(plan, pool, work), work)


def test_a_batch_that_the_named_backend_refuses_leaves_the_step_before(spy):
    spy.rows = (dataclasses.replace(spy.rows[0], needs=("uniform_q",)),)
    pool = Pool("cpu")
    plan, work = pool.plan(backend="spy", max_q_len=4), pool.work([2, 2], [20, 9])
    plan.update(work.batch())
    with pytest.raises(Unsupported, match="same number of queries"):
        plan.update(pool.work([1, 3], [5, 5]).batch())
    pool.check(run(plan, pool, work), work)


@both_kinds
def test_tensors_are_checked_against_every_step(graph):
    pool = Pool("cpu")
    plan, work = pool.plan(graph), pool.work([3, 1], [20, 9])
    plan.warmup()
    with pytest.raises(InvalidInput, match="before any update"):
        run(plan, pool, work)
    plan.update(work.batch())
    run(plan, pool, work)
    out = torch.ones_like(work.q)
    plan.update(pool.work([3, 2], [20, 9]).batch())
    with pytest.raises(InvalidInput, match="q: got 4 rows"):
        run(plan, pool, work, out=out)
    plan.update(work._replace(table=work.table + len(pool.k)).batch())
    with pytest.raises(InvalidInput, match="page_table"):
        run(plan, pool, work, out=out)
    assert out.eq(1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: {"q": q[:, :4]}, "q: got q_heads 4"),
        (lambda q, k, v: {"k": k[:, :8], "v": v[:, :8]}, "k: got page_size 8"),
        (lambda q, k, v: {"v": v.numpy()}, "v: got ndarray"),
        (lambda q, k, v: {"out": q[:1]}, "out: got"),
        (lambda q, k, v: {"sinks": torch.zeros(3)}, "sinks: got"),
        (lambda q, k, v: {"k_scale": "2"}, "k_scale: got"),
        (lambda q, k, v: {"k_scale": torch.nan}, "k_scale: got"),
        (lambda q, k, v: {"k_scale": torch.tensor(torch.inf)}, "k_scale: got"),
    ],
)
def test_a_bad_argument_is_named_even_after_good_calls(change, message):
    pool = Pool("cpu")
    plan, work = pool.plan(), pool.work([3, 1], [20, 9])
    plan.update(work.batch())
    for k_scale in (None, 2.0, torch.tensor(2.0)):
        run(plan, pool, work, k_scale=k_scale)
    with pytest.raises(InvalidInput, match=message):
        plan.run(**{"q": work.q, "k": pool.k, "v": pool.v} | change(work.q, pool.k, pool.v))


@both_kinds
@pytest.mark.parametrize("max_q_len", [None, 4, 40])
def test_q_gives_the_query_lengths_that_a_batch_leaves_out(graph, max_q_len):
    pool = Pool("cpu")
    plan = pool.plan(graph, max_q_len=max_q_len, max_tokens=8)
    for draft, kv_lens in ((4, [20, 9]), (None, [5, 6, 7, 8]), (2, [30, 2, 4]), (None, [9])):
        rows = len(kv_lens) if max_q_len and not draft else 8  # Spare rows could be taken for drafts.
        work = pool.work([draft or 1] * len(kv_lens), kv_lens, rows=rows, draft=draft)
        plan.update(work.batch(implied=True))
        out = work.q.new_empty(*work.q.shape[:-1], 32)[..., ::2]
        assert run(plan, pool, work, out=out) is out
        pool.check(out, work)


def test_draft_tokens_must_match_the_batch():
    pool = Pool("cpu")
    plan, work = pool.plan(), pool.work([3, 1], [20, 9], draft=2)
    plan.update(work.batch())
    with pytest.raises(InvalidInput, match="2 per sequence"):
        run(plan, pool, work)


def test_device_lengths_are_bounded_by_the_tensors_when_the_plan_has_no_limits(spy, monkeypatch):
    spy.rows = (dataclasses.replace(spy.rows[0], needs=()),)
    bounds = []
    spy.objection = lambda step: bounds.append(step.max_tokens)
    monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)
    pool = Pool("cpu")
    plan, work = attnhub.Plan(pool.spec, "cpu"), pool.work([3, 1], [20, 9], rows=6)
    plan.update(work.batch("cpu"))
    for _ in range(2):
        pool.check(run(plan, pool, work), work)
    assert bounds == [6]


def test_the_environment_names_a_plans_backend_when_it_is_made(monkeypatch):
    pool = Pool("cpu")
    monkeypatch.setenv("ATTNHUB_BACKEND", "reference")
    plan = pool.plan()
    assert pool.plan(backend="torch").backend == "torch"
    monkeypatch.setenv("ATTNHUB_BACKEND", "tirton")
    plan.update(pool.work([1], [1]).batch())
    assert plan.backend == "reference"
    with pytest.raises(InvalidInput, match="ATTNHUB_BACKEND"):
        pool.plan()


@both_kinds
def test_only_an_eager_plan_follows_a_new_ranking(spy, graph):
    pool = Pool("cpu")
    plan, work = pool.plan(graph), pool.work([3, 1], [20, 9])
    for rank in (1000, 1):
        spy.rank = rank
        registry.changed()
        plan.update(work.batch())
        pool.check(run(plan, pool, work), work)
    assert plan.backend == ("spy" if graph else "torch")


@both_kinds
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "HND", "alibi": True, "sinks": True, "max_q_len": 1},
        {"layout": "blocked", "kv_dtype": torch.float8_e4m3fn, "k_scale": 0.5, "head_dim": 24},
        {"page_size": 1, "kv_heads": 1, "head_dim": 576, "value_dim": 512},
        {"kv": "padded", "page_size": None},
        {"kv": "ragged", "page_size": None, "return_lse": True},
    ],
    ids=str,
)
def test_warmup_needs_no_tensors_and_no_step(spy, graph, options):
    plan = Pool("cpu").plan(graph, **options)
    plan.warmup()
    assert spy.planned and len(spy.made) == 1


@both_kinds
def test_warmup_leaves_the_step_and_the_tensors_as_they_were(device, graph):
    pool = Pool(device)
    plan, work = pool.plan(graph), pool.work([30, 1], [70, 9])
    before = [x.clone() for x in (work.q, pool.k, pool.v)]
    plan.update(work.batch())
    plan.warmup()
    plan.warmup(work.q, pool.k, pool.v)
    with pytest.raises(InvalidInput, match="q: got q_heads"):
        plan.warmup(work.q[:, :4], pool.k, pool.v)
    pool.check(run(plan, pool, work), work)
    assert all(map(torch.equal, before, (work.q, pool.k, pool.v)))


def test_warmup_builds_the_backend_of_each_kind_of_batch(spy):
    general = spy.rows[0]
    spy.rows = (dataclasses.replace(general, max_q_len=1), general)
    pool = Pool("cpu")
    plan = pool.plan()
    plan.warmup()
    assert {backend.row for backend in spy.made} == set(spy.rows)


def test_a_captured_graph_plan_takes_batches_larger_than_the_captured_q(as_if_capturing):
    pool = Pool("cpu")
    plan = pool.plan(graph=True)
    for size in (1, 2, 4):
        work = pool.work([1] * size, [9] * size)
        plan.update(work.batch(implied=True))
        with as_if_capturing:
            pool.check(run(plan, pool, work), work)


def test_pages_outside_a_captured_cache_are_refused_for_as_long_as_it_lives(as_if_capturing):
    pool, large = Pool("cpu", pages=2), Pool("cpu", pages=50)
    plan, work = pool.plan(graph=True), pool.work([1], [9])
    far = work._replace(table=work.table + 40)
    plan.update(work.batch())
    with as_if_capturing:
        run(plan, pool, work)
    with pytest.raises(InvalidInput, match="page_table"):
        plan.update(far.batch())
    del pool
    plan.update(far.batch())
    large.check(run(plan, large, far), far)


def test_a_capture_fixes_the_queries_of_batches_that_leave_them_out(as_if_capturing):
    pool = Pool("cpu")
    plan, drafts = pool.plan(graph=True, max_q_len=4), pool.work([4, 4], [20, 9], draft=4)
    plan.update(drafts.batch(implied=True))
    with as_if_capturing:
        run(plan, pool, drafts)
    single = pool.work([1, 1], [20, 9])
    with pytest.raises(InvalidInput, match="than was captured"):
        run(plan, pool, single)
    plan.update(single.batch())
    with as_if_capturing:
        pool.check(run(plan, pool, single), single)
    with pytest.raises(InvalidInput, match="no query lengths"):
        plan.update(single.batch(implied=True))


def test_a_run_that_would_plan_is_not_captured(as_if_capturing):
    pool = Pool("cpu")
    plan, work = pool.plan(graph=True), pool.work([2, 2], [20, 9], draft=2)
    plan.update(work.batch(implied=True))
    with as_if_capturing, pytest.raises(InvalidInput, match="would have to plan"):
        run(plan, pool, work)
    plan.update(work.batch())
    with as_if_capturing, pytest.raises(InvalidInput, match="would have to plan"):
        run(plan, pool, work, sinks=torch.zeros(8))


def test_an_eager_plan_that_was_captured_refuses_updates_that_its_graph_would_miss(as_if_capturing):
    pool = Pool("cpu")
    plan, work = pool.plan(), pool.work([1], [9])
    plan.update(work.batch())
    run(plan, pool, work)
    with as_if_capturing:
        run(plan, pool, work)
    with pytest.raises(InvalidInput, match="cuda_graph=True"):
        plan.update(work.batch())


@both_kinds
def test_a_plan_keeps_no_tensor_alive_and_is_freed_without_the_collector(device, graph):
    pool = Pool(device)
    plan, work = pool.plan(graph), pool.work([3, 1], [20, 9])
    plan.warmup()
    gc.collect()
    gc.disable()
    try:
        plan.update(work.batch())
        held = [weakref.ref(x.untyped_storage()) for x in (run(plan, pool, work), work.q, pool.k, pool.v)]
        del pool, work
        assert not any(ref() is not None for ref in held)
        plan = weakref.ref(plan)
        assert plan() is None
    finally:
        gc.enable()


@both_kinds
def test_a_plan_made_in_inference_mode_works_outside_it(triton_device, graph):
    pool = Pool(triton_device)
    work = pool.work([1, 1], [20, 9])
    with torch.inference_mode():
        plan = pool.plan(graph, backend="triton", max_q_len=1)
        plan.update(work.batch())
        run(plan, pool, work)
    plan.update(work.batch(triton_device))
    pool.check(run(plan, pool, work), work)


def test_backward_through_a_plan_says_why_it_cannot():
    pool = Pool("cpu")
    plan, work = pool.plan(), pool.work([3, 1], [20, 9])
    plan.update(work.batch())
    out = run(plan, pool, work, sinks=torch.zeros(8, requires_grad=True))
    pool.check(out, work, extras={"sinks": torch.zeros(8)})
    with pytest.raises(Unsupported, match="inference only"):
        out.sum().backward()


def test_a_plan_cannot_be_copied():
    with pytest.raises(TypeError, match="make another"):
        copy.deepcopy(Pool("cpu").plan())


def test_plans_on_different_threads_do_not_disturb_each_other(device):
    def serve(seed):
        pool = Pool(device, seed=seed)
        plan = pool.plan(graph=bool(seed % 2))
        for _ in range(10):
            work = pool.work(pool.random.integers(1, 10, 3).tolist(), pool.random.integers(10, 100, 3).tolist())
            plan.update(work.batch())
            pool.check(run(plan, pool, work), work)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))
