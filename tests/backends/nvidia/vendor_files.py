"""Reads signatures and operator schemas out of the vendors' real packages, none of which is installed or run."""

import ast
import functools
import inspect
import os
import re
import tarfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch


@functools.cache
def read(package, member):
    """The file that matches `member` in the wheel or source archive whose name starts with `package`."""
    folder = os.environ.get("VENDOR_PACKAGES")
    if not (path := folder and next(Path(folder).glob(f"{package}*"), None)):
        pytest.skip(f"set VENDOR_PACKAGES to a folder with {package}, as scripts/test does")
    if path.suffix == ".whl":
        with zipfile.ZipFile(path) as wheel:
            return wheel.read(next(name for name in wheel.namelist() if fnmatch(name, member)))
    with tarfile.open(path) as archive:
        return archive.extractfile(next(each for each in archive if fnmatch(each.name, member))).read()


@functools.cache
def _parse(package, member):
    return ast.parse(read(package, member))


def definition(package, member, name):
    """The last definition of a function or of `Class.method`, which is the one after any overloads."""
    node = _parse(package, member)
    for part in name.split("."):
        node = [each for each in node.body if getattr(each, "name", None) == part][-1]
    return node


def _default(node):
    try:
        return inspect.Parameter.empty if node is None else ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)


def signature(package, member, name):
    """Its named parameters only, since `*args` and `**kwargs` would take anything."""
    found, kinds = definition(package, member, name).args, inspect.Parameter
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults + found.kw_defaults
    return inspect.Signature(
        inspect.Parameter(
            each.arg, kinds.POSITIONAL_OR_KEYWORD if each in found.args else kinds.KEYWORD_ONLY, default=_default(value)
        )
        for each, value in zip(found.args + found.kwonlyargs, defaults, strict=True)
        if each.arg not in ("self", "cls")
    )


def missing_schemas(binary, schemas):
    """Those of `schemas` that a shared library does not register."""

    def registered(schema):
        name = schema.partition("(")[0].encode()
        found = re.findall(rb"%s\([ -~]+->[ -~]+" % name, binary)
        return str(torch._C.parse_schema(schema)) in {str(torch._C.parse_schema(each.decode())) for each in found}

    return [schema for schema in schemas if not registered(schema)]
