"""The default run catches one fault planted in `key_ranges`, `tree_mask`, scales per KV head or slopes per sequence."""

import dataclasses

import numpy as np
import pytest
import torch

from attnhub import testing
from attnhub.backends.reference import ReferenceBackend
from attnhub.conformance.cases.inputs import build
from attnhub.conformance.run import execute
from attnhub.core.step import Step, offsets

CPU = torch.device("cpu")
# By name: the backend, and the kind of fault under which the suite must report it.
WRONG = {}
_NEEDED = {
    "key_ranges": ("key_ranges",),
    "tree_mask": ("tree_mask",),
    "head_scales": ("tensor_scales", "float_scales", "head_scales"),
    "sequence_slopes": ("alibi", "sequence_slopes", "lse"),
}


def wrong(name, kind, feature, *more, kv="paged"):
    """The backend declares little but `feature`, as the default run must catch it even so."""

    def plant(cls):
        sizes = {"head_dims": (16, 64) if kv == "ragged" else (16,), "groups": (2,), "dtypes": (torch.bfloat16,)}
        row = dataclasses.replace(ReferenceBackend.rows[0], kv=(kv,), layouts=("NHD",), value_dims=None, **sizes)
        row = dataclasses.replace(row, fp8=(torch.float8_e4m3fn,), features=("causal", *_NEEDED[feature], *more))
        cls.name, cls.rows, WRONG[name] = name, (row,), (cls, kind)
        return cls

    return plant


class Changed(ReferenceBackend):
    """Changes each mask before the oracle sees it."""

    rank, trusted, cache_ops = 500, False, ()

    def change(self, mask, step):
        return mask

    def update(self, step):
        step = step.live
        masks = {name: self.change(step.meta.read(name), step) for name in step.meta.masks}
        meta = dataclasses.replace(step.meta, indices=step.meta.indices | masks, _read={})
        self.step = Step(meta, step.spec, step.device, step.capacity, step.queries)


@wrong("range_one_short", "mask", "key_ranges")
class RangeOneShort(Changed):
    def change(self, mask, step):
        return mask - [0, 1]


@wrong("assumes_ordered_ranges", "mask", "key_ranges")
class AssumesOrder(Changed):
    """As if a tile's keys started where its first query's do."""

    def change(self, mask, step):
        first = np.repeat(offsets(step.host_q_lens)[:-1], step.host_q_lens)
        return np.stack([np.maximum(mask[: len(first), 0], mask[first, 0]), mask[: len(first), 1]], 1)


@wrong("reads_left_padding", "unused", "key_ranges", kv="ragged")
class ReadsLeftPadding(Changed):
    def _rows(self, cache, b, keys):
        rows = super()._rows(cache, b, keys)
        return rows + 0 * super()._rows(cache, b, range(keys.start)).float().sum() if self.spec.key_ranges else rows


@wrong("drops_the_sign_bit", "mask", "tree_mask")
class DropsSignBit(Changed):
    def change(self, mask, step):
        return mask & (2**63 - 1)


@wrong("freezes_the_tree", "graph", "tree_mask", "cuda_graph")
class FreezesTree(Changed):
    first = None

    def change(self, mask, step):
        self.first = mask if self.first is None or not self.capacity else self.first
        return np.resize(self.first, mask.shape)


def _first_head(call):
    scales = {name: x[:1] for name in ("k_scale", "v_scale") if isinstance(x := getattr(call, name), torch.Tensor)}
    return call._replace(**scales)


@wrong("scales_as_the_first_head", "option", "head_scales")
class ScalesAsFirstHead(Changed):
    def run(self, q, k, v, out, extras):
        return super().run(q, k, v, out, _first_head(extras))


@wrong("writes_with_the_first_heads_scale", "writes", "head_scales")
class WritesAsFirstHead(Changed):
    cache_ops = ("write_kv",)

    @classmethod
    def bind_cache_op(cls, op, call):
        run = super().bind_cache_op(op, call)
        return lambda call: run(_first_head(call))


@wrong("slopes_of_the_first_sequence", "option", "sequence_slopes")
class SlopesOfFirstSequence(Changed):
    def run(self, q, k, v, out, extras):
        slopes = extras.alibi_slopes
        first = slopes[0] if slopes is not None and slopes.ndim == 2 else slopes
        return super().run(q, k, v, out, extras._replace(alibi_slopes=first))


@pytest.mark.parametrize("name", WRONG)
def test_the_default_run_catches(register, name):
    cls, kind = WRONG[name]
    register(cls, type("Faultless", (Changed,), {"name": "faultless", "rows": cls.rows, "cache_ops": cls.cache_ops}))
    cases = [case for case in testing.cases(name, CPU) if case.kind == kind and uses_one(case)]
    caught = next(case for case in cases if execute.run(name, case, CPU)[0].status == "failed")
    with pytest.raises(AssertionError, match=r"scores|NaN"):
        testing.check(name, caught, CPU)
    testing.check("faultless", caught, CPU)


def uses_one(case):
    return "heads" in getattr(case, "scales", "") or _NEEDED.keys() & case.traits[0]


def test_keys_and_pages_outside_the_ranges_are_poison():
    inputs = build(testing.Case(q_lens=(40,), kv_lens=(300,), key_ranges=True, causal=False), CPU)
    start, end = inputs.metadata["key_ranges"].clip(0, 300).T
    first, last = start[start < end].min(), end[start < end].max()
    assert 100 <= first < last <= 280
    assert (~inputs.k.isnan().any(-1).any(-1)).sum() == last - first
    pages = inputs.metadata["page_table"][0]
    assert ((pages > 0) & (pages < len(inputs.k))).nonzero()[0].tolist() == list(range(first // 16, -(-last // 16)))
