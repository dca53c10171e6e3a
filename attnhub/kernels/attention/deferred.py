"""Passes whose work lists are built by `refresh`, before a layer, and not by the scheduler's own launch."""

import torch

from attnhub.core.spec import Spec
from attnhub.kernels.attention import refresh
from attnhub.kernels.attention.launcher import Attention
from attnhub.kernels.attention.passes import Bounds, Pass
from attnhub.kernels.attention.q_tiles import Sequences
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.launch import target_of


class Deferred(Attention):
    def __init__(self, spec: Spec, variant: Variant, device: torch.device) -> None:
        self.owner: object = None  # Stands for the caller that the work lists were last built for.
        self._schedules: list[tuple] = []
        compiling = refresh.start(target_of(device))
        super().__init__(spec, variant, device, graph=False)
        self.refresh = compiling.result().launcher

    def _make_pass(self, phase: str, spec: Spec, variant: Variant) -> Pass:
        made = super()._make_pass(phase, spec, variant)
        made.defer(self._schedules.append)
        return made

    def schedules(self, seqs: Sequences, bounds: Bounds) -> list[tuple]:
        """Plan a step without a launch, and return each pass's arguments to the scheduler, after `Sequences`."""
        self.owner = None
        self._schedules.clear()
        self.plan(seqs, bounds)
        return self._schedules.copy()
