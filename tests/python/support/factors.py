"""Operands for the tests of the quantized matmuls."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from helpers import raw
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Quantized,
    Scheme,
    reference,
)

E4M3, FNUZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
BF16, FP16, FP32, E8M0 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e8m0fnu

BLOCKS = (FP8_GROUP, FP8_BLOCK)
USUAL_PAIRS = {"blocks": BLOCKS, "rows": (FP8_ROW, FP8_ROW), "tensors": (FP8_TENSOR, FP8_TENSOR)}
MAIN_PAIRS = USUAL_PAIRS | {"mxfp8": (MXFP8, MXFP8), "nvfp4": (NVFP4, NVFP4)}
PAIRS = MAIN_PAIRS | {
    "row_tensor": (FP8_ROW, FP8_TENSOR),
    "tensor_row": (FP8_TENSOR, FP8_ROW),
    "group_group": (FP8_GROUP, FP8_GROUP),
    "block_block": (FP8_BLOCK, FP8_BLOCK),
    "block_group": (FP8_BLOCK, FP8_GROUP),
    "group_row": (FP8_GROUP, FP8_ROW),
    "tensor_block": (FP8_TENSOR, FP8_BLOCK),
    "by_64": (Scheme(E4M3, (1, 64), FP32), Scheme(E4M3, (64, 64), FP16)),
    "by_256": (Scheme(E4M3, (1, 256), FP32), Scheme(E4M3, (256, 256), FP32)),
    "by_100": (Scheme(E4M3, (3, 100), BF16), Scheme(E4M3, (96, 100), E8M0)),
    "by_1": (Scheme(E4M3, (0, 1), FP32), Scheme(E4M3, (1, 1), FP16)),
    "bands": (Scheme(E4M3, (5, 0), FP32), Scheme(E4M3, (0, 128), FP32)),
    "huge_blocks": (Scheme(E4M3, (1, 2**40), FP32), Scheme(E4M3, (2**33, 2**40), FP32)),
    "e8m0": tuple(replace(scheme, scale_dtype=E8M0) for scheme in BLOCKS),
    "fnuz": tuple(replace(scheme, dtype=FNUZ) for scheme in BLOCKS),
    "e5m2": tuple(replace(scheme, dtype=E5M2) for scheme in BLOCKS),
    "e5m2_e4m3": (replace(FP8_ROW, dtype=E5M2), FP8_ROW),
    "e4m3_fnuz": (FP8_TENSOR, replace(FP8_ROW, dtype=FNUZ, scale_dtype=BF16)),
    "mxfp8_row": (MXFP8, FP8_ROW),
    "by_32_mxfp8": (Scheme(E5M2, (1, 32), FP32), MXFP8),
    "row_nvfp4": (FP8_ROW, NVFP4),
    "nvfp4_by_16": (NVFP4, Scheme(E4M3, (16, 16), FP32)),
}

usual_pairs, main_pairs, every_pair = (
    pytest.mark.parametrize("pair", pairs.values(), ids=pairs)
    for pairs in (USUAL_PAIRS, MAIN_PAIRS, PAIRS)
)


def normal(shape, scheme, device, deviation=1.0):
    """Its size changes from row to row and along K, so that a wrong scale shows."""
    x = deviation * torch.randn(shape, device=device)
    x *= 0.5 + torch.rand(*shape[:-1], 1, device=device)
    x *= 1 + 0.5 * torch.sin(torch.arange(shape[-1], device=device) / 50)
    global_scale = torch.tensor([37 / deviation], device=device) if scheme == NVFP4 else None
    return reference.quantize(x, scheme, global_scale=global_scale)


def whole_numbers(shape, scheme, device):
    """Codes from -4 to 4 and scales of 1/2, 1 or 2. Sums of their products are exact in any order,
    even in 14 bits for 128 of K, so one lost product shows."""

    def drawn(values, size):
        return values.to(device)[torch.randint(len(values), size, dtype=torch.int32, device=device)]

    q = Quantized.empty(shape, scheme, device)
    if scheme == NVFP4:
        codes = torch.tensor([0, 2, 4, 5, 6, 10, 12, 13, 14], dtype=torch.uint8)
        nibbles = F.pad(drawn(codes, shape), (0, shape[-1] % 2))
        raw(q.data).copy_(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)
        q.global_scale = torch.tensor([2.0], device=device)
    else:
        raw(q.data).copy_(drawn(raw(torch.arange(-4.0, 5).to(scheme.dtype)), shape))
    raw(q.scale).copy_(drawn(raw(torch.tensor([0.5, 1, 2]).to(scheme.scale_dtype)), q.scale.shape))
    return q


def operands(shape, pair, device):
    """Their product has about unit variance, so that activations bend it."""
    m, n, k = shape
    b = normal((n, k), pair[1], device, max(k, 1) ** -0.5)
    return {"a": normal((m, k), pair[0], device), "b": b}


def whole_operands(shape, pair, device):
    m, n, k = shape
    return whole_numbers((m, k), pair[0], device), whole_numbers((n, k), pair[1], device)


def with_epilogue(shape, pair, device):
    m, n, _ = shape
    bias, residual = (torch.randn(size, device=device).to(BF16) for size in [(n,), (m, n)])
    terms = {"bias": bias, "activation": "gelu", "residual": residual}
    return operands(shape, pair, device) | terms


def with_parts(q, data=lambda tensor: tensor, scale=lambda tensor: tensor):
    """The same tensor with functions applied to its parts. Swizzled scales have only one layout."""
    scales = q.scale if q.scale_layout == "swizzled" else scale(q.scale)
    return Quantized(data(q.data), scales, q.scheme, q.global_scale, width=q.shape[-1])


def nans(shape, dtype, device):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def far_apart(tensor, stride_bytes):
    """A copy with that stride in its first dimension."""
    stride, inner = stride_bytes // tensor.element_size(), tensor[0].contiguous()
    buffer = raw(tensor).new_empty((len(tensor) - 1) * stride + inner.numel())
    view = buffer.as_strided(tensor.shape, (stride, *inner.stride()))
    return view.copy_(raw(tensor)).view(tensor.dtype)
