"""Routes a step to the attention kernels, and launches them for each layer.

Which passes run depends only on what the host knows, which in a graph plan is the capacity alone:

- Every sequence has few packed rows (decode): the narrow kernel. With a shared prefix, the wide kernel first runs all
  queries over the prefix as one sequence, and the narrow one then starts after it and merges that result in.
- Otherwise on Hopper: the Gluon kernel takes every sequence.
- Otherwise: the portable wide kernel takes the sequences with many rows, and the narrow one the rest.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from attnhub.kernels import arguments, programs
from attnhub.kernels.arguments import NO_BOUND, Memory, Operands
from attnhub.kernels.launch import INTERPRETED, address, target_of
from attnhub.kernels.passes import Extent, Pass
from attnhub.kernels.pieces import RowStrides, Sizes, Tensors
from attnhub.kernels.programs import Program
from attnhub.kernels.schedule import Sequences
from attnhub.spec import MAX_INDEX, Spec
from attnhub.step import Step
from attnhub.tensors import NO_EXTRAS, Extras

DECODE_ROWS = 128  # A spec with at most this many packed rows a sequence needs no wide kernel.
_SEED_BYTES = 16 << 20

_compiled: dict[tuple, Program] = {}


def is_decode(spec: Spec) -> bool:
    return spec.max_q_len is not None and (spec.max_q_len == 1 or spec.max_q_len * spec.group <= DECODE_ROWS)


class Attention:
    """The passes for one spec and one `arguments.variant`."""

    def __init__(self, spec: Spec, call: Operands, memory: Memory, graph: bool) -> None:
        self._spec, self._device, self._graph = spec, call.q.device, graph
        # Stand-ins with the call's types and no storage, for the kernel that is compiled only if a prefix is shared.
        self._example = Operands._make([*map(_stand_in, call[:4]), Extras._make(map(_stand_in, call.extras))])
        self._memory, self._unused = memory, torch.empty(4, dtype=torch.float32, device=self._device)
        self._narrow = self._wide = None
        if not is_decode(spec):
            self._wide = self._pass(programs.wide, spec, self._example, memory)
        if not (self._wide and self._wide.config.hopper and (graph or spec.batch_invariant)):
            rows = max(16, spec.group) if self._wide else (spec.max_q_len or 1) * spec.group
            self._narrow = self._pass(programs.narrow, spec, self._example, memory, rows)
        self._passes: list[Pass] = []
        self._seed: tuple[torch.Tensor, torch.Tensor] | None = None

    def _pass(self, build: Callable[..., Program], spec: Spec, call: Operands, memory: Memory, *rows: int) -> Pass:
        key = (build, spec, self._device, arguments.variant(memory, call.extras))
        if key not in _compiled:
            _compiled[key] = build(spec, call, memory, self._device, *rows)
        return Pass(_compiled[key], spec, self._device)

    @cached_property
    def _prefix(self) -> Pass:
        spec, memory = dataclasses.replace(self._spec, sinks=False), self._memory
        unit = memory.out.unit
        out = memory.out._replace(dense=None if spec.value_dim % unit else 2)
        call = self._example._replace(extras=self._example.extras._replace(sinks=None, v_scale=None))
        return self._pass(programs.wide, spec, call, memory._replace(out=out))

    def _shares_prefix(self, step: Step) -> bool:
        spec = self._spec
        if spec.window[0] >= 0 or spec.alibi or spec.batch_invariant or spec.num_splits is not None:
            return False
        saved = (step.size - 1) * step.shared_prefix * spec.kv_heads
        seed_bytes = step.max_tokens * spec.q_heads * spec.value_dim * spec.dtype.itemsize
        return saved >= 768 * target_of(self._device).units and seed_bytes <= _SEED_BYTES

    def update(self, step: Step) -> None:
        """Plan the step: one small launch a pass."""
        spec, narrow, wide = self._spec, self._narrow, self._wide
        self._step = step  # Launches hold only the address of its page map, and a call may outlive its backend.
        seqs, page_map = self._sequences(step)
        extent, self._seed = self._extent(step), None
        few = narrow.config.tile_rows if narrow else 0
        if narrow and (not wide or extent.q_len * spec.group <= few):
            self._passes, seed = [narrow], None
            if step.shared_prefix and self._shares_prefix(step):
                seed = self._plan_prefix(step, seqs, page_map)
                seqs = seqs._replace(prefix=step.shared_prefix)
                extent = self._extent(step, step.shared_prefix)
            narrow.plan(seqs, extent, page_map, seed=seed)
        elif wide and narrow and not wide.config.hopper and self._may_have_few(step, few):
            self._passes = [wide, narrow]
            wide.plan(seqs, extent._replace(even=False), page_map, rows=(few, MAX_INDEX))
            narrow.plan(seqs, extent._replace(even=False, mean_keys=0), page_map, rows=(0, few))
        else:
            assert wide
            self._passes = [wide]
            wide.plan(seqs, extent, page_map)

    def _may_have_few(self, step: Step, rows: int) -> bool:
        return not step.has_host_lens or int(step.host_q_lens.min()) * self._spec.group <= rows

    def _sequences(self, step: Step) -> tuple[Sequences, Any]:
        """The scheduler reads the live lengths at once, so only the page map needs a graph plan's fixed buffer."""
        live, spec = step.live, self._spec
        kv_lens = live.kv_lens
        queries = live.uniform_q or 0
        lengths = address(kv_lens)  # Also stands in for the arrays that are not read.
        cu_seqlens_q = lengths if queries else address(live.cu_seqlens_q)
        indices, row_stride, extent = kv_lens, 0, MAX_INDEX
        if spec.kv == "paged":
            indices, bases, row_stride, extent = step.page_map
        else:
            bases = live.cu_seqlens_k if spec.kv == "ragged" else live.kv_starts
            extent = MAX_INDEX - NO_BOUND if spec.kv == "padded" else MAX_INDEX
        starts, row_stride = (lengths, row_stride) if bases is None else (address(bases), -1)
        sizes = live.size, queries, step.max_tokens, row_stride, extent, spec.page_size or 0
        return Sequences(cu_seqlens_q, lengths, starts, *sizes, 0), address(indices)

    def _extent(self, step: Step, skipped: int = 0) -> Extent:
        left = self._spec.window[0]
        keys, q_len, even, mean = step.max_kv_len, step.max_q_len, False, 0
        if step.has_host_lens:
            lengths = step.host_kv_lens
            shortest, mean = lengths.item(lengths.argmin()), step.meta.k.total // step.size
            if skipped and shortest - q_len >= skipped:
                keys, shortest, mean = keys - skipped, shortest - skipped, mean - skipped
            if left >= 0:
                keys, shortest, mean = (min(n, left + q_len) for n in (keys, shortest, mean))
            even = 8 * shortest >= 7 * keys and step.uniform_q is not None
        elif left >= 0:
            keys = min(keys, left + q_len)
        return Extent(step.size, step.max_tokens, q_len, keys, even, mean)

    def _plan_prefix(self, step: Step, seqs: Sequences, page_map: Any) -> tuple[Any, Any]:
        """All queries as one sequence, over the first pages of the longest one, which has the prefix if any has."""
        spec, tokens, (_, indptr, row_stride, extent) = self._spec, step.max_tokens, step.page_map
        longest, donor = step.kv_lens.max(0, keepdim=True)
        base = (donor * row_stride).int() if indptr is None else indptr[donor]
        self._prefix_inputs = longest.clamp_(max=min(step.shared_prefix, step.max_kv_len)), base
        lengths, bases = map(address, self._prefix_inputs)
        entries = extent + (step.size - 1) * row_stride
        whole = seqs._replace(kv_lens=lengths, bases=bases, size=1, queries=tokens, row_stride=-1, extent=entries)
        self._prefix.plan(whole, Extent(1, tokens, tokens, step.shared_prefix), page_map, masked=False)
        shape = (tokens, spec.q_heads, spec.value_dim)
        out = torch.empty(shape, dtype=spec.dtype, device=self._device)
        self._seed = out, torch.empty(shape[:2], dtype=torch.float32, device=self._device)
        return address(self._seed[0]), address(self._seed[1])

    def _run_prefix(self, tensors: tuple, sizes: Sizes, memory: Memory, k: torch.Tensor, v: torch.Tensor) -> None:
        assert self._seed
        (out, lse), prefix = self._seed, self._prefix
        own = Tensors(*tensors)._replace(out=address(out), lse=address(lse), sinks=None, v_scale=None, value_factor=1.0)
        sizes = sizes._replace(
            out=RowStrides(*out.stride()), rows=min(sizes.rows, len(out)), right=NO_BOUND, store_lse=1
        )
        prefix.run(own, sizes, programs.boxes(prefix.config, memory, k, v) if prefix.config.hopper else ())

    def bind(self, memory: Memory) -> Callable[..., tuple[torch.Tensor, torch.Tensor | None]]:
        """The launch for tensors that lie as `memory` says. This is the hot path."""
        spec, sizes, unused = self._spec, arguments.sizes(self._spec, memory), address(self._unused)
        scale, lse_shape = spec.softmax_scale, (memory.rows, spec.q_heads) if spec.return_lse else None
        plain = (None, None, None, None, scale, 1.0)

        def run(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras
        ) -> tuple[torch.Tensor, torch.Tensor | None]:
            lse = q.new_empty(lse_shape, dtype=torch.float32) if lse_shape else None
            rest = plain if extras is NO_EXTRAS else _extras(extras, scale)
            tensors = (address(q), address(k), address(v), address(out), unused if lse is None else address(lse), *rest)
            if INTERPRETED:
                tensors = Tensors(*tensors)
            if self._seed:
                self._run_prefix(tensors, sizes, memory, k, v)
            for each in self._passes:
                each.run(tensors, sizes, programs.boxes(each.config, memory, k, v) if each.config.hopper else ())
            return out, lse

        return run


def _stand_in(x: Any) -> Any:
    return x.new_empty(0) if isinstance(x, torch.Tensor) else x


def _extras(extras: Extras, scale: float) -> tuple:
    """The last six of `Tensors`."""
    pointers = (address(x) if isinstance(x, torch.Tensor) else None for x in extras)
    k_scale, v_scale = (x if isinstance(x, float) else 1.0 for x in extras[2:])
    return *pointers, scale * k_scale, v_scale
