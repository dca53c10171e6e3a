"""Ways of presenting a cache to a vendor's kernel without copying it."""

import torch

from attnhub.core.step import Step
from attnhub.core.support import Refusal


class FixedTensors:
    """For a graph plan, keeps each name's tensor at one address from step to step."""

    def __init__(self, fixed: bool) -> None:
        self._fixed = fixed
        self._kept: dict[str, torch.Tensor] = {}

    def keep(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """The first step's tensor itself, which later steps overwrite."""
        kept = self._kept.setdefault(name, values) if self._fixed else values
        return kept if kept is values else kept.copy_(values)


class LivePages:
    """A step's page table and KV lengths, without the pages that a sliding window has left behind.

    Tiled kernels load from the start of the tile that the window begins in, and multiply what they masked by 0, which
    keeps a NaN. Dropping a sequence's first pages shifts its positions, so it is done only where `Mask.is_window`.
    In a graph plan both tensors keep their addresses.
    """

    table: torch.Tensor
    kv_lens: torch.Tensor
    max_kv_len: int

    def __init__(self, fixed: bool) -> None:
        self._fixed = FixedTensors(fixed)

    def update(self, step: Step) -> None:
        mask, page_size = step.spec.mask, step.spec.page_size
        assert page_size
        if not (mask.hides_past and mask.is_window):
            self.table, self.kv_lens, self.max_kv_len = step.page_table, step.kv_lens, step.max_kv_len
            return
        self.max_kv_len = min(step.max_kv_len, mask.max_live_keys(step.max_q_len) + page_size - 1)
        dropped = mask.first_live_key(step.q_lens, step.kv_lens) // page_size
        columns = dropped[:, None] + torch.arange(max(1, -(-self.max_kv_len // page_size)), device=step.device)
        table = step.page_table.gather(1, columns.clamp_(max=step.page_table.shape[1] - 1))
        self.table = self._fixed.keep("table", table)
        self.kv_lens = self._fixed.keep("kv_lens", step.kv_lens - dropped * page_size)


def span(x: torch.Tensor) -> int:
    """The elements from the first of `x` to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def as_nhd(cache: torch.Tensor, layout: str) -> torch.Tensor:
    return cache.transpose(1, 2) if layout == "HND" else cache


def pitch(cache: torch.Tensor) -> int:
    """Rows from one page of `[pages, page, Hkv, D]` to the next, or 0 if that is not a whole number."""
    pages, slots = cache.shape[:2]
    if pages == 1 or slots == 1:
        return slots
    rows, rest = divmod(cache.stride(0), cache.stride(1))
    return 0 if rest else rows


def as_rows(cache: torch.Tensor) -> torch.Tensor:
    """A view `[rows, Hkv, D]` in which page i starts at row `i * pitch(cache)`."""
    pages, slots, *rest = cache.shape
    strides = cache.stride()
    return cache.as_strided(((pages - 1) * pitch(cache) + slots, *rest), (strides[slots > 1], *strides[2:]))


def refuse_rows(k: torch.Tensor, v: torch.Tensor, multiple: int = 1) -> Refusal | None:
    """Refuse unless `as_rows` gives K and V the same row numbers, within int32, with pages `multiple` rows apart."""
    rows = pitch(k)
    if rows < k.shape[1] or rows != pitch(v) or rows % multiple or rows * len(k) >= 2**31:
        return Refusal("needs K and V that can be numbered as one run of rows", "use contiguous caches")
    return None
