"""A step at a graph plan's capacity, in buffers whose addresses never change."""

import numpy as np
import torch

from attnhub.core import hardware
from attnhub.core.metadata import offsets
from attnhub.core.step import Csr, PageMap, Step, cached_property


class GraphStep(Step):
    """Pads a step to `capacity.seqs` with empty sequences, and copies each tensor asked for into its fixed buffer.

    Capture freezes Python scalars, so sizes and bounds here are the plan's and say nothing about this batch.
    """

    def __init__(self, live: Step, buffers: dict[str, torch.Tensor]) -> None:
        super().__init__(live.meta, live.spec, live.device, live.capacity, live.queries)
        self._live, self._buffers = live, buffers
        self.size, self.shared_prefix, self.has_host_lens = live.capacity.seqs, 0, False
        self._width = -(-live.capacity.kv_len // (live.spec.page_size or 1))

    @property
    def live(self) -> Step:
        return self._live

    @property
    def max_q_len(self) -> int:
        return min(self.capacity.tokens, self.spec.max_q_len or self.capacity.tokens)

    @property
    def max_kv_len(self) -> int:
        return self.capacity.kv_len

    @property
    def tokens(self) -> None:
        return None

    @property
    def estimated_q_lens(self) -> None:
        return None

    @property
    def estimated_kv_lens(self) -> None:
        return None

    def _buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        if name not in self._buffers:
            with torch.inference_mode(False):
                self._buffers[name] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self._buffers[name]

    def _padded_lengths(self, name: str, values: torch.Tensor | None) -> torch.Tensor:
        buffer = self._buffer(name, self.size)
        if values is None:
            return buffer.zero_()
        if values.shape == buffer.shape:
            return buffer.copy_(values)
        buffer.zero_()[: values.shape[0]] = values
        return buffer

    def _padded_offsets(self, name: str, values: torch.Tensor) -> torch.Tensor:
        buffer = self._buffer(name, self.size + 1)
        if values.shape == buffer.shape:
            return buffer.copy_(values)
        buffer.copy_(values[-1:])[: values.shape[0]] = values
        return buffer

    def _padded_rows(self, name: str, rows: torch.Tensor | None) -> torch.Tensor | None:
        """A mask with `capacity.tokens` rows. Those after the batch's are 0, so no earlier step's are left."""
        if rows is None:
            return None
        buffer = self._buffer(name, self.capacity.tokens, *rows.shape[1:], dtype=rows.dtype)
        if len(rows) >= len(buffer):
            return buffer.copy_(rows[: len(buffer)])
        buffer.zero_()[: len(rows)] = rows
        return buffer

    @cached_property
    def key_ranges(self) -> torch.Tensor | None:
        return self._padded_rows("key_ranges", self._live.key_ranges)

    @cached_property
    def tree_mask(self) -> torch.Tensor | None:
        return self._padded_rows("tree_mask", self._live.tree_mask)

    @cached_property
    def _host_lengths(self) -> tuple[torch.Tensor, ...]:
        """`cu_seqlens_q` and `kv_lens`, padded on the host and sent in one copy. Empty for device lengths."""
        live, at = self._live, (self.size + 4) & -4
        if "lengths" not in self._buffers:
            with torch.inference_mode(False):
                both = self._buffer("lengths", at + self.size)
                self._buffers.update(cu_seqlens_q=both[: self.size + 1], kv_lens=both[at:])
        if not live.has_host_lens:
            return ()
        values = np.zeros(at + self.size, np.int32)
        values[:at], values[: live.size + 1] = live.max_tokens, offsets(live.host_q_lens)
        values[at : at + live.size] = live.host_kv_lens
        self._buffers["lengths"].copy_(live.stage(values), non_blocking=self._cuda)
        return self._buffers["cu_seqlens_q"], self._buffers["kv_lens"]

    @cached_property
    def cu_seqlens_q(self) -> torch.Tensor:
        return (
            self._host_lengths[0]
            if self._host_lengths
            else self._padded_offsets("cu_seqlens_q", self._live.cu_seqlens_q)
        )

    @cached_property
    def cu_seqlens_k(self) -> torch.Tensor:
        return self._padded_offsets("cu_seqlens_k", self._live.cu_seqlens_k)

    @cached_property
    def q_lens(self) -> torch.Tensor:
        return self._padded_lengths("q_lens", self._live.q_lens)

    @cached_property
    def kv_lens(self) -> torch.Tensor:
        return self._host_lengths[1] if self._host_lengths else self._padded_lengths("kv_lens", self._live.kv_lens)

    @cached_property
    def kv_starts(self) -> torch.Tensor:
        return self._padded_lengths("kv_starts", self._live.kv_starts)

    @cached_property
    def page_map(self) -> PageMap:
        """A copy that lasts as long as this step. Its address changes, so a captured kernel must be told it."""
        live = self._live.page_map
        if live.indptr is not None:
            return live._replace(indices=live.indices.clone())
        table = live.indices if live.extent <= self._width else live.indices[:, : self._width]
        if hardware.capturing(self.device):  # Every graph keeps its copy, so they all use one buffer.
            table = self._buffer("page_map", self.size * self._width)[: table.numel()].view(table.shape).copy_(table)
        else:
            table = table.clone(memory_format=torch.contiguous_format)
        return PageMap(indices=table, indptr=None, row_stride=table.stride(0), extent=table.shape[1])

    @cached_property
    def page_table(self) -> torch.Tensor:
        table, buffer = self._live.page_table, self._buffer("page_table", self.size, self._width)
        buffer[: len(table), : table.shape[1]] = table
        buffer[: len(table), table.shape[1] :] = table[:, -1:]
        return buffer

    @cached_property
    def csr(self) -> Csr:
        live, indices = self._live.csr, self._buffer("kv_indices", self.size * self._width)
        indices[: len(live.indices)] = live.indices
        return Csr(
            self._padded_offsets("kv_indptr", live.indptr),
            indices,
            self._padded_lengths("last_page_len", live.last_page_len),
        )
