"""The `torch` backend on CPU against a per-sequence gather and SDPA: `python benchmarks/cpu.py`.

Speed is the best of several alternating runs. A step's first layer also builds and plans the `Batch`.
Memory is the peak of what torch allocates during one call, the output included.
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity, profile

import attnhub

PAGE = 16
Heads = tuple[int, int, int]


class Workload(NamedTuple):
    new_batch: Callable[[], attnhub.Batch]
    attend: Callable[..., torch.Tensor]
    baseline: Callable[[], torch.Tensor]

    def first_layer(self) -> torch.Tensor:
        return self.attend(self.new_batch())


def sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    qkv = (x.transpose(0, 1)[None] for x in (q, k, v))
    return scaled_dot_product_attention(*qkv, is_causal=causal, enable_gqa=True)[0].transpose(0, 1)


def paged_decode(lens: list[int], heads: Heads, dtype: torch.dtype) -> Workload:
    width = -(-max(lens) // PAGE)
    table = torch.randperm(len(lens) * width, dtype=torch.int32).view(-1, width)
    q = torch.randn(len(lens), heads[0], heads[2], dtype=dtype)
    k, v = torch.randn(2, table.numel(), PAGE, *heads[1:], dtype=dtype)

    def baseline() -> torch.Tensor:
        outs = []
        for b, n in enumerate(lens):
            pages = table[b, : -(-n // PAGE)]
            outs.append(sdpa(q[b : b + 1], *(x.index_select(0, pages).flatten(0, 1)[:n] for x in (k, v)), False))
        return torch.cat(outs)

    batch = partial(attnhub.Batch.paged, kv_lens=lens, page_table=table)
    return Workload(batch, partial(attnhub.decode, q, k, v, backend="torch"), baseline)


def packed_prefill(lens: list[int], heads: Heads, dtype: torch.dtype) -> Workload:
    q, k, v = (torch.randn(sum(lens), n, heads[2], dtype=dtype) for n in (heads[0], heads[1], heads[1]))

    def baseline() -> torch.Tensor:
        return torch.cat([sdpa(*qkv, True) for qkv in zip(*(x.split(lens) for x in (q, k, v)), strict=True)])

    batch = partial(attnhub.Batch.ragged, q_lens=lens)
    return Workload(batch, partial(attnhub.prefill, q, k, v, backend="torch"), baseline)


def best_times(work: Workload, seconds: float) -> list[float]:
    # One thread's CPU time is not disturbed by other processes.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    calls = (work.baseline, partial(work.attend, work.new_batch()), work.first_layer)
    torch.testing.assert_close(calls[1](), calls[0](), atol=2e-2, rtol=2e-2)
    best, rounds, end = [float("inf")] * 3, 0, clock() + seconds
    while rounds < 3 or clock() < end:
        rounds += 1
        for i, call in enumerate(calls):
            start = clock()
            call()
            best[i] = min(best[i], clock() - start)
    return best


def peak_memory(call: Callable[[], torch.Tensor]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def in_new_thread(measure: Callable[..., int], *args: object) -> int:
    """A new thread has none of the buffers that the backend keeps per thread, so they are counted."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, nargs=3, default=(32, 8, 128), metavar=("Q", "KV", "SIZE"))
    parser.add_argument("--seconds", type=float, default=1.0, help="for each row, at the least")
    args = parser.parse_args()
    rng = random.Random(0)
    workloads = {
        "decode, 256 of 1-128 keys": (paged_decode, [rng.randint(1, 128) for _ in range(256)]),
        "decode, 16 of 200-2,000 keys": (paged_decode, [rng.randint(200, 2000) for _ in range(16)]),
        "decode, 2 of 16,384 keys": (paged_decode, [16_384] * 2),
        "prefill, 128 of 1-32 tokens": (packed_prefill, [rng.randint(1, 32) for _ in range(128)]),
        "prefill, 8 of 64-512 tokens": (packed_prefill, [rng.randint(64, 512) for _ in range(8)]),
        "prefill, 1 of 2,048 tokens": (packed_prefill, [2048]),
    }
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, heads {args.heads}")
    print(f"{'':40}{'SDPA ms':>12}{'attnhub ms':>12}{'speed':>8}{'first layer':>13}")
    for (name, (make, lens)), dtype in itertools.product(workloads.items(), ("float32", "bfloat16")):
        theirs, ours, first = best_times(make(lens, args.heads, getattr(torch, dtype)), args.seconds)
        times = f"{theirs * 1e3:12.2f}{ours * 1e3:12.2f}{theirs / ours:7.2f}x{theirs / first:12.2f}x"
        print(f"{name + ', ' + dtype:40}{times}", flush=True)
    print(f"\n{'peak MB, float32, heads 4 2 64':40}{'2,000':>12}{'20,000':>12}{'ratio':>8}")
    for make in (paged_decode, packed_prefill):
        works = {n: make([n], (4, 2, 64), torch.float32) for n in (2000, 20_000)}
        small, large = (in_new_thread(peak_memory, partial(w.attend, w.new_batch())) for w in works.values())
        print(f"{make.__name__:40}{small / 1e6:12.1f}{large / 1e6:12.1f}{large / small:7.1f}x")


if __name__ == "__main__":
    main()
