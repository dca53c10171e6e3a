"""On Ascend the cache operations run through `torch`, so they may use only what torch_npu implements.

Tensors on the meta device take the same branches as any accelerator's, and cannot be read back. Nothing is computed.
"""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnhub


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.dtypes = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if dtypes := {x.dtype for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x) and x.is_meta}:
            self.operators.add(operator)
            self.dtypes |= dtypes
        return result


@pytest.fixture
def recorded(machine):
    machine.with_torch_npu()

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, k, slots, lse = empty(3, 4, 16), empty(3, 2, 16), empty(3, dtype=torch.int32), empty(3, 4, dtype=torch.float32)
    paged, padded = (empty(4, 16, 2, 16), empty(4, 16, 2, 16)), (empty(1, 64, 2, 16), empty(1, 64, 2, 16))
    lengths = {"q_lens": [2, 1], "kv_lens": [5, 3]}
    with Recorder() as recorder:
        attnhub.write_kv(k, k, *paged, slots)
        attnhub.rope_write(q, k, k, *paged, slots, slots, empty(9, 8), empty(9, 8))
        attnhub.rope_padded(q[None], k[None], k[None], *padded, attnhub.Batch.padded(**lengths), first_seqpos=slots[:2])
        attnhub.merge(q, lse, q, lse)
        batch = attnhub.Batch.paged(**lengths, page_table=[[0], [1]])
        attnhub.prefill(q, *paged, batch, softcap=2.0, sinks=empty(4), alibi_slopes=empty(4), sliding_window=2)
    return recorder


def test_no_float64_or_complex_tensor_is_made_on_the_device(recorded):
    assert torch.float32 in recorded.dtypes
    assert {dtype for dtype in recorded.dtypes if dtype == torch.float64 or dtype.is_complex} == set()


def test_torch_npu_implements_every_operator(recorded, torch_npu_wheel):
    listing = torch_npu_wheel("csrc/aten/npu_native_functions_by_codegen.yaml")
    section = listing[listing.index("\nsupported:") : listing.index("\nsymint:")]
    implemented = set(re.findall(r"^- (?:func: )?(\w+)", section, re.MULTILINE))
    from_others = torch._C.DispatchKey.CompositeExplicitAutograd
    needed = {
        op.overloadpacket.__name__ for op in recorded.operators if not op.has_kernel_for_dispatch_key(from_others)
    }
    assert {"index_select", "cos", "bmm"} <= needed
    assert needed - implemented == set()
