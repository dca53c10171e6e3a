"""One attention kernel's part in a step: its work list, its buffers for partial results, and its launches."""

from typing import Any, NamedTuple

import torch

from attnhub.kernels import combine, programs, schedule
from attnhub.kernels.arguments import NO_BOUND
from attnhub.kernels.launch import address, target_of
from attnhub.kernels.pieces import Buffers, Sizes
from attnhub.kernels.programs import Program
from attnhub.kernels.schedule import Policy, Sequences, WorkList
from attnhub.spec import MAX_INDEX, Spec

# The most that a pass holds of partial results. With a shared prefix's seed, both stay under 128 MB together.
_WIDE_BYTES, _NARROW_BYTES = 72_000_000, 32_000_000


class Extent(NamedTuple):
    """What the host knows of the sequences that a pass will take. The first four are upper bounds."""

    seqs: int
    tokens: int
    q_len: int
    keys: int  # That one unit sees.
    even: bool = False  # Whether all units are known to see about that many.
    mean_keys: int = 0  # Roughly, or 0 if unknown.


class Pass:
    """Takes the sequences that have more than `min_rows` packed rows and at most `max_rows`."""

    def __init__(self, program: Program, spec: Spec, device: torch.device) -> None:
        config, target = program.config, target_of(device)
        self.config, self._device = config, device
        self._window = [NO_BOUND if side < 0 else side for side in spec.window]
        self._attend, self._combine = program.attend.launch, program.combine.launch
        self._schedule = programs.scheduler(device).launch
        self._programs = target.units * (1 if config.hopper else program.attend.residents)
        slot_bytes = 4 * config.tile_rows * (config.value_tile + 1)
        if config.wide:
            self._programs = min(self._programs, _WIDE_BYTES // slot_bytes // schedule.MOST_WAVES.value)
            self._slots = schedule.MOST_WAVES.value * self._programs // config.heads
        else:
            self._workers = max(1, min(self._programs, _NARROW_BYTES // slot_bytes // 2) // config.heads)
            self._slots = 2 * self._workers
        self._combine_grid = (target.units * (1 if config.interpreted else 8), 1, 1)
        self._min_tiles = 4 if config.wide else 1
        self._max_pieces = 1 if spec.batch_invariant else spec.num_splits or MAX_INDEX
        # A program merges in tasks that each wait for memory, and two such waits cost what the second kernel does.
        tasks = -(-config.tile_rows // combine.FEW_ROWS.value) * -(-config.value_tile // combine.MOST_COLUMNS.value)
        self._most_in_place = 2 // tasks * combine.FEW_PIECES.value
        if torch.version.hip:  # How that orders memory has only run on NVIDIA.
            self._most_in_place = 0
        self._units = self._seqs = -1
        self._partial = torch.empty(0, device=device)

    def _reserve(self, seqs: int, units: int, cuts: bool) -> None:
        """Grow the buffers. A graph plan asks for its capacity from the start, so its buffers never move."""
        config, device = self.config, self._device
        if cuts and not self._partial.numel():
            rows = self._slots * config.heads * config.tile_rows
            self._partial = torch.empty(rows * (config.value_tile + 1), dtype=torch.float32, device=device)
            self._units = -1
        if units > self._units or seqs > self._seqs:
            self._units, self._seqs = max(self._units, units + units // 2), max(self._seqs, seqs + seqs // 2)
            table = -(-self._slots // 4) * 4  # Keeps every part on a 16-byte boundary.
            words = schedule.RECORD.value * (self._units + self._slots)
            parts = [schedule.ARRIVALS.value + table * config.heads, table, table, words]
            self._list = torch.zeros(sum(parts), dtype=torch.int32, device=device)
            header, spans, splits, records = map(address, self._list.split(parts))
            self._work = WorkList(header, records, spans, splits)
            words = self._seqs + schedule.SCRATCH.value * self._units
            self._scratch = torch.empty(words + 1, dtype=torch.int64, device=device)
            self._scratch_at = address(self._scratch)
            at = self._partial.numel() // (config.value_tile + 1) * config.value_tile
            self._partials = address(self._partial[:at]), address(self._partial[at:])

    def _worth_cutting(self, extent: Extent, units: int) -> bool:
        """False where the host can tell that no cut would pay, which spares the launch that merges."""
        config = self.config
        if self._max_pieces == 1 or self._slots < 2 or extent.keys < max(2 * self._min_tiles * config.tile_keys, 257):
            return False
        if config.wide:  # Even the longest unit is a small part of a program's share.
            return not extent.even or units * config.heads < 8 * self._programs
        rounds, last = divmod(units * config.heads, self._programs)
        return not (extent.even and (rounds >= 8 or (rounds and not last) or 4 * last >= 3 * self._programs))

    def _merges_in_place(self, extent: Extent, units: int, workers: int) -> bool:
        """Whether the host can tell that units have so few pieces that one program merges a unit's as quickly."""
        share = workers and units * extent.mean_keys // workers
        if share < self.config.tile_keys:  # Unknown; or the GPU is so idle that the second kernel is already waiting.
            return False
        return min(-(-extent.keys // share), self._max_pieces) <= self._most_in_place

    def plan(
        self,
        seqs: Sequences,
        extent: Extent,
        page_map: Any,
        *,
        rows: tuple[int, int] = (0, MAX_INDEX),
        seed: tuple[Any, Any] | None = None,
        masked: bool = True,
    ) -> None:
        """Build this step's work list, with one launch."""
        config = self.config
        a_sequence = -(-min(extent.q_len * config.group, rows[1]) // config.tile_rows)
        units = min(extent.seqs * a_sequence, extent.tokens * config.group // config.tile_rows + extent.seqs)
        cuts = self._worth_cutting(extent, units)
        self._reserve(extent.seqs, units, cuts)
        workers = self._workers if cuts and not config.wide else 0
        merges = self._merges_in_place(extent, units, workers)
        self._combines = cuts and not merges
        left, right = self._window if masked else (NO_BOUND, NO_BOUND)
        policy = Policy(
            config.group,
            left,
            right,
            config.tile_rows,
            config.tile_keys,
            config.align,
            *rows,
            64 if config.hopper else 0,
            config.heads,
            workers,
            self._programs if config.wide else 0,
            self._max_pieces if cuts else 1,
            self._min_tiles,
            1 if config.wide else max(1, 128 // config.tile_keys),
            units,
        )
        self._schedule((1, 1, 1), seqs, policy, self._work, self._scratch_at)
        if config.hopper:
            self._grid = (self._programs, 1, 1)
        else:
            self._grid = (config.heads * (workers or units + cuts * self._slots), 1, 1)
        self._buffers = Buffers(page_map, *self._partials, *(seed or self._partials), workers, int(merges))  # type: ignore[call-arg]

    def run(self, tensors: tuple, sizes: Sizes, boxes: tuple = ()) -> None:
        self._attend(self._grid, tensors, sizes, self._work, self._buffers, *boxes, self.config)
        if self._combines:
            self._combine(self._combine_grid, tensors, sizes, self._work, self._buffers, self.config)
