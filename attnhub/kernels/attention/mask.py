"""Which keys a query sees, for the scheduler and the kernels. They take the host's `Mask` as an argument.

`first_key` and `end_key` are the whole rule of the spec's masks. A tile's bounds follow from them, since neither falls
as the position grows. A batch's `key_ranges` and `tree_mask` have no such order, so they are read token by token.
Nothing here makes a tensor from scratch, so Gluon kernels, whose tensors carry layouts, can call it too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.core.mask import NO_BOUND, Mask

FAR = tl.constexpr(NO_BOUND)


class KeyRange(NamedTuple):
    """Keys `start` to `end - 1`, in absolute positions: scalars for a tile, or one for each row."""

    start: Any
    end: Any


@triton.jit
def specialised(mask: Mask, C: tl.constexpr) -> Mask:
    """`mask` with a constant for each part that the spec does not use, so that its code is left out."""
    return Mask(left=mask.left, right=mask.right, chunk=mask.chunk if C.chunked else 0)


@triton.jit
def _chunk_start(mask: Mask, position: tl.tensor) -> tl.tensor:
    """Triton's division rounds towards 0, so every negative position is put in the chunk that ends at key 0."""
    return tl.where(position < 0, -mask.chunk, position // mask.chunk * mask.chunk)


@triton.jit
def first_key(mask: Mask, position: tl.tensor) -> tl.tensor:
    first = position - mask.left
    if mask.chunk > 0:
        first = tl.maximum(first, _chunk_start(mask, position))
    return first


@triton.jit
def end_key(mask: Mask, position: tl.tensor) -> tl.tensor:
    end = position + mask.right + 1
    if mask.chunk > 0:
        end = tl.minimum(end, _chunk_start(mask, position) + mask.chunk)
    return end


@triton.jit
def seen_by_any(mask: Mask, first_position: tl.tensor, last_position: tl.tensor, keys: KeyRange) -> KeyRange:
    """Those of `keys` that a Q tile must visit."""
    start, end = first_key(mask, first_position), end_key(mask, last_position)
    return KeyRange(start=tl.maximum(start, keys.start), end=tl.minimum(end, keys.end))


@triton.jit
def seen_by_all(mask: Mask, first_position: tl.tensor, last_position: tl.tensor, keys: KeyRange) -> KeyRange:
    """Those of `keys` that every row of a Q tile sees. A key tile inside this range needs no masking."""
    return seen_by_any(mask, last_position, first_position, keys)


@triton.jit
def seen_by_row(mask: Mask, positions: tl.tensor, keys: KeyRange) -> KeyRange:
    """Those of `keys` that each row sees."""
    return seen_by_any(mask, positions, positions, keys)


@triton.jit
def within_range(keys: KeyRange, key_ranges: tl.tensor, token: tl.tensor, listed: tl.tensor) -> KeyRange:
    """Those of `keys` in each token's range, which may be any two numbers. A token that is not `listed` sees none."""
    start = tl.load(key_ranges + 2 * token, mask=listed, other=0)
    end = tl.load(key_ranges + 2 * token + 1, mask=listed, other=0)
    return KeyRange(start=tl.maximum(keys.start, tl.minimum(start, FAR)), end=tl.minimum(keys.end, tl.maximum(end, 0)))


@triton.jit
def tree_allows(tree: tl.tensor, new_key: tl.tensor) -> tl.tensor:
    """`new_key` counts from the sequence's first new token."""
    return (new_key < 0) | ((new_key < 64) & ((tree >> (new_key & 63).to(tl.int64)) & 1 != 0))
