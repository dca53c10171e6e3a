"""The kernels compile, and fit in shared memory, on every target. No GPU is needed, and nothing is run.

`scripts/test-tritons` runs this, and again for sm90 under other Triton releases.
"""

import json
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace as Namespace

import pytest
import torch
import triton
from triton.backends.nvidia import driver

from attnhub.core import hardware
from attnhub.core.tensors import NO_EXTRAS
from attnhub.kernels import compat
from attnhub.kernels.attention import table
from attnhub.kernels.attention.variant import Variant, params_of
from attnhub.kernels.launch import described
from attnhub.testing import Case

# Bytes a CTA may use, from the vendors' architecture guides.
SHARED_MEMORY = {"sm80": 163 << 10, "sm90": 227 << 10, "sm100": 227 << 10, "gfx942": 64 << 10, "gfx950": 160 << 10}
GLUON = ("usual prefill", "tma prefill", "fp8 drafts decode", "invariant 64 prefill", "512 prefill", "mla decode")
SPARSE = {"sparse": "sm90_sparse", "sparse fp8": "sm90_sparse", "sparse 128": "sm90_wide_sparse"}


def python(*arguments):
    """Run Python with Triton's compiler in place of its interpreter."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.compiles_all
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_kernels_compile_and_fit(arch):
    done = python("-m", "tests.kernels.attention.compile_for", arch)
    kernels = json.loads(done.stdout)
    assert "Warning" not in done.stderr
    assert len(kernels) == 9 + 8 * (arch == "sm90")
    assert all(0 < kernel["shared"] <= SHARED_MEMORY[arch] for kernel in kernels.values()), kernels
    for types_ in (each for kernel in kernels.values() for each in kernel.get("types", ())):
        assert {types_[name] for name in ("lse", "split_acc", "split_stats")} == {"*fp32"}
        assert types_["out"] == types_["q"]
    assert kernels["usual prefill"]["kernel"] == ("sm90_prefill" if arch == "sm90" else "portable_prefill")
    if arch == "sm90":  # Shared tiles use the warpgroup's tensor cores, and still leave room for two CTAs.
        assert kernels["usual decode"]["wgmma"] and kernels["usual decode"]["shared"] <= 113 << 10
        assert {kernels[name]["kernel"] for name in GLUON} == {each.name for each in table.KERNELS if each.refusal}
        assert all(len(kernels[name]["barriers"]) >= 8 and all(kernels[name]["barriers"]) for name in GLUON), kernels
        check_machine_code(kernels)
        assert {name: kernels[name]["kernel"] for name in SPARSE} == SPARSE and all(kernels["sparse 128"]["barriers"])
        assert all(kernels[name]["products per wait"] >= 16 for name in SPARSE)
        assert kernels["sparse"]["shared"] <= 113 << 10 and kernels["sparse"]["spills"] == 0  # Two CTAs take turns.


RDNA_SPILLS = """
import re, torch
from attnhub import Spec
from attnhub.kernels import launch
from attnhub.kernels.attention import table
from attnhub.kernels.attention.variant import Variant
from tests.kernels.attention.compile_for import USUAL, operands
spec, target = Spec(**USUAL), launch.described("gfx1100")._replace(shared_memory=64 << 10)
variant = Variant.of(spec, *operands(spec))
for phase in ("prefill", "decode"):
    built = table.build(table.choose(phase, spec, variant, target).kernel, spec, variant, target)
    print(re.search(r"vgpr_spill_count: +([0-9]+)", built.attend.binary.asm["amdgcn"])[1])
"""


@pytest.mark.compiles_all
def test_the_usual_tiles_spill_nothing_on_gfx1100():
    assert python("-c", RDNA_SPILLS).stdout.split() == ["0", "0"]


def check_machine_code(kernels):
    """The compiler can undo each of these, which costs speed while every answer stays right."""
    for name in GLUON:
        code = kernels[name]
        assert code["16-bit stores"] == 0 and code["products per wait"] >= 4, name
        assert set(code["before arrivals"]) in ({"bar.sync"}, {"barrier.sync"}, {"bar.sync", "barrier.sync"}), name
    assert kernels["512 prefill"]["spills between products"] == 0
    for code in (kernels[name] for name in GLUON[:3]):
        assert code["LDL"] == [0, 0]
        assert [count >= 64 for count in code["MUFU.EX2"] + code["FFMA"]] == [True] * 4


CACHE_KEYS = """
from attnhub.kernels import compat, launch
from attnhub.kernels.attention import prefixes, program
for digest in "aab":
    compat._source_digest = lambda: digest
    launch._start.cache_clear()
    print(program.start_prefix_finder.__wrapped__(launch.described("sm90")).result().binary.hash)
    prefixes.find_prefixes.hash = None  # Triton hashes it again, this time after the functions that it calls.
"""


def test_an_sm90_kernels_cache_key_follows_its_sources_and_not_what_was_compiled_before():
    first, again, other = python("-c", CACHE_KEYS).stdout.split()
    assert first == again != other


BROKEN_GLUON = """
import json, warnings, torch, attnhub
from triton.experimental.gluon import language
from triton.experimental.gluon.language._core import builtin
from attnhub.core import hardware
from attnhub.cli import main

@builtin
def gone(*args, _semantic=None, **keywords):
    raise RuntimeError("this release has no such call")

language.inline_asm_elementwise = gone
hardware.detect = lambda device: hardware.Hardware("cuda", "sm90", "simulated H100")
spec = attnhub.Spec(q_heads=6, kv_heads=2, head_dim=64, dtype=torch.bfloat16, kv="ragged", backend="triton")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    explained = [str(attnhub.explain(each, "cpu")) for each in (spec, type(spec)(**vars(spec) | {"scale": 0.5}))]
print(json.dumps({"explained": explained, "warnings": [str(each.message) for each in caught]}))
main(["info", "--backend", "triton", "--device", "cpu", "--json"])
"""


def test_on_sm90_a_kernel_that_does_not_build_is_reported_with_its_root_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    first, info = python("-c", BROKEN_GLUON).stdout.split("\n", 1)
    found, cause = json.loads(first), "RuntimeError: this release has no such call"
    assert len(found["warnings"]) == 1
    for text in (*found["warnings"], *found["explained"], *json.loads(info)["backends"][0]["caveats"][:1]):
        assert cause in text and "sm90_prefill" in text and f"Triton {compat.VERSION}" in text
    assert all("named: portable_prefill" in text for text in found["explained"]) and cause in info


@pytest.fixture
def recorded(monkeypatch):
    """A kernel with the installed release's `CudaLauncher`, and the calls to its C function, which is replaced."""
    calls, launcher = [], object.__new__(driver.CudaLauncher)
    vars(launcher).update(launch=lambda *args: calls.append(args), launch_cooperative_grid=False, launch_pdl=True)
    vars(launcher).update(arg_annotations="annotations", kernel_signature=b"signature", gsan_enabled=False, num_ctas=1)
    vars(launcher).update(
        global_scratch_size=0, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1
    )
    utils = Namespace(fill_tma_descriptor=lambda *args: args, fill_tma_descriptor_tiled=lambda *args: args)
    monkeypatch.setattr(triton.runtime, "driver", Namespace(active=Namespace(utils=utils)))
    monkeypatch.setattr(hardware, "raw_cuda_stream", lambda index: 77 + index)
    return Namespace(run=launcher, function=1234, packed_metadata=(4, 1, 0), metadata=Namespace()), calls


def test_the_sm90_launch_passes_what_tritons_own_launcher_would(recorded):
    compiled, calls = recorded
    direct = compat.direct_launcher(compiled, torch.device("cuda", 1))
    direct.launch((9, 8, 1), 11, (12, 13))
    direct.bind((9, 8, 1), 78)(11, (12, 13))
    compiled.run(9, 8, 1, 78, 1234, (4, 1, 0), None, None, None, 11, (12, 13))
    assert len(calls) == 3 and calls[0] == calls[1] == calls[2]

    compiled.run.global_scratch_size = 128
    assert compat.direct_launcher(compiled, torch.device("cuda", 1)) is None


def test_sm90_descriptors_that_are_kept_are_those_that_triton_would_encode(recorded):
    from attnhub.kernels.attention.sm90 import config, kernels

    (compiled, calls), spec = recorded, Case(page_size=64, q_heads=2, kv_heads=2, head_dim=128).spec
    (c,) = config.prefill(spec, Variant(), described("sm90"), 0)
    types = ["i32", *(each.type for each in kernels.ENTRY.descriptor_types(spec, c)), "i32"]
    layout = {"swizzle": 3, "elem_size": 2, "elem_type": 10, "block_size": [1, 1, 64, 64], "fp4_padded": False}
    compiled.metadata.tensordesc_meta = layouts = [layout, {**layout, "swizzle": 2}]
    compiled.run.launch = driver.wrap_handle_tensordesc(compiled.run.launch, dict(enumerate(types)), layouts)
    direct = compat.direct_launcher(compiled, torch.device("cuda", 1))

    q, (a, b, other) = torch.empty(1, 2, 128).bfloat16(), (torch.empty(3, 64, 2, 128).bfloat16() for _ in range(3))
    params = params_of(spec, q, a, b, q, NO_EXTRAS)
    ours, theirs = (kernels.ENTRY.bind_descriptors(spec, c, params, a, b, how) for how in (direct.encode, None))
    for pair in (a, b), (a, other), (other, b), (a, b):
        direct.bind((9, 8, 1), 78)(11, *ours(*pair), 12)
        compiled.run(9, 8, 1, 78, 1234, (4, 1, 0), None, None, None, 11, *theirs(*pair), 12)
        assert json.dumps(calls[-1], default=repr) == json.dumps(calls[-2], default=repr)  # A list is as a tuple.
    if compat.RELEASE in ("3.6", "3.8", "3.9"):  # Other releases keep Triton's wrapper.
        assert ours(a, b) is ours(a, b)
        dropped = weakref.ref(other)
        del other, pair
        assert dropped() is None
