"""The kernel that runs before each layer of flash-attn's functions. Its results are tested with those functions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

COMPILE = """
from attnhub.kernels.attention.refresh import launch, start
start(launch.described({arch!r})).result()
"""


@pytest.mark.compiles_all
@pytest.mark.parametrize("arch", ["sm90", "gfx942"])
def test_it_compiles(arch):
    root, settings = Path(__file__).parents[3], os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", COMPILE.format(arch=arch)]
    done = subprocess.run(command, cwd=root, env=settings, capture_output=True, text=True)
    assert not done.returncode, done.stderr
