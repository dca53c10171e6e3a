"""Chooses and compiles the sparse kernel for a call, and launches it."""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from attnhub.core import hardware
from attnhub.core.chosen import Chosen
from attnhub.core.spec import Spec
from attnhub.core.tensors import NO_EXTRAS, Extras
from attnhub.kernels import launch
from attnhub.kernels.attention import table, workspace
from attnhub.kernels.attention.config import KernelConfig
from attnhub.kernels.attention.launcher import Result, options_of, sequences_of
from attnhub.kernels.attention.params import Tensors
from attnhub.kernels.attention.program import SEQUENCES, no_tile_fits
from attnhub.kernels.attention.variant import Variant, params_of
from attnhub.kernels.attention.workspace import Need
from attnhub.kernels.evidence import H100
from attnhub.kernels.launch import Compiled, Target, address, int64, pointer
from attnhub.kernels.sparse import combine, config
from attnhub.kernels.sparse.lists import Lists

EVIDENCE = H100
_WORKSPACE_BYTES = 40_000_000
_TASK_OVERHEAD = 1.5  # Starting and ending a CTA takes as long as this many key tiles.


class ListKind(NamedTuple):
    """What the compiled kernels know of `Chosen`."""

    indices: torch.dtype = torch.int32
    counts: torch.dtype | None = None
    positions: bool = False
    block_size: int = 1


class Kernel(NamedTuple):
    name: str
    entry: str  # Its module is imported on first use, so that it can fail on its own.
    takes: Callable[[Spec, Variant, str], bool]  # By architecture.
    configs: Callable[[Spec, Variant, Target], Iterable[KernelConfig]]
    persistent: bool = False  # Whether it has one CTA per multiprocessor, or else one per task.


_TUNED = (
    Kernel("sm90_wide_sparse", "sm90_wide:attend_sparse_wide_sm90", config.is_for_sm90_wide, config.sm90_wide, True),
    Kernel("sm90_sparse", "sm90:attend_sparse_sm90", config.is_for_sm90, config.sm90),
)
_PORTABLE = Kernel("portable_sparse", "portable:attend_sparse", lambda *call: True, config.portable)


class Program(NamedTuple):
    kernel: Kernel
    config: KernelConfig
    attend: Compiled
    combine: Compiled


def _compile(kernel: Kernel, spec: Spec, variant: Variant, kind: ListKind, target: Target) -> Program:
    """With the first of its configs that fits."""
    lists = Lists(pointer(kind.indices), kind.counts and pointer(kind.counts), int64(0), int64(0), 0, 0, 0)
    args, fn = (*variant.signature(spec), lists), pkgutil.resolve_name(f"{__package__}.{kernel.entry}")
    for tiles in kernel.configs(spec, variant, target):
        c = replace(tiles, positions=kind.positions, block_size=kind.block_size)
        combiner = launch.start(combine.combine_sparse, (*args, c.output.as_argument()), target, pdl=True)
        rest = (SEQUENCES if kind.positions else None, c.as_argument())
        attend = launch.build(fn, (*args, *rest), target, num_warps=c.num_warps, num_stages=c.num_stages, pdl=True)
        if attend.shared_memory <= target.shared_memory:
            return Program(kernel=kernel, config=c, attend=attend, combine=combiner.result())
    raise no_tile_fits(spec, target)


@functools.lru_cache(maxsize=1024)
def build(spec: Spec, variant: Variant, kind: ListKind, target: Target) -> Program:
    """The first kernel that takes the call and builds."""
    for kernel in _TUNED:
        if kernel.takes(spec, variant, target.arch):
            try:
                return _compile(kernel, spec, variant, kind, target)
            except Exception as error:
                table.warn_of_fallback(kernel.name, "a Gluon kernel for chosen keys", table.does_not_build(error))
    return _compile(_PORTABLE, spec, variant, kind, target)


@functools.lru_cache(maxsize=1024)
def best_splits(tasks: int, key_tiles: int, num_ctas: int, most: int) -> int:
    """The number of splits with which the last wave of CTAs ends soonest."""

    def time(splits: int) -> float:
        return -(-tasks * splits // num_ctas) * (-(-key_tiles // splits) + _TASK_OVERHEAD) + (splits > 1)

    return min(range(1, max(min(most, key_tiles, combine.MAX_SPLITS.value), 1) + 1), key=time)


def bind(
    spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras, chosen: Chosen
) -> Callable[..., Result]:
    """The launch for tensors with these shapes and strides. What it returns is the hot path."""
    device, (tokens, heads, length), positions = q.device, chosen.indices.shape, chosen.step is not None
    kind = ListKind(
        chosen.indices.dtype, None if chosen.counts is None else chosen.counts.dtype, positions, chosen.block_size
    )
    target, params = launch.target_of(device), params_of(spec, q, k, v, out, extras)
    program = build(spec, Variant.of(spec, q, k, v, out, extras, params), kind, target)
    c = program.config
    tasks, rows = tokens * c.head_slices * -(-c.group // c.tile_rows), tokens * c.q_heads * c.value_tiles
    key_tiles, most = -(-length * c.block_size // c.tile_keys), _WORKSPACE_BYTES // (4 * rows * (c.value_tile + 2))
    num_ctas = target.num_sms * (1 if program.kernel.persistent else program.attend.ctas_per_sm)
    splits = best_splits(tasks, key_tiles, num_ctas, most)
    grid = (min(tasks * splits, num_ctas) if program.kernel.persistent else tasks * splits, 1, 1)
    need = Need(split_acc=4 * rows * splits * c.value_tile, split_stats=8 * rows * splits)
    layout = (chosen.indices.stride(0), chosen.indices.stride(1) * (heads > 1), length, splits, tasks * splits)
    attend = program.attend.launcher.launch
    merge, merge_grid = program.combine.launcher.launch, (rows * combine.ctas_per_row(splits, c.value_tile), 1, 1)
    scale, current_stream, fixed = spec.softmax_scale, hardware.stream_reader(device), launch.unnamed(params)
    no_extras, lse_shape = options_of(NO_EXTRAS, scale), (tokens, spec.q_heads) if spec.return_lse else None

    def run(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras, chosen: Chosen
    ) -> Result:
        lse = q.new_empty(lse_shape, dtype=torch.float32) if lse_shape else None
        options = no_extras if extras is NO_EXTRAS else options_of(extras, scale)
        lists = Lists(address(chosen.indices), None if chosen.counts is None else address(chosen.counts), *layout)
        seqs = None if chosen.step is None else sequences_of(spec, chosen.step)
        memory = workspace.current(device, current_stream())
        with memory.lock:
            pointers = memory.pointers(need if splits > 1 else Need())
            lse_at = pointers[0] if lse is None else address(lse)
            tensors = Tensors(address(q), address(k), address(v), address(out), lse_at, *options, *pointers)
            attend(grid, tensors, fixed, lists, seqs, c)
            if splits > 1:
                merge(merge_grid, tensors, fixed, lists, c)
        return out, lse

    return run
