"""The oracle as a backend, for debugging. Slow, so it runs only when named."""

import functools
from collections.abc import Callable

import torch

from attnhub.backends.base import Backend, Result, SparseRun
from attnhub.backends.reference import sparse
from attnhub.backends.reference.cache import OPS
from attnhub.core.cache_calls import CACHE_OPS, CacheCall
from attnhub.core.hardware import PLATFORMS
from attnhub.core.spec import DTYPES, FP8_DTYPES, KV_KINDS, LAYOUTS, MAX_HEAD_DIM, Spec
from attnhub.core.step import Step, offsets
from attnhub.core.support import Support
from attnhub.core.tensors import Extras
from attnhub.reference.attention import attention, gather, visible_keys

_FEATURES = (
    *("causal", "non_causal", "window_left", "window_right", "attention_chunk"),
    *("softcap_tanh", "softcap_softsign", "alibi", "sinks", "any_scale", "float_scales", "tensor_scales"),
    *("lse", "num_splits", "batch_invariant", "any_strides"),
    *("key_ranges", "tree_mask", "head_scales", "sequence_slopes"),
)


class ReferenceBackend(Backend):
    name = "reference"
    rank = 0
    trusted = True
    evidence = "the float64 definition that the others are checked against"
    cache_ops = CACHE_OPS
    rows = (
        Support(
            platforms=PLATFORMS,
            dtypes=DTYPES,
            fp8=FP8_DTYPES,
            kv=KV_KINDS,
            layouts=LAYOUTS,
            head_dims=range(1, MAX_HEAD_DIM + 1),
            value_dims=range(1, MAX_HEAD_DIM + 1),
            features=_FEATURES,
            needs=("host_lens",),
        ),
    )
    _sparse_rows = (sparse.ROW,)

    @classmethod
    def bind_cache_op(cls, op: str, call: CacheCall) -> Callable[..., None]:
        return OPS[op]

    @classmethod
    def _bind_sparse(cls, spec: Spec, *arguments: object, **named: object) -> SparseRun:
        return functools.partial(sparse.run, spec)

    def update(self, step: Step) -> None:
        self.step = step.live

    def _rows(self, cache: torch.Tensor, b: int, keys: range) -> torch.Tensor:
        step = self.step
        if self.spec.kv == "ragged":
            return cache[offsets(step.host_kv_lens)[b] :][keys.start : keys.stop]
        if self.spec.kv == "padded":
            return cache[b, step.host_kv_starts[b] :][keys.start : keys.stop]
        indices, indptr, _, _ = step.page_map
        return gather(cache, self.spec.layout, indices[b] if indptr is None else indices[indptr[b] :], keys)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras) -> Result:
        where = q.device if q.is_cuda else torch.device("cpu")  # Other accelerators lack float64.
        slopes, sinks = (None if x is None else x.to(where) for x in (extras.alibi_slopes, extras.sinks))
        k_scale, v_scale = (
            1.0 if x is None else x.to(where) if isinstance(x, torch.Tensor) else x
            for x in (extras.k_scale, extras.v_scale)
        )
        masks = (self.step.host_key_ranges, self.step.host_tree_mask)
        lse = torch.full(q.shape[:2], -torch.inf, dtype=torch.float32, device=q.device)
        if sinks is not None:
            lse[:] = sinks
        out.zero_()
        starts = offsets(self.step.host_q_lens).tolist()
        for b, kv_len in enumerate(self.step.host_kv_lens.tolist()):
            rows = slice(starts[b], starts[b + 1])
            ranges, tree = (None if x is None else torch.from_numpy(x[rows]) for x in masks)
            keys = visible_keys(self.spec, rows.stop - rows.start, kv_len, ranges)
            qkv = (x.to(where) for x in (q[rows], self._rows(k, b, keys), self._rows(v, b, keys)))
            result = attention(
                self.spec,
                *qkv,
                first_key=keys.start,
                kv_len=kv_len,
                key_ranges=None if ranges is None else ranges.to(where),
                tree_mask=None if tree is None else tree.to(where),
                alibi_slopes=slopes[b] if slopes is not None and slopes.ndim == 2 else slopes,
                sinks=sinks,
                k_scale=k_scale,
                v_scale=v_scale,
            )
            out[rows], lse[rows] = result[0].to(out.dtype), result[1].float()
        return out, lse if self.spec.return_lse else None
