"""A small call of `sparse`, and its answer by plain softmax."""

import torch

PAGES, PAGE = 6, 4
TABLE = [[4, 1, 3], [0, 5, 2]]


def arguments(device="cpu", tokens=3, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    q, k, v = (torch.randn(shape, generator=generator) for shape in [(tokens, 4, 16), *[(PAGES, PAGE, 2, 16)] * 2])
    indices = torch.randint(-2, 12, (tokens, 7), generator=generator, dtype=torch.int32)
    return {"q": q.to(device, dtype), "k": k.to(device, dtype), "v": v.to(device, dtype), "indices": indices.to(device)}


def by_softmax(q, k, v, indices):
    """`indices` are slots, and those outside the cache are skipped."""
    k, v = (x.flatten(0, 1).repeat_interleave(2, 1).float() for x in (k, v))
    rows = []
    for query, slots in zip(q.float(), indices, strict=True):
        slots = [int(slot) for slot in slots if 0 <= slot < len(k)]
        weights = (torch.einsum("hd,khd->hk", query, k[slots]) / 4).softmax(-1)
        rows.append(torch.einsum("hk,khd->hd", weights, v[slots]))
    return torch.stack(rows).to(q.dtype)


def as_slots(indices, seqs, positions):
    """The slots in `TABLE` of the positions that each token, of this sequence and at this position, may see."""
    lists = zip(indices.tolist(), seqs, positions, strict=True)
    return [[TABLE[b][j // PAGE] * PAGE + j % PAGE for j in own if 0 <= j <= p] for own, b, p in lists]
