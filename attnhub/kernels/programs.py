"""Compiles the kernels that one kind of call needs, each with the first tile sizes that fit the target."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton

from attnhub.errors import Unsupported
from attnhub.kernels import arguments, combine, launch, portable, schedule, tiles
from attnhub.kernels.arguments import Memory, Operands
from attnhub.kernels.launch import Kernel, Target, pointer
from attnhub.kernels.pieces import Buffers
from attnhub.kernels.tiles import Config
from attnhub.spec import Spec

Where = torch.device | Target

_INDEX, _FLOAT = torch.empty(0, dtype=torch.int32), torch.empty(0)
_WORK = schedule.WorkList(*[pointer(_INDEX, aligned=True)] * 4)


class Program(NamedTuple):
    """An attention kernel with the kernel that merges its partial results."""

    config: Config
    attend: Kernel
    combine: Kernel


def target_of(where: Where) -> Target:
    return where if isinstance(where, Target) else launch.target_of(where)


@functools.cache
def scheduler(where: Where) -> Kernel:
    """The one kernel that plans for every spec."""
    seqs = schedule.Sequences(_INDEX, _INDEX, _INDEX, *[0] * (len(schedule.Sequences._fields) - 3))
    policy = schedule.Policy(*[0] * len(schedule.Policy._fields))
    return launch.build(schedule.schedule, (seqs, policy, _WORK, _INDEX.long()), where, num_warps=4)


def boxes(config: Config, memory: Memory, k: torch.Tensor, v: torch.Tensor) -> tuple[Any, Any]:
    """TMA descriptors of K and V as `[page, head, token, d]`, if the Hopper kernel is to use them."""
    if not config.box:
        return None, None
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from attnhub.kernels.hopper.copies import BOX, PANEL

    pages, page_size, heads, *widths = memory.cache
    descriptors = []
    for cache, layout, width in zip((k, v), (memory.k, memory.v), widths, strict=True):
        page, token, head = layout.strides[:3]
        shape, strides = [pages, heads, page_size, width], [page or token, head, token, 1]
        descriptors.append(TensorDescriptor(cache, shape, strides, [1, 1, config.box, PANEL.value], BOX.value))
    return descriptors[0], descriptors[1]


def build(configs: Iterable[Config], spec: Spec, call: Operands, memory: Memory, where: Where) -> Program:
    """Compile the first of `configs` whose shared memory the target has."""
    partial = pointer(_FLOAT, aligned=True)
    buffers = Buffers(_INDEX, partial, partial, pointer(call.out, aligned=True), partial, 0, 0)
    args = (arguments.typed_tensors(call, memory, _FLOAT), arguments.sizes(spec, memory, typed=True), _WORK, buffers)
    limit = target_of(where).shared
    for config in configs:
        fn = portable.attend
        last: tuple = (config.for_compiler(),)
        if config.hopper:
            fn = importlib.import_module("attnhub.kernels.hopper").attend
            last = (*boxes(config, memory, call.k, call.v), *last)
        options: dict[str, Any] = {"num_warps": config.warps, "num_stages": config.stages, "overlap": config.overlap}
        kernel = launch.build(fn, (*args, *last), where, **options)
        if kernel.shared <= limit:
            merge = (*args, config.output.for_compiler())
            return Program(config, kernel, launch.build(combine.combine, merge, where, overlap=config.overlap))
    raise Unsupported(f"triton: no tile for head size {spec.head_dim} fits {limit} bytes of shared memory; use 'torch'")


def hopper_obstacle(spec: Spec, arch: str) -> str | None:
    """Why prefill for `spec` cannot use the Gluon kernel, as far as that can be said before compiling it."""
    if arch != "sm90":
        return "it is for sm90 only"
    if spec.dtype == torch.float32 or spec.kv_dtype != spec.dtype:
        return "it takes float16 and bfloat16 only"
    if spec.layout == "blocked":
        return "it does not read the blocked layout"
    if max(spec.head_dim, spec.value_dim) > 256 or spec.head_dim % 8 or spec.value_dim % 8:
        return "it takes head sizes up to 256 in multiples of 8"
    if spec.softmax_scale <= 0:
        return "it takes only a positive scale"
    return _failures.get(spec)


_failures: dict[Spec, str] = {}


def base(spec: Spec, memory: Memory, where: Where) -> Config:
    return tiles.base_config(spec, target_of(where), memory)


def narrow(spec: Spec, call: Operands, memory: Memory, where: Where, rows: int) -> Program:
    """The decode kernel for `rows` packed rows a sequence."""
    return build(tiles.narrow_configs(base(spec, memory, where), target_of(where), rows), spec, call, memory, where)


def wide(spec: Spec, call: Operands, memory: Memory, where: Where) -> Program:
    """The prefill kernel: Gluon's where it applies and builds, otherwise the portable one."""
    config, target = base(spec, memory, where), target_of(where)
    if memory.vectorised and call.extras.k_scale is None and not hopper_obstacle(spec, target.arch):
        try:
            return build([tiles.hopper_config(config, memory.distinct)], spec, call, memory, where)
        except Exception as error:  # Gluon's API is experimental, and may have changed in any way.
            cause = str(error).strip().splitlines() or [type(error).__name__]
            _failures[spec] = f"it does not build on Triton {triton.__version__} ({cause[-1][:120]})"
    return build(tiles.wide_configs(config, target), spec, call, memory, where)
