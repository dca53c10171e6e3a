"""Which type each of a model's layers has, in the words of `layer_types`."""

from collections.abc import Callable, Iterable

from attnhub.core.errors import invalid
from attnhub.models import families
from attnhub.models.config import Config

FULL, SLIDING, CHUNKED, LINEAR = "full_attention", "sliding_attention", "chunked_attention", "linear_attention"
SPARSE = ("indexed_attention", "deepseek_sparse_attention", "compressed_sparse_attention")
COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")
NO_ATTENTION = (LINEAR, "conv", "recurrent", "mlp", "moe")
TYPES = {FULL, SLIDING, CHUNKED, *SPARSE, *COMPRESSED, *NO_ATTENTION}
WINDOW_KEYS = ("sliding_window", "sliding_window_size", "attention_window_size", "local_attention")
DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
LIST_KEYS = ("layer_types", "layers_block_type", "attention_layers")
# Each of these says which layers are attention at all.
HYBRID_KEYS = (
    *(*LIST_KEYS, "hybrid_override_pattern", "block_configs", "block_types", "attn_layer_indices", "full_attn_idxs"),
    *("linear_attn_config", "attn_type_list", "attn_layer_period", "full_attention_interval"),
)
KEYS = (
    *(*WINDOW_KEYS, *HYBRID_KEYS, "attn_layer_offset", "use_sliding_window", "max_window_layers"),
    *("hybrid_layer_pattern", "sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers"),
    *("attention_chunk_size", "index_topk", "sparse_attention_config", "compress_ratios", "compress_rates"),
)

MAX_DEPTH = 10_000
_ANY_DEPTH = 120  # Shows every type of a pattern, for a config that gives no depth.

_OTHER_NAMES = {
    **dict.fromkeys(("attention", "global", "hybrid", "*"), FULL),
    **dict.fromkeys(("local", "hybrid_sliding"), SLIDING),
    **dict.fromkeys(("mamba", "M"), LINEAR),
    **dict.fromkeys(("minimax_m3_sparse", "qwen_sparse_attention"), SPARSE[0]),
    "-": "mlp",
    "E": "moe",
}


def window(config: Config) -> int | None:
    """The sliding layers' window as the config gives it, or None if windows are off."""
    if not config.flag("use_sliding_window", default=not config.family.startswith("qwen")):
        return None
    keys = ("window_size",) if config.family == "gpt_neo" else WINDOW_KEYS
    return max(config.integer(*keys, low=-1) or 0, 0) or None


def block_attention(block: Config) -> Config | None:
    """The attention of one of `block_configs`, unless that block skips it or has a linear layer in its place."""
    if (attention := block.child("attention")) is None:
        raise block.missing("attention")
    if attention.flag("no_op") or attention.flag("replace_with_linear"):
        return None
    for key, value in attention.values.items():
        if value and key != "n_heads_in_group":
            raise attention.bad(key, "null, as attnhub does not understand this key")
    return attention


def _attends(config: Config) -> Callable[[int], bool]:
    """Which layers of a hybrid model are attention at all."""
    if (listed := config.items(int, "attn_layer_indices", "full_attn_idxs")) is not None:
        return lambda i: i in listed
    if (linear := config.child("linear_attn_config")) and (from_one := linear.items(int, "full_attn_layers")):
        return lambda i: i + 1 in from_one
    if flags := config.items(int, "attn_type_list"):
        return lambda i: flags[i % len(flags)] == 1
    if config.find("block_configs"):
        attends = [block_attention(block) is not None for block in config.children("block_configs")]
        return lambda i: i < len(attends) and attends[i]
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


def _chooses(config: Config) -> Callable[[int], bool]:
    sparse = config.child("sparse_attention_config")
    if sparse is None or not sparse.flag("use_sparse_attention", default=True):
        return lambda i: False
    flags = sparse.items(int, "sparse_attention_freq") or [1]
    return lambda i: flags[i % len(flags)] == 1


def in_usual_words(types: Iterable[str]) -> list[str]:
    return [_OTHER_NAMES.get(name, name) for name in types]


def depth(config: Config) -> int | None:
    return config.integer(*DEPTH_KEYS, high=MAX_DEPTH)


def layer_types(config: Config) -> tuple[list[str], bool]:
    """Each layer's type, and whether the config says how many layers there are."""
    if listed := config.items(str, *LIST_KEYS) or config.text("hybrid_override_pattern"):
        types = in_usual_words(listed)[: depth(config)]  # Some go on to list the layers that draft tokens.
        if unknown := sorted(set(types) - TYPES):
            key = config.prefix + (config.find(*LIST_KEYS) or "hybrid_override_pattern")
            raise invalid(f"{config.source}: {key}", ", ".join(unknown), "types of layer that attnhub understands")
        return types, True
    if ratios := config.items(int, "compress_ratios"):
        # DeepSeek V4's indexer chooses among the rows that stand for 4 tokens. Coarser ones are all seen.
        return [{0: SLIDING, 4: COMPRESSED[0]}.get(ratio, COMPRESSED[1]) for ratio in ratios[: depth(config)]], True
    tests = {SPARSE[0]: _chooses(config), CHUNKED: _chunks(config), SLIDING: _slides(config)}
    attends, layers = _attends(config), depth(config)
    types = [
        next((kind for kind, test in tests.items() if test(i)), FULL) if attends(i) else LINEAR
        for i in range(layers or _ANY_DEPTH)
    ]
    return types, layers is not None
