"""The hardware limit of an operator that only has to read: GPU kernels that add up their input."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from spotweld.bench._timing import Call

_BLOCKS = [(2048, 4), (8192, 8)]
"""Words and warps of a Triton program. Which is faster depends on the size of the tensor."""


@cache
def _readers() -> tuple[dict[str, Callable[[Tensor], Tensor]], list[str]]:
    """Functions of a vector of int32, and a note if they are not the fastest kind."""
    try:
        from spotweld.bench._triton_sum import block_sums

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
    """Contenders that read each tensor in turn, and any notes. The fastest is the limit.

    The tensors are contiguous, and a multiple of 8 KB.
    """
    readers, notes = _readers()
    words = [tensor.view(-1).view(torch.int32) for tensor in tensors]
    return {name: [partial(read, w) for w in words] for name, read in readers.items()}, notes
