"""The keys that a call of `sparse` has chosen, as backends get them."""

from typing import NamedTuple

import torch

from attnhub.core.hardware import PLATFORMS
from attnhub.core.spec import DTYPES, FP8_DTYPES, KV_KINDS, LAYOUTS, MAX_HEAD_DIM
from attnhub.core.step import Step
from attnhub.core.support import Support

MAX_LIST = 65_536  # Entries in one list. Models bring about 2,048.
MAX_CHOSEN = 4_194_304  # Keys that one list stands for: its entries times `block_size`.
# What a call's options and tensors may use. Its spec is causal, since positions after the query's own are skipped.
FEATURES = (
    *("causal", "any_scale", "softcap_tanh", "sinks", "lse"),
    *("float_scales", "tensor_scales", "head_scales", "any_strides"),
)


class Chosen(NamedTuple):
    """A list of keys for each row of q. The tensors are int32 or int64, on q's device, and their values are unchecked.

    A negative entry, a slot outside the cache and a position after the query's own are skipped. A repeated entry
    counts twice. Rows of q past the batch's tokens have no key. Cache rows that no entry names may hold NaN.
    """

    indices: torch.Tensor  # `[tokens, 1 or Hkv, n]` with n >= 1, and a last stride of 1.
    counts: torch.Tensor | None  # `[tokens]` and contiguous. The backend clamps them to 0..n.
    block_size: int
    # None if entries are slots. Layers share it, so only `kv`, `layout` and `page_size` of its spec are this call's.
    step: Step | None


def full_support(features: tuple[str, ...] = (), needs: tuple[str, ...] = ()) -> Support:
    """The row of a backend that runs today's `sparse` at every size on any device, and has these `features` too."""
    return Support(
        platforms=PLATFORMS,
        dtypes=DTYPES,
        fp8=FP8_DTYPES,
        kv=KV_KINDS,
        layouts=LAYOUTS,
        head_dims=range(1, MAX_HEAD_DIM + 1),
        value_dims=range(1, MAX_HEAD_DIM + 1),
        features=(*FEATURES, *features),
        needs=needs,
    )
