"""FP8 quantization, alone and after the operators that feed a matmul.

Codes are E4M3 and scales are float32, for groups of 128 or blocks of 128 x 128.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spotweld
from spotweld import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, Quantized, Scheme, reference
from spotweld.bench.families.quant.fp8_peers import library_peers
from spotweld.bench.harness.case import (
    MEMORY_TABLE,
    OURS,
    SMALL_ROWS,
    Case,
    Function,
    Options,
    Result,
)
from spotweld.bench.harness.memory_bound import time_memory_bound
from spotweld.bench.harness.overheads import peak_memory
from spotweld.bench.harness.peers import pytorch_peers

_SCHEMES = {
    "static": FP8_TENSOR,
    "per tensor": FP8_TENSOR,
    "per row": FP8_ROW,
    "per group": FP8_GROUP,
    "per block": FP8_BLOCK,
}
_FUSED = ("static", "per row", "per group")
_LARGEST = 448.0
_STATIC_SCALE = 0.05


def _quantize_in_pytorch(y: Tensor, scheme: Scheme, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, columns = (size or whole for size, whole in zip(scheme.block, y.shape, strict=True))
    blocks = y.view(-1, rows, y.shape[1] // columns, columns)
    if scale is not None:
        return (y / scale).clamp(-_LARGEST, _LARGEST).to(scheme.dtype), scale
    scale = blocks.abs().amax((1, 3), keepdim=True).float().clamp(min=1e-10) / _LARGEST
    return (blocks / scale).to(scheme.dtype).view(y.shape), scale[:, 0, :, 0]


def _rmsnorm(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (F.rms_norm(x, weight.shape, weight, 1e-6),)


def _add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    r = x + residual
    return r, *_rmsnorm(r, weight)


def _dit_norm(
    x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor
) -> tuple[Tensor, ...]:
    r = torch.addcmul(residual, x, gate)
    return r, torch.addcmul(shift, F.layer_norm(r, r.shape[-1:], eps=1e-6), 1 + scale)


def _swiglu(x: Tensor) -> tuple[Tensor, ...]:
    gate, up = x.chunk(2, -1)
    return (F.silu(gate) * up,)


@dataclass(frozen=True)
class _Operator:
    ours: Function
    plain: Function
    """The unquantized operator in PyTorch. Its last result is the one to quantize."""
    matrices: tuple[str, ...] = ("x",)
    vectors: tuple[str, ...] = ()


def _quantize(x: Tensor, quant: Scheme, quant_scale: Tensor | None) -> Quantized:
    return spotweld.quantize(x, quant, scale=quant_scale)


_OPERATORS = {
    "quantize": _Operator(_quantize, lambda x: (x,)),
    "rmsnorm": _Operator(spotweld.rmsnorm, _rmsnorm, vectors=("weight",)),
    "add_rmsnorm": _Operator(spotweld.add_rmsnorm, _add_rmsnorm, ("x", "residual"), ("weight",)),
    "modulated_layernorm": _Operator(
        spotweld.modulated_layernorm, _dit_norm, ("x", "residual"), ("gate", "scale", "shift")
    ),
    "swiglu": _Operator(spotweld.swiglu, _swiglu),
}


@dataclass(frozen=True)
class _Problem:
    operator: str
    scaling: str
    rows: int
    width: int

    def __str__(self) -> str:
        return f"{self.operator}, {self.scaling}, {self.rows} x {self.width}"

    def make(self, device: torch.device) -> dict[str, Any]:
        operator = _OPERATORS[self.operator]
        random = partial(torch.randn, dtype=torch.bfloat16, device=device)
        columns = 2 * self.width if self.operator == "swiglu" else self.width
        static = torch.full((1, 1), _STATIC_SCALE, device=device)
        return {
            **{name: random(self.rows, columns) for name in operator.matrices},
            **{name: random(self.width) for name in operator.vectors},
            "quant_scale": static if self.scaling == "static" else None,
        }

    def verify(self, function: Function, inputs: dict[str, Any]) -> Any:
        # This comes first, because a peer may overwrite the residual.
        wide = {name: x.float() for name, x in inputs.items() if name != "quant_scale"}
        exact = _OPERATORS[self.operator].plain(**wide)[-1]
        output = function(**inputs)
        q = output[-1] if isinstance(output, tuple) else output
        if not isinstance(q, Quantized):
            q = Quantized(output[-2], output[-1], _SCHEMES[self.scaling])
        error = (reference.dequantize(q) - exact).norm() / exact.norm()
        assert error < 0.04, f"off by {error:.3f}"
        return output

    def run(self, peers: tuple[str, ...], device: torch.device) -> Result:
        operator, scheme = _OPERATORS[self.operator], _SCHEMES[self.scaling]

        def in_pytorch(quant_scale: Tensor | None, **inputs: Tensor) -> tuple[Tensor, ...]:
            *others, y = operator.plain(**inputs)
            return *others, *_quantize_in_pytorch(y, scheme, quant_scale)

        functions: dict[str, Function] = {OURS: partial(operator.ours, quant=scheme)}
        functions |= pytorch_peers(in_pytorch, peers, device)
        if device.type == "cuda":
            functions |= library_peers(self.operator, self.scaling, peers)
        # One scale for a whole tensor needs a pass to find the amax, and another to quantize.
        reads = 2 if self.scaling == "per tensor" else 1
        return time_memory_bound(partial(self.make, device), functions, self.verify, device, reads)


def _large() -> Iterator[_Problem]:
    yield from (_Problem("quantize", scaling, 16384, 7168) for scaling in _SCHEMES)
    for operator, rows, width in (
        ("rmsnorm", 16384, 4096),
        ("add_rmsnorm", 16384, 4096),
        ("modulated_layernorm", 27280, 3072),
        ("swiglu", 8192, 14336),
    ):
        yield from (_Problem(operator, scaling, rows, width) for scaling in _FUSED)


def _small() -> Iterator[_Problem]:
    widths = {"quantize": 7168, "rmsnorm": 4096, "add_rmsnorm": 4096, "swiglu": 14336}
    for operator, width in widths.items():
        for scaling, rows in product(_FUSED, (1, SMALL_ROWS)):
            yield _Problem(operator, scaling, rows, width)
    yield from (_Problem("quantize", "per tensor", rows, 7168) for rows in (1, 16, SMALL_ROWS))


def _memory(scaling: str, device: torch.device) -> Result:
    inputs = _Problem("quantize", scaling, 16384, 7168).make(device)
    return peak_memory(partial(_quantize, quant=_SCHEMES[scaling], **inputs), device)


def cases(options: Options) -> Iterator[Case]:
    tables = []
    if options.gpu is not None:
        tables += [
            ("FP8 on the GPU", _large(), options.gpu),
            (f"FP8 with 1 to {SMALL_ROWS} rows on the GPU", _small(), options.gpu),
        ]
        for scaling in ("per tensor", "per group"):
            name = f"quantize, {scaling}, 16384 x 7168"
            yield Case(MEMORY_TABLE, name, partial(_memory, scaling, options.gpu))
    on_cpu = [_Problem("quantize", scaling, 1024, 7168) for scaling in _SCHEMES]
    fused = ("add_rmsnorm", "modulated_layernorm", "swiglu")
    on_cpu += [_Problem(name, "per group", 1024, 4096) for name in fused]
    for title, problems, device in [*tables, ("FP8 on the CPU", on_cpu, torch.device("cpu"))]:
        for problem in problems:
            yield Case(f"{title}, µs", str(problem), partial(problem.run, options.peers, device))
