"""Inference attention behind one API.

The names in `__all__`, `attnhub.integrations` and `attnhub.testing` are public. Every other module is private.
"""

from attnhub import integrations as integrations
from attnhub.api.attention import decode, prefill
from attnhub.api.cache.ops import merge, rope_write, write_kv
from attnhub.api.cache.rope_padded import rope_padded
from attnhub.api.plan import Plan
from attnhub.backends.base import Backend
from attnhub.core.batch import Batch
from attnhub.core.errors import AttnHubError, InvalidInput, Unsupported
from attnhub.core.spec import Spec
from attnhub.core.support import Support
from attnhub.dispatch.registry import available_backends, register_backend
from attnhub.dispatch.select import explain

__version__ = "0.1.0"

__all__ = [
    "AttnHubError",
    "Backend",
    "Batch",
    "InvalidInput",
    "Plan",
    "Spec",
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
    "write_kv",
]
