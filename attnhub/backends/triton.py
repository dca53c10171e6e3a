"""attnhub's own kernels: portable Triton for every GPU, and Gluon for Hopper."""

import dataclasses
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from attnhub.backends.base import Backend, Result, Run, Setup, SparseRun
from attnhub.core.cache_calls import CACHE_OPS, CacheCall
from attnhub.core.chosen import FEATURES as SPARSE_FEATURES
from attnhub.core.chosen import Chosen
from attnhub.core.errors import Unsupported, invalid
from attnhub.core.hardware import Hardware, capturing
from attnhub.core.spec import DTYPES, FP8_DTYPES, KV_KINDS, LAYOUTS, Spec
from attnhub.core.step import Capacity, Step
from attnhub.core.support import Support, Usage
from attnhub.core.tensors import Extras

if TYPE_CHECKING:
    from attnhub.kernels.attention.growing import Growing
    from attnhub.kernels.attention.launcher import Attention
    from attnhub.kernels.attention.variant import Variant
    from attnhub.kernels.launch import Target

_FEATURES = (
    *("causal", "non_causal", "window_left", "window_right", "attention_chunk", "key_ranges", "tree_mask"),
    *("softcap_tanh", "softcap_softsign", "alibi", "sinks", "any_scale", "float_scales", "tensor_scales"),
    *("head_scales", "sequence_slopes", "lse", "num_splits", "batch_invariant", "any_strides", "cuda_graph"),
)
_NVIDIA = Support(
    platforms=("cuda",),
    archs=range(80, 1000),
    dtypes=DTYPES,
    fp8=FP8_DTYPES,
    kv=KV_KINDS,
    layouts=LAYOUTS,
    head_dims=range(1, 577),
    value_dims=range(1, 577),
    features=_FEATURES,
)
_AMD = dataclasses.replace(_NVIDIA, platforms=("rocm",), archs=None)
_INTERPRETER = dataclasses.replace(_NVIDIA, label="Triton's interpreter", platforms=("cpu",), archs=None, rank=0)


def _target(hardware: Hardware) -> "Target":
    from attnhub.kernels.launch import described

    return described(hardware.arch)


def _variant(spec: Spec, usage: Usage) -> "Variant":
    """A variant that gets the same kernels as such a call, for when its tensors are not at hand."""
    from attnhub.kernels.attention.variant import DENSE, STRIDED, Variant

    return Variant(
        q=DENSE if usage.aligned and usage.aligned_q else STRIDED,
        has_k_scale=usage.k_scale or spec.k_scale is not None,
        alibi_slopes=torch.float32 if spec.alibi else None,
        sinks=torch.float32 if spec.sinks else None,
    )


class TritonBackend(Backend):
    name = "triton"
    rank = 100
    trusted = True
    evidence = "run on an H100 (Triton 3.6, 3.8 and 3.9); compiled, never run, for sm80, sm100, gfx942 and gfx950"
    install = "install a GPU build of torch, which brings Triton"
    cache_ops = CACHE_OPS
    _kernel_packages = ("attnhub.kernels",)
    _finds_prefixes = True
    _by_address = True
    rows = (_NVIDIA, _AMD, _INTERPRETER) if os.environ.get("TRITON_INTERPRET") == "1" else (_NVIDIA, _AMD)
    _sparse_rows = tuple(dataclasses.replace(row, features=(*SPARSE_FEATURES, "cuda_graph")) for row in rows)

    @classmethod
    def probe(cls) -> dict[str, str]:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < (3, 6):
            raise Unsupported(f"triton {version} is installed, but 3.6 or newer is needed")
        importlib.import_module("attnhub.kernels.attention.launcher")
        return {"triton": version}

    @classmethod
    def proven_on(cls, hardware: Hardware) -> bool:
        from attnhub.kernels.attention import table

        return all(kernel.evidence.covers(hardware.arch) for kernel in table.KERNELS)

    @classmethod
    def _unproven_kernels(cls, spec: Spec, hardware: Hardware, usage: Usage) -> tuple[str, ...]:
        from attnhub.kernels.attention import table

        if cls.proven_on(hardware):  # Spares compiling the tuned kernels to learn which would run.
            return ()
        call = (spec, _variant(spec, usage), _target(hardware))
        phases = ("decode",) if table.phase_of(*call) == "decode" else ("prefill", "decode")
        kernels = (table.choose(phase, *call).kernel for phase in phases)
        return tuple(kernel.name for kernel in kernels if not kernel.evidence.covers(hardware.arch))

    @classmethod
    def _unproven_cache_kernels(cls, op: str, hardware: Hardware) -> tuple[str, ...]:
        from attnhub.kernels.cache.launcher import KERNELS

        return () if KERNELS[op].evidence.covers(hardware.arch) else (op,)

    @classmethod
    def _unproven_sparse_kernels(cls, hardware: Hardware) -> tuple[str, ...]:
        from attnhub.kernels.sparse.launcher import EVIDENCE

        return () if EVIDENCE.covers(hardware.arch) else ("sparse",)

    @classmethod
    def detail(cls, spec: Spec, hardware: Hardware, row: Support) -> str:
        if row.label or not importlib.util.find_spec("triton"):
            return row.label
        from attnhub.kernels.attention import table

        call = (spec, _variant(spec, Usage()), _target(hardware))
        kernel, passed_over = table.choose(table.phase_of(*call), *call)
        unproven = "" if kernel.evidence.covers(hardware.arch) else f" (run only on {kernel.evidence})"
        better = (f"not {each.name}: {reason}" for each, reason in passed_over)
        return "; ".join([f"{kernel.name}, {kernel.summary}{unproven}", *better])

    @classmethod
    def _caveats(cls, hardware: Hardware) -> list[str]:
        from attnhub.kernels.attention import table

        spec = Spec(q_heads=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16, page_size=16)
        variant, target = _variant(spec, Usage()), _target(hardware)
        tuned = table.tuned_kernels(spec, variant, target)
        failures = ((each, table.build_failure(each, spec, variant, target)) for each in tuned)
        return [f"{each.name}, {each.summary}, is not used: {reason}" for each, reason in failures if reason]

    @classmethod
    def bind_cache_op(cls, op: str, call: CacheCall) -> Callable[..., None]:
        from attnhub.kernels.cache.launcher import bind

        return bind(op, call)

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
        from attnhub.kernels.sparse.launcher import bind

        return bind(spec, q, k, v, out, extras, chosen)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._variants: dict[Variant, Attention] = {}

    def update(self, step: Step) -> None:
        self._step = step
        for attention in self._variants.values():
            attention.update(step)

    def bind(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Run:
        from attnhub.kernels.attention.launcher import Attention
        from attnhub.kernels.attention.variant import Variant, params_of

        params = params_of(self.spec, q, k, v, out, extras)
        variant = Variant.of(self.spec, q, k, v, out, extras, params)
        if (made := self._variants.get(variant)) is None:
            if self.capacity and capturing(self.device):  # The graph would plan this one step again at every replay.
                raise invalid("plan", "its first such run() in a capture", "warmup() or run() with these tensors first")
            made = Attention(self.spec, variant, self.device, graph=self.capacity is not None)
            made.update(self._step)
            self._variants[variant] = made
        return made.bind(params)

    def _growing(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras
    ) -> "Growing":
        """For steps that differ from the current one only in their lengths."""
        from attnhub.kernels.attention.growing import Growing
        from attnhub.kernels.attention.variant import Variant, params_of

        params, step = params_of(self.spec, q, k, v, out, extras), self._step
        variant = Variant.of(self.spec, q, k, v, out, extras, params)
        return Growing(self.spec, variant, params, Step(step.meta, step.spec, step.device, step.capacity, step.queries))

    def _reserve_workspace(self, capacity: Capacity) -> None:
        for attention in self._variants.values():
            attention.warm_up(capacity)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        return self.bind(q, k, v, out, extras)(q, k, v, out, extras)
