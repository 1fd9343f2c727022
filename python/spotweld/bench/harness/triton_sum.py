"""A kernel that does little but read. Importing this module needs Triton."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def _block_sums(words: tl.tensor, sums: tl.tensor, count: tl.tensor, size: tl.constexpr) -> None:
    block = tl.program_id(0)
    index = block * size + tl.arange(0, size)
    tl.store(sums + block, tl.sum(tl.load(words + index, mask=index < count, other=0)))


def block_sums(words: Tensor, size: int, warps: int) -> Tensor:
    """Sums each run of `size` elements. The vector must have fewer than 2^31 elements."""
    sums = words.new_empty(triton.cdiv(len(words), size))
    _block_sums[(len(sums),)](words, sums, len(words), size, num_warps=warps)
    return sums
