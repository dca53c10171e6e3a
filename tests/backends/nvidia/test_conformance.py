"""The conformance suite through the emulated NVIDIA libraries. Nothing here runs on a GPU."""

import pytest
import torch
from torch.utils import _pytree as pytree

from attnhub.backends.flash_attn.v3 import FlashAttn3Backend
from attnhub.conformance.run import checks
from attnhub.testing import Case, cases, check
from tests.backends.emulators import cudnn, nvidia
from tests.backends.nvidia.quirks import QUIRKS

NAMES = ("cudnn", "flash_attn", "flash_attn_3", "flash_attn_4", "flashinfer", "flash_mla")


@pytest.mark.parametrize("name", NAMES)
def test_every_case(machine, name):
    getattr(nvidia, f"with_{name}")(machine)
    todo = [case for case in cases(name) if case.check != "graph"]
    if name == "flash_mla":  # Long batches of such wide heads take seconds each, and reach no more of the adapter.
        todo = [case for case in todo if sum(getattr(case, "dense", case).keys) < 1500 or case.kind == "sparse"]
    assert len(todo) > (100 if name == "flash_mla" else 150)
    for case in todo:
        check(name, case)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engines_flash_attn_3_passes_the_quirks_and_a_sample_of_the_cases(machine, engine):
    nvidia.with_engine_flash_attn_3(machine, engine)
    sample = [case for case in cases("flash_attn_3") if case.check != "graph"][:: 13 if engine == "vllm" else 29]
    for case in (*QUIRKS["flash_attn_3"].values(), *sample):
        check("flash_attn_3", case)


@pytest.mark.parametrize("distribution", ["flash_mla", "tokenspeed-flashmla", "sgl-flash-mla", "sglang-kernel"])
def test_each_other_build_of_flash_mla_passes_the_quirks(machine, distribution):
    nvidia.with_flash_mla(machine, distribution)
    for case in QUIRKS["flash_mla"].values():
        check("flash_mla", case)


def freeze(machine, function):
    """`function` as a replay calls it: from capture on, with that moment's scalars and index tensors."""
    recorded, capturing = [], []

    def replayed(*args, **keywords):
        leaves, tree = pytree.tree_flatten((args, keywords))
        if capturing:
            recorded[:] = recorded or leaves
            leaves = [
                new if torch.is_tensor(new) and new.is_floating_point() else old
                for new, old in zip(leaves, recorded, strict=True)
            ]
        args, keywords = pytree.tree_unflatten(leaves, tree)
        return function(*args, **keywords)

    def captured(call, device):
        capturing.append(True)
        call()
        assert recorded
        return call

    machine.patch.setattr(checks, "captured", captured)
    return replayed


GRAPH = Case(check="graph", q_lens=(21, 1), kv_lens=(1000, 37), page_size=256)
DECODE = GRAPH.but(call="decode", q_lens=None)
WINDOWED = DECODE.but(sliding_window=24, meta="device", table="csr")


@pytest.mark.parametrize(
    "case", [GRAPH.but(kv="ragged"), GRAPH.but(return_lse=True), GRAPH.but(kv_lens=(9, 0)), DECODE, WINDOWED], ids=str
)
@pytest.mark.parametrize("name", NAMES[:4])
def test_a_replay_is_right_with_the_scalars_and_addresses_of_its_capture(machine, name, case):
    library = getattr(nvidia, f"with_{name}")(machine)
    if name == "flash_attn_3":
        cases(name)  # Loads the build.
        build = FlashAttn3Backend._build
        machine.patch.setattr(FlashAttn3Backend, "_build", build._replace(forward=freeze(machine, build.forward)))
    else:
        owners = {"cudnn": (cudnn._Graph, "execute"), "flash_attn": (library, "flash_attn_varlen_func")}
        owner, function = owners.get(name, (library, "_flash_attn_fwd"))
        machine.patch.setattr(owner, function, freeze(machine, getattr(owner, function)))
    check(name, case)


@pytest.mark.parametrize(
    "case",
    [
        DECODE.but(return_lse=True),
        WINDOWED.but(q_lens=(3, 3), kv_dtype=torch.float8_e4m3fn, scales="float"),
        DECODE.but(q_heads=16, kv_heads=1, head_dim=576, value_dim=512, storage="latent"),
    ],
    ids=str,
)
def test_flashinfer_keeps_its_batch_size_and_workspaces_under_a_graph(machine, case):
    nvidia.with_flashinfer(machine)
    machine.patch.setattr(checks, "captured", lambda call, device: call)
    check("flashinfer", case)
