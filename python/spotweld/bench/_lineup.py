"""A stock model and its accelerated copies, each built when a case first asks for it."""

import copy
import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spotweld
from spotweld.bench._architectures import Architecture
from spotweld.bench._timing import Call

PRECISIONS = {"BF16": None, "FP8": spotweld.FP8_GROUP}
_GROSS = 0.7
"""Half the relative difference of unrelated outputs. Accuracy is for the tests to judge."""


def compare(name: str, output: Tensor, stock: Tensor) -> str:
    """A note of how far `output` is from the stock model's. Raises if that is no rounding error."""
    difference = float((output.float() - stock.float()).norm() / stock.float().norm())
    note = f"{name} differs from the stock model by {difference:.2%}"
    if not difference < _GROSS:  # Also true of NaN.
        raise AssertionError(note)
    return note


@dataclass(frozen=True)
class Entrant:
    """A model that has made one forward pass."""

    model: Any
    forward: Call
    output: Tensor
    peak_bytes: int
    """Of that pass, with all that the model holds on the GPU. 0 on the CPU."""


class Lineup:
    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self.architecture = architecture
        self.device = device
        self._inputs = architecture.inputs(device)
        self._accelerated: dict[str, Entrant] = {}

    @cached_property
    def stock(self) -> Entrant:
        # cuBLAS keeps the workspaces of its first calls, which would count as this model's.
        square = torch.ones(64, 64, dtype=torch.bfloat16, device=self.device)
        F.linear(F.linear(square, square), square, square[0])
        return self._enter(partial(self.architecture.build, self.device))

    def accelerated(self, precision: str) -> Entrant:
        if precision not in self._accelerated:
            stock, quant = self.stock.model, PRECISIONS[precision]
            self._accelerated[precision] = self._enter(
                lambda: spotweld.accelerate(copy.deepcopy(stock), quant=quant)
            )
        return self._accelerated[precision]

    def compiled(self) -> Entrant:
        """A diffusers model under `torch.compile`. One case needs it, so it is not kept."""
        model = copy.deepcopy(self.stock.model)
        torch.compiler.reset()
        model.compile_repeated_blocks(dynamic=False, fullgraph=True)
        return self._enter(lambda: model)

    def check(self, name: str, entrant: Entrant) -> str:
        return compare(name, entrant.output, self.stock.output)

    def _enter(self, build: Callable[[], Any]) -> Entrant:
        """One pass, which can take seconds, serves to warm up, to check and to measure memory."""
        on_gpu = self.device.type == "cuda"
        gc.collect()  # Reference cycles can hold a model that is done with.
        before = torch.cuda.memory_allocated(self.device) if on_gpu else 0
        model = build()
        gc.collect()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        forward = partial(self.architecture.forward, model, self._inputs)
        output = forward()
        peak = torch.cuda.max_memory_allocated(self.device) if on_gpu else 0
        return Entrant(model, forward, output, peak - before)
