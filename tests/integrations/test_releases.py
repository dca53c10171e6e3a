"""An engine's release that a plugin is not written for gets a warning, and still starts."""

import importlib.metadata
import logging
import sys
from types import SimpleNamespace

import pytest

from attnhub.integrations import vllm
from attnhub.integrations._releases import release_warning


@pytest.mark.parametrize(
    ("engine", "supported", "others"),
    [
        ("vllm", ("0.26.0", "0.30.1rc1+cu130", "0.36.4"), ("0.25.1", "0.37.0", "1.0.0")),
        ("sglang", ("0.5.17", "0.5.23.post1", "1.0.9"), ("0.5.16", "0.4.20", "1.1.0")),
    ],
)
def test_only_releases_outside_the_range_get_a_warning(monkeypatch, engine, supported, others):
    for version in (*supported, *others):
        monkeypatch.setattr(importlib.metadata, "version", {engine: version}.get)
        assert (version in (release_warning(engine) or "")) == (version in others)


def test_a_vllm_without_the_registry_is_told_and_not_stopped(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.logger", SimpleNamespace(init_logger=lambda name: logging.getLogger("old")))
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.10.2")
    vllm.register()
    assert "not available" in caplog.text and "this is 0.10.2" in caplog.text


def test_an_sglang_that_checks_models_in_another_way_is_left_alone(monkeypatch):
    arguments = SimpleNamespace(_handle_model_specific_adjustments=print, get_model_config=None)
    monkeypatch.setitem(sys.modules, "sglang.srt", SimpleNamespace(server_args=SimpleNamespace(ServerArgs=arguments)))
    name = "attnhub.integrations.sglang._model_lists"
    monkeypatch.delitem(sys.modules, name, raising=False)
    importlib.import_module(name).join("attnhub")
    del sys.modules[name]
    assert arguments._handle_model_specific_adjustments is print
