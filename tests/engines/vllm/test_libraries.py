"""The libraries inside vLLM lie where their adapters look, and register the operators that are emulated."""

from pathlib import Path

import pytest

from tests.backends.emulators import flash_attn_3, flash_mla
from tests.backends.nvidia.vendor_files import missing_schemas


@pytest.mark.parametrize(
    ("stem", "emulator"), [("vllm_flash_attn/_vllm_fa3_C", flash_attn_3), ("_flashmla_C", flash_mla)]
)
def test_operator_schemas(vllm, stem, emulator):
    (binary,) = Path(vllm.__file__).parent.glob(f"{stem}.*so")
    assert missing_schemas(binary.read_bytes(), emulator.SCHEMAS["vllm"]) == []
