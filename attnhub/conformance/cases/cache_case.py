"""Cases for the operations around attention: cache writes, RoPE and merging."""

from dataclasses import dataclass

import torch

from attnhub.conformance.cases.case import KINDS, SCALES, STORAGES
from attnhub.conformance.cases.notation import Notated
from attnhub.conformance.cases.storage import Geometry
from attnhub.core.errors import invalid
from attnhub.core.spec import DTYPES, FP8_DTYPES, LAYOUTS, MAX_KV_LEN
from attnhub.core.values import integer, one_of

_CHOICES = {
    "kind": tuple(KINDS),
    "dtype": DTYPES,
    "layout": LAYOUTS,
    "storage": tuple(STORAGES.keys() - {"fused", "latent", "broadcast"}),
    "scales": tuple(SCALES),
    "positions": ("slots", "first_seqpos", "seqpos"),
    "far": (0, 31, 32),
}
_SIZES = ("q_heads", "kv_heads", "head_dim", "value_dim", "page_size", "tokens", "padding")


@dataclass(frozen=True, kw_only=True, repr=False)
class CacheCase(Notated):
    """Fields named as in `Case` mean the same."""

    kind: str = "writes"
    dtype: torch.dtype = torch.bfloat16
    q_heads: int = 4
    kv_heads: int = 2
    head_dim: int = 128
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _CHOICES:
                one_of(name, value, _CHOICES[name])
            elif name in _SIZES and value is not None:
                integer(name, value, 1, MAX_KV_LEN)
        integer("seed", self.seed, 0, 2**62)

    @property
    def traits(self) -> tuple[set[str], set[str]]:
        """A wrong write stays in the cache, so one failure counts against the whole operation."""
        return {self.tag}, set()


@dataclass(frozen=True, kw_only=True, repr=False)
class WriteCase(CacheCase):
    """Tokens written to shuffled slots, every fifth of which is -1."""

    tag = "write_kv"

    kv_dtype: torch.dtype | None = None
    value_dim: int | None = None
    layout: str = "NHD"
    page_size: int = 16
    tokens: int = 37
    scales: str = "none"
    storage: str = "plain"
    far: int = 0
    graph: bool = False  # Capture with every slot -1, and replay with the real ones.

    @property
    def form(self) -> Geometry:
        one_of("kv_dtype", self.kv_dtype, (None, self.dtype, *FP8_DTYPES))
        sizes = (self.page_size, self.kv_heads, self.head_dim, self.value_dim or self.head_dim)
        return Geometry("paged", self.layout, self.kv_dtype or self.dtype, 0, *sizes)


@dataclass(frozen=True, kw_only=True, repr=False)
class RopeWriteCase(WriteCase):
    tag = "rope_write"

    interleaved: bool = False
    rotary_dim: int | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class RopePaddedCase(CacheCase):
    tag = "rope_padded"

    q_lens: tuple[int, ...] = (2, 1, 1)
    kv_lens: tuple[int, ...] = (87, 33, 5)
    padding: int = 87
    groups: int = 0  # The size of the group axis; 0 for none.
    theta: float = 10000.0
    linear_scale: float = 1.0
    dynamic: bool = False  # Llama 3's scaling, with none of its numbers at the default.
    adjacents: bool = True
    internal_dtype: str = ""
    positions: str = "slots"  # Or "first_seqpos" or "seqpos", which reach 257, 4,095 and 65,535.
    out: bool = False
    elementwise: bool = False  # Also hold each number to the criterion's bound on single elements.

    def __post_init__(self) -> None:
        super().__post_init__()
        integer("groups", self.groups, 0, 512)
        lengths = zip(self.q_lens, self.kv_lens, strict=False)
        if len(self.q_lens) != len(self.kv_lens) or not all(0 <= n <= end <= self.padding for n, end in lengths):
            raise invalid("kv_lens", self.kv_lens, "one length per sequence, from its q_len to the padding")


@dataclass(frozen=True, kw_only=True, repr=False)
class MergeCase(CacheCase):
    """Two partial results; in some rows one or both saw no key and hold NaN."""

    tag = "merge"

    tokens: int = 37
    lift: float = 0.0  # The LSEs' mean.


CACHE_CASES = (WriteCase, RopeWriteCase, RopePaddedCase, MergeCase)
