"""The attention kernels, in order of preference. A call gets the first of its phase that takes it and builds."""

import contextlib
import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from attnhub.core.spec import Spec
from attnhub.kernels import compat
from attnhub.kernels.attention import config, passes, program
from attnhub.kernels.attention.config import KernelConfig
from attnhub.kernels.attention.program import Program
from attnhub.kernels.attention.sm90 import config as sm90
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.evidence import H100, Evidence
from attnhub.kernels.launch import Target

# Packed rows per sequence, query heads times draft tokens, that the decode kernels are tuned for.
_MAX_DECODE_ROWS, _MAX_SM90_DECODE_ROWS = 128, 512
_MAX_DRAFTS = 16  # Past this, a `max_q_len` is that of prompts, which are seldom all that long.


@dataclass(frozen=True, kw_only=True, eq=False)
class Kernel:
    name: str
    summary: str
    phase: str  # "prefill" or "decode"
    entry: str  # Its `EntryPoint`. The module is imported on first use, so that it can fail on its own.
    schedule: type[passes.Pass]
    configs: Callable[[Spec, Variant, Target, int], Iterable[KernelConfig]]  # The integer is a sequence's packed rows.
    is_for: Callable[[Spec, int], bool] = lambda spec, rows: True  # Whether it is the faster one for such work.
    refusal: Callable[[Spec, Variant, str], str | None] | None = None  # By architecture. None takes every call.
    evidence: Evidence

    def entry_point(self) -> program.EntryPoint:
        return pkgutil.resolve_name(f"{__package__}.{self.entry}")


KERNELS = (
    Kernel(
        name="sm90_prefill",
        summary="the Gluon kernel for Hopper",
        phase="prefill",
        entry="sm90.kernels:ENTRY",
        schedule=passes.Persistent,
        configs=sm90.prefill,
        is_for=lambda spec, rows: not sm90.is_wide(spec),
        refusal=sm90.refusal,
        evidence=H100,
    ),
    Kernel(
        name="sm90_decode",
        summary="the Gluon kernel for drafts with large groups on Hopper",
        phase="decode",
        entry="sm90.kernels:ENTRY",
        schedule=passes.PersistentShares,
        configs=sm90.decode,
        is_for=lambda spec, rows: not sm90.is_wide(spec) and sm90.has_many_rows(spec, rows),
        refusal=sm90.refusal,
        evidence=H100,
    ),
    Kernel(
        name="sm90_wide_prefill",
        summary="the Gluon kernel for heads above 256 on Hopper",
        phase="prefill",
        entry="sm90.kernels:WIDE_ENTRY",
        schedule=passes.Persistent,
        configs=sm90.prefill,
        is_for=lambda spec, rows: sm90.is_wide(spec),
        refusal=sm90.wide_refusal,
        evidence=H100,
    ),
    Kernel(
        name="sm90_wide_decode",
        summary="the Gluon kernel for decode with heads above 256 on Hopper",
        phase="decode",
        entry="sm90.kernels:WIDE_ENTRY",
        schedule=passes.PersistentShares,
        configs=sm90.decode,
        is_for=lambda spec, rows: sm90.is_wide(spec),
        refusal=sm90.wide_refusal,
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


def phase_of(spec: Spec, variant: Variant, target: Target) -> str:
    """A spec whose sequences all have few packed rows needs no prefill kernel. An invariant one has no other."""
    if spec.max_q_len is None or spec.batch_invariant:
        return "prefill"
    sm90_refusal = sm90.wide_refusal if sm90.is_wide(spec) else sm90.refusal
    drafts_on_sm90 = spec.max_q_len <= _MAX_DRAFTS and not sm90_refusal(spec, variant, target.arch)
    most = _MAX_SM90_DECODE_ROWS if drafts_on_sm90 else _MAX_DECODE_ROWS
    return "decode" if spec.max_q_len == 1 or spec.max_q_len * spec.group <= most else "prefill"


def _decode_rows(spec: Spec, variant: Variant, target: Target) -> int:
    """The packed rows to size the decode tile for: a decode spec's own, or one token's in a mixed batch."""
    return (spec.max_q_len or 1) * spec.group if phase_of(spec, variant, target) == "decode" else max(16, spec.group)


def tuned_kernels(spec: Spec, variant: Variant, target: Target) -> list[Kernel]:
    """Those that take such a call, if they build."""
    meant = (each for each in KERNELS if each.is_for(spec, _decode_rows(spec, variant, target)))
    return [each for each in meant if each.refusal and not each.refusal(spec, variant, target.arch)]


@functools.lru_cache(maxsize=1024)
def build(kernel: Kernel, spec: Spec, variant: Variant, target: Target) -> Program:
    configs = kernel.configs(spec, variant, target, _decode_rows(spec, variant, target))
    return program.build(kernel.entry_point(), configs, spec, variant, target)


def start_compiling(phases: Iterable[str], spec: Spec, variant: Variant, target: Target) -> None:
    """Start on all that a call is likely to need, so that it compiles side by side. `choose` reports any failure."""
    rows, tuned = _decode_rows(spec, variant, target), tuned_kernels(spec, variant, target)
    for phase in phases:
        kernel = next(each for each in KERNELS if each.phase == phase and (each in tuned or not each.refusal))
        with contextlib.suppress(Exception):
            best = next(iter(kernel.configs(spec, variant, target, rows)))
            program.start(kernel.entry_point(), best, spec, variant, target)
    program.start_scheduler(target)
    if config.can_share_prefix(spec):
        program.start_prefix_finder(target)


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
        return does_not_build(error)
    return None


def does_not_build(error: Exception) -> str:
    return f"it does not build on Triton {compat.VERSION} ({compat.root_cause(error)})"


_warned: set[tuple[str, str]] = set()


def warn_of_fallback(name: str, summary: str, reason: str) -> None:
    if (name, reason) not in _warned:
        _warned.add((name, reason))
        warnings.warn(f"attnhub: a slower kernel takes the place of {name}, {summary}: {reason}", RuntimeWarning, 3)


def choose(phase: str, spec: Spec, variant: Variant, target: Target) -> Choice:
    """The kernel for a call. A tuned kernel that takes the call is compiled, since only that shows that it builds."""
    passed_over: list[tuple[Kernel, str]] = []
    rows = _decode_rows(spec, variant, target)
    for kernel in KERNELS:
        if kernel.phase != phase or not kernel.is_for(spec, rows):
            continue
        reason = kernel.refusal and kernel.refusal(spec, variant, target.arch)
        if kernel.refusal and not reason:
            reason = build_failure(kernel, spec, variant, target)
            if reason:
                warn_of_fallback(kernel.name, kernel.summary, reason)
        if not reason:
            return Choice(kernel=kernel, passed_over=tuple(passed_over))
        passed_over.append((kernel, reason))
    raise AssertionError(f"the last {phase} kernel must take every call")
