"""Describes all that a CUDA graph of a model's step has baked in.

That is every address and every Python value that its modules hold, such as an adapter's scale. A
tensor's contents are left out, because a replay reads them again. A snapshot keeps no module or
tensor alive.
"""

from types import NoneType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from spotweld._blocks.speed import kernels_of
from spotweld._core.scheme import Scheme
from spotweld._generation.parts import Parts

_VALUES = frozenset((NoneType, bool, int, float, str, torch.dtype, Scheme))
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}


def take_snapshot(parts: Parts) -> tuple[object, list[UntypedStorage]]:
    """Also returns the memory that it describes, which must live while a graph runs."""
    memory: list[UntypedStorage] = []
    snapshot: list[object] = [kernels_of(parts.embeddings), torch.backends.cuda.matmul.allow_tf32]
    for module in parts.path:  # Qwen-VL's holds a tensor that each prompt replaces.
        own = {name: value for name, value in vars(module).items() if type(value) in _VALUES}
        snapshot += type(module).forward, own, _describe(vars(module.config), memory)
    for module in parts.modules:
        own = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
        snapshot += type(module).forward, list(module._modules), _describe(own, memory)
    return snapshot, memory


def _describe(value: Any, memory: list[UntypedStorage]) -> object:
    if type(value) in _VALUES:
        return value
    if isinstance(value, dict):
        return [(key, _describe(item, memory)) for key, item in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [_describe(item, memory) for item in value]
    if not isinstance(value, Tensor):
        return id(value)
    if hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        return context, [_describe(getattr(value, name), memory) for name in names]
    memory.append(value.untyped_storage())
    return value.data_ptr(), value.dtype, value.shape, value.stride()
