"""The guards around PEFT's adapters, which merge by adding to a weight and unmerge by subtracting.

Each of those writes rounds an FP8 weight, and the errors would pile up. So a merged adapter keeps
a copy of the earlier weight in host memory, which is freed when it is unmerged or unloaded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from spotweld.nn import _distributed
from spotweld.nn._checkpoints import Method
from spotweld.nn._codes import Codes, refuse_values
from spotweld.nn._weight import QuantizedWeight

_KEPT = "_spotweld_unmerged"


def keeping_the_weight(merge: Method) -> Method:
    def guarded(adapter: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(weight := _weight_of(adapter), QuantizedWeight):
            return merge(adapter, *arguments, **keywords)
        unmerged = _take_kept(adapter) if adapter.merged else weight._moved(device="cpu")
        try:
            with _layout_known(weight):
                return merge(adapter, *arguments, **keywords)
        finally:  # Of several adapters, some may be merged before one raises.
            if adapter.merged and unmerged is not None:
                vars(adapter)[_KEPT] = unmerged, _checksum(_weight_of(adapter))

    return guarded


def restoring_the_weight(unmerge: Method) -> Method:
    def guarded(adapter: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(weight := _weight_of(adapter), QuantizedWeight):
            return refusing_beforehand(unmerge)(adapter, *arguments, **keywords)
        unmerged = _take_kept(adapter)
        with _layout_known(weight):
            result = unmerge(adapter, *arguments, **keywords)
        if unmerged is not None and not adapter.merged:
            _weight_of(adapter).data.copy_(unmerged)
        return result

    return guarded


def refusing_beforehand(unmerge: Method) -> Method:
    """PEFT forgets that an adapter was merged before it writes the weight, which may raise."""

    def checked(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for adapter in module.modules():
            is_merged = getattr(adapter, "merged_adapters", None)
            if is_merged and isinstance(_distributed.local(_weight_of(adapter)), Codes):
                refuse_values("unmerging an adapter")
        return unmerge(module, *arguments, **keywords)

    return checked


def giving_values(read: Method) -> Method:
    """DoRA reads the weight in each call, and knows its layout."""

    def guarded(*arguments: Any, **keywords: Any) -> Any:
        weight = read(*arguments, **keywords)
        is_withheld = isinstance(weight, QuantizedWeight) and weight.was_transposed
        return weight.dequantize() if is_withheld else weight

    return guarded


@contextmanager
def _layout_known(weight: QuantizedWeight) -> Iterator[None]:
    """An adapter takes the layer for the `nn.Linear` that it is, whatever it was before."""
    was_transposed, weight.was_transposed = weight.was_transposed, False
    try:
        yield
    finally:
        weight.was_transposed = was_transposed


def _weight_of(adapter: Any) -> Any:
    return getattr(adapter.get_base_layer(), "weight", None)


def _take_kept(adapter: Any) -> Any:
    """The weight from before the merges, or None if something else has written it since."""
    unmerged, checksum = vars(adapter).pop(_KEPT, (None, None))
    is_current = checksum is not None and torch.equal(checksum, _checksum(_weight_of(adapter)))
    return unmerged if is_current else None


def _checksum(weight: QuantizedWeight) -> Tensor:
    """The sums of each row's and each column's bytes. An inference tensor counts no writes."""
    parts = (weight.codes.view(torch.uint8), weight.scale.view(torch.uint8))
    return torch.cat([part.sum(dim, dtype=torch.int32) for part in parts for dim in (0, 1)]).cpu()
