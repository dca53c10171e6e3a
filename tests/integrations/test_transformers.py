"""Models with `attn_implementation="attnhub"` against eager attention, and that attnhub ran where it should."""

import copy

import pytest
import torch

import attnhub

transformers = pytest.importorskip("transformers")

from tests.integrations.tiny import DECODERS, LAYERS, WINDOW, assert_same, generate, generate_batch, model, prompts  # noqa: E402

PAGED = "paged|sdpa" in transformers.AttentionInterface()


def both(kind, run):
    return run(model(kind, "attnhub")), run(model(kind, "eager"))


def sees_a_key(mask, window):
    """Queries with a live key among their last `window`. Eager attention gives the others an average of all values."""
    return torch.nn.functional.pad(mask, (window - 1, 0)).unfold(1, window, 1).any(-1)


@pytest.mark.parametrize("padding", ["none", "left", "right", "both"])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoders_logits(kind, padding, paths):
    inputs = prompts(padding)
    got, expected = both(kind, lambda m: m(**inputs).logits)
    rows = sees_a_key(inputs["attention_mask"], WINDOW if kind in ("gemma2", "gpt_oss") else 12)
    assert_same(got[rows], expected[rows])
    assert got.isfinite().all()
    assert paths.attnhub >= LAYERS and not paths.dense


@pytest.mark.parametrize("length", [4, 12])  # The window fills while decoding, or within the prompt.
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_takes_one_batch_a_step_and_layer_kind(kind, padding, cache, length, paths):
    assert_same(*both(kind, lambda m: generate(m, prompts(padding, length), cache, tokens=5)))
    assert (paths.attnhub, paths.dense) == (5 * LAYERS, 0)
    assert len(paths.batches) == 5 * (2 if kind in ("gemma2", "gpt_oss") else 1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_after_right_padding_leaves_holes_to_the_fallback(kind, cache, paths):
    inputs = {name: x[:2] for name, x in prompts("right").items()}
    assert_same(*both(kind, lambda m: generate(m, inputs, cache, tokens=3)))
    assert paths.attnhub >= LAYERS and paths.dense == 2 * LAYERS


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_prompt_in_chunks(kind, cache, paths):
    assert_same(*both(kind, lambda m: generate(m, prompts("left"), cache, tokens=2, prefill_chunk_size=4)))
    assert (paths.attnhub, paths.dense) == (4 * LAYERS, 0)


def test_beam_search(paths):
    assert_same(*both("llama", lambda m: generate(m, prompts("left"), "dynamic", tokens=4, num_beams=2)))
    assert (paths.attnhub, paths.dense) == (4 * LAYERS, 0)


@pytest.mark.parametrize("padding", ["none", "left", "right", "both"])
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_encoders_logits(kind, padding, paths):
    inputs = prompts(padding)
    got, expected = both(kind, lambda m: m(**inputs).logits)
    rows = inputs["attention_mask"].bool() | (kind == "bert")
    assert_same(got[rows], expected[rows])
    assert paths.attnhub >= LAYERS and not paths.dense


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "right"])
def test_cross_attention(padding, cache, paths):
    assert_same(*both("bart", lambda m: generate(m, prompts(padding), cache, tokens=3)))
    assert (paths.attnhub, paths.dense) == (LAYERS + 3 * 2 * LAYERS, 0)


def test_diffusion_gemmas_decoder_names_a_window_but_sees_every_key():
    attnhub.integrations.transformers.register()
    shared = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    text = {"vocab_size": 97, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"head_dim": 16, "global_head_dim": 16, "sliding_window": WINDOW}
    text |= {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 16}
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.DiffusionGemmaConfig(text_config=shared | text, vision_config=shared | vision)
    torch.manual_seed(0)
    built, ids = transformers.DiffusionGemmaForBlockDiffusion(config).eval(), prompts("none")["input_ids"]
    logits = []
    for name in ("attnhub", "eager"):
        built.set_attn_implementation(name)
        logits.append(built(input_ids=ids, decoder_input_ids=ids.flip(1)).logits)
    assert_same(*logits)


def test_the_default_device_changes_no_logit():
    built, inputs = model("gemma2", "attnhub"), prompts("right") | {"use_cache": False}
    expected = built(**inputs).logits
    with torch.device("meta"):
        got = built(**inputs).logits
    assert torch.equal(got, expected)


def _custom_mask():
    seen = torch.rand(3, 1, 12, 12, generator=torch.Generator().manual_seed(0)) < 0.5
    return seen | torch.eye(12, dtype=torch.bool)


_IDS = prompts("none")["input_ids"]
_PACKED = {"input_ids": _IDS[:1], "position_ids": torch.tensor([[*range(7), *range(5)]]), "use_cache": False}
_ADDITIVE = {"input_ids": _IDS, "attention_mask": torch.where(_custom_mask(), 0.0, -1e30)}


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        *(pytest.param(kind, prompts("holes"), id=f"holes-{kind}") for kind in (*DECODERS, "bert")),
        pytest.param("llama", _ADDITIVE, id="4d"),
        pytest.param("t5", prompts("right") | {"decoder_input_ids": _IDS}, id="position_bias"),
    ],
)
def test_what_attnhub_cannot_express_falls_back(kind, inputs, paths):
    assert_same(*both(kind, lambda m: m(**inputs).logits))
    assert paths.dense >= LAYERS and not paths.attnhub


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_packed_position_ids(kind, paths):
    assert_same(*both(kind, lambda m: m(**_PACKED).logits))
    assert (paths.attnhub, paths.dense) == (LAYERS, 0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prefill_chunk_size", [None, 4])
def test_chunked_layers(cache, prefill_chunk_size, paths):
    if cache == "static" and transformers.__version__.startswith("5.17"):
        pytest.skip("this release cannot build a chunked mask for a static cache, with any attention")
    request = (prompts("left"), cache, 4)
    assert_same(*both("llama4_text", lambda m: generate(m, *request, prefill_chunk_size=prefill_chunk_size)))
    assert paths.attnhub >= 4 * LAYERS and not paths.dense


def test_a_boolean_mask_is_true_where_a_key_is_seen():
    got = model("gpt_oss", "attnhub")(_IDS, attention_mask=_custom_mask()).logits
    assert_same(got, model("gpt_oss", "eager")(**_ADDITIVE).logits)


def test_a_model_with_attention_of_its_own_gets_a_true_mask():
    assert_same(*both("bloom", lambda m: generate(m, prompts("left"), "dynamic", tokens=3)))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_output_attentions(kind):
    # On a copy, since transformers leaves its recording hooks in place.
    got, expected = both(kind, lambda m: copy.deepcopy(m)(**prompts("none"), output_attentions=True))
    assert len(got.attentions) == LAYERS
    assert_same((got.logits, got.attentions), (expected.logits, expected.attentions))


@pytest.mark.parametrize("use_cache", [True, False])  # Only without a cache does the mask show the sequences too.
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_cu_seq_lens_keep_packed_sequences_apart(kind, use_cache, paths):
    offsets = torch.tensor([0, 7, 12], dtype=torch.int32)
    lengths = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 7, "max_length_k": 7}
    got = model(kind, "attnhub")(**_PACKED | {"use_cache": use_cache}, **lengths).logits
    assert_same(got, torch.cat([model(kind, "eager")(ids).logits for ids in _IDS[:1].split([7, 5], 1)], 1))
    assert (paths.attnhub, paths.dense) == (LAYERS, 0)


def test_autocast(paths):
    with torch.autocast("cpu", torch.bfloat16):
        got, rounded = both("llama", lambda m: m(_IDS, use_cache=False).logits)
    exact = model("llama", "eager")(_IDS).logits
    assert (got - exact).norm() < 1.5 * (rounded - exact).norm()
    assert (paths.attnhub, paths.dense) == (LAYERS, 0)


def test_backward_is_refused():
    built = model("llama", "attnhub")
    logits = built(inputs_embeds=torch.randn(1, 4, 64, requires_grad=True)).logits
    with pytest.raises(attnhub.Unsupported, match="inference only"):
        logits.sum().backward()


@pytest.mark.skipif(not PAGED, reason="this release admits no outside backend to generate_batch")
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_continuous_batching(kind, paths):
    requests = [ids[:length].tolist() for ids, length in zip(_IDS, (12, 3, 7), strict=True)]
    alone = [generate(model(kind, "eager"), {"input_ids": torch.tensor([ids])}, "dynamic", 7)[0] for ids in requests]
    expected = {tuple(ids): tokens[0, len(ids) :].tolist() for ids, tokens in zip(requests, alone, strict=True)}
    assert generate_batch(model(kind, "attnhub"), requests) == expected
    assert paths.attnhub and not paths.dense
    assert len(paths.batches) == paths.attnhub // (LAYERS if kind == "llama" else 1)


@pytest.mark.skipif(not PAGED, reason="this release has no paged implementations")
def test_the_paged_name_refuses_an_ordinary_forward():
    with pytest.raises(attnhub.Unsupported, match="generate_batch"):
        model("llama", "paged|attnhub")(**prompts("left"))


@pytest.mark.skipif(PAGED, reason="this release admits attnhub to generate_batch")
def test_continuous_batching_is_refused_by_later_releases():
    with pytest.raises(ValueError, match="attnhub is not supported for continuous batching"):
        generate_batch(model("llama", "attnhub"), [[3, 4]])


def test_smollm2_greedy_tokens(paths):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    attnhub.integrations.transformers.register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    built = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="attnhub")
    inputs = tokenizer(["The three primary colours are", "Paris is"], padding=True, return_tensors="pt")
    got = [generate(built, inputs, cache, tokens=10)[0] for cache in ("dynamic", "static")]
    built.set_attn_implementation("eager")
    expected = generate(built, inputs, "dynamic", tokens=10)[0]
    assert got[0].tolist() == got[1].tolist() == expected.tolist()
    assert (paths.attnhub, paths.dense) == (2 * 10 * built.config.num_hidden_layers, 0)
