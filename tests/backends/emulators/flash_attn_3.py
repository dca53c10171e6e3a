"""FlashAttention 3's operators on the CPU: the original's, vLLM's (0.26 to 0.36) and sglang-kernel's (0.4.5)."""

import functools

import torch

from tests.backends.emulators.common import MemoryFault, check, check_int32, flash, native, operators, read_pages, spans
from tests.backends.emulators.flash_attn import capped, check_inputs, unwritten

_TILE = 128
_SIZES = (
    "get_scheduler_metadata(int batch_size, int max_seqlen_q, int max_seqlen_k, int num_heads, int num_heads_k, "
    "int headdim, int headdim_v, ScalarType qkv_dtype, Tensor seqused_k, "
)
_LENGTHS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cu_seqlens_k_new, Tensor? seqused_q, Tensor? leftpad_k, "
    "int? page_size, "
)
_OPTIONS = (
    "int max_seqlen_k_new=0, bool is_causal=False, int window_size_left=-1, int window_size_right=-1, "
    "int attention_chunk=0, bool has_softcap=False, int num_splits=0, bool? pack_gqa=None, int sm_margin=0) -> Tensor"
)
_METADATA = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cu_seqlens_k_new, Tensor? seqused_q, Tensor? seqused_k, "
    "int? max_seqlen_q, int? max_seqlen_k, Tensor? page_table, Tensor? kv_batch_idx, Tensor? leftpad_k, "
    "Tensor? rotary_cos, Tensor? rotary_sin, Tensor? seqlens_rotary, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, "
)
SCHEMAS = {
    "original": (
        "fwd(Tensor q, Tensor k, Tensor v, Tensor(k_new!)? k_new=None, Tensor(v_new!)? v_new=None, Tensor? q_v=None, "
        f"Tensor(out!)? out=None, {_METADATA.replace(',', '=None,')}float? softmax_scale=None, bool is_causal=False, "
        "int window_size_left=-1, int window_size_right=-1, int attention_chunk=0, float softcap=0.0, "
        "bool is_rotary_interleaved=False, Tensor? scheduler_metadata=None, int num_splits=0, bool? pack_gqa=None, "
        "int sm_margin=0) -> (Tensor(out!), Tensor, Tensor, Tensor)",
        _SIZES + _LENGTHS.replace(",", "=None,") + _OPTIONS,
    ),
    "vllm": (
        f"fwd(Tensor! q, Tensor k, Tensor v, Tensor? k_new, Tensor? v_new, Tensor? q_v, Tensor!? out, {_METADATA}"
        "float softmax_scale, bool is_causal, int window_size_left, int window_size_right, float softcap, "
        "bool is_rotary_interleaved, Tensor? scheduler_metadata, int num_splits, bool? pack_gqa, int sm_margin, "
        "Tensor? s_aux, int cp_world_size, int cp_rank, Tensor? cp_tot_seqused_k) -> Tensor[]",
        f"{_SIZES}{_LENGTHS}int max_seqlen_k_new, bool is_causal, int window_size_left, int window_size_right, "
        "bool has_softcap, int num_splits, bool? pack_gqa, int sm_margin) -> Tensor",
    ),
    "sglang": (
        f"fwd(Tensor q, Tensor k, Tensor v, Tensor? k_new, Tensor? v_new, Tensor? q_v, Tensor(a!)? out, {_METADATA}"
        "float? softmax_scale, bool is_causal, int window_size_left, int window_size_right, int attention_chunk, "
        "float softcap, bool is_rotary_interleaved, Tensor? scheduler_metadata, int num_splits, bool? pack_gqa, "
        "int sm_margin, Tensor? sinks, Tensor? sparse_mask_fine, bool only_qv) -> (Tensor(a!), Tensor, Tensor, Tensor)",
        _SIZES + _LENGTHS + _OPTIONS,
    ),
}


def build(fork="original", disabled=()):
    """The operator namespace of a build without the features in `disabled`, named as in its build flags."""
    forward, schedule = SCHEMAS[fork]
    functions = {forward: functools.partial(_forward, fork, disabled), schedule: _get_scheduler_metadata}
    return operators("_".join(("fa3", fork, *sorted(disabled))), functions)


@native()
def _schedule(c, *sizes):
    """In place of a schedule, everything that the real one depends on."""
    scalars = (c.max_seqlen_q, c.is_causal, c.window_size_left, c.window_size_right, c.num_splits, c.leftpad_k is None)
    return torch.cat((torch.tensor((*scalars, *sizes)).int(), c.cu_seqlens_q, c.seqused_k))


def _get_scheduler_metadata(c):
    check(c.max_seqlen_k_new == 0 and c.batch_size == len(c.seqused_k), "wrong number of keys or sequences")
    sizes = (c.max_seqlen_k, c.num_heads, c.num_heads_k, c.headdim, c.headdim_v, c.page_size, c.has_softcap)
    return _schedule(c, *sizes, c.qkv_dtype.itemsize)


def _check_fork(c, fork):
    """What the forks add, and the bound on KV lengths, which vLLM's finds in another way."""
    check(getattr(c, "cp_world_size", 1) == 1 and not getattr(c, "cp_rank", 0), "cp_tot_seqused_k must be provided")
    check(not getattr(c, "only_qv", False) and not getattr(c, "attention_chunk", 0), "not emulated")
    bound = c.k.shape[1] * (1 if c.page_table is None else c.page_table.shape[1])
    if c.cu_seqlens_k is not None or (fork == "vllm" and c.max_seqlen_k is not None):
        check(c.max_seqlen_k is not None, "max_seqlen_k must be provided if cu_seqlens_k is provided")
        padded = c.cu_seqlens_k is None and c.page_table is None
        check(not padded or bound == c.max_seqlen_k, "k must have shape (batch_size_k, seqlen_k, ...)")
        bound = c.max_seqlen_k
    if c.scheduler_metadata is not None:
        sizes = (bound, c.q.shape[1], c.k.shape[2], c.q.shape[2], c.v.shape[3], c.k.shape[1], c.softcap > 0)
        if not c.scheduler_metadata.equal(_schedule(c, *sizes, c.q.element_size())):
            raise MemoryFault("the schedule is for another call")


def _check_call(c, disabled):
    check_inputs(c.q, c.k, c.v)
    size, d, dv = len(c.cu_seqlens_q) - 1, c.q.shape[-1], c.v.shape[-1]
    names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "kv_batch_idx", "leftpad_k")
    indices = {name: getattr(c, name) for name in names if getattr(c, name) is not None}
    check_int32(**indices)
    check(all(len(x) == size + name.startswith("cu_") for name, x in indices.items()), "wrong number of sequences")
    check(c.max_seqlen_q is not None, "max_seqlen_q must be provided if cu_seqlens_q is provided")
    check(d == dv or (128 < d <= 192 and 96 < dv <= 128) or (d <= 64 and dv <= 512), "V headdim is different")
    check(c.q_v is None or (d <= 64 and dv >= 256), "q_v is only supported for head_size <= 64 and hdim_v >= 256")
    check(c.k.ndim == (4 if c.cu_seqlens_k is None else 3), "k has the wrong shape")
    check(
        c.cu_seqlens_k is None or c.page_table is None, "If cu_seqlens_k is passed in, then page table is not supported"
    )
    if c.cu_seqlens_k is None and c.kv_batch_idx is None:
        check(size == len(c.k if c.page_table is None else c.page_table), "batch_size must be equal to batch_size_k")
    check(c.out is None or c.out.shape == (*c.q.shape[:-1], dv), "out has the wrong shape")
    used = {
        "PAGEDKV": c.page_table is not None,
        "LOCAL": c.window_size_left >= 0 or c.window_size_right > 0,
        "SOFTCAP": c.softcap,
        "SPLIT": c.num_splits > 1,
        "FP16": c.q.dtype == torch.float16,
        "HDIM256": d > 192,
    }
    for flag in disabled:
        check(not used.get(flag), f"This flash attention build does not support {flag}.")


def _keys(c, b):
    """Sequence b's K and V as they are loaded, and its length. TMA takes whole tiles, up to the tensor's end."""
    start = 0 if c.leftpad_k is None else int(c.leftpad_k[b])
    count = int(c.cu_seqlens_k[b + 1] - c.cu_seqlens_k[b] if c.seqused_k is None else c.seqused_k[b]) - start
    whole = -(-count // _TILE) * _TILE
    if c.page_table is not None:
        tma = c.leftpad_k is None and c.k.shape[1] % _TILE == 0 and c.max_seqlen_q * c.q.shape[1] > _TILE * c.k.shape[2]
        return *(read_pages(x, c.page_table[b], start + (whole if tma else count))[start:] for x in (c.k, c.v)), count
    if c.cu_seqlens_k is not None:
        caches, start = (c.k, c.v), start + int(c.cu_seqlens_k[b])
    else:
        caches = tuple(x[b if c.kv_batch_idx is None else c.kv_batch_idx[b]] for x in (c.k, c.v))
    if count < 0 or start + count > len(caches[0]):
        raise MemoryFault(f"{count} keys from {start} of {len(caches[0])}")
    return *(x[start : start + whole] for x in caches), count


def _forward(fork, disabled, c):
    _check_fork(c, fork)
    if c.q.dtype == torch.float8_e4m3fn:
        check("FP8" not in disabled and c.k.dtype == c.v.dtype == c.q.dtype, "query and key must have the same dtype")
        c.q, c.k, c.v = (x.bfloat16() for x in (c.q, c.k, c.v))
    _check_call(c, disabled)
    out, lse = unwritten(c.q, c.v.shape[-1])
    out = out if c.out is None else c.out
    right = 0 if c.is_causal else c.window_size_right
    sides = [None if side < 0 else side for side in (c.window_size_left, right)]
    for b, rows in enumerate(spans(c.cu_seqlens_q.tolist(), len(c.q))):
        if rows.stop > rows.start:
            q, (k, v, count) = c.q[rows], _keys(c, b)
            if c.q_v is not None:
                q, k = torch.cat((q, c.q_v[rows]), -1), torch.cat((k, v), -1)
            out[rows], lse[rows] = flash(q, k, v, count, c.softmax_scale, *sides, capped(c.softcap))
            lse[rows] = lse[rows].masked_fill(q.isnan().any(-1), -torch.inf)
            if c.num_splits != 1 and count > 1024:  # Combining skips a split whose LSE is -inf.
                out[rows] = out[rows].masked_fill(q.isnan().any(-1, keepdim=True), 0)
    return out, lse.T.contiguous(), torch.empty(0), torch.empty(0)
