"""A memory-bound operator at one shape, with what it is raced against."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld.bench._case import OURS, Case, Options, Result, compile_statically, race

Function = Callable[..., Any]
Random = Callable[..., Tensor]
"""Takes sizes, and gives normal values in the problem's dtype and on its device."""

SMALL_ROWS = 64


@dataclass(frozen=True)
class Contenders:
    """Functions of the same keywords, with the same results."""

    ours: Function
    exact: Function
    eager: Function
    compiled: Function | None = None
    """For torch.compile, if the eager formula is not the best for it."""
    flashinfer: Function | None = None
    """Takes the flashinfer module first."""


@dataclass(frozen=True)
class Problem:
    name: str
    rows: int
    inputs: Callable[[Random], dict[str, Any]]
    contenders: Contenders
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return self.name if self.dtype == torch.bfloat16 else f"{self.name}, {dtype}"

    def make(self, device: torch.device) -> dict[str, Any]:
        return self.inputs(partial(torch.randn, dtype=self.dtype, device=device))

    def verify(self, function: Function, inputs: dict[str, Any]) -> Any:
        """The bound allows for peers that round between their steps."""
        expected = self.contenders.exact(**inputs)
        output = function(**inputs)
        for actual, exact in zip(*map(pytree.tree_leaves, (output, expected)), strict=True):
            error = (actual.view(exact.shape) - exact).norm() / exact.norm()
            assert error < 0.01, f"off by {error:.3f}"
        return output

    def run(self, peers: tuple[str, ...], device: torch.device) -> Result:
        c = self.contenders
        functions = {OURS: c.ours}
        if "eager" in peers:
            functions["eager"] = c.eager
        if "torch.compile" in peers and device.type == "cuda":
            functions["torch.compile"] = compile_statically(c.compiled or c.eager)
        half = self.dtype != torch.float32
        if "flashinfer" in peers and device.type == "cuda" and c.flashinfer and half:
            import flashinfer

            functions["flashinfer"] = partial(c.flashinfer, flashinfer)
        return race(partial(self.make, device), functions, self.verify, device)


def cases_of(
    family: str, on_gpu: Iterable[Problem], on_cpu: Iterable[Problem], options: Options
) -> Iterator[Case]:
    """Small batches of every family share a table, as they are bound by latency and not memory."""
    if options.gpu is not None:
        for problem in on_gpu:
            title = f"1 to {SMALL_ROWS} rows" if problem.rows <= SMALL_ROWS else family
            run = partial(problem.run, options.peers, options.gpu)
            yield Case(f"{title} on the GPU, µs", str(problem), run)
    for problem in on_cpu:
        run = partial(problem.run, options.peers, torch.device("cpu"))
        yield Case("Row operators on the CPU, µs", str(problem), run)
