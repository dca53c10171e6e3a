"""The `aiter` adapter against a strict emulator of the library. Nothing here runs on an AMD GPU."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.conformance.cases.inputs import build
from attnhub.core import hardware
from attnhub.dispatch import registry
from attnhub.testing import Case, check
from tests.backends.emulators.aiter import Aiter
from tests.backends.emulators.common import MemoryFault

CPU = torch.device("cpu")
PACKED, PAGED, DECODE = "flash_attn_varlen_func", "mha_batch_prefill_func", "paged_attention_v1"
RAGGED, TOKEN_PAGES, DECODING = Case(kv="ragged"), Case(page_size=1), Case(call="decode")


@pytest.mark.parametrize(
    ("case", "function"),
    [
        (RAGGED.but(return_lse=True), PACKED),
        (RAGGED.but(head_dim=192, value_dim=128, storage="joined"), PACKED),
        (TOKEN_PAGES.but(layout="HND", storage="sliced", table="csr", softcap=2.0), PAGED),
        (Case(page_size=1024, storage="halves"), PAGED),
        (DECODING, DECODE),
        (DECODING.but(page_size=32, layout="HND", sliding_window=5, alibi=True, needles=True), DECODE),
        (DECODING.but(q_heads=32, kv_heads=1), DECODE),
        (DECODING.but(return_lse=True), PAGED),
        (DECODING.but(q_lens=(3, 3)), PAGED),
        (DECODING.but(head_dim=80), PAGED),
        # What the decode kernel would get wrong without a word:
        (DECODING.but(sliding_window=5, softcap=2.0), PAGED),
        (DECODING.but(q_heads=17, kv_heads=1), PAGED),
        (DECODING.but(q_heads=64, kv_heads=2), PAGED),
    ],
    ids=str,
)
def test_each_call_takes_the_entry_point_that_is_right_for_it(machine, case, function):
    calls = machine.spy(machine.with_aiter(), function)
    check("aiter", case)
    assert calls


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(RAGGED.but(sinks=True), id="the assembly kernel drops sinks"),
        pytest.param(RAGGED.but(sliding_window=1), id="and has no window of one key"),
        pytest.param(RAGGED.but(causal=False, window_size=(0, -1)), id="nor one that starts at the query"),
        pytest.param(
            RAGGED.but(q_lens=(40,), kv_lens=(3,), causal=False, window_size=(-1, 5)),
            id="a right side past the longest KV length is switched off",
        ),
        pytest.param(
            Case(q_lens=(3,), kv_lens=(9,), causal=False, window_size=(50, -1)),
            id="a left side past it leaves the masked build without a kernel",
        ),
        pytest.param(TOKEN_PAGES.but(exact=True, table="csr"), id="the indices are read too far"),
        pytest.param(
            TOKEN_PAGES.but(q_lens=(2, 0, 1, 0), kv_lens=(5, 9, 3, 0), meta="device"),
            id="also into a sequence with no query",
        ),
        pytest.param(Case(q_lens=(1, 0, 1, 1), kv_lens=(5, 9, 0, 40)), id="decode takes row i for sequence i"),
        pytest.param(DECODING.but(kv_lens=(0, 7, 0)), id="decode cannot take a length of 0"),
    ],
)
def test_quirks_do_not_show(machine, case):
    machine.with_aiter()
    check("aiter", case)


@pytest.mark.parametrize("case", [RAGGED, TOKEN_PAGES], ids=["packed", "paged"])
@pytest.mark.parametrize(("built", "other"), [("tanh", "softsign"), ("softsign", "tanh")])
def test_the_softcap_of_the_build_is_measured(machine, monkeypatch, case, built, other):
    monkeypatch.setenv("CK_TILE_ATTENTION_LOGITS_SOFT_CAP_DEFAULT", str(int(other == "softsign")))  # Says nothing.
    machine.with_aiter(softcap=built)
    check("aiter", case.but(softcap=2.0, softcap_fn=built))
    with pytest.raises(attnhub.Unsupported, match=f"did not give a {other} softcap.*SOFT_CAP_DEFAULT"):
        check("aiter", case.but(softcap=2.0, softcap_fn=other))


def test_decode_keeps_tanh_in_a_softsign_build(machine):
    machine.with_aiter(softcap="softsign")
    check("aiter", DECODING.but(softcap=2.0))
    check("aiter", DECODING.but(softcap=2.0, softcap_fn="softsign"))


@pytest.mark.parametrize("fault", ["ignored", "raises"])
def test_a_build_without_a_working_softcap_still_runs_the_rest(machine, fault):
    module = machine.with_aiter()
    real = module.flash_attn_varlen_func

    def faulty(*args, logits_soft_cap, **keywords):
        if logits_soft_cap and fault == "raises":
            raise RuntimeError("build failed")
        return real(*args, **keywords)

    module.flash_attn_varlen_func = faulty
    for function in ("tanh", "softsign"):
        with pytest.raises(attnhub.Unsupported, match="when probed"):
            check("aiter", RAGGED.but(softcap=2.0, softcap_fn=function))
    check("aiter", RAGGED)


def test_the_probe_runs_once_and_only_for_a_softcap_and_never_in_a_capture(machine):
    calls = machine.spy(machine.with_aiter(), PACKED)
    attnhub.Plan(replace(RAGGED.spec, backend="aiter"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "capturing", lambda device: True)
        assert not any("softcap_softsign" in row.features for row in registry.backends()["aiter"].rows_here())
    assert not calls
    for softcap in (2.0, 30.0):
        attnhub.Plan(replace(RAGGED.spec, softcap=softcap, backend="aiter"))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (RAGGED.but(alibi=True, return_lse=True), "alibi_slopes|return_lse"),
        (RAGGED.but(alibi=True, softcap=2.0), "alibi_slopes|softcap"),
        (Case(page_size=64), "page_size 64"),
        (Case(layout="HND"), "HND|page_size 16"),
        (DECODING.but(kv_dtype=torch.float8_e4m3fnuz), "kv_dtype"),
    ],
    ids=str,
)
def test_what_aiter_gets_wrong_or_lacks_is_refused(machine, case, reason):
    machine.with_aiter()
    with pytest.raises(attnhub.Unsupported, match=reason):
        check("aiter", case)


@pytest.mark.parametrize(
    ("hip", "faulty", "sound"),
    [
        ("7.15.0", RAGGED.but(softcap=2.0), [{"causal": False}, {"head_dim": 256}, {"kv": "paged"}]),
        ("7.2.53211", Case(), [{"causal": False}, {"softcap": 2.0}, {"kv": "ragged"}]),
        ("7.15.0", Case(page_size=1024, q_lens=(9,), kv_lens=(1100,)), [{"page_size": 16}]),
    ],
    ids=["packed causal softcap", "paged causal under ROCm 7.2", "pages of 1024"],
)
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_what_amd_recorded_as_faulty_on_gfx950_is_refused_there(machine, monkeypatch, arch, hip, faulty, sound):
    machine.with_aiter(arch)
    monkeypatch.setattr(torch.version, "hip", hip)
    for fields in sound:
        check("aiter", faulty.but(**fields))
    with pytest.raises(attnhub.Unsupported, match="on gfx950") if arch == "gfx950" else nullcontext():
        check("aiter", faulty)


def test_decode_compiles_again_only_when_the_context_doubles(machine):
    library = machine.with_aiter()
    q, cache = torch.ones(1, 1, 64, dtype=torch.float16), torch.ones(1, 32, 1, 64, dtype=torch.float16)
    for length in (5, *range(16_384, 131_073, 16_384)):
        batch = attnhub.Batch.paged(kv_lens=[length], page_table=[[0] * -(-length // 32)])
        assert torch.equal(attnhub.decode(q, cache, cache, batch, backend="aiter"), q)
    assert len(library.decode_builds) == 4


def test_decode_is_given_only_the_pages_of_its_window(machine):
    calls = machine.spy(machine.with_aiter(), DECODE)
    check("aiter", DECODING.but(kv_lens=(3000, 40), sliding_window=100, alibi=True, needles=True))
    ((_, keywords),) = calls
    assert max(keywords["max_context_len"], *keywords["context_lens"]) < 100 + 16


def test_alibi_is_refused_where_its_16_bit_positions_would_wrap(machine):
    machine.with_aiter()
    q, k = torch.ones(1, 1, 8, dtype=torch.float16), torch.ones(2**16 + 1, 1, 8, dtype=torch.float16)
    options = {"alibi_slopes": torch.ones(1), "backend": "aiter"}
    v = torch.arange(len(k))[:, None, None].expand_as(k).ge(2**16 - 1).half()
    out = attnhub.prefill(q, k, v, attnhub.Batch.ragged(q_lens=[1], kv_lens=[2**16]), **options)
    assert out[0, 0, 0].item() == pytest.approx(1 - 1 / torch.e, abs=5e-3)
    with pytest.raises(attnhub.Unsupported, match="65,536"):
        attnhub.prefill(q, k, v, attnhub.Batch.ragged(q_lens=[1], kv_lens=[len(k)]), **options)


def test_the_stride_of_a_single_head_does_not_matter(machine):
    machine.with_aiter()
    x = build(Case(kv_heads=1, poison="none"), CPU)
    k, v = (cache.flatten().view(-1, 1, 16, 128).transpose(1, 2) for cache in (x.k, x.v))
    assert torch.equal(attnhub.prefill(x.q, k, v, x.batch(), backend="aiter", **x.options), x.attend("aiter"))


def test_strides_that_the_kernels_cannot_follow_are_refused(machine):
    machine.with_aiter()
    q, k = torch.zeros(2, 2, 64, dtype=torch.float16), torch.zeros(3, 16, 2, 64, dtype=torch.float16)
    head_major = k.transpose(1, 2).contiguous().transpose(1, 2)
    batch = attnhub.Batch.paged(q_lens=[2], kv_lens=[2], page_table=[[0]])
    with pytest.raises(attnhub.Unsupported, match="page, then token, then head"):
        attnhub.prefill(q, head_major, head_major, batch, backend="aiter")
    with pytest.raises(attnhub.Unsupported, match="K's strides"):
        attnhub.decode(q[:1], k, head_major, attnhub.Batch.paged(kv_lens=[2], page_table=[[0]]), backend="aiter")


@pytest.mark.parametrize(("case", "function"), [(RAGGED, PACKED), (TOKEN_PAGES, PAGED), (DECODING, DECODE)], ids=str)
@pytest.mark.parametrize("window", [None, 20])
def test_a_graph_plan_passes_the_same_scalars_and_addresses_at_every_step(machine, case, function, window):
    calls, case = machine.spy(machine.with_aiter(), function), case.but(sliding_window=window)
    x = build(case, CPU)
    spec = replace(case.spec, backend="aiter")
    plan = attnhub.Plan(spec, max_seqs=4, max_tokens=len(x.q), max_kv_len=200, cuda_graph=True)
    lengths = {"q_lens": [1], "kv_lens": [1]}
    small = attnhub.Batch.ragged(**lengths) if case.kv == "ragged" else attnhub.Batch.paged(**lengths, page_table=[[1]])
    for batch in (small, x.batch()):
        plan.update(batch)
        plan.run(x.q, x.k, x.v)
    first, second = (
        {name: (x.data_ptr(), x.shape) if torch.is_tensor(x) else x for name, x in keywords.items() if name != "out"}
        for _, keywords in calls
    )
    assert first == second


def test_the_emulator_has_the_faults_that_the_adapter_avoids():
    q, k, v = torch.randn(3, 2, 1, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    k, v = (torch.cat([torch.full_like(x[:1], torch.nan), x]) for x in (k, v))
    offsets, library = torch.tensor([0, 2], dtype=torch.int32), Aiter()

    def paged(padding):
        return library.mha_batch_prefill_func(q, k, v, offsets, offsets, torch.tensor([1, 2, *padding]).int(), 2, 2)

    assert paged([1] * 256).isfinite().all()
    assert paged([0] * 256).isnan().all()
    with pytest.raises(MemoryFault):
        paged([1] * 255)
    packed = (q, k[1:], v[1:], offsets, offsets, 2, 2)
    assert torch.equal(library.flash_attn_varlen_func(*packed, sink_ptr=torch.ones(1)), paged([1] * 256))
    with pytest.raises(RuntimeError, match="fmha_v3"):
        library.flash_attn_varlen_func(*packed, causal=True, window_size=(0, 0))
