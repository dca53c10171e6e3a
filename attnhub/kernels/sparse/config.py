"""Which calls the sparse kernels take, and with which tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnhub.core.spec import Spec
from attnhub.core.values import power_of_two
from attnhub.kernels.attention import config
from attnhub.kernels.attention.config import KernelConfig
from attnhub.kernels.attention.sm90.config import refusal
from attnhub.kernels.attention.variant import Variant
from attnhub.kernels.launch import Target

_SPARE_BYTES = 2048  # Of shared memory in each CTA, for the driver and for reductions.
_MAX_FP8_ROW = 640  # Bytes. A tile of longer rows does not fit in the registers beside the accumulator.


@dataclass(frozen=True, repr=False, kw_only=True)
class SparseConfig(KernelConfig):
    positions: bool = False  # Whether the entries are positions in a batch, or else slots.
    block_size: int = 1
    early: bool = True


def portable(spec: Spec, variant: Variant, target: Target) -> Iterator[SparseConfig]:
    """The decode kernel's tiles, without what it does for consecutive keys."""
    for c in config.portable_decode(spec, variant, target, spec.group):
        plain = replace(c, shared=None, shared_rows=0, fp8_pairs=False, key_align=1, tile_align=1, max_registers=None)
        yield SparseConfig(**vars(plain))


def sm90_refusal(spec: Spec, variant: Variant, arch: str) -> str | None:
    if reason := refusal(spec, variant, arch):
        return reason
    if spec.value_dim > 512:
        return "it takes values up to 512"
    row = spec.head_dim + spec.value_dim * (not variant.value_in_key)
    return (
        f"it takes FP8 rows up to {_MAX_FP8_ROW} bytes" if spec.kv_dtype != spec.dtype and row > _MAX_FP8_ROW else None
    )


def sm90(spec: Spec, variant: Variant, target: Target) -> Iterator[SparseConfig]:
    c = config.base_config(spec, variant, target)
    head_tile, head_rest = config.two_tiles(c.head_dim, 64)
    value_tile = max(power_of_two(c.value_dim), 64)
    value_in_key = variant.value_in_key and value_tile == head_tile
    heads = min(max(power_of_two(c.group), 8), 64)
    warps = 4 if heads * value_tile <= (64 if c.fp8 else 128) * 128 else 8  # By a thread's accumulators.
    fixed = 2 * heads * (head_tile + head_rest + 64) + _SPARE_BYTES
    stage = 2 * 64 * (head_tile + head_rest + value_tile * (not value_in_key))
    alone = 2 * (fixed + stage) > target.shared_memory + _SPARE_BYTES or warps == 8
    c = replace(c, head_tile=head_tile, head_rest=head_rest, value_tile=value_tile, value_in_key=value_in_key)
    c = replace(c, tile_rows=heads, mma_rows=heads, tile_keys=64, num_warps=warps, fp8_pairs=False)
    two_stages = alone and not c.fp8 and fixed + 2 * stage <= target.shared_memory
    yield SparseConfig(**vars(replace(c, num_stages=2 if two_stages else 1)))
