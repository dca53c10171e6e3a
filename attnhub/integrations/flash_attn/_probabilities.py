"""The third result of `return_attn_probs=True`, which is how flash-attn's callers ask for the LSE."""

from typing import NoReturn

import torch

from attnhub.core.errors import Unsupported


def _refuse(*args: object, **keywords: object) -> NoReturn:
    raise Unsupported("return_attn_probs: attnhub gives the output and the LSE, and no attention probabilities")


class _NoProbabilities:
    """It can be unpacked into a name and dropped. Anything else that a tensor is good for raises."""

    __torch_function__: object = classmethod(_refuse)
    __array__ = __reduce__ = __getitem__ = __len__ = __float__ = __int__ = __abs__ = __neg__ = __invert__ = _refuse
    __eq__ = __ne__ = __ge__ = __gt__ = __le__ = __lt__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        _refuse()

    def __repr__(self) -> str:
        return "<attnhub gives no attention probabilities>"


NO_PROBABILITIES = _NoProbabilities()
