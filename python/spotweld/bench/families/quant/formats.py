"""Quantizing to MXFP8 and NVFP4, and dequantizing. These cases have no peer but a copy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import spotweld
from spotweld import FP8_GROUP, MXFP8, NVFP4, Scheme, reference
from spotweld.bench.harness.case import OURS, Case, Function, Options, Result
from spotweld.bench.harness.memory_bound import time_memory_bound

_WIDTH = 3072


def _quantize(rows: int, scheme: Scheme, device: torch.device) -> Result:
    def make() -> dict[str, Any]:
        x = torch.randn(rows, _WIDTH, dtype=torch.bfloat16, device=device)
        # A given global scale keeps NVFP4 to one launch, like MXFP8.
        return (
            {"x": x, "global_scale": torch.ones(1, device=device)} if scheme == NVFP4 else {"x": x}
        )

    def verify(function: Function, inputs: dict[str, Any]) -> Any:
        output = function(**inputs)
        expected = reference.quantize(**inputs | {"x": inputs["x"][-128:]}, scheme=scheme).data
        assert torch.equal(output.data[-128:].view(torch.uint8), expected.view(torch.uint8))
        return output

    return time_memory_bound(
        make, {OURS: partial(spotweld.quantize, scheme=scheme)}, verify, device
    )


def _dequantize(rows: int, scheme: Scheme, device: torch.device) -> Result:
    def make() -> dict[str, Any]:
        return {"q": spotweld.quantize(torch.randn(rows, _WIDTH, device=device), scheme)}

    def verify(function: Function, inputs: dict[str, Any]) -> Any:
        output = function(**inputs)
        assert torch.equal(output, reference.dequantize(inputs["q"]).float().bfloat16())
        return output

    return time_memory_bound(
        make, {OURS: partial(spotweld.dequantize, dtype=torch.bfloat16)}, verify, device
    )


def cases(options: Options) -> Iterator[Case]:
    formats = {"MXFP8": MXFP8, "NVFP4": NVFP4}
    verbs = [
        ("quantize", _quantize, formats),
        ("dequantize", _dequantize, {**formats, "FP8 per group": FP8_GROUP}),
    ]
    places = [] if options.gpu is None else [("GPU", options.gpu, 27280)]
    for place, device, rows in [*places, ("CPU", torch.device("cpu"), 1920)]:
        for verb, run, schemes in verbs:
            for name, scheme in schemes.items():
                yield Case(
                    f"Quantizers on the {place}, µs",
                    f"{verb}, {rows} x {_WIDTH}, {name}",
                    partial(run, rows, scheme, device),
                )
