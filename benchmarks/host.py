"""Host time of an eager decode layer and of planning a step, beside FlashInfer's decode wrapper. Needs a CUDA GPU.

python benchmarks/host.py [--seqs 256] [--json]

Each figure is the median, over rounds, of the wall time that the host spends in a burst of calls. The GPU is idle
when a burst starts and its queue never fills, so no figure includes waiting for a kernel. Contenders take turns within
each round. Both plan from int32 tensors that are ready on the host; attnhub's figures include building its batch.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

import attnhub

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, MAX_KV_LEN = 32, 8, 128, 16, 512
BURST, ROUNDS = 20, 15

Calls = dict[tuple[str, str], Callable[[], object]]  # By what is timed, and whose it is.


class Workload:
    def __init__(self, seqs: int) -> None:
        width = MAX_KV_LEN // PAGE_SIZE
        self.kv_lens = np.random.default_rng(0).integers(1, MAX_KV_LEN + 1, seqs).tolist()
        self.table = torch.randperm(seqs * width, dtype=torch.int32, device="cuda").view(seqs, width)
        self.q = torch.randn(seqs, Q_HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
        cache = torch.randn(2, seqs * width, PAGE_SIZE, KV_HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
        self.k, self.v = cache.unbind()


def attnhub_calls(work: Workload, backend: str) -> Calls:
    q, k, v, seqs = work.q, work.k, work.v, len(work.kv_lens)
    heads = {"q_heads": Q_HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
    spec = attnhub.Spec(**heads, dtype=q.dtype, page_size=PAGE_SIZE, max_q_len=1, backend=backend)
    host_lens, out = torch.tensor(work.kv_lens, dtype=torch.int32), torch.empty_like(q)

    def new_batch() -> attnhub.Batch:
        return attnhub.Batch.paged(kv_lens=host_lens, page_table=work.table)

    batch, plan, who = new_batch(), attnhub.Plan(spec, q.device), f"attnhub, {backend}"
    plan.update(batch)
    plan.run(q, k, v)
    calls: Calls = {
        ("layer", f"{who}: decode"): lambda: attnhub.decode(q, k, v, batch, backend=backend),
        ("layer", f"{who}: plan.run"): lambda: plan.run(q, k, v),
        ("layer", f"{who}: plan.run with out"): lambda: plan.run(q, k, v, out=out),
        ("plan", f"{who}: Batch.paged and plan.update"): lambda: plan.update(new_batch()),
        ("plan and first layer", f"{who}: decode"): lambda: attnhub.decode(q, k, v, new_batch(), backend=backend),
    }
    if backend == "triton":
        graph_plan = attnhub.Plan(
            spec, q.device, max_seqs=seqs, max_tokens=seqs, max_kv_len=MAX_KV_LEN, cuda_graph=True
        )
        graph_plan.warmup()
        kv_lens = torch.tensor(work.kv_lens, dtype=torch.int32, device=q.device)
        calls["plan", f"{who}: the same from a list"] = lambda: plan.update(
            attnhub.Batch.paged(kv_lens=work.kv_lens, page_table=work.table)
        )
        calls["plan", f"{who}: the same for a graph"] = lambda: graph_plan.update(new_batch())
        calls["plan", f"{who}: the same for a graph, from device lengths"] = lambda: graph_plan.update(
            attnhub.Batch.paged(kv_lens=kv_lens, page_table=work.table)
        )
    return calls


def flashinfer_calls(work: Workload) -> Calls:
    import flashinfer

    kv_lens = torch.tensor(work.kv_lens, dtype=torch.int32)
    pages, last = (kv_lens - 1) // PAGE_SIZE + 1, (kv_lens - 1) % PAGE_SIZE + 1
    indptr = torch.nn.functional.pad(pages.cumsum(0, dtype=torch.int32), (1, 0))
    indices = work.table[(torch.arange(work.table.shape[1]) < pages[:, None]).cuda()]
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
    q, cache, dtypes = work.q, (work.k, work.v), {"q_data_type": work.q.dtype, "kv_data_type": work.k.dtype}

    def plan() -> None:
        wrapper.plan(indptr, indices, last, Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, **dtypes)

    plan()
    ours = attnhub_calls(work, "triton")["layer", "attnhub, triton: decode"]()
    torch.testing.assert_close(wrapper.run(q, cache), ours, atol=2e-2, rtol=2e-2)
    return {
        ("layer", "FlashInfer"): lambda: wrapper.run(q, cache),
        ("plan", "FlashInfer"): plan,
        ("plan and first layer", "FlashInfer"): lambda: (plan(), wrapper.run(q, cache)),
    }


def microseconds(calls: Calls) -> dict[tuple[str, str], float]:
    times: dict[tuple[str, str], list[float]] = {key: [] for key in calls}
    for _ in range(ROUNDS):
        for key, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(BURST):
                call()
            times[key].append((time.perf_counter() - start) / BURST * 1e6)
    return {key: statistics.median(times[key]) for key in sorted(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seqs", type=int, default=256)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available() or args.seqs < 1:
        parser.error("needs a CUDA GPU and at least one sequence")
    work = Workload(args.seqs)
    calls = attnhub_calls(work, "triton")
    if "flashinfer" in attnhub.available_backends():
        calls |= flashinfer_calls(work) | attnhub_calls(work, "flashinfer")
    found = microseconds(calls)
    if args.json:
        rows = [{"what": what, "who": who, "us": round(us, 1)} for (what, who), us in found.items()]
        print(json.dumps({"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": rows}))
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.seqs} sequences")
    for (what, who), us in found.items():
        peer = found.get((what, "FlashInfer"))
        print(f"{what:22}{who:60}{us:7.1f} us" + (f"{peer / us:7.2f} times FlashInfer's speed" if peer else ""))


if __name__ == "__main__":
    main()
