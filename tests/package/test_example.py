"""`examples/serve.py` generates what transformers generates."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("serve")


def finish(engine):
    """Run to the end, and return each step's query lengths."""
    steps, describe = [], engine._describe
    engine._describe = lambda work: steps.append([len(tokens) for tokens in work.values()]) or describe(work)
    while engine.busy:
        engine.step()
    del engine._describe  # A cycle would leave its graphs to be collected during another test's capture.
    return steps


def generate(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    done = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)
    return done[0, len(prompt) :].tolist()


def test_smollm2_gives_transformers_greedy_tokens_in_float32(serve):
    transformers = pytest.importorskip("transformers")
    try:
        model, stop, prompts, decode = serve.load(MODEL, "cpu", torch.float32, serve.PROMPTS[:3])
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    engine = serve.Engine(model, pages=16, max_tokens=24, stop=stop)
    requests = [engine.add(prompt, 12) for prompt in prompts]
    assert any(1 in step and max(step) > 1 for step in finish(engine))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    assert [request.tokens for request in requests] == [generate(theirs, prompt, 12) for prompt in prompts]
    assert "Paris" in decode(requests[0].tokens) and requests[0].tokens[-1] in stop


def test_requests_wait_for_pages_reuse_them_and_match_transformers(serve, device):
    """On a GPU this covers the decode graphs, with rows of padding."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = serve.SMALL_LLAMA | {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, initializer_range=0.2, bos_token_id=None, eos_token_id=None)
    theirs = transformers.LlamaForCausalLM(config).to(device).eval()
    model = serve.Llama(config.to_dict(), device, torch.float32, theirs.state_dict())
    engine = serve.Engine(model, pages=30, page_size=4, max_seqs=5, max_tokens=16)
    for cache in (cache for pair in model.caches for cache in pair):
        cache.fill_(torch.nan)
    asked = [
        (torch.randint(4096, (n,)).tolist(), new) for n, new in ((40, 9), (1, 20), (17, 1), (3, 14), (70, 6), (9, 9))
    ]
    requests = [engine.add(*each) for each in asked]
    assert max(map(sum, finish(engine))) == 16
    assert [request.tokens for request in requests] == [generate(theirs, *each) for each in asked]
    assert sorted(engine.free_pages) == list(range(30))
    assert bool(engine.graphs) == (device.type == "cuda")


def test_random_weights_need_no_transformers(tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError('not installed')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, EXAMPLES / "serve.py", "--random-weights", "--max-new-tokens", "5", "[bold]hi", "there"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "> [bold]hi" in done.stdout and "10 tokens" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--random-weights", ""], "0 prompt tokens"),
        (["--random-weights", "--max-new-tokens", "5000"], "5000 new ones"),
        (["--random-weights", "--max-tokens", "0"], "max_tokens=0"),
        (["--random-weights", "--device", "gpu"], "gpu"),
        (["--model", "./absent"], "./absent could not be loaded as a folder"),
    ],
)
def test_bad_arguments_get_one_line(serve, capsys, arguments, cause):
    if "--model" in arguments:
        pytest.importorskip("transformers")
    with pytest.raises(SystemExit, match="2"):
        serve.main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
