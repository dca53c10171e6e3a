"""Drives FlashInfer's wrappers: one `plan` a step from host lengths, and one `run` a layer.

The decode wrapper's tensor-core mode launches the prefill wrapper's "fa2" kernel with less work on the host, so it
takes eager decode. Its other mode takes few head groups. `BatchAttention` is not used. It waits for the whole device at
every plan, and its offsets into the cache wrap at 2^32 elements (0.7.2).
"""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common import caches
from attnhub.backends.flashinfer import schedule
from attnhub.backends.flashinfer.schedule import Lengths
from attnhub.core.errors import Unsupported
from attnhub.core.step import Step, offsets
from attnhub.core.tensors import Extras

_LATENT = 512


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class _Wrapper:
    def __init__(self, library: ModuleType, setup: Setup) -> None:
        self._library, self._spec, self._device, self._capacity = library, setup.spec, setup.device, setup.capacity
        self._gpu = schedule.Gpu(setup.hardware.sm, multiprocessors(setup.device))
        self._hopper = setup.hardware.sm == 90

    def expect(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Learn how a cache that `run` will get lies in memory."""

    def _new(self, size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)

    def _on_host(self, *columns: np.ndarray) -> tuple[torch.Tensor, ...]:
        """As int32, which FlashInfer assumes without checking, and pinned, so that its copies wait for nothing."""
        sizes = [len(column) for column in columns]
        staged = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=self._device.type == "cuda")
        np.concatenate(columns, out=staged.numpy(), casting="unsafe")
        return staged.split(sizes)

    def _lengths(self, step: Step) -> Lengths:
        q, kv = step.live.host_q_lens, step.live.host_kv_lens
        if not self._capacity:
            return schedule.without_blind_queries(Lengths(q, kv)) if self._causal(step) else Lengths(q, kv)
        # Blind queries need no care here: their sequences are shorter than a tile.
        q, kv = (np.pad(lens, (0, step.size - len(lens))) for lens in (q, kv))
        if not q.any():  # A tensor with no rows has no address to capture.
            q[0], kv[:] = 1, 0
        return Lengths(q, kv)

    def _causal(self, step: Step) -> bool:
        return self._spec.window[1] == 0 and step.max_q_len > 1


class Prefill(_Wrapper):
    """The packed, paged and decode wrappers, over the "fa2" kernel and Hopper's "fa3"."""

    def __init__(self, library: ModuleType, setup: Setup) -> None:
        super().__init__(library, setup)
        spec = self._spec
        # The packed wrapper drops `k_scale` and `v_scale` for some caches, so those keys go in as pages of one token.
        self._paged = spec.kv == "paged" or "float_scales" in setup.row.features
        self._page_size = spec.page_size or 1
        left, right = spec.window
        # Over pages and under a window, "fa3" loads the wrong tile of V (0.7.2).
        windows = left < 0 or (right == 0 and not self._paged)
        sizes = spec.head_dim <= 256 and not (self._paged and spec.value_dim != spec.head_dim)
        self._hopper = self._hopper and windows and sizes and spec.kv_dtype == spec.dtype and not self._capacity
        # Split keys end where a causal window would, even if the mask goes on (0.7.2).
        self._splits = spec.num_splits is None and (left < 0 or right == 0)
        self._decodes = self._paged and spec.value_dim == spec.head_dim and not self._capacity
        self._wrappers: dict[str, Any] = {}
        self._scratch, self._table = self._new(16, torch.uint8), self._new(16, torch.uint8)
        self._sink = self._new(1, torch.uint8)
        self._step: Step | None = None
        self._rows = self._keys = 0

    def expect(self, k: torch.Tensor, v: torch.Tensor) -> None:
        if self._hopper and self._paged and k.stride() != v.stride():  # "fa3" finds V by K's offsets.
            self._hopper = False
            if self._step is not None:
                self.update(self._step)

    def _make(self, kernel: str) -> Any:
        if not self._paged:
            return self._library.BatchPrefillWithRaggedKVCacheWrapper(self._scratch, backend=kernel)
        if kernel == "decode":
            decode = self._library.BatchDecodeWithPagedKVCacheWrapper
            return decode(self._scratch, self._spec.layout, use_tensor_cores=True, backend="fa2")
        fixed = {}
        if capacity := self._capacity:
            fixed = {
                "use_cuda_graph": True,
                "qo_indptr_buf": self._new(capacity.seqs + 1),
                "paged_kv_indptr_buf": self._new(capacity.seqs + 1),
                "paged_kv_indices_buf": self._new(capacity.seqs * -(-capacity.kv_len // self._page_size)),
                "paged_kv_last_page_len_buf": self._new(capacity.seqs),
            }
        wrapper = self._library.BatchPrefillWithPagedKVCacheWrapper
        return wrapper(self._scratch, self._spec.layout, backend=kernel, **fixed)

    def update(self, step: Step) -> None:
        spec, lengths, self._step = self._spec, self._lengths(step), step
        self._rows, self._keys = int(lengths.q.sum()), int(lengths.kv.sum())
        kernel = "fa3" if self._hopper and schedule.suits_hopper_kernel(spec, lengths, self._gpu) else "fa2"
        seqs, rows, split = len(lengths.q), self._rows, schedule.Split(None, 0)
        if self._capacity:
            rows = max(step.max_tokens, seqs)
            split = schedule.Split(None, schedule.graph_scratch(spec, seqs, rows, self._gpu))
        elif kernel == "fa2" and self._splits:
            split = schedule.split(spec, lengths, self._gpu)
        if len(self._scratch) < split.scratch:
            self._scratch = self._new(split.scratch, torch.uint8)
        if len(self._table) < (table := schedule.table_bytes(spec, seqs, rows, split.scratch)):
            self._table = self._new(1 << table.bit_length(), torch.uint8)
        indices = self._indices(step.live)
        if kernel == "fa2" and self._decodes and step.uniform_q == 1:
            kernel = "decode"
        if kernel not in self._wrappers:
            self._wrappers[kernel] = self._make(kernel)
            if self._capacity:  # The first plan fixes the most rows that any may have.
                widest = Lengths(np.diff(np.arange(seqs + 1) * rows // seqs), np.zeros(seqs, np.int64))
                self._plan(kernel, widest, indices, self._causal(step), None)
        self._wrapper = self._wrappers[kernel]
        self._plan(kernel, lengths, indices, self._causal(step), split.pages)

    def _indices(self, step: Step) -> torch.Tensor | None:
        if self._spec.page_size:
            return step.csr.indices if step.size else self._new(0)
        return torch.arange(self._keys, dtype=torch.int32, device=self._device) if self._paged else None

    def _plan(
        self, kernel: str, lengths: Lengths, indices: torch.Tensor | None, causal: bool, chunk: int | None
    ) -> None:
        spec, wrapper, pages = self._spec, self._wrappers[kernel], -(-lengths.kv // self._page_size)
        last = lengths.kv - np.maximum(pages - 1, 0) * self._page_size
        qo_indptr, kv_indptr, last_page_len, kv_lens = self._on_host(
            offsets(lengths.q), offsets(pages), last, lengths.kv
        )
        options = {
            "num_qo_heads": spec.q_heads,
            "num_kv_heads": spec.kv_heads,
            "sm_scale": spec.softmax_scale,
            "window_left": spec.window[0],
            "logits_soft_cap": spec.softcap,
            "q_data_type": spec.dtype,
            "kv_data_type": spec.kv_dtype,
            "fixed_split_size": chunk,
            "disable_split_kv": not self._splits,
        }
        # `plan` copies its work list out of one pinned buffer without waiting, and the next `plan` overwrites that.
        # This call gives it a new buffer, and the copy at the end has torch's allocator keep it until it has been read.
        wrapper.reset_workspace_buffer(self._scratch, self._table)
        prefill = {"head_dim_qk": spec.head_dim, "head_dim_vo": spec.value_dim, "causal": causal}
        paged = {"page_size": self._page_size, "seq_lens": kv_lens}
        if indices is None:
            wrapper.plan(qo_indptr, kv_indptr, **prefill, **options)
        elif kernel == "decode":
            wrapper.plan(kv_indptr, indices, last_page_len, head_dim=spec.head_dim, **paged, **options)
        else:
            wrapper.plan(qo_indptr, kv_indptr, indices, last_page_len, **prefill, **paged, **options)
        self._sink.copy_(wrapper._pin_memory_int_workspace_buffer[:1], non_blocking=True)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if self._spec.return_lse else None
        head, head_lse, rows = out, lse, self._rows
        if rows != q.shape[0]:  # It insists on the planned rows. A replay with more of them uses the same addresses.
            q, head, head_lse = q[:rows], out[:rows], None if lse is None else lse[:rows]
        if not self._paged:
            if k.shape[0] != self._keys:  # "fa3" loads whole tiles, and a NaN after the last key would get through.
                k, v = k[: self._keys], v[: self._keys]
            self._wrapper.run(q, k, v, out=head, lse=head_lse, return_lse=lse is not None)
            return out, lse
        k_scale = extras.k_scale
        if k_scale is not None and k_scale <= 0:
            raise Unsupported(f"flashinfer needs a positive k_scale, not {k_scale}. Use another backend")
        self._wrapper.run(q, (k, v), k_scale=k_scale, out=head, lse=head_lse, return_lse=lse is not None)
        if extras.v_scale not in (None, 1):  # Its own multiplication would cover only the rows live at capture.
            out.mul_(extras.v_scale)
        return out, lse


class Latent(_Wrapper):
    """The MLA wrapper: V is the first 512 columns of K."""

    def __init__(self, library: ModuleType, setup: Setup) -> None:
        super().__init__(library, setup)
        fixed = {}
        if capacity := self._capacity:
            fixed = {
                "use_cuda_graph": True,
                "qo_indptr": self._new(capacity.seqs + 1),
                "kv_indptr": self._new(capacity.seqs + 1),
                "kv_indices": self._new(capacity.seqs * -(-capacity.kv_len // (self._spec.page_size or 1))),
                "kv_len_arr": self._new(capacity.seqs),
            }
        scratch = self._new(2 * self._gpu.multiprocessors * 64 * (2 * _LATENT + 4) + 256, torch.uint8)
        kernel = "fa3" if self._hopper else "fa2"
        self._wrapper = library.mla.BatchMLAPagedAttentionWrapper(scratch, backend=kernel, **fixed)

    def update(self, step: Step) -> None:
        spec, lengths = self._spec, self._lengths(step)
        assert spec.page_size
        pages = -(-lengths.kv // spec.page_size)
        qo_indptr, kv_indptr, kv_lens = self._on_host(offsets(lengths.q), offsets(pages), lengths.kv)
        indices = step.live.csr.indices if step.live.size else self._new(0)
        self._wrapper.plan(
            metadata=self._library.mla.MLAPlanMetadata.csr(qo_indptr, kv_indptr, indices, kv_lens),
            num_heads=spec.q_heads,
            head_dim_ckv=_LATENT,
            head_dim_kpe=spec.head_dim - _LATENT,
            page_size=spec.page_size,
            causal=self._causal(step),
            sm_scale=spec.softmax_scale,
            q_data_type=spec.dtype,
            kv_data_type=spec.dtype,
            lse_mode="basee" if spec.return_lse else "none",
        )

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        lse = self._spec.return_lse
        cache = caches.as_nhd(k, self._spec.layout).squeeze(2)
        result = self._wrapper.run(query=q, kv_cache=cache, out=out, return_lse=lse, return_lse_base_on_e=lse)
        return out, result[1] if lse else None
