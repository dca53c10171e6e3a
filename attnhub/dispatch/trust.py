"""The first-use check: a backend that is not proven here is tried on a few small cases before it is picked unasked."""

import os
import threading
import warnings

import torch

from attnhub.backends.base import Backend
from attnhub.core import hardware
from attnhub.core.hardware import Hardware
from attnhub.core.support import Refusal
from attnhub.dispatch import registry, verdicts

_lock = threading.RLock()
_warned: set[str] = set()
_unchecked: dict[tuple[str, torch.device, str], Refusal] = {}  # Checks that could not run; a new process tries again.

registry.on_change(_unchecked.clear)

CAPTURING = Refusal("has no verdict here, and none can be reached during graph capture", "make the call once before")


def record(cls: type[Backend], on: Hardware) -> verdicts.Record:
    return verdicts.Record(cls.name, on, registry.versions(cls))


def objection(cls: type[Backend], on: Hardware, device: torch.device, traits: set[str]) -> Refusal | None:
    """The saved failure, if any, that counts against a call with these traits."""
    return record(cls, on).objection(traits, device)


def first_use(cls: type[Backend], device: torch.device, identity: str, call: tuple) -> Refusal | None:
    """Why `cls` is not trusted with the calls that `identity` names. They are checked now, unless they have been.

    `call` describes one of them, as `conformance.first_use.run` takes it.
    """
    on = hardware.detect(device)
    if os.environ.get("ATTNHUB_FIRST_USE") == "0" or device.type == "meta" or cls.proven_on(on):
        return None
    saved = record(cls, on)
    with _lock:
        refusal = saved.objection({identity}, device) or _unchecked.get((cls.name, device, identity))
        if refusal or saved.has_passed(identity):
            return refusal
        if hardware.capturing(device):
            return CAPTURING
        from attnhub.conformance.run import first_use as checks

        case, outcome = checks.run(cls.name, device, *call)
        # Cached choices are about other identities, so they stand.
        if outcome.status == "passed":
            saved.save(passed=identity, notify=False)
            return None
        if outcome.status == "failed":
            saved.save([verdicts.Failure(str(case), outcome.detail, "its first-use check", [[identity]])], notify=False)
            refusal = saved.objection({identity}, device)
        else:
            refusal = Refusal(f"could not be checked: {outcome.detail}", f"pass backend={cls.name!r}")
            _unchecked[cls.name, device, identity] = refusal
        assert refusal is not None
        if cls.name not in _warned:
            _warned.add(cls.name)
            message = f"attnhub: taking another backend, as {cls.name} {refusal.reason} (remedy: {refusal.remedy})"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return refusal
