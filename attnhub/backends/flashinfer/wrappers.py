"""Drives FlashInfer's wrappers: one `plan` per step from host lengths, and one `run` per layer.

The decode wrapper's tensor-core mode launches the prefill wrapper's "fa2" kernel with less work on the host, so it
takes eager decode. Its other mode takes few GQA group sizes. `BatchAttention` is not used: it syncs the device at
every plan, and its offsets into the cache wrap at 2^32 elements (0.7.2).
"""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from attnhub.backends.base import Result, Setup
from attnhub.backends.common import caches
from attnhub.backends.common.workspace import Workspace
from attnhub.backends.flashinfer import schedule
from attnhub.backends.flashinfer.pages import Pages, page_indices
from attnhub.backends.flashinfer.schedule import HostLengths
from attnhub.core.errors import Unsupported
from attnhub.core.step import DECODE_QUERIES, Step, offsets
from attnhub.core.tensors import Extras

_LATENT = 512
_MAX_KEPT_WORK_LIST = 1 << 20  # Bytes. A longer one is kept only while steps need it, as a plan may then sit idle.


def num_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class _Wrapper:
    def __init__(self, library: ModuleType, setup: Setup) -> None:
        self._library, self._spec, self._device, self._capacity = library, setup.spec, setup.device, setup.capacity
        self._mask = setup.spec.mask
        self._gpu = schedule.Gpu(setup.hardware.sm, num_sms(setup.device))
        self._hopper = setup.hardware.sm == 90
        self._workspace = Workspace(setup.device, private=setup.capacity is not None)

    def expect(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Learn how a cache that `run` will get lies in memory."""

    def _new(self, size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)

    def _lengths(self, step: Step) -> HostLengths:
        q, kv = step.live.host_q_lens, step.live.host_kv_lens
        if not self._capacity:
            k = step.meta.k
            lengths = HostLengths(q=q, kv=kv, rows=step.max_tokens, keys=k.total, longest=k.longest)
            return schedule.separate_masked_rows(self._mask, lengths) if self._causal(step) else lengths
        # Fully masked rows need no care here: a graph plan's sequences have fewer queries than a Q tile.
        q, kv = (np.pad(lens, (0, step.size - len(lens))) for lens in (q, kv))
        if not q.any():  # A tensor with no rows has no address to capture.
            q[0], kv[:] = 1, 0
        return HostLengths.of(q, kv)

    def _causal(self, step: Step) -> bool:
        return step.max_q_len > 1 and self._spec.window[1] == 0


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
        # With split-KV, a window ends at the query even without a causal mask (0.7.2).
        self._splits = spec.num_splits is None and (left < 0 or right == 0)
        self._decodes = self._paged and spec.value_dim == spec.head_dim and not self._capacity
        self._wrappers: dict[str, Any] = {}
        self._work_list = self._new(16, torch.uint8)
        self._dummy = self._new(1, torch.uint8)
        self._decode_ready = False  # Whether the decode wrapper has this work list.
        self._step: Step | None = None
        self._rows = self._keys = 0

    def expect(self, k: torch.Tensor, v: torch.Tensor) -> None:
        if self._hopper and self._paged and k.stride() != v.stride():  # "fa3" finds V by K's offsets.
            self._hopper = False
            if self._step is not None:
                self.update(self._step)

    def _make(self, kernel: str) -> Any:
        if not self._paged:
            return self._library.BatchPrefillWithRaggedKVCacheWrapper(self._workspace.tensor, backend=kernel)
        if kernel == "decode":
            decode = self._library.BatchDecodeWithPagedKVCacheWrapper
            return decode(self._workspace.tensor, self._spec.layout, use_tensor_cores=True, backend="fa2")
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
        return wrapper(self._workspace.tensor, self._spec.layout, backend=kernel, **fixed)

    def update(self, step: Step) -> None:
        spec, lengths, self._step = self._spec, self._lengths(step), step
        self._rows, self._keys = lengths.rows, lengths.keys
        prompts = self._hopper and step.max_q_len > DECODE_QUERIES
        kernel = "fa3" if prompts and schedule.suits_hopper_kernel(spec, lengths, self._gpu) else "fa2"
        seqs, rows, split = len(lengths.q), self._rows, schedule.KvSplit(None, 0)
        if self._capacity:
            rows = max(step.max_tokens, seqs)
            split = schedule.KvSplit(None, schedule.graph_workspace_bytes(spec, seqs, rows, self._gpu))
        elif kernel == "fa2" and self._splits:
            split = schedule.split(spec, lengths, self._gpu)
        self._workspace.reserve(split.workspace)
        needed, held = (
            1 << schedule.work_list_bytes(spec, seqs, rows, split.workspace).bit_length(),
            len(self._work_list),
        )
        if held < needed or held > max(needed, _MAX_KEPT_WORK_LIST):
            self._work_list, self._decode_ready = self._new(needed, torch.uint8), False
        pages = Pages.of(lengths.kv, self._page_size)
        indices = self._indices(step.live, pages if lengths.kv is step.live.host_kv_lens else None)
        if kernel == "fa2" and self._decodes and step.uniform_q == 1:
            kernel = "decode"
        if kernel not in self._wrappers:
            self._wrappers[kernel] = self._make(kernel)
            if self._capacity:  # The wrapper's first `plan` sets its limit on rows.
                largest = HostLengths.of(np.diff(np.arange(seqs + 1) * rows // seqs), np.zeros(seqs, np.int64))
                self._plan(kernel, step, largest, Pages.of(largest.kv, self._page_size), indices, None)
        self._wrapper = self._wrappers[kernel]
        self._plan(kernel, step, lengths, pages, indices, split.pages)

    def _indices(self, step: Step, pages: Pages | None) -> torch.Tensor | None:
        if self._spec.page_size:
            return page_indices(step, pages)
        return torch.arange(self._keys, dtype=torch.int32, device=self._device) if self._paged else None

    def _plan(
        self,
        kernel: str,
        step: Step,
        lengths: HostLengths,
        pages: Pages,
        indices: torch.Tensor | None,
        split_pages: int | None,
    ) -> None:
        """Lengths go in as int32, which FlashInfer assumes without checking, staged so that its copies do not wait."""
        spec, wrapper = self._spec, self._wrappers[kernel]
        kv_indptr, last_page_len = step.stage(pages.indptr), step.stage(pages.last_page_len)
        options = {
            "num_qo_heads": spec.q_heads,
            "num_kv_heads": spec.kv_heads,
            "sm_scale": spec.softmax_scale,
            "window_left": spec.window[0],
            "logits_soft_cap": spec.softcap,
            "q_data_type": spec.dtype,
            "kv_data_type": spec.kv_dtype,
            "fixed_split_size": split_pages,
            "disable_split_kv": not self._splits,
        }
        paged = {"page_size": self._page_size, "seq_lens": step.stage(lengths.kv)}
        # `plan` copies its work list out of one pinned buffer without waiting, and the next `plan` overwrites that.
        if kernel == "decode":  # Its list is short, and CUDA reads a short one from pageable memory at once.
            if not self._decode_ready:
                wrapper.reset_workspace_buffer(self._workspace.tensor, self._work_list)
                wrapper._pin_memory_int_workspace_buffer = torch.empty_like(self._work_list, device="cpu")
                self._decode_ready = True
            wrapper.plan(kv_indptr, indices, last_page_len, head_dim=spec.head_dim, **paged, **options)
            return
        # This call gives it a new buffer. The dummy copy below makes torch's allocator hold that until it is read.
        wrapper.reset_workspace_buffer(self._workspace.tensor, self._work_list)
        qo_indptr = step.stage(offsets(lengths.q))
        options |= {"head_dim_qk": spec.head_dim, "head_dim_vo": spec.value_dim, "causal": self._causal(step)}
        if indices is None:
            wrapper.plan(qo_indptr, kv_indptr, **options)
        else:
            wrapper.plan(qo_indptr, kv_indptr, indices, last_page_len, **paged, **options)
        self._dummy.copy_(wrapper._pin_memory_int_workspace_buffer[:1], non_blocking=True)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if self._spec.return_lse else None
        self._workspace.bind()
        live_out, live_lse, rows = out, lse, self._rows
        if rows != q.shape[0]:  # q must have exactly the planned rows. A replay with more finds the same addresses.
            q, live_out, live_lse = q[:rows], out[:rows], None if lse is None else lse[:rows]
        if not self._paged:
            if k.shape[0] != self._keys:  # "fa3" loads whole tiles, and a NaN after the last key would get through.
                k, v = k[: self._keys], v[: self._keys]
            self._wrapper.run(q, k, v, out=live_out, lse=live_lse, return_lse=lse is not None)
            return out, lse
        k_scale = extras.k_scale
        if k_scale is not None and k_scale <= 0:
            raise Unsupported(f"flashinfer needs a positive k_scale, not {k_scale}. Use another backend")
        self._wrapper.run(q, (k, v), k_scale=k_scale, out=live_out, lse=live_lse, return_lse=lse is not None)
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
        # Two partial results per SM, each of 64 rows with a 16-bit output and a float32 LSE.
        self._workspace.reserve(2 * self._gpu.num_sms * 64 * (2 * _LATENT + 4) + 256)
        kernel = "fa3" if self._hopper else "fa2"
        self._wrapper = library.mla.BatchMLAPagedAttentionWrapper(self._workspace.tensor, backend=kernel, **fixed)

    def update(self, step: Step) -> None:
        spec, lengths = self._spec, self._lengths(step)
        assert spec.page_size
        pages = Pages.of(lengths.kv, spec.page_size)
        qo_indptr, kv_indptr, kv_lens = map(step.stage, (offsets(lengths.q), pages.indptr, lengths.kv))
        indices = page_indices(step.live)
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
        self._workspace.bind()
        lse = self._spec.return_lse
        cache = caches.as_nhd(k, self._spec.layout).squeeze(2)
        result = self._wrapper.run(query=q, kv_cache=cache, out=out, return_lse=lse, return_lse_base_on_e=lse)
        return out, result[1] if lse else None
