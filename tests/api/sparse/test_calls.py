"""`sparse` as a caller sees it: forms of its arguments, `out`, autograd, compiling, graphs and the work per layer."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import attnhub
from attnhub import Batch, InvalidInput, Unsupported
from attnhub.backends.torch import sparse as on_torch
from tests.api.sparse.helpers import TABLE, arguments, as_slots, by_softmax
from tests.api.test_graphs import capture, no_synchronising
from tests.conformance.planted_sparse import Honest

backends = pytest.mark.parametrize("backend", ["reference", "torch", "triton"])


def test_the_examples_in_the_docs_run():
    page, names = (Path(__file__).parents[3] / "docs/sparse.md").read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
    assert names["out"].shape == (3, 64, 128) and names["out"].abs().amax((1, 2)).all()


@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.tolist,
        torch.Tensor.cpu,
        lambda x: x.cpu().numpy().astype(np.int16),
        lambda x: x.T.contiguous().T,
        lambda x: x[:, None],
        lambda x: x[:, None].expand(-1, 2, -1),
        lambda x: torch.cat([x, x], 1)[:, 7:],
    ],
)
def test_every_form_of_indices(device, form):
    given = arguments(device)
    counts = torch.tensor([7, 0, 3, 0, 5, 0], device=device)[::2]
    out = attnhub.sparse(**given | {"indices": form(given["indices"])}, counts=counts)
    assert_close(out, by_softmax(**given | {"indices": [x[:n] for x, n in zip(given["indices"], counts, strict=True)]}))


@backends
def test_positions_in_a_batch_that_has_one_query_per_sequence_and_its_own_layout(triton_device, backend):
    given = arguments(triton_device)
    hnd = {name: given[name].transpose(1, 2) for name in "kv"}
    batch = Batch.paged(kv_lens=[6, 12], page_table=TABLE, layout="HND")
    slots = [*as_slots(given["indices"][:2], [0, 1], [5, 11]), []]
    assert_close(attnhub.sparse(**given | hnd, batch=batch, backend=backend), by_softmax(**given | {"indices": slots}))


@pytest.mark.parametrize(
    "changes",
    [
        {"indices": [[]] * 3},
        {"indices": [[-1]] * 3, "k": torch.empty(0, 4, 2, 16), "v": torch.empty(0, 4, 2, 16)},
        {"batch": Batch.paged(kv_lens=[], page_table=[])},
        {"batch": Batch.paged(kv_lens=[0], page_table=[[]])},
        {"q": torch.empty(0, 4, 16), "indices": []},
    ],
    ids=["no entries", "no pages", "no sequences", "no keys", "no tokens"],
)
def test_nothing_to_attend_to_gives_zero_and_the_sinks(changes):
    given, sinks = arguments() | changes, torch.arange(4.0)
    out, lse = attnhub.sparse(**given, sinks=sinks, return_lse=True, out=torch.full_like(given["q"], torch.nan))
    assert torch.equal(out, torch.zeros_like(given["q"])) and torch.equal(lse, sinks.expand(len(out), 4))


@backends
def test_a_sink_of_minus_infinity_is_no_sink(triton_device, backend):
    given = arguments(triton_device) | {"counts": [7, 0, 7], "return_lse": True, "backend": backend}
    sinks = torch.full((4,), -torch.inf, device=triton_device)
    assert_close(attnhub.sparse(**given, sinks=sinks), attnhub.sparse(**given))


@pytest.mark.parametrize("shared", ["q", "k", "v", "indices", "counts", "sinks"])
def test_out_may_overlap_an_input(monkeypatch, shared):
    monkeypatch.setattr(on_torch, "_CPU_TILE", 1)  # One token at a time, so that an early write would be read.
    given = arguments() | {"counts": torch.tensor([7, 6, 5], dtype=torch.int32), "sinks": torch.arange(4.0)}
    right, memory, x = attnhub.sparse(**given), torch.zeros(1000), given[shared]
    out = memory[64 * (shared == "q") :][:192].view(3, 4, 16)
    for place in (torch.zeros(1000), memory):  # The same signature, first apart.
        given[shared] = place.view(x.dtype)[: x.numel()].view(x.shape).copy_(x)
        assert attnhub.sparse(**given, out=out) is out
        assert_close(out, right)


def test_out_may_not_overlap_the_batch(monkeypatch):
    monkeypatch.setattr("attnhub.core.batch.on_host", lambda tensor: False)
    out = torch.zeros(3, 4, 16)
    batch = Batch.padded(kv_lens=out.view(torch.int32)[0, 0, :3].fill_(2))
    with pytest.raises(InvalidInput, match="shares memory with the batch's kv_lens"):
        attnhub.sparse(**arguments(), batch=batch, out=out)


@pytest.mark.parametrize("name", ["q", "v", "sinks"])
def test_inputs_may_require_grad_and_backward_raises(name):
    given = arguments() | {"sinks": torch.zeros(4)}
    right = attnhub.sparse(**given)
    given[name].requires_grad_()
    out = attnhub.sparse(**given)
    assert_close(out, right)
    with pytest.raises(Unsupported, match="inference only"):
        out.sum().backward()


def test_torchs_global_state_changes_nothing():
    given = arguments()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        out = attnhub.sparse(**given | {"indices": given["indices"].tolist()})
    assert_close(out, by_softmax(**given))


def test_torch_takes_a_long_list_in_bounded_memory(monkeypatch):
    given, sizes, read = arguments(), [], on_torch._read
    monkeypatch.setattr(on_torch, "_read", lambda *args: sizes.append((rows := read(*args)).numel()) or rows)
    out = attnhub.sparse(**given | {"indices": given["indices"].repeat(1, 9000)})
    assert_close(out, by_softmax(**given), atol=1e-3, rtol=1e-3)
    assert max(sizes) <= 2**20 < sum(sizes) / 8


@pytest.fixture
def watched(register, monkeypatch):
    monkeypatch.setenv("ATTNHUB_FIRST_USE", "0")

    class Watched(Honest):
        bound, steps = [], []

        @classmethod
        def _bind_sparse(cls, spec, *arguments):
            cls.bound.append(spec)
            return lambda *given: cls.steps.append(given[-1].step) or cls.attend(spec, *given)

    register(Watched)
    return Watched


def test_a_backend_is_bound_once_per_signature_and_layers_share_a_step(watched):
    for lengths in ([9, 12], [10, 5]):
        batch = Batch.paged(q_lens=[2, 1], kv_lens=lengths, page_table=TABLE)
        for layer in range(4):
            attnhub.sparse(**arguments(seed=layer), batch=batch, softcap=layer % 2)
    assert len(watched.bound) == 2
    assert [step is watched.steps[0] for step in watched.steps] == [True] * 4 + [False] * 4
    assert len(set(watched.steps)) == 2


def test_a_capture_has_its_own_step_and_needs_a_backend_that_can_be_replayed(watched, as_if_capturing):
    given = arguments() | {"batch": Batch.padded(kv_lens=[4, 2, 3])}
    right = attnhub.sparse(**given)
    attnhub.sparse(**given, backend="reference")
    with as_if_capturing:
        assert_close(attnhub.sparse(**given), right)
        with pytest.raises(Unsupported, match="reference: does not support graph replay"):
            attnhub.sparse(**given, backend="reference")
    attnhub.sparse(**given)
    assert watched.steps[0] is watched.steps[2] is not watched.steps[1] and len(watched.bound) == 1


def test_one_compiled_graph_serves_every_step(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(fullgraph=True, backend=counter)
    def layer(q, k, v, indices, batch):
        options = {"scale": 0.25, "return_lse": True}
        return attnhub.sparse(q, k, v, indices, batch=batch, **options)[0], attnhub.sparse(q, k, v, indices)

    for n in (2, 4):
        given = arguments(device, tokens=n + 1, seed=n)
        torch._dynamo.mark_dynamic(given["q"], 0)
        torch._dynamo.mark_dynamic(given["indices"], 0)
        positions, slots = layer(**given, batch=Batch.paged(q_lens=[n, 1], kv_lens=[9, 12], page_table=TABLE))
        seen = as_slots(given["indices"], [0] * n + [1], [*range(9 - n, 9), 11])
        assert_close((positions, slots), (by_softmax(**given | {"indices": seen}), by_softmax(**given)))
    assert counter.frame_count == 1


def test_the_operator_is_well_formed():
    q, k, v, indices = arguments().values()
    outputs, options = (torch.empty_like(q), torch.empty(3, 4)), (1, "NHD", None, None, True, None)
    given = (q, k, v, *outputs, *[None] * 6, indices, None, None, *options)
    checked = torch.library.opcheck(torch.ops.attnhub.sparse, given, test_utils=("test_schema", "test_faketensor"))
    assert set(checked.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_no_call_synchronises_and_a_graph_follows_its_tensors(backend, where):
    given, kv_lens = arguments("cuda"), torch.tensor([9, 12], device=where)

    def batch():
        return Batch.paged(q_lens=[2, 1], kv_lens=kv_lens, page_table=TABLE)

    attnhub.sparse(**given, batch=batch(), backend=backend)
    with no_synchronising():
        attnhub.sparse(**given, batch=(used := batch()), backend=backend)
    graph, out = capture(lambda: attnhub.sparse(**given, batch=used, backend=backend))
    used = None  # The graph must not depend on the batch's life.
    given["indices"].copy_(arguments(seed=1)["indices"])
    kv_lens.copy_(torch.tensor([5, 7]))  # Lengths on the host were copied, so this changes only those on the device.
    graph.replay()
    slots = as_slots(given["indices"], [0, 0, 1], [3, 4, 6] if where == "cuda" else [7, 8, 11])
    assert_close(out, by_softmax(**given | {"indices": slots}))
