"""The FP8 matmuls beside DeepGEMM and cuBLAS, with E4M3 operands and a BF16 output.

A dense case is named M x N x K, and a grouped one experts x rows of each, N x K. The column
"one expert" is the dense matmul on as many rows.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

import spotweld
from spotweld import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, Quantized, Scheme, reference
from spotweld.bench.families.matmul import deep_gemm_peer
from spotweld.bench.families.matmul.conditions import rotation
from spotweld.bench.harness.case import COPY, HOST_TABLE, MEMORY_TABLE, OURS, Case, Options, Result
from spotweld.bench.harness.limits import copy_calls
from spotweld.bench.harness.overheads import host_cost, peak_memory
from spotweld.bench.harness.portable import portable_path
from spotweld.bench.harness.spot_check import checked_rows, spot_check
from spotweld.bench.harness.timing import Call, synchronize, time_interleaved

_SHAPES = [
    (1, 7168, 7168),
    (16, 7168, 7168),
    (64, 2112, 7168),
    (128, 7168, 16384),
    (128, 24576, 1536),
    (4096, 2112, 7168),
    (4096, 7168, 16384),
    (4096, 24576, 1536),
    (4096, 4096, 7168),
    (8192, 8192, 8192),
]
_SCALINGS = {
    "in blocks": (FP8_GROUP, FP8_BLOCK),
    "per row": (FP8_ROW, FP8_ROW),
    "per tensor": (FP8_TENSOR, FP8_TENSOR),
}


def has_fp8(device: torch.device) -> bool:
    """Whether the peers have FP8 matmuls on this GPU."""
    return torch.cuda.get_device_capability(device) >= (8, 9)


def _random(scheme: Scheme, device: torch.device, *shape: int) -> Quantized:
    return spotweld.quantize(torch.randn(shape, device=device, dtype=torch.bfloat16), scheme)


def _expert(stack: Quantized, index: int) -> Quantized:
    return Quantized(stack.data[index], stack.scale[index], stack.scheme)


def _exact(a: Quantized, b: Quantized, rows: Tensor) -> Tensor:
    values = partial(spotweld.dequantize, dtype=torch.float32)
    return reference.linear(values(a)[rows], values(b))


def _eager(a: Quantized, b: Quantized) -> Tensor:
    return torch._scaled_mm(
        a.data, b.data.T, a.scale, b.scale.T, out_dtype=torch.bfloat16, use_fast_accum=False
    )


@dataclass(frozen=True)
class Dense:
    m: int
    n: int
    k: int
    scaling: str = "in blocks"
    portable: bool = False

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"

    def operands(self, device: torch.device, scaling: str | None = None) -> list[Quantized]:
        of_a, of_b = _SCALINGS[scaling or self.scaling]
        return [_random(of_a, device, self.m, self.k), _random(of_b, device, self.n, self.k)]

    def calls(self, name: str, operands: list[Quantized]) -> dict[str, list[Call]]:
        """Returns the calls of one implementation, after verifying it."""
        a, b = operands
        rows = checked_rows(self.m, a.device)
        exact = _exact(a, b, rows)
        out_bytes = 2 * self.m * self.n
        calls: list[Call]
        if self.portable and name != OURS:
            plain = [spotweld.dequantize(q, torch.bfloat16) for q in operands]
            calls = [partial(F.linear, *copy) for copy in rotation(plain, self.m, out_bytes)]
        elif name == "deep_gemm":
            calls = [deep_gemm_peer.dense(*copy) for copy in rotation(operands, self.m, out_bytes)]
        else:
            multiply = spotweld.scaled_mm if name == OURS else _eager
            calls = [partial(multiply, *copy) for copy in rotation(operands, self.m, out_bytes)]
        spot_check({name: calls}, rows, exact)
        return {name: calls}

    def run(self, peers: tuple[str, ...], device: torch.device) -> Result:
        operands, notes = self.operands(device), []
        in_blocks = self.scaling == "in blocks" and not self.portable
        with portable_path(device) if self.portable else nullcontext():
            calls = self.calls(OURS, operands)
            if in_blocks and "deep_gemm" in peers:
                calls |= self.calls("deep_gemm", operands)
            elif in_blocks and "eager" in peers:
                calls |= self.calls("eager", self.operands(device, "per tensor"))
                notes.append("eager has one scale for each tensor, and stands in for DeepGEMM")
            elif "eager" in peers:
                calls |= self.calls("eager", operands)
            times = time_interleaved(calls, device)
        return Result(times, notes=notes, flops=2 * self.m * self.n * self.k)


@dataclass(frozen=True)
class _Grouped:
    experts: int
    rows: int
    """The rows of each group, or their upper limit if the groups are uneven."""
    n: int
    k: int
    uneven: bool = False

    def __str__(self) -> str:
        rows = f"1 to {self.rows}" if self.uneven else self.rows
        return f"{self.experts} x {rows} rows, {self.n} x {self.k}"

    def run(self, peers: tuple[str, ...], device: torch.device) -> Result:
        least = 1 if self.uneven else self.rows
        counts: list[int] = torch.randint(least, self.rows + 1, (self.experts,)).tolist()
        total = sum(counts)
        a = _random(FP8_GROUP, device, total, self.k)
        b = _random(FP8_BLOCK, device, self.experts, self.n, self.k)
        offsets = torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
        ids = torch.arange(self.experts, dtype=torch.int32, device=device)
        sets = rotation([a, b], total, 2 * total * self.n)

        calls: dict[str, list[Call]] = {
            OURS: [partial(spotweld.grouped_scaled_mm, x, w, offsets, ids) for x, w in sets]
        }
        rows = checked_rows(total, device)
        experts = torch.bucketize(rows, offsets[1:], right=True).tolist()
        exact = torch.cat(
            [_exact(a, _expert(b, e), rows[i : i + 1]) for i, e in enumerate(experts)]
        )
        spot_check(calls, rows, exact)
        if "deep_gemm" in peers:
            padded = deep_gemm_peer.PaddedGroups(counts, device)
            theirs = {"deep_gemm": [padded.call(*copy) for copy in sets]}
            spot_check(theirs, padded.real_rows[rows], exact)
            calls |= theirs
        if self.uneven:
            moved = a.data.nbytes + b.data.nbytes + 2 * total * self.n
            return Result(
                time_interleaved(calls | {COPY: copy_calls(moved, device)}, device), moved
            )
        dense = [(x, _expert(w, 0)) for x, w in sets]
        calls["one expert"] = [partial(spotweld.scaled_mm, *copy) for copy in dense]
        return Result(time_interleaved(calls, device), flops=2 * total * self.n * self.k)


def _gated(problem: Dense, device: torch.device) -> Result:
    """Both forms quantize their result for the next matmul."""

    def two_calls(a: Quantized, b: Quantized) -> Quantized:
        return spotweld.swiglu(spotweld.scaled_mm(a, b), quant=FP8_GROUP)

    def fused(a: Quantized, b: Quantized) -> Quantized:
        return spotweld.gated_scaled_mm(a, b, quant=FP8_GROUP)

    sets = rotation(problem.operands(device), problem.m, 2 * problem.m * problem.n)
    results = [spotweld.dequantize(function(*sets[0])) for function in (fused, two_calls)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    functions: dict[str, Callable[..., object]] = {
        OURS: fused,
        "two calls": two_calls,
        "matmul alone": spotweld.scaled_mm,
    }
    calls: dict[str, list[Call]] = {
        name: [partial(function, *operands) for operands in sets]
        for name, function in functions.items()
    }
    return Result(time_interleaved(calls, device), flops=2 * problem.m * problem.n * problem.k)


def _first_call(problem: Dense, device: torch.device) -> Result:
    a, b = problem.operands(device)
    synchronize(device)
    start = time.perf_counter()
    spotweld.scaled_mm(a, b)
    synchronize(device)
    return Result({OURS: (time.perf_counter() - start) * 1e3})


def _memory(problem: Dense, quant: Scheme | None, device: torch.device) -> Result:
    return peak_memory(partial(spotweld.scaled_mm, *problem.operands(device), quant=quant), device)


def _host_cost(device: torch.device) -> Result:
    a, b = Dense(1, 128, 128, "per tensor").operands(device)
    return host_cost(
        {OURS: lambda: spotweld.scaled_mm(a, b), "eager": lambda: _eager(a, b)}, device
    )


def _tables() -> Iterator[tuple[str, list[Dense] | list[_Grouped]]]:
    for scaling in _SCALINGS:
        yield f"scaled_mm {scaling}", [Dense(*shape, scaling) for shape in _SHAPES]
    large = [Dense(*shape, portable=True) for shape in _SHAPES if shape[0] == 4096]
    yield "scaled_mm, portable path beside BF16 eager", large
    yield "grouped_scaled_mm", [_Grouped(8, 4096, 4096, 7168), _Grouped(32, 256, 4096, 7168)]
    sizes = [(rows, *weight) for rows in (16, 128) for weight in [(4096, 7168), (7168, 2048)]]
    yield "grouped_scaled_mm of uneven groups", [_Grouped(32, *s, uneven=True) for s in sizes]


def cases(options: Options) -> Iterator[Case]:
    device = options.gpu
    if device is None:
        return
    # These cases come first, so that their times include loading the kernels.
    for problem in Dense(5, 3000, 1152), Dense(100, 3000, 1152), Dense(3000, 3000, 1152):
        title = "First call of scaled_mm at a shape, ms"
        yield Case(title, str(problem), partial(_first_call, problem, device))
    for title, problems in _tables():
        for one in problems:
            peers = options.peers if has_fp8(device) or "portable" in title else ()
            yield Case(f"{title} on the GPU, µs", str(one), partial(one.run, peers, device))
    for problem in (Dense(m, 24576, 4096) for m in (256, 800, 2048, 4096)):
        title = "gated_scaled_mm with SiLU into FP8 on the GPU, µs"
        yield Case(title, str(problem), partial(_gated, problem, device))
    large = Dense(4096, 4096, 7168)
    yield Case(MEMORY_TABLE, f"scaled_mm, {large}", partial(_memory, large, None, device))
    name = f"scaled_mm to FP8_GROUP, {large}"
    yield Case(MEMORY_TABLE, name, partial(_memory, large, FP8_GROUP, device))
    if has_fp8(device):
        yield Case(HOST_TABLE, "scaled_mm, beside torch._scaled_mm", partial(_host_cost, device))
