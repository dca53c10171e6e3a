"""What is particular to the `flash_attn_npu` adapter, against emulators. Nothing here runs on an Ascend NPU."""

import ast
import inspect
import os
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import attnhub
from attnhub.conformance.cases.inputs import build
from attnhub.testing import Case, check
from tests.backends.emulators.flash_attn_npu import FlashAttnNpu030, FlashAttnNpu3, FlashAttnNpuV3

PAGED, RAGGED = Case(page_size=128, return_lse=True), Case(kv="ragged", return_lse=True)
LONG_DECODE = Case(call="decode", page_size=128, kv_lens=(1100,))


@pytest.mark.parametrize("release", [FlashAttnNpuV3, FlashAttnNpu3], ids=lambda cls: cls.VERSION)
def test_the_lse_layout_is_known_when_its_shape_cannot_tell(machine, release):
    machine.with_flash_attn_npu(release)
    check("flash_attn_npu", PAGED.but(q_lens=(3, 1), q_heads=4))


@pytest.mark.parametrize(
    ("case", "releases"),
    [
        (LONG_DECODE.but(head_dim=256), (FlashAttnNpuV3, FlashAttnNpu3)),
        (LONG_DECODE.but(sliding_window=9), (FlashAttnNpu3,)),
        (LONG_DECODE.but(softcap=2.0), (FlashAttnNpu030, FlashAttnNpu3)),
        (RAGGED.but(head_dim=256), (FlashAttnNpu030, FlashAttnNpu3)),
    ],
    ids=["head size 256", "window", "softcap", "packed"],
)
@pytest.mark.parametrize("release", [FlashAttnNpuV3, FlashAttnNpu030, FlashAttnNpu3], ids=lambda cls: cls.VERSION)
def test_each_release_is_refused_what_it_lacks_or_gets_wrong(machine, release, case, releases):
    machine.with_flash_attn_npu(release)
    if release in releases:
        check("flash_attn_npu", case)
    else:
        with pytest.raises(attnhub.Unsupported):
            check("flash_attn_npu", case)


@pytest.mark.parametrize("window", [None, 20])
def test_a_replay_of_the_captured_decode_follows_the_next_step(machine, window):
    library = machine.with_flash_attn_npu(FlashAttnNpu3)
    replay, calls = library.flash_attn_with_kvcache, machine.spy(library, "flash_attn_with_kvcache")
    case = LONG_DECODE.but(kv_lens=(300, 7, 129), sliding_window=window, softcap=2.0)
    x = build(case, torch.device("cpu"))
    plan = attnhub.Plan(case.spec, max_seqs=4, max_tokens=4, max_kv_len=512, cuda_graph=True)
    plan.update(attnhub.Batch.paged(kv_lens=[1], page_table=[[1]]))
    plan.run(x.q, x.k, x.v)
    args, keywords = calls[-1]
    plan.update(x.batch())
    assert torch.equal(replay(*args, **keywords).view_as(x.q), x.attend("flash_attn_npu"))


def test_a_graph_plan_needs_a_release_that_can_be_captured(machine):
    machine.with_flash_attn_npu(FlashAttnNpu030)
    spec = replace(LONG_DECODE.spec, backend="flash_attn_npu")
    with pytest.raises(attnhub.Unsupported, match="graph replay"):
        attnhub.Plan(spec, max_seqs=4, max_tokens=4, max_kv_len=512, cuda_graph=True)


@pytest.mark.parametrize(
    ("release", "functions"),
    [
        (FlashAttnNpuV3, ["flash_attn_with_kvcache"]),
        (FlashAttnNpu030, ["flash_attn_with_kvcache", "flash_attn_varlen_func"]),
        (FlashAttnNpu3, ["flash_attn_with_kvcache", "flash_attn_varlen_func", "get_scheduler_metadata"]),
    ],
    ids=["0.1.1", "0.3.0", "0.4.2.post1"],
)
def test_the_emulated_parameters_are_the_releases(release, functions):
    name = f"flash_attn_npu-{release.VERSION}"
    if not (path := Path(os.environ.get("VENDOR_PACKAGES", ""), f"{name}.tar.gz")).exists():
        pytest.skip(f"set VENDOR_PACKAGES to a folder that holds {path.name}")
    with tarfile.open(path) as archive:
        (file,) = (x for x in archive if x.name.startswith(f"{name}/{release.MODULE}/") and "interface.py" in x.name)
        source = ast.parse(archive.extractfile(file).read())
    real = {node.name: node.args for node in source.body if isinstance(node, ast.FunctionDef)}
    for function in functions:
        names, defaults = [each.arg for each in real[function].args], list(map(ast.unparse, real[function].defaults))
        wanted = list(zip(names, [None] * (len(names) - len(defaults)) + defaults, strict=True))
        if (release, function) == (FlashAttnNpu030, "flash_attn_varlen_func"):
            assert wanted.pop() == ("scheduler_metadata", "None")  # Only this release has it.
        emulated = inspect.signature(getattr(release(), function)).parameters.values()
        assert [(x.name, None if x.default is x.empty else repr(x.default)) for x in emulated] == wanted
