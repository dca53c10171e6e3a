"""A batch as backends see it: every form of its metadata, each converted once and only when asked for."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from attnhub.core import hardware, step_checks, token_masks
from attnhub.core.metadata import Lengths, Metadata, offsets
from attnhub.core.spec import MAX_INDEX, MAX_KV_LEN, MAX_SEQS, MAX_TOKENS, Spec
from attnhub.core.values import power_of_two

# The bounds of `Step.kind`. Saved timings are keyed by kind, so changing one changes what they mean.
DECODE_QUERIES = 8  # Up to this many queries per sequence (draft tokens), a batch is memory-bound like plain decode.
LARGE_KEYS, LARGE_TOKENS = 32_768, 8_192  # From either of these on, a batch fills a large GPU.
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


def seqs_bound(size: int) -> int:
    """A batch's size rounded up to 2^n - 1, the form of a grid's limit (65,535), so that choices can be cached."""
    return (1 << max(size.bit_length(), 7)) - 1


class Step:
    """One batch, for one spec on one device.

    Attributes that are tensors are on the device, int32 but for `tree_mask`, and never synchronise. Those named
    `host_*` are int64 NumPy arrays, and read device values back, once per batch. A backend reads what it needs in
    `update`.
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
        if self.max_q_len <= DECODE_QUERIES:
            phase, large = "decode", keys >= LARGE_KEYS
        else:
            q_lens = self.estimated_q_lens
            phase = "mixed" if q_lens is not None and (q_lens == 1).any() else "prefill"
            large = self.max_tokens >= LARGE_TOKENS or keys >= LARGE_KEYS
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

    @property
    def host_key_ranges(self) -> np.ndarray | None:
        return self.meta.read("key_ranges") if self.spec.key_ranges else None

    @property
    def host_tree_mask(self) -> np.ndarray | None:
        return self.meta.read("tree_mask") if self.spec.tree_mask else None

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
    def key_ranges(self) -> torch.Tensor | None:
        """`[rows, 2]`, contiguous and 8-byte aligned, for the same rows of q. The values are not clamped.

        With lengths on the device, a token may lie past the last row. It then sees no key.
        """
        ranges = self.meta.indices.get("key_ranges")
        if isinstance(ranges, torch.Tensor) and ranges.dtype == torch.int64:
            ranges = ranges.clamp(-MAX_INDEX, MAX_INDEX)
        if ranges is None:
            return None
        ranges = self.upload(ranges)
        return ranges.clone() if ranges.data_ptr() % 8 else ranges

    @cached_property
    def tree_mask(self) -> torch.Tensor | None:
        """int64 `[rows]` and contiguous, for the same rows of q. New keys from the 65th on are not seen."""
        bits = self.meta.indices.get("tree_mask")
        if isinstance(bits, np.ndarray):
            return self.upload_int64(bits)
        return None if bits is None else bits.contiguous()

    def upload_int64(self, values: np.ndarray) -> torch.Tensor:
        """`upload` for a contiguous row of int64 that must keep all its bits."""
        if not len(values):
            return torch.empty(0, dtype=torch.int64, device=self.device)
        return self.upload(values.view(np.int32)).view(torch.int64)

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

        An entry past a sequence's last live key or before its first repeats the nearest one in use, so a kernel
        that reads too far finds live data. A sequence with no live key or no query has page 0.
        """
        assert self.spec.page_size
        width = max(1, -(-self.max_kv_len // self.spec.page_size))
        indices, indptr, _, extent = self.page_map
        if not extent:
            return torch.zeros(self.size, width, dtype=torch.int32, device=self.device)
        columns = torch.arange(width, device=self.device).expand(self.size, -1)
        end = self.kv_lens
        if self.spec.key_ranges:
            first, end = token_masks.live_keys(self)
            columns = columns.maximum((first // self.spec.page_size)[:, None])
        elif (mask := self.spec.mask).hides_past:
            columns = columns.maximum((mask.first_key(end - self.q_lens) // self.spec.page_size)[:, None])
        columns = columns.minimum(self._pages(end)[:, None] - 1)
        if indptr is None:
            table = indices.gather(1, columns.clamp(0, extent - 1))
        else:
            table = indices[(columns + indptr[:-1, None]).clamp(0, extent - 1)]
        return table.masked_fill_(end.minimum(self.q_lens)[:, None] <= 0, 0)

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

    check_capacity = step_checks.check_capacity
    check_batch = step_checks.check_batch
    check_tensors = step_checks.check_tensors

    @cached_property
    def _pages_in_use(self) -> np.ndarray | None:
        return step_checks.pages_in_use(self)
