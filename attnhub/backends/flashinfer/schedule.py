"""Host arithmetic for FlashInfer's plans: which kernel suits a batch, how to split it, and what memory that takes."""

from typing import NamedTuple

import numpy as np

from attnhub.core.spec import Spec

_HOPPER_TILE = 128  # Queries of one head in a tile of the "fa3" kernel.
_HOPPER_SPEEDUP = 1.6  # Of a full "fa3" tile over a full "fa2" one.
_MOST_SCRATCH = 128 << 20
_SHORTEST_CHUNK = 256


class Gpu(NamedTuple):
    sm: int  # As in sm90.
    multiprocessors: int


class Lengths(NamedTuple):
    """A batch as FlashInfer is told it."""

    q: np.ndarray
    kv: np.ndarray


def without_blind_queries(lengths: Lengths) -> Lengths:
    """Make the queries before a sequence's first key a sequence of their own, with no keys.

    Under a causal mask the "fa2" kernel subtracts the query length from the KV length unsigned (0.7.2), and where that
    wraps it leaves whole tiles unmasked.
    """
    q, kv = lengths
    over = np.flatnonzero((q > kv) & (kv > 0))
    if not len(over):
        return lengths
    return Lengths(np.insert(np.where(kv > 0, np.minimum(q, kv), q), over, (q - kv)[over]), np.insert(kv, over, 0))


def _tile(packed_rows: float) -> int:
    """The most (query, head) pairs that the "fa2" kernel puts in a tile, given their mean number in a sequence."""
    return 16 if packed_rows < 17 else 64 if packed_rows < 65 else 128


def _tiles(spec: Spec, lengths: Lengths) -> tuple[int, np.ndarray]:
    """The "fa2" kernel's tile, and how many each sequence has for one KV head."""
    tile = _tile(spec.group * lengths.q.mean())
    return tile, -(-lengths.q * spec.group // tile)


def suits_hopper_kernel(spec: Spec, lengths: Lengths, gpu: Gpu) -> bool:
    """Whether "fa3" beats "fa2". It is faster on full tiles, but neither packs a group's heads nor splits keys."""
    tile, tiles = _tiles(spec, lengths)
    own = -(-lengths.q // _HOPPER_TILE) * spec.q_heads
    if 2 * own.sum() < gpu.multiprocessors and lengths.kv.max() > 4 * lengths.q.max() + 1024:
        return False
    return bool(_HOPPER_TILE * (own @ lengths.kv) < _HOPPER_SPEEDUP * tile * spec.kv_heads * (tiles @ lengths.kv))


class Split(NamedTuple):
    """`pages` is the length of a chunk of keys, or None to let FlashInfer choose. `scratch` is in bytes."""

    pages: int | None
    scratch: int


def _scratch(spec: Spec, gpu: Gpu, work: int, tile: int) -> int:
    """The bytes that FlashInfer reserves for the partial results of `work` tiles a KV head."""
    if gpu.sm < 80 or spec.head_dim > 128:  # The smallest tile may not fit in shared memory.
        tile = max(tile, 64)
    return spec.q_heads * -(-work * tile // spec.group) * (spec.value_dim + 1) * 4 + 256


def split(spec: Spec, lengths: Lengths, gpu: Gpu) -> Split:
    """FlashInfer splits keys only while blocks are idle at the start, so one long sequence among many runs alone."""
    tile, tiles = _tiles(spec, lengths)
    resident = 2 * gpu.multiprocessors // spec.kv_heads
    default = Split(None, _scratch(spec, gpu, max(resident, 1), tile))
    if spec.window[0] >= 0 or 2 * tiles.sum() <= resident:
        return default
    page_size = spec.page_size or 1
    share = (
        int(tiles @ lengths.kv) * spec.kv_heads // (2 * gpu.multiprocessors)
    )  # Keys that each resident block has to get through.
    chunk = -(-max(share // 2, _SHORTEST_CHUNK) // page_size) * page_size
    scratch = _scratch(spec, gpu, int(tiles @ np.maximum(-(-lengths.kv // chunk), 1)), tile)
    longest = lengths.kv[lengths.q > 0].max()
    return Split(chunk // page_size, scratch) if longest > 1.5 * chunk and scratch <= _MOST_SCRATCH else default


def graph_scratch(spec: Spec, seqs: int, rows: int, gpu: Gpu) -> int:
    """The same for a graph plan, which always splits, and sizes its tile for one sequence having every spare row."""
    tile = _tile((rows - seqs + 1) * spec.group)
    return _scratch(
        spec, gpu, max(2 * gpu.multiprocessors // spec.kv_heads, -(-rows * spec.group // tile) + seqs - 1), tile
    )


def table_bytes(spec: Spec, seqs: int, rows: int, scratch: int) -> int:
    """A bound on the work list of either kernel: 7 numbers a tile and head, or 3 a tile and chunk and 1 a row."""
    hopper = 28 * spec.q_heads * min(rows // _HOPPER_TILE + seqs, 4096) + 28 * (rows // _HOPPER_TILE + seqs)
    tiles = rows * spec.group // 16 + seqs + scratch // (16 * 64 * 4)
    return max(hopper, 13 * tiles + 4 * (rows + seqs)) + 65536
