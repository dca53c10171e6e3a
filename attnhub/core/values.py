"""Single values. Each check takes the argument's name, and returns the value in a plain Python type or raises."""

import math
import numbers
import reprlib
from collections.abc import Collection, Hashable
from typing import Any, TypeVar

import numpy as np
import torch

from attnhub.core.errors import invalid

T = TypeVar("T")

_FLOAT32_MAX = torch.finfo(torch.float32).max


def integer(name: str, value: object, low: int, high: int) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise invalid(name, repr(value), "an integer")
    number = int(value)
    if not low <= number <= high:
        raise invalid(name, number, f"an integer from {low} to {high:,}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (True, False):
        raise invalid(name, repr(value), "True or False")
    return bool(value)


def fits_float32(value: Any) -> bool:
    """Whether a number is still finite in float32, as kernels get it."""
    try:
        return math.fabs(value) <= _FLOAT32_MAX
    except OverflowError:
        return False


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not fits_float32(value):
        raise invalid(name, repr(value), "a finite number within float32's range")
    return float(value)


def one_of(name: str, value: T, choices: Collection[object]) -> T:
    if not isinstance(value, Hashable) or isinstance(value, torch.Tensor) or value not in choices:
        raise invalid(name, reprlib.repr(value), f"one of {', '.join(map(repr, choices))}")
    return value


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`, which is positive."""
    return 1 << (n - 1).bit_length()
