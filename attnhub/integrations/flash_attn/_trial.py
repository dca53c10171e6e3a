"""The first-use check of `refresh`. One compiled kernel serves every call, so each process tries it once per device."""

import dataclasses
import warnings

import torch

from attnhub.conformance.run import first_use
from attnhub.core import hardware
from attnhub.core.bounded import Bounded
from attnhub.core.errors import Unsupported
from attnhub.dispatch import registry, select, trust
from attnhub.integrations.flash_attn import _resident
from attnhub.integrations.flash_attn._arguments import Inputs, Options, check
from attnhub.integrations.flash_attn._by_batch import ByBatch
from attnhub.kernels.attention import refresh

_SEQS, _PAGES, _PAGE_SIZE, _HEAD_DIM = 3, 5, 64, 64
_TOLERANCE = 0.02  # Ten roundings of the largest value in float16. One key of a short sequence counts for more.
# Three steps of two kinds of call. The last repeats the one before, and so runs on the work list that it left.
_APPENDS = [{"cache_seqlens": lens} for lens in ([0, 300, 63], [64, 7, 310], [64, 7, 310])]
_PACKED = [
    {"cu_seqlens_q": queries, "cu_seqlens_k": keys}
    for queries, keys in [([0, 1, 2, 3], [0, 1, 301, 310]), *[([0, 1, 1, 2], [0, 290, 295, 297])] * 2]
]

_verdicts: dict[torch.device, bool] = {}
registry.on_change(_verdicts.clear)


def is_trusted(device: torch.device) -> bool:
    """Whether `refresh` may run here. With no verdict, and no way to reach one without waiting, it may not."""
    if select.named_backend(None) or not trust.enabled(device) or refresh.EVIDENCE.covers(hardware.detect(device).arch):
        return True
    if device not in _verdicts and not hardware.capturing(device):
        with first_use.apart(device):
            if first_use.may_wait(device):
                _verdicts[device] = passes(device)
    return _verdicts.get(device, False)


def passes(device: torch.device) -> bool:
    try:
        fault = None if _all_agree(device) else "gave a wrong result"
    except Exception as error:
        fault = f"raised {error!r}"
    if fault:
        message = f"attnhub: flash-attn's functions will plan in every layer on {device}, as the kernel that spares "
        warnings.warn(f"{message}them that {fault} in its first-use check", RuntimeWarning, stacklevel=2)
    return not fault


def _all_agree(device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float16)

    q, angles = drawn(_SEQS, 1, 4, _HEAD_DIM), drawn(_PAGES * _PAGE_SIZE, _HEAD_DIM // 2)
    k, v = drawn(2, _SEQS * _PAGES, _PAGE_SIZE, 2, _HEAD_DIM)
    new_k, new_v = drawn(2, _SEQS, 1, 2, _HEAD_DIM)
    table = torch.randperm(_SEQS * _PAGES, generator=generator, dtype=torch.int32).view(_SEQS, _PAGES)
    appending = Inputs(
        q, k, v, block_table=table, new_k=new_k, new_v=new_v, rotary_cos=angles.cos(), rotary_sin=angles.sin()
    )
    options = Options("kvcache", softmax_scale=None, causal=True, left=-1, right=-1, softcap=0.0, return_lse=True)
    packed = options._replace(function="varlen", max_seqlen_q=1, max_seqlen_k=_PAGES * _PAGE_SIZE)
    return _agree(appending, options, _APPENDS, device) and _agree(
        Inputs(q[:, 0], k, v, block_table=table), packed, _PACKED, device
    )


def _agree(host: Inputs, options: Options, steps: list[dict[str, list[int]]], device: torch.device) -> bool:
    """Whether the steps give on `device`, with lengths that change in place, what `torch` gives on the CPU."""
    host = host._replace(**{name: torch.tensor(values, dtype=torch.int32) for name, values in steps[0].items()})
    x = Inputs._make(each if each is None else each.to(device, copy=True) for each in host)
    (spec, sizes), out, expected = check(x, options), torch.empty_like(x.q), torch.empty_like(host.q)
    ours = _resident.bind(Bounded(1), spec, sizes, options, x, out)
    if ours is None:
        raise Unsupported("triton does not take the check's call")
    theirs = ByBatch(dataclasses.replace(spec, backend="torch"), sizes, options.rotary_interleaved)
    for step in steps:
        for name, values in step.items():
            getattr(x, name).copy_(getattr(host, name).copy_(torch.tensor(values)))
        lse, expected_lse = ours(x, out.fill_(torch.nan)), theirs(host, expected)
        assert lse is not None and expected_lse is not None
        pairs = zip((lse, out, x.k, x.v), (expected_lse, expected, host.k, host.v), strict=True)
        if not all(torch.allclose(got.cpu(), wanted, rtol=0, atol=_TOLERANCE) for got, wanted in pairs):
            return False
    return True
