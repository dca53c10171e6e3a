"""Pages in common are found, read once where that pays, and never taken for pages that a sequence does not hold."""

import numpy as np
import pytest

from attnhub.kernels.attention import work_list
from attnhub.kernels.attention.prefixes import PrefixPolicy
from tests.kernels.attention.schedule import EVEN, SORTED, TOP, plan

SHARING = PrefixPolicy(tile_rows=64, max_rows=16, slots=10_000, min_saved_keys=1000)


def table_of(paths, page_size):
    """Each path is a list of (name, keys), and parts with the same name are the same pages."""
    known, rows = {}, []
    for path in paths:
        parts = (known.setdefault(name, 100_000 * len(known) + np.arange(keys // page_size)) for name, keys in path)
        rows.append(np.concatenate(list(parts)))
    table = np.full((len(rows), max(map(len, rows))), -1)
    for at, row in zip(table, rows, strict=True):
        at[: len(row)] = row
    return table, [len(row) * page_size for row in rows]


def shared(device, table, kv_lens, page_size=16, q_lens=None, settings=EVEN, sharing=SHARING):
    """Plans, and checks that each sequence's partial results cover exactly its own pages. Returns the plan."""
    q_lens = q_lens or [1] * len(kv_lens)
    offsets, group = np.append(0, np.cumsum(q_lens)), settings["group"]
    planned = plan(device, settings, offsets, kv_lens, table=table, page_size=page_size, sharing=sharing)
    by_slot = {x.slot + row: (x, row) for x in planned.items if x.slot >= 0 for row in range(x.row_end - x.row)}
    merged = {(planned.items[first].seq, planned.items[first].row + row) for first, row in planned.merges}
    for b in np.flatnonzero(q_lens):
        own = [x for x in planned.items if x.seq == b and x.tokens < 0 and x.row_end == q_lens[b] * group]
        parts = list(own)
        for first_slot, stride, splits in planned.prefixes[b] if own[0].has_prefix else ():
            for item, row in (by_slot[first_slot + i * stride] for i in range(splits)):
                listed = planned.tokens[item.tokens + row // group :][: q_lens[b]]
                assert row % group == 0 and listed == list(range(offsets[b], offsets[b + 1]))
                assert item.key_end <= min(kv_lens[b] - q_lens[b], item.q_position)
                parts.append(item)
        assert ((b, own[0].row) in merged) == (len(parts) > 1) == (own[0].slot >= 0)
        assert len(parts) <= max(planned.header[work_list.MAX_PARTIALS.value], 1)
        keys = np.concatenate([np.arange(x.key_start, x.key_end) for x in parts])
        pages = np.concatenate([table.flat[x.base + np.arange(x.key_start, x.key_end) // page_size] for x in parts])
        assert sorted(keys) == list(range(kv_lens[b])) and (pages == table[b, keys // page_size]).all()
    if settings["num_shares"]:
        assert [item for share in planned.shares for item in share] == planned.items
        first = planned.header[work_list.SHARED_ITEMS.value]
        assert [x.tokens >= 0 for x in planned.items] == [at < first for at in range(len(planned.items))]
    return planned


def keys_read(planned):
    return sum(item.key_end - item.key_start for item in planned.items)


@pytest.mark.parametrize(("page_size", "settings"), [(1, EVEN), (128, EVEN), (16, SORTED)])
def test_interleaved_groups_beside_loners_are_each_read_once(triton_device, page_size, settings):
    paths = [[(b % 4 if b % 4 < 3 else f"alone {b}", 2048), (f"own {b}", 128)] for b in range(12)]
    planned = shared(triton_device, *table_of(paths, page_size), page_size, settings=settings)
    assert keys_read(planned) == 6 * 2048 + 12 * 128


def test_nested_prefixes_are_read_once_at_each_level(triton_device):
    paths = [[("system", 4096), (f"doc {b % 2}", 2048), (f"task {b % 4}", 1024), (b, 64)] for b in range(12)]
    assert keys_read(shared(triton_device, *table_of(paths, 16))) == 4096 + 2 * 2048 + 4 * 1024 + 12 * 64


def test_a_level_that_saves_too_little_is_passed_over(triton_device):
    paths = [[("greeting", 64), (f"doc {b % 2}", 4096), (f"word {b % 4}", 64), (b, 64)] for b in range(12)]
    assert keys_read(shared(triton_device, *table_of(paths, 16))) == 2 * (64 + 4096) + 12 * 128


@pytest.mark.parametrize(("keys", "sharing"), [(128, SHARING), (2048, SHARING._replace(min_saved_keys=7000))])
def test_nothing_is_shared_where_it_would_not_pay(triton_device, keys, sharing):
    table, kv_lens = table_of([[("prompt", keys), (b, 64)] for b in range(4)], 16)
    assert keys_read(shared(triton_device, table, kv_lens, sharing=sharing)) == sum(kv_lens)


def test_the_tiles_of_a_large_group_read_the_same_keys_in_step(triton_device):
    planned = shared(triton_device, *table_of([[("prompt", 32_768), (b, 64)] for b in range(18)], 16))
    ranges = [[(x.key_start, x.key_end) for x in planned.items if x.tokens == first] for first in (0, 9)]
    assert ranges[0] == ranges[1] and len(ranges[0]) >= 4
    assert all(len(share) == 1 for share in planned.shares[: 2 * len(ranges[0])])


def test_a_full_workspace_leaves_the_other_groups_to_read_alone(triton_device):
    table, kv_lens = table_of([[(b % 3, 2048), (f"own {b}", 64)] for b in range(9)], 16)
    assert keys_read(shared(triton_device, table, kv_lens, sharing=SHARING._replace(slots=50))) == 5 * 2048 + 9 * 64


@pytest.mark.parametrize("seed", range(6))
def test_any_table_keeps_each_sequence_on_its_own_pages(triton_device, seed):
    rng = np.random.default_rng(seed)
    size, page_size = 10, int(rng.choice([1, 24, 256]))
    table = np.tile(np.arange(6000 // page_size), (size, 1))
    for b in range(1, size):  # Fork from an earlier sequence, and now and then join it again.
        table[b] = table[rng.integers(b)]
        fork = rng.integers(table.shape[1])
        table[b, fork : fork + rng.choice([1, 10_000])] += 10_000 * b
    kv_lens = rng.integers(2500, table.shape[1] * page_size, size).tolist()
    q_lens = rng.choice([0, 1, 1, 1, 2, 4, 40], size).tolist()
    planned = shared(triton_device, table, kv_lens, page_size, q_lens, (EVEN, SORTED)[seed % 2] | {"group": 3})
    assert planned.header[work_list.SHARED_ITEMS.value]


def test_wild_values_stay_inside_the_buffers(triton_device):
    offsets, kv_lens = [0, 2, 0, 2, TOP, 1, 3, -TOP, 4], [TOP, TOP, 4000, -TOP, TOP, 3000, TOP, 0]
    table = np.full((8, 200), TOP)
    planned = plan(triton_device, EVEN, offsets, kv_lens, 64, table, page_size=16, sharing=SHARING)
    assert planned.header[work_list.SHARED_ITEMS.value]
    assert all(0 <= item.key_start <= item.key_end <= 3200 for item in planned.items)
