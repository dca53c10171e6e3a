import json
from typing import NamedTuple

import pytest

from attnhub.cli import main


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
def _own_home(home):
    """Every command starts with no saved verdict or timing."""


@pytest.fixture
def run(capfd, monkeypatch):
    """Run a command in this process, as if piped from a terminal of 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")
    for setting in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(setting, raising=False)
    return lambda *arguments: Ran(main([str(argument) for argument in arguments]), *capfd.readouterr())
