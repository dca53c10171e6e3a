"""What an engine's batch-invariant mode adds to each `Spec`."""

from typing import Any

# Engines chunk a prompt by what else is in the batch. Only on `triton` does that leave a token's bits alone.
INVARIANT_OPTIONS: dict[str, Any] = {"batch_invariant": True, "backend": "triton"}
