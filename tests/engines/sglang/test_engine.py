"""Real engines against transformers. Each runs in a process of its own, and on a GPU several run side by side."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.engines.sglang import cases

ROOT = Path(__file__).parents[3]
GPU_ENGINES = 6
TIMEOUT = int(os.environ.get("ATTNHUB_TEST_ENGINE_TIMEOUT", "240"))


def serve(table, name, folder):
    """The case's result, or None if it has none, and its log."""
    command, log = [sys.executable, "-m", "tests.engines.sglang.serve", table, name, folder], folder / "log"
    environment, start = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}, time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(TIMEOUT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    ending = f"{name} ended with status {process.wait()} after {time.monotonic() - start:.0f} s"
    result = folder / "result.json"
    return json.loads(result.read_text()) if result.exists() else None, f"{log.read_text(errors='replace')}\n{ending}"


def check(case, result, log):
    if result is None:
        pytest.fail(log[-5000:], pytrace=False)
    got, exact, events = result["engine"], result["float32"], result["events"]
    count = len(got["values"])
    errors = abs(np.subtract(got["values"], exact["values"][:count]))
    # What rounding alone costs: transformers in the engine's dtype, against itself in float32.
    rounding = abs(np.subtract(result[case.dtype]["values"], exact["values"]))
    print(f"{log.splitlines()[-1]}: error {errors.mean():.1e}, rounding {rounding.mean():.1e}; {', '.join(events)}")

    if case.dtype == "float32":
        assert got["tokens"] == exact["tokens"]
        assert errors.max() < 1e-4
    else:
        assert errors.mean() < 2 * rounding.mean()
        assert errors.max() < 3 * rounding.max()
        assert max(exact.get("regrets", [0])) < 3 * rounding.max()
    assert {"layer", *case.calls} <= set(events)
    assert not {"invariant", "expanded"} <= set(events)
    assert not [event for event in events if event.startswith(("sync", "compile"))]
    if case.model != "bert":
        assert len(set(got["tokens"])) > 100  # The model does not just repeat itself.
    if "disable_radix_cache" not in case.options:
        # The first of each group may find that the sliding-window pool has freed part of the prefix.
        assert sorted(got["cached"])[2] >= case.prefix - case.options.get("page_size", 1)
    if "verifies" in exact:  # The target mends a wrong draft, so a drafter's fault shows only in this count.
        slack = 0 if case.dtype == "float32" else 0.1
        assert got["verifies"] == pytest.approx(exact["verifies"], rel=slack, abs=0)


@pytest.mark.parametrize("name", cases.CPU)
def test_on_the_cpu(name, tmp_path):
    check(cases.CPU[name], *serve("CPU", name, tmp_path))


def test_a_refusal_stops_the_start_and_is_shown(tmp_path):
    result, log = serve("REFUSED", "draft-tree", tmp_path)
    assert result is None
    assert not (tmp_path / "events").exists()
    assert "attnhub attention backend does not support draft trees of more than 64 tokens. Lower" in log


@pytest.fixture(scope="module")
def gpu_runs(request, tmp_path_factory):
    """Starts every selected case, so run these tests in one process."""
    names = [item.callspec.params["name"] for item in request.session.items if "gpu_runs" in item.fixturenames]
    with ThreadPoolExecutor(GPU_ENGINES) as pool:
        yield {name: pool.submit(serve, "GPU", name, tmp_path_factory.mktemp(name)) for name in names}


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases.GPU)
def test_on_a_gpu(name, gpu_runs):
    case, (result, log) = cases.GPU[name], gpu_runs[name].result()
    check(case, result, log)
    if "invariant" in case.calls:
        assert result["engine"]["alone"] == result["engine"]["in_a_batch"]
