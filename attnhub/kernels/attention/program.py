"""Compiles an attention kernel for one kind of call, with the first tile sizes that fit the target."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from attnhub.core.errors import Unsupported
from attnhub.core.mask import Mask
from attnhub.core.spec import Spec
from attnhub.kernels import launch
from attnhub.kernels.attention import combine, prefixes, scheduler
from attnhub.kernels.attention.config import KernelConfig
from attnhub.kernels.attention.params import Params, StepParams
from attnhub.kernels.attention.q_tiles import BLOCK, Policy, Scratch, Sequences, Tiling
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.attention.work_list import WorkList
from attnhub.kernels.compat import Encode
from attnhub.kernels.launch import Compiled, Target, pointer

_INDICES = pointer(torch.int32)
WORK_LIST = WorkList._make([pointer(torch.int32, aligned=True)] * len(WorkList._fields))
SCRATCH = Scratch._make([pointer(torch.int64)] * len(Scratch._fields))

Descriptors = Callable[[torch.Tensor, torch.Tensor], tuple]  # From K and V, a kernel's TMA arguments.
BindDescriptors = Callable[[Spec, Any, Params, torch.Tensor, torch.Tensor, Encode | None], Descriptors]


class EntryPoint(NamedTuple):
    """A kernel's function. Its arguments are `Tensors`, `Params`, `WorkList`, `StepParams`, any for TMA, and `C`."""

    fn: Any
    descriptor_types: Callable[[Spec, Any], tuple] = lambda spec, config: ()
    bind_descriptors: BindDescriptors | None = None


class Program(NamedTuple):
    """A compiled attention kernel, with the kernel that combines its splits."""

    entry: EntryPoint
    config: KernelConfig
    attend: Compiled
    combine: Compiled


def integers(kind: Any) -> Any:
    return kind._make([0] * len(kind._fields))


_ARRAYS = ("cu_seqlens_q", "kv_lens", "bases", "page_map", "key_ranges", "tree_mask")
SEQUENCES = integers(Sequences)._replace(**dict.fromkeys(_ARRAYS, _INDICES))


@functools.cache
def start_scheduler(target: Target) -> Future[Compiled]:
    """One compiled kernel schedules for every spec."""
    settings = map(integers, (Tiling, Policy, prefixes.PrefixPolicy))
    args = (SEQUENCES, Mask(), *settings, WORK_LIST, SCRATCH)
    return launch.start(scheduler.schedule, args, target, num_warps=BLOCK.value // 32)


@functools.cache
def start_prefix_finder(target: Target) -> Future[Compiled]:
    args = (SEQUENCES, integers(Tiling), integers(prefixes.PrefixPolicy), SCRATCH)
    return launch.start(prefixes.find_prefixes, args, target)


def start(
    entry: EntryPoint, config: KernelConfig, spec: Spec, variant: Variant, target: Target
) -> tuple[Future[Compiled], Future[Compiled]]:
    """Start compiling the attention kernel and `combine`."""
    args, fuse = (*variant.signature(spec), WORK_LIST, integers(StepParams)), not config.invariant
    attend = launch.start(
        entry.fn,
        (*args, *entry.descriptor_types(spec, config), config.as_argument()),
        target,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        max_registers=config.max_registers,
        pdl=True,
        fuse=fuse,
    )
    for_combine, registers = (*args, config.output.as_argument()), combine.MAX_REGISTERS
    return attend, launch.start(combine.combine, for_combine, target, max_registers=registers, pdl=True, fuse=fuse)


def build(entry: EntryPoint, configs: Iterable[KernelConfig], spec: Spec, variant: Variant, target: Target) -> Program:
    """Compile the first of `configs` whose shared memory the target has."""
    for config in configs:
        attend, combiner = (each.result() for each in start(entry, config, spec, variant, target))
        if attend.shared_memory <= target.shared_memory:
            return Program(entry=entry, config=config, attend=attend, combine=combiner)
    raise no_tile_fits(spec, target)


def no_tile_fits(spec: Spec, target: Target) -> Unsupported:
    limit = f"{target.shared_memory} bytes of shared memory"
    return Unsupported(f"triton: no tile for head size {spec.head_dim} fits {limit}; use 'torch'")
