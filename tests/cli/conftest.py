import json
from typing import NamedTuple

import pytest

from attnhub.cli import main
from attnhub.dispatch import registry


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def words(self):
        """The output without its line breaks."""
        return " ".join(self.out.split())


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNHUB_HOME", str(tmp_path / "home"))
    registry.changed()
    yield tmp_path / "home"
    registry.changed()


@pytest.fixture
def run(capfd, monkeypatch):
    """Run a command in this process, as if piped from a terminal of 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")
    for setting in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(setting, raising=False)
    return lambda *arguments: Ran(main([str(argument) for argument in arguments]), *capfd.readouterr())


@pytest.fixture
def register():
    """Add backends for the length of a test."""
    added = []
    yield lambda *classes: added.extend(registry.register_backend(cls).name for cls in classes)
    for name in added:
        registry.unregister(name)


@pytest.fixture
def config(tmp_path):
    """Write a config.json, which is Llama 3 8B's but for the given keys; `...` leaves a key out."""

    def write(**changes):
        llama = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
        values = llama | {"num_hidden_layers": 32, "torch_dtype": "bfloat16"} | changes
        path = tmp_path / "config.json"
        path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}, indent=2))
        return path

    return write
