"""Who shares a vendor's workspace with whom."""

import threading
import weakref

import torch

from attnhub.backends.common.workspace import Workspace
from attnhub.core import hardware


def reserved(size, private=False):
    workspace = Workspace(torch.device("cpu"), private)
    workspace.reserve(size)
    assert len(workspace.tensor) >= size
    return workspace


def test_graph_plans_threads_and_captured_calls_do_not_share(monkeypatch):
    monkeypatch.setattr(hardware, "current_stream", lambda device: 7)
    first, same, threaded, captured = (reserved(1000) for _ in range(4))
    graph_plan = reserved(1000, private=True)
    thread = threading.Thread(target=threaded.bind)
    thread.start()
    thread.join()
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "capturing", lambda device: True)
        captured.bind()
    assert same.tensor.data_ptr() == first.tensor.data_ptr()
    assert len({each.tensor.data_ptr() for each in (first, threaded, captured, graph_plan)}) == 4
    captured.bind()
    assert captured.tensor.data_ptr() == first.tensor.data_ptr()


def test_plans_of_growing_sizes_hold_less_than_twice_the_largest_buffer_and_free_it(monkeypatch):
    monkeypatch.setattr(hardware, "current_stream", lambda device: 8)
    with torch.inference_mode():
        plans = [reserved(1000 * n) for n in range(1, 100)]
    sizes = {each.tensor.data_ptr(): len(each.tensor) for each in plans}
    assert sum(sizes.values()) < 2 << 17
    buffer = weakref.ref(plans[-1]._buffer)
    del plans
    assert buffer() is None
