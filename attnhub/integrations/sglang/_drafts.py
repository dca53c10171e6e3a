"""The backends of an EAGLE-like drafter, which SGLang makes from a table of its own and not from its registry."""

import functools
import inspect
from typing import Any

from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.runtime_context import get_schedule
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from attnhub.integrations.sglang._backend import AttnHubBackend


class DraftDecodeBackend:
    """One backend for each decode step of a draft. The first tokens come from the draft's extend."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, num_steps: int) -> None:
        self.attn_backends = [AttnHubBackend(runner, draft_step=step) for step in range(1, num_steps)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for backend in self.attn_backends:
            backend.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)


@TritonAttnBackend.register
class DraftExtendBackend(AttnHubBackend):
    """SGLang captures a draft's extend only for instances of a few of its own classes, so this counts as one."""


def _extend_backend(runner: Any) -> AttnHubBackend:
    # SGLang's graph (0.5.17 to 1.0) returns hidden states that a standalone drafter's prefill does not. Without the
    # overlap scheduler it then fails when it joins the two batches, so there the extend stays eager.
    eager = runner.spec_algorithm.is_standalone() and get_schedule().disable_overlap_schedule
    return AttnHubBackend(runner) if eager else DraftExtendBackend(runner)


@functools.cache
def offer(name: str) -> None:
    """Add the backend `name` to that table."""
    create = DraftBackendFactory._create_backend
    named = "stamps_children" in inspect.signature(create).parameters  # From 0.5.18, an entry returns its name too.

    @functools.wraps(create)
    def create_backend(factory: Any, option: str, table: dict, *args: Any, **kwargs: Any) -> Any:
        def make() -> Any:
            runner = factory.draft_model_runner
            decodes = table["triton"] == factory._create_triton_decode_backend
            made = DraftDecodeBackend(runner, factory.speculative_num_steps) if decodes else _extend_backend(runner)
            return (name, made) if named else made

        return create(factory, option, table | {name: make}, *args, **kwargs)

    DraftBackendFactory._create_backend = create_backend
