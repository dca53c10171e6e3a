"""Each route through the attention kernels, and what they promise about bad device values and compiling."""

import dataclasses
import weakref

import pytest
import torch

import attnhub
from attnhub.backends.triton import TritonBackend
from attnhub.conformance.cases.corpus import corpus
from attnhub.core import batch as batch_module
from attnhub.core import hardware
from attnhub.core.spec import FP8_DTYPES
from attnhub.kernels import launch
from attnhub.kernels.attention import config, passes, work_list
from attnhub.kernels.attention.variant import Variant
from attnhub.testing import Case, check


@pytest.fixture
def launches(monkeypatch):
    """Each pass that ran, as (its phase, whether a second launch combined the splits)."""
    seen, run = [], passes.Pass.run

    def watched(self, *args):
        seen.append((self.name.rpartition("_")[2], self.launches_combine))
        run(self, *args)

    monkeypatch.setattr(passes.Pass, "run", watched)
    return seen


def test_decode_takes_a_second_launch_only_for_many_splits(triton_device, launches):
    busy = (400, 3) * (launch.target_of(triton_device).num_sms // 4)
    check("triton", Case(call="decode", kv_lens=(90, 200)), triton_device)
    check("triton", Case(call="decode", kv="padded", kv_lens=busy, return_lse=True, sinks=True), triton_device)
    check("triton", Case(call="decode", kv_lens=(1500, 3), return_lse=True, q_heads=32, kv_heads=1), triton_device)
    assert launches == [("decode", False), ("decode", False), ("decode", True)]


def test_combining_in_the_kernel_gives_the_same_bits_layer_after_layer(triton_device, launches):
    torch.manual_seed(0)
    lens = [700, 300] * (launch.target_of(triton_device).num_sms // 4)
    q, k, v = (torch.randn(n, 1, 128, device=triton_device).bfloat16() for n in (len(lens), sum(lens), sum(lens)))
    batch = attnhub.Batch.ragged(q_lens=[1] * len(lens), kv_lens=lens)
    first, other, again = (attnhub.decode(x, k, v, batch, backend="triton") for x in (q, -q, q))
    assert launches == [("decode", False)] * 3
    assert torch.equal(first, again)
    torch.testing.assert_close(other, attnhub.decode(-q, k, v, batch, backend="reference"), rtol=2**-7, atol=2**-9)


def test_a_short_chunk_over_a_long_history_is_split(triton_device, launches):
    case = Case(q_lens=(20,), kv_lens=(1500,), q_heads=2, kv_heads=1, sinks=True, return_lse=True, spare_rows=3)
    check("triton", case, triton_device)
    assert launches == [("prefill", True)]


@pytest.mark.parametrize(("right", "combines"), [(0, False), (-1, True)])
def test_a_prompt_is_not_split_if_its_window_keeps_each_tile_short(triton_device, launches, right, combines):
    case = Case(q_lens=(1100,), kv_lens=(1100,), q_heads=1, kv_heads=1, causal=False, window_size=(63, right))
    check("triton", case.but(meta="device"), triton_device)
    assert launches == [("prefill", combines)]


@pytest.fixture
def shared_items(monkeypatch):
    """The number of shared tiles' work items in each pass that ran."""
    seen, run = [], passes.Pass.run

    def watched(self, *args):
        seen.append(int(self._list[work_list.SHARED_ITEMS.value]))
        run(self, *args)

    monkeypatch.setattr(passes.Pass, "run", watched)
    return seen


@pytest.mark.parametrize("at", range(6))
def test_the_cases_for_shared_pages_are_large_enough_to_be_read_once(triton_device, shared_items, at):
    cases = [case for case in corpus("small" if triton_device.type == "cuda" else "tiny", False) if case.common_keys]
    for case in cases[at::6]:
        shared_items.clear()
        # A replay launches nothing that could be watched, so a graph plan runs here without its graph.
        check("triton", case.but(check="plan") if case.check == "graph" else case, triton_device)
        assert any(shared_items), case
    assert cases[at::6]


@pytest.mark.gpu
@pytest.mark.parametrize("max_q_len", [1, None])
def test_a_captured_update_finds_the_groups_of_each_replay(triton_device, max_q_len):
    torch.manual_seed(0)
    spec = dataclasses.replace(Case(scale=None).spec, backend="triton", max_q_len=max_q_len)
    plan = attnhub.Plan(spec, triton_device, max_seqs=48, max_tokens=48, max_kv_len=4096, cuda_graph=True)
    q, k, v = (torch.randn(n, device=triton_device).bfloat16() for n in ((48, 4, 128), *[(48 * 256, 16, 2, 128)] * 2))
    own = torch.arange(48 * 256, dtype=torch.int32, device=triton_device).view(48, 256)
    table, lens, offsets = own.clone(), own[:, 0] // 32 + 3500, own[0, :49]
    plan.warmup()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.update(attnhub.Batch.paged(cu_seqlens_q=offsets, kv_lens=lens, page_table=table))
        out = plan.run(q, k, v)
    (attention,) = plan._runner._backend._variants.values()
    for groups in (48, 1, 5, 48, 24):
        table[:, :200] = own[torch.arange(48) % groups, :200]
        graph.replay()
        want = attnhub.decode(q, k, v, attnhub.Batch.paged(kv_lens=lens, page_table=table), backend="reference")
        torch.testing.assert_close(out, want, rtol=2**-7, atol=2**-9)
        assert bool(attention._passes[0]._list[work_list.SHARED_ITEMS.value]) == (groups < 48)


@pytest.mark.parametrize("option", [{"sliding_window": 2000}, {"alibi": True}, {"batch_invariant": True}], ids=str)
def test_options_that_shared_tiles_cannot_honour_leave_them_out(triton_device, option):
    target, case = launch.target_of(triton_device), Case(call="decode")
    plain, other = (next(config.portable_decode(x.spec, Variant(), target, 2)) for x in (case, case.but(**option)))
    assert plain.shared_rows and not other.shared_rows


def test_a_graph_plan_follows_a_page_map_that_moves_and_keeps_its_own_copy(triton_device, monkeypatch):
    monkeypatch.setattr(batch_module, "on_host", lambda tensor: False)
    spec = dataclasses.replace(Case(call="decode", scale=None).spec, backend="triton")
    plan = attnhub.Plan(spec, triton_device, max_seqs=2, max_tokens=2, max_kv_len=32, cuda_graph=True)
    q, k, v = (torch.randn(n, device=triton_device).bfloat16() for n in ((2, 4, 128), *[(4, 16, 2, 128)] * 2))
    lens, rows = (torch.tensor(x, dtype=torch.int32, device=triton_device) for x in ([20, 9], [1, 0]))
    plan.warmup()
    for pages, more in (([[0, 1], [2, 3]], {}), ([[3, 0], [1, 2]], {"page_rows": rows})):
        table = torch.tensor(pages, dtype=torch.int32, device=triton_device)
        batch = attnhub.Batch.paged(kv_lens=lens, page_table=table, **more)
        want = attnhub.decode(q, k, v, batch, backend="reference")
        plan.update(batch)
        if not more:
            table.zero_()
        torch.testing.assert_close(plan.run(q, k, v), want, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("fp8", FP8_DTYPES)
def test_every_fp8_value_is_widened_exactly(triton_device, fp8):
    v = torch.arange(256, dtype=torch.uint8, device=triton_device).view(1, 1, 256).view(fp8)
    k = torch.zeros(1, 1, 16, dtype=torch.uint8, device=triton_device).view(fp8)
    q = torch.ones(1, 1, 16, dtype=torch.float16, device=triton_device)
    out = attnhub.decode(q, k, v, attnhub.Batch.ragged(q_lens=[1]), backend="triton")
    torch.testing.assert_close(out.float(), v.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bfloat16_queries_beyond_float16_work_with_an_fp8_cache(triton_device, size):
    torch.manual_seed(0)
    k, v = torch.randn(2, 40, 1, 32, device=triton_device).to(torch.float8_e4m3fn)
    q = (torch.randn(1, 2, 32, device=triton_device) * size).bfloat16()
    batch = attnhub.Batch.ragged(q_lens=[1], kv_lens=[40])
    got, want = (attnhub.decode(q, k, v, batch, scale=0.3 / size, backend=name) for name in ("triton", "reference"))
    torch.testing.assert_close(got, want, rtol=2**-7, atol=2**-8)


def _fenced(shape, device, fill):
    """A tensor in the middle of a larger one that is all NaN."""
    size = torch.Size(shape).numel()
    whole = torch.full((3 * size,), torch.nan, dtype=torch.bfloat16, device=device)
    return whole, whole[size : 2 * size].view(shape).copy_(fill(shape))


@pytest.mark.parametrize("call", [attnhub.prefill, attnhub.decode])
@pytest.mark.parametrize("kv", ["dense", "rows", "csr", "ragged", "padded"])
def test_bad_device_values_touch_nothing_outside_the_tensors(triton_device, monkeypatch, kv, call):
    monkeypatch.setattr(batch_module, "on_host", lambda tensor: False)
    top = 2**31 - 1

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=triton_device)

    lens = {"cu_seqlens_q": ints(0, top, -5, 40), "kv_lens": ints(top, -top, 300)}
    batch = {
        "dense": lambda: attnhub.Batch.paged(page_table=ints([-1, 4] * 6, [top, 0] * 6, [5, -top] * 6), **lens),
        "rows": lambda: attnhub.Batch.paged(page_table=ints([-1, 4], [top, 0]), page_rows=ints(top, -top, 2), **lens),
        "csr": lambda: attnhub.Batch.paged(kv_indptr=ints(-9, top, 2, 0), kv_indices=ints(4, -1, top, 1), **lens),
        "ragged": lambda: attnhub.Batch.ragged(cu_seqlens_q=lens["cu_seqlens_q"], cu_seqlens_k=ints(-4, top, 50, 999)),
        "padded": lambda: attnhub.Batch.padded(kv_starts=ints(top, -3, 10), **lens),
    }[kv]()
    lead = (64,) if kv == "ragged" else (4, 16)
    (_, k), (_, v) = (_fenced((*lead, 2, 128), triton_device, torch.randn) for _ in range(2))
    rows = 3 if call is attnhub.decode else 24
    (_, q), (whole, out) = (_fenced((rows, 4, 128), triton_device, torch.randn) for _ in range(2))
    call(q, k, v, batch, out=out, backend="triton")
    assert out.isfinite().all()
    assert whole.isnan().sum() == 2 * out.numel()


def test_a_graph_plan_keeps_its_work_list_in_place_as_the_batch_grows(triton_device, monkeypatch):
    lists = []
    monkeypatch.setattr(passes.Pass, "run", lambda self, *args: lists.append(self._list))
    spec = dataclasses.replace(Case(call="decode", q_heads=8).spec, backend="triton")
    plan = attnhub.Plan(spec, triton_device, max_seqs=8, max_tokens=8, max_kv_len=16, cuda_graph=True)
    q, cache = (torch.zeros(n, dtype=spec.dtype, device=triton_device) for n in ((8, 8, 128), (1, 16, 2, 128)))
    for size in (1, 8):
        plan.update(attnhub.Batch.paged(kv_lens=[1] * size, page_table=[[0]] * size))
        plan.run(q, cache, cache.clone())
    assert len(lists) == 2
    assert lists[0] is lists[1]


def test_a_captured_call_keeps_the_page_map_that_it_converted(triton_device, monkeypatch):
    steps, alive, update = [], [], TritonBackend.update
    monkeypatch.setattr(TritonBackend, "update", lambda self, x: (steps.append(weakref.ref(x)), update(self, x)))
    monkeypatch.setattr(passes.Pass, "run", lambda *args: alive.append(steps[0]() is not None))
    monkeypatch.setattr(hardware, "capturing", lambda device: True)
    q, cache = (torch.zeros(n, dtype=torch.bfloat16, device=triton_device) for n in ((1, 8, 128), (1, 16, 2, 128)))
    attnhub.decode(q, cache, cache.clone(), attnhub.Batch.paged(kv_lens=[1], page_table=[[0]]), backend="triton")
    assert alive == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["prefill", "decode"])
def test_new_lengths_and_batch_sizes_compile_nothing(triton_device, call):
    shapes = [((1,), (1,)), ((1,) * 16, (16,) * 16), ((1,) * 3, (9000, 17, 256)), ((1,) * 700, (33,) * 700)]
    if call == "prefill":
        shapes += [((128,), (128,)), ((513, 1, 4), (3000, 900, 4))]
    compiled = None
    for q_lens, kv_lens in shapes:
        for meta in ("host", "device"):
            check("triton", Case(call=call, q_lens=q_lens, kv_lens=kv_lens, meta=meta), triton_device)
            compiled = compiled or launch._start.cache_info().misses
            assert launch._start.cache_info().misses == compiled


@pytest.mark.parametrize("dense", [True, False])
def test_each_captured_update_keeps_its_copy_of_the_page_map(triton_device, monkeypatch, dense):
    monkeypatch.setattr(batch_module, "on_host", lambda tensor: False)
    spec = dataclasses.replace(Case(call="decode").spec, backend="triton")
    plan = attnhub.Plan(spec, triton_device, max_seqs=2, max_tokens=2, max_kv_len=16, cuda_graph=True)
    plan.warmup()
    monkeypatch.setattr(hardware, "capturing", lambda device: True)
    numbers, copies = torch.arange(3, dtype=torch.int32, device=triton_device), []
    for size in (1, 2):
        pages = (
            {"page_table": numbers[:size, None]} if dense else {"kv_indptr": numbers[: size + 1], "kv_indices": numbers}
        )
        plan.update(attnhub.Batch.paged(kv_lens=numbers[:size], **pages))
        copies.append(weakref.ref(plan._step.page_map.indices.untyped_storage()))
    assert None not in [copy() for copy in copies]
    assert (copies[0]() is copies[1]()) == dense
