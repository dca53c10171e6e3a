"""`attnhub.integrations.flash_attn` beside vLLM's FlashAttention 3 function. Needs a CUDA GPU, and vLLM for that peer.

python benchmarks/flash_attn_functions.py [--seqs 64] [--json]

"host" is the host's time for an eager layer, measured as in `host.py`. "gpu" is the GPU's time for a layer, in a graph
of 32 that share their lengths, so it includes a 32nd of planning. FA3 is timed with and without the schedule that vLLM
makes once per step, and attnhub's own `decode` and `prefill` with a batch that is already planned.

This file is not named flash_attn.py, as that would hide the real package from every script in this folder.
"""

import argparse
import importlib.util
import json
from collections.abc import Callable
from functools import partial

import torch
from host import Calls, microseconds

import attnhub
from attnhub.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, MAX_KV_LEN = 32, 8, 128, 256, 2048
PROMPTS, PROMPT_LEN, LAYERS, REPLAYS = 4, 512, 32, 10


def floats(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def offsets(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


class Workload:
    def __init__(self, seqs: int) -> None:
        torch.manual_seed(0)
        pages = seqs * MAX_KV_LEN // PAGE_SIZE
        self.kv_lens = torch.randint(1, MAX_KV_LEN + 1, (seqs,), dtype=torch.int32, device="cuda")
        self.table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(seqs, -1)
        self.caches = floats(2, pages, PAGE_SIZE, KV_HEADS, HEAD_DIM).unbind()
        self.q, self.k, self.v = (floats(seqs, 1, heads, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS))
        self.cu_q = offsets(torch.ones_like(self.kv_lens))
        self.prompts = [floats(PROMPTS, PROMPT_LEN, heads, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)]
        self.packed = [each.flatten(0, 1) for each in self.prompts]
        self.cu_prompts = offsets(self.kv_lens.new_full((PROMPTS,), PROMPT_LEN))


def attnhub_calls(work: Workload) -> Calls:
    q, table, cu, angles = work.q[:, 0], work.table, work.cu_prompts, floats(MAX_KV_LEN, HEAD_DIM // 2)
    kvcache = partial(flash_attn_with_kvcache, work.q, *work.caches, block_table=table, causal=True)
    append = partial(kvcache, work.k, work.v, cache_seqlens=work.kv_lens - 1)
    varlen = partial(flash_attn_varlen_func, causal=True)
    lengths = (work.cu_q, offsets(work.kv_lens), 1, MAX_KV_LEN)
    decodes = attnhub.Batch.paged(kv_lens=work.kv_lens, page_table=table)
    prompts = attnhub.Batch.ragged(cu_seqlens_q=cu, max_q_len=PROMPT_LEN)
    return {
        ("decode", "flash_attn_with_kvcache"): partial(kvcache, cache_seqlens=work.kv_lens),
        ("decode", "flash_attn_varlen_func"): partial(varlen, q, *work.caches, *lengths, block_table=table),
        ("decode", "attnhub.decode"): partial(attnhub.decode, q, *work.caches, decodes, backend="triton"),
        ("prefill", "flash_attn_func"): partial(flash_attn_func, *work.prompts, causal=True),
        ("prefill", "flash_attn_varlen_func"): partial(varlen, *work.packed, cu, cu, PROMPT_LEN, PROMPT_LEN),
        ("prefill", "attnhub.prefill"): partial(attnhub.prefill, *work.packed, prompts, backend="triton"),
        ("append and decode", "flash_attn_with_kvcache"): append,
        ("rotate, append and decode", "flash_attn_with_kvcache"): partial(append, angles.cos(), angles.sin()),
    }


def fa3_calls(work: Workload) -> Calls:
    from vllm._custom_ops import reshape_and_cache_flash
    from vllm.vllm_flash_attn import flash_attn_varlen_func as varlen
    from vllm.vllm_flash_attn import get_scheduler_metadata

    seqs, cu, fa3 = len(work.q), work.cu_prompts, partial(varlen, causal=True, fa_version=3)
    lengths = {"max_seqlen_q": 1, "cu_seqlens_q": work.cu_q, "max_seqlen_k": MAX_KV_LEN, "seqused_k": work.kv_lens}
    decode = partial(fa3, work.q[:, 0], *work.caches, **lengths, block_table=work.table)
    shapes = (seqs, 1, MAX_KV_LEN, Q_HEADS, KV_HEADS, HEAD_DIM, work.kv_lens, work.q.dtype, HEAD_DIM, work.cu_q)
    scheduled = partial(decode, scheduler_metadata=get_scheduler_metadata(*shapes, page_size=PAGE_SIZE, causal=True))
    last, one = work.kv_lens.long() - 1, torch.ones((), device="cuda")
    slots = work.table[torch.arange(seqs, device="cuda"), last // PAGE_SIZE] * PAGE_SIZE + last % PAGE_SIZE
    write = partial(reshape_and_cache_flash, work.k[:, 0], work.v[:, 0], *work.caches, slots, "auto", one, one)
    prompts = {"max_seqlen_q": PROMPT_LEN, "cu_seqlens_q": cu, "max_seqlen_k": PROMPT_LEN, "cu_seqlens_k": cu}
    return {
        ("decode", "FA3"): decode,
        ("decode", "FA3, scheduled"): scheduled,
        ("prefill", "FA3"): partial(fa3, *work.packed, **prompts),
        ("append and decode", "FA3, scheduled, after vLLM's write"): lambda: (write(), scheduled())[1],
    }


def check_agreement(calls: Calls) -> None:
    first: dict[str, torch.Tensor] = {}
    for (what, _), call in sorted(calls.items()):
        out = call().flatten()  # type: ignore[attr-defined]
        torch.testing.assert_close(out, first.setdefault(what, out), atol=3e-2, rtol=3e-2)


def gpu_microseconds(call: Callable[[], object]) -> float:
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        for _ in range(LAYERS):
            call()
    graph.replay()
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / REPLAYS / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seqs", type=int, default=64)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available() or args.seqs < 1:
        parser.error("needs a CUDA GPU and at least one sequence")
    with torch.inference_mode():
        work = Workload(args.seqs)
        calls = attnhub_calls(work) | (fa3_calls(work) if importlib.util.find_spec("vllm") else {})
        check_agreement(calls)
        rows = [{"what": what, "who": who, "host": round(us, 1)} for (what, who), us in microseconds(calls).items()]
        for row in rows:  # Captured, `decode` and `prefill` plan in every layer, which no engine would have them do.
            if not row["who"].startswith("attnhub."):
                row["gpu"] = round(gpu_microseconds(calls[row["what"], row["who"]]), 1)
    if args.json:
        print(json.dumps({"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": rows}))
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.seqs} sequences, microseconds")
    for row in rows:
        print(f"{row['what']:27}{row['who']:37}host {row['host']:7}   gpu {row.get('gpu', '-'):>7}")


if __name__ == "__main__":
    main()
