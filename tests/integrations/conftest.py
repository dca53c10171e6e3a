import types

import pytest


@pytest.fixture
def paths(monkeypatch):
    """Counts calls of attnhub's `prefill` and `decode` and of the dense fallback, and keeps the former's batches."""
    from attnhub.integrations.transformers import _attention, _band, _continuous, _dense

    seen = types.SimpleNamespace(attnhub=0, dense=0, batches=set())

    def watch(module, name, path):
        inner = getattr(module, name)

        def call(*args, **kwargs):
            setattr(seen, path, getattr(seen, path) + 1)
            if path == "attnhub":
                seen.batches.add(args[3])
            return inner(*args, **kwargs)

        monkeypatch.setattr(module, name, call)

    for module, name in ((_band, "prefill"), (_band, "decode"), (_attention, "prefill"), (_continuous, "prefill")):
        watch(module, name, "attnhub")
    watch(_dense, "attend", "dense")
    return seen
