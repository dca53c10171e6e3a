"""The automatic choice on Hopper with every library installed. docs/nvidia.md has the reasons for it."""

import pytest
import torch

from attnhub import Spec
from attnhub.core import hardware
from attnhub.core.support import Usage
from attnhub.dispatch import registry, select, sparse
from tests.backends.emulators import nvidia

LLAMA = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
MLA = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "page_size": 64}


@pytest.fixture
def order(machine):
    for name in ("cudnn", "flashinfer", "flash_attn_4", "flash_mla"):
        getattr(nvidia, f"with_{name}")(machine)
    nvidia.with_engine_flash_attn_3(machine, "vllm")
    machine.patch.setenv("ATTNHUB_FIRST_USE", "0")

    def order(candidates_of, **fields):
        spec, device = Spec(dtype=torch.bfloat16, finite_cache=True, **fields), torch.device("cpu")
        found = candidates_of(select.Request(spec, hardware.detect(device), device, Usage()))
        return [each.name for each in found if each.chosen or each.reason.startswith("could run")]

    assert "triton" in registry.available_backends()
    return order


@pytest.mark.parametrize(
    ("fields", "libraries"),
    [
        (LLAMA | {"kv": "ragged", "page_size": None}, ["flash_attn_3"]),
        (LLAMA, ["flash_attn_3"]),
        (LLAMA | {"max_q_len": 4}, ["flash_attn_3", "flashinfer"]),
        (LLAMA | {"max_q_len": 1}, ["flashinfer", "flash_attn_3"]),
        (LLAMA | {"max_q_len": 1, "sliding_window": 1024}, ["flashinfer", "flash_attn_3"]),
        (LLAMA | {"max_q_len": 1, "head_dim": 256}, ["flashinfer", "flash_attn_3"]),
        (LLAMA | {"max_q_len": 1, "head_dim": 64}, ["flash_attn_3"]),
        (LLAMA | {"head_dim": 512}, ["flashinfer"]),
        (MLA | {"max_q_len": 1, "q_heads": 16}, ["flashinfer", "flash_attn_3", "flash_mla"]),
        (MLA | {"max_q_len": 2, "q_heads": 64}, ["flash_mla", "flashinfer", "flash_attn_3"]),
        (MLA | {"max_q_len": 1, "q_heads": 128}, ["flash_mla"]),
    ],
    ids=str,
)
def test_triton_comes_first_and_then_the_fastest_libraries(order, fields, libraries):
    found = order(lambda request: select.explain_request(request).candidates, **fields)
    assert found[: 1 + len(libraries)] == ["triton", *libraries]


def test_for_chosen_keys_too(order):
    assert order(sparse.candidates, q_heads=16, **MLA) == ["triton", "flash_mla", "torch"]
