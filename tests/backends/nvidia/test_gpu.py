"""The NVIDIA adapters over the real libraries, as far as those are installed. `attnhub verify --full` goes further."""

import pytest
import torch

import attnhub
from attnhub.backends import cudnn
from attnhub.conformance.cases.inputs import build
from attnhub.testing import Case, check
from tests.backends.nvidia.quirks import DECODE, MLA_64, QUIRKS, RAGGED, check_quirk

pytestmark = pytest.mark.gpu


def needs(name):
    if name not in attnhub.available_backends("cuda"):
        pytest.skip(f"{name} is not available")


@pytest.mark.parametrize(("name", "quirk"), [(name, quirk) for name in QUIRKS for quirk in QUIRKS[name]])
def test_quirks_do_not_show(name, quirk):
    needs(name)
    check_quirk(name, quirk, "cuda")


@pytest.mark.parametrize("name", QUIRKS)
def test_a_step_with_lengths_on_the_host_never_waits_for_the_device(name):
    needs(name)
    x = build(MLA_64 if name == "flash_mla" else RAGGED, torch.device("cuda", 0))
    expected = x.attend(name)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = x.attend(name)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(again, expected, atol=0, rtol=0)


def test_flashinfer_planned_far_ahead_of_the_device():
    needs("flashinfer")
    steps = [build(DECODE.but(kv_lens=(n, 3, 2 * n), seed=n), torch.device("cuda", 0)) for n in (40, 700, 9, 1500)]
    plan, batches = steps[0].plan("flashinfer"), [x.batch() for x in steps]

    def run():
        return [(plan.update(batch), plan.run(x.q, x.k, x.v))[1] for x, batch in zip(steps, batches, strict=True)]

    run()
    expected = [x.attend("flashinfer").cpu() for x in steps]
    torch.cuda._sleep(200_000_000)
    assert all(got.cpu().equal(want) for got, want in zip(run(), expected, strict=True))


def test_flash_mla_waits_for_the_kernel_that_writes_its_cache():
    needs("flash_mla")
    tokens, like = 32768, {"dtype": torch.bfloat16, "device": "cuda"}
    q, new = torch.randn(1, 64, 576, **like), torch.randn(tokens, 1, 576, **like)
    (cache, spare), slots = torch.empty(2, tokens // 64, 64, 1, 576, **like), torch.arange(tokens, device="cuda")
    batch = attnhub.Batch.paged(kv_lens=[64], page_table=[[len(cache) - 1]])

    def step():
        cache.zero_()
        attnhub.write_kv(new, new, cache, spare, slots, backend="triton")  # It lets the next kernel start early.
        return attnhub.decode(q, cache, cache[..., :512], batch, backend="flash_mla")

    step()
    expected = attnhub.decode(q, cache, cache[..., :512], batch, backend="flash_mla")
    torch.cuda._sleep(50_000_000)  # So that the launches queue up.
    assert all(got.equal(expected) for got in [step() for _ in range(8)])


def test_a_new_length_builds_no_cudnn_graph():
    needs("cudnn")
    check("cudnn", Case(kv="ragged", q_lens=(130, 5, 9)), "cuda")
    before = cudnn._build.cache_info().misses
    for length in (131, 150, 177):
        check("cudnn", Case(kv="ragged", q_lens=(length, 2, 9, 30)), "cuda")
    assert cudnn._build.cache_info().misses == before


@pytest.mark.parametrize("case", [RAGGED, DECODE], ids=["packed", "paged"])
def test_cudnn_takes_as_many_sequences_as_its_grid_holds(case):
    needs("cudnn")
    check("cudnn", case.but(q_lens=(1,) * 65_535, kv_lens=(3,) * 65_535), "cuda")
    with pytest.raises(attnhub.Unsupported, match="at most 65,535 sequences"):
        check("cudnn", case.but(q_lens=(1,) * 65_536, kv_lens=(3,) * 65_536), "cuda")
