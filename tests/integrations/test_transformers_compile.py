"""transformers models under torch.compile, as `generate` uses it with a static cache and as users apply it."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

transformers = pytest.importorskip("transformers")

from attnhub.integrations.transformers._attention import attention  # noqa: E402
from attnhub.integrations.transformers._masks import create_mask  # noqa: E402
from tests.integrations.tiny import LAYERS, assert_same, generate, model, prompts  # noqa: E402


@pytest.fixture
def compiler():
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


def attention_ops(graph):
    return sum("attnhub.attend" in str(node.target) for node in graph.graph.nodes)


@pytest.mark.parametrize(("kind", "padding"), [("llama", "none"), ("gemma2", "left")])
def test_generate_compiles_one_graph_for_all_steps(kind, padding, compiler):
    config = transformers.CompileConfig(fullgraph=True, backend=lambda *args: compiler(*args), mode=None)
    config._compile_all_devices = True
    inputs = prompts(padding)
    built = copy.deepcopy(model(kind, "attnhub"))
    got = generate(built, inputs, "static", disable_compile=False, compile_config=config)
    assert_same(got, generate(model(kind, "eager"), inputs, "static"))
    # transformers' sliding layers count their tokens in an int, which takes a second graph to become dynamic.
    assert [attention_ops(graph) for graph in compiler.graphs] == [LAYERS] * (1 if kind == "llama" else 2)


@pytest.mark.parametrize(("padding", "ops"), [(None, LAYERS), ("holes", 0)])
def test_a_compiled_forward_falls_back_only_for_a_mask_that_it_cannot_inspect(padding, ops, compiler):
    inputs = prompts(padding) if padding else {"input_ids": prompts("none")["input_ids"]}
    got = torch.compile(model("llama", "attnhub"), backend=compiler, fullgraph=True)(**inputs).logits
    assert_same(got, model("llama", "eager")(**inputs).logits)
    assert [attention_ops(graph) for graph in compiler.graphs] == [ops]


@pytest.mark.parametrize(("padding", "ops"), [("none", 1), ("left", 1), ("right", 0)])
def test_a_compiled_layer_takes_a_mask_made_outside(padding, ops, compiler):
    built, inputs = copy.deepcopy(model("llama", "attnhub")), prompts(padding)
    built.model.layers[0].compile(backend=compiler, fullgraph=True)
    got, expected = (m(**inputs, use_cache=False).logits for m in (built, model("llama", "eager")))
    rows = inputs["attention_mask"].cumsum(1) > 0
    assert_same(got[rows], expected[rows])
    assert [attention_ops(graph) for graph in compiler.graphs] == [ops]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [False, True])
def test_a_mask_that_compiled_code_changes_in_place_is_used_as_changed(edit, mode, compiler):
    def layer(x):
        mask = create_mask(batch_size=1, q_length=6, kv_length=6)
        if edit:
            mask[..., :4] = 0
        return attention(None, x, x, x, mask)[0]

    with mode():
        x = torch.randn(1, 2, 6, 16)
        assert_same(torch.compile(layer, backend=compiler, fullgraph=True)(x), layer(x))
    assert [attention_ops(graph) for graph in compiler.graphs] == [not edit]


def test_a_compiled_sparse_layer_runs_on_its_lists(compiler):
    built, inputs = copy.deepcopy(model("minimax_m3_vl_text", "attnhub")), prompts("right")
    built.model.layers[0].self_attn.compile(backend=compiler, fullgraph=True)
    got, expected = (m(**inputs, use_cache=False).logits for m in (built, model("minimax_m3_vl_text", "eager")))
    assert_same(got[inputs["attention_mask"].bool()], expected[inputs["attention_mask"].bool()])
    assert [sum("attnhub.sparse" in str(node.target) for node in each.graph.nodes) for each in compiler.graphs] == [1]
