"""RoPE, cache writes and merging from torch's own operators. Nothing here reads a value back from a device."""

import math
from collections.abc import Callable

import torch

from attnhub.backends.torch.memory import CacheRows
from attnhub.core.cache_calls import Merge, RopePadded, RopeWrite, WriteKv, turns
from attnhub.core.tensors import Scale


def _quantise(x: torch.Tensor, dtype: torch.dtype, scale: Scale) -> torch.Tensor:
    if scale is not None:  # As a tensor: GPUs multiply by a Python number's reciprocal, which rounds differently.
        divisor = scale.float() if isinstance(scale, torch.Tensor) else x.new_full((1,), scale, dtype=torch.float32)
        x = x.float() / divisor.reshape(-1, 1)
    if dtype.itemsize == 1:
        x = x.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _store(caches: list[CacheRows], values: list[torch.Tensor], slots: torch.Tensor) -> None:
    """Write row t of each of `values` to `slots[t]` of its cache, unless that is outside the cache."""
    pages, page_size = caches[0].view.shape[:2]
    if not pages * page_size:
        return
    slots = slots.long()
    bounded = slots.clamp(0, pages * page_size - 1)
    source = None
    if not (slots.is_cpu and torch.equal(slots, bounded)):
        # Filtering out the tokens with a bad slot would sync. Instead each repeats the first valid token's write, or
        # if no token is valid, writes back what the cache holds.
        inside = slots == bounded
        source = torch.arange(len(slots), device=slots.device).where(inside, inside.int().argmax())
        bounded = bounded[source]
    page = bounded // page_size
    slot = bounded - page * page_size
    for cache, rows in zip(caches, values, strict=True):
        address = cache.address(page, slot)
        if source is not None:
            bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[rows.element_size()]
            before = cache.read(address[:1]).view(bits).flatten()
            rows = rows.view(bits).flatten(1)[source].where(inside.any(), before)
        cache.write(address, rows)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, adjacent: bool, out: torch.Tensor) -> torch.Tensor:
    """Rotate `x` into `out`, which may be `x`, in the dtype and on the device of `cos` and `sin`."""
    pairs = cos.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if adjacent else (slice(pairs), slice(pairs, 2 * pairs))
    )
    a, b = (x[..., half].to(cos.device).to(cos.dtype) for half in (first, second))
    a, b = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
    out[..., first], out[..., second] = a.to(out.dtype), b.to(out.dtype)
    if 2 * pairs < x.shape[-1]:
        out[..., 2 * pairs :] = x[..., 2 * pairs :]
    return out


def write_kv(call: WriteKv) -> None:
    values = [_quantise(x, call.k_cache.dtype, scale) for x, scale in ((call.k, call.k_scale), (call.v, call.v_scale))]
    _store([CacheRows(cache, call.layout) for cache in (call.k_cache, call.v_cache)], values, call.slots)


def rope_write(call: RopeWrite) -> None:
    write, positions = call.write, call.positions.clamp(0, len(call.cos) - 1)
    cos, sin = (table[positions].float()[:, None] for table in (call.cos, call.sin))
    if not (positions.is_cpu and torch.equal(positions, call.positions)):
        unknown = positions != call.positions
        cos = cos.masked_fill(unknown[:, None, None], torch.nan)
        write = write._replace(slots=write.slots.masked_fill(unknown, -1))
    k = _rotate(write.k, cos, sin, call.interleaved, write.k.new_empty(write.k.shape, dtype=torch.float32))
    _rotate(call.q, cos, sin, call.interleaved, call.out)
    write_kv(write._replace(k=k))


def rope_padded(call: RopePadded) -> None:
    (cu_seqlens_q, kv_lens, kv_starts), rope = call.sequences, call.rope
    device, tokens, size = call.xq.device, call.xq.shape[1], len(kv_lens)
    token = torch.arange(tokens, device=device)
    ends = torch.arange(1, size + 1, device=device) * (tokens // size) if cu_seqlens_q is None else cu_seqlens_q[1:]
    seq = torch.searchsorted(ends.long().contiguous(), token, right=True).clamp_(max=size - 1)
    to_end = ends[seq] - token
    place = kv_lens[seq] - to_end
    row = place if kv_starts is None else place + kv_starts[seq]
    inside = (to_end > 0) & (place >= 0) & (row >= 0) & (row < call.padding)
    positions = place if call.seqpos is None else call.seqpos.long()
    if call.first_seqpos is not None:
        positions = positions + call.first_seqpos[seq]
    units = positions.view(tokens, *[1] * (call.xq.ndim - 2)) * turns(rope, call.xq.shape[-1]).on(device)
    if rope.internal_dtype == "f64":  # Other accelerators lack float64.
        angles = (units if device.type == "cuda" else units.cpu()).double() * (2 * math.pi / 2**64)
    else:
        angles = units.float() * (2 * math.pi / 2**64)
    cos, sin = angles.cos(), angles.sin()
    caches = [CacheRows(call.by_sequence(cache), "NHD") for cache in (call.cache_k, call.cache_v)]
    k, v = (x[0, ..., : cache.view.shape[-2], :] for x, cache in zip((call.xk, call.xv), caches, strict=True))
    k = _rotate(k, cos, sin, rope.adjacents, k.new_empty(k.shape))
    _store(caches, [k, v], (seq * call.padding + row).masked_fill_(~inside, -1))
    out = _rotate(call.xq[0], cos, sin, rope.adjacents, call.out_q[0])
    out.masked_fill_((to_end <= 0).view(tokens, *[1] * (out.ndim - 1)), 0)


def merge(call: Merge) -> None:
    lse_max = call.lse_a.maximum(call.lse_b)
    base = lse_max.masked_fill(lse_max == -torch.inf, 0)
    weight_a, weight_b = (call.lse_a - base).exp_(), (call.lse_b - base).exp_()
    weight_sum = weight_a + weight_b
    a, b = (
        (out * (weight / weight_sum)[..., None]).masked_fill_(lse[..., None] == -torch.inf, 0)
        for out, lse, weight in ((call.out_a, call.lse_a, weight_a), (call.out_b, call.lse_b, weight_b))
    )
    call.out.copy_(a.add_(b))
    call.lse.copy_(weight_sum.log_().add_(base))


OPS: dict[str, Callable[..., None]] = {op.__name__: op for op in (write_kv, rope_write, rope_padded, merge)}
