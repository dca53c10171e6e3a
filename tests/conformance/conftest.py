import pytest

import attnhub
from attnhub.dispatch import registry, trust, verdicts


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty `ATTNHUB_HOME`, as a new process sees it."""
    monkeypatch.setenv("ATTNHUB_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ATTNHUB_FIRST_USE", raising=False)
    monkeypatch.setattr(trust, "_warned", set())
    verdicts.reload()
    yield tmp_path / "home"
    verdicts.reload()


@pytest.fixture
def register(home):
    """Registers backends for one test, and returns their names."""
    names = []

    def add(*backends):
        names.extend(attnhub.register_backend(cls).name for cls in backends)
        return [cls.name for cls in backends]

    yield add
    for name in names:
        registry.unregister(name)
