"""The kernels of vLLM and FlashInfer that write FP8.

Each function returns the codes and the scales. A residual is updated in place, as both libraries
require.
"""

from functools import partial

import torch
from torch import Tensor

from spotweld.bench.harness.case import VLLM, Function
from spotweld.bench.harness.vllm_kernels import call_gated, vllm_kernels

_EPS = 1e-6
_GROUP = 128
_E4M3 = torch.finfo(torch.float8_e4m3fn)

_Result = tuple[Tensor, Tensor]


def _outputs(scaling: str, x: Tensor, width: int, static_scale: Tensor | None) -> _Result:
    codes = x.new_empty(len(x), width, dtype=torch.float8_e4m3fn)
    if static_scale is not None:
        return codes, static_scale
    rows = 1 if scaling == "per tensor" else len(x)
    columns = width // _GROUP if scaling == "per group" else 1
    return codes, x.new_empty(rows, columns, dtype=torch.float32)


def _vllm_quantize(scaling: str, x: Tensor, quant_scale: Tensor | None) -> _Result:
    kernels = vllm_kernels()
    codes, scale = _outputs(scaling, x, x.shape[1], quant_scale)
    if scaling == "static":
        kernels.static_scaled_fp8_quant(codes, x, scale.view(1))
    elif scaling == "per tensor":
        kernels.dynamic_scaled_fp8_quant(codes, x, scale.view(1))
    elif scaling == "per row":
        kernels.dynamic_per_token_scaled_fp8_quant(codes, x, scale, None)
    else:
        limits = (1e-10, _E4M3.min, _E4M3.max)
        kernels.per_token_group_fp8_quant(x, codes, scale, _GROUP, *limits, False, False, False)
    return codes, scale


def _vllm_rmsnorm(
    scaling: str,
    x: Tensor,
    weight: Tensor,
    quant_scale: Tensor | None,
    residual: Tensor | None = None,
) -> _Result:
    kernels = vllm_kernels()
    codes, scale = _outputs(scaling, x, x.shape[1], quant_scale)
    if scaling == "per row":
        kernels.rms_norm_dynamic_per_token_quant(codes, x, weight, scale, _EPS, None, residual)
    elif scaling == "per group":
        kernels.rms_norm_per_block_quant(
            codes, x, weight, scale, _EPS, None, residual, _GROUP, False
        )
    elif residual is None:
        kernels.rms_norm_static_fp8_quant(codes, x, weight, scale, _EPS)
    else:
        kernels.fused_add_rms_norm_static_fp8_quant(codes, x, residual, weight, scale, _EPS)
    return codes, scale


def _vllm_swiglu(scaling: str, x: Tensor, quant_scale: Tensor | None) -> _Result:
    kernels, width = vllm_kernels(), x.shape[1] // 2
    if scaling == "per row":  # vLLM has no fused kernel for this, and runs these two.
        return _vllm_quantize(scaling, call_gated("silu_and_mul", x), None)
    codes, scale = _outputs(scaling, x, width, quant_scale)
    if scaling == "static":
        kernels.silu_and_mul_quant(codes, x, scale)
    else:
        kernels.silu_and_mul_per_block_quant(codes, x, scale, _GROUP)
    return codes, scale


def _flashinfer_rmsnorm(
    x: Tensor, weight: Tensor, quant_scale: Tensor, residual: Tensor | None = None
) -> _Result:
    from flashinfer import norm

    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    if residual is None:
        norm.rmsnorm_quant(codes, x, weight, quant_scale.view(1), _EPS)
    else:
        norm.fused_add_rmsnorm_quant(codes, x, residual, weight, quant_scale.view(1), _EPS)
    return codes, quant_scale


def _flashinfer_add_rmsnorm_per_group(
    x: Tensor, residual: Tensor, weight: Tensor, quant_scale: None
) -> _Result:
    """This kernel always writes the unquantized norm too. Its scales are column-major."""
    from flashinfer import norm

    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scale = x.new_empty(x.shape[1] // _GROUP, -(-len(x) // 4) * 4, dtype=torch.float32)
    plain = torch.empty_like(x)
    norm.fused_add_rmsnorm_fp8_block_quant(codes, scale, plain, x, residual, weight, _EPS)
    return codes, scale.T[: len(x)]


_VLLM: dict[str, Function] = {
    "quantize": _vllm_quantize,
    "rmsnorm": _vllm_rmsnorm,
    "add_rmsnorm": _vllm_rmsnorm,
    "swiglu": _vllm_swiglu,
}
_FLASHINFER: dict[tuple[str, str], Function] = {
    ("rmsnorm", "static"): _flashinfer_rmsnorm,
    ("add_rmsnorm", "static"): _flashinfer_rmsnorm,
    ("add_rmsnorm", "per group"): _flashinfer_add_rmsnorm_per_group,
}


def library_peers(operator: str, scaling: str, peers: tuple[str, ...]) -> dict[str, Function]:
    """Returns those of `peers` that have a GPU kernel for the operator under this scaling."""
    functions: dict[str, Function] = {}
    if "flashinfer" in peers and (operator, scaling) in _FLASHINFER:
        functions["flashinfer"] = _FLASHINFER[operator, scaling]
    if VLLM in peers and operator in _VLLM and scaling != "per block":
        functions[VLLM] = partial(_VLLM[operator], scaling)
    return functions
