"""Compiles an attention kernel for one kind of call, with the first tile sizes that fit the target."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from attnhub.core.errors import Unsupported
from attnhub.core.mask import Mask
from attnhub.core.spec import Spec
from attnhub.kernels import launch
from attnhub.kernels.attention import combine, scheduler
from attnhub.kernels.attention.config import KernelConfig
from attnhub.kernels.attention.params import Params, StepParams
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.launch import Compiled, Target, pointer

_INDICES = pointer(torch.int32)
_WORK_LIST = scheduler.WorkList._make([pointer(torch.int32, aligned=True)] * 4)

Descriptors = Callable[[torch.Tensor, torch.Tensor], tuple]  # From K and V, a kernel's TMA arguments.


class EntryPoint(NamedTuple):
    """A kernel's function. Its arguments are `Tensors`, `Params`, `WorkList`, `StepParams`, any for TMA, and `C`."""

    fn: Any
    descriptor_types: Callable[[Spec, Any], tuple] = lambda spec, config: ()
    bind_descriptors: Callable[[Spec, Any, Params, torch.Tensor, torch.Tensor], Descriptors] | None = None


class Program(NamedTuple):
    """A compiled attention kernel, with the kernel that combines its splits."""

    entry: EntryPoint
    config: KernelConfig
    attend: Compiled
    combine: Compiled


@functools.cache
def build_scheduler(target: Target) -> Compiled:
    """One compiled kernel schedules for every spec."""

    def integers(kind: Any) -> Any:
        return kind._make([0] * len(kind._fields))

    seqs = integers(scheduler.Sequences)._replace(cu_seqlens_q=_INDICES, kv_lens=_INDICES, bases=_INDICES)
    args = (seqs, Mask(), integers(scheduler.Tiling), integers(scheduler.Policy), _WORK_LIST, pointer(torch.int64))
    return launch.build(scheduler.schedule, args, target)


def build(entry: EntryPoint, configs: Iterable[KernelConfig], spec: Spec, variant: Variant, target: Target) -> Program:
    """Compile the first of `configs` whose shared memory the target has."""
    args = (*variant.signature(spec), _WORK_LIST, StepParams(page_map=_INDICES, num_shares=0, combines=0))
    for config in configs:
        attend = launch.build(
            entry.fn,
            (*args, *entry.descriptor_types(spec, config), config.as_argument()),
            target,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            max_registers=config.max_registers,
            pdl=True,
        )
        if attend.shared_memory <= target.shared_memory:
            combiner = launch.build(combine.combine, (*args, config.output.as_argument()), target, pdl=True)
            return Program(entry=entry, config=config, attend=attend, combine=combiner)
    limit = f"{target.shared_memory} bytes of shared memory"
    raise Unsupported(f"triton: no tile for head size {spec.head_dim} fits {limit}; use 'torch'")
