"""The whole conformance suite on the ROCm and Ascend adapters, through the emulators. This is not the hardware."""

import pytest
import torch

import attnhub
from attnhub.conformance.cases.inputs import build
from attnhub.testing import cases, check
from tests.backends.emulators.flash_attn_npu import FlashAttnNpu3, FlashAttnNpuV3

LIBRARIES = {
    "aiter": ("aiter", lambda machine: machine.with_aiter()),
    "npu": ("npu", lambda machine: machine.with_torch_npu()),
    "flash_attn_npu_3": ("flash_attn_npu", lambda machine: machine.with_flash_attn_npu(FlashAttnNpu3)),
    "flash_attn_npu_v3": ("flash_attn_npu", lambda machine: machine.with_flash_attn_npu(FlashAttnNpuV3)),
}


@pytest.mark.parametrize(("backend", "install"), LIBRARIES.values(), ids=LIBRARIES)
def test_conforms(machine, backend, install):
    install(machine)
    passed, failures = set(), []
    for case in cases(backend, "cpu", full=True):
        try:
            check(backend, case, "cpu")
            passed.add(case.kind)
        except AssertionError as error:
            failures.append(str(error))
        except attnhub.Unsupported as error:  # Rows cannot state this limit of the Ascend libraries.
            x = build(case, torch.device("cpu"))
            if (x.k.is_contiguous() and x.v.is_contiguous()) or "needs contiguous K and V caches" not in str(error):
                failures.append(f"{case}: {error}")
    assert not failures, "\n".join(failures)
    assert passed >= {"scenario", "rows", "offsets", "unused", "empty", "stale", "lse", "mask", "groups", "refusal"}
