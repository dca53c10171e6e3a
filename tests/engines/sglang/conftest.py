"""These tests need a real SGLang, which scripts/test-sglang installs."""

import importlib.util
import os

import pytest
import torch

from tests.engines.sglang import stand_ins


@pytest.fixture(scope="package", autouse=True)
def _needs_sglang():
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("needs SGLang: run scripts/test-sglang")


@pytest.fixture(scope="package")
def sglang_here(_needs_sglang):
    """Lets a test import SGLang into this process."""
    if not torch.cuda.is_available():
        os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
        stand_ins.before_import()
