"""Host arithmetic for FlashInfer's plans: which kernel suits a batch, how to split it, and what memory that takes."""

from typing import NamedTuple

import numpy as np

from attnhub.core.mask import Mask
from attnhub.core.spec import Spec

_HOPPER_TILE = 128  # Queries of one head in a Q tile of the "fa3" kernel.
_HOPPER_SPEEDUP = 1.6  # Of a full "fa3" tile over a full "fa2" one.
_FA2_CTAS_PER_SM = 2  # What FlashInfer's own scheduler assumes.
_MAX_WORKSPACE = 128 << 20  # The size that FlashInfer recommends. A split that needs more is left to FlashInfer.
_MIN_SPLIT = 256  # Keys. Shorter splits spend more on partial results than they gain in balance.
_SPLIT_PAYS = 1.5  # Splits in the longest sequence. With fewer, the combine pass costs more than they save.


class Gpu(NamedTuple):
    sm: int  # As in sm90.
    num_sms: int


class HostLengths(NamedTuple):
    """The lengths that FlashInfer plans from."""

    q: np.ndarray
    kv: np.ndarray
    rows: int  # The sum of `q`.
    keys: int  # The sum of `kv`.
    longest: int  # The largest of `kv`.

    @classmethod
    def of(cls, q: np.ndarray, kv: np.ndarray) -> "HostLengths":
        return cls(q=q, kv=kv, rows=int(q.sum()), keys=int(kv.sum()), longest=int(kv.max()))


def separate_masked_rows(mask: Mask, lengths: HostLengths) -> HostLengths:
    """Make each sequence's fully masked rows a sequence of their own, with no keys.

    Under a causal mask the "fa2" kernel subtracts the query length from the KV length unsigned (0.7.2), and where that
    wraps it leaves whole tiles unmasked.
    """
    q, kv = lengths.q, lengths.kv
    over = np.flatnonzero((q > kv) & (kv > 0))
    if not len(over):
        return lengths
    live = mask.live_queries(q, kv)
    return lengths._replace(q=np.insert(np.where(kv > 0, live, q), over, (q - live)[over]), kv=np.insert(kv, over, 0))


def _tile(packed_rows: float) -> int:
    """The most (query, head) pairs that the "fa2" kernel puts in a tile, given their mean number in a sequence."""
    return 16 if packed_rows < 17 else 64 if packed_rows < 65 else 128


def _batch_tile(spec: Spec, lengths: HostLengths) -> int:
    return _tile(spec.group * lengths.rows / len(lengths.q))


def _tiles(spec: Spec, lengths: HostLengths, tile: int) -> np.ndarray:
    """Each sequence's Q tiles per KV head in the "fa2" kernel."""
    return -(-lengths.q * spec.group // tile)


def suits_hopper_kernel(spec: Spec, lengths: HostLengths, gpu: Gpu) -> bool:
    """Whether "fa3" beats "fa2". It is faster on full tiles, but has neither GQA packing nor split-KV."""
    tile = _batch_tile(spec, lengths)
    tiles = _tiles(spec, lengths, tile)
    fa3_tiles = -(-lengths.q // _HOPPER_TILE) * spec.q_heads
    # Few queries over a long history leave most SMs idle, unless the KV is split.
    if 2 * fa3_tiles.sum() < gpu.num_sms and lengths.longest > 4 * lengths.q.max() + 1024:
        return False
    return bool(_HOPPER_TILE * (fa3_tiles @ lengths.kv) < _HOPPER_SPEEDUP * tile * spec.kv_heads * (tiles @ lengths.kv))


class KvSplit(NamedTuple):
    """`pages` is the length of a KV split, or None to let FlashInfer choose. `workspace` is in bytes."""

    pages: int | None
    workspace: int


def _workspace_bytes(spec: Spec, gpu: Gpu, work_items: int, tile: int) -> int:
    """The bytes that FlashInfer reserves for the partial results of `work_items` per KV head."""
    if gpu.sm < 80 or spec.head_dim > 128:  # The smallest tile may not fit in shared memory.
        tile = max(tile, 64)
    return spec.q_heads * -(-work_items * tile // spec.group) * (spec.value_dim + 1) * 4 + 256


def split(spec: Spec, lengths: HostLengths, gpu: Gpu) -> KvSplit:
    """Split a long sequence among many short ones. FlashInfer itself splits only a batch too small to fill the GPU."""
    tile, ctas = _batch_tile(spec, lengths), _FA2_CTAS_PER_SM * gpu.num_sms
    ctas_per_head, page_size = ctas // spec.kv_heads, spec.page_size or 1
    default = KvSplit(None, _workspace_bytes(spec, gpu, max(ctas_per_head, 1), tile))

    def size(work: int) -> int:
        """Half of a CTA's fair share of `work` keys per KV head, so that the last wave is short."""
        return -(-max(work * spec.kv_heads // ctas // 2, _MIN_SPLIT) // page_size) * page_size

    # Each key is read at least once, which settles an even batch with no pass over its lengths.
    if lengths.longest <= _SPLIT_PAYS * size(lengths.keys) or spec.mask.hides_past:
        return default
    tiles = _tiles(spec, lengths, tile)
    if 2 * tiles.sum() <= ctas_per_head:
        return default
    split_keys = size(int(tiles @ lengths.kv))
    workspace = _workspace_bytes(spec, gpu, int(tiles @ np.maximum(-(-lengths.kv // split_keys), 1)), tile)
    pays = lengths.kv[lengths.q > 0].max() > _SPLIT_PAYS * split_keys
    return KvSplit(split_keys // page_size, workspace) if pays and workspace <= _MAX_WORKSPACE else default


def graph_workspace_bytes(spec: Spec, seqs: int, rows: int, gpu: Gpu) -> int:
    """The workspace of a graph plan. It always splits, and sizes its Q tile as if one sequence had every spare row."""
    tile = _tile((rows - seqs + 1) * spec.group)
    return _workspace_bytes(
        spec, gpu, max(_FA2_CTAS_PER_SM * gpu.num_sms // spec.kv_heads, -(-rows * spec.group // tile) + seqs - 1), tile
    )


def work_list_bytes(spec: Spec, seqs: int, rows: int, workspace: int) -> int:
    """A bound for either kernel: 7 int32 per Q tile and head ("fa3"), or 3 per work item and 1 per row ("fa2")."""
    hopper = 28 * spec.q_heads * min(rows // _HOPPER_TILE + seqs, 4096) + 28 * (rows // _HOPPER_TILE + seqs)
    tiles = rows * spec.group // 16 + seqs + workspace // (16 * 64 * 4)
    return max(hopper, 13 * tiles + 4 * (rows + seqs)) + 65536
