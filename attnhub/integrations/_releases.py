"""The releases of each serving engine that its plugin is written for."""

import importlib.metadata

from packaging.version import Version

# The first and the last. Every patch release of the last counts.
SUPPORTED = {"vllm": ((0, 26), (0, 36)), "sglang": ((0, 5, 17), (1, 0))}


def release_warning(engine: str) -> str | None:
    """What to tell a user whose release of `engine` is outside that range."""
    first, last = SUPPORTED[engine]
    version = importlib.metadata.version(engine)
    release = Version(version).release
    if first <= release and release[: len(last)] <= last:
        return None
    span = " to ".join(".".join(map(str, each)) for each in (first, last))
    return (
        f"attnhub's plugin is written for {engine} {span}, and this is {version}. "
        "Compare its answers with the default backend's before you rely on it."
    )
