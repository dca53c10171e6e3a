"""The registered mask and attention functions, called as transformers calls them."""

import itertools
import logging
import random
import sys

import pytest
import torch

import attnhub

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402
from transformers.models.llama.modeling_llama import eager_attention_forward  # noqa: E402

from attnhub.integrations.transformers import _attention, _band, _functions, _repeat  # noqa: E402
from attnhub.integrations.transformers._attention import attention  # noqa: E402
from attnhub.integrations.transformers._masks import create_mask  # noqa: E402

MODULE = torch.nn.Module()


def qkv(size, queries, keys, dtype=torch.float32):
    generator = torch.Generator().manual_seed(queries + keys)
    shapes = ((size, 4, queries, 16), (size, 2, keys, 16), (size, 2, keys, 8))
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def definition(q, k, v, seen):
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = (q.double() @ k.transpose(2, 3) / 4).masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2).to(q.dtype)


def causal(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def random_request(rng):
    """Arguments of a mask function: any window, cache offset, unwritten tail and unbroken padding."""
    past, queries, tail, window = rng.choice([0, 0, 3, 9]), rng.choice([1, 2, 7]), rng.choice([0, 4]), rng.randint(1, 9)
    function = rng.choice(
        [
            masking_utils.causal_mask_function,
            masking_utils.bidirectional_mask_function,
            masking_utils.sliding_window_causal_mask_function(window),
            masking_utils.sliding_window_bidirectional_mask_function(window),
        ]
    )
    at, total, kv_offset = torch.arange(past + queries), past + queries, rng.randint(0, past)
    runs = [sorted(rng.choice([0, total, rng.randint(0, total)]) for _ in range(2)) for _ in range(3)]
    padding = torch.stack([(at >= start) & (at < end) for start, end in runs])
    return {
        **{"batch_size": 3, "q_length": queries, "kv_length": total - kv_offset + tail, "kv_offset": kv_offset},
        **{"q_offset": rng.choice([past, torch.tensor(past)]), "mask_function": function, "local_size": window},
        "attention_mask": rng.choice([padding, padding, padding, None]),
    }


def test_every_band_is_the_mask_that_transformers_means():
    rng, kinds = random.Random(0), set()
    for _ in range(400):
        request = random_request(rng)
        seen = masking_utils.sdpa_mask(**request, allow_is_causal_skip=False)
        mask = create_mask(**request)
        if (band := mask.attnhub_band).window:
            kinds.add((band.window[0] >= 0, band.window[1] == 0, band.ragged))
        else:  # Only a window that reaches into the unwritten tail needs ranges.
            assert request["attention_mask"] is None and seen[..., -4:].any()
        q, k, v = qkv(3, request["q_length"], request["kv_length"])
        torch.testing.assert_close(attention(MODULE, q, k, v, mask)[0], definition(q, k, v, seen))
        assert torch.equal(mask == 0, seen)
    assert kinds == set(itertools.product([False, True], repeat=3)) - {(False, False, True)}


def random_function(rng, total):
    """A mask function as transformers composes them, and whether it has a part that only its model defines."""
    size, m = rng.randint(2, 6), masking_utils
    spans = torch.tensor([[rng.random() < 0.25 for _ in range(total)] for _ in range(3)]).cumsum(1)
    ids = rng.choice([torch.where(spans % 2 == 1, spans, -1), torch.where(spans == 0, 0, -1), spans % 2 - 1])
    chunks = m.chunked_causal_mask_function(size, torch.tensor([rng.randint(0, 3) for _ in range(3)]))
    windows = m.sliding_window_causal_mask_function(size), m.sliding_window_bidirectional_mask_function(size)
    function = rng.choice([m.causal_mask_function, m.bidirectional_mask_function, chunks, *windows])
    packed, own = rng.random() < 0.3, rng.random() < 0.2
    if own:
        function = m.and_masks(function, lambda b, h, i, j: j >= (i + b) // 3)
    if packed and hasattr(m, "remap_positions_for_packed_sequence"):
        positions = torch.arange(total) - torch.searchsorted(spans, spans)
        function = m.remap_positions_for_packed_sequence(function, positions)
    if rng.random() < 0.6:
        function = m.or_masks(function, m.blockwise_overlay(ids))
    if rng.random() < 0.3:
        function = m.and_masks(function, m.sliding_window_overlay(size + 1))
    return m.and_masks(function, m.packed_sequence_mask_function(spans)) if packed else function, own


def test_every_mask_of_one_run_per_query_is_a_band(monkeypatch):
    evaluated, evaluate, rng, kinds = [], _functions._evaluate, random.Random(0), set()
    monkeypatch.setattr(_functions, "_evaluate", lambda *a, **given: evaluated.append(1) or evaluate(*a, **given))
    monkeypatch.setattr(_functions, "_PAIRS_ON_CPU", 100)
    for _ in range(200):
        request = random_request(rng)
        request["mask_function"], own = random_function(rng, request["kv_length"] + request["kv_offset"])
        seen = masking_utils.sdpa_mask(**request, allow_is_causal_skip=False)
        evaluated.clear()
        mask, last = create_mask(**request), rng.randint(1, request["q_length"])
        q, k, v = qkv(3, request["q_length"], request["kv_length"])
        for given, rows in ((mask, slice(None)), (mask[:, :, -last:, :], slice(-last, None))):
            band = getattr(given, "attnhub_band", None)
            assert (band is not None) == (torch.nn.functional.pad(seen, (1, 1)).diff().sum(-1).max() <= 2)
            if band:
                kinds.add((bool(evaluated), "window" if band.window else next(iter(band.options))))
                expected = definition(q[:, :, rows], k, v, seen[:, :, rows])
                torch.testing.assert_close(attention(MODULE, q[:, :, rows], k, v, given)[0], expected)
            assert torch.equal(given == 0, seen[:, :, rows])
        assert evaluated or not own
    assert kinds >= {(False, "attention_chunk"), *itertools.product([False, True], ["window", "causal"])}


def test_a_backend_that_takes_no_ranges_leaves_them_to_the_fallback(monkeypatch, paths):
    def refuse(*args, **options):
        raise attnhub.Unsupported("key_ranges")

    monkeypatch.setattr(_band, "prefill", refuse)
    spans = masking_utils.blockwise_overlay(torch.tensor([[-1, 0, 0, -1, -1, -1]]))
    function = masking_utils.or_masks(masking_utils.causal_mask_function, spans)
    (q, k, v), seen = qkv(1, 6, 6), causal(6, 6)
    seen[1, 2] = True
    mask = create_mask(batch_size=1, q_length=6, kv_length=6, mask_function=function)
    torch.testing.assert_close(attention(MODULE, q, k, v, mask)[0], definition(q, k, v, seen))
    assert paths.dense == 1
    with pytest.raises(attnhub.Unsupported):
        attention(MODULE, q, k, v, create_mask(batch_size=1, q_length=6, kv_length=6))


@pytest.fixture
def triton_layer(monkeypatch):
    """Checks a causal layer on attnhub's own kernels, and returns how many layers so far took the long way."""
    pytest.importorskip("triton")
    monkeypatch.setenv("ATTNHUB_BACKEND", "triton")
    planned, attend = [], _band.Band.attend
    monkeypatch.setattr(_band.Band, "attend", lambda *args: planned.append(1) or attend(*args))
    monkeypatch.setattr(_repeat, "_growing", type(_repeat._growing)(4))

    def layer(mask, shift=0, scaling=0.25, by_token="q"):
        (size, _, queries, keys), device = mask.shape, mask.device
        q, k, v = (x + shift for x in qkv(size, queries, keys))
        expected = definition(q * (4 * scaling), k, v, causal(queries, keys))
        given = (
            x.transpose(1, 2).contiguous().transpose(1, 2) if name in by_token else x
            for name, x in zip("qkv", (q, k, v), strict=True)
        )
        got = attention(MODULE, *(x.to(device) for x in given), mask, scaling=scaling)[0]
        torch.testing.assert_close(got.cpu(), expected, atol=1e-4, rtol=1e-4)
        return len(planned)

    return layer


def step(queries, keys, **options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return create_mask(
        batch_size=2, q_length=queries, kv_length=keys, q_offset=keys - queries, device=device, **options
    )


def test_later_layers_reuse_the_first_ones_launch(triton_layer):
    mask = step(3, 6, allow_is_causal_skip=False)
    assert [triton_layer(mask), triton_layer(mask, shift=0.5)] == [1, 1]
    assert [triton_layer(mask, shift, 0.5, by_token="") for shift in (0, 0.5)] == [2, 3]  # This q has to be copied.


def test_later_steps_resize_the_first_ones_plan(triton_layer, monkeypatch):
    first, second = step(1, 5), step(1, 40)
    with torch.inference_mode():
        assert triton_layer(first) == 1
    assert [triton_layer(second), triton_layer(first), triton_layer(second, by_token="qk")] == [1] * 3
    assert [triton_layer(step(9, 9)), triton_layer(step(14, 20))] == [2, 2]
    monkeypatch.setenv("ATTNHUB_BACKEND", "torch")
    assert triton_layer(step(1, 7)) == 3


def test_a_resized_step_splits_its_keys_within_one_launch(triton_layer, monkeypatch):
    from attnhub.kernels.attention import passes, work_list

    steps, run = [], passes.Pass.run

    def watched(self, *args):
        steps.append((bool(self._list[work_list.MERGES.value]), self.launches_combine))
        run(self, *args)

    monkeypatch.setattr(passes.Pass, "run", watched)
    monkeypatch.setattr(passes.Pass, "_ctas_per_sm", lambda self: 30)  # More CTAs than key tiles, as on a GPU.
    assert [triton_layer(step(1, 700)), triton_layer(step(1, 701))] == [1, 1]
    assert steps[1] == (True, False)


@pytest.mark.parametrize("combine", [masking_utils.and_masks, masking_utils.or_masks])
@pytest.mark.parametrize("window", [None, 3])
def test_an_overlay_is_not_taken_for_a_window(combine, window):
    base = masking_utils.sliding_window_causal_mask_function(3) if window else masking_utils.causal_mask_function
    function = combine(base, lambda b, h, i, j: (i - j) % 2 == 0)
    request = {"batch_size": 1, "q_length": 6, "kv_length": 6, "mask_function": function, "local_size": window}
    q, k, v = qkv(1, 6, 6)
    expected = definition(q, k, v, masking_utils.sdpa_mask(**request, allow_is_causal_skip=False))
    torch.testing.assert_close(attention(MODULE, q, k, v, create_mask(**request))[0], expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_the_model_changes_in_place_is_used_as_changed(mode):
    q, k, v = qkv(1, 6, 6)
    seen = causal(6, 6)
    seen[:, :4] = True
    with mode():
        mask = create_mask(batch_size=1, q_length=6, kv_length=6)
        mask[..., :4] = 0
        torch.testing.assert_close(attention(MODULE, q, k, v, mask)[0], definition(q, k, v, seen))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", ["the mask", "the slice", "a view", "a broadcast", "neither"])
def test_a_mask_and_its_slices_share_their_values(write, mode, paths):
    (q, k, v), seen = qkv(1, 6, 6), causal(6, 6)
    with mode():
        mask = create_mask(batch_size=1, q_length=6, kv_length=6)
        rows = mask[:, :, -2:]
        assert torch.equal(mask[:, 0] + 1 == 1, seen[None])
        if write != "neither":
            views = {"a view": lambda: mask.view(6, 6), "a broadcast": lambda: torch.broadcast_tensors(mask)[0]}
            written = views[write]() if write in views else rows if write == "the slice" else mask
            written[..., -2, :] = 0
            seen[-2] = True
        torch.testing.assert_close(attention(MODULE, q, k, v, mask)[0], definition(q, k, v, seen))
        got = attention(MODULE, q[:, :, -2:], k, v, rows)[0]
    torch.testing.assert_close(got, definition(q[:, :, -2:], k, v, seen[-2:]))
    assert paths.dense == (0 if write == "neither" else 2)


def test_a_slice_of_a_mask_can_be_reshaped():
    mask, seen = create_mask(batch_size=2, q_length=6, kv_length=6), causal(6, 6).expand(2, 1, 6, 6)
    for index in ((..., -2, slice(None)), (..., slice(1, 4)), (slice(1, 2), 0, slice(None, None, 2))):
        assert torch.equal(mask[index].reshape(-1) == 0, seen[index].reshape(-1))
        assert torch.equal(mask[index].contiguous().view(-1) == 0, seen[index].reshape(-1))


def test_a_long_prompts_spans_are_read_and_never_evaluated(monkeypatch):
    monkeypatch.delattr(masking_utils, "sdpa_mask")
    at = torch.arange(200_000)
    spans = masking_utils.blockwise_overlay(torch.where(at % 1000 < 256, at // 1000, -1)[None])
    function = masking_utils.or_masks(masking_utils.causal_mask_function, spans)
    first, end = create_mask(
        batch_size=1, q_length=len(at), kv_length=len(at), mask_function=function
    ).attnhub_band.limits()
    assert not first.any() and torch.equal(end.flatten(), torch.maximum(at + 1, at // 1000 * 1000 + 256).int())


def test_a_long_prompts_mask_takes_no_memory_and_survives_a_move():
    mask = create_mask(batch_size=1, q_length=1_000_000, kv_length=1_000_000).contiguous().to("meta")
    assert mask.shape == (1, 1, 1_000_000, 1_000_000)
    assert mask.attnhub_band.device == mask.device == torch.device("meta")


@pytest.mark.parametrize(
    ("flag", "options"),
    [
        (True, {}),
        (False, {}),
        (False, {"is_causal": True}),
        (True, {"sliding_window": 2}),
        (False, {"sliding_window": 2}),
        (False, {"dropout": 0.5}),
    ],
)
def test_without_a_mask_every_key_is_seen_as_in_eager_attention(flag, options, paths):
    module = torch.nn.Module().eval()
    module.is_causal, module.num_key_value_groups = flag, 2
    q, k, v = qkv(2, 3, 6)
    expected = eager_attention_forward(module, q, k, v, None, scaling=0.25, **options)[0]
    for _ in range(2):
        torch.testing.assert_close(attention(module, q, k, v, None, **options)[0], expected)
    assert (paths.attnhub, len(paths.batches)) == (2, 1)


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "sinks": torch.ones(4)}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_global_state_does_not_change_the_fallback(dtype, options):
    (q, k, v), mask = qkv(2, 3, 6, dtype), causal(3, 6)[None, None]
    expected = attention(MODULE, q, k, v, mask, **options)[0]
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        got = attention(MODULE, q, k, v, mask, **options)[0]
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def test_the_mask_is_dense_if_torch_cannot_make_a_lazy_one(monkeypatch):
    class Gone:
        def __get__(self, instance, owner):
            raise AttributeError("_make_wrapper_subclass")

    monkeypatch.setattr(torch.Tensor, "_make_wrapper_subclass", Gone())
    q, k, v = qkv(1, 6, 6)
    got = attention(MODULE, q, k, v, create_mask(batch_size=1, q_length=6, kv_length=6))[0]
    torch.testing.assert_close(got, definition(q, k, v, causal(6, 6)))


def test_a_mask_that_hides_nothing_may_have_guessed_its_size():
    module = torch.nn.Module()
    module.is_causal = True
    mask = create_mask(batch_size=2, q_length=3, kv_length=3, mask_function=masking_utils.bidirectional_mask_function)
    q, k, v = qkv(2, 3, 6)
    torch.testing.assert_close(attention(module, q, k, v, mask)[0], definition(q, k, v, torch.tensor(True)))


def test_float64_and_shared_queries_fall_back():
    for q, k, v in (qkv(2, 3, 6, torch.float64), (qkv(1, 3, 6)[0], *qkv(2, 3, 6)[1:])):
        got = attention(MODULE, q, k, v, create_mask(batch_size=2, q_length=3, kv_length=6, q_offset=3))[0]
        torch.testing.assert_close(got, definition(q, k, v, causal(3, 6)))


def test_sinks_that_differ_by_token_fall_back():
    q, k, v = qkv(1, 3, 6)
    sinks = torch.randn(1, 4, 3, 1)
    rows = [attention(MODULE, q[:, :, [i]], k, v, None, s_aux=sinks[0, :, i, 0])[0] for i in range(3)]
    torch.testing.assert_close(attention(MODULE, q, k, v, None, sinks=sinks)[0], torch.cat(rows, 1))


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_dropout_is_applied(softcap):
    q, k, v = qkv(2, 50, 1)  # With one key, each output is dropped or doubled.
    out = attention(MODULE, q, k, v, None, dropout=0.5, softcap=softcap)[0]
    assert set((out / definition(q, k, v, torch.tensor(True))).round(decimals=3).flatten().tolist()) == {0, 2}


def test_a_fallback_is_logged_once(caplog):
    _attention._note_fallback.cache_clear()
    with caplog.at_level(logging.WARNING, "attnhub"):
        for _ in range(2):
            attention(MODULE, *qkv(1, 2, 2), None, position_bias=torch.zeros(1, 4, 2, 2))
    assert ["position_bias" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("name", ["head_mask", "never_heard_of"])
def test_an_unknown_argument_is_refused_until_it_is_declared_harmless(name, monkeypatch):
    monkeypatch.setattr(_attention, "IGNORED", set(_attention.IGNORED))
    plain = attention(MODULE, *qkv(1, 2, 2), None, **{name: None})[0]
    with pytest.raises(attnhub.Unsupported, match=name):
        attention(MODULE, *qkv(1, 2, 2), None, **{name: torch.ones(2)})
    attnhub.integrations.transformers.register(ignore=[name])
    assert torch.equal(attention(MODULE, *qkv(1, 2, 2), None, **{name: torch.ones(2)})[0], plain)


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (torch.ones(2, 2, dtype=torch.bool), {}, "attention_mask"),
        (torch.ones(2, 1, 2, 2, dtype=torch.int64), {}, "attention_mask"),
        (None, {"cu_seq_lens_q": torch.tensor([0, 2])}, "only one"),
        (None, {"indices": torch.zeros(2, 2, 1)}, "indices"),
        (None, {"indices": torch.zeros(2, 3, 1, dtype=torch.int32)}, "indices"),
        (None, {"block_indices": torch.zeros(2, 3, 2, 1, dtype=torch.int32)}, "block_indices"),
        (None, {"cu_seq_lens_q": torch.tensor([0, 2]), "cu_seq_lens_k": torch.tensor([0, 2])}, "one row"),
    ],
)
def test_ambiguous_input_is_refused(mask, options, message):
    with pytest.raises(attnhub.InvalidInput, match=message):
        attention(MODULE, *qkv(2, 2, 2), mask, **options)


def test_an_old_release_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(attnhub.Unsupported, match=r"4\.57\.1"):
        attnhub.integrations.transformers.register()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(attnhub.Unsupported, match="transformers cannot be imported"):
        attnhub.integrations.transformers.register()


def test_packed_sequences_beside_a_cache_are_refused():
    offsets = {"cu_seq_lens_q": torch.tensor([0, 1, 2]), "cu_seq_lens_k": torch.tensor([0, 1, 2])}
    mask = create_mask(batch_size=1, q_length=2, kv_length=5, q_offset=3)
    with pytest.raises(attnhub.InvalidInput, match="cached keys"):
        attention(MODULE, *qkv(1, 2, 5), mask, **offsets)
