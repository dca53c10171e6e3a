"""The masks that a plan's spec announces, against those that its batches bring."""

import dataclasses
import functools

from attnhub.core.errors import invalid
from attnhub.core.spec import TOKEN_MASKS, Spec


def masks_of(spec: Spec) -> tuple[str, ...]:
    """As in `Metadata.masks`."""
    return tuple(name for name in TOKEN_MASKS if getattr(spec, name))


@functools.lru_cache(maxsize=256)
def with_masks(spec: Spec, masks: tuple[str, ...]) -> Spec:
    return dataclasses.replace(spec, key_ranges="key_ranges" in masks, tree_mask="tree_mask" in masks)


def spec_for(spec: Spec, masks: tuple[str, ...], graph: bool) -> Spec:
    """The spec for a batch with other masks than `spec` announces. It may bring more, unless graphs would miss them."""
    for name in TOKEN_MASKS:
        if getattr(spec, name) and name not in masks:
            raise invalid("batch", f"no {name}", "a batch with it, as the plan's spec announces it")
        if graph and name in masks and not getattr(spec, name):
            raise invalid("batch", f"one with {name}", f"none, or a graph plan whose spec has {name}=True")
    return with_masks(spec, masks)
