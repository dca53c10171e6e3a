"""Times image spans, a draft tree and chunks on a GPU, each beside its plain twin: `python benchmarks/masks.py`.

32 query and 8 KV heads of 128 in bfloat16, over pages of 16. The two calls of a pair are replayed in turn.
"""

import statistics
from typing import Any, NamedTuple

import torch

import attnhub
from attnhub.bench import clock

PAGE, LAYERS, TURNS = 16, 2, 4


class Call(NamedTuple):
    """Sequences of equal lengths."""

    seqs: int
    q_len: int
    kv_len: int
    masks: dict[str, Any]
    options: dict[str, Any]


def image_spans(tokens: int, spans: int, length: int) -> torch.Tensor:
    """Causal ranges, but for evenly spaced spans whose tokens see each other."""
    end = torch.arange(1, tokens + 1)
    for start in range(300, tokens, tokens // spans):
        end[start : start + length] = start + length
    return torch.stack([torch.zeros_like(end), end], 1)


def binary_tree(drafts: int) -> list[int]:
    bits = [1]
    for node in range(1, drafts):
        bits.append(bits[(node - 1) // 2] | 1 << node)
    return bits


def pairs() -> dict[str, tuple[Call, Call]]:
    prompt, drafts, few = Call(1, 8192, 8192, {}, {}), Call(32, 16, 4096, {}, {}), Call(4, 16, 2048, {}, {})
    spans = prompt._replace(masks={"key_ranges": image_spans(8192, 8, 256)}, options={"causal": False})
    trees = [each._replace(masks={"tree_mask": binary_tree(16) * each.seqs}) for each in (drafts, few)]
    chunks = Call(1, 32_768, 32_768, {}, {"attention_chunk": 8192})
    return {
        "8,192 tokens with 8 image spans of 256": (spans, prompt),
        "32 trees of 16 drafts over 4,096 keys": (trees[0], drafts),
        "4 trees of 16 drafts over 2,048 keys": (trees[1], few),
        "32,768 tokens in chunks, against 4 prompts": (chunks, prompt._replace(seqs=4)),
    }


def layers(call: Call) -> list[clock.Call]:
    pages, drafts = call.seqs * call.kv_len // PAGE, call.q_len <= 16
    lens = {"q_lens": [call.q_len] * call.seqs, "kv_lens": [call.kv_len] * call.seqs}
    batch = attnhub.Batch.paged(**lens, page_table=torch.randperm(pages).view(call.seqs, -1), **call.masks)

    def layer() -> clock.Call:
        q = torch.randn(call.seqs, call.q_len, 32, 128, dtype=torch.bfloat16, device="cuda")
        k, v = torch.randn(2, pages, PAGE, 8, 128, dtype=torch.bfloat16, device="cuda")
        attend, q = (attnhub.decode, q) if drafts else (attnhub.prefill, q.flatten(0, 1))
        return lambda: attend(q, k, v, batch, backend="triton", **call.options)

    return [layer() for _ in range(LAYERS)]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n{'':45}{'µs':>9}{'plain µs':>10}{'cost':>7}")
    for label, pair in pairs().items():
        sides, graphs = [layers(call) for call in pair], []
        for calls in sides:
            calls[0]()
            captured = clock.capture(calls, torch.device("cuda"))
            assert captured, "the calls could not be captured"
            graphs.append(captured[0])
        times: tuple[list[float], list[float]] = [], []
        for turn in range(TURNS):
            for side in (turn % 2, 1 - turn % 2):
                times[side].append(clock.replay_us(graphs[side], LAYERS))
        masked, plain = map(statistics.median, times)
        print(f"{label:45}{masked:9.1f}{plain:10.1f}{masked / plain:7.2f}", flush=True)


if __name__ == "__main__":
    main()
