"""The work list that the scheduler writes once per step, and the attention kernels read in every layer.

A sequence's queries are packed as rows `token * group + head`, so the query heads of one KV head share a Q tile. A Q
tile that sees many keys is divided into KV splits. A work item is one split of one Q tile, and serves every KV head.

A *shared tile* is a Q tile that gathers the queries of several sequences, over keys that they have in common. Those
sequences' own tiles start after these keys. Every work item that sees only part of its rows' keys stores a partial
result in the workspace, one slot per row, and `combine` merges them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

PREFIX_LEVELS = tl.constexpr(3)  # The most shared tiles that one sequence is in: a system prompt, a document, a task.
MERGE_ROWS = tl.constexpr(4)  # Rows of a Q tile in one entry of `WorkList.merges`.

# The words of the header.
COMPUTE_BOUND = tl.constexpr(0)  # Work items in the first queue, which holds all of them if there is one queue.
MEMORY_BOUND = tl.constexpr(1)  # Work items in the second.
TOKENS = tl.constexpr(2)
MERGES = tl.constexpr(3)  # Entries in `WorkList.merges`.
MAX_PARTIALS = tl.constexpr(4)  # At least the number of partial results that any one row has.
COMPUTE_BOUND_CTAS = tl.constexpr(5)  # Persistent CTAs that start on the first queue.
QUEUE_COUNTERS = tl.constexpr(6)  # Two words, one per queue.
FINISHED_CTAS = tl.constexpr(8)
SHARED_ITEMS = tl.constexpr(9)  # With even shares, the work items of shared tiles are the first so many.
PAGE_MAP = tl.constexpr(10)  # Two words: its address, so that a captured kernel follows a map that has moved.
LONGEST = tl.constexpr(12)  # The most key tiles of one Q tile.
MASK_ROWS = tl.constexpr(13)  # The tokens that the next two have a row for.
KEY_RANGES, TREE_MASK = tl.constexpr(14), tl.constexpr(16)  # Two words each: their addresses.
ARRIVALS = tl.constexpr(32)  # From here on, counters of ended splits, one per head slice. 0 between launches.


class WorkList(NamedTuple):
    header: Any
    items: Any
    shares: Any  # For each even share, the end and the number of its work items.
    merges: Any  # For each few rows that have partial results: their Q tile's first work item, and their offset.
    tokens: Any  # The tokens of each shared tile, in rising order.
    prefixes: Any  # For each sequence and level, what `read_prefix` returns.


class WorkItem(NamedTuple):
    """In the work list, each field is one int32 word. Their number must be even, for `items.claim`."""

    q_start: Any  # The sequence's first token in q. 0 for a shared tile.
    row: Any
    row_end: Any
    q_position: Any  # Of the sequence's first query: kv_len - q_len. A shared tile's is past its keys.
    seq: Any
    base: Any
    key_start: Any
    key_end: Any
    kv_start: Any  # The keys from here to `kv_end` are in use, by this item or another, so they hold numbers.
    kv_end: Any
    tokens: Any  # Where a shared tile's tokens start in `WorkList.tokens`, or -1.
    slot: Any  # Of its first row's partial result, or -1 if it stores the output itself.
    first_slot: Any  # The Q tile's splits follow each other from here.
    num_splits: Any
    counter: Any  # Which of the `ARRIVALS` are the Q tile's, if the attention kernel combines its splits.
    has_prefix: Any  # Whether shared tiles hold partial results for these rows too.


ITEM_WORDS = tl.constexpr(len(WorkItem._fields))
PARTIALS_WORDS = tl.constexpr(3)


@triton.jit
def read_item(work: WorkList, index: tl.tensor) -> WorkItem:
    at = work.items + tl.cast(index, tl.int64) * ITEM_WORDS
    words = ()
    for word in tl.static_range(ITEM_WORDS):
        words = words + (tl.load(at + word),)  # type: ignore[assignment]  # noqa: RUF005
    return WorkItem(*words)  # type: ignore[call-arg]


@triton.jit
def prefix_address(work: WorkList, seq: tl.tensor, level: tl.tensor) -> tl.tensor:
    return work.prefixes + (seq * PREFIX_LEVELS + level) * PARTIALS_WORDS


@triton.jit
def read_prefix(work: WorkList, item: WorkItem, level: tl.tensor) -> tuple:
    """Where the item's first row has partial results from a shared tile: a slot, the stride to the next, how many."""
    at, there = prefix_address(work, item.seq, level), item.has_prefix != 0
    return tl.load(at, there, other=0), tl.load(at + 1, there, other=0), tl.load(at + 2, there, other=0)


@triton.jit
def write_address(work: WorkList, WORD: tl.constexpr, pointer: tl.tensor) -> None:
    tl.store((work.header + WORD).to(tl.pointer_type(tl.int64)), pointer.to(tl.int64))


@triton.jit
def read_address(work: WorkList, WORD: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load((work.header + WORD).to(tl.pointer_type(tl.int64))).to(tl.pointer_type(DTYPE))


@triton.jit
def read_page_map(work: WorkList) -> tl.tensor:
    return read_address(work, PAGE_MAP, tl.int32)


@triton.jit
def item_and_slice(number: tl.tensor, items: tl.tensor, HEAD_SLICES: tl.constexpr, l2_group: tl.tensor) -> tuple:
    """Order the (work item, head slice) pairs so that `l2_group` neighbouring items of one slice run together."""
    first = number // (l2_group * HEAD_SLICES) * l2_group
    width = tl.maximum(tl.minimum(items - first, l2_group), 1)
    rest = number - first * HEAD_SLICES
    return first + rest % width, rest // width
