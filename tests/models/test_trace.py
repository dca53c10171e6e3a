"""Layers learned from the calls that a model's code in transformers makes."""

import json
import sys

import pytest
import torch

from attnhub import InvalidInput, models
from attnhub.core.mask import Mask
from attnhub.models.trace import masks
from attnhub.models.trace.weightless import Weightless
from attnhub.models.words import in_words

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 2}
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
MLA |= {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128, "num_hidden_layers": 4}


@pytest.fixture
def load(tmp_path):
    def load(model_type, **keys):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "dtype": "bfloat16"} | keys))
        return models.load(str(tmp_path))

    return load


def summary(model):
    lines = [f"{layer.count} {layer.name}: {in_words(layer.spec)}" for layer in model.layers]
    return [line.replace(", bfloat16", "").replace(", pages of 16", "") for line in lines]


def traced(model):
    return any(note.startswith("The layers are those that") for note in model.notes)


@pytest.mark.parametrize(
    ("family", "keys", "expected", "note"),
    [
        ("doge", SMALL, ["2 full: 4/2 heads of 64"], "a mask or bias from its weights"),
        ("diffllama", SMALL, ["2 full: 4/2 heads of 64"], ""),
        (
            "gpt2",
            {"n_head": 4, "n_embd": 64, "n_layer": 2, "scale_attn_by_inverse_layer_idx": True},
            ["1 full: 4/4 heads of 16", "1 full 2: 4/4 heads of 16, scale 0.125"],
            "",
        ),
        (
            "t5gemma",
            dict.fromkeys(("encoder", "decoder"), SMALL | {"num_hidden_layers": 1, "query_pre_attn_scalar": 64}),
            [
                "1 sliding encoder: 4/2 heads of 64, ragged, not causal, window (4096, 4096), softcap 50",
                "1 sliding: 4/2 heads of 64, window 4096, softcap 50",
                "1 cross: 4/2 heads of 64, ragged, not causal, softcap 50",
            ],
            "",
        ),
        (
            "step3p7",  # Its text model's keys are at the top, where transformers would not look for them.
            SMALL | {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 77},
            ["1 full: 4/2 heads of 64", "1 sliding: 4/2 heads of 64, window 77"],
            "",
        ),
        (
            "renamed",
            SMALL | {"architectures": ["GptOssForCausalLM"], "sliding_window": 9},
            ["1 sliding: 4/2 heads of 64, window 9, sinks", "1 full: 4/2 heads of 64, sinks"],
            "",
        ),
    ],
)
def test_calls_tell_what_keys_do_not(load, family, keys, expected, note):
    model = load(family, **keys)
    assert (summary(model), model.assumed) == (expected, ()) and traced(model)
    assert all(note in layer.note and layer.runs == (not note) for layer in model.layers)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2_moe", SMALL | {"use_sliding_window": True, "sliding_window": 99, "max_window_layers": 2}),
        ("qwen3_next", SMALL | {"num_hidden_layers": 4}),
        ("gemma2", SMALL | {"query_pre_attn_scalar": 144}),
        ("llama4_text", SMALL | {"num_hidden_layers": 4, "attention_chunk_size": 8192}),
        ("paligemma", {"text_config": SMALL | {"model_type": "gemma"}}),
        ("t5", {"num_heads": 4, "d_kv": 32, "num_layers": 1, "is_encoder_decoder": True, "relative_attention": True}),
        ("deepseek_v3", MLA | {"rope_scaling": {"type": "yarn", "factor": 40.0, "mscale_all_dim": 1.0}}),
        ("deepseek_v32", MLA | {"index_topk": 2048, "n_routed_experts": 1 << 20}),  # 46 trillion weights.
    ],
)
def test_calls_and_keys_agree_on_known_families(load, monkeypatch, family, keys):
    with monkeypatch.context() as patch:
        patch.setattr(models, "_agree", lambda *_: False)  # So that the answer is the trace's own.
        by_calls = load(family, **keys)
    monkeypatch.setitem(sys.modules, "transformers", None)
    by_keys = load(family, **keys)
    assert traced(by_calls) and not traced(by_keys) and summary(by_calls) == summary(by_keys)
    assert [layer.note for layer in by_calls.layers] == [layer.note for layer in by_keys.layers]


def test_a_model_without_attention_is_refused(load):
    with pytest.raises(InvalidInput, match="no layer of softmax attention: Mamba2Model"):
        load(
            "mamba2", num_heads=128, head_dim=64, num_hidden_layers=1, time_step_limit=[0.0, {"__float__": "Infinity"}]
        )


def test_attention_computed_inline_is_not_taken_for_none(load):
    bloom = load("bloom", n_head=4, hidden_size=64, n_layer=2)
    assert (summary(bloom), bloom.assumed) == (["2 full: 4/4 heads of 16, ALiBi"], ())
    with pytest.raises(InvalidInput, match=r"cannot tell .* computes attention inside XLNetRelativeAttention"):
        load("xlnet", n_head=4, d_model=64, n_layer=2)


def test_keys_that_the_model_s_code_ignores(load):
    model = load("llama", **SMALL, sliding_window=9)
    assert summary(model) == ["2 full: 4/2 heads of 64"] and "sliding_window can be ignored" in model.assumed[0]
    model = load("llama", **SMALL, **{key: MLA[key] for key in list(MLA)[:4]})
    assert model.layers[0].name == "MLA expanded" and "ignores kv_lora_rank" in model.assumed[0]
    with pytest.raises(InvalidInput, match="not understand attention_dilation, and LlamaModel"):
        load("llama", **SMALL, attention_dilation=2)


def test_a_default_that_transformers_supplies_is_named(load):
    model = load("starcoder2", hidden_size=256, num_attention_heads=4, num_hidden_layers=1)
    assert "Keys left out take the defaults of starcoder2: num_key_value_heads=2." in model.notes


def test_a_model_too_large_to_build_falls_back_on_its_keys(load, monkeypatch):
    monkeypatch.setattr("attnhub.models.trace.build._MAX_MODULES", 10)
    model = load("llama", **SMALL)
    assert summary(model) == ["2 full: 4/2 heads of 64"] and "has over 10 modules" in model.notes[0]


def test_a_type_of_layer_that_is_not_understood_is_refused(load):
    with pytest.raises(InvalidInput, match="not understand layer_types window_attention"):
        load("helium", **SMALL, layer_types=["full_attention", "window_attention"])


def test_code_that_a_config_names_never_runs(load, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    keys = SMALL | {"auto_map": dict.fromkeys(("AutoConfig", "AutoModel"), "custom.Custom"), "trust_remote_code": True}
    keys |= {"_name_or_path": str(tmp_path), "attn_implementation": "some/kernel"}
    assert traced(load("llama", **keys)) and not traced(load("custom", **keys))
    assert not (tmp_path / "ran").exists()


def test_transformers_is_left_as_it_was(load):
    def state():
        tables = (transformers.AttentionInterface(), transformers.AttentionMaskInterface())
        return [*map(dict, tables), transformers.logging.get_verbosity(), transformers.utils.hub.is_offline_mode()]

    before = state()
    assert traced(load("llama", **SMALL)) and state() == before


@pytest.mark.parametrize(
    ("sees", "expected"),
    [
        (lambda p, j: j <= p, Mask(right=0)),
        (lambda p, j: (j <= p) & (p - j < 1_000_000), Mask(left=999_999, right=0)),
        (lambda p, j: (j <= p) & (p // 8192 == j // 8192), Mask(right=0, chunk=8192)),
        (lambda p, j: (j >= p - 3) & (j <= p + 5), Mask(left=3, right=5)),
        (lambda p, j: p >= 0, Mask()),
        (lambda p, j: (j <= p) & ((p - j) % 2 == 0), None),
        (lambda p, j: (j <= p) & ((p - j < 64) | (j < 4)), None),
    ],
)
def test_a_mask_function_is_recognised(sees, expected):
    assert masks.identify(lambda batch, head, p, j: sees(p, j)) == expected


def test_what_depends_on_a_weight_is_unknown_and_takes_no_memory():
    with Weightless(lambda op, args: None) as mode:
        weight, positions, total = mode.unknown((1 << 20, 1 << 20), torch.bfloat16), torch.arange(4) * 2, torch.ones(4)
        product = weight.float() @ weight.float()
        total[:2] += product[0, :2]
        assert (mode.knows(positions), mode.knows(product), mode.knows(total)) == (True, False, False)
    assert positions.tolist() == [0, 2, 4, 6]
    assert (product.shape, product.dtype, product.untyped_storage().nbytes()) == (weight.shape, torch.float32, 4)
