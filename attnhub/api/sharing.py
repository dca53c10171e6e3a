"""What keeps a plan right when several threads or streams use it."""

import threading

import torch

from attnhub.core import hardware
from attnhub.core.errors import invalid


class Sharing:
    """A plan's calls hold `lock`, so they take turns on the host. `enter` makes them take turns on the device too."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        self.stream_id: int | None = None  # Of the last call that was not captured.
        self.pending: threading.Thread | None = None  # The thread whose batch the plan holds and has not yet run.
        self.displaced: set[threading.Thread] = set()  # Threads whose batch another's replaced before it was run.
        self._device = device
        self._stream: torch.Stream | None = None

    def enter(self, stream_id: int) -> None:
        """Make the current stream wait for the previous call's, which may still be using the plan's buffers."""
        if stream_id == self.stream_id or hardware.capturing(self._device):
            return
        if self._device.index is not None:
            stream = torch.accelerator.current_stream(self._device)
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream
        self.stream_id = stream_id

    def updated(self, replaced: bool) -> None:
        """Record an update by this thread. `replaced` says that the batch before it is lost."""
        thread = threading.current_thread()
        if replaced and self.pending is not None and self.pending is not thread:
            self.displaced = {each for each in (*self.displaced, self.pending) if each.is_alive()}
        self.displaced.discard(thread)
        self.pending = thread

    def check_run(self) -> None:
        """Refuse a thread that would get another's batch in place of its own."""
        if threading.current_thread() in self.displaced:
            got = "run() after another thread's update() replaced this thread's batch"
            raise invalid("plan", got, "a plan for each thread, or a lock around update() and its runs")
