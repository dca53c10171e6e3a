"""`write_kv`, `rope_write` and `merge`."""

import random

import pytest
import torch

import attnhub
from attnhub.core.spec import DTYPES, FP8_DTYPES, LAYOUTS
from tests.api.cache.helpers import as_device_values, assert_rounded, bits, everywhere, paged_cache, same_bits  # noqa: F401


def new_tokens(tokens, heads, dims, dtype, device):
    """q, k and v as slices of one projection."""
    sizes = [(heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1])]
    fused = torch.randn(tokens, sum(h * d for h, d in sizes)).to(device, dtype)
    return [x.unflatten(1, size) for x, size in zip(fused.split([h * d for h, d in sizes], 1), sizes, strict=True)]


def table(positions, pairs, device, dtype=torch.float32):
    """cos and sin as halves of one tensor, as vLLM keeps them."""
    angles = torch.rand(positions, pairs) * 7
    return torch.cat([angles.cos(), angles.sin()], 1).to(device, dtype).chunk(2, 1)


def random_write(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, layout, page = rng.choice(DTYPES), LAYOUTS[seed % 3], rng.choice([1, 3, 16])
    heads, dims = rng.choice([((4, 2), (16, 16)), ((7, 1), (20, 12)), ((34, 17), (128, 128)), ((9, 1), (576, 512))])
    cache = (layout, 9, page, heads[1], dims, rng.choice([dtype] * 4 + list(FP8_DTYPES)), device)
    slots = torch.randperm(9 * page)[:4].to(device, rng.choice([torch.int32, torch.int64]))
    slots[rng.randrange(4)] = -1
    options = {"layout": layout}
    if rng.random() < 0.5:
        options |= {"k_scale": 0.3, "v_scale": torch.tensor([1.7], device=device)}
    gaps = heads[1] * dims[0] < 5000 and rng.random() < 0.4
    return rng, new_tokens(4, heads, dims, dtype, device), lambda: paged_cache(*cache, gaps), slots, options


@everywhere
@pytest.mark.parametrize("seed", range(24))
def test_write_kv_gives_the_oracles_bits(seed, backend, device):
    _, (_, k, v), cache, slots, options = random_write(seed, device)
    (*got, got_memory), (*want, want_memory) = cache(), cache()
    assert attnhub.write_kv(k, v, *got, slots, backend=backend, **options) is None
    attnhub.write_kv(k, v, *want, slots, backend="reference", **options)
    assert same_bits(got_memory, want_memory) and not same_bits(got_memory, cache()[2])


@everywhere
@pytest.mark.parametrize("seed", range(100, 124))
def test_rope_write_matches_the_oracle(seed, backend, device):
    rng, (q, k, v), cache, slots, options = random_write(seed, device)
    pairs = q.shape[2] // rng.choice([2, 2, 4, 8])
    cos, sin = table(50, pairs, device, rng.choice([torch.float32, q.dtype, torch.float64]))
    positions = torch.randint(50, (8,), device=device)[::2]
    options["interleaved"] = rng.random() < 0.5
    got, want, before = cache(), cache(), [x.clone() for x in (q, k, v)]
    out = attnhub.rope_write(q, k, v, *got[:2], positions, slots, cos, sin, backend=backend, **options)
    assert_rounded(
        out, attnhub.rope_write(q, k, v, *want[:2], positions, slots, cos, sin, backend="reference", **options)
    )
    assert_rounded(got[0], want[0])
    assert same_bits(got[1], want[1]) and all(map(same_bits, (q, k, v), before))
    attnhub.write_kv(k, v, *got[:2], slots, layout=options["layout"], backend="reference")
    attnhub.write_kv(k, v, *want[:2], slots, layout=options["layout"], backend="reference")
    assert same_bits(got[2], want[2])  # Nothing else was touched.


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_reads_what_was_written(layout):
    q, k, v = new_tokens(7, (4, 2), (16, 16), torch.float32, "cpu")
    *cache, _ = paged_cache(layout, 5, 4, 2, (16, 16), torch.float32, "cpu")
    scales = {"k_scale": 0.5, "v_scale": 3.0}
    attnhub.write_kv(k, v, *cache, [12, 13, 14, 15, 4, 5, 6], layout=layout, **scales)
    paged = attnhub.Batch.paged(q_lens=[7], kv_lens=[7], page_table=[[3, 1]], layout=layout)
    want = attnhub.prefill(q, k, v, attnhub.Batch.ragged(q_lens=[7]))
    torch.testing.assert_close(attnhub.prefill(q, *cache, paged, **scales), want)


@everywhere
@pytest.mark.parametrize(("interleaved", "want"), [(False, [-3, 2, 1, 4, 5]), (True, [-2, 1, 3, 4, 5])])
def test_a_quarter_turn_of_the_first_pair(interleaved, want, backend, device):
    x, cache = torch.arange(1.0, 6, device=device).view(1, 1, 5), torch.zeros(2, 1, 1, 1, 5, device=device)
    cos, sin = torch.tensor([[[0.0, 1]], [[1, 0]]], device=device)
    out = attnhub.rope_write(x, x, x, *cache, [0], [0], cos, sin, interleaved=interleaved, backend=backend)
    assert out.flatten().tolist() == cache[0].flatten().tolist() == want and torch.equal(cache[1, 0], x)


@everywhere
@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_fp8_rounds_to_the_nearest_even_and_saturates(dtype, backend, device):
    codes = torch.arange(128, dtype=torch.uint8)
    values = codes.view(dtype).float()
    codes, values = codes[values.isfinite()], values[values.isfinite()]
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat(
        [values, ties, ties.nextafter(values[:-1]), ties.nextafter(values[1:]), torch.tensor([1e9, torch.inf])]
    )
    want = torch.cat([codes, codes[1:] & 254, codes[:-1], codes[1:], codes[-1:], codes[-1:]]).view(dtype).float()
    x, want = (torch.cat([t, torch.tensor([torch.nan])]).to(device).view(1, 1, -1) for t in (x, want))
    cache = torch.zeros(2, 1, *x.shape, device=device).to(dtype)
    attnhub.write_kv(x, -x, *cache, [0], backend=backend)
    torch.testing.assert_close(cache[:, 0].float(), torch.stack([want, -want]), rtol=0, atol=0, equal_nan=True)


@everywhere
@pytest.mark.usefixtures("as_device_values")
@pytest.mark.parametrize("slots", [[-1, -7, -(2**40)], [20, 2**32 + 3, 2**62], [-1, 19, 20]])
def test_a_slot_outside_the_cache_writes_nothing(slots, backend, device):
    _, k, v = new_tokens(3, (2, 2), (8, 8), torch.float16, device)
    (*got, got_memory), (*want, want_memory) = (paged_cache("NHD", 5, 4, 2, (8, 8), k.dtype, device) for _ in "ab")
    bits(got[0])[0, 0] = bits(want[0])[0, 0] = 0x7D01  # A signalling NaN, which arithmetic would change.
    scale = torch.ones((), device=device)
    attnhub.write_kv(k, v, *got, torch.tensor(slots, device=device), k_scale=scale, backend=backend)
    if 19 in slots:
        want[0][4, 3], want[1][4, 3] = k[1], v[1]
    assert same_bits(got_memory, want_memory)


@everywhere
@pytest.mark.usefixtures("as_device_values")
def test_a_position_outside_the_table_gives_nan_and_writes_nothing(backend, device):
    q, k, v = new_tokens(4, (2, 2), (8, 8), torch.float32, device)
    (*got, memory), before = (paged_cache("NHD", 1, 4, 2, (8, 8), k.dtype, device) for _ in "ab")
    positions, slots = torch.tensor([[-1, 5, 6, 2**40], [0, 1, 2, 3]], device=device)
    out = attnhub.rope_write(q, k, v, *got, positions, slots, *table(6, 4, device), backend=backend)
    assert out.isnan().flatten(1).sum(1).tolist() == [16, 0, 16, 16]
    assert (got[0] != before[0]).flatten(2).any(2).tolist() == [[False, True, False, False]]
    assert (memory != before[2]).sum() == 32


@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_offsets_past_32_bits(layout, backend, device):
    """On the CPU, only the pages that are touched take memory."""
    q, k, v = new_tokens(4, (2, 2), (8, 8), torch.float16, device)
    memory = torch.empty(2**32 + 2**21, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    small = paged_cache(layout, 4, 2, 2, (8, 8), memory.dtype, device)[:2]
    large = [
        memory.as_strided((4098, *x.shape[1:]), (2**20, *x.stride()[1:]), at)
        for x, at in zip(small, (0, 64), strict=True)
    ]
    pages = [2047, 2048, 4095, 4097]
    rope = ([3, 1, 2, 0], *table(4, 4, device))
    attnhub.rope_write(q, k, v, *small, rope[0], [1, 3, 5, 7], *rope[1:], layout=layout, backend=backend)
    attnhub.rope_write(q, k, v, *large, rope[0], [2 * p + 1 for p in pages], *rope[1:], layout=layout, backend=backend)
    axis = {"NHD": 1, "HND": 2, "blocked": 3}[layout]
    for a, b in zip(small, large, strict=True):
        assert torch.equal(bits(a).select(axis, 1), torch.stack([bits(b)[p] for p in pages]).select(axis, 1))


@everywhere
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 3, 20), (2, 3, 4, 128), (3, 1100), (7,), (0, 4, 8)])
def test_merge_matches_the_oracle(shape, dtype, backend, device):
    out_a, out_b = torch.randn(*shape, 2).to(device, dtype).unbind(-1)
    lse_a, lse_b = (torch.randn(*shape[:-1], 2, device=device) * 3 + 200).unbind(-1)
    sides = (out_a, lse_a, out_b.contiguous(), lse_b)
    (out, lse), want = attnhub.merge(*sides, backend=backend), attnhub.merge(*sides, backend="reference")
    assert_rounded(out, want[0])
    assert_rounded(lse, want[1])


@everywhere
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy.
def test_merge_ignores_a_side_with_no_keys(backend, device):
    inf, nan = torch.inf, torch.nan
    lse_a, lse_b = torch.tensor([[-inf, 2, -inf, nan, 1, -inf], [3, -inf, -inf, 1, nan, nan]], device=device)
    out_a, out_b = torch.tensor([[nan, 5, nan, 1, 1, 1], [7, inf, nan, 1, 1, 1]], device=device)[..., None]
    out, lse = attnhub.merge(out_a, lse_a, out_b, lse_b, backend=backend)
    want = torch.tensor([[7, 5, 0, nan, nan, nan], [3, 2, -inf, nan, nan, nan]], device=device)
    torch.testing.assert_close(torch.stack([out[:, 0], lse]), want, rtol=0, atol=0, equal_nan=True)


def test_merged_halves_equal_one_pass():
    q, k, v = new_tokens(90, (4, 2), (16, 16), torch.float32, "cpu")

    def attend(keys, causal):
        batch = attnhub.Batch.ragged(q_lens=[9], kv_lens=[len(k[keys])])
        return attnhub.prefill(q[:9], k[keys], v[keys], batch, causal=causal, return_lse=True)

    merged = attnhub.merge(*attend(slice(81), False), *attend(slice(81, 90), True))
    torch.testing.assert_close(merged, attend(slice(90), True))
