"""Routes a step to the attention kernels, and launches them for each layer.

Which passes run depends only on what the host knows, which in a graph plan is the capacity alone:

- If every sequence has few packed rows, the decode kernel runs.
- Otherwise a prefill kernel that also takes decodes runs every sequence.
- Any other prefill kernel takes the sequences with many rows, and the decode kernel the rest.
- With `batch_invariant`, the prefill kernel runs everything.
"""

from collections.abc import Callable
from typing import Any

import torch

from attnhub.core import hardware
from attnhub.core.mask import NO_BOUND
from attnhub.core.spec import MAX_INDEX, Spec
from attnhub.core.step import Capacity, Step
from attnhub.core.tensors import NO_EXTRAS, Extras, Scale
from attnhub.kernels.attention import table, workspace
from attnhub.kernels.attention.params import Params, Tensors
from attnhub.kernels.attention.passes import Bounds, Pass
from attnhub.kernels.attention.program import Descriptors
from attnhub.kernels.attention.q_tiles import Sequences
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.attention.workspace import LayerWorkspace, Need
from attnhub.kernels.compat import INTERPRETED
from attnhub.kernels.launch import address, target_of, unnamed

Result = tuple[torch.Tensor, torch.Tensor | None]

_WARM_SEQS, _WARM_TOKENS = 1024, 32_768  # Engines' largest usual steps. Their work lists take about a megabyte.


class Attention:
    """The passes for one spec and one `Variant`."""

    def __init__(self, spec: Spec, variant: Variant, device: torch.device, graph: bool) -> None:
        self._spec, self._device, self._graph = spec, device, graph
        self._mask, self._target, self._group = spec.mask, target_of(device), spec.group
        phase = table.phase_of(spec, variant, self._target)
        both = phase == "prefill" and not graph and not spec.batch_invariant
        table.start_compiling(("prefill", "decode") if both else (phase,), spec, variant, self._target)
        self._prefill = self._make_pass("prefill", spec, variant) if phase == "prefill" else None
        # A graph cannot switch kernels with the batch, and batch invariance must not.
        one_kernel = spec.batch_invariant or (graph and self._prefill and self._prefill.takes_decodes)
        self._decode = None if one_kernel else self._make_pass("decode", spec, variant)
        self._passes: list[Pass] = []
        self._need: Need | None = None
        self._placeholder = LayerWorkspace(device)  # Owns the pointers that a launch does not use.

    def _make_pass(self, phase: str, spec: Spec, variant: Variant) -> Pass:
        kernel = table.choose(phase, spec, variant, self._target).kernel
        return kernel.schedule(kernel.name, table.build(kernel, spec, variant, self._target), spec, self._target)

    def warm_up(self, capacity: Capacity) -> None:
        """Allocate now the workspace that any later step could need, and the work lists for all but huge ones."""
        seqs, tokens = min(capacity.seqs, _WARM_SEQS), min(capacity.tokens, _WARM_TOKENS)
        bounds, need = Bounds(seqs=seqs, tokens=tokens, q_len=self._spec.max_q_len or tokens, keys=0), Need()
        for each in filter(None, (self._prefill, self._decode)):
            need = need.covering(each.most_needed)
            if not self._graph:  # A graph plan's lists have their size already, and must not move.
                each.reserve(bounds, each.config.tile_rows if self._prefill and each is self._decode else MAX_INDEX)
        if not self._graph:
            self.update(self._step)
        shared = workspace.current(self._device, hardware.current_stream(self._device))
        with shared.lock:
            shared.pointers(need)

    def update(self, step: Step) -> None:
        self._step = step  # The work list holds only the address of its page map, and a call may outlive its backend.
        self.plan(sequences_of(self._spec, step), self._bounds(step))

    def plan(self, seqs: Sequences, bounds: Bounds) -> None:
        """Plan a step, with one or two small launches per pass."""
        mask, decode, prefill = self._mask, self._decode, self._prefill
        decode_rows = decode.config.tile_rows if decode else 0
        if decode and (not prefill or bounds.q_len * self._group <= decode_rows):
            self._passes = [decode]
            decode.plan(seqs, mask, bounds)
        elif prefill and decode and not prefill.takes_decodes and bounds.least_q_len * self._group <= decode_rows:
            self._passes = [prefill, decode]
            prefill.plan(seqs, mask, bounds._replace(even=False), min_rows=decode_rows)
            decode.plan(seqs, mask, bounds._replace(even=False, mean_keys=0), max_rows=decode_rows)
        else:
            assert prefill
            self._passes = [prefill]
            prefill.plan(seqs, mask, bounds)
        need = None
        for each in self._passes:
            if each.need:
                need = need.covering(each.need) if need else each.need
        self._need = need

    def _bounds(self, step: Step) -> Bounds:
        q_len, longest, shortest, mean = step.max_q_len, step.max_kv_len, 0, 0
        q_lens, kv_lens = step.estimated_q_lens, step.estimated_kv_lens
        least_q_len = step.uniform_q or (1 if q_lens is None else max(q_lens.item(q_lens.argmin()), 1))
        if kv_lens is not None:
            shortest, mean = kv_lens.item(kv_lens.argmin()), (step.meta.k.total or int(kv_lens.sum())) // step.size
        if longest > (most := self._mask.max_live_keys(q_len)):
            longest, shortest, mean = most, min(shortest, most), min(mean, most)
        return Bounds(
            seqs=step.size,
            tokens=step.max_tokens,
            q_len=q_len,
            keys=longest,
            even=8 * shortest >= 7 * longest and least_q_len == q_len and not self._spec.key_ranges,
            mean_keys=mean,
            least_q_len=least_q_len,
        )

    def bind(self, params: Params) -> Callable[..., Result]:
        """The launch for tensors with these shapes and strides, in any step. What it returns is the hot path."""
        spec, device = self._spec, self._device
        scale, lse_shape = spec.softmax_scale, (params.q_rows, spec.q_heads) if spec.return_lse else None
        placeholder, current_stream = self._placeholder, hardware.stream_reader(device)
        no_workspace = placeholder.pointers(Need())
        no_extras, no_lse = options_of(NO_EXTRAS, scale), no_workspace[0]
        makers: dict[Pass, Descriptors] = {}
        fixed = unnamed(params)

        def descriptors(each: Pass, k: torch.Tensor, v: torch.Tensor) -> tuple:
            if (bind := each.bind_descriptors) is None:
                return ()
            if each not in makers:
                makers[each] = bind(spec, each.config, params, k, v, each.encode)
            return makers[each](k, v)

        def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
            lse = q.new_empty(lse_shape, dtype=torch.float32) if lse_shape else None
            lse_at = no_lse if lse is None else address(lse)
            options = no_extras if extras is NO_EXTRAS else options_of(extras, scale)
            stream, need = current_stream(), self._need
            memory = placeholder if need is None else workspace.current(device, stream)
            memory.lock.acquire()  # Half the cost of `with`.
            try:
                pointers = no_workspace if need is None else memory.pointers(need)
                # `Tensors` as a plain tuple, which is cheaper to build and all that a launch needs.
                tensors: tuple = (address(q), address(k), address(v), address(out), lse_at) + (options + pointers)
                if INTERPRETED:
                    tensors = Tensors(*tensors)
                for each in self._passes:
                    each.run(stream, tensors, fixed, descriptors(each, k, v) if each.bind_descriptors else ())
            finally:
                memory.lock.release()
            return out, lse

        return run


def sequences_of(spec: Spec, step: Step) -> Sequences:
    """The scheduler reads the live lengths at once, so only the page map and masks must last in a graph plan."""
    live, table_rows = step.live, 0
    kv_lens, q_len = live.kv_lens, live.uniform_q or 0
    lengths = address(kv_lens)  # Also stands in for the arrays that are not read.
    bases: torch.Tensor | None
    if spec.kv != "paged":
        indices, bases, row_stride = kv_lens, live.cu_seqlens_k if spec.kv == "ragged" else live.kv_starts, 0
        extent = MAX_INDEX - NO_BOUND if spec.kv == "padded" else MAX_INDEX  # So a start plus a key fits 32 bits.
    elif "page_rows" in live.meta.indices and (indexed := live.indexed_table):
        (indices, bases), (table_rows, extent), row_stride = indexed, indexed.table.shape, indexed.table.stride(0)
    else:
        indices, bases, row_stride, extent = step.page_map
    key_ranges, tree_mask, mask_rows = lengths, lengths, MAX_INDEX
    if spec.key_ranges and (ranges := step.key_ranges) is not None:
        key_ranges, mask_rows = address(ranges), len(ranges)
    if spec.tree_mask and (tree := step.tree_mask) is not None:
        tree_mask, mask_rows = address(tree), min(mask_rows, len(tree))
    return Sequences(
        cu_seqlens_q=lengths if q_len else address(live.cu_seqlens_q),
        kv_lens=lengths,
        bases=lengths if bases is None else address(bases),
        page_map=address(indices),
        size=live.size,
        q_len=q_len,
        max_tokens=step.max_tokens,
        row_stride=row_stride if bases is None or table_rows else -1,
        table_rows=table_rows,
        extent=extent,
        page_size=spec.page_size or 0,
        key_ranges=key_ranges,
        tree_mask=tree_mask,
        has_key_ranges=int(spec.key_ranges),
        mask_rows=mask_rows,
    )


def _pointer(x: Scale) -> Any:
    return address(x) if isinstance(x, torch.Tensor) else None


def _factor(x: Scale) -> float:
    return x if isinstance(x, float) else 1.0


def options_of(extras: Extras, scale: float) -> tuple:
    """The fields of `Tensors` from `alibi_slopes` to `value_factor`."""
    return *map(_pointer, extras), scale * _factor(extras.k_scale), _factor(extras.v_scale)
