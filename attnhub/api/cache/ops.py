"""`write_kv`, `rope_write` and `merge`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from attnhub.api.cache import binding, checks
from attnhub.core import batch, tensors, torch_ops
from attnhub.core.batch import IndexLike
from attnhub.core.cache_calls import Merge, RopeWrite, WriteKv
from attnhub.core.errors import invalid
from attnhub.core.metadata import to_host
from attnhub.core.tensors import Scale

_PAGE_AXIS = {"NHD": 1, "HND": 2, "blocked": 3}
_CACHES = ("k_cache", "v_cache")
# The outputs' places among each operation's `values`. A rotated q is new memory, and overlaps nothing.
_WRITE_KV_OUTPUTS = {2: "k_cache", 3: "v_cache"}
_ROPE_WRITE_OUTPUTS = {3: "k_cache", 4: "v_cache"}


def write_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: IndexLike,
    *,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
    backend: str | None = None,
) -> None:
    """Write new keys and values, `[tokens, Hkv, D]`, into a paged cache.

    Args:
        k_cache, v_cache: shaped by `layout` as in `Batch.paged`, with any strides; in k's dtype or an FP8 type.
        slots: for each token, `page * page_size + offset`. A negative slot writes nothing.
        k_scale, v_scale: the cache gets `k / k_scale` and `v / v_scale`, so `prefill` and `decode` take the same
            scales. A float, a one-element tensor or `[Hkv]`. FP8 rounds to the nearest even and saturates.
        backend: a backend's name. It runs or raises, and is never replaced.
    """
    if is_dynamo_compiling():
        index = torch_ops.indices("slots", slots)
        _expect(layout, backend, k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=index)
        given = map(torch_ops.detach, (k, v, k_cache, v_cache, index))
        torch_ops.claim(v_cache)
        torch.ops.attnhub.write_kv(*given, layout, *torch_ops.split_scales(k_scale, v_scale), backend)
    else:
        _write_kv(k, v, k_cache, v_cache, slots, layout, k_scale, v_scale, backend)


def _expect(layout: str, backend: str | None, **given: object) -> None:
    """Check the types of a call that is being compiled."""
    torch_ops.expect(torch_ops.TEXT, layout=layout)
    torch_ops.expect(torch_ops.TEXT, optional=True, backend=backend)
    torch_ops.expect(torch_ops.TENSOR, False, **given)


def _write_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: IndexLike,
    layout: str,
    k_scale: Scale,
    v_scale: Scale,
    backend: str | None,
) -> None:
    device = tensors.tensor("k", k).device
    slots, host_slots = binding.indices("slots", slots, device)
    scales = binding.scale("k_scale", k_scale, device), binding.scale("v_scale", v_scale, device)
    call, values = WriteKv(k, v, k_cache, v_cache, slots, layout, *scales), (k, v, k_cache, v_cache, slots, *scales)
    key, bound, addresses = binding.find("write_kv", backend, (layout,), values)
    if bound is None:
        checks.write_kv(call)
        bound = binding.bind(key, "write_kv", call, backend, values, _WRITE_KV_OUTPUTS)
    binding.check_writable(_CACHES, k_cache, v_cache)
    if host_slots is not None or binding.checking(device):
        _check_slots(call, host_slots)
    if overlaps := bound.overlaps.among(addresses):
        if (2, 3) in overlaps and tensors.value_in_key(k_cache, v_cache):
            if _same_values(call):
                overlaps.remove((2, 3))
            elif (width := v.shape[-1]) < k.shape[-1]:  # V's columns get v, so k's first ones are not written.
                _write_kv(k[..., width:], v, k_cache[..., width:], v_cache, slots, layout, *scales, backend)
                return
        if overlaps:
            same = _same_values(call)
            k, v, _, _, slots, k_scale, v_scale = binding.apart(overlaps, values, _WRITE_KV_OUTPUTS)
            if same:  # The copies must stay so.
                v, v_scale = k[..., : v.shape[-1]], k_scale
            _write_kv(k, v, k_cache, v_cache, slots, layout, k_scale, v_scale, backend)
            return
    binding.finish(bound.run, call, None, values)


def _same_values(call: WriteKv) -> bool:
    """Whether v is k's first columns under the same scale, so that both write the same bits there."""
    a, b = call.k_scale, call.v_scale
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        same_scale = (a.data_ptr(), a.dtype, a.numel()) == (b.data_ptr(), b.dtype, b.numel())
        same_scale = same_scale and (a.numel() == 1 or a.stride() == b.stride())
    else:
        same_scale = type(a) is type(b) and a == b
    return same_scale and tensors.value_in_key(call.k, call.v)


def _check_slots(call: WriteKv, host: np.ndarray | None) -> None:
    slots = to_host(call.slots) if host is None else host
    pages, page_size = call.k_cache.shape[0], call.k_cache.shape[_PAGE_AXIS[call.layout]]
    if slots.max(initial=-1) >= pages * page_size:
        at = int((slots >= pages * page_size).argmax())
        room = f"below {pages * page_size:,} (k_cache has {pages:,} pages of {page_size}), or negative to skip"
        raise invalid(f"slots[{at}]", int(slots[at]), room)


def rope_write(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    positions: IndexLike,
    slots: IndexLike,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    interleaved: bool = False,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Rotate `q` `[tokens, Hq, D]` and `k`, write the rotated k and `v` as `write_kv` does, and return the rotated q.

    Args:
        positions: each token's row in `cos` and `sin`.
        cos, sin: `[positions, rotary_dim / 2]`, of any float dtype and strides. Columns from `rotary_dim` on are
            not rotated.
        interleaved: pair columns `(2m, 2m + 1)` as GPT-J does, not `(m, m + rotary_dim / 2)` as Llama does.
    """
    if is_dynamo_compiling():
        rows, index = torch_ops.indices("positions", positions), torch_ops.indices("slots", slots)
        _expect(layout, backend, q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, positions=rows, slots=index)
        torch_ops.expect(torch_ops.TENSOR, cos=cos, sin=sin)
        torch_ops.expect(torch_ops.NUMBER, interleaved=interleaved)
        target, out = torch_ops.new_output(q, q.shape, math.prod(q.shape[:1]))
        given, scales = (q, k, v, k_cache, v_cache, rows, index, cos, sin), torch_ops.split_scales(k_scale, v_scale)
        torch_ops.claim(v_cache)
        torch.ops.attnhub.rope_write(target, *map(torch_ops.detach, given), interleaved, layout, *scales, backend)
        return torch_ops.guarded(out, given)
    rest = (interleaved, layout, k_scale, v_scale, backend)
    return _rope_write(None, q, k, v, k_cache, v_cache, positions, slots, cos, sin, *rest)


def _rope_write(
    out: torch.Tensor | None,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    positions: IndexLike,
    slots: IndexLike,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
    layout: str,
    k_scale: Scale,
    v_scale: Scale,
    backend: str | None,
) -> torch.Tensor:
    device = tensors.tensor("q", q).device
    slots, host_slots = binding.indices("slots", slots, device)
    positions, host_positions = binding.indices("positions", positions, device)
    scales = binding.scale("k_scale", k_scale, device), binding.scale("v_scale", v_scale, device)
    write = WriteKv(k, v, k_cache, v_cache, slots, layout, *scales)
    values = (q, k, v, k_cache, v_cache, positions, slots, cos, sin, out, *scales)
    key, bound, addresses = binding.find("rope_write", backend, (layout, interleaved), values)
    if bound is None:
        checks.rope_write(write, q, positions, cos, sin, interleaved)
    binding.check_writable(_CACHES, k_cache, v_cache)
    checking = binding.checking(device)
    if host_slots is not None or checking:
        _check_slots(write, host_slots)
    if host_positions is not None or checking:
        known = to_host(positions) if host_positions is None else host_positions
        batch.check_range("positions", known, cos.shape[0] - 1, "the rows of cos")
    call = RopeWrite(write, q, q.new_empty(q.shape) if out is None else out, positions, cos, sin, interleaved)
    bound = bound or binding.bind(key, "rope_write", call, backend, values, _ROPE_WRITE_OUTPUTS)
    if overlaps := bound.overlaps.among(addresses):
        q, k, v, _, _, positions, slots, cos, sin, _, k_scale, v_scale = binding.apart(
            overlaps, values, _ROPE_WRITE_OUTPUTS
        )
        rest = (interleaved, layout, k_scale, v_scale, backend)
        return _rope_write(call.out, q, k, v, k_cache, v_cache, positions, slots, cos, sin, *rest)
    return binding.finish(bound.run, call, call.out, values)


def merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor, *, backend: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Combine attention over two sets of keys into `(out, lse)` over both.

    Outputs are `[..., D]` and LSEs float32 `[...]` in natural log, as `return_lse=True` gives them. A side whose LSE
    is -inf counts for nothing, whatever its output holds. Give sinks to one side only.
    """
    if is_dynamo_compiling():
        torch_ops.expect(torch_ops.TENSOR, out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
        torch_ops.expect(torch_ops.TEXT, optional=True, backend=backend)
        out, lse, given = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape), (out_a, lse_a, out_b, lse_b)
        torch.ops.attnhub.merge(out, lse, *map(torch_ops.detach, given), backend)
        return torch_ops.guarded(out, given), torch_ops.guarded(lse, given)
    return _merge(None, None, out_a, lse_a, out_b, lse_b, backend)


def _merge(
    out: torch.Tensor | None,
    lse: torch.Tensor | None,
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    backend: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`out` and `lse`, if given, are new contiguous tensors shaped as `out_a` and `lse_a`."""
    given = (out_a, lse_a, out_b, lse_b)
    key, bound, _ = binding.find("merge", backend, (), (*given, out, lse))
    if bound is None:
        checks.merge(*given)
    if out is None or lse is None:
        out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    call = Merge(*given, out, lse)
    if out_a.ndim != 3:  # Whether these are views or copies follows from the strides, and so from the key.
        heads = lse.shape[-1] if lse.ndim else 1
        rows = lse.numel() // max(heads, 1)
        call = Merge(*(x.reshape(rows, heads, *x.shape[lse.ndim :]) for x in call))
    bound = bound or binding.bind(key, "merge", call, backend, call, ())
    return binding.finish(bound.run, call, (out, lse), given)


def _scaled(write: Callable[..., object]) -> Callable[..., None]:
    """The kernel of an operator whose last arguments are `torch_ops.SCALES` and `backend`."""

    def kernel(*args: Any) -> None:
        write(*args[:-5], *torch_ops.join_scales(*args[-5:-1]), args[-1])

    return kernel


def _merge_kernel(*args: Any) -> None:
    _merge(*args)


_NEW_AND_CACHED = "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache"
_OPTIONS = f"str layout, {torch_ops.SCALES}, str? backend"
torch_ops.define(f"write_kv({_NEW_AND_CACHED}, Tensor slots, {_OPTIONS}) -> ()", _scaled(_write_kv))
torch_ops.define(
    f"rope_write(Tensor(c!) out, Tensor q, {_NEW_AND_CACHED}, Tensor positions, Tensor slots, Tensor cos, Tensor sin, "
    f"bool interleaved, {_OPTIONS}) -> ()",
    _scaled(_rope_write),
)
torch_ops.define(
    "merge(Tensor(a!) out, Tensor(b!) lse, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, str? backend) -> ()",
    _merge_kernel,
)
