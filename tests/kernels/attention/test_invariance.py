"""With `batch_invariant`, a token's bits depend only on its query and the keys that it sees."""

import itertools

import pytest
import torch

import attnhub
from attnhub.core import batch as batch_module
from attnhub.core.step import Capacity, Step
from attnhub.kernels import launch
from attnhub.kernels.attention import launcher, passes, work_list
from attnhub.kernels.attention.variant import Variant

ON_GPU = torch.cuda.is_available()
KEYS, NEW, OTHERS = (9000, 1300, 300) if ON_GPU else (1100, 90, 14)  # The new tokens cross a segment's end.
LAYERS = [
    pytest.param(128, torch.bfloat16, {}, id="plain"),
    pytest.param(64, torch.bfloat16, {"sliding_window": 600, "softcap": 5.0}, id="long window"),
    pytest.param(64, torch.bfloat16, {"sliding_window": 128}, id="short window", marks=pytest.mark.gpu),
    pytest.param(64, torch.bfloat16, {}, id="head 64", marks=pytest.mark.gpu),
    pytest.param(128, torch.float8_e4m3fn, {"k_scale": 0.7}, id="fp8", marks=pytest.mark.gpu),
    pytest.param(256, torch.bfloat16, {}, id="head 256", marks=pytest.mark.gpu),
    pytest.param(512, torch.bfloat16, {}, id="head 512", marks=pytest.mark.gpu),
    pytest.param(100, torch.bfloat16, {}, id="portable", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("head_dim", "kv_dtype", "options"), LAYERS)
def test_a_token_has_the_same_bits_alone_in_a_batch_in_chunks_and_by_decode(
    triton_device, monkeypatch, head_dim, kv_dtype, options
):
    torch.manual_seed(0)
    pages, heads = -(-KEYS // 16), 8 if ON_GPU else 2
    q = (3 * torch.randn(KEYS, heads, head_dim, device=triton_device)).bfloat16()
    k, v = torch.randn(2, pages, 16, heads // 2, head_dim, device=triton_device).to(kv_dtype)
    table, splits, run = torch.randperm(pages), set(), passes.Pass.run

    def watched(self, *args):
        splits.add(int(self._list[work_list.MERGES.value]) > 0)
        run(self, *args)

    def attend(*spans, call=attnhub.prefill, backend="triton"):
        """One sequence for each range of positions, all over the same keys."""
        lens = {"q_lens": [len(span) for span in spans], "kv_lens": [span.stop for span in spans]}
        batch = attnhub.Batch.paged(**lens, page_table=table.repeat(len(spans), 1))
        rows = q[list(itertools.chain(*spans))]
        return call(rows, k, v, batch, batch_invariant=True, return_lse=True, backend=backend, **options)

    def assert_same(result, *spans):
        at = [position - first for position in itertools.chain(*spans)]
        for got, want in zip(result, whole, strict=True):
            assert torch.equal(got[: len(at)], want[at]), spans

    monkeypatch.setattr(passes.Pass, "run", watched)
    first = KEYS - NEW
    whole = attend(range(first, KEYS))
    torch.testing.assert_close(whole, attend(range(first, KEYS), backend="reference"), rtol=2**-6, atol=2**-5)
    for chunk in (NEW // 2 + 1, 37 if ON_GPU else 64, NEW - 1):
        for start in range(first, KEYS, chunk):
            span = range(start, min(start + chunk, KEYS))
            assert_same(attend(span), span)
    last, decodes = range(KEYS - 1, KEYS), [range(KEYS - 1 - 3 * b, KEYS - 3 * b) for b in range(OTHERS)]
    assert_same(attend(last, call=attnhub.decode), last)
    assert_same(attend(*decodes, call=attnhub.decode), *decodes)
    assert_same(attend(last, range(first, first + 70), range(40)), last, range(first, first + 70))
    if head_dim <= 128 and options.get("sliding_window", KEYS) > 512:
        assert splits == {False, True}  # Both ways of folding the segments were compared.


def test_a_wrong_hint_changes_no_bit(triton_device, monkeypatch):
    monkeypatch.setattr(batch_module, "on_host", lambda tensor: False)
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, 2, 32, device=triton_device) for n in (41, 140, 140))
    q_lens, kv_lens = (torch.tensor(x, device=triton_device) for x in ([1, 40], [100, 40]))
    batches = (attnhub.Batch.ragged(q_lens=q_lens, kv_lens=kv_lens, q_lens_hint=hint) for hint in ([1, 40], [40, 40]))
    assert torch.equal(*(attnhub.prefill(q, k, v, x, batch_invariant=True, backend="triton") for x in batches))


def test_the_work_list_has_room_to_merge_more_split_tiles_than_four_waves_hold(triton_device, monkeypatch):
    target = launch.target_of(triton_device)._replace(num_sms=132)
    monkeypatch.setattr(launcher, "target_of", lambda device: target)
    monkeypatch.setattr(passes.Pass, "_ctas_per_sm", lambda self: 1)
    room, carved = {}, passes._carved
    monkeypatch.setattr(passes, "_carved", lambda *args, **words: room.update(words) or carved(*args, **words))
    spec = attnhub.Spec(q_heads=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16, kv="padded", batch_invariant=True)
    attention = launcher.Attention(spec, Variant(), triton_device, graph=False)
    made = attention._prefill
    batch = attnhub.Batch.padded(q_lens=[made.config.tile_rows // 4] * 67, kv_lens=[4097] * 67)
    attention.update(Step(batch._meta, spec, triton_device, Capacity(), 1))
    merges = int(made._list[work_list.MERGES.value])
    assert merges == 67 * made.config.tile_rows // work_list.MERGE_ROWS.value  # Four waves hold 66 such tiles.
    assert 2 * merges <= room["merges"]
