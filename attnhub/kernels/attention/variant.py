"""What a call's tensors mean for the kernels: the `Variant` to compile, and the `Params` to launch it with."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from attnhub.core import tensors
from attnhub.core.spec import MAX_INDEX, Spec
from attnhub.core.tensors import NO_EXTRAS, Extras, Scale
from attnhub.kernels.attention.params import CacheStrides, Params, RowStrides, Tensors
from attnhub.kernels.launch import Typed, pointer


class Access(NamedTuple):
    """How one tensor can be addressed."""

    vector_axis: str | None  # The axis of stride 1 along which it can be read 16 bytes at a time, if there is one.
    int64: bool = False  # Whether a stride needs 64 bits. A 32 by 32-bit product with a 64-bit result is faster.

    @classmethod
    def of(cls, x: torch.Tensor, strides: RowStrides | CacheStrides, axes: tuple[str, ...] = ("dim",)) -> "Access":
        vector, int64 = 16 // x.element_size(), max(strides) > MAX_INDEX
        for axis in axes:
            at = strides._fields.index(axis)
            if strides[at] == 1 and not math.gcd(*strides[:at], *strides[at + 1 :]) % vector and not x.data_ptr() % 16:
                return cls(axis, int64)
        return cls(None, int64)

    def pointer(self, dtype: torch.dtype) -> Typed:
        return pointer(dtype, aligned=self.vector_axis is not None)

    def strides(self, kind: Any, dtype: torch.dtype) -> Any:
        """The types of a `RowStrides` or `CacheStrides`."""
        stride = Typed(0, "i64" if self.int64 else "i32", 16 // dtype.itemsize if self.vector_axis else 1)
        return kind._make(tl.constexpr(1) if axis == self.vector_axis else stride for axis in kind._fields)


DENSE, STRIDED = Access("dim"), Access(None)


def _cache_strides(spec: Spec, x: torch.Tensor) -> CacheStrides:
    if spec.layout == "NHD" and x.ndim == 4:  # The usual case. A cache that grows comes here at every step.
        page, token, head, dim = x.stride()
        return CacheStrides(page, token, head, 0, dim)
    if spec.layout == "blocked":
        axes = ("page", "head", "block", "token", "dim") if x.ndim == 5 else ("page", "head", "dim", "token")
    else:
        axes = ("page", "head", "token", "dim") if spec.layout == "HND" else ("page", "token", "head", "dim")
    return CacheStrides(**{"page": 0, "block": 0} | dict(zip(axes[-x.ndim :], x.stride(), strict=True)))


def _stride(scale: Scale) -> int:
    return int(isinstance(scale, torch.Tensor) and scale.numel() > 1)


def params_of(
    spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, extras: Extras
) -> Params:
    cache, slopes = tensors.cache_shape(k, v, spec.kv, spec.layout), extras.alibi_slopes
    return Params(
        q=RowStrides(*q.stride()),
        k=_cache_strides(spec, k),
        v=_cache_strides(spec, v),
        out=RowStrides(*out.stride()),
        mask=spec.mask,
        q_rows=q.shape[0],
        pages=cache.pages,
        page_size=cache.page_size,
        softcap=spec.softcap or 1.0,
        stores_lse=int(spec.return_lse),
        k_scale_stride=_stride(extras.k_scale),
        v_scale_stride=_stride(extras.v_scale),
        last_slopes=0 if slopes is None else slopes.numel() // spec.q_heads - 1,
    )


def _dtype(x: Scale) -> torch.dtype | None:
    return x.dtype if isinstance(x, torch.Tensor) else None


class Variant(NamedTuple):
    """What, beside the spec, decides which compiled kernels a call needs. The defaults are the usual call."""

    q: Access = DENSE
    k: Access = DENSE
    v: Access = DENSE
    out: Access = DENSE
    x: int = 0  # The innermost size of a blocked K.
    value_in_key: bool = False
    broadcast_kv: bool = False  # Whether an axis of K or V has stride 0, which TMA does not take.
    has_k_scale: bool = False
    # The dtypes of the options that come as tensors.
    alibi_slopes: torch.dtype | None = None
    sinks: torch.dtype | None = None
    k_scale: torch.dtype | None = None
    v_scale: torch.dtype | None = None

    @classmethod
    def of(
        cls,
        spec: Spec,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor,
        extras: Extras,
        params: Params | None = None,
    ) -> "Variant":
        """`params` is `params_of` these arguments, if that is at hand."""
        params, blocked = params or params_of(spec, q, k, v, out, extras), spec.layout == "blocked"
        return cls(
            q=Access.of(q, params.q),
            k=Access.of(k, params.k),
            v=Access.of(v, params.v, ("token", "dim") if blocked else ("dim",)),
            out=Access.of(out, params.out),
            x=k.shape[-1] if blocked else 0,
            value_in_key=not blocked and tensors.value_in_key(k, v),
            broadcast_kv=0 in k.stride()[:-1] or 0 in v.stride()[:-1],
            has_k_scale=extras.k_scale is not None,
            **{} if extras is NO_EXTRAS else {name: _dtype(value) for name, value in extras._asdict().items()},
        )

    @property
    def dense_rows(self) -> bool:
        """Whether every head of every tensor is contiguous and starts on a 16-byte boundary."""
        return not self.x and all(each.vector_axis == "dim" for each in (self.q, self.k, self.v, self.out))

    def signature(self, spec: Spec) -> tuple[Tensors, Params]:
        """The types of the kernels' first two arguments. No tensor is made, so torch's defaults cannot change them."""
        optional = {name: (dtype := getattr(self, name)) and pointer(dtype) for name in Extras._fields}
        workspace = pointer(torch.float32, aligned=True)
        typed_tensors = Tensors(
            q=self.q.pointer(spec.dtype),
            k=self.k.pointer(spec.kv_dtype),
            v=self.v.pointer(spec.kv_dtype),
            out=self.out.pointer(spec.dtype),
            lse=pointer(torch.float32),
            **optional,
            score_factor=1.0,
            value_factor=1.0,
            split_acc=workspace,
            split_stats=workspace,
        )
        typed_params = Params(
            q=self.q.strides(RowStrides, spec.dtype),
            k=self.k.strides(CacheStrides, spec.kv_dtype),
            v=self.v.strides(CacheStrides, spec.kv_dtype),
            out=self.out.strides(RowStrides, spec.dtype),
            mask=spec.mask,
            q_rows=0,
            pages=0,
            page_size=0,
            softcap=1.0,
            stores_lse=0,
            k_scale_stride=0,
            v_scale_stride=0,
            last_slopes=0,
        )
        return typed_tensors, typed_params
