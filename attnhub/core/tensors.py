"""A call's tensors: their checks, and what their shapes and strides say."""

from typing import NamedTuple

import torch

from attnhub.core import overlap
from attnhub.core.errors import invalid
from attnhub.core.spec import DTYPES, FP8_DTYPES, MAX_HEADS, MAX_TOKENS, Spec
from attnhub.core.values import finite, fits_float32

Scale = float | torch.Tensor | None

_FLOATS = (*DTYPES, torch.float64)
_CACHE_SHAPES = {
    "ragged": ("[kv_tokens, Hkv, D]",) * 2,
    "padded": ("[B, slots, Hkv, D]",) * 2,
    "NHD": ("[pages, page, Hkv, D]",) * 2,
    "HND": ("[pages, Hkv, page, D]",) * 2,
    "blocked": ("[pages, Hkv, D/x, page, x]", "[pages, Hkv, D, page]"),
}


class Extras(NamedTuple):
    """The options that may change with every layer. Tensors are contiguous, of any float dtype, on q's device.

    `alibi_slopes` is `[Hq]`, or `[B, Hq]` with "sequence_slopes". A scale that is a tensor has one element, or is
    `[Hkv]` with "head_scales".
    """

    alibi_slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    k_scale: Scale = None
    v_scale: Scale = None


NO_EXTRAS = Extras()
Arguments = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, Extras]  # q, k, v, out, extras


def extras(alibi_slopes: torch.Tensor | None, sinks: torch.Tensor | None, k_scale: Scale, v_scale: Scale) -> Extras:
    """Bundle the options; `NO_EXTRAS` itself if there are none, which the hot path tests by identity."""
    if alibi_slopes is None and sinks is None and k_scale is None and v_scale is None:
        return NO_EXTRAS
    return Extras(alibi_slopes, sinks, k_scale, v_scale)


class CacheShape(NamedTuple):
    """A cache's sizes in any layout. A padded cache is one page per sequence, and a ragged one is a single page."""

    pages: int
    page_size: int
    kv_heads: int
    head_dim: int
    value_dim: int


class CacheGeometry(NamedTuple):
    """K's and V's dtype, shapes and strides, which can be hashed and hold no memory."""

    dtype: torch.dtype
    shapes: tuple[torch.Size, torch.Size]
    strides: tuple[tuple[int, ...], tuple[int, ...]]

    @classmethod
    def of(cls, k: torch.Tensor, v: torch.Tensor) -> "CacheGeometry":
        return cls(dtype=k.dtype, shapes=(k.shape, v.shape), strides=(k.stride(), v.stride()))

    def stand_ins(self) -> list[torch.Tensor]:
        """K and V as meta tensors."""
        layouts = zip(self.shapes, self.strides, strict=True)
        return [torch.empty_strided(*layout, dtype=self.dtype, device="meta") for layout in layouts]


def tensor(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    """Return `value`, or raise unless it is an ordinary tensor (on `device`, if one is given)."""
    if not isinstance(value, torch.Tensor):
        raise invalid(name, type(value).__name__, "a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise invalid(name, "a sparse or nested tensor", "a strided one")
    if device is not None and value.device != device:
        raise invalid(name, f"a tensor on {value.device}", f"one on {device}")
    return value


def cache_shape(
    k: torch.Tensor, v: torch.Tensor, kv: str, layout: str, names: tuple[str, str] = ("k", "v")
) -> CacheShape:
    """Read a cache's sizes, checking that K and V agree."""
    forms = _CACHE_SHAPES[layout if kv == "paged" else kv]
    for name, cache, form in zip(names, (k, v), forms, strict=True):
        if cache.ndim != form.count(",") + 1:
            where = f"the {layout} layout" if kv == "paged" else f"a {kv} batch"
            raise invalid(name, f"shape {tuple(cache.shape)}", f"{form} for {where}")
    if layout == "blocked":
        pages, heads, blocks, page_size, x = k.shape
        shape = CacheShape(pages, page_size, heads, blocks * x, v.shape[2])
        expected: tuple[int, ...] = (pages, heads, shape.value_dim, page_size)
    else:
        *lead, head_dim = k.shape
        pages, page_size, heads = (1, *lead) if kv == "ragged" else lead
        if layout == "HND":
            page_size, heads = heads, page_size
        shape = CacheShape(pages, page_size, heads, head_dim, v.shape[-1])
        expected = (*lead, shape.value_dim)
    if v.shape != expected:
        raise invalid(names[1], f"shape {tuple(v.shape)}", f"{expected}, to match {names[0]} {tuple(k.shape)}")
    if v.dtype != k.dtype:
        raise invalid(names[1], f"dtype {v.dtype}", f"{k.dtype}, as {names[0]} has")
    return shape


def check_qkv(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kv: str, layout: str) -> CacheShape:
    """Check q, k and v against each other."""
    device = tensor("q", q).device
    shape = cache_shape(tensor("k", k, device), tensor("v", v, device), kv, layout)
    if q.ndim not in (3, 4):
        raise invalid("q", f"shape {tuple(q.shape)}", "[tokens, Hq, D], or [B, n, Hq, D] for draft tokens")
    if q.dtype not in DTYPES:
        raise invalid("q", f"dtype {q.dtype}", "float16, bfloat16 or float32")
    if k.dtype != q.dtype and k.dtype not in FP8_DTYPES:
        hint = "; view FP8 bytes with .view(torch.float8_e4m3fn)" if k.dtype == torch.uint8 else ""
        raise invalid("k", f"dtype {k.dtype}", f"q's {q.dtype}, or an FP8 type{hint}")
    if q.shape[-1] != shape.head_dim:
        raise invalid("k", f"head size {shape.head_dim}", f"q's {q.shape[-1]}")
    if not shape.kv_heads or q.shape[-2] % shape.kv_heads:
        raise invalid("q", f"{q.shape[-2]} heads", f"a multiple of k's {shape.kv_heads}")
    if q.shape[:-2].numel() > MAX_TOKENS:
        raise invalid("q", f"{q.shape[:-2].numel():,} tokens", f"at most {MAX_TOKENS:,}")
    return shape


def check_against_spec(spec: Spec, device: torch.device, q: torch.Tensor, k: torch.Tensor, shape: CacheShape) -> None:
    """Check that tensors which passed `check_qkv` are those that a plan was made for."""
    tensor("q", q, device)
    for name, field, got in (
        ("q", "q_heads", q.shape[-2]),
        ("q", "head_dim", shape.head_dim),
        ("q", "dtype", q.dtype),
        ("k", "kv_heads", shape.kv_heads),
        ("k", "kv_dtype", k.dtype),
        ("k", "page_size", shape.page_size if spec.kv == "paged" else None),
        ("v", "value_dim", shape.value_dim),
    ):
        if got != getattr(spec, field):
            raise invalid(name, f"{field} {got}", f"the plan's {getattr(spec, field)}")


def out_shape(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[int, ...]:
    """The result's shape. Only the blocked layout has a K of five dimensions."""
    return (*q.shape[:-1], v.shape[2 if k.ndim == 5 else -1])


def check_out(name: str, out: object, shape: tuple[int, ...], like: torch.Tensor) -> None:
    """Check a tensor that will be written: its shape, `like`'s dtype and device, and that no element repeats."""
    out = tensor(name, out, like.device)
    if out.shape != shape or out.dtype != like.dtype:
        raise invalid(name, f"{tuple(out.shape)} {out.dtype}", f"{shape} {like.dtype}")
    if overlap.repeats(overlap.footprint(out)):
        raise invalid(name, f"strides {out.stride()}", "a tensor whose elements do not share memory")
    check_writable(name, out)


def check_writable(name: str, out: torch.Tensor) -> None:
    """torch forbids writing an inference tensor outside inference mode. No signature records this."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise invalid(name, "an inference tensor outside inference mode", "an ordinary one, or torch.inference_mode()")


def per_head(scale: Scale) -> bool:
    """Whether a checked scale is `[Hkv]`, for more than one KV head."""
    return isinstance(scale, torch.Tensor) and scale.numel() > 1


def check_scale(name: str, scale: object, device: torch.device, kv_heads: int) -> None:
    """Check `k_scale` or `v_scale`. A one-element tensor may also be on the host."""
    if isinstance(scale, torch.Tensor):
        single = tensor(name, scale).numel() == 1
        if not (single or scale.shape == (kv_heads,)) or scale.dtype not in _FLOATS:
            expected = f"a float, a one-element float tensor, or float [{kv_heads}] with one per KV head"
            raise invalid(name, f"{tuple(scale.shape)} {scale.dtype}", expected)
        if not (single and scale.is_cpu):
            tensor(name, scale, device)
        for value in scale.flatten().tolist() if scale.is_cpu else ():
            finite(name, value)
    elif scale is not None:
        finite(name, scale)


def check_extras(extras: Extras, q: torch.Tensor, kv_heads: int) -> None:
    heads = q.shape[-2]
    for name, value, ndims, also in (
        ("alibi_slopes", extras.alibi_slopes, (1, 2), f", or [B, {heads}] with a row per sequence"),
        ("sinks", extras.sinks, (1,), ""),
    ):
        if value is not None:
            tensor(name, value, q.device)
            if value.ndim not in ndims or value.shape[-1] != heads or value.dtype not in _FLOATS:
                raise invalid(name, f"{tuple(value.shape)} {value.dtype}", f"float [{heads}], one per query head{also}")
    check_scale("k_scale", extras.k_scale, q.device, kv_heads)
    check_scale("v_scale", extras.v_scale, q.device, kv_heads)


def aligned(x: torch.Tensor) -> bool:
    """Whether every row of `x` is dense, distinct and starts on a 16-byte boundary, as vendor kernels require."""
    *outer, last = x.stride()
    size = x.element_size()
    return last == 1 and not x.data_ptr() % 16 and all(stride and not stride * size % 16 for stride in outer)


def value_in_key(k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether V is a view of K's first columns, as in an absorbed MLA cache."""
    return k.data_ptr() == v.data_ptr() and k.stride() == v.stride() and v.shape[-1] <= k.shape[-1]


def signature(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, extras: Extras) -> tuple:
    """Everything about a call's tensors that its checks and its prepared launch depend on. On the hot path."""
    q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
    return (
        q.shape, q.stride(), q.dtype, q.device, q_at & 15,
        k.shape, k.stride(), k.dtype, k.device, k_at & 15,
        v.shape, v.stride(), v.dtype, v.device, v_at & 15, k_at == v_at,
        None if out is None else (out.shape, out.stride(), out.dtype, out.device, out.data_ptr() & 15),
        None if extras is NO_EXTRAS else (
            describe(extras[0]), describe(extras[1]), _describe_scale(extras[2]), _describe_scale(extras[3]),
        ),
    )  # fmt: skip


def describe(x: torch.Tensor | None) -> tuple | None:
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)


def _describe_scale(value: Scale) -> object:
    """A scale on the host counts as finite or not; the numbers themselves are left out."""
    if value is None:
        return None
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.ndim == 1 and value.numel() <= MAX_HEADS:
            return describe(value), all(map(fits_float32, value.tolist()))
        return describe(value), value.is_cpu and value.numel() == 1 and fits_float32(value.item())
    return type(value), fits_float32(value)
