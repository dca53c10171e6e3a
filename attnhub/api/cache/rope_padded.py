"""`rope_padded`, in place of xformers' function of that name."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from attnhub.api import compiled
from attnhub.api.cache import binding, checks
from attnhub.core import batch, tensors, torch_ops
from attnhub.core.batch import Batch, IndexLike
from attnhub.core.cache_calls import Constant, PaddedLengths, Rope, RopePadded
from attnhub.core.errors import invalid
from attnhub.core.metadata import Metadata
from attnhub.core.step import offsets

_MASK = "a Batch.padded, or xformers' BlockDiagonalCausalWithOffsetPaddedKeysMask"
_OUTPUTS = {3: "cache_k", 4: "cache_v", 5: "out_q"}  # By their places in `values`.
_IN_PLACE = (5, 0)  # out_q and xq.


def rope_padded(
    xq: torch.Tensor,
    xk: torch.Tensor,
    xv: torch.Tensor,
    cache_k: torch.Tensor,
    cache_v: torch.Tensor,
    attn_bias: Any,
    *,
    theta: float = 10000.0,
    linear_scale: float = 1.0,
    use_dynamic_scaling: bool = False,
    dynamic_old_context_len: float = 8192.0,
    dynamic_scale_factor: float = 16.0,
    dynamic_low_freq_factor: float = 1.0,
    dynamic_high_freq_factor: float = 32.0,
    out_q: torch.Tensor | None = None,
    first_seqpos: IndexLike | None = None,
    seqpos: IndexLike | None = None,
    adjacents: bool = True,
    internal_dtype: str = "",
    backend: str | None = None,
) -> torch.Tensor:
    """Rotate `xq` and `xk`, write the rotated k and `xv` into padded caches, and return the rotated q.

    New token t of a sequence's n goes to its row `kv_len - n + t`, and that number is its position.

    Args:
        xq, xk, xv: `[1, tokens, H, D]` or `[1, tokens, G, H, D]`, the sequences end to end. D is even.
        cache_k, cache_v: `[1, B * padding, ...]` or `[B, padding, ...]`. Heads of stride 0 count as one.
        attn_bias: a `Batch.padded`, or xformers' padded-keys mask. Its KV lengths include the new tokens.
        theta, linear_scale: pair m turns by `position * theta ** (-2 * m / D) / linear_scale`.
        use_dynamic_scaling, dynamic_*: Llama 3's scaling. A frequency with fewer waves in the old context than the
            low factor is divided by the scale factor, one with more than the high factor is kept, and those
            between are blended.
        out_q: written in place and returned. It may be `xq`.
        first_seqpos: `[B]`, added to each sequence's positions. It does not move the write.
        seqpos: `[tokens]`, the positions themselves. It does not move the write. Not with `first_seqpos`.
        adjacents: pair columns `(2m, 2m + 1)`; if False, `(m, m + D / 2)`.
        internal_dtype: "f64" rotates in float64; "" and "f32" in float32. Angles are accurate in either.
        backend: a backend's name. It runs or raises, and is never replaced.
    """
    dynamic = (dynamic_old_context_len, dynamic_scale_factor, dynamic_low_freq_factor, dynamic_high_freq_factor)
    rope = Rope(theta, linear_scale, use_dynamic_scaling, *dynamic, adjacents, internal_dtype)
    if is_dynamo_compiling():
        torch_ops.expect(torch_ops.TENSOR, xq=xq, xk=xk, xv=xv, cache_k=cache_k, cache_v=cache_v)
        torch_ops.expect(torch_ops.TENSOR, optional=True, out_q=out_q)
        torch_ops.expect(torch_ops.TEXT, optional=True, backend=backend)
        for name, value in zip(Rope._fields, rope, strict=True):
            torch_ops.expect(torch_ops.TEXT if name == "internal_dtype" else torch_ops.NUMBER, False, **{name: value})
        target, out = torch_ops.new_output(xq, xq.shape, math.prod(xq.shape[:2])) if out_q is None else (out_q, out_q)
        given, source = (xq, xk, xv, cache_k, cache_v), _flatten(attn_bias)
        positions = torch_ops.indices("first_seqpos", first_seqpos), torch_ops.indices("seqpos", seqpos)
        torch_ops.claim(cache_v)
        torch.ops.attnhub.rope_padded(*map(torch_ops.detach, (target, *given)), *positions, *source, backend, *rope)
        return torch_ops.guarded(torch_ops.detach(out), given, out_q)
    return _rope_padded(out_q, xq, xk, xv, cache_k, cache_v, attn_bias, first_seqpos, seqpos, rope, backend)


def _rope_padded(
    out_q: torch.Tensor | None,
    xq: torch.Tensor,
    xk: torch.Tensor,
    xv: torch.Tensor,
    cache_k: torch.Tensor,
    cache_v: torch.Tensor,
    attn_bias: Any,
    first_seqpos: IndexLike | None,
    seqpos: IndexLike | None,
    rope: Rope,
    backend: str | None,
) -> torch.Tensor:
    device = tensors.tensor("xq", xq).device
    source = _of_batch(attn_bias) if isinstance(attn_bias, Batch) else _Mask(attn_bias)
    sequences = source.on(device)
    first = None if first_seqpos is None else binding.indices("first_seqpos", first_seqpos, device)[0]
    each = None if seqpos is None else binding.indices("seqpos", seqpos, device)[0]
    values = (xq, xk, xv, cache_k, cache_v, out_q, *sequences, first, each)
    options = (rope, type(attn_bias))
    key, bound, addresses = binding.find("rope_padded", backend, options, values)
    if bound is None:
        unallocated = RopePadded(xq, xk, xv, cache_k, cache_v, xq, sequences, first, each, rope, attn_bias)
        checks.rope_padded(unallocated, out_q)
        source.check(unallocated)
    binding.check_writable(("cache_k", "cache_v"), cache_k, cache_v)
    if out_q is not None:
        tensors.check_writable("out_q", out_q)
    out = xq.new_empty(xq.shape) if out_q is None else out_q
    call = RopePadded(xq, xk, xv, cache_k, cache_v, out, sequences, first, each, rope, attn_bias)
    if bound is None:
        bound = binding.bind(key, "rope_padded", call, backend, values, _OUTPUTS)
    else:
        source.check(call)
    overlaps = bound.overlaps.among(addresses)
    if _IN_PLACE in overlaps and out.data_ptr() == xq.data_ptr() and out.stride() == xq.stride():
        overlaps.remove(_IN_PLACE)  # Each pair of columns is read before it is written.
    if overlaps:
        copies = binding.apart(overlaps, values, _OUTPUTS)
        xq, xk, xv, _, _, _, *lengths, first, each = copies
        call = RopePadded(xq, xk, xv, cache_k, cache_v, out, PaddedLengths(*lengths), first, each, rope, attn_bias)
        key, bound, _ = binding.find("rope_padded", backend, options, tuple(copies))
        bound = bound or binding.bind(key, "rope_padded", call, backend, tuple(copies), _OUTPUTS)
    return binding.finish(bound.run, call, out, values)


class _Lengths:
    """A `Batch`'s lengths, uploaded and checked once for all layers."""

    def __init__(self, meta: Metadata) -> None:
        if meta.kv != "padded":
            raise invalid("attn_bias", f"a {meta.kv} batch", _MASK)
        self._meta, q = meta, meta.q
        starts = None if q is None else offsets(q.read()) if isinstance(q.given, np.ndarray) else q.given
        given = (starts, meta.k.given, meta.indices.get("kv_starts"))
        self._parts = [Constant(x) if isinstance(x, np.ndarray) else x for x in given]
        self._sums = q is not None and not q.cumulative and isinstance(starts, torch.Tensor)
        self._checked: tuple | None = None

    def on(self, device: torch.device) -> PaddedLengths:
        starts, kv_lens, kv_starts = [x.on(device) if isinstance(x, Constant) else x for x in self._parts]
        assert kv_lens is not None
        if self._sums and starts is not None:  # Not kept, as a graph must add them up again at each replay.
            starts = torch.nn.functional.pad(starts.cumsum(0), (1, 0))
        return PaddedLengths(starts, kv_lens, kv_starts)

    def check(self, call: RopePadded) -> None:
        meta, tokens = self._meta, call.xq.shape[1]
        if self._checked == (shapes := (tokens, call.cache_k.shape)):
            return
        if meta.on_device and binding.checking(call.xq.device):
            for lengths in (meta.q, meta.k):
                if lengths is not None:
                    lengths.read()
            for name in meta.indices:
                meta.read(name)
        q, kv_lens, starts = meta.q, meta.k.host, meta.known("kv_starts")
        q_lens = np.full(len(meta.k), tokens // max(len(meta.k), 1)) if q is None else q.host
        # With lengths on the device, as under a graph, xq may have spare rows.
        if q is not None and (q.total != tokens if isinstance(q.given, np.ndarray) else q.total > tokens):
            raise invalid("xq", f"{tokens} tokens", f"the {q.total} of attn_bias")
        if starts is not None:
            batch.check_range("attn_bias: kv_starts", starts, call.padding, "the padding")
        if kv_lens is not None:
            room = call.padding if starts is None else call.padding - starts
            batch.check_range("attn_bias: kv_lens", kv_lens, room, "the cache's rows for the sequence")
            if q_lens is not None:
                batch.check_range("attn_bias: q_lens", q_lens, kv_lens, "kv_lens, which include the new tokens")
        self._checked = shapes


def _of_batch(given: Batch) -> _Lengths:
    lengths = given._calls.get(_Lengths)
    if lengths is None:
        lengths = given._calls[_Lengths] = _Lengths(given._meta)
    return lengths


class _Mask:
    """xformers' mask. Serving code overwrites its tensors and leaves its lists stale, so only the tensors count."""

    def __init__(self, mask: Any) -> None:
        try:
            self._starts, self._kv_lens = mask.q_seqinfo.seqstart, mask.k_seqinfo.seqlen
            self._tokens, self._padding = mask.q_seqinfo.seqstart_py[-1], mask.k_seqinfo.padding
        except (AttributeError, TypeError, IndexError):
            raise invalid("attn_bias", type(mask).__name__, _MASK) from None
        if hasattr(mask, "block_tables"):
            raise invalid("attn_bias", "a paged mask", f"{_MASK}; rope_write writes a paged cache")

    def on(self, device: torch.device) -> PaddedLengths:
        starts, self._host_starts = binding.indices("attn_bias: seqstart", self._starts, device)
        kv_lens, self._host_kv_lens = binding.indices("attn_bias: seqlen", self._kv_lens, device)
        return PaddedLengths(starts, kv_lens, None)

    def check(self, call: RopePadded) -> None:
        if call.xq.shape[1] != self._tokens:
            raise invalid("xq", f"{call.xq.shape[1]} tokens", f"the {self._tokens} of attn_bias")
        if call.padding != self._padding:
            raise invalid("cache_k", f"{call.padding} rows per sequence", f"attn_bias's padding of {self._padding}")
        if self._host_starts is not None or self._host_kv_lens is not None or binding.checking(call.xq.device):
            _Lengths(Batch.padded(cu_seqlens_q=self._starts, kv_lens=self._kv_lens)._meta).check(call)


def _flatten(attn_bias: Any) -> tuple:
    """`attn_bias` as the operator takes it: a batch's handle, or else the parts of a mask."""
    if isinstance(attn_bias, Batch):
        return attn_bias._handle, None, None, 0, 0
    mask = _Mask(attn_bias)
    return None, mask._starts, mask._kv_lens, mask._tokens, mask._padding


def _kernel(*args: Any) -> None:
    out, xq, xk, xv, cache_k, cache_v, first_seqpos, seqpos, handle, starts, kv_lens, tokens, padding = args[:13]
    queries, keys = (
        SimpleNamespace(seqstart=starts, seqstart_py=[tokens]),
        SimpleNamespace(seqlen=kv_lens, padding=padding),
    )
    bias = (
        SimpleNamespace(q_seqinfo=queries, k_seqinfo=keys) if handle is None else torch_ops.resolve("attn_bias", handle)
    )
    _rope_padded(out, xq, xk, xv, cache_k, cache_v, bias, first_seqpos, seqpos, Rope(*args[14:]), args[13])


torch_ops.define(
    "rope_padded(Tensor(a!) out, Tensor xq, Tensor xk, Tensor xv, Tensor(b!) cache_k, Tensor(c!) cache_v, "
    "Tensor? first_seqpos, Tensor? seqpos, Tensor? batch, Tensor? seqstart, Tensor? seqlen, SymInt tokens, "
    "SymInt padding, str? backend, float theta, float linear_scale, bool use_dynamic_scaling, "
    "float dynamic_old_context_len, float dynamic_scale_factor, float dynamic_low_freq_factor, "
    "float dynamic_high_freq_factor, bool adjacents, str internal_dtype) -> ()",
    _kernel,
    tags=compiled.PLANNED,
)
