"""A layer in a few words."""

from attnhub.core.spec import Spec


def in_words(spec: Spec, sizes: tuple[int, int] | None = None) -> str:
    """A spec in a line, without what is at its default. `sizes` replace its head sizes of K and V."""
    head_dim, value_dim = sizes or (spec.head_dim, spec.value_dim)
    size = head_dim if value_dim == head_dim else f"{head_dim} (V {value_dim})"
    dtype, kv_dtype = (str(each).removeprefix("torch.") for each in (spec.dtype, spec.kv_dtype))
    words = {
        f"{spec.q_heads}/{spec.kv_heads} heads of {size}": True,
        dtype: True,
        f"{kv_dtype} cache": spec.kv_dtype != spec.dtype,
        f"pages of {spec.page_size}" if spec.page_size else spec.kv: True,
        spec.layout: spec.layout != "NHD",
        "not causal": not spec.causal,
        f"window {spec.sliding_window or spec.window_size}": spec.sliding_window or spec.window_size,
        f"chunks of {spec.attention_chunk}": spec.attention_chunk,
        f"softcap {spec.softcap or 0:g}": spec.softcap,
        f"scale {spec.softmax_scale:.4g}": spec.softmax_scale != head_dim**-0.5,
        "ALiBi": spec.alibi,
        "sinks": spec.sinks,
    }
    return ", ".join(word for word, applies in words.items() if applies)
