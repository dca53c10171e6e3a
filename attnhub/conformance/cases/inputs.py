"""Draws a case's tensors so that a wrong kernel cannot pass, and asks the oracle for the right answer."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from attnhub.api.attention import decode, prefill
from attnhub.api.plan import Plan
from attnhub.conformance.cases import storage
from attnhub.conformance.cases.case import SCALES, Case
from attnhub.conformance.cases.placement import Placement, batch_arguments, place
from attnhub.conformance.criterion import Expected, attention_expected
from attnhub.core.batch import Batch
from attnhub.core.spec import KEYWORDS
from attnhub.core.step import offsets
from attnhub.reference.attention import attention

K_SCALE, V_SCALE = 0.37, 1.7
_JUDGED = 48  # Sequences compared with the oracle. In a larger batch the others need only be finite.


class Draws:
    """Random numbers from a seed, leaving every global generator alone."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device, self.numpy = device, np.random.default_rng(seed)
        self._torch = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)

    def normal(self, *shape: int) -> torch.Tensor:
        source = self._torch
        return torch.randn(shape, generator=source, dtype=torch.float32, device=source.device).to(self.device)


def oracle_device(device: torch.device) -> torch.device:
    """Only CUDA and ROCm accelerators are sure to have float64."""
    return device if device.type == "cuda" else torch.device("cpu")


@dataclass
class Inputs:
    """A case's tensors. `keys` and `values` are copies of the stored rows, sequence after sequence."""

    case: Case
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    extras: dict[str, Any]  # What `Plan.run` takes too: slopes, sinks and scales.
    metadata: dict[str, Any]  # The batch's keywords.
    placed: Placement
    keys: torch.Tensor
    values: torch.Tensor

    def batch(self, **changes: Any) -> Batch:
        """A new batch, so that no plan is reused through it."""
        return getattr(Batch, self.case.kv)(**self.metadata | changes)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `prefill` or `decode`, but for `out` and `backend`."""
        return {name: getattr(self.case.spec, name) for name in KEYWORDS if name != "backend"} | self.extras

    def new_out(self) -> torch.Tensor:
        out = self.q.new_full((*self.q.shape[:-1], self.case.spec.value_dim), math.nan)
        return _head_major(out) if self.case.strided_q else out

    def plan(self, backend: str, **limits: Any) -> Plan:
        return Plan(dataclasses.replace(self.case.spec, backend=backend), self.q.device, **limits)

    def part(self, b: int, keys: range) -> "Inputs":
        """Sequence b alone, with only `keys`, which start on a page. Needs host lengths and a dense table."""
        case, metadata = self.case, dict(self.metadata)
        k, v, first = self.k, self.v, b if case.call == "decode" else sum(case.queries[:b])
        metadata["kv_lens"] = [len(keys)]
        if "q_lens" in metadata:
            metadata["q_lens"] = [case.queries[b]]
        if case.kv == "paged":
            metadata["page_table"] = metadata["page_table"][b : b + 1, keys.start // case.page_size :]
        elif case.kv == "padded":
            k, v = (x[b : b + 1, keys.start :] for x in (k, v))
        else:
            k, v = (x[sum(case.keys[:b]) + keys.start :] for x in (k, v))
        for name in self.placed.masks:
            metadata[name] = metadata[name][sum(case.queries[:b]) : sum(case.queries[: b + 1])]
        own = {"alibi_slopes": self.extras["alibi_slopes"][b : b + 1]} if case.sequence_slopes else {}
        q = self.q[first : first + (1 if case.call == "decode" else case.queries[b])]
        return dataclasses.replace(self, q=q, k=k, v=v, extras=self.extras | own, metadata=metadata)

    def attend(self, backend: str | None, batch: Batch | None = None, **changes: Any) -> Any:
        """Make the call through the public API."""
        call = decode if self.case.call == "decode" else prefill
        batch = self.batch() if batch is None else batch
        return call(self.q, self.k, self.v, batch, backend=backend, **self.options | changes)

    @cached_property
    def expected(self) -> Expected:
        """The oracle's answer, with q's leading axes flattened."""
        case, spec, where = self.case, self.case.spec, oracle_device(self.q.device)
        q = self.q.flatten(0, -3).to(where)
        extras: dict[str, Any] = {name: x if isinstance(x, float) else x.to(where) for name, x in self.extras.items()}
        masks = {name: torch.from_numpy(x).to(where) for name, x in self.placed.masks.items()}
        out = q.new_zeros((len(q), spec.q_heads, spec.value_dim), dtype=torch.float64)
        lse, spread = out.new_full(out.shape[:2], -math.inf), out.new_zeros(out.shape[:2])
        if case.sinks:
            lse[:] = extras["sinks"]
        rows, stored = offsets(np.array(case.queries)), offsets(self.placed.ends - self.placed.skipped)
        judged = torch.arange(len(q), device=where) >= sum(case.queries)
        count = len(case.queries)
        for b in np.unique(np.linspace(0, count - 1, min(count, _JUDGED)).round().astype(int)):
            own, held = slice(rows[b], rows[b + 1]), slice(stored[b], stored[b + 1])
            k, v, first = self.keys[held].to(where), self.values[held].to(where), int(self.placed.skipped[b])
            given = extras | {name: x[own] for name, x in masks.items()}
            if case.sequence_slopes:
                given["alibi_slopes"] = extras["alibi_slopes"][b]
            out[own], lse[own], spread[own] = attention(
                spec, q[own], k, v, first_key=first, kv_len=case.keys[b], **given
            )
            judged[own] = True
        return attention_expected(out, lse, spread, spec.dtype, judged)


def _head_major(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(-2, 0).contiguous().movedim(0, -2)


def build(case: Case, device: torch.device) -> Inputs:
    """The inputs of `case`. Live values depend on neither `poison`, `meta` nor `strided_q`."""
    spec, draws = case.spec, Draws(case.seed, device)
    placed = place(case, device, draws.numpy)
    form, per_row = placed.form, case.queries[0] if case.call == "decode" else 1
    rows = sum(case.queries) + case.spare_rows * per_row
    root = math.sqrt(spec.head_dim)
    q = draws.normal(rows, spec.q_heads, spec.head_dim).add_(bool(case.lift))
    q = q.mul_(min(case.logits / (abs(spec.softmax_scale) or 1) / root, 100)).to(spec.dtype)
    if case.far and case.kv == "paged":
        k, v = storage.allocate_far(form, placed.boundary, case.poison, device)
    elif case.storage == "fused":
        q, k, v = _fuse(case, q, form.page_size)
    else:
        k, v = storage.allocate(form, case.storage, case.poison, device)

    # Sequences may share slots, and each is written once so that the outcome is the same on every run.
    slots, shared = np.unique(placed.page * form.page_size + placed.slot, return_inverse=True)
    at = _index(np.divmod(slots, max(form.page_size, 1)), device)
    scales = scale_arguments(case.scales, spec.kv_heads, device)
    if not case.scaled_k:
        scales.pop("k_scale", None)
    k_scale, v_scale = (divisor(scales.get(name, 1.0)) for name in ("k_scale", "v_scale"))
    form.write(v, at, draws.normal(len(slots), spec.kv_heads, spec.value_dim).add_(case.v_mean).div_(v_scale))
    keys = draws.normal(len(slots), spec.kv_heads, spec.head_dim).add_(case.lift / (case.logits * root or 1))
    if case.needles and spec.softmax_scale:
        _plant_needles(case, q, keys, shared, placed)
    if case.level:  # With a power of two in q, each dot product is exact in whatever order it is summed.
        product = case.level / (spec.softmax_scale or 1) / spec.head_dim
        q.fill_(factor := 2.0 ** round(math.log2(abs(product)) / 2))
        keys.fill_(product / factor)
    form.write(k, at, keys.div_(k_scale))
    del keys

    if case.nan_query and (live := sum(case.queries)):
        q[live // 2, -1, 0] = math.nan
    if case.spare_rows:
        q[sum(case.queries) :] = storage.poisons(case.poison)[0]
    if per_row > 1:
        q = q.unflatten(0, (-1, per_row))
    at = _index((placed.page, placed.slot), device)
    q = _head_major(q) if case.strided_q else q
    extras, metadata = _extras(case, draws) | scales, batch_arguments(case, placed, device)
    return Inputs(case, q, k, v, extras, metadata, placed, form.read(k, at), form.read(v, at))


def _index(pair: tuple[np.ndarray, np.ndarray], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(pair[0]).to(device), torch.from_numpy(pair[1]).to(device)


def _fuse(case: Case, q: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    spec = case.spec
    shapes = ((spec.q_heads, spec.head_dim), (spec.kv_heads, spec.head_dim), (spec.kv_heads, spec.value_dim))
    widths = [math.prod(shape) for shape in shapes]
    parts = q.new_full((rows, sum(widths)), storage.poisons(case.poison)[0]).split(widths, 1)
    whole_q, k, v = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
    return whole_q[: len(q)].copy_(q), k, storage.fill(v, storage.poisons(case.poison)[1])


def _plant_needles(case: Case, q: torch.Tensor, keys: torch.Tensor, slot_of: np.ndarray, placed: Placement) -> None:
    """Give a few queries' first head a score far above the rest, at the keys on and just past each edge of its mask.

    A tree's edges are the first new key, the cached one before it, and the last new key that it hides.
    """
    spec, mask, skipped = case.spec, case.spec.mask, placed.skipped
    rows, stored = offsets(np.array(case.queries)), offsets(placed.ends - skipped)
    owners: dict[int, int] = {}  # A shared key takes one sequence's needles. Everyone's would make it huge.
    for b, (q_len, kv_len) in enumerate(zip(case.queries[:_JUDGED], case.keys, strict=False)):
        height = math.log(kv_len + 1) + 2 * case.logits + case.lift
        for i in sorted({0, q_len // 2, q_len - 1}) if q_len else ():
            p, query = i + kv_len - q_len, q[rows[b] + i, 0].float()
            start, end = placed.masks["key_ranges"][rows[b] + i].tolist() if case.key_ranges else (0, kv_len)
            first, last = max(mask.first_key(p), start, 0), min(mask.end_key(p), end, kv_len) - 1
            edges = {first - 1, first, last, last + 1}
            if case.tree_mask:
                bits = int(placed.masks["tree_mask"][rows[b] + i])
                edges.update(p - i + n for n in (-1, 0, *[n for n in range(i) if not bits >> n & 1][-1:]))
            for j in sorted(edges):
                if not skipped[b] <= j < placed.ends[b]:
                    continue
                if owners.setdefault(slot := int(slot_of[stored[b] + j - skipped[b]]), b) == b:
                    key = keys[slot, 0]
                    step = (height / spec.softmax_scale - key @ query) / (query @ query + 1e-9)
                    key.add_(step * query).clamp_(-30, 30)


def scale_arguments(scales: str, kv_heads: int, device: torch.device) -> dict[str, Any]:
    """`k_scale` and `v_scale` as `SCALES[scales]` passes them. Every head's differs, and V's have a stride of 2."""
    given: dict[str, Any] = {}
    spread = torch.tensor(np.geomspace(0.6, 1.7, kv_heads), dtype=torch.float32, device=device)
    by_head = K_SCALE * spread, (V_SCALE / spread).repeat_interleave(2)[::2]
    for name, form, value, each in zip(
        ("k_scale", "v_scale"), SCALES[scales], (K_SCALE, V_SCALE), by_head, strict=True
    ):
        if form:
            given[name] = each if form == "heads" else each.new_tensor([value]) if form == "tensor" else value
    return given


def divisor(scale: float | torch.Tensor) -> float | torch.Tensor:
    """A scale that broadcasts to `[rows, Hkv, D]`."""
    return scale[:, None] if isinstance(scale, torch.Tensor) else scale


def _extras(case: Case, draws: Draws) -> dict[str, Any]:
    """The slopes and the sinks."""
    extras: dict[str, Any] = {}
    heads, device = case.q_heads, draws.device
    if case.alibi:
        # Scaled to the distances at hand: a bias in the thousands would drown the scores in float32's own rounding.
        left = case.spec.window[0]
        span = max(*case.keys, *case.queries, 1)
        span = min(span, left + 1) if left >= 0 and case.causal else span
        slopes = draws.numpy.permutation(np.geomspace(12, 3, heads) / span * (-1.0) ** np.arange(heads))
        if case.sequence_slopes:
            slopes = np.resize([1, -0.8, 0.45], len(case.keys))[:, None] * slopes
        padded = np.concatenate([0 * slopes, slopes], -1)
        extras["alibi_slopes"] = torch.tensor(padded, dtype=torch.float32, device=device)[..., heads:]
    if case.sinks:
        extras["sinks"] = draws.normal(heads) + 3
    return extras
