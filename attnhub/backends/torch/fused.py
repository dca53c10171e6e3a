"""torch's fused CPU attention kernel, and the checks of its results that its quirks and float32 call for."""

from collections.abc import Callable

import numpy as np
import torch

from attnhub.core.spec import Spec

OutLse = tuple[torch.Tensor, torch.Tensor]
CpuKernel = Callable[..., OutLse]

# The largest LSE at which float32 still resolves a KV block's weight, or a sink's, to each output dtype's accuracy.
_MAX_LSE = {torch.float32: 2.0**9, torch.float16: 2.0**13, torch.bfloat16: 2.0**15}


def kernel_for(spec: Spec) -> CpuKernel | None:
    """The kernel, if it takes the spec. It is private, so a release may lack it."""
    if spec.softcap or spec.alibi or spec.value_dim > spec.head_dim:
        return None
    return getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


def attend(
    kernel: CpuKernel, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> OutLse:
    """`q` is `[n, Hkv, rows, D]`, `k` and `v` are `[n, Hkv, keys, D]`, and `mask` is additive."""
    if q.shape[2] == 1 and q.dtype != torch.float32:  # Its 16-bit product is faster with two rows than with one.
        out, lse = attend(kernel, torch.cat([q, q], 2), k, v, mask, scale)
        return out[:, :, :1], lse[:, :, :1]
    return kernel(_dense(q), _dense(k), _dense(v), attn_mask=mask, scale=scale)


def attend_causal(kernel: CpuKernel, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> OutLse:
    """Under the kernel's own causal mask, which is aligned at the top left. `q` is `[n, Hq, queries, D]`."""
    return kernel(_dense(q), _dense(k), _dense(v), is_causal=True, scale=scale)


def _dense(x: torch.Tensor) -> torch.Tensor:
    """The kernel assumes a last stride of 1, and does not check it."""
    return x if x.stride(3) == 1 else x.contiguous()


def may_have_lost_nan(lse: torch.Tensor) -> bool:
    """With less than one SIMD vector of keys, the kernel gives a row of NaN an output and LSE of 0 (torch 2.13)."""
    return not lse.numpy().all()


def in_range(lse: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether float32 was enough for the scores behind an LSE on the CPU. An overflow shows as NaN, which fails."""
    return bool(np.abs(lse.numpy()).max() < _MAX_LSE[dtype])


def is_valid(lse: torch.Tensor, dtype: torch.dtype) -> bool:
    """`in_range` and not `may_have_lost_nan`, in fewer calls: this runs once for every small sub-batch."""
    magnitudes = np.abs(lse.numpy())
    return bool(magnitudes.min() > 0 and magnitudes.max() < _MAX_LSE[dtype])
