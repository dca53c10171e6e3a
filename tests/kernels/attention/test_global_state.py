"""torch's defaults at the first call, which is when the kernels are imported and compiled, change no result."""

import subprocess
import sys

import pytest

FIRST_CALL = """
import torch
torch.set_default_dtype(torch.bfloat16)
torch.set_default_device("cuda")
import attnhub
q, (k, v) = torch.randn(41, 32, 128), torch.randn(2, 1024, 16, 8, 128)
for call, q_lens in ((attnhub.decode, [1, 1]), (attnhub.prefill, [40, 1])):
    batch = attnhub.Batch.paged(q_lens=q_lens, kv_lens=[8000, 300], page_table=torch.arange(1024).view(2, 512))
    with torch.autocast("cuda", torch.float16):
        out, lse = call(q[: sum(q_lens)], k, v, batch, return_lse=True, backend="triton")
    want = call(q[: sum(q_lens)], k, v, batch, return_lse=True, backend="reference")
    torch.testing.assert_close(out, want[0], rtol=2**-7, atol=2**-9)
    torch.testing.assert_close(lse, want[1], rtol=0, atol=1e-4)
"""


@pytest.mark.gpu
def test_a_bfloat16_default_dtype_from_the_start():
    done = subprocess.run([sys.executable, "-c", FIRST_CALL], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
