"""Runs one case in vLLM and in transformers, and writes what it measured.

python -m tests.engines.vllm.engine CASE FOLDER
"""

import copy
import importlib.util
import json
import os
import pathlib
import pkgutil
import random
import sys
import types

import safetensors.torch
import torch
import vllm
from packaging.version import Version
from vllm import LLM, ModelRegistry, PoolingParams, SamplingParams
from vllm.config import PoolerConfig

from attnhub.integrations import _invariance, _mla
from tests.engines import images, indexer
from tests.engines.vllm import models, watch
from tests.engines.vllm.cases import CASES, INVARIANT, K_SCALE, V_SCALE

GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if GPU else torch.float32
PREFIX, CHUNK, GROUP, NEW_TOKENS = (2050, 512, 8, 24) if GPU else (70, 48, 2, 10)
DRAFTS = 3
OTHERS = 63 if GPU else 3  # Requests beside the one whose bits are compared.


def save(case, folder):
    """Writes the case's model, and returns it with the engine's options."""
    model, options = models.build(case.model), {}
    if case.drafter == "ngram":
        models.favour_two_tokens(model)
        options["speculative_config"] = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    if case.drafter == "eagle":
        head = models.eagle_head(model)
        options["speculative_config"] = {
            "method": "eagle",
            "model": str(folder / "head"),
            "attention_backend": "CUSTOM",
        }
    if case.drafter == "mtp":
        options["speculative_config"] = {"method": "mtp", "attention_backend": "CUSTOM"}
    (models.save_with_mtp_layer if case.drafter == "mtp" else models.save)(model, folder / "model")
    if case.model == "gemma4" and Version(vllm.__version__).release < (0, 27):
        options["hf_overrides"] = models.without_layer_configs(folder / "model")
    if case.sparse:
        indexer.declare(folder / "model")
        model.config._attn_implementation = indexer.attention()
    if case.drafter == "eagle":
        model.config.save_pretrained(folder / "head")
        safetensors.torch.save_file(head, folder / "head/model.safetensors")
    if case.drafter:
        options["speculative_config"]["num_speculative_tokens"] = DRAFTS
    if case.graphs:
        sizes = [1, 4, 8, 24, 96] if GPU else [1, 4, 8, 24]
        options["compilation_config"] = {"cudagraph_mode": case.graphs, "cudagraph_capture_sizes": sizes}
        if not (case.compiled and GPU):
            options["compilation_config"]["mode"] = 0
        if case.compiled and not GPU:
            options["compilation_config"]["cudagraph_mode"] = "FULL_DECODE_ONLY"
    chunk = max(CHUNK, 80) if case.has_images else CHUNK  # An image is not cut.
    return model, options | case.options | {
        "model": str(folder / "model"),
        "attention_backend": "CUSTOM",
        "enforce_eager": case.graphs is None,
        "dtype": str(DTYPE).removeprefix("torch."),
        "block_size": case.block_size,
        "max_model_len": models.MAX_LEN if GPU else 256,
        "max_num_seqs": 24 if GPU else 6,
        "max_num_batched_tokens": (models.MAX_LEN if GPU else 256) if case.is_encoder else chunk,
        "kv_cache_memory_bytes": 2**27 if GPU else 2**23,
        "gpu_memory_utilization": 0.03,
    }


def import_architectures(*names):
    """vLLM would otherwise start a Python process to inspect each."""
    for name in names:
        entry = ModelRegistry.models[name]
        ModelRegistry.register_model(name, pkgutil.resolve_name(f"{entry.module_name}:{entry.class_name}"))


def stand_in_for_numba():
    """vLLM's n-gram drafter is plain Python that Numba compiles."""
    numba = sys.modules["numba"] = types.ModuleType("numba")
    numba.jit = numba.njit = lambda **options: lambda function: function
    numba.prange, numba.get_num_threads, numba.set_num_threads = range, lambda: 1, lambda count: None


def leave_out_experts():
    """They are all 0. Their kernels take long to compile for a GPU, and the wheel has none for a CPU."""
    pkgutil.resolve_name("vllm.model_executor.models.gpt_oss:MLPBlock").forward = lambda self, x: torch.zeros_like(x)
    torch.ops._C.prepack_moe_weight = lambda *args: None


class Indexer(torch.nn.Module):
    def __init__(self, engine, model, size, rank, quantisation, cache, buffer, prefix, **_):
        super().__init__()
        self.topk_tokens, self.topk_indices_buffer, self.layer = indexer.TOPK, buffer, int(prefix.split(".")[2])

    def forward(self, hidden_states, queries, positions, rope):
        self.topk_indices_buffer[: len(positions)] = indexer.positions_seen(positions, self.layer)


def stand_in_for_indexer():
    """On a GPU, newer releases have another class for this model, with the indexer fused into its layers."""
    from vllm.model_executor.models import deepseek_v2

    deepseek_v2.Indexer = Indexer
    ModelRegistry.register_model("DeepseekV32ForCausalLM", deepseek_v2.DeepseekV3ForCausalLM)


def words(count, rng, reserved=images.RESERVED):
    return [rng.randrange(3, models.VOCABULARY - reserved) for _ in range(count)]


def prompts(reserved=0):
    """Two prefixes, and then a batch of two groups that begin with them, shuffled among prompts that share nothing.

    With other prompts, float32's noise may flip a value's rounding to FP8, which moves a log-probability by up to 0.02.
    """
    rng = random.Random(0)
    prefixes = [words(PREFIX, rng, reserved), words(PREFIX + 21, rng, reserved)]
    batch = [prefix + words(rng.randint(1, 20), rng, reserved) for prefix in prefixes for _ in range(GROUP)]
    batch += [words(count, rng, reserved) for count in (3, 17, CHUNK + 30)]
    rng.shuffle(batch)
    return prefixes, batch


def references(model, device="cuda" if GPU else "cpu"):
    """The model in float32, and in the engine's dtype, whose distance from the first is what rounding alone costs."""
    pair = [copy.deepcopy(model).to(device) for _ in range(2)]
    for weight in pair[1].parameters():  # Not the buffers: RoPE's frequencies stay in float32.
        weight.data = weight.data.to(DTYPE)
    return pair


def logprobs(pair, prompt, tokens, pictures=()):
    """Each model's log-probabilities at the steps at which the engine chose `tokens`."""
    ids = torch.tensor([[*prompt, *tokens]], device=pair[0].device)
    logits = (each(ids, **images.model_inputs(each, ids, pictures)).logits for each in pair)
    return [each[0, len(prompt) - 1 : -1].float().log_softmax(-1).cpu() for each in logits]


def errors(got, exact, rounded):
    got, exact, rounded = (torch.cat([each.flatten().float().cpu() for each in x]) for x in (got, exact, rounded))
    error, rounding = (got - exact).abs(), (rounded - exact).abs()
    return {
        "mean_error": error.mean().item(),
        "max_error": error.max().item(),
        "mean_rounding": rounding.mean().item(),
        "max_rounding": rounding.max().item(),
    }


def run(llm, token_lists, counts, pictures=()):
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": 5}
    settings = [SamplingParams(max_tokens=count, **greedy) for count in counts]
    inputs = [{"prompt_token_ids": each} for each in token_lists]
    for each, own in zip(inputs, pictures, strict=False):
        each["multi_modal_data"] = {"image": own}
    results = llm.generate(inputs, settings, use_tqdm=False)
    for each, own in zip(results, pictures, strict=False):
        each.pictures = own
    return results


def run_with_images(llm, marker, prefix):
    """An image; then the same one partly cached, beside another past the window and a text; then two in one prompt."""
    rng = random.Random(1)
    first, second, third = (images.draw(rng) for _ in range(3))
    start = [*words(13, rng), marker]  # The image reaches into a page that is not full, and so not cached.
    batch = [start + words(9, rng), [*prefix, marker, 5], words(11, rng)]
    results = run(llm, [start], [2], [[first]]) + run(llm, batch, [NEW_TOKENS] * 3, [[first], [second]])
    # It runs alone, since vLLM 0.26 cuts an image that it has already encoded or that begins a step's piece.
    return results + run(llm, [[6, marker, *words(30, rng), marker, 7]], [NEW_TOKENS], [[third, images.draw(rng)]])


def compare(results, pair):
    got, expected, tokens, greedy = [], ([], []), [], []
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        rows = logprobs(pair, prompt, output.token_ids, getattr(result, "pictures", ()))
        tokens += output.token_ids
        greedy += rows[0].argmax(-1).tolist()
        for step, top in enumerate(output.logprobs):
            got.append(torch.tensor([each.logprob for each in top.values()]))
            for values, row in zip(expected, rows, strict=True):
                values.append(row[step, list(top)])
    return errors(got, *expected) | {
        "tokens": len(tokens),
        "distinct_tokens": len(set(tokens)),
        "equal_tokens": sum(a == b for a, b in zip(tokens, greedy, strict=True)),
    }


def generate(llm, model):
    has_images = hasattr(model.config, "vision_config")
    prefixes, batch = prompts(images.RESERVED * has_images)
    # Requests end at different steps, so the batch shrinks through graphs of each size.
    results = run(llm, prefixes, [2, 2]) + run(llm, batch, [NEW_TOKENS + i for i in range(len(batch))])
    if has_images:
        results += run_with_images(llm, images.marker(model.config), prefixes[0])
    metrics = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    return compare(results, references(model)) | {
        "cached_share": sum(each.num_cached_tokens for each in results) / (2 * GROUP * PREFIX),
        "drafted": metrics.get("vllm:spec_decode_num_draft_tokens"),
        "accepted": metrics.get("vllm:spec_decode_num_accepted_tokens"),
    }


def alone_and_among_others(llm, model):
    """One request three times. Among the others its prompt is cut at other places, and the last time it is cached."""
    rng = random.Random(0)
    prompt, others = words(PREFIX + 5, rng), [words(5 + 37 * i % (CHUNK // 2), rng) for i in range(OTHERS)]
    place, counts = OTHERS // 2, [2 * NEW_TOKENS + i % 7 for i in range(OTHERS)]
    results = run(llm, [prompt], [NEW_TOKENS])
    assert llm.reset_prefix_cache()
    others.insert(place, prompt)
    counts.insert(place, NEW_TOKENS)
    results += [run(llm, others, counts)[place] for _ in range(2)]
    steps = [[{token: each.logprob for token, each in top.items()} for top in r.outputs[0].logprobs] for r in results]
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    specs = [kind._spec for layer in layers for kind in layer.impl.kinds]
    # In this mode, torch's own operators are replaced on the GPU.
    return compare(results, references(model, "cpu")) | {
        "logprobs": steps,
        "cached": [each.num_cached_tokens for each in results],
        "specs": sorted({(each.batch_invariant, each.backend) for each in specs}),
    }


def encode(llm, model):
    batch = prompts()[1]
    inputs, settings = [{"prompt_token_ids": each} for each in batch], PoolingParams(use_activation=False)
    results = llm.encode(inputs, settings, pooling_task="token_embed", use_tqdm=False)
    expected = [
        [each(torch.tensor([ids], device=each.device)).last_hidden_state for ids in batch] for each in references(model)
    ]
    return errors([each.outputs.data for each in results], *expected)


def set_scales(network):
    for layer in network.modules():
        if hasattr(layer, "_k_scale"):
            layer._k_scale.fill_(K_SCALE)
            layer._v_scale.fill_(V_SCALE)


def main(name, folder):
    case = (CASES | INVARIANT)[name]
    model, options = save(case, folder)
    # So that these short prompts are expanded after a cached prefix too, and in several chunks.
    _mla.MAX_KEYS, _mla.BREAK_EVEN_QUERIES = (1024, 256) if GPU else (56, 16)
    if name in INVARIANT:
        if not GPU:  # Triton's interpreter is too slow for an engine. test_layers.py and test_mla.py run it.
            _invariance.INVARIANT_OPTIONS["backend"] = "torch"
        options["max_num_seqs"] = OTHERS + 1
        options["compilation_config"]["cudagraph_capture_sizes"] = [1, 8, 32] if GPU else [1, 2]  # The rest are eager.
    drafters = {"eagle": ["EagleLlamaForCausalLM"], "mtp": ["DeepSeekMTPModel"]}
    import_architectures(*model.config.architectures, *drafters.get(case.drafter, []))
    if case.drafter == "ngram" and not importlib.util.find_spec("numba"):
        stand_in_for_numba()
    if case.sparse:
        stand_in_for_indexer()
    if case.model == "gpt-oss":
        leave_out_experts()
    if case.is_encoder:
        options["pooler_config"] = PoolerConfig(task="token_embed")
    llm = LLM(**options, disable_log_stats=False)
    if "kv_cache_dtype" in options:
        llm.apply_model(set_scales)
        model = models.with_fp8_cache(model, K_SCALE, V_SCALE)
    counts = watch.start()
    report = (encode if case.is_encoder else alone_and_among_others if name in INVARIANT else generate)(llm, model)
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    impls = {type(each.impl).__name__ for each in layers if hasattr(each, "impl")}
    (folder / "report.json").write_text(json.dumps(report | counts | {"impls": sorted(impls)}))
    sys.stdout.flush()
    os._exit(0)  # vLLM's teardown is slow.


if __name__ == "__main__":
    main(sys.argv[1], pathlib.Path(sys.argv[2]))
