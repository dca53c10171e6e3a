"""Compiles the cache operations' kernels for the targets named, with no GPU, and prints what came out as JSON."""

import json
import sys

import torch

from attnhub.core.cache_calls import Merge, PaddedLengths, Rope, RopePadded, RopeWrite, WriteKv
from attnhub.kernels.cache.launcher import KERNELS
from attnhub.kernels.launch import described


def calls(tokens):
    """Between them, these take every branch of the kernels."""
    q, k = torch.empty(tokens, 32, 128, dtype=torch.bfloat16), torch.empty(tokens, 8, 128, dtype=torch.bfloat16)
    index, table, lse = torch.zeros(tokens + 1, dtype=torch.int32), torch.empty(9 * tokens, 32), torch.empty(tokens, 32)
    cache = torch.empty(tokens, 16, 8, 128, dtype=k.dtype)
    blocked = [torch.empty(tokens, 8, *shape, dtype=torch.float8_e4m3fnuz) for shape in ((8, 16, 16), (128, 16))]
    fp8 = cache.view(torch.float8_e4m3fn)[..., :128]
    yield "write_kv", WriteKv(k, k, *blocked, index[1:].long(), "blocked", 0.5, None)
    write = WriteKv(k, k, fp8, fp8, index[1:], "NHD", torch.ones(8), torch.ones(1))
    yield "rope_write", RopeWrite(write, q, q, index[1:], table, table, False)
    tensors = (q[None], k[None], k[None], cache, cache, q[None])
    yield "rope_padded", RopePadded(*tensors, PaddedLengths(index, index[1:], None), None, index[1:], Rope(), None)
    x, rope = torch.empty(1, tokens, 3, 2, 100), Rope(adjacents=False, internal_dtype="f64")
    yield "rope_padded", RopePadded(*[x] * 6, PaddedLengths(None, index[1:], index[1:]), index[1:], None, rope, None)
    yield "merge", Merge(q, lse, q, lse, q, lse)


def report(arch):
    target = described(arch)
    for each in zip(calls(1), calls(16), calls(77), strict=True):
        kernels = [KERNELS[op].describe(call, target).build(target) for op, call in each]
        code = kernels[0].binary.asm["ptx" if target.sm else "amdgcn"]
        yield {
            "op": each[0][0],
            "fits": kernels[0].shared_memory <= target.shared_memory,
            "variants": len(set(kernels)),
            "vector_loads": "ld.global.v4" in code or "global_load_dwordx4" in code,
        }


if __name__ == "__main__":
    print(json.dumps({arch: list(report(arch)) for arch in sys.argv[1:]}))
