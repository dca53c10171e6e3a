"""Which calls the sparse kernels take, and with which tiles."""

from collections.abc import Iterator
from dataclasses import replace

from attnhub.core.spec import Spec
from attnhub.core.values import power_of_two
from attnhub.kernels.attention import config
from attnhub.kernels.attention.config import KernelConfig
from attnhub.kernels.attention.sm90 import config as dense
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.launch import Target

_MAX_FP8_ROW = 640  # Bytes. A tile of longer rows does not fit in the registers beside the accumulator.


def portable(spec: Spec, variant: Variant, target: Target) -> Iterator[KernelConfig]:
    """The decode kernel's tiles, without what it does for consecutive keys."""
    for c in config.portable_decode(spec, variant, target, spec.group):
        yield replace(c, shared=None, shared_rows=0, fp8_pairs=False, key_align=1, tile_align=1, max_registers=None)


def is_for_sm90(spec: Spec, variant: Variant, arch: str) -> bool:
    row = spec.head_dim + spec.value_dim * (not variant.value_in_key)
    fits = spec.value_dim <= 512 and (spec.kv_dtype == spec.dtype or row <= _MAX_FP8_ROW)
    return fits and not dense.refusal(spec, variant, arch)


def sm90(spec: Spec, variant: Variant, target: Target) -> Iterator[KernelConfig]:
    c = config.base_config(spec, variant, target)
    head_tile, head_rest = config.two_tiles(c.head_dim, 64)
    value_tile = max(power_of_two(c.value_dim), 64)
    value_in_key = variant.value_in_key and value_tile == head_tile
    heads = min(max(power_of_two(c.group), 8), 64)
    warps = 4 if heads * value_tile <= (64 if c.fp8 else 128) * 128 else 8  # By a thread's accumulators.
    c = replace(c, head_tile=head_tile, head_rest=head_rest, value_tile=value_tile, value_in_key=value_in_key)
    yield replace(c, tile_rows=heads, mma_rows=heads, tile_keys=64, num_warps=warps, num_stages=1, fp8_pairs=False)


def is_for_sm90_wide(spec: Spec, variant: Variant, arch: str) -> bool:
    """Absorbed MLA with so many heads that the products take longer than gathering."""
    latent = variant.value_in_key and spec.value_dim == config.two_tiles(spec.head_dim, 64)[0] == 512
    return latent and spec.group > 32 and not dense.wide_refusal(spec, variant, arch)


def sm90_wide(spec: Spec, variant: Variant, target: Target) -> Iterator[KernelConfig]:
    return dense.prefill(spec, variant, target, spec.group)
