"""The tiny models in bfloat16. attnhub must be about as close to float32 eager attention as bfloat16 eager is."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tests.integrations.tiny import DECODERS, LAYERS, generate, generate_batch, model, prompts  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_as_close_as_eager(kind, device, run, built=None):
    got = run(built or model(kind, "attnhub", device, torch.bfloat16))
    rounded, exact = (run(model(kind, "eager", device, dtype)) for dtype in (torch.bfloat16, torch.float32))
    error, allowed = ((x.float() - exact).norm(dim=-1) for x in (got, rounded))
    assert error.mean() < 1.5 * allowed.mean() and error.max() < 2.5 * allowed.max()


def forced(input_ids, scores):
    """The same tokens for every model, since rounding may flip a greedy choice."""
    return torch.zeros_like(scores).index_fill_(1, input_ids.new_tensor([input_ids.shape[1]]), 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, device, paths):
    for padding in ("none", "left"):
        for cache in ("dynamic", "static"):
            request = (prompts(padding, device=device), cache, 4)
            assert_as_close_as_eager(kind, device, lambda m, r=request: generate(m, *r, logits_processor=[forced])[1])
    assert (paths.attnhub, paths.dense) == (4 * 4 * LAYERS, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "padding"), [*((kind, "right") for kind in (*DECODERS, "bert")), ("bert", "left")])
def test_a_padded_forward(kind, padding, device, paths):
    inputs = prompts(padding, device=device)
    assert_as_close_as_eager(kind, device, lambda m: m(**inputs).logits[inputs["attention_mask"].bool()])
    assert paths.attnhub >= LAYERS and not paths.dense


@pytest.mark.gpu
def test_no_layer_waits_for_the_device():
    built = copy.deepcopy(model("llama", "attnhub", "cuda", torch.bfloat16))
    inputs = prompts("left", device="cuda")
    expected = generate(built, inputs, "dynamic")[0]
    built.model.layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    built.model.layers[-1].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        assert torch.equal(generate(built, inputs, "dynamic")[0], expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_generate_compiles_itself_with_a_static_cache():
    built = copy.deepcopy(model("llama", "attnhub", "cuda", torch.bfloat16))
    torch._dynamo.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for padding in ("left", "none", "left"):

        def run(m, padding=padding):
            options = {"disable_compile": m is not built, "logits_processor": [forced]}
            return generate(m, prompts(padding, device="cuda"), "static", **options)[1]

        assert_as_close_as_eager("llama", "cuda", run, built)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs == 1


@pytest.mark.gpu
@pytest.mark.skipif("paged|sdpa" not in transformers.AttentionInterface(), reason="admits no outside backend")
@pytest.mark.parametrize("graphs", [False, True])
def test_continuous_batching(graphs):
    """Each token is float32 eager attention's choice, or within bfloat16's rounding of it."""
    requests = [ids[:n].tolist() for ids, n in zip(prompts("none")["input_ids"], (12, 3, 7), strict=True)]
    results = generate_batch(model("llama", "paged|attnhub", "cuda", torch.bfloat16), requests, use_cuda_graph=graphs)
    for ids in requests:
        tokens = torch.tensor([*ids, *results[tuple(ids)]], device="cuda")
        logits = model("llama", "eager", "cuda")(tokens[None]).logits[0, len(ids) - 1 : -1]
        assert len(logits) == 7
        assert (logits.amax(1) - logits.gather(1, tokens[len(ids) :, None])[:, 0]).max() < 0.15
