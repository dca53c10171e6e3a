"""What an attention kernel is specialised on, and the tile sizes for it. No length is among these."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from attnhub.kernels.arguments import Memory
from attnhub.kernels.launch import Target
from attnhub.spec import FP8_DTYPES, Spec

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_HOPPER_SHARED = 224 * 1024  # For the rings; barriers take the rest.


@dataclass(frozen=True, repr=False, kw_only=True)
class OutputConfig:
    """The part of `Config` that `combine` takes, so that more calls share one compiled kernel."""

    q_heads: int
    group: int
    value_dim: int
    dtype: Any
    overlap: bool
    interpreted: bool
    value_tile: int
    value_tiles: int
    heads: int  # Programs a record: KV heads times value tiles.
    wide: bool = False
    tile_rows: int = 16

    def __repr__(self) -> str:
        """Triton puts this in its cache keys and function names, so it is short but tells every config apart."""
        return "C" + hashlib.sha256(repr(list(vars(self).items())).encode()).hexdigest()[:20]

    def for_compiler(self) -> tl.constexpr:
        """As a kernel's argument. A plain integer from an attribute cannot go into a shape, so each is wrapped."""
        sizes: dict[str, Any] = {name: tl.constexpr(value) for name, value in vars(self).items() if type(value) is int}
        return tl.constexpr(dataclasses.replace(self, **sizes))


@dataclass(frozen=True, repr=False, kw_only=True)
class Config(OutputConfig):
    """The kernels' compile-time argument `C`."""

    kv: str
    page_size: int  # 0 without pages.
    head_dim: int
    dot_dtype: Any
    fp8: str  # As in "e4m3fn", or empty.
    native_fp8: bool
    paired: bool  # FP8 is loaded as 16-bit pairs.
    softcap: str | None
    fast_tanh: bool
    windowed: bool
    head_tile: int  # A power of two. With head_rest, another or 0, it covers head_dim.
    head_rest: int
    x: int  # The innermost size of a blocked K, or 0.
    align: int  # Key tiles start at multiples of this.
    value_in_key: bool  # V's tile is K's, so it is not loaded again.
    dot_rows: int = 16  # At least tile_rows, and enough for the tensor cores.
    tile_keys: int = 64
    warps: int = 4
    stages: int = 3
    run: int = 16  # Neighbouring records of one head that run side by side.
    hopper: bool = False  # The rest is for that kernel alone.
    box: int = 0  # Keys in a TMA box, or 0 for no TMA.
    q_stages: int = 0
    consumer_registers: int = 0

    @property
    def output(self) -> OutputConfig:
        return OutputConfig(**{field.name: getattr(self, field.name) for field in dataclasses.fields(OutputConfig)})


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _split(width: int, least: int) -> tuple[int, int]:
    """Two powers of two that cover `width`, or one and 0 if two would be no smaller."""
    whole = max(power_of_two(width), least)
    rest = max(power_of_two(max(width - whole // 2, 1)), least)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def base_config(spec: Spec, target: Target, memory: Memory) -> Config:
    """Everything but the tile sizes."""
    fp8 = str(spec.kv_dtype).removeprefix("torch.float8_") if spec.kv_dtype in FP8_DTYPES else ""
    head_tile, head_rest = _split(spec.head_dim, 16)
    value_tile = min(max(power_of_two(spec.value_dim), 16), 512)
    if spec.value_dim > 512:
        value_tile = 128
    value_tiles = -(-spec.value_dim // value_tile)
    native_fp8 = target.sm >= 89 and fp8 in ("e4m3fn", "e5m2")
    whole = spec.head_dim == head_tile >= 32 and spec.value_dim == value_tile >= 32 and not memory.v_in_k
    return Config(
        kv=spec.kv,
        page_size=spec.page_size or 0,
        q_heads=spec.q_heads,
        group=spec.group,
        head_dim=spec.head_dim,
        value_dim=spec.value_dim,
        dtype=_DTYPES[spec.dtype],
        dot_dtype=tl.float16 if fp8 and spec.dtype != torch.float32 else _DTYPES[spec.dtype],
        fp8=fp8,
        native_fp8=native_fp8,
        paired=native_fp8 and fp8 == "e4m3fn" and spec.dtype != torch.float32 and whole and memory.vectorised,
        softcap=spec.softcap_fn if spec.softcap else None,
        fast_tanh=target.sm >= 75 and spec.dtype == torch.bfloat16 and (spec.softcap or 0) <= 64,
        windowed=spec.window[0] >= 0,
        overlap=target.overlaps,
        interpreted=target.arch == "interpreter",
        head_tile=head_tile,
        head_rest=head_rest,
        value_tile=value_tile,
        value_tiles=value_tiles,
        heads=spec.kv_heads * value_tiles,
        x=memory.x,
        align=math.gcd(spec.page_size, 16) if memory.v_along_keys and spec.page_size else 1,
        value_in_key=memory.v_in_k and value_tile == head_tile and value_tiles == 1,
    )


def _bytes_a_key(c: Config) -> int:
    size = 1 if c.fp8 else c.dtype.primitive_bitwidth // 8
    return (c.head_tile + c.head_rest + (0 if c.value_in_key else c.value_tile)) * size


def _shrinking(c: Config) -> Iterator[Config]:
    """`c`, then configs that need ever less shared memory."""
    yield c
    while c.tile_keys > 16 or c.stages > 1 or c.dot_rows > 16:
        if c.tile_keys > 16 and c.stages <= 2:
            c = dataclasses.replace(c, tile_keys=c.tile_keys // 2)
        elif c.stages > 1:
            c = dataclasses.replace(c, stages=c.stages - 1)
        else:
            c = dataclasses.replace(c, tile_rows=c.dot_rows // 2, dot_rows=c.dot_rows // 2)
        yield c


def _fitting_keys(c: Config, target: Target, budget: int, most: int) -> int:
    """The largest key tile of which one stage stays within `budget` bytes and a third of the shared memory."""
    return max(16, min(most, power_of_two(min(budget, target.shared // 3) // _bytes_a_key(c) + 1) // 2))


def narrow_configs(c: Config, target: Target, rows: int) -> Iterator[Config]:
    """Decode tiles for `rows` packed rows a sequence, best first."""
    exact = c.dtype == tl.float32
    tile_rows = min(power_of_two(rows), 16 if exact else max(16, min(64, 8192 // c.value_tile)))
    keys = _fitting_keys(c, target, 16_384 if exact else 40_960, 32 if exact else 128 if c.paired else 64)
    warps = 4
    if target.sm and not exact and not c.fp8 and _bytes_a_key(c) <= 256 and tile_rows <= 16:
        keys, warps = 32, 2  # More, smaller programs hide the start of each short piece.
    elif target.sm and not exact and c.value_in_key and keys == 32 and target.shared > 200_000:
        keys, warps = 64, 8
    c = dataclasses.replace(c, tile_rows=tile_rows, dot_rows=max(tile_rows, 16), tile_keys=keys, warps=warps)
    return _shrinking(dataclasses.replace(c, stages=3 if target.sm else 2))


def wide_configs(c: Config, target: Target) -> Iterator[Config]:
    """Prefill tiles for the portable kernel, best first."""
    exact, width = c.dtype == tl.float32, max(c.head_tile + c.head_rest, c.value_tile)
    if exact:
        rows, keys, warps = 32 if width <= 128 else 16, 32 if width <= 64 else 16, 4
    else:
        rows = 128 if width <= 192 else 64 if width <= 256 else 32
        keys, warps = _fitting_keys(c, target, 40_960, 64), 4 if width <= 64 or not target.sm else 8
        warps = 4 if rows == 64 else warps
    if c.interpreted:  # Its time goes by operations, not by elements.
        rows, keys = 64, 64
    stages = 3 if target.sm and not exact else 2
    return _shrinking(
        dataclasses.replace(
            c, wide=True, paired=False, tile_rows=rows, dot_rows=rows, tile_keys=keys, warps=warps, stages=stages
        )
    )


def hopper_config(c: Config, tma: bool) -> Config:
    """Tiles for the Gluon kernel."""
    head_tile, head_rest = _split(c.head_dim, 64)
    value_tile = max(power_of_two(c.value_dim), 64)
    head = head_tile + head_rest
    keys = 128 if value_tile <= 128 and 256 * head + 512 * (head + value_tile) <= _HOPPER_SHARED else 64
    q_bytes, stage_bytes = 256 * head, 2 * keys * (head + value_tile)
    q_stages = 2 if 2 * q_bytes + 2 * stage_bytes <= _HOPPER_SHARED else 1
    box = math.gcd(c.page_size, keys) if c.page_size else keys
    box = box if box >= 64 and tma else 0
    return dataclasses.replace(
        c,
        wide=True,
        hopper=True,
        head_tile=head_tile,
        head_rest=head_rest,
        value_tile=value_tile,
        value_in_key=False,
        tile_rows=128,
        dot_rows=128,
        tile_keys=keys,
        q_stages=q_stages,
        consumer_registers=224 if value_tile > 128 else 208,
        stages=min(4, (_HOPPER_SHARED - q_stages * q_bytes) // stage_bytes),
        run=1 if c.heads <= 8 else 64,  # Few heads share their keys in L2 anyway, and then read whole rows of q.
        box=box,
        align=math.gcd(c.page_size, keys) if c.page_size else 1,
    )
