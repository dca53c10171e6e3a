"""Which type each of a model's layers has, in the words of `layer_types`."""

from collections.abc import Callable

from attnhub.models import families
from attnhub.models.config import Config

FULL, SLIDING, CHUNKED, LINEAR = "full_attention", "sliding_attention", "chunked_attention", "linear_attention"
WINDOW_KEYS = ("sliding_window", "sliding_window_size", "attention_window_size", "local_attention")
DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
LIST_KEYS = ("layer_types", "layers_block_type", "attention_layers")

MAX_DEPTH = 10_000
_ANY_DEPTH = 120  # Shows every type of a pattern, for a config that gives no depth.

_OTHER_NAMES = {
    **dict.fromkeys(("attention", "global", "hybrid", "*"), FULL),
    **dict.fromkeys(("local", "hybrid_sliding"), SLIDING),
    **dict.fromkeys(("mamba", "M"), LINEAR),
    "-": "mlp",
    "E": "moe",
}


def window(config: Config) -> int | None:
    """The sliding layers' window as the config gives it, or None if windows are off."""
    if not config.flag("use_sliding_window", default=not config.family.startswith("qwen")):
        return None
    keys = ("window_size",) if config.family == "gpt_neo" else WINDOW_KEYS
    return max(config.integer(*keys, low=-1) or 0, 0) or None


def _attends(config: Config) -> Callable[[int], bool]:
    """Which layers of a hybrid model are attention at all."""
    if (listed := config.items(int, "attn_layer_indices", "full_attn_idxs")) is not None:
        return lambda i: i in listed
    if (linear := config.child("linear_attn_config")) and (from_one := linear.items(int, "full_attn_layers")):
        return lambda i: i + 1 in from_one
    if flags := config.items(int, "attn_type_list"):
        return lambda i: flags[i % len(flags)] == 1
    if blocks := config.items(str, "block_types"):
        return lambda i: blocks[i % len(blocks)] == "attention"
    if period := config.integer("attn_layer_period"):
        return lambda i: i % period == (config.integer("attn_layer_offset", low=0) or 0)
    every = config.integer("full_attention_interval") or families.LINEAR_PERIOD.get(config.family, 1)
    return lambda i: (i + 1) % every == 0


def _slides(config: Config) -> Callable[[int], bool]:
    family = config.family
    if window(config) is None:
        return lambda i: False
    if flags := config.items(int, "hybrid_layer_pattern"):
        return lambda i: flags[i % len(flags)] == 1
    if isinstance(letters := config.values.get("sliding_window_pattern"), str) and set(letters) == {"L", "G"}:
        return lambda i: letters[i % len(letters)] == "L"
    keys = ("sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers")
    if period := config.integer(*keys, low=0) or families.SLIDING_PERIOD.get(family):
        shift = family not in families.FULL_LAYER_FIRST
        return lambda i: (i + shift) % period != 0 and (i > 0 or family != "mimo_v2_flash")
    if (bound := config.integer("max_window_layers", low=0)) is not None and family != "qwen3_moe":
        return (lambda i: i < bound and i % 2 == 0) if family == "qwen2_moe" else (lambda i: i >= bound)
    return lambda i: True


def _chunks(config: Config) -> Callable[[int], bool]:
    if not config.integer("attention_chunk_size", low=0) or window(config):
        return lambda i: False
    if rotated := config.items(int, "no_rope_layers"):
        return lambda i: rotated[i % len(rotated)] == 1
    period = config.integer("no_rope_layer_interval") or 4
    return lambda i: (i + 1) % period != 0


def layer_types(config: Config) -> tuple[list[str], bool]:
    """Each layer's type, and whether the config says how many layers there are."""
    if listed := config.items(str, *LIST_KEYS) or config.text("hybrid_override_pattern"):
        return [_OTHER_NAMES.get(name, name) for name in listed], True
    depth = config.integer(*DEPTH_KEYS, high=MAX_DEPTH)
    attends, slides, chunks = _attends(config), _slides(config), _chunks(config)
    types = [
        LINEAR if not attends(i) else CHUNKED if chunks(i) else SLIDING if slides(i) else FULL
        for i in range(depth or _ANY_DEPTH)
    ]
    return types, depth is not None
