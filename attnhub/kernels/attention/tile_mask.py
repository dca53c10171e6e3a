"""What each row of a work item sees. Gluon kernels can call this too."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.kernels.attention.mask import FAR, KeyRange, seen_by_all, seen_by_row, specialised, within_range
from attnhub.kernels.attention.params import Params
from attnhub.kernels.attention.rows import Rows
from attnhub.kernels.attention.work_list import KEY_RANGES, MASK_ROWS, TREE_MASK, WorkItem, WorkList, read_address


class TileMask(NamedTuple):
    row_keys: KeyRange
    unmasked: KeyRange  # Every row's range holds these keys.
    tree: Any  # With `C.tree_mask`, each row's.
    first_new_key: Any  # The one that a tree's bit 0 stands for.


@triton.jit
def make_tile_mask(
    item: WorkItem, rows: Rows, keys: KeyRange, params: Params, work: WorkList, C: tl.constexpr
) -> TileMask:
    mask = specialised(params.mask, C)
    first, last = item.q_position + item.row // C.group, item.q_position + (item.row_end - 1) // C.group
    row_keys, unmasked, tree = seen_by_row(mask, rows.position, keys), seen_by_all(mask, first, last, keys), rows.token
    if C.key_ranges or C.tree_mask:
        own = rows.live & (item.tokens < 0)  # A shared tile's keys are before any tree.
        listed = own & (rows.token < tl.load(work.header + MASK_ROWS))
        if C.key_ranges:
            row_keys = within_range(row_keys, read_address(work, KEY_RANGES, tl.int32), rows.token, listed)
        if C.tree_mask:
            tree = tl.load(read_address(work, TREE_MASK, tl.int64) + rows.token, mask=listed, other=0)
            row_keys = KeyRange(start=row_keys.start, end=tl.where(own & ~listed, 0, row_keys.end))
        start = tl.max(tl.where(rows.live, row_keys.start, 0), 0)
        end = tl.min(tl.where(rows.live, row_keys.end, FAR), 0)
        unmasked = KeyRange(start=tl.maximum(start, keys.start), end=tl.minimum(end, keys.end))
    return TileMask(row_keys=row_keys, unmasked=unmasked, tree=tree, first_new_key=item.q_position)
