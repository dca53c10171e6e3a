"""Which cases a backend gets."""

from collections.abc import Sequence

import torch

from attnhub.backends.base import Backend
from attnhub.conformance.cases import notation, rows, shaped
from attnhub.conformance.cases.cache_case import CACHE_CASES, CacheCase
from attnhub.conformance.cases.cache_corpus import cache_corpus, rope_padded_scenario
from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.corpus import corpus
from attnhub.conformance.cases.scenarios import SCENARIOS
from attnhub.conformance.cases.sparse_case import SparseCase
from attnhub.conformance.cases.sparse_corpus import sparse_corpus
from attnhub.core import hardware
from attnhub.core.spec import Spec
from attnhub.core.support import runs_on

AnyCase = Case | CacheCase | SparseCase
Layer = tuple[Spec, bool, bool]  # A model layer's spec, whether it decodes, and whether V is a view of K.


def parse(text: str) -> AnyCase:
    return notation.parse(text, [Case, SparseCase, *CACHE_CASES])


def size_for(cls: type[Backend], device: torch.device) -> str:
    """Triton's interpreter, which runs its kernels on a CPU, is about a hundred times slower than torch there."""
    if device.type == "cpu":
        return "tiny" if cls.name == "triton" else "small"
    return "small" if cls.name == "reference" else "full"


def _kernel(case: AnyCase) -> str:
    """Cases that are alike in this tend to share a compiled kernel."""
    if not isinstance(case, Case):
        return case.tag
    spec = case.spec
    masks = (spec.mask.hides_past, spec.key_ranges, spec.tree_mask)
    costly = (spec.dtype, spec.kv_dtype, spec.head_dim, spec.value_dim, *masks, spec.softcap is not None)
    return str((*costly, spec.kv, case.call, spec.group, spec.layout, spec.page_size, spec.causal, spec.sinks))


def cases(
    cls: type[Backend], device: torch.device, *, full: bool = False, seed: int = 0, layers: Sequence[Layer] = ()
) -> list[AnyCase]:
    """The cases for an available backend: the whole suite, or with `layers`, only those of a model's shapes."""
    on, size = hardware.detect(device), size_for(cls, device)
    here = [row for row in cls.rows_here() if runs_on(row, on)]
    found: list[AnyCase] = []
    if layers:
        found += [case for layer in layers for case in shaped.for_layer(*layer, size) if rows.takes(here, case)]
    else:
        workloads = "small" if size == "full" and not full else size
        found += [case for scenario in SCENARIOS for case in scenario(workloads, full) if rows.takes(here, case)]
        found += [case for row in here for case in rows.inside(row, full) if rows.takes(here, case)]
        found += [fitted for case in corpus(size, full) for fitted in rows.fitted(here, case)]
        found += rows.outside(here)
        features = {feature for row in here for feature in row.features}
        others = (*rope_padded_scenario(workloads, full), *cache_corpus(size, full, features))
        found += [case for case in others if case.tag in cls.cache_ops]
        sparse_rows = [row for row in cls._sparse_rows if runs_on(row, on)]
        found += [case for case in sparse_corpus(size, full) if rows.takes(sparse_rows, case.dense)]
    return sorted(dict.fromkeys(case.but(seed=seed) if seed else case for case in found), key=_kernel)
