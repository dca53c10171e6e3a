"""Seeded calls, and what flash-attn's documentation says of them, in float64."""

import math
import random
from dataclasses import dataclass

import torch

from attnhub.conformance import criterion
from attnhub.integrations import flash_attn

FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")


def rotate(x, cos, sin, positions, interleaved):
    pairs, out = cos.shape[1], x.double().clone()
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    turned = torch.complex(out[..., halves[0]], out[..., halves[1]]) * turn
    out[..., halves[0]], out[..., halves[1]] = turned.real, turned.imag
    return out.to(x.dtype)


def attend(q, k, v, seq, a):
    """One sequence's output, LSE, and the spread that the criterion needs."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q.double(), k) * (a.get("softmax_scale") or q.shape[-1] ** -0.5)
    if (cap := a.get("softcap", 0)) > 0:
        scores = cap * (scores / cap).tanh()
    ahead = (torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None])[:, None]
    if (slopes := a.get("alibi_slopes")) is not None:
        scores -= (slopes[seq] if slopes.ndim == 2 else slopes)[:, None] * ahead.abs()
    left, right = a.get("window_size", (-1, -1))
    right = 0 if a.get("causal") else right
    scores.masked_fill_(((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0)), -math.inf)
    weights, lse = scores.softmax(-1).nan_to_num(), scores.logsumexp(-1)
    spread = torch.einsum("qhk,kh->qh", weights.square(), v.square().sum(-1))
    return torch.einsum("qhk,khd->qhd", weights, v), lse.where(lse > -math.inf, math.inf), spread


def rows_of(a, seq, cache, start, end):
    """Where a sequence's slots from `start` to `end` are in a cache."""
    slots, size = torch.arange(start, end), cache.shape[1]
    if "block_table" in a:
        return a["block_table"][seq].long()[slots // size], slots % size
    return int(a["cache_batch_idx"][seq]) if "cache_batch_idx" in a else seq, slots


def dense_sequences(a):
    return zip(a["q"], a["k"], a["v"], strict=True)


def varlen_sequences(a):
    cu_q, cu_k = a["cu_seqlens_q"].tolist(), a["cu_seqlens_k"].tolist()
    for seq in range(len(cu_q) - 1):
        start, end = cu_k[seq : seq + 2]
        rows = rows_of(a, seq, a["k"], 0, end - start) if "block_table" in a else slice(start, end)
        yield a["q"][cu_q[seq] : cu_q[seq + 1]], a["k"][rows], a["v"][rows]


def kvcache_sequences(a):
    """Also appends to the caches."""
    k_cache, v_cache, lengths = a["k_cache"], a["v_cache"], a.get("cache_seqlens")
    if lengths is None:
        lengths = k_cache.shape[1] * (a["block_table"].shape[1] if "block_table" in a else 1)
    for seq, q in enumerate(a["q"]):
        end = lengths if isinstance(lengths, int) else int(lengths[seq])
        if "k" in a:
            k = a["k"][seq]
            if "rotary_cos" in a:
                tables, interleaved = (a["rotary_cos"], a["rotary_sin"]), a.get("rotary_interleaved", True)
                steps = a.get("causal", False) or tuple(a.get("window_size", (-1, -1))) != (-1, -1)
                q = rotate(q, *tables, end + torch.arange(len(q)) * steps, interleaved)
                k = rotate(k, *tables, end + torch.arange(len(k)), interleaved)
            rows = rows_of(a, seq, k_cache, end, end + len(k))
            k_cache[rows], v_cache[rows], end = k, a["v"][seq], end + len(k)
        rows = rows_of(a, seq, k_cache, int(a["cache_leftpad"][seq]) if "cache_leftpad" in a else 0, end)
        yield q, k_cache[rows], v_cache[rows]


SEQUENCES = dict(zip(FUNCTIONS, (dense_sequences, varlen_sequences, kvcache_sequences), strict=True))


@dataclass
class Case:
    function: str
    arguments: dict

    def __call__(self):
        return getattr(flash_attn, self.function)(**self.arguments)

    def check(self, run=None):
        """Judges the result of `run()`, by default the call, against what the arguments hold before it."""
        a = {name: x.detach().cpu().clone() if torch.is_tensor(x) else x for name, x in self.arguments.items()}
        result, q = (run or self)(), a["q"]
        out, lse = result[:2] if a.get("return_attn_probs") or a.get("return_softmax_lse") else (result, None)
        each = [attend(*tensors, seq, a) for seq, tensors in enumerate(SEQUENCES[self.function](a))]
        right, right_lse, spread = map(torch.cat, zip(*each, strict=True))
        expected = criterion.attention_expected(right, right_lse, spread, q.dtype, torch.ones(len(right), dtype=bool))
        assert (out.shape, out.dtype, out.is_contiguous()) == ((*q.shape[:-1], right.shape[-1]), q.dtype, True)
        assert criterion.scores(out.detach().flatten(0, -3), right, expected.unit).max() <= criterion.LIMIT
        if lse is not None:
            assert (lse.mT.shape, lse.dtype, lse.is_contiguous()) == (q.shape[:-1], torch.float32, True)
            assert criterion.lse_scores(lse.detach().mT.flatten(0, -2), expected).max() <= criterion.LIMIT
        if "k_cache" in a:
            ulps = 2 * torch.finfo(q.dtype).eps * ("rotary_cos" in a)
            k_cache, v_cache = (self.arguments[name].detach().cpu() for name in ("k_cache", "v_cache"))
            torch.testing.assert_close(k_cache, a["k_cache"], rtol=ulps, atol=ulps, equal_nan=True)
            torch.testing.assert_close(v_cache, a["v_cache"], rtol=0, atol=0, equal_nan=True)


class Draw:
    """Makes a case's tensors. `longest` bounds the keys of a sequence."""

    def __init__(self, seed, device, longest=40):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.device, self.longest, pick = device, longest, self.random.choice
        self.dtype, self.dim = pick([torch.float16, torch.bfloat16, torch.float32]), pick([32, 59, 64, 128])
        (self.q_heads, self.kv_heads), self.seqs = pick([(2, 2), (3, 1), (4, 2)]), pick([1, 2, 3])
        self.index_dtype = pick([torch.int32] * 3 + [torch.int64])

    def chance(self, p=0.5):
        return self.random.random() < p

    def floats(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def heads(self, *shape):
        """Contiguous, or with the heads before the tokens in memory."""
        x = self.floats(*shape, self.dim)
        return x.transpose(-3, -2).contiguous().transpose(-3, -2) if self.chance(0.25) else x

    def index(self, values):
        x = torch.tensor(values, dtype=self.index_dtype, device=self.device)
        return torch.stack([x, x], -1)[..., 0] if self.chance(0.15) else x

    def queries(self):
        return self.random.choice([1, 1, 3, self.random.randint(9, self.longest // 2)])

    def options(self):
        sides = [-1, 0, self.random.randint(1, self.longest), 2**31 - 1]
        shape = self.random.choice([(self.q_heads,), (self.seqs, self.q_heads)])
        drawn = {
            "softmax_scale": 0.11,
            "causal": True,
            "window_size": (self.random.choice(sides), self.random.choice(sides)),
            "softcap": 2.0,
            "alibi_slopes": 0.3 * torch.rand(shape, generator=self.generator).to(self.device),
        }
        return {name: value for name, value in drawn.items() if self.chance(0.4)}

    def pages(self):
        size = self.random.choice([1, 16, 256])
        width = -(-self.longest // size)
        order = torch.randperm(self.seqs * width + 2, generator=self.generator)[2:]
        return (len(order) + 2, size), self.index(order.view(self.seqs, width).tolist())

    def flash_attn_func(self):
        q, keys = self.heads(self.seqs, self.queries(), self.q_heads), self.random.randint(1, self.longest)
        k, v = (self.heads(self.seqs, keys, self.kv_heads) for _ in "kv")
        return {"q": q, "k": k, "v": v, "return_attn_probs": self.chance(), "deterministic": self.chance()}

    def flash_attn_varlen_func(self):
        q_lens = [self.queries(), *(self.queries() * self.chance(0.8) for _ in range(self.seqs - 1))]
        kv_lens = [self.random.randint(1, self.longest) * self.chance(0.9) for _ in q_lens]
        a = {"max_seqlen_q": max(q_lens), "max_seqlen_k": max(kv_lens), "return_attn_probs": self.chance()}
        for name, lengths in (("cu_seqlens_q", q_lens), ("cu_seqlens_k", kv_lens)):
            a[name] = self.index(torch.tensor([0, *lengths]).cumsum(0).tolist())
        rows, a["deterministic"] = (sum(kv_lens),), self.chance()
        if self.chance():
            rows, a["block_table"] = self.pages()
        k, v = (self.heads(*rows, self.kv_heads) for _ in "kv")
        return a | {"q": self.heads(sum(q_lens), self.q_heads), "k": k, "v": v}

    def flash_attn_with_kvcache(self):
        queries, rows, seqs, between = self.queries(), (self.seqs, self.longest), self.seqs, self.random.randint
        a = {"q": self.heads(seqs, queries, self.q_heads), "return_softmax_lse": self.chance()}
        a["num_splits"] = self.random.choice([0, 0, 1, 3])
        if self.chance(0.35):
            rows, a["block_table"] = self.pages()
        elif self.chance():
            rows, a["cache_batch_idx"] = (seqs + 2, self.longest), self.index(self.random.sample(range(seqs + 2), seqs))
        a["k_cache"], a["v_cache"] = (self.heads(*rows, self.kv_heads) for _ in "kv")
        if self.chance(0.7):
            new = queries if self.chance(0.6) else between(1, 5)
            a["k"], a["v"] = (self.heads(seqs, new, self.kv_heads) for _ in "kv")
            if self.chance(0.7):
                slots = rows[1] * (a["block_table"].shape[1] if "block_table" in a else 1)
                angles = 3 * self.floats(slots, self.random.choice([8, self.dim // 2]))
                a |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
                a |= {"rotary_interleaved": False} if self.chance() else {}
        lengths = [between(0, self.longest // 2) for _ in range(seqs)]
        if self.chance(0.3):
            lengths = lengths[:1] * seqs
            a |= {"cache_seqlens": lengths[0]} if "k" in a or self.chance() else {}
        else:
            a["cache_seqlens"] = self.index(lengths)
        if self.chance(0.35):
            a["cache_leftpad"] = self.index([between(0, length) for length in lengths])
        if "cache_seqlens" in a:
            self._poison(a, lengths)
        return a

    def _poison(self, a, lengths):
        """Every slot that holds no key gets NaN."""
        used = torch.zeros(a["k_cache"].shape[:2], dtype=bool)
        host = {name: x.cpu() for name, x in a.items() if name in ("block_table", "cache_batch_idx")}
        for seq, length in enumerate(lengths):
            used[rows_of(host, seq, used, int(a["cache_leftpad"][seq]) if "cache_leftpad" in a else 0, length)] = True
        a["k_cache"][~used] = a["v_cache"][~used] = math.nan

    def case(self, function):
        return Case(function, getattr(self, function)() | self.options())


def drawn(seed, device, longest=40):
    """Half of the seeds are for `flash_attn_with_kvcache`, which has the most arguments."""
    return Draw(seed, device, longest).case(FUNCTIONS[min(seed % 4, 2)])


def plain(device, dim=64):
    draw = Draw(0, device)
    draw.dtype, draw.dim, draw.index_dtype, draw.chance = torch.float16, dim, torch.int32, lambda p=0.5: False
    return draw


def decode_step(device, lengths=(5, 20), **more):
    """A token for each of two sequences, rotated and appended to a paged cache."""
    draw = plain(device)
    k_cache, v_cache = draw.floats(2, 6, 16, 1, 64)
    q, k, v = draw.floats(2, 1, 4, 64).split([2, 1, 1], 2)
    angles = 3 * draw.floats(48, 16)
    a = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "causal": True}
    a |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "cache_seqlens": draw.index(lengths)}
    a |= {"block_table": draw.index([[4, 0, 2], [1, 5, 3]])} | more
    return Case("flash_attn_with_kvcache", {name: x for name, x in a.items() if x is not None})


def prompts(device, **more):
    """Two sequences, packed."""
    draw = plain(device)
    q, k, v = draw.floats(24, 4, 64).split([2, 1, 1], 1)
    a = {"q": q, "k": k, "v": v, "cu_seqlens_q": draw.index([0, 4, 24]), "cu_seqlens_k": draw.index([0, 4, 24])}
    return Case("flash_attn_varlen_func", a | {"max_seqlen_q": 24, "max_seqlen_k": 24, "causal": True} | more)


def dense(device, **more):
    q, k, v = plain(device).floats(2, 10, 4, 64).split([2, 1, 1], 2)
    return Case("flash_attn_func", {"q": q, "k": k, "v": v} | more)
