"""cuDNN, through its Python frontend. A graph takes about 65 ms to build, so graphs have rounded sizes and are kept."""

import dataclasses
import functools
import threading
from types import ModuleType
from typing import Any, NamedTuple

import torch

from attnhub.backends.base import Result, Run, Setup
from attnhub.backends.common import caches
from attnhub.backends.common.vendor import VendorBackend, require
from attnhub.core import hardware
from attnhub.core.bounded import Bounded
from attnhub.core.errors import Unsupported
from attnhub.core.spec import Spec
from attnhub.core.step import Step
from attnhub.core.support import Support
from attnhub.core.tensors import Extras
from attnhub.core.values import power_of_two

_OLDEST = 91801  # The first with packed input on every GPU.
_MIN_BUCKET = 128  # Lengths up to this share one graph.
_MAX_DENSE_SEQS = 512  # Decode has a graph for each batch size up to this, which is as many as `_build` keeps.
_MAX_KEPT_WORKSPACE = 64 << 10  # Bytes. An eager plan may sit idle, so it allocates a larger one in each call.
_GRID = 65535  # With more sequences, the launch fails (9.19).

_PACKED = Support(
    label="packed",
    platforms=("cuda",),
    archs=range(90, 91),
    kv=("ragged",),
    head_dims=range(8, 257, 8),
    features=("causal", "non_causal", "window_left", "window_right", "sinks", "lse", "cuda_graph"),
    max_seqs=_GRID,
    repairs=("empty_rows", "sinks"),
)
# A NaN in the unused end of a page reaches the output (9.19).
_PAGED = dataclasses.replace(
    _PACKED,
    label="paged",
    kv=("paged",),
    layouts=("NHD", "HND"),
    page_sizes=tuple(2**n for n in range(13)),
    needs=("finite_cache",),
)

_threads = threading.local()  # A handle serves one thread, on one device.


def _library() -> tuple[ModuleType, str]:
    return require("nvidia-cudnn-frontend", "cudnn", ">=1.32,<2")


def _handle(cudnn: ModuleType, device: torch.device) -> Any:
    handles = vars(_threads)
    if (handle := handles.get(str(device.index))) is None:
        handle = handles[str(device.index)] = cudnn.create_handle()
    cudnn.set_stream(handle, hardware.current_stream(device))
    return handle


def _bucket(size: int, least: int = 1) -> int:
    return max(least, power_of_two(size))


class _Sizes(NamedTuple):
    """A graph's bounds. It is right for every batch within them."""

    seqs: int
    queries: int
    keys: int
    dense: bool  # Exactly `seqs` rows of q, one per sequence. With offsets, cuDNN never picks its decode kernel.


class _Layout(NamedTuple):
    """How a call's tensors lie in memory. `pages` is 0 for packed keys."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]
    pages: int


class _Graph(NamedTuple):
    execute: Any
    workspace_bytes: int


class _Ready(NamedTuple):
    """A graph with a step's metadata. It keeps the graph alive for a captured launch, whatever the caches evict."""

    graph: _Graph
    metadata: list[torch.Tensor]
    workspace: torch.Tensor | None  # None if each call allocates its own.


@functools.lru_cache(maxsize=512)
def _build(cudnn: ModuleType, device: torch.device, spec: Spec, sizes: _Sizes, layout: _Layout) -> _Graph:
    """The graph whose operands are q, k, v and out, the LSE if wanted, then the tensors of `_metadata`."""
    types, (seqs, queries, keys, dense) = cudnn.data_type, sizes
    dtype = types.HALF if spec.dtype == torch.float16 else types.BFLOAT16
    handle = _handle(cudnn, device)
    graph = cudnn.pygraph(
        handle=handle, io_data_type=dtype, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT
    )
    uids = iter(range(1, 100))

    def new(shape: tuple[int, ...], strides: tuple[int, ...], kind: Any) -> Any:
        return graph.tensor(dim=list(shape), stride=list(strides), data_type=kind, uid=next(uids))

    def column(rows: int, kind: Any) -> Any:
        return new((rows, 1, 1, 1), (1, 1, 1, 1), kind)

    def packed(length: int, heads: int, size: int, strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (seqs, heads, length, size), (length * strides[0], strides[1], strides[0], 1)

    def cache(size: int, strides: tuple[int, ...]) -> Any:
        if not spec.page_size:
            return new(*packed(keys, spec.kv_heads, size, strides), dtype)
        strides = strides if spec.layout == "HND" else (strides[0], strides[2], strides[1], 1)
        return new((layout.pages, spec.kv_heads, spec.page_size, size), strides, dtype)

    q = new(*packed(queries, spec.q_heads, spec.head_dim, layout.q), dtype)
    k, v = cache(spec.head_dim, layout.k), cache(spec.value_dim, layout.v)
    lengths = [column(seqs, types.INT32) for _ in range(2)]
    offsets = [] if dense else [column(seqs + 1, types.INT64) for _ in range(2 + spec.return_lse)]
    if offsets:
        q.set_ragged_offset(offsets[0])
    options: dict[str, Any] = {}
    if spec.page_size:
        width = keys // spec.page_size
        kv_index = [new((seqs, 1, width, 1), (width, width, 1, 1), types.INT32) for _ in range(2)]
        options.update(
            paged_attention_k_table=kv_index[0],
            paged_attention_v_table=kv_index[1],
            paged_attention_max_seq_len_kv=keys,
        )
    else:
        kv_index = [column(seqs + 1, types.INT64) for _ in range(2)]
        k.set_ragged_offset(kv_index[0])
        v.set_ragged_offset(kv_index[1])
    left, right = spec.window
    if left >= 0 or (right >= 0 and queries > 1):
        options.update(
            diagonal_alignment=cudnn.diagonal_alignment.BOTTOM_RIGHT,
            diagonal_band_left_bound=left + 1 if left >= 0 else None,  # It counts the query's own key.
            diagonal_band_right_bound=right if right >= 0 else None,
        )
    results = graph.sdpa(
        q=q,
        k=k,
        v=v,
        attn_scale=spec.softmax_scale,
        generate_stats=spec.return_lse,
        use_padding_mask=True,
        seq_len_q=lengths[0],
        seq_len_kv=lengths[1],
        **options,
    )[: 1 + spec.return_lse]
    for result, size, kind in zip(results, (spec.value_dim, 1), (dtype, types.FLOAT), strict=False):
        shape, strides = packed(queries, spec.q_heads, size, (spec.q_heads * size, size))
        result.set_uid(100 + next(uids)).set_output(True).set_dim(list(shape)).set_stride(list(strides))
        result.set_data_type(kind)
    for result, offset in zip(results, offsets[1:], strict=False):
        result.set_ragged_offset(offset)
    try:
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError as error:
        raise Unsupported(f"cuDNN {cudnn.backend_version_string()} has no kernel for this call: {error}") from error
    order = tuple(x.get_uid() for x in (q, k, v, *results, *lengths, *offsets, *kv_index))
    return _Graph(functools.partial(graph.execute, tensor_uids=order), max(graph.get_workspace_size(), 1))


class CudnnBackend(VendorBackend):
    name = "cudnn"
    rank = 50
    evidence = "run on an H100 (nvidia-cudnn-frontend 1.32.0, cuDNN 9.19)"
    install = 'pip install ".[cudnn]"'
    rows = (
        _PACKED,
        _PAGED,
        *(
            dataclasses.replace(row, archs=range(90, 120), head_dims=(192,), value_dims=(128,))
            for row in (_PACKED, _PAGED)
        ),
        *(dataclasses.replace(row, archs=range(80, 130), head_dims=range(8, 129, 8)) for row in (_PACKED, _PAGED)),
    )

    @classmethod
    def probe(cls) -> dict[str, str]:
        cudnn, version = _library()
        if cudnn.backend_version() < _OLDEST:
            raise Unsupported(f"cuDNN {cudnn.backend_version_string()} is loaded, but 9.18.1 or newer is needed")
        return {"nvidia-cudnn-frontend": version, "cudnn": cudnn.backend_version_string()}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._cudnn, self._pages = _library()[0], caches.LivePages(fixed=False)
        self._may_be_dense = self.spec.kv == "paged" and not (self.spec.mask.hides_past or self.spec.return_lse)
        self._graphs: Bounded[tuple, _Graph] = Bounded(64)  # Spares each step the hashing of the spec for `_build`.
        # An eager plan's entries hold for one step. A graph plan's are never evicted, as replays read their tensors.
        self._ready: dict[_Layout, _Ready] = {}

    def update(self, step: Step) -> None:
        spec, queries = self.spec, step.max_q_len
        # With one query per sequence, only the first head of each group gets its LSE (9.26), so that kernel is avoided.
        single = queries == 1 and not (spec.return_lse and spec.group > 1)
        if spec.page_size:
            self._pages.update(step)
        keys = _bucket(
            self._pages.max_kv_len if spec.page_size else step.max_kv_len, max(_MIN_BUCKET, spec.page_size or 1)
        )
        dense = self._may_be_dense and step.uniform_q == 1 and step.size <= _MAX_DENSE_SEQS
        seqs = step.size if self.capacity or dense else min(_bucket(step.size), _GRID)
        self._step = step
        self._sizes = _Sizes(seqs=seqs, queries=1 if single else _bucket(queries, _MIN_BUCKET), keys=keys, dense=dense)
        if not self.capacity:
            self._ready.clear()
        for layout, ready in self._ready.items():
            for target, values in zip(ready.metadata, self._metadata(layout), strict=True):
                target.copy_(values)

    def _metadata(self, layout: _Layout) -> list[torch.Tensor]:
        """Lengths, offsets in elements (64-bit) and page tables, padded to the graph's sizes with empty sequences."""
        spec, step, pad = self.spec, self._step, torch.nn.functional.pad
        spare = self._sizes.seqs - step.size

        def offsets(rows: torch.Tensor, *strides: int) -> list[torch.Tensor]:
            rows = torch.cat((rows, rows[-1:].expand(spare))).long()
            return [rows * stride for stride in strides]

        strides = (layout.q[0], spec.q_heads * spec.value_dim, spec.q_heads)[: 2 + spec.return_lse]
        if spec.page_size:
            table, kv_lens = self._pages.table, self._pages.kv_lens
            kv_index = [pad(table, (0, self._sizes.keys // spec.page_size - table.shape[1], 0, spare))] * 2
        else:
            kv_lens, kv_index = step.kv_lens, offsets(step.cu_seqlens_k, layout.k[0], layout.v[0])
        starts = [] if self._sizes.dense else offsets(step.cu_seqlens_q, *strides)
        return [pad(step.q_lens, (0, spare)), pad(kv_lens, (0, spare)), *starts, *kv_index]

    def _prepare(self, layout: _Layout) -> _Ready:
        key = (self._sizes, layout)
        graph = self._graphs.get(key) or self._graphs.put(key, _build(self._cudnn, self.device, self.spec, *key))
        keeps = self.capacity or graph.workspace_bytes <= _MAX_KEPT_WORKSPACE
        with torch.inference_mode(False):
            self._ready[layout] = _Ready(graph, self._metadata(layout), self._workspace(graph) if keeps else None)
        return self._ready[layout]

    def _workspace(self, graph: _Graph) -> torch.Tensor:
        return torch.empty(graph.workspace_bytes, dtype=torch.uint8, device=self.device)

    def bind(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Run:
        layout = _Layout(q=q.stride(), k=k.stride(), v=v.stride(), pages=k.shape[0] if self.spec.page_size else 0)
        return functools.partial(self._execute, layout)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        return self.bind(q, k, v, out, extras)(q, k, v, out, extras)

    def _execute(
        self, layout: _Layout, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras
    ) -> Result:
        spec = self.spec
        graph, metadata, workspace = self._ready.get(layout) or self._prepare(layout)
        if workspace is None:
            workspace = self._workspace(graph)
        if spec.page_size and spec.layout == "NHD":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if spec.return_lse else None
        operands = [q, k, v, out, *metadata] if lse is None else [q, k, v, out, lse, *metadata]
        graph.execute(operands, workspace, handle=_handle(self._cudnn, self.device))
        return out, lse
