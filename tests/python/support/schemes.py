"""The schemes that the tests quantize to, and what else a call needs for each."""

import torch

from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Scheme,
    reference,
)

FUSED_SCHEMES = {
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
    "fp8_tensor": FP8_TENSOR,
    "fp8_row": FP8_ROW,
    "fp8_group": FP8_GROUP,
    "fp8_block": FP8_BLOCK,
    "e5m2_by_32": Scheme(torch.float8_e5m2, (1, 32), torch.bfloat16, reciprocal=True),
    "fnuz_by_100": Scheme(torch.float8_e4m3fnuz, (1, 100), torch.float8_e8m0fnu),
}


def global_scale_for(scheme, device):
    return torch.tensor([37.0], device=device) if scheme == NVFP4 else None


def quant_options(scheme, device):
    return {"quant": scheme, "quant_global_scale": global_scale_for(scheme, device)}


def random_quantized(shape, scheme, device):
    global_scale = global_scale_for(scheme, device)
    return reference.quantize(torch.randn(shape, device=device), scheme, global_scale=global_scale)
