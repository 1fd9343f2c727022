"""The activations, at the feed-forward widths of language models."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import spotweld
from spotweld import reference
from spotweld.bench.harness.case import Case, Function, Options
from spotweld.bench.harness.row_operator import Implementations, Problem, cases_of
from spotweld.bench.harness.vllm_kernels import call_gated


def _gated(activation: Function) -> Function:
    def function(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return torch.mul(activation(gate), up)

    return function


def _gelu(form: str) -> Implementations:
    ours, exact = (partial(f, approximate=form) for f in (spotweld.gelu, reference.gelu))
    return Implementations(ours, exact, lambda x: F.gelu(x, approximate=form))


def _geglu(form: str, theirs: str) -> Implementations:
    ours, exact = (partial(f, approximate=form) for f in (spotweld.geglu, reference.geglu))
    eager = _gated(_gelu(form).eager)
    return Implementations(
        ours,
        exact,
        eager,
        flashinfer=lambda library, x: getattr(library, theirs)(x),
        vllm=partial(call_gated, theirs),
    )


_IMPLEMENTATIONS = {
    "gelu": _gelu("none"),
    "gelu, tanh": _gelu("tanh"),
    "swiglu": Implementations(
        spotweld.swiglu,
        reference.swiglu,
        _gated(F.silu),
        flashinfer=lambda library, x: library.silu_and_mul(x),
        vllm=partial(call_gated, "silu_and_mul"),
    ),
    "geglu": _geglu("none", "gelu_and_mul"),
    "geglu, tanh": _geglu("tanh", "gelu_tanh_and_mul"),
}

_SHAPES = {
    "gelu": [(8, 3072), (64, 14336), (2048, 4096), (16384, 3072), (8192, 14336)],
    "gelu, tanh": [(1, 14336), (8192, 14336)],
    "swiglu": [
        *((rows, 14336) for rows in (1, 8, 64, 256, 8192)),
        (1, 53248),
        (65536, 768),
        (2048, 18944),
        (2048, 53248),
    ],
    "geglu": [(4096, 21504)],
    "geglu, tanh": [(32, 21504), (4096, 21504)],
}
"""The shapes of the outputs. A gated activation's input is twice as wide."""


def _problem(operator: str, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Problem:
    columns = 2 * width if "glu" in operator else width
    name = f"{operator}, {rows} x {width}"
    return Problem(
        name, rows, lambda random: {"x": random(rows, columns)}, _IMPLEMENTATIONS[operator], dtype
    )


def cases(options: Options) -> Iterator[Case]:
    on_gpu = [_problem(name, *shape) for name, shapes in _SHAPES.items() for shape in shapes]
    on_cpu = [
        _problem(name, 1024, 4096, dtype)
        for name in ("gelu", "gelu, tanh", "swiglu", "geglu")
        for dtype in (torch.bfloat16, torch.float32)
    ]
    yield from cases_of("Activations", on_gpu, on_cpu, options)
