"""Records, in the scheduler's process, what the backend is called for and whether it compiles or syncs there."""

import functools
import os
import warnings

import torch
import triton

_seen, _inside = set(), []


def _record(event):
    """Start-up is over once the engine's own process has made the file."""
    path = os.environ["ATTNHUB_TEST_EVENTS"]
    if event not in _seen and os.path.exists(path):
        _seen.add(event)
        with open(path, "a") as file:
            print(event, file=file)


def _watched(method, events):
    @functools.wraps(method)
    def watched(self, *args, **kwargs):
        if torch.compiler.is_compiling():
            return method(self, *args, **kwargs)
        for event in events(self, *args, **kwargs):
            _record(event)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _inside.append(method)
            _warn_of_syncs(True)
            try:
                result = method(self, *args, **kwargs)
            finally:
                _warn_of_syncs(False)
                _inside.pop()
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                _record(f"sync at {warning.filename}:{warning.lineno}")
        return result

    return watched


def _warn_of_syncs(on):
    if torch.cuda.is_initialized():
        torch.cuda.set_sync_debug_mode(int(on))


def _step_events(prefix):
    return lambda backend, forward_batch, in_capture=False: [f"{prefix} {forward_batch.forward_mode.name}"]


def _graph_events(backend, forward_batch, in_capture=False):
    """A GPU's replay calls no layer, so its plans must show the tree."""
    yield f"graph {forward_batch.forward_mode.name}"
    if forward_batch.forward_mode.is_target_verify() and all(
        plan.spec.tree_mask for plan in backend._decode_graph.plans
    ):
        yield "tree"


def _layer_events(backend, q, k, v, layer, forward_batch, *args, **kwargs):
    yield "layer"
    if forward_batch._attn_output is not None:
        yield "between graphs"
    if backend._layers.by_id[layer.layer_id].in_window_pool:
        yield "window pool"
    if all(plan.spec.batch_invariant for plan in backend.forward_metadata.plans):
        yield "invariant"
    spec = backend.forward_metadata.plans[backend._layers.by_id[layer.layer_id].kind].spec
    if spec.tree_mask or spec.key_ranges:
        yield "tree" if spec.tree_mask else "spans"
    if backend._layers.is_mla:
        yield "expanded" if layer.tp_k_head_num > 1 else f"absorbed {forward_batch.forward_mode.name}"


def install_sparse():
    from attnhub.integrations.sglang import _sparse

    backend = _sparse.AttnHubSparseBackend
    backend.init_forward_metadata = _watched(backend.init_forward_metadata, _step_events("sparse"))
    backend._forward_flashmla_sparse = _watched(backend._forward_flashmla_sparse, lambda *args, **kwargs: ["layer"])


def install():
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    from attnhub.integrations import _mla
    from attnhub.integrations.sglang._backend import AttnHubBackend as Backend

    Backend.init_forward_metadata = _watched(Backend.init_forward_metadata, _step_events("eager"))
    Backend.init_forward_metadata_out_graph = _watched(Backend.init_forward_metadata_out_graph, _graph_events)
    Backend.forward = _watched(Backend.forward, _layer_events)
    Backend.prepare_prefill_qkv = _watched(Backend.prepare_prefill_qkv, lambda *args, **kwargs: ())
    _mla.merge = lambda *args, merge=_mla.merge: _record("merged") or merge(*args)
    triton.knobs.compilation.listener = lambda *, src, **_: _inside and _record(f"compile of {src.name}")

    def mix(*args, mix=ScheduleBatch.mix_with_running, **kwargs):
        _record("mixed")  # In newer releases, the backend sees such a batch as an EXTEND.
        return mix(*args, **kwargs)

    ScheduleBatch.mix_with_running = mix
