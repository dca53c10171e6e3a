"""Conversions between float32 and what a tensor stores, with the same bits on every target and in the interpreter.

FP8 is encoded with integer arithmetic: most targets lack an instruction for some of the four formats, and beside a
cache write's memory traffic the cost does not show.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attnhub.kernels.compat import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)  # The interpreter's bfloat16 casts neither round nor keep subnormals.


@dataclass(frozen=True)
class Format:
    """`unsigned_zero` formats have one zero, and their NaN is where -0 would be."""

    mantissa: int
    bias: int
    largest: float
    unsigned_zero: bool


FORMATS = {
    torch.float8_e4m3fn: Format(3, 7, 448.0, False),
    torch.float8_e5m2: Format(2, 15, 57344.0, False),
    torch.float8_e4m3fnuz: Format(3, 8, 240.0, True),
    torch.float8_e5m2fnuz: Format(2, 16, 57344.0, True),
}


@triton.jit
def encode_fp8(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """float32 as FP8 bytes: to the nearest even, saturating, and NaN kept."""
    dropped: tl.constexpr = 23 - F.mantissa
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(tl.abs(x), F.largest)
    size_bits = size.to(tl.int32, bitcast=True)
    rounded = size_bits + ((1 << (dropped - 1)) - 1) + ((size_bits >> dropped) & 1)
    normal = (rounded >> dropped) - ((127 - F.bias) << F.mantissa)
    # Adding a number whose last place is the format's smallest value rounds a subnormal into the low bits.
    subnormal = (size + 2.0 ** (dropped + 1 - F.bias)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(size_bits < ((128 - F.bias) << 23), subnormal, normal)
    signed = code | ((bits >> 24) & 0x80)
    if F.unsigned_zero:
        byte = tl.where(x != x, 0x80, tl.where(code == 0, 0, signed))
    else:
        byte = tl.where(x != x, signed | 0x7F, signed)
    return byte.to(tl.uint8)


@triton.jit
def to_float32(x: tl.tensor) -> tl.tensor:
    """A loaded float as float32."""
    if _INTERPRETED and x.dtype == tl.bfloat16:
        y = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        y = x.to(tl.float32)
    return y


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 as float16, bfloat16 or float32, to the nearest even."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        y = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        y = x.to(DTYPE)
    return y
