"""What attnhub adds to each vendor's kernel. Needs one NVIDIA GPU, and takes about 20 s once kernels are compiled.

    python benchmarks/adapter_overhead.py [BACKEND...]

Each installed backend runs through a `Plan` and, on the same tensors, through the vendor's own public call. Kernel time
is the median replay of a CUDA graph, the two taking turns. Host time is the least that an eager call took, as a mean
over a burst. Exits with 1 unless every kernel is within 3% and every call adds at most 10 µs.
"""

import importlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable

import torch

import attnhub
from attnhub.dispatch import registry

Q_HEADS, KV_HEADS, HEAD_DIM, DTYPE = 32, 8, 128, torch.bfloat16
SCALE = HEAD_DIM**-0.5
PROMPTS = [362, 642, 545, 125, 141, 255, 236, 609, 1089, 268, 100, 153, 703, 540, 212, 813, 250, 450, 2263, 197]
WORKLOADS = {  # Query lengths, KV lengths, and the page size or 0.
    "one prompt": ([6000], [6000], 0),
    "20 prompts": (PROMPTS, PROMPTS, 0),
    "paged chunks": ([500] * 3, [6000] * 3, 16),
    "paged decode": ([1] * 48, [3000] * 48, 64),
}

Call = Callable[[], torch.Tensor]


def integers(values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Work:
    """One workload's tensors, and its metadata in every form that some vendor takes."""

    def __init__(self, q_lens: list[int], kv_lens: list[int], page_size: int) -> None:
        self.q_list, self.kv_list, self.page_size = q_lens, kv_lens, page_size
        self.size, self.max_q, self.max_kv = len(q_lens), max(q_lens), max(kv_lens)
        self.q_lens, self.kv_lens = integers(q_lens), integers(kv_lens)
        self.cu_q, self.cu_k = (integers(list(itertools.accumulate(x, initial=0))) for x in (q_lens, kv_lens))
        self.width = -(-self.max_kv // (page_size or 1))  # Paged workloads have equal lengths.
        self.table = torch.randperm(self.size * self.width, device="cuda").int().view(self.size, -1)
        lead = (self.table.numel(), page_size) if page_size else (sum(kv_lens),)
        self.q = torch.randn(sum(q_lens), Q_HEADS, HEAD_DIM, dtype=DTYPE, device="cuda")
        self.k, self.v = (torch.randn(*lead, KV_HEADS, HEAD_DIM, dtype=DTYPE, device="cuda") for _ in "kv")


def through_attnhub(w: Work, backend: str) -> Call:
    lengths, kv = {"q_lens": w.q_list, "kv_lens": w.kv_list}, "paged" if w.page_size else "ragged"
    heads = {"q_heads": Q_HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
    spec = attnhub.Spec(**heads, dtype=DTYPE, kv=kv, page_size=w.page_size or None, max_q_len=w.max_q, backend=backend)
    plan = attnhub.Plan(spec, "cuda")
    plan.update(attnhub.Batch.paged(page_table=w.table, **lengths) if w.page_size else attnhub.Batch.ragged(**lengths))
    return lambda: plan.run(w.q, w.k, w.v)


def flash_attn(w: Work) -> Call:
    varlen = importlib.import_module("flash_attn").flash_attn_varlen_func
    return lambda: varlen(w.q, w.k, w.v, w.cu_q, w.cu_k, w.max_q, w.max_kv, causal=True)


def vllm_flash_attn_3(w: Work) -> Call:
    """With a schedule made beforehand for pages, as vLLM does."""
    fa3, keys = importlib.import_module("vllm.vllm_flash_attn"), {"cu_seqlens_k": w.cu_k}
    if w.page_size:
        sizes = (w.size, w.max_q, w.max_kv, Q_HEADS, KV_HEADS, HEAD_DIM, w.kv_lens)
        schedule = fa3.get_scheduler_metadata(*sizes, cu_seqlens_q=w.cu_q, page_size=w.page_size, causal=True)
        keys = {"seqused_k": w.kv_lens, "block_table": w.table, "scheduler_metadata": schedule}
    bounds = (w.max_q, w.cu_q, w.max_kv)
    return lambda: fa3.flash_attn_varlen_func(w.q, w.k, w.v, *bounds, causal=True, fa_version=3, **keys)


def flash_attn_3(w: Work) -> Call:
    (build,) = registry.probe(registry.backends()["flash_attn_3"]).versions
    if build == "vllm":
        return vllm_flash_attn_3(w)
    modules = {"sglang-kernel": "sgl_kernel.flash_attn", "fa3_fwd": "fa3_fwd_interface"}
    fa3 = importlib.import_module(modules.get(build, "flash_attn_interface"))
    if not w.page_size:
        return lambda: fa3.flash_attn_varlen_func(w.q, w.k, w.v, w.cu_q, w.cu_k, w.max_q, w.max_kv, causal=True)
    paging = {"cache_seqlens": w.kv_lens, "page_table": w.table, "cu_seqlens_q": w.cu_q, "max_seqlen_q": w.max_q}
    return lambda: fa3.flash_attn_with_kvcache(w.q, w.k, w.v, causal=True, **paging)


def flash_attn_4(w: Work) -> Call:
    varlen = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
    keys = {"seqused_k": w.kv_lens, "page_table": w.table} if w.page_size else {"cu_seqlens_k": w.cu_k}
    bounds = {"max_seqlen_q": w.max_q, "max_seqlen_k": w.max_kv}
    return lambda: varlen(w.q, w.k, w.v, cu_seqlens_q=w.cu_q, causal=True, num_splits=0, **bounds, **keys)[0]


def flashinfer(w: Work) -> Call:
    library, workspace = importlib.import_module("flashinfer"), torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    heads = (Q_HEADS, KV_HEADS, HEAD_DIM)
    if not w.page_size:
        wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        wrapper.plan(w.cu_q, w.cu_k, *heads, causal=True, q_data_type=DTYPE)
        return lambda: wrapper.run(w.q, w.k, w.v)
    pages = (integers(range(w.size + 1)) * w.width, w.table.flatten(), (w.kv_lens - 1) % w.page_size + 1)
    if w.max_q == 1:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
        wrapper.plan(*pages, *heads, w.page_size, q_data_type=DTYPE)
    else:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(w.cu_q, *pages, *heads, w.page_size, causal=True, q_data_type=DTYPE)
    return lambda: wrapper.run(w.q, (w.k, w.v), out=torch.empty_like(w.q))


def cudnn(w: Work) -> Call:
    """A graph built for exactly this batch, where attnhub's serves every batch up to a power of two."""
    library = importlib.import_module("cudnn")
    types, handle, bound = library.data_type, library.create_handle(), {}
    graph = library.pygraph(
        handle=handle, io_data_type=types.BFLOAT16, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT
    )

    def given(x: torch.Tensor) -> object:
        bound[made := graph.tensor_like(x)] = x
        return made

    def packed(made: object, offsets: torch.Tensor, length: int, heads: int) -> object:
        row = heads * HEAD_DIM
        made.set_dim([w.size, heads, length, HEAD_DIM]).set_stride([length * row, HEAD_DIM, row, 1])
        return made if length == 1 else made.set_ragged_offset(given((offsets * row).view(-1, 1, 1, 1)))

    q, options = packed(given(w.q), w.cu_q, w.max_q, Q_HEADS), {}
    if w.page_size:
        k, v = (given(x.transpose(1, 2)) for x in (w.k, w.v))
        options = {f"paged_attention_{x}_table": given(w.table.view(w.size, 1, -1, 1)) for x in "kv"}
    else:
        k, v = (packed(given(x), w.cu_k, w.max_kv, KV_HEADS) for x in (w.k, w.v))
    lengths = {"seq_len_q": given(w.q_lens.view(-1, 1, 1, 1)), "seq_len_kv": given(w.kv_lens.view(-1, 1, 1, 1))}
    masks = {"use_padding_mask": True, "use_causal_mask_bottom_right": w.max_q > 1}
    result = graph.sdpa(q=q, k=k, v=v, attn_scale=SCALE, generate_stats=False, **lengths, **masks, **options)[0]
    packed(result.set_output(True), w.cu_q, w.max_q, Q_HEADS)
    graph.build([library.heur_mode.A, library.heur_mode.FALLBACK])
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")

    def call() -> torch.Tensor:
        bound[result] = torch.empty_like(w.q)
        library.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute(bound, workspace, handle=handle)
        return bound[result]

    return call


def xformers(w: Work) -> Call:
    fmha, group = importlib.import_module("xformers.ops").fmha, Q_HEADS // KV_HEADS
    operator = fmha.triton_splitk.FwOp if w.page_size else None
    if w.page_size:
        mask = fmha.attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        bias = mask.from_seqlens(w.q_list, w.kv_list, w.table, w.page_size)
    else:
        bias = fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens(w.q_list)

    def call() -> torch.Tensor:
        k, v = (x.view(1, -1, KV_HEADS, 1, HEAD_DIM).expand(-1, -1, -1, group, -1) for x in (w.k, w.v))
        q = w.q.view(1, -1, KV_HEADS, group, HEAD_DIM)
        return fmha.memory_efficient_attention_forward(q, k, v, bias, op=operator)

    return call


DIRECT = {call.__name__: call for call in (cudnn, flashinfer, flash_attn, flash_attn_3, flash_attn_4, xformers)}


def kernel_times(calls: list[Call], launches: int = 4) -> list[float]:
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for graph, call in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            for _ in range(launches):
                call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(15 * len(calls) + 1)]
    for mark, graph in zip(marks, itertools.cycle(graphs[-1:] + graphs[:-1])):
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [a.elapsed_time(b) * 1e3 / launches for a, b in itertools.pairwise(marks)]
    return [statistics.median(times[at :: len(calls)]) for at in range(len(calls))]


def host_times(calls: list[Call], burst: int = 10) -> list[float]:
    """The GPU is drained before each burst, so that no launch waits for room in its queue."""
    best = [float("inf")] * len(calls)
    for _, (at, call) in itertools.product(range(8), enumerate(calls)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        best[at] = min(best[at], (time.perf_counter() - start) / burst * 1e6)
    return best


def main(names: list[str]) -> int:
    if not torch.cuda.is_available():
        raise SystemExit("needs a CUDA GPU")
    works, missed = {name: Work(*lengths) for name, lengths in WORKLOADS.items()}, False
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Microseconds: direct, then through attnhub")
    for backend, (name, work) in itertools.product(names, works.items()):
        try:
            calls = [through_attnhub(work, backend), DIRECT[backend](work)][::-1]
            results = [call().view(work.q.shape) for call in calls]
        except attnhub.Unsupported:
            continue
        torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)
        kernel, host = kernel_times(calls), host_times(calls)
        ratio, added = kernel[1] / kernel[0], host[1] - host[0]
        missed |= ratio > 1.03 or added > 10
        figures = (
            f"kernel {kernel[0]:6.1f} {kernel[1]:6.1f} {ratio:.3f}x   host {host[0]:5.1f} {host[1]:5.1f} {added:+.1f}"
        )
        print(f"{backend:13}{name:14}{figures}", flush=True)
    return int(missed)


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main(sys.argv[1:] or [name for name in attnhub.available_backends("cuda") if name in DIRECT]))
