"""Times calls, eagerly or by graph replay, and measures the two rates that bound any kernel on a device."""

import contextlib
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

Call = Callable[[], Any]

_SECONDS = 0.1  # Spent on one figure, once it has `_FEWEST` samples.
_FEWEST, _MOST = 3, 200


class Rates(NamedTuple):
    """The best that the device was seen to do: a copy's bytes read and written, and a matrix product's FLOP."""

    bytes_per_us: float
    flop_per_us: float

    def floor_us(self, flop: int, moved: int) -> float:
        return max(flop / self.flop_per_us, moved / self.bytes_per_us)


def cache_bytes(device: torch.device) -> int:
    """The size of the device's last-level cache, or a usual one where torch does not say."""
    if device.type == "cuda":
        return max(torch.cuda.get_device_properties(device).L2_cache_size, 32 << 20)
    return 16 << 20


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _samples(calls: Sequence[Call], device: torch.device) -> Iterator[float]:
    """Wall-clock microseconds per call. An accelerator gets all the calls before one sync, as in a forward pass."""
    passes = itertools.cycle([[call] for call in calls] if device.type == "cpu" else [calls])
    deadline = time.perf_counter() + _SECONDS
    for count, one_pass in enumerate(itertools.islice(passes, _MOST)):
        _wait(device)
        start = time.perf_counter()
        if count >= _FEWEST and start > deadline:
            return
        for call in one_pass:
            call()
        _wait(device)
        yield (time.perf_counter() - start) * 1e6 / len(one_pass)


def eager_us(calls: Sequence[Call], device: torch.device) -> float:
    """The median time of a call from Python: the host's or the device's, whichever is slower."""
    repeats = 1 if device.type == "cpu" else -(-16 // len(calls))  # With 16 calls, the one sync counts little.
    return statistics.median(_samples(list(calls) * repeats, device))


@contextlib.contextmanager
def _no_waiting() -> Iterator[None]:
    """Make any sync raise. Finding one this way is harmless, while a sync during capture invalidates the stream."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def capture(calls: Sequence[Call], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any] | None:
    """A graph of the calls with the first one's result, or None if they cannot be captured. They have run before."""
    if device.type != "cuda":
        return None
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with _no_waiting():
            calls[0]()
        with torch.cuda.graph(graph):
            first = calls[0]()
            for call in calls[1:]:
                call()
    except Exception:
        torch.cuda.set_stream(stream)  # A failed capture leaves its own stream current.
        return None
    return graph, first


def replay_us(graph: torch.cuda.CUDAGraph, calls: int) -> float:
    """The median GPU time of a call, over replays that run back to back."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(22)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / calls


def rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """Measure with a copy far larger than the cache, and a square product in `dtype`."""
    on_cpu = device.type == "cpu"
    source = torch.ones((4 if on_cpu else 8) * cache_bytes(device) // 4, device=device)
    target = torch.empty_like(source)
    side = 512 if on_cpu else 4096
    a = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    b, c = a.clone(), torch.empty_like(a)

    def best_us(call: Call) -> float:
        return min(_samples([call] * 16, device))

    copy, product = best_us(lambda: target.copy_(source)), best_us(lambda: torch.mm(a, b.T, out=c))
    # Where the CPU has no instructions for a half type, a kernel does better by converting to float32.
    if on_cpu and dtype != torch.float32:
        a, b, c = a.float(), b.float(), c.float()
        product = min(product, best_us(lambda: torch.mm(a, b.T, out=c)))
    return Rates(2 * source.nbytes / copy, 2 * side**3 / product)
