"""A batch as backends see it: every form of its metadata, each converted once and only when asked for."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from attnhub.core import hardware
from attnhub.core.errors import invalid
from attnhub.core.metadata import Lengths, Metadata, check_page_rows, check_range, lengths_of
from attnhub.core.spec import MAX_INDEX, MAX_KV_LEN, MAX_SEQS, MAX_TOKENS, Spec
from attnhub.core.tensors import CacheShape
from attnhub.core.values import power_of_two

# The bounds of `Step.kind`. Saved timings are keyed by kind, so changing one changes what they mean.
_DECODE_QUERIES = 8  # Up to this many queries per sequence (draft tokens), a batch is memory-bound like plain decode.
_LARGE_KEYS, _LARGE_TOKENS = 32_768, 8_192  # From either of these on, a batch fills a large GPU.
_SKEW = 8  # The longest sequence over the mean, above which the time depends on how well a backend splits its KV.
# CUDA copies up to this many integers from pageable memory along with the command, which is quicker than pinning them.
_INLINED = 0 if torch.version.hip else 4096


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property:
        """Before Python 3.12 the standard one takes a lock that all steps share, which shows in planning time."""

        def __init__(self, compute: Any) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, step: object, owner: type | None = None) -> Any:
            if step is None:
                return self
            value = step.__dict__[self._compute.__name__] = self._compute(step)
            return value


@dataclass(frozen=True)
class Capacity:
    """The most that a plan will be asked to hold."""

    seqs: int = MAX_SEQS
    tokens: int = MAX_TOKENS
    kv_len: int = MAX_KV_LEN


class Csr(NamedTuple):
    """Exactly the pages in use. `indptr` counts pages; `indices` may have spare entries after the last."""

    indptr: torch.Tensor
    indices: torch.Tensor
    last_page_len: torch.Tensor


class PageMap(NamedTuple):
    """Either page map with no conversion: sequence b's pages start at `indptr[b]`, or else at `b * row_stride`."""

    indices: torch.Tensor
    indptr: torch.Tensor | None
    row_stride: int
    extent: int  # Entries in a dense row, or in all of a CSR map.


class IndexedTable(NamedTuple):
    """The caller's table where it lies: sequence b's pages are `table[rows[b]]`. The rows are not clamped."""

    table: torch.Tensor
    rows: torch.Tensor


def _is_addressable(table: torch.Tensor) -> bool:
    """Whether a kernel can read this table in place, with 32-bit offsets."""
    return table.dtype == torch.int32 and table.stride(1) == 1 and table.stride(0) * table.shape[0] <= MAX_INDEX


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Running sums with a leading 0."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=result[1:])
    return result


def seqs_bound(size: int) -> int:
    """A batch's size rounded up to 2^n - 1, the form of a grid's limit (65,535), so that choices can be cached."""
    return (1 << max(size.bit_length(), 7)) - 1


class Step:
    """One batch, for one spec on one device.

    Attributes that are tensors are int32 and on the device, and never synchronise. Those named `host_*` are int64
    NumPy arrays, and read device values back, once per batch. A backend reads what it needs in `update`.
    """

    def __init__(self, meta: Metadata, spec: Spec, device: torch.device, capacity: Capacity, queries: int) -> None:
        """`queries` is each sequence's query length, if the batch gives none."""
        self.meta, self.spec, self.device, self.capacity, self.queries = meta, spec, device, capacity, queries
        self.size = len(meta.k)
        self.shared_prefix = meta.shared_prefix - meta.shared_prefix % (spec.page_size or 1)  # Whole pages.
        self.has_host_lens, self._cuda = meta.host_lens, hardware.type_of(device) == "cuda"
        self.staged: list[torch.Tensor] = []  # A captured copy reads its source again at every replay.

    @property
    def max_q_len(self) -> int:
        """An upper bound on query lengths, exact when they are on the host."""
        q = self.meta.q
        if q is None:
            return self.queries
        if q.host is not None:
            return q.longest
        return min(self.capacity.tokens, self.spec.max_q_len or MAX_TOKENS, MAX_TOKENS if q.bound is None else q.bound)

    @property
    def max_kv_len(self) -> int:
        """An upper bound on KV lengths, exact when they are on the host."""
        k = self.meta.k
        if k.host is not None:
            return k.longest
        bound = min(self.capacity.kv_len, MAX_KV_LEN if k.bound is None else k.bound)
        if self.spec.page_size:
            table = self.meta.indices.get("page_table")
            pages = len(self.meta.indices["kv_indices"]) if table is None else table.shape[1]
            bound = min(bound, pages * self.spec.page_size)
        return bound

    @property
    def tokens(self) -> int | None:
        """The sum of the query lengths, if the host knows it."""
        q = self.meta.q
        return self.size * self.queries if q is None else None if q.host is None else q.total

    @property
    def max_tokens(self) -> int:
        """An upper bound on the sum of the query lengths."""
        tokens = self.tokens
        return min(self.capacity.tokens, self.size * self.max_q_len) if tokens is None else tokens

    @property
    def uniform_q(self) -> int | None:
        """The query length, if the host knows that every sequence has the same."""
        longest = self.max_q_len
        return longest if self.tokens == self.size * longest else None

    @property
    def estimated_q_lens(self) -> np.ndarray | None:
        """The query lengths that the batch gives or hints on the host. They may decide speed, and nothing else."""
        return None if self.meta.q is None else self.meta.q.estimate

    @property
    def estimated_kv_lens(self) -> np.ndarray | None:
        return self.meta.k.estimate

    @property
    def kind(self) -> str:
        """The class of batch that timings are kept by: decode, mixed or prefill; small, large or skewed."""
        k, longest = self.meta.k, self.max_kv_len
        if k.host is not None:
            keys = k.total
        elif k.hint is not None:
            keys, longest = int(k.hint.sum()), int(k.hint.max(initial=0))
        else:
            keys = self.size * longest
        if self.max_q_len <= _DECODE_QUERIES:
            phase, large = "decode", keys >= _LARGE_KEYS
        else:
            q_lens = self.estimated_q_lens
            phase = "mixed" if q_lens is not None and (q_lens == 1).any() else "prefill"
            large = self.max_tokens >= _LARGE_TOKENS or keys >= _LARGE_KEYS
        skewed = phase == "decode" and longest * self.size > _SKEW * keys
        if self.shared_prefix:
            return f"{phase}/shared"  # Only some backends read the prefix once, so other timings do not carry over.
        return f"{phase}/{'small' if not large else 'skewed' if skewed else 'large'}"

    @cached_property
    def profile(self) -> tuple[bool, bool, int, str, int]:
        """What the choice of a backend depends on: `Usage`'s host_lens, uniform_q, max_q_len, kind and max_seqs."""
        longest = power_of_two(max(self.max_q_len, 1))
        return self.has_host_lens, self.uniform_q is not None, longest, self.kind, seqs_bound(self.size)

    @cached_property
    def host_q_lens(self) -> np.ndarray:
        return np.full(self.size, self.queries, np.int64) if self.meta.q is None else self.meta.q.read()

    @property
    def host_kv_lens(self) -> np.ndarray:
        return self.meta.k.read()

    @cached_property
    def host_kv_starts(self) -> np.ndarray:
        return self.meta.read("kv_starts") if "kv_starts" in self.meta.indices else np.zeros(self.size, np.int64)

    def upload(self, values: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Integers as a contiguous int32 tensor on the device, without waiting for it."""
        if isinstance(values, torch.Tensor):
            return values.to(torch.int32).contiguous()
        return self.stage(values).to(self.device, non_blocking=self._cuda)

    def stage(self, values: np.ndarray) -> torch.Tensor:
        """Integers as an int32 tensor on the host, which the device can copy without making the host wait."""
        if not self._cuda or (values.size <= _INLINED and not hardware.capturing(self.device)):
            return torch.from_numpy(values.astype(np.int32))
        # torch's pinned allocator holds a block back, by an event, until the copy out of it is done.
        staged = torch.empty(values.shape, dtype=torch.int32, device="cpu", pin_memory=True)
        staged.numpy()[...] = values
        self.staged.append(staged)
        return staged

    @cached_property
    def _uploaded(self) -> dict[str, torch.Tensor]:
        """The host's lengths that most backends will ask for, sent in one copy. Each starts on a 16-byte boundary."""
        q, k, ragged = self.meta.q, self.meta.k, self.meta.kv == "ragged"
        if not self.has_host_lens:
            return {}
        arrays = {"kv_lens": k.read()}
        if q is not None and (ragged or self.uniform_q is None):
            arrays["cu_seqlens_q"] = offsets(q.read())
            if ragged and k.given is not q.given:
                arrays["cu_seqlens_k"] = offsets(k.read())
        if "kv_starts" in self.meta.indices:
            arrays["kv_starts"] = self.host_kv_starts
        if len(arrays) == 1:
            return {"kv_lens": self.upload(arrays["kv_lens"])}
        width = (self.size + 4) & -4
        sizes: list[int] = []
        packed = np.zeros(len(arrays) * width, np.int32)
        for i, array in enumerate(arrays.values()):
            packed[i * width : i * width + len(array)] = array
            sizes += len(array), width - len(array)
        return dict(zip(arrays, self.upload(packed).split_with_sizes(sizes)[::2], strict=True))

    def _offsets(self, lengths: Lengths) -> torch.Tensor:
        given = lengths.given
        if lengths.cumulative:
            return self.upload(given)
        if isinstance(given, np.ndarray):
            return self.upload(offsets(given))
        return torch.nn.functional.pad(given.cumsum(0, dtype=torch.int32), (1, 0))

    @cached_property
    def cu_seqlens_q(self) -> torch.Tensor:
        if self.meta.q is None:
            return torch.arange(0, self.size * self.queries + 1, self.queries, dtype=torch.int32, device=self.device)
        return self._uploaded["cu_seqlens_q"] if "cu_seqlens_q" in self._uploaded else self._offsets(self.meta.q)

    @cached_property
    def cu_seqlens_k(self) -> torch.Tensor:
        q, k = self.meta.q, self.meta.k
        if "cu_seqlens_k" in self._uploaded:
            return self._uploaded["cu_seqlens_k"]
        return self.cu_seqlens_q if q is not None and k.given is q.given else self._offsets(k)

    @cached_property
    def q_lens(self) -> torch.Tensor:
        return self.cu_seqlens_q.diff()

    @cached_property
    def kv_lens(self) -> torch.Tensor:
        k = self.meta.k
        if self._uploaded:
            return self._uploaded["kv_lens"]
        if isinstance(k.given, np.ndarray):
            return self.upload(k.read())
        return self.cu_seqlens_k.diff() if k.cumulative else self.upload(k.given)

    @cached_property
    def kv_starts(self) -> torch.Tensor | None:
        """Each padded sequence's first row, or None if all start at 0."""
        starts = self.meta.indices.get("kv_starts")
        return None if starts is None else self._uploaded["kv_starts"] if self._uploaded else self.upload(starts)

    @cached_property
    def page_map(self) -> PageMap:
        """The page map, dense or in compressed rows. Entries that no query needs may hold anything."""
        table = self.meta.indices.get("page_table")
        if table is None:
            indices = self.upload(self.meta.indices["kv_indices"])
            indptr = self.upload(self.meta.indices["kv_indptr"])
            return PageMap(indices=indices, indptr=indptr, row_stride=0, extent=len(indices))
        rows = self.meta.indices.get("page_rows")
        if rows is None and isinstance(table, torch.Tensor) and _is_addressable(table):
            return PageMap(indices=table, indptr=None, row_stride=table.stride(0), extent=table.shape[1])
        # Lengths that were read back from the device do not bound the width: a graph replay may find longer ones.
        k = self.meta.k
        keys = k.longest if isinstance(k.given, np.ndarray) else min(self.capacity.kv_len, k.bound or MAX_KV_LEN)
        width = max(1, -(-keys // (self.spec.page_size or 1)))
        table = table[:, :width] if width < table.shape[1] else table
        if rows is not None:
            table = table if isinstance(table, torch.Tensor) else self.upload(table)
            table = table[self.upload(rows).clamp(0, len(table) - 1)]
        table = self.upload(table)
        return PageMap(indices=table, indptr=None, row_stride=table.stride(0), extent=table.shape[1])

    @cached_property
    def indexed_table(self) -> IndexedTable | None:
        """A table with `page_rows`, for a kernel that can do without the gather in `page_map`."""
        table, rows = self.meta.indices.get("page_table"), self.meta.indices.get("page_rows")
        if rows is None or not isinstance(table, torch.Tensor) or not _is_addressable(table):
            return None
        return IndexedTable(table=table, rows=self.upload(rows))

    def _pages(self, lengths: torch.Tensor) -> torch.Tensor:
        assert self.spec.page_size
        return (lengths + (self.spec.page_size - 1)) // self.spec.page_size

    @cached_property
    def page_table(self) -> torch.Tensor:
        """Dense and contiguous, `[B, pages of max_kv_len]`, and safe to read anywhere.

        An entry past a sequence's end or before its first live key repeats the nearest one in use, so a kernel
        that reads too far finds live data. A sequence with no key or no query has page 0.
        """
        assert self.spec.page_size
        width = max(1, -(-self.max_kv_len // self.spec.page_size))
        indices, indptr, _, extent = self.page_map
        if not extent:
            return torch.zeros(self.size, width, dtype=torch.int32, device=self.device)
        columns = torch.arange(width, device=self.device).expand(self.size, -1)
        if (mask := self.spec.mask).hides_past:
            columns = columns.maximum((mask.first_key(self.kv_lens - self.q_lens) // self.spec.page_size)[:, None])
        columns = columns.minimum(self._pages(self.kv_lens)[:, None] - 1)
        if indptr is None:
            table = indices.gather(1, columns.clamp(0, extent - 1))
        else:
            table = indices[(columns + indptr[:-1, None]).clamp(0, extent - 1)]
        return table.masked_fill_(self.kv_lens.minimum(self.q_lens)[:, None] <= 0, 0)

    @cached_property
    def csr(self) -> Csr:
        """`page_table` in compressed rows."""
        assert self.spec.page_size
        table, counts = self.page_table, self._pages(self.kv_lens)
        indptr = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        known = self.meta.k.host
        entries = table.numel() if known is None else int((-(-known // self.spec.page_size)).sum())
        at = torch.arange(max(entries, 1), dtype=torch.int32, device=self.device)
        rows = (torch.searchsorted(indptr, at, right=True) - 1).clamp_(max=self.size - 1)
        indices = table[rows, (at - indptr[rows]).clamp_(0, table.shape[1] - 1)]
        return Csr(indptr, indices, self.kv_lens - (counts - 1).clamp_(min=0) * self.spec.page_size)

    @property
    def live(self) -> "Step":
        """This step without a graph plan's padding."""
        return self

    def read_back(self) -> None:
        """Bring every device value to the host, so that the checks see it."""
        for lengths in (self.meta.q, self.meta.k):
            if lengths is not None:
                lengths.read()
        for name in self.meta.indices:
            self.meta.read(name)

    def check_capacity(self) -> None:
        """Check the batch against its plan's limits, as far as the host knows it."""
        k, capacity = self.meta.k, self.capacity
        for what, got, limit, name in (
            ("sequences", self.size, capacity.seqs, "max_seqs"),
            ("tokens", self.tokens or 0, capacity.tokens, "max_tokens"),
            ("keys in a sequence", (k.bound or 0) if k.host is None else k.longest, capacity.kv_len, "max_kv_len"),
            ("queries in a sequence", self.max_q_len, self.spec.max_q_len or MAX_TOKENS, "max_q_len"),
        ):
            if got > limit:
                raise invalid("batch", f"{got:,} {what}", f"at most {limit:,} (the plan's {name})")

    def check_batch(self) -> None:
        """Check the batch against the spec and the device, as far as the host knows it."""
        meta, spec = self.meta, self.spec
        if (meta.kv, meta.layout) != (spec.kv, spec.layout):
            raise invalid("batch", f"a {meta.kv} one ({meta.layout})", f"the plan's {spec.kv} ({spec.layout})")
        for name, index in meta.on_device.items():
            if index.device != self.device:
                raise invalid(name, f"a tensor on {index.device}", f"one on {self.device}, or on the host")
        if "page_rows" in meta.on_device and (rows := meta.known("page_rows")) is not None:
            check_page_rows(rows, meta.indices["page_table"])
        if spec.page_size and meta.k.host is not None:
            if meta.table_width is not None:
                room = meta.table_width * spec.page_size
                if meta.k.longest > room:
                    check_range("kv_lens", meta.k.host, room, f"page_table's width times {spec.page_size}")
            elif (indptr := meta.known("kv_indptr")) is not None:
                check_range("kv_indptr", indptr, len(meta.indices["kv_indices"]), "the length of kv_indices")
                rooms = lengths_of("kv_indptr", indptr, from_zero=False) * spec.page_size
                check_range("kv_lens", meta.k.host, rooms, f"its pages in kv_indptr times {spec.page_size}")

    def check_tensors(self, q_rows: int, cache: CacheShape) -> None:
        """Check the batch against a call's tensors, as far as the host knows it."""
        meta, k = self.meta, self.meta.k
        if (self.tokens or 0) > q_rows:
            raise invalid("q", f"{q_rows} rows", f"at least the batch's {self.tokens} tokens")
        if meta.kv == "ragged":
            if k.total > cache.page_size:
                raise invalid("k", f"{cache.page_size} rows", f"at least the {k.total} of {k.name}")
        elif meta.kv == "padded":
            if self.size > cache.pages:
                raise invalid("k", f"{cache.pages} sequences", f"the {self.size} of kv_lens")
            room: int | np.ndarray = cache.page_size
            if (starts := meta.known("kv_starts")) is not None:
                check_range("kv_starts", starts, cache.page_size, "k's slots")
                room = cache.page_size - starts
            if k.host is not None:
                check_range("kv_lens", k.host, room, "k's slots from the sequence's start")
        elif "page_table" in meta.on_device and meta.known("page_table") is None:
            return
        elif (used := self._pages_in_use) is not None and used.size and used.view(np.uint64).max() >= cache.pages:
            name = "kv_indices" if meta.table_width is None else "page_table"
            page = used[used.view(np.uint64) >= cache.pages][0]
            raise invalid(name, f"page {page} among those in use", f"0 to {cache.pages - 1}, as k has {cache.pages}")

    @cached_property
    def _pages_in_use(self) -> np.ndarray | None:
        """The page numbers that some query reads, if the host can tell."""
        meta, page_size = self.meta, self.spec.page_size
        table, indptr, indices = meta.known("page_table"), meta.known("kv_indptr"), meta.known("kv_indices")
        if (table is None and (indptr is None or indices is None)) or meta.k.host is None or not page_size:
            return None
        mask, knows_q = self.spec.mask, self.tokens is not None
        if (hides_past := mask.hides_past) and not knows_q:
            return None
        counts = -(-meta.k.host // page_size)
        firsts: np.ndarray | int = 0
        if hides_past:
            firsts = mask.first_live_key(self.host_q_lens, meta.k.host) // page_size
            counts -= firsts
        if knows_q:
            counts = np.where(self.host_q_lens > 0, counts, 0)
        if table is not None:
            if "page_rows" in meta.indices:
                if (rows := meta.known("page_rows")) is None:
                    return None
                table = table[rows]
            indices, indptr = table.reshape(-1), np.arange(self.size + 1) * table.shape[1]
        assert indices is not None and indptr is not None
        starts = offsets(counts)
        pages = indices[np.arange(starts[-1]) + np.repeat(indptr[:-1] + firsts - starts[:-1], counts)]
        if self.shared_prefix and not hides_past:  # Otherwise the first entries may be unused, and hold anything.
            self._check_prefix(indices, indptr)
        return pages

    def _check_prefix(self, indices: np.ndarray, indptr: np.ndarray) -> None:
        assert self.spec.page_size
        rows = np.flatnonzero(self.host_kv_lens >= self.shared_prefix)
        if len(rows):
            pages = indices[indptr[rows, None] + np.arange(self.shared_prefix // self.spec.page_size)]
            if (differs := (pages != pages[0]).any(1)).any():
                got = f"{self.shared_prefix}, but sequences {rows[0]} and {rows[differs.argmax()]} differ there"
                raise invalid("shared_prefix", got, "the same first pages in every sequence")
