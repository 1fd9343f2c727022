"""Lets the layers of one forward pass share what they derive from a tensor that they all get."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

_Result = TypeVar("_Result")

_results = WeakIdKeyDictionary()
"""For each tensor: the last layer that used it, its version and the key then, and the result."""


def once_per_pass(
    tensor: Tensor, layer: int, key: object, derive: Callable[[], _Result]
) -> _Result:
    """`derive()`, or its result for an earlier layer that had the same tensor and key.

    A user or a CUDA graph's owner may change the tensor between passes, so each pass derives anew.
    """
    if is_compiling():
        return derive()
    state = None if tensor.is_inference() else tensor._version, key
    last_layer, last_state, result = _results.get(tensor, (layer, None, None))
    if layer <= last_layer or state != last_state:
        result = derive()
    _results[tensor] = layer, state, result
    return result  # type: ignore[no-any-return]
