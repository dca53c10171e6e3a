"""An attention case: everything needed to build one call's inputs again, bit for bit."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch

from attnhub.conformance.cases.notation import Notated
from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_KV_LEN, MAX_TOKENS, MAX_TREE, Spec
from attnhub.core.step import seqs_bound
from attnhub.core.support import Usage
from attnhub.core.values import integer, one_of, power_of_two
from attnhub.dispatch import verdicts

# The kinds of fault that cases look for, each with its heading in a report.
KINDS = {
    "scenario": "Scenarios",
    "rows": "Declared rows",
    "option": "Option dropped",
    "offsets": "Offsets and grids",
    "unused": "Unused memory",
    "strides": "Strides",
    "empty": "Empty sequences",
    "graph": "Graph replay",
    "stale": "Stale plans",
    "lse": "LSE",
    "mask": "Mask geometry",
    "range": "Range and precision",
    "huge": "Huge numbers",
    "defaults": "torch's global state",
    "overlap": "Overlapping memory",
    "metadata": "Bad metadata",
    "splits": "Split keys",
    "prefixes": "Shared pages",
    "groups": "Head groups",
    "invariance": "Batch invariance",
    "device": "Wrong device",
    "refusal": "Refusals",
    "sparse": "Chosen keys",
    "rope": "RoPE",
    "writes": "Cache writes",
    "model": "Model shapes",
}
# How K and V lie in memory.
STORAGES = {
    "plain": "two contiguous tensors",
    "halves": "the halves of [pages, 2, ...]",
    "sliced": "those halves, in every second slice of a larger tensor on each outer axis",
    "joined": "the ends of [..., Dk + Dv]",
    "fused": "with q, slices of one [tokens, (Hq + 2 Hkv) D]",
    "latent": "V is K's first columns",
    "broadcast": "heads of stride 0",
    "stepped": "a last stride of 2",
    "shifted": "one element off a 16-byte boundary",
}
# How `k_scale` and `v_scale` are each passed: as a "float", a one-element "tensor", or with one element per KV head.
SCALES = {
    "none": ("", ""),
    "float": ("float", "float"),
    "tensor": ("tensor", "tensor"),
    "heads": ("heads", "heads"),
    "k_heads": ("heads", "float"),
    "v_heads": ("tensor", "heads"),
}
RANGES = {
    "wild": "unordered; some empty, reversed or past either end; some sequences' first and last keys in none",
    "spans": "left padding, then causal text and image spans that look ahead",
    "documents": "packed documents, each of which sees itself",
}
CHECKS = (
    "once",
    "graph",
    "plan",
    "stale",
    "merge",
    "invariance",
    "defaults",
    "overlap",
    "metadata",
    "device",
    "refusal",
)
_CHOICES = {
    "kind": KINDS,
    "check": CHECKS,
    "call": ("prefill", "decode"),
    "scales": SCALES,
    "ranges": RANGES,
    "storage": STORAGES,
    "poison": ("nan", "k", "v", "inf", "none"),
    "table": ("dense", "csr", "rows"),
    "common_pages": ("same", "moved", "gap"),
    "meta": ("host", "device", "mixed"),
    "far": (0, 31, 32),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Case(Notated):
    """One attention call and how its inputs are drawn. `str(case)` is a word that `attnhub verify --case` replays.

    Fields named as in `Spec` or `prefill` mean the same. `kv_lens` defaults to `q_lens` plus a few cached keys.
    """

    tag = "attention"

    kind: str = "rows"  # The kind of fault that it looks for; see `KINDS`.
    check: str = "once"  # What is done with it; see `checks.py`.
    call: str = "prefill"  # "decode" needs equal query lengths, and 1 if none are given.
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    q_heads: int = 4
    kv_heads: int = 2
    head_dim: int = 128
    value_dim: int | None = None
    kv: str = "paged"
    layout: str = "NHD"
    page_size: int = 16  # Ignored unless paged.
    q_lens: tuple[int, ...] | None = None
    kv_lens: tuple[int, ...] | None = None

    causal: bool = True
    scale: float | None = 0.3  # Not the default, so that dropping it shows.
    sliding_window: int | None = None
    window_size: tuple[int, int] | None = None
    attention_chunk: int | None = None
    key_ranges: bool = False
    ranges: str = "wild"  # How they are drawn; see `RANGES`.
    tree_mask: bool = False  # Every other sequence has a tree, and the rest have 64 random bits per token.
    softcap: float | None = None
    softcap_fn: str = "tanh"
    alibi: bool = False  # Slopes of either sign, a slice of a longer tensor.
    sequence_slopes: bool = False  # With `alibi`, they are `[B, Hq]`.
    sinks: bool = False
    scales: str = "none"  # How `k_scale` and `v_scale` are passed; see `SCALES`.
    scaled_k: bool = True  # False passes `v_scale` alone.
    num_splits: int | None = None
    batch_invariant: bool = False
    return_lse: bool = False

    logits: float = 1.5  # The scores' standard deviation.
    lift: float = 0.0  # Their mean. Near a large softcap, it makes the cap matter.
    level: float = 0.0  # If not 0, all keys are equal and every score is about this.
    v_mean: float = 0.0
    needles: bool = False  # Keys that dominate their query, on each edge of the mask and one past it.
    nan_query: bool = False  # A NaN in one head of one live query.
    poison: str = "nan"  # In unused memory: NaN in K and V, in "k" or "v" alone, "inf", or "none" (`finite_cache`).
    storage: str = "plain"  # See `STORAGES`.
    strided_q: bool = False  # q and `out` are head-major.
    out: bool = False  # Pass `out`, filled with NaN.
    spare_rows: int = 0  # Rows of q after the last sequence.
    exact: bool = False  # No spare rows of K, and no spare page-table entries.
    starts: bool = False  # A padded batch has `kv_starts`.
    table: str = "dense"  # Or "csr"; or "rows", a larger table with `page_rows`.
    meta: str = "host"  # Lists; "device", int32 tensors and offsets; or "mixed", host int64 beside device int32.
    shared_prefix: int = 0
    # Pages in common that the batch does not announce. For each i, all sequences but the last fall into
    # `common_groups[i]` groups by their index, and a group has the same pages for its first `common_keys[i]` keys.
    common_keys: tuple[int, ...] | None = None
    common_groups: tuple[int, ...] | None = None
    common_pages: str = "same"  # Every other member holds two of them exchanged if "moved", or one of its own if "gap".
    page_runs: bool = False  # Pages are consecutive, but for two exchanged neighbours in every 300.
    pool: int = 0  # Draw pages at random, with repeats, from this many (fewer where memory runs out).
    far: int = 0  # 31 or 32: the pages lie on either side of 2^31 elements, and of 2^32.
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            one_of(name, getattr(self, name), tuple(choices))
        for name in ("q_lens", "kv_lens", "common_keys", "common_groups"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(integer(name, n, 0, MAX_KV_LEN) for n in given))
        for name in ("spare_rows", "shared_prefix", "pool"):
            integer(name, getattr(self, name), 0, MAX_TOKENS)
        integer("seed", self.seed, 0, 2**62)
        if not self.queries or len(self.queries) != len(self.keys):
            raise invalid("kv_lens", self.keys, f"as many lengths as q_lens {self.queries}, and at least one")
        if len(self.common_keys or ()) != len(groups := self.common_groups or ()) or 0 in groups:
            raise invalid("common_groups", self.common_groups, "a number above 0 for each of common_keys")
        if self.call == "decode" and (len(set(self.queries)) > 1 or not self.queries[0]):
            raise invalid("q_lens", self.queries, "equal lengths above 0 for decode")
        if self.tree_mask and max(self.queries) > MAX_TREE:
            raise invalid("q_lens", self.queries, f"at most {MAX_TREE} each with tree_mask")
        if self.sequence_slopes and not self.alibi:
            raise invalid("sequence_slopes", True, "alibi beside it")
        if self.check == "merge" and (self.key_ranges or self.tree_mask):
            raise invalid("check", repr(self.check), "a case with neither key_ranges nor tree_mask")
        spec = self.spec
        object.__setattr__(self, "window_size", spec.window_size)
        fits = {
            "joined": spec.layout != "blocked",
            "latent": spec.layout != "blocked" and spec.value_dim <= spec.head_dim,
            "fused": spec.kv == "ragged" and spec.kv_dtype == spec.dtype,
        }
        if not fits.get(self.storage, True) or (self.far and self.storage != "plain"):
            raise invalid("storage", repr(self.storage), "one that this layout and these sizes allow")
        if self.check in ("merge", "invariance") and (self.meta, self.table, self.starts) != ("host", "dense", False):
            raise invalid("check", repr(self.check), "a case with host lengths, a dense table and no starts")

    @cached_property
    def queries(self) -> tuple[int, ...]:
        """`q_lens` with its default filled in."""
        if self.q_lens is not None:
            return self.q_lens
        if self.call == "decode":
            return (1,) * (3 if self.kv_lens is None else len(self.kv_lens))
        return self.kv_lens or (19, 1, 33)

    @cached_property
    def keys(self) -> tuple[int, ...]:
        """`kv_lens` with its default filled in."""
        return self.kv_lens or tuple(n + (70, 36, 0)[b % 3] for b, n in enumerate(self.queries))

    @cached_property
    def spec(self) -> Spec:
        shared = {each.name for each in fields(self)} & {each.name for each in fields(Spec)}
        own: dict[str, Any] = {
            "layout": self.layout if self.kv == "paged" else "NHD",
            "page_size": self.page_size if self.kv == "paged" else None,
            "max_q_len": self.queries[0] if self.call == "decode" else None,
            "finite_cache": self.poison == "none",
        }
        return Spec(**{name: getattr(self, name) for name in shared} | own)

    @cached_property
    def usage(self) -> Usage:
        """What dispatch will see of this call, as far as that is known before the tensors exist."""
        spec, longest = self.spec, max(self.queries)
        dense = not any(size * spec.kv_dtype.itemsize % 16 for size in (spec.head_dim, spec.value_dim))
        graph = self.check in ("graph", "plan")
        on_device = self.meta == "device" or (self.meta == "mixed" and (self.key_ranges or self.tree_mask))
        host_lens, scales = not (on_device or graph), SCALES[self.scales][not self.scaled_k :]
        return Usage(
            cuda_graph=graph,
            host_lens=host_lens,
            uniform_q=(self.call == "decode" and self.kv != "ragged" and not graph)
            or (host_lens and len(set(self.queries)) == 1),
            max_q_len=None if graph else power_of_two(max(longest, 1)),
            aligned=dense and self.storage not in ("broadcast", "stepped", "shifted"),
            value_in_key=self.storage == "latent",
            float_scales="float" in scales,
            tensor_scales="tensor" in scales or "heads" in scales,
            k_scale=self.scales != "none" and self.scaled_k,
            kind="decode/small" if longest <= 8 else "prefill/small",
            max_seqs=seqs_bound(len(self.queries) + 3 * graph),
            head_scales="heads" in scales and self.kv_heads > 1,
            sequence_slopes=self.sequence_slopes,
        )

    @property
    def traits(self) -> tuple[set[str], set[str]]:
        """As verdicts describe it: its path and options, and its sizes."""
        return verdicts.call_traits(self.spec, self.usage), verdicts.size_traits(self.spec)
