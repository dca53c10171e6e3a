"""The limit lies well between honest rounding and the mildest faults. Run with `-s` to see the scores."""

import pytest
import torch

from attnhub import testing
from attnhub.conformance import run
from attnhub.conformance.criterion import LIMIT
from tests.conformance import planted

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
MILD = ["scale_2_percent_high", "tf32_products", "sums_in_half", "drops_split_remainder"]


def worst(backend, device, kinds=None):
    cases = [case for case in testing.cases(backend, device) if not case.far and (not kinds or case.kind in kinds)]
    scores = [run.run(backend, case, torch.device(device))[0].score or 0 for case in cases if len(case.keys) < 100]
    print(f"{backend} on {device}: {max(scores):.1f}")
    return max(scores)


@pytest.mark.parametrize("device", DEVICES)
def test_the_coarsest_honest_rounding_stays_below_the_limit(register, device):
    assert 1 < worst(*register(planted.Honest), device) < LIMIT


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MILD)
def test_mild_faults_score_well_above_it(register, name, device):
    cls, kind = planted.WRONG[name]
    assert worst(*register(cls), device, [kind]) > 1.5 * LIMIT
