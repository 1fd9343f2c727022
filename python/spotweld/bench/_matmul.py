"""What the benchmarks of the matmuls share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld._core import native
from spotweld.bench._timing import Call, rotation_size

SKINNY_ROWS = 16
_CHECKED_ROWS = 32
_STREAMED_BYTES = 2 * 10**9
"""The skinny kernels' loads leave L2 first, so part of the usual rotation would stay there."""

_Operands = TypeVar("_Operands")


@contextmanager
def portable_path(device: torch.device) -> Iterator[None]:
    limit, before = native.export("limit_backend"), native.export("cuda_backend")(device.index)
    limit("portable")
    try:
        yield
    finally:
        limit(before)


def rotation(operands: _Operands, rows: int, out_bytes: int) -> list[_Operands]:
    """The operands, and enough copies that every call starts cold."""
    tensors = [t for t in pytree.tree_leaves(operands) if t is not None]
    size = sum(t.nbytes for t in tensors) + out_bytes
    streamed = rows <= SKINNY_ROWS and tensors[0].is_cuda
    copies = _STREAMED_BYTES // size if streamed else rotation_size(size) - 1
    return [operands, *(pytree.tree_map_only(Tensor, torch.clone, operands) for _ in range(copies))]


def checked_rows(rows: int, device: torch.device) -> Tensor:
    """Some from all over a result."""
    return torch.linspace(0, rows - 1, min(rows, _CHECKED_ROWS)).long().to(device)


def check(calls: Mapping[str, Sequence[Call]], rows: Tensor, exact: Tensor) -> None:
    """Each contender's first call must give `exact` in those rows."""
    for name, (call, *_) in calls.items():
        error = (call()[rows] - exact).norm() / exact.norm()
        assert error < 0.01, f"{name} is off by {error:.3f}"
