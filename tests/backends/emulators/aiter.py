"""amd-aiter 0.1.20. The parameter lists are that tag's; the one release on PyPI is too old to bind them to."""

import itertools
import types

import torch

from tests.backends.emulators.common import (
    TILE,
    MemoryFault,
    check,
    check_half,
    check_int32,
    flash,
    native,
    raw,
    read_pages,
    spans,
)

VERSION = "0.1.20"
# fmt: off


class Aiter:
    """The module `aiter` on `arch`, with its CK kernels compiled for one `softcap` function.

    `decode_builds` has the compile key of each decode kernel that was asked for.
    """

    def __init__(self, arch="gfx942", softcap="tanh"):
        self.arch, self.softcap, self.decode_builds = arch, softcap, set()
        self.core = types.SimpleNamespace(ENABLE_CK=True)

    def flash_attn_varlen_func(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0,
        softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0), bias=None, alibi_slopes=None,
        deterministic=False, return_lse=False, return_attn_probs=False, how_v3_bf16_cvt=1, block_table=None, out=None,
        cu_seqlens_q_padded=None, cu_seqlens_k_padded=None, sink_ptr=None,
    ):
        _not_emulated(min_seqlen_q, dropout_p, bias, return_attn_probs, block_table, *window_size[2:])
        _not_emulated(cu_seqlens_q_padded, cu_seqlens_k_padded)
        check_int32(cu_seqlens_k=cu_seqlens_k)
        check(k.ndim == v.ndim == 3 and cu_seqlens_k.shape == cu_seqlens_q.shape, "k, v or offsets of a wrong shape")
        assert return_lse or not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
        dims = (q.shape[-1], v.shape[-1])
        left, right = (-1 if side >= max_seqlen_k else side for side in window_size[:2])
        plain = alibi_slopes is None and not logits_soft_cap and left <= 0 and right <= 0
        assembly = self.arch != "gfx90a" and q.dtype == torch.bfloat16 and dims in ((128, 128), (192, 128)) and plain
        if assembly:
            check(left < 0, "invalid argument for fmha_v3_varlen_fwd")
            sink_ptr = None
        check(dims != (192, 128) or alibi_slopes is None, "invalid argument for fmha_fwd")
        if self.arch == "gfx950" and logits_soft_cap and causal and 64 < dims[0] <= 128:  # As AMD measured it.
            v = torch.full_like(v, torch.nan)
        sequences = ((k[s], v[s], s.stop - s.start) for s in spans(cu_seqlens_k.tolist(), len(k)))
        return self._ck(
            q, k, v, cu_seqlens_q, sequences, max_seqlen_q, max_seqlen_k, softmax_scale, logits_soft_cap, causal,
            (left, right), alibi_slopes, sink_ptr, return_lse, out, empty=(torch.nan, torch.nan),
        )

    def mha_batch_prefill_func(
        self, q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
        softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1), alibi_slopes=None,
        deterministic=False, return_lse=False, return_attn_probs=False, out=None, kv_last_page_lens=None,
        block_table=None, seqlen_k=None, q_descale=None, k_descale=None, v_descale=None, kv_block_descale=None,
        sink_ptr=None, sink_size=0,
    ):
        _not_emulated(dropout_p, return_attn_probs, block_table, seqlen_k, sink_size)
        _not_emulated(q_descale, k_descale, v_descale, kv_block_descale)
        check(k.ndim == v.ndim and k.ndim in (3, 4), "batch prefill requires 4D linear or 3D linear K/V")
        check(k.shape[1:3] == v.shape[1:3], "K/V linear layout must match page size and head count")
        for x in (k, v):
            for dim in range(x.ndim - 1):
                check(x.stride(dim) >= x.shape[dim + 1] * x.stride(dim + 1), f"K/V stride {dim} is too small")
                check(x.stride(dim) % 8 == 0, f"K/V stride {dim} must be a multiple of the vector size")
        if k.ndim == 3:
            k, v = k[:, None], v[:, None]
        page_size = k.shape[1]
        check(page_size in (1, 16, 1024), f"no matching kernel found. page_size={page_size}")
        check(self.arch != "gfx90a" or len(k) * k.stride(0) < 2**30, "CDNA3+ GPU is required")
        check_int32(kv_indptr=kv_indptr, kv_page_indices=kv_page_indices)
        check(kv_indptr.shape == cu_seqlens_q.shape, "kv_indptr must have shape (batch_size + 1)")
        check(page_size == 1 or kv_last_page_lens is not None, "must pass kv_last_page_lens")
        if kv_last_page_lens is not None and kv_last_page_lens.dtype != torch.int32:
            raise MemoryFault("kv_last_page_lens is read as int32")
        indptr = kv_indptr.tolist()
        if len(kv_page_indices) < indptr[-1] + 256:
            raise MemoryFault("kv_page_indices is read up to 256 entries past its last")

        def sequences():  # Whole tiles are fetched, through whatever entries follow the sequence's own.
            for b, (first, end) in enumerate(itertools.pairwise(indptr)):
                last = 1 if page_size == 1 else int(kv_last_page_lens[b])
                length = max(0, (end - first - 1) * page_size + last)
                count = -(-length // TILE) * TILE if cu_seqlens_q[b + 1] > cu_seqlens_q[b] else 0
                yield *(read_pages(x, kv_page_indices[first:], count) for x in (k, v)), length

        window = tuple(-1 if side >= max_seqlen_k else side for side in window_size)
        if max_seqlen_q > 1 or alibi_slopes is not None:  # The build is picked before a wide window is switched off.
            check(causal or window != (-1, -1) or tuple(window_size) == (-1, -1), "no matching kernel found")
        if self.arch == "gfx950":  # As AMD recorded them.
            if page_size == 1024 and max_seqlen_k > 1024:
                raise MemoryFault("a second page of 1024")
            if causal and not logits_soft_cap and str(torch.version.hip).startswith("7.2."):
                v = torch.full_like(v, torch.nan)
        return self._ck(
            q, k, v, cu_seqlens_q, sequences(), max_seqlen_q, max_seqlen_k, softmax_scale, logits_soft_cap, causal,
            window, alibi_slopes, sink_ptr, return_lse, out, empty=(0.0, -torch.inf),
        )

    @native()
    def _ck(
        self, q, k, v, cu_q, sequences, max_q, max_k, scale, cap, causal, window, slopes, sinks, return_lse, out, empty
    ):
        check_half(q, k, v)
        check_int32(cu_seqlens_q=cu_q)
        check(len(cu_q) > 1, "batch size must be positive")
        check(type(max_q) is type(max_k) is int, "the maxima must be ints")
        check(all(x.stride(-1) == 1 for x in (q, k, v)), "the last dimension must be contiguous")
        check(all(x.shape[-1] <= 256 and x.shape[-1] % 8 == 0 for x in (q, v)), "head size not supported")
        check(k.shape[-1] == q.shape[-1] and q.shape[1] % k.shape[-2] == 0, "k does not match q")
        check(not cap or slopes is None, "no matching kernel found: softcap with ALiBi")
        _check_slopes(slopes, q)
        shape = (*q.shape[:2], v.shape[-1])
        out = torch.full(shape, torch.nan, dtype=q.dtype) if out is None else out
        check(out.shape == shape and out.dtype == q.dtype and out.stride(-1) == 1, "out does not match")
        lse = torch.full((q.shape[1], len(q)), torch.nan)
        left, right = window
        if causal and not (max_q == 1 and slopes is None):
            right = 0
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        for rows, (keys, values, length) in zip(spans(cu_q.tolist(), len(q)), sequences, strict=True):
            shift = length - (rows.stop - rows.start)
            rows = slice(rows.start, min(rows.stop, rows.start + max_q))  # The grid ends at max_seqlen_q.

            def adjust(scores, i, j, shift=shift):
                if cap:
                    x = scores / cap
                    return cap * (x.tanh() if self.softcap == "tanh" else x / (1 + x.abs()))
                if slopes is None:
                    return scores
                if left < 0 and right == 0:  # Causal: the key's index stands in for the distance. In 16 bits.
                    return scores + slopes[:, None, None] * (j % 2**16)
                distance = (i + max(shift, 0)) % 2**16 - (j + max(-shift, 0)) % 2**16
                return scores - slopes[:, None, None] * distance.abs()

            bounds = (None if side < 0 else side for side in (left, right))
            result, total = flash(q[rows], keys, values, length, scale, *bounds, adjust, empty)
            if sinks is not None:
                result = result * torch.sigmoid(total - sinks)[..., None]
                total = total.logaddexp(sinks.float())
            out[rows], lse[:, rows] = result, total.T
        if max_k == 0:
            out.zero_()
            lse.fill_(torch.inf)
        return (out[...], lse) if return_lse else out[...]

    @native()
    def paged_attention_v1(
        self, out, workspace_buffer, query, key_cache, value_cache, scale, block_tables, cu_query_lens, context_lens,
        max_context_len, alibi_slopes, kv_cache_dtype, kv_cache_layout, logits_soft_cap, k_scale, v_scale,
        fp8_out_scale=None, partition_size=256, mtp=1, sliding_window=0,
    ):
        _not_emulated(cu_query_lens, fp8_out_scale, partition_size - 256, mtp - 1, kv_cache_dtype != "auto")
        check_half(query, key_cache, value_cache)
        check(type(scale) is type(logits_soft_cap) is float, "the scale and the cap must be floats")
        check(k_scale.dtype == v_scale.dtype == torch.float32, "k_scale and v_scale must be float32 tensors")
        _check_slopes(alibi_slopes, query)
        if {block_tables.dtype, context_lens.dtype} != {torch.int32}:
            raise MemoryFault("block_tables and context_lens are read as int32")
        keys, values = key_cache, raw(value_cache, key_cache.shape, key_cache.stride())
        if kv_cache_layout == "HND":
            keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        (size, width), (heads, dim), (page_size, kv_heads) = block_tables.shape, query.shape[1:], keys.shape[1:3]
        check(32 % page_size == 0 and dim % 64 == 0, "the kernel does not compile")
        check(width * page_size >= max_context_len, "block_tables.size(1) is too small")
        check(len(context_lens) == size, "context_lens.size(0) must match block_tables.size(0)")
        partitions = -(-max_context_len // 256)
        check(workspace_buffer.nbytes >= size * heads * partitions * (2 * dim + 8), "workspace_buffer is too small")
        if size > min(len(query), len(out)):
            raise MemoryFault("more sequences than rows of query")
        queries, outs = raw(query, (size, heads, dim), (query.stride(0), dim, 1)), raw(out, (size, heads, dim))
        group = heads // kv_heads
        passes = -(-group // 16)
        self.decode_builds.add((group, dim, -(-partitions // 64), page_size, sliding_window > 0, logits_soft_cap > 0))
        # A KV head's first query head is its index times the heads of one pass, not times the group.
        per_pass = group // passes
        written = (torch.arange(kv_heads)[:, None] * per_pass + torch.arange(per_pass * passes)).flatten()
        for b, (pages, length) in enumerate(zip(raw(block_tables), raw(context_lens).tolist(), strict=True)):
            if not 0 < length <= partitions * 256:
                raise MemoryFault(f"a context of {length} keys reads outside the workspace")

            def adjust(scores, i, j, length=length):
                if alibi_slopes is not None:
                    scores = scores + alibi_slopes[written, None, None] * (j - length + 1)
                if sliding_window > 0:
                    scores = scores.masked_fill(j < length - sliding_window, torch.finfo(torch.float32).min)
                return logits_soft_cap * (scores / logits_soft_cap).tanh() if logits_soft_cap > 0 else scores

            k, v = (read_pages(x, pages, -(-length // page_size) * page_size) for x in (keys, values))
            outs[b] = torch.nan
            outs[b, written] = flash(queries[b, None, written], k, v, length, scale, adjust=adjust)[0][0]
        return out
# fmt: on


def _not_emulated(*arguments):
    if any(x is not None and (isinstance(x, torch.Tensor) or x) for x in arguments):
        raise NotImplementedError("aiter has this option, but the emulator does not")


def _check_slopes(slopes, q):
    if slopes is not None and (slopes.dtype != torch.float32 or slopes.shape != q.shape[1:2] or slopes.stride(0) > 1):
        raise MemoryFault("alibi_slopes is read as dense float32, one per head")
