"""The DiT norms, at the shapes of the Wan models, with a residual and all their biases.

Each token has its own modulation, unless a case says "per batch". FlashInfer's kernels take only
BF16, a width of 3072 and a modulation for each token.
"""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spotweld
from spotweld import MXFP8, NVFP4, Quantized, Scheme, reference
from spotweld.bench.harness.case import (
    HOST_TABLE,
    MEMORY_TABLE,
    OURS,
    Case,
    Function,
    Options,
    Result,
)
from spotweld.bench.harness.memory_bound import time_memory_bound
from spotweld.bench.harness.overheads import host_cost, peak_memory
from spotweld.bench.harness.peers import pytorch_peers
from spotweld.bench.harness.timing import Call

_OPERATORS = {
    "gate gamma/beta": "fused_dit_gate_residual_layernorm_gamma_beta",
    "gate scale/shift": "fused_dit_gate_residual_layernorm_scale_shift",
    "scale/shift": "fused_dit_residual_layernorm_scale_shift",
}
_FIRST = "gate gamma/beta"
_CHECKED_ROWS = 128


@dataclass(frozen=True)
class _Problem:
    operator: str
    rows: int
    width: int = 3072
    per_batch: bool = False
    dtype: torch.dtype = torch.bfloat16
    scheme: Scheme | None = None
    fp32_modulation: bool = False

    def __str__(self) -> str:
        details = [self.operator, f"{self.rows} x {self.width}"]
        details += ["per batch"] * self.per_batch
        details += ["FP32 modulation"] * self.fp32_modulation
        details += [str(self.dtype).removeprefix("torch.")] * (self.dtype != torch.bfloat16)
        details += ["NVFP4" if self.scheme == NVFP4 else "MXFP8"] * (self.scheme is not None)
        return ", ".join(details)

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """The modulation is sliced from a `[B, S, 6, H]` tensor, as it is in Wan."""
        random = partial(torch.randn, device=device, dtype=self.dtype)
        vector = partial(torch.randn, self.width, device=device)
        modulation_shape = (1, 1 if self.per_batch else self.rows, 6, self.width)
        modulation_dtype = torch.float32 if self.fp32_modulation else self.dtype
        temb = random(modulation_shape, dtype=modulation_dtype).unbind(2)
        inputs: dict[str, Any] = {
            name: random(1, self.rows, self.width) for name in ("input", "residual")
        }
        if "gate" in self.operator:
            inputs |= {"gate": temb[2], "gate_bias": vector()}
        if "gamma" in self.operator:
            inputs |= {"gamma": vector(), "beta": vector()}
        else:
            inputs |= {"scale": temb[1], "scale_bias": vector()}
            inputs |= {"shift": temb[0], "shift_bias": vector()}
        if self.scheme is not None:
            inputs["sf_out"] = Quantized.empty(inputs["input"].shape, self.scheme, device).scale
            inputs["use_nvfp4" if self.scheme == NVFP4 else "use_mxfp8"] = True
        if self.scheme == NVFP4:
            inputs["global_scaling_factor"] = torch.full((1,), 100.0, device=device)
        return inputs


def _in_pytorch(
    input: Tensor,
    residual: Tensor,
    gate: Tensor | None = None,
    gate_bias: Any = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    **modulation: Tensor,
) -> tuple[Tensor, Tensor]:
    r = residual.float() + (input if gate is None else input * (gate + gate_bias))
    y = F.layer_norm(r, r.shape[-1:], gamma, beta, 1e-6)
    if modulation:
        scale = modulation["scale"] + (1 + modulation["scale_bias"])
        y = torch.addcmul(modulation["shift"] + modulation["shift_bias"], y, scale)
    return r.to(input.dtype), y.to(input.dtype)


def _verify(problem: _Problem, function: Function, inputs: dict[str, Any]) -> Any:
    """Checks the last rows, which a kernel that stopped early would not reach."""
    output = function(**inputs)
    tail = (slice(None), slice(-_CHECKED_ROWS, None))
    renamed = {"input": "x", "gamma": "weight", "beta": "bias"}
    terms = {
        renamed.get(key, key): value[tail] if value.ndim == 3 else value
        for key, value in inputs.items()
        if isinstance(value, Tensor) and key not in ("sf_out", "global_scaling_factor")
    }
    r, y = reference.modulated_layernorm(**terms)  # type: ignore[arg-type]
    torch.testing.assert_close(output[0][tail].double(), r, rtol=1e-2, atol=1e-4)
    if problem.scheme is None:
        torch.testing.assert_close(output[1][tail].double(), y, rtol=1e-2, atol=1e-4)
        return output
    q = Quantized(output[1], inputs["sf_out"], problem.scheme, inputs.get("global_scaling_factor"))
    error = (spotweld.dequantize(q)[tail] - y).norm() / y.norm()
    assert error < (0.12 if problem.scheme == NVFP4 else 0.04), f"off by {error:.3f}"
    return output


def _kernel(problem: _Problem, peers: tuple[str, ...], device: torch.device) -> Result:
    function = _OPERATORS[problem.operator]
    implementations: dict[str, Function] = {OURS: getattr(spotweld, function)}
    if problem.scheme is None:  # No peer has a quantized form of these that runs before Blackwell.
        implementations |= pytorch_peers(_in_pytorch, peers, device)
        supported = problem == _Problem(problem.operator, problem.rows) and device.type == "cuda"
        if "flashinfer" in peers and supported:
            import flashinfer.norm

            implementations["flashinfer"] = getattr(flashinfer.norm, function)
    return time_memory_bound(
        partial(problem.inputs, device), implementations, partial(_verify, problem), device
    )


def _host_cost(operator: str, device: torch.device) -> Result:
    x, residual, gate, scale, shift = torch.randn(5, 1, 1, 3072, device=device).bfloat16()
    v = torch.randn(3072, device=device)
    w = v.bfloat16()
    ours: dict[str, Call] = {
        "gate gamma/beta": lambda: spotweld.fused_dit_gate_residual_layernorm_gamma_beta(
            x, residual, gate, v, v, gate_bias=v
        ),
        "gate scale/shift": lambda: spotweld.fused_dit_gate_residual_layernorm_scale_shift(
            x, residual, gate, scale, shift, gate_bias=v, scale_bias=v, shift_bias=v
        ),
        "scale/shift": lambda: spotweld.fused_dit_residual_layernorm_scale_shift(
            x, scale, shift, residual=residual, scale_bias=v, shift_bias=v
        ),
    }
    return host_cost(
        {OURS: ours[operator], "eager": lambda: F.layer_norm(x, (3072,), w, w)}, device
    )


_FIRST_CALL = f"""
import sys, time, torch, spotweld
x, vector = (torch.randn(shape, device=sys.argv[1]) for shape in [(1, 8, 3072), 3072])
x = x.bfloat16()
x[0, 0, 0].item()
start = time.perf_counter()
_, y = spotweld.{_OPERATORS[_FIRST]}(x, x, x, vector, vector)
y[0, 0, 0].item()
print((time.perf_counter() - start) * 1e3)
"""


def _first_call(device: torch.device) -> Result:
    command = [sys.executable, "-c", _FIRST_CALL, str(device)]
    return Result({OURS: float(subprocess.check_output(command, text=True))})


def _memory(preallocated: bool, device: torch.device) -> Result:
    inputs = _Problem(_FIRST, 1024).inputs(device)
    function = getattr(spotweld, _OPERATORS[_FIRST])
    if preallocated:
        inputs |= {name: torch.empty_like(inputs["input"]) for name in ("residual_out", "norm_out")}
    return peak_memory(partial(function, **inputs), device)


def _gpu_problems() -> Iterator[_Problem]:
    for rows in (768, 1920, 27280):
        yield from (_Problem(operator, rows) for operator in _OPERATORS)
    for rows, width in ((32760, 1536), (75600, 5120)):  # Wan 1.3B and 14B.
        yield from (_Problem(operator, rows, width, per_batch=True) for operator in _OPERATORS)
    for scheme in (MXFP8, NVFP4):
        yield from (_Problem(operator, 27280, scheme=scheme) for operator in _OPERATORS)
    yield from (_Problem(_FIRST, 27280, dtype=dtype) for dtype in (torch.float16, torch.float32))
    yield from (_Problem(operator, 27280, 3071) for operator in _OPERATORS)
    yield _Problem("gate scale/shift", 27280, fp32_modulation=True)
    yield _Problem("gate scale/shift", 32760, 1536, per_batch=True, fp32_modulation=True)


def cases(options: Options) -> Iterator[Case]:
    cpu, gpu, peers = torch.device("cpu"), options.gpu, options.peers
    if gpu is not None:
        for problem in _gpu_problems():
            yield Case(
                "DiT norms on the GPU, µs", str(problem), partial(_kernel, problem, peers, gpu)
            )
        for operator in _OPERATORS:
            yield Case(
                HOST_TABLE, f"{operator}, beside F.layer_norm", partial(_host_cost, operator, gpu)
            )
        yield Case("First call in a process, ms", _FIRST, partial(_first_call, gpu))
        for name, preallocated in (("new outputs", False), ("preallocated outputs", True)):
            yield Case(MEMORY_TABLE, f"{_FIRST}, {name}", partial(_memory, preallocated, gpu))
    for problem in (_Problem(operator, 1920) for operator in _OPERATORS):
        yield Case("DiT norms on the CPU, µs", str(problem), partial(_kernel, problem, peers, cpu))
