"""torch-npu 2.13.0's fused attention on Ascend 910B: the TND layout, and decode in BSND and BNSD.

Calls pass through torch's own argument parser under the operator's schema, which `test_ascend.py` compares with the
wheel's. CANN's tiling code gives TND with equal head sizes and a 3-D cache a kernel of its own, whose limits are taken
from that code. Every other limit follows the operator's manual.
"""

import itertools
import types

import torch

from tests.backends.emulators.common import check, check_half, flash, read_pages, spans

VERSION = "2.13.0"

_OPTIONAL = """pse_shift atten_mask actual_seq_lengths actual_seq_lengths_kv dequant_scale1 quant_scale1 dequant_scale2
    quant_scale2 quant_offset2 antiquant_scale antiquant_offset key_antiquant_scale key_antiquant_offset
    value_antiquant_scale value_antiquant_offset block_table query_padding_size kv_padding_size key_shared_prefix
    value_shared_prefix actual_shared_prefix_len query_rope key_rope key_rope_antiquant_scale"""
_DEFAULTS = {
    "num_heads": 1,
    "scale": 1.0,
    "pre_tokens": 2**31 - 1,
    "next_tokens": 2**31 - 1,
    "input_layout": "BSH",
    "num_key_value_heads": 0,
    "sparse_mode": 0,
    "inner_precise": 0,
    "block_size": 0,
    "antiquant_mode": 0,
    "key_antiquant_mode": 0,
    "value_antiquant_mode": 0,
    "softmax_lse_flag": False,
}
_KEYWORDS = [
    *(f"{'SymInt[]' if name.startswith('actual') else 'Tensor'}? {name}=None" for name in _OPTIONAL.split()),
    *(f"{type(value).__name__} {name}={value!r}".replace("'", '"') for name, value in _DEFAULTS.items()),
]
SCHEMA = (
    f"npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, {', '.join(_KEYWORDS)})"
    " -> (Tensor, Tensor)"
)
_CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
_good_masks = {}  # By address. Each is kept alive, so that its address is not reused.


def _check_mask(mask):
    check(mask.dtype in (torch.bool, torch.int8, torch.uint8), "the mask must be bool, int8 or uint8")
    check(mask.ndim <= 4 and mask.squeeze().shape == (2048, 2048), "the mask must be 2048 by 2048")
    if (mask.data_ptr(), mask._version) not in _good_masks:
        check(torch.equal(mask.squeeze().bool(), _CAUSAL_MASK), "the mask must be 1 strictly above the diagonal")
        _good_masks[mask.data_ptr(), mask._version] = mask


def _paged(cache, kv_heads, block_size):
    """Either of the accepted forms as `[blocks, block_size, heads, D]`."""
    check(cache.ndim in (3, 4), "a paged cache has 3 or 4 dimensions")
    cache = cache.unflatten(2, (kv_heads, -1)) if cache.ndim == 3 else cache.transpose(1, 2)
    check(cache.shape[1] == block_size, "K and V must be consistent with the blockSize attribute")
    check(block_size % 16 == 0 and block_size <= 512, "blockSize must be a multiple of 16, up to 512")
    return cache


def _padded_decode(query, key, value, kv_lens, o):
    """BSND or BNSD with one query, for which the manual says that modes and windows are ignored."""
    if o.input_layout == "BNSD":
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if query.shape[1] != 1:
        raise NotImplementedError("torch_npu has this option, but the emulator does not")
    check(key.shape == value.shape and len(key) == len(query) <= len(kv_lens), "K and V do not match the batch")
    check((query.shape[2], *key.shape[2:]) == (o.num_heads, o.num_key_value_heads, query.shape[3]), "wrong heads")
    check(max(kv_lens) <= key.shape[1] <= 262_144, "KV_S must hold every sequence, and be at most 262144")
    results = [flash(q, k[:n], v[:n], n, o.scale) for q, k, v, n in zip(query, key, value, kv_lens, strict=False)]
    out, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    out = out.unsqueeze(o.input_layout.index("S"))
    return out, lse[..., None, None] if o.softmax_lse_flag else lse.new_empty(0)


def _with_rope(query, key, query_rope, key_rope, q_lens, paged, o):
    """Q and K of absorbed MLA, each joined to its rotary part."""
    check(query_rope is not None and key_rope is not None and paged, "MLA needs both ropes, and pages")
    check(query_rope.is_contiguous() and key_rope.is_contiguous(), "ropes that are not contiguous are not supported")
    check(query.shape[2] == key.shape[-1] == 512 and o.num_key_value_heads == 1, "MLA needs one KV head of 512")
    check((query_rope.shape, key_rope.shape) == ((*query.shape[:2], 64), (*key.shape[:-1], 64)), "a rope is 64 wide")
    check(o.num_heads in [2**n for n in range(8)], "MLA needs a power of two of heads, up to 128")
    check(max(q_lens) <= 16 and not o.softmax_lse_flag, "MLA takes 16 queries at most, and has no softmax_lse")
    return torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)


def _attention(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    query_rope=None,
    key_rope=None,
    **given,
):
    o = types.SimpleNamespace(**_DEFAULTS | given)
    if given.keys() - _DEFAULTS.keys() or o.input_layout not in ("TND", "BSND", "BNSD") or o.inner_precise:
        raise NotImplementedError("torch_npu has this option, but the emulator does not")
    kv_heads, mode = o.num_key_value_heads or o.num_heads, o.sparse_mode
    check_half(query, key, value)
    check(all(x.is_contiguous() for x in (query, key, value)), "tensors that are not contiguous are not supported")
    mla = query_rope is not None or key_rope is not None
    check(o.num_heads % kv_heads == 0 and (mla or o.num_heads // kv_heads <= 64), "the head group must be at most 64")
    if o.input_layout != "TND":
        return _padded_decode(query, key, value, actual_seq_lengths_kv, o)
    check(query.ndim == 3 and query.shape[1] == o.num_heads <= 256, "query must be [T, num_heads, D]")
    check(actual_seq_lengths and actual_seq_lengths_kv, "both lists of lengths are required")
    check(len(actual_seq_lengths) == len(actual_seq_lengths_kv) <= 4096, "the batch must be at most 4096")
    check(actual_seq_lengths[-1] == len(query), "T must equal the last of actual_seq_lengths")
    check(mode in (0, 3, 4) and (atten_mask is None) == (mode == 0), "modes 3 and 4, and only they, take a mask")
    if mode:
        _check_mask(atten_mask)
    check(mode != 4 or -o.next_tokens <= o.pre_tokens, "the nextTokens line must be above the preTokens line")
    q_lens = [b - a for a, b in itertools.pairwise([0, *actual_seq_lengths])]
    own_kernel = not mla and key.ndim == 3 and key.shape == value.shape
    if mla:
        query, key = _with_rope(query, key, query_rope, key_rope, q_lens, block_table is not None, o)
    if block_table is None:
        check(key.ndim == value.ndim == 3 and actual_seq_lengths_kv[-1] == len(key), "K and V must be [T, N, D]")
        sequences = [(key[s], value[s]) for s in spans([0, *actual_seq_lengths_kv], len(key))]
    else:
        key, value = (_paged(x, kv_heads, o.block_size) for x in (key, value))
        check(block_table.dtype == torch.int32 and block_table.is_contiguous(), "block_table must be int32")
        check(block_table.ndim == 2 and len(block_table) == len(actual_seq_lengths), "block_table must be [B, n]")
        blocks = sum(-(-length // o.block_size) for length in actual_seq_lengths_kv)
        check(blocks <= len(key), "the cache must have at least as many blocks as the sequences use together")
        sequences = [
            (read_pages(key, pages, length), read_pages(value, pages, length))
            for pages, length in zip(block_table, actual_seq_lengths_kv, strict=True)
        ]
    dim, value_dim = query.shape[2], value.shape[-1]
    check(key.shape[-2:] == (kv_heads, dim) and value.shape[:-1] == key.shape[:-1], "K and V do not match the query")
    documented = mla or (dim, value_dim) in ((128, 128), (192, 128), (192, 192))
    check(documented or (own_kernel and dim <= 256 and dim % 16 == 0), "head size not supported")
    left, right = {0: (None, None), 3: (None, 0), 4: (o.pre_tokens, o.next_tokens)}[mode]
    if not (own_kernel or mla) and max(q_lens) == 1:
        left = right = None
    results = [
        flash(query[rows], k, v, len(k), o.scale, left, right, empty=(torch.nan, torch.inf))
        for rows, (k, v) in zip(spans([0, *actual_seq_lengths], len(query)), sequences, strict=True)
    ]
    out, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    return out, lse[..., None] if o.softmax_lse_flag else lse.new_empty(0)


_library = torch.library.Library("emulated_npu", "DEF")
_library.define(SCHEMA)
_library.impl("npu_fused_infer_attention_score", _attention, "CPU")


class TorchNpu:
    """The module `torch_npu`."""

    def __init__(self, cann="9.0.0"):
        self.npu = types.SimpleNamespace(utils=types.SimpleNamespace(get_cann_version=lambda module="CANN": cann))
        self.npu_fused_infer_attention_score = torch.ops.emulated_npu.npu_fused_infer_attention_score
