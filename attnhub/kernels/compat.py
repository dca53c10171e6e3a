"""Every use of Triton's internals, and every Gluon call whose name differs between releases from 3.6 on.

Gluon is imported only when one of its calls is asked for. A release that changes it further then loses the Gluon
kernels and nothing else.
"""

import atexit
import copy
import functools
import hashlib
import importlib
import inspect
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.compiler import CompiledKernel as CompiledKernel

from attnhub.core import hardware

VERSION: str = triton.__version__
RELEASE = ".".join(VERSION.split(".")[:2])
INTERPRETED: bool = triton.knobs.runtime.interpret

# Whether Gluon's `mbarrier.arrive` first syncs the warps that it arrives for. Only releases seen to do so are listed,
# since a second sync costs a little time, and none at all would be a race.
ARRIVE_SYNCS = tl.constexpr(RELEASE in ("3.8", "3.9"))

# Kernels compile side by side, but not their Python part, which swaps the warning filters and holds the GIL anyway.
_front_end = threading.Lock()

Grid = tuple[int, int, int]
Encode = Callable[..., tuple]  # From all of a kernel's TMA descriptors, what its C launcher takes for them.

# Each renamed Gluon call: where it is under `gluon.language`, and its names, newest first.
_RENAMED = {
    "cp_async": ("nvidia.hopper.async_copy", ("async_load", "async_copy_global_to_shared")),  # Renamed in 3.8.
    "tma_load": ("nvidia.hopper.tma", ("async_load", "async_copy_global_to_shared")),  # Renamed in 3.8.
    "reinterpret": ("shared_memory_descriptor", ("reinterpret", "_reinterpret")),  # Renamed in 3.9.
}

# What Triton's encoder of TMA descriptors takes after a descriptor and its layout. Other releases keep their wrapper.
_ENCODER_TAIL = {"3.6": (), "3.8": (None,), "3.9": (None,)}


def gluon_call(name: str) -> Any:
    """One of `_RENAMED`, whatever this release calls it. A method takes its object as the first argument."""
    path, names = _RENAMED[name]
    owner = functools.reduce(getattr, path.split("."), importlib.import_module("triton.experimental.gluon.language"))
    return getattr(owner, next((each for each in names if hasattr(owner, each)), names[0]))


@triton.jit
def gdc_wait(PDL: tl.constexpr) -> None:
    """With programmatic dependent launch (PDL): wait until earlier kernels have ended and their writes are visible."""
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def gdc_launch_dependents(PDL: tl.constexpr) -> None:
    """With PDL: let the next kernel run up to its own `gdc_wait`."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()


def max_shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that one CTA may use."""
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def tma_descriptor(base: torch.Tensor, shape: list[int], strides: list[int], box: list[int], layout: Any) -> Any:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    return TensorDescriptor(base, shape, strides, box, layout)


def descriptor_type(descriptor: Any) -> str:
    """A TMA descriptor's type in a kernel's signature."""
    return triton.runtime.jit.mangle_type(descriptor)


def descriptors_like(descriptor: Any) -> Callable[[torch.Tensor], Any]:
    """Makes this descriptor for other tensors of the same layout, skipping the constructor's slow checks."""
    kind, fields = type(descriptor), {name: value for name, value in vars(descriptor).items() if name != "base"}

    def make(base: torch.Tensor) -> Any:
        made = object.__new__(kind)
        made.__dict__ = {**fields, "base": base}
        return made

    return make


@functools.cache
def _source_digest() -> str:
    """Stands for a kernel's source in the key of Triton's cache, in place of Triton's own hash of it.

    That hash leaves out the fields of named tuples, and constants that are reached through a module, so an upgrade of
    attnhub could get an old binary that reads the work list in another order. It also depends on which functions the
    process has hashed before, so a kernel that is in the cache would be compiled again after other kernels.
    """
    package = Path(__file__).parents[1]
    files = sorted(file for layer in ("core", "kernels") for file in (package / layer).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def compile_kernel(
    fn: Any,
    types: tuple,
    constants: Mapping[tuple[int, ...], Any],
    multiples: Mapping[tuple[int, ...], int],
    *,
    arch: str,
    num_warps: int,
    num_stages: int,
    max_registers: int | None,
    pdl: bool,
    fuse: bool,
) -> CompiledKernel:
    """Compile for `arch`, which need not be present. The mappings' keys are paths into the nested arguments."""
    source: Any = ASTSource
    if fn.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source = GluonASTSource
    # Triton 3.10 no longer fuses multiply-adds unless it is asked to.
    options: dict[str, Any] = {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": fuse}
    if arch.startswith("sm"):
        target = GPUTarget("cuda", int(arch[2:]), 32)
        options |= {"launch_pdl": pdl, "maxnreg": max_registers}
    else:
        target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    hints = {path: [["tt.divisibility", multiple]] for path, multiple in multiples.items()}
    signature = dict(zip(fn.arg_names, types, strict=True))
    code = source(fn, signature, dict(constants), hints)
    identity = (_source_digest(), fn.__module__, fn.__name__, signature, dict(constants), hints)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    make_ir = code.make_ir

    def make_ir_alone(*args: Any, **keywords: Any) -> Any:
        with _front_end:
            return make_ir(*args, **keywords)

    code.hash, code.make_ir = lambda: key, make_ir_alone
    return triton.compile(code, target=target, options=options)


def root_cause(error: BaseException) -> str:
    """Why a compile failed, in one line. Triton wraps the cause once for each nested call, with a source excerpt."""
    while error.__cause__:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(message.split())[:300]}"


class Launcher(NamedTuple):
    """The two ways to start a loaded kernel."""

    launch: Callable[..., None]  # Takes a grid, then the kernel's arguments, and runs on the current stream.
    bind: Callable[[Grid, int], Callable[..., None]]  # For a grid and the current stream, a cheaper `launch`.
    encode: Encode | None = None  # If there is one, both take what it returns in place of the TMA descriptors.


def _unwrapped(start: Callable[..., None], compiled: CompiledKernel) -> tuple[Callable[..., None], Encode | None]:
    """Triton wraps the C launcher of a kernel with TMA descriptors, to encode them anew in every launch."""
    layouts = getattr(compiled.metadata, "tensordesc_meta", None)
    if not layouts or RELEASE not in _ENCODER_TAIL:
        return start, None
    from triton.backends.nvidia.driver import make_tensordesc_arg

    def encode(*descriptors: Any) -> tuple:
        pairs = zip(descriptors, layouts, strict=True)
        return tuple([arg for pair in pairs for arg in make_tensordesc_arg(*pair, *_ENCODER_TAIL[RELEASE])])

    return inspect.getclosurevars(start).nonlocals["launcher"], encode


def direct_launcher(compiled: CompiledKernel, device: torch.device) -> Launcher | None:
    """Load a kernel, and return launches that call Triton's C launcher themselves. None if that is not safe.

    The C launcher's arguments differ between releases, so they are learnt by watching Triton make one call. That
    works when the grid and the stream come first and the kernel's arguments last, spread (3.6) or as a tuple (3.7 on).
    """
    launcher, calls = compiled.run, []
    # From 3.8 on a kernel unloads itself when it is collected, which prints a traceback once Python is shutting down.
    atexit.register(setattr, compiled, "module", None)
    needs_scratch = any(getattr(launcher, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
    if needs_scratch or getattr(launcher, "gsan_enabled", False) or not hasattr(launcher, "launch"):
        return None
    watched, leading, argument = copy.copy(launcher), (2, 3, 5, 7), object()
    watched.launch = lambda *args: calls.append(args)
    try:
        watched(*leading, compiled.function, compiled.packed_metadata, None, None, None, argument)
    except TypeError:  # A release that calls its launcher in another way.
        return None
    if len(calls) != 1 or calls[0][:4] != leading:
        return None
    *fixed, last = calls[0][4:]
    (start, encode), current, index = _unwrapped(launcher.launch, compiled), hardware.raw_cuda_stream, device.index

    def bind(grid: Grid, stream: int) -> Callable[..., None]:
        bound = functools.partial(start, *grid, stream, *fixed)
        return bound if last is argument else lambda *args: bound(args)

    if last is argument:
        return Launcher(
            launch=lambda grid, *args: start(*grid, current(index), *fixed, *args), bind=bind, encode=encode
        )
    if last == (argument,):
        return Launcher(launch=lambda grid, *args: start(*grid, current(index), *fixed, args), bind=bind, encode=encode)
    return None


def registers_per_thread(compiled: CompiledKernel) -> int:
    """Known once the kernel is loaded."""
    return compiled.n_regs
