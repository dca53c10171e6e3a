"""Tensors that share memory: the result is right, or the call is refused with nothing written."""

import itertools

import pytest
import torch

import attnhub
from attnhub import Batch, InvalidInput, Plan, Spec
from attnhub.core import batch as batch_module


@pytest.fixture(params=["torch", "triton"])
def where(request, triton_device):
    """A backend, and a source of random tensors on its device."""
    device, generator = triton_device if request.param == "triton" else "cpu", torch.Generator().manual_seed(0)
    return request.param, lambda *shape: torch.randn(shape, generator=generator).to(device)


def ragged():
    return Batch.ragged(q_lens=[5, 3, 9], kv_lens=[7, 0, 10])


@pytest.mark.parametrize("planned", [False, True])
def test_out_may_overlap_any_input_after_a_call_where_it_did_not(where, planned):
    backend, randn = where
    memory, batch = randn(7, 18, 2, 16), ragged()
    spec = Spec(q_heads=2, kv_heads=2, head_dim=16, dtype=torch.float32, kv="ragged", backend=backend, return_lse=True)
    plan = Plan(spec, memory.device)
    plan.update(batch)

    def attend(memory, out):
        q, k, v = memory[:3, :-1]
        extras = {"sinks": memory[3, 1, 0, :2], "alibi_slopes": memory[4, 1, 0, :2], "v_scale": memory[5, 1, 0, :1]}
        if planned:
            return plan.run(q, k, v, out=out, **extras)
        return attnhub.prefill(q, k, v, batch, out=out, backend=backend, return_lse=True, **extras)

    want = attend(memory, None)
    for over in (6, 0, 1, 2, 3, 4, 5) if backend == "torch" else (6, 0 if planned else 2):
        copy = memory.clone()
        out = copy[over, 1:]
        got = attend(copy, out)
        assert got[0] is out
        torch.testing.assert_close(got, want)


def test_out_may_be_the_last_columns_of_q():
    q, k, v = torch.randn(17, 2, 24), torch.randn(17, 2, 24), torch.randn(17, 2, 16)
    want = attnhub.prefill(q, k, v, ragged())
    torch.testing.assert_close(attnhub.prefill(q, k, v, ragged(), out=q[..., 8:]), want)


def test_an_output_is_refused_exactly_if_its_elements_share_memory():
    q, batch = torch.randn(3, 2, 2), Batch.ragged(q_lens=[3])
    want = attnhub.prefill(q, q, q, batch)
    for strides in itertools.product((1, 2, 3, 4, 7), repeat=3):
        out = torch.zeros(32).as_strided(q.shape, strides)
        if torch.arange(32).as_strided(q.shape, strides).unique().numel() == q.numel():
            torch.testing.assert_close(attnhub.prefill(q, q, q, batch, out=out), want)
        else:
            with pytest.raises(InvalidInput, match=r"^out: got strides"):
                attnhub.prefill(q, q, q, batch, out=out)
            assert not out.any()


def test_out_may_not_overlap_the_batchs_device_tensors(monkeypatch):
    monkeypatch.setattr(batch_module, "on_host", lambda tensor: False)
    memory, q, cache = torch.zeros(2, 1, 2, 8), torch.randn(1, 2, 8), torch.randn(1, 4, 2, 8)
    batch = Batch.paged(kv_lens=[3], page_table=memory[1, :, 1, :1].view(torch.int32))
    attnhub.decode(q, cache, cache, batch, out=memory[0])
    with pytest.raises(InvalidInput, match=r"^out: .* page_table"):
        attnhub.decode(q, cache, cache, batch, out=memory[1])
    assert not memory[1].any()


def test_disjoint_views_of_one_buffer_are_not_copied(monkeypatch):
    q, k, v, out = torch.randn(17, 4, 2, 16).unbind(1)
    want, caches = attnhub.prefill(q, k, v, ragged()), torch.zeros(5, 2, 4, 2, 16)
    targets, copy = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda x, *args: (targets.append(x), copy(x, *args))[1])
    clone = torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda x, **options: (targets.append(x), clone(x, **options))[1])
    torch.testing.assert_close(attnhub.prefill(q, k, v, ragged(), out=out), want)
    assert not any(x is out for x in targets)
    for k_cache, v_cache in (caches.unbind(1), torch.zeros(5, 4, 2, 32).chunk(2, -1)):
        attnhub.write_kv(k, v, k_cache, v_cache, range(17))
        assert torch.equal(k_cache.flatten(0, 1)[:17], k) and torch.equal(v_cache.flatten(0, 1)[:17], v)
    assert not any(x.data_ptr() in (k.data_ptr(), v.data_ptr()) for x in targets)


def cache_calls(backend, randn):
    """Each operation as a function of q, k, v `[4, 2, 16]` and two caches `[2, 4, 2, 16]`. All write rows 1 to 4."""
    slots, (cos, sin), options = [1, 2, 3, 4], randn(2, 4, 8), {"backend": backend}
    batch = Batch.padded(q_lens=[4], kv_lens=[5])
    return {
        "write_kv": lambda q, *rest: attnhub.write_kv(*rest, slots, **options),
        "rope_write": lambda *given: attnhub.rope_write(*given, [0, 1, 2, 3], slots, cos, sin, **options),
        "rope_padded": lambda q, k, v, *caches: attnhub.rope_padded(
            q[None], k[None], v[None], *(x.view(1, 8, 2, 16) for x in caches), batch, **options
        ),
    }


each_operation = pytest.mark.parametrize("op", ["write_kv", "rope_write", "rope_padded"])


@each_operation
def test_sources_may_be_views_of_the_caches(where, op):
    call, got = cache_calls(*where)[op], where[1](2, 2, 4, 2, 16)
    want = got.clone()
    sources = got[0, 0], got[1, 0], got[0, 0]
    rotated = call(*(x.clone() for x in sources), *want)
    torch.testing.assert_close((call(*sources, *got), got), (rotated, want), rtol=0, atol=0)


@each_operation
def test_caches_that_overlap_are_refused(where, op):
    call, randn = cache_calls(*where)[op], where[1]
    memory, sources = randn(4, 4, 2, 16), randn(3, 4, 2, 16)
    call(*sources, memory[:2], memory[2:])
    before = memory.clone()
    for v_cache in (memory[1:3], memory[:2]):
        with pytest.raises(InvalidInput, match="shares memory"):
            call(*sources, memory[:2], v_cache)
    with pytest.raises(InvalidInput, match="do not share memory"):
        call(*sources, memory[:2], memory[2:].as_strided((2, 4, 2, 16), (64, 16, 8, 1)))
    assert torch.equal(memory, before)


@pytest.mark.parametrize("source", ["view", "own", "cache"])
def test_v_may_be_the_first_columns_of_the_k_cache(where, source):
    backend, randn = where
    cache, k = randn(2, 4, 1, 24), randn(4, 1, 24)
    k = cache[0] if source == "cache" else k
    v, want = randn(4, 1, 16) if source == "own" else k[..., :16], cache.clone()
    want.flatten(0, 1)[1:5] = torch.cat([v, k[..., 16:]], -1)
    attnhub.write_kv(k, v, cache, cache[..., :16], [1, 2, 3, 4], backend=backend)
    assert torch.equal(cache, want)


def test_out_q_may_overlap_the_inputs_but_not_a_cache(where):
    backend, randn = where
    memory, caches, batch = randn(4, 1, 5, 2, 16), randn(2, 1, 5, 2, 16), Batch.padded(q_lens=[4], kv_lens=[5])
    want = caches.clone()
    rotated = attnhub.rope_padded(*memory[:3, :, :-1], *want, batch, out_q=memory[3, :, 1:], backend=backend)
    for over in range(3):
        copy, got = memory.clone(), caches.clone()
        out = attnhub.rope_padded(*copy[:3, :, :-1], *got, batch, out_q=copy[over, :, 1:], backend=backend)
        assert torch.equal(out, rotated) and torch.equal(got, want)
    with pytest.raises(InvalidInput, match=r"^out_q: .* cache_v"):
        attnhub.rope_padded(*memory[:3, :, :-1], *got, batch, out_q=got[1, :, 1:], backend=backend)
    assert torch.equal(got, want)


def test_overlaps_are_seen_in_compiled_code():
    def layer(memory, caches, batch):
        attnhub.write_kv(caches[0, 0], caches[1, 0], caches[0], caches[1], [1, 2, 3, 4])
        attnhub.prefill(memory[0, 1:], memory[1, 1:], memory[2, 1:], batch, out=memory[0, :-1])

    got = torch.randn(3, 18, 2, 16), torch.randn(2, 2, 4, 2, 16)
    memory, caches = (x.clone() for x in got)
    memory[0, :-1] = attnhub.prefill(*memory[:, 1:], ragged())
    caches.flatten(1, 2)[:, 1:5] = caches[:, 0].clone()
    torch.compile(layer, fullgraph=True, backend="aot_eager")(*got, ragged())
    torch.testing.assert_close(got, (memory, caches))
    write = torch.compile(
        lambda k, x: attnhub.write_kv(k, -k, x[:, :3], x[:, 1:], [1]), fullgraph=True, backend="aot_eager"
    )
    with pytest.raises(InvalidInput, match="shares memory"):
        write(torch.ones(1, 2, 16), got[1][0])
    assert torch.equal(got[1], caches)
