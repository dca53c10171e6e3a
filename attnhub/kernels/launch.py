"""Compiles a kernel once, with its specialisation stated, and launches it cheaply.

Triton's own launch specialises on the value of every integer and the alignment of every pointer, so a new length can
start a compile, and it spends over 10 microseconds a call finding that out. Here the caller says what is assumed:

    tensor               a pointer, with no alignment assumed      int      a 32-bit integer, nothing assumed
    pointer(t, True)     a pointer to a 16-byte boundary           wide(n)  a 64-bit integer, or a multiple of some unit
    tl.constexpr(x)      known at compile time, as is None         float    a 32-bit float

Arguments may be grouped in named tuples.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from attnhub import hardware

INTERPRETED: bool = triton.knobs.runtime.interpret

_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
# Bytes of shared memory that one program may use, for targets that are only described.
_SHARED = {"sm80": 166_912, "sm90": 232_448, "sm100": 232_448, "gfx90a": 65_536, "gfx942": 65_536, "gfx950": 163_840}


class Target(NamedTuple):
    """What a kernel is compiled for. `arch` is "interpreter" on the CPU."""

    arch: str
    units: int
    shared: int

    @property
    def sm(self) -> int:
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start before the one ahead of it has ended (programmatic dependent launch)."""
        return self.sm >= 90


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target("interpreter", 4, 1 << 30)
    shared = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    units = torch.cuda.get_device_properties(device).multi_processor_count
    return Target(hardware.detect(device).arch, units, shared)


def described(arch: str) -> Target:
    """A target to compile for with no such GPU present."""
    return Target(arch, 132, _SHARED.get(arch, 101_376))


class Typed(NamedTuple):
    """An argument with its Triton type and what it is a multiple of."""

    value: Any
    type: str
    multiple: int = 1


def pointer(tensor: torch.Tensor | None, aligned: bool = False) -> Typed | None:
    """A pointer argument. An FP8 tensor is passed as bytes, since not every target has those types."""
    if tensor is None:
        return None
    kind = "u8" if tensor.element_size() == 1 else _TYPES[tensor.dtype]
    return Typed(tensor, f"*{kind}", 16 if aligned else 1)


def wide(value: int, multiple: int = 1) -> Typed:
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


def values(args: tuple) -> Any:
    """Arguments as a launch takes them. They no longer keep their tensors alive."""

    def leaf(arg: Any, _: tuple[int, ...]) -> Any:
        value = arg.value if isinstance(arg, Typed | tl.constexpr) else arg
        return address(value) if isinstance(value, torch.Tensor) else value

    return _map(args, leaf)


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
        if isinstance(arg, int | float):
            return "fp32" if isinstance(arg, float) else "i32"
        return triton.runtime.jit.mangle_type(arg)  # A tensor descriptor.

    return _map(args, leaf), tuple(constants), tuple(multiples)


_lock = threading.Lock()


class Kernel:
    """One compiled specialisation. Get it from `build`, and call `launch(grid, *values(args))`."""

    def __init__(self, fn: Any, compiled: CompiledKernel | None, device: torch.device | None) -> None:
        self.compiled = compiled
        self.shared: int = compiled.metadata.shared if compiled else 0
        self._fn, self._device = fn, device

    @functools.cached_property
    def launch(self) -> Callable[..., None]:
        """Takes a grid of three sizes, then the arguments. Reading this loads the kernel onto the current device."""
        compiled, fn = self.compiled, self._fn
        if compiled is None:

            def interpret(grid: tuple[int, int, int], *args: Any) -> None:
                with _lock:  # The interpreter keeps its state in globals.
                    fn[grid](*args)

            return interpret
        assert self._device is not None
        with _lock:  # Triton shows the launcher to other threads before it has loaded the function.
            launcher, meta, index = compiled.run, compiled.metadata, self._device.index
        if not (
            triton.__version__.startswith("3.6.") and meta.target.backend == "cuda" and not meta.global_scratch_size
        ):
            return lambda grid, *args: compiled[grid](*args)
        # The C launcher itself, whose arguments differ between Triton's versions.
        start, stream = launcher.launch, torch._C._cuda_getCurrentRawStream
        fixed = (compiled.function, False, meta.launch_pdl, None, None, compiled.packed_metadata, None, None, None)
        return lambda grid, *args: start(*grid, stream(index), *fixed, *args)

    @functools.cached_property
    def residents(self) -> int:
        """How many of its programs one multiprocessor holds at once."""
        if self.compiled is None or self._device is None:
            return 1
        _ = self.launch
        found, meta = torch.cuda.get_device_properties(self._device), self.compiled.metadata
        threads = meta.num_warps * meta.target.warp_size
        registers = 65_536 if meta.target.backend == "cuda" else 131_072
        by_registers = registers // (threads * 8 * math.ceil(max(self.compiled.n_regs, 1) / 8))
        by_shared = (target_of(self._device).shared + 1024) // (self.shared + 1024)
        return max(1, min(by_registers, by_shared, found.max_threads_per_multi_processor // threads, 16))


def build(
    fn: Any,
    args: tuple,
    where: torch.device | Target,
    *,
    num_warps: int = 4,
    num_stages: int = 1,
    overlap: bool = False,
) -> Kernel:
    """Compile `fn` for arguments like `args`, or return the kernel compiled before.

    With `overlap`, on a target that `overlaps`, the kernel may start early, and must call `await_inputs` before it
    touches memory that an earlier kernel uses. For a described `Target` the result cannot be launched.
    """
    return _build(fn, _declare(args), where, num_warps, num_stages, overlap)


@functools.cache
def _build(fn: Any, declared: tuple, where: torch.device | Target, warps: int, stages: int, overlap: bool) -> Kernel:
    if INTERPRETED:
        return Kernel(fn, None, None)
    target, device = (where, None) if isinstance(where, Target) else (target_of(where), where)
    types, constants, multiples = declared
    source: Any = ASTSource
    if fn.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source = GluonASTSource
    hints = {path: [["tt.divisibility", multiple]] for path, multiple in multiples}
    options: dict[str, Any] = {"num_warps": warps, "num_stages": stages}
    if target.sm:
        gpu = GPUTarget("cuda", target.sm, 32)
        options["launch_pdl"] = overlap and target.overlaps
    else:
        gpu = GPUTarget("hip", target.arch, 64 if target.arch.startswith("gfx9") else 32)
    program = source(fn, dict(zip(fn.arg_names, types, strict=True)), dict(constants), hints)
    return Kernel(fn, triton.compile(program, target=gpu, options=options), device)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait until the kernels ahead of this one have ended and their writes are visible."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def admit_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, up to its own `await_inputs`."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
