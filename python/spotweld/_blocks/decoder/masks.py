"""Reads the mask that a model has made for SDPA, and finds which keys each query sees.

An accelerated model keeps its configuration, so its hooks and any module that was left alone still
get the mask that they expect.
"""

from typing import Any

import torch
from torch import Tensor

from spotweld._backends.keys import KeyRange, Keys, ListedKeys, can_read, first_run
from spotweld._backends.transformers_masks import additive
from spotweld._blocks.decoder.passes import once_per_pass


def keys_of(mask: Any, shape: tuple[int, int, int], window: int | None, layer: int) -> Keys | None:
    """The keys for a call of `(B, queries, keys)`, or None if our operators cannot express them."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.numel() == 0:
        return None
    if mask.shape != (shape[0], 1, *shape[1:]) and mask.shape != (1, 1, *shape[1:]):
        return None
    return once_per_pass(mask, layer, shape[0], lambda: _read(mask, shape[0], window))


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


def as_sdpa_mask(mask: Any, layer: int) -> Tensor | None:
    """Eager attention's mask as a boolean one, or None if it may do more than hide keys."""
    if not isinstance(mask, Tensor) or not mask.is_floating_point() or not can_read(mask):
        return None

    def read() -> Tensor | None:
        seen = mask == 0
        return seen if torch.equal(mask, additive(seen, mask.dtype)) else None

    return once_per_pass(mask, layer, None, read)


def as_eager_mask(mask: Any, q: Tensor, keys: int, is_causal: bool, bias: Tensor | None) -> Any:
    """What SDPA would add to the scores of `q`, which is `[B, heads, S, D]`, or None."""
    if mask is None and is_causal:
        mask = q.new_ones(1, 1, q.shape[2], keys, dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = additive(mask, q.dtype)
    return mask if bias is None else bias if mask is None else mask + bias
