"""The `Batch` constructors, and the forms in which backends get a batch."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnhub
from attnhub import Batch, InvalidInput, Spec
from attnhub.backends.common.caches import LivePages
from attnhub.backends.common.segmented import segments
from attnhub.core import batch as batch_module
from attnhub.core.mask import Mask
from attnhub.core.spec import MAX_KV_LEN, MAX_SEQS, MAX_TOKENS
from attnhub.core.step import Capacity, Step
from attnhub.core.tensors import CacheShape

CPU = torch.device("cpu")
FORMS = {
    "list": lambda x: x,
    "tuple": tuple,
    "int32 array": lambda x: np.array(x, np.int32),
    "uint8 array": lambda x: np.array(x, np.uint8),
    "reversed array": lambda x: np.array(x[::-1])[::-1],
    "int32 tensor": lambda x: torch.tensor(x, dtype=torch.int32),
    "strided tensor": lambda x: torch.stack([torch.tensor(x)] * 2, -1)[..., 0],
    "list of arrays": lambda x: list(np.array(x)),
    "list of tensors": lambda x: list(torch.tensor(x)),
}


def step_of(batch, **options):
    kv = batch._meta.kv
    spec = Spec(q_heads=1, kv_heads=1, head_dim=8, dtype=torch.float32, kv=kv, **options)
    return Step(batch._meta, spec, CPU, Capacity(), 1)


@pytest.mark.parametrize("on_host", [True, False], ids=["host", "device"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_integers_gives_the_same_step(monkeypatch, form, on_host):
    monkeypatch.setattr(batch_module, "on_host", lambda tensor: on_host)
    dense = Batch.paged(q_lens=form([2, 1]), kv_lens=form([5, 3]), page_table=form([[4, 2], [7, 9]]))
    csr = Batch.paged(
        cu_seqlens_q=form([0, 2, 3]), kv_lens=form([5, 3]), kv_indptr=form([1, 3, 4]), kv_indices=form([9, 4, 2, 7, 9])
    )
    for batch in (dense, csr):
        step = step_of(batch, page_size=4)
        tensors = (step.cu_seqlens_q, step.q_lens, step.cu_seqlens_k, step.kv_lens, step.page_table[:, :2])
        assert [x.tolist() for x in tensors] == [[0, 2, 3], [2, 1], [0, 5, 8], [5, 3], [[4, 2], [7, 7]]]
        assert {x.dtype for x in tensors} == {torch.int32}
        assert (len(batch), step.host_q_lens.tolist(), step.host_kv_lens.tolist()) == (2, [2, 1], [5, 3])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_host_values_are_copied(form):
    lengths, table = form([3, 1]), form([[5], [6]])
    batch = Batch.paged(kv_lens=lengths, page_table=table)
    lengths[0] = table[0][0] = 0
    step = step_of(batch, page_size=4)
    assert (step.kv_lens.tolist(), step.page_table.tolist()) == ([3, 1], [[5], [6]])


def test_a_mask_in_absolute_positions_skips_unused_pages_and_shifts_no_position(monkeypatch):
    class Blocks(Mask):
        hides_past, is_window = True, False

        def first_key(self, position):
            return position // 8 * 8

    monkeypatch.setattr(Spec, "mask", Blocks(right=0))
    cache = CacheShape._make([4] * len(CacheShape._fields))
    step = step_of(Batch.paged(q_lens=[2], kv_lens=[14], page_table=[[-1, 99, 3, 1]]), page_size=4)
    step.check_tensors(2, cache)
    pages, (segment,) = LivePages(fixed=False), segments(step, max_seqs=9, max_pages=9)
    pages.update(step)
    assert step.page_table.tolist() == pages.table.tolist() == segment.page_table.tolist() == [[3, 3, 3, 1]]
    assert pages.kv_lens.tolist() == segment.kv_lens.tolist() == [14]
    with pytest.raises(InvalidInput, match="page 99"):
        step_of(Batch.paged(q_lens=[7], kv_lens=[14], page_table=[[0, 99, 3, 1]]), page_size=4).check_tensors(7, cache)


def test_ragged_kv_lengths_default_to_the_queries():
    for batch in (Batch.ragged(q_lens=[2, 0, 3]), Batch.ragged(cu_seqlens_q=[0, 2, 2, 5])):
        assert step_of(batch).cu_seqlens_k.tolist() == [0, 2, 2, 5]


@pytest.mark.parametrize(
    "batch",
    [
        Batch.ragged(q_lens=[]),
        Batch.ragged(cu_seqlens_q=[0]),
        Batch.padded(q_lens=[], kv_lens=[], kv_starts=[]),
        Batch.paged(q_lens=[], kv_lens=[], page_table=[]),
        Batch.paged(q_lens=[], kv_lens=[], kv_indptr=[0], kv_indices=[]),
    ],
    ids=repr,
)
def test_a_batch_may_be_empty(batch):
    cache = torch.ones(4, 1, 8) if batch._meta.kv == "ragged" else torch.ones(2, 4, 1, 8)
    assert len(batch) == 0
    assert torch.equal(attnhub.prefill(torch.ones(2, 1, 8), cache, cache, batch), torch.zeros(2, 1, 8))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_batch_can_be_sent_to_a_worker(duplicate):
    q, batch = torch.randn(3, 1, 8), Batch.ragged(q_lens=[2, 1])
    out = attnhub.prefill(q, q, q, batch)
    assert torch.equal(attnhub.prefill(q, q, q, duplicate(batch)), out)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 20)), min_size=1, max_size=4),
    page_size=st.sampled_from([1, 3, 16]),
    window=st.none() | st.integers(1, 9),
    dense=st.booleans(),
)
def test_backends_never_get_an_unused_table_entry(lengths, page_size, window, dense):
    """Entry i of sequence b is `100 b + i + 1` if a query reads it, and -1 if not."""
    rows = []
    for b, (queries, keys) in enumerate(lengths):
        seen = range(max(0, keys - queries - window + 1) if window else 0, keys if queries else 0)
        rows.append([100 * b + i + 1 if i in {j // page_size for j in seen} else -1 for i in range(21)])
    flat = {"kv_indptr": np.arange(len(rows) + 1) * 21, "kv_indices": np.ravel(rows)}
    q_lens, kv_lens = zip(*lengths, strict=True)
    batch = Batch.paged(q_lens=q_lens, kv_lens=kv_lens, **({"page_table": rows} if dense else flat))
    step = step_of(batch, page_size=page_size, sliding_window=window)
    indptr, indices, last = (x.tolist() for x in step.csr)
    for b, (row, got) in enumerate(zip(rows, step.page_table.tolist(), strict=True)):
        assert set(got) == (set(row) - {-1} or {0})
        assert all(got[i] == page for i, page in enumerate(row) if page >= 0)
        pages = -(-kv_lens[b] // page_size)
        assert indices[indptr[b] : indptr[b + 1]] == got[:pages]
        assert max(pages - 1, 0) * page_size + last[b] == kv_lens[b]


TABLE = {"kv_lens": [5, 3], "page_table": [[0, 1], [2, 3]]}
CSR = {"kv_lens": [5, 3], "kv_indptr": [0, 2, 3], "kv_indices": [0, 1, 2]}
BAD = [
    (Batch.ragged, {}, "q_lens: got None"),
    (Batch.ragged, {"q_lens": [1], "cu_seqlens_q": [0, 1]}, "q_lens and cu_seqlens_q: got both"),
    (Batch.ragged, {"q_lens": [1], "kv_lens": [1], "cu_seqlens_k": [0, 1]}, "kv_lens and cu_seqlens_k: got both"),
    (Batch.ragged, {"q_lens": 5}, "q_lens: got shape ()"),
    (Batch.ragged, {"q_lens": [[5]]}, "q_lens: got shape (1, 1)"),
    (Batch.ragged, {"q_lens": [1, 2.0]}, "q_lens: got list of float64"),
    (Batch.ragged, {"q_lens": [1, None]}, "q_lens: got list of object"),
    (Batch.ragged, {"q_lens": [True, False]}, "q_lens: got list of bool"),
    (Batch.ragged, {"q_lens": "12"}, "q_lens: got str"),
    (Batch.ragged, {"q_lens": {1, 2}}, "q_lens: got set"),
    (Batch.ragged, {"q_lens": (n for n in (1, 2))}, "q_lens: got generator"),
    (Batch.ragged, {"q_lens": [2**70]}, "q_lens: got list of object"),
    (Batch.ragged, {"q_lens": np.array([2**63], np.uint64)}, "q_lens[0]"),
    (Batch.ragged, {"q_lens": torch.tensor([1.0])}, "q_lens: got dtype torch.float32"),
    (Batch.ragged, {"q_lens": torch.tensor([1]).to_sparse()}, "q_lens: got a sparse"),
    (Batch.ragged, {"q_lens": [1, -1]}, "q_lens[1]: got -1"),
    (Batch.ragged, {"q_lens": [1, 2], "kv_lens": [1]}, "q_lens: got 2 sequences, expected 1"),
    (Batch.ragged, {"cu_seqlens_q": []}, "cu_seqlens_q: got no entries"),
    (Batch.ragged, {"cu_seqlens_q": [2, 5]}, "cu_seqlens_q[0]: got 2, expected 0"),
    (Batch.ragged, {"cu_seqlens_q": [0, 5, 3]}, "cu_seqlens_q[2]: got 3 after 5"),
    (Batch.ragged, {"q_lens": [1, 5], "max_q_len": 4}, "q_lens[1]: got 5, expected 0 to 4 (max_q_len)"),
    (Batch.ragged, {"q_lens": [1, 5], "max_kv_len": 4}, "q_lens[1]: got 5, expected 0 to 4 (max_kv_len)"),
    (Batch.ragged, {"q_lens": [1], "max_q_len": torch.tensor(4)}, "max_q_len: got tensor(4), expected an integer"),
    (Batch.ragged, {"q_lens": [1], "max_kv_len": -1}, "max_kv_len: got -1"),
    (Batch.ragged, {"q_lens": [MAX_TOKENS, 1]}, "q_lens: got 4,000,001 tokens"),
    (Batch.ragged, {"q_lens": [1] * 22, "kv_lens": [MAX_KV_LEN] * 22}, "kv_lens: got 2,200,000,000 keys"),
    (Batch.padded, {"kv_lens": None}, "kv_lens: got None"),
    (Batch.padded, {"kv_lens": [MAX_KV_LEN + 1]}, "kv_lens[0]: got 100000001"),
    (Batch.padded, {"kv_lens": np.zeros(MAX_SEQS + 1, np.int8)}, "kv_lens: got 1,000,001 sequences"),
    (Batch.padded, {"kv_lens": [1, 2], "kv_starts": [0]}, "kv_starts: got 1 rows"),
    (Batch.padded, {"kv_lens": [1, 2], "kv_starts": [0, -3]}, "kv_starts[1]: got -3"),
    (Batch.paged, {"kv_lens": [1]}, "page_table: got no page map"),
    (Batch.paged, TABLE | CSR, "page_table: got page_table and kv_indptr and kv_indices"),
    (Batch.paged, CSR | {"kv_indices": None}, "page_table: got kv_indptr,"),
    (Batch.paged, TABLE | {"page_table": [[0, 1], [2]]}, "page_table: got rows of unequal length"),
    (Batch.paged, TABLE | {"page_table": [0, 1]}, "page_table: got shape (2,)"),
    (Batch.paged, TABLE | {"page_table": [[0, 1]]}, "page_table: got 1 rows"),
    (Batch.paged, TABLE | {"layout": "nhd"}, "layout: got 'nhd'"),
    (Batch.paged, TABLE | {"shared_prefix": -1}, "shared_prefix: got -1"),
    (Batch.paged, TABLE | {"shared_prefix": True}, "shared_prefix: got True"),
    (Batch.paged, TABLE | {"page_rows": [0, 2]}, "page_rows[1]: got 2, expected 0 to 1"),
    (Batch.paged, TABLE | {"page_rows": [0]}, "page_rows: got 1 rows"),
    (Batch.paged, TABLE | {"page_table": [], "page_rows": [0, 0]}, "page_table: got no rows"),
    (Batch.paged, CSR | {"page_rows": [0, 1]}, "page_rows: got no page_table"),
    (Batch.paged, TABLE | {"kv_lens_hint": [1]}, "kv_lens_hint: got 1 entries"),
    (Batch.paged, TABLE | {"kv_lens_hint": [1, -1]}, "kv_lens_hint[1]: got -1"),
    (Batch.padded, {"kv_lens": [1], "q_lens_hint": [1]}, "q_lens_hint: got a hint for no lengths"),
    (Batch.ragged, {"q_lens": [1], "kv_lens_hint": [1]}, "kv_lens_hint: got a hint for no lengths"),
    (Batch.paged, CSR | {"kv_indptr": [0, 2]}, "kv_indptr: got 2 rows"),
    (Batch.paged, CSR | {"kv_indptr": [0, 2, 1]}, "kv_indptr[2]: got 1 after 2"),
    (Batch.paged, CSR | {"kv_indptr": [0, 5, 8]}, "kv_indptr[1]: got 5, expected 0 to 3"),
]


@pytest.mark.parametrize(("constructor", "arguments", "message"), BAD, ids=[message for *_, message in BAD])
def test_bad_arguments_are_named(constructor, arguments, message):
    with pytest.raises(InvalidInput, match="^" + re.escape(message)):
        constructor(**arguments)


def test_the_limits_themselves_are_taken():
    assert len(Batch.padded(kv_lens=np.zeros(MAX_SEQS, np.int8))) == MAX_SEQS
    step = step_of(Batch.ragged(q_lens=[MAX_TOKENS], kv_lens=[MAX_KV_LEN]))
    assert (step.max_q_len, step.max_kv_len) == (MAX_TOKENS, MAX_KV_LEN)


def test_the_class_itself_points_to_the_constructors():
    for keywords in ({}, {"q_lens": [1]}):
        with pytest.raises(TypeError, match=r"Batch\.ragged"):
            Batch(**keywords)


POOL = [[9, 9, 9], [4, 2, -1], [9, 9, 9], [7, -1, -1]]


def _on_device(monkeypatch):
    """Tensors count as device tensors, and lists as host values."""
    monkeypatch.setattr(batch_module, "on_host", lambda tensor: False)


@pytest.mark.parametrize("rows", [list, torch.tensor])
@pytest.mark.parametrize("table", [list, torch.tensor, torch.IntTensor])
def test_page_rows_pick_each_sequences_pages(monkeypatch, table, rows):
    _on_device(monkeypatch)
    step = step_of(Batch.paged(kv_lens=[3, 5, 8], page_table=table(POOL), page_rows=rows([3, 1, 1])), page_size=4)
    step.check_tensors(3, CacheShape(pages=8, page_size=4, kv_heads=1, head_dim=8, value_dim=8))
    assert step.page_table.tolist() == [[7, 7], [4, 2], [4, 2]]
    assert (step.indexed_table is not None) == (table is torch.IntTensor)


@pytest.mark.parametrize(("rows", "message"), [([4], r"page_rows\[0\]: got 4"), ([2], "page_table: got page 9")])
def test_page_rows_that_are_read_back_are_checked(monkeypatch, rows, message):
    _on_device(monkeypatch)
    step = step_of(Batch.paged(kv_lens=[3], page_table=torch.tensor(POOL), page_rows=torch.tensor(rows)), page_size=4)
    step.read_back()
    with pytest.raises(InvalidInput, match=message):
        step.check_batch()
        step.check_tensors(1, CacheShape(pages=8, page_size=4, kv_heads=1, head_dim=8, value_dim=8))


def test_hints_give_the_kind_of_a_batch_and_no_bound(monkeypatch):
    _on_device(monkeypatch)
    lengths = {"q_lens": torch.tensor([20, 1]), "kv_lens": torch.tensor([20, 9]), "max_q_len": 20, "max_kv_len": 99_999}
    assert step_of(Batch.padded(**lengths)).kind == "prefill/large"
    step = step_of(Batch.padded(**lengths, q_lens_hint=[19, 1], kv_lens_hint=[19, 7]))
    assert (step.kind, step.max_q_len, step.max_kv_len, step.tokens) == ("mixed/small", 20, 99_999, None)
    with pytest.raises(InvalidInput, match=r"^kv_lens_hint: got a tensor on"):
        Batch.padded(**lengths, kv_lens_hint=lengths["kv_lens"])
