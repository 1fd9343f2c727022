"""A model's stock, accelerated and compiled variants, each built when a case first asks for it."""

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
from spotweld.bench.families.models.architectures import Architecture
from spotweld.bench.harness.timing import Call

PRECISIONS = ("BF16", "FP8")
WITH_FP8_ATTENTION = "FP8 with FP8 attention"
_OPTIONS: dict[str, dict[str, Any]] = {
    "BF16": {},
    "FP8": {"quant": spotweld.FP8_GROUP},
    WITH_FP8_ATTENTION: {"quant": spotweld.FP8_GROUP, "attention": "fp8"},
}
"""The keywords of `accelerate` for each precision."""
_GROSS = 0.7
"""Half the relative difference between unrelated outputs. Random weights amplify every rounding
error, so the benchmark catches only gross errors and leaves accuracy to the tests."""


def compare(name: str, output: Tensor, stock: Tensor) -> str:
    """Returns a note of how far `output` is from the stock model's, or raises if it is too far."""
    difference = float((output.float() - stock.float()).norm() / stock.float().norm())
    note = f"{name} differs from the stock model by {difference:.2%}"
    if not difference < _GROSS:  # Written this way, the test catches NaN too.
        raise AssertionError(note)
    return note


@dataclass(frozen=True)
class Variant:
    """A model that has made one forward pass."""

    model: Any
    forward: Call
    output: Tensor
    peak_bytes: int
    """The peak GPU memory of that pass, weights included. It is 0 on the CPU."""


class Variants:
    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self.architecture = architecture
        self.device = device
        self._inputs = architecture.inputs(device)
        self._accelerated: dict[str, Variant] = {}

    @cached_property
    def stock(self) -> Variant:
        # cuBLAS keeps the workspaces of its first calls, which would count as this model's.
        square = torch.ones(64, 64, dtype=torch.bfloat16, device=self.device)
        F.linear(F.linear(square, square), square, square[0])
        return self._run_once(partial(self.architecture.build, self.device))

    def accelerated(self, precision: str) -> Variant:
        if precision not in self._accelerated:
            stock, options = self.stock.model, _OPTIONS[precision]
            self._accelerated[precision] = self._run_once(
                lambda: spotweld.accelerate(copy.deepcopy(stock), **options)
            )
        return self._accelerated[precision]

    @cached_property
    def compiled(self) -> Variant:
        """The stock BF16 model under `torch.compile`."""
        stock = self.stock.model
        torch.compiler.reset()
        return self._run_once(partial(self.architecture.compile, stock))

    def check(self, name: str, variant: Variant) -> str:
        return compare(name, variant.output, self.stock.output)

    def _run_once(self, build: Callable[[], Any]) -> Variant:
        """A pass can take seconds, so one serves to warm up, to verify and to measure memory."""
        on_gpu = self.device.type == "cuda"
        gc.collect()  # Reference cycles can hold a model that is no longer used.
        before = torch.cuda.memory_allocated(self.device) if on_gpu else 0
        model = build()
        gc.collect()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        forward = partial(self.architecture.forward, model, self._inputs)
        output = forward()
        peak = torch.cuda.max_memory_allocated(self.device) if on_gpu else 0
        return Variant(model, forward, output, peak - before)
