"""The reader of a `config.json`'s keys, which answers where transformers is not installed."""

import sys

import pytest
import torch

from attnhub import InvalidInput, models
from attnhub.models.words import in_words

LLAMA = "32/8 heads of 128, bfloat16, pages of 16"
NO_LLAMA = dict.fromkeys(("hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"), ...)
DEEPSEEK = {
    **{"model_type": "deepseek_v3", "num_attention_heads": 128, "num_key_value_heads": 128, "head_dim": 64},
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0},
}
BLOCKS = [
    {"attention": each}
    for each in ({"n_heads_in_group": 4}, {"no_op": True}, {"n_heads_in_group": 8}, {"replace_with_linear": True})
]


@pytest.fixture(autouse=True)
def _without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def summary(path):
    return [f"{layer.count} {layer.name}: {in_words(layer.spec)}" for layer in models.load(str(path)).layers]


def other(model_type, **keys):
    return NO_LLAMA | {"model_type": model_type} | keys


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [f"32 full: {LLAMA}"]),
        ({"head_dim": None, "sliding_window": None, "layer_types": None, "text_config": None}, [f"32 full: {LLAMA}"]),
        ({"head_dim": 128.0, "hidden_size": ...}, [f"32 full: {LLAMA}"]),
        ({"num_hidden_layers": ...}, [f"None full: {LLAMA}"]),
        ({"num_key_value_heads": None, "dtype": "float16"}, ["32 full: 32/32 heads of 128, float16, pages of 16"]),
        ({"model_type": "mistral", "sliding_window": 4096}, [f"32 sliding: {LLAMA}, window 4096"]),
        ({"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 8}, [f"32 full: {LLAMA}"]),
        ({"model_type": "qwen2", "sliding_window": 4096, "max_window_layers": 8}, [f"32 full: {LLAMA}"]),
        (
            {"sliding_window": 9, "use_sliding_window": False, "layer_types": ["sliding_attention"]},
            [f"1 full: {LLAMA}"],
        ),
        (
            {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True, "max_window_layers": 20},
            [f"20 full: {LLAMA}", f"12 sliding: {LLAMA}, window 64"],
        ),
        (
            {"sliding_window": 64, "layer_types": ["sliding_attention", "linear_attention", "full_attention"] * 2},
            [f"2 sliding: {LLAMA}, window 64", f"2 full: {LLAMA}"],
        ),
        (
            {"model_type": "exaone4", "sliding_window": 64, "sliding_window_pattern": "LLLG"},
            [f"24 sliding: {LLAMA}, window 64", f"8 full: {LLAMA}"],
        ),
        (
            {"model_type": "gemma2", "head_dim": 128, "query_pre_attn_scalar": 144, "sliding_window": 4096},
            [
                f"16 sliding: {LLAMA}, window 4096, softcap 50, scale 0.08333",
                f"16 full: {LLAMA}, softcap 50, scale 0.08333",
            ],
        ),
        (
            other("gemma3", text_config={"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}),
            [
                "29 sliding: 8/4 heads of 256, bfloat16, pages of 16, window 1024",
                "5 full: 8/4 heads of 256, bfloat16, pages of 16",
            ],
        ),
        (
            {
                "model_type": "gemma4_text",
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 4,
                "num_hidden_layers": 6,
            },
            [
                "5 sliding: 32/8 heads of 256, bfloat16, pages of 16, window 512, scale 1",
                "1 full: 32/4 heads of 512, bfloat16, pages of 16, scale 1",
            ],
        ),
        (
            {"model_type": "gpt_oss", "head_dim": 128, "sliding_window": 128},
            [f"16 sliding: {LLAMA}, window 128, sinks", f"16 full: {LLAMA}, sinks"],
        ),
        (
            {"attention_chunk_size": 8192, "no_rope_layers": []},
            [f"24 chunked: {LLAMA}, chunks of 8192", f"8 full: {LLAMA}"],
        ),
        ({"model_type": "qwen3_next", "full_attention_interval": 4, "head_dim": 128}, [f"8 full: {LLAMA}"]),
        ({"model_type": "jamba", "attn_layer_period": 8, "attn_layer_offset": 4}, [f"4 full: {LLAMA}"]),
        ({"hybrid_override_pattern": "M-M*-M*"}, [f"2 full: {LLAMA}"]),
        (
            DEEPSEEK,
            [
                "32 MLA expanded: 128/128 heads of 192 (V 128), bfloat16, ragged, scale 0.1352",
                "32 MLA absorbed: 128/1 heads of 576 (V 512), bfloat16, pages of 16, scale 0.1352",
            ],
        ),
        (other("gpt2", n_head=12, n_embd=768, n_layer=6), ["6 full: 12/12 heads of 64, bfloat16, pages of 16"]),
        (
            other("bloom", n_head=16, n_embed=1024, n_layer=2),
            ["2 full: 16/16 heads of 64, bfloat16, pages of 16, ALiBi"],
        ),
        (
            {"model_type": "falcon", "num_key_value_heads": ..., "num_kv_heads": 32},
            [f"32 full: {LLAMA.replace('/8', '/1')}"],
        ),
        (
            {"model_type": "falcon", "num_key_value_heads": ..., "num_kv_heads": 8, "new_decoder_architecture": True},
            [f"32 full: {LLAMA}"],
        ),
        (other("dbrx", n_heads=32, d_model=4096, n_layers=4, attn_config={"kv_n_heads": 8}), [f"4 full: {LLAMA}"]),
        ({"model_type": "bert"}, ["32 encoder: 32/8 heads of 128, bfloat16, ragged, not causal"]),
        (
            {"model_type": "modernbert", "local_attention": 128, "num_hidden_layers": 4},
            [
                "2 encoder: 32/8 heads of 128, bfloat16, ragged, not causal",
                "2 sliding encoder: 32/8 heads of 128, bfloat16, ragged, not causal, window (64, 64)",
            ],
        ),
        (
            other("t5", num_heads=6, d_kv=64, d_model=512, num_layers=8, num_decoder_layers=2, is_encoder_decoder=True),
            [
                "8 encoder: 6/6 heads of 64, bfloat16, ragged, not causal, scale 1",
                "2 full: 6/6 heads of 64, bfloat16, pages of 16, scale 1",
                "2 cross: 6/6 heads of 64, bfloat16, ragged, not causal, scale 1",
            ],
        ),
        (
            {"num_key_value_heads": None, "num_hidden_layers": 4, "block_configs": BLOCKS},
            [f"1 full: {LLAMA}", f"1 full 2: {LLAMA.replace('/8', '/4')}"],
        ),
        (
            {"sparse_attention_config": {"sparse_attention_freq": [0] * 3 + [1] * 29, "sparse_topk_blocks": 16}},
            [f"3 full: {LLAMA}", f"29 sparse: {LLAMA}"],
        ),
        (
            {"compress_ratios": [0, 4, 128, 0], "num_hidden_layers": 3, "sliding_window": 8},
            [f"1 {name}sliding: {LLAMA}, window 8" for name in ("", "sparse compressed ", "compressed ")],
        ),
        (
            {
                "model_type": "mimo_v2_flash",
                "num_hidden_layers": 2,
                "sliding_window_size": 128,
                "swa_num_key_value_heads": 8,
                "head_dim": 128,
            },
            [f"1 full: {LLAMA}", f"1 sliding: {LLAMA}, window 129, sinks"],
        ),
    ],
)
def test_layers(config, keys, expected):
    assert summary(config(**keys)) == expected


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ({}, {}, torch.bfloat16),
        ({}, {"dtype": "float32"}, torch.float32),
        ({"dtype": "float32"}, {"torch_dtype": "float16"}, torch.float16),
    ],
)
def test_the_nearest_dtype_holds(config, outer, inner, expected):
    path = config(text_config={"num_attention_heads": 4, "head_dim": 32} | inner, **outer)
    [layer] = models.load(str(path)).layers
    assert (layer.spec.dtype, layer.spec.kv_heads) == (expected, 4)


def test_what_is_assumed_or_left_out_is_said(config):
    model = models.load(
        str(config(torch_dtype=..., layer_types=["chunked_attention", "conv"], attention_chunk_size=8192))
    )
    assert model.notes == (
        "The config names no dtype, so bfloat16 is assumed.",
        "The layers are read from the config's keys, because transformers is not installed.",
        "Layers of type conv are left out (1 of 2).",
    )
    assert (model.layers[0].spec.attention_chunk, model.layers[0].note) == (8192, "")
    assert model.assumed == ()


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": ...}, "no model_type"),
        (other("wrapper", text_config={"model_type": "llama", "num_key_value_heads": 8}), "wrapper"),
    ],
)
def test_the_layers_of_an_unknown_family_are_said_to_be_assumed(config, keys, named):
    [note] = models.load(str(config(**keys))).assumed
    assert named in note and "transformers is not installed" in note and "num_key_value_heads" in note


@pytest.mark.parametrize(
    ("keys", "runs", "words"),
    [
        ({"relative_attention_num_buckets": 32}, [False], "position bias"),
        ({"position_embedding_type": "relative_key"}, [False], "position bias"),
        (DEEPSEEK | {"index_topk": 2048, "index_n_heads": 64}, [True, True], "attnhub.sparse"),
        (DEEPSEEK | {"kv_lora_rank": 1024}, [True, False], "over 1024"),
        (other("paligemma", text_config={"model_type": "llama"}), [True], "key_ranges"),
    ],
)
def test_what_a_spec_cannot_say_is_in_the_note(config, keys, runs, words):
    layers = models.load(str(config(**keys))).layers
    assert [layer.runs for layer in layers] == runs and words in layers[-1].note


def test_keys_that_act_outside_the_attention_call_change_nothing(config):
    keys = {"attention_bias": True, "attention_dropout": 0.1, "use_qk_norm": True, "attn_output_gate": True}
    keys |= {
        "image_token_index": 9,
        "decoder_sparse_step": 1,
        "conv_kernel": [3],
        "use_sparse_attention": False,
        "window_length": None,
    }
    assert summary(config(**keys)) == [f"32 full: {LLAMA}"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_files_as_windows_saves_them(config, encoding):
    path = config(_name_or_path="NAME")
    path.write_bytes(path.read_text().replace("NAME", "mod\xe8le").replace("\n", "\r\n").encode(encoding))
    assert summary(path) == summary(path.parent) == [f"32 full: {LLAMA}"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"num_attention_heads": ...}, "the key num_attention_heads is missing"),
        ({"hidden_size": None}, "the key hidden_size is missing, and so is head_dim"),
        ({"text_config": {"model_type": "unheard_of"}}, "the key text_config.num_attention_heads is missing"),
        ({"layer_types": ["sliding_attention"]}, "the key sliding_window is missing"),
        (DEEPSEEK | {"qk_rope_head_dim": ...}, "the key qk_rope_head_dim is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads: got 0"),
        ({"num_attention_heads": True}, "num_attention_heads: got true"),
        ({"num_key_value_heads": 5}, "num_key_value_heads: got 5"),
        ({"hidden_size": 4100}, "hidden_size: got 4100"),
        ({"head_dim": "128"}, 'head_dim: got "128"'),
        ({"head_dim": float("nan")}, "head_dim: got NaN"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers: got"),
        ({"use_sliding_window": "false"}, "use_sliding_window: got"),
        ({"torch_dtype": "int8"}, "torch_dtype: got"),
        ({"query_pre_attn_scalar": 0}, "query_pre_attn_scalar: got 0"),
        ({"text_config": []}, "text_config: got"),
        ({"layer_types": "full_attention"}, "layer_types: got"),
        ({"layer_types": ["linear_attention"]}, "only linear_attention"),
        ({"layer_types": ["full_attention", "dilated_attention"]}, "layer_types: got dilated_attention"),
        ({"attention_dilation": 2, "num_sink_tokens": 4}, "not understand attention_dilation, num_sink_tokens,"),
        ({"is_attention_causal": False}, "not understand is_attention_causal"),
        ({"use_bidirectional_attention": "audio"}, "not understand use_bidirectional_attention"),
        (other("mamba2", num_heads=128, head_dim=64, state_size=128), "not understand state_size"),
        ({"block_configs": [{"attention": {"window_length": 9}}]}, r"block_configs\[0\].attention.window_length"),
    ],
)
def test_an_unusable_config_names_the_key(config, keys, cause):
    with pytest.raises(InvalidInput, match=cause):
        models.load(str(config(**keys)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"{", "it ends early"),
        (b"// Ours\n{}", 'line 1 column 1 .* at "// Ours'),
        (b"[1]", "expected a JSON object"),
        (b"\x80\x00\xff" * 9, "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
    ],
    ids=lambda value: repr(value[:4]),
)
def test_a_file_that_is_no_config(tmp_path, content, cause):
    with pytest.raises(InvalidInput, match=r"one that holds a config\.json"):
        models.load(str(tmp_path))
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        models.load(str(tmp_path))


def test_only_a_hub_name_goes_to_the_hub(config, monkeypatch):
    hub, path, asked = pytest.importorskip("huggingface_hub"), config(), []

    def download(name, file):
        asked.append((name, file))
        if name != "some/model":
            raise OSError("404 Client Error")
        return str(path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert summary("some/model") == [f"32 full: {LLAMA}"]
    for source, cause in (
        ("no/model", "404"),
        ("typo/config.json", "not exist"),
        ("./typo", "not exist"),
        ("", "not exist"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            models.load(source)
    assert asked == [("some/model", "config.json"), ("no/model", "config.json")]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InvalidInput, match="pip install huggingface_hub"):
        models.load("some/model")
