"""The work list covers every visible key once, is balanced, and stays inside its buffers whatever the lengths are."""

import collections

import numpy as np
import pytest

from attnhub.core.mask import NO_BOUND
from attnhub.kernels.attention import work_list
from tests.kernels.attention.schedule import EVEN, SORTED, TOP, plan


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("base", [EVEN, SORTED], ids=["even", "sorted"])
def test_every_visible_key_is_covered_once(triton_device, base, seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 3, 40, 300]))
    q_lens = rng.choice([0, 1, 1, 1, 3] if size > 10 else [1, 5, 70], size)
    kv_lens = (rng.lognormal(5, 2, size).astype(int) * (rng.random(size) > 0.1)).clip(max=50_000)
    choices = {"left": [NO_BOUND, 300], "right": [0, 2, NO_BOUND], "tile_align": [1, 16], "max_splits": [2, 5, TOP]}
    choices["chunk"] = [0, 100]
    settings = base | {"group": 3} | {name: int(rng.choice(values)) for name, values in choices.items()}
    _, items, shares, *_ = plan(triton_device, settings, np.append(0, q_lens.cumsum()), kv_lens, max_tokens=1000)

    q_tiles, tile_rows = collections.defaultdict(list), settings["tile_rows"]
    for item in items:
        q_tiles[item.seq, item.row, item.row_end].append(item)
    rows = [(b, row, n * 3) for b, n in enumerate(q_lens) for row in range(0, n * 3, tile_rows)]
    assert sorted(q_tiles) == [(b, row, min(row + tile_rows, end)) for b, row, end in rows]
    for (b, row, row_end), splits in q_tiles.items():
        first, last = (kv_lens[b] - q_lens[b] + each // 3 for each in (row, row_end - 1))
        seen = range(max(0, first - settings["left"]), min(kv_lens[b], last + settings["right"] + 1))
        if chunk := settings["chunk"]:
            seen = [key for key in seen if first // chunk <= key // chunk <= last // chunk]
        assert [key for split in splits for key in range(split.key_start, split.key_end)] == list(seen)
        assert len(splits) <= settings["max_splits"] and {split.num_splits for split in splits} == {len(splits)}
    if settings["num_shares"]:
        assert [item for share in shares for item in share] == items


def test_a_skewed_batch_gets_even_shares(triton_device):
    kv_lens = [65_536] + [512] * 63
    shares = plan(triton_device, EVEN, range(65), kv_lens).shares
    keys = [sum(item.key_end - item.key_start for item in share) for share in shares]
    assert max(keys) <= 1.15 * sum(kv_lens) / len(shares)


@pytest.mark.parametrize(("size", "whole"), [(11, True), (24, True), (5, False), (14, False)])
def test_even_tiles_stay_whole_if_they_fill_most_shares(triton_device, size, whole):
    planned = plan(triton_device, EVEN, range(size + 1), [4000 + 20 * (b % 5) for b in range(size)])
    assert (len(planned.items) == size) == whole
    assert not whole or max(map(len, planned.shares)) == -(-size // EVEN["num_shares"])


@pytest.mark.parametrize(("size", "splits"), [(6, 2), (4, 3)])
def test_even_tiles_that_divide_the_shares_get_equal_splits(triton_device, size, splits):
    planned = plan(triton_device, EVEN, range(size + 1), [8000 + 20 * b for b in range(size)])
    assert [item.num_splits for item in planned.items] == [splits] * EVEN["num_shares"]
    assert {len(share) for share in planned.shares} == {1}


def test_compute_bound_tiles_leave_no_quarter_of_the_ctas_idle(triton_device):
    planned = plan(triton_device, EVEN | {"memory_bound_rows": 0}, range(10), [4000] * 9)
    assert all(planned.shares)


@pytest.mark.parametrize(("most", "slots", "split"), [(99, 999, True), (19, 999, False), (99, 76, False)])
def test_segments_end_at_fixed_positions_and_a_tile_stays_whole_without_room(triton_device, most, slots, split):
    settings = SORTED | {
        "segment_keys": 512,
        "tile_align": 128,
        "max_segments": most,
        "max_slots": slots,
        "left": 12_000,
    }
    items = plan(triton_device, settings, [0, 1], [20_001]).items
    assert (len(items) > 20) if split else (len(items) == 1)
    ends = [*range(8192, 20_001, 512), 20_001][-len(items) :]
    assert sorted((item.key_start, item.key_end) for item in items) == list(zip([8000, *ends], ends, strict=False))


def test_a_long_tile_keeps_a_fair_share_of_its_segments_together_and_goes_first(triton_device):
    settings = SORTED | {"segment_keys": 512, "tile_align": 128, "max_segments": 999, "max_slots": 9999}
    kv_lens = [30_000, 20_000] + [8000] * 10
    items = plan(triton_device, settings, range(13), kv_lens).items
    share = sum(kv_lens) * settings["head_slices"] / settings["num_ctas"]
    assert {item.seq for item in items[:12]} == set(range(12))
    assert all(item.key_start == 0 and item.key_end <= 1.05 * share for item in items[:12])
    assert all(item.key_start % 512 == 0 and item.key_end - item.key_start <= 512 for item in items[12:])
    assert sum(item.key_end - item.key_start for item in items) == sum(kv_lens)
    assert len(items) - 12 <= (50_000 - 2 * share) / 512 + 4


def test_a_tile_visits_only_the_span_of_its_queries_ranges(triton_device):
    ranges = [[300, 310], [900, 5], [200, 260], [-TOP, 0]] + [[TOP, TOP]] * 4 + [[990, TOP], [-TOP, -1]]
    items = plan(triton_device, EVEN | {"max_splits": 1}, [0, 16], [1000], ranges=ranges).items
    spans = {item.row // 16: (item.key_start, item.key_end) for item in items}
    assert spans == {0: (200, 310), 1: (0, 0), 2: (990, 993), 3: (0, 0)}  # The last tile's tokens have no range.
    assert all(
        item.key_start == item.key_end or (item.kv_start, item.kv_end) == spans[item.row // 16] for item in items
    )


def test_a_mixed_batch_fills_two_queues_longest_first(triton_device):
    header, items, *_ = plan(triton_device, SORTED | {"max_splits": 1}, [0, 1, 513, 514], [100, 512, 4000])
    assert header[:2] == [16, 2]
    assert [item.key_end for item in items] == [*range(512, 0, -32), 4000, 100]
    assert 0 < header[work_list.COMPUTE_BOUND_CTAS.value] < SORTED["num_ctas"]


def test_few_long_q_tiles_are_split_to_fill_the_gpu_and_many_are_not(triton_device):
    _, few, *_ = plan(triton_device, SORTED, [0, 32], [30_000])
    assert len(few) * SORTED["head_slices"] == SORTED["num_ctas"]
    _, many, *_ = plan(triton_device, SORTED, [0, 32 * 48], [30_000])
    assert len(many) == 48


@pytest.mark.parametrize("settings", [EVEN, SORTED], ids=["even", "sorted"])
def test_wild_lengths_stay_inside_the_buffers(triton_device, settings):
    offsets, kv_lens = [5, TOP, -TOP, 64, 0, 64, 0, 64], [TOP, -1, -TOP, 7, TOP, 0, 90]
    _, items, *_ = plan(triton_device, settings | {"max_q_tiles": 6}, offsets, kv_lens, max_tokens=64)
    assert items
    for item in items:
        assert 0 <= item.key_start <= item.key_end
        assert 0 <= item.q_start <= item.q_start + (item.row_end - 1) // 4 < 64
