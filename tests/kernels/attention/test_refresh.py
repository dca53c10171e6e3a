"""The kernel that runs before each layer of flash-attn's functions. Its results are tested with those functions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

COMPILE = """
from attnhub.kernels.attention.refresh import launch, start
for each in [start(launch.described(arch)) for arch in ("sm90", "gfx942")]:
    each.result()
"""


@pytest.mark.compiles_all
def test_it_compiles_for_nvidia_and_amd():
    root, settings = Path(__file__).parents[3], os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILE], cwd=root, env=settings, capture_output=True, text=True)
    assert not done.returncode, done.stderr
