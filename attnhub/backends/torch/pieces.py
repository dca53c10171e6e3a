"""Attention from a tile of queries to a chunk of keys, with its LSE.

The query heads of one KV head are folded into the rows, so K and V are read once: q is `[n, Hkv, queries * group, D]`,
and k and v are `[n, Hkv, keys, D]`.
"""

import functools
from typing import NamedTuple

import torch

from attnhub.spec import Spec

Partial = tuple[torch.Tensor, torch.Tensor]

# Finite, so that a row which sees none of a chunk gets a finite output and no weight. With -inf, torch's CPU kernel
# reports an LSE of 0 for it.
_HIDDEN = -1e30

_flash = torch._scaled_dot_product_flash_attention_for_cpu


class Alibi(NamedTuple):
    """Distances count from `origin`, where a row's bias peaks, so that far keys keep float32's precision."""

    slopes: torch.Tensor  # `[Hkv, 1, group, 1]`
    origin: torch.Tensor  # `[n, Hkv, queries, group, 1]`


class Piece(NamedTuple):
    """Where a tile and a chunk lie. `shift` is the last query's position less the last key's."""

    queries: int
    keys: int
    shift: int
    window: tuple[int, int]  # The spec's, with -1 for a side that hides nothing here.
    padding: torch.Tensor | None  # `[n, 1]`: keys at the chunk's left that belong to no sequence.


def _distances(queries: int, keys: int, shift: int, device: torch.device) -> torch.Tensor:
    """`p - j` as `[queries, 1, keys]`."""
    last = shift + keys
    positions = torch.arange(last - queries, last, dtype=torch.int32, device=device)
    return positions[:, None, None] - torch.arange(keys, dtype=torch.int32, device=device)


def _outside(distances: torch.Tensor, window: tuple[int, int]) -> torch.Tensor:
    left, right = window
    if left < 0 or right < 0:
        return distances > left if right < 0 else distances < -right
    return (distances > left) | (distances < -right)


def _padded(padding: torch.Tensor, keys: int) -> torch.Tensor:
    return (torch.arange(keys, device=padding.device) < padding).view(-1, 1, 1, keys)


def padding_mask(padding: torch.Tensor, keys: int) -> torch.Tensor:
    return _additive(_padded(padding, keys))


@functools.lru_cache(maxsize=8)
def _mask(queries: int, keys: int, shift: int, window: tuple[int, int], group: int) -> torch.Tensor:
    """An additive mask, whose bottom right corner serves any smaller piece."""
    hidden = _outside(_distances(queries, keys, shift, torch.device("cpu")), window)
    return _additive(hidden.expand(-1, group, -1)).flatten(0, 1)


def _additive(hidden: torch.Tensor) -> torch.Tensor:
    return hidden.to(torch.float32, memory_format=torch.contiguous_format).mul_(_HIDDEN)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def fused(spec: Spec, piece: Piece, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> Partial:
    """Through torch's CPU FlashAttention, which has no softcap and wants V as wide as K."""
    mask = None
    if piece.window != (-1, -1):
        mask = _mask(_power_of_two(piece.queries), _power_of_two(piece.keys), piece.shift, piece.window, spec.group)
        mask = mask[-q.shape[2] :, -piece.keys :]
    if piece.padding is not None:
        padded = padding_mask(piece.padding, piece.keys)
        mask = padded if mask is None else mask.minimum(padded)
    spare = spec.head_dim - spec.value_dim
    out, lse = flash(q, k, torch.nn.functional.pad(v, (0, spare)) if spare else v, mask, scale)
    if spare:
        out = out[..., :-spare]
    if lost_nan(lse):
        plain_out, plain_lse = plain(spec, piece, q, k, v, scale, None)
        out, lse = out.where(lse[..., None] != 0, plain_out.to(out.dtype)), lse.where(lse != 0, plain_lse)
    return out, lse


def flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float) -> Partial:
    if q.shape[2] == 1 and q.dtype != torch.float32:  # Its 16-bit product is faster with two rows than with one.
        out, lse = flash(torch.cat([q, q], 2), k, v, mask, scale)
        return out[:, :, :1], lse[:, :, :1]
    return _flash(_dense(q), _dense(k), _dense(v), attn_mask=mask, scale=scale)


def prompt(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> Partial | None:
    """Causal attention for whole prompts, all `[n, H, tokens, D]` with nothing folded; None if it cannot be trusted."""
    out, lse = _flash(_dense(q), _dense(k), _dense(v), is_causal=True, scale=scale)
    return None if lost_nan(lse) else (out, lse)


def packed_prompts(
    tensors: list[torch.Tensor], places: list[tuple[int, int, int]], lse: torch.Tensor | None, scale: float
) -> bool:
    """`prompt` for many that lie in place, with no call that can be spared. Says whether the results can be trusted.

    `tensors` are q, k, v and the output, as `[1, H, rows, D]`. A place is a prompt's length, q's row and k's row.
    """
    q, k, v, out = tensors
    found = []
    for tokens, row, start in places:
        own = (q.narrow(2, row, tokens), k.narrow(2, start, tokens), v.narrow(2, start, tokens))
        result, own_lse = _flash(*own, is_causal=True, scale=scale)
        out.narrow(2, row, tokens).copy_(result)
        found.append(own_lse)
        if lse is not None:
            lse[row : row + tokens] = own_lse[0].T
    return not lost_nan(torch.cat(found, 2))


def _dense(x: torch.Tensor) -> torch.Tensor:
    """The fused kernel assumes a last stride of 1, unchecked."""
    return x if x.stride(3) == 1 else x.contiguous()


def lost_nan(lse: torch.Tensor) -> bool:
    """With under one vector of keys, the fused kernel takes a row of NaN for a masked one and gives 0 (torch 2.13)."""
    return not lse.numpy().all()


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` at float32 accuracy, whatever autocast and TF32 are set to."""
    if a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return (a.double() @ b.double()).float()
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out=out.flatten(0, 1))
    return out


def plain(
    spec: Spec,
    piece: Piece,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | torch.Tensor,
    alibi: Alibi | None,
) -> Partial:
    """Through two matrix products in float32: every option, on any device."""
    q, k, v = (x.to(torch.float32, memory_format=torch.contiguous_format) for x in (q, k, v))
    cap = spec.softcap
    scores = _product(q, k.mT).mul_(scale / cap if cap else scale)
    if cap:
        (scores.tanh_() if spec.softcap_fn == "tanh" else scores.div_(scores.abs().add_(1))).mul_(cap)
    masked = piece.window != (-1, -1)
    if alibi or masked:
        by_query = scores.unflatten(2, (piece.queries, spec.group))
        distances = _distances(piece.queries, piece.keys, piece.shift, q.device)
        if alibi:
            by_query.addcmul_((alibi.origin - distances.abs()).float(), alibi.slopes)
        if masked:
            by_query.masked_fill_(_outside(distances, piece.window), _HIDDEN)
    if piece.padding is not None:
        scores.masked_fill_(_padded(piece.padding, piece.keys), _HIDDEN)
    peak = scores.amax(-1, keepdim=True)
    total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
    return _product(scores, v).div_(total), total.log_().add_(peak)[..., 0]
