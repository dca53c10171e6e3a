"""Times RoPE and the cache writes on a GPU, beside xformers if it is installed: `python benchmarks/rope.py`.

32 query and 8 KV heads of 128, in bfloat16. GPU time is from replaying a CUDA graph of many calls, and host time from
queuing eager calls. `copy` moves the same bytes as `rope_padded` with `Tensor.copy_`.
"""

import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable

import torch

import attnhub

CALLS = 20
SHAPES = {"64 decodes": [1] * 64, "1 prompt of 8,192": [8192], "32 prompts of 256": [256] * 32}


def gpu_time(call: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        for _ in range(3):
            graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / (3 * CALLS)


def host_time(call: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) * 1e6 / CALLS)
    return statistics.median(times)


def calls(q_lens: list[int]) -> dict[str, Callable[[], object]]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    tokens, kv_lens, padding = sum(q_lens), [n + 500 for n in q_lens], max(q_lens) + 512
    q, k, v = (random(1, tokens, heads, 128) for heads in (32, 8, 8))
    padded = (q, k, v, *random(2, 1, len(q_lens) * padding, 8, 128))
    batch = attnhub.Batch.padded(q_lens=q_lens, kv_lens=kv_lens)
    new, paged = (q[0], k[0], v[0]), random(2, 1024, 16, 8, 128)
    plain, fp8 = tuple(paged), tuple(paged.to(torch.float8_e4m3fn))
    positions, slots = torch.arange(tokens, device="cuda"), torch.randperm(1024 * 16, device="cuda")[:tokens]
    table = (positions, slots, *torch.randn(2, tokens, 64, device="cuda"))
    sides = (
        q[0],
        torch.randn(tokens, 32, device="cuda"),
        random(tokens, 32, 128),
        torch.randn(tokens, 32, device="cuda"),
    )
    source, target = random(2, tokens, 48, 128)
    found: dict[str, Callable[[], object]] = {
        "rope_padded": lambda: attnhub.rope_padded(*padded, batch),
        "rope_padded, split pairs": lambda: attnhub.rope_padded(*padded, batch, adjacents=False),
        "rope_write": lambda: attnhub.rope_write(*new, *plain, *table),
        "rope_write, FP8": lambda: attnhub.rope_write(*new, *fp8, *table, k_scale=0.3, v_scale=0.3),
        "write_kv": lambda: attnhub.write_kv(*new[1:], *plain, slots),
        "merge": lambda: attnhub.merge(*sides),
        "copy": lambda: target.copy_(source),
    }
    if importlib.util.find_spec("xformers"):
        from xformers import ops

        kind = ops.fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = kind.from_seqlens(q_lens, padding, kv_lens)
        torch.testing.assert_close(found["rope_padded"](), ops.rope_padded(*padded, mask), atol=0.02, rtol=0.01)
        found["rope_padded, xformers' mask"] = lambda: attnhub.rope_padded(*padded, mask)
        found["xformers"] = lambda: ops.rope_padded(*padded, mask)
    return found


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for label, q_lens in SHAPES.items():
        found = calls(q_lens)
        for call in found.values():
            call()
        times = {name: (gpu_time(call), host_time(call)) for name, call in found.items()}
        print(f"\n{label:30}{'GPU µs':>9}{'host µs':>9}{'speed against xformers':>24}")
        for name, (gpu, host) in times.items():
            comparable = "xformers" in times and name.startswith("rope_padded")
            ratio = f"{times['xformers'][0] / gpu:.2f}x" if comparable else ""
            print(f"{name:30}{gpu:9.1f}{host:9.1f}{ratio:>24}", flush=True)


if __name__ == "__main__":
    main()
