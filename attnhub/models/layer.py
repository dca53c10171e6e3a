"""A model's attention layers, and the calls to attnhub that they become."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

import torch

from attnhub.core.spec import MAX_HEAD_DIM, Spec

PAGE_SIZE = 16


class Trait(NamedTuple):
    """Something that a layer does and `Spec` does not say, and whether attnhub can run such a layer."""

    words: str
    runs: bool


SPARSE = Trait("Each query attends only to the keys that an indexer chooses for it: call attnhub.sparse", runs=True)
COMPRESSED = Trait("The layer also attends to a second cache of compressed keys", runs=False)
POSITION_BIAS = Trait("The layer adds a learned relative position bias to its scores", runs=False)
LEARNED_MASK = Trait("The layer computes a mask or bias from its weights or inputs", runs=False)
OTHER_MASK = Trait("The layer's mask is not causal, a window or a chunk", runs=False)
TOKEN_SINKS = Trait("The layer's sinks differ by token", runs=False)
SPANS = Trait("The tokens of an image or of a bidirectional prefix also see each other: pass key_ranges", runs=True)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What one layer computes. The fields that `Spec` has too mean the same here."""

    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    causal: bool = True
    sliding_window: int | None = None
    window_size: tuple[int, int] | None = None
    attention_chunk: int | None = None
    latent: tuple[int, int] | None = None  # MLA's cached row: the sizes of its latent and rotated parts.
    keys: Literal["own", "cached", "cross"] = "own"  # "cached": it reads a cache although it is not causal.
    traits: tuple[Trait, ...] = ()

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def same_as(self, other: "Attention") -> bool:
        """Equal, but for how the scale is written."""
        return replace(self, scale=round(self.softmax_scale, 9)) == replace(other, scale=round(other.softmax_scale, 9))


@dataclass(frozen=True)
class Layer:
    """`count` layers (None if unknown) that are the same call."""

    name: str
    spec: Spec
    phases: tuple[str, ...] = ("prefill", "decode")
    value_in_key: bool = False
    count: int | None = None
    traits: tuple[Trait, ...] = ()
    oversize: tuple[int, int] | None = None  # The head sizes of K and V, where `spec` cannot hold them.

    @property
    def runs(self) -> bool:
        """Whether attnhub has a call for this layer, on any backend."""
        return not self.oversize and all(trait.runs for trait in self.traits)

    @property
    def is_sparse(self) -> bool:
        return SPARSE in self.traits

    @property
    def note(self) -> str:
        """What `spec` leaves unsaid."""
        too_large = [Trait(f"The head size is over {MAX_HEAD_DIM}", runs=False)] if self.oversize else []
        return " ".join(
            f"{trait.words}." if trait.runs else f"{trait.words}, which attnhub cannot run."
            for trait in (*self.traits, *too_large)
        )


@dataclass(frozen=True)
class Model:
    """`assumed` says why the layers may be wrong. `notes` say where they come from and what was left out."""

    name: str
    layers: tuple[Layer, ...]
    notes: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()


_SPEC_FIELDS = {each.name for each in fields(Spec)} & {each.name for each in fields(Attention)}


def _calls(attention: Attention, dtype: torch.dtype) -> Iterator[Layer]:
    """One layer as one call, or as MLA's two."""
    slides = bool(attention.sliding_window or attention.window_size)
    marks = {
        "sparse": SPARSE in attention.traits,
        "compressed": COMPRESSED in attention.traits,
        "sliding": slides,
        "chunked": attention.attention_chunk,
    }

    def call(noun: str, phases: tuple[str, ...], paged: bool, **changes: Any) -> Layer:
        options = {name: getattr(attention, name) for name in _SPEC_FIELDS} | changes
        options |= {"kv": "paged", "page_size": PAGE_SIZE} if paged else {"kv": "ragged"}
        sizes = options["head_dim"], options["value_dim"]
        options["head_dim"], options["value_dim"] = (min(size, MAX_HEAD_DIM) for size in sizes)
        return Layer(
            name=" ".join(filter(None, [*(word for word, applies in marks.items() if applies), noun])) or "full",
            spec=Spec(dtype=dtype, **options),
            phases=phases,
            traits=attention.traits,
            oversize=sizes if max(sizes) > MAX_HEAD_DIM else None,
        )

    both = ("prefill", "decode")
    if attention.keys == "cross":
        yield call("cross", both, paged=False)
    elif attention.keys == "cached":
        yield call("bidirectional", ("prefill",), paged=True)
    elif not attention.causal:
        yield call("encoder", ("prefill",), paged=False)
    elif attention.latent:
        rank, rotated = attention.latent
        scale = attention.softmax_scale
        yield call("MLA expanded", ("prefill",), paged=False, scale=scale)
        row = {"kv_heads": 1, "head_dim": rank + rotated, "value_dim": rank}
        yield replace(call("MLA absorbed", ("decode",), paged=True, scale=scale, **row), value_in_key=True)
    else:
        yield call("", both, paged=True)


def grouped(stack: Sequence[Attention], dtype: torch.dtype, counted: bool = True) -> tuple[Layer, ...]:
    """The calls of a stack of layers, equal ones counted together and each with a name of its own."""
    found: Counter[Layer] = Counter()
    for attention, count in Counter(stack).items():
        found.update(dict.fromkeys(_calls(attention, dtype), count))
    names: Counter[str] = Counter()
    layers = []
    for layer, count in found.items():
        names[layer.name] += 1
        name = layer.name if names[layer.name] == 1 else f"{layer.name} {names[layer.name]}"
        layers.append(replace(layer, name=name, count=count if counted else None))
    return tuple(layers)
