"""Runs one case in a real engine, and writes its answers and transformers' to FOLDER/result.json.

python -m tests.engines.sglang.serve {CPU,GPU,REFUSED} CASE FOLDER
"""

import json
import os
import random
import sys
import time
from pathlib import Path

import torch
import transformers

from tests.engines import images
from tests.engines.sglang import cases, stand_ins

# SGLang's other processes import this module again, with the same arguments.
ON_GPU, CASE, FOLDER = sys.argv[1] == "GPU" and torch.cuda.is_available(), sys.argv[2], Path(sys.argv[3])
CASE = getattr(cases, sys.argv[1])[CASE]
os.environ.update(
    ATTNHUB_TEST_EVENTS=str(FOLDER / "events"),
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    SGLANG_TORCH_COMPILE_MODE="default",
)
if not ON_GPU:
    os.environ.update(
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_CPU_OMP_THREADS_BIND="|".join("0" * CASE.options.get("tp_size", 1)),
        SGLANG_OPT_USE_TOPK_V2="0",  # For that top-k kernel, SGLang's sparse backend would compile CUDA.
        TRITON_INTERPRET="1",  # SGLang allocates pages with Triton.
        TORCHDYNAMO_DISABLE="1",  # It also compiles small helpers, which takes longer than a case.
    )
    stand_ins.before_import()


def scheduler(*args, **kwargs):
    """It leaves the plugin's registration to the entry point."""
    from sglang.srt.managers.scheduler import run_scheduler_process

    from attnhub.integrations import _invariance, _mla
    from tests.engines.sglang import cpu_graphs, probe

    # So that these short prompts are expanded after a cached prefix too, and in several chunks.
    _mla.MAX_KEYS, _mla.BREAK_EVEN_QUERIES = (1024, 256) if ON_GPU else (40, 24)
    if not ON_GPU:  # Triton's interpreter is too slow for an engine.
        _invariance.INVARIANT_OPTIONS["backend"] = "torch"
    stand_ins.in_scheduler(CASE, ON_GPU)
    if "enable_multimodal" in CASE.options:
        stand_ins.use_transformers_tower(FOLDER, CASE.dtype, "cuda" if ON_GPU else "cpu")
    probe.install()
    if CASE.sparse:
        probe.install_sparse()
    if not ON_GPU and "cuda_graph_bs_decode" in CASE.options:
        cpu_graphs.install()
    run_scheduler_process(*args, **kwargs)


def start():
    from sglang.srt.entrypoints.engine import Engine

    options = {
        "model_path": str(FOLDER),
        "attention_backend": "attnhub",
        "dtype": CASE.dtype,
        "host": "127.0.0.1",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "sampling_backend": "pytorch",
        "chunked_prefill_size": 32,
        "max_running_requests": 16,
        # The cache is sized by this. The large fraction keeps other engines' memory from being counted against it.
        "max_total_tokens": 16384,
        "mem_fraction_static": 0.9,
        "disable_flashinfer_autotune": True,
        "watchdog_timeout": 900,
    }
    if not ON_GPU:
        options |= {"device": "cpu", "disable_overlap_schedule": True}
    if "kv_cache_dtype" in CASE.options:
        options["quantization_param_path"] = str(FOLDER / "scales.json")
    if CASE.model == "gemma4_text" and hasattr(transformers.AutoConfig.from_pretrained(FOLDER), "global_head_dim"):
        # Older releases move the global layers' size to where they read it only for a model with images.
        options["json_model_override_args"] = json.dumps({"head_dim": 512, "v_head_dim": 512})
    if algorithm := CASE.options.get("speculative_algorithm"):
        options["speculative_draft_model_path"] = str(FOLDER / "eagle" if algorithm == "EAGLE" else FOLDER)
    if not (ON_GPU or CASE.unaided):
        stand_ins.adapt_to(CASE)
        stand_ins.fork_processes()
    Engine.run_scheduler_process_func = staticmethod(scheduler)
    engine = Engine(**options | CASE.options)
    (FOLDER / "events").touch()
    return engine


def words(count, rng=random.Random(0)):  # noqa: B008
    return [rng.randrange(3, cases.SHAPE["vocab_size"] - images.RESERVED) for _ in range(count)]


def prompts_with_images(text):
    """Prompts as text, each with its tokens and its images, which are longer than the window.

    One image follows a long text, one prompt has two and another none.
    """
    config, rng = transformers.AutoConfig.from_pretrained(FOLDER), random.Random(1)
    marker, (first, second, third) = images.marker(config), (images.draw(rng) for _ in range(3))
    image = [config.boi_token_id, *[marker] * 64, config.eoi_token_id]
    batch = [
        ([*words(13), marker, *words(9)], [first]),
        ([*text, marker, 5], [second]),
        (words(11), None),
        ([marker, *words(30), marker, 7], [third, second]),
    ]
    spell = images.processor(config).tokenizer.decode
    return [(spell(ids), [x for word in ids for x in (image if word == marker else [word])], own) for ids, own in batch]


def generate(engine):
    """Prompts of every size, then two interleaved groups that continue two of them, beside a stranger.

    A few more come before those and are listed last. They ask for no log-probabilities, since SGLang mixes decodes into
    a prefill only while no request does, even one that has just ended.
    """

    def answer(prompts, return_logprob, **more):
        # Requests end at different steps, so the batch shrinks.
        how = [{"temperature": 0, "max_new_tokens": 30 - 2 * i, "ignore_eos": True} for i in range(len(prompts))]
        more["prompt" if "image_data" in more else "input_ids"] = prompts
        return engine.generate(sampling_params=how, return_logprob=return_logprob, **more)

    first = [words(count) for count in (3, 17, CASE.prefix + 20, CASE.prefix + 9)]
    groups = [first[2 + i % 2][: CASE.prefix] + words(1 + 3 * i) for i in range(10 if sys.argv[1] == "GPU" else 4)]
    second, mixed = [*groups, words(40)], [words(5), words(CASE.prefix), words(9)]
    last = answer(mixed, False)
    answers, pictures = answer(first, True) + answer(second, True), []
    if "enable_multimodal" in CASE.options:
        prompts, expanded, own = map(list, zip(*prompts_with_images(first[2]), strict=True))
        second, pictures = second + expanded, [None] * len(answers) + own
        answers += answer(prompts, True, image_data=own)
    answers += last
    tokens, facts = [each["output_ids"] for each in answers], [each["meta_info"] for each in answers]
    got = {
        "values": [each[0] for fact in facts for each in fact.get("output_token_logprobs", ())],
        "tokens": [token for each in tokens for token in each],
        "cached": [fact["cached_tokens"] for fact in facts[len(first) :][: len(groups)]],
        "verifies": sum(fact.get("spec_verify_ct", 0) for fact in facts),
    }
    if "enable_deterministic_inference" in CASE.options:
        # SGLang declines until its scheduler has let go of the last batch.
        assert any(engine.flush_cache().success or time.sleep(0.1) for _ in range(100))
        (alone,) = answer(second[:1], True)  # The first time, it had a batch around it and its prefix was cached.
        assert not alone["meta_info"]["cached_tokens"]
        got["alone"], got["in_a_batch"] = (
            [each[:2] for each in fact["output_token_logprobs"]] for fact in (alone["meta_info"], facts[len(first)])
        )
    return first + second + mixed, tokens, *([pictures] if pictures else []), got


def embed(engine):
    from sglang.srt.managers.io_struct import EmbeddingReqInput

    prompts = [words(count) for count in (1, 3, 17, 90, 300)]
    request = engine.tokenizer_manager.generate_request(EmbeddingReqInput(input_ids=prompts), None)
    answers = engine.loop.run_until_complete(anext(request))
    return prompts, {"values": [value for answer in answers for value in answer["embedding"]], "tokens": []}


def main():
    from tests.engines.sglang import reference

    reference.save(CASE, FOLDER)
    engine = start()
    if CASE.model == "bert":
        (*inputs, got), answer = embed(engine), reference.embeddings
    else:
        (*inputs, got), answer = generate(engine), reference.continuations
    engine.shutdown()
    result = {"engine": got, "events": (FOLDER / "events").read_text().splitlines()}
    for dtype in {"float32", CASE.dtype}:
        model = reference.load(CASE, FOLDER, getattr(torch, dtype), "cuda" if ON_GPU else "cpu")
        result[dtype] = answer(model, *inputs)
        steps, topk, size = (
            CASE.options.get(f"speculative_{x}") for x in ("num_steps", "eagle_topk", "num_draft_tokens")
        )
        if topk == 1:
            result[dtype]["verifies"] = reference.verifies(model, *inputs, steps)
        elif topk and dtype == "float32":
            if CASE.options["speculative_algorithm"] == "EAGLE":  # It has no last norm, and a tree goes by chances.
                model.model.norm = torch.nn.Identity()
            result[dtype]["verifies"] = reference.tree_verifies(model, *inputs, steps, topk, size)
    (FOLDER / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
    os._exit(0)  # SGLang's exit handlers are slow.
