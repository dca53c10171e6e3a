"""MLA's expanded form on the `triton` backend, as both engines' plugins run it."""

import numpy as np
import pytest
import torch

import attnhub
from attnhub.integrations import _mla

HEADS, RANK, UNROTATED, VALUE, PAGE = 2, 32, 16, 16, 4


@pytest.mark.parametrize("rotated", [16, 0])
def test_the_expanded_form_in_chunks_gives_the_absorbed_forms_answer(triton_device, monkeypatch, rotated):
    monkeypatch.setenv("ATTNHUB_BACKEND", "triton")
    q_lens, kv_lens, max_keys = [3, 5, 6, 20], [7, 5, 37, 23], 14
    with triton_device:
        rows, cache = torch.randn(160, 1, RANK + rotated), torch.zeros(40, PAGE, RANK + rotated)
        table, weight = torch.randperm(40).view(4, 10).int(), torch.randn(HEADS, UNROTATED + VALUE, RANK) / 6
        q = torch.randn(sum(q_lens) + 2, HEADS, UNROTATED + rotated)  # The last two rows are padding.
        out = torch.full((len(q), HEADS, VALUE), torch.nan)
        _mla.write_rows(rows[..., :RANK], rows[..., RANK:], cache[:, :, None], torch.arange(160), None)
    assert torch.equal(cache.view_as(rows), rows)

    step = _mla.split_prompts(q_lens, kv_lens, table, PAGE, max_keys)
    sizes = [[len(chunk.pages) for chunk in (*each.earlier, each.last)] for each in step]
    assert sizes == [[12], [14, 9, 14], [3, 20]]
    shape = {"head_dim": RANK + rotated, "value_dim": RANK, "page_size": PAGE}
    spec = attnhub.Spec(q_heads=HEADS, kv_heads=1, **shape, dtype=torch.float32, scale=0.2)
    plans = _mla.ExpandedPlans(spec, UNROTATED + rotated, VALUE, triton_device)
    plans.warm_up()
    plans.run(step, q, cache, lambda latent: (latent @ weight.flatten(0, 1).T, None), out)

    absorbed = torch.einsum("thd,hdr->thr", q[..., :UNROTATED], weight[:, :UNROTATED])
    batch, k = attnhub.Batch.paged(q_lens=q_lens, kv_lens=kv_lens, page_table=table), cache[:, :, None]
    absorbed = torch.cat([absorbed, q[..., UNROTATED:]], dim=-1)[:-2]
    latent = attnhub.prefill(absorbed, k, k[..., :RANK], batch, scale=0.2, backend="reference")
    expected = torch.einsum("thr,hdr->thd", latent, weight[:, UNROTATED:])
    torch.testing.assert_close(out[:-2], expected, atol=1e-5, rtol=1e-5)
    assert not out[-2:].any()


def test_expanding_pays_for_a_prompt_and_not_for_a_few_queries_after_a_long_prefix():
    savings = _mla.expansion_savings(q_lens=np.array([8, 2000, 1, 50]), kv_lens=np.array([8, 16_000, 900, 8000]))
    assert (savings > 0).tolist() == [True, True, False, False]


@pytest.mark.parametrize("columns", [8, 3])  # Rows of 3 cannot be copied 8 bytes at a time.
def test_concatenate_spreads_one_head_over_all(columns):
    first, rest = torch.randn(4, 5, 8).bfloat16().transpose(0, 1), torch.randn(5, 1, columns).bfloat16()
    assert torch.equal(_mla.concatenate(first, rest), torch.cat([first, rest.expand(-1, 4, -1)], dim=-1))
