"""Lays several parameters end to end in memory, so that one matmul can read them as one.

Each keeps a storage of its own, cut from the whole, so whatever saves or moves tensors sees nothing
shared. If one is moved or replaced, `merged` stops finding the whole, which goes with its parts.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

_WHOLES: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
"""By the storage of the first part."""


def can_merge(parts: Sequence[Any]) -> bool:
    """Whether they are distinct plain tensors that differ only in their number of rows."""
    plain = [part for part in parts if type(part) in (Parameter, Tensor) and part.numel() > 0]
    kinds = {(part.device, part.dtype, part.shape[1:]) for part in plain}
    return len(set(map(id, plain))) == len(parts) and len(kinds) == 1 and not plain[0].is_meta


def merge(parts: Sequence[Tensor]) -> None:
    """Moves the parameters, which keep their values, unless they are still merged."""
    if merged(parts) is not None:
        return
    with torch.inference_mode(parts[0].is_inference()):
        whole = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]))
        memory, start = whole.untyped_storage(), 0
        for part in parts:
            place = whole.new_empty(0).set_(memory[start : start + part.nbytes])
            part.data = place.view(part.shape).copy_(part.data)
            start += part.nbytes
    _WHOLES[parts[0].untyped_storage()] = whole


def merged(parts: Sequence[Tensor]) -> Tensor | None:
    """`torch.cat(parts)` with no copy, or None if they do not lie where `merge` put them."""
    whole = _WHOLES.get(parts[0].untyped_storage())
    if whole is None:
        return None
    address = start = whole.data_ptr()
    for part in parts:
        if part is None or part.data_ptr() != address or not part.is_contiguous():
            return None
        address += part.nbytes
    return whole if address == start + whole.nbytes and whole.dtype is parts[0].dtype else None
