"""What is done with a case for `sparse`."""

from collections.abc import Iterator

import torch

from attnhub.conformance.cases.sparse_case import SparseCase
from attnhub.conformance.cases.sparse_inputs import SparseInputs, build
from attnhub.conformance.cases.storage import bits
from attnhub.conformance.run.checks import captured
from attnhub.conformance.run.outcome import Judge


def _tensors(inputs: SparseInputs) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor that the call reads, but for a cache that is too large to copy."""
    dense = inputs.dense
    given = {"q": dense.q, "indices": inputs.indices, "counts": inputs.counts} | dense.extras | dense.metadata
    given |= {} if inputs.case.far else {"k": dense.k, "v": dense.v}
    return ((name, bits(x)) for name, x in given.items() if isinstance(x, torch.Tensor))


def _once(judge: Judge, backend: str, case: SparseCase, device: torch.device) -> None:
    """One call, which must be right and must write nothing but `out`."""
    inputs = build(case, device)
    before = {name: x.clone() for name, x in _tensors(inputs)}
    out = inputs.dense.new_out() if case.out else None
    result = inputs.attend(backend, inputs.batch(), out)
    judge.require(out is None or out is (result[0] if case.return_lse else result), "`out` was not what came back")
    for name, x in _tensors(inputs):
        judge.require(torch.equal(x, before[name]), f"the call changed {name}")
    judge.attention(result, inputs.dense.q, inputs.expected, case.return_lse)


def _graph(judge: Judge, backend: str, case: SparseCase, device: torch.device) -> None:
    """Capture; then replay with other values in every tensor, and with the sequences in the opposite order."""
    other = case.but(seed=case.seed + 1, q_lens=case.q_lens and case.q_lens[::-1], kv_lens=case.kv_lens[::-1])
    fixed, later = build(case, device), build(other, device)
    batch = fixed.batch()  # On the CPU it holds copies of its tensors, so each call there needs a new one.

    def call() -> object:
        return fixed.attend(backend, batch if device.type == "cuda" else fixed.batch())

    judge.attention(call(), fixed.dense.q, fixed.expected, case.return_lse, " before capture")
    replay = captured(call, device)
    for (_, x), (_, new) in zip(_tensors(fixed), _tensors(later), strict=True):
        x.copy_(new)
    for when in (" on replay with other lists", " on a second replay"):
        judge.attention(replay(), fixed.dense.q, later.expected, case.return_lse, when)


def check(judge: Judge, backend: str, case: SparseCase, device: torch.device) -> None:
    (_graph if case.check == "graph" else _once)(judge, backend, case, device)
