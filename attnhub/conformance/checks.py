"""What is done with an attention case: one function for each value of `Case.check`."""

import torch

from attnhub.conformance.case import Case
from attnhub.conformance.inputs import build
from attnhub.conformance.outcome import Judge
from attnhub.conformance.storage import bits


def once(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """One call, which must be right and must write nothing but `out`."""
    inputs = build(case, device)
    given = {"q": inputs.q} if case.pool or case.far else {"q": inputs.q, "k": inputs.k, "v": inputs.v}
    before = {name: bits(x).clone() for name, x in given.items()}
    out = inputs.new_out() if case.out else None
    result = inputs.attend(backend, out=out)
    judge.require(out is None or out is (result[0] if case.return_lse else result), "`out` was not what came back")
    for name, x in given.items():
        judge.require(torch.equal(bits(x), before.pop(name)), f"the call changed {name}")
    judge.attention(result, inputs.q, inputs.expected, case.return_lse)


CHECKS = {"once": once}
