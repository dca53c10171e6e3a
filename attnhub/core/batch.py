"""One step's lengths, page map and masks, as the caller gave them."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from attnhub.core import torch_ops
from attnhub.core.errors import InvalidInput, invalid
from attnhub.core.metadata import Index, Lengths, Metadata, check_range, csr_map, dense_map, indexed_map, private_copy
from attnhub.core.spec import LAYOUTS, MAX_INDEX, MAX_KV_LEN, MAX_SEQS, MAX_TOKENS
from attnhub.core.values import integer, one_of

IndexLike = Sequence[int] | Sequence[Sequence[int]] | np.ndarray | torch.Tensor

_INDICES = (
    *("q_lens", "cu_seqlens_q", "kv_lens", "cu_seqlens_k", "kv_starts", "page_table", "kv_indptr", "kv_indices"),
    *("page_rows", "q_lens_hint", "kv_lens_hint", "key_ranges", "tree_mask"),
)


def on_host(tensor: torch.Tensor) -> bool:
    """Whether reading `tensor` costs no synchronisation."""
    return tensor.is_cpu


def as_index(name: str, value: IndexLike, most: int = MAX_SEQS + 1, ndim: int | None = 1) -> Index:
    """Check the type, rank (if given) and size of lengths or indices, and copy them if they are on the host."""
    if type(value) is list and 0 < len(value) <= most and type(value[0]) is int:
        try:  # Four times as fast as NumPy's conversion, which first looks at every item's type.
            return np.frombuffer(bytearray(struct.pack(f"{len(value)}q", *value)), np.int64)
        except (struct.error, TypeError, RuntimeError):  # Bad input, which `_view` will name.
            pass
    return private_copy(_view(name, value, ndim, most))


def _view(name: str, value: IndexLike, ndim: int | None, most: int) -> Index:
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
    if ndim is not None and index.ndim != ndim:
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


def _key_ranges(value: IndexLike) -> Index:
    """Host values are saturated to int32, which holds every position."""
    if isinstance(value, torch.Tensor) and not value.is_nested and value.shape == (0,):  # An empty list, compiled.
        value = value.reshape(0, 2)
    ranges = _view("key_ranges", value, 2, 2 * MAX_TOKENS)
    if ranges.shape[1] != 2 and ranges.shape != (0, 0):
        raise invalid("key_ranges", f"shape {tuple(ranges.shape)}", "[tokens, 2], a start and an end for each token")
    if isinstance(ranges, np.ndarray):
        ranges = np.minimum(ranges, np.uint64(MAX_INDEX)) if ranges.dtype.kind == "u" else ranges
        return ranges.astype(np.int64, order="C").clip(-MAX_INDEX, MAX_INDEX).reshape(-1, 2)
    return ranges.reshape(-1, 2)


def _signed(value: Any) -> Any:
    """A tree mask in which bit 63 may be written as 2^63, with that bit as int64's sign."""
    if isinstance(value, list | tuple) and len(value) <= MAX_TOKENS:
        return [bits - 2**64 if type(bits) is int and 2**63 <= bits < 2**64 else bits for bits in value]
    if isinstance(value, torch.Tensor) and value.dtype == torch.uint64:
        return value.view(torch.int64)
    return value


def _tree_mask(value: IndexLike) -> Index:
    """Narrower integers are refused, since their sign would spread to the higher bits."""
    value = _signed(value)
    if isinstance(value, torch.Tensor | np.ndarray) and not str(value.dtype).endswith("int64"):
        raise invalid("tree_mask", f"dtype {value.dtype}", "int64")
    return private_copy(_view("tree_mask", value, 1, MAX_TOKENS))


def _add_masks(indices: dict[str, Index], key_ranges: IndexLike | None, tree_mask: IndexLike | None) -> tuple[str, ...]:
    """Check the masks and put them among `indices`. Returns their names."""
    masks = {} if key_ranges is None else {"key_ranges": _key_ranges(key_ranges)}
    if tree_mask is not None:
        masks["tree_mask"] = _tree_mask(tree_mask)
    indices.update(masks)
    return tuple(masks)


class Batch:
    """One step's lengths, page map and masks, and no K/V data. Build it with `ragged`, `padded` or `paged`.

    Lengths and indices may be lists, NumPy arrays, or int32 or int64 tensors on the host or the device. Host values
    are copied. Device tensors are not, so leave them unchanged until the step is over, and build a new batch for the
    next. `kv_lens` includes the new tokens. `max_q_len` and `max_kv_len` are upper bounds. `q_lens_hint` and
    `kv_lens_hint` are the host's estimates of lengths that are on the device, and change speed only.

    Two masks have a row for each row of q, and apply beside the call's own. With `key_ranges`, integers `[tokens, 2]`,
    a query sees only keys `start <= j < end` of its sequence. With `tree_mask`, int64 `[tokens]`, it sees new token n
    of its sequence only if bit n is set; a sequence then has at most 64 new tokens.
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
        indices["tree_mask"] = _signed(indices["tree_mask"])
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
        key_ranges: IndexLike | None = None,
        tree_mask: IndexLike | None = None,
    ) -> "Batch":
        """Sequences packed end to end: `k` and `v` are `[kv_tokens, Hkv, D]`. KV lengths default to the query's."""
        if is_dynamo_compiling():
            lens = {"q_lens": q_lens, "cu_seqlens_q": cu_seqlens_q, "kv_lens": kv_lens, "cu_seqlens_k": cu_seqlens_k}
            hints = {"q_lens_hint": q_lens_hint, "kv_lens_hint": kv_lens_hint}
            given = {"key_ranges": key_ranges, "tree_mask": tree_mask}
            return cls._traced("ragged", lens | hints | given, max_q_len, max_kv_len)
        q = _lengths("q", q_lens, cu_seqlens_q, max_q_len, q_lens_hint, required=True)
        k = _lengths("kv", kv_lens, cu_seqlens_k, max_kv_len, kv_lens_hint)
        assert q is not None
        if k is None:
            bound = q.bound if max_kv_len is None else integer("max_kv_len", max_kv_len, 0, MAX_KV_LEN)
            k = Lengths(
                q.name, q.given, cumulative=q.cumulative, bound=bound, bound_name="max_kv_len", limit=MAX_KV_LEN
            )
            k.hint = q.hint
        indices: dict[str, Index] = {}
        masks = () if key_ranges is None and tree_mask is None else _add_masks(indices, key_ranges, tree_mask)
        return cls._of(Metadata("ragged", q, k, indices=indices, masks=masks))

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
        key_ranges: IndexLike | None = None,
        tree_mask: IndexLike | None = None,
    ) -> "Batch":
        """`k` and `v` are `[B, slots, Hkv, D]`; sequence b is `kv_lens[b]` rows from `kv_starts[b]` (default 0)."""
        if is_dynamo_compiling():
            lens = {"q_lens": q_lens, "cu_seqlens_q": cu_seqlens_q, "kv_lens": kv_lens, "kv_starts": kv_starts}
            hints = {"q_lens_hint": q_lens_hint, "kv_lens_hint": kv_lens_hint}
            given = {"key_ranges": key_ranges, "tree_mask": tree_mask}
            return cls._traced("padded", lens | hints | given, max_q_len, max_kv_len)
        q = _lengths("q", q_lens, cu_seqlens_q, max_q_len, q_lens_hint)
        k = _lengths("kv", kv_lens, None, max_kv_len, kv_lens_hint, required=True)
        assert k is not None
        indices = (
            {} if kv_starts is None else {"kv_starts": _check_rows("kv_starts", as_index("kv_starts", kv_starts), k)}
        )
        masks = () if key_ranges is None and tree_mask is None else _add_masks(indices, key_ranges, tree_mask)
        return cls._of(Metadata("padded", q, k, indices=indices, masks=masks))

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
        key_ranges: IndexLike | None = None,
        tree_mask: IndexLike | None = None,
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
            given = {"key_ranges": key_ranges, "tree_mask": tree_mask}
            torch_ops.expect(torch_ops.TEXT, layout=layout)
            torch_ops.expect(torch_ops.INTEGER, shared_prefix=shared_prefix)
            return cls._traced("paged", lens | maps | more | given, max_q_len, max_kv_len, layout, shared_prefix)
        one_of("layout", layout, LAYOUTS)
        shared_prefix = integer("shared_prefix", shared_prefix, 0, MAX_KV_LEN)
        q = _lengths("q", q_lens, cu_seqlens_q, max_q_len, q_lens_hint)
        k = _lengths("kv", kv_lens, None, max_kv_len, kv_lens_hint, required=True)
        assert k is not None
        if page_table is not None and kv_indptr is None and kv_indices is None:
            table = _view("page_table", page_table, 2, MAX_INDEX)
            if page_rows is None:
                indices = dense_map(_check_rows("page_table", table, k), k)
            else:
                indices = indexed_map(table, _check_rows("page_rows", as_index("page_rows", page_rows), k), k)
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
            indices, width = csr_map(indptr, pages, k), None
        else:
            got = " and ".join(name for name, value in maps.items() if value is not None) or "no page map"
            raise invalid("page_table", got, "either page_table, or kv_indptr with kv_indices")
        masks = () if key_ranges is None and tree_mask is None else _add_masks(indices, key_ranges, tree_mask)
        return cls._of(Metadata("paged", q, k, layout, shared_prefix, indices, table_width=width, masks=masks))

    def __len__(self) -> int:
        return len(self._meta.k)

    def __repr__(self) -> str:
        where = "host" if self._meta.host_lens else "device"
        return f"<Batch.{self._meta.kv} of {len(self)} sequences, lengths on the {where}>"


def _build(
    kv: str, given: list, max_q_len: int | None, max_kv_len: int | None, layout: str = "NHD", shared_prefix: int = 0
) -> torch.Tensor:
    """The operator behind a traced batch. It copies device tensors, whose memory the compiler is free to use again."""
    pairs = zip(_INDICES, given, strict=False)  # A program exported by an earlier release passes fewer.
    named = {name: x if on_host(x) else x.clone() for name, x in pairs if x is not None}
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
