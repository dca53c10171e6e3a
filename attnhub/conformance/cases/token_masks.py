"""Draws a case's `key_ranges` and `tree_mask`."""

import numpy as np

from attnhub.conformance.cases.case import Case

_FAR = 2**32  # A range that ends at this plus a little would end at that little if it wrapped to int32.


def draw(case: Case) -> dict[str, np.ndarray]:
    """The batch's keywords, int64 with a row per token. Their own generator leaves the other draws alone."""
    rng, lengths = np.random.default_rng([case.seed, 1]), list(enumerate(zip(case.queries, case.keys, strict=True)))
    masks = {}
    if case.key_ranges:
        each = {"wild": _wild, "spans": _spans, "documents": _documents}[case.ranges]
        masks["key_ranges"] = np.concatenate([each(case, b, np.arange(n - q, n), n, rng) for b, (q, n) in lengths])
    if case.tree_mask:
        masks["tree_mask"] = np.concatenate([(_bits if b % 2 else _tree)(q, rng) for b, (q, _) in lengths])
    return masks


def _wild(case: Case, b: int, positions: np.ndarray, kv_len: int, rng: np.random.Generator) -> np.ndarray:
    """Each range overlaps its query's other masks, so that both matter."""
    mask, turn, inner = case.spec.mask, np.arange(len(positions)) + b, b % 3 == 0
    low, high = (kv_len // 3, kv_len - min(kv_len // 5, 21)) if inner else (0, kv_len)
    low, high = (mask.first_key(positions) - 9).clip(low, high), (mask.end_key(positions) + 9).clip(low, high)
    start = rng.integers(low, (low + high) // 2 + 1)
    end = rng.integers((start + high + 1) // 2, high + 1)
    if not inner:
        start = np.select([turn % 4 == 3, turn % 8 == 4], [kv_len - _FAR, -3], start)
        end = np.select([turn % 4 == 2, turn % 8 == 4], [_FAR + 1, kv_len + 70], end)
    # Ranges that hold no key may lie anywhere, and bring none into use.
    nowhere = [turn % 11 == 3, turn % 11 == 5, turn % 23 == 9, turn % 23 == 18]
    start = np.select(nowhere, [min(kv_len, 2), kv_len, kv_len, -40], start)
    end = np.select(nowhere, [min(kv_len, 2), 1, kv_len + 30, 0], end)
    return np.stack([start, end], 1)


def _spans(case: Case, b: int, positions: np.ndarray, kv_len: int, rng: np.random.Generator) -> np.ndarray:
    size, padding = kv_len // 7 + 2, 0 if b % 2 else kv_len // 4
    block = (kv_len - 1 - positions) // size  # Counted from the end, so that a few new tokens lie in an image.
    end = np.where(block % 3 == 0, kv_len - block * size, positions + 1)
    return np.stack([np.full_like(end, padding), end], 1)


def _documents(case: Case, b: int, positions: np.ndarray, kv_len: int, rng: np.random.Generator) -> np.ndarray:
    edges = np.concatenate([[0], np.sort(rng.integers(0, kv_len + 1, 4)), [kv_len]])
    own = edges.searchsorted(positions, "right").clip(1, len(edges) - 1)
    return np.stack([edges[own - 1], edges[own]], 1)


def _tree(tokens: int, rng: np.random.Generator) -> np.ndarray:
    """Each token sees itself and its ancestors."""
    rows: list[int] = []
    for token in range(tokens):
        rows.append(1 << token | (rows[rng.integers(token // 2, token)] if token > 1 else 0))
    return np.array(rows, np.uint64).view(np.int64)


def _bits(tokens: int, rng: np.random.Generator) -> np.ndarray:
    """A token may be hidden from itself, and may see later ones."""
    return rng.integers(0, 2**64, tokens, np.uint64).view(np.int64)
