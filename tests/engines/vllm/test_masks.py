"""Image spans and chunks on vLLM's own layers, against dense masks, and which plan each step gets."""

import types

import pytest
import torch

from tests.engines.vllm.steps import common, make_builder
from tests.engines.vllm.test_layers import DIM, give_cache, make_layer


def attend(layer, step, sees):
    """Asserts that query `p` of sequence `b` sees the keys `j` for which `sees(b, p, j)`. Returns the plan's spec."""
    q = torch.randn(step.num_tokens + 3, layer.num_heads, DIM)  # A piecewise graph pads the rows.
    got = layer.impl.forward(layer, q, None, None, layer.kv_cache, step, torch.empty_like(q))
    offsets = step.cu_seqlens_q.tolist()
    for b, length in enumerate(step.kv_lens.tolist()):
        rows = slice(*offsets[b : b + 2])
        k, v = layer.kv_cache[step.page_table[b]].transpose(0, 1).flatten(1, 2)[:, :length].split(DIM, -1)
        positions = range(length - len(q[rows]), length)
        mask = torch.tensor([[sees(b, p, j) for j in range(length)] for p in positions])
        expected = torch.nn.functional.scaled_dot_product_attention(
            q[rows].transpose(0, 1), k, v, mask, enable_gqa=True
        )
        torch.testing.assert_close(got[rows], expected.transpose(0, 1), atol=1e-5, rtol=1e-5)
    return step.plans.by_impl[layer.impl]._plan.spec


def with_spans(q_lens, kv_lens, spans):
    step = common(q_lens, kv_lens)
    step.mm_req_doc_ranges = spans
    step.seq_lens_cpu_upper_bound = step.seq_lens + 2 * (torch.tensor(q_lens) < 3)  # Only a prompt's is exact.
    return step


@pytest.mark.parametrize("announced", [True, False])
def test_each_layer_of_a_group_applies_spans_in_its_own_way(config, announced):
    from attnhub.integrations.vllm._spans import _LAYERS_OPT_OUT

    config.model_config.model_arch_config.is_mm_prefix_lm = announced
    kinds = [(True, None, False), (not _LAYERS_OPT_OUT, None, False), (True, 6, False), (True, 6, True)]
    layers = [make_layer(config, per_layer_sliding_window=w, mm_prefix_clamp_sliding_window=c) for _, w, c in kinds]
    for layer, (takes, *_) in zip(layers, kinds, strict=True):
        layer.use_mm_prefix = takes
        give_cache(layer)
    # Both ends count. Of the prompt's, one is cached, one partly, one follows it at once, and one is cut by the step.
    spans = {0: [(3, 20)], 1: [(45, 60), (2, 9), (14, 25), (26, 37)]}
    step = make_builder(config, *layers).build(0, with_spans([2, 30], [33, 50], spans))
    for layer, (takes, window, clamped) in zip(layers, kinds, strict=True):

        def sees(b, p, j, takes=takes, window=window or 99, clamped=clamped):
            in_span = takes and any(first <= min(p, j) and max(p, j) <= last for first, last in spans[b])
            return ((j <= p or in_span) and p - j < window) or (in_span and not clamped)

        assert attend(layer, step, sees).key_ranges == takes


@pytest.mark.parametrize("q_lens", [[1, 1], [9, 6]])
def test_a_step_with_no_query_in_a_span_gets_the_plan_of_text(config, q_lens):
    config.model_config.model_arch_config.is_mm_prefix_lm = True
    layer = make_layer(config)
    give_cache(layer)
    step = make_builder(config, layer).build(0, with_spans(q_lens, [33, 50], {0: [], 1: [(20, 43), (50, 60)]}))
    assert not attend(layer, step, lambda b, p, j: j <= p).key_ranges


def test_no_prompt_may_replay_a_full_graph_unless_images_are_off(config):
    from vllm.config import MultiModalConfig

    config.model_config.model_arch_config.is_mm_prefix_lm = True
    builder = make_layer(config).attn_backend.get_builder_cls()
    assert builder.get_cudagraph_support(config, None).name.startswith("UNIFORM")
    config.model_config.multimodal_config = MultiModalConfig(language_model_only=True)
    assert builder.get_cudagraph_support(config, None).name == "ALWAYS"


@pytest.mark.parametrize(
    ("chunk", "q_lens", "masked"), [(32, [1, 1], False), (32, [3, 40], True), (24, [1, 1], True), (64, [3, 40], False)]
)
@pytest.mark.parametrize("captured", [False, True])
def test_chunks_are_masked_only_where_the_pages_cannot_be_cut(config, monkeypatch, chunk, q_lens, masked, captured):
    from vllm.model_executor.layers.attention import ChunkedLocalAttention

    from attnhub.integrations.vllm import _plans

    options = {"cache_config": config.cache_config, "prefix": "layers.0.attn"}
    layer = ChunkedLocalAttention(4, DIM, 0.25, chunk, num_kv_heads=2, **options)
    builder = make_builder(config, layer)
    give_cache(layer)
    assert builder.get_cudagraph_support(config, None).name == "ALWAYS"
    for kv_lens in ([33, 64], [32, 50]):
        given = common(q_lens, kv_lens)
        step = builder.build_for_cudagraph_capture(given) if captured else builder.build(0, given)
        with monkeypatch.context() as changes:
            changes.setattr(_plans, "hardware", types.SimpleNamespace(capturing=lambda device: captured))
            spec = attend(layer, step, lambda b, p, j: j <= p and j // chunk == p // chunk)
        assert spec.attention_chunk == (chunk if masked else None)


def test_vllm_refuses_its_slot_decision_models_at_start_up(config):
    from vllm.model_executor.models import config as hooks

    if not hasattr(hooks, "Qwen3_5ForSlotDecisionConfig"):
        pytest.skip("this release has none")
    with pytest.raises(ValueError, match="attention backend for full attention, not CUSTOM"):
        hooks._verify_prefix_lm_serving(config)
