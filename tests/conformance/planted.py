"""An honest backend that rounds as fused kernels do, and variants of it that each have one fault from the field."""

import dataclasses
import math
import os
import signal
import time

import torch

import attnhub
from attnhub.backends.reference import ReferenceBackend
from attnhub.core.hardware import PLATFORMS
from attnhub.core.support import FEATURES

_ROW = attnhub.Support(
    platforms=PLATFORMS,
    dtypes=(torch.bfloat16, torch.float16, torch.float32),
    kv=("paged",),
    head_dims=(16, 32),
    groups=range(1, 17),
    features=FEATURES.keys()
    - {"alibi", "float_scales", "tensor_scales", "cuda_graph"}
    - {"key_ranges", "tree_mask", "head_scales", "sequence_slopes"},
    needs=("host_lens",),
)


class Honest(attnhub.Backend):
    """Rounds `q * scale` and the probabilities to q's dtype, which is as coarse as honest kernels get."""

    name = "honest"
    rank = 500
    rows = (_ROW,)
    masked_score = -math.inf

    def update(self, step):
        step = step.live
        self.lengths = list(zip(step.host_q_lens.tolist(), step.host_kv_lens.tolist(), strict=True))
        self.table = step.page_table

    def scale(self):
        return self.spec.softmax_scale

    def keys(self, q_len, kv_len):
        return self.spec.mask.first_live_key(q_len, kv_len), kv_len

    def gather(self, cache, pages, slots):
        return cache[pages, slots]

    def kv_heads(self):
        return torch.arange(self.spec.q_heads, device=self.device) // self.spec.group

    def cap(self, scores):
        cap = self.spec.softcap
        return cap * (scores / cap).tanh() if self.spec.softcap_fn == "tanh" else scores / (1 + scores.abs() / cap)

    def hidden(self, i, j, q_len, kv_len):
        (left, right), back = self.spec.window, i + kv_len - q_len - j
        outside = ((back > left) & (left >= 0)) | ((-back > right) & (right >= 0)) | (j >= kv_len)
        return outside | (self.chunk(back + j, kv_len) != self.chunk(j, kv_len))

    def chunk(self, position, kv_len):
        return position // self.spec.attention_chunk if self.spec.attention_chunk else position * 0

    def row_max(self, scores):
        return scores.amax(-1, keepdim=True).nan_to_num(nan=math.nan, neginf=0)

    def row_sum(self, p, row_max):
        return p.sum(-1, keepdim=True)

    def weigh(self, p, values):
        return p.to(self.spec.dtype).float() @ values

    def finish(self, out, lse):
        return out, lse

    def run(self, q, k, v, out, extras):
        spec, first = self.spec, 0
        sinks = q.new_full(q.shape[1:2], -math.inf, dtype=torch.float32) if extras.sinks is None else extras.sinks
        lse = sinks.repeat(len(q), 1)
        out.zero_()
        for b, (q_len, kv_len) in enumerate(self.lengths):
            rows, first = slice(first, first + q_len), first + q_len
            if not (q_len and kv_len):
                continue
            i, j = (torch.arange(*ends, device=q.device) for ends in ((q_len,), self.keys(q_len, kv_len)))
            at = self.table[b, j // spec.page_size].long(), j % spec.page_size
            keys, values = (self.gather(x, *at).float().transpose(0, 1)[self.kv_heads()] for x in (k, v))
            scores = (q[rows] * self.scale()).float().transpose(0, 1) @ keys.mT
            scores = self.cap(scores) if spec.softcap else scores
            scores = scores.masked_fill(self.hidden(i[:, None], j, q_len, kv_len), self.masked_score)
            row_max = self.row_max(scores)
            p = (scores - row_max).exp()
            row_sum = self.row_sum(p, row_max)
            total = row_sum + (sinks[:, None, None] - row_max).exp()
            result = self.weigh(p, values) / total.masked_fill(total == 0, 1)
            out[rows] = result.transpose(0, 1)
            lse[rows] = (row_sum.log() + row_max).logaddexp(sinks[:, None, None])[..., 0].T
        out, lse = self.finish(out, lse)
        return out, lse if spec.return_lse else None


# By name: the backend, and the kind of fault under which the suite must report it.
WRONG = {}


def wrong(name, kind):
    def plant(cls):
        cls.name, WRONG[name] = name, (cls, kind)
        return cls

    return plant


@wrong("scale_2_percent_high", "option")
class ScaleHigh(Honest):
    def scale(self):
        return 1.02 * super().scale()


@wrong("drops_softcap", "option")
class DropsSoftcap(Honest):
    def cap(self, scores):
        return scores


@wrong("int32_offsets", "offsets")
class Int32Offsets(Honest):
    def gather(self, cache, pages, slots):
        return cache[pages * cache.stride(0) % 2**31 // cache.stride(0), slots]


@wrong("reads_page_tails", "unused")
class ReadsPageTails(Honest):
    def keys(self, q_len, kv_len):
        return super().keys(q_len, kv_len)[0], -(-kv_len // self.spec.page_size) * self.spec.page_size


@wrong("assumes_last_stride", "strides")
class AssumesLastStride(Honest):
    def gather(self, cache, pages, slots):
        return cache.as_strided(cache.shape, (*cache.stride()[:-1], 1))[pages, slots]


@wrong("lse_0_when_empty", "empty")
class ZeroWhenEmpty(Honest):
    def finish(self, out, lse):
        return out, lse.nan_to_num(nan=math.nan, neginf=0)


@wrong("freezes_lengths", "graph")
class FreezesLengths(Honest):
    """As if its grid came from the longest sequence at capture."""

    rows = (dataclasses.replace(_ROW, features=(*_ROW.features, "cuda_graph")),)
    longest = None

    def update(self, step):
        super().update(step)
        if self.capacity:
            self.longest = self.longest or max(kv_len for _, kv_len in self.lengths)
            self.lengths = [(q_len, min(kv_len, self.longest)) for q_len, kv_len in self.lengths]


@wrong("shares_a_plan", "stale")
class SharesAPlan(Honest):
    def update(self, step):
        super().update(step)
        SharesAPlan.latest = self.lengths, self.table

    def run(self, *arguments):
        self.lengths, self.table = SharesAPlan.latest
        return super().run(*arguments)


@wrong("lse_in_base_2", "lse")
class LseInBase2(Honest):
    def finish(self, out, lse):
        return out, lse / math.log(2)


@wrong("top_left_mask", "mask")
class TopLeft(Honest):
    def hidden(self, i, j, q_len, kv_len):
        return super().hidden(i + (q_len - kv_len) * (q_len > 1), j, q_len, kv_len)


@wrong("window_one_short", "mask")
class WindowOneShort(Honest):
    def hidden(self, i, j, q_len, kv_len):
        left = self.spec.window[0]
        return super().hidden(i, j, q_len, kv_len) | ((i + kv_len - q_len - j == left) & (left > 0))


@wrong("counts_chunks_from_the_end", "mask")
class ChunksFromTheEnd(Honest):
    def chunk(self, position, kv_len):
        return super().chunk(position - kv_len, kv_len)


@wrong("never_subtracts_the_max", "range")
class Overflows(Honest):
    def row_max(self, scores):
        return torch.zeros_like(scores[..., :1])


@wrong("sums_in_half", "range")
class SumsInHalf(Honest):
    def weigh(self, p, values):
        total = 0
        for tile, part in zip(p.split(64, -1), values.split(64, -2), strict=True):
            total = (total + super().weigh(tile, part)).to(self.spec.dtype)
        return total.float()


@wrong("tf32_products", "range")
class Tf32(Honest):
    def gather(self, cache, pages, slots):
        rows = super().gather(cache, pages, slots)
        return rows.half().float() if rows.dtype == torch.float32 else rows  # Both have 11 bits of precision.


@wrong("masks_with_a_finite_number", "huge")
class FiniteMask(Honest):
    masked_score = -1e30


@wrong("normalises_by_the_lse", "huge")
class NormalisesByLse(Honest):
    def row_sum(self, p, row_max):
        return ((super().row_sum(p, row_max).log() + row_max) - row_max).exp()


@wrong("overflows_a_large_cap", "huge")
class OverflowsCap(Honest):
    def cap(self, scores):
        return super().cap(scores) / self.spec.softcap * (scores.new_tensor(self.spec.softcap) * 2) / 2


@wrong("buffer_in_the_default_dtype", "defaults")
class DefaultDtypeBuffer(Honest):
    def finish(self, out, lse):
        return out, torch.empty(lse.shape, device=self.device).copy_(lse).float()


@wrong("clears_between_the_rows_of_out", "overlap")
class ClearsBetweenRows(Honest):
    def run(self, q, k, v, out, extras):
        if out.stride(0) > out[0].numel():
            out.as_strided(((len(out) - 1) * out.stride(0),), (1,)).zero_()
        return super().run(q, k, v, out, extras)


@wrong("drops_split_remainder", "splits")
class DropsRemainder(Honest):
    def hidden(self, i, j, q_len, kv_len):
        return super().hidden(i, j, q_len, kv_len) | (j < kv_len % (self.spec.num_splits or 1))


@wrong("trusts_a_prefix_by_its_ends", "prefixes")
class TrustsTheEnds(Honest):
    def update(self, step):
        super().update(step)
        self.table = table = self.table.clone()
        for b, own in enumerate(table):
            for other in table[:b][table[:b, 0] == own[0]][:1]:
                pages = int((own == other).nonzero().max()) + 1
                own[:pages] = other[:pages]


@wrong("pads_head_groups", "groups")
class PadsGroups(Honest):
    def kv_heads(self):
        return torch.arange(self.spec.q_heads, device=self.device) >> (self.spec.group - 1).bit_length()


@wrong("splits_by_batch_size", "invariance")
class SplitsByBatchSize(Honest):
    def row_max(self, scores):
        return super().row_max(scores) + 0.1 * min(len(self.lengths), 4)


@wrong("wrong_at_its_smallest_head", "rows")
class WrongAtAnEdge(Honest):
    def scale(self):
        return super().scale() * (2 if self.spec.head_dim == 16 else 1)


@wrong("takes_anything", "refusal")
class TakesAnything(Honest):
    @classmethod
    def supports(cls, spec, hardware, usage):
        return _ROW


class _CacheOnly(Honest):
    """Changes each call before the oracle's own backend runs it."""

    rows = (dataclasses.replace(_ROW, dtypes=(torch.float16,), head_dims=(16,), groups=(1,), features=("causal",)),)

    @classmethod
    def bind_cache_op(cls, op, call):
        run = ReferenceBackend.bind_cache_op(op, call)
        return lambda call: run(cls.change(call))


@wrong("writes_slot_minus_one", "writes")
class WritesSlotMinusOne(_CacheOnly):
    cache_ops = ("write_kv",)

    @staticmethod
    def change(call):
        return call._replace(slots=call.slots.clamp(min=0))


@wrong("positions_in_bfloat16", "rope")
class RoundsPositions(_CacheOnly):
    cache_ops = ("rope_padded",)

    @staticmethod
    def change(call):
        return call if call.seqpos is None else call._replace(seqpos=call.seqpos.bfloat16().long())


class Crashes(Honest):
    name = "crashes"

    def cap(self, scores):
        os.kill(os.getpid(), signal.SIGKILL)


class Hangs(Honest):
    name = "hangs"

    def run(self, *arguments):
        time.sleep(3600)


class CrashesOnLoad(Honest):
    name = "crashes_on_load"

    @classmethod
    def probe(cls):
        os._exit(7)


class Markup(DropsSoftcap):
    name = "<script>alert(1)</script> [red]$(x)"

    def cap(self, scores):
        raise RuntimeError("<img src=x onerror=alert(1)>")
