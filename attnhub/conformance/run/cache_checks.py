"""Runs the cases of cache writes, RoPE and merging against their float64 definitions."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from attnhub.api.cache import ops as api
from attnhub.api.cache.rope_padded import rope_padded
from attnhub.conformance import criterion
from attnhub.conformance.cases import storage
from attnhub.conformance.cases.cache_case import CacheCase, MergeCase, RopePaddedCase, RopeWriteCase, WriteCase
from attnhub.conformance.cases.inputs import Draws, divisor, oracle_device, scale_arguments
from attnhub.conformance.cases.placement import far_pages
from attnhub.conformance.run.checks import captured
from attnhub.conformance.run.outcome import Judge
from attnhub.core.batch import Batch
from attnhub.core.cache_calls import Rope
from attnhub.reference import cache as oracle

_POSITIONS = (257, 4095, 65_535, 0)


def _untouched(judge: Judge, name: str, cache: torch.Tensor) -> None:
    """Once the rows that were due to be written are poison again, the whole cache must be."""
    poison = storage.bits(storage.fill(cache.new_empty(1), math.nan)).item()
    held = storage.bits(cache)
    judge.require(held.amin() == poison and held.amax() == poison, f"{name} changed outside the rows due to be written")


def _write(judge: Judge, backend: str, case: WriteCase, device: torch.device) -> None:
    draws, form, tokens, where = Draws(case.seed, device), case.form, case.tokens, oracle_device(device)
    count = 2 * tokens // form.page_size + 5
    boundary = storage.far_boundary(form, device, count) if case.far else 0
    pages = far_pages(count, boundary, case.far) if case.far else np.arange(count)
    form = form._replace(pages=int(pages.max()) + 1)
    caches = storage.allocate_far(form, boundary, "nan", device) if case.far else None
    caches = caches or storage.allocate(form, case.storage, "nan", device)
    turn, at = np.divmod(draws.numpy.permutation(count * form.page_size)[:tokens], form.page_size)
    live = np.arange(tokens) % 5 != 3
    wanted = torch.from_numpy(np.where(live, pages[turn] * form.page_size + at, -1)).to(device)

    heads = (case.q_heads, case.kv_heads, case.kv_heads)
    widths = [n * size for n, size in zip(heads, (form.head_dim, form.head_dim, form.value_dim), strict=True)]
    parts = draws.normal(tokens, sum(widths)).to(case.dtype).split(widths, 1)
    q, k, v = (part.unflatten(1, (n, -1)) for part, n in zip(parts, heads, strict=True))
    options = scale_arguments(case.scales, case.kv_heads, device)
    options.update(layout=case.layout, backend=backend)
    given = (options.get(name, 1.0) for name in ("k_scale", "v_scale"))
    scales = [divisor(x if isinstance(x, float) else x.to(where)) for x in given]
    slots, right = torch.full_like(wanted, -1), [x.to(where).double() for x in (q, k, v)]
    call: Any = partial(api.write_kv, k, v, *caches, slots, **options)
    if rotates := isinstance(case, RopeWriteCase):
        angles = draws.normal(300, (case.rotary_dim or case.head_dim) // 2) * 3
        cos, sin, positions = angles.cos(), angles.sin(), torch.from_numpy(draws.numpy.integers(0, 300, tokens))
        positions, options["interleaved"] = positions.to(device), case.interleaved
        call = partial(api.rope_write, q, k, v, *caches, positions, slots, cos, sin, **options)
        tables = [table[positions].to(where) for table in (cos, sin)]
        right[:2] = (oracle.rotate(x, tables[0], tables[1], case.interleaved) for x in right[:2])
    if case.graph:
        call()
        call = captured(call, device)
    slots.copy_(wanted)
    result = call()

    if rotates:
        judge.tensor("the rotated q", result, tuple(q.shape), q.dtype, device)
        judge.rows("the rotated q", result, criterion.rounded(right[0], case.dtype))
    rows = torch.from_numpy(pages[turn][live]).to(device), torch.from_numpy(at[live]).to(device)
    for name, cache, values, scale in zip(("k_cache", "v_cache"), caches, right[1:], scales, strict=True):
        exact = form.dtype == case.dtype and case.scales == "none" and not (rotates and name == "k_cache")
        expected = criterion.rounded(values[torch.from_numpy(live)] / scale, None if exact else form.dtype)
        got = form.read(cache, rows)
        judge.rows(name, got.float(), expected)
        form.write(cache, rows, storage.fill(got, math.nan))
        _untouched(judge, name, cache)


def _rope_padded(judge: Judge, backend: str, case: RopePaddedCase, device: torch.device) -> None:
    draws, where, count = Draws(case.seed, device), oracle_device(device), len(case.q_lens)
    tokens, group = sum(case.q_lens), [case.groups] if case.groups else []
    heads = (case.q_heads, case.kv_heads, case.kv_heads)
    xq, xk, xv = (draws.normal(1, tokens, *group, n, case.head_dim).to(case.dtype) for n in heads)
    caches = [xk.new_full((1, count * case.padding, *xk.shape[2:]), math.nan) for _ in "kv"]
    sequence, slot = oracle.new_tokens(list(case.q_lens), list(case.kv_lens))
    dynamic = (True, 512.0, 8.0, 2.0, 24.0) if case.dynamic else (False, *Rope()[3:7])
    rope = Rope(case.theta, case.linear_scale, *dynamic, case.adjacents, case.internal_dtype)  # type: ignore[arg-type,call-arg]
    options: dict[str, Any] = rope._asdict() | {"backend": backend}
    positions = slot
    if case.positions != "slots":
        each = case.positions == "seqpos"
        given = torch.from_numpy(np.resize(_POSITIONS, tokens if each else count))
        positions, options[case.positions] = given if each else slot + given[sequence], given.to(device, torch.int32)
    out = torch.full_like(xq, math.nan) if case.out else None
    batch = Batch.padded(q_lens=case.q_lens, kv_lens=case.kv_lens)
    result = rope_padded(xq, xk, xv, caches[0], caches[1], batch, out_q=out, **options)

    judge.tensor("the rotated q", result, tuple(xq.shape), xq.dtype, device)
    judge.require(out is None or out is result, "`out_q` was not what came back")
    angles, rows = oracle.angles(rope, positions.to(where), case.head_dim), (sequence * case.padding + slot).to(device)
    for name, got, source in (("the rotated q", result[0], xq), ("cache_k", caches[0][0, rows], xk)):
        right = oracle.rotate(source[0].to(where), angles.cos(), angles.sin(), case.adjacents)
        judge.rows(name, got, criterion.rotated(right, case.dtype, None if case.internal_dtype == "f64" else angles))
        judge.require(not case.elementwise or criterion.close(got, right), f"an element of {name} is beyond its bound")
    judge.rows("cache_v", caches[1][0, rows], criterion.rounded(xv[0].to(where).double(), None))
    for name, cache in zip(("cache_k", "cache_v"), caches, strict=True):
        storage.bits(cache)[0, rows] = storage.bits(storage.fill(cache.new_empty(1), math.nan))
        _untouched(judge, name, cache)


def _merge(judge: Judge, backend: str, case: MergeCase, device: torch.device) -> None:
    draws, where, sides = Draws(case.seed, device), oracle_device(device), []
    for every in (3, 4):
        out = draws.normal(case.tokens, case.q_heads, case.head_dim).to(case.dtype)
        lse = draws.normal(case.tokens, case.q_heads) * 2 + case.lift
        out[::every], lse[::every] = math.nan, -math.inf
        sides += [out, lse]
    result = api.merge(*sides, backend=backend)
    out, lse = oracle.merge(*(x.to(where) for x in sides))
    spread = out.square().sum(-1)  # The sides are independent, so their weighted squares add up to about this.
    judged = torch.ones(case.tokens, dtype=torch.bool, device=where)
    judge.attention(result, sides[0], criterion.attention_expected(out, lse, spread, case.dtype, judged), lse=True)


def check(judge: Judge, backend: str, case: CacheCase, device: torch.device) -> None:
    if isinstance(case, WriteCase):
        _write(judge, backend, case, device)
    elif isinstance(case, RopePaddedCase):
        _rope_padded(judge, backend, case, device)
    else:
        assert isinstance(case, MergeCase)
        _merge(judge, backend, case, device)
