"""What is done with an attention case: one function for each value of `Case.check`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from attnhub.conformance.cases.case import Case
from attnhub.conformance.cases.inputs import Inputs, build
from attnhub.conformance.cases.storage import bits, fill, poisons
from attnhub.conformance.run.outcome import Judge
from attnhub.core import hardware
from attnhub.core.errors import InvalidInput, Unsupported
from attnhub.dispatch import select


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
    _judge(judge, result, inputs)


def _judge(judge: Judge, result: Any, inputs: Inputs, when: str = "") -> None:
    judge.attention(result, inputs.q, inputs.expected, inputs.case.return_lse, when)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        if not select.refusals_in(error):
            raise


def captured(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """`call`, which has run once, as a graph to replay; or as it is, on a device without graphs."""
    if device.type != "cuda":
        return call
    recorded = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recorded, stream=torch.cuda.Stream(device)):
        result = call()

    def replay() -> Any:
        recorded.replay()
        return result

    return replay


def graph(judge: Judge, backend: str, case: Case, device: torch.device, capture: bool = True) -> None:
    """Capture with more sequences of about 16 keys; replay with the case's lengths and pages, and with those again."""
    queries, count = case.queries[0] if case.call == "decode" else 9, len(case.queries) + 2
    per_row = queries if case.call == "decode" else 1
    rows = max(queries * count, sum(case.queries)) // per_row
    short = case.but(q_lens=(queries,) * count, kv_lens=(max(16, queries),) * count, seed=case.seed + 1)
    steps = [build(each.but(spare_rows=rows - sum(each.queries) // per_row), device) for each in (short, case)]
    sizes = [np.maximum(getattr(steps[0], name).shape, getattr(steps[1], name).shape).tolist() for name in "qkv"]
    q, k, v = (getattr(steps[0], name).new_empty(size) for name, size in zip("qkv", sizes, strict=True))
    v = k[..., : v.shape[-1]] if case.storage == "latent" else v
    extras = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in steps[0].extras.items()}
    longest = max(*case.keys, *short.keys) + 50
    plan = steps[0].plan(backend, max_seqs=count + 1, max_tokens=rows * per_row, max_kv_len=longest, cuda_graph=True)

    def load(step: Inputs) -> None:
        for fixed, source in ((q, step.q), (v, step.v), (k, step.k)):
            bits(fill(fixed, poisons(case.poison)[0]))[tuple(map(slice, source.shape))] = bits(source)
        for name, x in step.extras.items():
            if isinstance(x, torch.Tensor):
                extras[name][: len(x)].copy_(x)  # Slopes per sequence have the most rows in the first step.
        plan.update(step.batch())

    load(steps[0])
    run: Callable[[], Any] = partial(plan.run, q, k, v, **extras)
    _judge(judge, run(), steps[0], " before capture")
    run = captured(run, device) if capture else run
    for step, when in ((steps[1], " on replay with longer sequences"), (steps[0], " on replay with the first batch")):
        load(step)
        _judge(judge, run(), step, when)


def stale(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """Calls A, B, A where B differs in one thing; then two plans in flight, on two streams where there are streams."""
    first = build(case, device)
    other = torch.float16 if case.dtype == torch.bfloat16 else torch.bfloat16
    longer = case.but(kv_lens=tuple(n + 41 for n in reversed(case.keys)), seed=case.seed + 1)
    changes = {
        "scale": case.but(scale=0.17),
        "strides": case.but(storage="halves"),
        "dtype": case.but(dtype=other),
        "table width": case.but(exact=True),
        "lengths": longer,
    }
    batch = first.batch()
    _judge(judge, first.attend(backend, batch), first)
    for what, changed in changes.items():
        second = build(changed, device)
        with _unless_refused():
            shared = batch if what in ("scale", "strides", "dtype") else None
            _judge(judge, second.attend(backend, shared), second, f" after a change of {what}")
        for again in (batch, None):
            _judge(judge, first.attend(backend, again), first, f" after a call with another {what}")
    with _unless_refused():
        _two_plans(judge, backend, (first, build(longer, device)))


def _two_plans(judge: Judge, backend: str, steps: tuple[Inputs, Inputs]) -> None:
    device = steps[0].q.device
    streams = [torch.cuda.Stream(device) if device.type == "cuda" else None for _ in steps]
    plans = [step.plan(backend) for step in steps]

    def on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager:
        if stream is None:
            return contextlib.nullcontext()
        stream.wait_stream(torch.cuda.current_stream(device))
        return torch.cuda.stream(stream)

    for order in (steps, steps[::-1]):
        lanes, results = list(zip(streams, plans, order, strict=True)), []
        for stream, plan, step in lanes:
            with on(stream):
                plan.update(step.batch())
        for stream, plan, step in lanes * 2:
            with on(stream):
                results.append(plan.run(step.q, step.k, step.v, **step.extras))
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        for result, step in zip(results, order * 2, strict=True):
            _judge(judge, result, step, " with two plans in flight")


def merge(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """One sequence's cached keys and its new ones, attended apart and merged by their LSEs, are as one pass."""
    inputs = build(case.but(return_lse=True, q_lens=case.queries[:1], kv_lens=case.keys[:1]), device)
    cut = max(case.keys[0] - case.queries[0], 0) // case.page_size * case.page_size
    old = inputs.part(0, range(cut)).attend(backend, causal=False)
    new = inputs.part(0, range(cut, case.keys[0])).attend(backend)
    lse = old[1].logaddexp(new[1])
    first, second = (part.float() * (part_lse - lse).exp()[..., None] for part, part_lse in (old, new))
    _judge(judge, ((first + second).to(case.dtype), lse), inputs, " of two merged passes")


def invariance(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """Each sequence has the same bits alone as among the others."""
    inputs = build(case.but(return_lse=False), device)
    whole = inputs.attend(backend)
    _judge(judge, whole, inputs)
    for b, among in enumerate(whole.flatten(0, -3).split(list(case.queries))):
        alone = inputs.part(b, range(case.keys[b])).attend(backend).flatten(0, -3)
        judge.require(torch.equal(bits(alone), bits(among)), f"sequence {b} has other bits alone than in the batch")


@contextlib.contextmanager
def _unusual_defaults(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.bfloat16)
        stack.enter_context(torch.device("meta" if device.type == "cpu" else device))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        yield


def defaults(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """A new plan is made and run under a bfloat16 default dtype, another default device and autocast."""
    inputs = build(case, device)
    with _unusual_defaults(device):
        plan = inputs.plan(backend)
        plan.update(inputs.batch())
        result = plan.run(inputs.q, inputs.k, inputs.v, **inputs.extras)
    _judge(judge, result, inputs)


def overlap(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """`out` is q itself, q one row on, or q's neighbour in each row of one buffer. The head sizes must be equal."""
    inputs = build(case.but(value_dim=None), device)
    shifted = torch.cat([inputs.q, inputs.q[:1]])
    side_by_side = torch.stack([inputs.q, inputs.q], -3).unbind(-3)
    own = inputs.q.clone()
    for (q, out), where in (
        ((own, own), "q"),
        ((shifted[:-1], shifted[1:]), "q one row on"),
        (side_by_side, "between q's rows"),
    ):
        result = dataclasses.replace(inputs, q=q).attend(backend, out=out)
        _judge(judge, result, inputs, f" when `out` is {where}")


def _must_raise(judge: Judge, backend: str, inputs: Inputs, error: type[Exception], what: str) -> None:
    out = inputs.new_out()
    try:
        inputs.attend(backend, out=out)
    except error:
        judge.require(out.isnan().all(), f"a call with {what} was refused after writing `out`")
    else:
        judge.require(False, f"a call with {what} ran, where {error.__name__} was due")


def metadata(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """Bad lengths, offsets, pages and heads raise; int64 indices among int32 ones are converted."""
    good, count = build(case.but(meta="host", table="dense"), device), len(case.keys)
    bad: dict[str, dict[str, Any]] = {
        "a length beyond the cache": {"kv_lens": [*case.keys[:-1], 10 * sum(case.keys) + 10 * case.page_size + 99]},
        "a negative length": {"kv_lens": [-1, *case.keys[1:]]},
        "falling offsets": {"q_lens": None, "cu_seqlens_q": [0, 2, *[1] * (count - 1)]},
    }
    if case.kv == "paged":
        bad["a page beyond the cache"] = {"page_table": good.metadata["page_table"] * 0 + len(good.k)}
    for what, changes in bad.items():
        _must_raise(judge, backend, dataclasses.replace(good, metadata=good.metadata | changes), InvalidInput, what)
    if case.kv_heads > 1:
        _must_raise(judge, backend, dataclasses.replace(good, q=good.q[..., 1:, :]), InvalidInput, "Hq % Hkv != 0")
    once(judge, backend, case.but(meta="mixed"), device)


def other_device(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """Tensors on two devices raise. The call runs where its tensors are, though another device be current."""
    good = build(case, device)
    elsewhere = dataclasses.replace(good, k=good.k.to("meta" if device.type == "cpu" else "cpu"))
    _must_raise(judge, backend, elsewhere, InvalidInput, "K on another device than q")
    others = [each.index for each in hardware.devices() if each.type == device.type and each != device]
    with torch.accelerator.device_index(others[0]) if others else contextlib.nullcontext():
        _judge(judge, good.attend(backend), good)


def refusal(judge: Judge, backend: str, case: Case, device: torch.device) -> None:
    """A call outside every row is refused, with nothing written."""
    _must_raise(judge, backend, build(case, device), Unsupported, "what no row declares")


CHECKS: dict[str, Callable[[Judge, str, Case, torch.device], None]] = {
    "once": once,
    "graph": graph,
    "plan": partial(graph, capture=False),
    "stale": stale,
    "merge": merge,
    "invariance": invariance,
    "defaults": defaults,
    "overlap": overlap,
    "metadata": metadata,
    "device": other_device,
    "refusal": refusal,
}
