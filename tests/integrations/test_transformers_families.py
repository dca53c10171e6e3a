"""Families with image spans, shared caches or lists of keys, and those that cannot use attnhub."""

import copy
import logging
import types

import pytest
import torch

import attnhub

transformers = pytest.importorskip("transformers")

from attnhub.integrations.transformers import _attention, _lazy, _sparse  # noqa: E402
from attnhub.integrations.transformers._masks import create_mask  # noqa: E402
from tests.integrations.test_transformers import both  # noqa: E402
from tests.integrations.test_transformers_calls import causal, definition, qkv  # noqa: E402
from tests.integrations.tiny import LAYERS, assert_same, generate, model, prompts, with_images  # noqa: E402

OLD = transformers.__version__.startswith("5.17")
SPARSE = [
    pytest.param(kind, marks=pytest.mark.skipif(kind not in transformers.CONFIG_MAPPING, reason="not in this release"))
    for kind in ("deepseek_v32", "glm_moe_dsa", "qwen4_text", "minimax_m3_vl_text")
]


@pytest.fixture
def dense_masks(monkeypatch):
    """The shapes of the lazy masks whose values were asked for."""
    shapes, inner = [], _lazy.LazyMask.materialize
    monkeypatch.setattr(_lazy.LazyMask, "materialize", lambda mask: shapes.append(mask.shape) or inner(mask))
    return shapes


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "paligemma"])
def test_images(kind, paths, dense_masks):
    inputs = with_images(kind)
    got, expected = both(kind, lambda m: m(**inputs).logits[inputs["attention_mask"].bool()])
    assert_same(got, expected)
    assert any(batch._meta.masks for batch in paths.batches)
    for cache in ("dynamic", "static"):
        assert_same(*both(kind, lambda m, cache=cache: generate(m, inputs, cache, tokens=3)))
    assert not paths.dense and not dense_masks


def test_right_padding_may_have_the_prefixs_token_type(paths):
    inputs = with_images("paligemma", "right")
    inputs["token_type_ids"] *= inputs["attention_mask"]
    assert_same(*both("paligemma", lambda m: m(**inputs).logits))
    assert paths.attnhub and not paths.dense


def test_token_types_that_mark_no_image_need_no_ranges(paths):
    inputs = prompts("left") | {"token_type_ids": torch.zeros(3, 12, dtype=torch.long)}
    assert_same(*both("gemma3", lambda m: generate(m, inputs, "dynamic", tokens=2)))
    assert paths.attnhub == 2 * LAYERS and not any(batch._meta.masks for batch in paths.batches)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_generation(kind, padding, cache, paths, dense_masks, caplog):
    _sparse._warn_of_padding.cache_clear()
    got, expected = both(kind, lambda m: generate(m, prompts(padding), cache, tokens=3)[1])
    reads_padding = OLD and "minimax" in kind and padding == "left"
    assert ("scores left padding" in caplog.text) == reads_padding
    rows = slice(1 if reads_padding else None)  # The first prompt has no padding.
    assert_same(got[rows], expected[rows])
    assert (paths.sparse, paths.dense) == (3 * LAYERS, 0)
    # 5.17's indexers add the mask to their own scores.
    assert not dense_masks or (OLD and "minimax" not in kind)


@pytest.mark.parametrize("padding", ["none", "right", "holes"])
@pytest.mark.parametrize("kind", SPARSE[::3])
def test_a_sparse_models_logits_and_weights(kind, padding):
    inputs = prompts(padding)
    rows = inputs["attention_mask"].bool()
    assert_same(*both(kind, lambda m: m(**inputs).logits[rows]))
    got, expected = both(kind, lambda m: copy.deepcopy(m)(**inputs, output_attentions=True).attentions[-1])
    assert_same(got.transpose(1, 2)[rows], expected.transpose(1, 2)[rows])


def test_unpadded_blocks_are_not_expanded(monkeypatch):
    sizes, inner = [], _sparse.sparse
    monkeypatch.setattr(_sparse, "sparse", lambda *a, **given: sizes.append(given["block_size"]) or inner(*a, **given))
    generate(model("minimax_m3_vl_text", "attnhub"), prompts("none"), "dynamic", tokens=2)
    assert sizes == [3] * 2 * LAYERS


@pytest.mark.parametrize(
    "case", ["causal", "not causal", "said to be causal", "packed", "as a mask", "more lists than KV heads"]
)
def test_lists_of_keys(case, paths):
    (q, k, v), options, mask = qkv(1, 6, 6), {}, create_mask(batch_size=1, q_length=6, kv_length=6)
    heads = 4 if case == "more lists than KV heads" else 1
    lists = torch.rand(1, heads, 6, 6, generator=torch.Generator().manual_seed(0)).argsort()[..., :3]
    lists = torch.cat(
        [lists.where(lists != torch.arange(6)[:, None], -1), torch.arange(6).expand(1, heads, 6)[..., None]], -1
    )
    listed = (lists[..., None] == torch.arange(6)).any(-2)
    seen = listed & causal(6, 6)
    if case in ("not causal", "said to be causal"):
        mask, options, seen = None, {"is_causal": case != "not causal"}, listed
    elif case == "packed":
        options = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 2, 6]))
        seen[..., 2:, :2] = False
    elif case == "as a mask":  # Where an entry that is repeated counts once.
        lists = lists.where(lists <= torch.arange(6)[:, None], -1)
        mask, lists = _lazy.mask_of_lists(torch.cat([lists, lists[..., :1]], -1), 6, q.dtype, None), None
    got = _attention.attention(torch.nn.Module(), q, k, v, mask, indices=lists, **options)[0]
    torch.testing.assert_close(got, definition(q, k, v, seen))
    assert paths.dense == 1 - paths.sparse == (case in ("not causal", "said to be causal", "more lists than KV heads"))


@pytest.mark.parametrize(
    ("indexer", "message"), [(None, "block_size"), (types.SimpleNamespace(block_size=2), "no mask")]
)
def test_blocks_that_cannot_be_understood_are_refused(indexer, message):
    blocks = torch.zeros(1, 2, 2, 1, dtype=torch.int32)
    with pytest.raises(attnhub.Unsupported, match=message):
        _attention.attention(types.SimpleNamespace(indexer=indexer), *qkv(1, 2, 2), None, block_indices=blocks)


@pytest.mark.parametrize(
    ("kind", "implementation", "warned"),
    [("bloom", "attnhub", ["BloomForCausalLM"]), ("bloom", "eager", []), ("paligemma", "attnhub", [])],
)
def test_a_model_that_would_never_call_attnhub_gets_a_warning(kind, implementation, warned, caplog):
    with caplog.at_level(logging.WARNING, "attnhub"):
        model.__wrapped__(kind, implementation)
    assert [each.split()[0] for each in caplog.messages if "never calls attnhub" in each] == warned


@pytest.mark.parametrize("kind", ["gpt_neo", "git", "sam"])
def test_a_model_that_cannot_take_attnhub_says_so(kind):
    attnhub.integrations.transformers.register()
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"), pytest.raises(attnhub.Unsupported, match=r"Attention is attention code of .*'eager'"):
        transformers.AutoModel.from_config(config, attn_implementation="attnhub")
