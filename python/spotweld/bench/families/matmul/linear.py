"""`linear` beside PyTorch, which on a GPU is cuBLAS. A case is named M x N x K."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import spotweld
from spotweld import reference
from spotweld.bench.families.matmul.conditions import SKINNY_ROWS, rotation
from spotweld.bench.harness.case import HOST_TABLE, OURS, READ, Case, Options, Result
from spotweld.bench.harness.limits import read_calls
from spotweld.bench.harness.overheads import host_cost
from spotweld.bench.harness.portable import portable_path
from spotweld.bench.harness.spot_check import checked_rows, spot_check
from spotweld.bench.harness.timing import Call, keep_fastest, time_interleaved

_GLM = [(512, 4096), (1536, 4096), (16384, 1536), (4096, 16384)]
_LLAMA = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
_LARGER = {
    "Qwen3-8B": [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)],
    "Llama 3.1 70B": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
}
_WEIGHTS = {"GLM-5.3-Flash": _GLM, "Llama 3.1 8B": _LLAMA}


def _eager_with_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Uses cuBLASLt's fused GELU epilogue, which is the tanh approximation."""
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


@dataclass(frozen=True)
class Matmul:
    m: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    eager_dtype: torch.dtype | None = None
    """The dtype that PyTorch gets the operands in, if it is not `dtype`."""
    with_gelu: bool = False
    portable: bool = False
    cold: bool = True
    beside_read: bool = True
    """Whether a skinny matmul is also compared with only reading its weight."""

    def __str__(self) -> str:
        name, dtype = f"{self.m} x {self.n} x {self.k}", str(self.dtype).removeprefix("torch.")
        return name if self.dtype == torch.bfloat16 else f"{name}, {dtype}"

    def operands(self, device: torch.device) -> list[Tensor]:
        random = partial(torch.randn, device=device)
        operands = [random(self.m, self.k), random(self.n, self.k).mul_(self.k**-0.5)]
        return [t.to(self.dtype) for t in operands + [random(self.n)] * self.with_gelu]

    def rotation(self, operands: list[Tensor]) -> list[list[Tensor]]:
        out_bytes = self.m * self.n * operands[0].element_size()
        return rotation(operands, self.m, out_bytes) if self.cold else [operands]

    def implementations(self, sets: list[list[Tensor]], with_eager: bool) -> dict[str, list[Call]]:
        """Returns the calls of each implementation, after verifying it."""
        activation = "gelu_tanh" if self.with_gelu else None
        ours = partial(spotweld.linear, activation=activation)
        calls: dict[str, list[Call]] = {OURS: [partial(ours, *operands) for operands in sets]}
        if with_eager:
            eager = _eager_with_gelu if self.with_gelu else F.linear
            theirs = sets
            if self.eager_dtype is not None:
                theirs = self.rotation([t.to(self.eager_dtype) for t in sets[0]])
            calls["eager"] = [partial(eager, *operands) for operands in theirs]

        x, *others = sets[0]
        rows = checked_rows(self.m, x.device)
        spot_check(calls, rows, reference.linear(x[rows], *others, activation=activation))
        return calls

    def run(self, peers: tuple[str, ...], device: torch.device) -> Result:
        sets = self.rotation(self.operands(device))
        weights = [operands[1] for operands in sets]
        skinny = self.m <= SKINNY_ROWS
        reads = skinny and self.beside_read and device.type == "cuda"
        readers, notes = read_calls(weights) if reads else ({}, [])
        with portable_path(device) if self.portable else nullcontext():
            times = time_interleaved(self.implementations(sets, "eager" in peers) | readers, device)
        keep_fastest(times, readers, READ)
        if skinny:
            return Result(times, weights[0].nbytes, notes)
        return Result(times, flops=2 * self.m * self.n * self.k)


def _gated(matmul: Matmul, peers: tuple[str, ...], device: torch.device) -> Result:
    """The peer is PyTorch's matmul and then `swiglu`, which beats PyTorch's own activation."""

    def then_swiglu(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, weight: spotweld.swiglu(multiply(x, weight))

    sets = matmul.rotation(matmul.operands(device))
    functions = {OURS: spotweld.gated_linear, "two calls": then_swiglu(spotweld.linear)}
    functions |= {"eager": then_swiglu(F.linear)} if "eager" in peers else {}
    calls: dict[str, list[Call]] = {
        name: [partial(function, *operands) for operands in sets]
        for name, function in functions.items()
    }
    (x, weight), rows = sets[0], checked_rows(matmul.m, device)
    spot_check(calls, rows, reference.gated_linear(x[rows], weight))
    calls["matmul alone"] = [partial(spotweld.linear, *operands) for operands in sets]
    return Result(time_interleaved(calls, device), flops=2 * matmul.m * matmul.n * matmul.k)


def _fp8_beside_bf16(matmul: Matmul, device: torch.device) -> Result:
    x, weight = operands = matmul.operands(device)
    a, b = spotweld.quantize(x, spotweld.FP8_GROUP), spotweld.quantize(weight, spotweld.FP8_BLOCK)
    sets = rotation([a, b], matmul.m, 2 * matmul.m * matmul.n)
    calls: dict[str, list[Call]] = {OURS: [partial(spotweld.scaled_mm, *copy) for copy in sets]}
    spot_check(calls, torch.arange(matmul.m), reference.scaled_mm(a, b))
    calls["BF16 linear"] = [partial(spotweld.linear, *copy) for copy in matmul.rotation(operands)]
    return Result(time_interleaved(calls, device), b.data.nbytes)


def _host_cost(device: torch.device) -> Result:
    x, weight = (torch.randn(rows, 128, dtype=torch.bfloat16, device=device) for rows in (1, 128))
    calls = {OURS: lambda: spotweld.linear(x, weight), "eager": lambda: F.linear(x, weight)}
    return host_cost(calls, device)


def _gpu_tables() -> Iterator[tuple[str, list[Matmul]]]:
    for rows in [(1, 8, 16), (32, 64, 128, 256, 512)]:
        for model, shapes in _WEIGHTS.items():
            title = f"linear, {rows[0]} to {rows[-1]} rows of {model}"
            yield title, [Matmul(m, *shape) for shape in shapes for m in rows]
    for model, shapes in _LARGER.items():
        problems = [Matmul(m, *shape) for shape in shapes for m in (17, 64, 150, 300, 512)]
        yield f"linear, 17 to 512 rows of {model}", problems
    yield "linear, 4096 rows", [Matmul(4096, *shape) for shape in _GLM + _LLAMA]
    yield "linear with bias and GELU", [Matmul(27280, 14336, 3072, with_gelu=True)]
    yield "linear, portable path", [Matmul(4096, *s, portable=True) for s in _GLM + _LLAMA]


def _cpu_tables() -> Iterator[tuple[str, list[Matmul]]]:
    half, full = torch.bfloat16, torch.float32
    few = [(1, half), (8, half), (16, half), (1, full), (16, full)]
    yield "linear, 1 to 16 rows", [Matmul(m, *s, dtype) for m, dtype in few for s in _GLM]
    # These are compute-bound, so they need no rotation of operands.
    many = [(64, full), (512, full), (512, half)]
    problems = [Matmul(m, *s, dtype, full, cold=False) for m, dtype in many for s in _GLM]
    yield "linear, more rows beside eager float32", problems
    yield "linear, more rows of BF16", [Matmul(m, *s, cold=False) for m in (64, 512) for s in _GLM]


def cases(options: Options) -> Iterator[Case]:
    places = [("GPU", options.gpu, _gpu_tables()), ("CPU", torch.device("cpu"), _cpu_tables())]
    for place, device, tables in places:
        if device is None:
            continue
        for title, problems in tables:
            for problem in problems:
                run = partial(problem.run, options.peers, device)
                yield Case(f"{title} on the {place}, µs", str(problem), run)
    for problem in (Matmul(1, *shape) for shape in _GLM):
        run = partial(_fp8_beside_bf16, problem, torch.device("cpu"))
        yield Case("scaled_mm in blocks, 1 row on the CPU, µs", str(problem), run)
    if options.gpu is not None:
        for problem in (Matmul(m, 24576, 4096) for m in (256, 512, 800, 1335, 2048, 4096, 8192)):
            run = partial(_gated, problem, options.peers, options.gpu)
            yield Case("gated_linear with SiLU on the GPU, µs", str(problem), run)
        yield Case(HOST_TABLE, "linear, beside F.linear", partial(_host_cost, options.gpu))
