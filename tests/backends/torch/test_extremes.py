"""The `torch` and `reference` backends under huge numbers, shared pages and missing operators."""

import itertools
import types

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import attnhub
import attnhub.testing
from attnhub.backends.torch import flash, fused, schedule
from attnhub.conformance.run import checks
from tests.backends.emulators import nvidia
from tests.backends.torch.test_attention import (
    DEVICES,
    TOLERANCE,
    build,
    check,
    emulated_flash,
    random_step,
    small_budgets,
)

__all__ = ["small_budgets"]

BACKENDS = ["torch", "reference"]
LARGEST = torch.finfo(torch.float32).max
# Decodes of unequal length, which are padded to one; short prompts; and chunked prefills whose rows of q lie apart.
Q_LENS, KV_LENS = [1, 20, 1, 1, 5, 20, 3], [333, 150, 37, 35, 5, 147, 2]


def mean_of_seen(v, left=-1, more=0):
    """For equal scores: each query's mean of V as `[tokens, 4, D]`, with `more` rows of zeros among them."""
    means = []
    for queries, values in zip(Q_LENS, v[: sum(KV_LENS)].double().cpu().split(KV_LENS), strict=True):
        for end in range(len(values) - queries + 1, len(values) + 1):
            seen = values[max(end - 1 - left, 0) if left >= 0 else 0 : max(end, 0)]
            means.append(seen.sum(0) / max(len(seen) + more, 1))
    return torch.stack(means).repeat_interleave(2, 1)


def attend_to_equal_keys(query, key, backend, device, dtype=torch.float32, **options):
    """The output as float64, and V. The keys are read through a page table."""
    q = torch.as_tensor(query).to(device, dtype).expand(sum(Q_LENS), 4, 16).contiguous()
    k = torch.as_tensor(key).to(device, dtype).expand(sum(KV_LENS), 1, 2, 16).contiguous()
    v = torch.randn(k.shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    pages = {"kv_indptr": np.cumsum([0, *KV_LENS]), "kv_indices": np.arange(len(k))}
    batch = attnhub.Batch.paged(q_lens=Q_LENS, kv_lens=KV_LENS, **pages)
    return attnhub.prefill(q, k, v, batch, backend=backend, **options).double().cpu(), v[:, 0]


@pytest.mark.usefixtures("small_budgets")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("query", "key", "options"),
    [
        (2.0**12, 2.0**12, {}),
        (2.0**60, -(2.0**60), {}),
        (2.0**60, 2.0**60, {"sliding_window": 100}),
        (2.0**60, -(2.0**60), {"sliding_window": 100, "softcap": LARGEST}),
        (1.0, -1.0, {"scale": 1e30}),
        (2.0**70, 2.0**70, {"scale": 2.0**-40}),  # Only the product before the scale overflows.
        (2.0**70, -(2.0**70), {"scale": 2.0**-120}),
    ],
    ids=str,
)
def test_equal_huge_scores_give_the_mean(query, key, options, dtype, backend, device):
    out, v = attend_to_equal_keys(query, key, backend, device, dtype, **options)
    expected = mean_of_seen(v, options.get("sliding_window", 0) - 1)
    torch.testing.assert_close(out, expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.usefixtures("small_budgets", "no_private_operators")
@pytest.mark.parametrize("sign", [1, -1])
def test_the_path_of_other_devices_needs_no_second_pass(sign, monkeypatch):
    monkeypatch.setattr(fused, "in_range", lambda *_: True)
    sinks = torch.full((4,), sign * 2.0**104)
    out, v = attend_to_equal_keys(2.0**70, sign * 2.0**70, "torch", "cpu", scale=2.0**-40, sinks=sinks)
    torch.testing.assert_close(out, mean_of_seen(v, more=1), atol=2e-5, rtol=0)


@pytest.mark.usefixtures("small_budgets")
@pytest.mark.parametrize("backend", BACKENDS)
def test_equal_keys_tie_even_if_their_products_round(backend):
    query, key = torch.randn(2, 16, generator=torch.Generator().manual_seed(1)) * 1e15
    out, v = attend_to_equal_keys(query, key, backend, "cpu")
    torch.testing.assert_close(out, mean_of_seen(v), atol=2e-5, rtol=0)


@pytest.mark.usefixtures("small_budgets")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_sink_equal_to_huge_scores_counts_as_one_key(sign, backend, device):
    sinks = torch.tensor([sign * 2.0**102, -1e37, -torch.inf, 1e37], device=device)
    out, v = attend_to_equal_keys(2.0**50, sign * 2.0**50, backend, device, sinks=sinks)
    expected = torch.cat([mean_of_seen(v, more=1)[:, :1], mean_of_seen(v)[:, 1:3], torch.zeros(len(out), 1, 16)], 1)
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("score", [1e30, 1e37])
def test_a_masked_key_with_a_huge_score_has_no_weight(score, device):
    q, k, v, batch = build([2], [20], "ragged", device=device)
    q[:], k[:20] = torch.eye(16)[0], 0
    k[19, :, 0] = score
    check(q, k, v, batch, scale=1.0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("softcap_fn", ["tanh", "softsign"])
@pytest.mark.parametrize("softcap", [5e-324, 1e-40, 1e-3, 1e31, LARGEST])
def test_any_softcap(softcap, softcap_fn, device):
    torch.manual_seed(0)
    q, k, v, batch = build([1, 9], [40, 30], "NHD", device=device)
    q[0] = 0
    check(q, k, v, batch, softcap=softcap, softcap_fn=softcap_fn)
    if softcap < 1:
        check(q * 1e5, k, v, batch, softcap=softcap, softcap_fn=softcap_fn, scale=1e30)


@pytest.mark.usefixtures("small_budgets")
@pytest.mark.parametrize("device", DEVICES)
def test_huge_alibi_biases_and_scores(device):
    torch.manual_seed(0)
    q, k, v, batch = build([1, 9, 1], [300, 30, 290], "NHD", device=device)
    q, k = (x.mul_(8).round_().div_(8) for x in (q, k))  # Exact products: a cancelling sum would set the LSE's error.
    check(q, k, v, batch, scale=1e30, alibi_slopes=torch.tensor([3e34, -3e34, 1e30, 0], device=device))


def test_merging_equal_huge_lses_gives_the_mean():
    a, b, lse = torch.ones(1, 2, 8), torch.zeros(1, 2, 8), torch.tensor([[1e20, -1e37]])
    assert torch.equal(attnhub.merge(a, lse, b, lse, backend="reference")[0], a / 2)


@pytest.fixture
def cuda_path(monkeypatch):
    """The CPU takes the path of an sm80 GPU, through an emulated operator."""
    fits, sm80 = flash.fits, attnhub.core.hardware.target("sm80")
    monkeypatch.setattr(flash, "fits", lambda spec, _: fits(spec, sm80))
    monkeypatch.setattr(flash, "operator", lambda: emulated_flash, raising=False)
    attnhub.dispatch.registry.changed()
    yield
    attnhub.dispatch.registry.changed()


@pytest.mark.usefixtures("cuda_path")
def test_a_small_scale_keeps_the_cuda_operators_products_finite():
    torch.manual_seed(0)
    q, k, v, batch = build([1, 9], [40, 30], "NHD", dtype=torch.bfloat16)
    check(q * 2.0**65, k * 2.0**65, v, batch, scale=2.0**-132)


def peak_bytes(call, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sequences_that_share_their_pages_take_bounded_memory(dtype, device, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # More threads gather more at once.
    size, keys = (1024 if device == "cuda" else 32), 32_768
    cache, q = (torch.randn(shape, dtype=dtype, device=device) for shape in ((keys // 256, 256, 1, 8), (size, 2, 8)))
    batch = attnhub.Batch.paged(kv_lens=[keys] * size, page_table=np.tile(np.arange(len(cache)), (size, 1)))
    assert peak_bytes(lambda: attnhub.decode(q, cache, cache, batch, backend="torch"), device) < 12 * size * keys


@pytest.mark.usefixtures("small_budgets")
@pytest.mark.parametrize("device", DEVICES)
def test_addresses_that_are_found_a_few_at_a_time(device, monkeypatch):
    monkeypatch.setattr(schedule.Schedule, "keeps_addresses", lambda *_: False)
    for seed in range(500, 515):
        tensors, options = random_step(seed, device)
        check(*tensors, **options)


@pytest.fixture
def no_private_operators(monkeypatch):
    class Aten:
        def __getattr__(self, name):
            if name == "_flash_attention_forward":
                raise AttributeError(name)
            return getattr(aten, name)

    aten = torch.ops.aten
    monkeypatch.setattr(torch.ops, "aten", Aten())
    monkeypatch.delattr(torch, "_scaled_dot_product_flash_attention_for_cpu")
    attnhub.dispatch.registry.changed()
    yield
    attnhub.dispatch.registry.changed()


@pytest.mark.usefixtures("no_private_operators")
@pytest.mark.parametrize("device", DEVICES)
def test_without_its_private_operators_it_uses_matrix_products_and_says_so(device):
    spec = attnhub.Spec(q_heads=4, kv_heads=2, head_dim=16, dtype=torch.bfloat16, kv="ragged", backend="torch")
    assert "named: matrix products" in str(attnhub.explain(spec, device))
    for kind in ("ragged", "NHD"):
        check(*build([1, 9, 5], [30, 9, 40], kind, dtype=spec.dtype, device=device))


@pytest.mark.parametrize("arguments", [None, ["query", "scale"]], ids=["gone", "changed"])
def test_explain_names_the_cuda_operator_only_if_it_can_be_called(arguments, machine):
    machine.become("sm80").patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    spec = attnhub.Spec(q_heads=4, kv_heads=2, head_dim=16, dtype=torch.bfloat16, kv="ragged", backend="torch")
    assert "torch's FlashAttention" in str(attnhub.explain(spec, "cpu"))
    packet = types.SimpleNamespace()
    if arguments:
        schema = types.SimpleNamespace(arguments=[types.SimpleNamespace(name=name) for name in arguments])
        packet.default = types.SimpleNamespace(_schema=schema)
    machine.patch.setattr(torch.ops.aten, "_flash_attention_forward", packet)
    assert "named: matrix products" in str(attnhub.explain(spec, "cpu"))


def test_cudnn_updates_a_graph_plan_without_a_private_operator(machine):
    nvidia.with_cudnn(machine)
    machine.patch.setattr(checks, "captured", lambda call, device: call)
    machine.patch.delattr(torch, "_foreach_copy_")
    attnhub.testing.check("cudnn", attnhub.testing.Case(check="graph", kv="ragged"))
