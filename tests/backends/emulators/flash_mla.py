"""FlashMLA's two functions for Hopper on the CPU, with the checks and quirks of its source of 2026-04."""

import functools
import math

import torch

from tests.backends.emulators.common import HALF, MemoryFault, check, check_int32, flash, native, operators, read_pages

_DENSE = (
    "dense_decode_fwd(Tensor q, Tensor kcache, int head_size_v, Tensor seqlens_k, Tensor block_table, "
    "float softmax_scale, bool is_causal, "
)
_SPARSE = "sparse_prefill_fwd(Tensor q, Tensor kv, Tensor indices, float sm_scale, int d_v, "
SCHEMAS = {
    "vllm": (
        f"{_DENSE}Tensor(a)? tile_scheduler_metadata, Tensor(b)? num_splits, Tensor(c!)? out_) "
        "-> (Tensor(c!), Tensor, Tensor(a)?, Tensor(b)?)",
        f"{_SPARSE}Tensor? attn_sink, Tensor? topk_length, Tensor(a!)? out_) -> Tensor[]",
    ),
    "sglang-kernel": (
        f"{_DENSE}Tensor? tile_scheduler_metadata, Tensor? num_splits) -> (Tensor, Tensor, Tensor?, Tensor?)",
        f"{_SPARSE}Tensor? attn_sink=None, Tensor? topk_length=None) -> Tensor[]",
    ),
    "sgl-flash-mla": (
        f"{_DENSE}Tensor(a!)? tile_scheduler_metadata, Tensor(b!)? num_splits) "
        "-> (Tensor, Tensor, Tensor(a)?, Tensor(b)?)",
        f"{_SPARSE}Tensor? attn_sink=None, Tensor? topk_length=None, bool return_log2_stats=False, "
        "bool return_stats=True) -> Tensor?[]",
    ),
}


class Extension:
    """The module `flash_mla.cuda`, whose functions take no keywords."""

    @staticmethod
    @native()
    def dense_decode_fwd(q, cache, value_dim, lengths, table, scale, causal, schedule, splits, /):
        check(q.dtype in HALF and cache.dtype == q.dtype, "query and key must have the same dtype")
        check_int32(seqlens_k=lengths)
        check(table.dtype == torch.int32 and q.stride(-1) == cache.stride(-1) == table.stride(-1) == 1, "wrong layout")
        check(q.ndim == 4 and q.shape[3] == 576 and value_dim == 512, "Only head sizes 576 and 512 are supported")
        check(cache.shape[1:] == (64, 1, 576), "Currently page_block_size must be 64")
        check(len(q) == len(lengths) == len(table) > 0, "wrong number of sequences")
        depends_on = lengths.clone(), torch.tensor(q.shape[1:3]).int()
        if schedule is not None and not (schedule.equal(depends_on[0]) and splits.equal(depends_on[1])):
            raise MemoryFault("the schedule is for another call")
        results = []
        for queries, pages, count in zip(q, table, lengths.tolist(), strict=True):
            k = read_pages(cache, pages, max(count, 1))[:count]  # The first page is always loaded.
            results.append(
                flash(queries, k, k[..., :512], count, scale, None, 0 if causal else None, None, (0, math.inf))
            )
        out, lse = map(torch.stack, zip(*results, strict=True))
        return out, lse.transpose(1, 2).contiguous(), *depends_on

    @staticmethod
    @native()
    def sparse_prefill_fwd(q, kv, indices, scale, value_dim, sinks, counts, /):
        check(q.dtype == kv.dtype == torch.bfloat16 and indices.dtype == torch.int32, "wrong dtype")
        check(q.stride(-1) == kv.stride(-1) == indices.stride(-1) == 1, "must have contiguous last dimension")
        check(q.shape[1] in (64, 128), "Unsupported h_q")
        check(q.shape[2] in (512, 576) and value_dim == 512 and kv.shape[1:] == (1, q.shape[2]), "Invalid d_qk or d_v")
        check(indices.shape[:2] == (len(q), 1) and indices.shape[2] % 128 == 0, "topk % (2*B_TOPK) == 0")
        check(sinks is None or (sinks.dtype, sinks.shape) == (torch.float32, q.shape[1:2]), "wrong attn_sink")
        if counts is not None:
            check_int32(topk_length=counts)
        results = []
        for token, entries in enumerate(indices[:, 0]):
            count = len(entries) if counts is None else int(counts[token])
            if not 0 <= count <= len(entries):
                raise MemoryFault(f"{count} entries of {len(entries)}")
            entries = entries[:count]
            k = kv[entries[(entries >= 0) & (entries < len(kv))]]
            results.append(flash(q[token : token + 1], k, k[..., :512], len(k), scale, empty=(0, math.inf)))
        out, lse = map(torch.cat, zip(*results, strict=True))
        if sinks is not None:  # The LSE leaves it out.
            out = (out * torch.sigmoid(lse - sinks)[..., None]).to(q.dtype)
        return [out, torch.full_like(lse, torch.nan), lse]


def _dense(c):
    return Extension.dense_decode_fwd(*list(vars(c).values())[:9])


def _sparse(base, c):
    out, row_max, lse = Extension.sparse_prefill_fwd(*list(vars(c).values())[:7])
    return [out, row_max, lse / math.log(base)]


def build(distribution):
    """Its operator namespace. sglang-kernel's sparse LSE is in base 2."""
    dense, sparse = SCHEMAS[distribution]
    functions = {dense: _dense, sparse: functools.partial(_sparse, 2 if distribution == "sglang-kernel" else math.e)}
    return operators(f"mla_{distribution.replace('-', '_')}", functions)
