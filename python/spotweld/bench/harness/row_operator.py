"""Declares the cases of an operator that works row by row, such as a norm or an activation."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld.bench.harness.case import OURS, SMALL_ROWS, VLLM, Case, Function, Options, Result
from spotweld.bench.harness.memory_bound import time_memory_bound
from spotweld.bench.harness.peers import pytorch_peers

Random = Callable[..., Tensor]
"""`torch.randn`, in the problem's dtype and on its device."""


@dataclass(frozen=True)
class Implementations:
    """Functions that take the same keywords and give the same results."""

    ours: Function
    exact: Function
    """The FP64 reference, which the others are verified against."""
    eager: Function
    compiled: Function | None = None
    """What torch.compile gets, if `eager` is not the form that it compiles best."""
    flashinfer: Function | None = None
    """Its first argument is the flashinfer module, which is imported only if it is timed."""
    vllm: Function | None = None


@dataclass(frozen=True)
class Problem:
    """An operator at one shape and dtype."""

    name: str
    rows: int
    inputs: Callable[[Random], dict[str, Any]]
    implementations: Implementations
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return self.name if self.dtype == torch.bfloat16 else f"{self.name}, {dtype}"

    def make(self, device: torch.device) -> dict[str, Any]:
        return self.inputs(partial(torch.randn, dtype=self.dtype, device=device))

    def verify(self, function: Function, inputs: dict[str, Any]) -> Any:
        """Allows an error of 1%, because peers round their intermediate results."""
        expected = self.implementations.exact(**inputs)
        output = function(**inputs)
        for actual, exact in zip(*map(pytree.tree_leaves, (output, expected)), strict=True):
            error = (actual.view(exact.shape) - exact).norm() / exact.norm()
            assert error < 0.01, f"off by {error:.3f}"
        return output

    def run(self, peers: tuple[str, ...], device: torch.device) -> Result:
        given = self.implementations
        functions = {OURS: given.ours, **pytorch_peers(given.eager, peers, device, given.compiled)}
        half = self.dtype != torch.float32
        if "flashinfer" in peers and device.type == "cuda" and given.flashinfer and half:
            import flashinfer

            functions["flashinfer"] = partial(given.flashinfer, flashinfer)
        if VLLM in peers and device.type == "cuda" and given.vllm:
            functions[VLLM] = given.vllm
        return time_memory_bound(partial(self.make, device), functions, self.verify, device)


def cases_of(
    family: str, on_gpu: Iterable[Problem], on_cpu: Iterable[Problem], options: Options
) -> Iterator[Case]:
    """Puts the small batches of every family in one table, because latency limits them all."""
    if options.gpu is not None:
        for problem in on_gpu:
            title = f"1 to {SMALL_ROWS} rows" if problem.rows <= SMALL_ROWS else family
            run = partial(problem.run, options.peers, options.gpu)
            yield Case(f"{title} on the GPU, µs", str(problem), run)
    for problem in on_cpu:
        run = partial(problem.run, options.peers, torch.device("cpu"))
        yield Case("Row operators on the CPU, µs", str(problem), run)
