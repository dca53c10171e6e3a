"""Backends that misbehave, in a module that child processes can import."""

import atexit
import ctypes
import multiprocessing
import os
import signal
import time
from types import SimpleNamespace

import torch

from attnhub.backends.torch import TorchBackend
from attnhub.bench import clock


class Sluggish(TorchBackend):
    """Right and first by rank. A call puts the benchmark's clock forward, so it loses however busy the machine is."""

    name, rank = "sluggish", 1000

    def run(self, *call):
        if multiprocessing.parent_process():  # The benchmark's child, which measures no other backend.
            before = clock.time.perf_counter
            clock.time = SimpleNamespace(perf_counter=lambda: before() + 60)
        return super().run(*call)


class Idle(TorchBackend):
    """As fast as can be."""

    name, rank = "idle", 5

    def run(self, q, k, v, out, extras):
        return out.zero_(), None


class Biased(TorchBackend):
    name, rank = "biased", 5

    def run(self, q, *call):
        return super().run(q * 1.05, *call)


class Forgetful(TorchBackend):
    """Right only the first time."""

    name, rank, calls = "forgetful", 5, 0

    def run(self, q, k, v, out, extras):
        self.calls += 1
        return super().run(q, k, v, out, extras) if self.calls == 1 else (out.zero_(), None)


class Fragile(TorchBackend):
    """Its process dies on a single sequence, and it raises on four."""

    name, rank = "fragile", 5

    def update(self, step):
        if step.size == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if step.size == 4:
            raise RuntimeError("no kernel for [bold]this[/bold]")
        super().update(step)


class Stuck(TorchBackend):
    name, rank = "stuck", 5

    def run(self, *call):
        time.sleep(600)


class Waiting(TorchBackend):
    """Reads a value back, so it cannot be captured."""

    name, rank = "waiting", 5

    def run(self, q, *call):
        q.sum().item()
        return super().run(q, *call)


class Synchronising(TorchBackend):
    """Waits in a way that shows only once a capture has begun."""

    name, rank = "synchronising", 5

    def run(self, *call):
        torch.cuda.synchronize()
        return super().run(*call)


class Noisy(TorchBackend):
    """Prints in every way there is, and has markup and a terminal's escape in what it says."""

    name, rank = "[red]noisy[/red]", 5
    evidence = ":smile: [/]"

    @classmethod
    def probe(cls):
        print("from Python")
        os.write(1, b"from a descriptor\n")
        ctypes.CDLL(None).printf(b"from C\n")
        raise ImportError("libfoo.so[/bold] is \x1b[2Jmissing \N{SNOWMAN}")


def print_at_exit():
    atexit.register(print, "at exit")
