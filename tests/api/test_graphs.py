"""Real CUDA graphs, streams and threads."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import attnhub
from attnhub import InvalidInput
from tests.api.paged import Pool, Work

pytestmark = pytest.mark.gpu


def capture(fn):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fn()
    return graph, result


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def forbid_compiling(monkeypatch):
    """Call it once warm-up is over."""
    import triton

    from attnhub.kernels import launch

    def fail(*args, **kwargs):
        pytest.fail("a kernel was compiled or loaded after warm-up")

    def forbid():
        monkeypatch.setattr(triton, "compile", fail)
        monkeypatch.setattr(launch.Compiled, "__init__", fail)

    return forbid


def kernels_of(fn):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fn()
        torch.cuda.synchronize()
    return sorted(event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)


class Traffic:
    """Sequences that arrive, grow and leave. Pages are handed out afresh, and a free page holds NaN."""

    def __init__(self, pool, seqs, tokens, kv_len):
        self.pool, self.seqs, self.tokens, self.kv_len = pool, seqs, tokens, kv_len
        self.free, self.live = pool.random.permutation(len(pool.k)).tolist(), []
        pool.k.fill_(torch.nan)
        pool.v.fill_(torch.nan)

    def step(self, number):
        pool, random = self.pool, self.pool.random
        leaving = 0.3 if number // 100 % 2 else 0.01  # The batch fills and drains in turn.
        for sequence in [each for each in self.live if random.random() < leaving or each["length"] >= self.kv_len]:
            self.live.remove(sequence)
            self.free += sequence["pages"]
            pool.k[sequence["pages"]] = pool.v[sequence["pages"]] = torch.nan
        q_lens, grown = [1] * len(self.live), [1] * len(self.live)
        while len(self.live) < self.seqs and random.random() < 0.5:
            self.live.append({"length": 0, "pages": []})
            grown.append(int(min(self.kv_len, 2 ** random.uniform(0, 12))))
            spare = self.tokens - sum(q_lens) - (self.seqs - len(self.live))
            q_lens.append(int(random.integers(1, min(grown[-1], spare) + 1)))
        table, slots = np.full((len(self.live), self.kv_len // 16), -1), [np.zeros(0, np.int64)]
        for row, sequence, count in zip(table, self.live, grown, strict=True):
            at = sequence["length"] + np.arange(count)
            sequence["length"] += count
            sequence["pages"] += [self.free.pop() for _ in range(at[-1] // 16 + 1 - len(sequence["pages"]))]
            row[: len(sequence["pages"])] = sequence["pages"]
            slots.append(row[at // 16] * 16 + at % 16)
        slots = torch.from_numpy(np.concatenate(slots)).to(pool.device)
        for cache in (pool.k, pool.v):
            cache.flatten(0, 1)[slots] = cache.new_empty(len(slots), *cache.shape[2:]).normal_()
        return q_lens, [sequence["length"] for sequence in self.live], table


@pytest.mark.parametrize("max_q_len", [1, None], ids=["decode", "mixed"])
def test_a_thousand_steps_of_arrivals_and_departures_under_replay(device, forbid_compiling, max_q_len):
    seqs, tokens, kv_len = 32, 32 if max_q_len else 256, 2048
    pool = Pool(device, pages=seqs * kv_len // 16)
    plan = pool.plan(True, backend="triton", max_q_len=max_q_len, max_seqs=seqs, max_tokens=tokens, max_kv_len=kv_len)
    traffic, q = Traffic(pool, seqs, tokens, kv_len), pool.normal(tokens, 8, 128)
    plan.warmup()
    forbid_compiling()
    plan.update(pool.work([1], [1]).batch())
    graphs = {rows: capture(lambda n=rows: plan.run(q[:n], pool.k, pool.v)) for rows in (4, tokens)}
    memory, sizes = set(), set()
    for step in range(1000):
        q_lens, kv_lens, table = traffic.step(step)
        rows = 4 if sum(q_lens) <= 4 else tokens
        work, (graph, out) = Work(q.normal_()[:rows], q_lens, kv_lens, table), graphs[rows]
        batch = work.batch(device if step % 3 else None)
        with no_synchronising():
            plan.update(batch)
            graph.replay()
            eager = plan.run(work.q, pool.k, pool.v)
        assert torch.equal(out, eager)
        sizes.add(len(q_lens))
        if step % 23 == 0:
            pool.check(out, work)
        if step % 100 == 99:
            del batch, eager
            plan.update(pool.work([1], [1]).batch())
            gc.collect()
            memory.add(torch.cuda.memory_allocated())
    assert {0, 1, seqs} <= sizes
    assert len(memory) == 1


def test_an_eager_plan_neither_compiles_nor_synchronises_after_warmup(device, forbid_compiling):
    pool = Pool(device, pages=500)
    plan = attnhub.Plan(pool.spec, device)
    plan.warmup()
    forbid_compiling()
    for q_lens, kv_lens in [([1], [7000]), ([700, 1, 1], [900, 3000, 16]), ([1] * 90, [300] * 90), ([16], [16])]:
        for on in (None, device):
            work = pool.work(q_lens, kv_lens)
            batch = work.batch(on)
            with no_synchronising():
                plan.update(batch)
                out = plan.run(work.q, pool.k, pool.v)
            pool.check(out, work)


def test_a_graph_survives_refused_batches_and_warmup(device):
    pool = Pool(device)
    plan, work = pool.plan(True, max_q_len=1), pool.work([1, 1], [20, 90])
    plan.warmup()
    plan.update(work.batch())
    graph, out = capture(lambda: plan.run(work.q, pool.k, pool.v))
    for batch in (pool.work([1] * 5, [9] * 5).batch(), work._replace(table=work.table + 24).batch()):
        with pytest.raises(InvalidInput):
            plan.update(batch)
    plan.warmup()
    graph.replay()
    pool.check(out, work)


def test_a_graph_plan_that_is_not_warm_is_not_captured(device):
    pool = Pool(device)
    plan, work = pool.plan(True, backend="triton", max_q_len=1), pool.work([1, 1], [20, 90])
    plan.update(work.batch())
    with pytest.raises(InvalidInput, match="warmup"):
        capture(lambda: plan.run(work.q + 0, pool.k, pool.v))


@pytest.mark.parametrize("how", ["update", "decode", "compiled"])
def test_device_lengths_can_be_planned_inside_the_graph(device, how):
    pool = Pool(device)
    plan, work = pool.plan(True, max_q_len=1), pool.work([1] * 3, [100] * 3)
    kv_lens, table = torch.ones(3, dtype=torch.int32, device=device), torch.tensor(work.table, device=device)

    def step():
        batch = attnhub.Batch.paged(kv_lens=kv_lens, page_table=table, max_kv_len=100)
        if how == "decode":
            return attnhub.decode(work.q, pool.k, pool.v, batch)
        plan.update(batch)
        return plan.run(work.q, pool.k, pool.v)

    step = torch.compile(step, fullgraph=True) if how == "compiled" else step
    step()
    graph, out = capture(step)
    for lengths in ([100, 0, 17], [3, 64, 99]):
        work = pool.work([1] * 3, [100] * 3)._replace(q=work.q, kv_lens=lengths)
        kv_lens.copy_(torch.tensor(lengths))
        table.copy_(torch.tensor(work.table))
        graph.replay()
        pool.check(out, work)


@pytest.mark.parametrize(("call", "q_lens"), [(attnhub.decode, [1, 1]), (attnhub.prefill, [200, 1])])
def test_a_captured_plain_call_holds_no_planning_and_outlives_its_batch(device, call, q_lens):
    pool = Pool(device, pages=200)
    work = pool.work(q_lens, [3000, 90])
    batches = [work.batch()]

    def layer():
        return call(work.q, pool.k, pool.v, batches[0])

    first, later = kernels_of(layer), kernels_of(layer)
    graph, out = capture(layer)
    assert kernels_of(graph.replay) == later != first
    batches.clear()
    for _ in range(3):
        other = pool.work(q_lens, [300, 2000])
        call(other.q, pool.k, pool.v, other.batch())
    out.zero_()
    graph.replay()
    pool.check(out, work)


def test_a_plain_call_can_be_captured_with_a_batch_that_has_not_run(device):
    pool = Pool(device)
    work = pool.work([1, 1], [300, 90])
    attnhub.decode(work.q, pool.k, pool.v, work.batch())
    graph, out = capture(lambda: attnhub.decode(work.q, pool.k, pool.v, work.batch()))
    for _ in range(20):  # These would take over any pinned memory that the graph's copies still read.
        other = pool.work([1, 1], [5, 200])
        attnhub.decode(other.q, pool.k, pool.v, other.batch())
        torch.cuda.synchronize()
    graph.replay()
    pool.check(out, work)


def test_the_host_may_run_far_ahead_of_the_device(device):
    pool = Pool(device)
    plan = pool.plan(True, max_q_len=1)
    works = [pool.work([1] * 4, pool.random.integers(1, 101, 4).tolist()) for _ in range(30)]
    plan.warmup()
    torch.cuda._sleep(200_000_000)
    results = []
    for work in works:
        plan.update(work.batch())
        results.append((plan.run(work.q, pool.k, pool.v), attnhub.decode(work.q, pool.k, pool.v, work.batch())))
    for work, (planned, plain) in zip(works, results, strict=True):
        pool.check(planned, work)
        pool.check(plain, work)


@pytest.mark.parametrize("streams", ["own", "shared"])
def test_threads_on_their_own_or_one_stream_do_not_disturb_each_other(device, streams):
    pool = Pool(device, pages=300)
    common = pool.work([1, 1], [4000, 700])  # Long enough to be split, which goes through a workspace.
    batch = common.batch()
    works = [[pool.work([1, 1], pool.random.integers(500, 4000, 2).tolist()) for _ in range(40)] for _ in range(3)]
    torch.cuda.synchronize()

    def serve(own):
        with torch.cuda.stream(torch.cuda.Stream() if streams == "own" else None):
            plan, results = pool.plan(True, max_q_len=1, max_kv_len=4000), []
            torch.cuda._sleep(50_000_000)  # Lets the queues fill, so that the streams' kernels overlap.
            for work in own:
                plan.update(work.batch())
                results.append((plan.run(work.q, pool.k, pool.v), work))
                results.append((attnhub.decode(work.q, pool.k, pool.v, batch), common._replace(q=work.q)))
            torch.cuda.current_stream().synchronize()
            return results

    with ThreadPoolExecutor(3) as threads:
        for results in list(threads.map(serve, works)):
            for out, work in results:
                pool.check(out, work)


@pytest.mark.parametrize("seqs", [3, 6000])
def test_an_update_from_host_lengths_returns_while_the_device_is_busy(device, seqs):
    """Sync debug mode sees only torch's own waits, and not the driver's in a copy from ordinary memory."""
    pool = Pool(device)
    plan = pool.plan(backend="triton", max_seqs=seqs, max_tokens=seqs)
    first, second = (pool.work([1] * seqs, [n] * seqs) for n in (5, 9))
    for work in (first, second, first):
        plan.update(work.batch())
        plan.run(work.q, pool.k, pool.v)
    expected, batch = attnhub.prefill(second.q, pool.k, pool.v, second.batch(), backend="triton"), second.batch()
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    plan.update(batch)
    assert not torch.cuda.current_stream().query()
    assert torch.equal(plan.run(second.q, pool.k, pool.v), expected)
