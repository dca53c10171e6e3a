"""Real vLLM with attnhub as its attention, against transformers' eager attention.

Each case has a process of its own. On a GPU they run side by side, so do not add pytest's own parallelism.
"""

import concurrent.futures
import importlib.metadata
import importlib.util

import pytest
from packaging.version import Version

from tests.engines.vllm import processes
from tests.engines.vllm.cases import CASES, INVARIANT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM; see scripts/test-vllm")
_CPU = pytest.mark.skipif(processes.GPU, reason="is for a machine with no GPU")
_ALL = CASES | INVARIANT


def on_each_device(*names):
    on_cpu = [name for name in names if name not in _ALL or _ALL[name].cpu]
    on_gpu = [name for name in names if name not in _ALL or _ALL[name].gpu]
    return pytest.mark.parametrize(
        "name",
        [pytest.param(name, id=f"cpu-{name}", marks=_CPU) for name in on_cpu]
        + [pytest.param(name, id=f"gpu-{name}", marks=pytest.mark.gpu) for name in on_gpu],
    )


def _run(name, folder):
    if name == "serve":
        settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        return processes.run("serve", folder, VLLM_SERVER_DEV_MODE="1", VLLM_USE_V2_MODEL_RUNNER="1", **settings)
    v1 = _ALL[name].runner == 1 and Version(importlib.metadata.version("vllm")).release < (0, 34)
    if name.endswith("-v1") and not v1:
        pytest.skip("this release has no V1 model runner")
    settings = {"VLLM_USE_V2_MODEL_RUNNER": str(int(not v1)), "VLLM_BATCH_INVARIANT": str(int(name in INVARIANT))}
    module = "engine_with_torchvision" if _ALL[name].has_images and not processes.GPU else "engine"
    return processes.run(module, folder, name, **settings)


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    """Starts every selected case, seven at a time on a GPU."""
    device = "gpu" if processes.GPU else "cpu"
    items = [item for item in request.session.items if item.path == request.path]
    names = [item.callspec.params["name"] for item in items if item.callspec.id.startswith(device)]
    pool = concurrent.futures.ThreadPoolExecutor(7 if processes.GPU else 1)
    yield {name: pool.submit(_run, name, tmp_path_factory.mktemp(name)) for name in names}
    pool.shutdown(cancel_futures=True)


def check(report):
    print(report)
    # In bfloat16 the engine may be off by a small multiple of what rounding costs transformers. In float32 that is 0.
    assert report["mean_error"] < 2 * report["mean_rounding"] + 2e-4
    assert report["max_error"] < 4 * report["max_rounding"] + 1e-3
    assert report["steps"] and report["eager_layers"], "attnhub was not called"
    assert "compiles" not in report and "warm_ups" not in report, "the engine's warm-up left something undone"


@on_each_device("serve")
def test_a_server_stays_right_and_its_memory_flat(name, reports):
    report = reports[name].result()
    check(report)
    assert report["replays"] and report["sent"] > report["done"] > report["sent"] / 2
    assert report["gpu_growth"] < 4 << 20 and report["host_growth"] < 32 << 20


@on_each_device(*CASES)
def test_an_engine_gives_transformers_answers(name, reports):
    case, report = CASES[name], reports[name].result()
    check(report)
    assert report["impls"] == [f"AttnHub{'Sparse' if case.sparse else 'MLA' if case.is_mla else ''}Impl"]
    if case.is_mla and not case.sparse:
        assert report["expanded_layers"] and report["merges"]
    assert ("replays" in report) == (case.graphs is not None)
    assert 0 < report["span_steps"] < report["steps"] / 4 if case.has_images else "span_steps" not in report
    if case.model == "bloom":  # transformers rounds ALiBi's biases to bfloat16, which makes the bound above loose.
        assert report["mean_error"] < 0.03
    if case.is_encoder:
        return
    assert report["cached_share"] > 0.5
    assert report["distinct_tokens"] > (1 if case.drafter == "ngram" else 20)
    if not processes.GPU:
        assert report["equal_tokens"] == report["tokens"]
    if case.drafter:  # An EAGLE head whose attention is right at only its first draft step gets a third at most.
        assert report["accepted"] > report["drafted"] * (0.1 if case.drafter == "ngram" else 0.5) > 0


@on_each_device(*INVARIANT)
def test_the_invariant_mode_gives_a_request_the_same_bits_in_any_batch(name, reports):
    report = reports[name].result()
    (alone, among_others, cached), counts = report.pop("logprobs"), report["cached"]
    check(report)
    assert report["specs"] == [[True, "triton" if processes.GPU else "torch"]]
    assert report["replays"] and "expanded_layers" not in report
    assert counts[0] == counts[1] == 0 < counts[2]
    if processes.GPU:  # On a CPU, neither the model's other layers nor the `torch` backend promise this.
        assert among_others == alone
        assert cached == alone
