"""RMSNorm and LayerNorm, at the widths of language models.

FlashInfer runs its default CuTe DSL norms. Set FLASHINFER_USE_CUDA_NORM=1 to time its CUDA ones.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spotweld
from spotweld import reference
from spotweld.bench.harness.case import HOST_TABLE, MEMORY_TABLE, OURS, Case, Options, Result
from spotweld.bench.harness.overheads import host_cost, peak_memory
from spotweld.bench.harness.row_operator import Implementations, Problem, Random, cases_of
from spotweld.bench.harness.vllm_kernels import vllm_kernels


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight.to(x.dtype), bias.to(x.dtype))


def _add_rms(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    r = x + residual
    return r, _rms(r, weight)


def _add_layer(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    r = x + residual
    return r, _layer(r, weight, bias)


def _add_rms_in_place(
    library: Any, x: Tensor, residual: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    library.fused_add_rmsnorm(x, residual, weight)
    return residual, x


def _rms_in_vllm(x: Tensor, weight: Tensor) -> Tensor:
    out = torch.empty_like(x)
    vllm_kernels().rms_norm(out, x, weight, 1e-6)
    return out


def _add_rms_in_vllm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    vllm_kernels().fused_add_rms_norm(x, residual, weight, 1e-6)
    return residual, x


_LAYERNORM = Implementations(spotweld.layernorm, reference.layernorm, _layer)
_IMPLEMENTATIONS = {
    "rmsnorm": Implementations(
        spotweld.rmsnorm,
        reference.rmsnorm,
        _rms,
        flashinfer=lambda library, x, weight: library.rmsnorm(x, weight),
        vllm=_rms_in_vllm,
    ),
    "layernorm": _LAYERNORM,
    "layernorm, FP32 weights": replace(
        _LAYERNORM,
        flashinfer=lambda library, x, weight, bias: library.layernorm(x, weight, bias, 1e-5),
        compiled=lambda x, weight, bias: _layer(x.float(), weight, bias).to(x.dtype),
    ),
    "add_rmsnorm": Implementations(spotweld.add_rmsnorm, reference.add_rmsnorm, _add_rms),
    "add_rmsnorm in place": Implementations(
        partial(_add_rms_in_place, spotweld.compat.flashinfer),
        reference.add_rmsnorm,
        _add_rms,
        flashinfer=_add_rms_in_place,
        vllm=_add_rms_in_vllm,
    ),
    "add_layernorm": Implementations(spotweld.add_layernorm, reference.add_layernorm, _add_layer),
}


def _problem(operator: str, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Problem:
    def inputs(random: Random) -> dict[str, Any]:
        matrices = ["x", "residual"] if "add" in operator else ["x"]
        vectors = ["weight", "bias"] if "layernorm" in operator else ["weight"]
        vector = partial(random, width, dtype=torch.float32 if "FP32" in operator else dtype)
        return {name: random(rows, width) for name in matrices} | {v: vector() for v in vectors}

    return Problem(f"{operator}, {rows} x {width}", rows, inputs, _IMPLEMENTATIONS[operator], dtype)


_SHAPES = {
    "rmsnorm": [
        *((rows, 4096) for rows in (1, 8, 32, 64, 256, 2048, 16384)),
        *((8, 512), (1, 7168), (32, 16384), (262144, 128), (131072, 512), (32768, 1536)),
        *((16384, width) for width in (2048, 2880, 3584, 5120, 5376, 7168, 8192, 16384)),
        *((2048, 65536), (1024, 131072), (512, 262144)),
        (16384, 4095),
    ],
    "add_rmsnorm in place": [(1, 4096), (64, 4096), (2048, 4096), (16384, 4096), (16384, 8192)],
    "add_rmsnorm": [(16384, 4096), (16384, 4095), (1024, 131072)],
    "layernorm": [
        (8, 768),
        (1, 4096),
        (64, 4096),
        (2048, 4096),
        (65536, 768),
        (16384, 4096),
        (16384, 4095),
        (1024, 131072),
    ],
    "layernorm, FP32 weights": [(64, 4096), (16384, 4096)],
    "add_layernorm": [(64, 4096), (65536, 768), (16384, 4096)],
}


def _host_cost(device: torch.device) -> Result:
    x, weight = (
        torch.randn(1, 4096, device=device).bfloat16(),
        torch.ones(4096, device=device).bfloat16(),
    )
    calls = {
        OURS: lambda: spotweld.rmsnorm(x, weight),
        "eager": lambda: F.rms_norm(x, (4096,), weight, 1e-6),
    }
    return host_cost(calls, device)


def _memory(device: torch.device) -> Result:
    return peak_memory(
        partial(spotweld.rmsnorm, **_problem("rmsnorm", 64, 131072).make(device)), device
    )


def cases(options: Options) -> Iterator[Case]:
    on_gpu = [_problem(name, *shape) for name, shapes in _SHAPES.items() for shape in shapes]
    on_gpu += [_problem("rmsnorm", 16384, 4096, dtype) for dtype in (torch.float16, torch.float32)]
    on_gpu += [_problem("rmsnorm", 256, 262144, torch.float32)]
    on_cpu = [
        _problem(name, 1024, 4096, dtype)
        for name in ("rmsnorm", "layernorm", "add_rmsnorm", "add_layernorm")
        for dtype in (torch.bfloat16, torch.float32)
    ]
    yield from cases_of("Norms", on_gpu, on_cpu, options)
    if options.gpu is not None:
        yield Case(HOST_TABLE, "rmsnorm, beside F.rms_norm", partial(_host_cost, options.gpu))
        yield Case(MEMORY_TABLE, "rmsnorm, 64 x 131072", partial(_memory, options.gpu))
