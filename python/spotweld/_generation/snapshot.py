"""Describes all that a CUDA graph of a model's step has baked in.

That is every address and every Python value that its modules hold, such as an adapter's scale. A
tensor's contents are left out, because a replay reads them again. A snapshot keeps no module or
tensor alive.
"""

import weakref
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
    state: list[object] = [kernels_of(parts.embeddings), torch.backends.cuda.matmul.fp32_precision]
    for module in parts.path:
        # A plain tensor here is a prompt's, as Qwen-VL's `rope_deltas` is, and no step reads it.
        own = {name: v for name, v in _attributes(module).items() if not isinstance(v, Tensor)}
        state += type(module).forward, own, vars(module.config)
    for module in parts.modules:
        state += type(module).forward, list(module._modules), _attributes(module)
    memory: list[UntypedStorage] = []
    return _describe(state, memory), memory


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _describe(value: Any, memory: list[UntypedStorage]) -> object:
    if type(value) in _VALUES:
        return value
    if isinstance(value, dict):
        return [(key, _describe(item, memory)) for key, item in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [_describe(item, memory) for item in value]
    if isinstance(value, Tensor):
        return _describe_tensor(value, memory)
    try:
        return id(value), weakref.ref(value)  # A new object may get the id of a dead one.
    except TypeError:  # It is a small value, such as a NumPy number.
        return value


def _describe_tensor(tensor: Tensor, memory: list[UntypedStorage]) -> object:
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return context, [_describe(getattr(tensor, name), memory) for name in names]
    memory.append(tensor.untyped_storage())
    # PyTorch passes a scalar on the host to a GPU's kernel by value.
    scalar = tensor.item() if tensor.is_cpu and tensor.dim() == 0 else None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), scalar
