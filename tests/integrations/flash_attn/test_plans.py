"""Layers share a plan, and no change of a length tensor is missed: eagerly, compiled, and in graphs."""

import contextlib
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from attnhub import Unsupported
from attnhub.backends.torch import TorchBackend
from attnhub.core import hardware
from attnhub.integrations import flash_attn
from attnhub.integrations.flash_attn import _layers
from attnhub.kernels.attention import work_list
from tests.api.test_graphs import capture, no_synchronising
from tests.integrations.flash_attn.cases import Case, decode_step, dense, plain, prompts


def overwrite(index, values):
    """A write that no version counter sees, as a custom kernel's is."""
    index.data.copy_(torch.tensor(values, dtype=index.dtype))


def padded_step(device):
    index = plain(device).index
    return decode_step(device, (5, 9), block_table=None, cache_batch_idx=index([3, 0]), cache_leftpad=index([0, 2]))


CHANGES = {
    decode_step: {"cache_seqlens": [17, 0], "block_table": [[3, 1, 0], [2, 4, 5]]},
    padded_step: {"cache_leftpad": [4, 1], "cache_batch_idx": [1, 5], "cache_seqlens": [15, 1]},
    prompts: {"cu_seqlens_q": [0, 19, 24], "cu_seqlens_k": [0, 0, 21]},
    dense: {},
}


def follow_changes(make, case, run=None):
    case.check(run)
    for name, values in CHANGES[make].items():
        overwrite(case.arguments[name], values)
        case.check(run)


def plans():
    scopes = [scope for table in (_layers._scopes, *_layers._captured.values()) for scope in table.values()]
    return [plan for scope in scopes for plan in scope.plans.values()]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("make", [decode_step, padded_step, prompts])
def test_a_tensor_changed_in_place_is_noticed(device, make, mode):
    with mode():
        follow_changes(make, make(device))


@pytest.mark.parametrize("make", [decode_step, padded_step, prompts])
def test_a_change_is_noticed_on_the_device(triton_device, resident, make):
    with torch.inference_mode():
        follow_changes(make, make(triton_device))
    assert len(plans()) == 1


@pytest.mark.parametrize("make", [decode_step, prompts, dense])
def test_layers_share_one_plan_on_the_host(make, monkeypatch):
    steps, update = [], TorchBackend.update
    monkeypatch.setattr(TorchBackend, "update", lambda self, step: steps.append(step) or update(self, step))
    with torch.inference_mode():
        for _ in range(3):
            make("cpu")()
    assert len(steps) == 1


def test_the_device_schedules_only_when_the_lengths_change(triton_device, resident):
    """The scheduler always stores `MASK_ROWS`, which a layer without masks does not use."""
    case = decode_step(triton_device)
    case()
    word = plans()[0]._passes[0]._list[work_list.MASK_ROWS.value].fill_(77)
    other = decode_step(triton_device, block_table=plain(triton_device).index([[5, 4, 3], [2, 1, 0]]))
    other.check()
    assert word == 77
    case.arguments["cache_seqlens"][1] += 1
    case.check()
    assert word != 77


def test_layers_of_one_kind_and_two_shapes_take_turns(triton_device, resident):
    cases = [decode_step(triton_device, cache_seqlens=length, block_table=None) for length in (3, 9)]
    for case in cases * 2:
        case.check()
    assert len(plans()) == 1


@pytest.fixture
def recording(triton_device, resident, monkeypatch):
    """The core is made to believe that graphs of two layers are being recorded, while the work runs."""
    if triton_device.type != "cpu":
        pytest.skip("real graphs are tested on a GPU")
    numbers = itertools.cycle([1, 1, 2, 2])
    monkeypatch.setattr(hardware, "capturing", lambda device: True)
    monkeypatch.setattr(hardware, "current_stream", lambda device: 7)
    monkeypatch.setattr(_layers, "_capture_id", lambda stream: next(numbers))


def test_each_capture_has_its_own_plan(recording):
    case = decode_step("cpu")
    used = [(case(), *plans())[1] for _ in range(3)]
    assert used[0] is used[1] is not used[2]


def test_a_later_call_lets_go_of_a_graphs_memory(recording, monkeypatch):
    case = dense("cpu")
    case()
    captured = weakref.ref(plans()[0])
    monkeypatch.setattr(hardware, "current_stream", lambda device: 0)
    case()
    assert captured() is None


def test_it_is_the_device_of_the_tensors_that_is_asked_about_a_capture(recording, monkeypatch):
    """torch answers for the current device, which on a machine with several may be another."""
    depth, asked = [], []

    @contextlib.contextmanager
    def on_device(device):
        depth.append(device)
        yield
        depth.pop()

    monkeypatch.setattr(hardware, "on_device", on_device)
    monkeypatch.setattr(hardware, "capturing", lambda device: asked.append(device in depth))
    dense("cpu")()
    assert asked[0]


def test_threads_do_not_disturb_each_other(device):
    def serve(lengths):
        for _ in range(5):
            decode_step(device, lengths).check()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(serve, [(1, 2), (30, 9), (0, 47)]))


def test_bad_lengths_on_the_device_write_nothing(triton_device, resident):
    a = (case := decode_step(triton_device, (48, -3))).arguments
    before = a["k_cache"].clone(), a["v_cache"].clone()
    case()
    overwrite(a["cache_seqlens"], [0, 0])
    overwrite(a["block_table"], [[6, 0, 0], [-1, 0, 0]])
    case()
    assert torch.equal(a["k_cache"], before[0]) and torch.equal(a["v_cache"], before[1])


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("inductor")


@pytest.mark.parametrize("make", [decode_step, prompts, dense])
def test_a_compiled_call_follows_its_tensors(device, compiler, make):
    lse = "return_softmax_lse" if make is decode_step else "return_attn_probs"
    case = make(device, window_size=(9, 2), softmax_scale=0.2, softcap=3, **{lse: True})
    function = torch.compile(getattr(flash_attn, case.function), fullgraph=True, backend=compiler)
    follow_changes(make, case, lambda: function(**case.arguments))
    assert compiler.frame_count == 1


def test_a_growing_int_length_compiles_twice_at_most(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True, backend=counter)
    for length in range(3, 7):
        case = decode_step(device, cache_seqlens=length)
        case.check(lambda case=case: function(**case.arguments))
    assert counter.frame_count <= 2


def test_backward_raises_when_compiled(device):
    torch.compiler.reset()
    a = dense(device).arguments
    out = torch.compile(flash_attn.flash_attn_func, fullgraph=True, backend="aot_eager")(
        a["q"].clone().requires_grad_(), a["k"], a["v"]
    )
    with pytest.raises(Unsupported, match="no backward"):
        out.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("make", CHANGES)
def test_no_call_waits_for_the_device(device, make):
    make(device)()
    case = make(device)
    case.arguments["q"] = case.arguments["q"].contiguous()  # A new signature, which is bound anew.

    def run():
        with no_synchronising():
            return case()

    follow_changes(make, case, run)


@pytest.mark.gpu
@pytest.mark.parametrize("make", CHANGES)
def test_a_graph_follows_its_tensors_and_eager_calls_follow_the_graph(device, make):
    case = make(device)
    case()
    capture(case)  # This one is never replayed, so the next cannot rely on what it would do.
    graph, out = capture(lambda: [case(), case()][1])
    follow_changes(make, case, lambda: (graph.replay(), out)[1])
    case.check()


@pytest.mark.gpu
def test_a_graphs_memory_pool_goes_with_it(device):
    case = decode_step(device)
    case()
    graph = capture(case)[0]
    pool = tuple(graph.pool())

    def segments():
        torch.cuda.empty_cache()
        return [each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) == pool]

    assert segments()
    del graph
    case()
    assert not segments()


@pytest.mark.gpu
def test_a_graph_may_advance_the_lengths_between_its_layers(device):
    case = decode_step(device)
    lengths = case.arguments["cache_seqlens"]
    case()
    graph, outs = capture(lambda: [(case(), lengths.add_(1))[0] for _ in range(2)])
    for _ in range(3):
        twin = Case(case.function, {name: x.clone() if torch.is_tensor(x) else x for name, x in case.arguments.items()})
        graph.replay()
        for out in outs:
            assert torch.equal(out, twin())
            twin.arguments["cache_seqlens"] += 1


@pytest.mark.gpu
def test_a_capture_plans_once_and_two_graphs_run_side_by_side(device):
    cases, graphs, used = [decode_step(device, lengths) for lengths in ((5, 20), (40, 1))], [], []
    right = [case() for case in cases]
    for case in cases:
        graphs.append(capture(lambda case=case: [(case(), used.append(plans()[-1]))[0] for _ in range(20)]))
    assert len(set(used[:20])) == len(set(used[20:])) == 1 and used[0] is not used[20]
    torch.cuda.synchronize()
    for stream, (graph, _) in [*zip([torch.cuda.Stream(), torch.cuda.Stream()], graphs, strict=True)] * 10:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for (_, outs), expected in zip(graphs, right, strict=True) for out in outs)
