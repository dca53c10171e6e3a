"""Time to first token and tokens a second for a random-weight Llama, over prompts whose length never repeats.

    python benchmarks/serving.py

Contenders take turns on each prompt, one request at a time, after a warm-up on prompts of other lengths.
Further prompts then show how much of the host's time in a step goes to transformers' mask and attention functions.
"""

import argparse
import contextlib
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnhub

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from llama import Llama
from serve import Engine

LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
TINY = LLAMA_1B | {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
PAGE_SIZE = 16
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Contender = Callable[[list[int], int], list[float]]  # The seconds from a request's start to each of its tokens.


class Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each token, on the host."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        del self.times[0]


def with_transformers(model: Any, implementation: str, kernels: list[SDPBackend] | None = None) -> Contender:
    def run(prompt: list[int], tokens: int) -> list[float]:
        model.set_attn_implementation(implementation)
        with sdpa_kernel(kernels) if kernels else contextlib.nullcontext():
            watch = Stopwatch()
            ids = torch.tensor([prompt], device=model.device)
            mask = torch.ones_like(ids)
            model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False, streamer=watch)
        return watch.times

    return run


def with_engine(engine: Engine) -> Contender:
    def run(prompt: list[int], tokens: int) -> list[float]:
        watch = Stopwatch()
        engine.add(prompt, tokens)
        while engine.busy:
            for request in engine.step():
                watch.put(request)
        return watch.times

    return run


def contenders(config: dict[str, Any], device: torch.device, max_len: int) -> dict[str, Contender]:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    attnhub.integrations.transformers.register()
    with device:
        settings = transformers.LlamaConfig(**config, bos_token_id=None, eos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()
    sizes = {"pages": max_len // PAGE_SIZE + 2, "page_size": PAGE_SIZE, "max_tokens": max_len, "max_len": max_len}
    return {
        "transformers, sdpa": with_transformers(model, "sdpa"),
        "transformers, sdpa without cuDNN": with_transformers(model, "sdpa", NOT_CUDNN),
        "transformers, attnhub": with_transformers(model, "attnhub"),
        "examples/serve.py": with_engine(Engine(Llama(config, device, dtype), max_seqs=1, **sizes)),
    }


def report(times: dict[str, list[list[float]]]) -> None:
    print(f"{'':34}{'first token, median':>21}{'worst':>12}{'tokens/s after it':>19}")
    for name, requests in times.items():
        first = [1e3 * request[0] for request in requests]
        rate = sum(len(request) - 1 for request in requests) / sum(request[-1] - request[0] for request in requests)
        print(f"{name:34}{statistics.median(first):18.1f} ms{max(first):9.1f} ms{rate:19.1f}")


def report_host_time(runs: dict[str, Contender], prompts: list[list[int]], tokens: int) -> None:
    """Time each call of the mask and attention functions. This adds to their time, so it has prompts of its own."""
    steps: list[list[float]] = []  # The microseconds of the mask, and then of each layer.

    def timed(function: Callable[..., Any], starts_step: bool) -> Callable[..., Any]:
        def call(*args: Any, **keywords: Any) -> Any:
            steps.extend([[]] * starts_step)
            start = time.perf_counter()
            result = function(*args, **keywords)
            steps[-1].append(1e6 * (time.perf_counter() - start))
            return result

        return call

    for interface in (transformers.AttentionMaskInterface, transformers.AttentionInterface):
        for name in ("sdpa", "attnhub"):
            interface.register(name, timed(interface()[name], interface is transformers.AttentionMaskInterface))
    print(f"\n{'Host time, median in microseconds':44}{'mask':>8}{'first layer':>13}{'later layer':>13}{'step':>8}")
    for name in ("transformers, sdpa without cuDNN", "transformers, attnhub"):
        steps.clear()
        for prompt in prompts:
            runs[name](prompt, tokens)
        for phase, chosen in (("prefill", steps[::tokens]), ("decode", [x for i, x in enumerate(steps) if i % tokens])):
            parts = zip(*((x[0], x[1], statistics.median(x[2:]), sum(x)) for x in chosen), strict=True)
            mask, first, later, total = map(statistics.median, parts)
            print(f"{f'{name}, {phase}':44}{mask:8.0f}{first:13.0f}{later:13.0f}{total:8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, default=8, help="requests to time (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=12, help="new tokens a request (default: %(default)s)")
    parser.add_argument("--longest", type=int, default=4096, help="the longest prompt (default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="a two-layer model, small enough for a CPU")
    args = parser.parse_args()
    # Far enough apart that no request meets a length that another has decoded through.
    slots = range(args.longest, args.longest // 16, -max(args.tokens, 1))
    if args.prompts < 1 or args.tokens < 2 or len(slots) < args.prompts + 3:
        parser.error("expected --prompts from 1, --tokens from 2, and a --longest with room for that many lengths")
    rng, config = random.Random(0), TINY if args.tiny else LLAMA_1B
    warm_up = [slots[0], slots[len(slots) // 2], slots[-1]]
    lengths = rng.sample([length for length in slots if length not in warm_up], args.prompts)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Prompts of {', '.join(map(str, lengths))} tokens; {args.tokens} new tokens each", flush=True)

    runs = contenders(config, device, args.longest + args.tokens)
    times: dict[str, list[list[float]]] = {name: [] for name in runs}
    for length in warm_up + lengths:
        prompt = rng.choices(range(config["vocab_size"]), k=length)
        for name, run in runs.items():
            if length in warm_up:
                run(prompt, 2)
            else:
                times[name].append(run(prompt, args.tokens))
    report(times)
    unused = [length for length in slots if length not in warm_up + lengths]
    if others := rng.sample(unused, min(args.prompts, len(unused))):
        report_host_time(runs, [rng.choices(range(config["vocab_size"]), k=length) for length in others], args.tokens)


if __name__ == "__main__":
    main()
