"""Runs the snippets of `docs/engines.md`, and feeds its adapters tensors shaped and padded as each engine's are."""

import dataclasses
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import attnhub
from tests.api.paged import Pool, assert_attends

SNIPPETS = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/engines.md").read_text(), re.DOTALL)


def execute(snippets, **names):
    for snippet in snippets:
        exec(snippet, names)
    return SimpleNamespace(**names)


def test_the_snippets_run_in_order_and_the_graph_follows_its_plan():
    def pairs(lengths):
        rows = zip(done.table, lengths, strict=False)
        return [[cache[row].flatten(0, 1)[:n] for cache in (done.k_cache, done.v_cache)] for row, n in rows]

    done = execute(SNIPPETS[:2])
    assert_attends(done.out, done.spec, done.q, [32, 1, 1], pairs([32, 200, 37]))
    assert_attends(done.decode_out, done.spec, done.decode_q, [1] * 3, pairs([250, 3, 77]))
    done = execute(SNIPPETS[2:], **vars(done))
    assert_attends(done.out, done.spec, done.decode_q, [1] * 4, pairs([12] * 4))
    assert torch.equal(done.k_cache[done.table[:, 0], 11], done.k)


@pytest.fixture(params=["automatic", "triton"])
def docs(request, device, monkeypatch):
    """The adapters. On CPU, `triton` is interpreted, and takes index tensors as unchecked as a GPU's are."""
    if request.param == "triton":
        monkeypatch.setenv("ATTNHUB_BACKEND", "triton")
        monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: tensor.is_cpu and device.type != "cpu")
    return execute([snippet for snippet in SNIPPETS if snippet.startswith("def ")], torch=torch, attnhub=attnhub)


class Requests:
    """Three growing sequences, whose keys and values are also kept here, apart from any cache. Page 0 is nobody's."""

    def __init__(self, device, page_size, **options):
        self.pool, self.page_size = Pool(device, pages=1, **options), page_size
        self.spec = dataclasses.replace(self.pool.spec, page_size=page_size)
        self.width = -(-64 // page_size)
        self.pages = 1 + 3 * self.width
        self.table = (1 + self.pool.random.permutation(self.pages - 1)).reshape(3, -1).tolist()
        self.history = [self.pool.normal(0, 4, self.spec.head_dim)] * 3

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(list(values), dtype=dtype, device=self.pool.device)

    def nan(self, *shape):
        return torch.full(shape, torch.nan, dtype=self.spec.dtype, device=self.pool.device)

    def feed(self, q_lens, rows):
        """q, k and v as slices of one projection with `rows` rows, the live tokens' slots, and the KV lengths."""
        fused, slots = self.pool.normal(rows, 12, self.spec.head_dim), []
        for b, new in enumerate(fused[: sum(q_lens), 8:].split(q_lens)):
            at = range(len(self.history[b]), len(self.history[b]) + len(new))
            slots += [self.table[b][i // self.page_size] * self.page_size + i % self.page_size for i in at]
            self.history[b] = torch.cat([self.history[b], new])
        return *fused.split([8, 2, 2], dim=1), slots, [len(rows) for rows in self.history[: len(q_lens)]]

    def rows(self, kv_lens, unused, width):
        used = [row[: -(-n // self.page_size)] for row, n in zip(self.table, kv_lens, strict=False)]
        return [row + [unused] * (width - len(row)) for row in used]

    def check(self, out, q, q_lens, stored=lambda x: x, **extras):
        pairs = [stored(rows).chunk(2, dim=1) for rows in self.history[: len(q_lens)]]
        assert_attends(out, self.spec, q, q_lens, pairs, **extras)


@pytest.mark.parametrize(
    ("order", "window", "fp8"),
    [("LBHNC", None, False), ("BLNHC", 20, False), ("BHLNC", None, True)],  # Layers, blocks, heads, tokens, columns.
)
def test_vllm(docs, device, order, window, fp8):
    r = Requests(device, 16, layout="HND", sliding_window=window, kv_dtype=torch.float8_e4m3fn if fp8 else None)
    sizes = {"L": 2, "B": r.pages, "H": 2, "N": 16, "C": 2 * r.spec.head_dim}
    memory = r.nan(*(sizes[axis] for axis in order))
    memory = memory.to(torch.float8_e4m3fn).view(torch.uint8) if fp8 else memory
    other, cache = memory.permute(*map(order.index, "LBHNC"))
    scale = torch.tensor(0.5, device=device)
    plan = attnhub.Plan(r.spec, device, max_seqs=5, max_tokens=64, max_kv_len=64, cuda_graph=True)
    for q_lens, rows in (([40, 3], 48), ([1, 17, 5], 32), ([1, 1, 1], 4)):
        q, k, v, slots, kv_lens = r.feed(q_lens, rows)
        table, padding = r.rows(kv_lens, 0, r.width), [0] * (5 - len(q_lens))
        for row, q_len, kv_len in zip(table, q_lens, kv_lens, strict=True):
            freed = max(kv_len - q_len - window + 1, 0) // 16 if window else 0
            row[:freed] = [0] * freed
        common = SimpleNamespace(
            query_start_loc=r.ints(itertools.accumulate(q_lens + padding, initial=0)),
            seq_lens=r.ints(kv_lens + padding),
            block_table_tensor=r.ints(table + [[0] * r.width] * len(padding)),
            max_query_len=max(q_lens),
            max_seq_len=max(kv_lens) + 2,
        )
        docs.vllm_build(plan, common)
        layer, out = SimpleNamespace(_k_scale=scale, _v_scale=scale), r.nan(*q.shape)
        assert docs.vllm_forward(plan, layer, q, k, v, cache, r.ints([*slots, -1], torch.int64), out) is out
        if fp8:
            r.check(out, q, q_lens, lambda x: (x * 2).to(torch.float8_e4m3fn).float(), k_scale=0.5, v_scale=0.5)
        else:
            r.check(out, q, q_lens)
    assert all(x.view(r.spec.kv_dtype).float().isnan().all() for x in (other, cache[0]))


def test_sglang(docs, device):
    r = Requests(device, 1)
    buffers = r.nan(2, r.pages, 2, r.spec.head_dim)
    req_to_token = r.ints([[0] * r.width, r.table[2], r.table[0], r.table[1]])  # Rows hold stale slots past their end.
    extend = attnhub.Plan(r.spec, device)
    decode_spec = dataclasses.replace(r.spec, max_q_len=1)
    decode = attnhub.Plan(decode_spec, device, max_seqs=8, max_tokens=8, max_kv_len=64, cuda_graph=True)
    for plan, q_lens, padding in (
        (extend, [30, 3], 0),
        (decode, [1, 1], 2),
        (extend, [1, 9, 5], 0),
        (decode, [1] * 3, 5),
    ):
        live = sum(q_lens)
        q, k, v, slots, kv_lens = r.feed(q_lens, live + padding)
        batch = SimpleNamespace(
            req_pool_indices=r.ints([2, 3, 1][: len(q_lens)] + [0] * padding, torch.int64),
            seq_lens=r.ints(kv_lens + [1] * padding, torch.int64),
            extend_seq_lens=r.ints(q_lens) if plan is extend else None,
            out_cache_loc=r.ints(slots + [0] * padding, torch.int64),
        )
        docs.sglang_metadata(plan, batch, req_to_token, max(kv_lens))
        out = docs.sglang_forward(plan, q.flatten(1), k, v, *buffers, batch)
        r.check(out[:live].view(q[:live].shape), q[:live], q_lens)
        assert out.isfinite().all()


def test_nano_vllm(docs, device):
    r = Requests(device, 256, scale=0.2)
    cache = r.nan(2, 3, r.pages, 256, 2, r.spec.head_dim)
    layer = SimpleNamespace(k_cache=cache[0, 1], v_cache=cache[1, 1], scale=0.2)
    for kind, q_lens, padding in (("fresh", [30, 3], 0), ("decode", [1, 1], 2), ("cached", [7, 1, 20], 0)):
        q, k, v, slots, kv_lens = r.feed(q_lens, sum(q_lens) + padding)
        context = SimpleNamespace(
            is_prefill=kind != "decode",
            cu_seqlens_q=r.ints(itertools.accumulate(q_lens, initial=0)),
            cu_seqlens_k=r.ints(itertools.accumulate(kv_lens, initial=0)),
            max_seqlen_q=max(q_lens),
            max_seqlen_k=max(kv_lens),
            slot_mapping=r.ints(slots + [-1] * padding),
            context_lens=r.ints(kv_lens + [0] * padding),
            block_tables=None if kind == "fresh" else r.ints(r.rows(kv_lens, -1, 3) + [[0] * 3] * padding),
        )
        r.check(docs.nano_forward(layer, q, k, v, context, docs.nano_batch(context)), q, q_lens)
    assert cache[:, ::2].isnan().all() and cache[:, 1, 0].isnan().all()
