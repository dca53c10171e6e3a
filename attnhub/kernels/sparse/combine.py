"""Merges the splits of the lists. A CTA takes one row, and all of its columns or, with many splits, a few."""

import triton
import triton.language as tl

from attnhub.kernels.attention.params import Params, Tensors, rebuilt
from attnhub.kernels.attention.rows import Rows, finalize, load_split, store_output
from attnhub.kernels.attention.softmax import finite_or_zero
from attnhub.kernels.compat import gdc_launch_dependents, gdc_wait
from attnhub.kernels.convert import round_to
from attnhub.kernels.sparse.lists import Lists, partial_row

FEW_SPLITS, MAX_SPLITS, COLUMNS = tl.constexpr(8), tl.constexpr(32), tl.constexpr(128)


def ctas_per_row(splits: int, value_tile: int) -> int:
    return 1 if splits <= FEW_SPLITS.value else -(-value_tile // COLUMNS.value)


@triton.jit
def _merge(
    tensors: Tensors, params: Params, lists: Lists, SPLITS: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr
) -> None:
    across: tl.constexpr = C.value_tile // WIDTH
    columns, rest = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH), tl.program_id(0) // across
    value_tile, row = rest % C.value_tiles, rest // C.value_tiles + tl.arange(0, 1)
    rows = Rows(token=(row // C.q_heads).to(tl.int64), head=row % C.q_heads, position=row, live=row >= 0)
    split = tl.arange(0, SPLITS)
    gdc_wait(C.pdl)
    at = partial_row(rows, value_tile, split, lists, C)
    parts, maxima, sums = load_split(at, split < lists.splits, columns, tensors, C)
    row_max = tl.max(maxima, 0, keep_dims=True)
    weights = tl.exp2(maxima - finite_or_zero(row_max))
    acc, row_sum = tl.sum(parts * weights[:, None], 0, keep_dims=True), tl.sum(sums * weights, 0, keep_dims=True)
    out = round_to(acc * finalize(row_max, row_sum, rows, tensors, params, C)[:, None], C.dtype)
    store_output(out, rows, value_tile * C.value_tile + columns, tensors, params, C)


@triton.jit
def combine_sparse(tensors: Tensors, params: Params, lists: Lists, C: tl.constexpr) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    if lists.splits <= FEW_SPLITS:
        _merge(tensors, params, lists, FEW_SPLITS, C.value_tile, C)
    else:
        _merge(tensors, params, lists, MAX_SPLITS, min(C.value_tile, COLUMNS.value), C)
