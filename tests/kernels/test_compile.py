"""The kernels compile, and fit in shared memory, on every target. No GPU is needed, and nothing is run."""

import json
import os
import subprocess
import sys

import pytest
import torch

import attnhub
from attnhub.kernels import programs

# Bytes a program may use, from the vendors' architecture guides.
SHARED_MEMORY = {"sm80": 163 << 10, "sm90": 227 << 10, "sm100": 227 << 10, "gfx942": 64 << 10, "gfx950": 160 << 10}


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_kernels_compile_and_fit(arch):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", arch], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = json.loads(done.stdout)
    assert len(kernels) == 7
    assert all(0 < kernel["shared"] <= SHARED_MEMORY[arch] for kernel in kernels.values()), kernels
    assert kernels["usual prefill"]["gluon"] == (arch == "sm90")
    if arch == "sm90":  # The compiler can undo both, which costs speed, and every answer stays right.
        assert kernels["usual prefill"]["narrow stores"] == 0
        assert [count >= 64 for count in kernels["usual prefill"]["overlapped"]] == [True, True]


def test_explain_says_when_gluon_is_not_used():
    spec = attnhub.Spec(q_heads=8, kv_heads=8, head_dim=128, dtype=torch.bfloat16, kv="ragged")
    assert programs.hopper_obstacle(spec, "sm90") is None
    assert "sm90 only" in programs.hopper_obstacle(spec, "sm100")
