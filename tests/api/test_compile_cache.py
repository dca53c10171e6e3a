"""The cache operations under `torch.compile`: eager's results, in one graph, and in the caller's own memory."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import metrics

import attnhub
from attnhub import Unsupported
from tests.api.paged import Pool
from tests.api.test_compile import compiled, fresh_compiler  # noqa: F401

PAGES = 512
# How an engine may hold a layer's cache, from K and V `[pages, page, Hkv, D]`, and how it gets them back.
STORAGES = {
    "apart": (lambda k, v: (k.clone(), v.clone()), lambda k, v: (k, v)),
    "stacked": (lambda k, v: (torch.stack([k, v]),), lambda kv: (kv[0], kv[1])),
    "halves": (lambda k, v: (torch.stack([k, v], 1),), lambda kv: kv.unbind(1)),
    "flat": (
        lambda k, v: (k.flatten(0, 1).clone(), v.flatten(0, 1).clone()),
        lambda *kv: [x.unflatten(0, (-1, 16)) for x in kv],
    ),
    "joined": (
        lambda k, v: (torch.cat([k, v], 3).transpose(1, 2).contiguous(),),
        lambda kv: kv.transpose(1, 2).chunk(2, 3),
    ),
    "bytes": (
        lambda *kv: [x.to(torch.float8_e4m3fn).view(torch.uint8) for x in kv],
        lambda *kv: [x.view(torch.float8_e4m3fn) for x in kv],
    ),
}


@pytest.fixture(autouse=True)
def no_saved_graphs():
    """Inductor's cache does not tell views of one tensor from separate ones, so one case would answer for another."""
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def largest_allocation(fn):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        fn()
    return max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())


@pytest.mark.parametrize(
    ("storage", "views"),
    [each for each in itertools.product(STORAGES, ["inside", "outside"]) if each != ("bytes", "inside")],
)
def test_two_layers_write_and_read_their_cache_without_copying_it(device, storage, views):
    """A change of dtype inside the graph is left out: Inductor then copies the tensor onto itself, as the docs say."""
    pool, (store, split) = Pool(device, PAGES), STORAGES[storage]
    ours, eager, plan = (
        store(pool.k, pool.v),
        store(pool.k, pool.v),
        pool.plan(kv_dtype=split(*store(pool.k, pool.v))[0].dtype),
    )
    cos, sin = pool.normal(2, 100, 4).float()

    def model(q, k, v, positions, slots, batch, *cache):
        k_cache, v_cache = split(*cache) if views == "inside" else cache
        q = attnhub.rope_write(q, k, v, k_cache, v_cache, positions, slots, cos, sin, k_scale=0.5)
        first = plan.run(q, k_cache, v_cache)
        attnhub.write_kv(v, k, k_cache, v_cache, slots)
        return first, attnhub.prefill(first, k_cache, v_cache, batch)

    graph = compiled(model)
    metrics.reset()
    if views == "outside":
        ours, eager = split(*ours), split(*eager)
    for kv_lens in ([20, 9], [5, 70]):
        work = pool.work([1, 1], kv_lens)
        positions = torch.tensor(kv_lens) - 1
        slots = torch.as_tensor(work.table)[range(2), positions // 16] * 16 + positions % 16
        step = (work.q, *pool.normal(2, 2, 2, pool.spec.head_dim), positions.to(device), slots.to(device), work.batch())
        plan.update(step[-1])
        torch.testing.assert_close(graph(*step, *ours), model(*step, *eager), rtol=0, atol=0)
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(ours, eager, strict=True))
    assert metrics.generated_kernel_count == 0  # The model has no work for Inductor, so a kernel would be a copy.
    assert largest_allocation(lambda: graph(*step, *ours)) < pool.k.numel() < largest_allocation(pool.k.clone)


def xformers_mask(q_lens, kv_lens, padding, device):
    starts = torch.tensor([0, *q_lens], device=device).cumsum(0, dtype=torch.int32)
    keys = SimpleNamespace(seqlen=torch.tensor(kv_lens, dtype=torch.int32, device=device), padding=padding)
    return SimpleNamespace(q_seqinfo=SimpleNamespace(seqstart=starts, seqstart_py=starts.tolist()), k_seqinfo=keys)


@pytest.mark.parametrize("bias", ["batch", "mask"])
def test_rope_padded_takes_each_step_in_one_graph(device, bias):
    pool = Pool(device)
    ours, eager = (torch.stack([pool.k[:2], pool.v[:2]]).unbind() for _ in range(2))

    def rope(q, k, v, attn_bias, first, *cache):
        options = {"theta": 500.0, "use_dynamic_scaling": True, "adjacents": False, "first_seqpos": first}
        return attnhub.rope_padded(q, k, v, *cache, attn_bias, out_q=q if bias == "mask" else None, **options)

    graph = compiled(rope)
    metrics.reset()
    for q_lens, kv_lens in (([2, 1], [5, 16]), ([1, 2], [9, 2])):
        q, k, v = (pool.normal(1, 3, heads, pool.spec.head_dim) for heads in (8, 2, 2))
        batch = attnhub.Batch.padded(q_lens=q_lens, kv_lens=kv_lens)
        rest = (
            k,
            v,
            batch if bias == "batch" else xformers_mask(q_lens, kv_lens, 16, device),
            torch.tensor(kv_lens, device=device),
        )
        assert torch.equal(graph(q.clone(), *rest, *ours), rope(q.clone(), *rest, *eager))
        assert all(map(torch.equal, ours, eager)) and not torch.equal(ours[0], pool.k[:2])
    assert bias == "mask" or metrics.generated_kernel_count == 0  # A kernel would be a copy.


def test_merge_compiles_and_refuses_backward(device):
    pool = Pool(device)
    parts = (pool.normal(3, 8, 16), pool.normal(3, 8).float(), pool.normal(3, 8, 16), pool.normal(3, 8).float())
    torch.testing.assert_close(compiled(attnhub.merge)(*parts), attnhub.merge(*parts), rtol=0, atol=0)
    torch.compiler.reset()
    out, _ = compiled(attnhub.merge, "aot_eager")(parts[0].requires_grad_(), *parts[1:])
    with pytest.raises(Unsupported, match="inference only"):
        out.sum().backward()


def test_the_cache_operators_pass_opcheck(device):
    pool, ops = Pool(device, pages=2), torch.ops.attnhub
    q, k, v = (pool.normal(2, heads, pool.spec.head_dim) for heads in (8, 2, 2))
    out, at, table, lse = (
        torch.zeros_like(q),
        torch.tensor([3, 1], device=device),
        pool.normal(9, 4),
        pool.normal(2, 8).float(),
    )
    options = ("NHD", None, 0.5, torch.ones(1, device=device), None, None)
    batch, rope = attnhub.Batch.padded(kv_lens=[5, 9]), (1e4, 1.0, False, 8192.0, 16.0, 1.0, 32.0, True, "")
    new = [x[None] for x in (out, q, k, v)]
    torch.library.opcheck(ops.write_kv, (k, v, pool.k, pool.v, at, *options))
    torch.library.opcheck(ops.rope_write, (out, q, k, v, pool.k, pool.v, at, at, table, table, True, *options))
    torch.library.opcheck(ops.merge, (out, lse.clone(), q, lse, -q, -lse, None))
    torch.library.opcheck(
        ops.rope_padded, (*new, pool.k, pool.v, None, at, batch._handle, None, None, 0, 0, None, *rope)
    )
