"""FlashInfer's wrappers on the CPU, with the checks, workspace needs and silent faults of 0.7.2."""

import types

import torch

from tests.backends.emulators.common import check, check_int32, flash, native, read_pages, spans

VERSION = "0.7.2.post1"
NUM_SMS = 132


def _tile(packed_rows, value_dim):
    return 128 if packed_rows > 64 and value_dim < 256 else 64 if packed_rows > 16 else 16


class _Prefill:
    def __init__(self, library, workspace, backend, graph_seqs=None):
        self._library, self._workspace, self._backend, self._graph_seqs = library, workspace, backend, graph_seqs
        self._table, self._most_rows = torch.empty(8 << 20, dtype=torch.uint8, device="meta"), None

    @native()
    def reset_workspace_buffer(self, float_workspace_buffer, int_workspace_buffer):
        check(self._most_rows is None or int_workspace_buffer is self._table, "a captured run reads the old work list")
        check(self._most_rows is None or float_workspace_buffer is self._workspace, "and the old workspace")
        self._workspace, self._table = float_workspace_buffer, int_workspace_buffer
        self._pin_memory_int_workspace_buffer = torch.zeros(1, dtype=torch.uint8)

    def _plan(self, qo_indptr, kv_indptr, kv_lens, page_size, options):
        check_int32(qo_indptr=qo_indptr, kv_indptr=kv_indptr)
        self._qo, self._kv, self._kv_lens = qo_indptr.tolist(), kv_indptr.tolist(), kv_lens
        self._options = o = options
        check(o.head_dim_qk % 64 == 0, "silently wrong for this head size")
        check(self._backend == "fa2" or o.kv_data_type == o.q_data_type, "fa3 has no kernel for this cache")
        size, rows, group = len(kv_lens), self._qo[-1], o.num_qo_heads // o.num_kv_heads
        if self._graph_seqs:
            self._most_rows = self._most_rows or rows
            check(size == self._graph_seqs and size <= self._most_rows >= rows, "the batch does not fit the graph")
        self._library.plans.append((self._backend, o))
        q_lens = qo_indptr.diff().long()
        if self._backend == "fa3":
            works = int((-(-q_lens // 128)).sum()) * (o.num_qo_heads if rows // 128 + size <= 4096 else 1)
            check(28 * works + 1024 <= len(self._table), "buffer overflow in the work list")
            return
        tile = _tile((self._most_rows - size + 1) * group if self._graph_seqs else rows * group // size, o.head_dim_vo)
        tiles, resident = -(-q_lens * group // tile), 2 * NUM_SMS // o.num_kv_heads
        works = int(tiles.sum())
        self._split = not o.disable_split_kv and bool(self._graph_seqs or o.fixed_split_size or 2 * works <= resident)
        if self._graph_seqs:
            works = max(resident, -(-self._most_rows * group // tile) + size - 1)
        elif self._split and o.fixed_split_size:
            works = int((tiles * -(-kv_indptr.diff().clamp(min=1) // o.fixed_split_size)).sum())
        elif self._split:
            works = resident
        partial = o.num_qo_heads * -(-works * tile // group) * (o.head_dim_vo + 1) * 4
        check(not self._split or partial <= len(self._workspace), "buffer overflow in the partial results")
        check(13 * works + 4 * (rows + size) <= len(self._table), "buffer overflow in the work list")

    @native()
    def _run(self, q, keys, out, lse, return_lse, scale):
        o = self._options
        check(len(q) == self._qo[-1], "q.shape[0] does not match qo_indptr[-1]")
        check(q.dtype == out.dtype == o.q_data_type and out.shape == (*q.shape[:2], o.head_dim_vo), "wrong q or out")
        check((lse is not None) == return_lse and out.is_contiguous(), "wrong lse or out")
        cap = o.logits_soft_cap
        for b, rows in enumerate(spans(self._qo, len(q))):
            if rows.stop == rows.start:
                continue
            count, (k, v), queries = self._kv_lens[b], keys(b), rows.stop - rows.start
            left, right = None if o.window_left < 0 else o.window_left, 0 if o.causal else None
            if self._backend == "fa2":
                first = 0 if left is None else max(0, count - queries - left)  # It reads exactly what the mask needs.
                k, v, count = k[first:count], v[first:count], count - first
                right = None if queries > count >= 16 else right  # An unsigned difference wraps, and the mask is lost.
                if self._split and left is not None and not o.causal and queries > 1:
                    v = v.float().index_fill(0, torch.arange(min(left + 16, count), count), 0)
            adjust = (lambda s, i, j: cap * torch.tanh(s / cap)) if cap else None
            out[rows], sums = flash(q[rows], k, v, count, o.sm_scale * scale, left, right, adjust)
            if return_lse:
                lse[rows] = sums / torch.log(torch.tensor(2.0))
        return (out, lse) if return_lse else out


def _options(
    *,
    num_qo_heads,
    num_kv_heads,
    head_dim_qk,
    head_dim_vo=None,
    causal=False,
    sm_scale=None,
    window_left=-1,
    logits_soft_cap=None,
    q_data_type=torch.float16,
    kv_data_type=None,
    fixed_split_size=None,
    disable_split_kv=False,
):
    return types.SimpleNamespace(**locals())


class _Ragged(_Prefill):
    def plan(self, qo_indptr, kv_indptr, **options):
        self._plan(qo_indptr, kv_indptr, kv_indptr.diff().tolist(), 1, _options(**options))

    def run(self, q, k, v, *, out=None, lse=None, return_lse=False):
        def keys(b):  # "fa3" loads whole tiles.
            return (x[self._kv[b] :][: -(-self._kv_lens[b] // 128) * 128] for x in (k, v))

        return self._run(q, keys, out, lse, return_lse, 1.0)


class _Pages(_Prefill):
    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, *, page_size, seq_lens, **rest
    ):
        check_int32(indices=paged_kv_indices, last_page_len=paged_kv_last_page_len, seq_lens=seq_lens)
        pages = paged_kv_indptr.diff()
        lengths = torch.where(pages > 0, (pages - 1) * page_size + paged_kv_last_page_len, 0)
        check(lengths.equal(seq_lens), "seq_lens disagrees with the pages")
        check(self._room is None or len(paged_kv_indices) <= self._room, "paged_kv_indices exceeds the buffer")
        self._indices = paged_kv_indices.clone()
        self._plan(qo_indptr, paged_kv_indptr, lengths.tolist(), page_size, _options(**rest))

    def run(self, q, paged_kv_cache, *, k_scale=None, out=None, lse=None, return_lse=False):
        caches = [x.unsqueeze(1) if x.ndim == 3 else x for x in paged_kv_cache]
        caches = [x.transpose(1, 2) if self._layout == "HND" else x for x in caches]
        if self._backend == "fa3":
            check(caches[0].stride() == caches[1].stride(), "K and V must have the same strides")
            check(self._options.window_left < 0, "silently wrong: the last tile of V is always the sequence's first")
        self._library.runs.append((self._backend, self._options, caches[0].stride() == caches[1].stride()))

        def keys(b):
            return (read_pages(x, self._indices[self._kv[b] : self._kv[b + 1]], self._kv_lens[b]) for x in caches)

        return self._run(q, keys, out, lse, return_lse, 1.0 if k_scale is None else k_scale)


class _Paged(_Pages):
    """The paged prefill wrapper."""


class _Decode(_Pages):
    """With tensor cores it plans and runs the "fa2" prefill kernel, for one query per sequence and no mask."""

    @native()
    def plan(self, indptr, indices, last_page_len, *, head_dim, page_size, seq_lens, **rest):
        check(not rest.keys() & {"causal", "head_dim_qk", "head_dim_vo"}, "unexpected keyword argument")
        queries, sizes = (
            torch.arange(len(indptr), dtype=torch.int32),
            {"head_dim_qk": head_dim, "head_dim_vo": head_dim},
        )
        super().plan(queries, indptr, indices, last_page_len, page_size=page_size, seq_lens=seq_lens, **sizes, **rest)


class _Mla:
    def __init__(self, float_workspace_buffer, use_cuda_graph=False, backend="auto", **buffers):
        check(len(float_workspace_buffer) >= 2 * NUM_SMS * 64 * (2 * 512 + 4), "buffer overflow")
        check(set(buffers) == ({"qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"} if use_cuda_graph else set()), "")
        self._buffers, self._clusters = buffers, None

    def plan(self, *, metadata, num_heads, page_size, causal, sm_scale, lse_mode="none", **sizes):
        check(set(sizes) == {"head_dim_ckv", "head_dim_kpe", "q_data_type", "kv_data_type"}, "missing arguments")
        qo_indptr, kv_indptr, indices, lengths = metadata
        check_int32(qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_indices=indices, kv_len_arr=lengths)
        check(kv_indptr.diff().equal(-(-lengths // page_size)), "page counts must equal ceil(kv_len_arr / page_size)")
        clusters = int(qo_indptr[-1]) * num_heads // len(lengths) > 64
        if self._buffers:
            check(len(lengths) == len(self._buffers["kv_len_arr"]), "the reserved buffers have another size")
            check(self._clusters in (None, clusters), "a captured run has another grid")
        self._clusters, self._metadata = clusters, [x.clone() for x in metadata]
        self._scale, self._right, self._lse = sm_scale, 0 if causal else None, lse_mode

    @native()
    def run(self, *, query, kv_cache, out, return_lse=False, return_lse_base_on_e=False):
        check(self._lse == ("basee" if return_lse_base_on_e else "base2" if return_lse else "none"), "LSE mode")
        check(kv_cache.ndim == 3 and query.shape[-1] == kv_cache.shape[-1] == 576, "wrong packed shapes")
        (qo_indptr, kv_indptr, indices, lengths), lse = self._metadata, torch.full(query.shape[:2], torch.nan)
        for b, rows in enumerate(spans(qo_indptr.tolist(), len(query))):
            if rows.stop > rows.start:
                k = read_pages(kv_cache[:, :, None], indices[kv_indptr[b] : kv_indptr[b + 1]], int(lengths[b]))
                out[rows], lse[rows] = flash(query[rows], k, k[..., :512], len(k), self._scale, None, self._right)
        return (out, lse) if return_lse else out


def _csr(qo_indptr, kv_indptr, kv_indices, kv_len_arr):
    return qo_indptr, kv_indptr, kv_indices, kv_len_arr


class FlashInfer:
    """The `flashinfer` module. `plans` and `runs` record the kernel and options of each."""

    mla = types.SimpleNamespace(BatchMLAPagedAttentionWrapper=_Mla, MLAPlanMetadata=types.SimpleNamespace(csr=_csr))

    def __init__(self):
        self.plans, self.runs = [], []

    def BatchPrefillWithRaggedKVCacheWrapper(self, float_workspace_buffer, backend="auto"):
        return _Ragged(self, float_workspace_buffer, backend)

    def BatchDecodeWithPagedKVCacheWrapper(self, float_workspace_buffer, kv_layout, *, use_tensor_cores, backend):
        check(use_tensor_cores, "the other kernel takes few head groups")
        wrapper = _Decode(self, float_workspace_buffer, backend)
        wrapper._layout, wrapper._room = kv_layout, None
        return wrapper

    def BatchPrefillWithPagedKVCacheWrapper(
        self,
        float_workspace_buffer,
        kv_layout="NHD",
        use_cuda_graph=False,
        qo_indptr_buf=None,
        paged_kv_indptr_buf=None,
        paged_kv_indices_buf=None,
        paged_kv_last_page_len_buf=None,
        backend="auto",
    ):
        wrapper = _Paged(self, float_workspace_buffer, backend, len(qo_indptr_buf) - 1 if use_cuda_graph else None)
        wrapper._layout, wrapper._room = kv_layout, len(paged_kv_indices_buf) if use_cuda_graph else None
        return wrapper
