import pytest

from attnhub.core import batch
from attnhub.dispatch import registry


@pytest.fixture(autouse=True)
def _nothing_bound():
    registry.changed()


@pytest.fixture
def device_lengths(device, monkeypatch):
    """Has the CPU's tensors treated as a GPU's are: the host does not read them."""
    if device.type == "cpu":
        monkeypatch.setattr(batch, "on_host", lambda tensor: False)


@pytest.fixture
def resident(device_lengths, monkeypatch):
    """The way that a call takes on a GPU. Without one, it runs under Triton's interpreter."""
    monkeypatch.setenv("ATTNHUB_BACKEND", "triton")
