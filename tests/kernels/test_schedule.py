"""The work list covers every visible key once, is balanced, and stays inside its buffers whatever the lengths are."""

import collections

import numpy as np
import pytest
import torch

from attnhub.kernels import programs, schedule
from attnhub.kernels.arguments import NO_BOUND
from attnhub.kernels.launch import address
from attnhub.kernels.schedule import Piece, Policy, Sequences, WorkList

GUARD = -77
EVEN = Policy(
    group=4,
    left=NO_BOUND,
    right=0,
    tile_rows=16,
    tile_keys=64,
    align=1,
    min_rows=0,
    max_rows=2**31 - 1,
    light_rows=0,
    heads=2,
    workers=12,
    programs=0,
    max_pieces=2**31 - 1,
    min_tiles=1,
    overhead=2,
    max_units=400,
)
SORTED = EVEN._replace(tile_rows=128, tile_keys=128, light_rows=64, workers=0, programs=24, min_tiles=2, overhead=1)


def plan(device, policy, cu_seqlens_q, kv_lens, max_tokens=None):
    slots = 2 * policy.workers or schedule.MOST_WAVES.value * policy.programs // policy.heads
    words = schedule.RECORD.value
    sizes = [schedule.ARRIVALS.value, words * (policy.max_units + slots), slots, slots]
    buffers = [torch.full((n + 64,), GUARD, dtype=torch.int32, device=device) for n in sizes]
    scratch = torch.full((len(kv_lens) + schedule.SCRATCH.value * policy.max_units + 64,), GUARD, device=device)
    given = [torch.tensor(x, dtype=torch.int32, device=device) for x in (cu_seqlens_q, kv_lens, kv_lens)]
    seqs = Sequences(*map(address, given), len(kv_lens), 0, max_tokens or int(cu_seqlens_q[-1]), 0, 2**31 - 1, 0, 0)
    programs.scheduler(device).launch((1, 1, 1), seqs, policy, WorkList(*map(address, buffers)), address(scratch))
    for buffer in (*buffers, scratch):
        assert (buffer[-64:] == GUARD).all()
    header, records, spans, _ = (buffer.tolist() for buffer in buffers)
    pieces = [Piece(*records[i * words :][: len(Piece._fields)]) for i in range(header[0] + header[1])]
    used = [piece.slot for piece in pieces if piece.pieces > 1]
    assert sorted(used) == list(range(len(used))) and len(used) <= slots
    ends_and_counts = zip(spans[0 : 2 * policy.workers : 2], spans[1::2], strict=False)
    return header, pieces, [pieces[end - count : end] for end, count in ends_and_counts]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("base", [EVEN, SORTED], ids=["even", "sorted"])
def test_every_visible_key_is_covered_once(triton_device, base, seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 3, 40, 300]))
    q_lens = rng.choice([0, 1, 1, 1, 3] if size > 10 else [1, 5, 70], size)
    kv_lens = (rng.lognormal(5, 2, size).astype(int) * (rng.random(size) > 0.1)).clip(max=50_000)
    changes = {"left": [NO_BOUND, 300], "right": [0, 2, NO_BOUND], "align": [1, 16], "max_pieces": [2, 5, 2**31 - 1]}
    policy = base._replace(group=3, **{name: int(rng.choice(values)) for name, values in changes.items()})
    _, pieces, workers = plan(triton_device, policy, np.append(0, q_lens.cumsum()), kv_lens, max_tokens=1000)

    units = collections.defaultdict(list)
    for piece in pieces:
        units[piece.seq, piece.row, piece.row_end].append(piece)
    rows = [(b, row, n * 3) for b, n in enumerate(q_lens) for row in range(0, n * 3, policy.tile_rows)]
    assert sorted(units) == [(b, row, min(row + policy.tile_rows, end)) for b, row, end in rows]
    for (b, row, row_end), parts in units.items():
        shift = kv_lens[b] - q_lens[b]
        lo, hi = max(0, shift + row // 3 - policy.left), min(kv_lens[b], shift + (row_end - 1) // 3 + policy.right + 1)
        assert [key for part in parts for key in range(part.lo, part.hi)] == list(range(lo, hi))
        assert len(parts) <= policy.max_pieces and {part.pieces for part in parts} == {len(parts)}
    if policy.workers:
        assert [piece for worker in workers for piece in worker] == pieces


def test_a_skewed_batch_gives_every_worker_the_same_share(triton_device):
    kv_lens = [65_536] + [512] * 63
    _, _, workers = plan(triton_device, EVEN, range(65), kv_lens)
    keys = [sum(piece.hi - piece.lo for piece in worker) for worker in workers]
    assert max(keys) <= 1.15 * sum(kv_lens) / len(workers)


def test_a_mixed_batch_fills_two_queues_longest_first(triton_device):
    header, pieces, _ = plan(triton_device, SORTED._replace(max_pieces=1), [0, 1, 513, 514], [100, 512, 4000])
    assert header[:2] == [16, 2]
    assert [piece.hi for piece in pieces] == [*range(512, 0, -32), 4000, 100]
    assert 0 < header[schedule.HEAVY_PROGRAMS.value] < SORTED.programs


def test_few_long_units_are_cut_to_fill_the_programs_and_many_are_not(triton_device):
    _, few, _ = plan(triton_device, SORTED, [0, 32], [30_000])
    assert len(few) * SORTED.heads == SORTED.programs
    _, many, _ = plan(triton_device, SORTED, [0, 32 * 48], [30_000])
    assert len(many) == 48


@pytest.mark.parametrize("policy", [EVEN, SORTED], ids=["even", "sorted"])
def test_wild_lengths_stay_inside_the_buffers(triton_device, policy):
    top = 2**31 - 1
    offsets, kv_lens = [5, top, -top, 64, 0, 64, 0, 64], [top, -1, -top, 7, top, 0, 90]
    _, pieces, _ = plan(triton_device, policy._replace(max_units=6), offsets, kv_lens, max_tokens=64)
    assert pieces
    for piece in pieces:
        assert 0 <= piece.lo <= piece.hi and 0 <= piece.q_start <= piece.q_start + (piece.row_end - 1) // 4 < 64
