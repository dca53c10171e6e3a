"""vLLM's own MLA layer on the plugin, with no engine around it: which sequences get which form, and FP8 caches."""

import types

import pytest
import torch

import attnhub
from attnhub.integrations import _mla
from tests.engines.vllm.steps import PAGE, PAGES, common, make_builder

HEADS, RANK, UNROTATED, ROTATED, VALUE, SCALE = 4, 32, 16, 16, 24, 0.2
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Projection(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x), None


@pytest.fixture(autouse=True)
def _short_prompts_are_expanded(vllm, monkeypatch):
    from vllm.model_executor.layers.attention import mla_attention

    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", lambda config: lambda **sizes: None)  # Needs a GPU.
    monkeypatch.setattr(_mla, "BREAK_EVEN_QUERIES", 8)
    monkeypatch.setattr(_mla, "MAX_KEYS", 24)


def make_layer(config, **options):
    from vllm.model_executor.layers.attention import MLAAttention

    projection = Projection(RANK, HEADS * (UNROTATED + VALUE), bias=False).requires_grad_(False)
    sizes = HEADS, SCALE, UNROTATED, ROTATED, VALUE, None, RANK
    layer = MLAAttention(*sizes, projection, cache_config=config.cache_config, prefix="layers.0.mla", **options)
    keys, values = projection.weight.view(HEADS, -1, RANK).split([UNROTATED, VALUE], dim=1)
    layer.W_UK_T, layer.W_UV, layer.impl.dcp_world_size = keys, values.transpose(1, 2), 1
    dtype = torch.uint8 if layer.kv_cache_dtype in FP8 else torch.float32
    layer.kv_cache = torch.zeros(PAGES, PAGE, RANK + ROTATED, dtype=dtype)
    return layer


def write(layer, rows):
    cache = layer.kv_cache, torch.arange(len(rows)), layer.kv_cache_dtype, layer._k_scale
    layer.impl.do_kv_cache_update(rows[:, :RANK], rows[:, None, RANK:], *cache)


def attend(layer, builder, step, q):
    metadata, unused = builder.build(0, step), torch.zeros(len(q), 1, RANK)
    out = torch.full((len(q), HEADS * VALUE), torch.nan)
    layer.forward_impl(q, unused, unused, layer.kv_cache, metadata, output=out)
    return out.view(-1, HEADS, VALUE), metadata


def reference(layer, rows, step, q):
    k, v = layer.kv_b_proj(rows[:, :RANK])[0].view(PAGES, PAGE, HEADS, -1).split([UNROTATED, VALUE], dim=-1)
    k = torch.cat([k, rows[:, RANK:].view(PAGES, PAGE, 1, ROTATED).expand(-1, -1, HEADS, -1)], dim=-1)
    keys = attnhub.Batch.paged(
        cu_seqlens_q=step.query_start_loc, kv_lens=step.seq_lens, page_table=step.block_table_tensor
    )
    return attnhub.prefill(q, k, v, keys, scale=SCALE, backend="reference")


@pytest.mark.parametrize("cache_dtype", ["auto", *FP8])
def test_decodes_and_short_extends_are_absorbed_and_the_prompts_after_them_expanded(config, cache_dtype):
    config.cache_config.cache_dtype = cache_dtype
    layer, rows = make_layer(config), torch.randn(PAGES * PAGE, RANK + ROTATED)
    builder = make_builder(config, layer)
    layer._k_scale.fill_(0.25)  # Only an FP8 cache may use it.
    write(layer, rows)
    if cache_dtype in FP8:
        rows = (rows / 0.25).to(FP8[cache_dtype]).float() * 0.25
    for q_lens, kv_lens, absorbed in (
        ([1, 1], [33, 50], 2),
        ([1, 20], [33, 60], 1),
        ([3, 20], [50, 20], 1),
        ([5, 30], [5, 64], 0),
        ([20, 1], [20, 50], 2),  # vLLM's layer absorbs only a step's first sequences.
    ):
        step, q = common(q_lens, kv_lens), torch.randn(sum(q_lens), HEADS, UNROTATED + ROTATED)
        # The host's length of a decode is only a bound.
        step.seq_lens_cpu_upper_bound = step.seq_lens + 2 * (torch.tensor(q_lens) == 1)
        got, metadata = attend(layer, builder, step, q)
        assert metadata.num_decodes == absorbed
        torch.testing.assert_close(got, reference(layer, rows, step, q), atol=1e-5, rtol=1e-5)


def test_the_invariant_mode_absorbs_prompts_too_and_runs_triton(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, rows = make_layer(config), torch.randn(PAGES * PAGE, RANK + ROTATED)
    write(layer, rows)
    step, q = common([1, 30], [33, 30]), torch.randn(31, HEADS, UNROTATED + ROTATED)
    got, metadata = attend(layer, make_builder(config, layer), step, q)
    torch.testing.assert_close(got, reference(layer, rows, step, q), atol=1e-5, rtol=1e-5)
    (kind,) = layer.impl.kinds
    assert not metadata.prompts and kind._plan.backend == "triton" and kind._plan.spec.batch_invariant


def test_a_layer_that_is_not_mla_still_gets_the_other_backend(config):
    from vllm.model_executor.layers.attention import Attention

    mla, other = make_layer(config), Attention(4, 16, 0.25, cache_config=config.cache_config, prefix="layers.1.attn")
    assert mla.attn_backend.is_mla() and not other.attn_backend.is_mla()
    assert mla.attn_backend.full_cls_name() != other.attn_backend.full_cls_name()


def test_an_unknown_option_is_refused(config):
    with pytest.raises(attnhub.Unsupported, match="the attention option sinks"):
        make_layer(config, sinks=torch.zeros(HEADS))


def test_image_spans_are_refused(config):
    layer = make_layer(config)
    config.model_config.model_arch_config.is_mm_prefix_lm = True
    with pytest.raises(attnhub.Unsupported, match="attend both ways in MLA layers"):
        make_builder(config, layer)


def make_sparse_layer(config, **options):
    config.model_config.hf_text_config.model_type = "glm_moe_dsa"
    return make_layer(config, use_sparse=True, **{"topk_indices_buffer": torch.zeros(1, 6).int()} | options)


@pytest.mark.parametrize("has_indexer", [False, True])
def test_a_sparse_layer_reads_its_indexers_lists_or_else_an_earlier_layers(config, has_indexer):
    positions = torch.tensor([32, *range(40, 60)])
    lists = torch.stack([torch.randperm(p + 1)[:6] for p in positions]).int()
    lists[3, 2] = -1
    indexer = types.SimpleNamespace(topk_indices_buffer=lists * 0)
    layer = make_sparse_layer(config, **{"indexer": indexer} if has_indexer else {"topk_indices_buffer": lists})
    indexer.topk_indices_buffer = lists  # As a drafter's is replaced.
    write(layer, rows := torch.randn(PAGES * PAGE, RANK + ROTATED))
    step, q = common([1, 20], [33, 60]), torch.randn(21, HEADS, UNROTATED + ROTATED)
    got, _ = attend(layer, make_builder(config, layer), step, q)
    for i, own in enumerate(lists):
        seen = own[own >= 0]
        chosen = rows[step.block_table_tensor[min(i, 1), seen // PAGE] * PAGE + seen % PAGE]
        k, v = layer.kv_b_proj(chosen[:, :RANK])[0].view(len(seen), HEADS, -1).split([UNROTATED, VALUE], dim=-1)
        scores = torch.einsum("hd,jhd->hj", q[i, :, :UNROTATED], k) + q[i, :, UNROTATED:] @ chosen[:, RANK:].T
        torch.testing.assert_close(got[i], torch.einsum("hj,jhd->hd", (SCALE * scores).softmax(-1), v))


def test_what_sparse_layers_cannot_do_is_refused_when_the_model_is_built(config, monkeypatch):
    def refused(reason):
        return pytest.raises(attnhub.Unsupported, match=reason)

    with refused("the sparse attention of llama models"):
        make_layer(config, use_sparse=True)
    for config.cache_config.cache_dtype in ("fp8_ds_mla", "fp8"):
        with refused("sparse MLA over packed FP8 rows"):
            make_sparse_layer(config)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with refused("sparse MLA with batch invariance"):
        make_sparse_layer(config)


def test_deepseek_v4_is_refused_only_if_attnhub_was_asked_for(config):
    config.model_config.hf_text_config.model_type = "deepseek_v4"
    with pytest.raises(attnhub.Unsupported, match="DeepSeek V4's compressed cache"):
        config.try_verify_and_update_config()
    config.attention_config.backend = None
    config.try_verify_and_update_config()
