"""What is computed: the shapes and options that stay the same from step to step."""

import math
import numbers
import reprlib
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from attnhub.errors import InvalidInput, invalid
from attnhub.mask import NO_BOUND, Mask

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
KV_KINDS = ("ragged", "padded", "paged")
LAYOUTS = ("NHD", "HND", "blocked")

MAX_HEAD_DIM = 1024
MAX_HEADS = 512
MAX_SEQS = 1_000_000
MAX_TOKENS = 4_000_000  # Times MAX_HEADS, this still fits the kernels' 32-bit row numbers.
MAX_KV_LEN = 100_000_000
MAX_INDEX = 2**31 - 1
MAX_SCORE = 1e37  # Of a scaled score, a sink or an ALiBi bias. In base 2 it must still fit float32.
MAX_SCALE = 1e30  # Leaves room in float32 for the products that it multiplies.
_FLOAT32_MAX = torch.finfo(torch.float32).max


def integer(name: str, value: object, low: int, high: int) -> int:
    """Return `value` as an int, or raise unless it is a whole number from `low` to `high`."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise invalid(name, repr(value), "an integer")
    number = int(value)
    if not low <= number <= high:
        raise invalid(name, number, f"an integer from {low} to {high:,}")
    return number


def fits_float32(value: Any) -> bool:
    """Whether a number is still finite in float32, as kernels get it."""
    return (abs(value) if isinstance(value, numbers.Rational) else math.fabs(value)) <= _FLOAT32_MAX


def finite(name: str, value: object) -> float:
    """Return `value` as a float, or raise unless it is a finite number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not fits_float32(value):
        raise invalid(name, repr(value), "a finite number within float32's range")
    return float(value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if not isinstance(value, Hashable) or isinstance(value, torch.Tensor) or value not in choices:
        raise invalid(name, reprlib.repr(value), f"one of {', '.join(map(repr, choices))}")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """One kind of attention layer. Frozen and hashable.

    The options mean what they do in `prefill`. `alibi` and `sinks` announce that `Plan.run` will get those tensors,
    so that a backend which takes them is chosen from the start. `max_q_len` promises at most that many queries a
    sequence: 1 for plain decode. `k_scale` and `v_scale` are the defaults of `Plan.run`'s.
    """

    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    kv: str = "paged"
    page_size: int | None = None
    value_dim: int = None  # type: ignore[assignment]  # Left out, it becomes head_dim.
    kv_dtype: torch.dtype = None  # type: ignore[assignment]  # Left out, it becomes dtype.
    layout: str = "NHD"
    max_q_len: int | None = None
    causal: bool = True
    scale: float | None = None
    sliding_window: int | None = None
    window_size: tuple[int, int] | None = None
    softcap: float | None = None
    softcap_fn: str = "tanh"
    alibi: bool = False
    sinks: bool = False
    k_scale: float | None = None
    v_scale: float | None = None
    num_splits: int | None = None
    batch_invariant: bool = False
    finite_cache: bool = False
    return_lse: bool = False
    backend: str | None = None

    def __post_init__(self) -> None:
        self._check_shapes()
        self._check_options()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_shapes(self) -> None:
        if self.value_dim is None:
            self._set("value_dim", self.head_dim)
        if self.kv_dtype is None:
            self._set("kv_dtype", self.dtype)
        limits = {"q_heads": MAX_HEADS, "kv_heads": MAX_HEADS, "head_dim": MAX_HEAD_DIM, "value_dim": MAX_HEAD_DIM}
        for name, limit in limits.items():
            self._set(name, integer(name, getattr(self, name), 1, limit))
        if self.q_heads % self.kv_heads:
            raise invalid("q_heads", self.q_heads, f"a multiple of kv_heads ({self.kv_heads})")
        one_of("dtype", self.dtype, DTYPES)
        one_of("kv_dtype", self.kv_dtype, (self.dtype, *FP8_DTYPES))
        one_of("kv", self.kv, KV_KINDS)
        one_of("layout", self.layout, LAYOUTS)
        if self.kv == "paged":
            self._set("page_size", integer("page_size", self.page_size, 1, MAX_KV_LEN))
        elif self.page_size is not None:
            raise invalid("page_size", self.page_size, f"None with kv={self.kv!r}")
        elif self.layout != "NHD":
            raise invalid("layout", repr(self.layout), f"'NHD' with kv={self.kv!r}")

    def _check_options(self) -> None:
        for name in ("causal", "alibi", "sinks", "batch_invariant", "finite_cache", "return_lse"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral | np.bool_) or value not in (True, False):
                raise invalid(name, repr(value), "True or False")
            self._set(name, bool(value))
        for name in ("scale", "softcap", "k_scale", "v_scale"):
            if getattr(self, name) is not None:
                self._set(name, finite(name, getattr(self, name)))
        for name, limit in (("max_q_len", MAX_TOKENS), ("num_splits", MAX_INDEX), ("sliding_window", 2**63)):
            if getattr(self, name) is not None:
                self._set(name, integer(name, getattr(self, name), 1, limit))
        if abs(self.scale or 0) > MAX_SCALE:
            raise invalid("scale", self.scale, f"a number from {-MAX_SCALE} to {MAX_SCALE}")
        if self.softcap is not None and self.softcap < 0:
            raise invalid("softcap", self.softcap, "a positive number, or 0 or None for no cap")
        self._set("softcap", self.softcap or None)
        one_of("softcap_fn", self.softcap_fn, ("tanh", "softsign"))
        if self.window_size is not None:
            if self.sliding_window is not None:
                raise InvalidInput("sliding_window and window_size: got both, expected at most one")
            if not isinstance(self.window_size, tuple | list) or len(self.window_size) != 2:
                raise invalid("window_size", repr(self.window_size), "a pair (left, right)")
            self._set("window_size", tuple(integer("window_size", side, -1, 2**63) for side in self.window_size))
        if self.backend is not None and not isinstance(self.backend, str):
            raise invalid("backend", repr(self.backend), "a backend's name or None")

    @property
    def group(self) -> int:
        """Query heads that share one KV head."""
        return self.q_heads // self.kv_heads

    @property
    def softmax_scale(self) -> float:
        """`scale` with its default filled in."""
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def window(self) -> tuple[int, int]:
        """The whole mask: a query at p sees keys `p - left` to `p + right`, -1 being no bound. Causal is right = 0."""
        left, right = self.window_size or (-1, -1)
        if self.sliding_window is not None:
            left = self.sliding_window - 1
        if self.causal:
            right = 0
        return (left if left < MAX_KV_LEN else -1, right if right < MAX_TOKENS else -1)

    @property
    def mask(self) -> Mask:
        left, right = (NO_BOUND if side < 0 else side for side in self.window)
        return Mask(left=left, right=right)
