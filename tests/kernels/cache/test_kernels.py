"""The cache operations under CUDA graphs and streams, and their kernels on every target."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnhub
from attnhub.backends.reference import ReferenceBackend
from attnhub.backends.triton import TritonBackend
from attnhub.core.cache_calls import RopeWrite, WriteKv
from tests.api.cache.helpers import assert_rounded, padded_mask


@pytest.mark.parametrize("arch", ["sm80", "sm90", "sm100", "gfx942", "gfx950"])
def test_kernels_compile_once_for_every_length(arch, compiled):
    assert {kernel["op"] for kernel in compiled[arch]} == {"write_kv", "rope_write", "rope_padded", "merge"}
    assert all(kernel["fits"] and kernel["variants"] == 1 for kernel in compiled[arch])
    assert {kernel["op"] for kernel in compiled[arch] if kernel["vector_loads"]} >= {
        "rope_write",
        "rope_padded",
        "merge",
    }


@pytest.fixture(scope="module")
def compiled():
    command = [sys.executable, "-m", "tests.kernels.cache.compile_for", "sm80", "sm90", "sm100", "gfx942", "gfx950"]
    settings = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=settings, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


class Layer:
    """Every operation once, on indices that stay at one address."""

    def __init__(self):
        torch.manual_seed(0)
        self.q, self.k, self.v = torch.randn(4, 8, 64, dtype=torch.float16, device="cuda").split([4, 2, 2], 1)
        self.caches = torch.zeros(8, 4, 16, 2, 64, dtype=torch.float16, device="cuda")
        self.table, self.lse = torch.randn(2, 64, 32, device="cuda"), torch.randn(2, 4, 4, device="cuda")
        self.slots, self.q_lens, self.kv_lens = (
            torch.tensor(x, device="cuda") for x in ([0, 1, 2, 3], [1] * 4, [2] * 4)
        )
        self.mask, self.scale = padded_mask([2, 1, 1, 0], [2, 3, 4, 0], 16, "cuda"), torch.ones(1, device="cuda")
        self.batch = attnhub.Batch.padded(q_lens=self.q_lens, kv_lens=self.kv_lens)

    def change(self):
        self.caches.zero_()
        self.scale.fill_(2)
        self.slots.copy_(torch.tensor([63, -1, 17, -1]))
        self.q_lens.copy_(torch.tensor([3, 0, 0, 0]))
        for lengths in (self.kv_lens, self.mask.k_seqinfo.seqlen):
            lengths.copy_(torch.tensor([16, 9, 1, 0]))

    def run(self, backend, theta=1e4):
        q, k, v, caches = self.q, self.k, self.v, self.caches
        attnhub.write_kv(k, v, *caches[:2], self.slots, k_scale=self.scale, backend=backend)
        padded = (q[None], k[None], v[None])
        return [
            attnhub.rope_write(q, k, v, *caches[2:4], [5, 6, 7, 63], self.slots, *self.table, backend=backend),
            attnhub.rope_padded(*padded, *caches[4:6], self.batch, theta=theta, backend=backend),
            attnhub.rope_padded(*padded, *caches[6:], self.mask, backend=backend),
            *attnhub.merge(q, self.lse[0], -q, self.lse[1], backend=backend),
            caches,
        ]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_graph_follows_its_index_tensors(backend):
    layer, oracle, graph = Layer(), Layer(), torch.cuda.CUDAGraph()
    theta = 1e4 + len(backend)  # First met in the capture.
    layer.run(backend)
    with torch.cuda.graph(graph):
        got = layer.run(backend, theta)
    layer.change()
    oracle.change()
    graph.replay()
    for ours, want in zip(got, oracle.run("reference", theta), strict=True):
        assert_rounded(ours, want)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_call_waits_for_the_device(backend):
    layer, want, stream = Layer(), Layer().run("reference", 123.0), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            got = layer.run(backend, 123.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    for ours, expected in zip(got, want, strict=True):
        assert_rounded(ours, expected)


@pytest.mark.parametrize("op", ["write_kv", "rope_write"])
def test_each_head_is_divided_by_its_own_scale(triton_device, op):
    """20 heads of 128 take two tiles, the second part filled. V's scales are strided, and of another dtype."""
    torch.manual_seed(0)
    k, v = torch.randn(2, 3, 20, 128, device=triton_device).bfloat16()
    scales = torch.rand(20, device=triton_device) + 0.01, (torch.rand(40, device=triton_device) + 0.01).half()[::2]
    slots, table = torch.tensor([5, -1, 18], device=triton_device), torch.ones(1, 32, device=triton_device)
    results = []
    for bind in (TritonBackend.bind_cache_op, ReferenceBackend.bind_cache_op):
        caches = torch.zeros(2, 2, 16, 20, 128, device=triton_device).to(torch.float8_e4m3fn)
        call = WriteKv(k, v, *caches, slots, "NHD", *scales)
        if op == "rope_write":
            call = RopeWrite(call, k, torch.empty_like(k), 0 * slots, 0 * table, table, False)
        bind(op, call)(call)
        results.append(caches.view(torch.uint8))
    assert results[1].any() and torch.equal(*results)
