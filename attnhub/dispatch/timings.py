"""What `attnhub tune` measured, and the order of backends that follows from it.

An entry of `timings.json` is one device's: `{layer: {kind of batch: [timing, ...]}}`, the preferred backend first.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from attnhub.core.hardware import Hardware
from attnhub.core.spec import OPTIONS, Spec
from attnhub.core.support import Usage, describe
from attnhub.dispatch import registry, store


class Timing(NamedTuple):
    """Microseconds per eager call, with the versions of the backend's libraries."""

    backend: str
    us: float
    versions: dict[str, str]


def _valid(layers: Any) -> bool:
    saved = (Timing(**each) for kinds in layers.values() for timings in kinds.values() for each in timings)
    return all(type(t.backend) is str and type(t.us) in (int, float) and type(t.versions) is dict for t in saved)


_store = store.Store("timings", _valid)


def path() -> Path:
    return _store.path


def layer_key(spec: Spec) -> str:
    """What of a spec decides who is fastest. It has the head group and not the counts, so a model's shards share it."""
    cache = f"paged {spec.layout} {spec.page_size}" if spec.kv == "paged" else spec.kv
    parts = [f"group {spec.group}", f"head {spec.head_dim}/{spec.value_dim}", describe([spec.dtype, spec.kv_dtype])]
    options = (str(words) for option in OPTIONS.values() if (words := option.timing(spec)))
    return ", ".join([*parts, cache, *options])


def save(on: Hardware, measured: Mapping[tuple[str, str], Sequence[Timing]]) -> bool:
    """Replace the timings of each (`layer_key`, kind of batch), and keep all others. True if they were written."""

    def change(old: dict[str, Any] | None) -> dict[str, Any]:
        layers = dict(old or {})
        for (layer, kind), timings in measured.items():
            layers[layer] = layers.get(layer, {}) | {kind: [timing._asdict() for timing in timings]}
        return layers

    return _store.update(store.key(on), change)


def forget(on: Hardware) -> bool:
    """Drop this device's timings. True if that was written."""
    return _store.update(store.key(on), lambda old: {})


def ranking(spec: Spec, on: Hardware, usage: Usage) -> tuple[str, ...]:
    """The backends that were measured for a call like this one, fastest first. Empty if the built-in ranks apply."""
    fixed = usage.cuda_graph or any(getattr(spec, name) for name, option in OPTIONS.items() if option.fixes_backend)
    if fixed or usage.kind is None or not on.present:
        return ()
    if usage.kind.startswith("decode") and (usage.max_q_len or spec.max_q_len) != 1:
        return ()  # Decode was measured without draft tokens, which some kernels take several times as long over.
    return _ranking(on, layer_key(spec), usage.kind)


def _ranking(on: Hardware, layer: str, kind: str) -> tuple[str, ...]:
    saved = [Timing(**each) for each in (_store.get(store.key(on)) or {}).get(layer, {}).get(kind, ())]
    known = registry.backends()
    # Only the first that is still installed is loaded. If its libraries have changed, the timings no longer hold.
    for at, timing in enumerate(saved):
        if timing.backend in known and not registry.unavailable(known[timing.backend], on):
            current = registry.probe(known[timing.backend]).versions == timing.versions
            return tuple(each.backend for each in saved[at:] if current and each.backend in known)
    return ()
