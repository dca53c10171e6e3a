"""`rope_padded`."""

import math

import pytest
import torch

import attnhub
from tests.api.cache.helpers import as_device_values, assert_rounded, everywhere, padded_mask, same_bits  # noqa: F401

DYNAMIC = {
    "use_dynamic_scaling": True,
    "dynamic_old_context_len": 700.0,
    "dynamic_scale_factor": 8.0,
    "dynamic_low_freq_factor": 2.0,
    "dynamic_high_freq_factor": 20.0,
}
KEYWORDS = [
    {},
    {"theta": 5e5},
    {"linear_scale": 4.0},
    {"adjacents": False},
    {"internal_dtype": "f32"},
    {"internal_dtype": "f64"},
    {"internal_dtype": "f64", "adjacents": False, **DYNAMIC},
    {"use_dynamic_scaling": True},
    DYNAMIC,
    DYNAMIC | {"dynamic_high_freq_factor": 1.5},
    {"first_seqpos": [7, 0, 150]},
    {"seqpos": [3, 170, 0, 41]},
]


def inputs(tokens, rows, dtype, device, *, heads=(10, 2), dim=100, groups=()):
    sizes = [(tokens, heads[0]), (tokens, heads[1]), (tokens, heads[1]), (rows, heads[1]), (rows, heads[1])]
    return [torch.randn(1, n, *groups, h, dim).to(device, dtype) for n, h in sizes]


def check(tensors, bias, written, backend, **options):
    """Compare with the oracle. `written` lists the cache's rows that may change."""
    before, want = ([x.clone() for x in tensors] for _ in "ab")
    out = attnhub.rope_padded(*tensors, bias, backend=backend, **options)
    assert_rounded(out, attnhub.rope_padded(*want, bias, backend="reference", **options))
    assert_rounded(tensors[3][0, written], want[3][0, written])
    assert same_bits(tensors[4][0, written], tensors[2][0, : len(written)])
    for got, old in zip(tensors[3:], before[3:], strict=True):
        old[0, written] = got[0, written]
    assert all(map(same_bits, tensors, before))
    return out


@everywhere
@pytest.mark.parametrize("options", KEYWORDS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_keyword(options, dtype, backend, device):
    mask = padded_mask([2, 1, 1], [2, 87, 40], 87, device)
    check(inputs(4, 3 * 87, dtype, device), mask, [0, 1, 173, 213], backend, **options)


@everywhere
@pytest.mark.parametrize(("groups", "adjacents"), [((), True), ((3,), False)])
@pytest.mark.parametrize(("heads", "dim"), [((5, 1), 4098), ((32, 8), 128), ((200, 3), 64), ((1, 1), 2)])
def test_shapes(heads, dim, groups, adjacents, backend, device):
    tensors = inputs(2, 10, torch.float16, device, heads=heads, dim=dim, groups=groups)
    check(tensors, attnhub.Batch.padded(kv_lens=[5, 2]), [4, 6], backend, adjacents=adjacents)


@everywhere
@pytest.mark.parametrize("position", [257, 4095, 65_535, 10**9, -12_345])
def test_angles_are_accurate_at_any_position(position, backend, device):
    x, cache = (
        torch.tensor([1.0, 0] * 64, device=device).view(1, 1, 1, 128),
        torch.zeros(2, 1, 1, 1, 128, device=device),
    )
    out = attnhub.rope_padded(x, x, x, *cache, attnhub.Batch.padded(kv_lens=[1]), seqpos=[position], backend=backend)
    want = [f(position * 10000 ** (-pair / 64)) for pair in range(64) for f in (math.cos, math.sin)]
    assert out.flatten().tolist() == pytest.approx(want, abs=5e-7)


def test_dynamic_scaling_is_llama_3s():
    transformers = pytest.importorskip("transformers")
    parameters = {
        "factor": 8.0,
        "low_freq_factor": 2.0,
        "high_freq_factor": 20.0,
        "original_max_position_embeddings": 700,
    }
    config = transformers.LlamaConfig(rope_parameters={"rope_type": "llama3", "rope_theta": 1e4, **parameters})
    frequencies, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    x = torch.tensor([1.0, 0] * 64).view(1, 1, 1, 128)
    out = attnhub.rope_padded(x, x, x, *torch.zeros(2, 1, 2, 1, 128), attnhub.Batch.padded(kv_lens=[2]), **DYNAMIC)
    torch.testing.assert_close(torch.view_as_complex(out.view(64, 2)).angle(), frequencies, rtol=1e-5, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_sequence_of_65536_tokens(device):
    tensors = inputs(65_536, 65_536, torch.bfloat16, device, heads=(1, 1), dim=64)
    check(tensors, attnhub.Batch.padded(q_lens=[65_536], kv_lens=[65_536]), list(range(65_536)), None)


@everywhere
@pytest.mark.parametrize("size", [1, 256, 257, 70_000])
def test_tokens_find_their_sequences_among_empty_ones(size, backend, device):
    seqs = sorted({0, size // 2, size - 2, size - 1} & set(range(size)))
    q_lens = torch.zeros(size, dtype=torch.int64).index_fill(0, torch.tensor(seqs), 2)
    batch = attnhub.Batch.padded(q_lens=q_lens.to(device), kv_lens=[3] * size)
    tensors = inputs(2 * len(seqs), 3 * size, torch.float32, device, heads=(1, 1), dim=4)
    check(tensors, batch, [3 * b + i for b in seqs for i in (1, 2)], backend, first_seqpos=torch.arange(size))


@everywhere
def test_kv_starts_move_the_write_and_not_the_position(backend, device):
    tensors = inputs(3, 16, torch.float32, device)
    lengths = {"q_lens": [2, 1], "kv_lens": [3, 4]}
    moved = check(tensors, attnhub.Batch.padded(**lengths, kv_starts=[5, 1]), [6, 7, 12], backend)
    assert torch.equal(moved, check(tensors, attnhub.Batch.padded(**lengths), [1, 2, 11], backend))


@everywhere
def test_a_cache_may_keep_its_batch_axis_and_any_strides(backend, device):
    tensors, batch = inputs(2, 10, torch.float32, device), attnhub.Batch.padded(kv_lens=[5, 2])
    strided = [x.transpose(1, 3).contiguous().transpose(1, 3) for x in tensors[:3]]
    strided += [x.view(2, 5, 2, 100).transpose(1, 2).contiguous().transpose(1, 2) for x in tensors[3:]]
    assert_rounded(attnhub.rope_padded(*strided, batch, backend=backend), check(tensors, batch, [4, 6], backend))
    for got, want in zip(strided[3:], tensors[3:], strict=True):
        assert_rounded(got.reshape(want.shape), want)


@everywhere
@pytest.mark.parametrize(("new", "cached"), [(4, 4), (1, 4), (4, 1)])
def test_heads_of_stride_0_count_as_one(new, cached, backend, device):
    tensors, batch = (
        inputs(2, 10, torch.float32, device, heads=(4, 1), groups=(2,)),
        attnhub.Batch.padded(kv_lens=[5, 2]),
    )
    expanded = [
        x.clone().expand(-1, -1, -1, n, -1) for x, n in zip(tensors, (4, new, new, cached, cached), strict=True)
    ]
    assert_rounded(attnhub.rope_padded(*expanded, batch, backend=backend), check(tensors, batch, [4, 6], backend))
    for got, want in zip(expanded[3:], tensors[3:], strict=True):
        assert_rounded(got[..., :1, :], want)


@everywhere
@pytest.mark.parametrize("adjacents", [True, False])
def test_out_q_may_be_xq(adjacents, backend, device):
    tensors, batch = inputs(2, 10, torch.float32, device), attnhub.Batch.padded(kv_lens=[5, 2])
    want = attnhub.rope_padded(*tensors, batch, adjacents=adjacents, backend=backend)
    assert attnhub.rope_padded(*tensors, batch, adjacents=adjacents, out_q=tensors[0], backend=backend) is tensors[0]
    assert torch.equal(tensors[0], want)


@everywhere
def test_a_masks_tensors_count_and_not_its_lists(backend, device):
    mask = padded_mask([1, 1], [99, 0], 5, device)
    mask.k_seqinfo.seqlen.copy_(torch.tensor([5, 2]))
    check(inputs(2, 10, torch.float32, device), mask, [4, 6], backend)


@everywhere
@pytest.mark.usefixtures("as_device_values")
def test_spare_rows_give_0_and_write_nothing(backend, device):
    tensors = inputs(4, 15, torch.float32, device)
    tensors[0][0, 2:] = torch.nan
    q_lens, kv_lens = torch.tensor([[1, 1, 0], [5, 2, 3]], device=device)
    assert not check(tensors, attnhub.Batch.padded(q_lens=q_lens, kv_lens=kv_lens), [4, 6], backend)[0, 2:].any()


@everywhere
@pytest.mark.usefixtures("as_device_values")
@pytest.mark.parametrize(
    ("cu_seqlens_q", "kv_lens", "kv_starts"),
    [
        ([0, 1, 2], [0, 6], [0, 0]),
        ([0, 1, 2], [-(2**31), 2**32 + 1], [0, 0]),
        ([0, 1, 2], [3, 3], [-3, 3]),
        ([0, 2**40, -5], [3, -9], [0, 0]),
    ],
)
def test_bad_lengths_on_the_device_write_nothing(cu_seqlens_q, kv_lens, kv_starts, backend, device):
    tensors = inputs(2, 30, torch.float32, device)
    given = {"cu_seqlens_q": cu_seqlens_q, "kv_lens": kv_lens, "kv_starts": kv_starts}
    batch = attnhub.Batch.padded(**{name: torch.tensor(x, device=device) for name, x in given.items()})
    before = [x.clone() for x in tensors]
    attnhub.rope_padded(*tensors[:3], *(cache[:, 10:20] for cache in tensors[3:]), batch, backend=backend)
    assert all(map(same_bits, tensors, before))


@pytest.mark.gpu
@pytest.mark.parametrize("options", KEYWORDS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize(("dtype", "groups"), [(torch.bfloat16, ()), (torch.float32, (3,))])
def test_agrees_with_xformers(options, dtype, groups):
    ops = pytest.importorskip("xformers.ops")
    mask = ops.fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 1, 1], 87, [2, 87, 40])
    options = {name: torch.tensor(x, device="cuda") if isinstance(x, list) else x for name, x in options.items()}
    ours = inputs(4, 3 * 87, dtype, "cuda", groups=groups)
    ours.append(torch.empty_like(ours[0]))
    theirs = [x.clone() for x in ours]
    with torch.no_grad():
        attnhub.rope_padded(*ours[:5], mask, out_q=ours[5], **options)
        ops.rope_padded(*theirs[:5], mask, out_q=theirs[5], **options)
    # xformers' float32 angles are about 5e-5 out at these positions.
    torch.testing.assert_close(ours, theirs, atol=3e-4, rtol=torch.finfo(dtype).eps)
