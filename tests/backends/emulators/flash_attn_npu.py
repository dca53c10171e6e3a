"""flash-attn-npu's FlashAttention 3 interface on Ascend 910B, in three releases.

`test_flash_attn_npu.py` compares the parameter lists with those in each release's source distribution.
"""

import torch

from tests.backends.emulators.common import (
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

# fmt: off


class FlashAttnNpuV3:
    """The module `flash_attn_npu_v3`: no window, softcap or packed keys, and an LSE of `[tokens, heads]`."""

    MODULE, VERSION = "flash_attn_npu_v3", "0.1.1"

    @native()
    def flash_attn_with_kvcache(
        self, q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
        max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
        causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
        scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
    ):
        refused = (rotary_cos, rotary_sin, rotary_seqlens, cache_leftpad, q_descale, k_descale, v_descale)
        check(all(x is None for x in refused) and not attention_chunk and not pack_gqa, "not supported on the NPU")
        if any(x is not None for x in (k, v)) or page_table is None or cu_seqlens_q is None:
            raise NotImplementedError("flash-attn-npu has this option, but the emulator does not")
        check(page_table.dtype == torch.int32 and page_table.stride(1) == 1, "page_table must have dtype int32")
        check_int32(cache_seqlens=cache_seqlens)
        check(k_cache.ndim == 4 and k_cache.shape[1] == 128, "only pages of 128 tokens are known to work")
        if scheduler_metadata is not None:
            made = self.get_scheduler_metadata(
                len(cache_seqlens), max_seqlen_q, 128 * page_table.shape[1], q.shape[1], k_cache.shape[2], q.shape[2],
                cache_seqlens, q.dtype, cu_seqlens_q=cu_seqlens_q, page_size=128, causal=causal,
                window_size=window_size, softcap=softcap, softmax_scale=softmax_scale,
            )
            check(getattr(scheduler_metadata, "made_for", None) == made.made_for, "metadata does not match this call")
            if not torch.equal(scheduler_metadata, made):
                raise MemoryFault("the schedule is for other lengths")
        keys, values = raw(k_cache), raw(v_cache, k_cache.shape)  # Every stride is derived from K's shape.
        sequences = [
            (read_pages(keys, pages, length), read_pages(values, pages, length))
            for pages, length in zip(raw(page_table), cache_seqlens.tolist(), strict=True)
        ]
        out, lse = self._forward(
            q, k_cache, v_cache, sequences, cu_seqlens_q, max_seqlen_q, softmax_scale, causal, window_size, softcap
        )
        if self.splits_wrongly(q, max_seqlen_q, int(cache_seqlens.max()), window_size[0]):
            out.fill_(torch.nan)
        return (out, lse, torch.tensor([]), torch.tensor([])) if return_softmax_lse else out

    def splits_wrongly(self, q, max_q, max_k, left):
        return False

    @native()
    def _forward(self, q, k, v, sequences, cu_seqlens_q, max_seqlen_q, scale, causal, window, cap):
        old = self.MODULE == FlashAttnNpuV3.MODULE
        check(not old or (tuple(window) == (-1, -1) and cap == 0.0), "window_size and softcap are not supported")
        check_half(q, k, v)
        check_int32(cu_seqlens_q=cu_seqlens_q)
        check(all(x.stride(-1) == 1 for x in (q, k, v)), "the last dimension must be contiguous")
        check(type(max_seqlen_q) is int, "max_seqlen_q must be provided if cu_seqlens_q is provided")
        check(sequences, "batch size must be positive")
        check(q.shape[2] <= 256 and q.shape[1] % k.shape[-2] == 0 and cap >= 0, "heads or softcap not supported")
        longest = max(len(keys) for keys, _ in sequences)
        left, right = (-1 if 0 < longest <= side else side for side in window)
        if causal:
            right = 0
        if left >= 0 or right > 0:  # In a band, an open side becomes the longest KV length.
            left, right = (longest if side < 0 else side for side in (left, right))
        bounds = [None if side < 0 else side for side in (left, right)]
        scale = q.shape[2] ** -0.5 if scale is None else scale
        adjust = (lambda scores, i, j: cap * (scores / cap).tanh()) if cap else None
        queries, out, lse = raw(q), torch.full_like(q, torch.nan), torch.full(q.shape[:2], torch.inf)
        for rows, (keys, values) in zip(spans(cu_seqlens_q.tolist(), len(q)), sequences, strict=True):
            result = flash(queries[rows], keys, values, len(keys), scale, *bounds, adjust, (0.0, torch.inf))
            out[rows], lse[rows] = result
        if old:
            return out, lse
        by_head = lse[: cu_seqlens_q[-1]].T.flatten()  # Heads lie as far apart as the sequences have queries.
        return out, torch.nn.functional.pad(by_head, (0, lse.numel() - len(by_head))).view(lse.T.shape)


class FlashAttnNpu3(FlashAttnNpuV3):
    """The module `flash_attn_npu_3`, whose LSE is `[heads, tokens]`."""

    MODULE, VERSION = "flash_attn_npu_3", "0.4.2.post1"

    @native()
    def get_scheduler_metadata(
        self, batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens,
        qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, cu_seqlens_k_new=None, cache_leftpad=None,
        page_size=None, max_seqlen_k_new=0, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0,
        num_splits=0, pack_gqa=None, sm_margin=0, softmax_scale=None,
    ):
        """A tensor that depends on the lengths, with the other arguments in an attribute that a copy lacks."""
        check_int32(cache_seqlens=cache_seqlens, cu_seqlens_q=cu_seqlens_q)
        schedule = torch.cat([cu_seqlens_q, cache_seqlens])
        sizes = (batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, qkv_dtype, page_size)
        schedule.made_for = (*sizes, causal, tuple(window_size), softcap, softmax_scale or headdim**-0.5)
        return schedule

    def flash_attn_varlen_func(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0, return_attn_probs=False,
    ):
        refused = (q_descale, k_descale, v_descale)
        check(all(x is None for x in refused) and not attention_chunk and not pack_gqa, "not supported on the NPU")
        if seqused_q is not None or seqused_k is not None:
            raise NotImplementedError("flash-attn-npu has this option, but the emulator does not")
        check(num_splits <= 1, "num_splits > 1 requires a paged cache")
        check_int32(cu_seqlens_k=cu_seqlens_k)
        keys, values = raw(k), raw(v, k.shape)
        sequences = [(keys[s], values[s]) for s in spans(cu_seqlens_k.tolist(), len(k))]
        check(all(len(x) <= max_seqlen_k for x, _ in sequences), "max_seqlen_k is below a sequence's length")
        out, lse = self._forward(
            q, k, v, sequences, cu_seqlens_q, max_seqlen_q, softmax_scale, causal, window_size, softcap
        )
        return (out, lse) if return_attn_probs else out


class FlashAttnNpu030(FlashAttnNpu3):
    """0.3.0, whose split decode its makers later withdrew under a window, and mended at head size 256."""

    VERSION = "0.3.0"

    def splits_wrongly(self, q, max_q, max_k, left):
        return max_q <= 16 and max_k >= 1024 and (0 <= left < max_k or q.shape[2] > 128)
# fmt: on
