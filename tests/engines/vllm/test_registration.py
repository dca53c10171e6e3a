"""The entry point: what it changes in vLLM, and what it leaves alone."""

import importlib.metadata
import logging
import subprocess
import sys

import pytest

from attnhub.integrations.vllm import register


@pytest.fixture
def registry(vllm, monkeypatch):
    from vllm.v1.attention.backends import registry

    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
    return registry


def test_nothing_changes_until_the_backend_is_asked_for(vllm):
    script = """
import sys
from vllm import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

assert not Backends.CUSTOM.is_overridden()
assert EngineArgs(model=".").attention_backend is None  # This loads the plugins.
assert {each.name for each in Backends if each.is_overridden()} <= {"CUSTOM", "ATTNHUB"}
assert not [name for name in sys.modules if name.startswith(("attnhub.integrations.vllm.", "attnhub.kernels"))]
assert Backends.CUSTOM.get_class().__name__ == "AttnHubBackend"
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]


def test_registering_again_does_no_harm(registry):
    register()
    register()
    backends = registry.AttentionBackendEnum
    assert backends.CUSTOM.get_class().__name__ == "AttnHubBackend"
    if tuple(map(int, importlib.metadata.version("vllm").split(".")[:2])) >= (0, 32):
        assert backends.ATTNHUB.get_class() is backends.CUSTOM.get_class()


def test_another_package_keeps_custom_and_the_user_is_told(registry, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    registry.register_backend(registry.AttentionBackendEnum.CUSTOM, "other.Backend")
    register()
    assert registry.AttentionBackendEnum.CUSTOM.get_path() == "other.Backend"
    assert "CUSTOM is other.Backend, not attnhub" in caplog.text
