"""What a careless caller gets from `Spec`, `prefill`, `decode` and `Plan`: the argument's name, and nothing written."""

import fractions
import gc
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import attnhub
from attnhub import Batch, InvalidInput, Plan, Spec, Unsupported
from attnhub.core import batch as batch_module
from attnhub.core import metadata

SPEC = Spec(q_heads=4, kv_heads=2, head_dim=8, dtype=torch.float32, page_size=4)
Q, K, V = (
    torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    for seed, shape in enumerate([(3, 4, 8), (6, 4, 2, 8), (6, 4, 2, 8)])
)
NAN = float("nan")


def paged(**changes):
    return Batch.paged(**{"q_lens": [2, 1], "kv_lens": [5, 3], "page_table": [[1, 4], [2, -1]]} | changes)


def table(rows):
    return pytest.mark.parametrize(("change", "message"), rows, ids=[message for _, message in rows])


def refused(message):
    return pytest.raises(InvalidInput, match="^" + re.escape(message))


def assert_refused_untouched(call, change, message):
    """`call` is first made with good arguments, so that a remembered check cannot let the bad ones through."""
    good = {"q": Q.clone(), "k": K.clone(), "v": V.clone(), "batch": paged(), "out": torch.empty_like(Q)}
    expected = call(**good).clone()
    good["out"].fill_(7)
    with refused(message):
        call(**good | change)
    assert all(map(torch.equal, (good["q"], good["k"], good["v"]), (Q, K, V)))
    assert (good["out"] == 7).all()
    assert torch.equal(call(**good), expected)


OPTIONS = [
    ({"causal": None}, "causal: got None"),
    ({"causal": "False"}, "causal: got 'False'"),
    ({"causal": torch.ones(3, 3, dtype=torch.bool)}, "causal: got tensor"),
    ({"causal": np.ones((3, 3), bool)}, "causal: got array"),
    ({"return_lse": "yes"}, "return_lse: got 'yes'"),
    ({"scale": NAN}, "scale: got nan"),
    ({"scale": 1e39}, "scale: got 1e+39"),
    ({"scale": "0.5"}, "scale: got '0.5'"),
    ({"scale": torch.tensor(0.5)}, "scale: got tensor"),
    ({"sliding_window": 0}, "sliding_window: got 0"),
    ({"sliding_window": -1}, "sliding_window: got -1"),
    ({"sliding_window": 4.0}, "sliding_window: got 4.0"),
    ({"sliding_window": True}, "sliding_window: got True"),
    ({"sliding_window": (4, 0)}, "sliding_window: got (4, 0)"),
    ({"window_size": 4}, "window_size: got 4"),
    ({"window_size": (4, None)}, "window_size: got None"),
    ({"window_size": [-2, 0]}, "window_size: got -2"),
    ({"window_size": (4, 0), "sliding_window": 5}, "sliding_window and window_size: got both"),
    ({"softcap": -1.0}, "softcap: got -1.0"),
    ({"softcap": float("inf")}, "softcap: got inf"),
    ({"softcap": 30, "softcap_fn": torch.tanh}, "softcap_fn: got <built-in"),
    ({"num_splits": 0}, "num_splits: got 0"),
    ({"k_scale": NAN}, "k_scale: got nan"),
    ({"v_scale": 10**400}, "v_scale: got 1000"),
    ({"backend": ["torch"]}, "backend: got ['torch']"),
]
TENSORS = [
    ({"q": None}, "q: got NoneType"),
    ({"q": Q.numpy()}, "q: got ndarray"),
    ({"q": Q.flatten(1)}, "q: got shape (3, 32)"),
    ({"q": Q.double(), "k": K.double(), "v": V.double()}, "q: got dtype torch.float64"),
    ({"q": Q[:, :3]}, "q: got 3 heads"),
    ({"q": Q[:2], "out": None}, "q: got 2 rows, expected at least the batch's 3 tokens"),
    ({"q": Q.to_sparse()}, "q: got a sparse"),
    ({"q": Q[:1].expand(4_000_001, -1, -1)}, "q: got 4,000,001 tokens"),
    ({"k": (K, V)}, "k: got tuple"),
    ({"k": K.to("meta")}, "k: got a tensor on meta"),
    ({"k": torch.stack([K, V])}, "k: got shape (2, 6, 4, 2, 8), expected [pages, page, Hkv, D]"),
    ({"k": K.half(), "v": V.half()}, "k: got dtype torch.float16"),
    ({"k": K.byte(), "v": V.byte()}, "k: got dtype torch.uint8, expected q's torch.float32, or an FP8 type; view"),
    ({"k": K[..., :4]}, "k: got head size 4"),
    ({"v": V[:5]}, "v: got shape (5, 4, 2, 8)"),
    ({"v": V.half()}, "v: got dtype torch.float16"),
    ({"k": K[:4], "v": V[:4]}, "page_table: got page 4"),
    ({"out": torch.empty(3, 32)}, "out: got (3, 32)"),
    ({"out": Q.half()}, "out: got (3, 4, 8) torch.float16"),
    ({"out": Q.to("meta")}, "out: got a tensor on meta"),
    ({"out": torch.empty(8).expand_as(Q)}, "out: got strides (0, 0, 1)"),
    ({"alibi_slopes": [0.5] * 4}, "alibi_slopes: got list"),
    ({"alibi_slopes": torch.ones(2)}, "alibi_slopes: got (2,)"),
    ({"alibi_slopes": torch.ones(4, 2)}, "alibi_slopes: got (4, 2)"),
    ({"sinks": torch.ones(4, dtype=torch.int64)}, "sinks: got (4,) torch.int64"),
    ({"sinks": True}, "sinks: got bool"),
    ({"k_scale": torch.ones(4)}, "k_scale: got (4,)"),
    ({"k_scale": torch.tensor(NAN)}, "k_scale: got nan"),
    ({"v_scale": "1"}, "v_scale: got '1'"),
]
BATCHES = [
    ({"batch": [2, 1]}, "batch: got list"),
    ({"batch": paged(kv_lens=[9, 3])}, "kv_lens[0]: got 9, expected 0 to 8"),
    ({"batch": paged(kv_lens=[5, 5])}, "page_table: got page -1"),
    ({"batch": paged(page_table=[[1, 6], [2, 0]])}, "page_table: got page 6"),
    ({"batch": paged(page_table=[[1, 2**32 + 4], [2, 0]])}, "page_table: got page 4294967300"),
    ({"batch": paged(page_table=None, kv_indptr=[0, 1, 3], kv_indices=[1, 4, 2])}, "kv_lens[0]: got 5"),
    ({"batch": paged(page_table=None, kv_indptr=[0, 2, 3], kv_indices=[1, 4, 6])}, "kv_indices: got page 6"),
    ({"batch": paged(kv_lens=[5, 4], shared_prefix=4)}, "shared_prefix: got 4, but sequences 0 and 1 differ"),
    ({"batch": paged(kv_lens=torch.tensor([5, 3], device="meta"))}, "kv_lens: got a tensor on meta"),
]


@table(
    [
        *OPTIONS,
        ({"q_heads": 3}, "q_heads: got 3, expected a multiple of kv_heads"),
        ({"q_heads": 514}, "q_heads: got 514"),
        ({"kv_heads": None}, "kv_heads: got None"),
        ({"head_dim": 4096 / 32}, "head_dim: got 128.0"),
        ({"head_dim": 1025}, "head_dim: got 1025"),
        ({"value_dim": 0}, "value_dim: got 0"),
        ({"dtype": "float16"}, "dtype: got 'float16'"),
        ({"kv_dtype": torch.int8}, "kv_dtype: got torch.int8"),
        ({"kv": "dense"}, "kv: got 'dense'"),
        ({"page_size": None}, "page_size: got None"),
        ({"kv": "ragged"}, "page_size: got 4"),
        ({"kv": "padded", "page_size": None, "layout": "HND"}, "layout: got 'HND'"),
        ({"alibi": torch.ones(4)}, "alibi: got tensor"),
        ({"max_q_len": 0}, "max_q_len: got 0"),
    ]
)
def test_spec(change, message):
    with refused(message):
        replace(SPEC, **change)


def test_numpy_scalars_and_lists_from_a_config_are_taken():
    loose = replace(SPEC, head_dim=np.int64(8), scale=np.float32(0.5), causal=np.True_, window_size=[3, 0], softcap=0)
    assert {loose} == {replace(SPEC, scale=0.5, window_size=(3, 0))}


@table(
    [
        *OPTIONS,
        *TENSORS,
        *BATCHES,
        ({"q": Q[None], "out": None}, "q: got shape (1, 3, 4, 8), expected [tokens, Hq, D] for prefill"),
        ({"batch": paged(q_lens=None)}, "batch: got no query lengths"),
        ({"batch": paged(layout="HND")}, "kv_lens[0]: got 5, expected 0 to 4"),
        ({"batch": paged(layout="blocked")}, "k: got shape (6, 4, 2, 8), expected [pages, Hkv, D/x, page, x]"),
        ({"batch": Batch.ragged(q_lens=[3])}, "k: got shape (6, 4, 2, 8), expected [kv_tokens, Hkv, D]"),
        ({"batch": Batch.ragged(q_lens=[3], kv_lens=[5]), "k": K[0], "v": V[0]}, "k: got 4 rows"),
        ({"batch": Batch.padded(q_lens=[3], kv_lens=[5])}, "kv_lens[0]: got 5, expected 0 to 4"),
        ({"batch": Batch.padded(q_lens=[3], kv_lens=[3], kv_starts=[2])}, "kv_lens[0]: got 3, expected 0 to 2"),
        ({"batch": Batch.padded(q_lens=[0] * 7, kv_lens=[1] * 7)}, "k: got 6 sequences"),
        ({"backend": "flash-attn"}, "backend: got 'flash-attn', expected one of "),
    ]
)
def test_prefill(change, message):
    assert_refused_untouched(attnhub.prefill, change, message)


@table(
    [
        ({"batch": paged()}, "q_lens: got lengths [2, 1], expected 1 per sequence, as q has; or use prefill"),
        ({"batch": paged(q_lens=[0, 1])}, "q_lens: got lengths [0, 1]"),
        ({"q": Q[:1]}, "q: got 1 rows"),
        ({"q": Q[:2, :, None]}, "q: got 1 heads"),  # [B, Hq, 1, D], as transformers has it.
        ({"q": Q[None, :2]}, "q: got 2 rows"),
    ]
)
def test_decode(change, message):
    with refused(message):
        attnhub.decode(**{"q": Q[:2], "k": K, "v": V, "batch": paged(q_lens=None)} | change)


@pytest.mark.parametrize("cuda_graph", [False, True])
@table(
    [
        *TENSORS,
        *BATCHES,
        ({"q": Q[:, :2], "out": None}, "q: got q_heads 2, expected the plan's 4"),
        ({"q": Q.half(), "k": K.half(), "v": V.half()}, "q: got dtype torch.float16, expected the plan's"),
        ({"k": K[:, :2], "v": V[:, :2]}, "k: got page_size 2, expected the plan's 4"),
        ({"v": V[..., :4]}, "v: got value_dim 4"),
        ({"batch": Batch.ragged(q_lens=[3])}, "batch: got a ragged one"),
        ({"batch": paged(layout="HND")}, "batch: got a paged one (HND)"),
        ({"batch": paged(q_lens=[3, 1])}, "batch: got 4 tokens, expected at most 3"),
        ({"batch": paged(kv_lens=[10, 3], page_table=[[0] * 3] * 2)}, "batch: got 10 keys in a sequence"),
        ({"batch": Batch.paged(kv_lens=[1] * 3, page_table=[[0]] * 3)}, "batch: got 3 sequences"),
    ]
)
def test_a_plan_refuses_and_stays_usable(cuda_graph, change, message):
    plan = Plan(SPEC, "cpu", max_seqs=2, max_tokens=3, max_kv_len=9, cuda_graph=cuda_graph)

    def step(batch, **arguments):
        plan.update(batch)
        return plan.run(**arguments)

    assert_refused_untouched(step, change, message)


@table(
    [
        ({"spec": {"q_heads": 4}}, "spec: got dict"),
        ({"spec": replace(SPEC, backend="Torch")}, "backend: got 'Torch'"),
        ({"device": "gpu"}, "device: got 'gpu'"),
        ({"device": "cuda:99"}, "device: got cuda:99, expected one on this machine"),
        ({"device": torch.float16}, "device: got torch.float16"),
        ({"max_seqs": 0}, "max_seqs: got 0"),
        ({"max_kv_len": 1e5}, "max_kv_len: got 100000.0"),
        ({"cuda_graph": True, "max_seqs": 1, "max_tokens": 1}, "max_kv_len: got None"),
        ({"cuda_graph": True, "max_seqs": 10**6, "max_tokens": 1, "max_kv_len": 10**6}, "max_kv_len: got 1000000"),
    ]
)
def test_making_a_plan(change, message):
    with refused(message):
        Plan(**{"spec": SPEC, "device": "cpu"} | change)


def test_a_plan_needs_an_update_and_the_tensors_that_its_spec_announces():
    plan = Plan(replace(SPEC, sinks=True), "cpu")
    with refused("plan: got run() before any update()"):
        plan.run(Q, K, V, sinks=torch.ones(4))
    plan.update(paged())
    with refused("sinks: got None"):
        plan.run(Q, K, V)


def test_a_misspelt_default_backend_is_named(monkeypatch):
    monkeypatch.setenv("ATTNHUB_BACKEND", "tritom")
    with refused("ATTNHUB_BACKEND: got 'tritom'"):
        attnhub.prefill(Q, K, V, paged())


def test_a_named_backend_that_cannot_run_is_not_replaced():
    out = torch.full_like(Q, 7)
    with pytest.raises(Unsupported, match=r"npu: runs on ascend910b or ascend950, not on cpu \(remedy: "):
        attnhub.prefill(Q, K, V, paged(), out=out, backend="npu")
    assert (out == 7).all()


def test_the_errors_are_also_the_built_in_kinds():
    assert {attnhub.AttnHubError, ValueError} <= set(InvalidInput.__mro__)
    assert {attnhub.AttnHubError, NotImplementedError} <= set(Unsupported.__mro__)


@pytest.fixture
def reads(monkeypatch):
    """Makes every tensor count as on a device, and lists those that are read back."""
    read, to_host = [], metadata.to_host
    monkeypatch.setattr(batch_module, "on_host", lambda tensor: False)
    monkeypatch.setattr(metadata, "to_host", lambda x: (torch.is_tensor(x) and read.append(x), to_host(x))[1])
    return read


def on_device(**changes):
    given = {"cu_seqlens_q": [0, 2, 3], "kv_lens": [5, 3], "page_table": [[1, 4], [2, -1]]} | changes
    return Batch.paged(**{name: torch.tensor(x) if type(x) is list else x for name, x in given.items()})


@pytest.mark.parametrize("planned", [False, True])
@table(
    [
        ({"cu_seqlens_q": [1, 2, 3]}, "cu_seqlens_q[0]: got 1"),
        ({"cu_seqlens_q": [0, 3, 2]}, "cu_seqlens_q[2]: got 2 after 3"),
        ({"cu_seqlens_q": [0, 2, 4]}, "q: got 3 rows"),
        ({"max_q_len": 1}, "lengths in cu_seqlens_q[0]: got 2"),
        ({"kv_lens": [5, -3]}, "kv_lens[1]: got -3"),
        ({"kv_lens": [9, 3]}, "kv_lens[0]: got 9"),
        ({"max_kv_len": 4}, "kv_lens[0]: got 5"),
        ({"page_table": [[1, 6], [2, 0]]}, "page_table: got page 6"),
        ({"page_table": None, "kv_indptr": [0, 2, 4], "kv_indices": [1, 4, 2]}, "kv_indptr[2]: got 4"),
        ({"page_table": None, "kv_indptr": [0, 2, 3], "kv_indices": [1, -4, 2]}, "kv_indices: got page -4"),
    ]
)
def test_attnhub_check_reads_device_values(monkeypatch, reads, planned, change, message):
    monkeypatch.setenv("ATTNHUB_CHECK", "1")
    batch, out, plan = on_device(**change), torch.full_like(Q, 7), Plan(SPEC, "cpu")
    assert not reads
    for _ in range(2):  # A refusal is not forgotten.
        with refused(message):
            if planned:
                plan.update(batch)
                plan.run(Q, K, V, out=out)
            else:
                attnhub.prefill(Q, K, V, batch, out=out)
    assert (out == 7).all()


def test_without_it_only_lengths_are_read_and_once_a_batch(reads):
    batch, expected = on_device(), attnhub.prefill(Q, K, V, paged(), backend="torch")
    for options in ({}, {}, {"sliding_window": 100}):
        torch.testing.assert_close(attnhub.prefill(Q, K, V, batch, backend="torch", **options), expected)
    assert sorted(x.tolist() for x in reads) == [[0, 2, 3], [5, 3]]


def test_out_may_be_q():
    q = Q.clone()
    assert attnhub.prefill(q, K, V, paged(), out=q) is q
    assert torch.equal(q, attnhub.prefill(Q, K, V, paged()))


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "alibi_slopes", "k_scale"])
@pytest.mark.parametrize("out", ["none", "buffer", "view", "leaf", "q"])
def test_inputs_that_require_grad_work_and_backward_says_why_it_cannot(name, out):
    arguments = {
        "q": Q,
        "k": K,
        "v": V,
        "sinks": torch.ones(4),
        "alibi_slopes": torch.ones(4),
        "k_scale": torch.ones(1),
    }
    expected = attnhub.prefill(batch=paged(), return_lse=True, **arguments)
    arguments["q"] = Q.clone()
    arguments[name] = arguments[name].clone().requires_grad_() * 1  # Not a leaf, as inside a model.
    outs = {"buffer": torch.empty_like(Q), "view": torch.empty(2, *Q.shape)[1], "leaf": Q.clone().requires_grad_()}
    target = (outs | {"none": None, "q": arguments["q"]})[out]
    results = attnhub.prefill(batch=paged(), return_lse=True, out=target, **arguments)
    for got, want in zip(results, expected, strict=True):
        assert torch.equal(got, want)
        with pytest.raises(Unsupported, match="inference only"):
            got.sum().backward()


def test_a_reused_out_gathers_no_history():
    q, out, batch = Q.clone().requires_grad_(), torch.empty_like(Q), paged()
    first = attnhub.prefill(q, K, V, batch, out=out).grad_fn
    assert attnhub.prefill(q, K, V, batch, out=out) is out
    assert out.grad_fn is first


def test_a_batch_first_used_in_inference_mode_works_outside_it():
    batch = paged()
    with torch.inference_mode():
        expected = attnhub.prefill(Q, K, V, batch)
    assert torch.equal(attnhub.prefill(Q.clone().requires_grad_(), K, V, batch), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda: attnhub.Spec(q_heads=1, kv_heads=1, head_dim=8, dtype=torch.float32, kv=np.zeros(3)),
        lambda: attnhub.prefill(Q, K, V, paged(), scale=fractions.Fraction(10**400)),
        lambda: attnhub.available_backends(2**63),
    ],
)
def test_values_that_cannot_be_compared_are_named(call):
    with pytest.raises(attnhub.InvalidInput, match=r"^(kv|scale|device): got"):
        call()


def test_a_batch_that_the_garbage_collector_frees_leaves_no_broken_plan():
    cycle = [paged()]
    cycle.append(cycle)
    attnhub.prefill(Q, K, V, cycle[0], scale=0.123, out=torch.empty_like(Q))
    del cycle
    gc.collect()
    q = Q.clone()
    assert torch.equal(
        attnhub.prefill(q, K, V, paged(), scale=0.123, out=q), attnhub.prefill(Q, K, V, paged(), scale=0.123)
    )
