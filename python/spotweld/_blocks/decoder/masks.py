"""Reads the mask that a model has made for SDPA, and finds which keys each query sees.

An accelerated model keeps its configuration, so its hooks and any module that was left alone still
get the mask that they expect.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from spotweld._backends.keys import KeyRange, Keys, ListedKeys, can_read, first_run

_read_masks = WeakIdKeyDictionary()
"""For each mask: the last layer that used it, its version and the batch size then, and its keys."""


def keys_of(mask: Any, shape: tuple[int, int, int], window: int | None, layer: int) -> Keys | None:
    """The keys for a call of `(B, queries, keys)`, or None if our operators cannot express them.

    The layers of a forward pass share the result. A user may change the mask between two passes.
    """
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.numel() == 0:
        return None
    if mask.shape != (shape[0], 1, *shape[1:]) and mask.shape != (1, 1, *shape[1:]):
        return None
    if is_compiling():
        return _read(mask, shape[0], window)
    state = None if mask.is_inference() else mask._version, shape[0]
    last_layer, last_state, keys = _read_masks.get(mask, (layer, None, None))
    if layer <= last_layer or state != last_state:
        keys = _read(mask, shape[0], window)
    _read_masks[mask] = layer, state, keys
    return keys  # type: ignore[no-any-return]


def _read(mask: Tensor, batch: int, window: int | None) -> Keys | None:
    seen = mask[:, 0]
    queries, keys = seen.shape[1:]
    if queries == 1:
        return ListedKeys.of(seen[:, 0].expand(batch, keys))
    if not can_read(mask):
        return None
    # Suppose that the batch is causal and padded on the left, and compare that mask with this one.
    starts, ends = first_run(seen.any(1))
    places = torch.arange(keys, device=mask.device)
    positions = (ends.unsqueeze(1) + torch.arange(-queries, 0, device=mask.device)).unsqueeze(2)
    first = starts.view(-1, 1, 1)
    if window is not None:
        first = first.maximum(positions - window + 1)
    if not torch.equal(seen, (places <= positions).logical_and_(places >= first)):
        return None
    limits = None if window is None else (window - 1, 0)
    return KeyRange(True, limits, starts.expand(batch), ends.expand(batch))
