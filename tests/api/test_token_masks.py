"""`key_ranges`, `tree_mask`, scales per KV head and slopes per sequence, through the API and as backends get them."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

import attnhub
from attnhub import Batch, InvalidInput, Plan, Spec, Unsupported
from attnhub.backends.torch import TorchBackend, matmul
from attnhub.core import hardware, token_masks
from attnhub.core.step import Capacity, Step
from attnhub.core.support import Refusal
from attnhub.dispatch import registry, select, timings

CPU = torch.device("cpu")
SPEC = Spec(q_heads=4, kv_heads=2, head_dim=16, dtype=torch.float32, page_size=4)
Q, K, V = (
    torch.randn(*s, 16, generator=torch.manual_seed(len(s) + i)) for i, s in enumerate([(5, 4), *[(6, 4, 2)] * 2])
)
LENGTHS = {"q_lens": [3, 2], "kv_lens": [10, 6], "page_table": [[4, 1, 3], [0, 5, -1]]}
RANGES, TREE = [[2, 9], [-5, 99], [7, 3], [4, 6], [1, 5]], [0b001, 0b110, 0b101, 0b10, 0b11]
LIMITS = {"max_seqs": 3, "max_tokens": 8, "max_kv_len": 12}


def batch(**changes):
    return Batch.paged(**LENGTHS | changes)


def dense(key_ranges=None, tree_mask=None, causal=True, slopes=None, k_scale=1.0, v_scale=1.0):
    """The definition, one query and one key at a time."""
    out, row = torch.zeros_like(Q), 0
    for b, (q_len, kv_len, pages) in enumerate(zip(*LENGTHS.values(), strict=True)):
        k, v = (
            (x[pages].flatten(0, 1) * torch.as_tensor(scale).reshape(-1, 1)).repeat_interleave(2, 1)
            for x, scale in ((K, k_scale), (V, v_scale))
        )
        for p in range(kv_len - q_len, kv_len):
            keys = [j for j in range(kv_len) if j <= p or not causal]
            if key_ranges:
                keys = [j for j in keys if key_ranges[row][0] <= j < key_ranges[row][1]]
            if tree_mask:
                keys = [j for j in keys if j < kv_len - q_len or tree_mask[row] >> (j - kv_len + q_len) & 1]
            scores = torch.einsum("hd,jhd->hj", Q[row], k[keys]) / 4
            if slopes is not None:
                scores -= slopes[b, :, None] * (p - torch.tensor(keys)).abs()
            out[row], row = torch.einsum("hj,jhd->hd", scores.softmax(1), v[keys]), row + 1
    return out


def step_of(given, capacity=None, **options):
    spec = dataclasses.replace(SPEC, **dict.fromkeys(given._meta.masks, True), **options)
    return Step(given._meta, spec, CPU, capacity or Capacity(), 1)


@pytest.fixture
def as_if_on_device(monkeypatch):
    """CPU tensors then count as device tensors, whose values the host does not know."""
    monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "masks", [{"key_ranges": RANGES}, {"tree_mask": TREE}, {"key_ranges": RANGES, "tree_mask": TREE}]
)
def test_a_key_is_seen_only_if_every_mask_allows_it(backend, causal, masks):
    got = attnhub.prefill(Q, K, V, batch(**masks), causal=causal, backend=backend)
    torch.testing.assert_close(got, dense(**masks, causal=causal))


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_scales_per_head_and_slopes_per_sequence(backend):
    scales, slopes = {"k_scale": torch.tensor([0.5, -2.0]), "v_scale": torch.tensor([3.0, 9, 0.25])[::2]}, Q[:2, :, 0]
    got = attnhub.prefill(Q, K, V, batch(), alibi_slopes=slopes, **scales, backend=backend)
    torch.testing.assert_close(got, dense(slopes=slopes, **scales))


@pytest.mark.parametrize(
    "bits", [[2**63 + 1] * 64, [1 - 2**63] * 64, np.full(64, 2**63 + 1, np.uint64), torch.full((64,), 1 - 2**63)]
)
def test_the_last_bit_may_be_written_with_or_without_a_sign(bits):
    q, v = torch.zeros(64, 1, 8), torch.arange(64.0)[:, None, None].expand(-1, 1, 8)
    out = attnhub.prefill(q, q, v, Batch.ragged(q_lens=[64], tree_mask=bits))
    assert out[:, 0, 0].tolist() == [0] * 63 + [31.5]


def test_host_masks_are_copied_and_survive_pickling():
    ranges, tree = np.array(RANGES), torch.tensor(TREE)
    given = batch(key_ranges=ranges, tree_mask=tree)
    ranges[:], tree[:] = 0, 0
    torch.testing.assert_close(attnhub.prefill(Q, K, V, pickle.loads(pickle.dumps(given))), dense(RANGES, TREE))


@pytest.mark.parametrize("empty", [[], torch.zeros(0, dtype=torch.int64)])
def test_a_batch_may_have_no_tokens(empty):
    assert not attnhub.prefill(Q, K, V, batch(q_lens=[0, 0], key_ranges=empty, tree_mask=empty)).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_ranges": [0, 5]}, r"key_ranges: got shape \(2,\)"),
        ({"key_ranges": np.zeros((5, 3), int)}, r"key_ranges: got shape \(5, 3\), expected \[tokens, 2\]"),
        ({"key_ranges": torch.zeros(5, 2)}, "key_ranges: got dtype torch.float32"),
        ({"key_ranges": [[0.0, 1.0]] * 5}, "key_ranges: got list of float64"),
        ({"key_ranges": RANGES[:4]}, "key_ranges: got 4 rows, expected one for each of the batch's 5 tokens"),
        ({"key_ranges": RANGES * 2}, "key_ranges: got 10 rows, expected one for each of q's 5 tokens"),
        ({"tree_mask": torch.ones(5, dtype=torch.int32)}, "tree_mask: got dtype torch.int32, expected int64"),
        ({"tree_mask": torch.ones(5, dtype=torch.float64)}, "tree_mask: got dtype torch.float64, expected int64"),
        ({"tree_mask": torch.ones(5, 5, dtype=torch.bool)}, "tree_mask: got dtype torch.bool"),
        ({"tree_mask": [[1]] * 5}, r"tree_mask: got shape \(5, 1\)"),
        ({"tree_mask": [2**64] * 5}, "tree_mask: got list of object"),
        ({"tree_mask": TREE[:4]}, "tree_mask: got 4 rows"),
        ({"tree_mask": [1] * 67, "q_lens": [65, 2]}, "tree_mask: got a sequence of 65 new tokens, expected at most 64"),
        ({"tree_mask": torch.ones(5, dtype=torch.int64, device="meta")}, "tree_mask: got a tensor on meta"),
        ({"key_ranges": RANGES, "page_table": [[4, 1, 6], [0, 5, -1]]}, "page_table: got page 6"),
    ],
)
def test_bad_masks_are_named_and_nothing_is_written(changes, message):
    out = torch.full_like(Q, 7)
    with pytest.raises(InvalidInput, match=message):
        attnhub.prefill(Q, K, V, batch(**changes), out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alibi_slopes": torch.ones(1, 4)}, "alibi_slopes: got 1 rows, expected one for each of the batch's 2"),
        ({"alibi_slopes": torch.ones(3, 4)}, "alibi_slopes: got 3 rows"),
        ({"alibi_slopes": torch.ones(1, 2, 4)}, r"alibi_slopes: got \(1, 2, 4\)"),
        ({"sinks": torch.ones(2, 4)}, r"sinks: got \(2, 4\)"),
        ({"k_scale": torch.ones(2, 1)}, r"k_scale: got \(2, 1\).*\[2\] with one per KV head"),
        ({"v_scale": torch.ones(2, dtype=torch.int32)}, "v_scale: got .*int32"),
        ({"v_scale": torch.ones(2, device="meta")}, "v_scale: got a tensor on meta"),
        ({"k_scale": torch.tensor([1, torch.nan])}, "k_scale: got nan"),
    ],
)
def test_bad_scales_and_slopes_are_named(options, message):
    given = batch()
    attnhub.prefill(Q, K, V, given, k_scale=torch.ones(2))
    with pytest.raises(InvalidInput, match=message):
        attnhub.prefill(Q, K, V, given, **options)


def test_decode_checks_the_masks_against_the_drafts_of_q():
    with pytest.raises(InvalidInput, match="tree_mask: got 3 rows, expected one for each of the batch's 4 tokens"):
        attnhub.decode(Q[:4].view(2, 2, 4, 16), K, V, batch(q_lens=None, tree_mask=TREE[:3]))
    with pytest.raises(InvalidInput, match="tree_mask: got a sequence of 65 new tokens"):
        attnhub.decode(torch.ones(2, 65, 4, 16), K, V, batch(q_lens=None, tree_mask=[1] * 130))


def test_a_plan_that_guesses_too_many_drafts_takes_the_true_number():
    plan, q = Plan(dataclasses.replace(SPEC, max_q_len=100), CPU), Q[:4].view(2, 2, 4, 16)
    given = batch(q_lens=None, key_ranges=RANGES[:4], tree_mask=TREE[:4])
    plan.update(given)
    torch.testing.assert_close(plan.run(q, K, V), attnhub.decode(q, K, V, given, backend="reference"))


def test_pages_outside_the_ranges_may_be_anything_and_are_never_handed_on():
    ranges = [[4, 8], [5, 7], [11, 0], [0, 0], [9, 9]]
    given = batch(key_ranges=ranges, page_table=[[99, 1, -1], [-1, 99, 99]])
    torch.testing.assert_close(attnhub.prefill(Q, K, V, given), dense(ranges))
    assert step_of(given).page_table.tolist() == [[1, 1, 1], [0, 0, 0]]


def test_device_masks_are_saturated_and_aligned_and_read_back_only_for_torch(as_if_on_device):
    huge = torch.tensor([[2**32 + 1, 2**63 - 1], [-(2**63), 2**32 + 1], [0, -(2**63)], *RANGES[3:]])
    shifted = torch.tensor([0, *np.ravel(RANGES)], dtype=torch.int32)[1:].view(5, 2)
    for ranges in (huge, shifted, torch.tensor(RANGES, dtype=torch.int32).T.contiguous().T):
        given = batch(key_ranges=ranges, tree_mask=torch.tensor(TREE).repeat_interleave(2)[::2])
        step = step_of(given)
        assert step.key_ranges.dtype == torch.int32 and step.key_ranges.is_contiguous()
        assert not step.key_ranges.data_ptr() % 8 and step.tree_mask.is_contiguous() and not step.has_host_lens
        assert torch.equal(step.key_ranges.clamp(-9, 99), ranges.clamp(-9, 99).int())
        assert token_masks.fully_masked(step)[2] and given._meta.known("key_ranges") is None
        torch.testing.assert_close(attnhub.prefill(Q, K, V, given), dense(ranges.tolist(), TREE))


def test_torch_checks_the_masks_once_it_has_read_the_lengths(as_if_on_device):
    with pytest.raises(InvalidInput, match="key_ranges: got 4 rows"):
        attnhub.prefill(Q, K, V, batch(q_lens=torch.tensor([3, 2]), key_ranges=RANGES[:4]))


def test_out_may_not_overlap_a_mask_on_the_device(as_if_on_device):
    out = torch.zeros_like(Q)
    with pytest.raises(InvalidInput, match="shares memory with the batch's tree_mask"):
        attnhub.prefill(Q, K, V, batch(tree_mask=out.view(-1).view(torch.int64)[:5]), out=out)


def test_an_eager_plan_takes_masks_that_it_did_not_announce(spy):
    plan = Plan(SPEC, CPU)
    for masks in ({}, {"key_ranges": RANGES}, {"tree_mask": TREE}, {}, {"key_ranges": RANGES + [[0, 1]] * 9}):
        plan.update(batch(**masks))
        plan.warmup()
        torch.testing.assert_close(plan.run(Q, K, V), dense(**masks))
        spec = plan._runner._backend.spec
        assert (spec.key_ranges, spec.tree_mask) == ("key_ranges" in masks, "tree_mask" in masks)
    assert plan.spec == SPEC


@pytest.mark.parametrize("graph", [False, True])
def test_a_plan_refuses_a_batch_without_a_mask_that_it_announces(graph):
    plan = Plan(dataclasses.replace(SPEC, key_ranges=True, tree_mask=True), CPU, **LIMITS, cuda_graph=graph)
    plan.warmup()
    plan.update(batch(key_ranges=RANGES, tree_mask=TREE))
    with pytest.raises(InvalidInput, match="batch: got no tree_mask"):
        plan.update(batch(key_ranges=RANGES))
    torch.testing.assert_close(plan.run(Q, K, V), dense(RANGES, TREE))


def test_a_graph_plan_refuses_a_mask_that_it_did_not_announce():
    with pytest.raises(InvalidInput, match="a graph plan whose spec has key_ranges=True"):
        Plan(SPEC, CPU, **LIMITS, cuda_graph=True).update(batch(key_ranges=RANGES))


def test_a_graph_plans_masks_stay_in_place_and_keep_no_old_rows(spy):
    plan, seen = Plan(dataclasses.replace(SPEC, key_ranges=True, tree_mask=True), CPU, **LIMITS, cuda_graph=True), set()
    for q_lens, rows in (([3, 2], 10), ([3, 2], 5), ([1, 1], 2)):
        ranges, tree = (RANGES * 2)[:rows], [-bits for bits in TREE * 2][:rows]
        plan.update(batch(q_lens=q_lens, key_ranges=ranges, tree_mask=tree))
        step = spy.planned[-1]
        assert (
            step.key_ranges.tolist() == (ranges + [[0, 0]] * 8)[:8] and step.tree_mask.tolist() == (tree + [0] * 8)[:8]
        )
        seen.add((step.key_ranges.data_ptr(), step.tree_mask.data_ptr()))
    assert len(seen) == 1


def test_update_refuses_what_the_captured_masks_and_slopes_do_not_cover(as_if_capturing):
    plan = Plan(dataclasses.replace(SPEC, tree_mask=True, kv="padded", page_size=None), CPU, **LIMITS, cuda_graph=True)
    plan.update(Batch.padded(kv_lens=[3], tree_mask=[1]))
    plan.run(Q[:3], K, V, alibi_slopes=torch.ones(2, 4))
    with as_if_capturing:
        plan.run(Q[:3], K, V, alibi_slopes=torch.ones(2, 4))
    plan.update(Batch.padded(kv_lens=[3, 3], tree_mask=[1, 1]))
    with pytest.raises(InvalidInput, match="alibi_slopes: got 2 rows"):
        plan.update(Batch.padded(kv_lens=[3, 3, 3], tree_mask=[1, 1, 1]))
    with pytest.raises(InvalidInput, match="tree_mask: got 1 rows"):
        plan.update(Batch.padded(kv_lens=[3, 3], tree_mask=[1]))


def test_a_compiled_step_builds_its_batch_with_masks():
    def step(q, ranges, slopes, scale):
        given = batch(key_ranges=ranges, tree_mask=[2**63 + bits for bits in TREE])
        return attnhub.prefill(q, K, V, given, alibi_slopes=slopes, k_scale=scale)

    torch.compiler.reset()
    compiled, slopes, scale = (
        torch.compile(step, fullgraph=True, backend="aot_eager"),
        Q[:2, :, 0],
        torch.tensor([0.5, 2]),
    )
    for ranges in (RANGES, RANGES[::-1]):
        got = compiled(Q, torch.tensor(ranges), slopes, scale)
        torch.testing.assert_close(got, dense(ranges, TREE, slopes=slopes, k_scale=scale))


@pytest.mark.parametrize("name", sorted(registry.backends().keys() - {"reference", "torch", "triton"}))
def test_every_other_backend_refuses_them(name):
    features = {"key_ranges", "tree_mask", "head_scales", "sequence_slopes"}
    cls, taken = registry.backends()[name], 0
    mla = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "page_size": 64, "max_q_len": 1}
    for on in map(hardware.target, ("sm80", "sm90", "gfx942", "ascend910b")):
        for shape in ({"page_size": 128}, {"page_size": 128, "max_q_len": 1}, {"kv": "ragged"}, mla):
            spec = Spec(q_heads=4, dtype=torch.bfloat16, **{"kv_heads": 2, "head_dim": 128} | shape)
            usage = select.default_usage(spec, on)
            if not isinstance(cls.supports(spec, on, usage), Refusal):
                taken += 1
                for feature in features:
                    change, of_spec = {feature: True}, hasattr(spec, feature)
                    call = (
                        (dataclasses.replace(spec, **change), on, usage)
                        if of_spec
                        else (spec, on, usage._replace(**change))
                    )
                    assert "does not support" in cls.supports(*call).reason
    assert taken


def test_a_cache_write_refuses_scales_per_head_on_a_backend_that_does_not_list_them(register):
    class OneScale(TorchBackend):
        name = "one_scale"
        rows = (dataclasses.replace(TorchBackend.rows[0], features=("causal", "tensor_scales")),)

    caches = torch.zeros(2, *K.shape)
    with pytest.raises(Unsupported, match="does not support k_scale or v_scale per KV head"):
        attnhub.write_kv(K[0], V[0], *caches, [0, 1, 2, 3], v_scale=torch.ones(2), backend=register(OneScale)[0])
    assert not caches.any()


def test_timings_without_the_masks_do_not_count_for_calls_with_them():
    specs = (dataclasses.replace(SPEC, key_ranges=a, tree_mask=b) for a in (False, True) for b in (False, True))
    assert len(set(map(timings.layer_key, specs))) == 4


def test_the_first_use_check_tries_the_masks_scales_and_slopes_of_the_call(register):
    class Unproven(TorchBackend):
        name, rank, trusted, seen = "unproven", 500, False, []

        @classmethod
        def proven_on(cls, hardware):
            return False

        def run(self, q, k, v, out, extras):
            self.seen.append((self.spec.key_ranges, self.spec.tree_mask, len(extras.k_scale), extras.alibi_slopes.ndim))
            return super().run(q, k, v, out, extras)

    register(Unproven)
    options = {"k_scale": torch.ones(2), "v_scale": 2.0, "alibi_slopes": torch.ones(2, 4)}
    attnhub.prefill(Q, K, V, batch(key_ranges=RANGES, tree_mask=TREE), **options)
    assert Unproven.seen == [(True, True, 2, 2)] * 3


@pytest.mark.parametrize("options", [{}, {"causal": False}, {"sliding_window": 2}, {"attention_chunk": 4}])
def test_the_rows_that_are_repaired_as_empty_are_those_that_see_no_key(options):
    random = np.random.default_rng(0)
    for _ in range(12):
        masks = {"key_ranges": np.sort(random.integers(-2, 12, (7, 2))), "tree_mask": random.integers(0, 8, 7)}
        given = batch(q_lens=[3, 4], kv_lens=[9, 3], **masks)
        _, lse = attnhub.prefill(torch.ones(7, 4, 16), K, V, given, return_lse=True, backend="reference", **options)
        assert torch.equal(token_masks.fully_masked(step_of(given, **options)), lse[:, 0].isinf())


def test_torch_skips_the_keys_outside_the_ranges_and_holds_few_scores(monkeypatch):
    blocks, attend = [], matmul.attend

    def counting(spec, q, k, *args, **options):
        blocks.append(q.shape[2] * k.shape[2])
        return attend(spec, q, k, *args, **options)

    monkeypatch.setattr(matmul, "attend", counting)
    tokens, x = 8192, torch.ones(8192, 1, 8)
    starts = np.arange(tokens) // 256 * 256
    given = Batch.ragged(q_lens=[tokens], key_ranges=np.stack([starts, starts + 256], 1))
    torch.testing.assert_close(attnhub.prefill(x, x, x, given, softcap=5.0, causal=False), x)
    assert sum(blocks) <= tokens**2 // 8 and max(blocks) <= 2**21
