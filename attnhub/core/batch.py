"""One step's lengths and page map, as the caller gave them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from attnhub.core import torch_ops
from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.spec import LAYOUTS, MAX_INDEX, MAX_KV_LEN, MAX_SEQS, MAX_TOKENS
from attnhub.core.values import integer, one_of

IndexLike = Sequence[int] | Sequence[Sequence[int]] | np.ndarray | torch.Tensor
Index = np.ndarray | torch.Tensor  # A private int64 copy of host values, or the caller's device tensor.

_INDICES = (
    *("q_lens", "cu_seqlens_q", "kv_lens", "cu_seqlens_k", "kv_starts", "page_table", "kv_indptr", "kv_indices"),
    *("page_rows", "q_lens_hint", "kv_lens_hint"),
)
# A page map on the host is copied whole, unless it is so much larger than the batch that gathering only the entries
# that may be read is quicker. Both costs of a gather are in entries copied.
_GATHER_PER_KEY, _GATHER_SETUP = 16, 65_536


def on_host(tensor: torch.Tensor) -> bool:
    """Whether reading `tensor` costs no synchronisation."""
    return tensor.is_cpu


def as_index(name: str, value: IndexLike, most: int = MAX_SEQS + 1) -> Index:
    """Check the type and size of a row of lengths or indices, and copy them if they are on the host."""
    if type(value) is list and 0 < len(value) <= most and type(value[0]) is int:
        try:  # Four times as fast as NumPy's conversion, which first looks at every item's type.
            return np.frombuffer(bytearray(struct.pack(f"{len(value)}q", *value)), np.int64)
        except (struct.error, TypeError, RuntimeError):  # Bad input, which `_view` will name.
            pass
    return _copy(_view(name, value, 1, most))


def _copy(index: Index) -> Index:
    return index.astype(np.int64, order="C") if isinstance(index, np.ndarray) else index


def _view(name: str, value: IndexLike, ndim: int, most: int) -> Index:
    """Check the type, rank and size of lengths or indices. A host array may be the caller's own memory."""
    index: Index
    if isinstance(value, torch.Tensor):
        if value.dtype not in (torch.int32, torch.int64):
            raise invalid(name, f"dtype {value.dtype}", "int32 or int64")
        if value.layout != torch.strided or value.is_nested:
            raise invalid(name, "a sparse or nested tensor", "a strided one")
        index, entries = value.resolve_neg().numpy() if on_host(value) else value, value.numel()
    else:
        entries = _entries(value)
        try:
            index = np.asarray(value if entries <= most else ())
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise invalid(name, "rows of unequal length or mixed types", "a rectangular array of integers") from error
        if index.dtype.kind not in "iu":
            if index.size:
                raise invalid(name, f"{type(value).__name__} of {index.dtype}", "integers")
            index = np.empty(index.shape, np.int64)
        if ndim == 2 and index.shape == (0,):
            index = index.reshape(0, 0)
    if entries > most:
        raise invalid(name, f"{entries:,} entries", f"at most {most:,}")
    if index.ndim != ndim:
        raise invalid(name, f"shape {tuple(index.shape)}", f"{ndim} dimension{'s' * (ndim > 1)}")
    return index


def _entries(value: object) -> int:
    """How many entries NumPy would make of `value`, going by the first item at each depth."""
    entries = 1
    for _ in range(64):  # NumPy's limit on dimensions, which also ends the loop for a list that holds itself.
        if isinstance(value, np.ndarray):
            return entries * value.size
        if isinstance(value, torch.Tensor):
            return entries * value.numel()
        if not isinstance(value, list | tuple | range) or not value:
            break
        entries *= (value[-1] - value[0]) // value.step + 1 if isinstance(value, range) else len(value)
        value = value[0]
    return entries


def check_range(name: str, values: np.ndarray, high: int | np.ndarray, why: str) -> None:
    """Raise for the first of `values` that is negative or above its `high`."""
    bad = values.view(np.uint64) > (high if isinstance(high, int) else high.view(np.uint64))
    if bad.any():
        at = int(bad.argmax())
        limit = high if isinstance(high, int) else int(high[at])
        raise invalid(f"{name}[{at}]", int(values[at]), f"0 to {limit:,} ({why})")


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
    indices: dict[str, Index] = field(default_factory=dict)  # kv_starts, and the parts of a page map.
    table_width: int | None = None  # Of the caller's `page_table`, which `indices` may hold truncated or as CSR.
    on_device: dict[str, torch.Tensor] = field(init=False)  # The arguments that came as device tensors.
    host_lens: bool = field(init=False)  # Whether every length, and every padded sequence's start, came on the host.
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

    def read(self, name: str) -> np.ndarray:
        """One of `indices` on the host. A device tensor is read back the first time."""
        if name not in self._read:
            self._read[name] = to_host(self.indices[name])
        return self._read[name]

    def known(self, name: str) -> np.ndarray | None:
        """One of `indices`, if it is on the host already."""
        index = self.indices.get(name)
        return index if isinstance(index, np.ndarray) else self._read.get(name)


def _lengths(
    side: str,
    lens: IndexLike | None,
    offsets: IndexLike | None,
    bound: int | None,
    hint: IndexLike | None,
    required: bool = False,
) -> Lengths | None:
    names = ("q_lens", "cu_seqlens_q") if side == "q" else ("kv_lens", "cu_seqlens_k")
    bound_name, limit = ("max_q_len", MAX_TOKENS) if side == "q" else ("max_kv_len", MAX_KV_LEN)
    if bound is not None:
        bound = integer(bound_name, bound, 0, limit)
    if lens is not None and offsets is not None:
        raise InvalidInput(f"{names[0]} and {names[1]}: got both, expected one")
    given = offsets if lens is None else lens
    if given is None:
        if required:
            raise invalid(names[0], None, "one length per sequence")
        if hint is not None:
            raise invalid(f"{names[0]}_hint", "a hint for no lengths", f"{names[0]} or {names[1]} beside it")
        return None
    name = names[lens is None]
    lengths = Lengths(
        name, as_index(name, given), cumulative=lens is None, bound=bound, bound_name=bound_name, limit=limit
    )
    if hint is not None:
        lengths.hint = _hint(f"{names[0]}_hint", hint, lengths)
    return lengths


def _hint(name: str, value: IndexLike, lengths: Lengths) -> np.ndarray:
    hint = as_index(name, value)
    if not isinstance(hint, np.ndarray):
        raise invalid(name, f"a tensor on {hint.device}", "values on the host")
    if len(hint) != len(lengths):
        raise invalid(name, f"{len(hint)} entries", f"{len(lengths)}, one per sequence")
    check_range(name, hint, lengths.limit, "the limit")
    return hint


def _check_rows(name: str, index: Index, k: Lengths, extra: int = 0) -> Index:
    size = k.given.shape[0]
    if index.shape[0] != size + extra:
        raise invalid(name, f"{len(index)} rows", f"{size + extra} for the {size} sequences of {k.name}")
    return index


def _packed(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For rows of `counts` entries, end to end: their offsets, and each entry's row and column."""
    indptr = np.concatenate(([0], counts.cumsum()))
    rows = np.repeat(np.arange(len(counts)), counts)
    return indptr, rows, np.arange(len(rows)) - indptr[rows]


def _reachable(table: np.ndarray, k: Lengths) -> np.ndarray:
    """The columns that may be read. The page size is not known yet, but a page holds at least one key."""
    keys = k.bound if k.host is None else k.longest
    return table[:, : max(keys, 1)] if keys is not None and keys < table.shape[1] else table


def _indexed_map(table: Index, rows: Index, k: Lengths) -> dict[str, Index]:
    """Check the rows as far as the host can, and pick them now if both they and the table are on the host."""
    if len(rows) and not len(table):
        raise invalid("page_table", "no rows", "those that page_rows names")
    if isinstance(rows, np.ndarray):
        check_range("page_rows", rows, max(len(table) - 1, 0), "page_table's last row")
    if not isinstance(table, np.ndarray):
        return {"page_table": table, "page_rows": rows}
    if isinstance(rows, np.ndarray):
        return _dense_map(_reachable(table, k)[rows], k)
    return {"page_table": _copy(_reachable(table, k)), "page_rows": rows}


def _dense_map(table: Index, k: Lengths) -> dict[str, Index]:
    """Copy what may be read of a host table."""
    if not isinstance(table, np.ndarray):
        return {"page_table": table}
    table = _reachable(table, k)
    if k.host is None or table.size <= _GATHER_PER_KEY * k.total + _GATHER_SETUP:
        return {"page_table": _copy(table)}
    indptr, rows, columns = _packed(np.minimum(k.host, table.shape[1]))
    return {"kv_indptr": indptr, "kv_indices": _copy(table[rows, columns])}


def _csr_map(indptr: Index, indices: Index, k: Lengths) -> dict[str, Index]:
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
    return {"kv_indptr": indptr, "kv_indices": _copy(indices)}


class Batch:
    """One step's lengths and page map, and no K/V data. Build it with `ragged`, `padded` or `paged`.

    Lengths and indices may be lists, NumPy arrays, or int32 or int64 tensors on the host or the device. Host values
    are copied. Device tensors are not, so leave them unchanged until the step is over, and build a new batch for the
    next. `kv_lens` includes the new tokens. `max_q_len` and `max_kv_len` are upper bounds. `q_lens_hint` and
    `kv_lens_hint` are the host's estimates of lengths that are on the device, and change speed only.
    """

    __slots__ = ("__weakref__", "_calls", "_handle", "_leases", "_meta")
    _meta: Metadata
    _calls: dict[Any, Any]  # Ready calls, by everything that they were prepared for.
    _leases: dict[Any, Any]  # The plans behind them.
    _handle: torch.Tensor  # What compiled code passes on.

    def __init__(self, *args: object, **keywords: object) -> None:
        raise TypeError("build a batch with Batch.ragged, Batch.padded or Batch.paged")

    @classmethod
    def _of(cls, meta: Metadata) -> "Batch":
        batch = object.__new__(cls)
        batch._meta, batch._calls, batch._leases, batch._handle = meta, {}, {}, torch_ops.handle(batch)
        return batch

    @classmethod
    def _traced(cls, kv: str, indices: dict[str, Any], *rest: Any) -> "Batch":
        """Record the building of a batch. Compiled code then holds its handle and nothing else."""
        torch_ops.expect(torch_ops.INTEGER, optional=True, max_q_len=rest[0], max_kv_len=rest[1])
        given = [torch_ops.indices(name, indices.get(name)) for name in _INDICES]
        batch = object.__new__(cls)
        batch._handle = torch.ops.attnhub.batch(kv, given, *rest)
        return batch

    def __getattr__(self, name: str) -> Any:
        """Lets a batch that was built in compiled code be used outside it."""
        if name not in ("_meta", "_calls", "_leases"):
            raise AttributeError(f"'Batch' object has no attribute {name!r}")
        return getattr(torch_ops.resolve("batch", self._handle), name)

    def __reduce__(self) -> tuple:
        return Batch._of, (self._meta,)

    @classmethod
    def ragged(
        cls,
        *,
        q_lens: IndexLike | None = None,
        cu_seqlens_q: IndexLike | None = None,
        kv_lens: IndexLike | None = None,
        cu_seqlens_k: IndexLike | None = None,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
        q_lens_hint: IndexLike | None = None,
        kv_lens_hint: IndexLike | None = None,
    ) -> "Batch":
        """Sequences packed end to end: `k` and `v` are `[kv_tokens, Hkv, D]`. KV lengths default to the query's."""
        if is_dynamo_compiling():
            lens = {"q_lens": q_lens, "cu_seqlens_q": cu_seqlens_q, "kv_lens": kv_lens, "cu_seqlens_k": cu_seqlens_k}
            hints = {"q_lens_hint": q_lens_hint, "kv_lens_hint": kv_lens_hint}
            return cls._traced("ragged", lens | hints, max_q_len, max_kv_len)
        q = _lengths("q", q_lens, cu_seqlens_q, max_q_len, q_lens_hint, required=True)
        k = _lengths("kv", kv_lens, cu_seqlens_k, max_kv_len, kv_lens_hint)
        assert q is not None
        if k is None:
            bound = q.bound if max_kv_len is None else integer("max_kv_len", max_kv_len, 0, MAX_KV_LEN)
            k = Lengths(
                q.name, q.given, cumulative=q.cumulative, bound=bound, bound_name="max_kv_len", limit=MAX_KV_LEN
            )
            k.hint = q.hint
        return cls._of(Metadata("ragged", q, k))

    @classmethod
    def padded(
        cls,
        *,
        kv_lens: IndexLike,
        q_lens: IndexLike | None = None,
        cu_seqlens_q: IndexLike | None = None,
        kv_starts: IndexLike | None = None,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
        q_lens_hint: IndexLike | None = None,
        kv_lens_hint: IndexLike | None = None,
    ) -> "Batch":
        """`k` and `v` are `[B, slots, Hkv, D]`; sequence b is `kv_lens[b]` rows from `kv_starts[b]` (default 0)."""
        if is_dynamo_compiling():
            lens = {"q_lens": q_lens, "cu_seqlens_q": cu_seqlens_q, "kv_lens": kv_lens, "kv_starts": kv_starts}
            hints = {"q_lens_hint": q_lens_hint, "kv_lens_hint": kv_lens_hint}
            return cls._traced("padded", lens | hints, max_q_len, max_kv_len)
        q = _lengths("q", q_lens, cu_seqlens_q, max_q_len, q_lens_hint)
        k = _lengths("kv", kv_lens, None, max_kv_len, kv_lens_hint, required=True)
        assert k is not None
        indices = (
            {} if kv_starts is None else {"kv_starts": _check_rows("kv_starts", as_index("kv_starts", kv_starts), k)}
        )
        return cls._of(Metadata("padded", q, k, indices=indices))

    @classmethod
    def paged(
        cls,
        *,
        kv_lens: IndexLike,
        q_lens: IndexLike | None = None,
        cu_seqlens_q: IndexLike | None = None,
        page_table: IndexLike | None = None,
        page_rows: IndexLike | None = None,
        kv_indptr: IndexLike | None = None,
        kv_indices: IndexLike | None = None,
        layout: str = "NHD",
        shared_prefix: int = 0,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
        q_lens_hint: IndexLike | None = None,
        kv_lens_hint: IndexLike | None = None,
    ) -> "Batch":
        """A paged cache, mapped by a dense `page_table` `[B, max_pages]` or by `kv_indptr` and `kv_indices`.

        With `page_rows`, sequence b's pages are `page_table[page_rows[b]]`. `layout` is "NHD" for
        `[pages, page, Hkv, D]`, "HND" for `[pages, Hkv, page, D]`, or "blocked" for K `[pages, Hkv, D/x, page, x]` with
        V `[pages, Hkv, D, page]`. `shared_prefix=n` promises that every sequence's first n tokens are the same pages.
        It changes speed only, and `triton` does not need it.
        """
        maps = {"page_table": page_table, "kv_indptr": kv_indptr, "kv_indices": kv_indices}
        if is_dynamo_compiling():
            lens = {"q_lens": q_lens, "cu_seqlens_q": cu_seqlens_q, "kv_lens": kv_lens}
            more = {"page_rows": page_rows, "q_lens_hint": q_lens_hint, "kv_lens_hint": kv_lens_hint}
            torch_ops.expect(torch_ops.TEXT, layout=layout)
            torch_ops.expect(torch_ops.INTEGER, shared_prefix=shared_prefix)
            return cls._traced("paged", lens | maps | more, max_q_len, max_kv_len, layout, shared_prefix)
        one_of("layout", layout, LAYOUTS)
        shared_prefix = integer("shared_prefix", shared_prefix, 0, MAX_KV_LEN)
        q = _lengths("q", q_lens, cu_seqlens_q, max_q_len, q_lens_hint)
        k = _lengths("kv", kv_lens, None, max_kv_len, kv_lens_hint, required=True)
        assert k is not None
        if page_table is not None and kv_indptr is None and kv_indices is None:
            table = _view("page_table", page_table, 2, MAX_INDEX)
            if page_rows is None:
                indices = _dense_map(_check_rows("page_table", table, k), k)
            else:
                indices = _indexed_map(table, _check_rows("page_rows", as_index("page_rows", page_rows), k), k)
            width = table.shape[1]
        elif page_rows is not None:
            raise invalid("page_rows", "no page_table, or another page map beside it", "page_table alone")
        elif page_table is None and kv_indptr is not None and kv_indices is not None:
            indptr = _check_rows("kv_indptr", as_index("kv_indptr", kv_indptr), k, extra=1)
            listed = type(kv_indices) is list  # A list is read whole, as every item's type must be checked.
            pages = (
                as_index("kv_indices", kv_indices, MAX_INDEX)
                if listed
                else _view("kv_indices", kv_indices, 1, MAX_INDEX)
            )
            indices, width = _csr_map(indptr, pages, k), None
        else:
            got = " and ".join(name for name, value in maps.items() if value is not None) or "no page map"
            raise invalid("page_table", got, "either page_table, or kv_indptr with kv_indices")
        return cls._of(
            Metadata("paged", q, k, layout=layout, shared_prefix=shared_prefix, indices=indices, table_width=width)
        )

    def __len__(self) -> int:
        return len(self._meta.k)

    def __repr__(self) -> str:
        where = "host" if self._meta.host_lens else "device"
        return f"<Batch.{self._meta.kv} of {len(self)} sequences, lengths on the {where}>"


def _build(
    kv: str, given: list, max_q_len: int | None, max_kv_len: int | None, layout: str = "NHD", shared_prefix: int = 0
) -> torch.Tensor:
    """The operator behind a traced batch. It copies device tensors, whose memory the compiler is free to use again."""
    named = {name: x if on_host(x) else x.clone() for name, x in zip(_INDICES, given, strict=True) if x is not None}
    paging = {"layout": layout, "shared_prefix": shared_prefix} if kv == "paged" else {}
    batch = getattr(Batch, kv)(**named, **paging, max_q_len=max_q_len, max_kv_len=max_kv_len)
    return torch_ops.handle(batch, owning=True)


torch_ops.define(
    'batch(str kv, Tensor?[] indices, SymInt? max_q_len, SymInt? max_kv_len, str layout="NHD", SymInt shared_prefix=0)'
    " -> Tensor",
    _build,
    lambda *args: torch.empty(1, dtype=torch.int64, device="cpu"),
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded),  # So that it is never folded to a constant.
)
