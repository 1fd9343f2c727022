"""Keeps the operands of a matmul cold while it is timed."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld.bench.harness.timing import rotation_size

SKINNY_ROWS = 16
_STREAMED_BYTES = 2 * 10**9
"""The size of a skinny matmul's rotation. L2 evicts those kernels' loads first, so whatever it held
beforehand stays there, and part of the usual, smaller rotation would never be cold."""

_Operands = TypeVar("_Operands")


def rotation(operands: _Operands, rows: int, out_bytes: int) -> list[_Operands]:
    """Returns the operands, and enough copies of them that every call starts cold."""
    tensors = [t for t in pytree.tree_leaves(operands) if t is not None]
    size = sum(t.nbytes for t in tensors) + out_bytes
    streamed = rows <= SKINNY_ROWS and tensors[0].is_cuda
    copies = _STREAMED_BYTES // size if streamed else rotation_size(size) - 1
    return [operands, *(pytree.tree_map_only(Tensor, torch.clone, operands) for _ in range(copies))]
