"""The arguments that every attention kernel takes, besides the work list and its compile-time `KernelConfig`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.core.mask import Mask


class Tensors(NamedTuple):
    """What changes from layer to layer. The slopes, the sinks and the two scales may be None."""

    q: Any
    k: Any
    v: Any
    out: Any
    lse: Any  # float32 `[tokens, Hq]`.
    alibi_slopes: Any
    sinks: Any
    k_scale: Any
    v_scale: Any
    score_factor: Any  # The softmax scale, times k_scale if that is a float.
    value_factor: Any  # v_scale if that is a float.
    # The workspace.
    split_acc: Any  # float32 `[slots, head slices, value columns]`, not normalised.
    split_stats: Any  # `row_max` and `row_sum` for each of those rows.


class RowStrides(NamedTuple):
    token: Any
    head: Any
    dim: Any


class CacheStrides(NamedTuple):
    """Element (page, token, head, d) of any layout is at the sum of these, with d split as `block * x + dim`."""

    page: Any
    token: Any
    head: Any
    block: Any
    dim: Any


class Params(NamedTuple):
    """What stays the same from layer to layer and from step to step."""

    q: RowStrides
    k: CacheStrides
    v: CacheStrides
    out: RowStrides
    mask: Mask
    q_rows: Any
    pages: Any
    page_size: Any
    softcap: Any
    stores_lse: Any
    # 1 for a scale per KV head, and 0 for one in all.
    k_scale_stride: Any
    v_scale_stride: Any
    last_slopes: Any  # The last row of `alibi_slopes`, which later sequences take too.


class StepParams(NamedTuple):
    """What changes from step to step."""

    num_shares: Any  # As in `q_tiles.Policy`.
    combines: Any  # Whether the attention kernel itself combines the splits.


@triton.jit
def rebuilt(q: RowStrides, k: CacheStrides, v: CacheStrides, out: RowStrides, rest: tl.tuple) -> Params:
    """Triton 3.6 loses a constant two tuples deep in a kernel's argument when passing it on, unless it is rebuilt."""
    return Params(q, k, v, out, *rest)
