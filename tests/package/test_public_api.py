"""Pins the public names and signatures. A line may be added or gain an optional parameter; none may go or change.

After such an addition: python -m tests.package.test_public_api > tests/package/public_api.txt
"""

import importlib
import inspect
from pathlib import Path

import pytest

_INTEGRATIONS = ("distributed", "transformers", "vllm", "sglang", "flash_attn")
MODULES = ("attnhub", "attnhub.testing", *(f"attnhub.integrations.{name}" for name in _INTEGRATIONS))
# Only attnhub makes these. The page on writing a backend lists their public members, and its test checks them.
RECEIVED = ("attnhub.Setup", "attnhub.Step")


def signature(function):
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return found.replace(parameters=bare, return_annotation=found.empty)


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
        return
    if name in RECEIVED:
        yield name
        return
    yield f"{name}{signature(value)}"
    for member in sorted(vars(value)) if inspect.isclass(value) else ():
        if not member.startswith("_") and member not in signature(value).parameters:
            found = getattr(value, member)
            yield f"{name}.{member}{signature(found) if inspect.isroutine(found) and callable(found) else ''}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_names_and_signatures_are_those_released():
    pytest.importorskip("transformers")
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
