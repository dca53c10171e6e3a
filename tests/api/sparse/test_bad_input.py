"""What `sparse` refuses, and that it has then written nothing."""

import pytest
import torch

import attnhub
from attnhub import Batch, InvalidInput, Unsupported
from tests.api.sparse.helpers import TABLE, arguments, by_softmax

GOOD = arguments()
INDICES = GOOD["indices"]


def paged(**changes):
    return Batch.paged(**{"q_lens": [2, 1], "kv_lens": [9, 12], "page_table": TABLE} | changes)


def refused(error, words, **changes):
    out = torch.full((3, 4, 16), torch.nan)
    with pytest.raises(error, match=words):
        attnhub.sparse(**GOOD | {"out": out} | changes)
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("q: got list", {"q": [1.0]}),
        (r"q: .*\[tokens, Hq, D\]", {"q": GOOD["q"][None]}),
        ("k: got NoneType", {"k": None}),
        ("k: .*the NHD layout", {"k": GOOD["k"].flatten(0, 1)}),
        ("k: got dtype torch.uint8", {"k": GOOD["k"].byte(), "v": GOOD["v"].byte()}),
        ("indices: got dtype torch.float32", {"indices": INDICES.float()}),
        ("indices: got dtype torch.int16", {"indices": INDICES.short()}),
        ("indices: got NoneType", {"indices": None}),
        ("indices: got rows of unequal length", {"indices": [[1], [1, 2], [3]]}),
        (r"indices: got shape \(2, 7\)", {"indices": INDICES[:2]}),
        (r"indices: got shape \(3,\)", {"indices": [1, 2, 3]}),
        (r"indices: got shape \(3, 4, 7\).*one per KV head", {"indices": INDICES[:, None].expand(3, 4, 7)}),
        ("indices: got a sparse", {"indices": INDICES.to_sparse()}),
        ("indices: got a tensor on meta", {"indices": INDICES.to("meta")}),
        ("65,537 entries, expected at most 65,536", {"indices": INDICES[:, :1].expand(3, 65_537)}),
        (r"indices\[1, 0\]: got 24, expected below 24", {"indices": [[0], [24], [-1]]}),
        (r"indices\[2, 1\]: got 99", {"indices": torch.tensor([[0, 99]] * 3), "counts": [1, 0, 2]}),
        ("counts: got dtype torch.bool", {"counts": torch.ones(3, dtype=torch.bool)}),
        (r"counts: got shape \(2,\)", {"counts": [1, 2]}),
        (r"counts: got shape \(\)", {"counts": 3}),
        ("block_size: got 2 with no batch", {"block_size": 2}),
        ("block_size: got 0", {"block_size": 0, "batch": paged()}),
        ("block_size: got 1.0", {"block_size": 1.0}),
        ("at most 4,194,304 keys", {"block_size": 2**20, "batch": paged()}),
        ("layout: got 'NDH'", {"layout": "NDH"}),
        ("layout: got 'HND', expected the batch's 'NHD'", {"layout": "HND", "batch": paged()}),
        ("batch: got dict", {"batch": {}}),
        ("q: got 3 rows", {"batch": paged(q_lens=[2, 2])}),
        ("kv_lens", {"batch": paged(kv_lens=[9, 13])}),
        ("page_table: got page 6", {"batch": paged(page_table=[[4, 1, 6], [0, 5, 2]])}),
        ("scale: got nan", {"scale": float("nan")}),
        ("softcap: got -1", {"softcap": -1}),
        ("sinks", {"sinks": torch.zeros(2)}),
        ("k_scale", {"k_scale": torch.ones(4)}),
        ("return_lse", {"return_lse": "yes"}),
        ("out", {"out": torch.zeros(3, 4, 8)}),
        ("out: .*do not share memory", {"out": torch.zeros(16).expand(3, 4, 16)}),
        ("backend: got 'flush'", {"backend": "flush"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(words, changes):
    attnhub.sparse(**GOOD, out=torch.empty(3, 4, 16))  # A call that was checked must not vouch for the next.
    refused(InvalidInput, words, **changes)


@pytest.mark.parametrize("mask", [{"key_ranges": [[0, 9]] * 3}, {"tree_mask": [1, 3, 1]}], ids=lambda mask: min(mask))
def test_a_batchs_own_masks_are_refused_by_name(mask):
    attnhub.sparse(**GOOD, batch=paged())
    refused(Unsupported, min(mask), batch=paged(**mask))


def test_a_backend_without_sparse_is_refused_and_never_replaced(monkeypatch):
    refused(Unsupported, "cudnn: has no sparse attention.*torch, reference", backend="cudnn")
    monkeypatch.setenv("ATTNHUB_BACKEND", "xformers")
    refused(Unsupported, "xformers: has no sparse attention")


def test_when_nothing_can_run_it_every_backend_gives_its_reason(monkeypatch):
    monkeypatch.setattr("attnhub.backends.torch.TorchBackend._sparse_rows", ())
    refused(Unsupported, "(?s)flashinfer: has no sparse.*torch: has no sparse.*reference: runs only when", scale=0.123)


def test_slots_past_a_count_are_not_checked():
    indices = torch.tensor([[5, 99], [99, 99], [1, 2]])
    out = attnhub.sparse(**GOOD | {"indices": indices}, counts=[1, 0, 9])
    torch.testing.assert_close(out, by_softmax(**GOOD | {"indices": indices}))


def test_device_slots_are_skipped_unless_the_check_is_on(monkeypatch):
    monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)
    bad = GOOD | {"indices": torch.tensor([[5, 24], [2**40, 3], [1, 2]])}
    torch.testing.assert_close(attnhub.sparse(**bad), by_softmax(**bad))
    monkeypatch.setenv("ATTNHUB_CHECK", "1")
    refused(InvalidInput, r"indices\[0, 1\]: got 24", **bad)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("kv", ["ragged", "padded", "paged"])
def test_bad_device_lengths_and_pages_read_nothing_outside_the_cache(monkeypatch, triton_device, backend, kv):
    monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)
    given = arguments(triton_device) | {"indices": torch.arange(-3, 60, device=triton_device).view(3, 21)}
    for name in "kv":  # Between two copies of NaN.
        cache = torch.stack([given[name] * torch.nan, given[name], given[name] * torch.nan])[1]
        given[name] = cache.flatten(0, 1) if kv == "ragged" else cache[:2] if kv == "padded" else cache
    values = {"cu_seqlens_q": [0, 1, 3], "kv_lens": [30, 60]}
    values |= {"padded": {"kv_starts": [-3, 2]}, "paged": {"page_table": [[-1, 6], [7, 0]]}}.get(kv, {})
    batch = getattr(Batch, kv)(**{name: torch.tensor(x, device=triton_device) for name, x in values.items()})
    assert attnhub.sparse(**given, batch=batch, backend=backend).isfinite().all()
