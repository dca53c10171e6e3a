"""Workspace that a library is given once, while the memory behind it is shared between plans."""

import weakref
from threading import get_ident

import torch

from attnhub.core import hardware
from attnhub.core.values import power_of_two

_MIN_BYTES = 16  # A tensor with no elements has no address, and libraries check its alignment.

# By device, stream and thread. A stream orders its launches, but two threads would interleave theirs on it. A buffer is
# freed with the last workspace that uses it.
_shared: weakref.WeakValueDictionary[tuple[torch.device, int, int], torch.Tensor] = weakref.WeakValueDictionary()


class Workspace:
    """Bytes whose contents matter only during one call, such as split-KV's partial results.

    `tensor` is always the same object, which the library keeps. `bind` points it at the buffer of the current stream
    and thread, so a plan may run elsewhere than it was updated. A `private` one, for a graph plan, is never shared.
    """

    def __init__(self, device: torch.device, private: bool) -> None:
        self._device, self._private, self._size = device, private, _MIN_BYTES
        self._bound_to: tuple[int, int] | None = None
        self.tensor, self._buffer = self._new(_MIN_BYTES), self._new(_MIN_BYTES)

    def _new(self, size: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _use(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer
        self.tensor.set_(buffer)  # type: ignore[call-overload]

    def reserve(self, size: int) -> None:
        """Make `tensor` at least `size` bytes, for the calls of one step."""
        self._size = max(size, _MIN_BYTES)
        if self._size > len(self._buffer):
            self._bound_to = None
            if self._private:
                self._use(self._new(self._size))
        self.bind()

    def bind(self) -> None:
        """Call before each launch."""
        if self._private:
            return
        stream = hardware.current_stream(self._device)
        if stream and hardware.capturing(self._device):  # A replay may run on any stream, so it cannot share.
            self._bound_to = None
            self._use(self._new(self._size))
        elif self._bound_to != (user := (stream, get_ident())):
            buffer = _shared.get((self._device, *user))
            if buffer is None or len(buffer) < self._size:
                # Powers of two, so that the outgrown buffers of idle plans add up to less than the newest.
                buffer = _shared[self._device, stream, user[1]] = self._new(power_of_two(self._size))
            self._use(buffer)
            self._bound_to = user
