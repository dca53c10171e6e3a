"""The table of options: it is complete, it fails closed, and what is derived from it keeps saved files valid."""

import copy
import dataclasses
import inspect
import pickle

import pytest
import torch

import attnhub
from attnhub.core import hardware
from attnhub.core.spec import KEYWORDS, OPTIONS, SHAPES
from attnhub.core.support import Refusal
from attnhub.dispatch import registry, select, timings, verdicts
from attnhub.kernels.attention.config import can_share_prefix

SHAPE = {"q_heads": 4, "kv_heads": 2, "head_dim": 128, "dtype": torch.bfloat16, "page_size": 128}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extended(attnhub.Spec):
    """`Spec` as it would be had someone added a field and nothing else."""

    dilation: int = 1


def test_every_field_is_a_shape_or_an_option():
    assert sorted(field.name for field in dataclasses.fields(attnhub.Spec)) == sorted([*SHAPES, *OPTIONS])


@pytest.mark.parametrize("call", [attnhub.prefill, attnhub.decode])
def test_each_keyword_reaches_the_field_of_its_name(call, monkeypatch):
    seen = []
    monkeypatch.setattr("attnhub.api.attention._attend", lambda *arguments: seen.append(arguments[-1]))
    call(None, None, None, None, **{name: name for name in KEYWORDS})
    assert seen == [KEYWORDS]
    defaults = inspect.signature(call).parameters
    assert all(defaults[name].default == getattr(attnhub.Spec, name) for name in KEYWORDS)


@pytest.mark.parametrize("name", registry.backends())
def test_no_backend_takes_a_field_that_it_has_not_listed(name):
    cls, taken = registry.backends()[name], 0
    mla = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "page_size": 64, "max_q_len": 1}
    for on in map(hardware.target, ("cpu", "sm80", "sm90", "gfx942", "ascend910b")):
        for shape in (SHAPE, SHAPE | {"max_q_len": 1}, SHAPE | {"kv": "ragged", "page_size": None}, SHAPE | mla):
            usage = select.default_usage(Extended(**shape), on)
            if isinstance(cls.supports(Extended(**shape), on, usage), attnhub.Support):
                taken += 1
                refusal = cls.supports(Extended(**shape, dilation=2), on, usage)
                assert isinstance(refusal, Refusal) and "does not support dilation" in refusal.reason
    assert taken


def test_a_plan_and_the_prefix_path_refuse_it_too():
    assert attnhub.Plan(Extended(**SHAPE), "cpu").backend == "torch" and can_share_prefix(Extended(**SHAPE))
    with pytest.raises(attnhub.Unsupported, match="torch: does not support dilation"):
        attnhub.Plan(Extended(**SHAPE, dilation=2), "cpu")
    assert not can_share_prefix(Extended(**SHAPE, dilation=2))


def test_keys_in_files_of_format_1_still_match():
    row = attnhub.Support(platforms=("cpu",), kv=("paged",), head_dims=(32,), needs=("host_lens",))
    options = {"sliding_window": 64, "softcap": 30.0, "sinks": True, "alibi": True, "max_q_len": 1, "k_scale": 0.5}
    spec = attnhub.Spec(**SHAPE | {"head_dim": 32, "page_size": 16}, **options)
    assert verdicts.identity(spec, select.default_usage(spec, hardware.target("cpu")), row) == "spec 1dda50ffa5804111"
    layer = "group 2, head 32/32, bfloat16, bfloat16, paged NHD 16, window 63 0, softcap tanh, alibi, sinks"
    assert timings.layer_key(spec) == layer


def test_a_spec_survives_copying_and_pickling_without_its_hash():
    spec = attnhub.Spec(**SHAPE, softcap=2.0)
    table, saved = {spec: 1}, pickle.dumps(spec, 0)
    assert b"_hash" not in saved
    for other in (copy.copy(spec), pickle.loads(saved), pickle.loads(saved.replace(b"core.spec", b"spec"))):
        assert other in table and attnhub.Spec(**vars(other)) == spec
