"""Runs work in child processes under a time limit, so that a crash or a hang is a result and the rest still runs."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

_STRIKES = 3  # Crashes after which a group is given up. One hang is enough, as each costs the whole time limit.
_WORTH_A_PROCESS = 12  # Items waiting, below which another process would cost more than it saves.
_START_SECONDS = 120  # For a child to start, which does not count against an item's limit.


class Lost(NamedTuple):
    """In place of a result. `how` is "crashed", "hung", or "not run" for the items of a group that was given up."""

    how: str
    detail: str


class Last(NamedTuple):
    """A function wraps its result in this if its process is fit for nothing more."""

    result: Any


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _serve(pipe: Connection, function: Callable, group: Hashable, environment: dict[str, str], threads: int) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # So that the compilers which it starts can be ended with it.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.dup2(2, 1)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    pipe.send(None)
    while True:
        item = pipe.recv()
        try:
            result = function(group, item)
        except Exception as error:
            result = Last(Lost("crashed", "".join(traceback.format_exception_only(error)).strip()))
        pipe.send(result)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _kill(os.getpid())


def _kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL) if hasattr(os, "killpg") else os.kill(pid, signal.SIGTERM)


def _context() -> Any:
    """A fork server imports torch once for all children. It is a new process, so it holds no device or library."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["attnhub.testing"])
    return context


class _Worker:
    """A child that serves one group. While it is `ready`, it is running the first of `todo`."""

    def __init__(self, function: Callable, group: Hashable, todo: deque, threads: int) -> None:
        context = _context()
        self.group, self.todo, self.ready = group, todo, False
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, function, group, dict(os.environ), threads))
        with theirs:
            self.process.start()
        self.deadline = time.monotonic() + _START_SECONDS

    def receive(self, seconds: float) -> Any:
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
        if (code := self.process.exitcode) is None:
            return Last(Lost("hung", f"no answer within {seconds:g} s"))
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return Last(Lost("crashed", f"its process ended with {cause}"))

    def send_next(self, seconds: float) -> None:
        self.ready, self.deadline = True, time.monotonic() + seconds
        with contextlib.suppress(OSError):  # It has died, which `receive` will tell.
            self.pipe.send(self.todo[0])

    def share(self) -> deque:
        """Give up the later half of the items, so that neighbours, which share compiled kernels, stay together."""
        return deque(reversed([self.todo.pop() for _ in range(len(self.todo) // 2)]))

    def stop(self) -> None:
        _kill(self.process.pid)
        self.process.kill()
        self.process.join(10)
        self.pipe.close()


def isolated(
    function: Callable[[Any, Any], Any], groups: Mapping[Any, Sequence[Any]], *, jobs: int = 1, seconds: float
) -> Generator[tuple[Any, Any, Any], None, None]:
    """Yield `(group, item, function(group, item))` for every item, with a `Lost` where no result came in `seconds`.

    Up to `jobs` children run at once, and no child serves two groups. Everything passed must be picklable.
    """
    waiting = deque((group, deque(items)) for group, items in groups.items() if items)
    strikes = dict.fromkeys(groups, 0)
    workers: list[_Worker] = []

    def busiest(among: list[_Worker]) -> _Worker:
        return max(among, key=lambda worker: len(worker.todo))

    try:
        while waiting or workers:
            while len(workers) < jobs and (waiting or len(busiest(workers).todo) >= 2 * _WORTH_A_PROCESS):
                group, todo = waiting.popleft() if waiting else (busiest(workers).group, busiest(workers).share())
                workers.append(_Worker(function, group, todo, max(1, cores() // jobs)))
            watched = [handle for worker in workers for handle in (worker.pipe, worker.process.sentinel)]
            stirred = wait(watched, max(0, min(worker.deadline for worker in workers) - time.monotonic()))
            for worker in list(workers):
                quiet = worker.pipe not in stirred and worker.process.sentinel not in stirred
                if quiet and time.monotonic() < worker.deadline:
                    continue
                group, result = worker.group, worker.receive(seconds)
                last = isinstance(result, Last)
                result = result.result if last else result
                if worker.ready or last:
                    yield group, worker.todo.popleft(), result
                if isinstance(result, Lost):
                    strikes[group] += _STRIKES if result.how == "hung" else 1
                while worker.todo and strikes[group] >= _STRIKES:
                    yield group, worker.todo.popleft(), Lost("not run", "given up after a hang or repeated crashes")
                if not worker.todo and not last and strikes[group] < _STRIKES:
                    worker.todo = busiest([other for other in workers if other.group == group]).share()
                if worker.todo and not last:
                    worker.send_next(seconds)
                    continue
                worker.stop()
                workers.remove(worker)
                if worker.todo:
                    waiting.appendleft((group, worker.todo))
    finally:
        for worker in workers:
            worker.stop()
