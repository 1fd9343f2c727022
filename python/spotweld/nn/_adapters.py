"""Guards for merging PEFT adapters into a quantized weight, and for unmerging them.

PEFT merges by adding to the weight and unmerges by subtracting. Each write rounds an FP8 weight,
and the errors would accumulate. So a merged adapter keeps a backup of the earlier weight in host
memory. Unmerging restores the backup, and unloading the adapter frees it.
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

_BACKUP = "_spotweld_unmerged"


def guard_merge(merge: Method) -> Method:
    """Makes an adapter's `merge` back up the weight first."""

    def guarded(adapter: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(weight := _weight_of(adapter), QuantizedWeight):
            return merge(adapter, *arguments, **keywords)
        unmerged = _take_backup(adapter) if adapter.merged else weight._moved(device="cpu")
        try:
            with _without_layout_check(weight):
                return merge(adapter, *arguments, **keywords)
        finally:  # Of several adapters, some may be merged before one raises.
            if adapter.merged and unmerged is not None:
                vars(adapter)[_BACKUP] = unmerged, _checksum(_weight_of(adapter))

    return guarded


def guard_unmerge(unmerge: Method) -> Method:
    """Makes an adapter's `unmerge` restore the backup."""

    def guarded(adapter: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(weight := _weight_of(adapter), QuantizedWeight):
            return guard_unmerge_of_codes(unmerge)(adapter, *arguments, **keywords)
        unmerged = _take_backup(adapter)
        with _without_layout_check(weight):
            result = unmerge(adapter, *arguments, **keywords)
        if unmerged is not None and not adapter.merged:
            _weight_of(adapter).data.copy_(unmerged)
        return result

    return guarded


def guard_unmerge_of_codes(unmerge: Method) -> Method:
    """Refuses to unmerge from a sharded or offloaded weight, before PEFT starts.

    PEFT marks an adapter as unmerged before it writes the weight, so an error from the write itself
    would leave that mark wrong.
    """

    def checked(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for adapter in module.modules():
            is_merged = getattr(adapter, "merged_adapters", None)
            if is_merged and isinstance(_distributed.local(_weight_of(adapter)), Codes):
                refuse_values("unmerging an adapter")
        return unmerge(module, *arguments, **keywords)

    return checked


def guard_dora_read(read: Method) -> Method:
    """Lets DoRA read a GPT-2 weight, which refuses readers that might assume the wrong layout."""

    def guarded(*arguments: Any, **keywords: Any) -> Any:
        weight = read(*arguments, **keywords)
        refuses_reads = isinstance(weight, QuantizedWeight) and weight.was_transposed
        return weight.dequantize() if refuses_reads else weight

    return guarded


@contextmanager
def _without_layout_check(weight: QuantizedWeight) -> Iterator[None]:
    """Lifts a GPT-2 weight's layout check. An adapter rightly treats the layer as `nn.Linear`."""
    was_transposed, weight.was_transposed = weight.was_transposed, False
    try:
        yield
    finally:
        weight.was_transposed = was_transposed


def _weight_of(adapter: Any) -> Any:
    return getattr(adapter.get_base_layer(), "weight", None)


def _take_backup(adapter: Any) -> Any:
    """Removes and returns the backup, or None if the weight was written after the merge."""
    unmerged, checksum = vars(adapter).pop(_BACKUP, (None, None))
    is_current = checksum is not None and torch.equal(checksum, _checksum(_weight_of(adapter)))
    return unmerged if is_current else None


def _checksum(weight: QuantizedWeight) -> Tensor:
    """Row and column sums of the bytes. An inference tensor has no version counter to ask."""
    parts = (weight.codes.view(torch.uint8), weight.scale.view(torch.uint8))
    return torch.cat([part.sum(dim, dtype=torch.int32) for part in parts for dim in (0, 1)]).cpu()
