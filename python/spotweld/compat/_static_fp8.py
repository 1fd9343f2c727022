"""Adapts other libraries' static FP8 functions, which take the codes and the scale separately."""

from numbers import Real
from typing import cast

import torch
from torch import Tensor

from spotweld._core.dispatch import from_numpy, is_number, require_tensors
from spotweld._core.quantized import Quantized
from spotweld._core.scales import require_scale
from spotweld._core.scheme import FP8_DTYPES, Scheme

_SCHEMES = {dtype: Scheme(dtype, (0, 0), torch.float32, reciprocal=True) for dtype in FP8_DTYPES}


def static_output(
    operator: str, out: Tensor, input: Tensor, scale: float | Tensor
) -> tuple[Quantized, Tensor]:
    """Returns the `out` and the static scale to pass to an operator.

    A scale that is a number costs one launch to put on the device.
    """
    require_tensors(operator, out=out, input=input)
    if out.dtype not in FP8_DTYPES:
        raise ValueError(f"{operator}: out dtype must be an FP8 one, got {out.dtype}")
    copy = torch.empty(1, dtype=torch.float32, device=input.device)
    if isinstance(scale, Real) and abs(scale) > torch.finfo(copy.dtype).max:
        raise ValueError(f"{operator}: scale must be finite in float32, got {scale}")
    if is_number(scale):
        scale = from_numpy(scale)
        # In a product, torch.compile keeps the float symbolic and still needs only one launch.
        compiling = torch.compiler.is_compiling()
        scale = torch.ones_like(copy) * scale if compiling else torch.full_like(copy, float(scale))
    scheme = _SCHEMES[out.dtype]
    require_scale(operator, "scale", scale, scheme, copy.shape, input.device)
    return Quantized(out, copy, scheme), cast(Tensor, scale)
