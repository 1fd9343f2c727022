"""Checks the tensors of MAX's matmuls under its names, and wraps them as `Quantized` views."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from spotweld._core.dispatch import require_tensor
from spotweld._core.quantized import Quantized
from spotweld._core.scales import fp8_scale_shape
from spotweld._core.scheme import FLOAT_SCALE_DTYPES, FP8_DTYPES, SCALE_DTYPES, Scheme

Block = tuple[int, int]


class Matmul(NamedTuple):
    """The arguments that all MAX matmuls share. In a grouped one, `b` and its scales are stacks."""

    operator: str
    c: Tensor
    a: Tensor
    b: Tensor
    a_scales: Tensor
    b_scales: Tensor
    transpose_b: bool
    b_rank: int = 2


def require(
    call: Matmul, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], rank: int
) -> None:
    """Checks a tensor's dtype and rank, and that it is on the device of `c`."""
    wanted: object
    got: object
    if require_tensor(call.operator, name, tensor).dtype not in dtypes:
        *others, last = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        what, wanted, got = "dtype", f"{', '.join(others)} or {last}", tensor.dtype
    elif tensor.dim() != rank:
        what, wanted, got = "rank", rank, tensor.dim()
    elif tensor.device != call.c.device:
        what, wanted, got = "device", call.c.device, tensor.device
    else:
        return
    raise ValueError(f"{call.operator}: {name} {what} must be {wanted}, got {got}")


def per_tensor(call: Matmul) -> tuple[Quantized, Quantized]:
    """Uses the first element of each scale matrix. MAX's per-tensor quantizer makes all equal."""
    _check(call)

    def wrap(name: str, codes: Tensor, scales: Tensor) -> Quantized:
        if scales.numel() == 0 and codes.numel() != 0:
            raise ValueError(f"{call.operator}: {name} must hold a scale, got {list(scales.shape)}")
        scale = scales[:1, :1] if scales.numel() else scales.new_empty(1)
        return Quantized(codes, scale, Scheme(codes.dtype, (0, 0), scales.dtype))

    b = call.b if call.transpose_b else call.b.mT
    return wrap("a_scales", call.a, call.a_scales), wrap("b_scales", b, call.b_scales)


def per_row(call: Matmul) -> tuple[Quantized, Quantized]:
    _check(call)
    return _in_blocks(call, (1, 0), (1, 0))


def blockwise(call: Matmul, granularity: Sequence[int] | None) -> tuple[Quantized, Quantized]:
    _check(call)
    if granularity is None:
        granularity = _inferred_granularity(call)
    if not (
        isinstance(granularity, tuple | list)
        and len(granularity) == 3
        and all(isinstance(size, (int, torch.SymInt, Integral)) for size in granularity)
        and min(granularity) >= 1
    ):
        raise ValueError(
            f"{call.operator}: the scale granularities must be three integers of at least 1, "
            f"for M, N and K, got {granularity}"
        )
    m, n, k = granularity
    return _in_blocks(call, (m, k), (n, k))


def _check(call: Matmul) -> None:
    """Checks all the operands, except for the shapes of the scales."""
    require(call, "c", call.c, FLOAT_SCALE_DTYPES, 2)
    require(call, "a", call.a, FP8_DTYPES, 2)
    require(call, "b", call.b, FP8_DTYPES, call.b_rank)
    require(call, "a_scales", call.a_scales, SCALE_DTYPES, 2)
    require(call, "b_scales", call.b_scales, SCALE_DTYPES, call.b_rank)
    m, k = call.a.shape
    n, depth = (call.b if call.transpose_b else call.b.mT).shape[-2:]
    if depth != k:
        matrix = f"[N, {k}]" if call.transpose_b else f"[{k}, N]"
        raise ValueError(
            f"{call.operator}: b must have matrices of {matrix} for a of shape {[m, k]} and "
            f"transpose_b={call.transpose_b}, got {list(call.b.shape)}"
        )
    if call.c.shape != (m, n):
        raise ValueError(f"{call.operator}: c shape must be {[m, n]}, got {list(call.c.shape)}")


def _inferred_granularity(call: Matmul) -> tuple[int, int, int]:
    """Infers the block sizes from the shapes of the scales.

    Only a power of two is accepted, because other sizes are ambiguous: 192 rows with 2 scales are
    more likely blocks of 128 and 64 than two blocks of 96.
    """

    def block_size(axis: str, extent: int, scales: int) -> int:
        if scales <= 1 or extent == 0:
            return max(extent, 1)
        size = extent // scales
        if extent % scales != 0 or size & (size - 1) != 0:
            raise ValueError(
                f"{call.operator}: scales_granularity_mnk must be given unless the blocks are "
                f"whole and a power of two in size, got None with {scales} scales for "
                f"{axis} = {extent}"
            )
        return size

    n_scales = call.b_scales.shape[-2 if call.transpose_b else -1]
    n = block_size("N", call.c.shape[1], n_scales)
    return 1, n, block_size("K", call.a.shape[1], call.a_scales.shape[0])


def _in_blocks(call: Matmul, a_block: Block, b_block: Block) -> tuple[Quantized, Quantized]:
    """Wraps both operands. MAX puts K first in `a_scales`, and in `b_scales` unless transposed."""

    def wrap(name: str, codes: Tensor, scales: Tensor, block: Block, k_first: bool) -> Quantized:
        # Without a layout, E8M0 scales for blocks of 1 x 32 would make this scheme MXFP8.
        scheme = Scheme(codes.dtype, block, scales.dtype, scale_layout="row_major")
        *experts, down, across = fp8_scale_shape(codes.shape, scheme)
        shape = [*experts, across, down] if k_first else [*experts, down, across]
        if list(scales.shape) != shape:
            raise ValueError(
                f"{call.operator}: {name} shape must be {shape}, got {list(scales.shape)}"
            )
        return Quantized(codes, scales.mT if k_first else scales, scheme)

    b = call.b if call.transpose_b else call.b.mT
    return (
        wrap("a_scales", call.a, call.a_scales, a_block, k_first=True),
        wrap("b_scales", b, call.b_scales, b_block, k_first=not call.transpose_b),
    )
