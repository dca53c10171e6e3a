import types

import pytest


@pytest.fixture
def paths(monkeypatch):
    """Counts calls of `prefill` and `decode`, of `sparse` and of the fallback, and keeps the first two's batches."""
    from attnhub.integrations.transformers import _band, _continuous, _dense, _packed, _repeat, _sparse

    seen = types.SimpleNamespace(attnhub=0, sparse=0, dense=0, batches=set())

    def watch(module, name, path):
        inner = getattr(module, name)

        def call(*args, **kwargs):
            setattr(seen, path, getattr(seen, path) + 1)
            if path == "attnhub":
                seen.batches.add(args[3])
            return inner(*args, **kwargs)

        monkeypatch.setattr(module, name, call)

    for module, name in ((_band, "prefill"), (_band, "decode"), (_packed, "prefill"), (_continuous, "prefill")):
        watch(module, name, "attnhub")

    def launch(*args, inner=_repeat.launch):
        out = inner(*args)
        seen.attnhub += out is not None
        return out

    monkeypatch.setattr(_repeat, "launch", launch)
    watch(_sparse, "sparse", "sparse")
    watch(_dense, "attend", "dense")
    return seen
