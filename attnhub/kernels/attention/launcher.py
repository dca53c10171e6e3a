"""Routes a step to the attention kernels, and launches them for each layer.

Which passes run depends only on what the host knows, which in a graph plan is the capacity alone:

- If every sequence has few packed rows, the decode kernel runs. With a shared prefix, the prefill kernel first runs all
  queries over the prefix as one sequence, and the decode kernel starts after the prefix and merges that output in.
- Otherwise a prefill kernel that also takes decodes runs every sequence.
- Any other prefill kernel takes the sequences with many rows, and the decode kernel the rest.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from attnhub.core import hardware
from attnhub.core.mask import NO_BOUND, Mask
from attnhub.core.spec import MAX_INDEX, Spec, features_of
from attnhub.core.step import Step
from attnhub.core.tensors import NO_EXTRAS, Extras, Scale
from attnhub.kernels.attention import table, workspace
from attnhub.kernels.attention.params import MAX_AND_SUM, Params, RowStrides, Tensors
from attnhub.kernels.attention.passes import Bounds, Pass
from attnhub.kernels.attention.program import Descriptors
from attnhub.kernels.attention.scheduler import Sequences
from attnhub.kernels.attention.variant import DENSE, STRIDED, Variant, params_of
from attnhub.kernels.attention.workspace import LayerWorkspace, Need
from attnhub.kernels.compat import INTERPRETED
from attnhub.kernels.launch import address, target_of

Result = tuple[torch.Tensor, torch.Tensor | None]

# A pass over the prefix adds launches, which take as long as one multiprocessor needs to read this many keys of a head.
_PREFIX_BREAK_EVEN_KEYS = 768
_MAX_PREFIX_OUT_BYTES = 16 << 20
# The pass over a shared prefix gives every query all of its keys, knows no positions, and adds a split. So it takes
# only these features.
_PREFIX_FEATURES = {"causal", "non_causal", "window_right", "softcap_tanh", "softcap_softsign", "sinks", "lse"}
_PREFIX_FEATURES |= {"any_scale", "float_scales"}


def can_share_prefix(spec: Spec) -> bool:
    return spec.kv == "paged" and _PREFIX_FEATURES.issuperset(features_of(spec))


class Attention:
    """The passes for one spec and one `Variant`."""

    def __init__(self, spec: Spec, variant: Variant, device: torch.device, graph: bool) -> None:
        self._spec, self._variant, self._device = spec, variant, device
        self._mask, self._target, self._group = spec.mask, target_of(device), spec.group
        self._prefill = self._make_pass("prefill", spec, variant) if table.phase_of(spec) == "prefill" else None
        # A graph cannot switch kernels with the batch, and batch invariance must not.
        one_kernel = self._prefill and self._prefill.takes_decodes and (graph or spec.batch_invariant)
        self._decode = None if one_kernel else self._make_pass("decode", spec, variant)
        self._passes: list[Pass] = []
        self._has_prefix, self._can_share_prefix = False, can_share_prefix(spec) and not graph
        self._need: Need | None = None
        self._placeholder = LayerWorkspace(device)  # Owns the pointers that a launch does not use.

    def _make_pass(self, phase: str, spec: Spec, variant: Variant) -> Pass:
        kernel = table.choose(phase, spec, variant, self._target).kernel
        return kernel.schedule(kernel.name, table.build(kernel, spec, variant, self._target), spec, self._target)

    @cached_property
    def _prefix(self) -> Pass:
        """The sink and V's scale are left to the pass that merges this one's output in."""
        spec = dataclasses.replace(self._spec, sinks=False)
        out = STRIDED if spec.value_dim * spec.dtype.itemsize % 16 else DENSE
        return self._make_pass("prefill", spec, self._variant._replace(out=out, sinks=None, v_scale=None))

    def _prefix_need(self, tokens: int) -> Need:
        rows = tokens * self._spec.q_heads
        return Need(prefix_out=rows * self._spec.value_dim * self._spec.dtype.itemsize, prefix_stats=rows * 8)

    def _prefix_pays(self, step: Step) -> bool:
        saved = (step.size - 1) * step.shared_prefix * self._spec.kv_heads
        fits = self._prefix_need(step.max_tokens).prefix_out <= _MAX_PREFIX_OUT_BYTES
        return fits and saved >= _PREFIX_BREAK_EVEN_KEYS * self._target.num_sms

    def warm_up(self, max_tokens: int) -> None:
        """Compile and allocate now all that a later step of up to `max_tokens` could."""
        need = Need()
        if self._can_share_prefix:
            tokens = min(max_tokens, _MAX_PREFIX_OUT_BYTES // self._prefix_need(1).prefix_out)
            need = self._prefix_need(tokens).covering(self._prefix.most_needed)
        for each in filter(None, (self._prefill, self._decode)):
            need = need.covering(each.most_needed)
        shared = workspace.current(self._device, hardware.current_stream(self._device))
        with shared.lock:
            shared.pointers(need, self._spec.dtype)

    def update(self, step: Step) -> None:
        """Plan the step, with one small launch per pass."""
        mask, decode, prefill = self._mask, self._decode, self._prefill
        self._step = step  # Launches hold only the address of its page map, and a call may outlive its backend.
        seqs, page_map = self._sequences(step)
        bounds, self._has_prefix = self._bounds(step), False
        decode_rows = decode.config.tile_rows if decode else 0
        if decode and (not prefill or bounds.q_len * self._group <= decode_rows):
            self._passes = [decode]
            if step.shared_prefix and self._can_share_prefix and self._prefix_pays(step):
                self._plan_prefix(step, seqs, page_map)
                seqs, bounds = seqs._replace(prefix=step.shared_prefix), self._bounds(step, step.shared_prefix)
            decode.plan(seqs, mask, bounds, page_map)
        elif prefill and decode and not prefill.takes_decodes and self._may_have_decodes(step, decode_rows):
            self._passes = [prefill, decode]
            prefill.plan(seqs, mask, bounds._replace(even=False), page_map, min_rows=decode_rows)
            decode.plan(seqs, mask, bounds._replace(even=False, mean_keys=0), page_map, max_rows=decode_rows)
        else:
            assert prefill
            self._passes = [prefill]
            prefill.plan(seqs, mask, bounds, page_map)
        need = self._prefix_need(step.max_tokens).covering(self._prefix.most_needed) if self._has_prefix else None
        for each in self._passes:
            if each.splits:
                need = need.covering(each.most_needed) if need else each.most_needed
        self._need = need

    def _may_have_decodes(self, step: Step, rows: int) -> bool:
        return not step.has_host_lens or int(step.host_q_lens.min()) * self._group <= rows

    def _sequences(self, step: Step) -> tuple[Sequences, Any]:
        """The scheduler reads the live lengths at once, so only the page map needs a graph plan's fixed buffer."""
        live, spec = step.live, self._spec
        kv_lens, q_len = live.kv_lens, live.uniform_q or 0
        lengths = address(kv_lens)  # Also stands in for the arrays that are not read.
        if spec.kv == "paged":
            indices, bases, row_stride, extent = step.page_map
        else:
            indices, bases, row_stride = kv_lens, live.cu_seqlens_k if spec.kv == "ragged" else live.kv_starts, 0
            extent = MAX_INDEX - NO_BOUND if spec.kv == "padded" else MAX_INDEX  # So a start plus a key fits 32 bits.
        seqs = Sequences(
            cu_seqlens_q=lengths if q_len else address(live.cu_seqlens_q),
            kv_lens=lengths,
            bases=lengths if bases is None else address(bases),
            size=live.size,
            q_len=q_len,
            max_tokens=step.max_tokens,
            row_stride=row_stride if bases is None else -1,
            extent=extent,
            page_size=spec.page_size or 0,
            prefix=0,
        )
        return seqs, address(indices)

    def _bounds(self, step: Step, prefix: int = 0) -> Bounds:
        q_len, longest, shortest, mean = step.max_q_len, step.max_kv_len, 0, 0
        if step.has_host_lens:
            lengths = step.host_kv_lens
            shortest, mean = lengths.item(lengths.argmin()), step.meta.k.total // step.size
            if prefix and shortest - q_len >= prefix:
                longest, shortest, mean = longest - prefix, shortest - prefix, mean - prefix
        if longest > (most := self._mask.max_live_keys(q_len)):
            longest, shortest, mean = most, min(shortest, most), min(mean, most)
        even = 8 * shortest >= 7 * longest and step.uniform_q is not None
        return Bounds(seqs=step.size, tokens=step.max_tokens, q_len=q_len, keys=longest, even=even, mean_keys=mean)

    def _plan_prefix(self, step: Step, seqs: Sequences, page_map: Any) -> None:
        """All queries as one sequence, over the pages of the longest sequence, which has the prefix if any has."""
        tokens, (_, indptr, row_stride, extent) = step.max_tokens, step.page_map
        length, longest = step.kv_lens.max(0, keepdim=True)
        base = (longest * row_stride).int() if indptr is None else indptr[longest]
        self._prefix_inputs = length.clamp_(max=min(step.shared_prefix, step.max_kv_len)), base
        lengths, bases = map(address, self._prefix_inputs)
        entries = extent + (step.size - 1) * row_stride
        whole = seqs._replace(kv_lens=lengths, bases=bases, size=1, q_len=tokens, row_stride=-1, extent=entries)
        self._prefix.plan(whole, Mask(), Bounds(seqs=1, tokens=tokens, q_len=tokens, keys=step.shared_prefix), page_map)
        self._has_prefix, self._prefix_tokens = True, tokens

    def _run_prefix(self, stream: int, tensors: Tensors, params: Params, descriptors: tuple) -> None:
        spec = self._spec
        tensors = tensors._replace(
            out=tensors.prefix_out, stats=tensors.prefix_stats, sinks=None, v_scale=None, value_factor=1.0
        )
        params = params._replace(
            out=RowStrides(token=spec.q_heads * spec.value_dim, head=spec.value_dim, dim=1),
            mask=Mask(),
            q_rows=min(params.q_rows, self._prefix_tokens),
            stats=MAX_AND_SUM.value,
        )
        self._prefix.run(stream, tensors, params, descriptors)

    def bind(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> Callable[..., Result]:
        """The launch for tensors with these shapes and strides, in any step. What it returns is the hot path."""
        spec, device, params = self._spec, self._device, params_of(self._spec, q, k, v, out)
        scale, lse_shape = spec.softmax_scale, (len(q), spec.q_heads) if spec.return_lse else None
        dtype, placeholder, current_stream = spec.dtype, self._placeholder, hardware.stream_reader(device)
        no_workspace = placeholder.pointers(Need(), dtype)
        no_extras, no_lse = _extras(NO_EXTRAS, scale), no_workspace[0]
        makers: dict[Pass, Descriptors] = {}

        def descriptors(each: Pass, k: torch.Tensor, v: torch.Tensor) -> tuple:
            if (bind := each.bind_descriptors) is None:
                return ()
            if each not in makers:
                makers[each] = bind(spec, each.config, params, k, v)
            return makers[each](k, v)

        def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
            lse = q.new_empty(lse_shape, dtype=torch.float32) if lse_shape else None
            stats = no_lse if lse is None else address(lse)
            options = no_extras if extras is NO_EXTRAS else _extras(extras, scale)
            stream, need = current_stream(), self._need
            memory = placeholder if need is None else workspace.current(device, stream)
            memory.lock.acquire()  # Half the cost of `with`.
            try:
                pointers = no_workspace if need is None else memory.pointers(need, dtype)
                # `Tensors` as a plain tuple, which is cheaper to build and all that a launch needs.
                tensors: tuple = (address(q), address(k), address(v), address(out), stats) + (options + pointers)
                if INTERPRETED:
                    tensors = Tensors(*tensors)
                if self._has_prefix:
                    self._run_prefix(stream, Tensors(*tensors), params, descriptors(self._prefix, k, v))
                for each in self._passes:
                    each.run(stream, tensors, params, descriptors(each, k, v) if each.bind_descriptors else ())
            finally:
                memory.lock.release()
            return out, lse

        return run


def _pointer(x: Scale) -> Any:
    return address(x) if isinstance(x, torch.Tensor) else None


def _factor(x: Scale) -> float:
    return x if isinstance(x, float) else 1.0


def _extras(extras: Extras, scale: float) -> tuple:
    """The fields of `Tensors` from `alibi_slopes` to `value_factor`."""
    return *map(_pointer, extras), scale * _factor(extras.k_scale), _factor(extras.v_scale)
