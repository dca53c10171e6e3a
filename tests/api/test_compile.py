"""`torch.compile(fullgraph=True)`: one graph for every step and plan, no copy of the cache, well-formed operators."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import attnhub
from attnhub import InvalidInput, Unsupported
from tests.api.paged import Pool, assert_attends

STEPS = [([3, 1], [20, 9]), ([1, 1, 1, 9], [5, 70, 33, 9]), ([7], [7]), ([2, 30], [90, 31])]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(fn, backend="inductor", **options):
    return torch.compile(fn, fullgraph=True, backend=backend, **options)


def growing(work):
    """Say that the number of tokens changes, as an engine does; torch would find out by compiling once more."""
    torch._dynamo.mark_dynamic(work.q, 0)
    return work


def test_a_dozen_plans_and_their_steps_share_one_graph(device):
    pool, counter = Pool(device), CompileCounterWithBackend("inductor")
    layer = compiled(lambda plan, q, k, v: plan.run(q, k, v), counter)
    for i in range(12):
        plan, work = pool.plan(graph=bool(i % 2), return_lse=True), growing(pool.work(*STEPS[i % 4]))
        plan.update(work.batch())
        pool.check(layer(plan, work.q, pool.k, pool.v), work, return_lse=True)
    assert counter.frame_count == 1


def test_prefill_takes_every_new_batch_and_every_option(device):
    pool, options = Pool(device), {"scale": 0.2, "window_size": (30, 0), "softcap": 3.0, "return_lse": True}
    per_head = torch.linspace(-0.2, 0.5, 8, device=device)
    extras = {"sinks": per_head, "alibi_slopes": per_head, "k_scale": 0.5, "v_scale": torch.tensor(2.0, device=device)}
    layer = compiled(lambda q, k, v, batch: attnhub.prefill(q, k, v, batch, num_splits=2, **options, **extras))
    for i in range(12):
        work = growing(pool.work(*STEPS[i % 4]))
        result = layer(work.q, pool.k, pool.v, work.batch(device if i % 2 else None))
        pool.check(result, work, extras=extras | {"v_scale": 2.0}, **options)


@pytest.mark.parametrize("draft", [None, 3])
def test_decode_writes_and_returns_out(device, draft):
    pool = Pool(device)
    layer = compiled(lambda q, k, v, batch, out: attnhub.decode(q, k, v, batch, out=out))
    for kv_lens in ([20, 9], [5, 70]):
        work = pool.work([draft or 1] * 2, kv_lens, draft=draft)
        out = torch.full_like(work.q, torch.nan)
        assert layer(work.q, pool.k, pool.v, work.batch(implied=True), out).data_ptr() == out.data_ptr()
        pool.check(out, work)


def test_a_batch_built_in_the_graph_is_planned_once_for_all_layers_and_works_outside(spy):
    pool = Pool("cpu")

    @compiled
    def model(q, k, v, q_lens, kv_lens, table):
        batch = attnhub.Batch.paged(q_lens=q_lens, kv_lens=kv_lens, page_table=table, max_kv_len=100)
        return attnhub.prefill(q, k, v, batch), attnhub.prefill(q, k, v, batch, k_scale=2.0), batch

    for step, (q_lens, kv_lens) in enumerate([([3, 1], [20, 9]), ([2, 2], [5, 30])], 1):
        work = pool.work(q_lens, kv_lens)
        first, second, batch = model(work.q, pool.k, pool.v, *map(torch.tensor, work[1:]))
        pool.check(first, work)
        pool.check(second, work, extras={"k_scale": 2.0})
        pool.check(attnhub.prefill(work.q, pool.k, pool.v, batch), work)
        assert (len(batch), len(spy.planned)) == (2, step)
    with pytest.raises(InvalidInput, match="max_kv_len"):
        model(work.q, pool.k, pool.v, *map(torch.tensor, ([2, 2], [5, 101], work.table)))


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_padded_and_ragged_batches_are_built_in_the_graph_from_changing_tensors(device, mode):
    pool = Pool(device, kv="padded", page_size=None)
    k, v, q = pool.k[:2], pool.v[:2], pool.normal(2, 8, pool.spec.head_dim)

    def model(q, k, v, ends, starts):
        q = q * 2
        padded = attnhub.decode(q, k, v, attnhub.Batch.padded(kv_lens=ends - starts, kv_starts=starts))
        batch = attnhub.Batch.ragged(q_lens=[1, 1], kv_lens=ends)
        return padded * 2, attnhub.prefill(q, k.flatten(0, 1), v.flatten(0, 1), batch) * 2

    model = compiled(model, "inductor" if device.type == "cuda" else "aot_eager", mode=mode)
    for ends, starts in [([9, 16], [0, 3]), ([4, 5], [2, 1]), ([16, 1], [15, 0]), ([7, 8], [0, 0]), ([3, 9], [1, 2])]:
        padded, ragged = model(q, k, v, *(torch.tensor(x, device=device) for x in (ends, starts)))
        pairs = [(k[b, starts[b] : ends[b]], v[b, starts[b] : ends[b]]) for b in range(2)]
        assert_attends(padded / 2, pool.spec, q * 2, [1, 1], pairs)
        pairs = zip(*(x.flatten(0, 1)[: sum(ends)].split(ends) for x in (k, v)), strict=True)
        assert_attends(ragged / 2, pool.spec, q * 2, [1, 1], pairs)


def test_updates_in_the_graph_keep_their_order(device):
    pool = Pool(device)
    plan, works = pool.plan(graph=True), [pool.work([3, 1], kv_lens) for kv_lens in ([20, 9], [5, 70], [33, 1])]

    @compiled
    def steps(qs, batches):
        results = [plan.run(qs[0], pool.k, pool.v)]
        for q, batch in zip(qs[1:], batches, strict=True):
            plan.update(batch)
            results.append(plan.run(q, pool.k, pool.v))
        return results

    for _ in range(2):
        plan.update(works[0].batch())
        results = steps([work.q for work in works], [work.batch() for work in works[1:]])
        for result, work in zip(results, works, strict=True):
            pool.check(result, work)


def test_bad_input_is_named_when_the_graph_runs():
    pool = Pool("cpu")
    work, layer = pool.work([3, 1], [20, 9]), compiled(attnhub.prefill)
    pool.check(layer(work.q, pool.k, pool.v, work.batch()), work)
    with pytest.raises(InvalidInput, match="q: got 4 rows"):
        layer(work.q, pool.k, pool.v, pool.work([3, 2], [20, 9]).batch())


@pytest.mark.parametrize("given_out", [False, True])
def test_inputs_that_require_grad_compile_and_backward_says_why_it_cannot(given_out):
    pool = Pool("cpu")
    work, weight = pool.work([3, 1], [20, 9]), torch.ones((), requires_grad=True)

    def layer(q, batch):
        return attnhub.prefill(q * weight, pool.k, pool.v, batch, out=torch.empty_like(q) if given_out else None)

    result = compiled(layer, "aot_eager")(work.q, work.batch())
    pool.check(result, work)
    with pytest.raises(Unsupported, match="inference only"):
        result.sum().backward()


def test_the_attention_operators_pass_opcheck(device):
    pool, ops = Pool(device), torch.ops.attnhub
    work = pool.work([3, 1], [20, 9])
    batch, plan = work.batch(), pool.plan(return_lse=True)
    lse, sinks = torch.zeros(4, 8, device=device), torch.zeros(8, device=device)
    tensors = (work.q, pool.k, pool.v, torch.zeros_like(work.q), lse, None, sinks, None, 0.5, None, None)
    options = (True, None, None, [4, 0], None, "tanh", None, False, False, True, None, 16)
    torch.library.opcheck(ops.update, (plan._handle, batch._handle))
    torch.library.opcheck(ops.run, (*tensors, plan._handle))
    torch.library.opcheck(ops.attend, (*tensors, batch._handle, False, *options))
    torch.library.opcheck(ops.inference_only, (work.q, [pool.k]))
    # Every handle is new, so the check that compares two runs' values does not apply to this one.
    lens = [None, None, torch.tensor([3, 1], device=device), *[None] * 8]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(ops.batch, ("padded", lens, None, 100), test_utils=checks)
