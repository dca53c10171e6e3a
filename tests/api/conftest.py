import dataclasses

import pytest

import attnhub
from attnhub.backends.reference import ReferenceBackend
from attnhub.core import hardware
from attnhub.dispatch import registry


@pytest.fixture
def spy():
    """The oracle as the first choice on CPU, keeping its instances and the steps that they planned."""

    class Spy(ReferenceBackend):
        name, rank = "spy", 1000
        rows = (dataclasses.replace(ReferenceBackend.rows[0], platforms=("cpu",)),)
        made, planned, objection = [], [], None

        def __init__(self, setup):
            super().__init__(setup)
            self.made.append(self)

        def update(self, step):
            super().update(step)
            if self.objection and (error := type(self).objection(step.live)):
                raise error
            self.planned.append(step)

    yield attnhub.register_backend(Spy)
    registry.unregister("spy")


@pytest.fixture
def as_if_capturing(monkeypatch):
    """A context in which the core believes that a graph is being recorded. Work still runs, on the CPU."""

    class Capture:
        on = False

        def __enter__(self):
            self.on = True

        def __exit__(self, *error):
            self.on = False

    capture = Capture()
    monkeypatch.setattr(hardware, "capturing", lambda device: capture.on)
    monkeypatch.setattr(hardware, "current_stream", lambda device: 7 * capture.on)
    return capture
