"""Compiles a kernel once, with its specialisation stated, and launches it cheaply.

Triton's own launch specialises on the value of every integer and the alignment of every pointer, so a new length can
start a compile, and it spends over 10 microseconds a call finding that out. Here the caller says what is assumed:

    tensor               a pointer, with no alignment assumed      int       a 32-bit integer, nothing assumed
    pointer(t, True)     a pointer to a 16-byte boundary           int64(n)  a 64-bit integer, or a multiple of one
    tl.constexpr(x)      known at compile time, as is None         float     a 32-bit float

Arguments may be grouped in named tuples.
"""

import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton.language as tl

from attnhub.core import hardware
from attnhub.kernels import compat
from attnhub.kernels.compat import INTERPRETED, CompiledKernel, Grid, Launcher

_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
# Bytes of shared memory that one CTA may use, for targets that are only described.
_SHARED = {"sm80": 166_912, "sm90": 232_448, "sm100": 232_448, "gfx90a": 65_536, "gfx942": 65_536, "gfx950": 163_840}


class Target(NamedTuple):
    """What a kernel is compiled for. `arch` is "interpreter" on the CPU. `device` is None if it is only described."""

    arch: str
    num_sms: int
    shared_memory: int
    device: torch.device | None

    @property
    def sm(self) -> int:
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start before the one ahead of it has ended (programmatic dependent launch)."""
        return self.sm >= 90


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target(arch="interpreter", num_sms=4, shared_memory=1 << 30, device=device)
    return Target(
        arch=hardware.detect(device).arch,
        num_sms=torch.cuda.get_device_properties(device).multi_processor_count,
        shared_memory=compat.max_shared_memory(device),
        device=device,
    )


def described(arch: str) -> Target:
    """A target to compile for with no such GPU present."""
    return Target(arch=arch, num_sms=132, shared_memory=_SHARED.get(arch, 101_376), device=None)


class Typed(NamedTuple):
    """An argument with its Triton type and what it is a multiple of."""

    value: Any
    type: str
    multiple: int = 1


def pointer(to: torch.Tensor | torch.dtype, aligned: bool = False) -> Typed:
    """A pointer argument; given a dtype, just its type. FP8 is passed as bytes, as not every target has those types."""
    dtype = to if isinstance(to, torch.dtype) else to.dtype
    return Typed(to, "*u8" if dtype.itemsize == 1 else f"*{_TYPES[dtype]}", 16 if aligned else 1)


def int64(value: int, multiple: int = 1) -> Typed:
    return Typed(value, "i64", multiple)


def _interpreted_address(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()


# What to pass for a pointer at launch.
address: Callable[[torch.Tensor], Any] = _interpreted_address if INTERPRETED else torch.Tensor.data_ptr


def _map(args: tuple, leaf: Callable[[Any, tuple[int, ...]], Any], path: tuple[int, ...] = ()) -> Any:
    items = [
        _map(arg, leaf, (*path, i)) if isinstance(arg, tuple) and not isinstance(arg, Typed) else leaf(arg, (*path, i))
        for i, arg in enumerate(args)
    ]
    return type(args)(*items) if hasattr(args, "_fields") else tuple(items)


def unnamed(args: tuple) -> Any:
    """Arguments that many launches take, as plain tuples, which Triton's launcher reads three times as fast.

    The interpreter needs the names.
    """
    return args if INTERPRETED else tuple([unnamed(arg) if isinstance(arg, tuple) else arg for arg in args])


def values(args: tuple) -> Any:
    """Arguments as a launch takes them. They no longer keep their tensors alive."""

    def leaf(arg: Any, _: tuple[int, ...]) -> Any:
        value = arg.value if isinstance(arg, Typed | tl.constexpr) else arg
        return address(value) if isinstance(value, torch.Tensor) else value

    return unnamed(_map(args, leaf))


def _declare(args: tuple) -> tuple[tuple, tuple, tuple]:
    """The types, constants and multiples of `args`, in a form that can be hashed."""
    constants, multiples = [], []

    def leaf(arg: Any, path: tuple[int, ...]) -> str:
        if isinstance(arg, torch.Tensor):
            arg = pointer(arg)
        if isinstance(arg, Typed):
            if arg.multiple > 1:
                multiples.append((path, arg.multiple))
            return arg.type
        if arg is None or isinstance(arg, tl.constexpr):
            constants.append((path, None if arg is None else arg.value))
            return "constexpr"
        return "fp32" if isinstance(arg, float) else "i32"

    return _map(args, leaf), tuple(constants), tuple(multiples)


_lock = threading.Lock()


class Compiled:
    """One compiled specialisation. Get it from `build`, and call `launcher.launch(grid, *values(args))`."""

    def __init__(self, fn: Any, binary: CompiledKernel | None, target: Target) -> None:
        self.binary = binary
        self.shared_memory: int = binary.metadata.shared if binary else 0
        self._fn, self._target = fn, target

    @functools.cached_property
    def launcher(self) -> Launcher:
        """Reading this loads the kernel onto the current device."""
        binary, fn, device = self.binary, self._fn, self._target.device
        if binary is not None:
            assert device is not None
            with _lock:  # Triton shows the launcher to other threads before it has loaded the function.
                if direct := compat.direct_launcher(binary, device):
                    return direct

        def launch(grid: Grid, *args: Any) -> None:
            if binary is not None:
                binary[grid](*args)
            else:
                with _lock:  # The interpreter keeps its state in globals.
                    fn[grid](*args)

        return Launcher(launch=launch, bind=lambda grid, stream: functools.partial(launch, grid))

    @functools.cached_property
    def ctas_per_sm(self) -> int:
        """The occupancy: how many of its CTAs one multiprocessor holds at once."""
        if self.binary is None:
            return 1
        _ = self.launcher
        properties, meta = torch.cuda.get_device_properties(self._target.device), self.binary.metadata
        threads = meta.num_warps * meta.target.warp_size
        per_warp = meta.target.warp_size * 8 * math.ceil(max(compat.registers_per_thread(self.binary), 1) / 8)
        # A warp's registers all come from one quarter of the register file.
        by_registers = 4 * ((16_384 if self._target.sm else 32_768) // per_warp) // meta.num_warps
        by_shared = (self._target.shared_memory + 1024) // (self.shared_memory + 1024)  # The driver takes 1 KB per CTA.
        return max(1, min(by_registers, by_shared, properties.max_threads_per_multi_processor // threads, 16))


def start(
    fn: Any,
    args: tuple,
    target: Target,
    *,
    num_warps: int = 4,
    num_stages: int = 1,
    max_registers: int | None = None,
    pdl: bool = False,
    fuse: bool = True,
) -> Future[Compiled]:
    """Start compiling `fn` for arguments like `args` in a thread, unless that has been done before.

    With `pdl`, on a target that has it, the kernel may start early, and must call `gdc_wait` before it touches memory
    that an earlier kernel uses. Without `fuse`, only an explicit `fma` is fused.
    """
    options = {"num_warps": num_warps, "num_stages": num_stages, "max_registers": max_registers, "fuse": fuse}
    return _start(fn, _declare(args), target, pdl=pdl and target.has_pdl, **options)


def build(fn: Any, args: tuple, target: Target, **options: Any) -> Compiled:
    """`start`, and wait for the kernel."""
    return start(fn, args, target, **options).result()


@functools.cache  # Never evicts: Triton unloads a kernel that is dropped, and a CUDA graph may still hold it.
def _start(fn: Any, declared: tuple, target: Target, **options: Any) -> Future[Compiled]:
    def work() -> Compiled:
        if INTERPRETED:
            return Compiled(fn, None, target)
        types, constants, multiples = declared
        binary = compat.compile_kernel(fn, types, dict(constants), dict(multiples), arch=target.arch, **options)
        return Compiled(fn, binary, target)

    thread = ThreadPoolExecutor(1, "attnhub-compile")  # A pool that was kept would lose its threads in a fork.
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future
