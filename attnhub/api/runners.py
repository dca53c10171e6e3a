"""The backend instances of one plan."""

import torch

from attnhub.api.forms import Traits
from attnhub.backends.base import Setup
from attnhub.core import hardware
from attnhub.core.spec import Spec
from attnhub.core.step import Capacity, Step, seqs_bound
from attnhub.dispatch import select
from attnhub.dispatch.runner import Runner


class Runners:
    """`capacity` is a graph plan's. `replayed` says that the plan's calls will be captured."""

    def __init__(self, spec: Spec, device: torch.device, capacity: Capacity | None, replayed: bool) -> None:
        self._device, self._capacity, self._hardware = device, capacity, hardware.detect(device)
        guess = select.default_usage(spec, self._hardware, replayed)
        max_seqs = seqs_bound(capacity.seqs) if capacity else guess.max_seqs
        self._any_profile = (guess.host_lens, guess.uniform_q, guess.max_q_len, guess.kind, max_seqs)
        self._replayed = guess.cuda_graph
        self._made: dict[tuple, Runner] = {}
        self._pinned: dict[Traits, Runner] = {}  # Graphs hold these, so no later verdict or timing may replace them.
        self.default_traits = Traits(spec=spec, usage=guess)

    def choose(self, traits: Traits, step: Step | None) -> Runner:
        """The runner for a step, or for any step. A graph plan keeps one for each `traits`, whatever the step."""
        if self._capacity is None:
            return self._select(traits, step)
        if (runner := self._pinned.get(traits)) is None:
            runner = self._pinned[traits] = self._select(traits, None)
        return runner

    def forget_step(self) -> None:
        for runner in self._made.values():
            runner.forget_step()

    def _select(self, traits: Traits, step: Step | None) -> Runner:
        spec, profile = traits.spec, self._any_profile if step is None else step.profile
        request = select.Request(spec, self._hardware, self._device, traits.usage)
        choice = select.choose(request, traits.cache, (self._replayed, profile))
        key = (choice, spec.alibi, spec.sinks, spec.key_ranges, spec.tree_mask)  # A plan's other options are fixed.
        if (runner := self._made.get(key)) is None:
            setup = Setup(
                spec=spec, device=self._device, hardware=self._hardware, row=choice.row, capacity=self._capacity
            )
            runner = self._made[key] = Runner(choice.backend, setup)
        return runner
