"""The limit lies well between honest rounding and the mildest faults. Run with `-s` to see the scores."""

import pytest
import torch

from attnhub import testing
from attnhub.conformance.criterion import LIMIT
from attnhub.conformance.run import execute
from attnhub.core import hardware
from tests.conformance import planted

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
MILD = {
    "scale_2_percent_high": torch.bfloat16,  # In the other dtypes it scores several times as much.
    "sums_in_half": torch.bfloat16,
    "drops_split_remainder": torch.bfloat16,
    "tf32_products": torch.float32,
}


def worst(backend, device, wanted):
    cases = [case for case in testing.cases(backend, device) if len(case.keys) < 100 and not case.far and wanted(case)]
    outcomes = [execute.run(backend, case, hardware.resolve(device))[0] for case in cases]
    # A case that raised, or was refused or skipped, has no score to calibrate with.
    assert not [
        each for each in outcomes if each.status not in ("passed", "failed") or each.detail.startswith("raised")
    ]
    score = max(each.score for each in outcomes if each.score is not None)
    print(f"{backend} on {device}: {score:.1f}")
    return score


@pytest.mark.parametrize("device", DEVICES)
def test_the_coarsest_honest_rounding_stays_well_below_the_limit(register, device):
    assert 1 < worst(*register(planted.Honest), device, lambda case: True) < LIMIT / 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MILD)
def test_mild_faults_score_well_above_it(register, name, device):
    cls, kind = planted.WRONG[name]
    assert worst(*register(cls), device, lambda case: (case.kind, case.dtype) == (kind, MILD[name])) > 1.5 * LIMIT
