"""What is computed: the shapes and options that stay the same from step to step, and the one table of those options.

The table fails closed. A call uses *features*, and runs only on a backend, an integration or a fast path that lists
all of them. A field of `Spec` that is neither a shape nor in the table counts as a feature that nobody has listed.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

import torch

from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.mask import NO_BOUND, Mask
from attnhub.core.values import finite, flag, integer, one_of

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
KV_KINDS = ("ragged", "padded", "paged")
LAYOUTS = ("NHD", "HND", "blocked")
TOKEN_MASKS = ("key_ranges", "tree_mask")  # The masks that come with a batch, one row per token.

MAX_HEAD_DIM = 1024
MAX_HEADS = 512
MAX_SEQS = 1_000_000
MAX_TOKENS = 4_000_000  # Times MAX_HEADS, this still fits the kernels' 32-bit row numbers.
MAX_KV_LEN = 100_000_000
MAX_INDEX = 2**31 - 1
MAX_TREE = 64  # New tokens in a sequence under a `tree_mask`, which has one bit for each.
MAX_SCORE = 1e37  # Of a scaled score, a sink or an ALiBi bias. In base 2 it must still fit float32.
MAX_SCALE = 1e30  # Leaves room in float32 for the products that it multiplies.


class _HashedOnce:
    """Planning hashes a spec several times per step. The hash is in a slot, out of `vars` and out of pickles."""

    __slots__ = ("_hash",)
    _hash: int

    def __hash__(self) -> int:
        try:
            return self._hash
        except AttributeError:
            object.__setattr__(self, "_hash", hash(tuple(getattr(self, each.name) for each in fields(self))))  # type: ignore[arg-type]
            return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True, kw_only=True)
class Spec(_HashedOnce):
    """One kind of attention layer. Frozen and hashable.

    The options mean what they do in `prefill`. `alibi` and `sinks` announce that `Plan.run` will get those tensors,
    so that a backend which takes them is chosen from the start; `key_ranges` and `tree_mask` announce that every batch
    will have those masks. `max_q_len` promises at most that many queries per sequence: 1 for plain decode. `k_scale`
    and `v_scale` are the defaults of `Plan.run`'s.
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
    attention_chunk: int | None = None
    key_ranges: bool = False
    tree_mask: bool = False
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

    __hash__ = _HashedOnce.__hash__  # Named here, or the dataclass would make its own.

    def __post_init__(self) -> None:
        self._check_shapes()
        if self.window_size is not None and self.sliding_window is not None:
            raise InvalidInput("sliding_window and window_size: got both, expected at most one")
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is not getattr(Spec, name):
                self._set(name, option.check(name, value))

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
        if self.max_q_len is not None:
            self._set("max_q_len", integer("max_q_len", self.max_q_len, 1, MAX_TOKENS))

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q_heads // self.kv_heads

    @property
    def softmax_scale(self) -> float:
        """`scale` with its default filled in."""
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def window(self) -> tuple[int, int]:
        """A query at p sees at most keys `p - left` to `p + right`, -1 being no bound. Causal is right = 0."""
        left, right = self.window_size or (-1, -1)
        if self.sliding_window is not None:
            left = self.sliding_window - 1
        if self.causal:
            right = 0
        return (left if left < MAX_KV_LEN else -1, right if right < MAX_TOKENS else -1)

    @property
    def mask(self) -> Mask:
        left, right = self.window
        chunk = min(self.attention_chunk or 0, MAX_KV_LEN)  # Any larger one holds every key too.
        return Mask(left=NO_BOUND if left < 0 else left, right=NO_BOUND if right < 0 else right, chunk=chunk)


# The fields that a `Support` row matches by value. Every other one is an option.
SHAPES = ("q_heads", "kv_heads", "head_dim", "value_dim", "dtype", "kv_dtype", "kv", "page_size", "layout", "max_q_len")


class Feature(NamedTuple):
    words: str  # How a refusal names it.
    used: Callable[[Spec], object]


@dataclass(frozen=True, kw_only=True)
class Option:
    """One of `Spec`'s fields."""

    check: Callable[[str, Any], Any]  # Takes the name and a value other than the default.
    schema: str = ""  # Its type in an operator's schema, if `prefill` and `decode` pass it on to the spec as it is.
    features: Mapping[str, Feature] = field(default_factory=dict)
    timing: Callable[[Spec], object] = lambda spec: None  # If it changes who is fastest: its words in a timing's key.
    fixes_backend: bool = False  # Whether setting it keeps timings from changing the backend with the kind of batch.


def _scale(name: str, value: object) -> float:
    if abs(number := finite(name, value)) > MAX_SCALE:
        raise invalid(name, number, f"a number from {-MAX_SCALE} to {MAX_SCALE}")
    return number


def _softcap(name: str, value: object) -> float | None:
    if (number := finite(name, value)) < 0:
        raise invalid(name, number, "a positive number, or 0 or None for no cap")
    return number or None


def _window_size(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise invalid(name, repr(value), "a pair (left, right)")
    return tuple(integer(name, side, -1, 2**63) for side in value)


def _backend(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid(name, repr(value), "a backend's name or None")
    return value


_keys = partial(integer, low=1, high=2**63)
_FLOAT_SCALES = {
    "float_scales": Feature("k_scale or v_scale as a float", lambda s: (s.k_scale, s.v_scale) != (None, None))
}

# Saved timings are keyed by the `timing` words in this order, so a new option goes at the end.
OPTIONS: dict[str, Option] = {
    "causal": Option(
        check=flag,
        schema="bool",
        features={
            "causal": Feature("a causal mask", lambda s: s.window[1] == 0),
            "non_causal": Feature("attention without a causal mask", lambda s: s.window[1] != 0),
        },
    ),
    "scale": Option(
        check=_scale,
        schema="float?",
        features={"any_scale": Feature("a scale that is zero or negative", lambda s: s.softmax_scale <= 0)},
    ),
    "sliding_window": Option(check=_keys, schema="int?"),  # Another way to give `window_size`'s left side.
    "window_size": Option(
        check=_window_size,
        schema="int[]?",
        features={
            "window_left": Feature("a sliding window", lambda s: s.window[0] >= 0),
            "window_right": Feature("a window that reaches right of the query", lambda s: s.window[1] > 0),
        },
        timing=lambda s: "window {} {}".format(*s.window),
    ),
    "softcap": Option(
        check=_softcap,
        schema="float?",
        features={
            "softcap_tanh": Feature("softcap with tanh", lambda s: s.softcap and s.softcap_fn == "tanh"),
            "softcap_softsign": Feature("softcap with softsign", lambda s: s.softcap and s.softcap_fn == "softsign"),
        },
        timing=lambda s: s.softcap and f"softcap {s.softcap_fn}",
    ),
    "softcap_fn": Option(check=partial(one_of, choices=("tanh", "softsign")), schema="str"),
    "alibi": Option(
        check=flag,
        features={"alibi": Feature("alibi_slopes", lambda s: s.alibi)},
        timing=lambda s: s.alibi and "alibi",
    ),
    "sinks": Option(
        check=flag, features={"sinks": Feature("sinks", lambda s: s.sinks)}, timing=lambda s: s.sinks and "sinks"
    ),
    "k_scale": Option(check=finite, features=_FLOAT_SCALES),
    "v_scale": Option(check=finite, features=_FLOAT_SCALES),
    "num_splits": Option(
        check=partial(integer, low=1, high=MAX_INDEX),
        schema="int?",
        features={"num_splits": Feature("a bound on num_splits", lambda s: s.num_splits)},
        fixes_backend=True,
    ),
    "batch_invariant": Option(
        check=flag,
        schema="bool",
        features={"batch_invariant": Feature("batch_invariant", lambda s: s.batch_invariant)},
        fixes_backend=True,
    ),
    "finite_cache": Option(check=flag, schema="bool"),  # A promise, which anyone may ignore.
    "return_lse": Option(check=flag, schema="bool", features={"lse": Feature("return_lse", lambda s: s.return_lse)}),
    "backend": Option(check=_backend, schema="str?", fixes_backend=True),
    "attention_chunk": Option(
        check=_keys,
        schema="int?",
        features={"attention_chunk": Feature("attention_chunk", lambda s: s.attention_chunk)},
        timing=lambda s: s.attention_chunk and f"chunk {s.attention_chunk}",
    ),
    "key_ranges": Option(
        check=flag,
        features={"key_ranges": Feature("key_ranges", lambda s: s.key_ranges)},
        timing=lambda s: s.key_ranges and "key ranges",
    ),
    "tree_mask": Option(
        check=flag,
        features={"tree_mask": Feature("tree_mask", lambda s: s.tree_mask)},
        timing=lambda s: s.tree_mask and "tree mask",
    ),
}

KEYWORDS = tuple(name for name, option in OPTIONS.items() if option.schema)
OPTION_FEATURES = {name: feature for option in OPTIONS.values() for name, feature in option.features.items()}


@functools.cache
def _undeclared(kind: type[Spec]) -> dict[str, object]:
    """The fields that are neither shapes nor in the table, with their defaults."""
    return {each.name: each.default for each in fields(kind) if each.name not in (*SHAPES, *OPTIONS)}


def features_of(spec: Spec) -> list[str]:
    """The features that a spec's options use."""
    used = [name for name, feature in OPTION_FEATURES.items() if feature.used(spec)]
    return used + [name for name, default in _undeclared(type(spec)).items() if getattr(spec, name) != default]  # type: ignore[arg-type]
