"""Where a case's keys lie in its cache, and the `Batch` that says so."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from attnhub.conformance.cases import token_masks
from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.storage import Geometry, far_boundary
from attnhub.core.step import offsets
from attnhub.reference.attention import visible_keys

_JUNK = (-1, 0, 2**31 - 1, -7)  # Unused table entries. Page 0 is never in use, so it holds poison.
_POOL_SHARE = 0.4  # Of a device's memory, the most that a pool of pages takes.
_POOL_ELSEWHERE = 1 << 28  # The same in bytes, where the device's memory is unknown.


@dataclass
class Placement:
    """`page` and `slot` locate each stored key, sequence after sequence: keys `skipped[b]` to `ends[b]` of each."""

    form: Geometry
    page: np.ndarray
    slot: np.ndarray
    skipped: np.ndarray
    ends: np.ndarray
    indices: dict[str, np.ndarray]  # The batch's page map or starts.
    masks: dict[str, np.ndarray]  # Its `key_ranges` and `tree_mask`.
    boundary: int = 0  # In a far cache, the first page past 2^31 elements.


def geometry(case: Case) -> Geometry:
    spec = case.spec
    sizes = (spec.page_size or 1, spec.kv_heads, spec.head_dim, spec.value_dim)
    return Geometry(spec.kv, spec.layout, spec.kv_dtype, 0, *sizes)


def pool_pages(case: Case, device: torch.device) -> int:
    room = _POOL_ELSEWHERE
    if device.type == "cuda":
        room = int(_POOL_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return max(2, min(case.pool, room // geometry(case).page_bytes))


def far_pages(count: int, boundary: int, far: int) -> np.ndarray:
    """`count` pages, taken in turn from just below and just above each boundary, and from the cache's start."""
    edges = [(boundary, 1), (boundary - 1, -1), (1, 1)]
    if far == 32:
        edges = [(2 * boundary, 1), (2 * boundary - 2, -1), *edges]
    turn, at = np.divmod(np.arange(count), len(edges))
    return np.array(edges)[at, 0] + np.array(edges)[at, 1] * turn


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[b]` items of each sequence b: the item's sequence, and its number within that."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - offsets(counts)[owner]


def _stored(case: Case, masks: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each sequence's first key that is stored, and one past its last. All others are poison."""
    keys, queries = np.array(case.keys), np.array(case.queries)
    if case.key_ranges:
        ranges = torch.from_numpy(masks["key_ranges"]).split(list(case.queries))
        seen = [visible_keys(case.spec, len(own), n, own) for own, n in zip(ranges, case.keys, strict=True)]
        return np.array([each.start for each in seen]), np.array([each.stop for each in seen])
    if case.kv != "paged" or case.shared_prefix or case.common_keys:
        return np.zeros_like(keys), keys
    return case.spec.mask.first_live_key(queries, keys) // case.page_size * case.page_size, keys


def place(case: Case, device: torch.device, rng: np.random.Generator) -> Placement:
    form, keys = geometry(case), np.array(case.keys)
    masks = token_masks.draw(case)
    skipped, ends = _stored(case, masks)
    owner, at = _spread(ends - skipped)
    at, spare = at + skipped[owner], 0 if case.exact else 37
    if case.kv == "paged":
        pages, numbers, indices, boundary = _paged(case, form, skipped, ends, device, rng)
        page = numbers[offsets(-(-keys // form.page_size))[owner] + at // form.page_size]
        return Placement(form._replace(pages=pages), page, at % form.page_size, skipped, ends, indices, masks, boundary)
    if case.kv == "ragged":
        rows = max(int(keys.sum()), (sum(case.queries) + case.spare_rows) * (case.storage == "fused")) + spare
        form = form._replace(pages=1, page_size=rows)
        return Placement(form, 0 * owner, at + offsets(keys)[owner], skipped, ends, {}, masks)
    starts = rng.integers(1, 12, len(keys)) * case.starts
    form = form._replace(pages=len(keys), page_size=int((keys + starts).max()) + spare)
    indices = {"kv_starts": starts} if case.starts else {}
    return Placement(form, owner, at + starts[owner], skipped, ends, indices, masks)


def _paged(
    case: Case, form: Geometry, skipped: np.ndarray, ends: np.ndarray, device: torch.device, rng: np.random.Generator
) -> tuple[int, np.ndarray, dict[str, np.ndarray], int]:
    """The pages in the cache; every sequence's page numbers, end to end; the page map; and `Placement.boundary`."""
    keys, size = np.array(case.keys), form.page_size
    counts = -(-keys // size)
    owner, column = _spread(counts)
    live, boundary = len(owner), 0
    if case.pool:
        pages = pool_pages(case, device)
        numbers = rng.integers(1, pages, live)
    elif case.far:
        boundary = far_boundary(form, device, live)
        numbers = rng.permutation(far_pages(live, boundary, case.far))
        pages = int(numbers.max(initial=0)) + 2
    else:
        pages = live + 4
        numbers = 1 + rng.permutation(pages - 1)[:live]
        if case.page_runs:
            numbers, exchanged = np.arange(1, live + 1), np.arange(200, live - 1, 300)
            numbers[exchanged], numbers[exchanged + 1] = exchanged + 2, exchanged + 1
    if case.shared_prefix:
        shared = column < case.shared_prefix // size
        numbers[shared] = numbers[offsets(counts)[counts.argmax()] + column[shared]]
    if case.common_keys:
        numbers = _in_common(case, numbers, counts)
    freed = (column < skipped[owner] // size) | (column * size >= ends[owner])
    numbers = np.where(freed & (column >= case.shared_prefix // size), rng.choice(_JUNK, live), numbers)
    spare = 0 if case.exact else 3
    if case.table == "csr":
        indices = {"kv_indptr": offsets(counts), "kv_indices": np.append(numbers, rng.choice(_JUNK, spare))}
    else:
        indices = {"page_table": rng.choice(_JUNK, (len(keys), max(int(counts.max()) + spare, 1)))}
        indices["page_table"][owner, column] = numbers
    if case.table == "rows":
        table = rng.choice(_JUNK, (len(keys) + 2, indices["page_table"].shape[1]))
        rows = rng.permutation(len(table))[: len(keys)]
        table[rows] = indices["page_table"]
        indices = {"page_table": table, "page_rows": rows}
    return pages, numbers, indices, boundary


def _in_common(case: Case, own: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Give each group the pages of its longest member. The last of them may be part filled, or a member's last."""
    numbers, starts, size = own.copy(), offsets(counts), case.page_size
    levels = sorted(zip(case.common_keys or (), case.common_groups or (), strict=True), reverse=True)
    for keys, groups in levels:
        for members in filter(len, (np.arange(group, len(counts) - 1, groups) for group in range(groups))):
            longest = members[counts[members].argmax()]
            for b in members:
                pages = min(-(-keys // size), counts[b])
                numbers[starts[b] : starts[b] + pages] = numbers[starts[longest] : starts[longest] + pages]
    keys, groups = levels[0]
    for b in range(len(counts) - 1) if case.common_pages != "same" else ():
        if b // groups % 2 and (pages := min(keys // size, counts[b])) > 2:
            at = starts[b] + pages * 2 // 3
            if case.common_pages == "gap":
                numbers[at] = own[at]
            else:
                numbers[[at, starts[b] + counts[b] - 1]] = numbers[[starts[b] + counts[b] - 1, at]]
    return numbers


def batch_arguments(case: Case, placed: Placement, device: torch.device) -> dict[str, Any]:
    """The keywords of `Batch.ragged`, `Batch.padded` or `Batch.paged`."""
    lengths = {"q_lens": np.array(case.queries), "kv_lens": np.array(case.keys)}
    if case.call == "decode" and case.kv != "ragged":
        del lengths["q_lens"]
    arguments: dict[str, Any]
    if case.meta == "host":
        arguments = {name: values.tolist() for name, values in lengths.items()} | placed.indices
    elif case.meta == "mixed":
        arguments = {name: torch.from_numpy(values) for name, values in lengths.items()}
        for at, (name, values) in enumerate(placed.indices.items()):
            where = "cpu" if name == "kv_starts" else device
            arguments[name] = torch.from_numpy(values).to(where, (torch.int64, torch.int32)[at])
    else:
        if "q_lens" in lengths:
            lengths["cu_seqlens_q"] = offsets(lengths.pop("q_lens"))
        if case.kv == "ragged":
            lengths["cu_seqlens_k"] = offsets(lengths.pop("kv_lens"))
        arguments = {
            name: torch.from_numpy(x).to(device, torch.int32) for name, x in (lengths | placed.indices).items()
        }
        arguments["max_q_len"] = max(case.queries)
    if case.kv == "paged":
        arguments |= {"layout": case.layout, "shared_prefix": case.shared_prefix}
    return arguments | {name: _mask_argument(case, name, mask, device) for name, mask in placed.masks.items()}


def _mask_argument(case: Case, name: str, mask: np.ndarray, device: torch.device) -> np.ndarray | torch.Tensor:
    """q's spare rows get masks that would show every key."""
    spare = 0 if case.exact else case.spare_rows * (case.queries[0] if case.call == "decode" else 1)
    mask = np.concatenate([mask, np.broadcast_to(-1 if name == "tree_mask" else [0, 2**30], (spare, *mask.shape[1:]))])
    if case.meta == "device" and name == "key_ranges":
        mask = mask.clip(-(2**31), 2**31 - 1).astype(np.int32)
    return mask if case.meta == "host" else torch.from_numpy(mask).to(device)
