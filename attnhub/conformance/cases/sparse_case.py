"""A case for `sparse`: an attention case's tensors and batch, and a list of keys for each query."""

from dataclasses import dataclass, fields
from functools import cached_property

import torch

from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.notation import Notated
from attnhub.core.chosen import MAX_CHOSEN, MAX_LIST
from attnhub.core.errors import invalid
from attnhub.core.values import integer, one_of

LISTS = {
    "top": "distinct keys that the query may see, shuffled, and then -1, as an indexer gives them",
    "rising": "those, in the order of their scores in the first head",
    "wild": "repeats, future keys, and negative and huge entries anywhere; some lists empty or nearly so",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class SparseCase(Notated):
    """Fields named as in `Case` mean the same. Every row of the cache that no query attends to holds poison."""

    tag = "sparse"

    kind: str = "sparse"
    check: str = "once"  # Or "graph": capture, and replay with other lists, lengths and pages.
    call: str = "prefill"  # "decode" leaves the batch's query lengths out.
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    q_heads: int = 4
    kv_heads: int = 2
    head_dim: int = 128
    value_dim: int | None = None
    kv: str = "paged"
    layout: str = "NHD"
    page_size: int = 16
    q_lens: tuple[int, ...] | None = (3, 1, 4)
    kv_lens: tuple[int, ...] = (200, 37, 4)

    slots: bool = False  # The call has no batch, and its entries are slots.
    entries: int = 65  # In each list.
    lists: str = "wild"  # How they are drawn; see `LISTS`.
    head_lists: bool = False  # A list for each KV head.
    block_size: int = 1
    counts: bool = False  # From below 0 to above `entries`. What lies past a count looks like any other entry.
    index_dtype: torch.dtype = torch.int32  # With int64, some skipped entries would be valid in 32 bits.

    scale: float | None = 0.3
    softcap: float | None = None
    sinks: bool = False
    scales: str = "none"
    scaled_k: bool = True
    return_lse: bool = False

    logits: float = 1.5
    lift: float = 0.0
    level: float = 0.0
    v_mean: float = 0.0
    poison: str = "nan"
    storage: str = "plain"
    strided_q: bool = False
    out: bool = False
    spare_rows: int = 0
    exact: bool = False
    starts: bool = False
    table: str = "dense"
    meta: str = "host"
    far: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("check", self.check, ("once", "graph"))
        one_of("lists", self.lists, tuple(LISTS))
        one_of("index_dtype", self.index_dtype, (torch.int32, torch.int64))
        integer("entries", self.entries, 1, MAX_LIST)
        integer("block_size", self.block_size, 1, 1 if self.slots else MAX_CHOSEN // self.entries)
        if self.slots and self.kv != "paged":
            raise invalid("kv", repr(self.kv), "'paged' with slots")
        if self.lists == "rising" and self.block_size > 1:
            raise invalid("block_size", self.block_size, "1 with rising lists")
        if self.check == "graph" and not self.slots and (self.meta != "device" or self.starts):
            raise invalid("check", repr(self.check), "a case with slots, or with device lengths and no starts")
        object.__setattr__(self, "q_lens", self.dense.q_lens)
        object.__setattr__(self, "kv_lens", self.dense.kv_lens)
        if self.call == "decode" and self.dense.queries[0] != 1:
            raise invalid("q_lens", self.q_lens, "one query per sequence for decode")

    @cached_property
    def dense(self) -> Case:
        """The attention case with the same tensors, batch and options."""
        shared = {each.name for each in fields(self)} & {each.name for each in fields(Case)}
        return Case(**{name: getattr(self, name) for name in shared})

    @property
    def traits(self) -> tuple[set[str], set[str]]:
        """There are too few cases to tell which option is at fault, so one failure counts against every call."""
        return {self.tag}, set()
