"""The cache operations of the `reference` backend: the oracle, computed on the CPU."""

from collections.abc import Callable

import torch

from attnhub.core.cache_calls import Merge, RopePadded, RopeWrite, WriteKv
from attnhub.reference import cache as oracle


def write_kv(call: WriteKv) -> None:
    for rows, cache, scale in ((call.k, call.k_cache, call.k_scale), (call.v, call.v_cache, call.v_scale)):
        stored = oracle.quantise(rows.cpu(), cache.dtype, 1.0 if scale is None else scale)
        oracle.scatter(cache, call.layout, call.slots, stored.to(cache.device))


def rope_write(call: RopeWrite) -> None:
    positions = call.positions.cpu()
    known = (positions >= 0) & (positions < len(call.cos))
    cos, sin = (t.cpu()[positions * known].masked_fill(~known[:, None], torch.nan) for t in (call.cos, call.sin))
    q, k = (oracle.rotate(x.cpu(), cos, sin, call.interleaved) for x in (call.q, call.write.k))
    write_kv(call.write._replace(k=k, slots=call.write.slots.where(known.to(call.q.device), -1)))
    call.out.copy_(q.to(call.out.dtype))


def rope_padded(call: RopePadded) -> None:
    (cu_seqlens_q, kv_lens, kv_starts), tokens = call.sequences, call.xq.shape[1]
    q_lens = [tokens // len(kv_lens)] * len(kv_lens) if cu_seqlens_q is None else cu_seqlens_q.diff().tolist()
    seq, place = (x[:tokens] for x in oracle.new_tokens(q_lens, kv_lens.tolist()))
    positions = place if call.seqpos is None else call.seqpos.cpu()[: len(seq)]
    if call.first_seqpos is not None:
        positions = positions + call.first_seqpos.cpu()[seq]
    angles = oracle.angles(call.rope, positions, call.xq.shape[-1])
    q, k, v = (x[0, : len(seq)].cpu() for x in (call.xq, call.xk, call.xv))
    q, k = (oracle.rotate(x, angles.cos(), angles.sin(), call.rope.adjacents).to(v.dtype) for x in (q, k))
    row = place if kv_starts is None else place + kv_starts.cpu()[seq]
    slots = torch.where((place >= 0) & (row >= 0) & (row < call.padding), seq * call.padding + row, -1)
    for rows, cache in ((k, call.by_sequence(call.cache_k)), (v, call.by_sequence(call.cache_v))):
        oracle.scatter(cache, "NHD", slots.to(cache.device), rows[..., : cache.shape[-2], :].to(cache.device))
    call.out_q.zero_()[0, : len(seq)] = q


def merge(call: Merge) -> None:
    out, lse = oracle.merge(*(x.cpu() for x in call[:4]))
    call.out.copy_(out.to(call.out.dtype))
    call.lse.copy_(lse.float())


OPS: dict[str, Callable[..., None]] = {op.__name__: op for op in (write_kv, rope_write, rope_padded, merge)}
