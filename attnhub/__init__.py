"""Inference attention behind one API.

The names in `__all__`, `attnhub.integrations` and `attnhub.testing` are public. Every other module is private.
"""

import importlib as _importlib
import sys as _sys

from attnhub import integrations as integrations
from attnhub.api.attention import decode, prefill
from attnhub.api.cache.ops import merge, rope_write, write_kv
from attnhub.api.cache.rope_padded import rope_padded
from attnhub.api.plan import Plan
from attnhub.api.sparse.call import sparse
from attnhub.backends.base import Backend, Setup
from attnhub.core.batch import Batch
from attnhub.core.errors import AttnHubError, InvalidInput, Unsupported
from attnhub.core.spec import Spec
from attnhub.core.step import Step
from attnhub.core.support import Support
from attnhub.core.tensors import Extras
from attnhub.dispatch import trust as _trust
from attnhub.dispatch.registry import available_backends, register_backend
from attnhub.dispatch.select import explain

__version__ = "0.1.0"

_trust.register_checks(lambda: _importlib.import_module("attnhub.conformance.run.first_use"))  # Loaded on first need.
_sys.modules["attnhub.spec"] = _sys.modules[Spec.__module__]  # Where a pickled Spec may look for its class.

__all__ = [
    "AttnHubError",
    "Backend",
    "Batch",
    "Extras",
    "InvalidInput",
    "Plan",
    "Setup",
    "Spec",
    "Step",
    "Support",
    "Unsupported",
    "available_backends",
    "decode",
    "explain",
    "merge",
    "prefill",
    "register_backend",
    "rope_padded",
    "rope_write",
    "sparse",
    "write_kv",
]
