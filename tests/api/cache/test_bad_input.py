"""Bad input to the cache operations, the choice of their backend, and autograd."""

import re

import pytest
import torch

import attnhub
from attnhub import Batch
from attnhub.core.support import Refusal
from attnhub.dispatch import registry
from tests.api.cache.helpers import as_device_values, padded_mask  # noqa: F401


def ones(*shape, **options):
    return torch.ones(shape, **options)


def arguments(op):
    """A valid call, whose caches hold zeros."""
    if op == "merge":
        return {"out_a": ones(3, 4, 8), "lse_a": ones(3, 4), "out_b": ones(3, 4, 8), "lse_b": ones(3, 4)}
    if op == "rope_padded":
        new = {"xq": ones(1, 3, 4, 8), "xk": ones(1, 3, 2, 8), "xv": ones(1, 3, 2, 8)}
        caches = {name: torch.zeros(1, 10, 2, 8) for name in ("cache_k", "cache_v")}
        return new | caches | {"attn_bias": Batch.padded(q_lens=[2, 1], kv_lens=[2, 5])}
    given = {"k": ones(3, 2, 8), "v": ones(3, 2, 8), "slots": torch.tensor([0, 7, 19])}
    given |= {name: torch.zeros(5, 4, 2, 8) for name in ("k_cache", "v_cache")}
    rope = {"q": ones(3, 4, 8), "positions": torch.tensor([0, 1, 5]), "cos": ones(6, 4), "sin": ones(6, 4)}
    return given | rope if op == "rope_write" else given


def assert_refused(op, changes, message, error=attnhub.InvalidInput):
    given = arguments(op) | changes
    with pytest.raises(error, match=message):
        getattr(attnhub, op)(**given)
    caches = [x for name, x in given.items() if "cache" in name and torch.is_tensor(x) and x.is_cpu]
    assert not any(cache.any() for cache in caches)


BAD_WRITES = [
    ("k", None),
    ("k", ones(3, 16)),
    ("k", ones(3, 1, 8)),
    ("k", ones(3, 2, 8, dtype=torch.float64)),
    ("k", ones(3, 2, 8).to_sparse()),
    ("v", ones(2, 2, 8)),
    ("v", ones(3, 2, 8, dtype=torch.float16)),
    ("v", ones(3, 2, 8, device="meta")),
    ("k_cache", torch.zeros(20, 2, 8)),
    ("k_cache", torch.zeros(5, 4, 1, 8).expand(5, 4, 2, 8)),
    ("v_cache", torch.zeros(4, 4, 2, 8)),
    ("v_cache", torch.zeros(5, 4, 2, 8, dtype=torch.float16)),
    ("v_cache", None),
    ("slots", [0, 1]),
    ("slots", [[0, 1, 2]]),
    ("slots", None),
    ("slots", torch.tensor([0.0, 1, 2])),
    ("slots", torch.tensor([0, 1, 20])),
    ("slots", torch.tensor([0, 1, 2], device="meta")),
    ("layout", "nhd"),
    ("layout", ["NHD"]),
    ("k_scale", 0.0),
    ("k_scale", float("nan")),
    ("k_scale", "1"),
    ("v_scale", torch.zeros(1)),
    ("v_scale", ones(3)),
    ("v_scale", ones(2, 1)),
    ("k_scale", torch.tensor([1.0, 0.0])),
    ("k_scale", torch.tensor([1.0, torch.inf])),
    ("backend", "nope"),
    ("backend", ["torch"]),
]
BAD = [(op, *bad) for op in ("write_kv", "rope_write") for bad in BAD_WRITES]
BAD += [
    ("rope_write", *bad)
    for bad in [
        ("q", [1.0]),
        ("q", ones(2, 4, 8)),
        ("q", ones(3, 4, 6)),
        ("q", ones(3, 4, 8, dtype=torch.float16)),
        ("positions", [0, 1]),
        ("positions", torch.tensor([0, 1, 6])),
        ("positions", torch.tensor([0, -1, 2])),
        ("cos", ones(6, 8)),
        ("cos", ones(6)),
        ("cos", ones(6, 4, dtype=torch.int32)),
        ("sin", ones(5, 4)),
        ("interleaved", "yes"),
    ]
]
BAD += [
    ("rope_padded", *bad)
    for bad in [
        ("xq", ones(3, 4, 8)),
        ("xq", ones(2, 3, 4, 8)),
        ("xq", ones(1, 3, 4, 7)),
        ("xk", ones(1, 3, 1, 2, 8)),
        ("xk", ones(1, 2, 2, 8)),
        ("xv", ones(1, 3, 1, 8)),
        ("cache_k", torch.zeros(1, 10, 1, 8)),
        ("cache_k", torch.zeros(10, 2, 8)),
        ("cache_k", torch.zeros(1, 10, 1, 8).expand(1, 10, 2, 8)),
        ("cache_k", torch.zeros(1, 10, 2, 8, dtype=torch.float16)),
        ("cache_v", torch.zeros(1, 12, 2, 8)),
        ("attn_bias", None),
        ("attn_bias", Batch.ragged(q_lens=[2, 1])),
        ("attn_bias", Batch.padded(q_lens=[2, 1], kv_lens=[2, 6])),
        ("attn_bias", Batch.padded(q_lens=[2, 1], kv_lens=[1, 5])),
        ("attn_bias", Batch.padded(q_lens=[2, 1], kv_lens=[2, 5], kv_starts=[0, 1])),
        ("attn_bias", padded_mask([2, 1], [2, 6], 5, "cpu")),
        ("attn_bias", padded_mask([2, 1], [1, 5], 5, "cpu")),
        ("out_q", ones(1, 3, 4, 4)),
        ("first_seqpos", [0, 0, 0]),
        ("seqpos", [0, 0]),
        ("seqpos", ones(3)),
        ("theta", 0),
        ("theta", torch.tensor(1e4)),
        ("linear_scale", float("inf")),
        ("internal_dtype", "f16"),
        ("adjacents", None),
    ]
]
BAD += [
    ("merge", *bad)
    for bad in [
        ("out_a", None),
        ("out_b", ones(3, 4, 4)),
        ("out_b", ones(3, 4, 8, dtype=torch.float16)),
        ("lse_a", ones(4, 3)),
        ("lse_b", ones(3, 4, dtype=torch.float16)),
        ("lse_b", 0.0),
    ]
]


@pytest.mark.parametrize(("op", "name", "value"), BAD, ids=[f"{op}-{name}" for op, name, _ in BAD])
def test_bad_input_is_named_and_nothing_is_written(op, name, value):
    getattr(attnhub, op)(**arguments(op))  # A valid call that is remembered must not excuse it.
    assert_refused(op, {name: value}, rf"^{re.escape(name)}\b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"first_seqpos": [0, 0], "seqpos": [0, 0, 0]}, "^first_seqpos and seqpos"),
        ({"use_dynamic_scaling": True, "dynamic_scale_factor": 0.0}, "^dynamic_scale_factor"),
        ({"attn_bias": Batch.padded(q_lens=[1, 1], kv_lens=[2, 5])}, "^xq: got 3 tokens"),
        ({"attn_bias": padded_mask([2, 2], [2, 5], 5, "cpu")}, "^xq: got 3 tokens"),
        ({"attn_bias": Batch.padded(kv_lens=[2, 5])}, "^xq: got 3 tokens"),
        ({"attn_bias": Batch.padded(kv_lens=[2, 2, 2])}, "^cache_k: .* the 3 sequences"),
        ({"attn_bias": padded_mask([2, 1], [2, 4], 4, "cpu")}, "^cache_k: .* padding of 4"),
    ],
)
def test_arguments_of_rope_padded_that_disagree(changes, message):
    assert_refused("rope_padded", changes, message)


@pytest.mark.usefixtures("as_device_values")
@pytest.mark.parametrize(
    ("op", "name", "make"),
    [
        ("write_kv", "slots", lambda: torch.tensor([0, 1, 20])),
        ("write_kv", "k_scale", lambda: torch.zeros(1)),
        ("rope_write", "slots", lambda: torch.tensor([0, 1, 20])),
        ("rope_write", "positions", lambda: torch.tensor([0, 1, 6])),
        ("rope_padded", "attn_bias", lambda: Batch.padded(q_lens=torch.tensor([2, 1]), kv_lens=torch.tensor([1, 5]))),
        ("rope_padded", "attn_bias", lambda: padded_mask([2, 1], [2, 6], 5, "cpu")),
    ],
)
def test_device_values_are_checked_on_request(op, name, make, monkeypatch):
    getattr(attnhub, op)(**arguments(op) | {name: make()})
    monkeypatch.setenv("ATTNHUB_CHECK", "1")
    getattr(attnhub, op)(**arguments(op))
    assert_refused(op, {name: make()}, f"^{name}")


@pytest.mark.parametrize("backend", ["torch", "reference", "triton"])
def test_no_tokens(backend, triton_device):
    x, cache = ones(0, 2, 8, device=triton_device), torch.zeros(1, 4, 2, 8, device=triton_device)
    table, batch = ones(6, 4, device=triton_device), Batch.padded(q_lens=[], kv_lens=[])
    attnhub.write_kv(x, x, cache, cache, [], backend=backend)
    assert attnhub.rope_write(x, x, x, cache, cache, [], [], table, table, backend=backend).shape == (0, 2, 8)
    assert attnhub.rope_padded(*[x[None]] * 3, cache, cache, batch, backend=backend).shape == (1, 0, 2, 8)
    assert not cache.any()


@pytest.fixture
def plugin():
    """A backend that outranks the others, writes sevens, and refuses scales."""

    class Sevens(attnhub.Backend):
        name, rank, cache_ops = "sevens", 1000, ("write_kv",)
        rows = (attnhub.Support(platforms=("cpu",), kv=("paged",), head_dims=(8,)),)

        @classmethod
        def bind_cache_op(cls, op, call):
            return Refusal("takes no scale", "leave it out") if call.k_scale else lambda call: call.k_cache.fill_(7)

    attnhub.register_backend(Sevens)
    yield
    registry.unregister("sevens")


def largest_written(**options):
    given = arguments("write_kv")
    attnhub.write_kv(**given, **options)
    return given["k_cache"].max()


@pytest.mark.usefixtures("plugin")
def test_an_outside_backend_runs_only_when_named_and_is_never_replaced():
    assert (largest_written(), largest_written(backend="sevens")) == (1, 7)
    assert_refused("write_kv", {"backend": "sevens", "k_scale": 2.0}, "takes no scale", attnhub.Unsupported)
    assert_refused("rope_write", {"backend": "sevens"}, "sevens: has no rope_write", attnhub.Unsupported)


@pytest.mark.usefixtures("plugin")
def test_the_default_backend_counts_where_it_offers_the_operation(monkeypatch):
    assert largest_written() == 1
    monkeypatch.setenv("ATTNHUB_BACKEND", "sevens")
    assert (largest_written(), largest_written(backend="torch")) == (7, 1)
    assert attnhub.merge(**arguments("merge"))[0].eq(1).all()


@pytest.mark.parametrize("op", ["write_kv", "rope_write", "rope_padded", "merge"])
def test_inputs_may_require_grad_but_backward_raises(op):
    given = arguments(op)
    for name in given.keys() & {"q", "k", "xq", "xv", "out_b"}:
        given[name].requires_grad_()
    result = getattr(attnhub, op)(**given)
    assert all(x.any() and not x.requires_grad for name, x in given.items() if "cache" in name)
    if op != "write_kv":
        with pytest.raises(attnhub.Unsupported, match="inference only"):
            result[0].sum().backward()
