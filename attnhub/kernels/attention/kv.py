"""Finds and loads a work item's keys and values, in any layout. Every address is clamped into the cache.

Gluon kernels can call the functions that find keys. The loads make tensors, so they are for plain Triton only.
"""

import triton
import triton.language as tl

from attnhub.kernels.attention.mask import KeyRange
from attnhub.kernels.attention.params import CacheStrides, Params
from attnhub.kernels.attention.rows import within
from attnhub.kernels.attention.work_list import WorkItem

# One result each: Triton 3.8 sends the second result of an inline assembly block through shared memory.
_UNZIP = "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $1, 0, 0x3120; mov.b32 {even, odd}, t;"
_EVEN_TO_FLOAT16 = tl.constexpr(_UNZIP + " cvt.rn.f16x2.e4m3x2 $0, even; }")
_ODD_TO_FLOAT16 = tl.constexpr(_UNZIP + " cvt.rn.f16x2.e4m3x2 $0, odd; }")


@triton.jit
def item_keys(item: WorkItem, params: Params, C: tl.constexpr) -> KeyRange:
    """The item's keys that lie inside the cache."""
    end = item.key_end
    if C.page_size == 0:
        exists = item.seq * (C.kv == "padded") < params.pages
        end = tl.where(exists, tl.minimum(end, params.page_size - item.base), 0)
    return KeyRange(start=item.key_start, end=end)


@triton.jit
def aligned(key: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Round down to the start of a vector or box of keys."""
    return key // C.key_align * C.key_align


@triton.jit
def tile_origin(key: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Round down to where a key tile may start."""
    return key // C.tile_align * C.tile_align


@triton.jit
def find_pages(
    item: WorkItem, keys: tl.tensor, wanted: tl.tensor, params: Params, page_map: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The page of each key. A number outside the cache becomes its last page."""
    if C.page_size == 0:
        pages = keys * 0 + item.seq * (C.kv == "padded")
    else:
        entries = page_map + item.base + (keys.to(tl.uint32) // C.page_size).to(tl.int32)
        pages = tl.load(entries, mask=wanted, other=0)
        pages = tl.minimum(pages.to(tl.uint32), (params.pages - 1).to(tl.uint32)).to(tl.int32)
    return pages


@triton.jit
def key_offsets(
    item: WorkItem, kv_head: tl.tensor, pages: tl.tensor, keys: tl.tensor, strides: CacheStrides, C: tl.constexpr
) -> tl.tensor:
    """Where each key's row starts, in 64 bits."""
    tokens = item.base + keys if C.page_size == 0 else (keys.to(tl.uint32) % C.page_size).to(tl.int32)
    head = kv_head.to(tl.int64) * strides.head
    return pages.to(tl.int64) * strides.page + tokens.to(tl.int64) * strides.token + head


@triton.jit
def _from_fp8(byte: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Convert FP8, exactly."""
    if C.native_fp8:
        value = byte.to(tl.float8e4nv if C.fp8 == "e4m3fn" else tl.float8e5, bitcast=True).to(tl.float16)
    else:
        # Put the bits in a float16's place, whose subnormals line up with FP8's, and correct the exponent's bias.
        bits = byte.to(tl.uint16)
        if C.fp8 == "e5m2":
            value = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        elif C.fp8 == "e5m2fnuz":  # Its top exponent holds numbers, not float16's infinities, so lower that one first.
            top = (bits & 0x7C) == 0x7C
            value = (tl.where(top, bits - 4, bits) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
            value = tl.where(byte == 0x80, float("nan"), tl.where(top, value, value * 0.5))
        else:
            value = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
            if C.fp8 == "e4m3fn":
                value = tl.where((byte & 0x7F) == 0x7F, float("nan"), value * 256.0)
            else:
                value = tl.where(byte == 0x80, float("nan"), value * 128.0)
    return value.to(C.mma_dtype)


@triton.jit
def load_fp8_pairs(starts: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """The even columns of e4m3 rows, and the odd ones, as float16.

    Loaded as 16-bit pairs, they reach the tensor cores by `ldmatrix`. As bytes, each would take a load of its own.
    """
    rows = starts.to(tl.pointer_type(tl.int16))
    pairs = tl.load(rows[:, None] + tl.arange(0, WIDTH // 2)[None, :], mask=wanted[:, None], other=0)
    even = tl.inline_asm_elementwise(_EVEN_TO_FLOAT16, "=r,r", [pairs], tl.float16, True, 2)
    return even, tl.inline_asm_elementwise(_ODD_TO_FLOAT16, "=r,r", [pairs], tl.float16, True, 2)


@triton.jit
def load_tile(
    starts: tl.tensor,
    strides: CacheStrides,
    wanted: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    X: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Keys by columns. `X` is the blocked layout's innermost size, or 0."""
    if X:
        across = (columns // X).to(tl.int64) * strides.block + (columns % X).to(tl.int64) * strides.dim
    else:
        across = columns.to(tl.int64) * strides.dim
    tile = tl.load(starts[:, None] + across[None, :], mask=within(wanted, columns, WIDTH, PADDED), other=0)
    if C.fp8 != "":
        tile = _from_fp8(tile, C)
    return tile


@triton.jit
def load_k(starts: tl.tensor, wanted: tl.tensor, params: Params, C: tl.constexpr) -> tuple:
    """K's columns in two parts: even and odd, or the first power of two and the rest, if there is any."""
    if C.fp8_pairs:
        k, rest = load_fp8_pairs(starts, wanted, C.head_dim)
    else:
        k = load_tile(starts, params.k, wanted, tl.arange(0, C.head_tile), C.head_dim, C.head_dim < C.head_tile, C.x, C)
        rest = k
        if C.head_rest:
            padded: tl.constexpr = C.head_dim < C.head_tile + C.head_rest
            columns = C.head_tile + tl.arange(0, C.head_rest)
            rest = load_tile(starts, params.k, wanted, columns, C.head_dim, padded, C.x, C)
    return k, rest
