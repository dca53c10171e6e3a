"""What each NVIDIA adapter does beyond giving right answers, against the emulators."""

import importlib.machinery
import types
import weakref

import numpy as np
import pytest
import torch

import attnhub
from attnhub import Spec, Unsupported
from attnhub.backends.common import builds, caches
from attnhub.backends.flash_attn.v3 import FlashAttn3Backend
from attnhub.backends.flashinfer import schedule
from attnhub.backends.xformers import XformersBackend
from attnhub.conformance.cases.inputs import build
from attnhub.core import hardware
from attnhub.core.step import Step
from attnhub.core.support import Support, Usage
from attnhub.testing import Case, check
from tests.backends.emulators import cudnn, flashinfer, nvidia
from tests.backends.nvidia.quirks import CHOSEN, DECODE, MLA, MLA_64, QUIRKS, RAGGED, check_quirk

LLAMA = Spec(q_heads=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16, page_size=16)
H100 = schedule.Gpu(90, 132)


@pytest.mark.parametrize(
    ("name", "quirk"), [(name, quirk) for name in QUIRKS if name != "xformers" for quirk in QUIRKS[name]]
)
def test_quirks_do_not_show(machine, name, quirk):
    getattr(nvidia, f"with_{name}")(machine)
    check(name, QUIRKS[name][quirk])


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("flash_attn_3", {"disabled": ("PAGEDKV", "LOCAL", "FP16"), "distribution": "fa3_fwd"}),
        ("flash_attn_3", {"arch": "sm80"}),
        ("flashinfer", {"arch": "sm75"}),
    ],
    ids=["fa3-fwd", "flash_attn_3 on sm80", "flashinfer on sm75"],
)
def test_a_smaller_build_or_an_older_gpu_refuses_exactly_the_expected_quirks(machine, name, build):
    getattr(nvidia, f"with_{name}")(machine, **build)
    for quirk in QUIRKS[name]:
        check_quirk(name, quirk)


def test_xformers_has_a_row_for_each_of_its_quirks():
    for case in QUIRKS["xformers"].values():
        assert isinstance(XformersBackend.supports(case.spec, hardware.target("sm80"), Usage(max_q_len=1)), Support)


@pytest.mark.parametrize(
    ("name", "flag", "lost", "reason"),
    [
        ("flash_attn", "LOCAL", RAGGED.but(sliding_window=9), "sliding window"),
        ("flash_attn", "SOFTCAP", RAGGED.but(softcap=2.0), "softcap"),
        ("flash_attn", "ALIBI", RAGGED.but(alibi=True), "alibi"),
        ("flash_attn", "UNEVEN_K", RAGGED.but(head_dim=80), "head_dim 80"),
        ("flash_attn_3", "LOCAL", RAGGED.but(sliding_window=9), "sliding window"),
        ("flash_attn_3", "SOFTCAP", RAGGED.but(softcap=2.0), "softcap"),
        ("flash_attn_3", "PAGEDKV", Case(), "kv paged"),
        ("flash_attn_3", "FP16", RAGGED.but(dtype=torch.float16), "float16"),
        ("flash_attn_3", "HDIM256", RAGGED.but(head_dim=200), "head_dim 200"),
        ("flash_attn_3", "HDIMDIFF192", RAGGED.but(head_dim=192, value_dim=128), "value_dim 128"),
        ("flash_attn_3", "HDIMDIFF64", MLA, "head_dim 576"),
    ],
)
def test_a_feature_that_was_compiled_out_is_refused_and_the_rest_runs(machine, name, flag, lost, reason):
    getattr(nvidia, f"with_{name}")(machine, disabled=(flag,))
    check(name, RAGGED)
    with pytest.raises(Unsupported, match=reason):
        check(name, lost)


def test_flash_attn_3_without_splits_is_never_asked_for_them(machine):
    nvidia.with_flash_attn_3(machine, disabled=("SPLIT",))
    check("flash_attn_3", DECODE.but(num_splits=4))


def test_flash_attn_3_without_ampere_kernels_is_refused_there(machine):
    nvidia.with_flash_attn_3(machine, disabled=("SM8x",), arch="sm80")
    with pytest.raises(Unsupported, match="not on sm80"):
        check("flash_attn_3", RAGGED)


def test_the_forward_only_build_of_flash_attn_3_is_recognised(machine):
    nvidia.with_flash_attn_3(machine, disabled=("PAGEDKV", "LOCAL", "FP16"), distribution="fa3_fwd")
    check("flash_attn_3", RAGGED.but(softcap=2.0))
    with pytest.raises(Unsupported, match="kv paged"):
        check("flash_attn_3", Case())


def test_vllms_flash_attn_3_is_for_hopper_only(machine):
    nvidia.with_engine_flash_attn_3(machine, "vllm", arch="sm80")
    with pytest.raises(Unsupported, match="not on sm80"):
        check("flash_attn_3", RAGGED)


def test_vllm_does_not_hide_a_build_that_runs_on_ampere(machine):
    nvidia.with_engine_flash_attn_3(machine, "vllm", arch="sm80")
    nvidia.with_flash_attn_3(machine, arch="sm80", distribution="fa3_fwd")
    check("flash_attn_3", RAGGED)


def test_a_library_left_by_a_build_for_another_python_is_not_loaded(tmp_path, monkeypatch):
    """The engine would import its own too, and registering an operator twice ends the process."""
    loaded, (ours, abi3, *_) = [], importlib.machinery.EXTENSION_SUFFIXES
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/ops.cpython-38-x86_64-linux-gnu.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(vars(torch.ops), "load_library", loaded.append)
    with pytest.raises(Unsupported, match="built without engine/ops"):
        builds.load_operators("engine", "ops")
    for suffix in (abi3, ours):
        (tmp_path / f"engine/ops{suffix}").touch()
        builds.load_operators("engine", "ops")
        assert loaded[-1].endswith(suffix)


def test_flash_attn_3_schedules_once_per_step_and_splits_decode(machine):
    nvidia.with_engine_flash_attn_3(machine, "vllm")
    assert "flash_attn_3" in attnhub.available_backends()
    spied = types.SimpleNamespace(**FlashAttn3Backend._build._asdict())
    machine.patch.setattr(FlashAttn3Backend, "_build", spied)
    schedules, layers = machine.spy(spied, "schedule"), machine.spy(spied, "forward")
    x = build(DECODE, torch.device("cpu"))
    batch = x.batch()
    for _ in range(3):
        x.attend("flash_attn_3", batch)
    assert len(schedules) == 1
    assert [(call["scheduler_metadata"] is not None, call["num_splits"]) for _, call in layers] == [(True, 0)] * 3


@pytest.mark.parametrize(
    ("captured", "reused"),
    [("", [False, True, True]), ("update 0 1 2", [False, True, True]), ("0", [False, False, True])],
)
def test_flash_mla_keeps_a_steps_schedule_unless_only_a_replay_would_fill_it(machine, captured, reused):
    calls = machine.spy(nvidia.with_flash_mla(machine, "flash_mla"), "dense_decode_fwd")
    x, capturing = build(MLA_64, torch.device("cpu")), iter(("update", "0", "1", "2"))
    now = next(capturing)
    device = types.SimpleNamespace(capturing=lambda device: now in captured.split())
    machine.patch.setattr("attnhub.backends.flash_mla.backend.hardware", device)
    plan = x.plan("flash_mla")
    plan.update(x.batch())
    for now in capturing:  # noqa: B007
        plan.run(x.q, x.k, x.v)
    assert [args[7] is not None for args, _ in calls] == reused


def test_flash_mla_takes_an_engines_slots_as_they_are_and_any_pitch_of_pages(machine):
    calls = machine.spy(nvidia.with_flash_mla(machine, "flash_mla"), "sparse_prefill_fwd")
    q, slots = torch.randn(2, 64, 576, dtype=torch.bfloat16), torch.randint(-1, 12, (2, 128), dtype=torch.int32)
    for gap in (0, 8):
        k = torch.randn(3, 4 * 576 + gap, dtype=q.dtype)[:, : 4 * 576].view(3, 4, 1, 576)
        got, want = (attnhub.sparse(q, k, k[..., :512], slots, backend=name) for name in ("flash_mla", "reference"))
        torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)
    assert [args[2].data_ptr() == slots.data_ptr() for args, _ in calls] == [True, False]


@pytest.mark.parametrize("case", [MLA_64, CHOSEN], ids=["dense", "sparse"])
def test_flash_mla_refuses_two_kv_heads(machine, case):
    nvidia.with_flash_mla(machine)
    with pytest.raises(Unsupported, match="one KV head"):
        check("flash_mla", case.but(kv_heads=2))


def test_flash_attn_decodes_through_the_function_that_splits_keys(machine):
    calls = machine.spy(nvidia.with_flash_attn(machine), "flash_attn_with_kvcache")
    check("flash_attn", Case(page_size=256))
    assert not calls
    check("flash_attn", DECODE.but(page_size=256, num_splits=3))
    assert [keywords["num_splits"] for _, keywords in calls] == [3]


def test_more_sequences_than_a_grid_holds_go_to_another_backend(machine):
    nvidia.with_flash_attn(machine)
    spec = Spec(q_heads=1, kv_heads=1, head_dim=8, dtype=torch.float16, kv="ragged")
    plan = attnhub.Plan(spec)
    for size, backend in ((65535, "flash_attn"), (65536, "torch")):
        machine.patch.setattr(attnhub.dispatch.registry.backends()["triton"], "rank", 0)
        plan.update(attnhub.Batch.ragged(q_lens=[1] + [0] * (size - 1)))
        assert plan.backend == backend


def test_cudnn_builds_a_graph_for_each_power_of_two_and_not_for_each_length(machine):
    built = nvidia.with_cudnn(machine).built
    x = torch.randn(600, 1, 16, dtype=torch.bfloat16)

    def attend(lengths, q=x, **options):
        attnhub.prefill(q[: sum(lengths)], x, x, attnhub.Batch.ragged(q_lens=lengths), backend="cudnn", **options)

    for length in range(2, 300, 11):
        attend([length, 1, 1])
        attend([1, length, 1, 2])
    assert built == [(4, 128, 128), (4, 256, 256), (4, 512, 512)]
    attend([5, 5, 5], scale=0.1)
    attend([5, 5, 5], q=torch.randn(15, 2, 16, dtype=torch.bfloat16)[:, :1])
    assert len(built) == 5


def test_cudnn_decodes_with_a_graph_of_the_exact_batch_size_for_every_length(machine):
    built = nvidia.with_cudnn(machine).built
    for length in (130, 170, 256):
        check("cudnn", DECODE.but(kv_lens=(length, 5, 9)))
    assert set(built) == {(3, 1, 256)}


@pytest.mark.parametrize("name", ["cudnn", "flash_attn_3", "flash_attn_4"])
def test_a_backend_that_a_nan_in_spare_memory_would_reach_waits_for_the_promise(machine, name):
    getattr(nvidia, f"with_{name}")(machine)
    machine.patch.setenv("ATTNHUB_FIRST_USE", "0")
    cache = {"kv": "padded"} if name == "flash_attn_3" else {"page_size": 128}
    for promise, words in ((False, "no NaN"), (True, "could run")):
        spec = Spec(q_heads=4, kv_heads=2, head_dim=128, dtype=torch.float16, finite_cache=promise, **cache)
        standing = next(each for each in attnhub.explain(spec).candidates if each.name == name)
        assert words in standing.reason or (promise and standing.chosen)


def test_cudnn_holds_no_large_workspace_between_eager_calls(machine):
    nvidia.with_cudnn(machine)
    given, execute = [], cudnn._Graph.execute

    def spy(graph, buffers, workspace, **rest):
        given.append((len(workspace), weakref.ref(workspace)))
        execute(graph, buffers, workspace, **rest)

    machine.patch.setattr(cudnn._Graph, "get_workspace_size", lambda graph: 1 << 20)
    machine.patch.setattr(cudnn._Graph, "execute", spy)
    x = torch.randn(5, 1, 16, dtype=torch.float16)
    plan = attnhub.Plan(Spec(q_heads=1, kv_heads=1, head_dim=16, dtype=x.dtype, kv="ragged", backend="cudnn"))
    plan.update(attnhub.Batch.ragged(q_lens=[5]))
    plan.run(x, x, x)
    assert [(size, alive()) for size, alive in given] == [(1 << 20, None)]


def test_flashinfer_plans_share_a_workspace_on_one_stream_only(machine):
    nvidia.with_flashinfer(machine)
    addresses, run = [], flashinfer._Prefill._run

    def spy(wrapper, *args):
        addresses.append(wrapper._workspace.data_ptr())
        return run(wrapper, *args)

    machine.patch.setattr(flashinfer._Prefill, "_run", spy)
    q, cache = torch.randn(1, 4, 64, dtype=torch.float16), torch.randn(1, 16, 2, 64, dtype=torch.float16)
    spec = Spec(q_heads=4, kv_heads=2, head_dim=64, dtype=q.dtype, page_size=16, backend="flashinfer")
    plans = [attnhub.Plan(spec) for _ in range(3)]
    for plan in plans:
        plan.update(attnhub.Batch.paged(q_lens=[1], kv_lens=[9], page_table=[[0]]))
    for plan, stream in zip(plans, (0, 0, 1), strict=True):
        machine.patch.setattr(hardware, "current_stream", lambda device, stream=stream: stream)
        plan.run(q, cache, cache)
    assert addresses[0] == addresses[1] != addresses[2]


@pytest.mark.parametrize(
    ("case", "converts"),
    [
        (DECODE, False),
        (DECODE.but(table="csr", sliding_window=3), False),
        (Case(table="rows"), False),
        (MLA, False),
        (Case(q_lens=(2, 0), kv_lens=(9, 40)), True),
    ],
    ids=str,
)
def test_flashinfer_converts_the_page_table_on_the_device_only_where_it_must(machine, case, converts):
    nvidia.with_flashinfer(machine)
    conversions, convert = [], Step.csr.__get__
    machine.patch.setattr(Step, "csr", property(lambda step: conversions.append(step) or convert(step)))
    check("flashinfer", case)
    assert bool(conversions) == converts


def test_flashinfer_plans_once_per_step(machine):
    library = nvidia.with_flashinfer(machine)
    q, cache = torch.randn(2, 4, 64, dtype=torch.float16), torch.randn(3, 16, 2, 64, dtype=torch.float16)
    for length in (20, 21):
        batch = attnhub.Batch.paged(kv_lens=[length, 3], page_table=[[0, 1], [2, -1]])
        for _ in range(3):
            attnhub.decode(q, cache, cache, batch, backend="flashinfer")
    assert (len(library.plans), len(library.runs)) == (2, 6)


@pytest.mark.parametrize(
    ("arch", "case", "kernel"),
    [
        ("sm90", Case(q_lens=(256,), kv_lens=(300,)), "fa3"),
        ("sm90", RAGGED.but(q_lens=(256,), kv_lens=(300,), sliding_window=50), "fa3"),
        ("sm80", Case(q_lens=(256,), kv_lens=(300,)), "fa2"),
        ("sm90", Case(q_lens=(256,), kv_lens=(300,), kv_dtype=torch.float8_e5m2), "fa2"),
        ("sm90", Case(q_lens=(256,), kv_lens=(9000,)), "fa2"),
        ("sm90", Case(q_lens=(130, *[1] * 20), kv_lens=(300,) * 21, q_heads=8), "fa2"),
        ("sm90", DECODE, "fa2"),
    ],
    ids=str,
)
def test_flashinfer_takes_the_kernel_that_suits_the_batch(machine, arch, case, kernel):
    library = nvidia.with_flashinfer(machine, arch)
    check("flashinfer", case)
    assert library.plans[-1][0] == kernel


def test_flashinfer_leaves_its_hopper_kernel_when_k_and_v_have_different_strides(machine):
    library = nvidia.with_flashinfer(machine)
    q, k = torch.randn(128, 1, 64, dtype=torch.float16), torch.randn(8, 16, 1, 64, dtype=torch.float16)
    v = torch.randn(8, 16, 1, 128, dtype=torch.float16)[..., :64]
    batch = attnhub.Batch.paged(q_lens=[128], kv_lens=[128], page_table=[list(range(8))])
    got, expected = (attnhub.prefill(q, k, v, batch, backend=name) for name in ("flashinfer", "reference"))
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=2e-3)
    assert [kernel for kernel, *_ in library.runs] == ["fa2"]


@pytest.mark.parametrize("head_dim", [32, 80, 96, 112])
def test_flashinfer_refuses_the_head_sizes_that_it_gets_wrong(machine, head_dim):
    nvidia.with_flashinfer(machine)
    with pytest.raises(Unsupported, match=f"head_dim {head_dim}"):
        check("flashinfer", Case(head_dim=head_dim))


def test_flashinfer_splits_one_long_sequence_among_many_and_leaves_an_even_batch_whole():
    def split(kv_lens):
        return schedule.split(LLAMA, schedule.HostLengths.of(np.ones(len(kv_lens), np.int64), np.array(kv_lens)), H100)

    skewed = split([65536] + [512] * 63)
    assert 65536 / (skewed.pages * 16) * LLAMA.kv_heads > H100.num_sms and skewed.workspace < 32 << 20
    assert split([4096] * 64).pages is None
    assert split([131072]).pages is None  # FlashInfer's own search handles this.


@pytest.mark.parametrize(
    ("cache", "pitch"),
    [
        (torch.randn(3, 4, 2, 8), 4),
        (torch.randn(3, 2, 4, 2, 8)[:, 1], 8),
        (torch.randn(3, 2, 4, 8).transpose(1, 2), 8),
        (torch.randn(3, 5, 1, 2, 8)[:, 2], 1),
        (torch.randn(1, 4, 2, 8), 4),
    ],
)
def test_pages_as_rows(cache, pitch):
    rows = caches.as_rows(cache)
    assert caches.pitch(cache) == pitch and caches.refuse_rows(cache, cache) is None
    assert all(rows[page * pitch :][: cache.shape[1]].equal(cache[page]) for page in range(len(cache)))


def test_pages_that_are_no_run_of_rows_are_refused():
    dense = torch.randn(3, 4, 2, 8)
    odd, slots_first = torch.randn(3, 72)[:, :64].view(3, 4, 2, 8), torch.randn(4, 3, 2, 8).transpose(0, 1)
    for k, v in ((odd, odd), (slots_first, slots_first), (dense, torch.randn(3, 8, 2, 8)[:, :4])):
        assert "one run of rows" in caches.refuse_rows(k, v).reason
