"""Whole prompts on the CPU, each in one call of the fused kernel under its own causal mask."""

import torch

from attnhub.backends.torch import fused
from attnhub.backends.torch.layer import LayerArgs, by_head, for_reuse, read_kv
from attnhub.backends.torch.schedule import Schedule, SubBatch
from attnhub.backends.torch.workspace import BUFFERS
from attnhub.core.spec import Spec

# The kernel skips masked keys only in blocks of 512, so between these lengths it computes most of the masked half, and
# Q tiles are faster. A shorter prompt is too little work to tile, and a longer one has enough blocks to skip.
_SHORT, _LONG = 272, 768
# From this `group * head_dim`, Q tiles also win on long prompts: they read K and V once for all heads of a group.
_PACK_GQA = 256


def fits(spec: Spec) -> bool:
    """Whether the spec's mask is the kernel's causal one, and V is as wide as K."""
    mask = spec.mask
    if spec.key_ranges or spec.tree_mask:
        return False
    return mask.is_window and not mask.hides_past and mask.end_key(0) == 1 and spec.value_dim == spec.head_dim


def takes(spec: Spec, sub: SubBatch) -> bool:
    """Whether a sub-batch is made of whole prompts, at a length where Q tiles would be no faster."""
    if not 1 < sub.queries == sub.keys or sub.padding is not None:
        return False
    return sub.keys < _SHORT or (sub.keys >= _LONG and spec.group * spec.head_dim < _PACK_GQA)


def run(kernel: fused.CpuKernel, spec: Spec, schedule: Schedule, sub: SubBatch, args: LayerArgs) -> bool:
    """Returns False, with nothing written, if the kernel's result is not valid."""
    q, (k, v) = by_head(args.q, sub), read_kv(schedule, sub, args, 0, sub.width)
    if spec.batch_invariant:  # A product's rounding may depend on its operands' alignment.
        q = BUFFERS.q.copy(q)
    if sub.keys >= _LONG:
        k, v = for_reuse(k, v)
    out, lse = fused.attend_causal(kernel, q, k, v, float(args.scale))
    if not fused.is_valid(lse, q.dtype):
        return False
    by_head(args.out, sub).copy_(out)
    if args.lse is not None:
        by_head(args.lse, sub).copy_(lse)
    return True


def run_packed(kernel: fused.CpuKernel, subs: list[SubBatch], args: LayerArgs) -> set[int]:
    """Run the short prompts that are read in place from ragged K and V, with the fewest operator calls for each.

    Returns the indices of the sub-batches that are done.
    """
    short = [i for i, sub in enumerate(subs) if sub.page == 0 and 1 < sub.queries == sub.keys < _SHORT]
    if not short or not args.q.stride(2) == args.k.view.stride(3) == args.v.view.stride(3) == 1:
        return set()
    q, k, v, out = (x.transpose(1, 2) for x in (args.q[None], args.k.view, args.v.view, args.out[None]))
    scale, lses = float(args.scale), []
    for i in short:
        tokens, row, start = subs[i].keys, subs[i].row, subs[i].start
        qkv = (q.narrow(2, row, tokens), k.narrow(2, start, tokens), v.narrow(2, start, tokens))
        result, lse = kernel(*qkv, is_causal=True, scale=scale)
        out.narrow(2, row, tokens).copy_(result)
        lses.append(lse)
        if args.lse is not None:
            args.lse[row : row + tokens] = lse[0].T
    return set(short) if fused.is_valid(torch.cat(lses, 2), q.dtype) else set()
