"""The attention kernels, in order of preference. A call gets the first of its phase that takes it and builds."""

import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attnhub.core.spec import Spec
from attnhub.kernels import compat
from attnhub.kernels.attention import config, passes, program
from attnhub.kernels.attention.config import KernelConfig
from attnhub.kernels.attention.program import Program
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.evidence import H100, Evidence
from attnhub.kernels.launch import Target

MAX_DECODE_ROWS = 128  # Packed rows per sequence, query heads times draft tokens, that decode kernels are tuned for.


@dataclass(frozen=True, kw_only=True, eq=False)
class Kernel:
    name: str
    summary: str
    phase: str  # "prefill" or "decode"
    entry: str  # Its `EntryPoint`. The module is imported on first use, so that it can fail on its own.
    schedule: type[passes.Pass]
    configs: Callable[[Spec, Variant, Target, int], Iterable[KernelConfig]]  # The integer is a sequence's packed rows.
    refusal: Callable[[Spec, Variant, str], str | None] | None = None  # By architecture. None takes every call.
    evidence: Evidence

    def build(self, spec: Spec, variant: Variant, target: Target, rows: int) -> Program:
        entry = pkgutil.resolve_name(f"{__package__}.{self.entry}")
        return program.build(entry, self.configs(spec, variant, target, rows), spec, variant, target)


def _sm90_refusal(spec: Spec, variant: Variant, arch: str) -> str | None:
    if arch != "sm90":
        return "it is for sm90 only"
    if spec.dtype == torch.float32 or spec.kv_dtype != spec.dtype:
        return "it takes float16 and bfloat16 only"
    if spec.layout == "blocked":
        return "it does not read the blocked layout"
    if max(spec.head_dim, spec.value_dim) > 256 or spec.head_dim % 8 or spec.value_dim % 8:
        return "it takes head sizes up to 256 in multiples of 8"
    if spec.softmax_scale <= 0 or variant.has_k_scale:
        return "it takes only a positive scale, and no k_scale"
    return None if variant.dense_rows else "it needs dense, 16-byte aligned heads"


KERNELS = (
    Kernel(
        name="sm90_prefill",
        summary="the Gluon kernel for Hopper",
        phase="prefill",
        entry="sm90.prefill:ENTRY",
        schedule=passes.Persistent,
        configs=config.sm90_prefill,
        refusal=_sm90_refusal,
        evidence=H100,
    ),
    Kernel(
        name="portable_prefill",
        summary="the portable prefill kernel",
        phase="prefill",
        entry="portable:PREFILL_ENTRY",
        schedule=passes.LongestFirst,
        configs=config.portable_prefill,
        evidence=H100,
    ),
    Kernel(
        name="portable_decode",
        summary="the portable decode kernel",
        phase="decode",
        entry="portable:DECODE_ENTRY",
        schedule=passes.EvenShares,
        configs=config.portable_decode,
        evidence=H100,
    ),
)


class Choice(NamedTuple):
    kernel: Kernel
    passed_over: tuple[tuple[Kernel, str], ...]  # The better kernels of its phase, each with the reason.


def phase_of(spec: Spec) -> str:
    """A spec whose sequences all have few packed rows needs no prefill kernel."""
    few = spec.max_q_len is not None and (spec.max_q_len == 1 or spec.max_q_len * spec.group <= MAX_DECODE_ROWS)
    return "decode" if few else "prefill"


def decode_rows(spec: Spec) -> int:
    """The packed rows to size the decode tile for: a decode spec's own, or one token's in a mixed batch."""
    return (spec.max_q_len or 1) * spec.group if phase_of(spec) == "decode" else max(16, spec.group)


@functools.lru_cache(maxsize=1024)
def build(kernel: Kernel, spec: Spec, variant: Variant, target: Target) -> Program:
    return kernel.build(spec, variant, target, decode_rows(spec))


@functools.lru_cache(maxsize=1024)
def build_failure(kernel: Kernel, spec: Spec, variant: Variant, target: Target) -> str | None:
    """Compile and load a tuned kernel, and say why that failed if it did. Gluon's API is experimental."""
    if compat.INTERPRETED:
        return None
    try:
        built = build(kernel, spec, variant, target)
        if target.device is not None:
            _ = built.attend.launcher
    except Exception as error:
        return f"it does not build on Triton {compat.VERSION} ({compat.root_cause(error)})"
    return None


_warned: set[tuple[str, str]] = set()


def choose(phase: str, spec: Spec, variant: Variant, target: Target) -> Choice:
    """The kernel for a call. A tuned kernel that takes the call is compiled, since only that shows that it builds."""
    passed_over: list[tuple[Kernel, str]] = []
    for kernel in KERNELS:
        if kernel.phase != phase:
            continue
        reason = kernel.refusal and kernel.refusal(spec, variant, target.arch)
        if kernel.refusal and not reason:
            reason = build_failure(kernel, spec, variant, target)
            if reason and (kernel.name, reason) not in _warned:
                _warned.add((kernel.name, reason))
                message = f"attnhub: a slower kernel takes the place of {kernel.name}, {kernel.summary}: {reason}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        if not reason:
            return Choice(kernel=kernel, passed_over=tuple(passed_over))
        passed_over.append((kernel, reason))
    raise AssertionError(f"the last {phase} kernel must take every call")
