"""`sparse` on the torch backend, and variants of it that each have one fault."""

import dataclasses
import functools

import torch

import attnhub
from attnhub.backends.torch import sparse
from attnhub.core.hardware import PLATFORMS


class Honest(attnhub.Backend):
    name = "honest_sparse"
    rank = 500
    rows = (attnhub.Support(platforms=PLATFORMS, kv=("ragged",), head_dims=(16,)),)
    _sparse_rows = (sparse.ROW,)
    attend = staticmethod(sparse.run)

    @classmethod
    def _bind_sparse(cls, spec, *arguments):
        return functools.partial(cls.attend, spec)


WRONG = {}


def wrong(attend):
    name = attend.__name__
    WRONG[name] = type(name, (Honest,), {"name": name, "attend": staticmethod(attend)})
    return attend


def wrong_lists(change):
    """`change` takes the indices and the whole `Chosen`, and returns other indices."""

    @functools.wraps(change)
    def attend(spec, q, k, v, out, extras, chosen):
        return sparse.run(spec, q, k, v, out, extras, chosen._replace(indices=change(chosen.indices, chosen)))

    return wrong(attend)


def columns(indices):
    return torch.arange(indices.shape[-1], device=indices.device)


@wrong_lists
def skips_only_minus_one(indices, chosen):
    return indices.where(indices >= -1, 0)


@wrong_lists
def stops_at_the_first_negative(indices, chosen):
    return indices.where((indices < 0).cumsum(-1) == 0, -1)


@wrong_lists
def gives_up_after_an_empty_tile(indices, chosen):
    return indices.where((indices[..., :64] >= 0).any(-1, keepdim=True), -1)


@wrong_lists
def drops_the_part_filled_tile(indices, chosen):
    return indices[..., : indices.shape[-1] // 64 * 64 or None]


@wrong_lists
def reads_2048_entries(indices, chosen):
    return indices[..., :2048]


@wrong_lists
def counts_a_repeat_once(indices, chosen):
    ordered, order = indices.sort(stable=True)
    repeat = torch.nn.functional.pad(ordered[..., 1:] == ordered[..., :-1], (1, 0))
    return indices.scatter(-1, order, ordered.masked_fill(repeat, -1))


@wrong_lists
def truncates_to_32_bits(indices, chosen):
    return indices.int()


@wrong_lists
def uses_the_first_heads_list(indices, chosen):
    return indices[:, :1]


@wrong_lists
def wraps_a_blocks_first_key(indices, chosen):
    return indices * chosen.block_size // chosen.block_size


@wrong_lists
def takes_a_large_count_for_none(indices, chosen):
    counts = chosen.counts
    return indices if counts is None else indices.where(counts[:, None, None] <= indices.shape[-1], -1)


@wrong
def ignores_counts(spec, q, k, v, out, extras, chosen):
    return sparse.run(spec, q, k, v, out, extras, chosen._replace(counts=None))


@wrong
def takes_counts_as_unsigned(spec, q, k, v, out, extras, chosen):
    counts = None if chosen.counts is None else chosen.counts.where(chosen.counts >= 0, 2**30)
    return sparse.run(spec, q, k, v, out, extras, chosen._replace(counts=counts))


@wrong
def sees_one_key_ahead(spec, q, k, v, out, extras, chosen):
    if step := chosen.step:
        ahead = attnhub.Step(step.meta, step.spec, step.device, step.capacity, step.queries)
        ahead.kv_lens = step.kv_lens + 1
        chosen = chosen._replace(step=ahead)
    return sparse.run(spec, q, k, v, out, extras, chosen)


@wrong
def multiplies_a_skipped_row_by_zero(spec, q, k, v, out, extras, chosen):
    out, lse = sparse.run(spec, q, k, v, out, extras, chosen)
    skips = (chosen.indices < 0).flatten(1).any(1)
    return out.add_((0 * v[(0,) * v.ndim].float()).where(skips, 0)[:, None, None]), lse


@wrong
def divides_by_zero_for_no_key(spec, q, k, v, out, extras, chosen):
    out, lse = sparse.run(spec, q, k, v, out, extras, chosen)
    return out.masked_fill_((out == 0).all(-1, keepdim=True), torch.nan), lse


@wrong
def drops_sinks(spec, q, k, v, out, extras, chosen):
    return sparse.run(spec, q, k, v, out, extras._replace(sinks=None), chosen)


@wrong
def drops_the_softcap(spec, *arguments):
    return sparse.run(dataclasses.replace(spec, softcap=None), *arguments)


@wrong
def uses_the_first_heads_scale(spec, q, k, v, out, extras, chosen):
    v_scale = extras.v_scale[:1] if isinstance(extras.v_scale, torch.Tensor) else extras.v_scale
    return sparse.run(spec, q, k, v, out, extras._replace(v_scale=v_scale), chosen)


@wrong
def gives_the_lse_in_base_2(*arguments):
    out, lse = sparse.run(*arguments)
    return out, None if lse is None else lse * 1.4427


@wrong
def joins_splits_by_rounded_lses(spec, q, k, v, out, extras, chosen):
    """Right until the LSE is too large to hold the logarithm of the number of keys."""
    if extras.sinks is not None:
        return sparse.run(spec, q, k, v, out, extras, chosen)
    first, parts = columns(chosen.indices) < 64, []
    for kept in (first, ~first):
        lists = chosen._replace(indices=chosen.indices.where(kept, -1))
        parts += sparse.run(dataclasses.replace(spec, return_lse=True), q, k, v, out.clone(), extras, lists)
    merged, lse = attnhub.merge(*parts, backend="reference")
    return out.copy_(merged), lse


class KeepsTheFirstLists(Honest):
    """As a plan made on the host would be at a graph's replay."""

    name = "keeps_the_first_lists"

    @classmethod
    def _bind_sparse(cls, spec, q, k, v, out, extras, chosen):
        seen = {}

        def run(q, k, v, out, extras, chosen):
            _, indices = seen.setdefault(chosen.indices.data_ptr(), (chosen.indices, chosen.indices.clone()))
            return sparse.run(spec, q, k, v, out, extras, chosen._replace(indices=indices))

        return run


WRONG[KeepsTheFirstLists.name] = KeepsTheFirstLists
