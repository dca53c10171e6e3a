"""Hardware detection, against stand-ins that answer as torch's ROCm builds and torch_npu do."""

import sys
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

from attnhub import InvalidInput
from attnhub.core import hardware
from attnhub.core.hardware import Hardware

detect = hardware.detect.__wrapped__
NPU = namedtuple("Device", "type index")("npu", 1)  # torch knows this type only once torch_npu has loaded.


def gpu(monkeypatch, hip, **properties):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(name="card", **properties))
    return detect(torch.device("cuda", 0))


@pytest.mark.parametrize(("major", "minor", "sm"), [(7, 5, 75), (9, 0, 90), (10, 3, 103), (12, 0, 120)])
def test_nvidia(monkeypatch, major, minor, sm):
    found = gpu(monkeypatch, None, major=major, minor=minor, gcnArchName="card")
    assert (found, found.sm) == (Hardware("cuda", f"sm{sm}", "card"), sm)


@pytest.mark.parametrize(
    ("name", "major", "minor", "arch"),
    [("gfx90a:sramecc+:xnack-", 9, 0, "gfx90a"), ("gfx942:sramecc+", 9, 4, "gfx942"), ("gfx1201", 12, 0, "gfx1201")],
)
def test_rocm_is_not_taken_for_the_nvidia_card_of_the_same_capability(monkeypatch, name, major, minor, arch):
    found = gpu(monkeypatch, "7.1.0", major=major, minor=minor, gcnArchName=name)
    assert (found, found.sm) == (Hardware("rocm", arch, "card"), 0)


@pytest.mark.parametrize(
    ("names", "arch"),
    [
        ("Ascend910B1 Ascend910B2C Ascend910B4-1 Ascend910_9391 Ascend910_9362", "ascend910b"),
        ("Ascend910B Ascend910A Ascend910ProB Ascend910PremiumA", "ascend910"),
        ("Ascend310P3", "ascend310p"),
        ("Ascend310B4", "ascend310b"),
        ("Ascend950 Ascend950PR_9599 Ascend910_9589", "ascend950"),
    ],
)
def test_ascend(monkeypatch, names, arch):
    for name in names.split():
        npu = SimpleNamespace(get_device_name={1: name}.get)
        monkeypatch.setattr(torch, "get_device_module", {"npu": npu}.get)
        assert detect(NPU) == Hardware("ascend", arch, name)
    assert hardware.target(arch).platform == "ascend"


@pytest.mark.parametrize("capturing", [True, False])
def test_a_capture_on_ascend_is_noticed(monkeypatch, capturing):
    npu = SimpleNamespace(is_current_stream_capturing=lambda: capturing)
    monkeypatch.setattr(torch, "get_device_module", {"npu": npu}.get)
    assert hardware.capturing(NPU) is capturing


def test_other_devices():
    assert detect(torch.device("cpu")).platform == "cpu"
    assert detect(torch.device("xpu", 0)) == Hardware("other", "xpu", "xpu")


@pytest.mark.skipif(hasattr(torch, "npu"), reason="the real torch_npu is loaded")
def test_a_torch_npu_without_cann_leaves_the_other_devices(machine):
    before = hardware.devices()
    machine.install("torch-npu", "2.13.0", "torch_npu", "import sys; sys.tried = 1; raise ImportError('libhccl.so')")
    machine.patch.setattr(sys, "tried", 0, raising=False)
    hardware._load_ascend.cache_clear()
    assert (hardware.devices(), sys.tried) == (before, 1)
    with pytest.raises(InvalidInput, match="device: got 'npu:0'"):
        hardware.resolve("npu:0")


@pytest.mark.parametrize(
    ("name", "platform", "arch"),
    [("SM_90", "cuda", "sm90"), ("gfx90a", "rocm", "gfx90a"), ("Ascend910B", "ascend", "ascend910b")],
)
def test_targets(name, platform, arch):
    assert hardware.target(name) == Hardware(platform, arch, arch, present=False)


@pytest.mark.parametrize("name", ["", "h100", "sm9", "gfx", "sm90,sm80"])
def test_unknown_targets(name):
    with pytest.raises(InvalidInput, match=r"^target: "):
        hardware.target(name)
