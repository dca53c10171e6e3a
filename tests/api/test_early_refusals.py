"""Bad input raises `InvalidInput` before anything large is allocated, and before anything is written."""

import tracemalloc

import numpy as np
import pytest
import torch

import attnhub
from attnhub import Batch, InvalidInput, Plan, Spec

SPEC = Spec(q_heads=2, kv_heads=2, head_dim=8, dtype=torch.float32, page_size=4)
X, CACHE, TABLE = torch.ones(1, 2, 8), torch.ones(1, 4, 2, 8), torch.ones(4, 4)
huge = torch.zeros(1).expand  # No machine could allocate tensors of the shapes that it is given.
many = torch.zeros(1, dtype=torch.int32).expand


def paged():
    return Batch.paged(q_lens=[1], kv_lens=[1], page_table=[[0]])


def padded():
    return Batch.padded(kv_lens=[1])


BAD = {
    "page_table": lambda: Batch.paged(kv_lens=[1, 1], page_table=many(2, 2**50)),
    "kv_indices": lambda: Batch.paged(kv_lens=[1], kv_indptr=[0, 1], kv_indices=np.broadcast_to(0, 2**50)),
    "kv_lens": lambda: Batch.padded(kv_lens=range(2**50)),
    "q_lens": lambda: Batch.ragged(q_lens=[5, torch.tensor(1.5)]),
    "slots": lambda: attnhub.write_kv(X, X, CACHE.clone(), CACHE.clone(), many(2**50)),
    "q": lambda: attnhub.rope_write(huge(2**50, 2, 8), X, X, CACHE.clone(), CACHE.clone(), [0], [0], TABLE, TABLE),
    "xq": lambda: attnhub.rope_padded(*[huge(1, 2**50, 2, 8)] * 3, CACHE.clone(), CACHE.clone(), padded()),
    "out_a": lambda: attnhub.merge(*[huge(2**50, 2, 8), huge(2**50, 2)] * 2),
    "k_scale": lambda: attnhub.decode(X, CACHE, CACHE, paged(), k_scale=torch.ones(1).to_sparse()),
    "cuda_graph": lambda: Plan(SPEC, "cpu", cuda_graph=torch.ones(2)),
    "dynamic_scale_factor": lambda: attnhub.rope_padded(
        *[X[None]] * 3, CACHE.clone(), CACHE.clone(), padded(), dynamic_scale_factor=[8.0]
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named_and_not_copied(name):
    with pytest.raises(InvalidInput, match=f"^{name}: "):
        BAD[name]()


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_compiled_code_refuses_wrong_types_and_sizes():
    torch.compiler.reset()
    q, batch = huge(2**50, 2, 8), paged()
    with pytest.raises(InvalidInput, match=r"^q: .* tokens"):
        torch.compile(lambda: attnhub.prefill(q, CACHE, CACHE, batch), fullgraph=True, backend="aot_eager")()
    with pytest.raises(InvalidInput, match=r"^scale: "):
        torch.compile(lambda: attnhub.prefill(X, CACHE, CACHE, batch, scale="1"), backend="eager")()
    torch.compiler.reset()  # The refusal has marked attnhub's functions as ones to skip.


def run_a_plan(out):
    plan = Plan(SPEC, "cpu")
    plan.update(paged())
    plan.run(X, CACHE, CACHE, out=out[0, :1])


WRITES = {
    "decode": lambda other, x: attnhub.decode(X, CACHE, CACHE, paged(), out=x[0, :1]),
    "run": lambda other, x: run_a_plan(x),
    "warmup": lambda other, x: Plan(SPEC, "cpu").warmup(X, CACHE, CACHE, out=x[0, :1]),
    "write_kv": lambda other, x: attnhub.write_kv(X, X, other, x, [0]),
    "rope_write": lambda other, x: attnhub.rope_write(X, X, X, other, x, [0], [0], TABLE, TABLE),
    "rope_padded": lambda other, x: attnhub.rope_padded(*[X[None]] * 3, other, x, padded()),
    "out_q": lambda other, x: attnhub.rope_padded(*[X[None]] * 3, other, CACHE.clone(), padded(), out_q=x[:, :1]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_an_inference_tensor_is_written_only_in_inference_mode(write):
    with torch.inference_mode():
        frozen = torch.zeros_like(CACHE)
        write(CACHE.clone(), frozen)
        assert frozen.any()
        frozen.zero_()
    other = torch.zeros_like(CACHE)
    with pytest.raises(InvalidInput, match="an inference tensor outside inference mode"):
        write(other, frozen)
    assert not other.any() and not frozen.any()


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("form", ["table", "array", "skewed", "bounded", "tail", "head", "gaps"])
def test_unused_entries_of_a_host_page_map_are_not_copied(monkeypatch, form, graph):
    seqs, width = 64, 32_768
    kv_lens = [width if form == "skewed" else 10] + [7] * (seqs - 1)
    pages = np.random.default_rng(0).integers(0, 5, (seqs, -(-kv_lens[0] // 4)), np.int32)
    q, cache = torch.randn(seqs, 2, 8), torch.randn(5, 4, 2, 8)
    want = attnhub.decode(q, cache, cache, Batch.paged(kv_lens=kv_lens, page_table=pages.copy()))
    table = np.full((seqs, width), -1, np.int32)
    flat, start = table.reshape(-1), table.size - pages.size if form == "head" else 0
    if form in ("tail", "head"):
        flat[start : start + pages.size] = pages.reshape(-1)
        given = {"kv_indptr": start + np.arange(seqs + 1) * pages.shape[1], "kv_indices": torch.from_numpy(flat)}
    else:
        table[:, : pages.shape[1]] = pages
        gaps = {"kv_indptr": np.arange(seqs + 1) * width, "kv_indices": flat}
        given = gaps if form == "gaps" else {"page_table": torch.from_numpy(table) if form == "table" else table}
    if form == "bounded":
        monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)
        kv_lens, given["max_kv_len"] = torch.tensor(kv_lens), 10
    plan = Plan(SPEC, "cpu", max_seqs=seqs, max_tokens=seqs, max_kv_len=width, cuda_graph=graph)
    tracemalloc.start()  # It sees NumPy's arrays.
    try:
        batch = Batch.paged(kv_lens=kv_lens, **given)
        table[:] = -1
        if form != "skewed":  # The plan for a long sequence takes memory of its own.
            plan.update(batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < table.nbytes / 4
    plan.update(batch)
    torch.testing.assert_close(plan.run(q, cache, cache), want)


def test_a_packed_table_is_still_named_in_errors():
    table, kv_lens = np.zeros((256, 1024), np.int32), [4097] + [1] * 255
    q = torch.ones(256, 2, 8)
    with pytest.raises(InvalidInput, match="page_table's width"):
        attnhub.decode(q, CACHE, CACHE, Batch.paged(kv_lens=kv_lens, page_table=table))
    with pytest.raises(InvalidInput, match=r"^page_table: got page 1 "):
        attnhub.decode(q, CACHE, CACHE, Batch.paged(kv_lens=[4096, *kv_lens[1:]], page_table=table + 1))


def test_an_empty_list_in_compiled_code_does_not_take_the_default_dtype():
    build = torch.compile(lambda: Batch.ragged(q_lens=[]), fullgraph=True, backend="eager")
    assert len(build()) == 0
