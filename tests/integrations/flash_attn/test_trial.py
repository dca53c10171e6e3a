"""The first-use check of the kernel that follows the lengths."""

import pytest

from attnhub.core import hardware
from attnhub.integrations.flash_attn import _layers, _resident, _trial
from attnhub.kernels.attention import refresh
from attnhub.kernels.evidence import Evidence
from tests.integrations.flash_attn.cases import decode_step, prompts


@pytest.fixture
def unproven(monkeypatch):
    monkeypatch.setattr(refresh, "EVIDENCE", Evidence(arch="sm90", releases=()))


@pytest.fixture
def interpreted(triton_device, monkeypatch):
    """On a CPU, `triton` runs only when named."""
    if triton_device.type == "cpu":
        monkeypatch.setenv("ATTNHUB_BACKEND", "triton")


def test_the_kernel_passes(triton_device, interpreted):
    assert _trial.passes(triton_device)


def test_a_plan_that_misses_a_change_fails(triton_device, interpreted, monkeypatch):
    call = _resident.Resident.__call__

    def never_following(self, x, out):
        self._follows = False
        return call(self, x, out)

    monkeypatch.setattr(_resident.Resident, "__call__", never_following)
    with pytest.warns(RuntimeWarning, match="gave a wrong result in its first-use check"):
        assert not _trial.passes(triton_device)


def test_after_a_failure_calls_take_the_other_way(device, unproven, monkeypatch):
    trials = []
    monkeypatch.setattr(_layers, "_is_for_triton", lambda x: True)
    monkeypatch.setattr(_trial, "passes", lambda device: bool(trials.append(device)))
    monkeypatch.setattr(_resident, "bind", lambda *args: pytest.fail("the kernel was used"))
    decode_step(device).check()
    prompts(device).check()
    assert trials == [device]


def test_a_capture_runs_no_trial_and_saves_no_verdict(device, unproven, monkeypatch):
    monkeypatch.setattr(_trial, "passes", lambda device: True)
    with monkeypatch.context() as during:
        during.setattr(hardware, "capturing", lambda device: True)
        assert not _trial.is_trusted(device)
    assert _trial.is_trusted(device)
