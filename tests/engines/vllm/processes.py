"""Starts vLLM in processes of its own: offline, on loopback, and with its usage reports off."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys

import pytest
import torch

GPU = torch.cuda.is_available()
TIMEOUT = 240 if GPU else 300
_ROOT = pathlib.Path(__file__).parents[3]
_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "OMP_NUM_THREADS": "2" if GPU else "1",
    "PYTHONUNBUFFERED": "1",
}


def environment(folder):
    """The variables to set. On a CPU, `folder` gets a package that holds the entry point of the tests' platform."""
    paths = [folder, _ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": str(folder / "cache")}
    if not GPU:
        package = folder / "cpu_platform-0.dist-info"
        package.mkdir()
        (package / "METADATA").write_text("Name: cpu-platform\nVersion: 0\n")
        (package / "entry_points.txt").write_text(
            f"[vllm.platform_plugins]\ncpu_tests = {__package__}:platform_class\n"
        )
        # With no visible device named, vLLM takes Triton to be there although it has no driver.
        settings |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return settings


def run(module, folder, *arguments, **settings):
    """Runs a module of this folder and returns its report. If there is none, fails with the end of its log."""
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments, str(folder)]
    log, report, settings = folder / "log.txt", folder / "report.json", os.environ | environment(folder) | settings
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=settings, start_new_session=True)
        try:
            ending = f"exit status {process.wait(TIMEOUT)}"
        except subprocess.TimeoutExpired:
            ending = f"stopped after {TIMEOUT} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if not report.exists():
        pytest.fail(f"{ending}; {log} ends:\n{log.read_text()[-2500:]}", pytrace=False)
    return json.loads(report.read_text())
