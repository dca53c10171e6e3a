"""The plans behind one of vLLM's attention groups.

A step is planned by the first layer of each kind that runs, not by the builder. Under a full CUDA graph the planning is
therefore part of the graph, and each replay reads vLLM's buffers as vLLM's own backends do. So the host does nothing
for a replayed step, and it never has to know which graph vLLM will replay.
"""

import abc
import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from attnhub.api.plan import Plan
from attnhub.core import hardware
from attnhub.core.errors import invalid
from attnhub.core.spec import Spec
from attnhub.core.values import power_of_two
from attnhub.integrations.vllm._metadata import AttnHubMetadata

Planned = TypeVar("Planned")


class GraphShape(NamedTuple):
    """What the graphs that share a plan have in common."""

    causal: bool
    max_q_len: int | None
    max_seqs: int
    max_tokens: int
    pages: int  # In a row of the page table.


def most_decode_queries(config: VllmConfig) -> int:
    """In one sequence of a step that decodes, verifies or drafts. Parallel drafting doubles the drafts."""
    return 1 + 2 * config.num_speculative_tokens


def graph_shape(step: AttnHubMetadata, config: VllmConfig) -> GraphShape:
    """Sizes are rounded up to powers of two, so that plans are few and no graph's grid is far larger than its batch."""
    # In this mode any batch may replay a graph, whatever the query lengths that it was captured with.
    mixed = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    decode = not mixed and step.max_q_len <= most_decode_queries(config)
    return GraphShape(
        causal=step.causal,
        max_q_len=step.max_q_len if decode else None,
        max_seqs=power_of_two(step.num_seqs),
        max_tokens=power_of_two(step.num_tokens),
        pages=step.page_table.shape[1],
    )


class Kind(abc.ABC, Generic[Planned]):
    """What the layers of one kind share, of which `layer` is an example."""

    def __init__(self, layer: Any, spec: Spec, config: VllmConfig, device: torch.device) -> None:
        self._layer, self._spec, self._config, self._device = layer, spec, config, device
        self._current_stream = hardware.stream_reader(device)
        self._warm_streams: set[int] = set()
        self._step: AttnHubMetadata | None = None
        self._planner: object = None

    @staticmethod
    def traits(layer: Any) -> tuple[bool, ...]:
        """What layers must have in common, beside their spec, to share plans."""
        return ()

    def warm_up(self) -> None:
        """Compile for eager steps, and allocate the current stream's workspace, once the layer has its cache."""
        stream, layer = self._current_stream(), self._layer
        if stream in self._warm_streams or hardware.capturing(self._device) or not layer.impl.can_run(layer):
            return
        self._warm_up()
        self._warm_streams.add(stream)

    def planned(self, step: AttnHubMetadata, impl: object) -> Planned:
        """The plan that holds `step`, for the layer whose implementation is `impl`."""
        # When the layer that planned runs again, a new pass has begun: a capture after its warm-up, or a draft step
        # for which vLLM has changed the lengths in place.
        if step is not self._step or impl is self._planner:
            self._plan = self._plan_graph(step) if hardware.capturing(self._device) else self._plan_eager(step)
            self._step, self._planner = step, impl
        return self._plan

    @abc.abstractmethod
    def prepare_capture(self, step: AttnHubMetadata) -> None: ...

    @abc.abstractmethod
    def _warm_up(self) -> None: ...

    @abc.abstractmethod
    def _plan_eager(self, step: AttnHubMetadata) -> Planned: ...

    @abc.abstractmethod
    def _plan_graph(self, step: AttnHubMetadata) -> Planned: ...


class KindPlans(Kind[Plan]):
    """An eager plan, and one for each size of graph.

    With `decode_q_len`, eager steps that have at most so many queries per sequence get a plan of their own.
    """

    def __init__(
        self, layer: Any, spec: Spec, config: VllmConfig, device: torch.device, decode_q_len: int | None = None
    ) -> None:
        super().__init__(layer, spec, config, device)
        self._eager = {spec.causal: Plan(spec, device)}
        if spec.causal and config.attention_config.use_non_causal:
            self._add_eager(causal=False)
        self._decode_q_len = decode_q_len or 0
        self._decode = Plan(self._spec_for(spec.causal, decode_q_len), device) if decode_q_len else None
        self._graphs: dict[GraphShape, Plan] = {}

    def _spec_for(self, causal: bool, max_q_len: int | None = None) -> Spec:
        spec = self._spec
        if not spec.causal:  # An encoder's, whatever the step says.
            return dataclasses.replace(spec, max_q_len=max_q_len)
        return dataclasses.replace(spec, max_q_len=max_q_len, **self._layer.impl.mask(causal))

    def _add_eager(self, causal: bool) -> Plan:
        plan = self._eager[causal] = Plan(self._spec_for(causal), self._device)
        return plan

    def _warm_up(self) -> None:
        for plan in filter(None, (*self._eager.values(), self._decode)):
            self._layer.impl.warm_up(self._layer, plan, self._device)

    def prepare_capture(self, step: AttnHubMetadata) -> None:
        """Make and warm the plan that a capture of `step` will record."""
        shape = graph_shape(step, self._config)
        if shape in self._graphs:
            return
        page_size = self._spec.page_size
        plan = self._graphs[shape] = Plan(
            self._spec_for(shape.causal, shape.max_q_len),
            self._device,
            max_seqs=shape.max_seqs,
            max_tokens=shape.max_tokens,
            max_kv_len=shape.pages * page_size if page_size else shape.max_tokens,
            cuda_graph=True,
        )
        self._layer.impl.warm_up(self._layer, plan, self._device)

    def _plan_eager(self, step: AttnHubMetadata) -> Plan:
        causal = step.causal and self._spec.causal
        decode = self._decode if causal and step.max_q_len <= self._decode_q_len else None
        plan = decode or self._eager.get(causal) or self._add_eager(causal)
        plan.update(step.eager_batch(self._spec.kv))
        return plan

    def _plan_graph(self, step: AttnHubMetadata) -> Plan:
        plan = self._graphs.get(graph_shape(step, self._config))
        if plan is None:
            raise invalid("attn_metadata", "one for an eager step in a capture", "build_for_cudagraph_capture's")
        plan.update(step.graph_batch(self._spec.kv))
        return plan


class GroupPlans:
    """vLLM groups layers by their cache, so a group may hold kinds that differ in scale, window or softcap."""

    def __init__(self, kind: type[Kind], page_size: int, config: VllmConfig, device: torch.device) -> None:
        self._kind, self._page_size, self._config, self._device = kind, page_size, config, device
        self.kinds: dict[tuple, Kind] = {}
        self.by_impl: dict[object, Kind] = {}

    def warm_up(self) -> None:
        for kind in self.kinds.values():
            kind.warm_up()

    def prepare_capture(self, step: AttnHubMetadata) -> None:
        for kind in self.kinds.values():
            kind.prepare_capture(step)

    def add(self, layer: Any) -> None:
        spec = layer.impl.spec(self._page_size)
        key = spec, self._kind.traits(layer)
        if key not in self.kinds:
            self.kinds[key] = self._kind(layer, spec, self._config, self._device)
            layer.impl.kinds.add(self.kinds[key])
        self.by_impl[layer.impl] = self.kinds[key]
