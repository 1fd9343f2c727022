"""Places several parameters in one buffer, so that one matmul can read them as one weight.

Each parameter gets its own storage object, a slice of the buffer, so code that saves or moves
tensors sees no sharing. Nothing is cached in a module: `merged` checks the addresses on each call,
and so notices a parameter that was moved or replaced. The buffer is freed with the parameters.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

_BUFFERS: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
"""Each buffer, by the storage of its first part."""


def can_merge(parts: Sequence[Any]) -> bool:
    """Whether they are distinct plain tensors that differ only in their number of rows."""
    plain = [part for part in parts if type(part) in (Parameter, Tensor) and part.numel() > 0]
    kinds = {(part.device, part.dtype, part.shape[1:]) for part in plain}
    return len(set(map(id, plain))) == len(parts) and len(kinds) == 1 and not plain[0].is_meta


def merge(parts: Sequence[Tensor]) -> None:
    """Copies the parameters into one buffer, unless they are still in one."""
    if merged(parts) is not None:
        return
    with torch.inference_mode(parts[0].is_inference()):
        buffer = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]))
        memory, start = buffer.untyped_storage(), 0
        for part in parts:
            slot = buffer.new_empty(0).set_(memory[start : start + part.nbytes])
            part.data = slot.view(part.shape).copy_(part.data)
            start += part.nbytes
    _BUFFERS[parts[0].untyped_storage()] = buffer


def merged(parts: Sequence[Tensor]) -> Tensor | None:
    """`torch.cat(parts)` with no copy, or None if they are no longer where `merge` put them."""
    buffer = _BUFFERS.get(parts[0].untyped_storage())
    if buffer is None:
        return None
    address = start = buffer.data_ptr()
    for part in parts:
        if part is None or part.data_ptr() != address or not part.is_contiguous():
            return None
        address += part.nbytes
    return buffer if address == start + buffer.nbytes and buffer.dtype is parts[0].dtype else None
