"""The backend with SGLang's own layers and pools, in this process, for what no tiny model reaches."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import attnhub

pytestmark = pytest.mark.usefixtures("sglang_here")
HEADS, KV_HEADS, DIM = 6, 2, 16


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
        disable_radix_cache=False,
        chunked_prefill_size=32,
        limit_mm_data_per_request=None,
        enable_deterministic_inference=False,
    )
    monkeypatch.setattr(_refusals, "resolved_view", lambda arguments: arguments)
    monkeypatch.setattr(_backend, "get_spec", lambda: options)
    monkeypatch.setattr(_layers, "get_exec", lambda: SimpleNamespace(deterministic=options))
    model = torch.nn.Module()
    model.attn = RadixAttention(HEADS, DIM, scaling=0.3, num_kv_heads=KV_HEADS, layer_id=0)
    shape = {"size": 64, "page_size": 1, "head_num": KV_HEADS, "head_dim": DIM, "layer_num": 1}
    pool = MHATokenToKVPool(**shape, dtype=torch.float32, device="cpu", enable_memory_saver=False)
    flags = dict.fromkeys(("is_encoder_decoder", "is_multimodal", "is_local_attention_model"), False)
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


def prefill(runner, mode="EXTEND", tokens=20, **keywords):
    """The backend's answer for one prompt, and the prompt's q, k and v."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    lengths, backend = torch.tensor([tokens]), start(runner)
    batch = SimpleNamespace(
        forward_mode=ForwardMode[mode],
        batch_size=1,
        req_pool_indices=torch.tensor([1]),
        seq_lens=lengths,
        seq_lens_cpu=None,
        extend_seq_lens=lengths.int(),
        extend_seq_lens_cpu=None,
        out_cache_loc=runner.req_to_token_pool.req_to_token[1, :tokens].long(),
        _attn_output=None,
    )
    q, k, v = torch.randn(tokens, HEADS + 2 * KV_HEADS, DIM).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    backend.init_forward_metadata(batch)
    return backend.forward(q.flatten(1), k, v, runner.model.attn, batch, **keywords), q, k, v


def assert_computes(runner, **options):
    out, q, k, v = prefill(runner)
    want = attnhub.prefill(q, k, v, attnhub.Batch.ragged(q_lens=[len(q)]), scale=0.3, **options, backend="reference")
    torch.testing.assert_close(out, want.flatten(1))


def test_alibi_slopes_beside_the_layer_are_applied(runner):
    runner.model.alibi_slopes = torch.rand(HEADS)
    assert_computes(runner, alibi_slopes=runner.model.alibi_slopes)


@pytest.mark.parametrize("use_irope", [True, False])
def test_llama_4_chunks_its_layers_with_rope(runner, use_irope):
    runner.model_config.is_local_attention_model, runner.attention_chunk_size = True, 8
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
        ("token_to_kv_pool", {"use_dsa": True}, "sparse MLA"),
        ("", {"prefill_aware_swa": True}, "keeps the whole prompt"),
        ("", {"token_to_kv_pool": SimpleNamespace()}, "a cache of type SimpleNamespace"),
        ("token_to_kv_pool", {"kv_cache_layout": "hnd"}, "layout 'hnd'"),
        ("model_config", {"is_encoder_decoder": True}, "cross attention"),
        ("server_args", {"enable_two_batch_overlap": True}, "Leave out --enable-two-batch-overlap"),
        ("server_args", {"dcp_size": 2}, "context parallelism"),
        ("server_args", {"speculative_algorithm": "NGRAM", "speculative_eagle_topk": 1}, "n-gram"),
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


def test_image_spans_are_refused_only_when_images_are_served(runner):
    runner.model.prepare_attn_masks = print
    start(runner)
    runner.model_config.is_multimodal = True
    with pytest.raises(attnhub.Unsupported, match="image spans"):
        start(runner)
    runner.server_args.limit_mm_data_per_request = {"image": 0, "video": 0}
    start(runner)


def test_an_unknown_keyword_is_refused_unless_it_is_off(runner):
    prefill(runner, score_mod=None, return_lse=False)
    with pytest.raises(attnhub.Unsupported, match="'rel_bias'"):
        prefill(runner, rel_bias=torch.ones(3))


def test_another_release_is_warned_of_once(runner, monkeypatch, caplog):
    from attnhub.integrations import _releases
    from attnhub.integrations.sglang import _backend

    monkeypatch.setitem(_releases.SUPPORTED, "sglang", ((0, 1), (0, 2)))
    _backend._warn_of_release.cache_clear()
    start(runner), start(runner)
    assert caplog.text.count("written for sglang 0.1 to 0.2") == 1


@pytest.mark.parametrize("translated", [False, True])
def test_the_gather_kernel_copies_what_the_lengths_reach(triton_device, translated):
    from attnhub.integrations.sglang import _gather

    with triton_device:
        req_to_token, mapping = torch.randint(99, (5, 70), dtype=torch.int32), torch.randperm(99)
        rows, seq_lens = torch.tensor([3, 0, 4]), torch.tensor([41, 0, 70])
        table, kv_lens = torch.full((4, 60), -7, dtype=torch.int32), torch.full((4,), -7, dtype=torch.int32)
    tensors = (table, kv_lens, req_to_token, rows, seq_lens, mapping if translated else None)
    _gather._gather_kernel[3, 2](*tensors, 2, 60, 70, 8)
    assert kv_lens.tolist() == [43, 2, 60, -7]
    slots = mapping[req_to_token] if translated else req_to_token
    for own, row, length in zip(table.tolist(), (3, 0, 4, 0), (43, 2, 60, 0), strict=True):
        assert own == slots[row, :length].tolist() + [-7] * (60 - length)


UNTIL_ASKED = """
import argparse, sys, tempfile
from tests.engines.sglang import cases, stand_ins
stand_ins.before_import()
import pytest, transformers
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

assert DraftBackendFactory._create_backend is table
assert not [name for name in sys.modules if name.startswith(("attnhub.kernels", "attnhub.integrations.sglang._b"))]
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="uses the stand-ins for a CPU")
def test_the_entry_point_adds_a_name_and_changes_nothing_else(request):
    done = subprocess.run([sys.executable, "-c", UNTIL_ASKED], cwd=request.config.rootpath, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
