"""The memory's limits: calls that only copy, or only read, as many bytes as an operator must.

An operator can beat either limit. It may read more than it writes, where the copy does equal
amounts of both, and it may use dependent launch, which these kernels do not.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from spotweld.bench.harness.timing import Call, rotation_size

_BLOCKS = [(2048, 4), (8192, 8)]
"""The words and warps of a Triton program. Which pair is faster depends on the tensor's size."""


def copy_calls(bytes_moved: int, device: torch.device) -> list[Call]:
    """Returns a rotation of `torch.add(a, 1, out=b)` calls, which each move that many bytes."""

    def one_set() -> Call:
        a = torch.randn(max(bytes_moved // 8, 1), device=device)
        b = torch.empty_like(a)
        return lambda: torch.add(a, 1, out=b)

    return [one_set() for _ in range(rotation_size(bytes_moved))]


@cache
def _readers() -> tuple[dict[str, Callable[[Tensor], Tensor]], list[str]]:
    """Returns kernels that sum a vector of int32, and a note if Triton could not build them."""
    try:
        from spotweld.bench.harness.triton_sum import block_sums

        readers: dict[str, Callable[[Tensor], Tensor]] = {
            f"Triton, {size} words": partial(block_sums, size=size, warps=warps)
            for size, warps in _BLOCKS
        }
        ones = torch.ones(2**20, dtype=torch.int32, device="cuda")
        for name, read in readers.items():
            assert read(ones).sum() == len(ones), f"{name} misses words"
    except Exception as error:  # Triton compiles at run time, and can fail in many ways.
        reason = (str(error) or repr(error)).splitlines()[0]
        fallback = {"torch.sum": lambda words: words.view(-1, 2048).sum(1, dtype=words.dtype)}
        return dict(fallback), [f"the read-only time is torch.sum's, without Triton: {reason}"]
    return readers, []


def read_calls(tensors: Sequence[Tensor]) -> tuple[dict[str, list[Call]], list[str]]:
    """Returns several ways to read each tensor in turn, and any notes. The fastest is the limit.

    The tensors must be contiguous, and their sizes multiples of 8 KB.
    """
    readers, notes = _readers()
    words = [tensor.view(-1).view(torch.int32) for tensor in tensors]
    return {name: [partial(read, w) for w in words] for name, read in readers.items()}, notes
