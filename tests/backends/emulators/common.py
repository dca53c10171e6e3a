"""The arithmetic and the checks that the emulators share."""

import contextlib
import functools
import itertools
import types

import torch

HALF = (torch.float16, torch.bfloat16)
TILE = 128


class MemoryFault(RuntimeError):
    """The real kernel would read outside a tensor, or read its bytes as something else."""


@contextlib.contextmanager
def native():
    """For code that stands for a compiled kernel, which torch's default dtype, default device and autocast miss."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(before)


_libraries = {}


def operators(name, functions):
    """A namespace of real torch operators. Each schema's function gets the arguments as one object's attributes."""
    name = f"emulated_{name}"
    if name not in _libraries:
        library = _libraries[name] = torch.library.Library(name, "DEF")
        for schema, function in functions.items():
            operator = library.define(schema)
            library.impl(operator, functools.partial(_call, torch._C.parse_schema(schema).arguments, function), "CPU")
    return getattr(torch.ops, name)


def _call(arguments, function, *given):
    values = (*given, *(argument.default_value for argument in arguments[len(given) :]))
    return function(types.SimpleNamespace(**{a.name: value for a, value in zip(arguments, values, strict=True)}))


def check(condition, message):
    if not condition:
        raise RuntimeError(message)


def check_int32(**tensors):
    for name, x in tensors.items():
        check(isinstance(x, torch.Tensor) and x.dtype == torch.int32, f"{name} must have dtype int32")
        check(x.is_contiguous(), f"{name} must be contiguous")


def check_half(q, k, v):
    check(q.dtype in HALF, "only float16 and bfloat16 are supported")
    check(k.dtype == v.dtype == q.dtype, "query, key and value must have the same dtype")


def spans(offsets, rows):
    """The slices between running totals, which must stay inside `rows`."""
    pairs = list(itertools.pairwise(offsets))
    if offsets[0] != 0 or offsets[-1] > rows or any(a > b for a, b in pairs):
        raise MemoryFault(f"offsets {offsets} over {rows} rows")
    return [slice(a, b) for a, b in pairs]


def read_pages(cache, pages, count):
    """The first `count` tokens of `pages` in a `[pages, page, heads, D]` cache."""
    page_size = cache.shape[1]
    needed = -(-count // page_size)
    pages = pages[:needed].long()
    if len(pages) < needed or ((pages < 0) | (pages >= len(cache))).any():
        raise MemoryFault(f"{needed} pages needed of {pages.tolist()[:8]}, in a cache of {len(cache)}")
    return cache[pages].flatten(0, 1)[:count]


def raw(x, shape=None, strides=None):
    """What a kernel sees that takes `x` as a bare pointer, and assumes these strides or else dense ones."""
    shape = shape or x.shape
    try:
        return x.as_strided(shape, strides or torch.empty(shape, device="meta").stride())
    except RuntimeError as error:
        raise MemoryFault(str(error)) from None


@native()
def flash(q, k, v, kv_len, scale, left=None, right=None, adjust=None, empty=(0.0, -torch.inf)):
    """One sequence as a tiled kernel computes it: float32 scores, and probabilities rounded to the inputs' dtype.

    Query i sits at `i + kv_len - len(q)` and sees `left` keys before that and `right` after; None is no bound. Tiles
    left of every window are skipped. Any other row of `v`, those past `kv_len` included, is multiplied by a zero
    weight, so a NaN in it spreads. `adjust(scores, i, j)` edits `[Hq, queries, keys]` before the mask. Rows that see
    no key get the output and LSE in `empty`.
    """
    heads, kv_heads = q.shape[1], k.shape[1]
    out = torch.full((len(q), heads, v.shape[2]), empty[0], dtype=q.dtype)
    lse = torch.full((len(q), heads), empty[1])
    if not (len(q) and kv_len):
        return out, lse
    first = 0 if left is None else max(0, kv_len - len(q) - left) // TILE * TILE
    keys, values = k[first:].float().permute(1, 2, 0), v[first:].float().transpose(0, 1)
    j = torch.arange(first, len(k))
    for start in range(0, len(q), TILE):
        i = torch.arange(start, min(start + TILE, len(q)))
        queries = q[i].float().transpose(0, 1).reshape(kv_heads, -1, q.shape[2])
        scores = (queries @ keys).view(heads, len(i), -1) * scale
        if adjust:
            scores = adjust(scores, i[:, None], j)
        diagonal = i[:, None] + kv_len - len(q)
        seen = (j < kv_len).expand(len(i), -1)
        if left is not None:
            seen = seen & (j >= diagonal - left)
        if right is not None:
            seen = seen & (j <= diagonal + right)
        scores = torch.where(seen, scores, -torch.inf)
        peak = scores.amax(2, keepdim=True)
        weights = (scores - peak).exp()
        total = weights.sum(2, keepdim=True)
        mixed = weights.to(q.dtype).float().view(kv_heads, -1, len(j)) @ values
        live = seen.any(1)
        out[i[live]] = (mixed.view(heads, len(i), -1) / total).transpose(0, 1)[live].to(q.dtype)
        lse[i[live]] = (peak + total.log())[..., 0].T[live]
    return out, lse
