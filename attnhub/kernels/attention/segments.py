"""With `batch_invariant`, where keys may be split: at every multiple of `size`, and of half that up to `2 * size`.

The four short segments spread a short sequence's decode, which is a chain of latencies, over more CTAs.
"""

import triton
import triton.language as tl


@triton.jit
def segment_of(key: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(2 * key // size, key // size + 2)


@triton.jit
def segment_start(segment: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.maximum(segment * (size // 2), (segment - 2) * size)


@triton.jit
def starts_segment(key: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`SIZE` is a power of two."""
    return key & tl.where(key < 2 * SIZE, SIZE // 2 - 1, SIZE - 1) == 0
