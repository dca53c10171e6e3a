"""`sparse` by the oracle."""

import torch

from attnhub.backends.base import Result
from attnhub.core.chosen import Chosen, full_support
from attnhub.core.metadata import offsets
from attnhub.core.spec import Spec
from attnhub.core.step import Step
from attnhub.core.tensors import Extras, cache_shape
from attnhub.reference.attention import gather_at
from attnhub.reference.sparse import sparse_attention

ROW = full_support(needs=("host_lens",))


def _sequences_and_ends(step: Step, tokens: int) -> tuple[list[int], list[int]]:
    """Each token's sequence, and one past its own position. A row past the last sequence ends at 0."""
    seqs: list[int] = []
    ends: list[int] = []
    for b, (q_len, kv_len) in enumerate(zip(step.host_q_lens.tolist(), step.host_kv_lens.tolist(), strict=True)):
        seqs += [b] * q_len
        ends += range(kv_len - q_len + 1, kv_len + 1)
    spare = [0] * (tokens - len(seqs))
    return seqs + spare, ends + spare


def _rows(spec: Spec, step: Step | None, cache: torch.Tensor, b: int, keys: torch.Tensor) -> torch.Tensor:
    if step is None:
        return gather_at(cache, spec.layout, torch.arange(len(cache), device=cache.device), keys)
    if spec.kv == "ragged":
        return gather_at(cache[None], "NHD", keys.new_zeros(1), keys + int(offsets(step.host_kv_lens)[b]))
    if spec.kv == "padded":
        return gather_at(cache, "NHD", keys.new_full((1,), b), keys + int(step.host_kv_starts[b]))
    indices, indptr, _, _ = step.page_map
    return gather_at(cache, spec.layout, indices[b] if indptr is None else indices[indptr[b] :], keys)


def run(
    spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras, chosen: Chosen
) -> Result:
    where = q.device if q.is_cuda else torch.device("cpu")  # Other accelerators lack float64.
    step, shape = chosen.step, cache_shape(k, v, spec.kv, spec.layout)
    if step is None:
        seqs, ends = [0] * len(q), [shape.pages * shape.page_size] * len(q)
    else:
        step.read_back()
        step.check_batch()
        step.check_tensors(len(q), shape)
        seqs, ends = _sequences_and_ends(step, len(q))

    def read(token: int, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return _rows(spec, step, k, seqs[token], keys).to(where), _rows(spec, step, v, seqs[token], keys).to(where)

    scales = {"sinks": extras.sinks, "k_scale": extras.k_scale, "v_scale": extras.v_scale}
    result, lse, _ = sparse_attention(
        spec,
        q.to(where),
        chosen.indices,
        ends,
        read,
        counts=None if chosen.counts is None else chosen.counts.tolist(),
        block_size=chosen.block_size,
        **{name: x.to(where) if isinstance(x, torch.Tensor) else x for name, x in scales.items() if x is not None},  # type: ignore[arg-type]
    )
    return out.copy_(result.to(out.dtype)), lse.float().to(q.device) if spec.return_lse else None
