"""The `torch` backend against the oracle."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnhub
from attnhub.backends.torch import flash, tiles
from attnhub.core.spec import FP8_DTYPES

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def strided(x, how):
    """The same values in other memory, with NaN in the gaps."""
    if how == "dense":
        return x.contiguous()
    axis = {"outer": 0, "heads": -2, "last": -1}[how]
    return torch.stack([torch.full_like(x, torch.nan), x], axis % x.ndim + 1).select(axis % x.ndim + 1, 1)


def build(
    q_lens, kv_lens, kind, *, heads=(4, 2), dims=(16, 16), dtype=torch.float32, page=4, left=-1, device="cpu", **more
):
    """A step whose every unused slot holds NaN. `kind` is "ragged", "padded" or a paged layout."""
    size = len(q_lens)
    q = torch.randn(sum(q_lens) + more.get("spare_rows", 0), heads[0], dims[0]) * 1.5
    if kind == "ragged":
        shape, starts = (1, sum(kv_lens) + 3), torch.tensor([0, *kv_lens]).cumsum(0)
        slots = [starts[b] + torch.arange(n) for b, n in enumerate(kv_lens)]
        batch = attnhub.Batch.ragged(q_lens=q_lens, kv_lens=kv_lens)
    elif kind == "padded":
        shape, starts = (size, max(kv_lens) + 3), torch.randint(3, (size,))
        slots = [b * shape[1] + starts[b] + torch.arange(n) for b, n in enumerate(kv_lens)]
        batch = attnhub.Batch.padded(q_lens=q_lens, kv_lens=kv_lens, kv_starts=starts)
    else:
        counts = torch.tensor([-(-n // page) for n in kv_lens])
        shape = (int(counts.sum()) + 2, page)
        indices = torch.randperm(shape[0] - 1) + 1
        owned = indices[:-1].split(counts.tolist())
        slots = [
            (own[:, None] * page + torch.arange(page)).flatten()[:n] for own, n in zip(owned, kv_lens, strict=True)
        ]
        if more.get("csr"):
            pages = {"kv_indptr": torch.tensor([0, *counts]).cumsum(0), "kv_indices": indices.to(device)}
        else:
            pages = {"page_table": torch.nn.utils.rnn.pad_sequence(owned, True, -1).to(device)}
        batch = attnhub.Batch.paged(q_lens=q_lens, kv_lens=kv_lens, layout=kind, **pages)
    used = torch.cat(
        [at[max(0, len(at) - n - left) if left >= 0 else 0 :] for at, n in zip(slots, q_lens, strict=True)]
    )
    k, v = (torch.full((*shape, heads[1], dim), torch.nan) for dim in dims)
    for cache in (k, v):
        cache.flatten(0, 1)[used] = torch.randn(len(used), *cache.shape[2:])
    if kind == "ragged":
        k, v = k[0], v[0]
    elif kind == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    elif kind == "blocked":
        k, v = k.unflatten(3, (-1, 4)).movedim(1, 3), v.movedim(1, 3)
    how = more.get("strides", "dense")
    k, v = (strided(x.to(device, more.get("kv_dtype", dtype)), how) for x in (k, v))
    return strided(q.to(device, dtype), how), k, v, batch


def check(q, k, v, batch, **options):
    out = torch.full(
        (*q.shape[:2], v.shape[2] if k.ndim == 5 else v.shape[-1]), torch.nan, dtype=q.dtype, device=q.device
    )
    got = attnhub.prefill(q, k, v, batch, backend="torch", return_lse=True, out=out, **options)
    want = attnhub.prefill(q, k, v, batch, backend="reference", return_lse=True, **options)
    torch.testing.assert_close(got[0], want[0], atol=TOLERANCE[q.dtype], rtol=TOLERANCE[q.dtype] / 4, equal_nan=True)
    torch.testing.assert_close(
        got[1], want[1], atol=2e-5 if q.dtype == torch.float32 else 1e-3, rtol=1e-6, equal_nan=True
    )
    return got[0]


@pytest.fixture
def small_budgets(monkeypatch):
    """Make small inputs take many Q tiles, KV blocks and calls."""
    monkeypatch.setattr(tiles, "CPU_BUDGET", tiles.Budget(gather=1 << 11, scores=1 << 12))
    monkeypatch.setattr(tiles, "DEVICE_BUDGET", tiles.Budget(gather=1 << 12, scores=1 << 15))
    monkeypatch.setattr(tiles, "_READ_ONCE", 1 << 12)
    monkeypatch.setattr(flash, "_MAX_GATHER", 1 << 11)
    attnhub.dispatch.registry.changed()
    yield
    attnhub.dispatch.registry.changed()


def random_step(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size = rng.choice([1, 3, 12, 12])
    q_lens = [rng.choice([0, 1, 1, 1, 3, 3, 20, 150 if size < 12 else 1]) for _ in range(size)]
    kv_lens = [rng.choice([0, n, n, n + rng.randrange(9), n + rng.randrange(200), n // 2]) for n in q_lens]
    heads = rng.choice([(4, 2), (2, 2), (7, 1), (10, 2)])
    options = {"causal": rng.random() < 0.6, "scale": rng.choice([None, None, 0.3, 0.2, -0.2, 0.0])}
    for name, value in {
        "window_size": (rng.choice([-1, 0, 5, 70]), rng.choice([-1, 0, 3, 40])),
        "sinks": torch.randn(heads[0], device=device),
        "k_scale": rng.choice([0.7, torch.tensor([0.7], device=device)]),
        "v_scale": rng.choice([0.6, torch.tensor(0.6, device=device)]),
        "softcap": 2.0,
        "softcap_fn": "softsign",
        "alibi_slopes": torch.randn(heads[0], device=device) / 4,
        "batch_invariant": True,
        "attention_chunk": rng.choice([1, 7, 32, 100]),
    }.items():
        if rng.random() < (0.5 if name in ("window_size", "softcap_fn") else 0.15):
            options[name] = value
    dtype = rng.choice(list(TOLERANCE))
    tensors = build(
        q_lens,
        kv_lens,
        rng.choice(["ragged", "padded", "NHD", "HND", "blocked"]),
        heads=heads,
        dims=rng.choice([(16, 16)] * 4 + [(24, 8), (12, 20)]),
        dtype=dtype,
        kv_dtype=rng.choice([dtype] * 12 + list(FP8_DTYPES)),
        page=rng.choice([1, 3, 16]),
        left=options.get("window_size", (-1,))[0],
        csr=rng.random() < 0.5,
        strides=rng.choice(["dense", "dense", "outer", "heads", "last"]),
        spare_rows=rng.choice([0, 2]),
        device=device,
    )
    return tensors, options


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(150))
def test_random_steps(seed, device):
    tensors, options = random_step(seed, device)
    check(*tensors, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(150, 300))
def test_random_steps_in_many_blocks(seed, device, small_budgets):
    tensors, options = random_step(seed, device)
    check(*tensors, **options)


def emulated_flash(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, seqused_k, **window):
    """FlashAttention 2's packed entry point, by its documented rules."""
    assert cu_q.dtype == cu_k.dtype == seqused_k.dtype == torch.int32 and len(cu_q) == len(cu_k) == len(seqused_k) + 1
    assert q.dtype == k.dtype == v.dtype and q.stride(2) == k.stride(2) == v.stride(2) == 1 and scale > 0
    assert cu_q.diff().max() <= max_q and seqused_k.max() <= max_k and cu_q[-1] == len(q)
    left, right = (side if 0 <= side < max_k else max_k for side in window.values())
    out, lse = torch.zeros_like(q), torch.empty(q.shape[1], len(q))
    for b, keys in enumerate(seqused_k.tolist()):
        rows = slice(cu_q[b], cu_q[b + 1])
        own_k, own_v = (x[cu_k[b] :][:keys].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        back = torch.arange(keys - len(q[rows]), keys)[:, None] - torch.arange(keys)
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), own_k) * scale
        scores.masked_fill_((back > left) | (-back > (0 if causal else right)), -torch.inf)
        lse[:, rows] = scores.logsumexp(-1).nan_to_num(nan=torch.inf, neginf=torch.inf)
        out[rows] = torch.einsum("hqk,khd->qhd", (scores - lse[:, rows, None]).exp(), own_v).to(q.dtype)
    return out, lse, None, None, None


@pytest.mark.usefixtures("small_budgets")
def test_the_cuda_path_on_an_emulated_operator(monkeypatch):
    fits, sm80, calls = flash.fits, attnhub.core.hardware.target("sm80"), []
    monkeypatch.setattr(flash, "fits", lambda spec, _: fits(spec, sm80))
    monkeypatch.setattr(flash, "_MAX_SEQS", 5)
    monkeypatch.setattr(
        flash, "operator", lambda: lambda *args, **more: calls.append(1) or emulated_flash(*args, **more)
    )
    for seed in range(300, 450):
        tensors, options = random_step(seed, "cpu")
        check(*tensors, **options)
    q, k, v, batch = build([1, 1], [5, 0], "ragged", dtype=torch.float16)
    q[0, 1, 0] = torch.nan
    check(q, k, v, batch)
    assert len(calls) > 30


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 5), (1, 40), (3, 3)])
def test_nan_in_a_query_shows_in_its_row_alone(queries, keys, dtype, device):
    q, k, v, batch = build([queries] * 3, [keys] * 3, "NHD", dtype=dtype, device=device)
    q[1, 2, 0] = torch.nan
    assert check(q, k, v, batch).isnan().any(-1).nonzero().tolist() == [[1, 2]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_in_one_sequence_reaches_no_other(dtype, device):
    q, k, v, batch = build([2, 2, 2], [5, 7, 6], "ragged", dtype=dtype, device=device)
    k[5:12] = v[5:12] = torch.nan
    assert check(q, k, v, batch).isnan().flatten(1).any(1).tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}, {"sliding_window": 9}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_invariance(dtype, options, device):
    q_lens, kv_lens = [1, 1, 70, 1, 3, 3], [33, 35, 301, 40, 39, 3]
    q, k, v, batch = build(q_lens, kv_lens, "ragged", heads=(6, 2), dims=(20, 20), dtype=dtype, device=device)
    options = {"backend": "torch", "batch_invariant": True, **options}
    together = attnhub.prefill(q, k, v, batch, **options).split(q_lens)
    for b, qkv in enumerate(zip(q.split(q_lens), k[:-3].split(kv_lens), v[:-3].split(kv_lens), strict=True)):
        alone = attnhub.Batch.ragged(q_lens=q_lens[b : b + 1], kv_lens=kv_lens[b : b + 1])
        assert torch.equal(attnhub.prefill(*(x.clone() for x in qkv), alone, **options), together[b])


@pytest.mark.parametrize("options", [{}, {"sliding_window": 600}, {"causal": False, "window_size": (-1, 50)}])
@pytest.mark.parametrize("kind", ["ragged", "NHD"])
def test_long_chunked_prefills(kind, options):
    check(*build([700, 40], [900, 3000], kind, page=16), **options)


@pytest.mark.parametrize("kind", ["ragged", "padded", "HND"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prompts_of_every_class_of_length(kind, dtype):
    lens = [5, 300, 5, 17, 800, 17, 5, 1]
    check(*build(lens, lens, kind, dtype=dtype))


@pytest.mark.parametrize("heads", [(8, 8), (16, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decode_over_many_splits(heads, dtype):
    check(*build([1] * 4, [9000, 30, 513, 27], "NHD", heads=heads, dims=(64, 64), dtype=dtype, page=16))


def test_negative_slopes_keep_float32_accuracy_far_from_the_query():
    check(*build([1], [58_000], "NHD", page=16), alibi_slopes=torch.tensor([-0.7, -0.01, 0.3, 1.3]))


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}])
def test_autocast_changes_nothing(options):
    tensors = build([9, 1], [30, 12], "NHD")
    with torch.autocast("cpu", torch.bfloat16):
        check(*tensors, **options)


def test_nan_in_a_query_of_a_short_packed_prompt():
    q, k, v, batch = build([3, 9, 2], [3, 9, 2], "ragged", heads=(32, 2), dims=(128, 128))
    q[4, 2, 0] = torch.nan
    assert check(q, k, v, batch).isnan().any(-1).nonzero().tolist() == [[4, 2]]


def test_one_batch_serves_other_caches_and_modes():
    q, k, v, batch = build([1, 1, 5, 1], [30, 700, 9, 28], "NHD")
    with torch.inference_mode():
        check(q, k, v, batch)
    check(q.requires_grad_(), v, k, batch)
    check(q.detach(), strided(k, "outer"), strided(v, "heads"), batch)


class Watch(TorchDispatchMode):
    """Counts operators, and notes the largest tensor that one allocated."""

    def __init__(self):
        super().__init__()
        self.operators = self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given, made = ([x.untyped_storage() for x in tree_leaves(t) if torch.is_tensor(x)] for t in (args, result))
        known = {storage.data_ptr() for storage in given}
        self.largest = max([self.largest, *(s.nbytes() for s in made if s.data_ptr() not in known)])
        self.operators += 1
        return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_65536_short_sequences_take_few_operators(dtype, device):
    size = 65_536
    lens = torch.arange(size) % 4 + 1
    q = torch.randn(size, 2, 8, dtype=dtype, device=device)
    k, v = torch.randn(2, size, 4, 1, 8, dtype=dtype, device=device)
    batch = attnhub.Batch.paged(kv_lens=lens, page_table=torch.arange(size)[:, None])
    with Watch() as watch:
        out = attnhub.decode(q, k, v, batch, backend="torch")
    hidden = (torch.arange(4) >= lens[:, None, None]).to(device)
    want = (q.double() @ k[:, :, 0].double().mT / 8**0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v[
        :, :, 0
    ].double()
    torch.testing.assert_close(out.double(), want, atol=TOLERANCE[dtype], rtol=0)
    assert watch.operators < 1000


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}])
def test_a_long_prompt_holds_no_score_matrix(options):
    tokens = 8192
    q, k, v, batch = build([tokens], [tokens], "NHD", heads=(2, 1), dims=(8, 8), page=16)
    with Watch() as watch:
        attnhub.prefill(q, k, v, batch, backend="torch", **options)
    assert watch.largest <= tokens * tokens * 4 / 8


@pytest.mark.parametrize("kind", ["NHD", "HND", "blocked"])
def test_a_strided_cache_is_not_copied(kind, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # More threads gather more at once.
    q, k, v, batch = build([1], [40_000], kind, dims=(64, 64), page=16, strides="outer")
    with Watch() as watch:
        attnhub.decode(q, k, v, batch, backend="torch")
    assert watch.largest < k.numel() * k.element_size() / 4


def test_a_graph_plan_follows_its_live_batch():
    spec = attnhub.Spec(q_heads=4, kv_heads=2, head_dim=16, dtype=torch.float32, page_size=4, backend="torch")
    plan = attnhub.Plan(spec, "cpu", max_seqs=4, max_tokens=12, max_kv_len=64, cuda_graph=True)
    pool = torch.randn(2, 64, 4, 2, 16)
    for q_lens, kv_lens in ([5, 1, 1], [5, 60, 9]), ([1], [3]), ([], []):
        q, table = torch.randn(12, 4, 16), torch.randperm(64).view(4, 16)[: len(q_lens)]
        batch = attnhub.Batch.paged(q_lens=q_lens, kv_lens=kv_lens, page_table=table)
        plan.update(batch)
        torch.testing.assert_close(plan.run(q, *pool), attnhub.prefill(q, *pool, batch, backend="reference"))
