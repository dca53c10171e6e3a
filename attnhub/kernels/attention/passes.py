"""A pass is one attention kernel's part in a step: its work list and launches. Each subclass is a way to schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnhub.core.mask import Mask
from attnhub.core.spec import MAX_INDEX, Spec
from attnhub.core.values import power_of_two
from attnhub.kernels.attention import combine, scheduler, work_list
from attnhub.kernels.attention.params import StepParams
from attnhub.kernels.attention.prefixes import PrefixPolicy
from attnhub.kernels.attention.program import Program, start_prefix_finder, start_scheduler
from attnhub.kernels.attention.q_tiles import TILE_WORDS, Policy, Scratch, Sequences, Tiling
from attnhub.kernels.attention.work_list import WorkList
from attnhub.kernels.attention.workspace import Need
from attnhub.kernels.launch import Target, address, unnamed

# Up to this many keys, one CTA is done sooner than the launch that would combine the splits.
_TOO_SHORT_TO_SPLIT = 256
# Up to this many, a layer with too few splits still takes the GPU less time than an eager model's host.
_QUICK_KEYS = 8192
# Shared tiles and their merging take as long as each multiprocessor needs to read this many more keys of a head.
_PREFIX_BREAK_EVEN_KEYS = 256
_PREFIX_WORKSPACE_BYTES = 32_000_000
_MAX_SEGMENTS = 8192  # That a work list holds.
_NO_SHARING = PrefixPolicy(tile_rows=0, max_rows=0, slots=0, min_saved_keys=0)


class Bounds(NamedTuple):
    """What the host knows of the sequences that a pass will take. The first four are upper bounds."""

    seqs: int
    tokens: int
    q_len: int
    keys: int  # That one sequence's queries see.
    even: bool = False  # Whether all Q tiles are known to see about that many.
    mean_keys: int = 0  # Roughly, or 0 if unknown.
    least_q_len: int = 1  # Roughly, among the sequences that have a query.
    host_bound: bool = False  # Whether the GPU waits for the host, so that a launch costs more than idle CTAs.


def _carved(dtype: torch.dtype, device: torch.device | None, **words: int) -> tuple[torch.Tensor, dict[str, Any]]:
    """One zeroed buffer, and the address of each named part. Every part starts on a 16-byte boundary."""
    sizes = [size // 4 * 4 + 4 for size in words.values()]
    buffer = torch.zeros(sum(sizes), dtype=dtype, device=device)
    return buffer, dict(zip(words, map(address, buffer.split(sizes)), strict=True))


class Pass:
    """`plan` once per step, then `run` once per layer."""

    takes_decodes = False  # Whether a prefill kernel scheduled this way runs short sequences well too.
    _MEMORY_BOUND_ROWS = 0  # A Q tile with at most this many waits for memory, not for the tensor cores.
    _tiling: Tiling
    _splits: int  # The most splits that a step has, over the Q tiles that are split.
    _segments = 0  # The same with `batch_invariant`, where splits are short and most have few rows.

    def __init__(self, name: str, program: Program, spec: Spec, target: Target) -> None:
        self.name, self.program, self.config, self._device = name, program, program.config, target.device
        self._launchers = program.attend.launcher, program.combine.launcher
        self._stream: int | None = None  # The one that `_attend` and `_combine` are bound to, along with their grids.
        self.bind_descriptors, self.encode = program.entry.bind_descriptors, program.attend.launcher.encode
        self._schedule = start_scheduler(target).result().launcher.launch
        self._num_ctas = target.num_sms * self._ctas_per_sm()
        self._combine_grid = (target.num_sms * (1 if self.config.interpreted else combine.CTAS_PER_SM), 1, 1)
        unsplit = spec.batch_invariant and not self.config.segment_keys
        self._max_splits = 1 if unsplit else spec.num_splits or MAX_INDEX
        self._tile_queries = self.config.tile_rows // self.config.group + 2  # Its first and last may be cut.
        self._q_tiles = self._seqs = -1  # What the work list has room for.
        self._shape: tuple = ()
        self._configure()
        self._sharing = sharing = self._prefix_policy(spec, target)
        if sharing.tile_rows:
            self._find_prefixes = start_prefix_finder(target).result().launcher.launch
        self._slots = slots = self._split_slots() * (self._max_splits > 1)
        self._need_alone, self.most_needed = self._need(slots), self._need(slots + self._shared_slots())

    def defer(self, record: Callable[[tuple], None]) -> None:
        """From now on, `plan` shares no pages, and gives `record` the scheduler's settings in place of launching it."""
        self._sharing, self._schedule = _NO_SHARING, lambda grid, seqs, *rest: record(rest)

    def _prefix_policy(self, spec: Spec, target: Target) -> PrefixPolicy:
        config = self.config
        if not config.shared_rows or self._splits < 2:
            return _NO_SHARING
        return PrefixPolicy(
            tile_rows=config.shared_rows,
            max_rows=min(config.shared_rows // 2, config.tile_rows),
            slots=_PREFIX_WORKSPACE_BYTES // sum(self._need(1)),
            min_saved_keys=-(-_PREFIX_BREAK_EVEN_KEYS * target.num_sms // spec.kv_heads),
        )

    def _split_slots(self) -> int:
        return self._splits * self.config.tile_rows

    def _shared_slots(self) -> int:
        """What sharing may add to the slots."""
        return self._sharing.slots

    def _need(self, slots: int) -> Need:
        rows = slots * self.config.head_slices
        return Need(split_acc=4 * rows * self.config.value_tile, split_stats=4 * rows * 2)

    def _ctas_per_sm(self) -> int:
        return self.program.attend.ctas_per_sm

    def _configure(self) -> None:
        """Set `_tiling` and `_splits`."""
        raise NotImplementedError

    def _is_balanced(self, items: int) -> bool:
        """Whether this many (work item, head slice) pairs of equal cost fill the GPU well enough without splits."""
        raise NotImplementedError

    def _layout(self, bounds: Bounds, q_tiles: int, splits: bool) -> tuple[int, int, bool]:
        """The grid's size, the number of even shares, and whether the attention kernel combines the splits itself."""
        raise NotImplementedError

    def _splits_in_one_launch(self, bounds: Bounds, q_tiles: int) -> int:
        """The most splits of a Q tile that need no launch to combine them, or 0 if so few would idle most CTAs."""
        return int(bounds.even and q_tiles * self.config.head_slices >= self._num_ctas)

    def _splits_within(self, workspace_bytes: int) -> int:
        """How many splits of one head slice fit in so much memory."""
        return workspace_bytes // (4 * self.config.tile_rows * (self.config.value_tile + 2))

    def _make_tiling(self, **rest: int) -> Tiling:
        shared = ("group", "head_slices", "tile_rows", "tile_keys", "tile_align", "segment_keys")
        return Tiling(
            **{name: getattr(self.config, name) for name in shared}, memory_bound_rows=self._MEMORY_BOUND_ROWS, **rest
        )

    def reserve(self, bounds: Bounds, max_rows: int = MAX_INDEX) -> int:
        """Make room in the work list, and return the most Q tiles that such a step has."""
        group, tile_rows = self.config.group, self.config.tile_rows
        per_sequence = -(-min(bounds.q_len * group, max_rows) // tile_rows)
        q_tiles = min(bounds.seqs * per_sequence, bounds.tokens * group // tile_rows + bounds.seqs)
        if q_tiles > self._q_tiles or bounds.seqs > self._seqs:
            self._grow(bounds.seqs, q_tiles)
        return q_tiles

    def _grow(self, seqs: int, q_tiles: int) -> None:
        """Grow the work list. A graph plan asks for its capacity from the start, so its list never moves."""
        self._q_tiles, self._seqs = max(self._q_tiles, q_tiles + q_tiles // 2), max(self._seqs, seqs + seqs // 2)
        splits, sharing = self._splits, self._sharing
        seats = self._seqs * work_list.PREFIX_LEVELS.value * bool(sharing.tile_rows)
        tiles, merge_rows = self._q_tiles + seats // 2, work_list.MERGE_ROWS.value
        merges = (splits + self._seqs * bool(seats)) * -(-self.config.tile_rows // merge_rows)
        if self._segments:  # Only their number and their slots are bounded. A split tile has at least two.
            merges = (self._slots // merge_rows + self._segments) // 2
        self._list, parts = _carved(
            torch.int32,
            self._device,
            header=work_list.ARRIVALS.value + splits * self.config.head_slices,
            items=work_list.ITEM_WORDS.value * (tiles + max(splits, self._segments)),
            shares=splits,
            merges=2 * merges,
            tokens=seats * (sharing.max_rows // self.config.group),
            prefixes=seats * work_list.PARTIALS_WORDS.value,
        )
        self._work = unnamed(WorkList(**parts))
        self._memory, parts = _carved(
            torch.int64,
            self._device,
            tiles=TILE_WORDS.value * tiles,
            first_tiles=self._seqs,
            first_keys=self._seqs * bool(seats),
            segments=seats,
            seats=seats,
        )
        self._scratch = unnamed(Scratch(**parts))

    def _may_share(self, bounds: Bounds) -> bool:
        """False where the host can tell that no shared prefix would pay, which saves looking for one."""
        sharing = self._sharing
        few_rows = bounds.least_q_len * self.config.group <= sharing.max_rows
        return (
            few_rows and bounds.keys > _TOO_SHORT_TO_SPLIT and (bounds.seqs - 1) * bounds.keys >= sharing.min_saved_keys
        )

    def _may_split(self, mask: Mask, bounds: Bounds, q_tiles: int) -> bool:
        """False where the host can tell that no split would pay, which saves the launch that combines them."""
        keys = min(bounds.keys, mask.max_keys_seen(self._tile_queries))
        if self._max_splits == 1 or self._splits < 2 or keys <= _TOO_SHORT_TO_SPLIT:
            return False
        if keys < 2 * self._tiling.min_split_tiles * self.config.tile_keys:
            return False
        return not (bounds.even and self._is_balanced(q_tiles * self.config.head_slices))

    def plan(self, seqs: Sequences, mask: Mask, bounds: Bounds, min_rows: int = 0, max_rows: int = MAX_INDEX) -> None:
        """Build the work list for the sequences with more than `min_rows` rows and at most `max_rows`."""
        q_tiles = self.reserve(bounds, max_rows)
        may_share = not min_rows and self._may_share(bounds)
        splits = may_share or self._may_split(mask, bounds, q_tiles)
        quick = splits and bounds.host_bound and bounds.keys <= _QUICK_KEYS and not may_share
        few = self._splits_in_one_launch(bounds, q_tiles) if quick else 0
        splits = splits and few != 1
        shape = (min_rows, max_rows, q_tiles, may_share, splits, few, self._layout(bounds, q_tiles, splits))
        if shape != self._shape:  # From one decode step to the next, it seldom changes.
            self._shape, (grid, num_shares, combines) = shape, shape[-1]
            combines = few > 1 or (combines and not may_share)
            self._policy = Policy(
                min_rows=min_rows,
                max_rows=max_rows,
                num_shares=num_shares,
                max_splits=min(self._max_splits, few or MAX_INDEX) if splits else 1,
                max_q_tiles=q_tiles,
                max_segments=self._segments,
                max_slots=self._slots,
            )
            self._grid, self.launches_combine = (grid, 1, 1), splits and not combines
            self._step, self._stream = unnamed(StepParams(num_shares=num_shares, combines=int(combines))), None
            self.need = self.most_needed if may_share else self._need_alone if splits else None
        sharing = self._sharing if may_share and seqs.size > 1 else _NO_SHARING
        if sharing.tile_rows:
            self._find_prefixes((seqs.size, 1, 1), seqs, self._tiling, sharing, self._scratch)
        self._schedule((1, 1, 1), seqs, mask, self._tiling, self._policy, sharing, self._work, self._scratch)

    def run(self, stream: int, tensors: tuple, params: tuple, descriptors: tuple) -> None:
        """Launch one layer. `stream` is the current one."""
        if stream != self._stream:
            attend, combine = self._launchers
            self._attend, self._combine = attend.bind(self._grid, stream), combine.bind(self._combine_grid, stream)
            self._stream = stream
        if descriptors:
            self._attend(tensors, params, self._work, self._step, *descriptors, self.config)
        else:
            self._attend(tensors, params, self._work, self._step, self.config)
        if self.launches_combine:
            self._combine(tensors, params, self._work, self._step, self.config)


class EvenShares(Pass):
    """One wave of CTAs, each with an equal share of the batch's keys."""

    _WORKSPACE_BYTES = 32_000_000
    _MEMORY_BOUND_ROWS = MAX_INDEX

    def _configure(self) -> None:
        config = self.config
        # A share begins and ends inside at most two Q tiles, so it makes at most two splits.
        most = min(self._num_ctas // config.row_slices, self._splits_within(self._WORKSPACE_BYTES) // 2)
        self._num_shares = most // config.head_slices or 1
        self._splits = 2 * self._num_shares
        overhead = max(1, 128 // config.tile_keys)  # Starting a work item takes as long as reading 128 keys.
        self._tiling = self._make_tiling(min_split_tiles=1, item_overhead=overhead, num_ctas=0)
        # Each task of combining waits for memory once, and two such waits cost as much as a second launch.
        tasks = -(-config.tile_rows // work_list.MERGE_ROWS.value) * -(-config.value_tile // combine.TASK_COLUMNS.value)
        self._max_splits_in_kernel = 2 // tasks * combine.SPLITS_IN_KERNEL.value
        if torch.version.hip:  # Its ordering of memory has only been run on NVIDIA GPUs.
            self._max_splits_in_kernel = 0

    def _shared_slots(self) -> int:
        """Each share may end inside a shared tile, which has more rows than the others."""
        return self._sharing.slots + self._num_shares * self._sharing.tile_rows

    def _splits_in_one_launch(self, bounds: Bounds, q_tiles: int) -> int:
        return self._max_splits_in_kernel

    def _is_balanced(self, items: int) -> bool:
        """With eight waves or more, or a last wave that is three quarters full, the idle tail is small."""
        waves, last_wave = divmod(items, self._num_ctas)
        return bool(waves >= 8 or (waves and not last_wave) or 4 * last_wave >= 3 * self._num_ctas)

    def _layout(self, bounds: Bounds, q_tiles: int, splits: bool) -> tuple[int, int, bool]:
        if not splits:
            return self.config.head_slices * q_tiles, 0, False
        keys_per_share = q_tiles * bounds.mean_keys // self._num_shares
        # Below one key tile per share the lengths are unknown, or the GPU is so idle that a second launch is free.
        combines = keys_per_share >= self.config.tile_keys and (
            min(-(-bounds.keys // keys_per_share), self._max_splits) <= self._max_splits_in_kernel
        )
        return self.config.head_slices * self._num_shares, self._num_shares, combines


class PersistentShares(EvenShares):
    """Even shares for a kernel with one CTA per multiprocessor, whose tiles are too large to combine itself."""

    _WORKSPACE_BYTES = 40_000_000  # Two splits of 64 rows by 512 columns for each of 132 CTAs.
    _MEMORY_BOUND_ROWS = 0  # A CTA cannot read much faster than its share of the bandwidth.

    def _ctas_per_sm(self) -> int:
        return 1

    def _splits_in_one_launch(self, bounds: Bounds, q_tiles: int) -> int:
        return 0

    def _layout(self, bounds: Bounds, q_tiles: int, splits: bool) -> tuple[int, int, bool]:
        return self.config.head_slices * self.config.row_slices * self._num_shares, self._num_shares, False


class LongestFirst(Pass):
    """One CTA for each work item and head slice, launched longest first."""

    _WORKSPACE_BYTES = 72_000_000  # Four waves of 132 CTAs, for tiles of 128 rows by 256 columns.
    _SEGMENTS = _MAX_SEGMENTS  # Over all head slices. Each takes a CTA, used or not.

    def _configure(self) -> None:
        waves = scheduler.MAX_WAVES.value
        self._num_ctas = min(self._num_ctas, self._splits_within(self._WORKSPACE_BYTES) // waves)
        self._splits = waves * self._num_ctas // self.config.head_slices
        segment_tiles = self.config.segment_keys // self.config.tile_keys
        if segment_tiles:
            self._segments = min(self._SEGMENTS // self.config.head_slices, _MAX_SEGMENTS)
        self._tiling = self._make_tiling(
            min_split_tiles=-(-segment_tiles // 2) or 4,
            item_overhead=1,
            num_ctas=self._num_ctas,
        )

    def _split_slots(self) -> int:
        most = min(self._segments * self.config.tile_rows, self._WORKSPACE_BYTES // sum(self._need(1)))
        return most or super()._split_slots()

    def _is_balanced(self, items: int) -> bool:
        """With eight waves or more, even the longest work item is a small part of one CTA's time."""
        return items >= 8 * self._num_ctas

    def _layout(self, bounds: Bounds, q_tiles: int, splits: bool) -> tuple[int, int, bool]:
        return self.config.head_slices * (q_tiles + splits * self._most_splits(bounds, q_tiles)), 0, False

    def _most_splits(self, bounds: Bounds, q_tiles: int) -> int:
        if not self._segments:
            return self._splits
        return min(self._segments, power_of_two(q_tiles * (bounds.keys // self.config.segment_keys + 4)))


class Persistent(LongestFirst):
    """One CTA per multiprocessor, taking work items from a compute-bound and a memory-bound queue."""

    _MEMORY_BOUND_ROWS = 64  # One warpgroup's rows.
    _SEGMENTS = 32_768  # Here an unused one costs nothing.

    def _configure(self) -> None:
        super()._configure()
        self.takes_decodes = not self.config.fp8  # Widening a tile takes longer than a decode needs for it.

    def _ctas_per_sm(self) -> int:
        return 1

    def _layout(self, bounds: Bounds, q_tiles: int, splits: bool) -> tuple[int, int, bool]:
        return self._num_ctas, 0, False
