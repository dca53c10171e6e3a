"""A batch's lengths, page map and masks, checked as far as the host knows them."""

from dataclasses import dataclass, field

import numpy as np
import torch

from attnhub.core.errors import invalid
from attnhub.core.spec import MAX_INDEX, MAX_KV_LEN, MAX_SEQS, MAX_TOKENS, MAX_TREE

Index = np.ndarray | torch.Tensor  # A private int64 copy of host values, or the caller's device tensor.

# A page map on the host is copied whole, unless it is so much larger than the batch that gathering only the entries
# that may be read is quicker. Both costs of a gather are in entries copied.
_GATHER_PER_KEY, _GATHER_SETUP = 16, 65_536


def private_copy(index: Index) -> Index:
    return index.astype(np.int64, order="C") if isinstance(index, np.ndarray) else index


def check_range(name: str, values: np.ndarray, high: int | np.ndarray, why: str) -> None:
    """Raise for the first of `values` that is negative or above its `high`."""
    bad = values.view(np.uint64) > (high if isinstance(high, int) else high.view(np.uint64))
    if bad.any():
        at = int(bad.argmax())
        limit = high if isinstance(high, int) else int(high[at])
        raise invalid(f"{name}[{at}]", int(values[at]), f"0 to {limit:,} ({why})")


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Running sums with a leading 0."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=result[1:])
    return result


def check_page_rows(rows: np.ndarray, table: Index) -> None:
    check_range("page_rows", rows, max(len(table) - 1, 0), "page_table's last row")


def lengths_of(name: str, offsets: np.ndarray, from_zero: bool = True) -> np.ndarray:
    """The gaps between offsets, which must not fall."""
    if offsets[0] < 0 or (from_zero and offsets[0]):
        raise invalid(f"{name}[0]", int(offsets[0]), "0" if from_zero else "0 or more")
    lengths = offsets[1:] - offsets[:-1]
    if lengths.size and lengths.min() < 0:
        at = int((lengths < 0).argmax()) + 1
        raise invalid(f"{name}[{at}]", f"{offsets[at]} after {offsets[at - 1]}", "offsets that never fall")
    return lengths


@dataclass
class Lengths:
    """Per-sequence lengths, given either as such or as offsets."""

    name: str
    given: Index
    cumulative: bool
    bound: int | None
    bound_name: str
    limit: int
    host: np.ndarray | None = None  # Known once checked: at once on the host, else after `read`.
    longest: int = 0
    total: int = 0
    hint: np.ndarray | None = None  # The caller's estimate of device lengths, which may change speed and nothing else.

    def __post_init__(self) -> None:
        if self.cumulative and not len(self.given):
            raise invalid(self.name, "no entries", "a leading 0, then one offset per sequence")
        if isinstance(self.given, np.ndarray):
            self.read()

    def __len__(self) -> int:
        return self.given.shape[0] - self.cumulative

    @property
    def estimate(self) -> np.ndarray | None:
        """The lengths if the host knows them, or else the hint."""
        return self.hint if self.host is None else self.host

    def read(self) -> np.ndarray:
        """The lengths on the host, checked. Device values are read back the first time."""
        if self.host is None:
            values = to_host(self.given)
            lengths = lengths_of(self.name, values) if self.cumulative else values
            high, why = (self.limit, "the limit") if self.bound is None else (self.bound, self.bound_name)
            unsigned = lengths.view(np.uint64)
            longest = unsigned.item(unsigned.argmax()) if len(lengths) else 0  # Unlike `max`, it has no set-up cost.
            if longest > high:
                check_range(f"lengths in {self.name}" if self.cumulative else self.name, lengths, high, why)
            self.longest, self.total, self.host = longest, int(np.add.reduce(lengths)), lengths
        return self.host


def to_host(index: Index) -> np.ndarray:
    return index if isinstance(index, np.ndarray) else index.cpu().numpy().astype(np.int64)


@dataclass
class Metadata:
    """A batch's contents. Plans refer to this and never to the `Batch`, so dropping a batch frees its plans at once."""

    kv: str
    q: Lengths | None
    k: Lengths
    layout: str = "NHD"
    shared_prefix: int = 0
    indices: dict[str, Index] = field(default_factory=dict)  # kv_starts, the parts of a page map, and the masks.
    table_width: int | None = None  # Of the caller's `page_table`, which `indices` may hold truncated or as CSR.
    masks: tuple[str, ...] = ()  # Which of `TOKEN_MASKS` are among `indices`, in that order.
    on_device: dict[str, torch.Tensor] = field(init=False)  # The arguments that came as device tensors.
    host_lens: bool = field(init=False)  # Whether every length, padded sequence's start and mask came on the host.
    _read: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.on_device = {}
        for lengths in (self.q, self.k):
            if lengths is not None and not isinstance(lengths.given, np.ndarray):
                self.on_device[lengths.name] = lengths.given
        self.host_lens = not (self.on_device or isinstance(self.indices.get("kv_starts"), torch.Tensor))
        size = len(self.k)
        if size > MAX_SEQS:
            raise invalid(self.k.name, f"{size:,} sequences", f"at most {MAX_SEQS:,}")
        if self.q is not None and len(self.q) != size:
            raise invalid(self.q.name, f"{len(self.q)} sequences", f"{size}, as in {self.k.name}")
        if self.q is not None and self.q.total > MAX_TOKENS:
            raise invalid(self.q.name, f"{self.q.total:,} tokens", f"at most {MAX_TOKENS:,} per step")
        if self.kv == "ragged" and self.k.total > MAX_INDEX:
            raise invalid(self.k.name, f"{self.k.total:,} keys", f"at most {MAX_INDEX:,} in a ragged batch")
        for name, index in self.indices.items():
            if not isinstance(index, np.ndarray):
                self.on_device[name] = index
            elif name == "kv_starts":
                check_range(name, index, MAX_KV_LEN, "the limit")
        if self.masks:
            self.host_lens = self.host_lens and self.on_device.keys().isdisjoint(self.masks)
            if self.q is not None and self.q.host is not None:
                self.check_masks(self.q.total, self.q.longest)

    def check_masks(self, tokens: int, longest: int) -> None:
        """Check the masks against the sum and the largest of the query lengths."""
        if "tree_mask" in self.masks and longest > MAX_TREE:
            got = f"a sequence of {longest:,} new tokens"
            raise invalid("tree_mask", got, f"at most {MAX_TREE}, as it has one bit for each")
        for name in self.masks:
            if (rows := len(self.indices[name])) < tokens:
                raise invalid(name, f"{rows:,} rows", f"one for each of the batch's {tokens:,} tokens")

    def read(self, name: str) -> np.ndarray:
        """One of `indices` on the host. A device tensor is read back the first time."""
        if name not in self._read:
            self._read[name] = to_host(self.indices[name])
        return self._read[name]

    def known(self, name: str) -> np.ndarray | None:
        """One of `indices`, if it is on the host already."""
        index = self.indices.get(name)
        return index if isinstance(index, np.ndarray) else self._read.get(name)


def _packed(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For rows of `counts` entries, end to end: their offsets, and each entry's row and column."""
    indptr = np.concatenate(([0], counts.cumsum()))
    rows = np.repeat(np.arange(len(counts)), counts)
    return indptr, rows, np.arange(len(rows)) - indptr[rows]


def _reachable(table: np.ndarray, k: Lengths) -> np.ndarray:
    """The columns that may be read. The page size is not known yet, but a page holds at least one key."""
    keys = k.bound if k.host is None else k.longest
    return table[:, : max(keys, 1)] if keys is not None and keys < table.shape[1] else table


def indexed_map(table: Index, rows: Index, k: Lengths) -> dict[str, Index]:
    """Check the rows as far as the host can, and pick them now if both they and the table are on the host."""
    if len(rows) and not len(table):
        raise invalid("page_table", "no rows", "those that page_rows names")
    if isinstance(rows, np.ndarray):
        check_page_rows(rows, table)
    if not isinstance(table, np.ndarray):
        return {"page_table": table, "page_rows": rows}
    if isinstance(rows, np.ndarray):
        return dense_map(_reachable(table, k)[rows], k)
    return {"page_table": private_copy(_reachable(table, k)), "page_rows": rows}


def dense_map(table: Index, k: Lengths) -> dict[str, Index]:
    """Copy what may be read of a host table."""
    if not isinstance(table, np.ndarray):
        return {"page_table": table}
    table = _reachable(table, k)
    if k.host is None or table.size <= _GATHER_PER_KEY * k.total + _GATHER_SETUP:
        return {"page_table": private_copy(table)}
    indptr, rows, columns = _packed(np.minimum(k.host, table.shape[1]))
    return {"kv_indptr": indptr, "kv_indices": private_copy(table[rows, columns])}


def csr_map(indptr: Index, indices: Index, k: Lengths) -> dict[str, Index]:
    """Check host offsets, and copy what may be read of host indices."""
    if isinstance(indptr, np.ndarray):
        counts = lengths_of("kv_indptr", indptr, from_zero=False)
        check_range("kv_indptr", indptr, len(indices), "the length of kv_indices")
        if isinstance(indices, np.ndarray):
            first, end = indptr.item(0), indptr.item(-1)
            keys = (MAX_KV_LEN if k.bound is None else k.bound) if k.host is None else k.host
            total = k.total if isinstance(keys, np.ndarray) else keys * len(counts)
            if end - first > _GATHER_PER_KEY * total + _GATHER_SETUP:
                packed, rows, columns = _packed(np.minimum(counts, keys))
                indptr, indices = packed, indices[indptr[rows] + columns]
            else:
                indptr, indices = indptr - first if first else indptr, indices[first:end]
    return {"kv_indptr": indptr, "kv_indices": private_copy(indices)}
