"""What a backend is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch

from attnhub.core.cache_calls import CacheCall
from attnhub.core.chosen import Chosen
from attnhub.core.hardware import Hardware
from attnhub.core.spec import MAX_SCORE, Spec
from attnhub.core.step import Capacity, Step
from attnhub.core.support import Refusal, Support, Usage, match
from attnhub.core.tensors import Extras

Result = tuple[torch.Tensor, torch.Tensor | None]
Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, Extras], Result]
SparseRun = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, Extras, Chosen], Result]


@dataclass(frozen=True)
class Setup:
    """What a backend instance is made for. `capacity` is set for a graph plan only, and then sizes every buffer."""

    spec: Spec
    device: torch.device
    hardware: Hardware
    row: Support
    capacity: Capacity | None = None


class Backend:
    """Base class of every backend: declare `name` and `rows`, and write `update` and `run`.

    The core has validated everything that reaches these methods, and makes the device current around them. One
    instance serves one plan, so it is never used from two threads or streams at once.
    """

    name: ClassVar[str]
    rows: ClassVar[tuple[Support, ...]]
    rank: ClassVar[int] = 20  # Higher is tried first. `triton` is 100 and `torch` 10; 0 or less runs only when named.
    evidence: ClassVar[str] = "none given"  # Where it has been run, or that it is contract-tested only.
    install: ClassVar[str] = ""  # The remedy when `probe` fails.
    trusted: ClassVar[bool] = False  # As attnhub's own code is: see `proven_on`. Its cache operations may be picked.
    _last_resort: ClassVar[bool] = False  # Whether it is still picked when its first-use check cannot run.
    _kernel_packages: ClassVar[tuple[str, ...]] = ()  # Source, besides its own package, that a saved pass depends on.
    _finds_prefixes: ClassVar[bool] = False  # Whether it looks for shared pages in a batch that announces none.
    _by_address: ClassVar[bool] = False  # Whether what it binds reads only addresses, and it has `_growing`.
    _sparse_rows: ClassVar[tuple[Support, ...]] = ()  # What it takes of `sparse`. With no row it refuses that.
    max_score: ClassVar[float] = MAX_SCORE  # The largest scaled score, of either sign, that it gets right.
    cache_ops: ClassVar[tuple[str, ...]] = ()  # Which of write_kv, rope_write, rope_padded and merge it offers.

    if TYPE_CHECKING:  # Without this, mypy does not take the class itself as a key of a cached function.

        @classmethod
        def __hash__(cls) -> int: ...

    @classmethod
    def probe(cls) -> dict[str, str]:
        """Import what the backend needs and return those libraries' versions. Any exception makes it unavailable."""
        return {}

    @classmethod
    def proven_on(cls, hardware: Hardware) -> bool:
        """Whether all its kernels are spared the first-use check on this hardware. Called once `probe` has passed."""
        return cls.trusted

    @classmethod
    def _unproven_kernels(cls, spec: Spec, hardware: Hardware, usage: Usage) -> tuple[str, ...]:
        """The names of the kernels that may run such a call and have never been run on this hardware."""
        return () if cls.proven_on(hardware) else (cls.name,)

    @classmethod
    def _unproven_cache_kernels(cls, op: str, hardware: Hardware) -> tuple[str, ...]:
        """The same for one of `cache_ops`."""
        return () if cls.proven_on(hardware) else (op,)

    @classmethod
    def _unproven_sparse_kernels(cls, hardware: Hardware) -> tuple[str, ...]:
        """The same for `sparse`."""
        return () if cls.proven_on(hardware) else ("sparse",)

    @classmethod
    def rows_here(cls) -> tuple[Support, ...]:
        """The rows that hold for the installed build. Called only once `probe` has passed."""
        return cls.rows

    @classmethod
    def supports(cls, spec: Spec, hardware: Hardware, usage: Usage) -> Support | Refusal:
        """The row that takes this call, or why none does."""
        return match(cls.rows_here() if hardware.present else cls.rows, spec, hardware, usage)

    @classmethod
    def refuse_cache(cls, spec: Spec, row: Support, k: torch.Tensor, v: torch.Tensor) -> Refusal | None:
        """Object to K's and V's sizes or strides, for rules that a row cannot state. Both are meta tensors."""
        return None

    @classmethod
    def detail(cls, spec: Spec, hardware: Hardware, row: Support) -> str:
        """A few words for `explain` on what would run."""
        return row.label

    @classmethod
    def _caveats(cls, hardware: Hardware) -> list[str]:
        """For `attnhub info`: what keeps an available backend from its full speed here."""
        return []

    @classmethod
    def bind_cache_op(cls, op: str, call: CacheCall) -> Callable[..., None] | Refusal:
        """For `op` in `cache_ops`: a function that takes `call` and writes its outputs, or why there is none.

        The function serves every later call with the same shapes, strides, dtypes, alignments and options, so it must
        not keep `call`'s tensors.
        """
        raise NotImplementedError

    @classmethod
    def _bind_sparse(
        cls,
        spec: Spec,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor,
        extras: Extras,
        chosen: Chosen,
    ) -> SparseRun:
        """For a call that one of `_sparse_rows` takes: a function of the arguments after `spec`, which is like `run`.

        It serves every later call, from any thread or stream, with the same shapes, strides, dtypes, alignments and
        `block_size`, and with or without counts and a step as here. So it must not keep these tensors or this step.
        There is at least one token, and the cache is not empty.
        """
        raise NotImplementedError

    def __init__(self, setup: Setup) -> None:
        self.spec, self.device, self.hardware = setup.spec, setup.device, setup.hardware
        self.row, self.capacity = setup.row, setup.capacity

    def update(self, step: Step) -> None:
        """Prepare for a step: read its metadata and plan. Called once per step, before any `run`."""
        raise NotImplementedError

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        """Compute one layer. Return the output, and the float32 LSE `[rows, Hq]` if `spec.return_lse`, else None.

        `q` is `[rows, Hq, D]` and `out` `[rows, Hq, Dv]`. Both are contiguous unless the row has "any_strides",
        except that q's rows may lie further apart. Write `out` and return it, or return a new tensor. With the
        "empty_rows" repair and lengths on the host, rows past the last sequence have been cut off.
        """
        raise NotImplementedError

    def bind(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Run:
        """Return `run`, or a faster form of it for tensors with these shapes, strides and alignments in any step."""
        return self.run

    def _forget_step(self) -> None:
        """Called when the plan goes idle: drop whatever large thing `update` made. Another `update` comes first."""

    def _reserve_workspace(self, capacity: Capacity) -> None:
        """Called at the end of `Plan.warmup`: allocate now what a larger step would allocate under traffic."""
