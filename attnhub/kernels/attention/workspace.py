"""The memory that a layer's launches pass results through. It holds nothing from one layer to the next.

So every plan on one stream shares one workspace: the stream orders their kernels, and a lock keeps two threads from
interleaving a layer's launches. A layer that is being captured takes its workspace from the graph's own memory pool
instead, since graphs may be replayed on any stream.
"""

import functools
import threading
from typing import NamedTuple

import torch

from attnhub.core import hardware
from attnhub.kernels.launch import address

MAX_STREAMS = 8  # Over all devices. The workspaces of streams that were used longer ago are freed.


class Need(NamedTuple):
    """Bytes for each of the last two of `Tensors`."""

    split_acc: int = 0
    split_stats: int = 0

    def covering(self, other: "Need") -> "Need":
        return Need._make(map(max, self, other))


class LayerWorkspace:
    """Hold `lock` from `pointers` until the layer's last launch."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self._device = device
        self._buffers: list[torch.Tensor | None] = [None] * len(Need._fields)
        self._last: tuple = (None, ())

    def pointers(self, need: Need) -> tuple:
        """The last two of `Tensors`. The buffers grow if they must."""
        last_need, pointers = self._last
        if need is not last_need and need != last_need:
            self._last = (None, ())
            pointers = tuple(address(self._buffer(i, size)) for i, size in enumerate(need))
            self._last = (need, pointers)
        return pointers

    def _buffer(self, index: int, size: int) -> torch.Tensor:
        buffer = self._buffers[index]
        if buffer is None or buffer.nbytes < size:
            self._buffers[index] = buffer = None  # Freed first, so that the two never add up.
            with torch.inference_mode(False):
                buffer = self._buffers[index] = torch.empty(size // 4 + 1, dtype=torch.float32, device=self._device)
        return buffer


@functools.lru_cache(maxsize=MAX_STREAMS)
def _shared(device: torch.device, stream: int) -> LayerWorkspace:
    return LayerWorkspace(device)


def current(device: torch.device, stream: int) -> LayerWorkspace:
    """The workspace for a layer that is about to be launched on `stream`, the device's current one."""
    return LayerWorkspace(device) if stream and hardware.capturing(device) else _shared(device, stream)
