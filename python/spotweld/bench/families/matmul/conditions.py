"""Keeps the operands of a matmul cold while it is timed."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld.bench.harness.timing import rotation_size

SKINNY_ROWS = 16
_STREAMED_ROWS = 256
"""Up to this many rows, a matmul may read its weight once, and have L2 evict that first."""
_STREAMED_BYTES = 2 * 10**9
"""The size of such a matmul's rotation. Whatever L2 held beforehand stays there, so part of the
usual, smaller rotation would never be cold."""

_Operands = TypeVar("_Operands")


def rotation(operands: _Operands, rows: int, out_bytes: int) -> list[_Operands]:
    """Returns the operands, and enough copies of them that every call starts cold."""
    tensors = [t for t in pytree.tree_leaves(operands) if t is not None]
    size = sum(t.nbytes for t in tensors) + out_bytes
    streamed = rows <= _STREAMED_ROWS and tensors[0].is_cuda
    copies = max(_STREAMED_BYTES // size, 1) if streamed else rotation_size(size) - 1
    return [operands, *(pytree.tree_map_only(Tensor, torch.clone, operands) for _ in range(copies))]
