"""The backend with SGLang's own layers and pools, in this process, for what no tiny model reaches."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import attnhub

pytestmark = pytest.mark.usefixtures("sglang_here")
HEADS, KV_HEADS, DIM = 6, 2, 16
TREE = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 2, "speculative_num_draft_tokens": 6}


@pytest.fixture
def runner(monkeypatch):
    """A model runner with one layer, `model.attn`."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    from attnhub.integrations.sglang import _backend, _layers, _refusals

    options = SimpleNamespace(
        attn_cp_size=1,
        dcp_size=1,
        speculative_algorithm=None,
        speculative_eagle_topk=None,
        speculative_num_draft_tokens=None,
        speculative_num_steps=None,
        page_size=1,
        pp_size=1,
        attention_backend="attnhub",
        prefill_attention_backend=None,
        decode_attention_backend=None,
        cuda_graph_config=SimpleNamespace(prefill=SimpleNamespace(backend="breakable")),
        disable_radix_cache=False,
        chunked_prefill_size=32,
        limit_mm_data_per_request=None,
        enable_deterministic_inference=False,
    )
    monkeypatch.setattr(_refusals, "resolved_view", lambda arguments: arguments)
    monkeypatch.setattr(_backend, "get_spec", lambda: options)
    monkeypatch.setattr(_layers, "get_exec", lambda: SimpleNamespace(deterministic=options))
    monkeypatch.setattr(_refusals, "get_exec", lambda: SimpleNamespace(graph=options))
    model = torch.nn.Module()
    model.attn = RadixAttention(HEADS, DIM, scaling=0.3, num_kv_heads=KV_HEADS, layer_id=0)
    shape = {"size": 64, "page_size": 1, "head_num": KV_HEADS, "head_dim": DIM, "layer_num": 1}
    pool = MHATokenToKVPool(**shape, dtype=torch.float32, device="cpu", enable_memory_saver=False)
    flags = dict.fromkeys(("is_encoder_decoder", "is_multimodal"), False)
    return SimpleNamespace(
        server_args=options,
        model=model,
        model_config=SimpleNamespace(context_len=32, **flags),
        token_to_kv_pool=pool,
        req_to_token_pool=SimpleNamespace(req_to_token=(1 + torch.randperm(64, dtype=torch.int32)).view(2, 32)),
        dtype=torch.float32,
        device="cpu",
        forward_stream=torch.cpu.Stream(),
        use_mla_backend=False,
        is_draft_worker=False,
    )


def start(runner):
    from attnhub.integrations.sglang._backend import AttnHubBackend

    return AttnHubBackend(runner)


def prefill(runner, mode="EXTEND", tokens=20, media=(), cached=0, **keywords):
    """The backend's answer for one prompt, and the prompt's q, k and v."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    lengths, backend = torch.tensor([tokens]), start(runner)
    batch = SimpleNamespace(
        forward_mode=ForwardMode[mode],
        batch_size=1,
        req_pool_indices=torch.tensor([1]),
        seq_lens=lengths,
        seq_lens_cpu=None,
        extend_seq_lens=lengths.int() - cached,
        extend_seq_lens_cpu=[tokens - cached] if media else None,
        extend_prefix_lens_cpu=[cached],
        mm_inputs=[SimpleNamespace(mm_items=media)],
        out_cache_loc=runner.req_to_token_pool.req_to_token[1, :tokens].long(),
        _attn_output=None,
    )
    q, k, v = torch.randn(tokens, HEADS + 2 * KV_HEADS, DIM).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    backend.init_forward_metadata(batch)
    return backend.forward(q[cached:].flatten(1), k, v, runner.model.attn, batch, **keywords), q, k, v


def assert_computes(runner, **options):
    out, q, k, v = prefill(runner)
    want = attnhub.prefill(q, k, v, attnhub.Batch.ragged(q_lens=[len(q)]), scale=0.3, **options, backend="reference")
    torch.testing.assert_close(out, want.flatten(1))


def test_alibi_slopes_beside_the_layer_are_applied(runner):
    runner.model.alibi_slopes = torch.rand(HEADS)
    assert_computes(runner, alibi_slopes=runner.model.alibi_slopes)


@pytest.mark.parametrize("use_irope", [True, False])
def test_llama_4_chunks_its_layers_with_rope(runner, use_irope):
    runner.attention_chunk_size = 8
    runner.model.attn.use_irope = use_irope
    assert_computes(runner, attention_chunk=8 if use_irope else None)


def test_an_encoders_window_reaches_both_ways(runner):
    from sglang.srt.layers.radix_attention import AttentionType

    runner.model.attn.attn_type, runner.model.attn.sliding_window_size = AttentionType.ENCODER_ONLY, 3
    with pytest.raises(attnhub.Unsupported, match="Pass --disable-radix-cache --chunked-prefill-size -1"):
        start(runner)
    runner.server_args.disable_radix_cache, runner.server_args.chunked_prefill_size = True, -1
    assert_computes(runner, causal=False, window_size=(3, 3))


def test_a_checkpoints_scales_do_not_apply_to_an_unquantised_cache(runner):
    runner.model.attn.k_scale = runner.model.attn.v_scale = 0.5
    _, _, k, _ = prefill(runner)
    slots = runner.req_to_token_pool.req_to_token[1, : len(k)]
    assert torch.equal(runner.token_to_kv_pool.get_key_buffer(0)[slots], k)


def test_an_idle_batch_gives_zeros_and_neither_it_nor_the_warm_up_writes(runner):
    out, *_ = prefill(runner, "IDLE", tokens=4)
    assert torch.equal(out, torch.zeros(4, HEADS * DIM))
    assert not any(cache.any() for cache in runner.token_to_kv_pool.get_kv_buffer(0))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_deterministic_mode_takes_triton_whatever_is_named(runner, monkeypatch):
    monkeypatch.setenv("ATTNHUB_BACKEND", "torch")
    runner.server_args.enable_deterministic_inference = True
    (plan,) = start(runner).forward_metadata.plans
    assert plan.backend == "triton" and plan.spec.batch_invariant
    runner.model.attn.qk_head_dim = 640  # Only other backends take it.
    with pytest.raises(attnhub.Unsupported, match=r"triton.*640"):
        start(runner)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_mla_layer_writes_one_row_and_reads_its_values_from_the_keys(runner, compiled):
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    rank, tokens, slots = 32, 9, runner.req_to_token_pool.req_to_token[1].long()
    shape = {"size": 64, "page_size": 1, "kv_lora_rank": rank, "qk_rope_head_dim": DIM, "layer_num": 1}
    runner.token_to_kv_pool = MLATokenToKVPool(**shape, dtype=torch.float32, device="cpu", enable_memory_saver=False)
    layer = runner.model.attn = RadixAttention(HEADS, rank + DIM, 0.3, num_kv_heads=1, layer_id=0, v_head_dim=rank)
    runner.use_mla_backend = True
    backend, cache = start(runner), runner.token_to_kv_pool.get_key_buffer(0)
    q, k = torch.randn(1, HEADS, rank + DIM), torch.randn(tokens, 1, rank + DIM)
    cache[slots[: tokens - 1]] = k[:-1]
    lengths = {"batch_size": 1, "req_pool_indices": torch.tensor([1]), "seq_lens": torch.tensor([tokens])}
    batch = SimpleNamespace(
        forward_mode=ForwardMode.DECODE, **lengths, out_cache_loc=slots[tokens - 1 : tokens], _attn_output=None
    )
    backend.init_cuda_graph_state(2, 2)
    backend.init_forward_metadata_out_graph(batch)
    backend.init_forward_metadata_in_graph(batch)
    forward = torch.compile(backend.forward, fullgraph=True, backend="aot_eager") if compiled else backend.forward
    out = forward(q, k[-1:], k[-1:, :, :rank].clone(), layer, batch)
    keys = attnhub.Batch.ragged(q_lens=[1], kv_lens=[tokens])
    torch.testing.assert_close(
        out, attnhub.prefill(q, k, k[..., :rank], keys, scale=0.3, backend="reference").flatten(1)
    )
    assert torch.equal(cache[slots[:tokens]], k) and not cache[slots[tokens:]].any()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_step_does_not_read_rows_that_the_scheduler_has_reused(runner, compiled):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    _, q, k, v = prefill(runner)
    backend, table = start(runner), runner.req_to_token_pool.req_to_token
    lengths = {"batch_size": 1, "req_pool_indices": torch.tensor([1]), "seq_lens": torch.tensor([len(k)])}
    slots = table[1, len(k) - 1 : len(k)].long()
    batch = SimpleNamespace(forward_mode=ForwardMode.DECODE, **lengths, out_cache_loc=slots, _attn_output=None)
    backend.init_cuda_graph_state(2, 2)
    backend.init_forward_metadata_out_graph(batch)
    table[1] = table[0]
    backend.init_forward_metadata_in_graph(batch)
    forward = torch.compile(backend.forward, fullgraph=True, backend="aot_eager") if compiled else backend.forward
    out = forward(q[-1:], k[-1:], v[-1:], runner.model.attn, batch)
    want = attnhub.prefill(q, k, v, attnhub.Batch.ragged(q_lens=[len(q)]), scale=0.3, backend="reference")
    torch.testing.assert_close(out, want[-1:].flatten(1))


@pytest.mark.parametrize(
    ("owner", "changes", "reason"),
    [
        ("", {"prefill_aware_swa": True}, "keeps the whole prompt"),
        ("", {"token_to_kv_pool": SimpleNamespace()}, "a cache of type SimpleNamespace"),
        ("token_to_kv_pool", {"kv_cache_layout": "hnd"}, "layout 'hnd'"),
        ("model_config", {"is_encoder_decoder": True}, "cross attention"),
        ("server_args", {"enable_two_batch_overlap": True}, "Leave out --enable-two-batch-overlap"),
        ("server_args", {"dcp_size": 2}, "context parallelism"),
        ("server_args", {"speculative_algorithm": "NGRAM", "speculative_eagle_topk": 1}, "NGRAM"),
        ("server_args", TREE | {"speculative_num_draft_tokens": 65}, "trees of more than 64 tokens"),
        ("server_args", TREE | {"page_size": 4}, "trees on pages of several tokens"),
        ("server_args", TREE | {"pp_size": 2}, "trees under pipeline parallelism"),
        ("server_args", {"speculative_algorithm": "DFLASH", "speculative_eagle_topk": 1}, "DFLASH"),
        ("layer", {"is_cross_attention": True}, "cross attention"),
        ("layer", {"xai_temperature_len": 1024}, "xai_temperature_len=1024 on attention layer 0"),
        ("layer", {"logit_capping_method": "softsign"}, "logit_capping_method"),
        ("layer", {"some_new_option": 2.0}, "some_new_option"),
        ("layer", {"some_new_weight": torch.nn.Parameter(torch.ones(2))}, "some_new_weight"),
    ],
)
def test_refused_at_start_up(runner, owner, changes, reason):
    for name, value in changes.items():
        setattr(runner.model.attn if owner == "layer" else getattr(runner, owner, runner), name, value)
    with pytest.raises(attnhub.Unsupported, match=reason):
        start(runner)


def give_images(runner, model_type, bidirectional=None):
    text = SimpleNamespace(use_bidirectional_attention=bidirectional)
    runner.model.config = SimpleNamespace(model_type=model_type, text_config=text)
    runner.model.prepare_attn_masks, runner.model_config.is_multimodal = print, True


def test_image_spans_are_refused_only_where_a_step_could_miss_them(runner):
    options = runner.server_args
    give_images(runner, "gemma3")
    with pytest.raises(attnhub.Unsupported, match=r"may cut an image in two\. Pass --chunked-prefill-size -1"):
        start(runner)
    options.chunked_prefill_size, options.cuda_graph_config.prefill.backend = -1, "full"
    with pytest.raises(attnhub.Unsupported, match="image spans in full prefill graphs"):
        start(runner)
    give_images(runner, "other")
    with pytest.raises(attnhub.Unsupported, match="the image masks of Module"):
        start(runner)
    options.prefill_attention_backend = "triton"
    start(runner)
    assert runner.model.prepare_attn_masks is print
    options.prefill_attention_backend, options.limit_mm_data_per_request = None, {"image": 0, "video": 0}
    start(runner)


def dense(q, k, v, sees):
    mask = torch.tensor([[sees(i, j) for j in range(len(k))] for i in range(len(q))])
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=0.3, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("model", "reach", "applies"),
    [
        (("gemma3",), None, True),
        (("gemma3",), 4, True),
        (("gemma4", "vision"), 4, True),
        (("gemma4", "vision"), None, False),
        (("gemma4", None), 4, False),
    ],
)
def test_which_layers_of_which_gemma_see_an_image_both_ways(runner, model, reach, applies):
    from sglang.srt.managers.mm_utils import Modality, MultimodalDataItem

    give_images(runner, *model)
    runner.server_args.chunked_prefill_size, runner.model.attn.sliding_window_size = -1, reach
    spans = {"IMAGE": [(1, 7), (8, 10)], "AUDIO": [(11, 14)], "VIDEO": [(16, 19)]}  # Both ends count.
    media = [MultimodalDataItem(modality=Modality[x], offsets=spans[x]) for x in spans]

    def sees(p, j):
        in_span = applies and any(
            first <= p and j <= last and p <= last for first, last in spans["IMAGE"] + spans["VIDEO"]
        )
        return (j <= p or in_span) and p - j <= (reach or 99)

    for cached in (0, 9):
        out, *qkv = prefill(runner, media=media, cached=cached)
        torch.testing.assert_close(out, dense(*qkv, sees)[cached:])


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(("reach", "chunk"), [(None, None), (1, None), (5, None), (None, 8)])
def test_a_draft_sees_its_ancestors_within_a_window_or_chunk_that_goes_by_depth(runner, reach, chunk, graph):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    vars(runner.server_args).update(TREE)
    layer, prefix, paths = runner.model.attn, 14, [[0], [0, 1], [0, 2], [0, 2, 3], [0, 1, 4], [0, 2, 3, 5]]
    layer.sliding_window_size, layer.use_irope = reach, bool(chunk)
    runner.attention_chunk_size = chunk
    _, q, k, v = prefill(runner)
    backend, slots = start(runner), runner.req_to_token_pool.req_to_token[1, prefix : len(k)].long()
    lengths = {"req_pool_indices": torch.tensor([1]), "seq_lens": torch.tensor([prefix]), "seq_lens_cpu": None}
    batch = SimpleNamespace(forward_mode=ForwardMode.TARGET_VERIFY, batch_size=1, **lengths, out_cache_loc=slots)
    batch.spec_info, batch._attn_output = SimpleNamespace(draft_token_num=6), None
    if graph:
        backend.init_cuda_graph_state(2, 12)
        backend.init_forward_metadata_out_graph(batch)
    # With SGLang's planning stream, the tree is written only now.
    backend.verify_mask.buffer[:36] = torch.tensor([j in path for path in paths for j in range(6)])
    (backend.init_forward_metadata_in_graph if graph else backend.init_forward_metadata)(batch)
    positions = [*range(prefix), *(prefix + len(path) - 1 for path in paths)]

    def sees(i, j):
        own, key = positions[prefix + i], positions[j]
        near = own // chunk == key // chunk if chunk else own - key <= (reach or 99)
        return near and (j < prefix or j - prefix in paths[i])

    out = backend.forward(q[prefix:], k[prefix:], v[prefix:], layer, batch)
    torch.testing.assert_close(out, dense(q[prefix:], k, v, sees))


@pytest.mark.parametrize(
    ("owner", "changes", "reason"),
    [
        ("token_to_kv_pool", {"dtype": torch.float8_e4m3fn}, "sparse MLA over packed FP8 rows"),
        ("token_to_kv_pool", {"dtype": torch.bfloat16}, "a torch.bfloat16 cache in a torch.float32 model"),
        ("model_config", {"hf_config": SimpleNamespace(model_type="hy_v4")}, "sparse attention of hy_v4 models"),
        ("server_args", {"enable_deterministic_inference": True}, "sparse MLA with batch invariance"),
        ("server_args", {"enable_hisparse": True}, "HiSparse"),
        ("server_args", TREE, "speculation with sparse MLA"),
        ("server_args", {"decode_attention_backend": "dsa"}, "only the prefill or only the decode"),
    ],
)
def test_sparse_mla_is_refused_at_start_up(runner, owner, changes, reason):
    from attnhub.integrations.sglang import _make_backend

    runner.token_to_kv_pool = type("DSATokenToKVPool", (SimpleNamespace,), {})(use_dsa=True, dtype=torch.float32)
    runner.model_config.hf_config = SimpleNamespace(model_type="glm_moe_dsa")
    vars(getattr(runner, owner)).update(changes)
    with pytest.raises(attnhub.Unsupported, match=reason):
        _make_backend(runner)


def test_a_tree_is_refused_beside_alibi(runner):
    vars(runner.server_args).update(TREE)
    runner.model.alibi_slopes = torch.rand(HEADS)
    with pytest.raises(attnhub.Unsupported, match="draft trees with ALiBi"):
        start(runner)


def test_an_unknown_keyword_is_refused_unless_it_is_off(runner):
    prefill(runner, score_mod=None, return_lse=False)
    with pytest.raises(attnhub.Unsupported, match="'rel_bias'"):
        prefill(runner, rel_bias=torch.ones(3))


def test_another_release_is_warned_of_once(runner, monkeypatch, caplog):
    from attnhub.integrations import _releases
    from attnhub.integrations.sglang import _backend

    monkeypatch.setitem(_releases.SUPPORTED, "sglang", ((0, 1), (0, 2)))
    _backend.warn_of_release.cache_clear()
    start(runner), start(runner)
    assert caplog.text.count("written for sglang 0.1 to 0.2") == 1


@pytest.mark.parametrize("translated", [False, True])
@pytest.mark.parametrize("branches", [1, 2])
def test_the_gather_kernel_copies_what_the_lengths_reach(triton_device, translated, branches):
    from attnhub.integrations.sglang import _gather

    with triton_device:
        req_to_token, mapping = torch.randint(99, (5, 70), dtype=torch.int32), torch.randperm(99)
        rows, seq_lens = torch.tensor([3, 0, 4]), torch.tensor([41, 0, 70])
        table = torch.full((3 * branches + 1, 60), -7, dtype=torch.int32)
    kv_lens = table[:, 0].clone()
    tensors = (table, kv_lens, req_to_token, rows, seq_lens, mapping if translated else None)
    _gather._gather_kernel[3 * branches, 2](*tensors, 2, branches, 5, 60, 70, 8)
    slots = (mapping[req_to_token] if translated else req_to_token).tolist()
    expected = [
        (slots[row][:length] + slots[row][length + 5 * branch :][:2])[:60]
        for row, length in zip((3, 0, 4), (41, 0, 70), strict=True)
        for branch in range(branches)
    ]
    assert kv_lens.tolist() == [*map(len, expected), -7]
    assert table.tolist() == [own + [-7] * (60 - len(own)) for own in (*expected, [])]


UNTIL_ASKED = """
import argparse, sys, tempfile
from tests.engines.sglang import cases, stand_ins
stand_ins.before_import()
import attnhub, pytest, transformers
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.draft_utils import DraftBackendFactory

table = DraftBackendFactory._create_backend
load_plugins()
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
assert parser.parse_args(["--model-path", "x"]).attention_backend is None
assert parser.parse_args(["--model-path", "x", "--attention-backend", "attnhub"]).attention_backend == "attnhub"

with tempfile.TemporaryDirectory() as folder, pytest.raises(AssertionError, match="GptOssForCausalLM requires"):
    transformers.GptOssConfig(**cases.MODELS["gpt_oss"], architectures=["GptOssForCausalLM"]).save_pretrained(folder)
    arguments = ServerArgs(model_path=folder, device="cpu", attention_backend="torch_native")
    arguments.resolve_once()  # From 0.5.19, they are checked only now.

with tempfile.TemporaryDirectory() as folder, pytest.raises(attnhub.Unsupported, match="DeepSeek V4's compressed"):
    config = transformers.DeepseekV4Config(architectures=["DeepseekV4ForCausalLM"])
    config.compress_ratios = [0] * config.num_hidden_layers
    config.save_pretrained(folder)
    ServerArgs(model_path=folder, device="cpu", attention_backend="attnhub").resolve_once()

assert DraftBackendFactory._create_backend is table
assert not [name for name in sys.modules if name.startswith(("attnhub.kernels", "attnhub.integrations.sglang._b"))]
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="uses the stand-ins for a CPU")
def test_the_entry_point_adds_a_name_and_changes_nothing_else(request):
    done = subprocess.run([sys.executable, "-c", UNTIL_ASKED], cwd=request.config.rootpath, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
