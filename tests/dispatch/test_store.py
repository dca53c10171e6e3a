import json
import multiprocessing
import os
import shutil
import warnings
from pathlib import Path

import pytest

from attnhub.core import hardware
from attnhub.dispatch import store, verdicts


def counts():
    return store.Store("counts", lambda value: isinstance(value, int))


def increment(old):
    return (old or 0) + 1


def count_to_25(folder):
    os.environ["ATTNHUB_HOME"] = folder
    for _ in range(25):
        assert counts().update("n", increment)


def test_processes_lose_none_of_each_others_updates(home):
    context = multiprocessing.get_context("spawn")
    writers = [context.Process(target=count_to_25, args=(str(home),)) for _ in range(2)]
    for writer in writers:
        writer.start()
    mine = 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # As a half-written file would give.
        while any(writer.is_alive() for writer in writers):
            counts().get("n")
            mine += counts().update("n", increment)
            writers[0].join(0.01)
    assert counts().get("n") == 50 + mine


def test_format_1_still_opens(home, monkeypatch):
    home.mkdir()
    shutil.copy(Path(__file__).parent / "data" / "verdicts-1.json", home / "verdicts.json")
    monkeypatch.setattr("attnhub.__version__", "0.1.0")
    monkeypatch.setattr("torch.__version__", "2.11.0")
    card = hardware.Hardware("cuda", "sm90", "NVIDIA H100")
    record = verdicts.Record("fast", card, {"fastlib": "1.2"})
    assert record.has_passed("spec 0123456789abcdef")
    assert "scores 212" in record.objection({"attention", "paged", "softcap_tanh"}, None).reason
    assert record.objection({"attention", "paged"}, None) is None
    assert not verdicts.Record("fast", card, {"fastlib": "1.3"}).failures
    assert not verdicts.Record("fast", hardware.Hardware("cuda", "sm80", "NVIDIA A100"), {"fastlib": "1.2"}).failures


@pytest.mark.parametrize(
    "text", [b"", b'{"format": 1, "entr', b"[]", b"\xff\xfe\x00", b'{"format": 1, "entries": {"n": "x"}}', b"[" * 99999]
)
def test_a_damaged_file_gives_one_warning_and_is_kept(home, text):
    home.mkdir()
    (home / "counts.json").write_bytes(text)
    with pytest.warns(RuntimeWarning, match="damaged") as caught:
        assert counts().get("n") is None
        assert counts().update("n", increment)
    assert len(caught) == 1
    assert counts().get("n") == 1
    assert (home / "counts.damaged").read_bytes() == text


def test_a_newer_file_gives_one_warning_and_is_never_overwritten(home):
    home.mkdir()
    (home / "counts.json").write_text(text := json.dumps({"format": 2, "entries": {"n": 7}}))
    saved = counts()
    with pytest.warns(RuntimeWarning, match="newer") as caught:
        assert saved.get("n") is None
        assert not saved.update("n", increment)
    assert (len(caught), saved.get("n"), (home / "counts.json").read_text()) == (1, 1, text)


@pytest.mark.parametrize("obstacle", ["read-only folder", "file"])
def test_a_folder_that_cannot_be_written_gives_one_warning_and_results_last_for_the_process(home, obstacle):
    home.touch() if obstacle == "file" else home.mkdir(0o555)
    if obstacle != "file" and os.access(home, os.W_OK):
        pytest.skip("this user can write anywhere")
    saved = counts()
    with pytest.warns(RuntimeWarning, match="cannot be") as caught:
        assert not saved.update("n", increment)
        assert not saved.update("n", increment)
    assert (len(caught), saved.get("n")) == (1, 2)
