"""The snippets of the API pages and of the page on migrating, against torch's own attention."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import attnhub

Q_LENS, KV_LENS, TABLE = [3, 1], [20, 5], [[2, 0], [3, 1]]


def run_page(name, until=None):
    """The names that a page's snippets leave, up to a heading."""
    page, names = (Path(__file__).parents[2] / "docs" / name).read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", page[: page.index(until)] if until else page, re.DOTALL):
        exec(snippet, names)
    return SimpleNamespace(**names)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def attend(q, k, v, causal=True, scale=None):
    """One sequence, `[tokens, H, D]`, aligned to the bottom right."""
    mask = torch.ones(len(q), len(k), dtype=bool).tril(len(k) - len(q) if causal else len(k))
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1)


@pytest.fixture(scope="module")
def page():
    return run_page("migrating.md")


@pytest.fixture(scope="module")
def step():
    torch.manual_seed(0)
    q, cache = torch.randn(4, 4, 32), torch.randn(4, 2, 16, 2, 32)
    k, v = cache.unbind(1)
    padded = [x[TABLE, ...].flatten(1, 2) for x in (k, v)]

    def right(**options):
        each = zip(q.split(Q_LENS), *padded, KV_LENS, strict=True)
        return torch.cat([attend(q, k[:n], v[:n], **options) for q, k, v, n in each])

    return SimpleNamespace(q=q, k=k, v=v, cache=cache, padded=padded, right=right, cu_q=ints([0, 3, 4]))


def test_flash_attn(page):
    assert_close(page.out[1], attend(page.q[1], page.k[1], page.v[1]))
    assert_close(page.last, page.out[:, -1:])


@pytest.mark.parametrize("causal", [False, True])
def test_sdpa(page, causal):
    q, (k, v) = torch.randn(2, 4, 3, 32), torch.randn(2, 2, 2, 7, 32)
    assert_close(page.sdpa(q, k, v, causal), scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True))


def test_xformers(page, step):
    queries, keys = SimpleNamespace(seqstart=step.cu_q, max_seqlen=3), SimpleNamespace(seqlen=ints(KV_LENS), padding=32)
    k, v = (x.flatten(0, 1)[None] for x in step.padded)
    out = page.xformers_padded(step.q[None], k, v, SimpleNamespace(q_seqinfo=queries, k_seqinfo=keys))
    assert_close(out, step.right()[None])


def test_flashinfer(page, step):
    spec = attnhub.Spec(q_heads=4, kv_heads=2, head_dim=32, dtype=torch.float32, page_size=16, return_lse=True)
    plan = attnhub.Plan(spec, "cpu")
    page.flashinfer_plan(plan, step.cu_q, ints([0, 2, 3]), ints([2, 0, 3]), ints([4, 5]))
    out, lse = page.flashinfer_run(plan, step.q, step.cache)
    assert_close(out, step.right())
    assert_close(lse[3, 0], (step.k[3, :5, 0] @ step.q[3, 0] / math.sqrt(32)).exp().sum().log2())


def test_cudnn(page, step):
    lengths = (ints(each).view(2, 1, 1, 1) for each in (Q_LENS, KV_LENS))
    out = page.cudnn_prefill(step.q, step.k.transpose(1, 2), step.v.transpose(1, 2), 0.3, *lengths, ints(TABLE), True)
    assert_close(out, step.right(scale=0.3))


def test_paged_attention(page, step):
    k, v = step.k.unflatten(3, (8, 4)).permute(0, 2, 3, 1, 4).contiguous(), step.v.permute(0, 2, 3, 1).contiguous()
    out = torch.empty(2, 4, 32)
    page.paged_attention(out, step.q[2:], k, v, 0.3, ints(TABLE), ints(KV_LENS), 20)
    assert_close(out, step.right(scale=0.3)[2:])


def test_aiter(page, step):
    slots, (k, v) = ints([*range(32, 48), *range(4), *range(48, 53)]), (x.flatten(0, 1) for x in (step.k, step.v))
    assert_close(page.aiter_prefill(step.q, k, v, step.cu_q, ints([0, 20, 25]), slots, 3), step.right(causal=False))


@pytest.mark.parametrize("mode", [0, 3])
def test_ascend(page, step, mode):
    out = page.ascend_paged(
        step.q, step.k.flatten(2), step.v.flatten(2), [3, 4], KV_LENS, ints(TABLE), sparse_mode=mode
    )
    assert_close(out, step.right(causal=mode == 3, scale=1.0), atol=1e-4, rtol=1e-4)


def test_mla_decode_is_attention_over_the_expanded_heads():
    run_page("api.md")
    mla = run_page("api.md", until="## Spec, Plan and explain")
    rows = mla.cache[[3, 1]].flatten(0, 2)[:70]
    assert torch.equal(rows[-1], torch.cat([mla.latent[0, 0], mla.k_rope[0, 0]]))
    k, v = (torch.einsum("tl,hdl->thd", rows[:, :512], weights) for weights in (mla.w_k, mla.w_v))
    k = torch.cat([k, rows[:, None, 512:].expand(-1, 16, -1)], -1)
    assert_close(mla.out[:1], attend(torch.cat([mla.q, mla.q_rope], -1)[:1], k, v), atol=1e-4, rtol=1e-4)


def test_the_mla_write_stores_the_latent_and_then_the_rotated_key():
    mla = run_page("cache-ops.md")
    rows, turn = mla.cache[7, :3, 0], torch.polar(torch.ones(()), mla.angles[:3])
    assert torch.equal(rows[:, :512], mla.latent[:, 0])
    assert_close(rows[:, 512:], torch.view_as_real(torch.view_as_complex(mla.k_rope.view(3, 32, 2)) * turn).flatten(1))
