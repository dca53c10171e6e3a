"""vLLM's own attention layers on the plugin, with no engine around them: refusals, and what no tiny model reaches."""

import gc
import importlib
import logging
import weakref

import numpy as np
import pytest
import torch

import attnhub
from attnhub.core import batch, hardware
from tests.engines.vllm.steps import PAGE, PAGES, common, make_builder

DIM = 16


def make_layer(config, heads=4, kv_heads=2, scale=0.25, **options):
    from vllm.model_executor.layers.attention import Attention

    name = f"layers.{len(config.compilation_config.static_forward_context)}.attn"
    return Attention(heads, DIM, scale, kv_heads, cache_config=config.cache_config, prefix=name, **options)


def give_cache(layer):
    layer.kv_cache = torch.randn(PAGES, PAGE, layer.num_kv_heads, 2 * DIM).transpose(1, 2)


def attend(layer, step, **options):
    """Asserts that the layer gives what the reference gives with `options`."""
    q = torch.randn(step.num_tokens, layer.num_heads, DIM)
    got = layer.impl.forward(layer, q, None, None, layer.kv_cache, step, torch.empty_like(q))
    lengths = {"cu_seqlens_q": step.cu_seqlens_q.tolist(), "kv_lens": step.kv_lens.tolist()}
    keys = attnhub.Batch.paged(**lengths, page_table=step.page_table.tolist(), layout="HND")
    expected = attnhub.prefill(
        q, *layer.kv_cache.split(DIM, -1), keys, **{"scale": 0.25} | options, backend="reference"
    )
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)


def test_one_group_holds_several_kinds_of_layer(config):
    kinds = [({}, {}), ({"scale": 0.5},) * 2, ({"logits_soft_cap": 1.0}, {"softcap": 1.0}), ({}, {})]
    kinds.append(({"per_layer_sliding_window": 9}, {"sliding_window": 9}))
    layers = [make_layer(config, **given) for given, _ in kinds]
    builder = make_builder(config, *layers)
    for layer in layers:
        give_cache(layer)
    for q_lens, kv_lens in (([20, 1], [33, 50]), ([1, 1], [34, 51])):
        step = builder.build(0, common(q_lens, kv_lens))
        for layer, (_, options) in zip(layers, kinds, strict=True):
            attend(layer, step, **options)
    assert len(step.plans.kinds) == 4


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (7, 1), (10, 2)])
def test_a_rank_may_have_any_share_of_the_heads(config, heads, kv_heads):
    layer = make_layer(config, heads, kv_heads)
    builder = make_builder(config, layer)
    give_cache(layer)
    attend(layer, builder.build(0, common([5, 1], [33, 50])))


def test_causality_may_change_from_step_to_step(config):
    layer = make_layer(config, per_layer_sliding_window=4)
    builder = make_builder(config, layer)
    give_cache(layer)
    for causal in (True, False, True):
        attend(layer, builder.build(0, common([9, 6], [33, 50], causal)), causal=causal, window_size=(3, 3))


def test_a_drafter_may_change_the_lengths_in_place_and_add_a_layer(config):
    layers = [make_layer(config), make_layer(config)]
    builder = make_builder(config, layers[0])
    builder.layer_names.append(layers[1].layer_name)
    step = builder.build(0, common([1, 1], [15, 47]))
    for layer in layers:
        give_cache(layer)
    for _ in range(3):
        for layer in layers:
            attend(layer, step)
        step.kv_lens += 1
        builder.update_draft_decode_metadata(step)


@pytest.mark.parametrize("q_len", [1, 20])
def test_the_triton_backend_plans_inside_a_capture(config, monkeypatch, q_len):
    """The core refuses a capture that would have to compile or allocate. Here it believes that it sees one."""
    monkeypatch.setenv("ATTNHUB_BACKEND", "triton")
    layer = make_layer(config)
    builder = make_builder(config, layer)
    give_cache(layer)
    step = builder.build_for_cudagraph_capture(common([q_len, q_len], [33, 50]))
    monkeypatch.setattr(batch, "on_host", lambda tensor: False)
    run = attnhub.Plan.run

    def captured(function):
        def call(*args, **keywords):
            with monkeypatch.context() as changes:
                changes.setattr(hardware, "capturing", lambda device: True)
                changes.setattr(hardware, "current_stream", lambda device: 7)
                return function(*args, **keywords)

        return call

    plans = []
    monkeypatch.setattr(attnhub.Plan, "run", lambda plan, *args, **more: plans.append(plan) or run(plan, *args, **more))
    monkeypatch.setattr(layer.impl, "forward", captured(layer.impl.forward))
    attend(layer, step)
    assert "for graphs" in repr(plans[0]) and plans[0].spec.max_q_len == (1 if q_len == 1 else None)


def test_a_cache_that_the_engine_drops_is_freed(config):
    layer = make_layer(config)
    builder = make_builder(config, layer)
    give_cache(layer)
    attend(layer, builder.build_for_cudagraph_capture(common([1, 1], [33, 50])))
    memory = weakref.ref(layer.kv_cache.untyped_storage())
    del builder
    layer.kv_cache = torch.tensor([])
    gc.collect()
    assert memory() is None and not layer.impl.kinds


def test_another_release_gets_one_warning(config, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setitem(importlib.import_module("attnhub.integrations._releases").SUPPORTED, "vllm", ((0, 1), (0, 2)))
    make_layer(config)
    make_layer(config)
    assert len({each for each in caplog.records if "written for vllm 0.1 to 0.2" in each.message}) == 1


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"use_mla": True, "kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype not supported"),
        ({"use_sparse": True}, "sparse not supported"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder not supported"),
        ({"kv_cache_dtype": "fp8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"head_size": 20}, "head_size not supported"),
    ],
)
def test_vllm_refuses_what_the_backend_does_not_declare(config, asked, reason):
    from vllm.v1.attention.selector import get_attn_backend

    with pytest.raises(ValueError, match=reason):
        get_attn_backend(**{"head_size": DIM, "dtype": torch.float16, "kv_cache_dtype": "auto"} | asked)


def test_an_fp8_cache_may_have_a_scale_for_each_kv_head(config):
    config.cache_config.cache_dtype = "fp8"
    layer = make_layer(config)
    assert layer.attn_backend.supports_per_head_quant_scales()
    scales = layer._k_scale, layer._v_scale = torch.tensor([0.004, 0.5]), torch.tensor([2.0, 0.003])
    layer.kv_cache = torch.zeros(PAGES, 2, PAGE, 2 * DIM, dtype=torch.uint8)
    step = make_builder(config, layer).build(0, common([20], [20], table=torch.arange(4).int()[None]))
    q, k, v = torch.randn(20, 8, DIM).split([4, 2, 2], dim=1)
    layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, torch.arange(20))
    got = layer.impl.forward(layer, q, k, v, layer.kv_cache, step, torch.empty_like(q))
    stored = (
        (x / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale[:, None]
        for x, scale in zip((k, v), scales, strict=True)
    )
    expected = attnhub.prefill(q, *stored, attnhub.Batch.ragged(q_lens=[20]), scale=0.25, backend="reference")
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)


def test_the_invariant_mode_gives_a_token_the_same_bits_in_any_step(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # Triton's interpreter multiplies by BLAS, where a row's bits depend on its place. On a GPU they do not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[..., None] * b[..., None, :, :]).sum(-2, dtype=dtype))
    layer = make_layer(config)
    builder = make_builder(config, layer)
    give_cache(layer)
    table, q = torch.randperm(PAGES).view(2, 4).int(), torch.randn(50, layer.num_heads, DIM)

    def last_token(q_lens, kv_lens):
        step, rows = common(q_lens, kv_lens, table=table[-len(q_lens) :]), q[-sum(q_lens) :]
        return layer.impl.forward(layer, rows, None, None, layer.kv_cache, builder.build(0, step), rows.clone())[-1]

    whole = last_token([50], [50])
    assert torch.equal(last_token([20, 7], [33, 50]), whole) and torch.equal(last_token([1, 1], [9, 50]), whole)
    assert [kind._plan.backend for kind in layer.impl.kinds] == ["triton"]


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("parallel_config.decode_context_parallel_size", 2, "decode context parallelism|DCP not supported"),
        ("model_config.model_arch_config.rswa_window", 128, "R-SWA"),
        ("model_config.hf_config.canvas_length", 32, "diffusion models"),
        ("cache_config.cache_dtype", "float16", "a float16 KV cache for a model in torch.float32"),
    ],
)
def test_a_setting_is_refused_when_the_model_is_built(config, path, value, reason):
    *owners, name = path.split(".")
    owner = config
    for each in owners:
        owner = getattr(owner, each)
    setattr(owner, name, value)
    vars(config.model_config).pop("is_diffusion", None)  # A cached property.
    with pytest.raises((attnhub.Unsupported, ValueError), match=reason):
        make_layer(config)


def test_what_a_layer_or_a_step_adds_is_refused(config):
    def refused(reason):
        return pytest.raises(attnhub.Unsupported, match=reason)

    with refused("the attention option dual_chunk_attention_config"):
        make_layer(config, dual_chunk_attention_config={"chunk_size": 64})
    with refused("values of head size 8"):
        make_builder(config, make_layer(config, head_size_v=8))
    layer, q = make_layer(config), torch.zeros(1, 4, DIM)
    with refused("causal for some requests"):
        make_builder(config, layer).build(0, common([1, 1], [2, 2], causal=torch.tensor([True, False])))
    with refused("quantising the output"):
        layer.impl.forward(layer, q, q, q, layer.kv_cache, None, q, output_scale=torch.ones(1))
